"""evaluate.py: the report, the selection of checkpoints, eval.csv and the flags."""

import math
import os
import re
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from unittest import mock

import filelock
import numpy as np
import pytest
import torch
from evaluation_support import (
    CLOCK,
    EVALUATE,
    NEGATED_CLOCK,
    SHORT_OR_LONG,
    Clock,
    copy_clock_run,
    evaluate,
    overwrite_weights,
    parse_option_table,
    set_clock_agent,
    train,
    update_stored_settings,
)
from support import FLAT, ROOT, SCRIPTS, read_csv

from dacrl.common.errors import UserError


@pytest.fixture
def run():
    return copy_clock_run()


def test_return_shares_and_durations(run):
    report = evaluate(run, "--mean-actions", "--episodes", 35)
    assert f"at step 64 on {NEGATED_CLOCK}" in report
    assert "return -24.00 ± 0.00\nlength 10.00 ± 0.00\n\noption" in report
    assert [row[:2] for row in parse_option_table(report)] == [["30.0%", "3.00"], ["70.0%", "7.00"], ["0.0%", "-"]]


def test_task_defaults_to_the_checkpoints_training_task(run):
    assert "return 14.00 " in evaluate(run, "--mean-actions", "--checkpoint", "switch")
    assert "return 24.00 " in evaluate(run, "--mean-actions", "--env-id", CLOCK)


def test_hold_option(run):
    report = evaluate(run, "--mean-actions", "--hold-option", 0)
    assert "return -10.00 " in report
    assert [row[:2] for row in parse_option_table(report)] == [["100.0%", "10.00"], ["0.0%", "-"], ["0.0%", "-"]]
    evaluate(run, "--hold-option", 1, "--episodes", 100, "--save", "steps.npz")
    actions = np.load("steps.npz")["action"]
    assert (actions.mean(), actions.std()) == pytest.approx((0.5, 0.5), abs=0.06)


def test_gaussian_distances_match_numerical_integral(run):
    policies = [statistics.NormalDist(mean, std) for mean, std in [(-0.5, 0.25), (0.5, 0.5), (0, 1)]]
    sqrt_densities = np.sqrt([[policy.pdf(x) for x in np.arange(-8, 8, 0.01)] for policy in policies])
    expected = np.sqrt(0.5 * 0.01 * ((sqrt_densities[:, None] - sqrt_densities) ** 2).sum(-1))
    actual = np.array([row[2:] for row in parse_option_table(evaluate(run))], float)
    assert actual == pytest.approx(expected, abs=0.0051)


@pytest.mark.parametrize("num_envs", [1, 16])
def test_saved_steps(num_envs, run):
    update_stored_settings(run, num_envs=num_envs)
    evaluate(run, "--mean-actions", "--episodes", 17, "--save", "new/steps.npz")
    saved, time = np.load("new/steps.npz"), np.tile(np.arange(10), 17)
    assert saved["episode"].tolist() == np.repeat(np.arange(17), 10).tolist()
    assert saved["obs"][:, 0].tolist() == time.tolist()
    assert saved["normalised_obs"][:, 0].tolist() == ((time - 2.5) / 2).tolist()
    assert saved["option"].tolist() == (time >= 3).tolist()
    assert saved["action"][:, 0] == pytest.approx(np.where(time >= 3, 0.5, -0.5))
    assert saved["reward"] == pytest.approx(np.where(time >= 3, -3, -1))
    assert saved["beta"] == pytest.approx(np.tile([1, 0, 0.25], (170, 1)))


def test_episode_sample_is_unbiased_and_error_is_standard_error(run):
    update_stored_settings(run, num_envs=16)
    flags = ["--hold-option", 0, "--mean-actions", "--episodes", 16, "--save", "steps.npz"]
    report = evaluate(run, "--env-id", SHORT_OR_LONG, *flags)
    lengths = np.bincount(np.load("steps.npz")["episode"]).tolist()
    assert len(lengths) == 16
    assert 4 <= lengths.count(40) == 16 - lengths.count(1) <= 12  # the first 16 to end would all be short
    assert f"return {statistics.mean(lengths):.2f} ± {statistics.stdev(lengths) / 4:.2f}" in report


def test_max_steps_truncates_endless_episode(run):
    report = evaluate(run, "--env-kwargs", '{"lengths": [-1]}', "--max-steps", 25, "--episodes", 1)
    assert "length 25.00\n1 of the episodes reached --max-steps 25" in report


