"""Invalid input gets one or two lines with the cause and the fix, and changes nothing on disk."""

import contextlib
import dataclasses
import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT, SCRIPTS, edit_file, import_script, read_csv, run_command, write_fork

from dacrl.common import UserError
from dacrl.common.config import RunConfig, format_flag

WALK_FLAGS = "--env-id toy_envs:Walk-v0 --total-timesteps 40"


def read_all_files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*") if path.name != ".lock"}


@contextlib.contextmanager
def expect_refusal(message):
    files = read_all_files()
    with pytest.raises(UserError, match=message) as error:
        yield
    assert len(str(error.value).splitlines()) <= 2
    assert read_all_files() == files


def assert_refused(script, command, message):
    with expect_refusal(message):
        run_command(script, *shlex.split(command))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--env-id HalfCheeta-v5", "Did you mean.*HalfCheetah"),
        ("--env-id halfcheetah-v5", "Did you mean.*HalfCheetah"),
        ("--env-id HalfCheetah-v2", "Use HalfCheetah-v5"),
        ("--env-id Hopper-v3", "Use Hopper-v5"),
        ("--env-id Pendulum-v0", "use `Pendulum-v1`"),
        ("--env-id PointMaze_UMaze-v3", "needs a `module:` prefix"),
        ("--env-id cheetah-run", "written dm_control/cheetah-run"),
        ("--env-id=", "Malformed environment ID"),
        ("--env-id ./tasks:Env-v0", "module './tasks'"),
        ("--env-id a:b:c", "module 'a:b'"),
        ("--env-id no_such.module:Env-v0", "module 'no_such.module'"),
        ("--env-id toy_envs.py:Walk-v0", "module 'toy_envs.py'"),
        ("--env-id toy_envs:Wakl-v0", "Did you mean.*Walk"),
        ("--env-id toy_envs:Sequence-v0", "no fixed size"),
        ("--env-id toy_envs:DictActions-v0", "Dict actions.*TransformAction"),
        ("--env-id toy_envs:ManyCombinations-v0", "18,446,744,073,709,551,616 combinations.*limit is 4,096"),
        ("--env-id toy_envs:Unbounded-v0", "unbounded.*TransformAction"),
        ("--env-kwargs '{slippery: false}'", "--env-kwargs.*double quotes"),
        ("--env-kwargs [1]", "--env-kwargs.*not a JSON object"),
        ("""--env-id FrozenLake-v1 --env-kwargs '{"slipery": false}'""", "--env-kwargs.*slipery"),
        ("--env-wrappers ClipAction", "no wrapper 'ClipAction'. Write module:Class"),
        ("--env-wrappers gymnasium.wrappers:Clip", "no wrapper 'gymnasium.wrappers:Clip'"),
        ("--env-wrappers no_such:Wrapper", "module 'no_such'"),
        ("--transfer-env-id Hopper-v5", r"differ in their observation_space.*\(17,\).*\(11,\)"),
        ("--env-id toy_envs:Walk-v0 --transfer-env-id toy_envs:WalkDiscrete-v0", "differ in their action_space"),
        ("--transfer-env-id Hoper-v5", "Did you mean.*Hopper"),
        ("--transfer-step 5", "Add --transfer-env-id"),
        ("--transfer-env-id HalfCheetah-v5 --transfer-step 3e6", "no rollout for the second task"),
        ("--transfer-env-id HalfCheetah-v5 --total-timesteps 2000", "no rollout for the second task"),
        ("--checkpoint-frequency 0", "--checkpoint-frequency is 0"),
        ("--gamma 1.5", "--gamma is 1.5, but must be from 0 to 1"),
        ("--init-raw-std -200", "--init-raw-std is -200.0, but must be from -20 to 20"),
        ("--learning-rate nan", "--learning-rate is nan"),
        ("--deliberation-cost -0.1", "--deliberation-cost is -0.1"),
        ("--num-options 0", "--num-options is 0"),
        ("--clip-coef 1e39", "--clip-coef is 1e"),
        ("--seed -1", "--seed is -1"),
        ("--total-timesteps 0", "at least 1"),
        ("--total-timesteps 2.5", "--total-timesteps.*not an integer"),
        ("--total-timesteps inf", "--total-timesteps.*not an integer"),
        ("--schedule sometimes", "sometimes.*alternate"),
        ("--num-option 3", "--num-option.*--num-options"),
        ("--num-steps 16", "--num-minibatches is 32, but must be from 1 to 16"),
        ("--num-steps 1e9", "256 GB.*--num-steps"),
        ("--num-envs 4096 --num-steps 1e6", "256 GB.*--num-steps"),
        ("--num-options 256 --hidden-size 4096", "256 GB.*--hidden-size"),
        ("--device cuda:99", "Choose from: cpu"),
        ("--resume nowhere", "nowhere has no config.json"),
        ("--init-from nowhere", "nowhere has no config.json"),
    ],
)
def test_invalid_setting_is_refused(command, message):
    assert_refused("dac_ppo", command, message)


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_flag_is_used_and_every_number_has_a_range(script):
    source = (ROOT / "algorithms" / f"{script}.py").read_text()
    used_by_common = {field.name for field in dataclasses.fields(RunConfig)}
    module = import_script(script)
    for name, default in vars(module.Args()).items():
        assert name in used_by_common or re.search(rf"args\.{name}\b", source)
        if type(default) in (int, float):
            flag, value = format_flag(name), -21 if name == "init_raw_std" else -1  # only that flag may be negative
            # One step, so that an accepted value fails the test instead of training for 2M steps.
            if script == "dac_ppo":  # the parser is in common/, so one script covers the command line
                assert_refused(script, f"--total-timesteps 1 {flag} {value}", f"{flag} is {value}")
            else:
                with expect_refusal(f"{flag} is {value}"):
                    module.train(module.Args(**{"total_timesteps": 1, name: value}))


