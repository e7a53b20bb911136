"""evaluate.py on users' own tasks, arguments and wrappers."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from evaluation_support import (
    CLOCK,
    EVALUATE,
    NEGATED_CLOCK,
    Clock,
    evaluate,
    overwrite_weights,
    register_env,
    set_clock_agent,
    train,
)
from support import edit_file, read_csv, run_command, write_fork

from dacrl.benchmarks.evaluate import load_agent
from dacrl.benchmarks.evaluation.stored_run import StoredRun


class CountedClock(Clock):
    open_count = max_open_count = 0

    def __init__(self, render_mode=None):
        super().__init__(render_mode=render_mode)
        CountedClock.open_count += 1
        CountedClock.max_open_count = max(CountedClock.max_open_count, CountedClock.open_count)

    def close(self):
        CountedClock.open_count -= 1


class DirectoryChangingClock(Clock):
    def __init__(self, render_mode=None):
        super().__init__(render_mode=render_mode)
        os.chdir("assets")


class SuccessClock(Clock):
    """Reports success only at step 5, and only if the action exceeds 2. So only a long episode can succeed."""

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"is_success": True} if self.time == 5 and action[0] > 2 else {}


class WeightedSum(Clock):
    """One step, whose reward is 10 times the first component of the action plus the second."""

    def __init__(self, action_space):
        super().__init__()
        self.action_space = action_space

    def step(self, action):
        return np.zeros(1), 10 * action[0] + action[1], True, False, {}


class AddHundred(gym.RewardWrapper):
    def reward(self, reward):
        return reward + 100


COUNTED, SECOND_COUNTED = register_env("Counted", CountedClock), register_env("SecondCounted", CountedClock)
DIRECTORY_CHANGING = register_env("DirectoryChanging", DirectoryChangingClock)
SUCCESS = register_env("Success", SuccessClock, lengths=(1, 10))
MULTI_DISCRETE = register_env("MultiDiscrete", WeightedSum, action_space=gym.spaces.MultiDiscrete([2, 3], start=[1, 5]))
MULTI_BINARY = register_env("MultiBinary", WeightedSum, action_space=gym.spaces.MultiBinary(2))
ALL_OUTPUTS = ["--strips", "a.svg", "--gif", "a.gif", "--gif-frames", 2, "--save", "a.npz"]


@pytest.mark.parametrize("num_envs", [1, 2])
def test_open_instances_never_exceed_training(num_envs):
    train(COUNTED, "--transfer-env-id", SECOND_COUNTED, "--num-envs", num_envs, "--total-timesteps", 128)
    CountedClock.max_open_count = 0
    evaluate("run", *ALL_OUTPUTS)
    evaluate("run", "--checkpoint", "all")
    load_agent("run").predict([0.0])
    assert (CountedClock.max_open_count, CountedClock.open_count) == (num_envs, 0)


def test_only_built_in_tasks_get_more_instances_than_training():
    run = StoredRun(train("CartPole-v1", "--num-envs", 3, script="a2c"))
    assert [run.get_instance_limit(env_id) for env_id in ["CartPole-v1", "FourRooms-v0", CLOCK]] == [16, 16, 3]
    with mock.patch.object(run, "env_wrappers", ("gymnasium.wrappers:TimeAwareObservation",)):
        assert run.get_instance_limit("CartPole-v1") == 16
    with mock.patch.object(run, "env_wrappers", (f"{__name__}:AddHundred",)):
        assert run.get_instance_limit("CartPole-v1") == 3


def test_paths_are_relative_to_launch_directory(tmp_path):
    Path("assets").mkdir()
    train(DIRECTORY_CHANGING, "--checkpoint-frequency", 16, "--total-timesteps", 96)
    evaluate("run", *ALL_OUTPUTS)
    evaluate("run", "--checkpoint", "all")
    load_agent("run")
    assert Path.cwd() == tmp_path
    assert sorted(os.listdir()) == ["a.gif", "a.npz", "a.svg", "assets", "run"]
    assert [row["global_step"] for row in read_csv("run/eval.csv")] == ["32", "64", "96"]


def test_env_kwargs_wrappers_and_raw_observations_are_restored():
    flags = ["--env-kwargs", '{"scale": 2, "lengths": [4]}', "--env-wrappers", f"{__name__}:AddHundred"]
    train(CLOCK, *flags, "--no-norm-obs", script="a2c")
    with overwrite_weights("run/checkpoint.pt") as (_, statistics):  # the mean action is now 2
        statistics["mean"][:] = 7
    report = evaluate("run", "--mean-actions", "--episodes", 1, "--save", "steps.npz")
    assert f'on {CLOCK} {{"scale": 2, "lengths": [4]}}, mean actions, 1 episode\nreturn 416.00\n' in report
    assert np.load("steps.npz")["normalised_obs"].tolist() == [[0], [1], [2], [3]]
    assert "return 416.00 " in evaluate("run", "--mean-actions", "--env-id", NEGATED_CLOCK)
    assert "return 440.00 " in evaluate("run", "--mean-actions", "--env-kwargs", '{"scale": 5}')


@pytest.mark.parametrize(("env_id", "index", "expected"), [(MULTI_DISCRETE, 4, "26.00"), (MULTI_BINARY, 2, "10.00")])
def test_action_combinations(env_id, index, expected):
    train(env_id, script="a2c")
    with overwrite_weights("run/checkpoint.pt") as (weights, _):
        weights["actor.b3"][index] = 100
    assert f"return {expected} ± 0.00" in evaluate("run")


def test_success_rate():
    train(SUCCESS, "--num-options", 3, "--num-envs", 4, "--checkpoint-frequency", 128, "--total-timesteps", 256)
    set_clock_agent("run/checkpoint_128.pt", 8)  # never succeeds, so the task reports nothing
    set_clock_agent("run/checkpoint.pt", 3)
    report = evaluate("run", "--mean-actions", "--episodes", 25, "--save", "steps.npz")
    expected = (np.bincount(np.load("steps.npz")["episode"]) == 10).mean()
    assert 0 < expected < 1
    assert f"success rate {expected:.2f} ± {np.sqrt(expected * (1 - expected) / 24):.2f}" in report
    evaluate("run", "--mean-actions", "--episodes", 25, "--checkpoint", "all")
    assert [float(row["success"]) for row in read_csv("run/eval.csv")] == [0, expected]


USER_ENV = """
import gymnasium as gym
import analysis, evaluation, plot, speed

