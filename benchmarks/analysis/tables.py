"""The tables of means, differences and interquartile means, and their Markdown and LaTeX."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dacrl.benchmarks.analysis.curve_alignment import align_evaluations
from dacrl.benchmarks.analysis.grouping import Panel, Panels, group_by
from dacrl.benchmarks.analysis.run_loading import (
    AFTER_SWITCH,
    EPISODE_COLUMNS,
    RETURN,
    SUCCESS,
    WINDOW_FRACTION,
    Array,
    Result,
)
from dacrl.benchmarks.analysis.statistics import Estimate, bootstrap_estimate, compute_iqm, compute_mean

COLUMN_HEADERS = {RETURN: "final return", AFTER_SWITCH: "mean after the switch", SUCCESS: "success rate"}
DM_CONTROL_MAX_RETURN = 1000
LATEX_ESCAPES = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


class Table(NamedTuple):
    caption: str
    rows: list[list[str]]  # the header first


def format_estimate(estimate: Estimate, sign: str = "") -> str:
    """`sign` is "+" to show the sign of positive numbers too."""
    if np.isnan(estimate.value):
        return "n/a"
    magnitude = np.nanmax(np.abs(estimate))
    decimals = 0 if magnitude >= 100 else 1 if magnitude >= 10 else 2
    value, low, high = (f"{number:{sign}z.{decimals}f}" for number in estimate)
    return value if np.isnan(estimate.low) else f"{value} [{low}, {high}]"


def get_scores(runs: Sequence[Result], column: str, step: int, window_fraction: float) -> Array:
    """One number for each run, or NaN if it has none."""
    scores = []
    for run in runs:
        if column not in run.curves:
            scores.append(np.nan)
        elif column in EPISODE_COLUMNS:
            scores.append(run.get_window_mean(column, step, window_fraction))
        else:
            scores.append(run.get_value(column, step))
    return np.array(scores)


def list_runs(panels: Panels) -> list[Result]:
    return [run for panel in panels.values() for runs in panel.values() for run in runs]


def select_columns(panels: Panels, columns: Sequence[str]) -> list[str]:
    """Those for which some run has a curve."""
    runs = list_runs(panels)
    return [column for column in dict.fromkeys(columns) if any(column in run.curves for run in runs)]


def make_header(columns: Sequence[str]) -> list[str]:
    return ["task", "method", "runs", "step", *(COLUMN_HEADERS.get(column, column) for column in columns)]


def make_mean_table(suite: str, panels: Panels, metrics: Sequence[str], window_fraction: float) -> Table:
    columns = select_columns(panels, [*COLUMN_HEADERS, *metrics])
    rows = [make_header(columns)]
    for title, panel in panels.items():
        for label, runs in panel.items():
            step = runs[0].total_steps
            row = [title, label, str(len(runs)), f"{step:,}"]
            for column in columns:
                scores = get_scores(runs, column, step, window_fraction)
                row.append(format_estimate(bootstrap_estimate(compute_mean, [scores])))
            rows.append(row)
    return Table(f"{suite}: mean over runs", rows)


def make_difference_table(suite: str, panels: Panels, against: str, window_fraction: float) -> Table:
    columns = select_columns(panels, list(COLUMN_HEADERS))
    rows = [make_header(columns)]
    for title, panel in panels.items():
        for label, runs in panel.items():
            if label == against or against not in panel:
                continue
            baseline_runs = panel[against]
            step = min(runs[0].total_steps, baseline_runs[0].total_steps)
            row = [title, label, f"{len(runs)} and {len(baseline_runs)}", f"{step:,}"]
            for column in columns:
                scores = get_scores(runs, column, step, window_fraction)
                baseline_scores = get_scores(baseline_runs, column, step, window_fraction)
                row.append(format_estimate(bootstrap_estimate(compute_mean, [scores], [baseline_scores]), "+"))
            rows.append(row)
    return Table(f"{suite}: difference from {against}", rows)


def make_evaluation_table(suite: str, panels: Panels, columns: Sequence[str]) -> Table:
    runs = list_runs(panels)
    columns = [column for column in columns if any(column in run.evaluations for run in runs)]
    rows = [make_header(columns)]
    for title, panel in panels.items():
        for label, runs in panel.items():
            evaluated_runs = [run for run in runs if run.evaluations]
            if not evaluated_runs:
                continue
            step_text, cells = "n/a", dict.fromkeys(columns, "n/a")
            for column in columns:
                if all(column in run.evaluations for run in evaluated_runs):
                    steps, values = align_evaluations(evaluated_runs, column)
                    if steps.size:
                        step_range = sorted({steps[:, -1].min(), steps[:, -1].max()})
                        step_text = " to ".join(f"{step:,.0f}" for step in step_range)
                        cells[column] = format_estimate(bootstrap_estimate(compute_mean, [values[:, -1]]))
            rows.append([title, label, str(len(evaluated_runs)), step_text, *cells.values()])
    return Table(f"{suite}: mean over runs of the last evaluation", rows if columns else rows[:1])


def get_method_lengths(panels: Panels) -> dict[str, int]:
    """For each method that ran on every task, the last step that it reached on all of them."""
    lengths = {}
    for label in next(iter(panels.values())):
        if all(label in panel for panel in panels.values()):
            lengths[label] = min(panel[label][0].total_steps for panel in panels.values())
    return lengths


def normalize_scores(panel: Panel, column: str, step: int, window_fraction: float) -> dict[str, Array]:
    """dm_control's returns have a fixed range. Any other task is scaled from its worst run (0) to its best (1)."""
    scores = {label: get_scores(runs, column, step, window_fraction) for label, runs in panel.items()}
    if next(iter(panel.values()))[0].task.env_id.startswith("dm_control/"):
        low, high = 0, DM_CONTROL_MAX_RETURN
    else:
        all_scores = np.concatenate(list(scores.values()))
        low, high = np.fmin.reduce(all_scores), np.fmax.reduce(all_scores)
    return {label: (values - low) / (high - low or 1) for label, values in scores.items()}


