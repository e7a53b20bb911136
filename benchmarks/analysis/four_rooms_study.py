"""The table and the figure of docs/tabular.md: episode lengths in the four-rooms suite, against the exact optimum."""

import itertools
from typing import Any

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from dacrl.benchmarks.analysis.curves import LENGTH, Array
from dacrl.benchmarks.analysis.figures import assign_styles, draw_panel, format_axis_label
from dacrl.benchmarks.analysis.grouping import Panel
from dacrl.benchmarks.analysis.results_page_cells import StoredResults
from dacrl.benchmarks.analysis.statistics import bootstrap_estimate, compute_mean
from dacrl.benchmarks.analysis.tables import Table
from dacrl.benchmarks.experiments.suites import SUITES
from dacrl.common.errors import UserError
from dacrl.common.four_rooms import compute_transition_probs

SUITE = SUITES["four-rooms"]
GOALS = dict(zip(["G1", "G2"], SUITE.tasks, strict=True))
OPTION_SETS = {"primitive": slice(0, 4), "hallway": slice(4, None), "both": slice(None)}
EARLY_STEP = 1000


def compute_optimal_length(env_id: str, option_set: str, epsilon: float) -> float:
    """The least expected episode length of any ε-greedy master, by value iteration back from the time limit."""
    env: Any = gym.make(env_id).unwrapped
    probs = compute_transition_probs()
    shape = probs.shape[:2]
    primitive_tables = np.ones(shape, bool), np.indices(shape)[1], np.ones(shape)
    initiation, policy, beta = (
        np.hstack(pair)[:, OPTION_SETS[option_set]] for pair in zip(primitive_tables, env.option_tables, strict=True)
    )
    option_probs = np.take_along_axis(probs, policy[..., None], axis=1)  # (S, O, S)
    steps_upon_arrival = np.zeros(beta.shape)
    for _ in range(gym.spec(env_id).max_episode_steps or 0):
        option_steps = 1 + np.einsum("sot,to->so", option_probs, steps_upon_arrival)
        greedy_steps = option_steps.min(1, where=initiation, initial=np.inf)
        steps = (1 - epsilon) * greedy_steps + epsilon * option_steps.mean(1, where=initiation)
        steps_upon_arrival = (1 - beta) * option_steps + beta * steps[:, None]
        steps_upon_arrival[env.goal] = 0
    return float(np.delete(steps, env.goal).mean())


def get_panel(results: StoredResults, env_id: str, option_set: str) -> Panel:
    variant = "" if option_set == "both" else f" option_set={option_set}"
    panel = {script: results.get_runs(env_id, script + variant, SUITE.steps) for script in SUITE.scripts}
    for script, runs in panel.items():
        if not runs:
            raise UserError(f"no run of {script}{variant} on {env_id} is stored. Store the four-rooms suite.")
    return {script: [run.truncate(SUITE.steps) for run in runs] for script, runs in panel.items()}


def get_epsilon(panel: Panel) -> float:
    return float(panel["smdp_q"][0].args["epsilon"])


def format_difference(smdp_lengths: Array, intra_option_lengths: Array) -> str:
    value, low, high = bootstrap_estimate(compute_mean, [intra_option_lengths], [smdp_lengths])
    return f"{value:+z.1f} [{low:+z.1f}, {high:+z.1f}]"


def make_tables(results: StoredResults) -> dict[str, Table]:
    """By the name in the page's marker."""
    rows = [["", "optimum", *SUITE.scripts, "difference", f"difference at step {EARLY_STEP:,}"]]
    for (goal, env_id), option_set in itertools.product(GOALS.items(), OPTION_SETS):
        panel = get_panel(results, env_id, option_set)
        mean_lengths, early_lengths = [], []
        for runs in panel.values():
            curves = [run.get_curve(LENGTH, run.get_steps(SUITE.steps)) for run in runs]
            mean_lengths.append(np.array([curve.mean() for curve in curves]))
            early_lengths.append(np.array([run.get_value(LENGTH, EARLY_STEP) for run in runs]))
        optimum = compute_optimal_length(env_id, option_set, get_epsilon(panel))
        row = [f"{goal} {option_set}", f"{optimum:.1f}", *(f"{lengths.mean():.1f}" for lengths in mean_lengths)]
        rows.append([*row, format_difference(*mean_lengths), format_difference(*early_lengths)])
    return {"four-rooms": Table(f"Episode length, averaged over {SUITE.steps:,} steps, with 95% intervals", rows)}


def draw_figure(results: StoredResults) -> Figure:
    figure = Figure((9, 5.6), layout="constrained")
    grid = figure.subplots(len(GOALS), len(OPTION_SETS), sharex=True, sharey=True)
    styles = assign_styles(SUITE.scripts)
    styles["intra_option_q"]["linestyle"] = "--"  # the two curves coincide on primitive actions
    cells = itertools.product(GOALS.items(), OPTION_SETS)
    for axes, ((goal, env_id), option_set) in zip(grid.flat, cells, strict=True):
        panel = get_panel(results, env_id, option_set)
        draw_panel(axes, panel, LENGTH, styles)
        epsilon = get_epsilon(panel)
        optimum = compute_optimal_length(env_id, option_set, epsilon)
        axes.axhline(optimum, color="black", linestyle=":", label=f"optimum of these options at ε = {epsilon}")
        axes.set(title=f"{goal}, {option_set} ({len(panel['smdp_q'])} runs)", xscale="log", ylim=(10, 100))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.supylabel(format_axis_label(LENGTH, 60), fontsize=11)
    for axes in grid[-1]:
        axes.set_xlabel("steps")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", frameon=False, ncols=3)
    return figure
