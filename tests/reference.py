"""Reference implementations of the equations, with probabilities, loops and torch.distributions.

They read an agent's networks and call none of a script's functions.
"""

import torch
import torch.nn.functional as F
from torch import distributions

NONE = -1


def gather_last_dim(values, index):
    return values.gather(-1, index.unsqueeze(-1)).squeeze(-1)


def compute_initiable_q(agent, obs):
    """OC's Q(s,·), with -inf for the options that cannot start in s, if the agent has a `mask_options`."""
    q = agent.critic(obs)
    return agent.mask_options(obs, q) if hasattr(agent, "mask_options") else q


def compute_master_probs(agent, obs):
    """π(·|s), (..., O). A flat agent is the case of one option."""
    if hasattr(agent, "master"):
        return agent.master(obs).softmax(-1)
    if not hasattr(agent, "epsilon"):
        return torch.ones_like(obs[..., :1])
    q = compute_initiable_q(agent, obs)
    uniform = torch.zeros_like(q).masked_fill(q.isneginf(), -torch.inf).softmax(-1)
    return agent.epsilon * uniform + (1 - agent.epsilon) * F.one_hot(q.argmax(-1), q.shape[-1]).to(q.dtype)


def compute_beta(agent, obs, previous):
    """β_p(s), which is 1 for #."""
    if not hasattr(agent, "termination"):
        return torch.ones_like(obs[..., 0])
    return torch.where(
        previous == NONE, 1, gather_last_dim(agent.termination(obs)[..., 0].sigmoid(), previous.clamp(min=0))
    )


def compute_choice_probs(agent, obs, previous):
    """The probability of continuing, then of stopping and sampling each option: (..., 1 + O)."""
    stop = compute_beta(agent, obs, previous).unsqueeze(-1)
    return torch.cat([1 - stop, stop * compute_master_probs(agent, obs)], -1)


def compute_high_probs(agent, obs, previous):
    """π^H(·|p,s), (..., O)."""
    probabilities = compute_choice_probs(agent, obs, previous)
    return probabilities[..., 1:] + probabilities[..., :1] * F.one_hot(previous + 1, probabilities.shape[-1])[..., 1:]


def make_option_policies(agent, obs):
    """Every option's π_o(·|s), as one distribution of batch shape (..., O)."""
    head = agent.actor(obs) if hasattr(agent, "termination") else agent.actor(obs).unsqueeze(-2)
    if agent.raw_std is None:
        return distributions.Categorical(logits=head)
    return distributions.Independent(distributions.Normal(head.tanh(), agent.raw_std.exp().log1p()), 1)


def compute_log_pi(agent, obs, action):
    """log π_o(a|s) for every option, (..., O)."""
    return make_option_policies(agent, obs).log_prob(action.unsqueeze(obs.dim() - 1))


def compute_entropy(probs):
    return -(probs * probs.clamp(min=1e-300).log()).sum(-1)


def compute_forward_sum(x, cut, discount, last):
    """Σ_k discount^k·x_{t+k} up to the next cut, plus `last` there, discounted once more. All are (T, ...)."""
    total = torch.zeros_like(x)
    for start in range(len(x)):
        is_active = torch.ones_like(cut[0])
        for t in range(start, len(x)):
            total[start] += is_active * discount ** (t - start) * (x[t] + discount * last[t] * cut[t])
            is_active = is_active & ~cut[t]
    return total


@torch.no_grad()
def compute_returns(rollout, next_value, args):
    return compute_forward_sum(rollout.reward, rollout.cut, args.gamma, torch.where(rollout.terminated, 0, next_value))


@torch.no_grad()
def compute_lambda_returns(rollout, next_value, args):
    """The GAE return by its other definition: r + γ·((1 - λ)·v(s') + λ·G_{t+1})."""
    total = torch.zeros_like(next_value)
    for t in reversed(range(len(total))):
        mixed = (1 - args.gae_lambda) * next_value[t] + args.gae_lambda * total[(t + 1) % len(total)]
        total[t] = rollout.reward[t] + args.gamma * ~rollout.terminated[t] * torch.where(
            rollout.cut[t], next_value[t], mixed
        )
    return total


@torch.no_grad()
def compute_advantages(rollout, value, next_value, args):
    delta = rollout.reward + args.gamma * torch.where(rollout.terminated, 0, next_value) - value
    return compute_forward_sum(delta, rollout.cut, args.gamma * args.gae_lambda, torch.zeros_like(delta))


def infer_occupancy(agent, obs, action, initial=None):
    """IOPG's m_t, (T, O), and log L_t, (T,), one step at a time. `initial` replaces m_0 = π(·|s_0)."""
    density = compute_log_pi(agent, obs, action).exp()
    transitions = torch.stack(
        [compute_high_probs(agent, obs, torch.full((len(obs),), o)) for o in range(density.shape[1])], 1
    )
    m, likelihoods = [compute_master_probs(agent, obs[0]) if initial is None else initial], []
    for t in range(len(obs)):
        likelihoods.append((m[t] * density[t]).sum())
        posterior = m[t] * density[t] / likelihoods[t]
        if t + 1 < len(obs):
            m.append(posterior @ transitions[t + 1])
    return torch.stack(m), torch.stack(likelihoods).log()