def test_fork_may_reuse_a_flag_name_and_delete_flags():
    fork = write_fork("a2c", {"    seed: int": "    epsilon: float = 0.1\n    seed: int"})
    lines = fork.read_text().splitlines(keepends=True)
    kept_lines = [line for line in lines if not line.startswith(("    norm_reward:", "    norm_obs:"))]
    assert len(kept_lines) == len(lines) - 2
    fork.write_text("".join(kept_lines))
    run_command(fork, *WALK_FLAGS.split(), "--epsilon", 5, "--run-dir", "r")
    run_command(fork, "--resume", "r", "--total-timesteps", 60)
    assert read_csv("r/metrics.csv")[-1]["global_step"] == "60"
    assert json.loads(Path("r/config.json").read_text())["args"]["epsilon"] == 5


def test_missing_dependency_is_named(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda x: None if x in ["dm_control", "wandb"] else find_spec(x))
    monkeypatch.setitem(sys.modules, "Box2D", None)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert_refused("ppo", "--env-id dm_control/cheetah-run", "pip install --no-deps dm_control")
    assert_refused("ppo", "--env-id LunarLander-v3", "Box2D is not installed")
    assert_refused("ppo", f"{WALK_FLAGS} --track", "pip install wandb")
    assert_refused("ppo", f"{WALK_FLAGS} --compile", r"needs a C\+\+ compiler")
    monkeypatch.setenv("CXX", "false")
    assert_refused("ppo", f"{WALK_FLAGS} --compile", "false does not run")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.0"))
    assert_refused("ppo", f"{WALK_FLAGS} --compile", "needs torch 2.13")


def test_iopg_option_limit():
    assert_refused("iopg", "--num-options 33", "--num-options is 33, but must be from 1 to 32")


def test_misspelled_dm_control_task_gets_suggestion():
    pytest.importorskip("dm_control")
    assert_refused("ppo", "--env-id dm_control/cheetah-backwards", "Did you mean.*cheetah-backward")


def test_error_in_user_module_keeps_its_traceback():
    Path("broken_tasks.py").write_text("import not_installed")
    with pytest.raises(ModuleNotFoundError, match="not_installed"):
        run_command("ppo", "--env-id", "broken_tasks:Env-v0")


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    run_command("dac_a2c", *WALK_FLAGS.split(), "--total-timesteps", 100, "--run-dir", directory)
    return directory


