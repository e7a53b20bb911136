"""--init-from: which weights and statistics a new run loads from another."""

import json
from pathlib import Path

import pytest
import torch
from support import SCRIPTS, get_short_rollout_flags, get_transfer_flags, run_command, write_fork

from dacrl.common import UserError

WALK_FLAGS = "--env-id", "toy_envs:Walk-v0", "--total-timesteps", 100, "--hidden-size", 8
FROZEN_FLAGS = "--env-id", "toy_envs:WalkBack-v0", "--seed", 2, "--learning-rate", 0, "--total-timesteps", 1
FROZEN_FLAGS += "--hidden-size", 8


def read_weights(path):
    return torch.load(path)["carried"]["agent"]


def train_parent_and_child(parent, child):
    run_command(parent, *WALK_FLAGS, *get_short_rollout_flags(parent), "--run-dir", "old")
    flags = get_short_rollout_flags(child) if isinstance(child, str) else []
    run_command(child, *FROZEN_FLAGS, *flags, "--init-from", "old", "--run-dir", "new")
    return torch.load("old/checkpoint.pt"), torch.load("new/checkpoint.pt")


@pytest.mark.parametrize("script", SCRIPTS)
def test_loads_weights_and_normalizer_but_not_optimizer(script):
    old, new = train_parent_and_child(script, script)
    for name, weight in old["carried"]["agent"].items():
        assert name == "kl_coef" or torch.equal(weight, new["carried"]["agent"][name])
    assert new["envs"]["obs_moments"]["count"] == old["envs"]["obs_moments"]["count"] + new["envs"]["steps"]
    assert new["iteration"] == 1
    old_steps, new_steps = (sum(x["step"] for x in run["carried"]["optimizer"]["state"].values()) for run in [old, new])
    assert new_steps < old_steps


@pytest.mark.parametrize(("parent", "child"), [("dac_ppo", "dac_a2c"), ("ppo_kl", "a2c"), ("dac_a2c", "oc")])
def test_loads_another_scripts_run(parent, child):
    old, new = train_parent_and_child(parent, child)
    for name, weight in new["carried"]["agent"].items():
        assert torch.equal(weight, old["carried"]["agent"][name])
    parent_record = json.loads(Path("new/config.json").read_text())["parent"]
    assert (parent_record["config"]["algorithm"], parent_record["step"]) == (parent, old["envs"]["steps"])


def test_fork_with_an_extra_network_starts_from_baseline(capsys):
    fork = write_fork(
        "dac_a2c", {"        self.critic =": "        self.interest = nn.Linear(2, 4)\n        self.critic ="}
    )
    old, new = train_parent_and_child("dac_a2c", fork)
    for name, weight in old["carried"]["agent"].items():
        assert torch.equal(weight, new["carried"]["agent"][name])
    assert "only one of the two runs has them: interest.bias, interest.weight\n" in capsys.readouterr().out


def test_renamed_network_is_refused():
    with pytest.raises(UserError, match=r"only in the checkpoint: critic.b1, .*only in this run: value.b1, "):
        train_parent_and_child("a2c", write_fork("a2c", {".critic": ".value"}))


@pytest.mark.parametrize("script", ["dac_ppo", "dac_a2c"])
def test_high_only_keeps_option_policies_fixed(script):
    flags = *WALK_FLAGS, *get_short_rollout_flags(script)
    run_command(script, *flags, "--run-dir", "old")
    run_command(script, *flags, "--init-from", "old", "--schedule", "high_only", "--run-dir", "new")
    old, new = read_weights("old/checkpoint.pt"), read_weights("new/checkpoint.pt")
    changed = {name.split(".")[0] for name in old if not torch.equal(old[name], new[name])}
    assert changed == {"master", "termination", "critic"}


@pytest.mark.parametrize("filename", ["checkpoint_switch.pt", "checkpoint_100.pt"])
def test_loads_a_named_checkpoint(filename):
    flags = *get_transfer_flags("a2c"), "--hidden-size", 8, "--total-timesteps", 240, "--checkpoint-frequency", 100
    run_command("a2c", *flags, "--run-dir", "old")
    run_command("a2c", *FROZEN_FLAGS, "--init-from", f"old/{filename}", "--run-dir", "new")
    torch.testing.assert_close(read_weights("new/checkpoint.pt"), read_weights(f"old/{filename}"), rtol=0, atol=0)
