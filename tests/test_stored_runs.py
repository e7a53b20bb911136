"""Run directories written by released versions remain loadable. Add new directories; never modify the existing ones."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support import ROOT, read_csv, run_command

STORED_RUNS = ROOT / "tests" / "stored_runs"
DIRECTORIES = sorted(path.parent for path in STORED_RUNS.rglob("config.json"))
assert DIRECTORIES, f"{STORED_RUNS} has no config.json"
each_run = pytest.mark.parametrize("directory", DIRECTORIES, ids=lambda path: path.name)


def copy_run(directory):
    """Returns the run's config, and the script with which a user would continue it."""
    shutil.copytree(directory, "r")
    config = json.loads(Path("r/config.json").read_text())
    script = ROOT / "algorithms" / f"{config['algorithm']}.py"
    return config, script if script.exists() else Path(shutil.copy("r/script.py", script.name))


def resume_run(script, total_timesteps):
    try:
        run_command(script, "--resume", "r", "--total-timesteps", total_timesteps)
    except SystemExit as exit_request:  # the stored script ran instead of the shipped one
        assert not exit_request.code


@each_run
def test_evaluate_and_plot(directory, capsys, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)  # test_plot.py covers rendering
    config, _ = copy_run(directory)
    step = read_csv("r/metrics.csv")[-1]["global_step"]
    run_command(ROOT / "benchmarks/evaluate.py", "r", "--episodes", 1)
    assert f"{config['algorithm']} at step {step} on" in capsys.readouterr().out
    run_command(ROOT / "benchmarks/plot.py", "r")
    assert f"| {config['algorithm']} " in capsys.readouterr().out


def test_evaluate_switch_checkpoint(capsys):
    run_command(ROOT / "benchmarks/evaluate.py", STORED_RUNS / "format1", "--episodes", 1, "--checkpoint", "switch")
    assert "dac_a2c at step 250 on FourRooms-v0" in capsys.readouterr().out


@each_run
def test_init_from_loads_every_weight(directory):
    config, script = copy_run(directory)
    flags = ["--env-id", config["args"]["env_id"], "--hidden-size", 2, "--num-options", 2, "--learning-rate", 0]
    flags += ["--num-steps", 32] * ("num_steps" in config["args"])
    flags += ["--high-learning-rate", 0] * ("high_learning_rate" in config["args"])
    run_command(script, *flags, "--total-timesteps", 1, "--init-from", "r", "--run-dir", "new")
    expected, actual = (torch.load(f"{name}/checkpoint.pt")["carried"]["agent"] for name in ["r", "new"])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@each_run
def test_resume_appends_to_the_logs(directory):
    _, script = copy_run(directory)
    episodes = read_csv("r/episodes.csv")
    resume_run(script, 800)
    assert read_csv("r/episodes.csv")[: len(episodes)] == episodes
    assert len(read_csv("r/episodes.csv")) > len(episodes)
    assert read_csv("r/metrics.csv")[-1]["global_step"] == "800"


@pytest.mark.parametrize(("name", "expected"), json.loads((STORED_RUNS / "2086f25/continued.json").read_text()).items())
def test_resume_in_mid_episode_reaches_the_weights_of_the_released_version(name, expected):
    _, script = copy_run(STORED_RUNS / "2086f25" / name)
    resume_run(script, expected["step"])
    weights = torch.load("r/checkpoint.pt")["carried"]["agent"].values()
    actual = torch.cat([weight.flatten() for weight in weights])
    torch.testing.assert_close(actual, torch.tensor(expected["weights"]), rtol=0, atol=2e-6)