@pytest.mark.parametrize(
    ("script", "command", "message"),
    [
        ("dac_a2c", f"{WALK_FLAGS} --run-dir r", "already holds"),
        ("dac_a2c", f"{WALK_FLAGS} --run-dir r/config.json/x", "cannot write"),
        ("dac_a2c", "--resume r --gamma 0.5", "--gamma=0.5: config.json has gamma=0.99"),
        ("dac_a2c", "--resume r --env-id CartPole-v1", "cannot resume with --env-id=CartPole-v1"),
        ("dac_a2c", """--resume r --env-kwargs '{"sign": 2}'""", "cannot resume with --env-kwargs"),
        ("dac_a2c", "--resume r --num-envs 2", "cannot resume with --num-envs=2"),
        ("dac_a2c", "--resume r --total-timesteps 50", "--total-timesteps=50: the checkpoint is at step 100"),
        ("dac_a2c", "--resume r --run-dir elsewhere", "cannot resume r into --run-dir=elsewhere"),
        ("dac_a2c", "--resume r --init-from r", "cannot resume with --init-from=r"),
        ("oc", "--resume r", "a run of dac_a2c.py"),
        ("ahp_ppo", f"{WALK_FLAGS} --init-from r", r"critic.w3 has shape \(4, 64\) in the checkpoint and \(5, 64\)"),
        ("dac_a2c", f"{WALK_FLAGS} --init-from r --activation relu", "has activation=tanh. Give --activation"),
        ("dac_a2c", f"{WALK_FLAGS} --init-from r --no-norm-obs", "has norm_obs=True"),
        (
            "dac_a2c",
            f"{WALK_FLAGS} --init-from r --num-options 2",
            r"master.w3 has shape \(4, 64\) in the checkpoint and \(2, 64\)",
        ),
        ("dac_a2c", "--env-id CartPole-v1 --init-from r", "2 inputs and 2 Box actions.*4 inputs and 2 Discrete"),
    ],
)
def test_existing_run_is_not_modified(finished_run, script, command, message):
    shutil.copytree(finished_run, "r")
    assert_refused(script, command, message)


def flip_weight_bit(path):
    data = bytearray(path.read_bytes())
    data[data.index(torch.load(path)["carried"]["agent"]["critic.w2"].numpy().tobytes()) + 9] ^= 1
    path.write_bytes(data)


def copy_other_checkpoint(path):
    run_command("a2c", *WALK_FLAGS.split(), "--run-dir", "other")
    shutil.copy("other/checkpoint.pt", path)


@pytest.mark.parametrize(
    ("filename", "corrupt_file", "message"),
    [
        ("checkpoint.pt", lambda path: os.truncate(path, 5000), "corrupt"),
        ("checkpoint.pt", lambda path: os.truncate(path, 0), "corrupt"),
        ("checkpoint.pt", flip_weight_bit, "corrupt"),
        ("checkpoint.pt", lambda path: torch.save([1], path), "not a checkpoint"),
        ("checkpoint.pt", lambda path: torch.save(torch.nn.Linear(1, 1), path), "not a checkpoint"),
        ("checkpoint.pt", copy_other_checkpoint, "another run, of a2c.py"),
        ("checkpoint.pt", Path.unlink, "missing"),
        ("script.py", Path.unlink, "script.py is missing"),
        ("config.json", lambda path: os.truncate(path, 50), "config.json is corrupt"),
        ("config.json", lambda path: path.write_text("[]"), "config.json is corrupt"),
        ("config.json", lambda path: edit_file(path, '"format_version": 2', '"format_version": 99'), "format 99"),
        ("episodes.csv", Path.unlink, "episodes.csv lacks rows or columns"),
        ("metrics.csv", lambda path: edit_file(path, ",", ";"), "metrics.csv lacks rows or columns"),
    ],
)
def test_corrupt_run_directory_is_refused(finished_run, filename, corrupt_file, message):
    shutil.copytree(finished_run, "r")
    corrupt_file(Path("r", filename))
    assert_refused("dac_a2c", "--resume r --total-timesteps 200", message)
    if filename == "checkpoint.pt":
        assert_refused("dac_a2c", f"{WALK_FLAGS} --init-from r", message)


@pytest.mark.slow
def test_command_line_prints_one_line_and_exits_with_status_1():
    """Through a stored script of format 1, which is the longest path from an error to the console."""
    shutil.copytree(ROOT / "tests/stored_runs/2086f25/oc", "r")
    command = [sys.executable, ROOT / "algorithms/oc.py", "--resume", "r", "--gamma", "0.5"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 1
    [line] = process.stderr.splitlines()
    assert line.startswith("error: cannot resume with --gamma=0.5")
