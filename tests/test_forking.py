"""Runs the diffs and the code in docs/forking.md."""

import re
import subprocess
from pathlib import Path

import exact
import pytest
import torch
from support import (
    ROOT,
    assert_same_run,
    assert_same_update,
    edit_file,
    get_short_rollout_flags,
    read_csv,
    run_command,
    write_fork,
)

import dacrl.algorithms
from dacrl.common.run_directory import execute_stored_script

PAGE = (ROOT / "docs/forking.md").read_text("utf-8")
TWO_CRITICS_DIFF, MASK_DIFF = re.findall(r"```diff\n(.*?)```", PAGE, re.DOTALL)
GRADIENT_TEST, CNN_CLASS, TASK_MODULE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
SHORT_ROLLOUTS = get_short_rollout_flags("ppo")


@pytest.fixture
def fork():
    Path("algorithms").mkdir()
    path = write_fork("dac_ppo", path="algorithms/two_critics.py")
    subprocess.run(["git", "apply"], input=TWO_CRITICS_DIFF.encode(), check=True)
    return path


def read_weights(run_directory):
    return torch.load(f"{run_directory}/checkpoint.pt")["carried"]["agent"]


def test_fork_trains_resumes_evaluates_and_plots(fork, capsys):
    Path("my_tasks.py").write_text(TASK_MODULE)
    flags = "--env-id", "my_tasks:Reach-v0", *SHORT_ROLLOUTS, "--total-timesteps", 192
    run_command(fork, *flags, "--run-dir", "runs/two")
    run_command(fork, *flags, "--total-timesteps", 96, "--run-dir", "resumed")
    run_command(fork, "--resume", "resumed", "--total-timesteps", 192)
    assert_same_run("runs/two", "resumed")
    assert read_weights("resumed")["high_critic.b3"].all()

    run_command("dac_ppo", *flags, "--run-dir", "runs/one")
    capsys.readouterr()
    run_command(ROOT / "benchmarks/evaluate.py", "runs/two")
    assert "share" in capsys.readouterr().out
    run_command(ROOT / "benchmarks/plot.py", "runs", "--out", "plots")
    table = capsys.readouterr().out
    assert "two_critics" in table
    assert "dac_ppo" in table
    assert list(Path("plots").glob("*.png"))


def test_added_flag_optimizer_and_metric_survive_resume():
    optimizer = "    high_adam = torch.optim.Adam(agent.parameters(), args.high_learning_rate)\n"
    replacements = {
        "    seed: int": "    high_learning_rate: float = 3e-4\n    seed: int",
        "    option = torch.full(": f"{optimizer}    option = torch.full(",
        "option=option)": "option=option, high_adam=high_adam)",
        "run.log(*update(agent, optimizer,": 'run.log({"charts/rate": high_adam.defaults["lr"]})\n'
        "            run.log(*update(agent, high_adam if iteration % 2 else optimizer,",
    }
    fork = write_fork("dac_ppo", replacements)
    flags = "--env-id", "toy_envs:Walk-v0", *SHORT_ROLLOUTS, "--schedule", "alternate", "--high-learning-rate", 0.01
    run_command(fork, *flags, "--total-timesteps", 128, "--run-dir", "uninterrupted")
    run_command(fork, *flags, "--total-timesteps", 64, "--run-dir", "resumed")
    run_command(fork, "--resume", "resumed", "--total-timesteps", 128)
    assert_same_run("uninterrupted", "resumed")
    assert read_csv("resumed/metrics.csv")[-1]["charts/rate"] == "0.01"


def test_fork_compiles(fork, traced_graphs):
    flags = "--env-id", "toy_envs:Walk-v0", *SHORT_ROLLOUTS, "--schedule", "high_only", "--total-timesteps", 32
    run_command(fork, *flags, "--run-dir", "eager")
    run_command(fork, *flags, "--compile", "--run-dir", "compiled")
    assert traced_graphs
    assert_same_update("eager", "compiled")


