"""Small environments for the tests of common/, as toy_envs:NAME-v0."""

import itertools

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Walk(gym.Env):
    """A noisy walk in which everything depends on all the actions so far. It can terminate, and has a time limit."""

    on_step = None  # tests set this, to intervene at a chosen step

    def __init__(self, sign=1.0, discrete=False):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.action_space = spaces.Discrete(3, start=-1) if discrete else spaces.Box(-2, 2, (2,))
        self.sign = sign

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.normal(size=2)
        return self.x.copy(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.x += 0.3 * action + 0.3 * self.np_random.normal(size=2)
        result = self.x.copy(), self.sign * self.x[0], bool(abs(self.x[1]) > 2), False, {}
        return (Walk.on_step(result) if Walk.on_step else None) or result


class Unseeded(Walk):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=next(UNIQUE_SEEDS))


class Counter(gym.Env):
    """The observation and the reward are the step number. It terminates after `length` steps."""

    def __init__(self, length=99, scale=1.0):
        self.observation_space, self.action_space = spaces.Box(0, 99, (1,)), spaces.Discrete(2)
        self.length, self.scale = length, scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.full(1, self.t, np.float32), self.scale * self.t, self.t == self.length, False, {}


class Spaces(gym.Env):
    """Random observations from any space. It records the actions that it receives."""

    def __init__(self, observations=None, actions=None):
        self.observation_space = spaces.Box(0, 1, (2,)) if observations is None else observations
        self.action_space = spaces.Discrete(2) if actions is None else actions
        self.received = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action))
        self.received.append(action)
        return self.observation_space.sample(), 1.0, False, False, {}


UNIQUE_SEEDS = itertools.count()
IMAGE = spaces.Box(0, 255, (8, 8, 3), np.uint8)
NESTED = spaces.Dict(a=spaces.Box(0, 1, (2, 3)), b=spaces.Tuple([spaces.Discrete(3, start=5), spaces.MultiBinary(2)]))
SKEWED = spaces.Box(np.float32([[0, -5], [10, 0.1]]), np.float32([[1, -3], [30, 0.7]]))

for name, entry, limit, kwargs in [
    ("Walk", Walk, 23, {}),
    ("WalkBack", Walk, 23, {"sign": -1.0}),
    ("WalkDiscrete", Walk, 23, {"discrete": True}),
    ("Unseeded", Unseeded, 23, {}),
    ("Terminates", Counter, None, {"length": 3}),
    ("Truncates", Counter, 3, {}),
    ("Five", Counter, 5, {}),
    ("FiveNegated", Counter, 5, {"scale": -1.0}),
    ("Endless", Spaces, None, {}),
    ("Nested", Spaces, 5, {"observations": NESTED, "actions": SKEWED}),
    ("OneHot", Spaces, 5, {"observations": spaces.Discrete(4, start=-2), "actions": spaces.Discrete(3, start=7)}),
    ("Scalars", Spaces, 5, {"observations": spaces.Box(0, 1, ()), "actions": spaces.Box(2, 3, ())}),
    ("Unit", Spaces, 5, {"actions": spaces.Box(-1, 1, (3,))}),
    ("Integers", Spaces, 5, {"actions": spaces.Box(0, 4, (1,), np.int64)}),
    ("Image", Spaces, 5, {"observations": IMAGE}),
    ("NestedImage", Spaces, 5, {"observations": spaces.Dict(pixels=IMAGE)}),
    ("OccupancyGrid", Spaces, 5, {"observations": spaces.Box(0, 1, (38, 38, 1), np.uint8)}),
    ("Sequence", Spaces, 5, {"observations": spaces.Sequence(spaces.Discrete(2))}),
    ("MultiDiscrete", Spaces, 5, {"actions": spaces.MultiDiscrete([2, 3], start=[5, -1])}),
    ("MultiBinary", Spaces, 5, {"actions": spaces.MultiBinary([2, 2])}),
    ("ManyCombinations", Spaces, 5, {"actions": spaces.MultiBinary(64)}),
    ("DictActions", Spaces, 5, {"actions": spaces.Dict(move=spaces.Discrete(2))}),
    ("Unbounded", Spaces, 5, {"actions": spaces.Box(np.float32([-1, 0]), np.float32([1, np.inf]))}),
]:
    gym.register(f"{name}-v0", entry, max_episode_steps=limit, kwargs=kwargs)
