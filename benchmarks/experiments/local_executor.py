"""Runs a sweep's jobs as processes on this machine."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import loky  # type: ignore[import-untyped]

from dacrl.benchmarks.experiments.job import SweepJob

RETRY_SECONDS = 0.5  # after finding that another process has a run


class LocalExecutor:
    poll_seconds = 0.1

    def __init__(self, jobs: Sequence[SweepJob], worker_count: int | None) -> None:
        # Unlike os.cpu_count, loky's respects the CPU affinity and a container's cgroup quota.
        self.threads = ThreadPoolExecutor(worker_count or loky.cpu_count())
        self.stop_event = threading.Event()
        self.futures = {job: self.threads.submit(self._try_run, job) for job in jobs}

    def get_running_jobs(self) -> list[SweepJob]:
        return [job for job, future in self.futures.items() if future.running()]

    def poll(self) -> list[SweepJob]:
        """The jobs that have ended since the last call."""
        ended_jobs = []
        for job, future in list(self.futures.items()):
            if not future.done():
                continue
            if future.result():
                del self.futures[job]
                ended_jobs.append(job)
            else:  # at the end of the queue, so that two sweeps share the remaining jobs
                self.futures[job] = self.threads.submit(self._try_run, job)
        return ended_jobs

    def stop(self) -> None:
        """Returns when every script has written its checkpoint and exited."""
        self.threads.shutdown(wait=False, cancel_futures=True)
        self.stop_event.set()
        self.threads.shutdown()

    def _try_run(self, job: SweepJob) -> bool:
        has_ended = job.try_run(self.stop_event)
        if not has_ended:
            self.stop_event.wait(RETRY_SECONDS)
        return has_ended
