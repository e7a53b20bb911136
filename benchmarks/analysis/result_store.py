"""Stored results: one small JSON file for each run, and summary.csv over all of them."""

import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dacrl.benchmarks.analysis.curves import LAST_EPISODE_STEP
from dacrl.benchmarks.analysis.grouping import deduplicate_seeds, group_by, make_titles
from dacrl.benchmarks.analysis.labels import PAPER, get_default_variant, get_series
from dacrl.benchmarks.analysis.method_identity import get_method
from dacrl.benchmarks.analysis.run_loading import (
    ACTION_STD,
    AFTER_SWITCH,
    LENGTH,
    OPTIONS_PREFIX,
    RETURN,
    STEP,
    SUCCESS,
    Array,
    Result,
)
from dacrl.benchmarks.analysis.run_metadata import RunMetadata, describe_init_from, normalize_numbers
from dacrl.benchmarks.analysis.statistics import compute_mean_and_se
from dacrl.benchmarks.experiments.naming import format_settings, slugify
from dacrl.benchmarks.experiments.script_source import NON_IDENTITY_FIELDS
from dacrl.benchmarks.experiments.suites import SWITCH_STEP, TOTAL_STEPS
from dacrl.common.errors import UserError
from dacrl.common.logger import format_csv
from dacrl.common.provenance import compute_digest
from dacrl.common.run_directory import translate_write_errors, write_atomically

FORMAT_VERSION = 2
SUFFIX = ".run.json"
SIGNIFICANT_DIGITS = {STEP: 15, LAST_EPISODE_STEP: 15, RETURN: 6, AFTER_SWITCH: 6, LENGTH: 4, SUCCESS: 3, ACTION_STD: 3}
OPTION_METRIC_DIGITS = 3
OMITTED_ARGS = NON_IDENTITY_FIELDS - {"seed", "compile", "device"}

Record = dict[str, Any]


def migrate_format_1(record: Record) -> Record:
    """Format 1 recorded no digests, and only the path of the parent."""
    args, changes = record["args"], describe_init_from(record["changes"], None)
    segment = {"step": 0, "total_timesteps": args["total_timesteps"], "versions": record["versions"], "digests": {}}
    args = args | {"init_from": changes.get("init_from")}
    return record | {"args": args, "changes": changes, "segments": [segment], "parent": None}


def deserialize_metadata(record: Record) -> RunMetadata:
    return RunMetadata(
        algorithm=record["algorithm"],
        code=record["code"],
        changes=record["changes"],
        args=record["args"],
        segments=record["segments"],
        parent=deserialize_metadata(record["parent"]) if record["parent"] else None,
    )


def serialize_metadata(run: RunMetadata) -> Record:
    return {
        "algorithm": run.algorithm,
        "code": run.code,
        "changes": run.changes,
        "args": {name: value for name, value in run.args.items() if name not in OMITTED_ARGS},
        "segments": run.segments,
        "parent": serialize_metadata(run.parent) if run.parent else None,
    }


def read_stored_result(path: Path) -> Result:
    try:
        record = json.loads(path.read_bytes())
        if record["format"] not in (1, FORMAT_VERSION):
            raise UserError(f"{path} has format {record['format']!r}. This release reads 1 to {FORMAT_VERSION}.")
        curves = {name: np.array(values, float) for name, values in record.pop("curves").items()}
        if any(len(curve) != len(curves[STEP]) for curve in [curves[RETURN], *curves.values()]):
            raise ValueError("its curves differ in length")
        record = normalize_numbers(record)
        if record["format"] == 1:
            record = migrate_format_1(record)
        result = Result(
            **vars(deserialize_metadata(record)),
            path=path,
            run_id=record["run_id"],
            git_commit=record["git_commit"],
            versions=record["versions"],
            curves=curves,
            variant=record["variant"],
        )
        get_series(result)  # reports a missing field here, with the path
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is corrupt ({error!r}). Restore it, or delete it and store its run again.") from None
    return result


def read_stored_results(directory: Path) -> list[Result]:
    return deduplicate_seeds(read_stored_result(path) for path in sorted(directory.rglob(f"*{SUFFIX}")))


def round_value(value: float, digits: int) -> float | None:
    if np.isnan(value):
        return None
    rounded = float(f"{value:.{digits}g}")
    return int(rounded) if rounded.is_integer() else rounded


def serialize_curves(curves: dict[str, Array]) -> Record:
    record = {}
    for name, curve in curves.items():
        if name in SIGNIFICANT_DIGITS or name.startswith(OPTIONS_PREFIX):
            digits = SIGNIFICANT_DIGITS.get(name, OPTION_METRIC_DIGITS)
            record[name] = [round_value(value, digits) for value in curve]
    return record


