"""Checks a script's `update` against the exact policy gradient.

On a small random MDP with one-hot states, J is a linear solve and autograd gives ∇J. The script's own `update` gets
every transition, one at a time, with exact values as its critic. Weighted by their discounted frequencies, the
gradients must sum to -∇J. For a fork of dac_ppo.py with a second critic and a second optimizer:

    def update(agent, recorder, rollout, args):
        fork.update(agent, [recorder, recorder], rollout, 0, args)

    exact.check_dac(fork, extra_critics={"high_critic": "high"}, update=update)

Not covered: advantage standardization, ratio and gradient clipping, entropy bonuses, multi-step value targets, and
rollout collection.
"""

import contextlib
import dataclasses
import inspect
import itertools
import math
from functools import partial
from types import SimpleNamespace
from unittest import mock

import reference
import torch
from reference import NONE
from support import SCRIPTS, import_script
from torch import nn

TOLERANCE = 1e-10
STATES, OPTIONS, ACTIONS, GAMMA = 3, 3, 2, 0.9
END = STATES  # the outcome in which the episode terminates
SINGLE_UNCLIPPED_STEP = {"update_epochs": 1, "num_minibatches": 1, "max_grad_norm": math.inf, "hidden_size": 8}
NO_BONUSES = {"ent_coef": 0.0, "high_ent_coef": 0.0, "xi": 0.0, "epsilon": 0.0}


@contextlib.contextmanager
def use_float64():
    previous_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(previous_dtype)


def get_setting_names(module):
    return {field.name for field in dataclasses.fields(module.Args)}


def make_args(module, **settings):
    """The script's Args. A setting that only other shipped scripts have is ignored; any other is an error."""
    names = get_setting_names(module)
    if unknown := settings.keys() - names.union(*(get_setting_names(import_script(name)) for name in SCRIPTS)):
        raise TypeError(f"no script has the setting {sorted(unknown)}")
    return module.Args(**{name: value for name, value in settings.items() if name in names})


@torch.no_grad()
def randomize_weights(agent):
    """At initialization all options have nearly equal outputs, which would hide a wrong option index."""
    for weight in agent.parameters():
        weight.normal_(std=0.5)
    return agent


class Recorder:
    """A mock for any number of optimizers: it changes no weight, and sums weight·gradient by parameter name."""

    def __init__(self, agent):
        self.parameters, self.weight = dict(agent.named_parameters()), 1.0
        self.total = {name: torch.zeros_like(x) for name, x in self.parameters.items()}

    def step(self):
        for name, x in self.parameters.items():
            if x.grad is not None:
                self.total[name] += self.weight * x.grad
        self.zero_grad()  # so a second optimizer's step does not count it again

    def zero_grad(self, set_to_none=True):
        for x in self.parameters.values():
            x.grad = None


def use_quadrature_noise():
    """Replaces Gaussian noise of shape (K, B, A) with -1, 1, -1, 1, ... along K.

    These are the two Gauss-Hermite nodes, so for even K the mean of a cubic in one action is its exact expectation.
    """

    def make_noise(mean):
        nodes = torch.arange(len(mean), device=mean.device) % 2 * 2 - 1
        return nodes.view(-1, 1, 1).expand_as(mean)

    return mock.patch.object(torch, "randn_like", make_noise)


def call_update(module, agent, optimizer, rollout, args, iteration=0, target=None):
    """Any shipped script's `update`, by the names of its parameters."""
    arguments = {
        "agent": agent,
        "target": target or agent,
        "optimizer": optimizer,
        "iteration": iteration,
        "args": args,
    }
    arguments |= {"rollout": rollout, "episode": rollout, "batch": rollout}  # forks of 2086f25 name it batch
    if hasattr(module, "make_occupancy"):
        arguments["occupancy"] = module.make_occupancy(agent, args)
    with use_quadrature_noise() if hasattr(args, "num_action_samples") else contextlib.nullcontext():
        return module.update(*(arguments[name] for name in inspect.signature(module.update).parameters))