# Each script's whole loss. At the rollout's own weights, PPO's surrogate has the gradient of -A·log π.


def compute_actor_critic_loss(log_prob, advantage, value, target, args):
    return -(advantage.detach() * log_prob).mean() + args.vf_coef * 0.5 * ((value - target) ** 2).mean()


def compute_estimates(rollout, value, next_value, args):
    """The advantage, which only the PPO family standardizes, the value and its target."""
    advantage = compute_advantages(rollout, value, next_value, args)
    if hasattr(args, "update_epochs"):
        centered = advantage - advantage.mean()
        advantage = centered / ((centered**2).mean().sqrt() + 1e-8)
    compute_target = compute_lambda_returns if getattr(args, "gae_target", False) else compute_returns
    return advantage, value, compute_target(rollout, next_value, args)


def compute_action_terms(agent, rollout, args):
    """log π_o(a|s), and the entropy bonus on π_o."""
    option = getattr(rollout, "option", torch.zeros_like(rollout.cut, dtype=torch.long))
    bonus = args.ent_coef * gather_last_dim(make_option_policies(agent, rollout.obs).entropy(), option).mean()
    return gather_last_dim(compute_log_pi(agent, rollout.obs, rollout.action), option), bonus


def compute_high_value(agent, obs, previous):
    return (compute_high_probs(agent, obs, previous).detach() * agent.critic(obs)).sum(-1)


@torch.no_grad()
def compute_next_low_value(agent, rollout):
    value = compute_high_value(agent, rollout.next_obs, rollout.option)
    for t, n in (~rollout.cut).nonzero():
        value[t, n] = agent.critic(rollout.obs[t + 1, n])[rollout.option[t + 1, n]]
    return value


def compute_termination_loss(agent, rollout, args):
    with torch.no_grad():
        q = agent.critic(rollout.obs)
        bracket = (
            gather_last_dim(q, rollout.previous.clamp(min=0))
            - (compute_master_probs(agent, rollout.obs) * q).sum(-1)
            + args.xi
        )
    return (compute_beta(agent, rollout.obs, rollout.previous) * bracket)[
        rollout.previous != NONE
    ].sum() / bracket.numel()


def compute_flat_loss(agent, rollout, args):
    log_prob, bonus = compute_action_terms(agent, rollout, args)
    value, next_value = agent.critic(rollout.obs)[..., 0], agent.critic(rollout.next_obs)[..., 0]
    return compute_actor_critic_loss(log_prob, *compute_estimates(rollout, value, next_value, args), args) - bonus


def compute_high_loss(agent, rollout, args):
    pi = compute_high_probs(agent, rollout.obs, rollout.previous)
    value, next_value = (
        compute_high_value(agent, rollout.obs, rollout.previous),
        compute_high_value(agent, rollout.next_obs, rollout.option),
    )
    advantage, value, target = compute_estimates(rollout, value, next_value, args)
    for t, n in (rollout.option != rollout.previous).nonzero():
        advantage[t, n] -= 0 if rollout.previous[t, n] == NONE else args.deliberation_cost
    loss = compute_actor_critic_loss(gather_last_dim(pi, rollout.option).log(), advantage, value, target, args)
    return loss - args.high_ent_coef * compute_entropy(pi).mean()


def compute_low_estimates(agent, rollout, args):
    return compute_estimates(
        rollout,
        gather_last_dim(agent.critic(rollout.obs), rollout.option),
        compute_next_low_value(agent, rollout),
        args,
    )


def compute_low_loss(agent, rollout, args):
    log_prob, bonus = compute_action_terms(agent, rollout, args)
    return compute_actor_critic_loss(log_prob, *compute_low_estimates(agent, rollout, args), args) - bonus


def compute_dac_loss(agent, rollout, args):
    return compute_high_loss(agent, rollout, args) + compute_low_loss(agent, rollout, args)


def compute_ahp_log_prob(agent, rollout):
    stop, pi = (
        compute_beta(agent, rollout.obs, rollout.previous),
        gather_last_dim(compute_master_probs(agent, rollout.obs), rollout.option),
    )
    return torch.where(rollout.stop, stop * pi, 1 - stop).log() + gather_last_dim(
        compute_log_pi(agent, rollout.obs, rollout.action), rollout.option
    )


def compute_ahp_loss(agent, rollout, args):
    _, bonus = compute_action_terms(agent, rollout, args)
    bonus = bonus + args.ent_coef * compute_entropy(compute_choice_probs(agent, rollout.obs, rollout.previous)).mean()
    value = gather_last_dim(agent.critic(rollout.obs), rollout.previous + 1)
    next_value = gather_last_dim(agent.critic(rollout.next_obs), rollout.option + 1)
    return (
        compute_actor_critic_loss(
            compute_ahp_log_prob(agent, rollout), *compute_estimates(rollout, value, next_value, args), args
        )
        - bonus
    )


