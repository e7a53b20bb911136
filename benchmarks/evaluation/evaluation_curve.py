"""The evaluation curve of --checkpoint all: one row of eval.csv for each checkpoint."""

import itertools

from dacrl.benchmarks.evaluation.agent import StoredAgent
from dacrl.benchmarks.evaluation.episodes import EvaluationConfig, open_envs, run_episodes
from dacrl.benchmarks.evaluation.report import describe_config, describe_task, format_results
from dacrl.benchmarks.evaluation.stored_run import StoredRun
from dacrl.common.logger import format_csv

Row = dict[str, float]


def evaluate_checkpoint(agent: StoredAgent, config: EvaluationConfig) -> Row:
    episodes = run_episodes(agent, config)
    print(f"step {agent.step:,} on {describe_task(agent)}: {', '.join(format_results(episodes, config))}")
    row = {
        "global_step": agent.step,
        "episodic_return": float(episodes.returns.mean()),
        "episodic_length": float(episodes.lengths.mean()),
    }
    if episodes.successes is not None:
        row["success"] = float(episodes.successes.mean())
    return row


def evaluate_all_checkpoints(run: StoredRun, config: EvaluationConfig) -> list[Row]:
    """The instances are built once for each task. Every checkpoint gets the same seeds."""
    print(f"{run.algorithm}, {describe_config(config)}")
    rows = []
    for env_id, checkpoints in itertools.groupby(run.read_all_checkpoints(), run.get_env_id):
        with open_envs(run, env_id, config) as envs:
            rows += [evaluate_checkpoint(StoredAgent(run, checkpoint, envs), config) for checkpoint in checkpoints]
    return rows


def encode_curve(rows: list[Row]) -> bytes:
    """As in episodes.csv, a missing `success` is 0, since some tasks report it only when it is true."""
    columns = ["global_step", "episodic_return", "episodic_length"]
    if any("success" in row for row in rows):
        columns.append("success")
    table: list[list[object]] = [[*columns]]
    for row in rows:
        table.append([row.get(column, 0.0) for column in columns])
    return format_csv(table)
