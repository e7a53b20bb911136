"""A method's identity: everything that two runs on one task must share to be averaged as its seeds."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import gymnasium as gym

from dacrl.benchmarks.analysis.run_metadata import RunMetadata, Segment
from dacrl.benchmarks.experiments.canonical_digests import COMMON, get_canonical_common_digest, get_canonical_digest
from dacrl.benchmarks.experiments.suites import Task
from dacrl.common.config import Settings

UNRECORDED = "unrecorded"


class Condition(NamedTuple):
    """Part of an identity other than the script and its settings: a digest, a version or a parent's attribute."""

    name: str
    value: str
    is_task_specific: bool  # if so, one method may have a different value on each task


class Method(NamedTuple):
    algorithm: str
    code: str  # the script's canonical digest
    settings: str
    conditions: tuple[Condition, ...]

    @property
    def across_tasks(self) -> "Method":
        """The part that is the same on every task."""
        return self._replace(conditions=tuple(x for x in self.conditions if not x.is_task_specific))


def format_history(segments: Sequence[Segment], values: Sequence[object]) -> str:
    """One value for each segment, as in `4.2.0 then 4.3.0 from step 5000`."""
    text = str(values[0])
    for segment, previous, value in zip(segments[1:], values, values[1:], strict=False):
        if value != previous:
            text += f" then {value} from step {segment['step']}"
    return text


@functools.cache
def get_simulator_libraries(env_id: str) -> tuple[str, ...]:
    """The libraries whose version can change this environment's dynamics."""
    name = env_id.rpartition(":")[2]
    if name.startswith("dm_control/"):
        return "dm_control", "mujoco"
    specs = [spec for spec in gym.registry.values() if name in (spec.id, spec.name)]
    entry_point = str(specs[-1].entry_point) if specs else ""  # an id without a version means the latest
    if entry_point.startswith("gymnasium.envs.mujoco"):
        return "gymnasium", "mujoco"
    if entry_point.startswith(("gymnasium.", "dacrl.")):
        return ("gymnasium",)
    return "dm_control", "gymnasium", "mujoco"  # another package's environment may use any of them


def get_task_libraries(task: Task) -> set[str]:
    libraries = {"gymnasium"} if task.env_wrappers else set()
    for env_id in filter(None, [task.env_id, task.transfer_env_id]):
        libraries.update(get_simulator_libraries(env_id))
    return libraries


def get_task_packages(task: Task) -> set[str]:
    """The top-level packages in the `module:` prefixes of its ids and wrappers, except those that have no digest."""
    return {module.partition(".")[0] for module in task.modules - {"common.control"}} - {"gymnasium", COMMON}


def get_settings(run: RunMetadata) -> Settings:
    """Its changed settings, with the learning rate schedule that it followed."""
    totals = [segment["total_timesteps"] for segment in run.segments]
    if run.args.get("anneal_lr") and len(set(totals)) > 1:
        return run.changes | {"total_timesteps": format_history(run.segments, totals)}
    return run.changes


def get_parent_conditions(parent: RunMetadata) -> list[Condition]:
    """Neither the parent's path nor its seed counts."""
    attributes = {"code": get_canonical_digest(parent.code), "step": parent.total_steps} | get_settings(parent)
    conditions = [Condition(name, str(value), is_task_specific=False) for name, value in attributes.items()]
    conditions += [Condition("task", parent.full_title, is_task_specific=True), *get_conditions(parent)]
    return [condition._replace(name=f"parent.{condition.name}") for condition in conditions]


def get_conditions(run: RunMetadata) -> list[Condition]:
    segments = run.segments
    common_digests = [get_canonical_common_digest(segment["digests"]) for segment in segments]
    conditions = [Condition(COMMON, format_history(segments, common_digests), is_task_specific=False)]
    for library in sorted(get_task_libraries(run.task)):
        versions = [segment["versions"].get(library, UNRECORDED) for segment in segments]
        conditions.append(Condition(library, format_history(segments, versions), is_task_specific=True))
    task_packages = get_task_packages(run.task)
    recorded_packages = {package for segment in segments for package in segment["digests"]} - {COMMON}
    for package in sorted(task_packages | recorded_packages):
        digests = [segment["digests"].get(package, UNRECORDED) for segment in segments]
        conditions.append(Condition(package, format_history(segments, digests), package in task_packages))
    return conditions + (get_parent_conditions(run.parent) if run.parent else [])


def get_method(run: RunMetadata) -> Method:
    settings = repr(sorted(get_settings(run).items()))
    return Method(run.algorithm, get_canonical_digest(run.code), settings, tuple(get_conditions(run)))
