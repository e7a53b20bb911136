"""Sweeps on this machine. tests/test_slurm.py covers Slurm."""

import builtins
import contextlib
import errno
import fcntl
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import ROOT, assert_same_run, edit_file, import_script, replace_checked, run_command, write_fork
from sweep_support import STOP_HANDLER, STUB_ARGV, read_calls, sweep_stub, wait_until, write_stub

from dacrl.benchmarks import sweep
from dacrl.benchmarks.experiments import canonical_digests, local_executor, outdated_runs, snapshot
from dacrl.benchmarks.experiments.job import SweepJob
from dacrl.benchmarks.experiments.local_executor import LocalExecutor
from dacrl.benchmarks.experiments.monitor import format_progress, monitor_jobs
from dacrl.benchmarks.experiments.suites import TASKS
from dacrl.benchmarks.sweep import run_sweep
from dacrl.common import run_directory
from dacrl.common.config import parse_command_line
from dacrl.common.errors import UserError
from dacrl.common.provenance import COMMON_DIGEST, get_git_commit

SHORT_ROLLOUTS = ["--num-steps=64", "--num-minibatches=2", "--update-epochs=1"]
LEGACY_RUN = ROOT / "tests/stored_runs/2086f25/two_critics"


@pytest.fixture(autouse=True)
def short_poll_intervals(monkeypatch):
    monkeypatch.setattr(LocalExecutor, "poll_seconds", 0.01)
    monkeypatch.setattr(local_executor, "RETRY_SECONDS", 0.01)


def list_jobs(*argv):
    """The unfinished jobs of this sweep. Its snapshot is written, but nothing runs."""
    jobs = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sweep, "run_jobs", lambda unfinished_jobs, *_: jobs.extend(unfinished_jobs))
        run_sweep(list(argv))
    return jobs


def list_names(command):
    return [job.name for job in list_jobs(*shlex.split(command))]


def add_equivalent_digest(monkeypatch, name, digest):
    groups = canonical_digests.read_digest_groups()
    monkeypatch.setitem(groups, name, [*groups[name], digest])


def record_attempts(monkeypatch):
    """The result of each call of try_run."""
    results, try_run = [], SweepJob.try_run

    def record_attempt(job, stop_event):
        results.append(result := try_run(job, stop_event))
        return result

    monkeypatch.setattr(SweepJob, "try_run", record_attempt)
    return results


# The grid


@pytest.mark.parametrize(
    ("suite", "runs_per_seed"),
    [("single", 7 * 4), ("transfer", 6 * 6), ("options", 3), ("tuned-single", 2 * 4), ("tuned-transfer", 2 * 6)],
)
def test_dry_run_lists_suite_in_seed_order(suite, runs_per_seed, capsys):
    run_sweep([suite, "--dry-run"])
    seeds = re.findall(r"(?m)^new .*, seed (\d+)$", capsys.readouterr().out)
    assert seeds == [str(seed) for seed in range(1, 11) for _ in range(runs_per_seed)]
    assert not list(Path().iterdir())


def test_four_rooms_suite_has_its_own_seeds_and_steps():
    jobs = list_jobs("four-rooms")
    assert [job.name.rpartition(" ")[2] for job in jobs] == [str(seed) for seed in range(1, 31) for _ in range(12)]
    assert all("--total-timesteps=50000" in job.flags for job in jobs)


def test_script_runs_once_without_unsupported_flag():
    methods = ["ppo", "dac_ppo num_options=2", "dac_ppo", "dac_ppo num_options=8"]
    assert list_names("options --scripts ppo dac_ppo --seeds 1") == [f"{x} on Walker2, seed 1" for x in methods]


def test_transfer_suite_flags():
    write_stub()
    run_sweep(["transfer", "--scripts", "fork.py", "--tasks", "Walker1", "--seeds", "3", "--", "--compile"])
    assert set(read_calls()[0]["argv"][:-2]) == {
        "--env-id=dm_control/walker-squat",
        "--transfer-env-id=dm_control/walker-stand",
        "--activation=relu",
        "--total-timesteps=2000000",
        "--seed=3",
        "--compile",
    }