def compute_gradient(loss, agent):
    names, weights = zip(*agent.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, weights, materialize_grads=True), strict=True))


class TabularCritic(nn.Module):
    """A critic that looks up a one-hot state."""

    def __init__(self, values):
        super().__init__()
        self.values = nn.Parameter(values.detach().clone())

    def forward(self, obs):
        return obs @ self.values


class QuadraticCritic(TabularCritic):
    """A critic of a one-hot state and one Box action a. Each state's row holds the coefficients of 1, a and a²."""

    def forward(self, inputs):
        obs, action = inputs.split(STATES, -1)
        return (obs @ self.values * action ** torch.arange(3)).sum(-1, keepdim=True)


class Task:
    """A random MDP. With Box actions, r and P are polynomials in a, which three Gauss-Hermite nodes sum exactly."""

    def __init__(self, discrete):
        self.discrete, self.obs_size, self.action_size = discrete, STATES, ACTIONS if discrete else 1
        self.obs, self.start = torch.eye(STATES), torch.randn(STATES).softmax(-1)
        self.rewards, self.dynamics = torch.randn(STATES, 3), torch.randn(STATES, 2, STATES + 1).softmax(-1)

    def enumerate_outcomes(self, agent):
        """Each action a_k, its probability and its reward, (S, O, K), and P(·|s,a_k), (S, O, K, S + 1)."""
        pi = reference.make_option_policies(agent, self.obs)
        if self.discrete:
            action = torch.arange(ACTIONS).expand_as(pi.probs)
            s = torch.arange(STATES).view(-1, 1, 1)
            return action, pi.probs, self.rewards[s, action], self.dynamics[s, action]
        a = pi.mean + pi.stddev * torch.tensor([-1, 0, 1]) * math.sqrt(3)
        reward = sum(self.rewards[:, power, None, None] * a**power for power in range(3))
        dynamics = torch.lerp(
            self.dynamics[:, None, None, 0], self.dynamics[:, None, None, 1], 0.5 + a.unsqueeze(-1) / 10
        )
        return a.unsqueeze(-1), (torch.tensor([1, 4, 1]) / 6).expand_as(a), reward, dynamics


def solve_mdp(task, agent):
    """The high MDP, solved. Its states are (s, p), with # first."""
    action, probability, reward, dynamics = task.enumerate_outcomes(agent)
    options = probability.shape[1]
    r, p = (
        (probability * reward).sum(-1),
        (probability.unsqueeze(-1) * dynamics).sum(-2)[..., :END],
    )  # r(s,o), p(s'|s,o)
    obs, previous = task.obs[:, None].expand(-1, 1 + options, -1), torch.arange(NONE, options).expand(STATES, -1)
    high, choices = (
        reference.compute_high_probs(agent, obs, previous),
        reference.compute_choice_probs(agent, obs, previous),
    )
    kernel = nn.functional.pad(torch.einsum("spo,sot->spto", high, p), (1, 0)).flatten(2).flatten(0, 1)
    visits = torch.linalg.inv(torch.eye(len(kernel)) - GAMMA * kernel).view(STATES, 1 + options, STATES, 1 + options)
    v = torch.einsum("sptq,tqo,to->sp", visits, high, r)
    return SimpleNamespace(
        action=action,
        probability=probability,
        reward=reward,
        dynamics=dynamics,
        r=r,
        p=p,
        pi_high=high,
        choices=choices,
        high=v,
        low=r + GAMMA * torch.einsum("sot,to->so", p, v[:, 1:]),
        d=torch.einsum("s,stq->tq", task.start, visits[:, 0]),
        J=task.start @ v[:, 0],
    )


