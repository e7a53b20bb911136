"""IOPG: the Inferred Option Policy Gradient (Smith et al., 2018), as in Zhang and Whiteson (2019, §2).

It acts as DAC does, but learns with the options as latent variables. From the states and actions so far it infers
m_t(o), the probability that option o is active, and weights ∇log L_t by the return, for L_t = Σ_o m_t(o)·π_o(a_t|s_t).
That trains every option, and through m_t the master and the terminations. The loss is a mean over one whole episode,
as in the DAC authors' code, so the update is not the exact policy gradient: long episodes have less weight than in ∇J.

    s, a, s'   obs, action, next_obs    o, p, #   option, previous, NONE    V(s)     agent.critic
    π(o|s)     master_policy            β_p(s)    termination_logit
    π^H        high_policy              π_o(a|s)  low_policy

Shapes: T steps, N environments, B samples, A action size, O options.
"""

import math
import sys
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
    total_timesteps: int = 2_000_000  # summed over environments, and rounded up to a multiple of --num-envs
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

    num_envs: int = 4  # N, the number of parallel environments
    max_episode_steps: int = 30_000  # a longer episode is an error, because whole episodes are kept in memory

    num_options: int = 4  # O, the number of options

    def __post_init__(self) -> None:
        self.check_range("num_envs", "max_episode_steps", low=1)
        self.check_range("hidden_size", low=1, high=4096)
        self.check_range("num_options", low=1, high=32)  # the occupancy recursion takes O³ memory for each step
        self.check_range("init_raw_std", low=-20, high=20)
        self.check_range("max_grad_norm", low=1e-12)
        self.check_range("learning_rate", "vf_coef", "ent_coef", low=0, high=1e6)
        self.check_task_switch(rollout_size=self.num_envs)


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
        self.critic = MLP(envs.obs_size, 1, args)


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
    """Every field is (T, N, ...), or (T, ...) for one episode."""

    obs: Tensor
    previous: Tensor
    option: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor  # s', before any reset
    terminated: Tensor  # True where s' is a terminal state
    cut: Tensor  # True where the return recursion stops: terminated or truncated


def collect_rollout(agent: Agent, envs: Envs, option: Tensor, args: Args) -> Rollout:
    """Steps until an episode ends in any environment, or is certain to exceed max_episode_steps."""
    steps: list[tuple[Tensor, ...]] = []
    with torch.inference_mode():
        while envs.steps < args.total_timesteps and len(steps) <= args.max_episode_steps:
            obs = envs.obs
            previous = option.masked_fill(envs.first, NONE)  # envs.first is True at an episode's first step
            option, action = act(agent, obs, previous)
            reward, next_obs, terminated, done = envs.step(action)
            steps.append((obs, previous, option, action, reward, next_obs, terminated, done))
            if done.any():
                break
    return Rollout(*map(torch.stack, zip(*steps, strict=True)))


def pop_finished_episodes(running: dict[int, list[Tensor]], rollout: Rollout, args: Args) -> list[Rollout]:
    """Appends the rollout to each environment's running episode, then removes and returns the episodes that ended."""
    finished = []
    for n in range(args.num_envs):
        segment = [field[:, n] for field in rollout]
        if n in running and rollout.previous[0, n] == NONE:  # the task switch truncated the episode
            finished.append(Rollout(*running.pop(n)))
            finished[-1].cut[-1] = True
        running[n] = [torch.cat(pair) for pair in zip(running[n], segment, strict=True)] if n in running else segment
        if len(running[n][0]) > args.max_episode_steps:
            raise UserError(
                f"an episode did not end within --max-episode-steps={args.max_episode_steps}, and IOPG trains only on "
                "whole episodes. Give the task a time limit, or raise --max-episode-steps."
            )
        if rollout.cut[-1, n]:
            finished.append(Rollout(*running.pop(n)))
    return finished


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


# Losses


def multiply_log_matrices(a: Tensor, b: Tensor) -> Tensor:
    return (a.unsqueeze(-1) + b.unsqueeze(-3)).logsumexp(-2)


