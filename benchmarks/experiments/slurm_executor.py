"""Runs a sweep's jobs as a Slurm job array."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cloudpickle  # type: ignore[import-untyped]
import submitit
from submitit.core.utils import FailedJobError

from dacrl.benchmarks.experiments.job import SweepJob
from dacrl.common.errors import UserError
from dacrl.common.run_directory import acquire_lock, write_atomically

Options = dict[str, str | bool]

# The memory is enough for --compile's C++ compiler. On some clusters only a job with --requeue can be requeued.
DEFAULT_OPTIONS: Options = {"job-name": "dacrl", "time": "240", "cpus-per-task": "1", "mem": "4G", "requeue": True}
MEMORY_OPTIONS = ["mem", "mem-per-cpu", "mem-per-gpu"]  # mutually exclusive
UNSUPPORTED_OPTIONS = ["array", "parsable", "quiet", "wait"]  # the sweep cannot track the job ids
REQUIRED_OPTIONS = ["signal", "output", "error", "open-mode", "no-requeue"]  # no variable may override these
IRREGULAR_VARIABLES = {"array": "ARRAY_INX", "mem": "MEM_PER_NODE", "switches": "REQ_SWITCH", "time": "TIMELIMIT"}
RETRY_SECONDS = 2  # after finding that another process has a run


class SlurmTask(submitit.helpers.Checkpointable):
    """submitit requeues a Checkpointable before its time limit. The job then resumes from its run directory."""

    def __call__(self, job: SweepJob) -> None:
        # Slurm sends SIGUSR2 to every process before the time limit. The script inherits this thread's signal mask.
        stop_event = threading.Event()
        mask_arguments = (signal.SIG_BLOCK, [signal.SIGUSR2])
        with ThreadPoolExecutor(1, initializer=signal.pthread_sigmask, initargs=mask_arguments) as thread:
            try:
                while not thread.submit(job.try_run, stop_event).result():
                    time.sleep(RETRY_SECONDS)
            finally:
                stop_event.set()


def parse_sbatch_options(arguments: Sequence[str]) -> Options:
    options: Options = {}
    for argument in arguments:
        name, _, value = argument.lstrip("-").partition("=")
        if not argument.isprintable() or not name.replace("-", "").isalnum():  # each is a line of the batch script
            raise UserError(f"{argument!r} is not an sbatch option. Write it as in --sbatch partition=cpu time=120.")
        if name in UNSUPPORTED_OPTIONS:
            raise UserError(f"--sbatch {name} is not supported, because the sweep cannot track the job ids. Omit it.")
        options["clusters" if name == "cluster" else name] = value or True
    return options


def get_variable_name(option: str) -> str:
    return "SBATCH_" + IRREGULAR_VARIABLES.get(option, option.upper().replace("-", "_"))


def remove_overriding_variables(options: Options) -> None:
    """SBATCH_* variables override the batch script, and SQUEUE_* and SCANCEL_* variables filter the jobs."""
    protected_options = [*options, *UNSUPPORTED_OPTIONS, *REQUIRED_OPTIONS]
    if options.keys() & MEMORY_OPTIONS:
        protected_options += MEMORY_OPTIONS
    if "no-requeue" in options:
        protected_options.append("requeue")
    variables = {get_variable_name(option) for option in protected_options}
    for name in list(os.environ):
        if name in variables or name.startswith(("SQUEUE_", "SCANCEL_")) or name == "SLURM_CLUSTERS":
            del os.environ[name]


def add_default_options(options: Options) -> Options:
    defaults = dict(DEFAULT_OPTIONS)
    if any(name in options or get_variable_name(name) in os.environ for name in MEMORY_OPTIONS):
        del defaults["mem"]
    if "no-requeue" in options:
        del defaults["requeue"]
    return defaults | options


def get_cluster(options: Options) -> str:
    """Empty for the local cluster."""
    cluster = str(options.get("clusters") or os.getenv("SBATCH_CLUSTERS") or os.getenv("SLURM_CLUSTERS") or "")
    if "," in cluster or cluster == "all":  # a job id is unique only within one cluster
        raise UserError(f"a sweep runs on one cluster, but clusters={cluster}. Name one with --sbatch clusters=NAME.")
    return cluster


class SlurmExecutor:
    poll_seconds = 10.0  # all of a cluster's users share its controller

    def __init__(
        self, jobs: Sequence[SweepJob], worker_count: int | None, sbatch_arguments: Sequence[str], log_directory: Path
    ) -> None:
        if not shutil.which("sbatch"):
            raise UserError("--slurm needs sbatch, which is not on the PATH. Run this on the cluster's login node.")
        options = parse_sbatch_options(sbatch_arguments)
        self.cluster = get_cluster(options)
        if self.cluster:
            options["clusters"] = self.cluster
        self.cluster_flags = [f"--clusters={self.cluster}"] if self.cluster else []
        remove_overriding_variables(options)
        self.jobs_by_id: dict[str, SweepJob] = {}
        self.states = self._query_states() or {}
        self._attach_to_queued_jobs(jobs)
        attached_jobs = set(self.jobs_by_id.values())
        if new_jobs := [job for job in jobs if job not in attached_jobs]:
            self._submit(new_jobs, worker_count, add_default_options(options), log_directory)

    def get_running_jobs(self) -> list[SweepJob]:
        return [job for job_id, job in self.jobs_by_id.items() if self.states.get(job_id) == "R"]

    def poll(self) -> list[SweepJob]:
        """The jobs that have ended since the last call."""
        states = self._query_states()
        if states is None:
            return []
        self.states = states
        ended_ids = [job_id for job_id in self.jobs_by_id if job_id not in states]
        return [self.jobs_by_id.pop(job_id) for job_id in ended_ids]

    def stop(self) -> None:
        if self.jobs_by_id:
            subprocess.run(["scancel", *self.cluster_flags, *self.jobs_by_id], check=False)

    def _get_id_path(self, job: SweepJob) -> Path:
        return job.run_directory / f".slurm-{self.cluster}.id"

    def _attach_to_queued_jobs(self, jobs: Sequence[SweepJob]) -> None:
        """A second Slurm job for the same run would hold its allocation while it waits for the lock."""
        for job in jobs:
            with contextlib.suppress(FileNotFoundError):
                job_id = self._get_id_path(job).read_text()
                if job_id in self.states and self.states[job_id] != "CG":  # a canceled job is CG until it exits
                    self.jobs_by_id[job_id] = job
        if self.jobs_by_id:
            print(f"{len(self.jobs_by_id)} runs are already in Slurm's queue, and keep their sbatch options")

    def _submit(self, jobs: list[SweepJob], worker_count: int | None, options: Options, log_directory: Path) -> None:
        for name in [__name__, SweepJob.__module__, acquire_lock.__module__]:  # a task then imports nothing of dacrl
            cloudpickle.register_pickle_by_value(sys.modules[name])
        executor = submitit.SlurmExecutor(log_directory, max_num_timeout=100, python=shlex.quote(sys.executable))
        executor.update_parameters(
            array_parallelism=worker_count or len(jobs),
            stderr_to_stdout=True,
            additional_parameters={name.replace("-", "_"): value for name, value in options.items()},
        )
        try:
            submissions = executor.map_array(SlurmTask(), jobs)  # type: ignore[no-untyped-call]
        except FailedJobError as error:
            cause = " ".join(str(error).split())
            raise UserError(f"Slurm refused the jobs: {cause}\nChange --sbatch, or sweep fewer runs.") from None
        for submission, job in zip(submissions, jobs, strict=True):
            self.jobs_by_id[submission.job_id] = job
            job.run_directory.mkdir(parents=True, exist_ok=True)
            write_atomically(self._get_id_path(job), submission.job_id.encode())
        array_id = submissions[0].job_id.partition("_")[0]
        print(f"Submitted Slurm job {array_id}. Slurm's own logs go to {log_directory}")

    def _query_states(self) -> dict[str, str] | None:
        """The state code of each of the user's queued jobs. None if squeue fails."""
        # submitit's job states need Slurm's accounting, and report a requeued job as done.
        command = ["squeue", *self.cluster_flags, "--me", "--all", "--array", "--noheader", "--format=%i %t"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            print(f"squeue failed, and will be retried: {result.stderr.strip()}", file=sys.stderr)
            return None
        rows = [line.split() for line in result.stdout.splitlines()]
        return {row[0]: row[1] for row in rows if len(row) == 2}  # --clusters adds blank lines and `CLUSTER: name`
