"""The tuned settings, and the name of a run that has them. docs/results.md says how they were chosen."""

from collections.abc import Container

from dacrl.benchmarks.experiments.naming import format_settings
from dacrl.benchmarks.experiments.suites import SUITES, Task
from dacrl.common.config import Settings

SINGLE: Settings = {"num_envs": 8, "num_steps": 256, "num_minibatches": 16, "update_epochs": 10, "activation": "relu"}
SINGLE |= {"init_raw_std": -0.7, "norm_reward": True, "anneal_lr": True, "gae_target": True}
HORIZONS = {"HalfCheetah": {"gamma": 0.98, "gae_lambda": 0.9}, "Swimmer": {"gamma": 0.999, "gae_lambda": 0.995}}
TRANSFER: Settings = {"num_envs": 8, "num_steps": 256, "gamma": 0.98, "gae_lambda": 0.9}
TRANSFER |= {"activation": "relu", "norm_reward": True, "gae_target": True}


def get_recipe(task: Task, flags: Container[str]) -> Settings:
    """DAC is identified by its flags instead of its name, so that a fork gets its parent's recipe."""
    is_dac = "deliberation_cost" in flags
    if task.transfer_env_id:
        return TRANSFER | {"ent_coef": 0.01 if is_dac else 0.02}
    return SINGLE | ({"deliberation_cost": 0.1} if is_dac else {}) | HORIZONS.get(task.ids.name, {})


def get_tuned_label(task: Task, settings: Settings, changes: Settings) -> str | None:
    """`tuned`, and whatever else was changed. None unless the run has all of its recipe."""
    tuned = get_recipe(task, settings)
    if any(settings.get(name) != x for name, x in tuned.items()):
        return None
    tuned["total_timesteps"] = SUITES["tuned-transfer" if task.transfer_env_id else "tuned-single"].steps
    extra_changes = {name: x for name, x in changes.items() if x != tuned.get(name, ...)}
    return f"tuned {format_settings(extra_changes)}".strip()
