"""sweep.py on a real Slurm, which this file starts on 127.0.0.1 and stops again. It is not collected by default.

As root, on Debian:  apt-get install slurmctld slurmd slurm-client munge && pytest tests/slurm_check.py
"""

import contextlib
import re
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import ROOT, assert_same_run, read_csv, run_command
from sweep_support import wait_until

SLURM_CONFIG = """
ClusterName=check
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
JobRequeue=0
AuthInfo=socket={directory}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation={directory}
SlurmdSpoolDir={directory}
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=8192
PartitionName=check Nodes=localhost Default=YES
"""
STEPS = 40_000
FLAGS = ["--num-steps=500", "--num-minibatches=2", "--update-epochs=1"]


def get_output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for_output(expected, *command):
    wait_until(lambda: get_output(*command) == expected, interval=0.2)


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with contextlib.ExitStack() as cleanup:

        def start_daemon(*command):
            cleanup.callback(cleanup.enter_context(subprocess.Popen(command)).terminate)

        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        config_path = directory / "slurm.conf"
        config_path.write_text(SLURM_CONFIG.format(directory=directory, ports=[find_free_port(), find_free_port()]))
        cleanup.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(config_path))
        subprocess.run(["mungekey", f"--keyfile={directory}/munge.key"], check=True)
        suffixes = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        munge_flags = [f"--{option}={directory}/munge.{suffix}" for option, suffix in suffixes.items()]
        start_daemon("munged", "--foreground", "--force", *munge_flags)
        wait_until((directory / "munge.socket").exists)
        start_daemon("slurmctld", "-D")
        start_daemon("slurmd", "-D", "-N", "localhost")
        wait_for_output("idle", "sinfo", "--noheader", "--format=%t")
        cleanup.callback(wait_for_output, "", "squeue", "--noheader")
        cleanup.callback(get_output, "scancel", "--me")
        yield


def start_sweep(*argv):
    command = [sys.executable, ROOT / "benchmarks/sweep.py", "--scripts", "ppo", "--tasks", "CartPole-v1", "--slurm"]
    command += ["--steps", str(STEPS), "--out", "my runs; $(touch injected)", *argv, "--", *FLAGS]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def read_job_id(process):
    return next(match[1] for line in process.stdout if (match := re.match(r"Submitted Slurm job (\d+)", line)))


def read_step(run_directory):
    return max((int(row["global_step"]) for row in read_csv(run_directory / "metrics.csv")), default=0)


def wait_for_step(seed, step):
    """Returns the run directory of this seed once it has logged a later step."""
    run_directory = wait_until(lambda: next(Path().glob(f"*/*/*/seed{seed}/metrics.csv"), None), interval=0.1).parent
    wait_until(lambda: read_step(run_directory) > step, interval=0.1)
    return run_directory


def restart_requeued_job(job_id):
    """Slurm delays a requeued job by two minutes."""
    wait_for_output("PD", "squeue", "--noheader", f"--jobs={job_id}", "--format=%t")
    get_output("scontrol", "update", f"JobId={job_id}", "StartTime=now")


def test_requeued_job_matches_uninterrupted_run(monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "nowhere")
    process = start_sweep("--seeds", "1", "2", "--workers", "1", "--sbatch", "partition=check")
    array_id = read_job_id(process)
    preempted_directory = wait_for_step(seed=1, step=8000)
    get_output("scontrol", "requeue", f"{array_id}_0")  # as a preemption does
    restart_requeued_job(f"{array_id}_0")
    timed_out_directory = wait_for_step(seed=2, step=8000)
    get_output("scancel", "--signal=USR2", f"{array_id}_1")  # as the time limit does
    restart_requeued_job(f"{array_id}_1")
    output = process.communicate()[0]

    assert process.returncode == 0, output
    for seed, run_directory in [(1, preempted_directory), (2, timed_out_directory)]:
        assert (run_directory / "log.txt").read_text().count("Resuming") == 1
        flags = ["--env-id=CartPole-v1", f"--total-timesteps={STEPS}", f"--seed={seed}", f"--run-dir=expected{seed}"]
        run_command("ppo", *flags, *FLAGS)
        assert_same_run(f"expected{seed}", run_directory)
    assert not Path("injected").exists()


def test_sweep_continues_after_ctrl_c_kill_and_sighup():
    process = start_sweep("--seeds", "1")
    run_directory = wait_for_step(seed=1, step=4000)
    process.send_signal(signal.SIGINT)
    assert "To continue" in process.communicate()[0]
    wait_for_output("", "squeue", "--noheader")
    assert "Stopped, with a checkpoint" in (run_directory / "log.txt").read_text()

    process = start_sweep("--seeds", "1")
    job_id = read_job_id(process)
    wait_for_step(seed=1, step=read_step(run_directory) + 2000)
    get_output("scancel", "--signal=KILL", f"{job_id}.0")  # a job step gets no SIGTERM first
    assert "1 of 1 runs failed" in process.communicate()[0]

    process = start_sweep("--seeds", "1", "--sbatch", "hold")
    job_id = read_job_id(process)
    process.send_signal(signal.SIGHUP)
    assert process.wait() == -signal.SIGHUP
    process = start_sweep("--seeds", "1")
    assert any("1 runs are already in Slurm's queue" in line for line in process.stdout)
    get_output("scontrol", "release", job_id)
    assert "All finished" in process.communicate()[0]
    assert read_step(run_directory) == STEPS
    assert (run_directory / "log.txt").read_text().count("Stopped") == 1


def test_sbatch_error_is_reported():
    last_lines = start_sweep("--seeds", "1", "--sbatch", "partition=nowhere").communicate()[0].splitlines()[-2:]
    assert last_lines[0].startswith("error: Slurm refused the jobs:")
    assert "invalid partition" in last_lines[0].lower()