def test_tuned_name_lists_changes_to_recipe():
    assert list_names("tuned-single --tasks Swimmer Ant-v5 --seeds 1 --vary num-options=4,8") == [
        f"{method} on {task}, seed 1"
        for task in ["Swimmer", "Ant-v5"]
        for method in ["dac_ppo tuned", "dac_ppo tuned num_options=8", "ppo tuned"]
    ]


def test_user_flag_overrides_recipe():
    [job] = list_jobs(*shlex.split("tuned-single --scripts ppo --tasks Swimmer --seeds 1 -- --num-envs 2"))
    args = parse_command_line(import_script("ppo").Args, job.flags)
    assert (args.num_envs, args.num_steps, args.gamma) == (2, 256, 0.999)
    assert job.name.startswith("ppo activation=relu anneal_lr=True ")


@pytest.mark.parametrize(("suite", "task"), [("tuned-single", "Walker2d"), ("tuned-transfer", "Fish")])
def test_documented_tuned_command_matches_suite(suite, task):
    page = replace_checked((ROOT / "docs/results.md").read_text("utf-8"), "\\\n", "")
    [command] = re.findall(rf"dac_ppo.py (--env-id {TASKS[task].env_id} .*)", page)
    [job] = list_jobs(suite, "--scripts", "dac_ppo", "--tasks", task, "--seeds", "1")
    args_class = import_script("dac_ppo").Args
    assert parse_command_line(args_class, job.flags) == parse_command_line(args_class, command.split())


def test_each_combination_has_own_directory():
    write_stub()
    calls = sweep_stub("--vary", "rate=0.1,0.2", "fast=true,false")
    assert [call["argv"][2:5] for call in calls] == [
        [f"--seed={seed}", f"--rate={rate}", fast]
        for seed in [1, 2]
        for rate in [0.1, 0.2]
        for fast in ["--fast", "--no-fast"]
    ]
    assert len({call["argv"][-1] for call in calls}) == 8


def test_only_identity_changes_start_new_runs():
    write_stub()
    assert len(sweep_stub()) == 2
    assert not sweep_stub()
    assert not sweep_stub("--", "--compile", "--rate", "1e-3", "--no-fast")
    write_stub("# a comment")
    assert not sweep_stub()
    assert len(sweep_stub("--seeds", "1", "2", "3")) == 1
    assert len(sweep_stub("--steps", "5")) == 2
    write_stub("x = 1")
    assert [call["argv"][-2] for call in sweep_stub()] == ["--run-dir"] * 2


def test_env_kwargs_and_wrappers_define_task():
    def get_job(flags):
        [job] = list_jobs(*shlex.split(f"--scripts ppo --tasks A-v0 --seeds 1 -- {flags}"))
        return job

    job = get_job("""--env-kwargs '{"b": false, "a": [1, 2]}' --env-wrappers a:B c:D --no-norm-obs""")
    args = parse_command_line(import_script("ppo").Args, job.flags)
    assert (args.env_kwargs, args.env_wrappers, args.norm_obs) == ({"a": [1, 2], "b": False}, ("a:B", "c:D"), False)
    assert job.name == "ppo norm_obs=False on A-v0 a=[1, 2] b=False +B +D, seed 1"

    # Some of these have equal slugs.
    distinct = ["", "--no-norm-obs", "--env-wrappers a:B", "--env-wrappers c:B", "--env-wrappers a:B c:B"]
    distinct += ["""--env-kwargs '{"a": 1}'""", """--env-kwargs '{"a": "1"}'"""]
    assert len({get_job(flags).relative_path for flags in distinct}) == len(distinct)
    job = get_job("--env-kwargs {} --env-wrappers --norm-obs --checkpoint-frequency 1e3")
    assert job.relative_path == get_job("").relative_path
    assert parse_command_line(import_script("ppo").Args, job.flags).checkpoint_frequency == 1000


def test_vary_env_kwargs():
    axes = """'env-kwargs={},{"a": 1, "b": 2},{"b": 2, "a": 1}' env-wrappers=m:A,m:B"""
    assert list_names(f"--scripts ppo --tasks A-v0 --seeds 1 --vary {axes}") == [
        f"ppo on A-v0 {suffix}, seed 1" for suffix in ["+A", "+B", "a=1 b=2 +A", "a=1 b=2 +B"]
    ]


