"""Four Rooms against its definition in four_rooms_reference.py."""

import itertools
import re

import gymnasium as gym
import numpy as np
import pytest
from four_rooms_reference import CELLS, GOALS, HALLWAYS, ROOMS, make_transition_probs
from gymnasium.utils.env_checker import check_env
from support import ROOT

from dacrl.common import four_rooms


def test_cells_are_indexed_in_row_major_order():
    assert len(CELLS) == 104
    assert four_rooms.CELLS == CELLS
    check_env(gym.make("FourRooms-v0").unwrapped)


@pytest.mark.parametrize("env_id", GOALS)
def test_transitions_rewards_and_terminations(env_id):
    env, sample_count, counts = gym.make(env_id).unwrapped, 150, np.zeros((104, 4, 104))
    env.reset(seed=0)
    for s, a, _ in itertools.product(range(104), range(4), range(sample_count)):
        env.state = s
        next_state, reward, terminated, truncated, _ = env.step(a)
        assert (reward, terminated, truncated) == (next_state == GOALS[env_id], next_state == GOALS[env_id], False)
        counts[s, a, next_state] += 1
    p = make_transition_probs()
    assert np.array_equal(counts > 0, p > 0)
    assert (abs(counts - sample_count * p) <= 5 * np.sqrt(sample_count * p * (1 - p))).all()
    assert counts[p == 2 / 3].mean() / sample_count == pytest.approx(2 / 3, abs=0.008)


@pytest.mark.parametrize("env_id", GOALS)
def test_initial_state_is_uniform_over_non_goal_cells(env_id):
    env = gym.make(env_id).unwrapped
    env.reset(seed=0)
    counts = np.bincount([env.reset()[0] for _ in range(103 * 200)], minlength=104)
    assert counts[GOALS[env_id]] == 0
    assert abs(np.delete(counts, GOALS[env_id]) - 200).max() < 60


def test_episode_is_truncated_after_100_steps():
    env = gym.make("FourRooms-v0")
    env.reset(seed=0)
    env.unwrapped.state = 0
    assert [env.step(0)[2:4] for _ in range(100)] == [(False, False)] * 99 + [(False, True)]


@pytest.mark.parametrize(("policy", "reduce_actions"), [("Random", np.mean), ("Optimal", np.min)])
def test_documented_episode_lengths_match_value_iteration(policy, reduce_actions):
    lengths, p = [], make_transition_probs()
    for goal in GOALS.values():
        remaining_steps = np.zeros(104)
        for _ in range(100):  # value iteration, back from the time limit
            remaining_steps = 1 + reduce_actions(p @ remaining_steps, axis=1)
            remaining_steps[goal] = 0
        lengths.append(f"{remaining_steps.sum() / 103:.1f}")
    row = re.search(rf"^\| {policy}.*?\|(.*)", (ROOT / "docs" / "evaluation.md").read_text(), re.MULTILINE)[1]
    assert re.findall(r"[\d.]+", row) == lengths


def test_transition_probs():
    np.testing.assert_allclose(four_rooms.compute_transition_probs(), make_transition_probs(), atol=1e-15)


@pytest.mark.parametrize("env_id", GOALS)
def test_hallway_options(env_id):
    initiation, policy, beta = gym.make(env_id).unwrapped.option_tables
    assert initiation.shape == policy.shape == beta.shape == (104, 8)
    probs, options = make_transition_probs(), itertools.count()
    for room in ROOMS:
        room_states = [CELLS.index(cell) for cell in itertools.product(*room)]
        hallways = [CELLS.index(cell) for cell in HALLWAYS if probs[room_states, :, CELLS.index(cell)].any()]
        for target, other_hallway in itertools.permutations(hallways):
            option = next(options)
            assert np.flatnonzero(initiation[:, option]).tolist() == sorted([*room_states, other_hallway])
            assert beta[:, option].tolist() == [state not in room_states for state in range(104)]

            # A policy is optimal if no action improves on its own exact number of steps.
            is_running = np.arange(104) != target
            policy_probs = probs[range(104), policy[:, option]] * is_running[:, None]
            steps = np.linalg.solve(np.eye(104) - policy_probs, is_running)
            np.testing.assert_allclose((1 + probs @ steps).min(-1)[is_running], steps[is_running], atol=1e-8)
    assert next(options) == 8
