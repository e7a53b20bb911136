"""config.json identifies the code and the schedule under which each part of a run trained."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT, edit_file, run_command, run_until_signal, write_fork

from dacrl.common import provenance

TASKS = """
import gymnasium, toy_envs
from walk_physics import SIGN
gymnasium.register("Edited-v0", lambda: toy_envs.Walk(SIGN), max_episode_steps=5)
"""
FLAGS = "--env-id", "edited_tasks:Edited-v0", "--total-timesteps", 20


@pytest.fixture
def train(monkeypatch):
    """Trains as a new process would, and returns the run's segments."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("edited_tasks.py").write_text(TASKS)
    Path("walk_physics.py").write_text("SIGN = 1")

    def train_run(name, *flags, reload=True, script="a2c"):
        if reload:
            sys.modules.pop("edited_tasks", None)
            sys.modules.pop("walk_physics", None)
        run_command(script, *FLAGS, "--run-dir", name, *flags)
        return read_segments(name)

    return train_run


def read_segments(directory):
    return json.loads(Path(directory, "config.json").read_text())["segments"]


def find_changed_digests(before, after):
    return [name for name, digest in after["digests"].items() if before["digests"].get(name) != digest]


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
@pytest.mark.parametrize(
    ("filename", "old", "new", "reload", "expected"),
    [
        ("edited_tasks.py", "=5", "=6", True, ["edited_tasks"]),
        ("walk_physics.py", "1", "-1", True, ["walk_physics"]),
        ("walk_physics.py", "1", "1  # a comment", True, []),
        ("walk_physics.py", "1", "-1", False, []),  # the process still runs the old code
    ],
)
def test_digests_follow_the_environments_code(train, filename, old, new, reload, expected):
    [before] = train("a")
    assert list(before["digests"]) == ["dacrl", "edited_tasks", "toy_envs", "walk_physics"]
    edit_file(filename, old, new)
    [after] = train("b", reload=reload)
    assert find_changed_digests(before, after) == expected


def test_digests_cover_a_file_that_the_script_imports(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("fork_helpers.py").write_text("SCALE = 1")
    fork = write_fork("a2c", {"import math\n": "import math\nimport fork_helpers\n"})
    run_command(fork, "--env-id", "CartPole-v1", "--total-timesteps", 1, "--run-dir", "r")
    assert list(read_segments("r")[0]["digests"]) == ["dacrl", "fork_helpers"]


@pytest.mark.parametrize(
    ("filename", "addition", "changes"),
    [
        ("envs.py", "x = 1", True),
        ("control.py", "x = 1", True),
        ("envs.py", "# x", False),
        ("logger.py", "x = 1", False),
    ],
)
def test_common_digest_covers_only_code_that_affects_learning(filename, addition, changes):
    directory = shutil.copytree(ROOT / "common", Path.cwd() / "copy")
    with (directory / filename).open("a") as file:
        file.write(addition)
    assert (provenance.compute_common_digest(directory) != provenance.COMMON_DIGEST) == changes


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
def test_resume_reports_and_records_changed_code(train, capsys, monkeypatch):
    train("r")
    edit_file("r/config.json", torch.__version__, "1.0")
    edit_file("walk_physics.py", "1", "-1")
    monkeypatch.setattr(provenance, "COMMON_DIGEST", "edited")
    before, after = train("r", "--resume", "r", "--total-timesteps", 40)
    assert "Changed since the checkpoint: torch, dacrl, walk_physics." in capsys.readouterr().out
    assert (before["step"], after["step"], find_changed_digests(before, after)) == (0, 20, ["dacrl", "walk_physics"])


def test_segments_record_only_totals_under_which_the_run_trained():
    def get_schedule():
        return [(segment["step"], segment["total_timesteps"]) for segment in read_segments("r")]

    flags = "--env-id", "toy_envs:Walk-v0", "--num-envs", 1, "--anneal-lr"
    run_until_signal("a2c", [*flags, "--total-timesteps", 48, "--run-dir", "r"], 22)
    run_command("a2c", "--resume", "r")
    assert get_schedule() == [(0, 48)]
    replayed_steps = len(torch.load("r/checkpoint.pt")["envs"]["episodes"][0][1])
    run_until_signal("a2c", ["--resume", "r", "--total-timesteps", "4e7"], replayed_steps + 1)
    run_command("a2c", "--resume", "r", "--total-timesteps", 48)
    assert get_schedule() == [(0, 48)]
    run_command("a2c", "--resume", "r", "--total-timesteps", 100)
    assert get_schedule() == [(0, 48), (50, 100)]


def test_digests_cover_a_shipped_script_that_a_fork_imports():
    fork = write_fork("a2c", {"\nMetrics =": "\nfrom dacrl.algorithms.ppo import standardise\nMetrics ="})
    run_command(fork, "--env-id", "CartPole-v1", "--total-timesteps", 1, "--run-dir", "r")
    assert list(read_segments("r")[0]["digests"]) == ["dacrl", "dacrl.algorithms.ppo"]


def test_imported_script_is_stored_as_it_was_imported(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    path = write_fork("a2c", path="imported_fork.py")
    expected, script = path.read_bytes(), importlib.import_module("imported_fork")
    edit_file(path, "policy_loss = -", "policy_loss = ")
    result = script.train(script.Args(env_id="CartPole-v1", total_timesteps=1))
    assert (result.run_directory / "script.py").read_bytes() == expected
