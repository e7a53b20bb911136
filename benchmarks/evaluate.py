"""Evaluate a run's agent, report its return and its options, and draw them. See docs/evaluation.md."""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import torch
import tyro

if ((ROOT := Path(__file__).resolve().parent.parent) / "dacrl").is_dir() and "dacrl" not in sys.modules:
    sys.path.insert(0, str(ROOT))  # in a clone, import from that clone
from dacrl.benchmarks.evaluation import animation, evaluation_curve, option_figures, rendering, report
from dacrl.benchmarks.evaluation.agent import StoredAgent
from dacrl.benchmarks.evaluation.episodes import EvaluationConfig, open_agent, run_episodes
from dacrl.benchmarks.evaluation.predictor import load_agent
from dacrl.benchmarks.evaluation.stored_run import StoredRun
from dacrl.common.checkpoint import Checkpoint
from dacrl.common.config import JSON, Settings, check_range, configure_console, format_flag, parse_command_line
from dacrl.common.errors import UserError
from dacrl.common.run_directory import translate_write_errors, write_atomically

__all__ = ["load_agent"]

# No file of a run has one of these suffixes, so no output can replace one.
FIGURE_SUFFIXES = [".png", ".pdf", ".svg"]
OUTPUT_SUFFIXES = {"save": [".npz"], "strips": FIGURE_SUFFIXES, "map": FIGURE_SUFFIXES, "gif": [".gif"]}


@dataclass(frozen=True, kw_only=True)
class Args(EvaluationConfig):
    """Run episodes with a run's agent, on the CPU, and report its return and its options.

    This executes the run's script.py, so use it only on runs that you trust.
    """

    run: tyro.conf.Positional[Path]  # a run directory, which may still be training
    # switch is the end of the first task; a step selects a kept checkpoint; all evaluates each and writes eval.csv
    checkpoint: Literal["last", "switch", "all"] | int = "last"
    env_id: str | None = None  # another task; by default, the one that the checkpoint was training on
    env_kwargs: Annotated[Settings, JSON] = field(default_factory=dict)  # override these of the run's --env-kwargs

    save: Path | None = None  # write each step's observation, option, β, action and reward to this .npz
    strips: Path | None = None  # draw the active option over an episode, at the switch and the end (.png, .pdf, .svg)
    map: Path | None = None  # draw each option's moves and β in Four Rooms, likewise (.png, .pdf, .svg)
    gif: Path | None = None  # animate the start of an episode, with the option's color below each frame
    gif_frames: int = 200  # the maximum number of frames
    gif_every: int = 1  # steps from one frame to the next


def check_flags(args: Args) -> None:
    check_range(args, "episodes", "max_steps", "gif_frames", "gif_every", low=1)
    for name, suffixes in OUTPUT_SUFFIXES.items():
        path = getattr(args, name)
        if path and path.suffix.lower() not in suffixes:
            raise UserError(f"{format_flag(name)} cannot write {path}. Use the suffix {' or '.join(suffixes)}.")
    if args.map and args.map == args.strips:
        raise UserError(f"--map and --strips both name {args.map}. Give each its own file.")
    if args.checkpoint == "all":
        for name in ["env_id", "env_kwargs", "hold_option", *OUTPUT_SUFFIXES]:
            if getattr(args, name) not in (None, {}):
                raise UserError(
                    "--checkpoint all writes only eval.csv, for the whole agent on its training task. "
                    f"Omit {format_flag(name)}, or select one checkpoint."
                )
    if args.map or args.strips:
        option_figures.check_matplotlib()


def check_option_flags(args: Args, agent: StoredAgent) -> None:
    num_options, color_count = agent.num_options, len(option_figures.OPTION_COLORS)
    for name in ["hold_option", "strips", "map"]:
        if not num_options and getattr(args, name) is not None:
            raise UserError(f"a run of {agent.run.algorithm}.py has no options. Omit {format_flag(name)}.")
    if args.hold_option is not None and not 0 <= args.hold_option < num_options:
        raise UserError(f"--hold-option is {args.hold_option}, but must be from 0 to {num_options - 1}.")
    if (args.strips or args.gif) and num_options > color_count:
        raise UserError(f"there are colors for {color_count} options, not {num_options}. Draw them from --save.")


def write_output(path: Path, data: bytes) -> None:
    """Call this with no environment open, since one may have changed the working directory."""
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, data)
    print(f"Wrote {path}")


def write_figures(args: Args, run: StoredRun, checkpoint: Checkpoint, gl_error: str | None) -> None:
    with open_agent(run, checkpoint, EvaluationConfig(episodes=1)) as agent:
        check_option_flags(args, agent)
        if args.gif:
            rendering.check_can_render(agent.envs, gl_error)
    if args.map:
        figure = option_figures.draw_four_rooms(run, agent.num_options)
        write_output(args.map, option_figures.encode_figure(figure, args.map.suffix))
    if args.strips:
        figure = option_figures.draw_strips(run, args, agent.num_options)
        write_output(args.strips, option_figures.encode_figure(figure, args.strips.suffix))
    if args.gif:
        write_output(args.gif, animation.make_gif(run, checkpoint, args, args.gif_frames, args.gif_every))


def evaluate_run(args: Args) -> None:
    torch.set_num_threads(1)  # the networks are too small to gain from more
    check_flags(args)
    gl_error = rendering.select_gl_backend() if args.gif else None
    run = StoredRun(args.run, args.env_id, args.env_kwargs)
    if args.checkpoint == "all":
        rows = evaluation_curve.evaluate_all_checkpoints(run, args)
        write_output(args.run / "eval.csv", evaluation_curve.encode_curve(rows))
        return

    checkpoint = run.select_checkpoint(args.checkpoint)
    if args.map or args.strips or args.gif:  # first, so that their errors come before the slow part
        write_figures(args, run, checkpoint, gl_error)
    with open_agent(run, checkpoint, args) as agent:
        check_option_flags(args, agent)
        episodes = run_episodes(agent, args)
    print(report.format_report(agent, episodes, args))
    if args.save:
        write_output(args.save, report.encode_npz(agent, episodes.steps))


if __name__ == "__main__":
    configure_console()
    try:
        evaluate_run(parse_command_line(Args))
    except KeyboardInterrupt:
        sys.exit(130)
