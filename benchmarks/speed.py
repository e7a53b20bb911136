"""Times each script through its command line, on one core, alternating with Stable-Baselines3's PPO."""

import csv
import importlib.util
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

if ((ROOT := Path(__file__).resolve().parent.parent) / "dacrl").is_dir() and "dacrl" not in sys.modules:
    sys.path.insert(0, str(ROOT))  # in a clone, import from that clone
from dacrl.benchmarks.experiments.script_source import read_script
from dacrl.benchmarks.speed_baselines import ROLLOUT_SIZE
from dacrl.common.config import JSON, Settings, configure_console, parse_command_line
from dacrl.common.errors import UserError

SB3, BARE_ENV = "Stable-Baselines3 PPO", "bare environment"
DEFAULT_SCRIPTS = ("ppo", "ppo_kl", "dac_ppo", "ahp_ppo", "ppoc", "a2c", "qac", "dac_a2c", "oc", "iopg", "ioac")
# What every script imports. torch loads its compiler's front end when the first optimizer is created.
IMPORTS = "import torch, torch._dynamo, torch.utils.tensorboard, gymnasium, mujoco, tyro"


@dataclass(frozen=True)
class Args:
    """Time the scripts, Stable-Baselines3's PPO and the bare environment. Run nothing else meanwhile."""

    scripts: tuple[str, ...] = DEFAULT_SCRIPTS  # names in algorithms/, including forks
    modes: tuple[Literal["default", "compile"], ...] = ("default", "compile")  # without and with --compile
    env_id: str = "HalfCheetah-v5"  # the task
    env_kwargs: Annotated[Settings, JSON] = field(default_factory=dict)  # as in the scripts
    env_wrappers: tuple[str, ...] = ()  # as in the scripts
    num_envs: int | None = None  # for every script and for SB3; a PPO rollout stays at 2,048 steps in total
    num_options: int | None = None  # for the scripts that have options
    total_timesteps: int = 8000  # of each timed run; its first 2,000 steps are the warm-up
    rounds: int = 3  # each round times everything once


class Timing(NamedTuple):
    steps_per_second: float  # after the warm-up
    overhead_seconds: float  # the process's time beyond its steps at that speed: start-up and exit
    peak_megabytes: float


