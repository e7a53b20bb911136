"""A run directory as evaluation reads it: the stored script, the checkpoints and the tasks."""

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import gymnasium as gym

from dacrl.benchmarks.experiments.canonical_digests import COMMON
from dacrl.common.checkpoint import Checkpoint, read_checkpoint
from dacrl.common.config import RunConfig, Settings, deserialize_args
from dacrl.common.env_registry import resolve_env_id
from dacrl.common.envs import Envs
from dacrl.common.errors import UserError
from dacrl.common.provenance import compute_digests
from dacrl.common.run_directory import execute_stored_script, read_config

ALGORITHMS_DIRECTORY = Path(__file__).resolve().parents[2] / "algorithms"
LAST_CHECKPOINT, SWITCH_CHECKPOINT = "checkpoint.pt", "checkpoint_switch.pt"
MAX_INSTANCES = 16  # more would save little time in the policy, and each instance takes time to build
# Tasks and wrappers from these packages hold no exclusive resource, such as a device, a port or a license.
BUILT_IN_PACKAGES = ("gymnasium.", "dacrl.common.")


def get_step(checkpoint: Checkpoint) -> int:
    return int(checkpoint["envs"]["steps"])


def load_script(path: Path, algorithm: str) -> ModuleType:
    """The stored copy may import files that were beside the original, in the working directory or algorithms/."""
    directories = [str(Path.cwd()), str(ALGORITHMS_DIRECTORY)]
    if not Path(f"{algorithm}.py").exists():
        directories.reverse()
    # These entries stay, for imports inside the script's functions.
    sys.path += [directory for directory in directories if directory not in sys.path]
    search_path = [*sys.path]
    sys.path[:0] = directories  # before benchmarks/ and the clone's common/, which would shadow the user's files
    try:
        with contextlib.chdir(Path.cwd()):  # an import may change the working directory
            return execute_stored_script(path, "stored_script")
    except ModuleNotFoundError as error:
        raise UserError(
            f"{path} needs the module {error.name!r}. Install it, or evaluate from the directory that contains it."
        ) from None
    finally:
        sys.path[:] = search_path


