"""A label for each method: its script's name, followed by only what differs between the methods shown."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from dacrl.benchmarks.analysis.method_identity import UNRECORDED, Condition, Method, get_method, get_settings
from dacrl.benchmarks.analysis.run_loading import Result
from dacrl.benchmarks.analysis.run_metadata import TaskKey
from dacrl.benchmarks.experiments.naming import format_settings
from dacrl.benchmarks.experiments.tuned_settings import get_tuned_label
from dacrl.common.config import Settings
from dacrl.common.provenance import compute_digest

PAPER = "paper"


class Series(NamedTuple):
    """One method on one task: a curve in a figure and a row in a table."""

    task: TaskKey
    method: Method

    @property
    def script_and_settings(self) -> tuple[str, str, str]:
        return self.method.algorithm, self.method.code, self.method.settings


def get_series(run: Result) -> Series:
    return Series(run.task_key, get_method(run))


def get_default_variant(run: Result) -> str:
    settings = get_settings(run)
    return get_tuned_label(run.task, run.args, settings) or format_settings(settings) or PAPER


def find_custom_names(all_series: Sequence[Series], stored: Sequence[Result]) -> dict[Series, str]:
    """The names given with --variant. They also apply to the method's runs on tasks that are not stored."""
    names: dict[Hashable, set[str | None]] = defaultdict(set)
    for run in stored:
        series = get_series(run)
        name = None if run.variant in (PAPER, get_default_variant(run)) else run.variant
        names[series].add(name)
        names[series.method.across_tasks].add(name)
    custom_names = {}
    for series in all_series:
        candidates = names.get(series) or names[series.method.across_tasks]
        if len(candidates) == 1 and (name := next(iter(candidates))):
            custom_names[series] = name
    return custom_names


def fill_unrecorded(all_series: Sequence[Series]) -> dict[Series, list[Condition]]:
    """A run of format 1 lacks the digests that newer runs of the same script on the same task have."""
    placeholder_conditions: dict[Hashable, dict[str, Condition]] = defaultdict(dict)
    for series in all_series:
        unrecorded = {x.name: x._replace(value=UNRECORDED) for x in series.method.conditions}
        placeholder_conditions[series.task, series.script_and_settings] |= unrecorded
    filled = {}
    for series in all_series:
        recorded = {x.name: x for x in series.method.conditions}
        filled[series] = list((placeholder_conditions[series.task, series.script_and_settings] | recorded).values())
    return filled


def find_differing_conditions(all_series: Sequence[Series], baselines: Sequence[Series]) -> dict[Series, Settings]:
    """The conditions that distinguish some series from another, except for the values that `baselines` have."""
    conditions = fill_unrecorded(all_series)
    compared_values: dict[tuple[str, TaskKey | None], set[str]] = defaultdict(set)
    own_values: dict[Hashable, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for series in all_series:
        for name, value, is_task_specific in conditions[series]:
            compared_values[name, series.task if is_task_specific else None].add(value)
            own_values[series.script_and_settings][name].add(value)
    differing_names = sorted({name for (name, _), values in compared_values.items() if len(values) > 1})
    baseline_values = defaultdict(set)
    for series in baselines:
        for name, value, _ in series.method.conditions:
            baseline_values[name].add(value)

    shown: dict[Series, Settings] = {}
    for series in all_series:
        values = {x.name: x.value for x in conditions[series]}
        shown[series] = {}
        for name in differing_names:
            candidates = own_values[series.script_and_settings][name]
            if len(candidates) > 1:  # otherwise the one value is shown on every task, so that the label is the same
                candidates = {values[name]} if name in values else set()
            if candidates and candidates != baseline_values[name]:
                [shown[series][name]] = candidates
    return shown


def find_code_suffixes(names: dict[Series, str | None], baselines: Sequence[Series]) -> dict[Series, str]:
    """`@digest` if several versions of a script are shown under one custom name, or under none."""
    codes, baseline_codes = defaultdict(set), defaultdict(set)
    for series, name in names.items():
        codes[series.method.algorithm, name].add(series.method.code)
    for series in baselines:
        baseline_codes[series.method.algorithm].add(series.method.code)
    suffixes = {}
    for series, name in names.items():
        algorithm, code = series.method.algorithm, series.method.code
        is_marked = len(codes[algorithm, name]) > 1 and baseline_codes[algorithm] != {code}
        suffixes[series] = f"@{code}" if is_marked else ""
    return suffixes


def find_shared_settings(runs: Sequence[Result]) -> set[str]:
    first, *others = [get_settings(run) for run in runs]
    return {name for name, value in first.items() if all(other.get(name, ...) == value for other in others)}


def disambiguate_labels(labels: dict[Series, str]) -> dict[Series, str]:
    """Append a digest where one label would cover two methods on one task, or two versions of a script."""
    series_by_label = defaultdict(list)
    for series, label in labels.items():
        series_by_label[label].append(series)
    unique_labels = {}
    for label, group in series_by_label.items():
        shares_a_task = len({series.task for series in group}) < len(group)
        is_ambiguous = shares_a_task or len({series.method.code for series in group}) > 1
        for series in group:
            unique_labels[series] = f"{label} @{compute_digest(series.method)}" if is_ambiguous else label
    return unique_labels


def make_labels(runs: Sequence[Result], stored: Sequence[Result]) -> dict[Series, str]:
    """`stored` provides the custom names, and the `paper` baselines, whose digests and versions are not shown."""
    examples = {get_series(run): run for run in runs}
    all_series = list(examples)
    baselines = [get_series(run) for run in stored if run.variant == PAPER]
    custom_names = find_custom_names(all_series, stored)
    code_suffixes = find_code_suffixes({series: custom_names.get(series) for series in all_series}, baselines)
    conditions = find_differing_conditions(all_series, baselines)
    method_count = len({(series.script_and_settings, *conditions[series].items()) for series in all_series})
    shared_settings = find_shared_settings(runs) if method_count > 1 else set()

    labels = {}
    for series, run in examples.items():
        settings = get_settings(run)
        own_settings = {name: value for name, value in settings.items() if name not in shared_settings}
        name = custom_names.get(series) or get_tuned_label(run.task, run.args, settings)
        parts = [run.algorithm, name or format_settings(own_settings), code_suffixes[series]]
        labels[series] = " ".join(" ".join([*parts, format_settings(conditions[series])]).split())
    return disambiguate_labels(labels)
