"""Sweeps on a mock of Slurm's commands. tests/slurm_check.py uses a real Slurm."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from sweep_support import STOP_HANDLER, read_calls, sweep_stub, wait_until, write_stub

from dacrl.benchmarks import sweep
from dacrl.benchmarks.experiments.slurm_executor import SlurmExecutor
from dacrl.common.errors import UserError

# Each cluster's queue is a file of job ids. As in Slurm, SBATCH_* variables override the batch script.
MOCK_COMMAND = """
import json, os, shlex, sys
from pathlib import Path

command, arguments = Path(sys.argv[0]).name, sys.argv[1:]
cluster = next((x.partition("=")[2] for x in arguments if x.startswith("--clusters=")), "")
if command == "sbatch":
    lines = [x for x in Path(arguments[0]).read_text().splitlines() if x.startswith("#SBATCH")]
    options = dict(shlex.split(line)[1][2:].partition("=")[::2] for line in lines)
    irregular = {"timelimit": "time", "mem-per-node": "mem", "array-inx": "array"}
    for variable, value in os.environ.items():
        if variable.startswith("SBATCH_"):
            name = variable[7:].lower().replace("_", "-")
            options[irregular.get(name, name)] = value
    if options.get("partition") == "nowhere":
        sys.exit("sbatch: error: invalid partition specified: nowhere")
    with open("submissions.jsonl", "a") as file:
        print(json.dumps(options), file=file)
    array_id, cluster = len(Path("submissions.jsonl").read_text().splitlines()), options.get("clusters", "")
    job_ids = [array_id]
    if "array" in options:
        job_ids = [f"{array_id}_{index}" for index in range(int(options["array"][2:].partition("%")[0]) + 1)]
    with open(f"queue-{cluster}", "a") as file:
        print(*job_ids, file=file)
    print(f"Submitted batch job {array_id}" + (f" on cluster {cluster}" if cluster else ""))
    sys.exit()
queue = Path(f"queue-{cluster}")
job_ids = queue.read_text().split() if queue.exists() else []
if command == "scancel":
    queue.write_text("".join(f"{x} " for x in job_ids if x not in arguments))
elif Path("controller-down").exists():
    sys.exit("slurm_load_jobs error: Unable to contact slurm controller")
elif "SQUEUE_STATES" not in os.environ:
    print(f"CLUSTER: {cluster}\\n" if cluster else "", *(f"{x} PD\\n" for x in job_ids), sep="")
