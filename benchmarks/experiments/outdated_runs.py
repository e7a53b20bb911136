"""Finds the runs of a sweep that trained with other code than a new run would."""

import contextlib
import importlib
import json
import sys
from pathlib import Path

from dacrl.benchmarks.experiments.canonical_digests import COMMON, get_canonical_common_digest, get_canonical_digest
from dacrl.benchmarks.experiments.job import SweepJob
from dacrl.benchmarks.experiments.snapshot import Script
from dacrl.benchmarks.experiments.suites import Task, make_task
from dacrl.common.config import RunConfig
from dacrl.common.envs import Envs
from dacrl.common.errors import UserError
from dacrl.common.provenance import COMMON_DIGEST, compute_digests, get_library_versions
from dacrl.common.run_directory import read_config


def compute_task_digests(task: Task, script: Script) -> dict[str, str]:
    """The digests that a new run would record for the packages that define this task."""
    if not task.modules:
        return {}
    config = RunConfig(**task._asdict() | {"env_kwargs": json.loads(task.env_kwargs)})
    search_path = [*sys.path]
    sys.path.insert(0, str(script.path.resolve().parent))  # as in a run
    try:
        # Only an instance identifies the module of the environment's class. It may change the working directory.
        with contextlib.chdir(Path.cwd()), contextlib.closing(Envs(config)) as envs:
            packages = compute_digests(envs.module_names, "", b"").keys() - {COMMON}
        for name in script.imports:  # a package's digest also covers those of its modules that the script imports
            if name.partition(".")[0] in packages:
                with contextlib.suppress(ModuleNotFoundError):  # the name of a class or a function
                    importlib.import_module(name)
        digests = compute_digests(envs.module_names, "", script.source)
    except Exception as error:  # the user's code may raise anything, and finished runs no longer need it
        print(f"Cannot check whether the code of {task.name} has changed: {error}")
        return {}
    finally:
        sys.path[:] = search_path
    return {name: digests[name] for name in packages}


def find_code_changes(scripts_by_job: dict[SweepJob, Script]) -> dict[SweepJob, list[str]]:
    """For each job that has trained with other code, the names of the packages that differ from the current ones."""
    changes, versions = {}, get_library_versions()
    digest_cache: dict[tuple[Task, Path], dict[str, str]] = {}
    for job, script in scripts_by_job.items():
        try:
            config = read_config(job.run_directory)
        except UserError:  # the run has not started, or resuming it will report the error
            continue
        task = make_task(config["args"])
        if (task, script.path) not in digest_cache:
            digest_cache[task, script.path] = compute_task_digests(task, script)
        task_digests = digest_cache[task, script.path]
        changed_names = set()
        for segment in config["segments"]:
            if get_canonical_common_digest(segment["digests"]) != get_canonical_digest(COMMON_DIGEST):
                changed_names.add("common/")
            for recorded, current in [(segment["digests"], task_digests), (segment["versions"], versions)]:
                changed_names |= {name for name, value in current.items() if recorded.get(name) != value}
        if changed_names:
            changes[job] = sorted(changed_names)
    return changes
