"""The results of evaluating one checkpoint: the printed report, and the arrays of --save."""

import io
import json
import math

import numpy as np
import torch

from dacrl.benchmarks.evaluation.agent import StoredAgent
from dacrl.benchmarks.evaluation.episodes import Episodes, EvaluationConfig, Steps
from dacrl.benchmarks.evaluation.option_statistics import compute_distances, compute_durations, compute_shares
from dacrl.common.errors import UserError
from dacrl.common.normalization import Array


def format_mean_and_error(values: Array) -> str:
    magnitude = math.floor(math.log10(abs(values).max() or 1))
    decimals = max(2, 2 - magnitude)  # more than 2 for small rewards
    mean = f"{values.mean():,.{decimals}f}"
    if len(values) == 1:
        return mean
    standard_error = values.std(ddof=1) / math.sqrt(len(values))
    return f"{mean} ± {standard_error:,.{decimals}f}"


def describe_task(agent: StoredAgent) -> str:
    env_id, env_kwargs = agent.envs.env_id, agent.run.env_kwargs
    return f"{env_id} {json.dumps(env_kwargs)}" if env_kwargs else env_id


def describe_config(config: EvaluationConfig) -> str:
    parts = ["mean actions" if config.mean_actions else "sampled actions"]
    if config.hold_option is not None:
        parts.append(f"option {config.hold_option} held")
    parts.append(f"{config.episodes:,} episodes (mean ± standard error)" if config.episodes > 1 else "1 episode")
    return ", ".join(parts)


def format_results(episodes: Episodes, config: EvaluationConfig) -> list[str]:
    lines = [f"return {format_mean_and_error(episodes.returns)}", f"length {format_mean_and_error(episodes.lengths)}"]
    if episodes.successes is not None:
        lines.append(f"success rate {format_mean_and_error(episodes.successes)}")
    if truncated_count := (episodes.lengths == config.max_steps).sum():
        lines.append(f"{truncated_count} of the episodes reached --max-steps {config.max_steps}")
    return lines


def format_option_table(agent: StoredAgent, steps: Steps) -> list[str]:
    options = range(agent.num_options)
    shares, durations = compute_shares(steps.option, agent.num_options), compute_durations(steps, agent.num_options)
    header = "option   share  duration "
    rows = []
    for option in options:
        duration = f"{durations[option]:.2f}" if shares[option] else "-"
        rows.append(f"{option:6}  {shares[option]:6.1%}  {duration:>8} ")
    try:
        distances = compute_distances(agent, steps)
    except UserError as error:  # a fork's own kind of distribution
        return [header, *rows, f"no distances: {error}"]
    for other in options:
        header += f"to {other}".rjust(6)
        for option in options:
            rows[option] += f"{distances[option, other]:6.2f}"
    legend = "to n: Hellinger distance to option n's policy in the states visited (0 the same, 1 no overlap)"
    return [header, *rows, legend]


def format_report(agent: StoredAgent, episodes: Episodes, config: EvaluationConfig) -> str:
    title = f"{agent.run.algorithm} at step {agent.step:,} on {describe_task(agent)}, {describe_config(config)}"
    lines = [title, *format_results(episodes, config)]
    if agent.num_options:
        lines += ["", *format_option_table(agent, episodes.steps)]
    return "\n".join(lines)


def encode_npz(agent: StoredAgent, steps: Steps) -> bytes:
    arrays = {
        "episode": steps.episode,
        "obs": steps.obs,
        "normalised_obs": steps.normalized_obs,
        "action": steps.action,
        "reward": steps.reward,
    }
    if agent.num_options:
        betas = agent.compute_betas(torch.from_numpy(steps.normalized_obs), torch.from_numpy(steps.state))
        arrays |= {"option": steps.option, "beta": betas.numpy()}
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)  # type: ignore[arg-type]
    return buffer.getvalue()