"""


@pytest.fixture(autouse=True)
def mock_slurm(tmp_path, monkeypatch):
    for name in ["sbatch", "squeue", "scancel", "srun"]:
        path = tmp_path / "bin" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!{sys.executable} -S\n{MOCK_COMMAND}")
        path.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))  # a real Slurm is never reached
    for name in list(os.environ):
        if name.startswith(("SBATCH_", "SLURM_")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(SlurmExecutor, "poll_seconds", 0)
    write_stub()


def read_submissions():
    return [json.loads(line) for line in Path("submissions.jsonl").read_text().splitlines()]


def read_queue(cluster=""):
    return Path(f"queue-{cluster}").read_text().split()


def submit_sweep(*argv):
    """Submit without waiting, and return the executor."""
    executors = []

    def create_executor(jobs, args, *_):
        executors.append(sweep.create_executor(jobs, args))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sweep, "run_jobs", create_executor)
        sweep_stub("--slurm", *argv)
    return executors[0]


def start_task(job_id):
    """Start a queued job as its batch script would, in a process that cannot import dacrl."""
    code = "import sys; sys.modules['dacrl'] = None; from submitit.core.submission import process_job; "
    code += "process_job('runs/sweep/.slurm')"
    environment = os.environ | {"SUBMITIT_EXECUTOR": "slurm", "SLURM_JOB_ID": job_id}
    return subprocess.Popen([sys.executable, "-c", code], env=environment, start_new_session=True)


def call_before_polls(monkeypatch, *actions):
    pending, poll = list(actions), SlurmExecutor.poll

    def call_and_poll(executor):
        if pending:
            pending.pop(0)()
        return poll(executor)

    monkeypatch.setattr(SlurmExecutor, "poll", call_and_poll)


@pytest.mark.parametrize(
    ("argv", "variable"), [(["--sbatch", "clusters=other"], None), ([], "SBATCH_CLUSTERS"), ([], "SLURM_CLUSTERS")]
)
def test_jobs_on_other_cluster_are_followed_and_canceled(argv, variable, monkeypatch):
    if variable:
        monkeypatch.setenv(variable, "other")
    executor = submit_sweep(*argv)
    assert (read_queue("other"), executor.poll()) == (["1_0", "1_1"], [])
    Path("queue-other").write_text("1_1")
    assert [job.name for job in executor.poll()] == ["fork on A-v0, seed 1"]
    executor.stop()
    assert read_queue("other") == []


@pytest.mark.parametrize(
    ("options", "variables", "expected"),
    [
        ("", {}, {"requeue": "", "time": "240", "mem": "4G", "array": "0-1%1"}),
        ("no-requeue", {"SBATCH_REQUEUE": "1"}, {"requeue": None, "no-requeue": ""}),
        ("time=5 partition=a", {"SBATCH_TIMELIMIT": "9", "SBATCH_PARTITION": "b"}, {"time": "5", "partition": "a"}),
        ("", {"SBATCH_TIMELIMIT": "9", "SBATCH_ACCOUNT": "lab"}, {"time": "9", "account": "lab"}),
        ("", {"SBATCH_MEM_PER_CPU": "1G"}, {"mem": None, "mem-per-cpu": "1G"}),
        ("mem-per-cpu=1G", {"SBATCH_MEM_PER_NODE": "9G"}, {"mem": None, "mem-per-cpu": "1G"}),
        (
            "",
            {"SBATCH_ARRAY_INX": "0-9", "SBATCH_SIGNAL": "TERM", "SBATCH_NO_REQUEUE": "1", "SBATCH_WAIT": "1"},
            {"array": "0-1%1", "signal": "USR2@90", "no-requeue": None, "wait": None},
        ),
    ],
)
def test_sbatch_option_precedence(options, variables, expected, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    submit_sweep("--sbatch", *options.split())
    [actual] = read_submissions()
    assert {name: actual.get(name) for name in expected} == expected


def test_queued_jobs_survive_squeue_filter_and_failure(monkeypatch):
    monkeypatch.setenv("SQUEUE_STATES", "running")
    executor = submit_sweep()
    assert executor.poll() == []
    Path("controller-down").touch()
    assert executor.poll() == []
    Path("controller-down").unlink()
    Path("queue-").write_text("")
    assert len(executor.poll()) == 2


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("partition=nowhere", "Slurm refused the jobs: .*invalid partition"),
        ("clusters=a,b", "one cluster, but clusters=a,b"),
        ("array=1-3", "--sbatch array is not supported"),
        ("comment=a\nb", "is not an sbatch option"),
    ],
)
def test_invalid_sbatch_option(option, message):
    with pytest.raises(UserError, match=message):
        submit_sweep("--sbatch", option)


def test_missing_sbatch():
    shutil.rmtree("bin")
    with pytest.raises(UserError, match="needs sbatch"):
        submit_sweep()


def test_ctrl_c_cancels_jobs(monkeypatch):
    call_before_polls(monkeypatch, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit):
        sweep_stub("--slurm")
    assert read_queue() == []


def test_jobs_outlive_dropped_connection(monkeypatch):
    def raise_write_error(*_):
        raise BrokenPipeError

    # The sweep must leave SIGHUP to this handler, which replaces the default one that would end pytest.
    previous_handler = signal.signal(signal.SIGHUP, raise_write_error)
    call_before_polls(monkeypatch, lambda: signal.raise_signal(signal.SIGHUP))
    try:
        with pytest.raises(UserError):
            sweep_stub("--slurm")
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert read_queue() == ["1_0", "1_1"]


def test_second_sweep_attaches_to_queued_jobs(monkeypatch, capsys):
    def run_queue():
        assert read_queue() == ["1_0", "1_1", "2"]
        assert [start_task(job_id).wait() for job_id in read_queue()] == [0, 0, 0]
        Path("queue-").write_text("")

    first_executor = submit_sweep()
    call_before_polls(monkeypatch, run_queue)
    calls = sweep_stub("--slurm", "--seeds", "1", "2", "3")
    assert [call["argv"][2] for call in calls] == ["--seed=1", "--seed=2", "--seed=3"]
    assert capsys.readouterr().err.count("Finished: ") == 3
    assert [job.is_finished() for job in first_executor.poll()] == [True, True]


def test_duplicate_task_takes_over_after_requeue():
    """Two sweeps that start at the same moment both submit the run."""
    write_stub("if '--resume' not in sys.argv: wait_for_file('never')", STOP_HANDLER)
    Path("bin/scontrol").write_text('#!/bin/sh\necho "$@" > scontrol.txt')
    Path("bin/scontrol").chmod(0o755)
    submit_sweep("--seeds", "1")
    Path("queue-").write_text("")
    executor = submit_sweep("--seeds", "1")

    first_task = start_task("1")
    wait_until(read_calls)
    second_task = start_task("2")
    os.killpg(first_task.pid, signal.SIGUSR2)  # as Slurm does before the time limit
    first_task.wait()
    assert second_task.wait() == 0
    assert Path("scontrol.txt").read_text() == "requeue 1\n"
    assert [call["argv"][-2] for call in read_calls()] == ["--run-dir", "--resume"]
    Path("queue-").write_text("")
    [job] = executor.poll()
    assert (job.run_directory / "checkpoint.pt").exists()
    assert job.is_finished()
