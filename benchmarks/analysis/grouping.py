"""Groups runs by suite, task and method, counting each seed once."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from dacrl.benchmarks.analysis.labels import get_series, make_labels
from dacrl.benchmarks.analysis.run_loading import Result
from dacrl.benchmarks.analysis.run_metadata import TaskKey
from dacrl.benchmarks.experiments.suites import TASKS

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
Panel = dict[str, list[Result]]  # one task's runs, by the label of their method
Panels = dict[str, Panel]  # one suite's panels, by the title of their task


def group_by(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def deduplicate_seeds(runs: Iterable[Result]) -> list[Result]:
    """Keep the longest run of each seed, or the first if they are equally long."""
    kept = []
    for duplicates in group_by(runs, lambda run: (get_series(run), run.args["seed"])).values():
        longest = max(duplicates, key=lambda run: run.total_steps)
        kept.append(longest)
        for run in duplicates:
            if run.run_id != longest.run_id:
                print(f"Skipped, same method and seed as {longest.path}: {run.path}", file=sys.stderr)
    return kept


def split_by_length(runs: Sequence[Result]) -> list[Result]:
    """A mean curve covers the same runs at every step, so a method's shorter runs become a separate method."""
    split_runs = []
    for group in group_by(runs, get_series).values():
        max_steps = max(run.total_steps for run in group)
        for run in group:
            # Under --anneal-lr, total_timesteps already names the schedule.
            name = "stopped_at" if "total_timesteps" in run.changes else "total_timesteps"
            is_shorter = run.total_steps < max_steps
            split_runs.append(replace(run, changes=run.changes | {name: run.total_steps}) if is_shorter else run)
    return split_runs


def make_titles(runs: Iterable[Result]) -> dict[TaskKey, str]:
    """A distinct title for each task."""
    examples = {run.task_key: run for run in runs}
    counts = Counter(run.title for run in examples.values())
    return {key: run.title if counts[run.title] == 1 else run.full_title for key, run in examples.items()}


def group_runs(runs: Sequence[Result]) -> dict[str, Panels]:
    """By suite, then by task in the paper's order, then by method."""
    stored = [run for run in runs if run.variant]
    directories = [run for run in runs if not run.variant]
    runs = split_by_length(deduplicate_seeds([*directories, *stored]))  # a directory has more data than its stored copy
    labels, titles = make_labels(runs, stored), make_titles(runs)
    paper_order = {task: index for index, task in enumerate(TASKS.values())}

    def get_sort_key(run: Result) -> tuple[int, str, str, int]:
        return paper_order.get(run.task, len(TASKS)), titles[run.task_key], labels[get_series(run)], run.args["seed"]

    suites: dict[str, Panels] = {}
    for run in sorted(runs, key=get_sort_key):
        panel = suites.setdefault(run.task.suite, {}).setdefault(titles[run.task_key], {})
        panel.setdefault(labels[get_series(run)], []).append(run)
    return suites