def make_problem(module, discrete, seed=0, **settings):
    torch.manual_seed(seed)
    args = make_args(module, **SINGLE_UNCLIPPED_STEP | NO_BONUSES | {"gamma": GAMMA, "num_options": OPTIONS} | settings)
    task = Task(discrete)
    return task, randomize_weights(module.Agent(task, args)), args


def make_rollout(module, steps):
    return module.Rollout(
        *(torch.stack([torch.as_tensor(step[name]).detach() for step in steps]) for name in module.Rollout._fields)
    )


def make_single_env_rollout(module, *steps):
    return module.Rollout(*(field.unsqueeze(1) for field in make_rollout(module, steps)))


def enumerate_transitions(task, model, with_stop=False):
    """Every (p, s, o, a, s') with its weight d(p,s)·π^H(o|p,s)·π_o(a|s)·P(s'|s,a)."""
    options, nodes = model.probability.shape[1:]
    for s, p in itertools.product(range(STATES), range(NONE, options)):
        if with_stop:  # stopping and sampling p again is a different action from continuing
            choices = [(o, True, model.choices[s, 1 + p, 1 + o]) for o in range(options)]
            choices += [(p, False, model.choices[s, 1 + p, 0])] * (p != NONE)
        else:
            choices = [(o, None, model.pi_high[s, 1 + p, o]) for o in range(options)]
        for (o, stop, probability), k, next_state in itertools.product(choices, range(nodes), range(STATES + 1)):
            step = {"obs": task.obs[s], "previous": p, "option": o, "stop": stop, "action": model.action[s, o, k]}
            step |= {"reward": model.reward[s, o, k], "next_obs": task.obs[next_state % STATES]}
            step |= {"terminated": next_state == END, "cut": True}
            weight = model.d[s, 1 + p] * probability * model.probability[s, o, k] * model.dynamics[s, o, k, next_state]
            if weight:
                yield weight.item(), step


def sum_gradients(module, agent, args, weighted_rollouts, update=None):
    recorder = Recorder(agent)
    with mock.patch.object(module, "standardise", lambda x: x, create=True):
        for recorder.weight, rollout in weighted_rollouts:
            (update or partial(call_update, module))(agent, recorder, rollout, args)
    return recorder.total


def compare_gradients(actual, expected, follow, ignore=()):
    """The networks named in `follow` must get -∇J, and the others 0. Returns the largest error."""
    max_error = 0.0
    for name in actual:
        if (network := name.split(".")[0]) in ignore:
            continue
        if network in follow:
            assert expected[name].abs().max() > 1e4 * TOLERANCE, (
                f"∇J for {name} is at most 1e4 * TOLERANCE, so the comparison is vacuous"
            )
        error = (actual[name] + expected[name] * (network in follow)).abs().max().item()
        assert error < TOLERANCE, f"the gradient of {name} is off by {error:.3g}"
        max_error = max(max_error, error)
    return max_error


POLICY_NETWORKS = ("master", "termination", "actor", "raw_std")


def make_exact_critic(task, model, level):
    if level != "action":
        return TabularCritic({"low": model.low, "high": model.high}[level])
    next_value = GAMMA * task.dynamics[..., :END] @ model.low[:, 0]  # under each of the two transition matrices
    if task.discrete:
        return TabularCritic(task.rewards[:, :ACTIONS] + next_value)
    constant, slope = next_value.mean(-1), (next_value[:, 1] - next_value[:, 0]) / 10
    return QuadraticCritic(task.rewards + torch.stack([constant, slope, torch.zeros(STATES)], -1))


def install_critics(task, agent, critics):
    """Replaces the critics with exact tables. For a greedy master, this is policy iteration."""
    for _ in range(100):
        previous_probs, model = reference.compute_master_probs(agent, task.obs), solve_mdp(task, agent)
        for name, level in critics.items():
            setattr(agent, name, make_exact_critic(task, model, level))
        if torch.equal(previous_probs, reference.compute_master_probs(agent, task.obs)):
            return model
    raise AssertionError("policy iteration did not converge")


