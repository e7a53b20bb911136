"""evaluate.py and load_agent on forks: "What a fork must keep" in docs/evaluation.md."""

import re
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from evaluation_support import (
    CLOCK,
    SHORT_OR_LONG,
    copy_clock_run,
    evaluate,
    parse_option_table,
    register_env,
    train,
)
from support import edit_file, write_fork

from dacrl.benchmarks.evaluate import load_agent
from dacrl.benchmarks.evaluation import stored_run
from dacrl.common.errors import UserError

MAIN_GUARD = 'if __name__ == "__main__":'


class Recall(gym.Env):
    """The first observation shows a cue, and the third action must repeat it. Without memory, the return is 0.5."""

    observation_space, action_space = gym.spaces.Discrete(3), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.cue = 0, int(self.np_random.integers(2))
        return self.cue, {}

    def step(self, action):
        self.time += 1
        return 2, float(self.time == 3 and action == self.cue), self.time == 3, False, {}


class Spot(gym.Env):
    """One step, whose action must be the column of the bright pixel."""

    observation_space, action_space = gym.spaces.Box(0, 255, (2, 3, 1), np.uint8), gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.column, self.image = self.np_random.integers(3), np.zeros((2, 3, 1), np.uint8)
        self.image[self.np_random.integers(2), self.column] = 255
        return self.image, {}

    def step(self, action):
        return self.image.copy(), float(action == self.column), True, False, {}


RECALL, SPOT = register_env("Recall", Recall), register_env("Spot", Spot)

# The networks read a GRU's state instead of the observation, and REINFORCE trains them through time.
GRU_AGENT = """
from types import SimpleNamespace

class Agent(Agent):
    def __init__(self, envs, args):
        super().__init__(SimpleNamespace(obs_size=8, action_size=envs.action_size, discrete=envs.discrete), args)
        self.gru = nn.GRUCell(envs.obs_size, 8)

def make_initial_state(agent, count):
    return torch.zeros(count, 8)

def train(args):
    torch.manual_seed(args.seed)
    envs = Envs(args)
    agent = Agent(envs, args)
    optimizer = torch.optim.Adam(agent.parameters(), 0.01)
    with Run(__file__, args, envs, agent=agent) as run:
        for _ in run:
            state = make_initial_state(agent, args.num_envs)
            for _ in range(3):
                action, log_prob, state = sample_action(agent, envs.obs, state)
                reward = envs.step(action)[0]
            optimizer.zero_grad()
            (-(reward - 0.5) * log_prob).mean().backward()
            optimizer.step()
"""
GRU_FLAT = """
memoryless_policy = policy

def policy(agent, obs, state):
    return memoryless_policy(agent, state)

def act(agent, obs, state):
    state = agent.gru(obs, state)
    return policy(agent, obs, state).sample(), state

def sample_action(agent, obs, state):
    action, state = act(agent, obs, state)
    return action, policy(agent, obs, state).log_prob(action), state
"""
GRU_WITH_OPTIONS = """
memoryless_low_policy, memoryless_termination_logit = low_policy, termination_logit

def low_policy(agent, obs, option, state):
    return memoryless_low_policy(agent, state, option)

def termination_logit(agent, obs, previous, state):
    return memoryless_termination_logit(agent, state, previous)

def act(agent, obs, previous, state):
    state = agent.gru(obs, state)
    option = Categorical(agent.master(state).log_softmax(-1)).sample()
    return option, low_policy(agent, obs, option, state).sample(), state

def sample_action(agent, obs, state):
    option, action, state = act(agent, obs, None, state)
    return action, low_policy(agent, obs, option, state).log_prob(action), state
"""
# Definitions for the stored script. The state is 100 plus the number of observations in the current episode.
STEP_COUNTER = """
def make_initial_state(agent, count):
    return torch.full((count, 1, 1), 100.0)

def low_policy(agent, obs, option, state):
    return Gaussian(state[:, 0] + option[:, None], torch.ones(1))

def termination_logit(agent, obs, previous, state):
    return state[:, 0, 0] - 102

def act(agent, obs, previous, state):
    state += 1
    return previous.clamp(min=0), state[:, 0], "an additional result", state
"""
CNN = """
class Agent(Agent):
    def __init__(self, envs, args):
        super().__init__(envs, args)
        self.image_shape = envs.observation_space.shape
        self.conv = nn.Conv2d(1, 1, (2, 1), bias=False).requires_grad_(False)
        nn.init.ones_(self.conv.weight)

def policy(agent, obs):
    images = obs.reshape(-1, *agent.image_shape).movedim(-1, 1)
    return Categorical((agent.conv(images).flatten(1) + agent.actor(obs)).log_softmax(-1))
"""
# No `num_options` flag, no parameters, and deterministic options: option o always takes action o.
TABULAR = """
from dataclasses import dataclass
from typing import NamedTuple
import torch
from dacrl.common import Envs, Run, RunArgs, parse

NONE = -1

@dataclass(frozen=True)
class Args(RunArgs):
    env_id: str = ""
    total_timesteps: int = 1
    norm_obs: bool = False

class Agent(torch.nn.Module):
    def __init__(self, envs, args):
        super().__init__()
        self.num_options = 4
        self.register_buffer("q", torch.zeros(envs.obs_size, 4))

class Categorical(NamedTuple):
    log_probs: torch.Tensor
    def sample(self):
        return self.log_probs.argmax(-1)

def low_policy(agent, obs, option):
    return Categorical(torch.eye(4)[option].log())

def termination_logit(agent, obs, previous):
    return torch.where(previous == 0, torch.inf, -torch.inf)

def act(agent, obs, previous):
    option = (obs @ agent.q).argmax(-1)
    return option, low_policy(agent, obs, option).sample()

if __name__ == "__main__":
    args = parse(Args, __file__)
    envs = Envs(args)
    agent = Agent(envs, args)
    with Run(__file__, args, envs, agent=agent) as run:
        for _ in run:
            agent.q[:, 2] = 1
            envs.step(torch.zeros(1))
"""


