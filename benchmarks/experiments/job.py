"""One run of a sweep: its state on disk, and the process that trains it.

A Slurm task carries a pickled copy of this module and of run_directory.py, so use no other part of dacrl here.
"""

import contextlib
import json
import re
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import filelock

from dacrl.common.run_directory import acquire_lock, write_atomically

# What a script prints if another process reached the run directory first.
CONFLICT_MESSAGE = re.compile(rb"error: (another process is writing to|.* already holds config\.json)")


@dataclass(frozen=True)
class SweepJob:
    name: str
    output_directory: Path  # the sweep's --out
    relative_path: str  # of the run directory, within output_directory
    script_path: str  # of the snapshot's script, within output_directory
    flags: tuple[str, ...]
    git_commit: str | None

    @property
    def run_directory(self) -> Path:
        return self.output_directory / self.relative_path

    @property
    def log_path(self) -> Path:
        return self.run_directory / "log.txt"

    def is_finished(self) -> bool:
        """Not read from metrics.csv, whose last row is written before the last checkpoint."""
        return (self.run_directory / ".finished").exists()

    def read_step(self) -> int:
        try:
            last_row = (self.run_directory / "metrics.csv").read_bytes().splitlines()[-1]
            return int(last_row.partition(b",")[0])
        except (OSError, IndexError, ValueError):  # no row yet
            return 0

    def get_failure_message(self) -> str:
        lines = self.log_path.read_text(errors="replace").strip().splitlines() if self.log_path.exists() else []
        for line in lines[-2:]:  # a UserError has at most two lines
            if line.startswith("error: "):
                return line
        return lines[-1] if lines else "no output"

    def try_run(self, stop_event: threading.Event) -> bool:
        """Train until the run finishes, fails or `stop_event` is set. Returns False if another process has the run."""
        self.run_directory.mkdir(parents=True, exist_ok=True)
        try:
            with acquire_lock(self.run_directory / ".sweep.lock"):
                if self.is_finished():
                    return True
                # A script outlives a killed sweep, and then holds only its own lock.
                with acquire_lock(self.run_directory / ".lock"):
                    pass
                return self._run_script(stop_event)
        except filelock.Timeout:
            return False

    def _run_script(self, stop_event: threading.Event) -> bool:
        command = self._prepare_command()
        with self.log_path.open("a+b", buffering=0) as log:
            log_offset = log.tell()
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            while process.poll() is None and not stop_event.is_set():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(timeout=0.2)
            process.terminate()  # no effect if it has exited
            status = process.wait()
            if status == 0:
                (self.run_directory / ".finished").touch()
                return True
            if not 0 < status < 128:  # otherwise the log ends with the script's own message
                log.write(f"ended by signal {abs(status) % 128}\n".encode())
        return not CONFLICT_MESSAGE.search(self.log_path.read_bytes(), log_offset)

    def _prepare_command(self) -> list[str]:
        script_path, directory_flag = read_initial_script_path(self.run_directory), "--resume"
        if script_path is None:
            script_path, directory_flag = self.script_path, "--run-dir"
            record = {"script": script_path, "git_commit": self.git_commit}
            write_atomically(self.run_directory / "sweep.json", json.dumps(record).encode())
        script = self.output_directory / script_path
        return [sys.executable, "-u", str(script), *self.flags, directory_flag, str(self.run_directory)]


def read_initial_script_path(run_directory: Path) -> str | None:
    """The snapshot's script that the run began with, which also resumes it. None if the run has not started."""
    if not all((run_directory / name).exists() for name in ["config.json", "sweep.json"]):
        return None
    return str(json.loads((run_directory / "sweep.json").read_bytes())["script"])
