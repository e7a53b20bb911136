"""The measures of a run, and the kinds of cell that the tables of docs/results.md make of them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from dacrl.benchmarks.analysis.grouping import group_by
from dacrl.benchmarks.analysis.labels import PAPER
from dacrl.benchmarks.analysis.reference_returns import REFERENCE_RETURNS
from dacrl.benchmarks.analysis.run_loading import Array, Result
from dacrl.benchmarks.analysis.statistics import compute_mean_and_se


class Measure(NamedTuple):
    step: int  # shorter runs are omitted
    compute: Callable[[Result, int], float]


def make_return_measure(step: int) -> Measure:
    return Measure(step, Result.get_final_return)


def make_column_measure(column: str, step: int) -> Measure:
    return Measure(step, lambda run, step: run.get_value(column, step))


def compute_option_percentages(run: Result, step: int) -> list[float]:
    """Each option's share of the steps, largest first."""
    shares = [run.get_value(column, step) for column in run.curves if column.startswith("options/share_")]
    return sorted((100 * share for share in shares), reverse=True)


def make_share_measure(step: int, rank: int = 0) -> Measure:
    return Measure(step, lambda run, step: compute_option_percentages(run, step)[rank])


def compute_reselection_percentage(run: Result, step: int) -> float:
    """The share of terminations after which the master selects the same option."""
    return 100 * (1 - 1 / (run.get_value("options/beta", step) * run.get_value("options/duration", step)))


class StoredResults:
    """The runs by task and method, in order of seed. A method is a script, followed by any variant except `paper`."""

    def __init__(self, runs: Sequence[Result]) -> None:
        by_seed = sorted(runs, key=lambda run: run.args["seed"])
        self.groups = group_by(
            by_seed, lambda run: (run.title, f"{run.algorithm} {run.variant}".removesuffix(f" {PAPER}"))
        )

    def get_runs(self, task: str, method: str, step: int) -> list[Result]:
        return [run for run in self.groups.get((task, method), []) if run.total_steps >= step]

    def compute_values(self, task: str, method: str, measure: Measure) -> Array:
        return np.array([measure.compute(run, measure.step) for run in self.get_runs(task, method, measure.step)])


class Row(NamedTuple):
    """A row has a cell for each task on which its method ran."""

    method: str
    note: str  # follows the method in the first column
    measure: Measure
    format_cell: Callable[[StoredResults, str, Array], str]  # of the task, and of the method's values on it
    format_total: Callable[[StoredResults, Sequence[str]], str] | None = None  # of all the tasks


def format_mean(mean: float, standard_error: float, decimals: int = 0) -> str:
    if np.isnan(mean):
        return "n/a"
    return f"{mean:z,.{decimals}f}" + ("" if np.isnan(standard_error) else f"±{standard_error:,.{decimals}f}")


def make_mean_row(method: str, measure: Measure, note: str = "", decimals: int = 0) -> Row:
    def format_cell(results: StoredResults, task: str, values: Array) -> str:
        mean, standard_error = compute_mean_and_se(values)
        return format_mean(float(mean), float(standard_error), decimals)

    return Row(method, note, measure, format_cell)


def make_return_row(method: str, step: int) -> Row:
    """The return, followed in parentheses by the reference's."""
    row = make_mean_row(method, make_return_measure(step))

    def format_cell(results: StoredResults, task: str, values: Array) -> str:
        reference = REFERENCE_RETURNS[step].get(task, {}).get(method)
        return row.format_cell(results, task, values) + (f" ({format_mean(*reference)})" if reference else "")

    return row._replace(format_cell=format_cell)


def make_seeds_row(method: str, measure: Measure, note: str, decimals: int = 0) -> Row:
    return Row(method, note, measure, lambda results, task, values: "/".join(f"{x:.{decimals}f}" for x in values))


def make_ratio_row(method: str, measure: Measure, note: str, baseline: str | None) -> Row:
    """The ratio of means to the `baseline` method, or if that is None, to the reference's dac_ppo."""

    def compute_ratio(results: StoredResults, task: str) -> float:
        mean = float(results.compute_values(task, method, measure).mean())
        if baseline is None:
            return mean / REFERENCE_RETURNS[measure.step][task]["dac_ppo"][0]
        return mean / float(results.compute_values(task, baseline, measure).mean())

    def format_cell(results: StoredResults, task: str, values: Array) -> str:
        return f"{compute_ratio(results, task):.2f}"

    def format_geometric_mean(results: StoredResults, tasks: Sequence[str]) -> str:
        return f"{stats.gmean([compute_ratio(results, task) for task in tasks]):.2f}"

    return Row(method, note, measure, format_cell, format_geometric_mean)
