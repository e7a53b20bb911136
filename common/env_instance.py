"""One environment and its running episode: validates what the environment returns, and records it for replay."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from dacrl.common.env_registry import Env, instability_warnings
from dacrl.common.errors import DivergenceError, UserError
from dacrl.common.normalization import Array


def get_discrete_index(space: Any, obs: Any) -> int:
    index = int(obs) - int(space.start)
    if not 0 <= index < int(space.n):
        raise UserError(f"the observation {obs} is outside its space, {space}.")
    return index


def flatten_observation(space: spaces.Space[Any], obs: Any) -> Array:
    """gymnasium.spaces.flatten, which by itself accepts a wrong size or a negative index."""
    if type(space) is spaces.Box:  # first, because it is the common case
        flat = np.asarray(obs, space.dtype).ravel()
        if flat.size == space.low.size:
            return flat
    if isinstance(space, spaces.Dict):
        return np.concatenate([flatten_observation(part, obs[key]) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return np.concatenate([flatten_observation(*pair) for pair in zip(space, obs, strict=True)])
    if space.shape is not None and np.size(obs) != math.prod(space.shape):
        raise UserError(f"an observation has shape {np.shape(obs)}, but its space has shape {space.shape}.")
    if isinstance(space, spaces.Discrete):
        get_discrete_index(space, np.ravel(obs)[0])
    if isinstance(space, spaces.MultiDiscrete) and ((obs < space.start) | (obs >= space.start + space.nvec)).any():
        raise UserError(f"the observation {obs} is outside its space, {space}.")
    return np.asarray(spaces.flatten(space, obs))


class EnvInstance:
    """MuJoCo's state cannot be restored exactly, so a checkpoint holds the episode's seed and actions instead."""

    def __init__(self, env: Env) -> None:
        self.env = env

    def reset(self, seed: int) -> None:
        self.obs, self.info = self.env.reset(seed=seed)
        self.seed, self.actions = seed, bytearray()  # bytes are compact, and an episode may never end
        self.episodic_return, self.episodic_length = 0.0, 0
        self.success: bool | None = None  # None until an info reports it
        instability_warnings.clear()  # some tasks reject unstable initial states themselves

    def step(self, env_action: Any, recorded_action: bytes) -> tuple[float, bool, bool]:
        """Returns the reward, terminated, and done (terminated or truncated)."""
        reward: Any
        self.obs, reward, terminated, truncated, self.info = self.env.step(env_action)
        if instability_warnings:
            raise DivergenceError(f"MuJoCo reports: {instability_warnings.pop()} Check the model and its time step.")
        if getattr(reward, "ndim", 0):
            if math.prod(reward.shape) != 1:
                raise UserError(f"a reward has shape {tuple(reward.shape)}, but must be a single number.")
            reward = reward.item()
        reward = float(reward)
        self.actions += recorded_action
        self.episodic_length += 1
        self.episodic_return += reward
        if not math.isfinite(self.episodic_return):
            raise DivergenceError(f"the environment returned a reward of {reward}.")
        if "success" in self.info or "is_success" in self.info:
            self.success = bool(self.success or self.info.get("success") or self.info.get("is_success"))
        return reward, bool(terminated), bool(terminated or truncated)

    def replay(self, seed: int, env_actions: Array, recorded_actions: Array) -> bool:
        """Returns whether the episode is still running after these actions."""
        self.reset(seed)
        for env_action, recorded_action in zip(env_actions, recorded_actions, strict=True):
            _, _, done = self.step(env_action, recorded_action.tobytes())
            if done:
                return False
        return True
