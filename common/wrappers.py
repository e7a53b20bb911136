"""Wrappers for --env-wrappers."""

from typing import Any

import gymnasium as gym


class SuccessOnReward(gym.Wrapper[Any, Any, Any, Any]):
    """Reports a termination with a positive reward as a success, for tasks such as MiniGrid's that report none."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, info | {"success": terminated and float(reward) > 0}
