"""Learning curves: one figure for each suite, with one panel for each task."""

import math
import re
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from dacrl.benchmarks.analysis.curve_alignment import align_curves
from dacrl.benchmarks.analysis.grouping import Panel, Panels
from dacrl.benchmarks.analysis.run_loading import LENGTH, RETURN, SUCCESS
from dacrl.benchmarks.analysis.statistics import compute_mean_and_se
from dacrl.common.logger import RETURN_WINDOW

Styles = dict[str, dict[str, Any]]  # Line2D properties by label
Layers = dict[str, Panels]  # for each column, the panels of the runs that have it
# The paper's seven methods have the Okabe-Ito colors, which are distinguishable with color blindness.
SCRIPT_COLORS = {
    "dac_ppo": "#D55E00",
    "ppo": "#0072B2",
    "ahp_ppo": "#009E73",
    "ppoc": "#CC79A7",
    "oc": "#E69F00",
    "iopg": "#56B4E9",
    "dac_a2c": "#000000",
    "a2c": "#8C8C8C",
    "ppo_kl": "#8C564B",
    "qac": "#332288",
    "ioac": "#66C21F",
    "smdp_q": "#AA4499",
    "intra_option_q": "#DDCC33",
}
EXTRA_COLORS = ["#6A2CC9", "#8A9A00", "#E6007E", "#00474F", "#7F0000", "#00C2B2"]
LINE_STYLES = ["-", "--", "-.", ":"]
SWITCH_STYLE: dict[str, Any] = {"color": "0.35", "linestyle": ":", "linewidth": 1.2}
AXIS_LABELS = {
    column: f"{name} (last {RETURN_WINDOW} episodes)"
    for column, name in {RETURN: "return", LENGTH: "episode length", SUCCESS: "success"}.items()
}
PANEL_HEIGHT_INCHES = {1: 3.8, 2: 2.9, 3: 2.5}  # by the number of panels in a row
RC_PARAMS: dict[Any, Any] = {
    "font.size": 11,
    "text.parse_math": False,  # a user's label may contain $
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # conferences reject Type 3 fonts
}


def assign_styles(labels: Iterable[str]) -> Styles:
    """A shipped script has the same color in every figure. Other labels cycle through colors, then line styles."""
    unique_labels = set(labels)
    styles: Styles = {label: {"color": color} for label, color in SCRIPT_COLORS.items() if label in unique_labels}
    for index, label in enumerate(sorted(unique_labels - set(SCRIPT_COLORS))):
        cycle, color_index = divmod(index, len(EXTRA_COLORS))
        styles[label] = {"color": EXTRA_COLORS[color_index], "linestyle": LINE_STYLES[cycle % len(LINE_STYLES)]}
    return styles


def get_visible_switch_step(panel: Panel) -> int | None:
    for runs in panel.values():
        if runs[0].switch_step and runs[0].switch_step < runs[0].total_steps:
            return runs[0].switch_step
    return None


def draw_panel(axes: Axes, panel: Panel, column: str, styles: Styles) -> None:
    for label, runs in panel.items():
        curves = align_curves(runs, column)
        steps = curves.steps.max(axis=0)  # the evaluations of two seeds can be a few steps apart
        mean, se = compute_mean_and_se(curves.values)
        marker = "o" if column in runs[0].evaluations else ""
        axes.plot(steps, mean, linewidth=1.6, marker=marker, markersize=3, label=label, **styles[label])
        axes.fill_between(steps, mean - se, mean + se, color=styles[label]["color"], alpha=0.18, linewidth=0)
    if switch_step := get_visible_switch_step(panel):
        axes.axvline(switch_step, **SWITCH_STYLE)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)


def format_axis_label(column: str, width: int) -> str:
    """A long name wraps after a slash or an underscore."""
    text = AXIS_LABELS.get(column) or re.sub(r"([/_])", r"\1 ", column)
    return re.sub(r"([/_]) ", r"\1", textwrap.fill(text, width))


