"""Means, interquartile means and bootstrap intervals. The sampling unit is always a run."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from dacrl.benchmarks.analysis.curves import Array

RESAMPLE_COUNT = 5000


class Estimate(NamedTuple):
    value: float
    low: float = np.nan  # the 95% confidence interval
    high: float = np.nan


def compute_mean_and_se(values: Array) -> tuple[Array, Array]:
    """Over the first axis. The standard error of one run is NaN."""
    std = values.std(0, ddof=1) if len(values) > 1 else np.full(values.shape[1:], np.nan)
    return values.mean(0), std / np.sqrt(len(values))


def compute_mean(values: Array) -> Array:
    """Over the last axis."""
    return np.asarray(values.mean(-1))


def compute_iqm(values: Array) -> Array:
    """The interquartile mean over the last axis (Agarwal et al., 2021)."""
    return np.asarray(stats.trim_mean(values, 0.25, axis=-1))


def bootstrap_estimate(
    statistic: Callable[[Array], Array], tasks: Sequence[Array], baseline: Sequence[Array] = ()
) -> Estimate:
    """The statistic of `tasks`, pooled, minus that of `baseline`. Each task's runs are resampled separately."""

    def compute_difference(*samples: Array, axis: int = -1) -> Array:
        value = statistic(np.concatenate(samples[: len(tasks)], axis))
        if baseline:
            return value - statistic(np.concatenate(samples[len(tasks) :], axis))
        return value

    samples = [*tasks, *baseline]
    if not all(np.isfinite(sample).all() for sample in samples):
        return Estimate(np.nan)
    value = float(compute_difference(*samples))
    if min(map(len, samples)) < 2:
        return Estimate(value)
    result = stats.bootstrap(
        samples, compute_difference, n_resamples=RESAMPLE_COUNT, method="percentile", random_state=0
    )
    return Estimate(value, *result.confidence_interval)