class StoredRun:
    """Executes the run's script.py. `env_id` replaces the run's tasks, and `env_kwargs` updates its stored ones."""

    def __init__(self, directory: Path, env_id: str | None = None, env_kwargs: Settings | None = None) -> None:
        config = read_config(directory)
        self.directory = directory.absolute()  # an environment may change the working directory
        self.algorithm: str = config["algorithm"]
        self.settings: Settings = config["args"]
        self.training_digests: dict[str, str] = config["segments"][-1]["digests"]
        self.env_id_override = env_id
        self.env_kwargs: Settings = self.settings.get("env_kwargs", {}) | (env_kwargs or {})
        self.env_wrappers: tuple[str, ...] = tuple(self.settings.get("env_wrappers", ()))

        self.script_path = self.directory / "script.py"
        self.script = load_script(self.script_path, self.algorithm)
        # With `resume`, Args skips its check of the task switch, which a shortened run would fail.
        overrides = {"device": "cpu", "resume": str(directory)}
        self.args = deserialize_args(self.get_definition("Args"), self.settings | overrides)

    def get_definition(self, name: str) -> Any:
        if not hasattr(self.script, name):
            raise UserError(f"{self.script_path} defines no `{name}`, which evaluation needs. Add it to that file.")
        return getattr(self.script, name)

    def select_checkpoint(self, selector: Literal["last", "switch"] | int) -> Checkpoint:
        if selector == "last":
            return read_checkpoint(self.directory / LAST_CHECKPOINT)
        if selector == "switch":
            if not (self.directory / SWITCH_CHECKPOINT).exists():
                cause = "has not reached its task switch" if self.settings["transfer_env_id"] else "has only one task"
                raise UserError(f"{self.directory} {cause}. Omit --checkpoint switch.")
            return read_checkpoint(self.directory / SWITCH_CHECKPOINT)
        task_end_checkpoints, periodic_paths = self.read_task_end_checkpoints(), self.find_periodic_checkpoints()
        if selector in task_end_checkpoints:
            return task_end_checkpoints[selector]
        if selector in periodic_paths:
            return read_checkpoint(periodic_paths[selector])
        steps = ", ".join(map(str, sorted(task_end_checkpoints | periodic_paths)))
        raise UserError(f"{self.directory} has no checkpoint at step {selector}. Choose from: {steps}.")

    def read_task_end_checkpoints(self) -> dict[int, Checkpoint]:
        """By step: the checkpoint at the task switch, if there is one, and the last one, if it is later."""
        last = self.select_checkpoint("last")
        if not (self.directory / SWITCH_CHECKPOINT).exists():
            return {get_step(last): last}
        switch = self.select_checkpoint("switch")
        task_end_checkpoints = {get_step(switch): switch}
        if get_step(last) > get_step(switch):  # in a run that is training, checkpoint.pt can be the older one
            task_end_checkpoints[get_step(last)] = last
        return task_end_checkpoints

    def find_periodic_checkpoints(self) -> dict[int, Path]:
        """The files of --checkpoint-frequency, by step."""
        paths = {}
        for path in self.directory.iterdir():
            if match := re.fullmatch(r"checkpoint_([0-9]+)\.pt", path.name):
                paths[int(match[1])] = path
        return paths

    def read_all_checkpoints(self) -> Iterator[Checkpoint]:
        """One checkpoint for each step, in increasing order."""
        task_end_checkpoints, periodic_paths = self.read_task_end_checkpoints(), self.find_periodic_checkpoints()
        for step in sorted(task_end_checkpoints | periodic_paths):
            yield task_end_checkpoints[step] if step in task_end_checkpoints else read_checkpoint(periodic_paths[step])

    def get_env_id(self, checkpoint: Checkpoint) -> str:
        """The task that the checkpoint was training on, unless it is overridden."""
        training_task = self.settings["transfer_env_id" if checkpoint["envs"]["switched"] else "env_id"]
        return self.env_id_override or str(training_task)

    def get_instance_limit(self, env_id: str) -> int:
        """Of a user's task, only as many instances as training had are known to work at once."""
        with contextlib.chdir(Path.cwd()):  # importing the task's module may change the working directory
            entry_point = gym.spec(resolve_env_id(env_id)).entry_point
        if all(str(name).startswith(BUILT_IN_PACKAGES) for name in [entry_point, *self.env_wrappers]):
            return MAX_INSTANCES
        return min(MAX_INSTANCES, int(self.settings["num_envs"]))

    def report_changed_code(self, envs: Envs) -> None:
        """The run stores only script.py, so the user's other modules are imported as they are now. Reports once."""
        digests = compute_digests(envs.module_names, str(self.script_path), self.script_path.read_bytes())
        shared_packages = (digests.keys() & self.training_digests.keys()) - {COMMON}
        if changed := sorted(name for name in shared_packages if digests[name] != self.training_digests[name]):
            print(f"Changed since training: {', '.join(changed)}. Evaluating with the current code", file=sys.stderr)
        self.training_digests = {}

    @contextlib.contextmanager
    def open_envs(self, env_id: str, count: int = 1, seed: int = 0, **extra_kwargs: Any) -> Iterator[Envs]:
        """Instances of the task with raw rewards and a frozen normalizer."""
        config = RunConfig(
            env_id=env_id,
            env_kwargs=self.env_kwargs | extra_kwargs,
            env_wrappers=self.env_wrappers,
            norm_obs=self.settings.get("norm_obs", True),
            num_envs=count,
            seed=seed,
        )
        with contextlib.closing(Envs(config)) as envs:
            envs.update_statistics = False
            self.report_changed_code(envs)
            yield envs