class Task(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        return 0, {}
    def step(self, action):
        return 0, analysis.VALUE + evaluation.VALUE + plot.VALUE + speed.VALUE, True, False, {}

gym.register("Task-v0", Task)
"""


@pytest.mark.slow
def test_user_project_with_clashing_module_names():
    """The names are those of modules in benchmarks/, which is first on a command's sys.path, and of common/."""
    Path("grid.py").write_text(USER_ENV)
    Path("common").mkdir()
    for name in ["analysis", "evaluation", "plot", "speed", "sweep", "common/__init__"]:
        Path(f"{name}.py").write_text("VALUE = 1\n")
    imports = "import common, sweep\nassert common.VALUE == sweep.VALUE == 1\n"
    fork = write_fork("a2c", {"class Agent(": f"{imports}class Agent("})
    environ = os.environ | {"PYTHONPATH": str(EVALUATE.parents[1]), "PYTHONDONTWRITEBYTECODE": "1"}
    flags = ["--env-id", "grid:Task-v0", "--total-timesteps", "1", "--run-dir", "run"]
    subprocess.run([sys.executable, fork, *flags], env=environ, check=True)

    edit_file("speed.py", "1", "4")  # a changed environment does not block evaluation
    environ = os.environ | {"PYTHONIOENCODING": "cp1252"}
    process = subprocess.run([sys.executable, EVALUATE, "run"], env=environ, stdout=subprocess.PIPE, check=True)
    assert process.stdout.decode("cp1252").splitlines()[1:] == ["return 7.00 ± 0.00", "length 1.00 ± 0.00"]


def test_module_that_changed_since_training_is_named(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("edited_helpers.py").write_text("SCALE = 1")
    fork = write_fork("a2c", {"import math\n": "import math\nimport edited_helpers\n"})
    run_command(fork, "--env-id", "CartPole-v1", "--total-timesteps", 1, "--run-dir", "run")
    messages = []
    for text in ["SCALE = 1  # the same code", "SCALE = -20"]:
        Path("edited_helpers.py").write_text(text)
        del sys.modules["edited_helpers"]
        capsys.readouterr()
        load_agent("run")
        messages.append(capsys.readouterr().err)
    assert messages == ["", "Changed since training: edited_helpers. Evaluating with the current code\n"]
