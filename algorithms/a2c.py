"""A2C: the advantage actor-critic (Mnih et al., 2016), in its synchronous form.

Collect a short rollout from several environments, estimate each action's advantage with GAE, then take one step along
the policy gradient. Diff this file with dac_a2c.py to see what options add.

    s, a, s'   obs, action, next_obs    π(a|s)    policy                    v(s)     agent.critic

Shapes: T steps, N environments, B = T·N samples, A action size.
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

    num_envs: int = 4  # N, the number of parallel environments
    num_steps: int = 5  # T, steps of each environment in a rollout
    gae_lambda: float = 0.95  # GAE's λ

    def __post_init__(self) -> None:
        self.check_range("hidden_size", "num_envs", "num_steps", low=1)
        self.check_range("init_raw_std", low=-20, high=20)
        self.check_range("gae_lambda", low=0, high=1)
        self.check_range("max_grad_norm", low=1e-12)
        self.check_range("learning_rate", "vf_coef", "ent_coef", low=0, high=1e6)
        self.check_task_switch(rollout_size=self.num_envs * self.num_steps)
        unit_bytes = 12 * self.num_envs * self.num_steps + 64 * self.hidden_size  # a unit's activations and weights
        if self.hidden_size * unit_bytes + 4000 * self.num_steps > 256e9:  # 4 kB a step
            raise UserError("the run needs over 256 GB. Lower --num-steps, --num-envs or --hidden-size.")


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


class Agent(nn.Module):
    def __init__(self, envs: Envs, args: Args) -> None:
        super().__init__()
        self.actor = MLP(envs.obs_size, envs.action_size, args)
        raw_std = torch.full((envs.action_size,), args.init_raw_std)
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


def policy(agent: Agent, obs: Tensor) -> Categorical | Gaussian:
    """π(·|s). A Gaussian's mean is in [-1, 1], which Envs maps to the bounds of the action space."""
    head = agent.actor(obs)  # (..., A)
    if agent.raw_std is None:
        return Categorical(head.log_softmax(-1))
    return Gaussian(head.tanh(), F.softplus(agent.raw_std))


@compilable
def act(agent: Agent, obs: Tensor) -> Tensor:
    return policy(agent, obs).sample()


# Rollout


class Rollout(NamedTuple):
    """Every field is (T, N, ...)."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor  # s', before any reset
    terminated: Tensor  # True where s' is a terminal state
    cut: Tensor  # True where the return recursion stops: terminated, truncated, or the last step of the rollout


def collect_rollout(agent: Agent, envs: Envs, args: Args) -> Rollout:
    steps = []
    with torch.inference_mode():
        for _ in range(args.num_steps):
            obs = envs.obs
            action = act(agent, obs)
            reward, next_obs, terminated, done = envs.step(action)
            steps.append((obs, action, reward, next_obs, terminated, done))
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


# Losses


class MDP(NamedTuple):
    name: str  # the prefix of its metric tags
    ent_coef: float
    evaluate: Callable[..., tuple[Tensor, ...]]  # (agent, *inputs) -> log-probability, entropy, value


class MDPBatch(NamedTuple):
    """A rollout as the samples of one MDP. Every tensor is (B, ...)."""

    mdp: MDP
    inputs: tuple[Tensor, ...]
    advantage: Tensor
    target: Tensor


def make_mdp_batch(
    agent: Agent, rollout: Rollout, args: Args, mdp: MDP, inputs: tuple[Tensor, ...], next_value: Tensor
) -> MDPBatch:
    """`inputs` and `next_value` are (T, N, ...)."""
    inputs = tuple(x.flatten(0, 1) for x in inputs)
    _, _, value = mdp.evaluate(agent, *inputs)
    advantage = compute_gae(rollout, value.view_as(next_value), next_value, args).flatten()
    return MDPBatch(mdp, inputs, advantage, compute_returns(rollout, next_value, args).flatten())


def evaluate_flat(agent: Agent, obs: Tensor, action: Tensor) -> tuple[Tensor, ...]:
    """State s, action a, and v(s)."""
    pi = policy(agent, obs)
    return pi.log_prob(action), pi.entropy(), agent.critic(obs).squeeze(-1)


@torch.no_grad()
@compilable
def make_flat_batch(agent: Agent, rollout: Rollout, args: Args) -> MDPBatch:
    mdp = MDP(name="", ent_coef=args.ent_coef, evaluate=evaluate_flat)
    next_value = agent.critic(rollout.next_obs).squeeze(-1)
    return make_mdp_batch(agent, rollout, args, mdp, inputs=(rollout.obs, rollout.action), next_value=next_value)


def compute_a2c_loss(agent: Agent, batch: MDPBatch, args: Args) -> tuple[Tensor, Metrics]:
    """The policy loss -A·log π, the value loss and the entropy bonus, on one MDP."""
    log_prob, entropy, value = batch.mdp.evaluate(agent, *batch.inputs)
    policy_loss = -(batch.advantage * log_prob).mean()
    value_loss = 0.5 * F.mse_loss(value, batch.target)
    entropy = entropy.mean()
    loss = policy_loss + args.vf_coef * value_loss - batch.mdp.ent_coef * entropy

    unexplained = (batch.target - value).var(correction=0) / (batch.target.var(correction=0) + 1e-8)
    metrics = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
    metrics["explained_variance"] = 1 - unexplained
    return loss, {f"losses/{batch.mdp.name}{tag}": x.detach() for tag, x in metrics.items()}


# Update


@compilable
def compute_gradients(agent: Agent, batches: list[MDPBatch], args: Args) -> list[Metrics]:
    """Writes the clipped gradient to .grad. Weights that the loss does not use get None, so Adam skips them."""
    agent.zero_grad()
    losses, metrics = zip(*(compute_a2c_loss(agent, batch, args) for batch in batches), strict=True)
    torch.stack(losses).sum().backward()
    nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
    return list(metrics)


def update(agent: Agent, optimizer: torch.optim.Adam, rollout: Rollout, args: Args) -> list[Metrics]:
    batches = [make_flat_batch(agent, rollout, args)]
    metrics = compute_gradients(agent, batches, args)
    optimizer.step()
    return metrics


@torch.no_grad()
def compute_policy_metrics(agent: Agent) -> Metrics:
    return {} if agent.raw_std is None else {"charts/action_std": F.softplus(agent.raw_std).mean()}


def train(args: Args) -> RunResult:
    torch.set_num_threads(1)  # the networks are too small to benefit from more threads
    torch.manual_seed(args.seed)
    envs = Envs(args)  # normalizes observations and rewards, scales actions, and resets finished episodes
    agent = Agent(envs, args).to(args.device)
    optimizer = FusedAdam(agent.parameters(), args.learning_rate, eps=1e-5)  # torch's Adam, with less overhead

    # Run checkpoints the objects named here. On entry, --resume restores them, or --init-from loads the weights.
    with Run(__file__, args, envs, agent=agent, optimizer=optimizer) as run:
        for _ in run:  # between updates, Run writes logs and checkpoints, and does the task switch
            if args.anneal_lr:
                optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - envs.steps / args.total_timesteps)
            rollout = collect_rollout(agent, envs, args)
            run.log(compute_policy_metrics(agent))
            run.log(*update(agent, optimizer, rollout, args))
    return run.get_result()


if __name__ == "__main__":
    train(parse(Args, __file__))
