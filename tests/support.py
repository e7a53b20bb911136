"""Shared test helpers: the shipped scripts, running one, editing a fork, and reading a run directory."""

import csv
import importlib
import itertools
import runpy
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from toy_envs import Walk

from dacrl.common import run as run_module

ROOT = Path(__file__).resolve().parents[1]
FLAT = ["ppo", "ppo_kl", "a2c", "qac"]
WITH_OPTIONS = ["dac_ppo", "dac_a2c", "ahp_ppo", "ppoc", "oc", "iopg", "ioac"]
SCRIPTS = FLAT + WITH_OPTIONS


def import_script(name):
    return importlib.import_module(f"dacrl.algorithms.{name}")


def run_command(script, *flags):
    """Run a shipped script, by name, or any file, by Path, through its command line, in this process."""
    path = script if isinstance(script, Path) else ROOT / "algorithms" / f"{script}.py"
    with mock.patch.multiple(sys, argv=[str(path), *map(str, flags)], path=[*sys.path], excepthook=sys.excepthook):
        runpy.run_path(str(path), run_name="__main__")


def get_short_rollout_flags(name):
    is_ppo = hasattr(import_script(name).Args, "update_epochs")
    return ["--num-steps", 32, "--num-minibatches", 2, "--update-epochs", 1] if is_ppo else []


def replace_checked(text, old, new, count=-1):
    """str.replace that fails if `old` is absent, so that a renamed identifier cannot make a test vacuous."""
    assert old in text, f"{old!r} is not in the text"
    return text.replace(old, new, count)


def edit_file(path, old, new, count=-1):
    Path(path).write_text(replace_checked(Path(path).read_text("utf-8"), old, new, count), "utf-8")


def write_fork(name, replacements=None, path="fork.py"):
    """Copy a shipped script, with each key of `replacements` replaced by its value."""
    Path(path).write_bytes((ROOT / "algorithms" / f"{name}.py").read_bytes())
    for old, new in (replacements or {}).items():
        edit_file(path, old, new)
    return Path(path)


def read_csv(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def assert_same_run(expected_directory, actual_directory):
    expected, actual = Path(expected_directory), Path(actual_directory)
    assert (actual / "episodes.csv").read_bytes() == (expected / "episodes.csv").read_bytes()
    for name in ["checkpoint.pt", *(path.name for path in expected.glob("checkpoint_switch.pt"))]:
        weights = [torch.load(directory / name)["carried"]["agent"] for directory in [actual, expected]]
        torch.testing.assert_close(*weights, rtol=0, atol=0)


def assert_same_update(expected_directory, actual_directory):
    """Adam's first moment holds the gradients, whose scale the weights would not show."""
    expected, actual = (torch.load(f"{x}/checkpoint.pt")["carried"] for x in [expected_directory, actual_directory])
    torch.testing.assert_close(actual["agent"], expected["agent"], rtol=1e-5, atol=1e-6)
    assert expected["optimizer"]["state"]
    torch.testing.assert_close(actual["optimizer"]["state"], expected["optimizer"]["state"], rtol=1e-4, atol=1e-7)


def get_transfer_flags(script):
    """A run of 500 steps with a task switch, in which all of the script's checkpointed state matters."""
    tasks = "--env-id", "toy_envs:Walk-v0", "--transfer-env-id", "toy_envs:WalkBack-v0"
    extra = {"dac_ppo": ["--schedule", "alternate"], "oc": ["--target-network-frequency", 30]}.get(script, [])
    return *tasks, *get_short_rollout_flags(script), "--num-envs", 2, "--norm-reward", "--total-timesteps", 500, *extra


def call_at_step(step, callback):
    """A value for Walk.on_step."""
    counter = itertools.count(1)
    return lambda result: callback(result) if next(counter) == step else None


def run_until_signal(script, flags, step, signal_number=signal.SIGINT):
    """Run on a Walk task, with a checkpoint after every update, until a signal at this call of its `step`."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr(run_module, "CHECKPOINT_INTERVAL_SECONDS", 0)
        patch.setattr(Walk, "on_step", call_at_step(step, lambda _: signal.raise_signal(signal_number)))
        run_command(script, *flags)
    assert exit_info.value.code == 128 + signal_number
