"""Runs whole episodes with a stored agent."""

import contextlib
import math
import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.wrappers import TimeLimit

from dacrl.benchmarks.evaluation.agent import StoredAgent
from dacrl.benchmarks.evaluation.stored_run import StoredRun
from dacrl.common.checkpoint import Checkpoint
from dacrl.common.envs import Envs
from dacrl.common.normalization import Array


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig:
    episodes: int = 10  # the number of episodes
    seed: int = 1  # the same seed gives the same episodes, and none of them is a training episode
    mean_actions: bool = False  # take the mean (or most probable) action; options are still sampled
    hold_option: int | None = None  # use only the option with this index, from 0
    max_steps: int = 10_000  # truncate an episode at this length, since a task may have no time limit


class Steps(NamedTuple):
    """Every field has one row for each step."""

    episode: Array  # its index
    obs: Array  # flattened, not normalized
    normalized_obs: Array
    option: Array
    action: Array
    state: Array
    reward: Array
    done: Array


class Episodes(NamedTuple):
    steps: Steps
    returns: Array
    lengths: Array
    successes: Array | None  # None if no episode's info reported success or failure


@contextlib.contextmanager
def open_envs(run: StoredRun, env_id: str, config: EvaluationConfig, **extra_kwargs: Any) -> Iterator[Envs]:
    episodes_per_instance = math.ceil(config.episodes / run.get_instance_limit(env_id))
    instance_count = math.ceil(config.episodes / episodes_per_instance)
    seed = zlib.crc32(f"evaluation {config.seed}".encode())  # otherwise --seed 1 would repeat training seed 1
    with run.open_envs(env_id, instance_count, seed, **extra_kwargs) as envs:
        for instance in envs.instances:
            instance.env = TimeLimit(instance.env, config.max_steps)  # the task's own limit still applies
        yield envs


@contextlib.contextmanager
def open_agent(
    run: StoredRun, checkpoint: Checkpoint, config: EvaluationConfig, **extra_kwargs: Any
) -> Iterator[StoredAgent]:
    """Do not nest two of these: a task may allow only one open instance."""
    with open_envs(run, run.get_env_id(checkpoint), config, **extra_kwargs) as envs:
        yield StoredAgent(run, checkpoint, envs)


def restart_episodes(envs: Envs) -> None:
    """Reseed everything, so that the episodes do not depend on what was evaluated before."""
    random.seed(envs.config.seed)
    np.random.seed(envs.config.seed)  # noqa: NPY002
    torch.manual_seed(envs.config.seed)
    envs.episodes_started = len(envs.instances)  # its value in a new Envs
    envs.finished_episodes.clear()
    envs.reset()


def generate_steps(agent: StoredAgent, config: EvaluationConfig) -> Iterator[Steps]:
    """Step all N instances until episodes 0 to config.episodes - 1 have ended.

    Instance n runs episodes n, n + N, ... Taking the first episodes that end would favor short ones.
    """
    envs, instance_count = agent.envs, len(agent.envs.instances)
    episode = np.arange(instance_count)
    option, state = torch.zeros(instance_count, dtype=torch.long), agent.make_initial_state(instance_count)
    while episode.min() < config.episodes:
        raw_obs, obs = envs.raw_obs, envs.obs
        option, action, state = agent.act(
            obs, option, state, envs.first, mean_actions=config.mean_actions, hold_option=config.hold_option
        )
        reward, _, _, done = envs.step(action)
        yield Steps(episode, raw_obs, *(tensor.numpy() for tensor in [obs, option, action, state, reward, done]))
        episode = episode + instance_count * done.numpy()


def run_episodes(agent: StoredAgent, config: EvaluationConfig) -> Episodes:
    """Both the steps and the results are sorted by episode."""
    restart_episodes(agent.envs)
    columns = zip(*generate_steps(agent, config), strict=True)
    steps = Steps(*map(np.concatenate, columns))

    # Both are in chronological order. They include the surplus episodes of instances that finished early.
    results_by_episode = dict(zip(steps.episode[steps.done].tolist(), agent.envs.finished_episodes, strict=True))
    results = [results_by_episode[episode] for episode in range(config.episodes)]
    step_count = (steps.episode < config.episodes).sum()
    order = steps.episode.argsort(kind="stable")[:step_count]

    reports_success = any("success" in result for result in results)
    return Episodes(
        steps=Steps(*(column[order] for column in steps)),
        returns=np.array([result["episodic_return"] for result in results]),
        lengths=np.array([result["episodic_length"] for result in results]),
        successes=np.array([result.get("success", 0) for result in results]) if reports_success else None,
    )
