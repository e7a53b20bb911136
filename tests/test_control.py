"""The dm_control suite and the paper's extra tasks, on the real simulator."""

import importlib.util
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import import_script

from dacrl.common import Envs
from dacrl.common.env_registry import make_env, resolve_env_id
from dacrl.common.errors import UserError

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("dm_control"), reason="dm_control is not installed")


def make_task(env_id):
    return make_env(env_id, {}, ())


def compute_reward(task, qpos=(), qvel=()):
    env = make_task(f"dm_control/{task}").unwrapped.env
    with env.physics.reset_context():
        for name, value in dict(qpos).items():
            env.physics.named.data.qpos[name] = value
        for name, value in dict(qvel).items():
            env.physics.named.data.qvel[name] = value
    return env.task.get_reward(env.physics)


@pytest.mark.parametrize(("speed", "reward"), [(-12, 1), (-10, 1), (-2.5, 0.25), (0, 0), (5, 0)])
def test_cheetah_backward(speed, reward):
    assert compute_reward("cheetah-backward", qvel={"rootx": speed}) == pytest.approx(reward)


# The torso starts upright, 1.3 high. One margin under the threshold, the standing term is 0.1.
@pytest.mark.parametrize(
    ("height", "tilt", "standing", "upright"),
    [(1.3, 0, 1, 1), (0.61, 0, 1, 1), (0.45, 0, 0.1**0.25, 1), (0.3, 0, 0.1, 1), (0.7, math.pi / 2, 1, 0.5)],
)
def test_walker_squat(height, tilt, standing, upright):
    actual = compute_reward("walker-squat", qpos={"rootz": height - 1.3, "rooty": tilt})
    assert actual == pytest.approx((3 * standing + upright) / 4)


@pytest.mark.parametrize(
    ("speed", "height", "moving", "standing"),
    [(-2, 1.3, 1, 1), (-0.5, 1.3, 0.5, 1), (0, 1.3, 0, 1), (1, 1.3, 0, 1), (-2, 0.6, 1, 0.1)],
)
def test_walker_backward(speed, height, moving, standing):
    actual = compute_reward("walker-backward", qpos={"rootz": height - 1.3}, qvel={"rootx": speed})
    assert actual == pytest.approx((3 * standing + 1) / 4 * (5 * moving + 1) / 6)
    assert actual == pytest.approx(compute_reward("walker-walk", qpos={"rootz": height - 1.3}, qvel={"rootx": -speed}))


@pytest.mark.parametrize(("roll", "reward"), [(math.pi, 1), (math.pi / 2, 0.1), (0, 1e-4)])
def test_fish_downleft(roll, reward):
    pose = [0, 0, 0.1, math.cos(roll / 2), math.sin(roll / 2), 0, 0]
    assert compute_reward("fish-downleft", qpos={"root": pose}) == pytest.approx(reward)


@pytest.mark.parametrize(
    ("extra", "base"),
    [
        ("cheetah-backward", "cheetah-run"),
        ("fish-downleft", "fish-upright"),
        ("walker-squat", "walker-stand"),
        ("walker-backward", "walker-walk"),
    ],
)
def test_extra_task_differs_from_base_task_only_in_reward(extra, base):
    trajectories = []
    for env in [make_task(f"dm_control/{extra}-v0"), make_task(f"dm_control/{base}")]:
        env.reset(seed=3)
        env.action_space.seed(0)
        trajectories.append([env.step(env.action_space.sample()) for _ in range(1000)])
    extra_steps, base_steps = (list(zip(*steps, strict=True)) for steps in trajectories)
    np.testing.assert_array_equal(extra_steps[0], base_steps[0])
    assert extra_steps[1] != base_steps[1]
    assert not any(extra_steps[2])
    assert extra_steps[3] == (False,) * 999 + (True,)  # a time limit, so the critic bootstraps


def test_every_task_of_the_suite_steps():
    resolve_env_id("dm_control/cheetah-run")
    from dm_control import suite

    for domain, task in suite.ALL_TASKS:
        if domain != "lqr":
            envs = Envs(import_script("ppo").Args(env_id=f"dm_control/{domain}-{task}"))
            reward, next_obs, *_ = envs.step(torch.zeros(1, envs.action_size))
            assert 0 <= reward.item() <= 1
            assert next_obs.shape == (1, envs.obs_size)


@pytest.mark.parametrize("task", ["lqr-lqr_2_1", "lqr-lqr_6_2"])
def test_lqr_needs_action_bounds(task):
    with pytest.raises(UserError, match=r"unbounded.*TransformAction"):
        make_task(f"dm_control/{task}")

    def make_bounded_env():
        env = gym.make(f"common.control:dm_control/{task}-v0")
        return gym.wrappers.TransformAction(env, lambda a: a, gym.spaces.Box(-1, 1, env.action_space.shape))

    gym.register(name := f"Bounded_{task}-v0", make_bounded_env, max_episode_steps=2)
    envs = Envs(import_script("ppo").Args(env_id=name))
    assert [envs.step(torch.ones(1, envs.action_size))[3].item() for _ in range(2)] == [False, True]


def test_unstable_physics_raises_divergence_error():
    env = make_task("dm_control/cartpole-balance")
    env.reset(seed=0)
    env.unwrapped.env.physics.data.qvel[:] = 1e20
    with pytest.raises(UserError, match="diverged"):
        env.step(np.zeros(1))