def make_iqm_table(
    suite: str,
    panels: Panels,
    against: str,
    step: int,
    window_fraction: float = WINDOW_FRACTION,
    labels: Sequence[str] | None = None,
) -> Table:
    """The methods in `labels`, by default all that reached `step` on every task. Only they set the scale."""
    if labels is None:
        labels = [label for label, length in get_method_lengths(panels).items() if length >= step]
    has_baseline = against in labels and len(labels) > 1
    header = ["method"]
    rows = {label: [label] for label in labels}
    for column in select_columns(panels, [RETURN, AFTER_SWITCH]) if labels else []:
        header += [COLUMN_HEADERS[column], f"difference from {against}"] if has_baseline else [COLUMN_HEADERS[column]]
        scores: dict[str, list[Array]] = {label: [] for label in labels}
        for panel in panels.values():
            included = {label: panel[label] for label in labels}
            for label, task_scores in normalize_scores(included, column, step, window_fraction).items():
                scores[label].append(task_scores)
        for label, row in rows.items():
            row.append(format_estimate(bootstrap_estimate(compute_iqm, scores[label])))
            if has_baseline and label == against:
                row.append("")
            elif has_baseline:
                row.append(format_estimate(bootstrap_estimate(compute_iqm, scores[label], scores[against]), "+"))
    caption = f"{suite}: interquartile mean of normalized returns over {len(panels)} tasks at step {step:,}"
    return Table(caption, [header, *rows.values()])


def make_iqm_tables(suite: str, panels: Panels, against: str, window_fraction: float) -> list[Table]:
    """One table for each length, longest first, so that no method's step or scale depends on another's length."""
    if len(panels) < 2:
        return []
    lengths = get_method_lengths(panels)
    tables = []
    for step, labels in sorted(group_by(lengths, lambda label: lengths[label]).items(), reverse=True):
        longer_baseline = [against] if lengths.get(against, 0) > step else []
        tables.append(make_iqm_table(suite, panels, against, step, window_fraction, labels + longer_baseline))
    return tables


def make_tables(suites: dict[str, Panels], columns: Sequence[str], against: str, window_fraction: float) -> list[Table]:
    window_note = f"; the final return covers the last {100 * window_fraction:g}% of the steps"
    tables = []
    for suite, panels in suites.items():
        training_tables = [
            make_mean_table(suite, panels, columns, window_fraction),
            make_difference_table(suite, panels, against, window_fraction),
            *make_iqm_tables(suite, panels, against, window_fraction),
        ]
        for caption, rows in training_tables:
            tables.append(Table(f"{caption}, with 95% bootstrap intervals{window_note}", rows))
        caption, rows = make_evaluation_table(suite, panels, columns)
        tables.append(Table(f"{caption}, with 95% bootstrap intervals", rows))
    return [table for table in tables if len(table.rows) > 1]


def escape_markdown(text: str) -> str:
    """An underscore inside a word and an interval's brackets are not markup, and stay unescaped."""
    return re.sub(r"[\\`*|<>&$~]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[]", r"\\\g<0>", " ".join(text.split()))


def format_markdown(table: Table) -> str:
    rows = [list(map(escape_markdown, row)) for row in table.rows]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in rows]
    return f"{escape_markdown(table.caption)}\n\n" + "".join(lines)


def escape_latex(text: str) -> str:
    """In braces, so that a leading [ or * is not read as an argument of the preceding line break."""
    return "{" + " ".join(text.split()).translate(str.maketrans(LATEX_ESCAPES)) + "}"


def format_latex(table: Table) -> str:
    header, *body = [" & ".join(map(escape_latex, row)) + r" \\" for row in table.rows]
    lines = [r"\begin{table}", r"\centering", r"\caption" + escape_latex(table.caption)]
    lines += [r"\begin{tabular}{" + "l" * len(table.rows[0]) + "}", r"\hline", header, r"\hline", *body, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}", r"\end{table}", ""])
