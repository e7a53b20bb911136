"""SMDP Q-learning (Sutton, Precup and Singh, 1999), as in Zhang and Whiteson (2019, §2).

A tabular, ε-greedy master selects among fixed options. Q(s,o) is updated once for each option that runs, when it ends.
Shapes: S states, O options. There is no network, so --compile and --device have no effect.

    s, s'   state, next_state    Q(s,o)   agent.q    I_o, π_o, β_o   agent.initiation, agent.policy, agent.beta
"""

import itertools
import random
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from gymnasium import spaces

if ((ROOT := Path(__file__).resolve().parent.parent) / "dacrl").is_dir() and "dacrl" not in sys.modules:
    sys.path.insert(0, str(ROOT))  # in a clone, import from that clone
from dacrl.common import Envs, Run, RunArgs, RunResult, UserError, parse

NONE = -1  # the paper's dummy option #, which is the previous option at an episode's first step


@dataclass(frozen=True)
class Args(RunArgs):
    """Train an agent, and write its logs and checkpoints to a run directory."""

    env_id: str = "FourRooms-v0"  # a Gymnasium id or module:Env-v0, with Discrete observations and actions
    total_timesteps: int = 50_000  # rounded up to a multiple of --num-steps
    seed: int = 1  # the same seed gives the same run
    learning_rate: float = 0.125  # the step size α
    norm_obs: ClassVar[bool] = False  # an observation is an index
    gamma: float = 0.9  # the discount factor γ
    num_steps: int = 1000  # logging, checkpoints and the task switch happen at multiples of this
    option_set: Literal["primitive", "hallway", "both"] = "both"  # hallway is the task's own option_tables
    epsilon: float = 0.1  # ε, the probability that the master samples an option uniformly

    def __post_init__(self) -> None:
        self.check_range("num_steps", low=1, high=1e6)
        self.check_range("learning_rate", "epsilon", low=0, high=1)
        self.check_task_switch(rollout_size=self.num_steps)


class Agent(torch.nn.Module):
    def __init__(self, envs: Envs, args: Args) -> None:
        super().__init__()
        if not (isinstance(envs.observation_space, spaces.Discrete) and envs.discrete):
            raise UserError(f"a tabular method needs Discrete observations and actions, which {envs.env_id} lacks.")
        self.load_options(envs, args)
        self.epsilon, self.num_options = args.epsilon, len(self.policy[0])
        self.q_table = torch.nn.Buffer(torch.zeros(envs.obs_size, self.num_options, dtype=torch.float64))
        self.q: list[Any] = [row.data for row in self.q_table.numpy()]  # memoryviews of it, which index much faster

    def load_options(self, envs: Envs, args: Args) -> None:
        """I_o, π_o and β_o as (S, O) lists: the primitive actions, which last one step, then the task's options."""
        env, shape = envs.instances[0].env, (envs.obs_size, envs.action_size)
        option_sets = [] if args.option_set == "hallway" else [(np.ones(shape), np.indices(shape)[1], np.ones(shape))]
        if args.option_set != "primitive" and env.has_wrapper_attr("option_tables"):
            initiation, policy, beta = map(np.asarray, env.get_wrapper_attr("option_tables"))
            is_valid = np.isin(policy, range(envs.action_size)).all() and (beta == beta.clip(0, 1)).all()
            if not (is_valid and initiation.shape == policy.shape == beta.shape == (envs.obs_size, policy.shape[-1])):
                raise UserError(f"option_tables needs shapes ({shape[0]}, O), actions in [0, {shape[1]}), β in [0, 1].")
            if (beta[initiation == 0] < 1).any():  # U(o,s') would read a Q(s',o) that is never updated
                raise UserError("option_tables has β < 1 outside an initiation set. Extend that set, or set β to 1.")
            option_sets.append((initiation, policy.astype(int), beta))
        if not option_sets:
            raise UserError(f"{envs.env_id} has no option_tables. Use --option-set primitive.")
        self.initiation, self.policy, self.beta = (np.hstack(x).tolist() for x in zip(*option_sets, strict=True))
        self.env_id = envs.env_id