def run_python(*arguments: object) -> tuple[str, float, float]:
    """Returns the output, the seconds, and the peak memory in MB."""
    command = [sys.executable, *map(str, arguments)]
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise UserError(f"{arguments[0]} failed:\n{output.strip()}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return output, time.perf_counter() - start_time, peak_bytes / 1e6


def compute_steady_speed(rows: list[tuple[int, float]]) -> float:
    """Steps per second after the first row, given each row's last step and speed."""
    if len(rows) < 2:
        raise UserError("the run ended within its warm-up. Raise --total-timesteps.")
    seconds = sum((step - rows[index][0]) / speed for index, (step, speed) in enumerate(rows[1:]))
    return (rows[-1][0] - rows[0][0]) / seconds


def get_task_flags(args: Args) -> list[object]:
    flags: list[object] = ["--env-id", args.env_id]
    if args.env_kwargs or args.env_wrappers:
        flags += ["--env-kwargs", json.dumps(args.env_kwargs), "--env-wrappers", *args.env_wrappers]
    return flags


def time_script(name: str, mode: str, steps: int, args: Args) -> Timing:
    path = ROOT / "algorithms" / f"{name}.py"
    _, script = read_script(path)
    if steps > 1 and "max_episode_steps" in script.flags:  # it learns from whole episodes, of up to 1,000 steps
        steps = max(steps, 2000 * (args.num_envs or script.defaults["num_envs"]))
    flags = [*get_task_flags(args), "--total-timesteps", steps]
    if mode == "compile":
        flags += ["--compile"]
    if args.num_options and "num_options" in script.flags:
        flags += ["--num-options", args.num_options]
    if args.num_envs and "num_envs" in script.flags:
        flags += ["--num-envs", args.num_envs]
        if "num_minibatches" in script.flags:
            flags += ["--num-steps", ROLLOUT_SIZE // args.num_envs]
    with tempfile.TemporaryDirectory() as directory:
        _, seconds, megabytes = run_python(path, *flags, "--run-dir", directory)
        with Path(directory, "metrics.csv").open() as file:
            rows = [(int(row["global_step"]), float(row["charts/SPS"])) for row in csv.DictReader(file)]
    speed = compute_steady_speed(rows) if steps > 1 else rows[0][1]
    return Timing(speed, seconds - rows[-1][0] / speed, megabytes)


def time_baseline(baseline: str, args: Args) -> Timing:
    steps = math.ceil(args.total_timesteps / ROLLOUT_SIZE) * ROLLOUT_SIZE
    if baseline == "sb3":  # it is slow on every task, so four rollouts suffice
        steps = min(steps, 4 * ROLLOUT_SIZE)
    flags = [*get_task_flags(args), "--num-envs", args.num_envs or 1, "--total-timesteps", steps]
    output, seconds, megabytes = run_python(ROOT / "benchmarks" / "speed_baselines.py", "--baseline", baseline, *flags)
    speed = float(output.split()[-1])
    return Timing(speed, seconds - steps / speed, megabytes)


def format_table(timings: dict[str, list[Timing]]) -> str:
    """Medians over the rounds. Each ratio is taken within its round, so that drift in the machine's speed cancels."""
    lines = ["| | steps/s | × SB3 (range) | start-up, s | peak MB |", "| --- | --- | --- | --- | --- |"]
    for name, rounds in timings.items():
        ratios = [x.steps_per_second / sb3.steps_per_second for x, sb3 in zip(rounds, timings[SB3], strict=True)]
        speed, overhead, megabytes = (statistics.median(column) for column in zip(*rounds, strict=True))
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        lines.append(f"| {name} | {speed:,.0f} | {ratio} | {overhead:.1f} | {megabytes:.0f} |")
    return "\n".join(lines)


def run_benchmark(args: Args) -> None:
    if not importlib.util.find_spec("stable_baselines3"):
        raise UserError("the comparison needs Stable-Baselines3. Run `pip install stable-baselines3`.")
    if missing := [name for name in args.scripts if not (ROOT / "algorithms" / f"{name}.py").is_file()]:
        raise UserError(f"there is no algorithms/{missing[0]}.py. Name scripts as in `--scripts ppo dac_ppo`.")
    if args.rounds < 1 or args.total_timesteps < 2 * ROLLOUT_SIZE:
        raise UserError(f"--rounds must be at least 1, and --total-timesteps at least {2 * ROLLOUT_SIZE}.")
    if "compile" in args.modes:
        for name in args.scripts:  # fills the compilation cache
            print(f"compiling {name}", file=sys.stderr)
            time_script(name, "compile", 1, args)
    if hasattr(os, "sched_setaffinity"):  # child processes inherit it; macOS has no affinity
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

    timings: dict[str, list[Timing]] = {}
    import_seconds = []
    for index in range(args.rounds):
        print(f"round {index + 1} of {args.rounds}", file=sys.stderr)
        timings.setdefault(SB3, []).append(time_baseline("sb3", args))
        for name in args.scripts:
            for mode in args.modes:
                label = name if mode == "default" else f"{name} --compile"
                timings.setdefault(label, []).append(time_script(name, mode, args.total_timesteps, args))
        timings.setdefault(BARE_ENV, []).append(time_baseline("env", args))
        import_seconds.append(run_python("-c", IMPORTS)[1])
    print(format_table(timings))
    print(f"\nA process that only imports the dependencies takes {statistics.median(import_seconds):.1f} s.")


if __name__ == "__main__":
    configure_console()
    run_benchmark(parse_command_line(Args))
