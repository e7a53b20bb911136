"""Helpers for the tests of sweeps. Most sweep a stub script, which starts in milliseconds and records its call."""

import json
import time
from pathlib import Path

from dacrl.benchmarks.sweep import run_sweep

STUB_SCRIPT = """
import json, os, signal, sys, time
from pathlib import Path

class Args:
    seed: int = 1
    rate: float = 0.001
    note: str = ""
    fast: bool = False
    compile: bool = False

def wait_for_file(name):
    deadline = time.monotonic() + 300
    while not Path(name).exists() and time.monotonic() < deadline:
        time.sleep(0.01)

run_directory, value = Path(sys.argv[-1]), None
# setup
(run_directory / "config.json").touch()
with open("calls.jsonl", "a") as calls:
    print(json.dumps({"argv": sys.argv[1:], "value": value}), file=calls)
"""
# The stub exits at SIGTERM as a script does, after writing a checkpoint.
STOP_HANDLER = """
def handle_sigterm(*_):
    (run_directory / "checkpoint.pt").touch()
    sys.exit(143)
signal.signal(signal.SIGTERM, handle_sigterm)
"""
STUB_ARGV = ["--scripts", "fork.py", "--tasks", "A-v0", "--seeds", "1", "2", "--workers", "1"]


def write_stub(body="", setup="", path="fork.py"):
    """`setup` runs before the call is recorded, and may set `value`. `body` runs after."""
    head, tail = STUB_SCRIPT.split("# setup")
    Path(path).write_text(head + setup + tail + body)


def read_calls():
    path = Path("calls.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def sweep_stub(*argv):
    """Returns the calls that this sweep made."""
    Path("calls.jsonl").write_text("")
    run_sweep([*STUB_ARGV, *argv])
    return read_calls()


def wait_until(condition, interval=0.01):
    deadline = time.monotonic() + 300
    while not (value := condition()):
        assert time.monotonic() < deadline, "condition() was false until the timeout of 300 seconds"
        time.sleep(interval)
    return value
