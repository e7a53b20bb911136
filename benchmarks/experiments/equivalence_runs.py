"""Trains a case under two versions of the code, and compares the two runs."""

import json
import subprocess
import sys
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dacrl.benchmarks.experiments.equivalence_cases import Case
from dacrl.common.config import format_argv, format_flag
from dacrl.common.errors import UserError
from dacrl.common.provenance import compute_digest

WORKER_PATH = Path(__file__).with_name("equivalence_worker.py")
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-5, 2e-5


class Worker:
    """One subprocess for all the runs on one version of common/, because importing torch takes seconds."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.jobs: dict[str, list[str]] = {}

    def add_job(self, script: Path, case: Case, flags: Container[str]) -> Path:
        """Returns the run directory. Identical jobs share one."""
        settings = {name: value for name, value in case.settings.items() if name in flags}
        if case.parent:
            settings["init_from"] = self.add_job(script, case.parent, flags)
        argv = [str(script), *format_argv({name: x for name, x in settings.items() if not isinstance(x, bool)})]
        argv += [format_flag(name if x else f"no_{name}") for name, x in settings.items() if isinstance(x, bool)]
        name = f"runs/{compute_digest(argv)}"
        self.jobs[name] = argv
        return self.directory / name

    def run_jobs(self) -> None:
        if not self.jobs:
            return
        (self.directory / "jobs.json").write_text(json.dumps(self.jobs))
        command = [sys.executable, "-X", "utf8", str(WORKER_PATH)]
        process = subprocess.run(command, cwd=self.directory, capture_output=True, check=False)
        if process.returncode:
            output = process.stderr.decode(errors="replace")[-2000:]
            raise UserError(f"the training process exited with status {process.returncode}:\n{output}")


def read_job_result(run_directory: Path) -> dict[str, Any]:
    return dict(json.loads((run_directory / "result.json").read_bytes()))


def find_float_tensors(name: str, state: object) -> Iterator[tuple[str, Tensor]]:
    """Optimizers and lists, such as stored episodes, are omitted: their layout may change, and they affect the rest."""
    if isinstance(state, Tensor) and state.is_floating_point():
        yield name, state
    elif isinstance(state, dict) and "param_groups" not in state:
        for key, value in state.items():
            yield from find_float_tensors(f"{name}.{key}", value)


def read_run_values(run_directory: Path) -> dict[str, Any]:
    """The weights, the normalizer's statistics and the columns of episodes.csv, by name."""
    checkpoint = torch.load(run_directory / "checkpoint.pt", weights_only=True)
    states = checkpoint["carried"] | {name: checkpoint["envs"][name] for name in ["obs_moments", "return_moments"]}
    values: dict[str, Any] = {}
    for name, state in states.items():
        values |= {key: tensor.numpy(force=True) for key, tensor in find_float_tensors(name, state)}
    episodes = pd.read_csv(run_directory / "episodes.csv")
    for column in ["global_step", "episodic_return", "episodic_length"]:
        values[f"{column} in episodes.csv"] = episodes[column].to_numpy(float)
    return values


def find_difference(base_directory: Path, current_directory: Path) -> str | None:
    """Describes the first difference between two runs that is more than rounding."""
    base_result, current_result = read_job_result(base_directory), read_job_result(current_directory)
    for version, result in [("the base", base_result), ("the working tree", current_result)]:
        if "error" in result:
            return f"{version} failed with {result['error']}"
    for name, expected in base_result["defaults"].items():
        actual = current_result["defaults"].get(name, expected)
        if actual != expected:
            return f"the default of {format_flag(name)} changed from {expected} to {actual}"

    base_values, current_values = read_run_values(base_directory), read_run_values(current_directory)
    if unmatched_names := base_values.keys() ^ current_values.keys():
        return f"only one version has {min(unmatched_names)}"
    for name, expected in base_values.items():
        actual = current_values[name]
        if actual.shape != expected.shape:
            return f"the shape of {name} changed from {expected.shape} to {actual.shape}"
        if not np.allclose(actual, expected, RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE):
            return f"{name} differs by up to {np.abs(actual - expected).max():.2g}"
    return None