def compute_prefix_products(first: Tensor, matrices: Tensor) -> Tensor:
    """first, first·M_0, first·M_0·M_1, and so on, in log space: (1, O), (T, O, O) -> (T + 1, 1, O)."""
    if len(matrices) == 0:
        return first.unsqueeze(0)
    left, right = matrices[0::2], matrices[1::2]  # multiplying pairs halves T, so the autograd graph has depth log T
    even = compute_prefix_products(first, multiply_log_matrices(left[: len(right)], right))
    products = first.new_empty(len(matrices) + 1, *first.shape)
    products[0::2], products[1::2] = even, multiply_log_matrices(even[: len(left)], left)
    return products


def compute_log_occupancy(agent: Agent, obs: Tensor, log_pi: Tensor, options: Tensor) -> Tensor:
    """log m_t(o) (§2), (T, O): m_0 = π(·|s_0), and m_{t+1}(o') ∝ Σ_o m_t(o)·π_o(a_t|s_t)·π^H(o'|o,s_{t+1})."""
    log_high = high_policy(agent, obs.unsqueeze(1), options).log_probs  # (T, O, O)
    first = master_policy(agent, obs[:1]).log_probs.clamp(min=LOG_ZERO)
    matrices = log_pi[:-1].clamp(min=LOG_ZERO).unsqueeze(-1) + log_high[1:]
    # The unnormalized logarithms grow with the episode length, so they need double precision.
    return compute_prefix_products(first.double(), matrices.double()).squeeze(1).log_softmax(-1).to(obs.dtype)


def compute_iopg_loss(agent: Agent, episode: Rollout, args: Args) -> tuple[Tensor, Metrics]:
    """The mean of -(G_t - V(s_t))·log L_t (§2) over one episode, the value loss and the entropy bonus."""
    options = torch.arange(args.num_options, device=args.device).unsqueeze(0)
    pi = low_policy(agent, episode.obs.unsqueeze(1), options)  # every option's policy at every step
    log_pi = pi.log_prob(episode.action.unsqueeze(1))  # (T, O)
    log_m = compute_log_occupancy(agent, episode.obs, log_pi, options)
    log_likelihood = (log_m + log_pi).logsumexp(-1)

    value = agent.critic(episode.obs).squeeze(-1)
    with torch.no_grad():
        returns = compute_returns(episode, agent.critic(episode.next_obs).squeeze(-1), args)
    policy_loss = -((returns - value).detach() * log_likelihood).mean()
    value_loss = 0.5 * F.mse_loss(value, returns)
    entropy = (log_m.detach().exp() * pi.entropy()).sum(-1).mean()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy

    metrics = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
    metrics["explained_variance"] = 1 - (returns - value).var(correction=0) / (returns.var(correction=0) + 1e-8)
    return loss, metrics


# Update


def compute_gradients(agent: Agent, episode: Rollout, args: Args) -> Metrics:
    """Writes the clipped gradient to .grad. Weights that the loss does not use get None, so Adam skips them."""
    agent.zero_grad()
    loss, metrics = compute_iopg_loss(agent, episode, args)
    loss.backward()
    nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
    return {f"losses/{tag}": x.detach() for tag, x in metrics.items()}


def update(agent: Agent, optimizer: torch.optim.Adam, episode: Rollout, args: Args) -> list[Metrics]:
    """One gradient step on one episode, at the current weights and with no importance correction."""
    metrics = compute_gradients(agent, episode, args)
    optimizer.step()
    return [metrics]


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
    running: dict[int, list[Tensor]] = {}  # each environment's unfinished episode

    # Run checkpoints the objects named here. On entry, --resume restores them, or --init-from loads the weights.
    with Run(__file__, args, envs, agent=agent, optimizer=optimizer, option=option, running=running) as run:
        for _ in run:  # between updates, Run writes logs and checkpoints, and does the task switch
            if args.anneal_lr:
                optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - envs.steps / args.total_timesteps)
            rollout = collect_rollout(agent, envs, option, args)
            option.copy_(rollout.option[-1])
            run.log(compute_policy_metrics(agent, rollout, args))
            for episode in pop_finished_episodes(running, rollout, args):
                run.log(*update(agent, optimizer, episode, args))
    return run.get_result()


if __name__ == "__main__":
    train(parse(Args, __file__))
