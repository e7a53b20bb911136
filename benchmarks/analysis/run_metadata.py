"""How a run was trained: its script, settings, segments and --init-from parent, as config.json records them."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dacrl.benchmarks.experiments.script_source import NON_IDENTITY_FIELDS, TASK_FIELDS, read_script
from dacrl.benchmarks.experiments.suites import SWITCH_STEP, TASKS, Task, make_task
from dacrl.common.checkpoint import read_checkpoint, resolve_checkpoint_path
from dacrl.common.config import RunConfig, Settings, serialize_args
from dacrl.common.errors import UserError
from dacrl.common.provenance import compute_digest
from dacrl.common.run_directory import read_config

Segment = dict[str, Any]  # step, total_timesteps, versions and digests
TaskKey = tuple[Task, int | None]  # with the step of the switch
Config = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class RunMetadata:
    algorithm: str
    code: str  # the digest of its script
    changes: Settings  # the settings that differ from the defaults; for a parent, all settings that affect learning
    args: Settings  # total_timesteps is the step up to which the run is used
    segments: list[Segment]  # only those under which it trained
    parent: "RunMetadata | None"  # None also if the parent of a format 1 run was not found

    @functools.cached_property
    def task(self) -> Task:
        return make_task(self.args)

    @property
    def switch_step(self) -> int | None:
        return int(self.args["transfer_step"]) if self.task.transfer_env_id else None

    @property
    def total_steps(self) -> int:
        return int(self.args["total_timesteps"])

    @property
    def task_key(self) -> TaskKey:
        """Runs are compared only with those of the same key."""
        return self.task, self.switch_step

    @property
    def title(self) -> str:
        """For display. Two tasks can have the same title, but not the same `full_title`."""
        title = self.task.name
        if self.task.env_id in TASKS and not self.task.transfer_env_id:  # such as Gymnasium's unversioned CartPole
            title += " (environment id)"
        if self.switch_step not in (None, SWITCH_STEP):
            title += f", switch at {self.switch_step:,}"
        return title

    @property
    def full_title(self) -> str:
        parts = [self.task.env_id]
        if self.switch_step:
            parts.append(f"to {self.task.transfer_env_id} at {self.switch_step:,}")
        if self.task.env_kwargs != "{}":
            parts.append(self.task.env_kwargs)
        return " ".join([*parts, *(f"+{wrapper}" for wrapper in self.task.env_wrappers)])


def normalize_numbers(value: Any) -> Any:
    """JSON has one number type, so 4096.0 and 4096 are the same setting."""

    def parse_float(text: str) -> float:
        number = float(text)
        return int(number) if number.is_integer() and abs(number) < 1e15 else number

    return json.loads(json.dumps(value), parse_float=parse_float)


def describe_init_from(changes: Settings, parent: RunMetadata | None) -> Settings:
    """Replace the path in `init_from`, which depends on the seed and the machine, with the parent's script name."""
    if not changes.get("init_from"):
        return changes
    return changes | {"init_from": parent.algorithm if parent else f"unknown-{compute_digest(changes['init_from'])}"}


def make_metadata(
    config: Config, code: str, changes: Settings, parent: RunMetadata | None, end_step: int
) -> RunMetadata:
    """The description of a run up to `end_step`."""
    segments = config["segments"][:1] + [segment for segment in config["segments"][1:] if segment["step"] < end_step]
    changes = describe_init_from(changes, parent)
    if config["args"].get("anneal_lr"):  # config.json has the latest total, under which it may not have trained
        changes = changes | {"total_timesteps": segments[0]["total_timesteps"]}
    return RunMetadata(
        algorithm=config["algorithm"],
        code=code,
        changes=dict(sorted(changes.items())),
        args=config["args"] | {"total_timesteps": end_step, "init_from": changes.get("init_from")},
        segments=segments,
        parent=parent,
    )


def make_parent(config: Config, code: str | None, step: int, grandparent: RunMetadata | None) -> RunMetadata:
    """A parent's script may be unavailable, and with it the defaults, so all of its settings count."""
    settings = serialize_args(RunConfig()) | config["args"]  # format 1 lacks some fields
    changes = {name: value for name, value in settings.items() if name not in NON_IDENTITY_FIELDS | TASK_FIELDS}
    return make_metadata(config, code or "unrecorded", changes, grandparent, step)


def find_init_from(args: Settings, directory: Path) -> Path | None:
    """The checkpoint that --init-from named. The path was relative to the same directory as --run-dir."""
    run_path = Path(args.get("run_dir") or Path("runs", directory.name))
    bases = [parent for parent in directory.resolve().parents if parent / run_path == directory.resolve()]
    for base in [*bases, Path.cwd()]:
        path = resolve_checkpoint_path(base / str(args["init_from"]))
        if all(file.is_file() for file in [path, path.with_name("config.json"), path.with_name("script.py")]):
            return path
    return None


def read_parent(config: Config, directory: Path, descendant_ids: tuple[str, ...] = ()) -> RunMetadata | None:
    """Format 2 embeds the parent's config.json. For format 1, read the parent's directory if it still exists."""
    if not config["args"].get("init_from") or config["run_id"] in descendant_ids:
        return None
    if record := config.get("parent"):
        parent_config, code, step = record["config"], record["code"], record["step"]
    elif path := find_init_from(config["args"], directory):
        directory = path.parent
        parent_config = normalize_numbers(read_config(directory))
        code, step = read_script(directory / "script.py")[1].code, read_checkpoint(path)["envs"]["steps"]
    else:
        return None
    grandparent = read_parent(parent_config, directory, (*descendant_ids, config["run_id"]))
    return make_parent(parent_config, code, step, grandparent)


def read_metadata(config: Config, directory: Path, end_step: int) -> RunMetadata:
    _, script = read_script(directory / "script.py")
    changes = script.find_changes(make_task(config["args"]), config["args"])
    return make_metadata(config, script.code, changes, read_parent(config, directory), end_step)


def read_git_commit(config: Config, directory: Path) -> str | None:
    """A sweep's snapshot is not a git checkout, so the sweep records the commit instead of the run."""
    commit: str | None = config.get("git_commit")
    path = directory / "sweep.json"
    if not commit and path.exists():
        try:
            commit = json.loads(path.read_bytes())["git_commit"]
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is corrupt ({error!r}). Restore it from a backup.") from None
    return commit