def format_panel_title(title: str, panels: Iterable[Panel]) -> str:
    run_counts = [len(runs) for panel in panels for runs in panel.values()]
    count_range = " to ".join(map(str, sorted({min(run_counts), max(run_counts)})))
    return textwrap.fill(f"{title} ({count_range} {'run' if count_range == '1' else 'runs'})", 32)


def add_legend(figure: Figure, panels: Sequence[Panel], styles: Styles) -> None:
    """Below the panels, in as many columns as fit. The figure grows by the legend's height."""
    labels = [label for label in styles if any(label in panel for panel in panels)]
    handles = [Line2D([], [], linewidth=2.5, **styles[label]) for label in labels]
    if any(map(get_visible_switch_step, panels)):
        handles.append(Line2D([], [], **SWITCH_STYLE))
        labels.append("task switch")
    # The leading space keeps matplotlib from hiding a label that starts with an underscore.
    texts = [" " + textwrap.fill(label, 60) for label in labels]
    max_line_length = max(len(line) for text in texts for line in text.splitlines())
    max_line_count = max(len(text.splitlines()) for text in texts)
    entry_width_inches = 0.095 * max_line_length + 0.45
    max_column_count = max(1, int(figure.get_figwidth() / entry_width_inches))
    row_count = math.ceil(len(texts) / max_column_count)
    figure.set_figheight(figure.get_figheight() + 0.25 * row_count * max_line_count + 0.3)
    spacing = {"columnspacing": 1, "handlelength": 1.6, "handletextpad": 0.2}
    column_count = math.ceil(len(texts) / row_count)
    figure.legend(handles, texts, loc="outside lower center", frameon=False, ncols=column_count, **spacing)


def draw_figure(layers: Layers, styles: Styles) -> Figure:
    """Each task's layers are stacked vertically. The width is at most 9 inches, to be legible in a README."""
    titles = list(dict.fromkeys(title for panels in layers.values() for title in panels))
    tasks_per_row = 2 if len(titles) == 4 else min(len(titles), 3)
    task_row_count = math.ceil(len(titles) / tasks_per_row)
    height_ratios = ([1] + [0.55] * (len(layers) - 1)) * task_row_count
    size = (9 if tasks_per_row > 1 else 7, sum(height_ratios) * PANEL_HEIGHT_INCHES[tasks_per_row])
    figure = Figure(size, layout="constrained")
    grid = figure.add_gridspec(len(height_ratios), tasks_per_row, height_ratios=height_ratios)
    for task_index, title in enumerate(titles):
        task_row, grid_column = divmod(task_index, tasks_per_row)
        stack: list[Axes] = []
        for layer_index, (column, panels) in enumerate(layers.items()):
            cell = grid[task_row * len(layers) + layer_index, grid_column]
            axes = figure.add_subplot(cell, sharex=stack[0] if stack else None)
            stack.append(axes)
            if title in panels:
                draw_panel(axes, panels[title], column, styles)
            if grid_column == 0:
                axes.set_ylabel(format_axis_label(column, 19 if layer_index else 28), fontsize=10)
            axes.tick_params(labelbottom=len(stack) == len(layers))
        task_panels = [panels.get(title, {}) for panels in layers.values()]
        stack[0].set_title(format_panel_title(title, task_panels), fontsize=12)
        stack[0].set_xlim(left=0)  # after drawing, because it turns autoscaling off
        if task_index + tasks_per_row >= len(titles):
            stack[-1].set_xlabel("steps")
    figure.align_ylabels()
    add_legend(figure, [panel for panels in layers.values() for panel in panels.values()], styles)
    return figure


def save_figure(layers: Layers, styles: Styles, stem: Path) -> None:
    with mpl.rc_context(RC_PARAMS):
        figure = draw_figure(layers, styles)
        figure.savefig(f"{stem}.png", dpi=150)
        figure.savefig(f"{stem}.pdf", metadata={"CreationDate": None})  # so that the bytes are reproducible
