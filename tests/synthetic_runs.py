"""Synthetic run directories whose statistics can be computed by hand, and helpers that run plot.py on them."""

import json
import secrets
from pathlib import Path
from unittest import mock

import torch

from dacrl.benchmarks.analysis import figures
from dacrl.benchmarks.plot import Args, plot_results
from dacrl.common.config import parse_command_line

SCRIPT = """
class Args:
    activation: str = "tanh"
    gamma: float = 0.99
    anneal_lr: bool = False
raise SystemExit("plot.py executed a script")
"""
SWITCH = {"activation": "relu", "transfer_step": 1_000_000}
CHEETAH = {"env_id": "dm_control/cheetah-run", "transfer_env_id": "dm_control/cheetah-backward"} | SWITCH
FISH = {"env_id": "dm_control/fish-upright-v0", "transfer_env_id": "dm_control/fish-downleft-v0"} | SWITCH
VERSIONS = {"torch": "2.13.0", "gymnasium": "1.4.0", "mujoco": "4.2.0", "dm_control": "1.0.54"}
EPISODE_LENGTH = 10_000


def make_segment(step=0, total=2_000_000, versions=None, **digests):
    versions, digests = VERSIONS | (versions or {}), {"dacrl": "2086f25"} | digests
    return {"step": step, "total_timesteps": total, "versions": versions, "digests": digests}


def write_run(
    algorithm="ppo",
    seed=1,
    level=0.0,
    slope=0.0,
    *,
    script=SCRIPT,
    reached_step=None,
    last_episode_step=None,
    root="runs",
    segments=None,
    parent=None,
    format_version=2,
    success=None,
    **settings,
):
    """Episode n ends at step 10,000·n and returns level + slope·n. A task switch occurs late, after episode 101."""
    args = {"env_id": "Hopper-v5", "transfer_env_id": None, "transfer_step": None, "total_timesteps": 2_000_000}
    args |= {"seed": seed, "activation": "tanh", "gamma": 0.99, "anneal_lr": False, "compile": False} | settings
    run_id = secrets.token_hex(8)
    directory = Path(root, run_id)
    directory.mkdir(parents=True)
    config = {"format_version": format_version, "algorithm": algorithm, "run_id": run_id, "git_commit": "abc"}
    config |= {"args": args | {"run_dir": str(directory)}, "versions": VERSIONS}
    if format_version == 2:
        config |= {"segments": segments or [make_segment(total=args["total_timesteps"])], "parent": parent}
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "script.py").write_text(script)

    episodes = ["global_step,episodic_return,episodic_length,env_id" + (",success" if success else "")]
    metrics = ["global_step,charts/action_std,kl"]
    for n in range(1, (reached_step or args["total_timesteps"]) // EPISODE_LENGTH + 1):
        step = n * EPISODE_LENGTH
        env_id = args["transfer_env_id"] if args["transfer_env_id"] and n > 101 else args["env_id"]
        if step <= (last_episode_step or step):
            episodes.append(f"{step},{level + slope * n},10000,{env_id}" + (f",{success(n):d}" if success else ""))
        metrics.append(f"{step},{n / 1000},{n if n % 2 else ''}")
    (directory / "episodes.csv").write_text("\n".join(episodes) + "\n")
    (directory / "metrics.csv").write_text("\n".join(metrics) + "\n")
    logs = {"tables": [[[], len(episodes) - 1], [[], len(metrics) - 1]]}
    checkpoint = {"algorithm": algorithm, "run_id": run_id, "envs": {"steps": step}, "logs": logs}
    torch.save(checkpoint, directory / "checkpoint.pt")
    return directory


def run_plot(*argv):
    """Writes no figure, because rendering is slow. Returns the arguments of each figure by its file name's stem."""
    with mock.patch.object(figures, "save_figure") as save_figure:
        plot_results(parse_command_line(Args, [*map(str, argv), "--out", "out", "--results", "results"]))
    return {call.args[-1].name: call.args[:-1] for call in save_figure.call_args_list}


def get_figures(*argv):
    return {name: figures.draw_figure(*arguments) for name, arguments in run_plot(*argv).items()}


def read_tables():
    """The rows of each table in out/table.md, without its header, by caption."""
    blocks = Path("out/table.md").read_text("utf-8").split("\n\n")
    tables = {}
    for caption, block in zip(blocks[::2], blocks[1::2], strict=True):
        rows = [line[2:-2].split(" | ") for line in block.splitlines()[2:]]
        tables[caption.partition(", with 95%")[0]] = [[cell.strip() for cell in row] for row in rows]
    return tables


def get_tables(*argv):
    run_plot(*argv)
    return list(read_tables().values())


def get_run_counts(*argv):
    """(label, run count) for each row of the first table."""
    return [(row[1], int(row[2])) for row in get_tables(*argv)[0]]
