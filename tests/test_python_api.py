"""docs/python.md: train(Args(...)), load_agent and predict, and the page's examples."""

import math
import random
import re
import statistics
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from evaluation_support import CLOCK, copy_clock_run, overwrite_weights, register_env, train
from gymnasium import spaces
from support import ROOT, import_script, read_csv, replace_checked

from dacrl.benchmarks.evaluate import load_agent
from dacrl.common import UserError

OBSERVATION_SPACE = spaces.Dict(
    position=spaces.Box(0, 1, (2,)), sensors=spaces.Tuple([spaces.Discrete(3, start=5), spaces.MultiBinary(2)])
)
OBSERVATION = {"position": [0.5, 0.5], "sensors": (6, [0, 1])}
# An action space, the last bias of the actor, and the action that they give.
ACTION_CASES = {
    "Box": (spaces.Box(np.float32([[0, -5]]), np.float32([[4, -3]])), [math.atanh(0.5), 0], [[3, -4]]),
    "IntegerBox": (spaces.Box(0, 10, (1,), np.int16), [math.atanh(0.55)], [8]),
    "Discrete": (spaces.Discrete(3, start=7), [0, 0, 1], 9),
    "MultiDiscrete": (spaces.MultiDiscrete([2, 3], start=[1, 5]), [0, 0, 0, 0, 1, 0], [2, 6]),
    "MultiBinary": (spaces.MultiBinary(2), [0, 0, 1, 0], [1, 0]),
}


class AnyActionEnv(gym.Env):
    observation_space = OBSERVATION_SPACE

    def __init__(self, case):
        self.action_space = ACTION_CASES[case][0]

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, True, False, {}


def restrict_actions(env):
    return gym.wrappers.TransformAction(env, lambda index: np.array([1, 5 + index]), spaces.Discrete(3))


ANY_ACTION = register_env("AnyAction", AnyActionEnv, case="MultiDiscrete")


def read_example(index):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text("utf-8"), re.DOTALL)[index]


def test_train_returns_directory_and_final_return():
    a2c = import_script("a2c")
    results = [a2c.train(a2c.Args(env_id=CLOCK, total_timesteps=400, seed=seed)) for seed in [1, 2, 1]]
    for result in results:
        returns = [float(row["episodic_return"]) for row in read_csv(result.run_directory / "episodes.csv")]
        assert len(returns) == 40
        assert result.final_return == pytest.approx(statistics.mean(returns[-20:]))
    assert results[0].final_return == results[2].final_return != results[1].final_return


@pytest.mark.parametrize(
    ("path", "change_time"), [("run", 3), (Path("run/checkpoint.pt"), 3), ("run/checkpoint_switch.pt", 8)]
)
def test_predict_follows_options_and_restarts(path, change_time):
    copy_clock_run()
    agent, state = load_agent(path), None
    for time in range(10):
        action, state = agent.predict(np.array([time]), state, deterministic=True)
        assert (state.option, action[0]) == pytest.approx((1, 3) if time >= change_time else (0, 1))
    assert agent.predict([0], state)[1].option == 1  # option 1 never terminates
    assert agent.predict([0])[1].option == 0


def test_predict_samples_and_clips_by_default():
    agent = load_agent(copy_clock_run())
    torch.manual_seed(0)
    actions = [agent.predict([9])[0][0] for _ in range(300)]  # N(3, 1), clipped to [0, 4]
    assert np.quantile(actions, [0.16, 0.5]) == pytest.approx([2, 3], abs=0.25)
    assert max(actions) == 4


@pytest.mark.parametrize("case", ACTION_CASES)
def test_predict_returns_the_environments_own_action(case):
    space, bias, expected = ACTION_CASES[case]
    train(ANY_ACTION, "--env-kwargs", f'{{"case": "{case}"}}', script="a2c")
    with overwrite_weights("run/checkpoint.pt") as (weights, _):
        weights["actor.b3"][:] = torch.tensor(bias)
    action, state = load_agent("run").predict(OBSERVATION, deterministic=True)
    assert (action.shape, action.dtype, state.option) == (space.shape, space.dtype, None)
    assert action == pytest.approx(np.array(expected))


def test_predict_acts_outside_the_runs_wrappers():
    train(ANY_ACTION, "--env-wrappers", f"{__name__}:restrict_actions", script="a2c")
    with overwrite_weights("run/checkpoint.pt") as (weights, _):
        weights["actor.b3"][2] = 100
    assert load_agent("run").predict(OBSERVATION)[0].tolist() == 2


def test_agents_are_independent():
    with_options = load_agent(copy_clock_run())
    flat = load_agent(train(ANY_ACTION, script="a2c", run_directory="flat"))
    assert with_options.predict([0], deterministic=True)[0] == pytest.approx([1])
    assert flat.predict(OBSERVATION)[0] in ACTION_CASES["MultiDiscrete"][0]


def test_load_agent_preserves_global_random_state():
    def sample_global_generators(callback):
        random.seed(5)
        np.random.seed(5)  # noqa: NPY002
        torch.manual_seed(5)
        callback()
        return random.random(), np.random.random(), torch.rand(()).item()  # noqa: NPY002

    run = copy_clock_run()
    assert sample_global_generators(lambda: load_agent(run)) == sample_global_generators(lambda: None)


def test_invalid_arguments():
    agent = load_agent(train(ANY_ACTION, script="a2c"))
    for observation, message in [
        ((OBSERVATION, {}), "does not match its space"),
        (None, "does not match its space"),
        ({"position": [0, 0]}, "does not match its space"),
        (OBSERVATION | {"position": "left"}, "does not match its space"),
        (OBSERVATION | {"position": [0, 0, 0]}, r"shape \(3,\), but its space has shape \(2,\)"),
        (OBSERVATION | {"position": [0, math.nan]}, "NaN or inf"),
        (OBSERVATION | {"sensors": (4, [0, 1])}, "4 is outside its space"),
    ]:
        with pytest.raises(UserError, match=message):
            agent.predict(observation)
    with pytest.raises(UserError, match="must be None or the state that predict returned"):
        agent.predict(OBSERVATION, True)
    for path, message in [("absent", r"has no config\.json"), ("run/checkpoint_5.pt", "is missing")]:
        with pytest.raises(UserError, match=message):
            load_agent(path)


def test_train_and_predict_example():
    exec(replace_checked(read_example(0), "50_000", "64, num_steps=64, update_epochs=1"), namespace := {})
    assert namespace["terminated"]
    assert namespace["state"].option in range(4)


def test_optuna_example_survives_diverged_trial(monkeypatch):
    optuna = pytest.importorskip("optuna")
    study = optuna.create_study(direction="maximize")
    for learning_rate in [1e-3, 1e6, 1e-4]:
        study.enqueue_trial({"learning_rate": learning_rate})
    monkeypatch.setattr(optuna, "create_study", lambda direction: study)
    settings = "128, num_steps=64, num_minibatches=2, update_epochs=1, activation='relu'"  # tanh would not overflow
    source = replace_checked(read_example(1), "50_000", settings)
    with pytest.warns(UserWarning, match="out of range"):
        exec(replace_checked(source, "n_trials=20", "n_trials=3"), {})
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "FAIL", "COMPLETE"]
    assert study.best_value > 8  # the shortest possible episode of CartPole
