"""Finds the runs and stored results under the given paths, and filters them by task, script and column."""

import difflib
import glob
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from dacrl.benchmarks.analysis.csv_reading import parse_csv
from dacrl.benchmarks.analysis.grouping import Panels
from dacrl.benchmarks.analysis.result_store import SUFFIX, read_stored_result
from dacrl.benchmarks.analysis.run_loading import EVAL_COLUMNS, Result, UnfinishedRunError, read_run
from dacrl.benchmarks.experiments.suites import Task, parse_task
from dacrl.common.errors import UserError

RUN_MARKERS = ["script.py", "metrics.csv", ".lock"]  # other programs also write a config.json


def find_result_paths(root: Path) -> list[Path]:
    """The run directories and stored results at or under `root`."""
    if not root.exists():
        raise UserError(f"{root} does not exist. Name a run directory, or a directory of runs or stored results.")
    if root.name.endswith(SUFFIX):
        return [root]
    paths = []
    for name in glob.glob("**/*.json", root_dir=root, recursive=True):
        file = root / name
        if file.name.endswith(SUFFIX):
            paths.append(file)
        elif file.name == "config.json" and any(file.with_name(marker).exists() for marker in RUN_MARKERS):
            paths.append(file.parent)
    if not paths:
        raise UserError(f"{root} holds no runs or stored results. Name the directory that training or a sweep printed.")
    return sorted(paths)


def load_results(roots: Sequence[Path], columns: Sequence[str], min_step: int | None) -> list[Result]:
    unique_paths = {path.resolve(): path for root in roots for path in find_result_paths(root)}
    runs = []
    for path in unique_paths.values():
        try:
            runs.append(read_run(path, columns, min_step) if path.is_dir() else read_stored_result(path))
        except UnfinishedRunError as progress:
            print(f"Skipped, unfinished ({progress}): {path}", file=sys.stderr)
    if not runs:
        raise UserError("there is no finished run to plot. Resume one, or give a --step that one has reached.")
    return runs


def is_on_task(run: Result, name: str) -> bool:
    """With any kwargs and wrappers. A name such as CartPole is both one of the paper's tasks and an environment id."""
    return run.task.ids in (parse_task(name), Task(name))


def filter_runs(runs: Sequence[Result], tasks: Sequence[str], scripts: Sequence[str]) -> list[Result]:
    algorithms = [Path(script).stem for script in scripts]
    selected = [run for run in runs if not tasks or any(is_on_task(run, name) for name in tasks)]
    selected = [run for run in selected if not algorithms or run.algorithm in algorithms]
    unmatched = [name for name in tasks if not any(is_on_task(run, name) for run in selected)]
    unmatched += [name for name in algorithms if not any(run.algorithm == name for run in selected)]
    if unmatched:
        task_names = {run.task.ids.name.replace(" to ", ",") for run in runs}
        choices = sorted(task_names) + sorted({run.algorithm for run in runs})
        raise UserError(f"no finished run matches {' and '.join(unmatched)}. Choose among: {', '.join(choices)}.")
    return selected


def check_column(column: str, runs: Sequence[Result]) -> None:
    if any(run.has_column(column) for run in runs):
        return
    if column in EVAL_COLUMNS:
        raise UserError(f"no run has an eval.csv with {column}. Write it with `evaluate.py RUN --checkpoint all`.")
    known_columns = {name for run in runs for name in run.curves} | set(EVAL_COLUMNS)
    for directory in {run.algorithm: run.path for run in runs if run.logs}.values():
        known_columns.update(parse_csv(directory / "metrics.csv"))
    nearest = difflib.get_close_matches(column, known_columns, 5, cutoff=0)
    raise UserError(f"no run has the column {column}. The nearest are: {', '.join(nearest)}.")


def select_runs_with_column(panels: Panels, column: str) -> Panels:
    selected: Panels = {}
    missing_counts: Counter[str] = Counter()
    for title, panel in panels.items():
        for label, runs in panel.items():
            for run in runs:
                if run.has_column(column):
                    selected.setdefault(title, {}).setdefault(label, []).append(run)
                else:
                    missing_counts[label] += 1
    for label, count in missing_counts.items():
        print(f"No {column} in {count} runs of {label}", file=sys.stderr)
    return selected
