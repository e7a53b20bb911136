"""smdp_q.py and intra_option_q.py, against value iteration on exact option models and hand-computed updates."""

import ast
import collections
import itertools
import json
import math
import random
import re
import runpy
import shutil
from dataclasses import fields, replace
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from evaluation_support import evaluate, parse_option_table
from four_rooms_reference import CELLS, GOALS, add_primitive_options, make_transition_probs
from support import ROOT, assert_same_run, import_script, read_csv, run_command, write_fork

from dacrl.benchmarks.analysis.four_rooms_study import compute_optimal_length
from dacrl.benchmarks.evaluate import load_agent
from dacrl.benchmarks.evaluation.episodes import EvaluationConfig, open_agent
from dacrl.benchmarks.evaluation.option_figures import compute_option_maps
from dacrl.benchmarks.evaluation.stored_run import StoredRun
from dacrl.benchmarks.experiments.script_source import read_script
from dacrl.common import Envs, UserError

TABULAR_SCRIPTS = ["smdp_q", "intra_option_q"]
GAMMA = 0.9
for_each_script = pytest.mark.parametrize("name", TABULAR_SCRIPTS)


class RandomMDP(gym.Env):
    """State 4 is terminal. The options terminate at random."""

    observation_space, action_space = gym.spaces.Discrete(5, start=10), gym.spaces.Discrete(2, start=-1)
    probs = np.random.default_rng(0).dirichlet([1, 1, 1, 1, 0.5], (5, 2))
    rewards = np.array([[-1, -0.2], [0, -1], [-0.8, -0.1], [-0.3, -0.9], [0, 0]])
    option_tables = (
        np.array([[1, 1], [0, 1], [1, 1], [1, 0], [0, 0]], bool),
        np.array([[0, 1], [0, 1], [0, 1], [1, 0], [0, 0]]),
        np.array([[0.2, 0], [1, 0.1], [0, 0.7], [0.3, 1], [1, 1]]),
    )

    def reset(self, *, seed=None, options=None):
        self.generator = random.Random(seed)  # faster than NumPy's
        self.state = self.generator.randrange(4)
        return self.state + 10, {}

    def step(self, action):
        assert action in (-1, 0)
        reward = self.rewards[self.state, action + 1]
        [self.state] = self.generator.choices(range(5), self.probs[self.state, action + 1].tolist())
        return self.state + 10, reward, self.state == 4, False, {}


class Chain(gym.Env):
    """Every action moves from s to s + 1, with reward s + 1. Option 0 runs from state 0 to state 3."""

    observation_space, action_space = gym.spaces.Discrete(4), gym.spaces.Discrete(2)

    def __init__(self, terminal_state=None, **tables):
        self.terminal_state = terminal_state
        defaults = {
            "initiation": [[1, 0, 0], [1, 1, 1], [1, 1, 1], [1, 1, 0]],
            "policy": [[0, 1, 1], [0, 1, 0], [0, 1, 1], [0, 1, 1]],
            "beta": [[1, 1, 1], [0, 1, 1], [0, 1, 1], [0.25, 1, 1]],
        }
        self.option_tables = tuple((defaults | tables).values())

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return 0, {}

    def step(self, action):
        self.state += 1
        return self.state, self.state, self.state == self.terminal_state, False, {}


def register_env(name, entry_point, time_limit, **kwargs):
    gym.register(env_id := f"tabular/{name}-v0", entry_point, max_episode_steps=time_limit, kwargs=kwargs)
    return env_id


RANDOM_MDP = register_env("RandomMDP", RandomMDP, 5)
TRUNCATED_CHAIN = register_env("TruncatedChain", Chain, 3)
TERMINATED_CHAIN = register_env("TerminatedChain", Chain, None, terminal_state=3)
UNLIMITED_CHAIN = register_env("UnlimitedChain", Chain, None)
ONLY_OPTION_2 = {"initiation": [[0, 0, 1]] * 4, "beta": [[1, 1, 1]] * 4}
SECOND_CHAIN = register_env("SecondChain", Chain, None, terminal_state=3, **ONLY_OPTION_2)
ONE_OPTION_CHAIN = register_env("OneOptionChain", Chain, 3, initiation=[[1]] * 4, policy=[[0]] * 4, beta=[[1]] * 4)


