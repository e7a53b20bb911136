"""--resume: an interrupted run ends exactly as an uninterrupted one, and no failure loses a checkpoint."""

import errno
import fcntl
import itertools
import json
import multiprocessing
import os
import resource
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    ROOT,
    SCRIPTS,
    assert_same_run,
    call_at_step,
    edit_file,
    get_short_rollout_flags,
    get_transfer_flags,
    import_script,
    read_csv,
    run_command,
    run_until_signal,
    write_fork,
)
from toy_envs import Walk

from dacrl.common import Envs, UserError, run_directory
from dacrl.common import run as run_module
from dacrl.common.errors import DivergenceError

WALK_FLAGS = "--env-id", "toy_envs:Walk-v0", "--total-timesteps", 100


def read_checkpoint_step(directory):
    return torch.load(f"{directory}/checkpoint.pt")["envs"]["steps"]


@pytest.mark.parametrize("script", SCRIPTS)
def test_resume_matches_uninterrupted_run(script):
    flags = *get_transfer_flags(script), "--anneal-lr", "--hidden-size", 8
    if script in ["a2c", "dac_a2c", "qac", "oc", "ioac"]:  # every update writes a checkpoint
        flags = *flags, "--num-steps", 10
    run_command(script, *flags, "--run-dir", "expected")
    run_until_signal(script, [*flags, "--run-dir", "actual"], 141)
    run_until_signal(script, ["--resume", "actual"], 180, signal.SIGTERM)  # near the task switch
    run_until_signal(script, ["--resume", "actual"], 170, signal.SIGHUP)
    assert 250 < read_checkpoint_step("actual") < 500
    run_command(script, "--resume", "actual")
    assert_same_run("expected", "actual")
    expected, actual = (
        [row | {"charts/SPS": 0} for row in read_csv(f"{x}/metrics.csv")] for x in ["expected", "actual"]
    )
    assert actual == expected


@pytest.mark.parametrize("script", ["dac_ppo", "iopg"])
def test_extending_a_moved_run_keeps_its_switch_step(script):
    flags = *get_transfer_flags(script), "--hidden-size", 8
    run_command(script, *flags, "--transfer-step", 150, "--run-dir", "expected")
    run_command(script, *flags, "--total-timesteps", 300, "--run-dir", "short")
    os.rename("short", "actual")
    run_command(script, "--resume=actual", "--total-timesteps", 500)
    assert_same_run("expected", "actual")
    assert json.loads(Path("actual/config.json").read_text())["args"]["total_timesteps"] == 500


@pytest.mark.parametrize("extra_steps", [0, 20])
@pytest.mark.parametrize("transfer_flags", [[], ["--transfer-env-id", "toy_envs:WalkBack-v0"]])
def test_run_can_be_shortened_to_its_checkpoint(extra_steps, transfer_flags):
    run_until_signal("a2c", [*WALK_FLAGS, *transfer_flags, "--total-timesteps", "4e7", "--run-dir", "actual"], 90)
    assert read_checkpoint_step("actual") == 80
    run_command("a2c", "--resume", "actual", "--total-timesteps", 80 + extra_steps)
    run_command("a2c", *WALK_FLAGS, "--total-timesteps", 80 + extra_steps, "--run-dir", "expected")
    assert_same_run("expected", "actual")
    assert [int(row["global_step"]) for row in read_csv("actual/metrics.csv")] == [80 + extra_steps]


@pytest.mark.parametrize("task", ["HalfCheetah-v5", "Hopper-v5", "Ant-v5", "dm_control/walker-walk", "FourRooms-v0"])
def test_simulator_resumes_exactly_in_mid_episode(task):
    if task.startswith("dm_control"):
        pytest.importorskip("dm_control")
    flags = "--env-id", task, *get_short_rollout_flags("ppo")
    run_command("ppo", *flags, "--total-timesteps", 160, "--run-dir", "expected")
    run_command("ppo", *flags, "--total-timesteps", 96, "--run-dir", "actual")
    run_command("ppo", "--resume", "actual", "--total-timesteps", 160)
    assert_same_run("expected", "actual")