@pytest.fixture
def run():
    return copy_clock_run()


def append_definitions(path, source):
    edit_file(path, MAIN_GUARD, source + MAIN_GUARD)
    return path


def rename_in_script(run, pattern, replacement):
    source, count = re.subn(pattern, replacement, (run / "script.py").read_text("utf-8"))
    assert count
    (run / "script.py").write_text(source, "utf-8")


@pytest.mark.parametrize(("script", "definitions"), [("a2c", GRU_FLAT), ("dac_a2c", GRU_WITH_OPTIONS)], ids=[0, 1])
def test_gru_fork_solves_memory_task(script, definitions, no_tensorboard_scalars):
    fork = append_definitions(write_fork(script), GRU_AGENT + definitions)
    train(RECALL, "--num-envs", 16, "--total-timesteps", 3840, script=fork)
    assert "return 1.00 ± 0.00" in evaluate("run", "--mean-actions", "--episodes", 64, "--save", "steps.npz")
    assert float(re.search(r"return (\S+)", evaluate("run", "--episodes", 64))[1]) > 0.9

    agent = load_agent("run")
    for cue in [0, 1]:
        state = None
        for observation in [cue, 2, 2]:
            action, state = agent.predict(observation, state, deterministic=True)
        assert action == cue


@pytest.mark.parametrize(("flags", "offset"), [([], 0), (["--mean-actions", "--hold-option", 2], 2)])
def test_state_is_reset_for_each_instance_and_passed_to_policies(flags, offset):
    train(SHORT_OR_LONG, "--num-envs", 3, script="dac_a2c")
    append_definitions("run/script.py", STEP_COUNTER)
    report = evaluate("run", "--save", "steps.npz", *flags)
    steps = np.load("steps.npz")
    time = steps["obs"][:, 0]
    assert set(np.bincount(steps["episode"])) == {1, 40}
    assert steps["action"][:, 0].tolist() == (101 + time + offset).tolist()
    assert steps["beta"][:, 0] == pytest.approx(1 / (1 + np.exp(1 - time)))
    assert parse_option_table(report)[0][3] == f"{np.sqrt(1 - np.exp(-1 / 8)):.2f}"  # N(0, 1) and N(1, 1)