def serialize_result(run: Result) -> bytes:
    """One field on each line, so that a diff is readable."""
    record = {
        "format": FORMAT_VERSION,
        **serialize_metadata(run),
        "variant": run.variant,
        "run_id": run.run_id,
        "git_commit": run.git_commit,
        "versions": run.versions,
        "curves": serialize_curves(run.curves),
    }
    lines = [f'"{name}":{json.dumps(value, separators=(",", ":"))}' for name, value in record.items()]
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def assign_variants(runs: Sequence[Result], stored: Sequence[Result], requested: str | None) -> list[Result]:
    """A method keeps the variant under which it was first stored, so a baseline stays `paper` if its script changes."""
    existing = {get_method(run): run.variant for run in stored}
    named_runs = []
    for run in runs:
        variant = existing.get(get_method(run)) or requested or run.variant or get_default_variant(run)
        if variant == PAPER and run.changes:
            changes = format_settings(run.changes)
            raise UserError(f"{run.path} has {changes}, so it is not `{PAPER}`. Choose another --variant.")
        named_runs.append(replace(run, variant=variant))
    for algorithm, kept in sorted({(run.algorithm, str(run.variant)) for run in named_runs}):
        if requested not in (None, kept):
            print(f"{algorithm} `{kept}` keeps the name that it was first stored under", file=sys.stderr)
    return named_runs


def check_variants(runs: Sequence[Result], stored: Sequence[Result], is_requested: bool) -> None:
    """A variant is one method on each task. Across tasks its code may differ only if the user chose the name."""
    stored_methods = {get_method(run) for run in stored}
    examples = {(run.variant, get_series(run)): run for run in [*stored, *runs]}
    series_by_path = {(run.path, variant): series for (variant, series), run in examples.items()}
    runs_by_variant = group_by(examples.values(), lambda run: (run.algorithm, run.variant))
    for run in runs:
        task, method = get_series(run)
        may_differ_across_tasks = is_requested or method in stored_methods
        for other in runs_by_variant[run.algorithm, run.variant]:
            other_task, other_method = series_by_path[other.path, other.variant]
            if other_task == task:
                is_conflict = other_method != method
            else:  # the settings may differ, as a tuned recipe has its own gamma for Swimmer
                is_same_code = other_method.across_tasks._replace(settings=method.settings) == method.across_tasks
                is_conflict = not (is_same_code or may_differ_across_tasks)
            if is_conflict:
                raise UserError(
                    f"{run.path} and {other.path} would both be {run.algorithm} `{run.variant}`, but their code, "
                    "settings, library versions or parents differ.\n"
                    "Store one of them alone with --variant NAME, or delete the older results."
                )


def escape_formula(cell: str) -> str:
    """A spreadsheet would evaluate a cell that starts with one of these characters."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def format_summary(results: Sequence[Result]) -> bytes:
    """summary.csv, whose return is the paper's: the mean of the last 20 episodes."""
    titles = make_titles(results)

    def get_row_names(group: Sequence[Result]) -> list[str]:
        return [group[0].task.suite, titles[group[0].task_key], group[0].algorithm, str(group[0].variant)]

    rows: list[list[object]] = [["suite", "task", "algorithm", "variant", "step", "runs", "mean", "se"]]
    for group in sorted(group_by(results, lambda run: (get_series(run), run.variant)).values(), key=get_row_names):
        for step in [SWITCH_STEP, TOTAL_STEPS]:
            returns = [run.get_value(RETURN, step) for run in group if run.total_steps >= step]
            if returns:
                numbers = ["" if np.isnan(x) else f"{x:.2f}" for x in compute_mean_and_se(np.array(returns))]
                rows.append([*map(escape_formula, get_row_names(group)), step, len(returns), *numbers])
    return format_csv(rows)


def get_relative_path(run: Result) -> Path:
    """The digest distinguishes the tasks and methods whose names have the same slug."""
    parts = [run.algorithm, run.variant, compute_digest(get_series(run)), run.args["seed"]]
    return Path(run.task.suite, slugify(run.title), "-".join(slugify(str(part)) for part in parts) + SUFFIX)


def store_results(runs: Sequence[Result], directory: Path, variant: str | None) -> None:
    """Add runs to `directory`. A stored seed is replaced only by a longer run."""
    stored = read_stored_results(directory)
    runs = assign_variants(runs, stored, variant)
    check_variants(runs, stored, is_requested=variant is not None)
    stored_paths = {run.path for run in stored}
    new_runs = [run for run in deduplicate_seeds([*stored, *runs]) if run.path not in stored_paths]
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        for run in new_runs:
            path = directory / get_relative_path(run)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, serialize_result(run))
        write_atomically(directory / "summary.csv", format_summary(read_stored_results(directory)))
    print(f"Stored {len(new_runs)} new runs in {directory}, and wrote its summary.csv")
