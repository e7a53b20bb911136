"""Many runs with one command, on this machine or on Slurm. See docs/sweeps.md."""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, arg

if ((ROOT := Path(__file__).resolve().parent.parent) / "dacrl").is_dir() and "dacrl" not in sys.modules:
    sys.path.insert(0, str(ROOT))  # in a clone, import from that clone
from dacrl.benchmarks.experiments import grid, snapshot
from dacrl.benchmarks.experiments.job import SweepJob, read_initial_script_path
from dacrl.benchmarks.experiments.local_executor import LocalExecutor
from dacrl.benchmarks.experiments.monitor import Executor, monitor_jobs
from dacrl.benchmarks.experiments.outdated_runs import find_code_changes
from dacrl.benchmarks.experiments.suites import SUITES, Suite, parse_task
from dacrl.common.config import check_range, configure_console, parse_command_line
from dacrl.common.errors import UserError
from dacrl.common.run_directory import translate_write_errors
from dacrl.common.signals import STOP_SIGNALS, handle_signals, print_resume_command

SUITE_NAMES = ", ".join(SUITES)


@dataclass(frozen=True)
class Args:
    """Run scripts × tasks × seeds × flag values. Flags after `--` go to every script that has them: `-- --compile`.

    Repeating the command skips the finished runs and resumes the others.
    """

    suite: Positional[Annotated[str | None, arg(metavar="SUITE", help=f"one of: {SUITE_NAMES}")]] = None
    scripts: tuple[str, ...] = ()  # names in algorithms/, or paths; replaces the suite's
    tasks: tuple[str, ...] = ()  # the paper's names, environment ids, or FIRST,SECOND; replaces the suite's
    seeds: tuple[int, ...] | None = None  # run in this order; by default the suite's, or 1 to 10
    steps: int | None = None  # of each run; by default the suite's, or 2M
    vary: tuple[str, ...] = ()  # a run for each combination, as in: num-options=2,8 anneal-lr=true,false
    out: Path = Path("runs/sweep")  # the output directory; many sweeps can share it
    workers: int | None = None  # concurrent runs; by default one for each available CPU, or no limit on Slurm
    slurm: bool = False  # submit the runs to Slurm, and wait for them
    sbatch: tuple[str, ...] = ()  # options for each Slurm job, as in: partition=cpu time=2:00:00
    dry_run: bool = False  # only list the runs and their states

    def __post_init__(self) -> None:
        if self.suite is not None and self.suite not in SUITES:
            raise UserError(f"there is no suite {self.suite}. Choose from: {SUITE_NAMES}.")
        check_range(self, "steps", "workers", low=1)
        if self.sbatch and not self.slurm:
            raise UserError("--sbatch applies only to Slurm jobs. Add --slurm.")


def create_executor(jobs: Sequence[SweepJob], args: Args) -> Executor:
    if not args.slurm:
        return LocalExecutor(jobs, args.workers)
    try:
        from dacrl.benchmarks.experiments.slurm_executor import SlurmExecutor
    except ModuleNotFoundError:
        raise UserError("--slurm needs submitit. Run `pip install submitit`.") from None
    return SlurmExecutor(jobs, args.workers, args.sbatch, args.out.resolve() / ".slurm")


def print_job_states(jobs: Sequence[SweepJob], changes: dict[SweepJob, list[str]], args: Args, steps: int) -> None:
    if args.dry_run:
        for job in jobs:
            state = "finished" if job.is_finished() else "new"
            if state == "new" and read_initial_script_path(job.run_directory):
                state = "started"
            note = f" (other version of {', '.join(changes[job])})" if job in changes else ""
            print(f"{state:8}  {job.name}{note}")
    finished_count = sum(job.is_finished() for job in jobs)
    print(f"{len(jobs)} runs of {steps:,} steps in {args.out}: {finished_count} already finished")
    if changes:
        names = ", ".join(sorted(set().union(*changes.values())))
        print(
            f"{len(changes)} of them trained with another or an unrecorded version of {names}. "
            "To repeat them with the current code, use another --out"
        )


def run_jobs(jobs: Sequence[SweepJob], args: Args, steps: int, argv: Sequence[str]) -> None:
    # Slurm jobs outlive a dropped connection, whether it arrives as SIGHUP or as an error on writing the output.
    stop_signals = [number for number in STOP_SIGNALS if not (args.slurm and number.name == "SIGHUP")]
    signals: list[int] = []
    with handle_signals(stop_signals, lambda number, _: signals.append(number)):
        executor = create_executor(jobs, args)
        try:
            monitor_jobs(executor, jobs, steps, signals)
        finally:
            if signals or not args.slurm:
                executor.stop()
    if signals:
        print_resume_command("Stopped. Each run that had started keeps its checkpoint.", argv)
        raise SystemExit(128 + signals[0])
    failed_jobs = [job for job in jobs if not job.is_finished()]
    for job in failed_jobs:
        print(f"{job.name}: {job.get_failure_message()}\n  see {job.log_path}", file=sys.stderr)
    if failed_jobs:
        raise UserError(f"{len(failed_jobs)} of {len(jobs)} runs failed, as listed above. Repeat the command to retry.")


def run_sweep(argv: list[str]) -> None:
    separator_index = argv.index("--") if "--" in argv else len(argv)
    args = parse_command_line(Args, argv[:separator_index])
    suite = SUITES[args.suite] if args.suite else Suite(scripts=(), tasks=())
    scripts = [snapshot.load_script(name) for name in args.scripts or suite.scripts]
    tasks = [parse_task(name) for name in args.tasks or suite.tasks]
    seeds = suite.seeds if args.seeds is None else args.seeds
    if not (scripts and tasks and seeds):
        raise UserError(f"there is nothing to run. Name a suite ({SUITE_NAMES}), or --scripts and --tasks.")
    steps = args.steps or suite.steps

    axes = grid.parse_axes(suite.vary + args.vary, argv[separator_index + 1 :])
    configurations = grid.create_configurations(scripts, tasks, axes, suite.tuned)
    scripts_by_job, snapshot_files = grid.create_jobs(configurations, seeds, steps, args.out.resolve())
    jobs = list(scripts_by_job)
    print_job_states(jobs, find_code_changes(scripts_by_job), args, steps)
    if args.dry_run:
        return
    if unfinished_jobs := [job for job in jobs if not job.is_finished()]:
        with translate_write_errors(args.out):
            snapshot.write_snapshot(args.out, snapshot_files)
            run_jobs(unfinished_jobs, args, steps, argv)
    plot_command = [sys.executable, str(Path(__file__).with_name("plot.py")), str(args.out)]
    print(f"All finished. To plot them:\n{shlex.join(plot_command)}")


if __name__ == "__main__":
    configure_console()
    run_sweep(sys.argv[1:])
