"""A run's life cycle: creating or resuming it, the loop over updates, the task switch, checkpoints and stopping."""

import argparse
import contextlib
import gc
import importlib
import importlib.util
import json
import os
import re
import secrets
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any, NamedTuple, Self, TypeVar

import filelock
from torch import Tensor, nn

from dacrl.common import compilation, provenance
from dacrl.common.checkpoint import (
    Checkpoint,
    initialize_from,
    read_checkpoint,
    restore_checkpoint,
    serialize_checkpoint,
)
from dacrl.common.config import (
    check_round_trip,
    configure_console,
    deserialize_args,
    format_flag,
    parse_command_line,
    serialize_args,
)
from dacrl.common.envs import Envs
from dacrl.common.errors import DivergenceError, UserError
from dacrl.common.logger import Logger, Metrics
from dacrl.common.run_directory import (
    FORMAT_VERSION,
    acquire_lock,
    execute_stored_script,
    read_config,
    translate_write_errors,
    write_atomically,
)
from dacrl.common.signals import STOP_SIGNALS, handle_signals, print_resume_command

T = TypeVar("T")
CHECKPOINT_INTERVAL_SECONDS = 60
RUN_FILES = ["config.json", "script.py", "episodes.csv", "metrics.csv", "checkpoint.pt", "checkpoint_switch.pt"]
MUTABLE_ON_RESUME = {"run_dir", "total_timesteps", "checkpoint_frequency", "track", "compile", "device"}


def parse(cls: type[T], script: str) -> T:
    """The script's Args from the command line. Under --resume, the run's stored settings are the defaults."""
    configure_console()
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)  # the stored script may have other flags
    parser.add_argument("--resume", type=Path, nargs="?")
    if not (directory := parser.parse_known_args()[0].resume):
        return parse_command_line(cls)
    config, stored_script = read_config(directory), directory / "script.py"
    if stored_script.exists() and stored_script.read_bytes() != Path(script).read_bytes():
        if config["algorithm"] != Path(script).stem:
            raise UserError(f"{directory} is a run of {config['algorithm']}.py. Resume it with that script.")
        print(f"{Path(script).name} has changed since this run started, so the run continues with {stored_script}")
        execute_stored_script(stored_script, "__main__")
        sys.exit()
    settings = config["args"] | {"run_dir": str(directory), "resume": str(directory)}
    return parse_command_line(cls, default=deserialize_args(cls, settings))


class RunResult(NamedTuple):
    run_directory: Path
    final_return: float  # the mean of the last task's last 20 episodes; NaN if none has ended


