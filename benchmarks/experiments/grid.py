"""Expands scripts × tasks × seeds × flag values into a sweep's jobs, each with its own run directory."""

import contextlib
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dacrl.benchmarks.experiments.canonical_digests import get_canonical_digest
from dacrl.benchmarks.experiments.job import SweepJob, read_initial_script_path
from dacrl.benchmarks.experiments.naming import format_settings, slugify
from dacrl.benchmarks.experiments.script_source import NON_IDENTITY_FIELDS, read_script
from dacrl.benchmarks.experiments.snapshot import Files, Script, create_snapshot
from dacrl.benchmarks.experiments.suites import Task, make_task
from dacrl.benchmarks.experiments.tuned_settings import get_recipe, get_tuned_label
from dacrl.common.config import Settings, format_flag, parse_json_object
from dacrl.common.errors import UserError
from dacrl.common.provenance import compute_digest, get_git_commit

SWEEP_MANAGED_FLAGS = {
    "seed": "--seeds",
    "env_id": "--tasks",
    "transfer_env_id": "--tasks",
    "total_timesteps": "--steps",
    "run_dir": "--out",
    "resume": "--out",
}


class Setting(NamedTuple):
    name: str
    value: Any
    argv: tuple[str, ...]  # as the script receives it


class Configuration(NamedTuple):
    """A job without its seed."""

    script: Script
    task: Task
    settings: list[Setting]  # the recipe's, then the user's


def parse_value(token: str) -> Any:
    """So that 3e-4 and 0.0003 are the same job, and an explicit default is the same job as an omitted one."""
    with contextlib.suppress(ValueError):
        number = float(token)
        return int(number) if number.is_integer() else number
    return {"true": True, "false": False, "none": None}.get(token.lower(), token)


def parse_setting(option: str, tokens: Sequence[str]) -> Setting:
    name = option.lstrip("-").replace("-", "_")
    flag = format_flag(name)
    if name in SWEEP_MANAGED_FLAGS:
        raise UserError(f"the sweep sets {flag} itself. Use its {SWEEP_MANAGED_FLAGS[name]}.")
    if name == "env_wrappers":
        return Setting(name, list(tokens), (flag, *tokens))
    if name == "env_kwargs":
        text = " ".join(tokens)
        try:
            return Setting(name, parse_json_object([text]), (f"{flag}={text}",))
        except ValueError:
            raise UserError(f"""{flag} is {text!r}, but must be a JSON object, as in '{{"size": 5}}'.""") from None
    values = [parse_value(token) for token in tokens]
    if not values:
        return Setting(name.removeprefix("no_"), not name.startswith("no_"), (flag,))
    if len(values) > 1:
        return Setting(name, values, (flag, *tokens))
    if isinstance(values[0], bool):
        return Setting(name, values[0], (flag if values[0] else format_flag(f"no_{name}"),))
    return Setting(name, values[0], (f"{flag}={tokens[0]}",))


def parse_varied_flag(argument: str) -> list[Setting]:
    """One argument of --vary, as in num-options=2,8."""
    option, _, text = argument.partition("=")
    tokens = text.split(",")
    if text.startswith("{"):  # JSON objects contain commas
        try:
            tokens = [json.dumps(value) for value in json.loads(f"[{text}]")]
        except ValueError as error:
            raise UserError(f"--vary {argument} is not a comma-separated list of JSON objects: {error}.") from None
    if not all(tokens):
        raise UserError(f"--vary {argument} lacks a value. Write it as in --vary num-options=2,4,8.")
    axis = [parse_setting(option, [token]) for token in tokens]
    if axis[0].name in NON_IDENTITY_FIELDS and len(axis) > 1:
        flag = format_flag(axis[0].name)
        raise UserError(f"runs that differ only in {flag} are the same run. Give each value its own --out.")
    return axis


def parse_axes(vary: Sequence[str], script_argv: Sequence[str]) -> dict[str, list[Setting]]:
    """The values of each flag. A later occurrence of a flag replaces an earlier one."""
    groups: list[list[str]] = []
    for token in script_argv:
        if token.startswith("--"):
            groups.append(token.split("=", 1))
        elif groups:
            groups[-1].append(token)
        else:
            raise UserError(f"{token} is not a flag. After `--` come the scripts' flags, as in `-- --gamma 0.9`.")
    axes = [parse_varied_flag(argument) for argument in vary]
    axes += [[parse_setting(option, tokens)] for option, *tokens in groups]
    return {axis[0].name: axis for axis in axes}