@use_float64()
def check(module, critics, follow=POLICY_NETWORKS, update=None, discrete=True, seed=0, **settings):
    """Asserts that the update's expected gradient is -∇J, and 0 on the exact critics. Returns the largest error.

    `critics` maps each of the agent's critics to "low", q(s,o) with O outputs, to "high", v^H(p,s) with 1 + O outputs
    and # first, or to "action", a flat agent's Q(s,a). `update(agent, recorder, rollout, args)` runs an update whose
    signature is not a shipped one. `settings` go to the script's Args.
    """
    if unknown := settings.keys() - get_setting_names(module):
        raise TypeError(f"{module.__name__} has no setting {sorted(unknown)}")
    for problem_seed in itertools.count(seed):
        task, agent, args = make_problem(module, discrete, problem_seed, **settings)
        model = install_critics(task, agent, critics)
        if reference.compute_master_probs(agent, task.obs).sum(0).all():  # a greedy master may leave an option unused
            break
    steps = enumerate_transitions(task, model, with_stop="stop" in module.Rollout._fields)
    actual = sum_gradients(
        module, agent, args, ((weight, make_single_env_rollout(module, step)) for weight, step in steps), update
    )
    return compare_gradients(actual, compute_gradient(model.J, agent), follow)


def check_dac(module, extra_critics=None, update=None, multi_step=True, master=None, **options):
    """`check` and `check_multi_step`, for dac_ppo.py, dac_a2c.py or a fork of either.

    Pass multi_step=False for a fork whose advantage is not GAE with args.gae_lambda. `master(agent, obs)` returns
    π(·|s) if it is not softmax(agent.master(obs)). `follow` names the networks that must get -∇J; others must get 0.
    """
    critics = {"critic": "low"} | (extra_critics or {})
    with mock.patch.object(reference, "compute_master_probs", master or reference.compute_master_probs):
        # check_multi_step runs first, because it needs one update and `check` needs hundreds.
        multi_step_error = check_multi_step(module, critics, update=update, **options) if multi_step else 0.0
        return max(multi_step_error, check(module, critics, update=update, **options))


def sample_trajectory(task, model, step_count):
    """Consecutive transitions with terminations and a time limit. They are uniform over the support, not on-policy."""
    transitions, steps = [step for _, step in enumerate_transitions(task, model)], []
    for t in range(step_count):
        candidates = [step for step in transitions if step["terminated"] == (t % 7 == 2)]
        if steps and not steps[-1]["cut"]:
            candidates = [step for step in candidates if step["previous"] == steps[-1]["option"]]
            candidates = [step for step in candidates if torch.equal(step["obs"], steps[-1]["next_obs"])]
        else:
            candidates = [step for step in candidates if step["previous"] == NONE]
        step = candidates[torch.randint(len(candidates), ())]
        steps.append(step | {"cut": t % 7 in (2, 6) or t == step_count - 1})
    return steps


@use_float64()
def check_multi_step(module, critics, follow=POLICY_NETWORKS, update=None, discrete=True, seed=0, **settings):
    """On a multi-step rollout, each policy's gradient must be that of -A·log π, with GAE computed as a direct sum.

    An expectation cannot check this: under exact values, later TD errors have mean 0, whatever their weight.
    """
    task, agent, args = make_problem(module, discrete, seed, **settings)
    model = install_critics(task, agent, critics)
    per_env = [make_rollout(module, sample_trajectory(task, model, 11)) for _ in range(2)]
    rollout = module.Rollout(*(torch.stack(fields, 1) for fields in zip(*per_env, strict=True)))

    s, next_s, o = rollout.obs.argmax(-1), rollout.next_obs.argmax(-1), rollout.option
    next_high = model.high[next_s, 1 + o]
    next_low = torch.where(rollout.cut, next_high, model.low[next_s, o.roll(-1, 0)])
    high_advantage = reference.compute_advantages(rollout, model.high[s, 1 + rollout.previous], next_high, args)
    low_advantage = reference.compute_advantages(rollout, model.low[s, o], next_low, args)
    high_log_prob = model.pi_high[s, 1 + rollout.previous, o].log()
    low_log_prob = reference.gather_last_dim(reference.compute_log_pi(agent, rollout.obs, rollout.action), o)
    objective = (high_advantage * high_log_prob + low_advantage * low_log_prob).mean()

    actual = sum_gradients(module, agent, args, [(1.0, rollout)], update)
    return compare_gradients(actual, compute_gradient(objective, agent), follow, ignore=critics)


