"""DAC+PPO: the Double Actor-Critic (Zhang and Whiteson, 2019), with PPO for both actors.

An agent with options acts in two MDPs at once (§3). In the high MDP the state is (p, s), the action is the option o,
and the policy π^H combines the master and the terminations. In the low MDP the state is (s, o), the action is a, and
the policy is π_o. Unmodified PPO trains each MDP, on the same samples, and one critic serves both (Proposition 2).

    s, a, s'   obs, action, next_obs    o, p, #   option, previous, NONE    q(s,o) = v^L(s,o)   agent.critic
    π(o|s)     master_policy            β_p(s)    termination_logit
    π^H        high_policy              π_o(a|s)  low_policy

Shapes: T steps, N environments, B = T·N samples, A action size, O options.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if ((ROOT := Path(__file__).resolve().parent.parent) / "dacrl").is_dir() and "dacrl" not in sys.modules:
    sys.path.insert(0, str(ROOT))  # in a clone, import from that clone
from dacrl.common import Envs, FusedAdam, Run, RunArgs, RunResult, UserError, compilable, parse

Metrics = dict[str, Tensor]
LOG_ZERO = -1e30  # replaces the -inf of a masked logit wherever that would give NaN, as in 0·log 0
NONE = -1  # the paper's dummy option #, which is the previous option at an episode's first step


@dataclass(frozen=True)
class Args(RunArgs):
    """Train an agent, and write its logs and checkpoints to a run directory."""

    env_id: str = "HalfCheetah-v5"  # a Gymnasium id, module:Env-v0, or dm_control/cheetah-run-v0
    total_timesteps: int = 2_000_000  # summed over environments, and rounded up to whole rollouts
    seed: int = 1  # the same seed gives the same run
    hidden_size: int = 64  # units in each of a network's two hidden layers
    activation: Literal["tanh", "relu"] = "tanh"  # the paper's dm_control runs use relu
    init_raw_std: float = 0.0  # a Box action's initial std is softplus of this: 0.69 at 0, and 0.40 at -0.7
    learning_rate: float = 3e-4  # Adam's step size
    anneal_lr: bool = False  # decay the learning rate linearly to 0
    max_grad_norm: float = 0.5  # the gradient is clipped to this norm
    norm_obs: bool = True  # standardize observations by their running mean and std
    norm_reward: bool = False  # divide rewards by the running std of the discounted return
    gamma: float = 0.99  # the discount factor γ
    vf_coef: float = 1.0  # coefficient of the value loss, 0.5·MSE
    ent_coef: float = 0.0  # coefficient of the entropy bonus on actions

    num_envs: int = 1  # N, the number of parallel environments
    num_steps: int = 2048  # T, steps of each environment in a rollout
    gae_lambda: float = 0.95  # GAE's λ
    gae_target: bool = False  # use the GAE return A + v as the value target, instead of the return G
    num_minibatches: int = 32  # gradient steps in an epoch
    update_epochs: int = 5  # epochs on a rollout, for each MDP
    clip_coef: float = 0.2  # the surrogate clips the probability ratio to [1 - clip_coef, 1 + clip_coef]

    num_options: int = 4  # O, the number of options
    high_ent_coef: float = 0.01  # coefficient of the entropy bonus on the high policy
    deliberation_cost: float = 0.0  # η (not in the paper), subtracted from the standardized A^H when o changes
    schedule: Literal["both", "alternate", "high_only"] = "both"  # train both MDPs, one in turn, or only π^H

    def __post_init__(self) -> None:
        self.check_range("hidden_size", "num_envs", "num_steps", "update_epochs", low=1)
        self.check_range("num_minibatches", low=1, high=self.num_envs * self.num_steps)
        self.check_range("num_options", low=1, high=256)
        self.check_range("init_raw_std", low=-20, high=20)
        self.check_range("gae_lambda", low=0, high=1)
        self.check_range("max_grad_norm", low=1e-12)
        self.check_range("clip_coef", low=1e-12, high=1e6)
        self.check_range("learning_rate", "vf_coef", "ent_coef", "high_ent_coef", "deliberation_cost", low=0, high=1e6)
        self.check_task_switch(rollout_size=self.num_envs * self.num_steps)
        unit_bytes = 12 * self.num_envs * self.num_steps + 64 * self.hidden_size  # a unit's activations and weights
        if self.num_options * self.hidden_size * unit_bytes + 4000 * self.num_steps > 256e9:  # 4 kB a step
            raise UserError("the run needs over 256 GB. Lower --num-steps, --num-envs, --num-options or --hidden-size.")


# Networks


def init_linear(inputs: int, outputs: int, gain: float = 1) -> tuple[nn.Parameter, nn.Parameter]:
    weight = nn.init.orthogonal_(torch.empty(outputs, inputs), gain)
    return nn.Parameter(weight), nn.Parameter(torch.zeros(outputs))


class MLP(nn.Module):
    """Two hidden layers: (..., inputs) -> (..., outputs)."""

    def __init__(self, inputs: int, outputs: int, args: Args) -> None:
        super().__init__()
        self.activation = torch.tanh if args.activation == "tanh" else torch.relu
        self.w1, self.b1 = init_linear(inputs, args.hidden_size)
        self.w2, self.b2 = init_linear(args.hidden_size, args.hidden_size)
        self.w3, self.b3 = init_linear(args.hidden_size, outputs, gain=1e-3)

    def forward(self, x: Tensor) -> Tensor:
        x = self.activation(F.linear(x, self.w1, self.b1))
        x = self.activation(F.linear(x, self.w2, self.b2))
        return F.linear(x, self.w3, self.b3)


def init_stacked_linear(count: int, inputs: int, outputs: int, gain: float = 1) -> tuple[nn.Parameter, nn.Parameter]:
    weights = [nn.init.orthogonal_(torch.empty(inputs, outputs), gain) for _ in range(count)]
    return nn.Parameter(torch.stack(weights)), nn.Parameter(torch.zeros(count, 1, outputs))


class OptionMLPs(nn.Module):
    """One MLP for each option. The weights are stacked because one batched matmul is faster than O nn.Linear calls."""

    def __init__(self, inputs: int, outputs: int, args: Args) -> None:
        super().__init__()
        self.activation = torch.tanh if args.activation == "tanh" else torch.relu
        self.w1, self.b1 = init_stacked_linear(args.num_options, inputs, args.hidden_size)
        self.w2, self.b2 = init_stacked_linear(args.num_options, args.hidden_size, args.hidden_size)
        self.w3, self.b3 = init_stacked_linear(args.num_options, args.hidden_size, outputs, gain=1e-3)

    def forward(self, obs: Tensor) -> Tensor:  # (..., inputs) -> (..., O, outputs)
        x = obs.flatten(0, -2).expand(self.w1.shape[0], -1, -1)  # (O, B, inputs)
        x = self.activation(torch.baddbmm(self.b1, x, self.w1))
        x = self.activation(torch.baddbmm(self.b2, x, self.w2))
        x = torch.baddbmm(self.b3, x, self.w3).transpose(0, 1)  # (B, O, outputs)
        return x.view(obs.shape[:-1] + x.shape[1:])


class Agent(nn.Module):
    def __init__(self, envs: Envs, args: Args) -> None:
        super().__init__()
        self.master = MLP(envs.obs_size, args.num_options, args)
        self.termination = OptionMLPs(envs.obs_size, 1, args)
        self.actor = OptionMLPs(envs.obs_size, envs.action_size, args)
        raw_std = torch.full((args.num_options, envs.action_size), args.init_raw_std)
        self.raw_std = None if envs.discrete else nn.Parameter(raw_std)
        self.critic = MLP(envs.obs_size, args.num_options, args)


# Policies. The distributions are handwritten because torch.distributions is several times slower on one sample.


def gather_last_dim(values: Tensor, index: Tensor) -> Tensor:
    """values[..., index] for each sample: (..., K), (...) -> (...)."""
    return values.take_along_dim(index.unsqueeze(-1), -1).squeeze(-1)


class Categorical(NamedTuple):
    log_probs: Tensor  # (..., K)

    def sample(self) -> Tensor:
        uniform = torch.rand_like(self.log_probs).clamp(min=1e-30)  # 0 would exclude even a choice of probability 1
        return (self.log_probs - (-uniform.log()).log()).argmax(-1)  # the Gumbel-max trick

    def log_prob(self, choice: Tensor) -> Tensor:
        return gather_last_dim(self.log_probs, choice)

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs.clamp(min=LOG_ZERO)).sum(-1)


class Gaussian(NamedTuple):
    mean: Tensor  # (..., A)
    std: Tensor  # (..., A)

    def sample(self) -> Tensor:
        return self.mean + self.std * torch.randn_like(self.mean)

    def log_prob(self, action: Tensor) -> Tensor:
        z = (action - self.mean) / self.std
        return -(0.5 * z * z + self.std.log() + 0.5 * math.log(2 * math.pi)).sum(-1)

    def entropy(self) -> Tensor:
        return (self.std.log() + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)


def master_policy(agent: Agent, obs: Tensor) -> Categorical:
    return Categorical(agent.master(obs).log_softmax(-1))


def termination_logit(agent: Agent, obs: Tensor, previous: Tensor) -> Tensor:
    """The logit of β_p(s): only the previous option can terminate, and # always does (sigmoid(1e4) is exactly 1)."""
    logit = gather_last_dim(agent.termination(obs).squeeze(-1), previous.clamp(min=0))
    return logit.masked_fill(previous == NONE, 1e4)