def compute_ppoc_loss(agent, rollout, args):
    pi, advantage = compute_master_probs(agent, rollout.obs), compute_low_estimates(agent, rollout, args)[0]
    probability = gather_last_dim(pi, rollout.option)
    is_initiable = probability > 0  # an option may continue outside its initiation set
    master_loss = -(advantage[is_initiable] * probability[is_initiable].log()).sum() / advantage.numel()
    master_loss = master_loss - args.high_ent_coef * compute_entropy(pi).mean()
    return compute_low_loss(agent, rollout, args) + compute_termination_loss(agent, rollout, args) + master_loss


def compute_oc_loss(agent, rollout, args, target=None):
    target = target or agent
    q, stop = target.critic(rollout.next_obs), compute_beta(target, rollout.next_obs, rollout.option)
    max_q = compute_initiable_q(target, rollout.next_obs).max(-1).values
    g = compute_returns(rollout, (1 - stop) * gather_last_dim(q, rollout.option) + stop * max_q, args)
    log_prob, bonus = compute_action_terms(agent, rollout, args)
    value = gather_last_dim(agent.critic(rollout.obs), rollout.option)
    return (
        compute_actor_critic_loss(log_prob, g - value, value, g, args)
        - bonus
        + compute_termination_loss(agent, rollout, args)
    )


def compute_iopg_loss(agent, episode, args):
    m, log_likelihood = infer_occupancy(agent, episode.obs, episode.action)
    value, g = agent.critic(episode.obs)[:, 0], compute_returns(episode, agent.critic(episode.next_obs)[:, 0], args)
    bonus = args.ent_coef * (m.detach() * make_option_policies(agent, episode.obs).entropy()).sum(-1).mean()
    return compute_actor_critic_loss(log_likelihood, g - value, value, g, args) - bonus


def compute_td_target(rollout, next_value, args):
    return rollout.reward + args.gamma * torch.where(rollout.terminated, 0, next_value.detach())


def compute_ioac_loss(agent, rollout, args):
    """An episode that began before the rollout starts from a constant, uniform m."""
    m = rollout.obs.new_zeros(*rollout.cut.shape, args.num_options)
    log_likelihood = torch.zeros_like(rollout.reward)
    for n, previous in enumerate(rollout.previous.T.tolist()):
        starts = [t for t, p in enumerate(previous) if t == 0 or p == NONE]
        for start, end in zip(starts, [*starts[1:], None], strict=True):
            initial = None if previous[start] == NONE else m.new_ones(args.num_options) / args.num_options
            index = slice(start, end), n
            m[index], log_likelihood[index] = infer_occupancy(agent, rollout.obs[index], rollout.action[index], initial)
    value = agent.critic(rollout.obs)[..., 0]
    target = compute_td_target(rollout, agent.critic(rollout.next_obs)[..., 0], args)
    bonus = args.ent_coef * (m.detach() * make_option_policies(agent, rollout.obs).entropy()).sum(-1).mean()
    return compute_actor_critic_loss(log_likelihood, target - value, value, target, args) - bonus


def compute_action_value(agent, obs, action):
    if agent.raw_std is None:
        return gather_last_dim(agent.critic(obs), action)
    return agent.critic(torch.cat([obs, action], -1))[..., 0]


def compute_mean_action_value(agent, obs):
    """E_a Q(s,a). For Box actions it is the mean over the two nodes of exact.use_quadrature_noise."""
    pi = make_option_policies(agent, obs)
    if agent.raw_std is None:
        return (pi.probs[..., 0, :] * agent.critic(obs)).sum(-1)
    return sum(compute_action_value(agent, obs, (pi.mean + z * pi.stddev)[..., 0, :]) for z in [-1, 1]) / 2


def compute_qac_loss(agent, rollout, args):
    log_prob, bonus = compute_action_terms(agent, rollout, args)
    value = compute_action_value(agent, rollout.obs, rollout.action)
    baseline = compute_mean_action_value(agent, rollout.obs) if args.advantage else 0
    target = compute_td_target(rollout, compute_mean_action_value(agent, rollout.next_obs), args)
    return compute_actor_critic_loss(log_prob, value - baseline, value, target, args) - bonus


LOSSES = {
    **dict.fromkeys(["ppo", "ppo_kl", "a2c"], compute_flat_loss),
    **dict.fromkeys(["dac_ppo", "dac_a2c"], compute_dac_loss),
    "ahp_ppo": compute_ahp_loss,
    "ppoc": compute_ppoc_loss,
    "oc": compute_oc_loss,
    "iopg": compute_iopg_loss,
    "ioac": compute_ioac_loss,
    "qac": compute_qac_loss,
}
