"""Where the authors' code departs from the paper, the scripts follow the paper: one test for each difference."""

import exact
import pytest
import reference
import torch
from agents import (
    DAC,
    add_rollout,
    assert_close,
    assert_frequencies,
    compute_reference_gradient,
    copy_weights,
    get_nonzero_networks,
    make_case,
    record_batches,
    record_gradient,
    replace_settings,
    sample_case,
    set_outputs,
    subtract_tensors,
)
from reference import NONE, gather_last_dim
from support import WITH_OPTIONS


def test_every_high_sample_has_continuation_term():
    case = sample_case("dac_ppo", schedule="high_only")
    (batch,), rollout = record_batches(case), case.rollout
    indices = (rollout.option == rollout.previous).flatten().nonzero().flatten()
    assert len(indices) > 5
    expected = gather_last_dim(
        reference.compute_high_probs(case.agent, rollout.obs, rollout.previous), rollout.option
    ).flatten()[indices]
    assert_close(batch.mdp.evaluate(case.agent, *(x[indices] for x in batch.inputs))[0].exp(), expected)
    assert case.module.compute_ppo_loss(case.agent, batch, indices, case.args)[1]["approx_kl"].abs() < 1e-12


@pytest.mark.parametrize("name", WITH_OPTIONS)
def test_next_option_depends_only_on_previous_option_beta(name):
    case, count = make_case(name, num_options=4, epsilon=1.0), 10_000
    set_outputs(case.agent.termination, torch.tensor([0.9, 0.1, 0.5, 0.5]).logit())
    if name != "oc":
        set_outputs(case.agent.master, [0.0] * 4)
    with torch.no_grad():
        option, *_ = case.module.act(case.agent, torch.randn(count, 5), torch.zeros(count, dtype=torch.long))
    assert_frequencies(option, torch.tensor([0.325, 0.225, 0.225, 0.225]))


@pytest.mark.parametrize("name", WITH_OPTIONS)
def test_action_density_has_no_epsilon(name):
    case = make_case(name, "Box17")
    case.agent.raw_std.data.zero_()
    add_rollout(case)
    assert (
        gather_last_dim(
            reference.compute_log_pi(case.agent, case.rollout.obs, case.rollout.action), case.rollout.option
        )
        .exp()
        .max()
        < 1e-5
    )
    assert_close(
        record_gradient(case)["actor.w3"], compute_reference_gradient(case, reference.LOSSES[name])["actor.w3"]
    )


def test_ahp_update_uses_previous_option_beta():
    case = sample_case("ahp_ppo")
    (batch,), rollout = record_batches(case), case.rollout
    indices = ((rollout.previous != NONE) & (rollout.option != rollout.previous)).flatten()
    assert indices.any()
    actual = batch.mdp.evaluate(case.agent, *(x[indices] for x in batch.inputs))[0]
    assert_close(actual, reference.compute_ahp_log_prob(case.agent, rollout).flatten()[indices])


def test_ahp_has_no_beta_at_first_step():
    case = sample_case("ahp_ppo")
    (batch,), first = record_batches(case), case.rollout.previous == NONE
    assert case.rollout.stop[first].all()
    log_prob = batch.mdp.evaluate(case.agent, *(x[first.flatten()] for x in batch.inputs))[0]
    assert get_nonzero_networks(exact.compute_gradient(log_prob.sum(), case.agent)) == {"master", "actor", "raw_std"}


def test_iopg_acts_with_terminations():
    case = make_case("iopg")
    set_outputs(case.agent.termination, [-100.0] * 3)
    set_outputs(case.agent.master, [0.0] * 3)
    for _ in range(5):
        case.envs.reset()
        episode = add_rollout(case).rollout
        assert episode.previous.tolist() == [NONE] + [episode.option[0].item()] * 4
        assert len(episode.option.unique()) == 1
        case.agent.float()


def test_iopg_trains_terminations():
    case = sample_case("iopg")
    actual = record_gradient(case)
    assert "termination" in get_nonzero_networks(actual)
    assert_close(
        actual["termination.w3"], compute_reference_gradient(case, reference.compute_iopg_loss)["termination.w3"]
    )


@pytest.mark.parametrize("name", DAC)
def test_high_value_loss_trains_only_critic(name):
    case = sample_case(name, schedule="high_only")
    assert get_nonzero_networks(
        subtract_tensors(record_gradient(case), record_gradient(replace_settings(case, vf_coef=0.0)))
    ) == {"critic"}


@pytest.mark.parametrize(("name", "schedule"), [("dac_ppo", "both"), *((name, "alternate") for name in DAC)])
def test_momentum_does_not_update_fixed_level(name, schedule):
    case = sample_case(name, schedule=schedule, num_minibatches=2)
    adam, history = torch.optim.Adam(case.agent.parameters(), fused=True), [copy_weights(case.agent)]
    adam.register_step_post_hook(lambda *_: history.append(copy_weights(case.agent)))
    for iteration in range(3):
        case.module.update(case.agent, adam, case.rollout, iteration, case.args)
    updated_networks = {
        frozenset(get_nonzero_networks(subtract_tensors(history[n + 1], history[n]))) for n in range(len(history) - 1)
    }
    assert updated_networks == {
        frozenset({"master", "termination", "critic"}),
        frozenset({"actor", "raw_std", "critic"}),
    }