def test_kept_checkpoints_do_not_change_training_and_survive_resume():
    run_command("a2c", *WALK_FLAGS, "--run-dir", "expected")
    run_command("a2c", *WALK_FLAGS, "--total-timesteps", 60, "--run-dir", "shorter")
    run_until_signal("a2c", [*WALK_FLAGS, "--checkpoint-frequency", 30, "--run-dir", "actual"], 70)
    run_command("a2c", "--resume", "actual")
    assert_same_run("expected", "actual")
    steps = {path.name: torch.load(path)["envs"]["steps"] for path in Path("actual").glob("checkpoint_*")}
    assert steps == {f"checkpoint_{step}.pt": step for step in [40, 60, 100]}  # an update takes 20 steps
    weights = [torch.load(path)["carried"]["agent"] for path in ["actual/checkpoint_60.pt", "shorter/checkpoint.pt"]]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def train_until_killed_in_write(flags, fsync_number):
    """Killed at this call of fsync, with half of a temporary file and half of a CSV row on disk."""
    counter = itertools.count(1)

    def fsync(descriptor):
        if next(counter) == fsync_number:
            for path in Path("actual").glob(".*.partial"):
                os.truncate(path, path.stat().st_size // 2)
            for path in Path("actual").glob("*.csv"):
                with path.open("a") as file:
                    file.write("99,1.")
            os.kill(os.getpid(), signal.SIGKILL)

    os.fsync, run_module.CHECKPOINT_INTERVAL_SECONDS = fsync, 0
    run_command("ppo", *flags)


def train_with_file_size_limit(flags, byte_count):
    run_module.CHECKPOINT_INTERVAL_SECONDS = 0
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, byte_count))
    try:
        run_command("a2c", *flags)
    except UserError as error:
        Path("error.txt").write_text(str(error))


def train_until_killed_on_another_host(error_number):
    remove_flock(pytest.MonkeyPatch(), error_number)
    socket.gethostname = lambda: "another-host"
    Walk.on_step = call_at_step(50, lambda _: os.kill(os.getpid(), signal.SIGKILL))
    run_command("a2c", *WALK_FLAGS, "--run-dir", "actual")


def call_in_directory(directory, function, *args):
    os.chdir(directory)
    function(*args)


def call_in_child_process(function, *args):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["dacrl.common", "torch._dynamo", "torch.utils.tensorboard", "pytest"])
    child = context.Process(target=call_in_directory, args=(Path.cwd(), function, *args))
    child.start()
    child.join()
    return child.exitcode


@pytest.mark.slow
def test_resume_after_kill_9_during_each_kind_of_write():
    flags = get_transfer_flags("ppo")
    run_command("ppo", *flags, "--run-dir", "expected")
    # The writes at start-up, of the first rows, of the checkpoints at the switch, and of the last one.
    for fsync_number in [2, 3, 4, 5, 6, 9, 10, 21, 22, 24, 26, 39]:
        shutil.rmtree("actual", ignore_errors=True)
        exit_code = call_in_child_process(train_until_killed_in_write, [*flags, "--run-dir", "actual"], fsync_number)
        assert exit_code == -signal.SIGKILL
        run_command("ppo", "--resume", "actual")
        assert_same_run("expected", "actual")


@pytest.mark.parametrize(("largest_file", "hidden_size"), [("checkpoint", 48), ("events", 4)])
def test_full_disk_gives_one_message_and_a_resumable_checkpoint(largest_file, hidden_size):
    flags = "--env-id", "toy_envs:Terminates-v0", "--hidden-size", hidden_size, "--total-timesteps", 2400
    run_command("a2c", *flags, "--num-steps", 50, "--run-dir", "expected")
    call_in_child_process(train_with_file_size_limit, [*flags, "--num-steps", 50, "--run-dir", "actual"], 60_000)
    cause, location = Path("error.txt").read_text().splitlines()
    assert "cannot write to actual" in cause
    assert "last good checkpoint" in location
    assert max(Path("actual").iterdir(), key=os.path.getsize).name.startswith(largest_file)
    run_command("a2c", "--resume", "actual")
    assert_same_run("expected", "actual")


def remove_flock(monkeypatch, error_number):
    def flock(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(run_directory, "LEASE_SECONDS", 0.6)


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK])
def test_run_killed_on_another_host_resumes_without_flock(error_number, monkeypatch):
    run_command("a2c", *WALK_FLAGS, "--run-dir", "expected")
    assert call_in_child_process(train_until_killed_on_another_host, error_number) == -signal.SIGKILL
    assert "another-host" in Path("actual/.lock.lease").read_text()
    remove_flock(monkeypatch, error_number)
    run_command("a2c", "--resume", "actual")
    assert_same_run("expected", "actual")


