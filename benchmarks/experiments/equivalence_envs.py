"""The environments of the equivalence check. This file imports nothing of the project, so any revision can use it."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Step = tuple[Any, float, bool, bool, dict[str, Any]]
TIME_LIMIT = 7


class RandomWalk(gym.Env[Any, Any]):
    """Some of its episodes terminate before the time limit.

    The observation at the time limit, which the normalizer's statistics exclude, has an outlier of each sign that
    reaches the clip. Another component has a variance near the normalizer's epsilon.
    """

    def __init__(self, action_space: spaces.Space[Any], reward_scale: float = 1.0) -> None:
        self.action_space, self.reward_scale = action_space, reward_scale
        self.observation_space = spaces.Dict(
            position=spaces.Box(-np.inf, np.inf, (2,), np.float64), extra=spaces.Box(-1, 1, (3,), np.float64)
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.position, self.step_count = self.np_random.normal(scale=0.5, size=2), 0
        return self.make_observation(), {}

    def step(self, action: Any) -> Step:
        self.step_count += 1
        self.position = self.position + 0.3 * np.asarray(action) + self.np_random.normal(scale=0.2, size=2)
        reward = self.reward_scale * (1 + self.position[0])
        return self.make_observation(), reward, bool(abs(self.position[1]) > 1), False, {}

    def make_observation(self) -> dict[str, Any]:
        outlier = float(self.step_count == TIME_LIMIT)
        return {"position": self.position, "extra": np.array([outlier, -outlier, 1e-4 * self.position[0]])}


class Corridor(gym.Env[Any, Any]):
    """Discrete observations and actions, for tabular scripts too. Both ends terminate the episode."""

    def __init__(self, reward_scale: float = 1.0) -> None:
        self.observation_space, self.action_space = spaces.Discrete(7), spaces.Discrete(3, start=-1)
        self.reward_scale = reward_scale
        initiation = np.arange(7).reshape(-1, 1) != [1, 5]  # of two options, which move left and right
        self.option_tables = initiation, np.tile([0, 2], (7, 1)), np.where(initiation, 0.3, 1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.cell = int(self.np_random.integers(1, 6))
        return self.cell, {}

    def step(self, action: Any) -> Step:
        self.cell += int(action)
        return self.cell, self.reward_scale * (self.cell - 2), self.cell in (0, 6), False, {}


UNIT_BOX = spaces.Box(-1, 1, (2,))
ENVIRONMENTS: dict[str, tuple[Any, dict[str, Any]]] = {
    "Walk": (RandomWalk, {"action_space": UNIT_BOX}),
    "WalkReversed": (RandomWalk, {"action_space": UNIT_BOX, "reward_scale": -0.1}),
    "WalkNonUnit": (RandomWalk, {"action_space": spaces.Box(np.array([0, -2], "f"), np.array([3, 1], "f"))}),
    "WalkInteger": (RandomWalk, {"action_space": spaces.Box(-2, 2, (2,), np.int64)}),
    "WalkMultiDiscrete": (RandomWalk, {"action_space": spaces.MultiDiscrete([2, 3], start=[0, -1])}),
    "Corridor": (Corridor, {}),
    "CorridorReversed": (Corridor, {"reward_scale": -0.1}),
}
for name, (entry_point, kwargs) in ENVIRONMENTS.items():
    gym.register(f"{name}-v0", entry_point, max_episode_steps=TIME_LIMIT, kwargs=kwargs)
