"""Puts the curves of a method's runs on common steps, so that they can be averaged."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dacrl.benchmarks.analysis.run_loading import STEP, Array, Result

MATCH_TOLERANCE = 0.25  # as a fraction of the typical interval between a run's evaluations


class AlignedCurves(NamedTuple):
    steps: Array  # (runs, points)
    values: Array  # (runs, points)


def align_evaluations(runs: Sequence[Result], column: str) -> AlignedCurves:
    """The checkpoints that every run has evaluated, at nearly the same step."""
    run_steps = [run.evaluations[STEP] for run in runs]
    reference_steps = min(run_steps, key=len)
    if not len(reference_steps):
        return AlignedCurves(np.empty((len(runs), 0)), np.empty((len(runs), 0)))
    matched_steps, matched_values = [], []
    for run, steps in zip(runs, run_steps, strict=True):
        nearest = np.abs(steps - reference_steps[:, None]).argmin(axis=1)
        matched_steps.append(steps[nearest])
        matched_values.append(run.evaluations[column][nearest])
    curves = AlignedCurves(np.array(matched_steps), np.array(matched_values))
    interval = min(np.median(np.diff(steps, prepend=0)) for steps in run_steps)
    is_match = np.ptp(curves.steps, axis=0) <= MATCH_TOLERANCE * interval
    return AlignedCurves(curves.steps[:, is_match], curves.values[:, is_match])


def align_curves(runs: Sequence[Result], column: str) -> AlignedCurves:
    if column in runs[0].evaluations:
        return align_evaluations(runs, column)
    # A run directory has a value at any step, and a stored result only at its own.
    stored = [run for run in runs if not run.logs]
    steps = min((run.get_steps(run.total_steps) for run in stored or runs), key=len)
    return AlignedCurves(np.tile(steps, (len(runs), 1)), np.array([run.get_curve(column, steps) for run in runs]))