def test_live_run_excludes_a_second_writer_without_flock(monkeypatch):
    run_command("a2c", *WALK_FLAGS, "--run-dir", "r")
    remove_flock(monkeypatch, errno.ENOLCK)
    monkeypatch.setattr(run_directory, "LEASE_SECONDS", 2.0)  # so that a loaded machine renews it in time
    with run_directory.acquire_lock(Path("r/.lock")), ThreadPoolExecutor() as pool:
        error = pool.submit(run_command, "a2c", "--resume", "r").exception()
    assert "another process is writing to r" in str(error)


@pytest.mark.slow
def test_process_locks_its_directory_and_prints_resume_command_on_sigterm():
    flags = ["--env-id", "CartPole-v1", "--num-steps", "5e5", "--run-dir", "my run"]
    script = str(ROOT / "algorithms/ppo.py")
    with subprocess.Popen([sys.executable, script, *flags], stdout=subprocess.PIPE, text=True) as process:
        try:
            while process.poll() is None and not Path("my run/metrics.csv").exists():
                time.sleep(0.05)
            for second_flags in [["--resume", "my run"], flags]:
                with pytest.raises(UserError, match="another process"):
                    run_command("ppo", *second_flags)
        finally:
            process.terminate()
        last_line = process.stdout.read().splitlines()[-1]
    assert process.returncode == 128 + signal.SIGTERM
    assert shlex.split(last_line) == [sys.executable, script, "--resume", "my run"]
    assert torch.load("my run/checkpoint.pt")["iteration"] == 0


def test_sighup_stays_ignored_under_nohup(monkeypatch):
    monkeypatch.setattr(Walk, "on_step", call_at_step(50, lambda _: signal.raise_signal(signal.SIGHUP)))
    handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        run_command("a2c", *WALK_FLAGS, "--run-dir", "r")
    finally:
        signal.signal(signal.SIGHUP, handler)
    assert read_checkpoint_step("r") == 100


@pytest.mark.parametrize(
    ("script", "cause", "corrupt_step"),
    [
        ("a2c", "observation", lambda step: (np.array([0, np.nan]), *step[1:])),
        ("a2c", "observation", lambda step: (np.array([0, np.inf]), 0.0, True, False, {})),
        ("a2c", "reward", lambda step: (step[0], np.inf, *step[2:])),
        *((script, "loss", lambda step: (step[0], 1e30, *step[2:])) for script in SCRIPTS),
    ],
)
def test_divergence_keeps_last_finite_checkpoint(script, cause, corrupt_step, monkeypatch):
    monkeypatch.setattr(run_module, "CHECKPOINT_INTERVAL_SECONDS", 0)
    step = 100 if script == "iopg" else 35  # after the first update
    monkeypatch.setattr(Walk, "on_step", call_at_step(step, corrupt_step))
    flags = *WALK_FLAGS, "--total-timesteps", 300, "--hidden-size", 8, *get_short_rollout_flags(script)
    with pytest.raises(
        DivergenceError, match=f"^the run diverged: .*{cause}.*\nStopped at step .*last good checkpoint"
    ):
        run_command(script, *flags, "--run-dir", "r")
    checkpoint = torch.load("r/checkpoint.pt")
    assert checkpoint["envs"]["steps"] > 0
    assert all(weight.isfinite().all() for weight in checkpoint["carried"]["agent"].values())


def test_exception_in_user_code_keeps_traceback_and_run(monkeypatch):
    monkeypatch.setattr(Walk, "on_step", call_at_step(50, lambda _: Path("missing file").read_text()))
    with pytest.raises(FileNotFoundError):
        run_command("a2c", *WALK_FLAGS, "--run-dir", "actual")
    run_command("a2c", "--resume", "actual")
    run_command("a2c", *WALK_FLAGS, "--run-dir", "expected")
    assert_same_run("expected", "actual")


def test_episode_restarts_if_replay_differs(capsys):
    run_command("a2c", "--env-id", "toy_envs:Unseeded-v0", "--num-envs", 1, "--total-timesteps", 5, "--run-dir", "r")
    run_command("a2c", "--resume", "r", "--total-timesteps", 50)
    assert "did not replay identically, so its episode restarts" in capsys.readouterr().out
    first = next(row for row in read_csv("r/episodes.csv") if int(row["global_step"]) > 5)
    assert int(first["global_step"]) == 5 + int(first["episodic_length"])