class Run:
    """`with Run(__file__, args, envs, agent=agent, ...) as run: for iteration in run: ...`

    The keywords are all the state that outlives an update: objects with a state_dict, tensors that are modified in
    place, and dicts or lists of tensors and numbers. Checkpoints hold them, and entering restores them in place.
    """

    def __init__(self, script: str, args: object, envs: Envs, **checkpoint_objects: Any) -> None:
        for name, value in checkpoint_objects.items():
            if not hasattr(value, "state_dict") and not isinstance(value, Tensor | dict | list):
                raise TypeError(f"{name} cannot be restored in place. Keep it in a tensor, a dict or a list.")
        self.script, self.args, self.envs, self.config = script, args, envs, envs.config
        self.objects = checkpoint_objects
        self.networks = {name: value for name, value in self.objects.items() if isinstance(value, nn.Module)}
        self.source = provenance.read_loaded_source(str(envs.launch_directory / script), type(args))
        self.settings = serialize_args(self.config) | serialize_args(args) | {"resume": None}
        self.settings["transfer_step"] = self.config.switch_step if self.config.transfer_env_id else None
        self.iteration, self.saved_step = 0, 0
        self.snapshot, self.snapshot_step = b"", 0  # the latest checkpoint in memory
        self.stop_signal, self.in_update, self.stopping = 0, False, False

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as cleanup:
            self.cleanup = cleanup
            self.cleanup.callback(self.envs.close)
            self.cleanup.enter_context(compilation.set_enabled(self.config.compile))
            if self.config.track and not importlib.util.find_spec("wandb"):
                raise UserError("--track needs Weights & Biases. Run `pip install wandb`.")
            self.cleanup.enter_context(handle_signals(STOP_SIGNALS, self._handle_signal))
            checkpoint = self._resume() if self.config.resume else self._create()
            with translate_write_errors(self.display_path):
                if not checkpoint:  # before the logs, so that a directory with episodes.csv always has a checkpoint
                    write_atomically(self.directory / "script.py", self.source)
                    self._take_snapshot(None)
                    write_atomically(self.directory / "checkpoint.pt", self.snapshot)
                self.logger = Logger(self.directory, self.settings, self.envs.steps, checkpoint.get("logs"))
                self.cleanup.callback(self.logger.close)
                self._write_config()
            if self.config.track:
                self._start_wandb()
            gc.freeze()  # otherwise each full collection traverses all of torch's objects
            self.cleanup.callback(gc.unfreeze)
            self.cleanup = cleanup.pop_all()
        return self

    def __iter__(self) -> Iterator[int]:
        """Yields the index of each update until --total-timesteps is reached."""
        config, envs = self.config, self.envs
        next_snapshot_time, next_save_time = 0.0, time.monotonic() + CHECKPOINT_INTERVAL_SECONDS
        frequency, previous_steps = config.checkpoint_frequency, envs.steps
        while True:
            now, finished = time.monotonic(), envs.steps >= config.total_timesteps
            switching = config.transfer_env_id and not (envs.switched or finished) and envs.steps >= config.switch_step
            filenames = ["checkpoint_switch.pt"] if switching else []
            if frequency and envs.steps // frequency > previous_steps // frequency:
                filenames.append(f"checkpoint_{envs.steps}.pt")
            if filenames or now >= next_save_time:
                filenames.append("checkpoint.pt")
                next_save_time = now + CHECKPOINT_INTERVAL_SECONDS
            if finished:
                self._write_logs(is_last=True)
            if finished or filenames or now >= next_snapshot_time:
                # A stop during an update saves the latest snapshot. Snapshots take at most 1% of the time.
                self._take_snapshot(self.logger.state_dict())
                snapshot_seconds = time.monotonic() - now
                next_snapshot_time = now + max(1, 100 * snapshot_seconds)
            for filename in filenames:
                self._save_snapshot(filename)
            if finished:
                return
            if switching:
                envs.switch_task()
                self.logger.recent_returns = []
            compilation.clear_module_cache()
            self.in_update, previous_steps = True, envs.steps
            if self.stop_signal:
                self.stopping = True
                raise KeyboardInterrupt
            yield self.iteration
            self._end_update()

    def log(self, *metrics: Metrics) -> None:
        for entry in metrics:
            self.logger.add_metrics(entry)

    def get_result(self) -> RunResult:
        return RunResult(self.directory, self.logger.get_recent_return())

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.stopping = True
        try:
            with translate_write_errors(self.display_path), self.cleanup:
                if self.in_update and error is None:  # the script left the loop with `break`
                    self._end_update()
                    self._take_snapshot(self.logger.state_dict())
                if self.snapshot:
                    self._save_snapshot("checkpoint.pt")
        except UserError as write_error:
            error = write_error if isinstance(error, KeyboardInterrupt | None) else error
        if isinstance(error, UserError):
            location = f"Stopped at step {self.envs.steps:,}. The last good checkpoint is at step {self.saved_step:,}"
            raise type(error)(f"{error.args[0]}\n{location} in {self.display_path}") from None
        if isinstance(error, KeyboardInterrupt):
            message = f"Stopped, with a checkpoint at step {self.saved_step:,}."
            print_resume_command(message, ["--resume", str(self.display_path)])
            raise SystemExit(128 + (self.stop_signal or signal.SIGINT))
        if error is None:
            if self.config.transfer_env_id and not self.envs.switched:
                print("The run ended before the first update after --transfer-step, so the task never switched")
            if not self.logger.episodes.row_count:
                print("No episode ended, so the run has no return. Check that the task has a time limit")
            print(f"Finished {self.envs.steps:,} steps. The run is in {self.display_path}")

    def _create(self) -> Checkpoint:
        check_round_trip(self.args)
        provenance.check_source_is_running(self.script, self.source)
        algorithm, run_id = Path(self.script).stem, secrets.token_hex(8)
        self.metadata: dict[str, Any] = {"format_version": FORMAT_VERSION, "algorithm": algorithm, "run_id": run_id}
        self.metadata |= {"args": self.settings, "versions": provenance.get_library_versions()}
        self.metadata |= {"git_commit": provenance.get_git_commit(), "segments": [self._describe_segment()]}
        self._apply_init_from()
        task = re.sub(r"[^\w.-]", "_", self.config.env_id)
        name = f"{task}__{algorithm}__{self.config.seed}__{time.strftime('%Y%m%d-%H%M%S')}-{run_id[:4]}"
        self._lock_directory(Path(self.config.run_dir or Path("runs", name)))
        if existing := [name for name in RUN_FILES if (self.directory / name).exists()]:
            raise UserError(f"{self.display_path} already holds {existing[0]}. Choose another --run-dir, or --resume.")
        self._write_config()
        return {}

    def _resume(self) -> Checkpoint:
        path = Path(str(self.config.resume))
        read_config(self.envs.launch_directory / path)  # before the lock creates anything
        self._lock_directory(path)
        self.metadata = read_config(self.directory)
        self._validate_resume_args()
        checkpoint: Checkpoint = {}
        if any((self.directory / name).exists() for name in ["checkpoint.pt", "episodes.csv"]):
            stored_script = self.directory / "script.py"
            if not stored_script.exists() or stored_script.read_bytes() != self.source:
                raise UserError(
                    f"{stored_script} is missing or is not this script. Restore the one that started the run."
                )
            checkpoint = read_checkpoint(self.directory / "checkpoint.pt")
            self.envs.load_state_dict(checkpoint["envs"])
            restore_checkpoint(checkpoint, self.objects, self.config.device)
            self.iteration, self.saved_step = checkpoint["iteration"], self.envs.steps
        else:  # it was killed before its first checkpoint
            self._apply_init_from()
        self._update_segments()
        self.metadata["args"] = self.settings | {"run_dir": self.metadata["args"]["run_dir"]}
        print(f"Resuming {path} from step {self.envs.steps:,}")
        return checkpoint

    def _validate_resume_args(self) -> None:
        for name, stored in self.metadata["args"].items():
            if name not in MUTABLE_ON_RESUME and self.settings.get(name) != stored:
                flag = format_flag(name)
                raise UserError(
                    f"cannot resume with {flag}={self.settings.get(name)}: config.json has {name}={stored}. "
                    f"Omit {flag}, or use --init-from."
                )
        if (self.envs.launch_directory / (self.config.run_dir or self.directory)).resolve() != self.directory.resolve():
            raise UserError(f"cannot resume {self.display_path} into --run-dir={self.config.run_dir}. Omit --run-dir.")

    def _describe_segment(self) -> dict[str, Any]:
        """The code and the schedule under which training continues from this step."""
        return {
            "step": self.envs.steps,
            "total_timesteps": self.config.total_timesteps,
            "versions": provenance.get_library_versions(),
            "digests": provenance.compute_digests(self.envs.module_names, self.script, self.source),
        }

    def _update_segments(self) -> None:
        current, step, total = self._describe_segment(), self.envs.steps, self.config.total_timesteps
        segments = [segment for segment in self.metadata["segments"] if segment["step"] < step]  # those that trained
        previous = segments[-1] if segments else current
        if total < step and total != previous["total_timesteps"]:  # a finished run ends at or after its total
            raise UserError(f"cannot resume with --total-timesteps={total}: the checkpoint is at step {step:,}.")
        changed = [format_flag(x) for x in ["device", "compile"] if self.settings[x] != self.metadata["args"].get(x)]
        for key in ["versions", "digests"]:
            changed += [name for name, value in current[key].items() if previous[key].get(name) != value]
        if changed:
            print(
                f"Changed since the checkpoint: {', '.join(changed)}. The result may differ from an uninterrupted run"
            )
        is_new = not segments or (step < total and current != previous | {"step": step})
        self.metadata["segments"] = [*segments, current] if is_new else segments

    def _apply_init_from(self) -> None:
        self.metadata["parent"] = None
        if self.config.init_from:
            path = self.envs.launch_directory / self.config.init_from
            self.metadata["parent"] = initialize_from(path, self.settings, self.envs, self.networks)

    def _lock_directory(self, path: Path) -> None:
        self.display_path, self.directory = path, self.envs.launch_directory / path
        with translate_write_errors(path):
            self.directory.mkdir(parents=True, exist_ok=True)
            try:
                self.cleanup.enter_context(acquire_lock(self.directory / ".lock"))
            except filelock.Timeout:
                raise UserError(
                    f"another process is writing to {path}. Stop it, or choose another directory."
                ) from None
            for partial_path in self.directory.glob(".checkpoint*.partial"):  # left by kill -9
                partial_path.unlink()

    def _write_config(self) -> None:
        with translate_write_errors(self.display_path):
            write_atomically(self.directory / "config.json", (json.dumps(self.metadata, indent=2) + "\n").encode())

    def _start_wandb(self) -> None:
        wandb_run = importlib.import_module("wandb").init(
            project=os.environ.get("WANDB_PROJECT", "dacrl"),
            name=self.directory.name,
            id=self.metadata["run_id"],
            config=self.settings,
            dir=self.directory,
            resume="allow",
        )
        self.logger.wandb_run = self.cleanup.enter_context(wandb_run)
        wandb_run.define_metric("*", step_metric="global_step")

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        """Interrupts an update at once. Between updates the stop is deferred, unless the signal is repeated."""
        is_repeated, self.stop_signal = self.stop_signal, number
        if (self.in_update or is_repeated) and not self.stopping:
            self.stopping = True
            raise KeyboardInterrupt

    def _end_update(self) -> None:
        self.in_update = False
        self.iteration += 1
        self._write_logs(is_last=self.envs.steps >= self.config.total_timesteps)

    def _write_logs(self, is_last: bool) -> None:
        with translate_write_errors(self.display_path):
            self.logger.write(self.envs.steps, self.envs.finished_episodes, is_last)
        self.envs.finished_episodes.clear()

    def _take_snapshot(self, logger_state: dict[str, Any] | None) -> None:
        if not all(weight.isfinite().all() for network in self.networks.values() for weight in network.parameters()):
            raise DivergenceError("a weight is NaN or inf. Check the loss, the reward scale and the learning rate.")
        header = {name: self.metadata[name] for name in ["format_version", "algorithm", "run_id"]}
        header |= {"iteration": self.iteration, "envs": self.envs.state_dict(), "logs": logger_state}
        self.snapshot = serialize_checkpoint(header, self.objects, self.config.device)
        self.snapshot_step = self.envs.steps

    def _save_snapshot(self, filename: str) -> None:
        with translate_write_errors(self.display_path):
            self.logger.episodes.sync()  # the rows that a checkpoint counts reach the disk before it does
            self.logger.metrics.sync()
            write_atomically(self.directory / filename, self.snapshot)
        if filename == "checkpoint.pt":
            self.saved_step = self.snapshot_step
            self.logger.publish_to_wandb(self.saved_step)
