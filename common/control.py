"""The dm_control suite and the paper's four extra tasks, as Gymnasium's dm_control/DOMAIN-TASK-v0."""

import os
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

os.environ.setdefault("MUJOCO_GL", "disable")  # dm_control selects its backend on import; training needs none

from dm_control import suite
from dm_control.rl.control import PhysicsError
from dm_control.utils.rewards import tolerance

from dacrl.common.errors import DivergenceError


def compute_upright_reward(physics: Any, height: float) -> Any:
    standing = tolerance(physics.torso_height(), bounds=(height, np.inf), margin=height / 2)
    return (3 * standing + (1 + physics.torso_upright()) / 2) / 4


def compute_squat_reward(physics: Any) -> Any:
    return compute_upright_reward(physics, 0.6)


def compute_walk_backward_reward(physics: Any) -> Any:
    speed = -physics.horizontal_velocity()
    moving = tolerance(speed, bounds=(1, np.inf), margin=0.5, value_at_margin=0.5, sigmoid="linear")
    return compute_upright_reward(physics, 1.2) * (5 * moving + 1) / 6


def compute_run_backward_reward(physics: Any) -> Any:
    return tolerance(-physics.speed(), bounds=(10, np.inf), margin=10, value_at_margin=0, sigmoid="linear")


def compute_downleft_reward(physics: Any) -> Any:
    return tolerance(-physics.upright(), bounds=(1, 1), margin=1)


# Each is a stock task with another reward.
EXTRA_TASKS = {
    ("cheetah", "backward"): ("run", compute_run_backward_reward),
    ("fish", "downleft"): ("upright", compute_downleft_reward),
    ("walker", "squat"): ("stand", compute_squat_reward),
    ("walker", "backward"): ("walk", compute_walk_backward_reward),
}


def concatenate_observation(observation: dict[str, Any]) -> NDArray[np.float64]:
    return np.concatenate(list(observation.values()), axis=None, dtype=np.float64)


class ControlEnv(gym.Env[NDArray[np.float64], NDArray[np.float64]]):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, domain: str, task: str, render_mode: str | None = None) -> None:
        base_task, reward = EXTRA_TASKS.get((domain, task), (task, None))
        self.env = suite.load(domain, base_task, task_kwargs={"random": 0})  # lqr draws its model from this seed
        if reward:
            self.env.task.get_reward = reward
        if (domain, task) == ("cheetah", "backward"):  # the floor is endless, but it is drawn only ahead of the start
            self.env.physics.named.model.geom_pos["ground", "x"] *= -1
        if (domain, task) == ("quadruped", "escape"):
            # Its reset uploads the terrain to a GL context, and would create one. Expose that only for rendering.
            physics = type(self.env.physics)
            contexts = property(lambda p: physics.contexts.fget(p) if render_mode else None)
            self.env.physics.__class__ = type(physics.__name__, (physics,), {"contexts": contexts})
        actions = self.env.action_spec()
        size = sum(int(np.prod(spec.shape)) for spec in self.env.observation_spec().values())
        self.action_space = gym.spaces.Box(actions.minimum, actions.maximum, actions.shape, np.float64)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,), np.float64)
        self.render_mode = render_mode
        self.metadata = self.metadata | {"render_fps": round(1 / self.env.control_timestep())}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[NDArray[np.float64], dict[str, Any]]:
        super().reset(seed=seed)
        self.env.task.random.seed(self.np_random.integers(2**32))
        return concatenate_observation(self.env.reset().observation), {}

    def step(self, action: NDArray[np.float64]) -> tuple[NDArray[np.float64], float, bool, bool, dict[str, Any]]:
        try:
            step = self.env.step(action)
        except PhysicsError as error:
            raise DivergenceError(str(error)) from None
        terminated = step.last() and step.discount == 0  # a time limit keeps the discount at 1
        return (
            concatenate_observation(step.observation),
            float(step.reward),
            terminated,
            step.last() and not terminated,
            {},
        )

    def render(self) -> Any:
        return self.env.physics.render(camera_id=0)


for domain, task in [*suite.ALL_TASKS, *EXTRA_TASKS]:
    if (env_id := f"dm_control/{domain}-{task}-v0") not in gym.registry:  # this module has two import names
        gym.register(env_id, "dacrl.common.control:ControlEnv", kwargs={"domain": domain, "task": task})
