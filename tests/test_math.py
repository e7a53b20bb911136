"""Each script's distributions, estimators and losses against reference.py."""

import copy
import dataclasses
import math
from types import SimpleNamespace

import exact
import pytest
import reference
import torch
from agents import (
    DAC,
    PPO_FAMILY,
    assert_close,
    assert_frequencies,
    both_spaces,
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
from hypothesis import given
from hypothesis import strategies as st
from reference import NONE, gather_last_dim
from support import FLAT, SCRIPTS, WITH_OPTIONS, import_script
from torch import distributions

every_script = pytest.mark.parametrize("name", SCRIPTS)
with_options = pytest.mark.parametrize("name", WITH_OPTIONS)
WITH_HIGH_POLICY = [name for name in WITH_OPTIONS if name != "ahp_ppo"]
WITH_RETURNS = [name for name in SCRIPTS if name not in ["qac", "ioac"]]  # these two have one-step targets
seeds = st.integers(0, 2**31)


def make_agent(name, action_size=2, discrete=False, **settings):
    module = import_script(name)
    args = exact.make_args(module, **settings)
    return module, module.Agent(SimpleNamespace(obs_size=5, action_size=action_size, discrete=discrete), args), args


# Defaults and networks

SHARED = {"hidden_size": 64, "activation": "tanh", "learning_rate": 3e-4, "anneal_lr": False, "max_grad_norm": 0.5}
SHARED |= {"norm_reward": False, "gamma": 0.99, "vf_coef": 1, "ent_coef": 0, "total_timesteps": 2_000_000}
SHARED |= {"init_raw_std": 0, "norm_obs": True}
PPO = {"num_envs": 1, "num_steps": 2048, "gae_lambda": 0.95, "num_minibatches": 32, "update_epochs": 10}
PPO |= {"gae_target": False}
CLIPPED = PPO | {"clip_coef": 0.2}
A2C = {"num_envs": 4, "num_steps": 5, "gae_lambda": 0.95}
TWO_LEVELS = {"num_options": 4, "high_ent_coef": 0.01, "schedule": "both"}
DEFAULTS = {
    "ppo": CLIPPED,
    "ppo_kl": PPO | {"target_kl": 0.01},
    "a2c": A2C,
    "dac_ppo": CLIPPED | TWO_LEVELS | {"update_epochs": 5},
    "dac_a2c": A2C | TWO_LEVELS,
    "ahp_ppo": CLIPPED | {"num_options": 4},
    "ppoc": CLIPPED | {"num_options": 4, "high_ent_coef": 0.01, "xi": 0.01},
    "oc": {"num_envs": 4, "num_steps": 5, "num_options": 4, "ent_coef": 0.01, "xi": 0.01, "epsilon": 0.1}
    | {"target_network_frequency": 1000},
    "iopg": {"max_episode_steps": 30_000, "num_envs": 4, "num_options": 4},
    "ioac": {"num_envs": 4, "num_steps": 5, "num_options": 4},
    "qac": {"num_envs": 4, "num_steps": 5, "advantage": False, "num_action_samples": 8},
}


@every_script
def test_defaults_match_paper(name):
    expected, actual = SHARED | DEFAULTS[name], dataclasses.asdict(import_script(name).Args())
    assert {key: actual[key] for key in expected} == expected


@every_script
def test_weight_initialization(name):
    _, agent, _ = make_agent(name)
    for parameter_name, x in copy_weights(agent).items():
        if ".w" not in parameter_name:
            assert not x.any(), parameter_name
            continue
        gain = 1e-3 if parameter_name.endswith("w3") else 1
        singular_values = torch.linalg.svdvals(x)
        torch.testing.assert_close(singular_values / gain, torch.ones_like(singular_values))
        assert x.dim() == 2 or not torch.equal(x[0], x[1]), "options must start with different weights"


@every_script
@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_networks_match_direct_forward_pass(name, activation):
    _, agent, _ = make_agent(name, activation=activation, hidden_size=8)
    f = getattr(torch, activation)
    for net in exact.randomize_weights(agent).double().children():
        obs = torch.randn(6, 2, 7 if name == "qac" and net is agent.critic else 5).double()  # Q also takes the action
        if net.w1.dim() == 2:
            expected = f(f(obs @ net.w1.T + net.b1) @ net.w2.T + net.b2) @ net.w3.T + net.b3
        else:
            outputs = [
                f(f(obs @ net.w1[o] + net.b1[o]) @ net.w2[o] + net.b2[o]) @ net.w3[o] + net.b3[o] for o in range(4)
            ]
            expected = torch.stack(outputs, -2)
        assert_close(net(obs), expected)


# Distributions


def make_distributions(module, space):
    """One of the script's distributions, and the same from torch.distributions."""
    x = torch.randn(7, 3).double()
    if space == "Discrete":
        return module.Categorical(x.log_softmax(-1)), distributions.Categorical(logits=x)
    std = torch.rand_like(x) + 0.1
    return module.Gaussian(x, std), distributions.Independent(distributions.Normal(x, std), 1)


@every_script
@both_spaces
def test_distributions_match_torch(name, space):
    torch.manual_seed(0)
    actual, expected = make_distributions(import_script(name), space)
    action = expected.sample()
    assert_close(actual.log_prob(action), expected.log_prob(action))
    assert_close(actual.entropy(), expected.entropy())


@both_spaces
def test_kl_divergence_matches_torch(space):
    torch.manual_seed(0)
    module = import_script("ppo_kl")
    (old, torch_old), (new, torch_new) = (make_distributions(module, space) for _ in range(2))
    assert_close(module.compute_kl_divergence(old, new), distributions.kl_divergence(torch_old, torch_new))


@every_script
@both_spaces
def test_action_frequencies_match_sampled_option_policy(name, space):
    case, count = make_case(name, space, epsilon=0.9), 6000
    obs = torch.randn(5).expand(count, -1)
    with torch.no_grad():
        if name in WITH_OPTIONS:
            option, action, *_ = case.module.act(case.agent, obs, torch.full((count,), NONE))
        else:
            option, action = torch.zeros(count, dtype=torch.long), case.module.act(case.agent, obs)
        pi = reference.make_option_policies(case.agent, obs[:1])
    for o in option.unique():
        option_actions = action[option == o]
        if space == "Discrete":
            assert_frequencies(option_actions, pi.probs[0, o])
        else:  # the four quartiles of each dimension, independently
            quartile = (4 * pi.base_dist.cdf(option_actions.unsqueeze(1))[:, o]).long().clamp(max=3)
            assert_frequencies(4 * quartile[:, 0] + quartile[:, 1], torch.full((16,), 1 / 16))


@pytest.fixture(scope="module")
def zero_sample():
    """A state of torch's generator, and the index of an exact 0 in the uniform floats that follow it."""
    torch.manual_seed(0)
    while True:
        state, zeros = torch.get_rng_state(), (torch.rand(2**16) == 0).nonzero()
        if len(zeros):
            return state, zeros[0].item()


@every_script
def test_categorical_sample_with_zero_uniform(name, zero_sample):
    """One uniform sample in 2^24 is 0, so real runs have them. A choice of probability 1 must still be sampled."""
    state, index = zero_sample
    log_probs = torch.full((2**15, 2), -1e4)
    log_probs[:, index % 2] = 0
    torch.set_rng_state(state)
    assert (import_script(name).Categorical(log_probs).sample() == index % 2).all()


# The choice of option


@pytest.mark.parametrize("name", WITH_HIGH_POLICY)
@given(seed=seeds, options=st.integers(1, 6))
def test_high_policy_matches_reference(name, seed, options):
    torch.manual_seed(seed)
    module, agent, _ = make_agent(name, num_options=options, hidden_size=4)
    agent, previous = exact.randomize_weights(agent).double(), torch.arange(NONE, options)
    obs = torch.randn(1 + options, 5).double()
    actual = module.high_policy(agent, obs, previous).log_probs.exp()
    assert_close(actual, reference.compute_high_probs(agent, obs, previous))
    assert_close(actual.sum(-1), torch.ones(1 + options).double())
    assert_close(actual[0], reference.compute_master_probs(agent, obs[0]))


@with_options
@pytest.mark.parametrize("p", [NONE, 0, 2])
def test_option_frequencies_match_high_policy(name, p):
    case, count = make_case(name, epsilon=0.3), 10_000
    obs, previous = torch.randn(5).expand(count, -1), torch.full((count,), p)
    with torch.no_grad():
        option, _, *stop = case.module.act(case.agent, obs, previous)
        assert_frequencies(option, reference.compute_high_probs(case.agent, obs[0:1], previous[0:1])[0])
        if name == "ahp_ppo":
            assert_frequencies(
                stop[0] * (1 + option), reference.compute_choice_probs(case.agent, obs[0:1], previous[0:1])[0]
            )


@with_options
@both_spaces
@pytest.mark.parametrize("logit", [-200.0, 200.0])
def test_saturated_termination_gives_finite_gradients(name, space, logit):
    """In float32, as in training, and on a rollout that such a β would rarely produce."""
    case = sample_case(name, space, ent_coef=0.01)
    set_outputs(case.agent.float().termination, [logit] * 3)
    rollout = type(case.rollout)(*(x.float() if x.is_floating_point() else x for x in case.rollout))
    recorder = exact.Recorder(case.agent)
    metrics = exact.call_update(case.module, case.agent, recorder, rollout, case.args)
    assert get_nonzero_networks(recorder.total) >= {"actor", "critic"}
    assert all(x.isfinite().all() for values in [recorder.total, *metrics] for x in values.values())


# Returns and advantages


@st.composite
def generate_rollouts(draw):
    """Rewards and values, under any mixture of terminations, time limits and the rollout's end."""
    steps, envs = draw(st.integers(1, 9)), draw(st.integers(1, 3))
    ends = draw(st.lists(st.sampled_from([0, 0, 0, 1, 2]), min_size=steps * envs, max_size=steps * envs))
    ends = torch.tensor(ends).view(steps, envs)
    cut = ends > 0
    cut[-1] = True
    generator = torch.Generator().manual_seed(draw(seeds))
    reward, value, next_value = torch.randn(3, steps, envs, generator=generator, dtype=torch.float64)
    return SimpleNamespace(reward=reward, terminated=ends == 2, cut=cut), value, next_value


@given(sample=generate_rollouts(), gamma=st.floats(0, 1), gae_lambda=st.floats(0, 1))
def test_gae_and_returns_match_direct_sums(sample, gamma, gae_lambda):
    (rollout, value, next_value), args = sample, SimpleNamespace(gamma=gamma, gae_lambda=gae_lambda)
    with exact.use_float64():
        returns, advantages = (
            reference.compute_returns(rollout, next_value, args),
            reference.compute_advantages(*sample, args),
        )
        for name in WITH_RETURNS:
            assert_close(import_script(name).compute_returns(rollout, next_value, args), returns)
            if hasattr(import_script(name).Args, "gae_lambda"):
                assert_close(import_script(name).compute_gae(rollout, value, next_value, args), advantages)


def test_direct_sums_match_worked_example():
    """A step, a time limit, a termination and the rollout's end."""
    rollout = SimpleNamespace(reward=torch.tensor([1.0, 2, 3, 4]), terminated=torch.tensor([0, 0, 1, 0]).bool())
    rollout.cut = torch.tensor([0, 1, 1, 1]).bool()
    value, next_value, args = (
        torch.ones(4),
        torch.tensor([10.0, 20, 30, 40]),
        SimpleNamespace(gamma=0.5, gae_lambda=0.5),
    )
    assert reference.compute_returns(rollout, next_value, args).tolist() == [7, 12, 3, 24]
    assert reference.compute_advantages(rollout, value, next_value, args).tolist() == [5 + 11 / 4, 11, 2, 23]


# Losses


@every_script
@both_spaces
def test_update_gradient_matches_reference_loss(name, space):
    """With an inexact critic, λ < 1, standardization and every bonus: what exact.py does not cover."""
    case = sample_case(name, space, vf_coef=0.7, ent_coef=0.11, high_ent_coef=0.23, xi=0.37, epsilon=0.3)
    for weight in case.agent.parameters():
        weight.grad = torch.ones_like(weight)  # a stale gradient from an earlier step
    assert_close(record_gradient(case), compute_reference_gradient(case, reference.LOSSES[name]))


@pytest.mark.parametrize("name", PPO_FAMILY)
def test_gae_target_is_lambda_return_and_affects_only_critic(name):
    case = sample_case(name, gae_target=True)
    assert_close(record_gradient(case), compute_reference_gradient(case, reference.LOSSES[name]))
    assert get_nonzero_networks(
        subtract_tensors(record_gradient(case), record_gradient(replace_settings(case, gae_target=False)))
    ) == {"critic"}


@every_script
@both_spaces
def test_policy_losses_give_no_critic_gradient(name, space):
    case = sample_case(name, space, vf_coef=0.0, ent_coef=0.1)
    assert get_nonzero_networks(record_gradient(case)) == {
        parameter_name.split(".")[0] for parameter_name in copy_weights(case.agent)
    } - {"critic"}


@every_script
@both_spaces
def test_value_losses_give_no_policy_gradient(name, space):
    case = sample_case(name, space)
    assert get_nonzero_networks(
        subtract_tensors(record_gradient(case), record_gradient(replace_settings(case, vf_coef=0.0)))
    ) == {"critic"}


def compute_action_entropy(agent, rollout):
    option = getattr(rollout, "option", torch.zeros_like(rollout.cut, dtype=torch.long))
    return gather_last_dim(reference.make_option_policies(agent, rollout.obs).entropy(), option).mean()


def compute_high_entropy(agent, rollout):
    return reference.compute_entropy(reference.compute_high_probs(agent, rollout.obs, rollout.previous)).mean()


def compute_master_entropy(agent, rollout):
    return reference.compute_entropy(reference.compute_master_probs(agent, rollout.obs)).mean()


def compute_persistence(agent, rollout):
    return -reference.compute_beta(agent, rollout.obs, rollout.previous).mean()


@pytest.mark.parametrize(
    ("name", "setting", "networks", "compute_objective"),
    [
        *((name, "ent_coef", {"actor"}, compute_action_entropy) for name in SCRIPTS if name != "ahp_ppo"),
        ("ahp_ppo", "ent_coef", {"actor", "master", "termination"}, compute_action_entropy),
        *((name, "high_ent_coef", {"master", "termination"}, compute_high_entropy) for name in DAC),
        ("ppoc", "high_ent_coef", {"master"}, compute_master_entropy),
        *((name, "xi", {"termination"}, compute_persistence) for name in ["ppoc", "oc"]),
    ],
)
def test_regularizer_trains_its_networks_and_increases_its_objective(name, setting, networks, compute_objective):
    case = sample_case(name, "Discrete", **{setting: 0.0})
    difference = subtract_tensors(record_gradient(replace_settings(case, **{setting: 1.0})), record_gradient(case))
    assert get_nonzero_networks(difference) == networks
    before = compute_objective(case.agent, case.rollout)
    with torch.no_grad():
        for parameter_name, weight in case.agent.named_parameters():
            weight.sub_(1e-3 * difference[parameter_name])
    assert compute_objective(case.agent, case.rollout) > before


@every_script
def test_gradient_is_clipped_by_global_norm(name):
    case = sample_case(name, schedule="high_only")
    unclipped = record_gradient(case)
    norm = torch.cat([x.flatten() for x in unclipped.values()]).norm().item()
    clipped = record_gradient(replace_settings(case, max_grad_norm=norm / 4))
    torch.testing.assert_close(
        clipped, {parameter_name: x / 4 for parameter_name, x in unclipped.items()}, rtol=1e-4, atol=1e-10
    )


# PPO


def compute_acting_log_prob(name, batch, agent, rollout):
    if name == "ahp_ppo":
        return reference.compute_ahp_log_prob(agent, rollout)
    if batch.mdp.name == "high_":
        return gather_last_dim(reference.compute_high_probs(agent, rollout.obs, rollout.previous), rollout.option).log()
    return reference.compute_action_terms(agent, rollout, SimpleNamespace(ent_coef=0))[0]


@pytest.mark.parametrize("name", PPO_FAMILY)
@both_spaces
def test_initial_probability_ratio_is_one(name, space):
    case = sample_case(name, space)
    batches = record_batches(case)
    assert len(batches) == (2 if name == "dac_ppo" else 1)
    for batch in batches:
        assert_close(batch.old_log_prob, compute_acting_log_prob(name, batch, case.agent, case.rollout).flatten())
        for indices in torch.randperm(36).tensor_split(4):
            assert_close(
                batch.mdp.evaluate(case.agent, *(x[indices] for x in batch.inputs))[0], batch.old_log_prob[indices]
            )


@pytest.mark.parametrize("name", PPO_FAMILY)
def test_surrogate_gradient_is_zero_only_where_clipped(name):
    case = sample_case(name, clip_coef=0.3)
    ratio = torch.tensor([0.6, 0.75, 1.25, 1.4], dtype=torch.float64).repeat(9)
    advantage = torch.tensor([2.0, -2.0], dtype=torch.float64).repeat_interleave(4).repeat(5)[:36]
    is_unclipped = torch.tensor([1] * 8 if name == "ppo_kl" else [1, 1, 1, 0, 0, 1, 1, 1])
    for batch in record_batches(case):
        old = (batch.old_log_prob - ratio.log()).requires_grad_()
        shifted = batch._replace(old_log_prob=old, advantage=advantage)
        loss, metrics = case.module.compute_ppo_loss(case.agent, shifted, torch.arange(8), case.args)
        assert_close(torch.autograd.grad(loss, old)[0][:8], is_unclipped * (ratio * advantage)[:8] / 8)
        if name != "ppo_kl":
            assert metrics["clipfrac"] == 0.5
            assert_close(metrics["approx_kl"], (ratio - 1 - ratio.log()).mean())


@pytest.mark.parametrize("name", PPO_FAMILY)
def test_each_epoch_uses_new_permutation_of_samples(name, monkeypatch):
    case, minibatches = sample_case(name, update_epochs=2, num_minibatches=5, schedule="high_only"), []
    monkeypatch.setattr(
        case.module, "compute_gradients", lambda agent, batch, indices, args: minibatches.append(indices.tolist())
    )
    record_gradient(case)
    first, second = ([index for indices in epoch for index in indices] for epoch in [minibatches[:5], minibatches[5:]])
    assert len(minibatches) == 10 and first != second
    assert sorted(first) == sorted(second) == list(range(36))


@both_spaces
def test_ppo_kl_penalty_is_c_times_exact_kl(space):
    case = sample_case("ppo_kl", space)
    (batch,), indices, obs = record_batches(case), torch.randperm(36)[:9], case.rollout.obs.flatten(0, 1)
    old = copy.deepcopy(case.agent)
    exact.randomize_weights(case.agent)
    kl = distributions.kl_divergence(
        reference.make_option_policies(old, obs[indices]), reference.make_option_policies(case.agent, obs[indices])
    )

    def compute_gradient_at(c):
        case.agent.kl_coef.fill_(c)
        return exact.compute_gradient(
            case.module.compute_ppo_loss(case.agent, batch, indices, case.args)[0], case.agent
        )

    assert_close(
        subtract_tensors(compute_gradient_at(3), compute_gradient_at(0)),
        exact.compute_gradient(3 * kl.mean(), case.agent),
    )


@both_spaces
@pytest.mark.parametrize(("kl_to_target_ratio", "c"), [(1.51, 2), (1.49, 1), (1 / 1.49, 1), (1 / 1.51, 0.5)])
def test_ppo_kl_adapts_coefficient_after_last_epoch(space, kl_to_target_ratio, c):
    case = sample_case("ppo_kl", space, update_epochs=3, num_minibatches=2)

    def update_copy(**settings):
        torch.manual_seed(0)
        agent = copy.deepcopy(case.agent)
        case.module.update(
            agent, torch.optim.SGD(agent.parameters(), 0.01), case.rollout, replace_settings(case, **settings).args
        )
        return agent

    old, new = (reference.make_option_policies(agent, case.rollout.obs) for agent in [case.agent, update_copy()])
    kl = distributions.kl_divergence(old, new).mean().item()
    assert case.agent.kl_coef == 1
    assert update_copy(target_kl=kl / kl_to_target_ratio).kl_coef == c


# DAC


@pytest.mark.parametrize("name", DAC)
@pytest.mark.parametrize(
    ("schedule", "iteration", "loss"),
    [
        *(("alternate", n, reference.compute_high_loss if n % 2 else reference.compute_low_loss) for n in range(4)),
        *(("high_only", n, reference.compute_high_loss) for n in range(2)),
    ],
)
def test_schedule_selects_mdp_loss(name, schedule, iteration, loss):
    case = sample_case(name, schedule=schedule)
    assert_close(record_gradient(case, iteration=iteration), compute_reference_gradient(case, loss))


@pytest.mark.parametrize("name", DAC)
def test_deliberation_cost_changes_only_one_step_high_advantage(name):
    case = sample_case(name, deliberation_cost=0.4)
    assert_close(record_gradient(case), compute_reference_gradient(case, reference.compute_dac_loss))
    assert get_nonzero_networks(
        subtract_tensors(record_gradient(case), record_gradient(replace_settings(case, deliberation_cost=0.0)))
    ) == {"master", "termination"}


def test_dac_ppo_trains_mdps_in_random_order():
    case = sample_case("dac_ppo")
    orders = [[batch.mdp.name for batch in record_batches(case)] for _ in range(100)]
    assert all(sorted(order) == ["high_", "low_"] for order in orders)
    assert_frequencies(torch.tensor([order[0] == "low_" for order in orders]).long(), torch.tensor([0.5, 0.5]))


def test_dac_ppo_builds_both_batches_before_training(monkeypatch):
    case, actual = sample_case("dac_ppo"), {}
    before = {batch.mdp.name: (batch.old_log_prob, batch.advantage, batch.target) for batch in record_batches(case)}

    def record_and_randomize(agent, batch, optimizer, args):
        actual[batch.mdp.name] = batch.old_log_prob, batch.advantage, batch.target
        exact.randomize_weights(agent)
        return []

    monkeypatch.setattr(case.module, "run_ppo_epochs", record_and_randomize)
    record_gradient(case)
    assert_close(actual, before)


# AHP and OC


def test_ahp_master_has_no_gradient_where_option_continues():
    case = sample_case("ahp_ppo")
    (batch,) = record_batches(case)
    for stop, networks in [(False, set()), (True, {"master"})]:
        indices = (case.rollout.stop.flatten() == stop).nonzero().flatten()
        loss, _ = case.module.compute_ppo_loss(case.agent, batch, indices, case.args)
        assert get_nonzero_networks(exact.compute_gradient(loss, case.agent)) == networks | {
            "termination",
            "actor",
            "raw_std",
            "critic",
        }


def test_oc_return_bootstraps_from_target_network():
    case = sample_case("oc")
    target = exact.randomize_weights(copy.deepcopy(case.agent))
    assert_close(
        record_gradient(case, target=target), compute_reference_gradient(case, reference.compute_oc_loss, target=target)
    )
    assert all(weight.grad is None for weight in target.parameters())


# IOPG


def make_random_episode(module, agent, steps):
    obs = torch.randn(steps + 1, 5)
    action = reference.make_option_policies(agent, obs[:-1]).sample()[:, 0]
    last, unused = torch.arange(steps) == steps - 1, torch.zeros(steps, dtype=torch.long)
    return module.Rollout(obs[:-1], unused, unused, action, torch.randn(steps), obs[1:], last, last)


@given(seed=seeds, steps=st.integers(1, 20), options=st.integers(1, 5), discrete=st.booleans())
def test_iopg_occupancy_matches_sequential_recursion(seed, steps, options, discrete):
    torch.manual_seed(seed)
    with exact.use_float64():
        module, agent, args = make_agent("iopg", 3, discrete, num_options=options, hidden_size=4)
        episode = make_random_episode(module, exact.randomize_weights(agent), steps)
        log_pi = reference.compute_log_pi(agent, episode.obs, episode.action)
        log_m = module.compute_log_occupancy(agent, episode.obs, log_pi, torch.arange(options).unsqueeze(0))
        assert_close(log_m.exp(), reference.infer_occupancy(agent, episode.obs, episode.action)[0])
        actual, expected = (
            module.compute_iopg_loss(agent, episode, args)[0],
            reference.compute_iopg_loss(agent, episode, args),
        )
        assert_close(actual, expected)
        assert_close(exact.compute_gradient(actual, agent), exact.compute_gradient(expected, agent))


def test_iopg_occupancy_precision(monkeypatch):
    torch.manual_seed(0)
    module, agent, args = make_agent("iopg", 17, hidden_size=8)
    episode = make_random_episode(module, exact.randomize_weights(agent), 1000)
    actual = exact.compute_gradient(module.compute_iopg_loss(agent, episode, args)[0], agent)

    # The direct sum is quadratic in the length, and has its own test.
    monkeypatch.setattr(reference, "compute_returns", torch.no_grad()(module.compute_returns))
    episode = module.Rollout(*(x.double() if x.is_floating_point() else x for x in episode))
    expected = exact.compute_gradient(reference.compute_iopg_loss(agent.double(), episode, args), agent)
    for parameter_name, x in expected.items():
        assert (actual[parameter_name] - x).norm() < 1e-3 * x.norm(), parameter_name


# Metrics


@with_options
def test_policy_metrics_match_worked_example(name):
    case = make_case(name)
    set_outputs(case.agent.termination, torch.tensor([0.1, 0.2, 0.7]).logit())
    case.agent.raw_std.data = torch.tensor([[1.0, 3], [4, 4], [9, 9]]).expm1().log()
    # The first environment runs 0 0 1 | 1 1, with a new episode at the bar. The second continues option 1.
    option = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 0, 0]]).T
    previous = torch.tensor([[NONE, 0, 0, NONE, 1], [1, 1, 1, 1, 0]]).T
    rollout = SimpleNamespace(obs=torch.randn(5, 2, 5), previous=previous, option=option)
    metrics = case.module.compute_policy_metrics(case.agent, rollout, case.args)
    expected = {"options/share_0": 0.4, "options/share_1": 0.6, "options/share_2": 0, "options/duration": 10 / 4}
    expected |= {"options/beta": (3 * 0.1 + 5 * 0.2) / 8, "charts/action_std": 0.4 * 2 + 0.6 * 4}
    assert {tag: (total / count).item() for tag, (total, count) in metrics.items()} == pytest.approx(expected)