def test_edited_script_resumes_with_stored_copy(capsys):
    fork = write_fork("a2c")
    run_command(fork, *WALK_FLAGS, "--run-dir", "expected")
    run_command(fork, *WALK_FLAGS, "--total-timesteps", 40, "--run-dir", "actual")
    edit_file(fork, "policy_loss = -", "policy_loss = ")
    edit_file(fork, "vf_coef", "value_weight")
    run_command(fork, *WALK_FLAGS, "--run-dir", "edited")
    with pytest.raises(SystemExit) as exit_info:
        run_command(fork, "--resume", "actual", "--total-timesteps", 100, "--vf-coef", 1)
    assert not exit_info.value.code
    assert "fork.py has changed" in capsys.readouterr().out
    assert_same_run("expected", "actual")
    assert read_csv("edited/episodes.csv") != read_csv("expected/episodes.csv")


FORK_TYPES = """
import enum, random, numpy as np
Kind = enum.Enum("Kind", "one two")

@dataclass(frozen=True)
class Part:
    my_x: int = 1

Metrics ="""
FORK_FLAGS = """
    sizes: tuple[int, ...] = (1, 2)
    notes: Path = Path("a")
    enabled: bool = True
    optional: bool | None = None
    kind: Kind = Kind.one
    part: Part = Part()
    seed: int"""
FORK_UPDATE = """
            assert args.notes.name == "-b"
            agent.raw_std.data += args.sizes[0] * np.random.rand() * random.random()
            optimizer.param_groups[0]["lr"] = args.learning_rate * np.cos(envs.steps / 200)
            if args.anneal_lr"""


def test_fork_flags_and_global_generators_resume():
    edits = {"\nMetrics =": FORK_TYPES, "\n    seed: int": FORK_FLAGS, "\n            if args.anneal_lr": FORK_UPDATE}
    fork = write_fork("a2c", edits)
    flags = *WALK_FLAGS, "--sizes", 3, 4, 5, "--notes=-b", "--no-enabled", "--optional", True, "--kind", "two"
    run_command(fork, *flags, "--part.my-x", 2, "--run-dir", "expected")
    run_command(fork, *flags, "--part.my-x", 2, "--total-timesteps", 40, "--run-dir", "actual")
    run_command(fork, "--resume", "actual", "--total-timesteps", 100)
    assert_same_run("expected", "actual")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("optimizer=optimizer", "optimizers={'a': optimizer}", "holds .* would not load"),
        ("    seed: int", "    names: frozenset[int] = frozenset([1])\n    seed: int", "do not round-trip.*names"),
        ("\nimport math\n", "\nimport math\nopen(__file__, 'a').write('x = 1')\n", "edited while it was starting"),
    ],
)
def test_fork_that_could_not_resume_is_refused(old, new, message):
    with pytest.raises(UserError, match=message):
        run_command(write_fork("a2c", {old: new}), *WALK_FLAGS, "--run-dir", "r")
    assert not Path("r/episodes.csv").exists()


def test_second_signal_interrupts_task_switch(monkeypatch):
    def block_in_switch(envs):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        pytest.fail("both signals were deferred")

    monkeypatch.setattr(Envs, "switch_task", block_in_switch)
    with pytest.raises(SystemExit, match="130"):
        run_command("a2c", *get_transfer_flags("a2c"), "--run-dir", "r")
    assert read_checkpoint_step("r") == 250


def test_second_signal_does_not_interrupt_last_checkpoint(monkeypatch, capsys):
    """A sweep's runs get SIGINT from the terminal, and then SIGTERM from the sweep."""
    fsync = os.fsync

    def send_signals(_):
        monkeypatch.setattr(os, "fsync", lambda file: signal.raise_signal(signal.SIGTERM) or fsync(file))
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Walk, "on_step", call_at_step(50, send_signals))
    with pytest.raises(SystemExit):
        run_command("a2c", *WALK_FLAGS, "--run-dir", "r")
    assert "Stopped, with a checkpoint" in capsys.readouterr().out


def test_training_works_in_a_thread():
    with ThreadPoolExecutor() as pool:
        pool.submit(run_command, "a2c", *WALK_FLAGS, "--run-dir", "r").result()
    assert read_csv("r/metrics.csv")[-1]["global_step"] == "100"


@pytest.mark.parametrize("goal", [(9, 9), {0: 9, 1: 9}, range(9, 11)])
def test_env_kwargs_that_json_would_change_are_refused(goal):
    script = import_script("a2c")
    with pytest.raises(UserError, match="env_kwargs must hold JSON values"):
        script.train(script.Args(env_id="FourRooms-v0", env_kwargs={"goal": goal}, total_timesteps=1))