def test_names_and_flags_are_not_interpreted():
    text, script = "../../a b; $(touch injected) `touch injected` '\"", "a $(touch injected).py"
    write_stub(path=script)
    [call] = sweep_stub("--scripts", script, "--seeds", "1", "--tasks", text, "--", "--note", text)
    assert {f"--env-id={text}", f"--note={text}"} < set(call["argv"])
    assert Path(call["argv"][-1]).resolve().parents[2] == Path("runs/sweep").resolve()
    assert not Path("injected").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "nothing to run"),
        ("singel", "no suite singel. Choose from: single, transfer"),
        ("single --scripts dacppo", "no script dacppo.*dac_ppo"),
        ("single --tasks a,b,c", "is not a task"),
        ("single --workers 0", "--workers is 0, but must be at least 1"),
        ("single --vary gamma", "lacks a value"),
        ("single --vary seed=1,2", "Use its --seeds"),
        ("single --vary compile=true,false", "differ only in --compile are the same run"),
        ("single --vary env-kwargs={a:1}", "not a comma-separated list of JSON objects"),
        ("single -- --env-kwargs [1]", "must be a JSON object"),
        ("single --scripts ppo fork.py -- --env-wrappers a:B", "--env-wrappers is not a flag of fork"),
        ("tuned-single --scripts dac_ppo dac_a2c", "Omit dac_a2c, which lacks --num-minibatches"),
        ("single -- --gama 0.9", "--gama is not a flag"),
        ("single -- gamma", "gamma is not a flag"),
        ("single --sbatch time=5", "Add --slurm"),
        ("options --slurm", "pip install submitit"),
    ],
)
def test_invalid_arguments(command, message, monkeypatch):
    write_stub()
    monkeypatch.setitem(sys.modules, "submitit", None)
    monkeypatch.delitem(sys.modules, "dacrl.benchmarks.experiments.slurm_executor", raising=False)
    with pytest.raises(UserError, match=message):
        run_sweep(command.split())


@pytest.mark.slow
def test_help_with_cp1252_output():
    command = [sys.executable, ROOT / "benchmarks/sweep.py", "--help"]
    result = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True, check=True)
    assert b"tuned-transfer" in result.stdout


# Sweeps of format 1


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("single --tasks Hopper", "Hopper/dac_ppo-c5c27b73/seed1"),
        ("single --tasks Cheetah --vary num-options=8", "Cheetah/dac_ppo_num_options=8-d5c91ffd/seed1"),
        (
            "single --tasks A-v0,B-v0 --steps 1000 -- --transfer-step 300 --anneal-lr --compile",
            "A-v0_to_B-v0/dac_ppo_anneal_lr=True_total_timesteps=1000-e5dbc80f/seed1",
        ),
        ("tuned-single --tasks Swimmer", "Swimmer/dac_ppo_tuned-d81324f3/seed1"),
    ],
)
def test_directory_names_match_format_1(command, expected, monkeypatch):
    """`expected` was written by commit 2086f25."""
    add_equivalent_digest(monkeypatch, "dac_ppo", snapshot.load_script("dac_ppo").info.code)
    suite, *flags = command.split()
    [job] = list_jobs(suite, "--scripts", "dac_ppo", "--seeds", "1", *flags)
    assert job.relative_path == expected


def test_resume_omits_flags_that_initial_script_lacks(monkeypatch):
    write_stub("sys.exit('--resume' not in sys.argv)")
    with pytest.raises(UserError, match="2 of 2 runs failed"):
        sweep_stub()
    initial_digest = snapshot.load_script("fork.py").info.code
    edit_file("fork.py", "class Args:", "class Args(RunArgs):")
    digests = [initial_digest, snapshot.load_script("fork.py").info.code]
    monkeypatch.setitem(canonical_digests.read_digest_groups(), "fork", digests)
    calls = sweep_stub("--", "--checkpoint-frequency", "5", "--compile")
    assert [call["argv"][2:-1] for call in calls] == [[f"--seed={seed}", "--compile", "--resume"] for seed in [1, 2]]


# Snapshots and code changes