def compute_max_q(agent: Agent, state: int) -> float:
    """max Q(s,·) over the options that may start in s."""
    return max(itertools.compress(agent.q[state], agent.initiation[state]), default=0.0)


def select_option(agent: Agent, state: int) -> int:
    """The master policy: ε-greedy over the options that may start in s, with ties broken at random."""
    options = list(itertools.compress(range(agent.num_options), agent.initiation[state]))
    if not options:
        raise UserError(f"no option may start in state {state} of {agent.env_id}. Use --option-set both.")
    if random.random() < agent.epsilon:
        return random.choice(options)
    q, max_q = agent.q[state], compute_max_q(agent, state)
    return random.choice([option for option in options if q[option] == max_q])


def sample_termination(agent: Agent, state: int, previous: int) -> bool:
    return previous == NONE or bool(random.random() < agent.beta[state][previous])


def compute_value_upon_arrival(agent: Agent, option: int, next_state: int) -> float:
    """U(o,s') = (1 - β_o(s'))·Q(s',o) + β_o(s')·max Q(s',·) (eq. 1)."""
    beta = agent.beta[next_state][option]
    return float((1 - beta) * agent.q[next_state][option] + beta * compute_max_q(agent, next_state))


def update(agent: Agent, active: dict[str, Any], next_value: float, args: Args) -> float:
    """Q(s,o) += α·(R + γ^k·next_value - Q(s,o)), for an option that started in s and ran for k steps (§2)."""
    q, option = agent.q[active["start"]], active["option"]
    td_error: float = active["reward"] + args.gamma ** active["k"] * next_value - q[option]
    q[option] += args.learning_rate * td_error
    return td_error


def run_steps(agent: Agent, envs: Envs, active: dict[str, Any], args: Args) -> dict[str, tuple[float, int]]:
    """Act by call-and-return, and learn. Each metric is a numerator and a denominator."""
    td_errors, change_count = [], 0
    for _ in range(args.num_steps):
        state, previous = envs.get_state_index(), active["option"]
        if sample_termination(agent, state, previous):
            if previous != NONE:
                td_errors.append(update(agent, active, compute_max_q(agent, state), args))
            active.update(option=select_option(agent, state), start=state, reward=0.0, k=0)
        change_count += active["option"] != previous
        reward, next_state, terminated, done = envs.step_tabular(agent.policy[state][active["option"]])
        active["reward"] += args.gamma ** active["k"] * reward
        active.update(k=active["k"] + 1, end=next_state)
        if done:
            next_value = 0 if terminated else compute_value_upon_arrival(agent, active["option"], next_state)
            td_errors.append(update(agent, active, next_value, args))
            active["option"] = NONE
    td_error = sum(map(abs, td_errors)), len(td_errors)
    return {"losses/td_error": td_error, "options/duration": (args.num_steps, change_count)}


def train(args: Args) -> RunResult:
    envs = Envs(args)  # also seeds `random`
    agent = Agent(envs, args)
    active = {"option": NONE}  # the active option, which continues across iterations
    with Run(__file__, args, envs, agent=agent, active=active) as run:
        agent.load_options(envs, args)  # --resume may have restored the second task
        for _ in run:
            if active["option"] != NONE and not envs.instances[0].episodic_length:  # truncated by the switch
                update(agent, active, compute_value_upon_arrival(agent, active["option"], active["end"]), args)
                active["option"] = NONE
            if agent.env_id != envs.env_id:
                agent.load_options(envs, args)
                if len(agent.policy[0]) != agent.num_options:
                    raise UserError("the two tasks differ in their number of options. Use --option-set primitive.")
            run.log(run_steps(agent, envs, active, args))
    return run.get_result()


if __name__ == "__main__":
    train(parse(Args, __file__))