@pytest.mark.parametrize("name", FLAT)
def test_initial_action_std_is_softplus_of_zero(name):
    module, agent, _ = make_agent(name)
    assert module.compute_policy_metrics(agent)["charts/action_std"].item() == pytest.approx(math.log(2))


@every_script
def test_init_raw_std_sets_every_action_std(name):
    _, agent, _ = make_agent(name, init_raw_std=math.log(math.expm1(0.4)))
    std = reference.make_option_policies(agent, torch.randn(1, 5)).stddev
    torch.testing.assert_close(std, torch.full_like(std, 0.4))


@every_script
def test_explained_variance_matches_reference(name):
    """With a constant added to the critic, which explained variance ignores where no return bootstraps."""
    case = sample_case(name, gamma=0.0, schedule="alternate")
    rollout, option = case.rollout, getattr(case.rollout, "option", None)
    with torch.no_grad():
        value = case.agent.critic(torch.cat([rollout.obs, rollout.action], -1) if name == "qac" else rollout.obs)
        case.agent.critic.b3 += 5
    if value.shape[-1] > 1:
        value = gather_last_dim(value, 1 + rollout.previous if name == "ahp_ppo" else option)
    expected = 1 - (rollout.reward - value.view_as(rollout.reward)).var() / rollout.reward.var()
    metrics = exact.call_update(case.module, case.agent, exact.Recorder(case.agent), rollout, case.args)
    [actual] = [x for entry in metrics for tag, x in entry.items() if tag.endswith("explained_variance")]
    assert actual.item() == pytest.approx(expected.item(), rel=1e-6)
