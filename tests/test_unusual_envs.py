"""Environments with side effects, unusual return types or faults: each trains correctly or gets a named error."""

import itertools
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import assert_same_run, read_csv, run_command
from toy_envs import Walk

from dacrl.common import Envs, UserError
from dacrl.common.config import RunConfig
from dacrl.common.errors import DivergenceError

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")  # Gymnasium's checker, which only warns
ENV_NUMBERS = itertools.count()


def register_env(entry_point):
    env_id = f"Unusual{next(ENV_NUMBERS)}-v0"
    gym.register(env_id, entry_point, max_episode_steps=23)
    return env_id


def train(env_class, *flags, run_dir="actual"):
    env_id = register_env(env_class)
    run_command("a2c", "--env-id", env_id, "--total-timesteps", 100, "--num-envs", 1, "--run-dir", run_dir, *flags)
    return [row["episodic_return"] for row in read_csv(f"{run_dir}/episodes.csv")]


def test_episode_seeds_fit_a_signed_32_bit_integer():
    envs = Envs(RunConfig(env_id="toy_envs:Five-v0", num_envs=200, seed=2**32 - 1))
    seeds = {instance.env.unwrapped.np_random_seed for instance in envs.instances}
    assert len(seeds) == 200
    assert 2**30 < max(seeds) < 2**31


def test_paths_are_relative_to_launch_directory_when_env_changes_directory():
    class ChangesDirectory(Walk):
        def __init__(self):
            super().__init__()
            os.chdir("assets")

    Path("assets").mkdir()
    launch_directory = Path.cwd()
    flags = "--env-id", register_env(ChangesDirectory), "--num-envs", 2
    run_command("a2c", *flags, "--total-timesteps", 60, "--run-dir", "expected")
    run_command("a2c", *flags, "--total-timesteps", 30, "--run-dir", "actual")
    run_command("a2c", "--resume", "actual", "--total-timesteps", 60)
    run_command("a2c", *flags, "--total-timesteps", 1, "--init-from", "actual")
    assert Path.cwd() == launch_directory
    assert_same_run("expected", "actual")
    assert len(list(Path("runs").iterdir())) == 1
    assert os.listdir("assets") == []


def test_env_can_train_a_model_in_step_and_reset():
    weight = torch.zeros(1, requires_grad=True)

    class TrainsModel(Walk):
        def reset(self, *, seed=None, options=None):
            (1000 * weight).sum().backward()
            return super().reset(seed=seed)

        def step(self, action):
            (weight * torch.ones(1)).sum().backward()
            return super().step(action)

    episode_count = len(train(TrainsModel))
    assert weight.grad.item() == 100 + 1000 * (episode_count + 1)


def test_task_switch_and_resume_open_one_instance_at_a_time():
    open_instances = set()

    class Exclusive(Walk):
        def __init__(self):
            super().__init__()
            assert not open_instances
            open_instances.add(self)

        def close(self):
            open_instances.remove(self)

    train(Exclusive, "--transfer-env-id", register_env(Exclusive))
    run_command("a2c", "--resume", "actual", "--total-timesteps", 150)
    assert torch.load("actual/checkpoint.pt")["envs"]["switched"]
    assert open_instances == set()


@pytest.mark.parametrize(
    "convert", [lambda x: np.array([x]), lambda x: np.array([[x]]), np.array, lambda x: torch.tensor([x])]
)
def test_one_element_reward_gives_same_run_as_scalar(convert):
    def make_wrapped():
        return gym.wrappers.TransformReward(Walk(), convert)

    assert train(make_wrapped) == train(Walk, run_dir="expected") != []


def test_vector_reward_is_refused():
    with pytest.raises(UserError, match=r"reward has shape \(2,\)"):
        train(lambda: gym.wrappers.TransformReward(Walk(), lambda reward: np.array([reward, reward])))


BOX = spaces.Box(0, 1, (3,))


@pytest.mark.parametrize("when", ["reset", "step"])
@pytest.mark.parametrize(
    ("space", "obs", "message"),
    [
        (BOX, np.zeros(1), r"shape \(1,\).*shape \(3,\)"),
        (BOX, np.zeros(4), r"shape \(4,\).*shape \(3,\)"),
        (spaces.Dict(a=BOX, b=BOX), {"a": np.zeros(2), "b": np.zeros(4)}, r"shape \(2,\).*shape \(3,\)"),
        (spaces.MultiBinary(3), np.zeros(1), r"shape \(1,\).*shape \(3,\)"),
        (spaces.Discrete(4), -1, r"-1 is outside.*Discrete\(4\)"),
        (spaces.Discrete(4), 4, "4 is outside"),
        (spaces.Discrete(4, start=1), 0, "0 is outside"),
        (spaces.Tuple([BOX, spaces.Discrete(2)]), (np.zeros(3), -2), "-2 is outside"),
        (spaces.MultiDiscrete([2, 2]), np.array([2, 0]), r"\[2 0\] is outside"),
    ],
)
def test_invalid_observation_is_refused(space, obs, message, when):
    class Invalid(gym.Env):
        observation_space, action_space = space, spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return obs if when == "reset" else space.sample(), {}

        def step(self, action):
            return obs, 0.0, True, False, {}

    with pytest.raises(UserError, match=message):
        Envs(RunConfig(env_id=register_env(Invalid))).step(torch.zeros(1, dtype=torch.long))


@pytest.mark.parametrize("env_id", ["HalfCheetah-v5", "dm_control/cheetah-run"])
def test_unstable_simulation_stops_the_run(env_id):
    if env_id.startswith("dm_control"):
        pytest.importorskip("dm_control")
    envs, action = Envs(RunConfig(env_id=env_id)), torch.zeros(1, 6)
    envs.step(action)
    task = envs.instances[0].env.unwrapped
    (task.data if env_id == "HalfCheetah-v5" else task.env.physics.data).qvel[3] = 1e30
    with pytest.raises(DivergenceError, match=r"QVEL|QPOS"):
        envs.step(action)
    Envs(RunConfig(env_id="HalfCheetah-v5")).step(action)  # a later run in this process is unaffected
