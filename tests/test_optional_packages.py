"""The commands of docs/results.md for MiniGrid and Gymnasium-Robotics, on the real packages."""

import re
import shlex
import statistics

import pytest
from support import ROOT, read_csv, replace_checked, run_command


def get_documented_flags(package):
    """The script's flags in the page's sweep command for this package, without --compile."""
    pytest.importorskip(package)
    page = replace_checked((ROOT / "docs/results.md").read_text("utf-8"), "\\\n", "")
    [(env_id, flags)] = re.findall(rf"sweep.py .*--tasks ({package}:\S+) .* -- (.*)", page)
    return ["--env-id", env_id, *(flag for flag in shlex.split(flags) if flag != "--compile")]


@pytest.mark.parametrize("package", ["minigrid", "gymnasium_robotics"])
@pytest.mark.slow
def test_success_is_logged_and_evaluated_and_resume_is_exact(package, capsys):
    flags = *get_documented_flags(package), "--num-steps", 400, "--update-epochs", 1, "--num-minibatches", 2
    run_command("dac_ppo", *flags, "--total-timesteps", 9600, "--run-dir", "expected")
    run_command("dac_ppo", *flags, "--total-timesteps", 6400, "--run-dir", "actual")
    run_command("dac_ppo", "--resume", "actual", "--total-timesteps", 9600)
    episodes = read_csv("actual/episodes.csv")
    assert episodes == read_csv("expected/episodes.csv")
    assert {row["success"] for row in episodes} == {"0", "1"}
    assert all((row["success"] == "1") == (float(row["episodic_return"]) > 0) for row in episodes)
    run_command(ROOT / "benchmarks/evaluate.py", "actual", "--episodes", 2)
    assert re.search(r"success.* \d", capsys.readouterr().out)


@pytest.mark.slow
def test_ppo_solves_doorkey():
    run_command("ppo", *get_documented_flags("minigrid"), "--total-timesteps", 60_000, "--run-dir", "r")
    assert statistics.fmean(int(row["success"]) for row in read_csv("r/episodes.csv")[-100:]) > 0.9
