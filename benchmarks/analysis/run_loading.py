"""Loads a run directory as a Result. Nothing in the directory is executed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from dacrl.benchmarks.analysis.csv_reading import ENV_ID, STEP, read_table
from dacrl.benchmarks.analysis.curves import (
    AFTER_SWITCH,
    LAST_EPISODE_STEP,
    LENGTH,
    RETURN,
    SUCCESS,
    Array,
    RunLogs,
    get_window_start,
)
from dacrl.benchmarks.analysis.run_metadata import (
    Config,
    RunMetadata,
    normalize_numbers,
    read_git_commit,
    read_metadata,
)
from dacrl.benchmarks.experiments.suites import SWITCH_STEP, TOTAL_STEPS
from dacrl.common.checkpoint import read_checkpoint
from dacrl.common.config import Settings
from dacrl.common.errors import UserError
from dacrl.common.run_directory import read_config

__all__ = ["AFTER_SWITCH", "LENGTH", "RETURN", "STEP", "SUCCESS", "Array", "Result", "read_run"]

POINT_COUNT = 100
WINDOW_FRACTION = 0.05
ACTION_STD, OPTIONS_PREFIX = "charts/action_std", "options/"  # the metrics that are always loaded, and stored
EVAL_PREFIX = "eval/"
EPISODE_COLUMNS = [RETURN, LENGTH, SUCCESS]
EVAL_COLUMNS = [EVAL_PREFIX + name for name in EPISODE_COLUMNS]


@dataclass(frozen=True, kw_only=True)
class Result(RunMetadata):
    """One run, from its directory or from a stored result."""

    path: Path
    run_id: str
    git_commit: str | None
    versions: dict[str, str]
    curves: dict[str, Array]  # about POINT_COUNT points each, at curves[STEP]
    variant: str | None = None  # only a stored result has one
    logs: RunLogs | None = None  # only a run directory has them
    evaluations: dict[str, Array] = field(default_factory=dict)  # the columns of eval.csv, at evaluations[STEP]
    is_finished: bool = True

    def has_column(self, column: str) -> bool:
        return column in self.curves or column in self.evaluations

    def get_steps(self, end_step: int) -> Array:
        """The steps of its curves up to `end_step`. A run directory also has a value at `end_step` itself."""
        steps = self.curves[STEP][self.curves[STEP] <= end_step]
        return np.union1d(steps, [end_step]) if self.logs else steps

    def get_curve(self, column: str, steps: Array) -> Array:
        """Never interpolated. A stored result gives its latest point, unless that precedes the task switch."""
        if self.logs:
            curve = self.logs.compute_curve(column, steps)
        else:
            indices = np.searchsorted(self.curves[STEP], steps, side="right") - 1
            switch_step = self.switch_step or 0
            is_same_task = (self.curves[STEP][indices] > switch_step) == (steps > switch_step)
            curve = np.where((indices >= 0) & is_same_task, self.curves[column][indices], np.nan)
        return np.where(steps <= self.total_steps, curve, np.nan)

    def get_value(self, column: str, step: int) -> float:
        """The curve's value at `step`."""
        return float(self.get_curve(column, np.union1d(self.get_steps(step), [step]))[-1])

    def get_window_mean(self, column: str, step: int, window_fraction: float = WINDOW_FRACTION) -> float:
        """The mean of an episode column over the last `window_fraction` of `step` steps; NaN if no episode ended."""
        start = get_window_start(step, window_fraction, self.switch_step)
        if step > self.total_steps:
            return math.nan
        if self.logs:
            return self.logs.compute_window_mean(column, start, step)
        in_window = (self.curves[STEP] > start) & (self.curves[STEP] <= step) & np.isfinite(self.curves[column])
        last_episode_steps = self.curves.get(LAST_EPISODE_STEP, self.curves[STEP])  # format 1 did not record them
        if not (last_episode_steps[in_window] > start).any():
            return math.nan
        return float(self.curves[column][in_window].mean())

    def get_final_return(self, step: int, window_fraction: float = WINDOW_FRACTION) -> float:
        return self.get_window_mean(RETURN, step, window_fraction)

    def truncate(self, step: int) -> "Result":
        """The run as it was at `step`. Later changes of code or schedule do not affect its identity."""
        if step >= self.total_steps:
            return self
        return replace(
            self,
            args=self.args | {"total_timesteps": step},
            segments=[segment for segment in self.segments if segment["step"] < step],
            evaluations={name: values[self.evaluations[STEP] <= step] for name, values in self.evaluations.items()},
        )


class UnfinishedRunError(Exception):
    """The message says how far the run got."""


class CheckpointProgress(NamedTuple):
    step: int = 0
    episode_count: int = 0
    metric_row_count: int = 0


