"""Figures of options: the strips of the paper's Figure 3, and maps of Four Rooms. matplotlib is optional."""

import importlib.util
import io
import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dacrl.benchmarks.evaluation.agent import StoredAgent
from dacrl.benchmarks.evaluation.episodes import EvaluationConfig, open_agent, run_episodes
from dacrl.benchmarks.evaluation.option_statistics import compute_shares
from dacrl.benchmarks.evaluation.stored_run import StoredRun
from dacrl.common.errors import UserError
from dacrl.common.four_rooms import CELLS, LAYOUT, MOVES, FourRooms
from dacrl.common.normalization import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.image import AxesImage

# The first seven are Okabe and Ito's, which are distinguishable with color blindness.
OPTION_COLORS = [
    *["#0072b2", "#009e73", "#f0e442", "#d55e00", "#56b4e9", "#cc79a7", "#e69f00", "#222222"],
    *["#7b2fbe", "#8ee06a", "#800020", "#999999", "#ff2fd0", "#000f80", "#ffd8c2", "#6b6b00"],
]
BETA_COLORS = ["white", "#fdd49e", "#ef6548"]  # black arrows are visible on all of them
ARROW_STYLE: dict[str, Any] = {"width": 0.008, "headwidth": 4, "headlength": 3.5, "headaxislength": 3.2}
LEGEND_COLUMNS, MAX_MAP_COLUMNS = 8, 4


class OptionMaps(NamedTuple):
    title: str
    goal: int  # an index into CELLS
    action_probs: Array  # (O, cells, moves)
    betas: Array  # (cells, O)
    initiation: Array  # (cells, O); a learned option may start anywhere


def check_matplotlib() -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise UserError("--strips and --map need matplotlib. Run `pip install matplotlib`.")


def make_figure(height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(9, height), dpi=180, layout="constrained")


def encode_figure(figure: "Figure", suffix: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=suffix.removeprefix("."))
    return buffer.getvalue()


def format_title(agent: StoredAgent) -> str:
    return f"{agent.envs.env_id} after {agent.step:,} steps"


def draw_strips(run: StoredRun, config: EvaluationConfig, num_options: int) -> "Figure":
    """At the task switch and at the end: the active option over one episode, and each option's share of it."""
    from matplotlib.colors import to_rgba_array
    from matplotlib.patches import Patch
    from matplotlib.ticker import MaxNLocator

    config = replace(config, episodes=1)
    checkpoints = run.read_task_end_checkpoints().values()
    figure = make_figure(0.5 + 1.05 * len(checkpoints) + 0.22 * math.ceil(num_options / LEGEND_COLUMNS))
    axes = figure.subplots(len(checkpoints), 2, squeeze=False, width_ratios=[14, 1])
    for (strip_axes, share_axes), checkpoint in zip(axes, checkpoints, strict=True):
        with open_agent(run, checkpoint, config) as agent:
            episode = run_episodes(agent, config)
        options = episode.steps.option
        pixels = to_rgba_array(OPTION_COLORS)[options][None]
        strip_axes.imshow(pixels, aspect="auto", interpolation="none", extent=(0, len(options), 0, 1))
        strip_axes.set_title(f"{format_title(agent)}: return {episode.returns[0]:,.1f}", loc="left", fontsize=10)
        strip_axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
        strip_axes.set_yticks([])
        share_axes.bar(range(num_options), compute_shares(options, num_options), color=OPTION_COLORS[:num_options])
        share_axes.set(xticks=[], ylim=(0, 1), yticks=[0, 1], yticklabels=["0", "100%"])
        share_axes.yaxis.tick_right()
    axes[-1, 0].set_xlabel("step of the episode")
    axes[0, 1].set_title("share", fontsize=10)
    patches = [Patch(color=OPTION_COLORS[option], label=f"option {option}") for option in range(num_options)]
    figure.legend(
        handles=patches, loc="outside lower center", ncols=LEGEND_COLUMNS, frameon=False, fontsize=9, columnspacing=1
    )
    return figure


def compute_option_maps(agent: StoredAgent) -> OptionMaps:
    envs, task = agent.envs, agent.envs.instances[0].env.unwrapped
    if not isinstance(task, FourRooms):
        raise UserError(f"--map draws only Four Rooms, and this task is {envs.env_id}. Use --strips.")
    if agent.is_recurrent or (envs.obs_size, envs.action_size) != (len(CELLS), len(MOVES)):
        raise UserError("--map needs a policy from the one-hot cell alone to the four moves. Use --strips.")
    obs, state = envs.normalize(np.eye(len(CELLS))), agent.make_initial_state(len(CELLS))
    action_probs = agent.compute_option_policies(obs, state, "log_probs").exp()
    betas = agent.compute_betas(obs, state).numpy()
    initiation = np.array(agent.network.initiation if agent.is_tabular else np.ones_like(betas), bool)
    return OptionMaps(format_title(agent), task.goal, action_probs.numpy(), betas, initiation)


def draw_option_map(axes: "Axes", maps: OptionMaps, option: int) -> "AxesImage":
    """The most probable move in each cell as an arrow, over β as a color."""
    from matplotlib.colors import LinearSegmentedColormap

    y, x = np.array(CELLS).T
    is_nonterminal = np.arange(len(CELLS)) != maps.goal
    grid = np.full((len(LAYOUT), len(LAYOUT[0])), np.nan)
    grid[y, x] = maps.betas[:, option] * is_nonterminal
    colormap = LinearSegmentedColormap.from_list("β", BETA_COLORS)
    image = axes.imshow(grid, cmap=colormap, vmin=0, vmax=1, interpolation="none")

    has_arrow = is_nonterminal & maps.initiation[:, option]
    probs = maps.action_probs[option, has_arrow]
    down, right = np.array(MOVES)[probs.argmax(-1)].T * probs.max(-1)
    centers = x[has_arrow], y[has_arrow]
    axes.quiver(*centers, right, down, angles="xy", scale_units="xy", scale=1.15, pivot="middle", **ARROW_STYLE)
    axes.plot(x[maps.goal], y[maps.goal], "*", color=OPTION_COLORS[0], markersize=10)
    axes.set_title(f"option {option}", fontsize=10)
    return image


def draw_four_rooms(run: StoredRun, num_options: int) -> "Figure":
    """A map for each option, at the task switch and at the end."""
    task_end_checkpoints = []
    for checkpoint in run.read_task_end_checkpoints().values():
        with open_agent(run, checkpoint, EvaluationConfig(episodes=1)) as agent:
            task_end_checkpoints.append(compute_option_maps(agent))

    column_count = min(num_options, MAX_MAP_COLUMNS)
    row_count = math.ceil(num_options / column_count)
    heights = [0.3 + 2.3 * row_count] * len(task_end_checkpoints) + [0.6]  # in inches; the legend is last
    figure = make_figure(sum(heights))
    *subfigures, legend = figure.subfigures(len(heights), height_ratios=heights, squeeze=False).flat
    for subfigure, maps in zip(subfigures, task_end_checkpoints, strict=True):
        subfigure.suptitle(maps.title, fontsize=11)
        for option in range(num_options):
            axes = subfigure.add_subplot(row_count, column_count, option + 1, facecolor="#444444", xticks=[], yticks=[])
            image = draw_option_map(axes, maps, option)
    label = "color: termination probability β      arrow: most probable move, scaled by its probability      ★ goal"
    legend.colorbar(image, cax=legend.add_axes((0.3, 0.75, 0.4, 0.2)), orientation="horizontal", label=label)
    return figure