def check_flag_support(scripts: Sequence[Script], name: str) -> None:
    """A script runs without a flag that it lacks, unless the flag defines the task."""
    script_names = [script.name for script in scripts if name not in script.info.flags]
    if len(script_names) == len(scripts) or (script_names and name in Task._fields):
        raise UserError(f"{format_flag(name)} is not a flag of {' or '.join(script_names)}. See the script's --help.")
    if script_names:
        print(f"Running without {format_flag(name)}, which they lack: {', '.join(script_names)}")


def get_tuned_settings(script: Script, task: Task) -> list[Setting]:
    """All or none: the recipe's long rollouts alone would leave too few updates for a method without epochs."""
    recipe = get_recipe(task, script.info.flags)
    if missing_flags := [format_flag(name) for name in recipe if name not in script.info.flags]:
        raise UserError(f"the tuned recipe is for the PPO family. Omit {script.name}, which lacks {missing_flags[0]}.")
    return [parse_setting(name, [str(value)]) for name, value in recipe.items()]


def create_configurations(
    scripts: Sequence[Script], tasks: Sequence[Task], axes: dict[str, list[Setting]], is_tuned: bool
) -> list[Configuration]:
    for name in axes:
        check_flag_support(scripts, name)
    configurations = []
    for base_task, script in itertools.product(tasks, scripts):
        recipe = get_tuned_settings(script, base_task) if is_tuned else []
        supported_axes = [axis for name, axis in axes.items() if name in script.info.flags]
        for combination in itertools.product(*supported_axes):
            task = make_task(get_env_ids(base_task) | {setting.name: setting.value for setting in combination})
            configurations.append(Configuration(script, task, [*recipe, *combination]))
    return configurations


def get_env_ids(task: Task) -> Settings:
    return {"env_id": task.env_id, "transfer_env_id": task.transfer_env_id}


def compute_job_key(script: Script, task: Task, changes: Settings, steps: int, transfer_step: int | None) -> str:
    """Part of the run directory's name, so existing sweeps depend on it. A new input counts only where it is used."""
    code = get_canonical_digest(script.info.code)
    inputs: list[object] = [script.name, code, changes, task.env_id, task.transfer_env_id, steps, transfer_step]
    if task != task.ids:
        inputs += [task.env_kwargs, task.env_wrappers]
    return compute_digest(*inputs, *script.compute_local_digests())


def create_job(
    configuration: Configuration, seed: int, steps: int, output_directory: Path, script_path: str, commit: str | None
) -> SweepJob:
    script, task, chosen_settings = configuration
    managed = get_env_ids(task) | task.settings | {"total_timesteps": steps, "seed": seed}
    settings = script.info.defaults | managed | {setting.name: setting.value for setting in chosen_settings}
    changes = script.info.find_changes(task, settings)
    method = f"{script.name} {get_tuned_label(task, settings, changes) or format_settings(changes)}".strip()
    key = compute_job_key(script, task, changes, steps, settings.get("transfer_step"))
    relative_path = f"{slugify(task.name)}/{slugify(method)}-{key}/seed{seed}"

    # An equivalent earlier version of the script may have started the run, and may lack a flag that it does not need.
    initial_path = read_initial_script_path(output_directory / relative_path)
    if initial_path and (output_directory / initial_path).exists():
        _, initial_info = read_script(output_directory / initial_path)
        chosen_settings = [setting for setting in chosen_settings if setting.name in initial_info.flags]
    argv_by_name: dict[str, tuple[str, ...]] = {
        name: (f"{format_flag(name)}={value}",) for name, value in managed.items() if value is not None
    }
    argv_by_name |= {setting.name: setting.argv for setting in chosen_settings}
    flags = tuple(itertools.chain(*argv_by_name.values()))
    name = f"{method} on {task.name}, seed {seed}"
    return SweepJob(name, output_directory, relative_path, script_path, flags, commit)


def create_jobs(
    configurations: Sequence[Configuration], seeds: Sequence[int], steps: int, output_directory: Path
) -> tuple[dict[SweepJob, Script], Files]:
    """The jobs with their scripts, and the snapshots' files. Ordered by seed, so that a partial sweep is balanced."""
    task_modules = {name for configuration in configurations for name in configuration.task.modules}
    script_paths: dict[Path, str] = {}
    files: Files = {}
    for script, _, _ in configurations:
        if script.path not in script_paths:
            script_paths[script.path], script_files = create_snapshot(script, task_modules)
            files |= script_files

    jobs_by_path: dict[str, tuple[SweepJob, Script]] = {}
    commit = get_git_commit()
    for seed, configuration in itertools.product(seeds, configurations):
        script = configuration.script
        job = create_job(configuration, seed, steps, output_directory, script_paths[script.path], commit)
        jobs_by_path.setdefault(job.relative_path, (job, script))  # equal configurations are one job
    return dict(jobs_by_path.values()), files
