"""QAC against the exact policy gradient and the exact Q^π. The tests that cover every script cover the rest."""

import math

import exact
import pytest
import reference
import torch
from agents import (
    assert_close,
    both_spaces,
    compute_reference_gradient,
    import_fork,
    make_case,
    record_gradient,
    sample_case,
)
from support import import_script

from dacrl.common import UserError

EXACT_CRITIC = {"critic": "action"}


@both_spaces
@pytest.mark.parametrize("advantage", [False, True])
def test_update_matches_exact_gradient_and_leaves_exact_critic_unchanged(space, advantage):
    exact.check(import_script("qac"), EXACT_CRITIC, discrete=space == "Discrete", advantage=advantage)


@pytest.mark.parametrize(
    ("old", "new", "discrete", "network"),
    [
        ("(pi.log_probs.exp() * values).sum(-1)", "values.amax(-1)", True, "critic"),
        ("args.gamma * next_value", "next_value", True, "critic"),
        (" * ~samples.terminated", "", False, "critic"),
        ("Gaussian(pi.mean.expand(shape), pi.std).sample()", "pi.mean.expand(shape)", False, "critic"),
        (
            "advantage - compute_state_value(agent, samples.obs, args)",
            "advantage - (advantage + 8 * compute_state_value(agent, samples.obs, args)) / 9",
            False,
            "raw_std",
        ),
    ],
    ids=["maximum_in_target", "no_discount", "terminal_bootstrap", "q_of_mean_action", "baseline_includes_action"],
)
def test_exact_check_detects_fault(old, new, discrete, network):
    with pytest.raises(AssertionError, match=f"the gradient of {network}.* is off by"):
        exact.check(import_fork("qac", {old: new}), EXACT_CRITIC, discrete=discrete, advantage=True)


@both_spaces
def test_advantage_update_matches_reference_loss(space):
    """The expected gradient cannot show the baseline, because any function of the state leaves it unchanged."""
    case = sample_case("qac", space, advantage=True, ent_coef=0.11)
    assert_close(record_gradient(case), compute_reference_gradient(case, reference.compute_qac_loss))


@pytest.mark.parametrize("sample_count", [1, 8])
@torch.no_grad()
def test_box_state_value_is_mean_of_independent_policy_samples(sample_count):
    """With real noise, which the other tests replace. For Q(s,a) = a_0 + a_1, the estimate is Gaussian."""
    case, count = make_case("qac", num_action_samples=sample_count), 10_000
    case.agent.critic.forward = lambda inputs: inputs[..., -2:].sum(-1, keepdim=True)
    obs = torch.randn(5)
    pi = reference.make_option_policies(case.agent, obs)
    values = case.module.compute_state_value(case.agent, obs.expand(count, -1), case.args)
    z = (values - pi.mean.sum()) / (pi.variance.sum() / sample_count).sqrt()
    assert abs(z.mean()) < 5 / math.sqrt(count)
    assert abs(z.var() - 1) < 5 * math.sqrt(2 / count)


def test_memory_limit_counts_action_samples():
    cls = import_script("qac").Args
    assert cls(num_envs=4096, num_steps=2048).num_action_samples == 8
    with pytest.raises(UserError, match=r"256 GB\. Lower .*--num-action-samples"):
        cls(num_envs=4096, num_steps=2048, num_action_samples=1024)