def test_predict_does_not_modify_the_given_state(run):
    append_definitions(run / "script.py", STEP_COUNTER)
    agent = load_agent(run)
    _, first_state = agent.predict([0.0])
    _, second_state = agent.predict([1.0], first_state)
    assert (first_state.recurrent_state.item(), second_state.recurrent_state.item()) == (101, 102)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def make_initial_state", "def renamed", r"calls act\(agent, obs, previous\)"),
        ("torch.full((count, 1, 1), 100.0)", "(torch.zeros(count), torch.zeros(count))", "must return one tensor"),
        (', "an additional result", state', "", "must return the new state last"),
        ("low_policy(agent, obs, option, state)", "low_policy(agent, obs, option)", r"obs, option, state\)"),
    ],
)
def test_invalid_recurrent_fork(old, new, message, run):
    append_definitions(run / "script.py", STEP_COUNTER)
    edit_file(run / "script.py", old, new)
    with pytest.raises(UserError, match=message):
        evaluate(run, "--mean-actions")


def test_map_is_refused_for_recurrent_fork():
    train("FourRooms-v0", script="dac_a2c")
    append_definitions("run/script.py", STEP_COUNTER)
    with pytest.raises(UserError, match="from the one-hot cell alone"):
        evaluate("run", "--map", "map.png")


def test_cnn_fork():
    train(SPOT, "--no-norm-obs", script=append_definitions(write_fork("a2c"), CNN))
    assert "return 1.00 ± 0.00" in evaluate("run", "--episodes", 30)
    agent, (image, _) = load_agent("run"), (env := Spot()).reset(seed=0)
    assert agent.predict(image)[0] == env.column
    with pytest.raises(UserError, match=r"shape \(1, 3, 2\), but its space has shape \(2, 3, 1\)"):
        agent.predict(image.T)


def test_tabular_script_with_deterministic_options():
    Path("tabular.py").write_text(TABULAR)
    train("FourRooms-v0", script=Path("tabular.py"))
    report = evaluate("run", "--episodes", 2, "--map", "map.svg", "--save", "steps.npz")
    table = parse_option_table(report)
    assert [row[0] for row in table] == ["0.0%", "0.0%", "100.0%", "0.0%"]
    assert np.array_equal(np.array([row[2:] for row in table], float), 1 - np.eye(4))
    assert np.unique(np.load("steps.npz")["beta"], axis=0).tolist() == [[1, 0, 0, 0]]
    action, state = load_agent("run").predict(5)
    assert (action, state.option) == (2, 2)


@pytest.mark.parametrize(("directory", "expected"), [(".", "return 25.00 "), ("algorithms", "return 30.00 ")])
def test_fork_imports_sibling_module(directory, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(stored_run, "ALGORITHMS_DIRECTORY", tmp_path / "algorithms")
    Path("algorithms").mkdir()
    fork = write_fork("a2c", path=f"{directory}/fork.py")
    train(CLOCK, script=fork)
    append_definitions("run/script.py", "from fork_helper import ACTION\nact = lambda agent, obs: obs * 0 + ACTION\n")
    with pytest.raises(UserError, match="needs the module 'fork_helper'"):
        evaluate("run")

    Path("fork_helper.py").write_text("ACTION = 0.25")
    Path("algorithms/fork_helper.py").write_text("ACTION = 0.5")
    monkeypatch.syspath_prepend("unused")  # this invalidates the import caches
    try:
        assert expected in evaluate("run")
    finally:
        sys.modules.pop("fork_helper", None)


def test_stored_script_chooses_the_actions(run):
    edit_file(run / "script.py", "Gaussian(head.tanh()", "Gaussian(-head.tanh()")
    assert "return -16.00 " in evaluate(run, "--mean-actions")


def test_custom_distribution_omits_only_distances(run):
    rename_in_script(run, r"(self\.|    )std\b", r"\1scale")
    report = evaluate(run)
    assert parse_option_table(report)[0] == ["30.0%", "3.00"]
    assert re.search("no distances: Gaussian .* has no tensor `std`", report)


@pytest.mark.parametrize("name", ["Args", "Agent", "act", "NONE", "low_policy", "termination_logit"])
def test_missing_definition_is_named(name, run):
    rename_in_script(run, rf"\b{name}\b", "renamed")
    with pytest.raises(UserError, match=f"defines no `{name}`"):
        evaluate(run, "--mean-actions", "--save", "steps.npz")


def test_mismatched_state_dict_is_refused(run):
    edit_file(run / "script.py", "self.critic =", "self.value =")
    with pytest.raises(UserError, match="weights do not match"):
        evaluate(run)