def test_edits_do_not_affect_started_sweep(monkeypatch, tmp_path):
    monkeypatch.setattr(snapshot, "ROOT", tmp_path)
    Path("common").mkdir()
    Path("common/envs.py").write_text("old")
    setup = "value = (Path(__file__).parents[1] / 'dacrl/common/envs.py').read_text()"
    body = "Path('fork.py').write_text('1/0'); Path('common/envs.py').write_text('new')\n"
    body += "sys.exit('--seed=2' in sys.argv and '--resume' not in sys.argv)"
    write_stub(body, setup)
    with pytest.raises(UserError, match="1 of 2"):
        sweep_stub()
    assert [call["value"] for call in read_calls()] == ["old", "old"]
    write_stub(body, setup)
    assert [call["value"] for call in sweep_stub("--seeds", "2", "3")] == ["old", "new"]


def test_modules_beside_script_are_copied_and_define_method():
    for directory in ["project/common", "project/namespace", "project/json"]:
        Path(directory).mkdir(parents=True)
    Path("project/common/__init__.py").write_text("from namespace.constants import SIZE")
    Path("project/common/data.txt").write_text("data")
    Path("project/namespace/constants.py").write_text("SIZE = 1")
    Path("project/json/notes.py").write_text("x = 1")  # the standard library's package has priority
    setup = "sys.path.insert(0, str(Path(__file__).parents[1]))\nimport dacrl, common\n"
    setup += "value = [common.SIZE, Path(common.__file__).with_name('data.txt').read_text()]"
    write_stub(setup=setup, path="project/fork.py")

    def sweep_project():
        return [call["value"] for call in sweep_stub("--scripts", "project/fork.py", "--seeds", "1")]

    assert sweep_project() == [[1, "data"]]
    Path("project/namespace/constants.py").write_text("SIZE = 1  # a comment")
    Path("project/json/notes.py").write_text("x = 2")
    assert sweep_project() == []
    Path("project/namespace/constants.py").write_text("SIZE = 2")
    assert sweep_project() == [[2, "data"]]


@pytest.mark.slow
def test_legacy_fork_sweeps():
    shutil.copy(LEGACY_RUN / "script.py", "legacy.py")
    run_sweep(["--scripts", "legacy.py", "--tasks", "CartPole-v1", "--seeds", "1", "--steps=64", "--", *SHORT_ROLLOUTS])
    [config_path] = Path("runs/sweep").glob("*/*/seed1/config.json")
    assert json.loads(config_path.read_text())["segments"][0]["digests"]["dacrl"] == COMMON_DIGEST


@pytest.mark.slow
def test_code_changes_are_reported(monkeypatch, capsys):
    Path("own_project").mkdir()
    Path("own_project/__init__.py").touch()
    Path("own_project/constants.py").write_text("SIZE = 1")
    registration = "import gymnasium\ngymnasium.register('Own-v0', 'own_cartpole:OwnEnv')"
    Path("own_project/tasks.py").write_text(registration)
    Path("own_cartpole.py").write_text(
        "from gymnasium.envs import classic_control as c\nclass OwnEnv(c.CartPoleEnv): x = 1"
    )
    write_fork("ppo", {"import sys\n": "import sys\nfrom own_project.constants import SIZE\n"})
    argv = ["--scripts", "fork.py", "--tasks", "own_project.tasks:Own-v0", "--seeds", "1", "--steps", "64"]
    run_sweep([*argv, "--", *SHORT_ROLLOUTS])

    def get_report():
        capsys.readouterr()
        sys.modules.pop("own_cartpole", None)  # as in a new process
        run_sweep([*argv, "--dry-run", "--", *SHORT_ROLLOUTS])
        return capsys.readouterr().out.partition("seed 1")[2].splitlines()

    def get_expected_report(names):
        summary = f"1 of them trained with another or an unrecorded version of {names}. "
        summary += "To repeat them with the current code, use another --out"
        return [f" (other version of {names})", unchanged[1], summary]

    unchanged = ["", "1 runs of 64 steps in runs/sweep: 1 already finished"]
    assert get_report() == unchanged
    edit_file("own_cartpole.py", "x = 1", "x = 1  # a comment")
    assert get_report() == unchanged
    edit_file("own_cartpole.py", "x = 1", "x = 22")
    assert get_report() == get_expected_report("own_cartpole")
    edit_file("own_cartpole.py", "x = 22", "x = 1")
    monkeypatch.setattr(outdated_runs, "COMMON_DIGEST", "edited")
    assert get_report() == get_expected_report("common/")
    add_equivalent_digest(monkeypatch, "dacrl", COMMON_DIGEST)
    add_equivalent_digest(monkeypatch, "dacrl", "edited")
    assert get_report() == unchanged
    monkeypatch.setattr(outdated_runs, "get_library_versions", lambda: {"mujoco": "99"})
    assert get_report() == get_expected_report("mujoco")