def load_fork(name, replacements):
    return SimpleNamespace(**runpy.run_path(str(write_fork(name, replacements))))


def make_agent(script, **settings):
    args = script.Args(**settings)
    envs = Envs(args)
    return script.Agent(envs, args), envs, args


def read_q(path):
    return torch.load(path)["carried"]["agent"]["q_table"].numpy()


# Exact values


def compute_optimal_q(probs, rewards, terminal_state, tables):
    """Q* (S, O) by value iteration on the options' multi-time models, each of which is a linear solve."""
    initiation, policy, beta = tables
    states = np.arange(len(probs))
    option_rewards, option_probs = [], []
    for actions, option_beta in zip(policy.T, beta.T, strict=True):
        discounted_probs = GAMMA * probs[states, actions] * (states != terminal_state)
        occupancy = np.linalg.inv(np.eye(len(states)) - discounted_probs * (1 - option_beta))
        option_rewards.append(occupancy @ rewards[states, actions])
        option_probs.append(occupancy @ (discounted_probs * option_beta))
    option_rewards, option_probs, values = np.stack(option_rewards, 1), np.stack(option_probs, 1), np.zeros(len(states))
    for _ in range(400):
        q = option_rewards + option_probs @ values
        values = np.where(initiation, q, -1e9).max(1)
    return q


def solve_four_rooms(env_id, option_set):
    """Q*, the transition probabilities and the option tables."""
    probs, goal = make_transition_probs(), GOALS[env_id]
    tables = add_primitive_options(gym.make(env_id).unwrapped.option_tables)[option_set]
    return compute_optimal_q(probs, probs[:, :, goal], goal, tables), probs, tables


def check_smdp_expected_update(script, env_id, option_set):
    """Over every start, option, duration k and final state. With α = 0, `update` only returns the TD error."""
    q, probs, (initiation, policy, beta) = solve_four_rooms(env_id, option_set)
    agent, _, args = make_agent(script, env_id=env_id, option_set=option_set, learning_rate=0)
    agent.q_table.copy_(torch.from_numpy(q))
    is_goal = np.arange(104) == GOALS[env_id]
    next_values = [0 if is_goal[state] else script.compute_max_q(agent, state) for state in range(104)]
    for start, option in np.argwhere(initiation & ~is_goal[:, None]).tolist():
        option_probs, is_final = probs[range(104), policy[:, option]], (beta[:, option] == 1) | is_goal
        distribution, expected_error, k = np.eye(104)[start], 0, 0
        while distribution.sum() > 1e-7:
            distribution, k = distribution @ option_probs, k + 1
            for end in np.flatnonzero(distribution * is_final).tolist():
                active = {"start": start, "option": option, "k": k, "reward": GAMMA ** (k - 1) * is_goal[end]}
                expected_error += distribution[end] * script.update(agent, active, next_values[end], args)
            distribution[is_final] = 0
        assert abs(expected_error) < 1e-7, "the expected update is not 0"


def check_intra_option_expected_update(script, env_id, option_set):
    """Over every state, action and next state."""
    q, probs, _ = solve_four_rooms(env_id, option_set)
    agent, _, args = make_agent(script, env_id=env_id, option_set=option_set)
    table, goal = agent.q_table.numpy(), GOALS[env_id]
    for state, action in itertools.product(set(range(104)) - {goal}, range(4)):
        expected_update = np.zeros_like(q)
        for next_state in np.flatnonzero(probs[state, action]).tolist():
            table[:] = q
            script.update(agent, state, action, float(next_state == goal), next_state, next_state == goal, args)
            expected_update += probs[state, action, next_state] * (table - q)
        assert abs(expected_update).max() < 1e-12, "the expected update is not 0"


EXPECTED_UPDATE_CHECKS = {"smdp_q": check_smdp_expected_update, "intra_option_q": check_intra_option_expected_update}


@for_each_script
def test_expected_update_is_zero_at_optimal_q(name):
    EXPECTED_UPDATE_CHECKS[name](import_script(name), "FourRoomsG2-v0", "both")


