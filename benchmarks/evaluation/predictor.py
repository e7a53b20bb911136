"""load_agent and predict: a trained agent in the user's own environment loop. See docs/python.md."""

import contextlib
import os
import random
import reprlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from dacrl.benchmarks.evaluation.agent import StoredAgent
from dacrl.benchmarks.evaluation.stored_run import StoredRun
from dacrl.common.checkpoint import read_checkpoint, resolve_checkpoint_path
from dacrl.common.env_instance import flatten_observation
from dacrl.common.env_registry import Env, enumerate_actions
from dacrl.common.errors import UserError
from dacrl.common.normalization import Array


class AgentState(NamedTuple):
    """What `predict` carries from one step of an episode to the next."""

    option: int | None  # the option that chose the action; None for an agent without options
    recurrent_state: Tensor  # (1, ...); empty unless the script defines make_initial_state


class Predictor:
    def __init__(self, agent: StoredAgent) -> None:
        """The agent's environment must be open now, and is not used afterwards."""
        self.agent = agent
        self.decode_action = get_action_decoder(agent.envs.instances[0].env)

    def predict(
        self, observation: Any, state: AgentState | None = None, *, deterministic: bool = False
    ) -> tuple[Any, AgentState]:
        """The action for env.step and the state for the next call. Pass state=None at the start of an episode.

        `deterministic` takes the mean or the most probable action. Options are still sampled.
        """
        if not isinstance(state, AgentState | None):
            raise UserError(f"state is {reprlib.repr(state)}, but must be None or the state that predict returned.")
        agent, envs = self.agent, self.agent.envs
        obs = envs.normalize(validate_observation(envs.observation_space, observation)[None])
        first = torch.tensor([state is None])
        if state is None:
            state = AgentState(None, agent.make_initial_state(1))
        previous = torch.tensor([state.option or 0])
        decision = agent.act(obs, previous, state.recurrent_state, first, mean_actions=deterministic)

        action = envs.scale_actions(decision.action.numpy().astype(envs.action_dtype))[0]
        option = int(decision.option) if agent.num_options else None
        return self.decode_action(action), AgentState(option, decision.state)


def load_agent(path: str | os.PathLike[str]) -> Predictor:
    """Load the agent of a run directory, or of a checkpoint file in one. This executes the run's script.py."""
    checkpoint_path = resolve_checkpoint_path(Path(path))
    checkpoint = read_checkpoint(checkpoint_path)
    with preserve_random_state():
        run = StoredRun(checkpoint_path.parent)
        with run.open_envs(run.get_env_id(checkpoint)) as envs:
            return Predictor(StoredAgent(run, checkpoint, envs))


@contextlib.contextmanager
def preserve_random_state() -> Iterator[None]:
    """Envs seeds the global generators, and initializing an Agent advances torch's."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


def get_action_decoder(env: Env) -> Callable[[Any], Any]:
    """Undoes enumerate_actions, which the user's own environment lacks. It does have the run's --env-wrappers."""
    if isinstance(env, gym.wrappers.TransformAction) and env.func.__module__ == enumerate_actions.__module__:
        return env.func
    return lambda action: action


def validate_observation(space: gym.Space[Any], observation: Any) -> Array:
    """Returns it flattened, in float64 as in training."""
    try:
        flat = flatten_observation(space, observation).astype(float)
    except (TypeError, ValueError, LookupError):
        raise UserError(f"the observation {reprlib.repr(observation)} does not match its space, {space}.") from None
    if isinstance(space, gym.spaces.Box):  # flattening would hide transposed axes
        shape = np.squeeze(observation).shape
        if len(shape) > 1 and shape != space.low.squeeze().shape:
            raise UserError(f"an observation has shape {np.shape(observation)}, but its space has shape {space.shape}.")
    if not np.isfinite(flat).all():
        raise UserError(f"the observation {reprlib.repr(observation)} contains NaN or inf.")
    return flat