def test_seeds_are_reproducible_and_differ_from_training_seeds():
    with mock.patch.object(Clock, "reset", autospec=True, side_effect=Clock.reset) as reset:
        train(CLOCK, "--seed", 1)
        training_seeds = {call.kwargs["seed"] for call in reset.call_args_list}
        reset.reset_mock()
        assert evaluate("run", "--seed", 1) == evaluate("run", "--seed", 1) != evaluate("run", "--seed", 2)
        evaluation_seeds = {call.kwargs["seed"] for call in reset.call_args_list}
    assert min(len(training_seeds), len(evaluation_seeds)) > 5
    assert training_seeds.isdisjoint(evaluation_seeds)


def test_locked_gpu_run_is_evaluated_and_unmodified(run, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    update_stored_settings(run, device="cuda:7", compile=True)
    with filelock.FileLock(run / ".lock"):
        expected = {path: path.read_bytes() for path in run.iterdir()}
        assert "return -24.00" in evaluate(run, "--mean-actions")
        assert {path: path.read_bytes() for path in run.iterdir()} == expected
        evaluate(run, "--checkpoint", "all")
        expected[run / "eval.csv"] = mock.ANY
        assert {path: path.read_bytes() for path in run.iterdir()} == expected


def test_run_shortened_to_before_its_switch(run):
    update_stored_settings(run, transfer_step=1000)
    assert "return -24.00" in evaluate(run, "--mean-actions")


@pytest.mark.parametrize("script", SCRIPTS)
def test_mean_and_sampled_actions_of_every_script(script):
    train(CLOCK, script=script)
    with overwrite_weights("run/checkpoint.pt") as (weights, _):
        weights["actor.b3"][:] = math.atanh(0.5)
    report = evaluate("run", "--mean-actions", "--save", "mean.npz")
    evaluate("run", "--save", "sampled.npz")
    assert np.load("sampled.npz")["action"].std() == pytest.approx(math.log(2), abs=0.15)
    if script in FLAT:
        assert report.splitlines()[1:] == ["return 30.00 ± 0.00", "length 10.00 ± 0.00", "Wrote mean.npz"]
        assert set(np.load("mean.npz")) == {"episode", "obs", "normalised_obs", "action", "reward"}
    else:
        assert "return 30.00 ± 0.00" in report
        assert [row[2:] for row in parse_option_table(report)] == [["0.00"] * 4] * 4
        assert np.load("mean.npz")["beta"].tolist() == [[0.5] * 4] * 100


def test_option_flags_are_refused_without_options():
    train(CLOCK, script="a2c")
    for flag, value in [("--hold-option", 0), ("--strips", "a.png"), ("--map", "a.png")]:
        with pytest.raises(UserError, match=f"a2c.py has no options. Omit {flag}"):
            evaluate("run", flag, value)


@pytest.mark.parametrize("name", ["format1", "2086f25/dac_ppo", "2086f25/iopg", "2086f25/oc", "2086f25/two_critics"])
def test_released_run_gets_an_evaluation_curve(name):
    shutil.copytree(ROOT / "tests/stored_runs" / name, "run")
    evaluate("run", "--checkpoint", "all", "--episodes", 1, "--max-steps", 1)
    expected_steps = sorted(torch.load(path)["envs"]["steps"] for path in Path("run").glob("*.pt"))
    actual = [(int(row["global_step"]), row["episodic_length"]) for row in read_csv("run/eval.csv")]
    assert actual == [(step, "1.0") for step in expected_steps]


@pytest.fixture
def run_with_kept_checkpoints():
    """Steps 32 and 64 are on the first task, and 96 and 128 on the second. The returns are ±(30 - 2·change_time)."""
    flags = ["--transfer-env-id", NEGATED_CLOCK, "--num-options", 3, "--checkpoint-frequency", 32]
    run = train(CLOCK, *flags, "--total-timesteps", 128)
    for suffix, change_time in {"_32": 1, "_64": 2, "_switch": 2, "_96": 3, "_128": 4, "": 4}.items():
        set_clock_agent(run / f"checkpoint{suffix}.pt", change_time)
    return run


def read_curve(run):
    return {int(row["global_step"]): round(float(row["episodic_return"]), 4) for row in read_csv(run / "eval.csv")}


def test_checkpoint_all_writes_one_row_for_each_step(run_with_kept_checkpoints):
    run = run_with_kept_checkpoints
    with mock.patch.object(Clock, "close", autospec=True) as close:
        evaluate(run, "--checkpoint", "all", "--mean-actions")
    assert close.call_count == 2  # one instance of each task
    rows = read_csv(run / "eval.csv")
    assert list(rows[0]) == ["global_step", "episodic_return", "episodic_length"]
    assert [(row["global_step"], row["episodic_length"]) for row in rows] == [
        (f"{32 * n}", "10.0") for n in range(1, 5)
    ]
    assert read_curve(run) == {32: 28, 64: 26, 96: -24, 128: -22}

    # While a run trains, checkpoint.pt can be older than a kept checkpoint, and a file can be partly written.
    (run / "checkpoint_32.pt").replace(run / "checkpoint.pt")
    (run / "checkpoint_64.pt").unlink()
    (run / "checkpoint_128.pt").replace(run / ".checkpoint_128.pt.0123abcd.partial")
    evaluate(run, "--checkpoint", "all", "--mean-actions")
    assert read_curve(run) == {64: 26, 96: -24}


def test_checkpoint_step_reproduces_its_row_of_the_curve(run_with_kept_checkpoints):
    run = run_with_kept_checkpoints
    evaluate(run, "--checkpoint", "all")
    (run / "checkpoint_64.pt").unlink()  # checkpoint_switch.pt has that step too
    for step, expected in read_curve(run).items():
        report = evaluate(run, "--checkpoint", step)
        assert f"at step {step} on" in report
        assert float(re.search(r"return (\S+)", report)[1]) == pytest.approx(expected, abs=0.0051)
    with pytest.raises(UserError, match=r"no checkpoint at step 50\. Choose from: 32, 64, 96, 128\."):
        evaluate(run, "--checkpoint", 50)


def test_failed_evaluation_keeps_previous_curve(run_with_kept_checkpoints):
    run = run_with_kept_checkpoints
    evaluate(run, "--checkpoint", "all", "--mean-actions")
    (run / "checkpoint_96.pt").write_bytes(b"")
    with pytest.raises(UserError, match=r"checkpoint_96\.pt is corrupt"):
        evaluate(run, "--checkpoint", "all")
    assert read_curve(run) == {32: 28, 64: 26, 96: -24, 128: -22}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--episodes 0", "--episodes is 0, but must be at least 1"),
        ("--hold-option 3", "from 0 to 2"),
        ("--hold-option -1", "from 0 to 2"),
        ("--save run/checkpoint.pt", "suffix .npz"),
        ("--strips run/episodes.csv", "suffix .png"),
        ("--save run/script.py/a.npz", "cannot write to"),
        ("--map a.png --strips a.png", "its own file"),
        ("--map a.png", "only Four Rooms"),
        ("--env-id Pendulum-v1", "has 1 inputs .* Pendulum-v1 has 3"),
        ('--env-kwargs {"size":1}', "does not accept these --env-kwargs"),
        ("--checkpoint best", "--checkpoint"),
        (f"--checkpoint all --env-id {CLOCK}", "Omit --env-id"),
        ('--checkpoint all --env-kwargs {"scale":2}', "Omit --env-kwargs"),
        ("--checkpoint all --hold-option 0", "Omit --hold-option"),
        ("--checkpoint all --save a.npz", "Omit --save"),
    ],
)
def test_invalid_flags(flags, message, run):
    expected_paths = sorted(Path().rglob("*"))
    with pytest.raises(UserError, match=message):
        evaluate(run, *flags.split())
    assert sorted(Path().rglob("*")) == expected_paths


@pytest.mark.parametrize(
    ("filename", "message"),
    [
        ("checkpoint_switch.pt", "has not reached its task switch"),
        ("script.py", "script.py is missing"),
        ("config.json", "has no config.json"),
    ],
)
def test_missing_file(filename, message, run):
    (run / filename).unlink()
    with pytest.raises(UserError, match=message):
        evaluate(run, "--checkpoint", "switch")


@pytest.mark.slow
def test_help_in_cp1252():
    environ = os.environ | {"PYTHONIOENCODING": "cp1252"}
    process = subprocess.run([sys.executable, EVALUATE, "--help"], env=environ, capture_output=True, check=True)
    assert rb"\u03b2" in process.stdout