def learn_with_decaying_step_size(script, initial_step_size, final_step_size, step_count, **settings):
    """Q after uniformly random options, with 1/α growing linearly."""
    agent, envs, args = make_agent(script, option_set="hallway", epsilon=1, num_steps=step_count // 200, **settings)
    active = {"option": script.NONE}
    for step_size in 1 / np.linspace(1 / initial_step_size, 1 / final_step_size, 200):
        script.run_steps(agent, envs, active, replace(args, learning_rate=float(step_size)))
    return agent.q_table.numpy()


def check_convergence_on_random_mdp(script):
    expected = compute_optimal_q(RandomMDP.probs, RandomMDP.rewards, 4, RandomMDP.option_tables)
    actual = learn_with_decaying_step_size(script, 0.5, 0.005, 15_000, env_id=RANDOM_MDP)
    assert abs(actual - expected)[RandomMDP.option_tables[0]].max() < 0.15, "Q does not converge to Q*"


@for_each_script
def test_convergence_with_stochastic_termination_and_time_limit(name):
    check_convergence_on_random_mdp(import_script(name))


@for_each_script
def test_convergence_on_four_rooms(name):
    expected, _, (initiation, _, _) = solve_four_rooms("FourRooms-v0", "hallway")
    time_limit = {"max_episode_steps": 15}  # for more starts inside the rooms
    actual = learn_with_decaying_step_size(import_script(name), 1, 0.1, 60_000, env_kwargs=time_limit)
    initiation = initiation & (np.arange(104) != GOALS["FourRooms-v0"])[:, None]
    assert abs(actual - expected)[initiation].mean() < 0.15 * expected[initiation].mean()


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("smdp_q", 'args.gamma ** active["k"] * next_value', "args.gamma * next_value"),
        ("intra_option_q", "option_action == action and ", ""),
        ("intra_option_q", "(1 - beta) * agent.q[next_state][option] + beta * ", ""),
    ],
)
def test_expected_update_check_detects_fault(name, old, new):
    with pytest.raises(AssertionError, match="the expected update is not 0"):
        EXPECTED_UPDATE_CHECKS[name](load_fork(name, {old: new}), "FourRoomsG2-v0", "both")


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("smdp_q", 'args.gamma ** active["k"] * next_value', "args.gamma * next_value"),
        ("smdp_q", 'args.gamma ** active["k"] * reward', "reward"),
        ("smdp_q", "0 if terminated else", "0 if done else"),
        ("intra_option_q", "option_action == action and ", ""),
        ("intra_option_q", "itertools.compress(agent.q[state], agent.initiation[state])", "agent.q[state]"),
    ],
)
def test_convergence_check_detects_fault(name, old, new):
    with pytest.raises(AssertionError, match="Q does not converge"):
        check_convergence_on_random_mdp(load_fork(name, {old: new}))


def test_methods_are_identical_on_primitive_actions():
    for name in TABULAR_SCRIPTS:
        run_command(name, "--option-set", "primitive", "--total-timesteps", 3000, "--run-dir", name)
    assert len(read_csv("smdp_q/episodes.csv")) >= 30
    assert Path("smdp_q/episodes.csv").read_text() == Path("intra_option_q/episodes.csv").read_text()


def test_optimal_length_of_primitive_actions():
    """test_four_rooms.py computes the same numbers, for docs/evaluation.md."""
    assert [round(compute_optimal_length(env_id, "primitive", 0), 1) for env_id in GOALS] == [15.0, 15.6]


def test_optimal_length_matches_simulation_of_a_near_optimal_master():
    """Q* maximizes the discounted return, which on G1 is nearly the same as minimizing the length."""
    script = import_script("smdp_q")
    agent, envs, args = make_agent(script, option_set="hallway", epsilon=0.3, learning_rate=0, num_steps=30_000)
    agent.q_table.copy_(torch.from_numpy(solve_four_rooms("FourRooms-v0", "hallway")[0]))
    script.run_steps(agent, envs, {"option": script.NONE}, args)
    actual = np.mean([episode["episodic_length"] for episode in envs.finished_episodes])
    assert actual == pytest.approx(compute_optimal_length("FourRooms-v0", "hallway", 0.3), abs=1)  # 3 standard errors


# Hand-computed updates on Chain, at α = 0.5 and γ = 0.5

