"""Logits masked with -inf, as initiation sets and action masks do, give the reference losses and gradients."""

import math

import exact
import pytest
import reference
import torch
from agents import (
    add_rollout,
    assert_close,
    compute_reference_gradient,
    import_fork,
    make_case,
    record_gradient,
)
from support import SCRIPTS, WITH_OPTIONS, import_script
from torch import distributions

BONUSES = {"ent_coef": 0.11, "high_ent_coef": 0.23, "xi": 0.37, "epsilon": 0.6}
OC_MASK = {"q = agent.critic(obs)\n    greedy": "q = agent.mask_options(obs, agent.critic(obs))\n    greedy"}


def get_masked_options(obs):
    """(..., 3). Options 1 and 2 depend on the observation, and option 0 can start anywhere."""
    return (obs[..., :3] > 0) & torch.tensor([False, True, True])


def mask_options(obs, logits):
    return logits.masked_fill(get_masked_options(obs), -math.inf)


def mask_actions(module, inputs, logits):
    """A forward hook. The masked action depends on the observation, and differs between options."""
    index = inputs[0][..., 2:].argmax(-1, keepdim=True)
    if logits.dim() > index.dim():
        index = (index + torch.arange(3)).unsqueeze(-1) % 3
    return logits.masked_fill(index == torch.arange(3), -math.inf)


def force_termination(module, inputs, logits):
    """A forward hook: β = 1 outside the initiation set."""
    return logits.masked_fill(get_masked_options(inputs[0]).unsqueeze(-1), math.inf)


def make_masked_case(name, masks):
    case = make_case(import_fork(name, OC_MASK) if name == "oc" and "options" in masks else name, "Discrete", **BONUSES)
    if "options" in masks and name == "oc":
        case.agent.mask_options = mask_options
    elif "options" in masks:
        case.agent.master.register_forward_hook(lambda module, inputs, logits: mask_options(inputs[0], logits))
    if "actions" in masks:
        case.agent.actor.register_forward_hook(mask_actions)
    if "terminations" in masks:
        case.agent.termination.register_forward_hook(force_termination)
    return add_rollout(case)


@pytest.mark.parametrize(
    ("name", "masks"),
    [
        *((name, "actions") for name in SCRIPTS),
        *((name, masks) for name in WITH_OPTIONS for masks in ["options", "options+actions+terminations"]),
    ],
)
def test_masked_update_matches_reference(name, masks):
    case = make_masked_case(name, masks)
    if masks == "options" and name != "iopg":
        is_masked = reference.gather_last_dim(get_masked_options(case.rollout.obs), case.rollout.option)
        assert is_masked.any(), "an option must continue outside its initiation set"
        assert (case.rollout.option == case.rollout.previous)[is_masked].all()
    assert_close(record_gradient(case), compute_reference_gradient(case, reference.LOSSES[name]))
    metrics = exact.call_update(case.module, case.agent, exact.Recorder(case.agent), case.rollout, case.args)
    assert any(metrics) and all(x.isfinite() for entry in metrics for x in entry.values())


@pytest.mark.parametrize("masks", ["options", "actions", "options+actions+terminations"])
def test_masked_iopg_loss_matches_reference_on_long_episode(masks):
    case = make_masked_case("iopg", masks)
    obs, option, steps = torch.randn(41, 5).double(), torch.tensor([reference.NONE]), []
    for t in range(40):
        previous = option
        option, action = case.module.act(case.agent, obs[t : t + 1], previous)
        step = {"obs": obs[t], "previous": previous[0], "option": option[0], "action": action[0]}
        steps.append(step | {"reward": obs[t, 0], "next_obs": obs[t + 1], "terminated": False, "cut": t == 39})
    episode = exact.make_rollout(case.module, steps)
    with exact.use_float64():
        actual = case.module.compute_iopg_loss(case.agent, episode, case.args)[0]
        expected = reference.compute_iopg_loss(case.agent, episode, case.args)
    assert_close(actual, expected)
    assert_close(exact.compute_gradient(actual, case.agent), exact.compute_gradient(expected, case.agent))


def test_masked_entropy_and_kl_match_smaller_distribution():
    module = import_script("ppo_kl")
    logits = torch.randn(2, 7, 4, dtype=torch.float64, requires_grad=True)
    old, new = map(module.Categorical, logits.masked_fill(torch.arange(4) == 3, -math.inf).log_softmax(-1))
    small_old, small_new = (distributions.Categorical(logits=x) for x in logits[..., :3])
    for actual, expected in [
        (new.entropy(), small_new.entropy()),
        (module.compute_kl_divergence(old, new), distributions.kl_divergence(small_old, small_new)),
    ]:
        assert_close(actual, expected)
        assert_close(*(torch.autograd.grad(x.sum(), logits, retain_graph=True) for x in [actual, expected]))
