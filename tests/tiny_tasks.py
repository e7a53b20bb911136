"""Tiny environments for the tests of the equations and of learning, as `tiny_tasks:Name-v0`."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Noise(gym.Env):
    """Random observations and rewards. Some episodes terminate, and the others are truncated."""

    def __init__(self, action_space):
        self.observation_space, self.action_space = spaces.Box(-np.inf, np.inf, (5,), float), action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(size=5), {}

    def step(self, action):
        return self.np_random.normal(size=5), self.np_random.normal(), self.np_random.random() < 0.15, False, {}


class Cues(gym.Env):
    """Answer three random cues. The only reward, at the last step, is the fraction correct: 0.5 for a random policy."""

    LENGTH = 3

    def __init__(self, action_space):
        self.observation_space, self.action_space = spaces.Box(0, self.LENGTH, (3,), float), action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = self.correct_count = 0
        return self.get_observation(), {}

    def step(self, action):
        self.correct_count += (action.item() > 2.5) == self.cue
        self.time += 1
        terminated = self.time == self.LENGTH
        return self.get_observation(), terminated * self.correct_count / self.LENGTH, terminated, False, {}

    def get_observation(self):
        self.cue = self.np_random.random() < 0.5
        return np.array([self.cue, self.time, self.correct_count], float)


class PartlyEndless(Noise):
    """The first `endless_count` instances never end an episode. The others terminate after 3 steps."""

    endless_instances: ClassVar = set()

    def __init__(self, action_space, endless_count):
        super().__init__(action_space)
        if len(self.endless_instances) < endless_count:
            self.endless_instances.add(self)

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return super().reset(seed=seed)

    def step(self, action):
        self.step_count += 1
        return super().step(action)[0], 1.0, self.step_count == 3 and self not in self.endless_instances, False, {}

    def close(self):
        self.endless_instances.discard(self)


def register_task(name, env, action_space, **options):
    gym.register(f"{name}-v0", env, kwargs={"action_space": action_space}, disable_env_checker=True, **options)


register_task("NoiseBox", Noise, spaces.Box(-1, 1, (2,)), max_episode_steps=5)
register_task("NoiseBox17", Noise, spaces.Box(-1, 1, (17,)), max_episode_steps=5)
register_task("NoiseDiscrete", Noise, spaces.Discrete(3), max_episode_steps=5)
register_task("CuesBox", Cues, spaces.Box(1, 4, (1,)))
register_task("CuesDiscrete", Cues, spaces.Discrete(2, start=2))
register_task("PartlyEndless", PartlyEndless, spaces.Discrete(2))