INITIAL_Q = np.array([[4.0, 0, 0], [8, 1, 2], [16, 3, 5], [8, 40, 99]])
U_AT_STATE_3 = 0.75 * 8 + 0.25 * 40  # option 2 may not start there
CHAIN_FLAGS = "--option-set", "hallway", "--learning-rate", 0.5, "--gamma", 0.5, "--num-steps", 3


def train_on_chain(name, env_id, *flags):
    """Starts from INITIAL_Q, by --init-from a run of smdp_q.py."""
    run_command("smdp_q", "--env-id", TRUNCATED_CHAIN, *CHAIN_FLAGS, "--total-timesteps", 3, "--run-dir", "parent")
    checkpoint = torch.load("parent/checkpoint.pt")
    checkpoint["carried"]["agent"]["q_table"] = torch.from_numpy(INITIAL_Q)
    torch.save(checkpoint, "parent/checkpoint.pt")
    run_command(name, "--env-id", env_id, *CHAIN_FLAGS, "--init-from", "parent", "--run-dir", "run", *flags)


def compute_chain_targets(name, final_value):
    """By (state, option), for one execution of option 0."""
    if name == "smdp_q":
        return {(0, 0): 1 + 0.5 * 2 + 0.25 * 3 + 0.125 * final_value}
    off_option_targets = {(1, 2): 2 + 0.5 * 16}  # option 2 takes the same action in state 1
    return {(0, 0): 1 + 0.5 * 8, (1, 0): 2 + 0.5 * 16, (2, 0): 3 + 0.5 * final_value} | off_option_targets


def apply_targets(targets):
    q = INITIAL_Q.copy()
    for index, target in targets.items():
        q[index] = (q[index] + target) / 2
    return q


@for_each_script
@pytest.mark.parametrize(("env_id", "final_value"), [(TRUNCATED_CHAIN, U_AT_STATE_3), (TERMINATED_CHAIN, 0)])
def test_updates_and_metrics_of_one_episode(name, env_id, final_value):
    train_on_chain(name, env_id, "--total-timesteps", 3)
    targets = compute_chain_targets(name, final_value)
    np.testing.assert_array_equal(read_q("run/checkpoint.pt"), apply_targets(targets))
    [metrics] = read_csv("run/metrics.csv")
    assert float(metrics["options/duration"]) == 3
    assert float(metrics["losses/td_error"]) == np.mean([abs(x - INITIAL_Q[index]) for index, x in targets.items()])


@for_each_script
@pytest.mark.parametrize("is_resumed", [False, True])
def test_task_switch_bootstraps_and_loads_the_second_options(name, is_resumed):
    flags = "--transfer-env-id", SECOND_CHAIN, "--transfer-step", 3, "--total-timesteps", 6
    train_on_chain(name, UNLIMITED_CHAIN, *flags)
    if is_resumed:
        Path("run/checkpoint.pt").write_bytes(Path("run/checkpoint_switch.pt").read_bytes())
        run_command(name, "--resume", "run")
    expected = apply_targets(compute_chain_targets(name, U_AT_STATE_3))
    expected[:3, 2] = (expected[:3, 2] + [1 + 0.5 * expected[1, 2], 2 + 0.5 * expected[2, 2], 3]) / 2
    np.testing.assert_array_equal(read_q("run/checkpoint.pt"), expected)


# Acting


def test_master_is_epsilon_greedy_over_the_initiation_set_with_random_ties():
    script = import_script("smdp_q")
    agent, _, _ = make_agent(script, epsilon=0.3)
    agent.q_table[0] = torch.tensor([1, 2, 0, 0, 2, 0, 9, 9, 9, 9, 9, 9])  # options 0 to 5 may start in cell 0
    frequencies = np.bincount([script.select_option(agent, 0) for _ in range(20_000)], minlength=12) / 20_000
    np.testing.assert_allclose(frequencies[:6], [0.05, 0.4, 0.05, 0.05, 0.4, 0.05], atol=0.012)
    assert not frequencies[6:].any()


def test_termination_has_probability_beta():
    script = import_script("smdp_q")
    agent, _, _ = make_agent(script, env_id=TRUNCATED_CHAIN, option_set="hallway")
    assert np.mean([script.sample_termination(agent, 3, 0) for _ in range(10_000)]) == pytest.approx(0.25, abs=0.015)
    assert script.sample_termination(agent, 1, script.NONE)