def read_checkpoint_progress(directory: Path) -> CheckpointProgress:
    """The CSV files have at least these row counts. Without a checkpoint there is nothing to compare them with."""
    if not (directory / "checkpoint.pt").exists():
        return CheckpointProgress()
    checkpoint = read_checkpoint(directory / "checkpoint.pt")
    if not checkpoint["logs"]:  # the checkpoint at step 0
        return CheckpointProgress()
    (_, episode_count), (_, metric_row_count) = checkpoint["logs"]["tables"]
    return CheckpointProgress(checkpoint["envs"]["steps"], episode_count, metric_row_count)


def check_row_count(path: Path, table: pd.DataFrame, expected_count: int) -> None:
    if len(table) < expected_count:
        raise UserError(
            f"{path} is truncated: it has {len(table):,} rows, but checkpoint.pt counts {expected_count:,}. "
            "Restore it from a backup."
        )


def read_episodes(path: Path, args: Settings, expected_count: int) -> pd.DataFrame:
    episodes = read_table(path, [STEP, RETURN, ENV_ID], [LENGTH, SUCCESS])
    check_row_count(path, episodes, expected_count)
    env_ids = [args["env_id"], args["transfer_env_id"] or ""]
    is_truncated_id = [x not in env_ids and any(y.startswith(x) for y in env_ids) for x in episodes[ENV_ID].unique()]
    if any(is_truncated_id) or episodes.isna().any(axis=None):
        raise UserError(f"{path} is truncated: a row has an incomplete env_id or success. Restore it from a backup.")
    return episodes


def read_evaluations(path: Path) -> dict[str, Array]:
    table = read_table(path, [STEP, RETURN, LENGTH], [SUCCESS])
    return {name if name == STEP else EVAL_PREFIX + name: table[name].to_numpy(float) for name in table}


def make_logs(episodes: pd.DataFrame, metrics: pd.DataFrame, args: Settings) -> RunLogs:
    steps = episodes[STEP].to_numpy(float)
    switch_step = args["transfer_step"] if args["transfer_env_id"] else None
    is_second_task = np.zeros(len(steps), bool)
    if switch_step:  # the switch waits for the end of an update, so the step alone does not give an episode's task
        is_second_task = (steps > switch_step) & (episodes[ENV_ID] == args["transfer_env_id"]).to_numpy(bool)
    return RunLogs(
        episode_steps=steps,
        episode_values={name: episodes[name].to_numpy(float) for name in EPISODE_COLUMNS if name in episodes},
        is_second_task=is_second_task,
        switch_step=switch_step,
        metric_steps=metrics[STEP].to_numpy(float),
        metric_values={name: metrics[name].to_numpy(float) for name in metrics if name not in (STEP, *EPISODE_COLUMNS)},
    )


def get_total_steps(config: Config, reached_step: int) -> int:
    """The run's total, unless that was raised on --resume and the run was stopped before it trained any further."""
    total: int = config["args"]["total_timesteps"]
    trained_totals = [segment["total_timesteps"] for segment in config["segments"] if segment["step"] < reached_step]
    return min([total, *trained_totals[-1:]]) if reached_step < total else total


def make_grid(end_step: int, switch_step: int | None) -> Array:
    """Evenly spaced steps, with the task switch and the steps of summary.csv."""
    even_steps = np.ceil(np.arange(1, POINT_COUNT + 1) * end_step / POINT_COUNT)
    required_steps = [step for step in [SWITCH_STEP, TOTAL_STEPS, switch_step] if step and step < end_step]
    return np.unique(np.r_[even_steps, required_steps])


def read_run(directory: Path, columns: Sequence[str] = (), min_step: int | None = None) -> Result:
    """Loads the curves that a stored result holds, and `columns`. An unfinished run must have reached `min_step`."""
    config = normalize_numbers(read_config(directory))
    progress = read_checkpoint_progress(directory)  # before the CSV files, which a live run keeps extending
    if not (directory / "metrics.csv").exists():
        raise UnfinishedRunError("it has no metrics.csv")
    metrics = read_table(directory / "metrics.csv", [STEP], [ACTION_STD, *columns], OPTIONS_PREFIX)
    check_row_count(directory / "metrics.csv", metrics, progress.metric_row_count)
    reached_step = int(metrics[STEP].to_numpy(float).max(initial=progress.step))
    total = get_total_steps(config, reached_step)
    if reached_step < min(total, min_step or total):
        raise UnfinishedRunError(f"step {reached_step:,} of {total:,}")

    episodes = read_episodes(directory / "episodes.csv", config["args"], progress.episode_count)
    logs = make_logs(episodes, metrics, config["args"])
    end_step = min(reached_step, total)
    grid = make_grid(end_step, logs.switch_step)
    needs_evaluations = any(column in EVAL_COLUMNS for column in columns) and (directory / "eval.csv").exists()
    return Result(
        **vars(read_metadata(config, directory, end_step)),
        path=directory,
        run_id=config["run_id"],
        git_commit=read_git_commit(config, directory),
        versions=config.get("versions", {}),
        curves={STEP: grid} | {column: logs.compute_curve(column, grid) for column in logs.columns},
        logs=logs,
        evaluations=read_evaluations(directory / "eval.csv") if needs_evaluations else {},
        is_finished=reached_step >= total,
    )
