"""What a run writes, prints and returns."""

import io
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import (
    ROOT,
    SCRIPTS,
    WITH_OPTIONS,
    get_short_rollout_flags,
    import_script,
    read_csv,
    run_command,
    run_until_signal,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata as hparams_metadata

from dacrl.common import Envs, Run
from dacrl.common import run as run_module
from dacrl.common.config import RunConfig

WALK_FLAGS = "--env-id", "toy_envs:Walk-v0"


def read_events(directory):
    return EventAccumulator(str(directory), size_guidance={"scalars": 0}).Reload()


def read_scalars(directory, tag):
    return [(event.step, event.value) for event in read_events(directory).Scalars(tag)]


@pytest.mark.parametrize("script", SCRIPTS)
def test_run_directory_contents_and_seeding(script, capsys):
    for name, seed in {"a": 1, "b": 1, "c": 2}.items():
        flags = *WALK_FLAGS, *get_short_rollout_flags(script), "--hidden-size", 8, "--total-timesteps", "9.6e1"
        run_command(script, *flags, "--seed", seed, "--run-dir", name)
    assert capsys.readouterr().out.splitlines()[-1].endswith(" c")
    a, b, c = (Path(name, "episodes.csv").read_bytes() for name in "abc")
    assert a == b != c
    assert a.startswith(b"global_step,episodic_return,episodic_length,env_id\n")
    assert Path("a/script.py").read_bytes() == (ROOT / "algorithms" / f"{script}.py").read_bytes()

    config = json.loads(Path("a/config.json").read_text())
    assert (config["algorithm"], config["format_version"], config["args"]["total_timesteps"]) == (script, 2, 96)
    assert config["args"].keys() == vars(import_script(script).Args()).keys()
    assert config["versions"]["torch"] == torch.__version__
    assert (config["git_commit"] is not None) == (ROOT / ".git").exists()

    [metrics] = read_csv("a/metrics.csv")
    levels = ["high_", "low_"] if script.startswith("dac") else [""]
    losses = ["policy_loss", "value_loss", "entropy", "explained_variance"]
    assert {"charts/SPS", "charts/action_std", *(f"losses/{x}{y}" for x in levels for y in losses)} <= metrics.keys()
    if script in WITH_OPTIONS:
        assert sum(float(metrics[f"options/share_{o}"]) for o in range(4)) == pytest.approx(1, abs=1e-5)
        assert float(metrics["options/beta"]) == pytest.approx(0.5, abs=0.05)
    returns = [float(row["episodic_return"]) for row in read_csv("a/episodes.csv")]
    assert [value for _, value in read_scalars("a", "charts/episodic_return")] == pytest.approx(returns, rel=1e-6)
    assert read_scalars("a", "charts/action_std")[0][1] == pytest.approx(float(metrics["charts/action_std"]), rel=1e-5)


def test_tensorboard_has_hyperparameters():
    run_command("a2c", *WALK_FLAGS, "--total-timesteps", 1, "--gamma", 0.5, "--run-dir", "r")
    content = read_events("r").PluginTagToContent("hparams")[hparams_metadata.SESSION_START_INFO_TAG]
    hparams = hparams_metadata.parse_session_start_info_plugin_data(content).hparams
    assert (hparams["gamma"].number_value, hparams["env_id"].string_value) == (0.5, "toy_envs:Walk-v0")


@pytest.mark.parametrize("step", [1, 70])
def test_tensorboard_drops_events_after_the_checkpoint(step):
    run_until_signal("a2c", [*WALK_FLAGS, "--total-timesteps", 100, "--run-dir", "r"], step)
    shutil.copy("r/checkpoint.pt", "early.pt")
    run_command("a2c", "--resume", "r", "--total-timesteps", 200)
    shutil.copy("early.pt", "r/checkpoint.pt")
    for index, path in enumerate(sorted(Path("r").glob("events*"), key=os.path.getmtime)):
        path.rename(f"r/events.out.tfevents.{index}")  # the names' timestamps have a resolution of 1 second
    run_command("a2c", "--resume", "r")
    actual = [step for step, _ in read_scalars("r", "charts/episodic_length")]
    assert actual == [int(row["global_step"]) for row in read_csv("r/episodes.csv")]


def test_metrics_are_averaged_over_2000_steps_and_new_columns_are_added():
    args = RunConfig(env_id="toy_envs:Five-v0", num_envs=100, total_timesteps=4500, run_dir="r")
    envs = Envs(args)
    with Run(__file__, args, envs) as run:
        for iteration in run:
            envs.step(torch.zeros(100, dtype=torch.long))
            run.log({"mean": iteration, "ratio": (torch.tensor(1), torch.tensor(iteration % 2 * 4))})
            run.log({"late": 7} if iteration == 30 else {})
    actual = [[row[name] for name in ["global_step", "mean", "ratio", "late"]] for row in read_csv("r/metrics.csv")]
    assert actual == [["2000", "9.5", "0.5", ""], ["4000", "29.5", "0.5", "7"], ["4500", "42", "0.625", ""]]


def test_break_keeps_last_update():
    args = RunConfig(env_id="toy_envs:Five-v0", run_dir="r")
    envs, update_count = Envs(args), torch.zeros(())
    with Run(__file__, args, envs, update_count=update_count) as run:
        for iteration in run:
            envs.step(torch.zeros(1, dtype=torch.long))
            update_count += 1
            if iteration == 4:
                break
    assert torch.load("r/checkpoint.pt")["carried"]["update_count"] == 5
    assert len(read_csv("r/episodes.csv")) == 1


def test_train_returns_new_directory_and_final_return():
    script = import_script("a2c")
    results = [script.train(script.Args(env_id="toy_envs:Walk-v0", total_timesteps=701)) for _ in range(2)]
    assert {result.run_directory for result in results} == set(Path.cwd().glob("runs/*"))
    assert results[0].run_directory != results[1].run_directory
    assert read_csv(results[0].run_directory / "metrics.csv")[-1]["global_step"] == "720"
    returns = [float(row["episodic_return"]) for row in read_csv(results[0].run_directory / "episodes.csv")]
    assert len(returns) > 20
    assert [result.final_return for result in results] == [statistics.fmean(returns[-20:])] * 2


def test_final_return_is_of_the_last_task_or_nan():
    script = import_script("a2c")
    tasks = {"env_id": "toy_envs:Five-v0", "transfer_env_id": "toy_envs:FiveNegated-v0"}
    assert script.train(script.Args(**tasks, total_timesteps=40)).final_return == -15
    assert math.isnan(script.train(script.Args(env_id="toy_envs:Endless-v0", total_timesteps=40)).final_return)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_recent_return_and_remaining_time(is_terminal, monkeypatch):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    run_command("a2c", "--env-id", "toy_envs:Five-v0", "--total-timesteps", "4_0")
    assert "return 15.00" in stderr.getvalue()
    assert ("<00:00" if is_terminal else "00:00 left") in stderr.getvalue()
    assert ("\r" in stderr.getvalue()) == is_terminal


@pytest.mark.parametrize("flags", [["--help"], ["--env-id", "CartPole-v1", "--total-timesteps", 1, "--run-dir", "β"]])
def test_output_in_cp1252(flags, monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", stdout)
    try:
        run_command("dac_a2c", *flags)
    except SystemExit as exit_request:
        assert exit_request.code == 0
    assert (b"--deliberation-cost" if flags == ["--help"] else b"The run is in \\u03b2") in stdout.buffer.getvalue()


@pytest.mark.slow
def test_dm_control_without_display_prints_no_warning_and_writes_no_log():
    pytest.importorskip("dm_control")
    environment = {key: value for key, value in os.environ.items() if key not in ["MUJOCO_GL", "DISPLAY"]}
    command = [sys.executable, ROOT / "algorithms/a2c.py", "--total-timesteps", "40", "--run-dir", "r"]
    command += ["--env-id", "dm_control/cheetah-run", "--transfer-env-id", "dm_control/cheetah-backward-v0"]
    command += ["--env-kwargs", '{"max_episode_steps": 5}']
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert [line.split()[0] for line in (process.stderr + process.stdout).splitlines()] == ["step", "Finished"]
    assert os.listdir() == ["r"]


def read_wandb_records(path):
    """The records of an offline run, in LevelDB's log format: 32 kB blocks of fragments with 7-byte headers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, payload = path.read_bytes(), 7, b""
    while offset + 7 <= len(data):
        if -offset % 32768 in range(1, 7):  # padding at the end of a block
            offset += -offset % 32768
            continue
        length, kind = int.from_bytes(data[offset + 4 : offset + 6], "little"), data[offset + 6]
        payload += data[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if kind in (1, 4):  # a whole record, or its last fragment
            yield Record.FromString(payload)
            payload = b""


def test_wandb_gets_every_episode_once_across_checkpoints_and_a_resume(monkeypatch):
    import wandb

    for name in ["CACHE", "CONFIG", "DATA"]:
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(Path.cwd()))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    flags = *WALK_FLAGS, "--total-timesteps", 2400, "--num-steps", 25, "--checkpoint-frequency", 500, "--track"
    take_snapshot = Run._take_snapshot
    try:
        with monkeypatch.context() as patch:  # the stop comes 3 updates after the last snapshot, which are repeated
            patch.setattr(Run, "_take_snapshot", lambda run, x: run.envs.steps <= 1000 and take_snapshot(run, x))
            run_until_signal("a2c", [*flags, "--run-dir", "r"], 1350)
        assert int(read_csv("r/episodes.csv")[-1]["global_step"]) > torch.load("r/checkpoint.pt")["envs"]["steps"]
        monkeypatch.setattr(run_module, "CHECKPOINT_INTERVAL_SECONDS", 60)
        run_command("a2c", "--resume", "r")
    finally:
        wandb.teardown()

    paths = sorted(Path("r/wandb").glob("offline-run-*/*.wandb"))
    records = [record for path in paths for record in read_wandb_records(path)]
    history = [{x.key or x.nested_key[0]: json.loads(x.value_json) for x in record.history.item} for record in records]
    actual = [(row["global_step"], row["charts/episodic_return"]) for row in history if "charts/episodic_return" in row]
    assert actual == [(int(row["global_step"]), float(row["episodic_return"])) for row in read_csv("r/episodes.csv")]
    assert [row["global_step"] for row in history if "losses/policy_loss" in row] == [2000, 2400]
    assert "gae_lambda" in {item.key for record in records for item in record.run.config.update}