def is_in_mid_option(path):
    checkpoint = torch.load(path)
    option, state = checkpoint["carried"]["active"]["option"], checkpoint["envs"]["raw"].argmax()
    return option >= 0 and gym.make("FourRooms-v0").unwrapped.option_tables[2][state, option] == 0


@for_each_script
def test_resume_in_mid_option_matches_uninterrupted_run(name):
    flags = "--transfer-env-id", "FourRoomsG2-v0", "--option-set", "hallway", "--total-timesteps", 1400
    run_command(name, *flags, "--num-steps", 100, "--checkpoint-frequency", 100, "--run-dir", "expected")
    for task, steps in {"first": range(100, 700, 100), "second": range(800, 1400, 100)}.items():
        path = next(filter(is_in_mid_option, [f"expected/checkpoint_{step}.pt" for step in steps]))
        shutil.copytree("expected", task)
        shutil.copyfile(path, f"{task}/checkpoint.pt")
        run_command(name, "--resume", task)
        assert_same_run("expected", task)


# Tasks and flags


@for_each_script
def test_task_without_options_has_its_primitive_actions(name):
    run_command(name, "--env-id", "toy_envs:OneHot-v0", "--total-timesteps", 50, "--num-steps", 50, "--run-dir", "run")
    assert read_q("run/checkpoint.pt").shape == (4, 3)
    assert json.loads(Path("run/config.json").read_text())["args"]["norm_obs"] is False


def format_chain_flags(**tables):
    return ["--env-id", TRUNCATED_CHAIN, "--option-set", "hallway", "--env-kwargs", json.dumps(tables)]


INVALID_TABLES = r"option_tables needs shapes \(4, O\), actions in \[0, 2\), β in \[0, 1\]"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--env-id", "CartPole-v1"], "needs Discrete observations and actions, which CartPole-v1 lacks"),
        (["--env-id", "toy_envs:Walk-v0"], "needs Discrete observations and actions"),
        (["--env-id", "FrozenLake-v1", "--option-set", "hallway"], "FrozenLake-v1 has no option_tables"),
        (format_chain_flags(beta=[[1, 1, 1]] * 3), INVALID_TABLES),
        (format_chain_flags(beta=[[1, 1, 1.5]] * 4), INVALID_TABLES),
        (format_chain_flags(policy=[[0, 0, 2]] * 4), INVALID_TABLES),
        (format_chain_flags(policy=[[0, 0, 0.5]] * 4), INVALID_TABLES),
        (format_chain_flags(beta=[[0.5, 0.5, 0.5]] * 4), "β < 1 outside an initiation set"),
        (format_chain_flags(initiation=[[0, 0, 0]] * 4, beta=[[1, 1, 1]] * 4), "no option may start in state 0"),
        (["--transfer-env-id", "FourRoomsG2-v0", "--transfer-step", 11], "no rollout for the second task"),
    ],
)
def test_invalid_task_is_refused(flags, message):
    with pytest.raises(UserError, match=message):
        run_command("smdp_q", *flags, "--num-steps", 10, "--total-timesteps", 20)


@for_each_script
def test_second_task_needs_the_same_number_of_options(name):
    flags = "--env-id", TRUNCATED_CHAIN, "--transfer-env-id", ONE_OPTION_CHAIN
    with pytest.raises(UserError, match="differ in their number of options"):
        run_command(name, *flags, "--num-steps", 10, "--total-timesteps", 20)


@for_each_script
def test_every_numeric_flag_has_a_range(name):
    script = import_script(name)
    invalid_values = {name: [-0.1, 1.1, math.nan] for name in ["learning_rate", "gamma", "epsilon"]}
    invalid_values |= {"num_steps": [0, 10**7], "total_timesteps": [0], "seed": [-1]}
    numeric = {setting for setting, annotation in script.Args.__annotations__.items() if annotation in (int, float)}
    assert numeric == invalid_values.keys()
    for setting, values in invalid_values.items():
        for value in values:
            with pytest.raises(UserError, match=f"--{setting.replace('_', '-')} is {value}, but must be"):
                script.train(script.Args(**{setting: value}))