def high_policy(agent: Agent, obs: Tensor, previous: Tensor) -> Categorical:
    """π^H(o|p,s) = (1 - β_p(s))·[o = p] + β_p(s)·π(o|s) (§3), in log space because β saturates."""
    logit = termination_logit(agent, obs, previous).unsqueeze(-1)
    log_resample = (F.logsigmoid(logit) + master_policy(agent, obs).log_probs).clamp(min=LOG_ZERO)  # (..., O)
    is_previous = previous.unsqueeze(-1) == torch.arange(log_resample.shape[-1], device=obs.device)
    return Categorical(torch.where(is_previous, torch.logaddexp(F.logsigmoid(-logit), log_resample), log_resample))


def low_policy(agent: Agent, obs: Tensor, option: Tensor) -> Categorical | Gaussian:
    """π_o(·|s). A Gaussian's mean is in [-1, 1], which Envs maps to the bounds of the action space."""
    head = gather_last_dim(agent.actor(obs).mT, option.unsqueeze(-1))  # (..., A)
    if agent.raw_std is None:
        return Categorical(head.log_softmax(-1))
    return Gaussian(head.tanh(), F.softplus(agent.raw_std[option]))


@compilable
def act(agent: Agent, obs: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
    option = high_policy(agent, obs, previous).sample()
    return option, low_policy(agent, obs, option).sample()


# Rollout


class Rollout(NamedTuple):
    """Every field is (T, N, ...)."""

    obs: Tensor
    previous: Tensor
    option: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor  # s', before any reset
    terminated: Tensor  # True where s' is a terminal state
    cut: Tensor  # True where the return recursion stops: terminated, truncated, or the last step of the rollout


def collect_rollout(agent: Agent, envs: Envs, option: Tensor, args: Args) -> Rollout:
    steps = []
    with torch.inference_mode():
        for _ in range(args.num_steps):
            obs = envs.obs
            previous = option.masked_fill(envs.first, NONE)  # envs.first is True at an episode's first step
            option, action = act(agent, obs, previous)
            reward, next_obs, terminated, done = envs.step(action)
            steps.append((obs, previous, option, action, reward, next_obs, terminated, done))
    rollout = Rollout(*map(torch.stack, zip(*steps, strict=True)))
    rollout.cut[-1] = True
    return rollout


def compute_discounted_sum(x: Tensor, discount: Tensor) -> Tensor:
    """y_t = x_t + discount_t·y_{t+1}. A prefix scan, because its log T passes are faster than T steps of Python."""
    y, discount, span = x.clone(), discount.clone(), 1
    while span < len(y):  # y_t holds its first `span` terms, and discount_t is the factor on the remaining terms
        y[:-span] += discount[:-span] * y[span:]
        discount[:-span] = discount[:-span] * discount[span:]
        span *= 2
    return y


def compute_returns(rollout: Rollout, next_value: Tensor, args: Args) -> Tensor:
    """G_t = r_t + γ·G_{t+1}. Where the recursion stops and s' is not terminal, it bootstraps from v(s')."""
    bootstrap = next_value * (rollout.cut & ~rollout.terminated)
    return compute_discounted_sum(rollout.reward + args.gamma * bootstrap, args.gamma * ~rollout.cut)


def compute_gae(rollout: Rollout, value: Tensor, next_value: Tensor, args: Args) -> Tensor:
    """A_t = δ_t + γλ·A_{t+1}, with δ_t = r_t + γ·v(s') - v(s) (Schulman et al., 2016)."""
    delta = rollout.reward + args.gamma * next_value * ~rollout.terminated - value
    return compute_discounted_sum(delta, args.gamma * args.gae_lambda * ~rollout.cut)


def standardise(x: Tensor) -> Tensor:
    return (x - x.mean()) / (x.std(correction=0) + 1e-8)


# Losses


class MDP(NamedTuple):
    name: str  # the prefix of its metric tags
    ent_coef: float
    evaluate: Callable[..., tuple[Tensor, ...]]  # (agent, *inputs) -> log-probability, entropy, value


class MDPBatch(NamedTuple):
    """A rollout as the samples of one MDP. Every tensor is (B, ...). "Old" means at the rollout's weights."""

    mdp: MDP
    inputs: tuple[Tensor, ...]
    old_log_prob: Tensor
    old_value: Tensor
    advantage: Tensor
    target: Tensor


def make_mdp_batch(
    agent: Agent, rollout: Rollout, args: Args, mdp: MDP, inputs: tuple[Tensor, ...], next_value: Tensor, cost: Tensor
) -> MDPBatch:
    """`inputs`, `next_value` and `cost` are (T, N, ...). `cost` changes the advantage, not the value target."""
    inputs = tuple(x.flatten(0, 1) for x in inputs)
    old_log_prob, _, old_value = mdp.evaluate(agent, *inputs)
    advantage = compute_gae(rollout, old_value.view_as(next_value), next_value, args).flatten()
    target = advantage + old_value if args.gae_target else compute_returns(rollout, next_value, args).flatten()
    return MDPBatch(mdp, inputs, old_log_prob, old_value, standardise(advantage) - cost.flatten(), target)


def evaluate_high(
    agent: Agent, obs: Tensor, previous: Tensor, option: Tensor, old_option_probs: Tensor
) -> tuple[Tensor, ...]:
    """State (p, s), action o, and v^H(p,s) = Σ_o π^H(o|p,s)·q(s,o) (Proposition 2), with the old π^H as a constant."""
    pi = high_policy(agent, obs, previous)
    return pi.log_prob(option), pi.entropy(), (old_option_probs * agent.critic(obs)).sum(-1)


def evaluate_low(agent: Agent, obs: Tensor, option: Tensor, action: Tensor) -> tuple[Tensor, ...]:
    """State (s, o), action a, and v^L(s,o) = q(s,o)."""
    pi = low_policy(agent, obs, option)
    return pi.log_prob(action), pi.entropy(), gather_last_dim(agent.critic(obs), option)


@torch.no_grad()
def make_high_low_batches(agent: Agent, rollout: Rollout, args: Args) -> tuple[MDPBatch, MDPBatch]:
    """The same rollout as samples of the high MDP and of the low MDP (§3), each with its own advantages."""
    high = MDP(name="high_", ent_coef=args.high_ent_coef, evaluate=evaluate_high)
    low = MDP(name="low_", ent_coef=args.ent_coef, evaluate=evaluate_low)
    old_option_probs = high_policy(agent, rollout.obs, rollout.previous).log_probs.exp()
    high_inputs = rollout.obs, rollout.previous, rollout.option, old_option_probs
    low_inputs = rollout.obs, rollout.option, rollout.action
    # v^H(o,s'), and q(s',o') for the next step's option o'. Where `cut` is True, use E[q(s',o')] = v^H(o,s').
    next_q = agent.critic(rollout.next_obs)  # (T, N, O)
    next_high = (high_policy(agent, rollout.next_obs, rollout.option).log_probs.exp() * next_q).sum(-1)
    next_low = torch.where(rollout.cut, next_high, gather_last_dim(next_q, rollout.option.roll(-1, 0)))
    cost = args.deliberation_cost * ((rollout.option != rollout.previous) & (rollout.previous != NONE))
    no_cost = torch.zeros_like(cost)
    high_batch = make_mdp_batch(agent, rollout, args, high, inputs=high_inputs, next_value=next_high, cost=cost)
    low_batch = make_mdp_batch(agent, rollout, args, low, inputs=low_inputs, next_value=next_low, cost=no_cost)
    return high_batch, low_batch


def compute_ppo_loss(agent: Agent, batch: MDPBatch, minibatch_indices: Tensor, args: Args) -> tuple[Tensor, Metrics]:
    """The clipped surrogate objective (Schulman et al., 2017, eq. 7), the value loss and the entropy bonus."""
    log_prob, entropy, value = batch.mdp.evaluate(agent, *(x[minibatch_indices] for x in batch.inputs))
    log_ratio, advantage = log_prob - batch.old_log_prob[minibatch_indices], batch.advantage[minibatch_indices]
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.min(ratio * advantage, clipped * advantage).mean()
    value_loss = 0.5 * F.mse_loss(value, batch.target[minibatch_indices])
    entropy = entropy.mean()
    loss = policy_loss + args.vf_coef * value_loss - batch.mdp.ent_coef * entropy

    metrics = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
    metrics |= {"approx_kl": (ratio - 1 - log_ratio).mean(), "clipfrac": (ratio != clipped).float().mean()}
    return loss, metrics


# Update


@compilable
def compute_gradients(agent: Agent, batch: MDPBatch, minibatch_indices: Tensor, args: Args) -> Metrics:
    """Writes the clipped gradient to .grad. Weights that the loss does not use get None, so Adam skips them."""
    agent.zero_grad()
    loss, metrics = compute_ppo_loss(agent, batch, minibatch_indices, args)
    loss.backward()
    nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
    return {f"losses/{batch.mdp.name}{tag}": x.detach() for tag, x in metrics.items()}


def run_ppo_epochs(agent: Agent, batch: MDPBatch, optimizer: torch.optim.Adam, args: Args) -> list[Metrics]:
    unexplained = (batch.target - batch.old_value).var(correction=0) / (batch.target.var(correction=0) + 1e-8)
    metrics = [{f"losses/{batch.mdp.name}explained_variance": 1 - unexplained}]
    for _ in range(args.update_epochs):
        for indices in torch.randperm(len(batch.target), device=args.device).tensor_split(args.num_minibatches):
            metrics.append(compute_gradients(agent, batch, indices, args))
            optimizer.step()
    return metrics


def update(agent: Agent, optimizer: torch.optim.Adam, rollout: Rollout, iteration: int, args: Args) -> list[Metrics]:
    """The same PPO, once for each MDP."""
    high, low = make_high_low_batches(agent, rollout, args)
    batches = {
        "both": [high, low] if torch.rand(()) < 0.5 else [low, high],
        "alternate": [high if iteration % 2 else low],  # each MDP is then stationary while it is trained (§3)
        "high_only": [high],
    }[args.schedule]
    return [metrics for batch in batches for metrics in run_ppo_epochs(agent, batch, optimizer, args)]


@torch.no_grad()
def compute_policy_metrics(agent: Agent, rollout: Rollout, args: Args) -> dict[str, tuple[Tensor, Tensor]]:
    """Each metric is a numerator and a denominator, which the logger sums separately and then divides."""
    beta = termination_logit(agent, rollout.obs, rollout.previous).sigmoid()
    has_previous_option = rollout.previous != NONE
    counts = rollout.option.flatten().bincount(minlength=args.num_options)
    step_count = counts.sum()
    metrics = {f"options/share_{o}": (count, step_count) for o, count in enumerate(counts)}
    metrics["options/duration"] = step_count, (rollout.option != rollout.previous).sum()
    metrics["options/beta"] = (beta * has_previous_option).sum(), has_previous_option.sum()
    if agent.raw_std is not None:
        metrics["charts/action_std"] = (counts * F.softplus(agent.raw_std).mean(-1)).sum(), step_count
    return metrics


def train(args: Args) -> RunResult:
    torch.set_num_threads(1)  # the networks are too small to benefit from more threads
    torch.manual_seed(args.seed)
    envs = Envs(args)  # normalizes observations and rewards, scales actions, and resets finished episodes
    agent = Agent(envs, args).to(args.device)
    optimizer = FusedAdam(agent.parameters(), args.learning_rate, eps=1e-5)  # torch's Adam, with less overhead
    option = torch.full((args.num_envs,), NONE, device=args.device)  # each environment's active option

    # Run checkpoints the objects named here. On entry, --resume restores them, or --init-from loads the weights.
    with Run(__file__, args, envs, agent=agent, optimizer=optimizer, option=option) as run:
        for iteration in run:  # between updates, Run writes logs and checkpoints, and does the task switch
            if args.anneal_lr:
                optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - envs.steps / args.total_timesteps)
            rollout = collect_rollout(agent, envs, option, args)
            option.copy_(rollout.option[-1])
            run.log(compute_policy_metrics(agent, rollout, args))
            run.log(*update(agent, optimizer, rollout, iteration, args))
    return run.get_result()


if __name__ == "__main__":
    train(parse(Args, __file__))
