"""Parallel environments as the scripts see them: flat, normalized observations, and actions scaled to ±1."""

import contextlib
import functools
import math
import os
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from dacrl.common.config import make_run_config
from dacrl.common.env_instance import EnvInstance, flatten_observation, get_discrete_index
from dacrl.common.env_registry import make_env
from dacrl.common.errors import DivergenceError, UserError
from dacrl.common.normalization import Array, RunningMeanStd

MINUS_ONE, ONE = np.array(-1, np.float32), np.array(1, np.float32)


class Envs:
    """N instances of a task, each of which resets itself when its episode ends.

    For the next action: `obs` (N, D), its unnormalized `raw_obs`, their `obs_infos`, and `first` (N,), which is true
    at an episode's first step. From the last step, before any reset: `raw_next_obs` and `infos`.
    """

    def __init__(self, args: object) -> None:
        self.config = config = make_run_config(args)
        self.launch_directory = Path.cwd()  # an environment may change the working directory
        self.instances: list[EnvInstance] = []
        self.module_names = {name.rpartition(":")[0] for name in config.env_wrappers}  # the code that defines the tasks
        if config.transfer_env_id:  # one task at a time, in case it holds an exclusive resource
            self._open_instances(config.transfer_env_id, 1)
            second_spaces = self.observation_space, self.action_space
        random.seed(config.seed)  # for environments that use the global generators
        np.random.seed(config.seed)  # noqa: NPY002
        self._open_instances(config.env_id, config.num_envs)
        if config.transfer_env_id:
            self._check_same_spaces(*second_spaces)

        self.discrete = isinstance(self.action_space, spaces.Discrete)
        self.obs_size, self.action_size = spaces.flatdim(self.observation_space), spaces.flatdim(self.action_space)
        self.action_dtype = np.int64 if self.discrete else np.float32
        if isinstance(box := self.action_space, spaces.Box):
            self.low, self.high = box.low.astype(float).reshape(1, -1), box.high.astype(float).reshape(1, -1)
            self.center, self.radius = (self.high + self.low) / 2, (self.high - self.low) / 2
            self.is_unit_box = len(box.shape) == 1 and box == spaces.Box(-1, 1, box.shape, np.float32)

        self.to_tensor: Callable[[Array], Tensor] = torch.from_numpy
        if config.device != "cpu":
            self.to_tensor = functools.partial(torch.as_tensor, device=config.device)
        self.steps, self.episodes_started, self.switched = 0, 0, False
        self.update_statistics = True  # evaluation keeps the saved ones
        self.obs_statistics, self.return_statistics = RunningMeanStd(self.obs_size), RunningMeanStd()
        self.discounted_returns = np.zeros(config.num_envs)
        self.finished_episodes: list[dict[str, Any]] = []  # rows for episodes.csv
        self.obs: Tensor
        self.reset()

    def step(self, action: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns the reward, the next observation before any reset, terminated, and done (terminated or truncated)."""
        # This runs at every step, and each NumPy or torch call costs about 1 µs, so it makes as few as possible.
        actions = np.array(action.tolist(), self.action_dtype)
        env_actions = self.scale_actions(actions)
        self.steps += len(self.instances)
        with self.env_context():
            results = [x.step(env_actions[n], actions[n].tobytes()) for n, x in enumerate(self.instances)]
            rewards, terminated, done = zip(*results, strict=True)
            self.raw_next_obs, self.infos = self._read_observations(), self.obs_infos
            reward = self._scale_rewards(rewards)
            has_reset = any(done)
            if has_reset:
                for index in np.flatnonzero(done).tolist():
                    self.finish_episode(index)
        self.raw_obs = self._read_observations() if has_reset else self.raw_next_obs.copy()
        obs = self._normalize_array(self.raw_obs, self.update_statistics)
        next_obs = self._normalize_array(self.raw_next_obs) if has_reset else obs.copy()
        to_tensor = self.to_tensor  # no two results share memory, so the script may modify them
        self.obs, self.first = to_tensor(obs), to_tensor(np.array(done))
        return to_tensor(reward), to_tensor(next_obs), to_tensor(np.array(terminated)), to_tensor(np.array(done))

    def step_tabular(self, action: int) -> tuple[float, int, bool, bool]:
        """`step` for one instance with Discrete spaces, on indices instead of tensors. It updates no tensor here."""
        self.steps += 1
        env_action = action + int(self.action_space.start)  # type: ignore[attr-defined]
        reward, terminated, done = self.instances[0].step(env_action, action.to_bytes(8, sys.byteorder))
        next_state = self.get_state_index()
        if done:
            self.finish_episode(0)
        return reward, next_state, terminated, done

    def get_state_index(self) -> int:
        """The current Discrete observation of the first instance, from 0."""
        return get_discrete_index(self.observation_space, self.instances[0].obs)

    @property
    def obs_infos(self) -> list[dict[str, Any]]:
        return [instance.info for instance in self.instances]

    def normalize(self, raw_obs: Array) -> Tensor:
        """Flat observations (B, D) as the policy sees them, under the current statistics."""
        return self.to_tensor(self._normalize_array(raw_obs))

    def scale_actions(self, actions: Array) -> Array:
        """The policy's actions (B, ...) in the environment's action space."""
        space: Any = self.action_space
        if self.discrete:
            return np.asarray(actions + space.start, space.dtype)
        if self.is_unit_box:  # the paper's single tasks need only the clip
            return np.minimum(np.maximum(actions, MINUS_ONE), ONE)
        scaled: Array = np.minimum(np.maximum(self.center + self.radius * actions, self.low), self.high)
        return (scaled if space.dtype.kind == "f" else scaled.round()).astype(space.dtype).reshape(-1, *space.shape)

    def finish_episode(self, index: int) -> None:
        """Record the episode of one instance, and start its next."""
        instance = self.instances[index]
        row = {"global_step": self.steps, "episodic_return": instance.episodic_return}
        row |= {"episodic_length": instance.episodic_length}
        success = {} if instance.success is None else {"success": int(instance.success)}
        self.finished_episodes.append(row | {"env_id": self.env_id} | success)
        self._start_episode(index)

    def reset(self) -> None:
        """Discard the running episodes and start new ones."""
        for index in range(len(self.instances)):
            self._start_episode(index)
        self.raw_obs = self._read_observations()
        self.obs = self.to_tensor(self._normalize_array(self.raw_obs, self.update_statistics))
        self.raw_next_obs, self.infos = self.raw_obs.copy(), self.obs_infos
        self.first = self.to_tensor(np.ones(len(self.instances), bool))

    def switch_task(self) -> None:
        """The normalizer keeps its statistics."""
        self._open_instances(str(self.config.transfer_env_id), self.config.num_envs)
        self.switched = True
        self.reset()

    def close(self) -> None:
        while self.instances:
            self.instances.pop().env.close()
        os.chdir(self.launch_directory)

    def state_dict(self) -> dict[str, Any]:
        shape = (-1,) if self.discrete else (-1, self.action_size)
        actions = [np.frombuffer(bytes(x.actions), self.action_dtype).reshape(shape) for x in self.instances]
        return {
            "steps": self.steps,
            "started": self.episodes_started,
            "switched": self.switched,
            "obs_moments": self.obs_statistics.state_dict(),
            "return_moments": self.return_statistics.state_dict(),
            "sizes": [self.obs_size, self.action_size, self.discrete],
            "raw": torch.tensor(self._read_observations()),
            "discounted": torch.tensor(self.discounted_returns),
            "episodes": [[x.seed, torch.tensor(actions[n]), x.episodic_return] for n, x in enumerate(self.instances)],
        }

    def load_statistics(self, state: dict[str, Any]) -> None:
        """Take the normalizer from another run's state_dict."""
        sizes = [self.obs_size, self.action_size, self.discrete]
        if state["sizes"] != sizes:
            stored, current = (
                f"{obs_size} inputs and {action_size} {'Discrete' if discrete else 'Box'} actions"
                for obs_size, action_size, discrete in (state["sizes"], sizes)
            )
            raise UserError(
                f"the stored agent has {stored}, but {self.env_id} has {current}. Use the run's --env-id and wrappers."
            )
        self.obs_statistics.load_state_dict(state["obs_moments"])
        self.return_statistics.load_state_dict(state["return_moments"])
        self.obs = self.normalize(self.raw_obs)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["switched"]:
            self.switch_task()
        self.load_statistics(state)
        self.steps, self.episodes_started = state["steps"], state["started"]
        self.discounted_returns = state["discounted"].numpy()
        for index, (seed, actions, episodic_return) in enumerate(state["episodes"]):
            instance = self.instances[index]
            is_running = instance.replay(seed, self.scale_actions(actions.numpy()), actions.numpy())
            same_obs = np.array_equal(flatten_observation(self.observation_space, instance.obs), state["raw"][index])
            if not (is_running and same_obs and instance.episodic_return == episodic_return):
                print(f"{self.env_id} (instance {index}) did not replay identically, so its episode restarts")
                self._start_episode(index)
        self.raw_obs, self.infos = self._read_observations(), self.obs_infos
        self.obs = self.normalize(self.raw_obs)
        self.first = self.to_tensor(np.array([not instance.episodic_length for instance in self.instances]))

    def _open_instances(self, env_id: str, count: int) -> None:
        self.close()
        self.env_id = env_id
        for _ in range(count):
            os.chdir(self.launch_directory)
            env = make_env(env_id, self.config.env_kwargs, self.config.env_wrappers)
            self.instances.append(EnvInstance(env))
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.module_names |= {env_id.rpartition(":")[0], type(env.unwrapped).__module__}
        # A user's environment may train a model, which the script's inference mode forbids. Leaving it costs 7 µs.
        is_builtin = str(getattr(env.unwrapped.spec, "entry_point", "")).startswith(("gymnasium.", "dacrl."))
        self.env_context: Any = functools.partial(torch._C._InferenceMode, False)
        if is_builtin and not self.config.env_wrappers:
            self.env_context = contextlib.nullcontext

    def _check_same_spaces(self, observation_space: spaces.Space[Any], action_space: spaces.Space[Any]) -> None:
        for name, second in {"observation_space": observation_space, "action_space": action_space}.items():
            if getattr(self, name) != second:
                self.close()
                pair = " ".join(f"{getattr(self, name)} and {second}".split())
                raise UserError(f"the two tasks differ in their {name}: {pair}. Choose a pair that matches.")

    def _start_episode(self, index: int) -> None:
        # A seed for each episode makes it replayable, and shares no random stream with another run.
        seed = int(np.random.SeedSequence([self.config.seed, self.episodes_started]).generate_state(1)[0])
        seed %= 2**31  # some simulators take a signed 32-bit integer
        self.episodes_started += 1
        self.discounted_returns[index] = 0
        self.instances[index].reset(seed)

    def _read_observations(self) -> Array:
        raw_obs = np.array([flatten_observation(self.observation_space, x.obs) for x in self.instances], float)
        if not math.isfinite(np.vdot(raw_obs, raw_obs)):
            raise DivergenceError("the environment returned a NaN or inf observation.")
        return raw_obs

    def _normalize_array(self, raw_obs: Array, update_statistics: bool = False) -> Array:
        if not self.config.norm_obs:
            return raw_obs.astype(np.float32)
        statistics = self.obs_statistics
        return statistics.scale(statistics.update(raw_obs) if update_statistics else raw_obs - statistics.mean)

    def _scale_rewards(self, rewards: tuple[float, ...]) -> Array:
        if not self.config.norm_reward:
            return np.array(rewards, np.float32)
        self.discounted_returns = self.config.gamma * self.discounted_returns + rewards
        self.return_statistics.update(self.discounted_returns)
        return self.return_statistics.scale(np.array(rewards))