def test_compile_has_no_effect(traced_graphs):
    for directory, flags in {"expected": [], "actual": ["--compile"]}.items():
        run_command("smdp_q", "--total-timesteps", 1000, "--run-dir", directory, *flags)
    assert traced_graphs == []
    assert_same_run("expected", "actual")


def test_sweeps_treat_a_class_variable_as_a_constant():
    _, info = read_script(ROOT / "algorithms" / "smdp_q.py")
    assert info.flags == {field.name for field in fields(import_script("smdp_q").Args)}
    assert info.defaults["norm_obs"] is False


def test_scripts_are_short_and_differ_only_in_their_updates():
    definitions = collections.defaultdict(list)
    for name in TABULAR_SCRIPTS:
        source = (ROOT / "algorithms" / f"{name}.py").read_text("utf-8")
        assert len(source.splitlines()) < 150
        for index, node in enumerate(ast.parse(source).body):
            definitions[getattr(node, "name", index)].append((index, ast.get_source_segment(source, node)))
    different_names = [name for name, (first, second) in definitions.items() if first != second]
    assert different_names == [0, "update", "run_steps", "train"]  # 0 is the docstring


def test_docs_give_the_functions_and_defaults():
    page = (ROOT / "docs" / "tabular.md").read_text("utf-8")
    functions = re.findall(r"\| `(\w+)` \|$", page, re.MULTILINE)
    defaults = re.findall(r"`--([\w-]+) ([\d.]+)`", page)
    assert (len(functions), len(defaults)) == (5, 5)
    for script in map(import_script, TABULAR_SCRIPTS):
        assert all(callable(getattr(script, name)) for name in functions)
        assert all(getattr(script.Args(), flag.replace("-", "_")) == float(value) for flag, value in defaults)


# Evaluation


@for_each_script
def test_evaluation_follows_call_and_return(name):
    train_on_chain(name, TRUNCATED_CHAIN, "--total-timesteps", 6, "--checkpoint-frequency", 3)
    report = evaluate("run", "--episodes", 2, "--save", "steps.npz")
    assert "return 6.00 ± 0.00" in report
    assert parse_option_table(report)[0] == ["100.0%", "3.00", "0.00", "1.00", "0.67"]
    steps = np.load("steps.npz")
    assert (steps["option"].tolist(), steps["action"].tolist()) == ([0] * 6, [0] * 6)
    assert steps["beta"].tolist() == [[1, 1, 1], [0, 1, 1], [0, 1, 1]] * 2

    evaluate("run", "--episodes", 1, "--hold-option", 2, "--mean-actions", "--save", "steps.npz")
    assert np.load("steps.npz")["action"].tolist() == [1, 0, 1]
    evaluate("run", "--checkpoint", "all", "--episodes", 1)
    assert [list(row.values()) for row in read_csv("run/eval.csv")] == [["3", "6.0", "3.0"], ["6", "6.0", "3.0"]]


def test_load_agent_acts_greedily_in_the_environment_spaces():
    run_command("smdp_q", "--env-id", RANDOM_MDP, "--epsilon", 0, "--total-timesteps", 1000, "--run-dir", "run")
    initiation, policy, _ = add_primitive_options(RandomMDP.option_tables, 2)["both"]
    predictor, greedy_options = load_agent("run"), np.where(initiation, read_q("run/checkpoint.pt"), -np.inf).argmax(1)
    for state, option in enumerate(greedy_options[:4]):
        action, agent_state = predictor.predict(state + 10)
        assert (action, agent_state.option) == (policy[state, option] - 1, option)


def test_option_maps_show_the_hallway_options():
    run_command("intra_option_q", "--option-set", "hallway", "--total-timesteps", 1000, "--run-dir", "run")
    run = StoredRun(Path("run"))
    with open_agent(run, run.select_checkpoint("last"), EvaluationConfig(episodes=1)) as agent:
        maps = compute_option_maps(agent)
    initiation, policy, beta = gym.make("FourRooms-v0").unwrapped.option_tables
    np.testing.assert_array_equal(maps.action_probs, np.eye(4)[policy.T])
    np.testing.assert_array_equal(maps.betas, beta)
    np.testing.assert_array_equal(maps.initiation, initiation)
    assert maps.goal == CELLS.index((7, 9))
