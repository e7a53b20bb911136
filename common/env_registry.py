"""Builds a Gymnasium environment from an id, keyword arguments and wrappers, and checks its spaces."""

import copy
import importlib
import importlib.util
import math
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import find_highest_version, get_env_id, parse_env_id

import dacrl.common.four_rooms  # noqa: F401  registers its ids
from dacrl.common.errors import UserError

Env = gym.Env[Any, Any]
MAX_ACTION_COMBINATIONS = 4096
instability_warnings: list[str] = []  # MuJoCo only warns and resets its state; EnvInstance.step raises


def handle_mujoco_warning(message: str) -> None:
    """With a handler set, MuJoCo writes no MUJOCO_LOG.TXT."""
    if "simulation is unstable" in message:
        instability_warnings.append(message)
    elif "settotalmass" not in message:  # both stock cheetah models use it, and no user can change that
        warnings.warn(f"MuJoCo: {message}", RuntimeWarning, stacklevel=1)


def import_user_module(name: str) -> ModuleType:
    """The working directory has priority, so that no file in algorithms/ or benchmarks/ shadows the module."""
    not_found = UserError(f"the module {name!r} is neither in the working directory nor installed. Write module:Name.")
    if not name or name.startswith("."):
        raise not_found
    directory = os.getcwd()
    # These stay, for the module's later imports. The second provides the name `common.control`.
    sys.path += [path for path in [directory, str(Path(__file__).resolve().parents[1])] if path not in sys.path]
    sys.path.insert(0, directory)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # an import inside the user's module failed
            raise
        raise not_found from None
    finally:
        sys.path.remove(directory)


def resolve_env_id(env_id: str) -> str:
    """Import the module that registers this id, and return the id's key in Gymnasium's registry."""
    module_name, _, name = env_id.rpartition(":")
    if module_name:
        import_user_module(module_name)
    if name.startswith("dm_control/"):
        if not importlib.util.find_spec("dm_control"):
            raise UserError(
                f"{name} needs dm_control. Run `pip install dm_control`, or on Python 3.13 and later:\n"
                "pip install --no-deps dm_control==1.0.54 && pip install dm-env dm-tree lxml pyparsing requests scipy"
            )
        importlib.import_module("dacrl.common.control")
    try:
        namespace, base_name, version = parse_env_id(name)
        latest = get_env_id(namespace, base_name, find_highest_version(namespace, base_name))
        spec = gym.spec(latest if version is None else name)
    except gym.error.Error as error:
        example = "as in minigrid:MiniGrid-Empty-5x5-v0. dm_control's are written dm_control/cheetah-run"
        raise UserError(f"{error}\nThe id of another package's task needs a `module:` prefix, {example}.") from None
    if getattr(spec.entry_point, "__module__", "") == "gymnasium.envs":  # a stub for the removed MuJoCo -v2 and -v3
        raise UserError(f"{name} is not available in this Gymnasium. Use {latest}.")
    return spec.id


def make_env(env_id: str, kwargs: Mapping[str, Any], wrappers: Sequence[str]) -> Env:
    registry_key = resolve_env_id(env_id)
    wrapper_classes = []
    for wrapper in wrappers:
        module_name, _, class_name = wrapper.rpartition(":")
        wrapper_classes.append(getattr(import_user_module(module_name), class_name, None) if module_name else None)
        if not callable(wrapper_classes[-1]):
            raise UserError(
                f"there is no wrapper {wrapper!r}. Write module:Class, as in gymnasium.wrappers:ClipAction."
            )
    mujoco.set_mju_user_warning(handle_mujoco_warning)  # after the imports, since dm_control sets its own
    try:
        env = gym.make(registry_key, **copy.deepcopy(kwargs))
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        if not str(gym.spec(registry_key).entry_point).startswith("gymnasium."):
            raise
        raise UserError(f"{env_id} needs a package that is not installed: {error}") from None
    except TypeError as error:
        if not any(f"keyword argument {name!r}" in str(error) for name in kwargs):
            raise
        raise UserError(f"{env_id} does not accept these --env-kwargs: {error}") from None
    for wrapper_class in filter(None, wrapper_classes):
        env = wrapper_class(env)
    if isinstance(env.action_space, spaces.MultiDiscrete | spaces.MultiBinary):
        env = enumerate_actions(env, env.action_space)
    check_spaces(env, env_id)
    return env


def enumerate_actions(env: Env, space: spaces.MultiDiscrete | spaces.MultiBinary) -> Env:
    """One Discrete action for each combination, with the last component varying fastest."""
    if isinstance(space, spaces.MultiDiscrete):
        sizes, start = space.nvec, space.start
    else:
        sizes, start = np.full(space.shape, 2), np.zeros(space.shape, int)
    count = math.prod(sizes.ravel().tolist())
    if count > MAX_ACTION_COMBINATIONS:
        raise UserError(f"{space} has {count:,} combinations of actions. The limit is {MAX_ACTION_COMBINATIONS:,}.")
    table = np.stack(np.unravel_index(np.arange(count), sizes.ravel()), -1).reshape(count, *space.shape) + start
    return gym.wrappers.TransformAction(env, lambda index: table[index].astype(space.dtype), spaces.Discrete(count))


def check_spaces(env: Env, env_id: str) -> None:
    try:
        spaces.flatdim(env.observation_space)
    except (ValueError, NotImplementedError):
        raise UserError(f"{env_id} has observations of no fixed size. Convert them with --env-wrappers.") from None
    space, hint = env.action_space, "with gymnasium.wrappers.TransformAction"
    if not isinstance(space, spaces.Box | spaces.Discrete):
        raise UserError(f"{env_id} has {type(space).__name__} actions. Convert them to Box or Discrete {hint}.")
    # MuJoCo writes 1e10 for "no limit", and other simulators the largest float.
    if isinstance(space, spaces.Box) and np.abs(np.array([space.low, space.high], float)).max() >= 1e10:
        raise UserError(f"{env_id} has an unbounded action dimension. Give it bounds {hint}.")
