"""Which of the cheetah's legs touch the ground under each option: the paper's reading of its Figure 3 (§4.3)."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tyro.conf import Positional

if ((ROOT := Path(__file__).resolve().parent.parent) / "dacrl").is_dir() and "dacrl" not in sys.modules:
    sys.path.insert(0, str(ROOT))  # in a clone, import from that clone
from dacrl.benchmarks.evaluation.agent import StoredAgent
from dacrl.benchmarks.evaluation.episodes import EvaluationConfig, open_agent, run_episodes
from dacrl.benchmarks.evaluation.option_statistics import compute_shares
from dacrl.benchmarks.evaluation.stored_run import StoredRun
from dacrl.common.config import configure_console, parse_command_line
from dacrl.common.errors import UserError
from dacrl.common.normalization import Array

STANCES = ["no leg", "back leg", "front leg", "both legs"]
BACK_LEG_GEOMS, FRONT_LEG_GEOMS = {"bthigh", "bshin", "bfoot"}, {"fthigh", "fshin", "ffoot"}


@dataclass(frozen=True)
class Args:
    """Evaluate a cheetah run's agent, at its task switch and at its end, and count its options in each stance.

    This executes the run's script.py, so use it only on runs that you trust.
    """

    run: Positional[Path]  # a run with options on dm_control's cheetah


def classify_stance(physics: Any, obs: Array) -> int:
    """An index into STANCES. An observation starts with the whole pose except x, which does not affect contacts."""
    with physics.reset_context():
        physics.data.qpos[1:] = obs[: physics.model.nq - 1]
    grounded_geoms = set()
    for geom_ids in physics.data.contact.geom:
        names = {physics.model.id2name(geom_id, "geom") for geom_id in geom_ids}
        if "ground" in names:
            grounded_geoms |= names
    return bool(grounded_geoms & BACK_LEG_GEOMS) + 2 * bool(grounded_geoms & FRONT_LEG_GEOMS)


def print_stance_table(agent: StoredAgent, config: EvaluationConfig) -> None:
    env_id = agent.envs.env_id
    if not (agent.num_options and env_id.startswith("dm_control/cheetah-")):
        raise UserError(f"this is {agent.run.algorithm} on {env_id}. Name a cheetah run with options.")
    if agent.run.env_wrappers:
        raise UserError("the pose is read from the observation, which this run's --env-wrappers may have changed.")
    steps = run_episodes(agent, config).steps
    task: Any = agent.envs.instances[0].env.unwrapped
    stances = np.array([classify_stance(task.env.physics, obs) for obs in steps.obs])
    masks = {name: stances == index for index, name in enumerate(STANCES)}
    masks["any"] = np.ones(len(stances), bool)

    print(f"{env_id} at step {agent.step:,}, {config.episodes} episodes")
    print("on the ground   steps" + "".join(f"  option {option}" for option in range(agent.num_options)))
    for name, mask in masks.items():
        if mask.any():
            shares = compute_shares(steps.option[mask], agent.num_options)
            print(f"{name:13}{mask.mean():8.0%}" + "".join(f"{share:10.0%}" for share in shares))


def print_footfalls(args: Args) -> None:
    torch.set_num_threads(1)  # the networks are too small to gain from more
    run, config = StoredRun(args.run), EvaluationConfig()
    for checkpoint in run.read_task_end_checkpoints().values():
        with open_agent(run, checkpoint, config) as agent:
            print_stance_table(agent, config)


if __name__ == "__main__":
    configure_console()
    print_footfalls(parse_command_line(Args))
