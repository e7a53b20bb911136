"""How often each option runs, for how long, and how much the options' policies differ."""

import numpy as np
import torch
from torch import Tensor

from dacrl.benchmarks.evaluation.agent import StoredAgent
from dacrl.benchmarks.evaluation.episodes import Steps
from dacrl.common.normalization import Array

MAX_DISTANCE_SAMPLES = 4096


def compute_shares(options: Array, num_options: int) -> Array:
    return np.bincount(options, minlength=num_options) / len(options)


def compute_durations(steps: Steps, num_options: int) -> Array:
    """The mean number of consecutive steps of one episode under each option. NaN for an unused option."""
    option_changed = np.diff(steps.option, prepend=-1) != 0
    episode_changed = np.diff(steps.episode, prepend=-1) != 0
    step_counts = np.bincount(steps.option, minlength=num_options)
    segment_counts = np.bincount(steps.option[option_changed | episode_changed], minlength=num_options)
    return step_counts / np.where(segment_counts, segment_counts, np.nan)


def compute_categorical_overlaps(log_probs: Tensor) -> Tensor:
    """The Bhattacharyya coefficient Σ √(p·q) of each pair of options: (O, B, A) -> (O, O, B)."""
    sqrt_probs = log_probs.softmax(-1).sqrt()
    return torch.einsum("pba,qba->pqb", sqrt_probs, sqrt_probs)


def compute_gaussian_overlaps(means: Tensor, stds: Tensor) -> Tensor:
    """The Bhattacharyya coefficient ∫ √(p·q) of each pair of options: (O, B, A) -> (O, O, B)."""
    overlaps = []
    for mean, std in zip(means, stds, strict=True):
        variance_sum = std**2 + stds**2
        std_factor = (2 * std * stds / variance_sum).sqrt()
        mean_factor = (-((mean - means) ** 2) / (4 * variance_sum)).exp()
        overlaps.append((std_factor * mean_factor).prod(-1))
    return torch.stack(overlaps)


def compute_distances(agent: StoredAgent, steps: Steps) -> Tensor:
    """The Hellinger distance between each pair of options' policies, averaged over the visited states: (O, O)."""
    indices = np.random.default_rng(0).permutation(len(steps.episode))[:MAX_DISTANCE_SAMPLES]
    obs, state = torch.from_numpy(steps.normalized_obs[indices]), torch.from_numpy(steps.state[indices])
    if agent.envs.discrete:
        log_probs = agent.compute_option_policies(obs, state, "log_probs").double()
        overlaps = compute_categorical_overlaps(log_probs)
    else:
        means = agent.compute_option_policies(obs, state, "mean").double()
        stds = agent.compute_option_policies(obs, state, "std").double()
        overlaps = compute_gaussian_overlaps(means, stds)
    return (1 - overlaps).clamp(min=0).sqrt().mean(-1)
