"""Each script validates its own hyperparameters when its Args is constructed."""

import math

import exact
import pytest
from support import SCRIPTS, WITH_OPTIONS, import_script

from dacrl.common import UserError

COEFFICIENTS = ["learning_rate", "vf_coef", "ent_coef", "high_ent_coef", "deliberation_cost", "xi"]
COUNTS = ["num_envs", "num_steps", "update_epochs", "target_network_frequency", "max_episode_steps", "hidden_size"]
INVALID_VALUES = {
    **{name: [-0.1, 1e7, math.nan] for name in COEFFICIENTS},
    **{name: [0] for name in COUNTS},
    **{name: [-0.1, 1.1] for name in ["gae_lambda", "epsilon"]},
    **{name: [0.0, 1e7] for name in ["clip_coef", "target_kl"]},
    "max_grad_norm": [0.0, math.nan],
    "init_raw_std": [-21.0, 21.0],
    "num_minibatches": [0, 2049],
    "num_options": [0, 257],
    "num_action_samples": [0, 1025],
}
CHECKED_BY_COMMON = {"seed", "total_timesteps", "gamma"}
WITH_FIXED_ROLLOUT = [name for name in SCRIPTS if hasattr(import_script(name).Args, "num_steps")]


@pytest.mark.parametrize("name", SCRIPTS)
def test_every_numeric_setting_has_a_range(name):
    cls = import_script(name).Args
    numeric = {setting for setting, annotation in cls.__annotations__.items() if annotation in (int, float)}
    assert "learning_rate" in numeric
    for setting in numeric - CHECKED_BY_COMMON:
        for value in INVALID_VALUES[setting]:
            with pytest.raises(UserError, match=f"--{setting.replace('_', '-')} is {value}, but must be"):
                cls(**{setting: value})


@pytest.mark.parametrize("name", SCRIPTS)
def test_task_switch_must_leave_a_rollout(name):
    module = import_script(name)
    settings = {"transfer_env_id": "Hopper-v5", "num_envs": 4, "num_steps": 10, "total_timesteps": 80}
    last_boundary = 40 if name in WITH_FIXED_ROLLOUT else 76
    assert exact.make_args(module, **settings, transfer_step=last_boundary).transfer_step == last_boundary
    with pytest.raises(UserError, match="no rollout for the second task"):
        exact.make_args(module, **settings, transfer_step=last_boundary + 1)


@pytest.mark.parametrize("name", [name for name in WITH_FIXED_ROLLOUT if name != "ioac"])  # see test_ioac.py
def test_memory_limit(name):
    cls = import_script(name).Args
    too_large = [{"num_steps": 10**9, "hidden_size": 1}, {"num_envs": 4096, "num_steps": 10**6}, {"hidden_size": 10**5}]
    if name in WITH_OPTIONS:
        too_large.append({"num_options": 256, "hidden_size": 4096})
    for settings in too_large:
        with pytest.raises(UserError, match=r"256 GB\. Lower --num-steps, --num-envs.* or --hidden-size"):
            cls(**settings)
    assert cls(num_envs=4096, num_steps=2048, hidden_size=256).num_envs == 4096
    assert cls(num_envs=1, num_steps=10**6, hidden_size=1024).num_steps == 10**6


def test_iopg_size_limits():
    cls = import_script("iopg").Args
    assert cls(num_options=32, hidden_size=4096).num_options == 32
    with pytest.raises(UserError, match="--num-options is 33, but must be from 1 to 32"):
        cls(num_options=33)
    with pytest.raises(UserError, match="--hidden-size is 4097"):
        cls(hidden_size=4097)
