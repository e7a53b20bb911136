"""Waits for a sweep's jobs, and reports their progress."""

import sys
import time
from collections.abc import Sequence
from typing import Protocol

from tqdm import tqdm

from dacrl.benchmarks.experiments.job import SweepJob

REFRESH_SECONDS = 2
LOG_LINE_SECONDS = 60  # between progress lines when stderr is not a terminal


class Executor(Protocol):
    poll_seconds: float

    def get_running_jobs(self) -> list[SweepJob]: ...
    def poll(self) -> list[SweepJob]: ...
    def stop(self) -> None: ...


def format_progress(completed_steps: int, total_steps: int, new_steps: int, elapsed_seconds: float) -> str:
    """Assumes the mean speed so far. `new_steps` excludes the steps that were trained before this command."""
    time_left = "unknown time"
    if new_steps > 0:
        time_left = tqdm.format_interval((total_steps - completed_steps) * elapsed_seconds / new_steps)
    return f"{completed_steps / total_steps:.0%} of the steps, {time_left} left"


def monitor_jobs(executor: Executor, jobs: Sequence[SweepJob], steps_per_job: int, signals: Sequence[int]) -> None:
    """Returns when every job has ended, or when `signals` is no longer empty."""
    steps = {job: min(job.read_step(), steps_per_job) for job in jobs}
    ended_count, new_steps = 0, 0
    start_time = next_poll_time = next_refresh_time = next_log_time = time.monotonic()
    with tqdm(bar_format="{desc}", leave=False, disable=None) as status_line:
        while ended_count < len(jobs) and not signals:
            now = time.monotonic()
            if now < next_poll_time:
                time.sleep(min(0.05, next_poll_time - now))  # short, because a signal does not end a sleep
                continue
            next_poll_time = now + executor.poll_seconds
            ended_jobs = executor.poll()
            if not ended_jobs and now < next_refresh_time:
                continue
            next_refresh_time = now + REFRESH_SECONDS

            running_jobs = executor.get_running_jobs()
            for job in running_jobs + ended_jobs:
                step = min(job.read_step(), steps_per_job)
                new_steps += step - steps[job]
                steps[job] = step
            for job in ended_jobs:
                steps[job] = steps_per_job  # a failed run needs no more time either
                outcome = "Finished" if job.is_finished() else "Stopped" if signals else "FAILED"
                status_line.write(f"{outcome}: {job.name}", sys.stderr)
            ended_count += len(ended_jobs)

            progress = format_progress(sum(steps.values()), steps_per_job * len(jobs), new_steps, now - start_time)
            status = f"{ended_count} of {len(jobs)} runs ended, {len(running_jobs)} running, {progress}"
            status_line.set_description_str(status)
            if status_line.disable and (ended_jobs or now >= next_log_time):
                print(status, file=sys.stderr)
                next_log_time = now + LOG_LINE_SECONDS