def test_fork_initializes_from_baseline(fork, capsys):
    flags = "--env-id", "toy_envs:Walk-v0", *SHORT_ROLLOUTS, "--total-timesteps", 32
    run_command("dac_ppo", *flags, "--run-dir", "baseline")
    run_command(fork, *flags, "--init-from", "baseline", "--learning-rate", 0, "--seed", 2, "--run-dir", "fork")
    assert re.search(r"Not loaded .*high_critic\.w1", capsys.readouterr().out)
    loaded = {name: x for name, x in read_weights("fork").items() if not name.startswith("high_critic.")}
    torch.testing.assert_close(loaded, dict(read_weights("baseline")), rtol=0, atol=0)


def run_gradient_test(fork, monkeypatch):
    monkeypatch.setattr(dacrl.algorithms, "two_critics", execute_stored_script(fork, "two_critics"), raising=False)
    exec(GRADIENT_TEST, namespace := {})
    namespace["test_exact_gradient"]()


def test_gradient_check_passes(fork, monkeypatch):
    run_gradient_test(fork, monkeypatch)


def test_gradient_check_detects_documented_fault(fork, monkeypatch):
    edit_file(fork, "1 + rollout.option", "1 + rollout.previous")
    with pytest.raises(AssertionError, match="is off by"):
        run_gradient_test(fork, monkeypatch)


def test_cnn_fork_trains_convolution_and_evaluates(capsys):
    fork = write_fork("dac_ppo", {"MLP(envs.obs_size,": "CNN(envs,", "class Agent": f"{CNN_CLASS}\n\nclass Agent"})
    flags = "--env-id", "toy_envs:Image-v0", *SHORT_ROLLOUTS, "--total-timesteps", 32
    run_command(fork, *flags, "--learning-rate", 0, "--run-dir", "untrained")
    run_command(fork, *flags, "--run-dir", "trained")
    for name in ["master.conv.weight", "critic.conv.weight"]:
        assert not torch.equal(read_weights("trained")[name], read_weights("untrained")[name])
    capsys.readouterr()
    run_command(ROOT / "benchmarks/evaluate.py", "trained")
    assert "share" in capsys.readouterr().out


def test_action_mask_fork_takes_only_valid_actions():
    """In Taxi, a step costs 1, an invalid pickup or dropoff costs 10, and a delivery gives 20."""
    replacements = {}
    for old, added_lines in re.findall(r"^-(.*)\n((?:\+.*\n)+)", MASK_DIFF, re.MULTILINE):
        replacements[old] = "\n".join(line.removeprefix("+") for line in added_lines.splitlines())
    flags = "--env-id", "Taxi-v4", *SHORT_ROLLOUTS, "--ent-coef", 0.01, "--total-timesteps", 224
    run_command(write_fork("ppo", replacements), *flags, "--run-dir", "masked")
    run_command("ppo", *flags, "--run-dir", "unmasked")
    masked, unmasked = (read_csv(f"{name}/episodes.csv")[0] for name in ["masked", "unmasked"])
    assert float(masked["episodic_return"]) + int(masked["episodic_length"]) in (0, 21)
    assert float(unmasked["episodic_return"]) < -300


def test_gradient_check_accepts_another_master_policy():
    edits = {
        "self.critic =": "self.interest = MLP(envs.obs_size, args.num_options, args)\n        self.critic =",
        "agent.master(obs).log_softmax": "(agent.master(obs) + F.logsigmoid(agent.interest(obs))).log_softmax",
    }
    fork = execute_stored_script(write_fork("dac_a2c", edits), "interest_fork")

    def compute_master_probs(agent, obs):
        weighted_probs = agent.master(obs).softmax(-1) * agent.interest(obs).sigmoid()
        return weighted_probs / weighted_probs.sum(-1, keepdim=True)

    options = {"follow": (*exact.POLICY_NETWORKS, "interest"), "num_options": 2}
    assert exact.check_dac(fork, master=compute_master_probs, **options) < exact.TOLERANCE
    with pytest.raises(AssertionError, match="is off by"):
        exact.check_dac(fork, master=lambda agent, obs: compute_master_probs(agent, obs).flip(-1), **options)