@use_float64()
def check_sampled_next_option(module, extra_critics=None, update=None, seed=0):
    """The options' policies get -∇J also where the low MDP's next value is q(s',o'), for the o' of a second step."""
    task, agent, args = make_problem(module, True, seed, num_options=2)
    model = install_critics(task, agent, {"critic": "low"} | (extra_critics or {}))

    def generate_rollouts():
        for weight, step in enumerate_transitions(task, model):
            if step["terminated"]:
                yield weight, make_single_env_rollout(module, step)
                continue
            s, p = step["next_obs"].argmax(), step["option"]
            for o, probability in enumerate(model.pi_high[s, 1 + p].tolist()):
                # The second step ends on exactly its value, so it has no advantage, and only halves the mean.
                second = {"obs": task.obs[s], "previous": p, "option": o, "reward": model.low[s, o], "terminated": True}
                yield 2 * weight * probability, make_single_env_rollout(module, step | {"cut": False}, step | second)

    actual = sum_gradients(module, agent, args, generate_rollouts(), update)
    other_networks = {name.split(".")[0] for name in actual} - {"actor"}
    return compare_gradients(actual, compute_gradient(model.J, agent), ["actor"], ignore=other_networks)


@use_float64()
def check_iopg(module, horizon=3, seed=0, weight_by_length=True):
    """Weighted by the episode length, the update is -∇J, at γ = 1 and with any baseline.

    The script's loss is a mean over the episode, so its unweighted update is not the policy gradient.
    """
    task, agent, args = make_problem(module, True, seed, gamma=1.0)
    model = solve_mdp(task, agent)
    v = torch.zeros(STATES, 1 + OPTIONS)
    for _ in range(horizon):
        v = torch.einsum("spo,so->sp", model.pi_high, model.r + torch.einsum("sot,to->so", model.p, v[:, 1:]))

    def generate_episodes(steps, s, joint):
        """`joint` is the probability of the trajectory so far together with each option at s."""
        for a in range(ACTIONS):
            joint_with_action, dynamics = joint * model.probability[s, :, a], task.dynamics[s, a]
            # The options are deliberately wrong, because IOPG must not use them.
            step = {"obs": task.obs[s], "previous": 0, "option": 0, "action": a, "reward": task.rewards[s, a]}
            is_last = len(steps) + 1 == horizon
            end = step | {"next_obs": task.obs[0], "terminated": True, "cut": True}
            probability = (joint_with_action.sum() * (1 if is_last else dynamics[END])).item()
            yield probability * (len(steps) + 1 if weight_by_length else 1), [*steps, end]
            for next_state in range(0 if is_last else STATES):
                step = step | {"next_obs": task.obs[next_state], "terminated": False, "cut": False}
                yield from generate_episodes(
                    [*steps, step], next_state, dynamics[next_state] * joint_with_action @ model.pi_high[next_state, 1:]
                )

    episodes = (pair for s in range(STATES) for pair in generate_episodes([], s, task.start[s] * model.pi_high[s, 0]))
    actual = sum_gradients(module, agent, args, ((weight, make_rollout(module, steps)) for weight, steps in episodes))
    return compare_gradients(actual, compute_gradient(task.start @ v[:, 0], agent), POLICY_NETWORKS, ignore=["critic"])