# Execution


def test_failed_run_is_listed_and_resumed(capsys):
    write_stub("if '--seed=1' in sys.argv and '--resume' not in sys.argv: sys.exit('error: it diverged\\nmore')")
    with pytest.raises(UserError, match="1 of 2 runs failed"):
        sweep_stub()
    assert "fork on A-v0, seed 1: error: it diverged" in capsys.readouterr().err
    first_call, _ = read_calls()
    assert [call["argv"][-2:] for call in sweep_stub()] == [["--resume", first_call["argv"][-1]]]


def test_worker_count_limits_concurrency():
    write_stub("wait_for_file('never')", STOP_HANDLER)
    jobs = list_jobs(*STUB_ARGV, "--seeds", "1", "2", "3")
    executor = LocalExecutor(jobs, worker_count=2)
    wait_until(lambda: len(read_calls()) >= 2)
    assert executor.get_running_jobs() == jobs[:2]
    executor.stop()
    assert [(job.run_directory / "checkpoint.pt").exists() for job in jobs] == [True, True, False]


@pytest.mark.skipif(sys.platform != "linux", reason="affinity and cgroups are Linux features")
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
    ],
)
def test_default_worker_count_respects_affinity_and_quota(files, expected, monkeypatch):
    Path("cgroup/cpu").mkdir(parents=True)
    for name, text in files.items():
        Path("cgroup", name).write_text(text)

    def redirect_cgroup_paths(function):
        return lambda path, *args, **kwargs: function(str(path).removeprefix("/sys/fs/"), *args, **kwargs)

    worker_counts = []
    with monkeypatch.context() as patch:
        patch.setattr(os, "cpu_count", lambda: 64)
        patch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
        patch.setattr(os.path, "exists", redirect_cgroup_paths(os.path.exists))
        patch.setattr(builtins, "open", redirect_cgroup_paths(open))
        patch.setattr(local_executor, "ThreadPoolExecutor", worker_counts.append)
        LocalExecutor([], worker_count=None)
    assert worker_counts == [expected]


def test_remaining_time_excludes_earlier_steps():
    assert format_progress(600, total_steps=1000, new_steps=100, elapsed_seconds=30) == "60% of the steps, 02:00 left"


@pytest.mark.parametrize("flock_errno", [None, errno.ENOSYS, errno.ENOLCK])
def test_concurrent_sweeps_train_each_run_once(flock_errno, monkeypatch, capsys):
    def fail_flock(*_):
        raise OSError(flock_errno, os.strerror(flock_errno))

    if flock_errno:
        monkeypatch.setattr(fcntl, "flock", fail_flock)
        monkeypatch.setattr(run_directory, "LEASE_SECONDS", 1.0)
    attempts = record_attempts(monkeypatch)
    write_stub("wait_for_file('release')")
    jobs = list_jobs(*STUB_ARGV)
    executors = [LocalExecutor(jobs, worker_count=2) for _ in range(2)]
    with ThreadPoolExecutor() as threads:
        monitors = [threads.submit(monitor_jobs, executor, jobs, 10, []) for executor in executors]
        wait_until(lambda: False in attempts or len(read_calls()) > 2)
        Path("release").touch()
    assert [monitor.result() for monitor in monitors] == [None, None]
    outcomes = re.findall(r"(\w+): fork on A-v0, seed (\d)", capsys.readouterr().err)
    assert sorted(outcomes) == [("Finished", seed) for seed in "1122"]
    assert len(read_calls()) == 2


