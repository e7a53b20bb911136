"""Every script, through its real `train`, learns a small task and stays finite on a large one."""

import math
import statistics
from types import SimpleNamespace

import pytest
import reference
import torch
from agents import (
    DAC,
    LEARNED_RETURN,
    RANDOM_RETURN_LIMIT,
    both_spaces,
    compute_reference_gradient,
    get_cue_settings,
    record_gradient,
    replace_settings,
    to_float64,
    train_script,
)
from support import SCRIPTS, WITH_OPTIONS, import_script, read_csv

pytestmark = pytest.mark.usefixtures("no_tensorboard_scalars")


@both_spaces
def test_untrained_agent_gets_random_return(space):
    settings = get_cue_settings("a2c", space) | {"learning_rate": 0.0, "total_timesteps": 450}
    assert statistics.fmean(train_script("a2c", "untrained", **settings)) < RANDOM_RETURN_LIMIT


@pytest.mark.parametrize("name", SCRIPTS)
@both_spaces
def test_script_learns_delayed_reward_task(name, space):
    assert statistics.fmean(train_script(name, "trained", **get_cue_settings(name, space))[-150:]) > LEARNED_RETURN


@pytest.mark.parametrize("name", WITH_OPTIONS)
@pytest.mark.parametrize(("options", "space"), [(1, "Box"), (1, "Discrete"), (16, "Box"), (16, "Discrete")])
def test_training_with_1_and_16_options(name, options, space):
    train_script(
        name,
        "run",
        **get_cue_settings(name, space)
        | {"num_options": options, "total_timesteps": 192, "epsilon": 1.0, "hidden_size": 4},
    )
    last = read_csv("run/metrics.csv")[-1]
    shares = [float(value) for tag, value in last.items() if tag.startswith("options/share_")]
    assert len(shares) == options and sum(shares) == pytest.approx(1, abs=1e-4)
    assert max(shares) < 0.5 if options > 1 else float(last["options/duration"]) == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize("name", DAC)
def test_deliberation_cost_increases_option_duration(name):
    durations = []
    for cost in [0.0, 1.0]:
        train_script(
            name, f"run{cost}", **get_cue_settings(name, "Box") | {"total_timesteps": 4000, "deliberation_cost": cost}
        )
        durations.append(float(read_csv(f"run{cost}/metrics.csv")[-1]["options/duration"]))
    assert durations[0] < 2.5 and durations[1] > 2.9


@pytest.mark.parametrize("name", SCRIPTS)
def test_humanoid_losses_are_finite_and_gradients_match_reference(name, monkeypatch):
    module, last = import_script(name), SimpleNamespace()
    update = module.update

    def record_update(agent, *arguments):
        last.agent, last.args = agent, arguments[-1]
        (last.rollout,) = (x for x in arguments if isinstance(x, module.Rollout))
        return update(agent, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(module, "update", record_update)
        settings = {"num_envs": 4, "num_steps": 25, "update_epochs": 1, "num_minibatches": 2}
        if name == "ioac":  # its Jacobian's cost grows with the square of num_envs
            settings |= {"num_envs": 2, "num_steps": 50, "hidden_size": 16}
        train_script(name, "run", env_id="Humanoid-v5", total_timesteps=2000, **settings)
    metrics = read_csv("run/metrics.csv")
    assert int(metrics[-1]["global_step"]) == 2000
    losses = [float(value) for row in metrics for tag, value in row.items() if tag.startswith("losses/")]
    assert losses and all(map(math.isfinite, losses))

    case = SimpleNamespace(module=module, agent=last.agent.double(), rollout=to_float64(last.rollout), args=last.args)
    case = replace_settings(case, num_minibatches=1, max_grad_norm=math.inf, ent_coef=0.0)
    actual = record_gradient(case)["actor.w3"]
    torch.testing.assert_close(
        actual, compute_reference_gradient(case, reference.LOSSES[name])["actor.w3"], rtol=1e-6, atol=1e-9
    )
    assert actual.flatten(-2).norm(dim=-1).min() > 1e-3
