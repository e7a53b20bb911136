"""Computes a run's curves and window means from its logged episodes and metrics, exactly at any step."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dacrl.common.logger import RETURN_WINDOW

Array = NDArray[np.float64]
RETURN, LENGTH, SUCCESS = "episodic_return", "episodic_length", "success"
AFTER_SWITCH = "return_after_switch"  # the mean of all episodes of the second task so far
LAST_EPISODE_STEP = "last_episode_step"  # the step at which the current task's latest episode ended


def get_window_start(step: int, window_fraction: float, switch_step: int | None) -> int:
    """The window is (start, step], and never includes the task switch."""
    start = math.ceil(round(step * (1 - window_fraction), 6))  # rounded up, like the steps of a curve
    start = min(start, step - 1)
    if switch_step and step > switch_step:
        return max(start, switch_step)
    return start


def compute_trailing_mean(steps: Array, values: Array, grid: Array, count: int) -> Array:
    """At each step of `grid`, the mean of the last `count` values so far; NaN before the first."""
    sums = np.cumsum(np.r_[0.0, values])
    end = np.searchsorted(steps, grid, side="right")
    start = np.maximum(end - count, 0)
    return np.asarray((sums[end] - sums[start]) / np.where(end > 0, end - start, np.nan))


def compute_interval_mean(steps: Array, values: Array, grid: Array) -> Array:
    """The mean since the previous step of `grid`. Each value is the mean over the steps since the row before it."""
    row_ends, interval_ends = np.r_[0.0, steps], np.r_[0.0, grid]

    def sum_by_interval(row_totals: Array) -> Array:
        return np.asarray(np.diff(np.interp(interval_ends, row_ends, np.cumsum(np.r_[0.0, row_totals]))))

    row_weights = np.diff(row_ends) * np.isfinite(values)
    weights = sum_by_interval(row_weights)
    return np.asarray(sum_by_interval(row_weights * np.nan_to_num(values)) / np.where(weights > 0, weights, np.nan))


@dataclass(frozen=True)
class RunLogs:
    """The numbers in episodes.csv and metrics.csv."""

    episode_steps: Array
    episode_values: dict[str, Array]  # RETURN, LENGTH and, if the task reports it, SUCCESS
    is_second_task: NDArray[np.bool_]  # for each episode
    switch_step: int | None
    metric_steps: Array
    metric_values: dict[str, Array]

    @property
    def columns(self) -> list[str]:
        after_switch = [AFTER_SWITCH] if self.switch_step else []
        return [*self.episode_values, *after_switch, LAST_EPISODE_STEP, *self.metric_values]

    def compute_curve(self, column: str, grid: Array) -> Array:
        if column in self.episode_values:
            return self._compute_episode_curve(self.episode_values[column], grid, RETURN_WINDOW)
        if column == LAST_EPISODE_STEP:
            return self._compute_episode_curve(self.episode_steps, grid, 1)
        if column == AFTER_SWITCH:
            steps, returns = self.episode_steps[self.is_second_task], self.episode_values[RETURN][self.is_second_task]
            return compute_trailing_mean(steps, returns, grid, len(steps))
        return compute_interval_mean(self.metric_steps, self.metric_values[column], grid)

    def compute_window_mean(self, column: str, start: int, end: int) -> float:
        """The mean over the episodes that ended in (start, end]; NaN if there are none."""
        in_window = (self.episode_steps > start) & (self.episode_steps <= end)
        if self.switch_step and end > self.switch_step:
            in_window &= self.is_second_task
        return float(self.episode_values[column][in_window].mean()) if in_window.any() else math.nan

    def _compute_episode_curve(self, values: Array, grid: Array, count: int) -> Array:
        """The average restarts at the switch, so that no point mixes two reward functions."""
        curve = compute_trailing_mean(self.episode_steps, values, grid, count)
        if not self.switch_step:
            return curve
        steps, values = self.episode_steps[self.is_second_task], values[self.is_second_task]
        return np.where(grid > self.switch_step, compute_trailing_mean(steps, values, grid, count), curve)