def test_sweep_waits_for_script_of_killed_sweep(monkeypatch):
    write_stub()
    [job] = list_jobs(*STUB_ARGV, "--seeds", "1")
    job.try_run(threading.Event())
    (job.run_directory / ".finished").unlink()  # the killed sweep would have written it
    attempts = record_attempts(monkeypatch)
    with run_directory.acquire_lock(job.run_directory / ".lock"):  # as its script does
        executor = LocalExecutor([job], worker_count=1)
        assert wait_until(lambda: attempts) == [False]
    monitor_jobs(executor, [job], 10, [])
    assert [call["argv"][-2] for call in read_calls()] == ["--run-dir", "--resume"]
    assert job.is_finished()


@pytest.mark.parametrize("is_locked", [True, False])
def test_run_is_retried_if_another_script_started_first(is_locked):
    """The script of a killed sweep may still be importing torch, and hold no lock, when the next sweep starts."""
    flags = ["--env-id=CartPole-v1", "--total-timesteps=64", "--run-dir=run", *SHORT_ROLLOUTS]
    Path("run").mkdir()
    Path("run/config.json").touch()
    lock = run_directory.acquire_lock(Path("run/.lock")) if is_locked else contextlib.nullcontext()
    with lock, pytest.raises(UserError) as conflict:
        run_command("ppo", *flags)
    write_stub(f"if '--resume' not in sys.argv: sys.exit({f'error: {conflict.value}'!r})")
    assert [call["argv"][-2] for call in sweep_stub("--seeds", "1")] == ["--run-dir", "--resume"]


@contextlib.contextmanager
def set_sighup_handler(handler):
    previous_handler = signal.signal(signal.SIGHUP, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, previous_handler)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM])
def test_signal_stops_runs_with_checkpoints(number):
    write_stub(f"os.kill(os.getppid(), {int(number)}); wait_for_file('never')", STOP_HANDLER)
    with set_sighup_handler(lambda *_: pytest.fail("unhandled SIGHUP")), pytest.raises(SystemExit) as stop:
        sweep_stub()
    assert stop.value.code == 128 + number
    assert [path.parent.name for path in Path("runs/sweep").glob("*/*/*/checkpoint.pt")] == ["seed1"]


def test_sighup_is_ignored_under_nohup():
    write_stub("os.kill(os.getppid(), signal.SIGHUP); os.kill(os.getpid(), signal.SIGHUP)")
    with set_sighup_handler(signal.SIG_IGN):
        assert len(sweep_stub()) == 2


@pytest.mark.slow
def test_resume_after_ctrl_c_matches_uninterrupted_run(capsys):
    """With a real script, copied into a project that has its own `common`."""
    Path("common").mkdir()
    Path("common/__init__.py").write_text(
        "import os, time\ndef send_sigint(): os.kill(os.getppid(), 2); time.sleep(600)"
    )
    interrupt = "            if envs.steps == 192 and not args.resume: import common; common.send_sigint()\n"
    write_fork("ppo", {"            if args.anneal_lr:": interrupt + "            if args.anneal_lr:"})
    flags = [*SHORT_ROLLOUTS, "--env-kwargs", '{"is_slippery": false}', "--no-norm-obs"]
    flags += ["--env-wrappers", "gymnasium.wrappers:TimeAwareObservation", "gymnasium.wrappers:FlattenObservation"]
    argv = ["--scripts", "fork.py", "--tasks", "FrozenLake-v1", "--seeds", "4", "--steps", "512", "--", *flags]
    with pytest.raises(SystemExit) as stop:
        run_sweep(argv)
    assert stop.value.code == 128 + signal.SIGINT
    assert shlex.join(argv) in capsys.readouterr().out.partition("To continue:")[2]
    [directory] = Path("runs/sweep").glob("*/*/seed4")
    assert "Stopped, with a checkpoint" in (directory / "log.txt").read_text()

    shutil.move("runs/sweep", "moved")
    run_sweep(["--out", "moved", *argv])
    [directory] = Path("moved").glob("*/*/seed4")
    run_command("ppo", "--env-id=FrozenLake-v1", "--seed=4", "--total-timesteps=512", "--run-dir=expected", *flags)
    assert_same_run("expected", directory)
    assert bool(json.loads((directory / "sweep.json").read_text())["git_commit"]) == bool(get_git_commit())
