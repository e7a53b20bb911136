"""Envs: spaces, normalization, episode ends, seeds, infos and the task switch."""

import itertools
import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import SCRIPTS, assert_same_run, get_short_rollout_flags, read_csv, run_command
from toy_envs import Counter

from dacrl.common import Envs
from dacrl.common.config import RunConfig


def make_envs(name, **settings):
    return Envs(RunConfig(env_id=f"toy_envs:{name}-v0", **settings))


def step_with_zeros(envs):
    return envs.step(torch.zeros(len(envs.instances), dtype=torch.long))


def get_unwrapped(envs):
    return [instance.env.unwrapped for instance in envs.instances]


@pytest.mark.parametrize(
    ("script", "task"),
    [
        *zip(SCRIPTS, itertools.cycle(["Nested", "OneHot", "Scalars"])),
        *(("a2c", task) for task in ["Image", "NestedImage", "OccupancyGrid", "MultiDiscrete", "MultiBinary"]),
    ],
)
def test_training_accepts_space(script, task):
    flags = (
        "--env-id",
        f"toy_envs:{task}-v0",
        "--hidden-size",
        8,
        "--total-timesteps",
        40,
        *get_short_rollout_flags(script),
    )
    run_command(script, *flags, "--run-dir", "r")
    assert {(row["episodic_return"], row["episodic_length"]) for row in read_csv("r/episodes.csv")} == {("5.0", "5")}


def test_box_actions_are_clipped_and_mapped_to_bounds():
    envs = make_envs("Nested")
    assert (envs.obs_size, envs.action_size, envs.discrete) == (11, 4, False)
    action = torch.tensor([[-1.0, 0.0, 0.5, 7.0]])
    envs.step(action)
    np.testing.assert_allclose(get_unwrapped(envs)[0].received, [[[0, -4], [25, 0.7]]], rtol=1e-6)
    assert action[0, 3] == 7  # the log-probability is of the unclipped sample


@pytest.mark.parametrize(
    ("task", "action", "expected"), [("Unit", [-3.0, 0.25, 3.0], [-1, 0.25, 1]), ("Integers", [0.4], [3])]
)
def test_unit_box_is_clipped_and_integer_box_is_rounded(task, action, expected):
    envs = make_envs(task)
    envs.step(torch.tensor([action]))
    assert get_unwrapped(envs)[0].received[0].tolist() == expected


def test_discrete_actions_respect_start():
    envs = make_envs("OneHot", num_envs=2)
    envs.step(torch.tensor([0, 2]))
    assert [env.received for env in get_unwrapped(envs)] == [[7], [9]]


@pytest.mark.parametrize(
    ("task", "components"), [("MultiDiscrete", [[5, 6], [-1, 0, 1]]), ("MultiBinary", [[0, 1]] * 4)]
)
def test_composite_actions_are_enumerated(task, components):
    expected = list(itertools.product(*components))
    envs = make_envs(task, num_envs=len(expected))
    assert (envs.discrete, envs.action_size) == (True, len(expected))
    envs.step(torch.arange(len(expected)))
    assert [tuple(env.received[0].ravel()) for env in get_unwrapped(envs)] == expected


@pytest.mark.parametrize("num_envs", [1, 3])
def test_observation_normalization_matches_direct_statistics(num_envs):
    envs = make_envs("Walk", num_envs=num_envs)
    history = [[env.x.copy() for env in get_unwrapped(envs)]]
    for _ in range(60):
        envs.step(torch.ones(num_envs, 2))
        history.append([env.x.copy() for env in get_unwrapped(envs)])
        samples = np.concatenate(history)
        expected = (np.array(history[-1]) - samples.mean(0)) / np.sqrt(samples.var(0) + 1e-8)
        np.testing.assert_allclose(envs.obs, expected, atol=1e-5)


def test_observations_are_clipped():
    envs = make_envs("Walk")
    for _ in range(400):
        envs.step(torch.zeros(1, 2))
    get_unwrapped(envs)[0].x += [1e6, -1e6]
    assert envs.step(torch.zeros(1, 2))[1].tolist() == [[10, -10]]


def test_no_norm_obs_neither_scales_nor_clips():
    envs = make_envs("Terminates", norm_obs=False, env_kwargs={"length": 20})
    assert [step_with_zeros(envs)[1].item() for _ in range(21)] == [*range(1, 21), 1]


@pytest.mark.parametrize(("task", "terminates"), [("Terminates", True), ("Truncates", False)])
def test_episode_end_returns_final_observation(task, terminates):
    envs = make_envs(task)
    assert envs.first.item()
    steps = [step_with_zeros(envs) for _ in range(3)]
    assert [done.item() for *_, done in steps] == [False, False, True]
    assert [terminated.item() for _, _, terminated, _ in steps] == [False, False, terminates]
    samples = np.array([0, 1, 2, 0])
    assert steps[-1][1].item() == pytest.approx((3 - samples.mean()) / samples.std())
    assert envs.obs.item() == pytest.approx((0 - samples.mean()) / samples.std())
    assert (envs.raw_next_obs.item(), envs.raw_obs.item()) == (3, 0)
    assert envs.first.item()
    assert step_with_zeros(envs)[0].item() == 1  # the reset takes no step


@pytest.mark.parametrize("index", range(7))
def test_modifying_one_step_result_changes_no_other(index):
    def get_results(envs):
        return [*step_with_zeros(envs), envs.obs, envs.first, torch.from_numpy(envs.raw_next_obs)]

    modified, reference = make_envs("Five"), make_envs("Five")
    for _ in range(12):
        actual, expected = get_results(modified), get_results(reference)
        torch.testing.assert_close(actual[index], expected[index])
        actual.pop(index).fill_(1)
        expected.pop(index)
        torch.testing.assert_close(actual, expected)
        np.testing.assert_equal(modified.raw_obs, reference.raw_obs)


class Reporting(Counter):
    """Reports success at step 2 of its second episode only. Under `sparse`, the key is absent otherwise."""

    def __init__(self, key="success", sparse=False):
        super().__init__(length=3)
        self.key, self.sparse, self.episode_count = key, sparse, 0

    def reset(self, *, seed=None, options=None):
        self.episode_count += 1
        return super().reset(seed=seed)[0], {"t": 0}

    def step(self, action):
        *result, _ = super().step(action)
        success = np.float32((self.episode_count, self.t) == (2, 2))
        return *result, {"t": self.t} | ({self.key: success} if success or not self.sparse else {})


gym.register("Reporting-v0", Reporting)


def test_infos_are_those_of_the_step_and_obs_infos_those_of_the_observation():
    envs = Envs(RunConfig(env_id="Reporting-v0"))
    actual = [(envs.infos[0]["t"], envs.obs_infos[0]["t"])]
    for _ in range(4):
        step_with_zeros(envs)
        actual.append((envs.infos[0]["t"], envs.obs_infos[0]["t"]))
    assert actual == [(0, 0), (1, 1), (2, 2), (3, 0), (1, 1)]


@pytest.mark.parametrize("kwargs", [{"key": "success"}, {"key": "is_success", "sparse": True}])
def test_success_at_any_step_is_logged(kwargs):
    flags = "--env-id", "Reporting-v0", "--env-kwargs", json.dumps(kwargs), "--num-envs", 1, "--num-steps", 3
    run_command("a2c", *flags, "--total-timesteps", 12, "--run-dir", "r")
    assert [row["success"] for row in read_csv("r/episodes.csv")] == ["0", "1", "0", "0"]
    assert read_csv("r/metrics.csv")[0]["charts/success_rate"] == "0.25"


@pytest.mark.parametrize(
    ("task", "scale", "expected"), [("Terminates", 1, 1), ("Terminates", 0, 0), ("Truncates", 1, 0)]
)
def test_success_on_reward_wrapper(task, scale, expected):
    envs = make_envs(task, env_kwargs={"scale": scale}, env_wrappers=("dacrl.common.wrappers:SuccessOnReward",))
    for _ in range(3):
        step_with_zeros(envs)
    assert [row["success"] for row in envs.finished_episodes] == [expected]


def test_kwargs_and_wrappers_apply_in_order_to_both_tasks_and_on_resume():
    Path("reward_wrappers.py").write_text(
        "from gymnasium.wrappers import TransformReward\n"
        "AddOne = lambda env: TransformReward(env, lambda reward: reward + 1)\n"
        "Double = lambda env: TransformReward(env, lambda reward: 2 * reward)\n"
    )
    flags = ["--env-id", "toy_envs:Five-v0", "--transfer-env-id", "toy_envs:FiveNegated-v0", "--transfer-step", 5]
    flags += ["--env-kwargs", '{"length": 2}', "--env-wrappers", "reward_wrappers:AddOne", "reward_wrappers:Double"]
    run_command("a2c", *flags, "--num-envs", 1, "--total-timesteps", 15, "--run-dir", "expected")
    run_command("a2c", *flags, "--num-envs", 1, "--total-timesteps", 10, "--run-dir", "actual")
    run_command("a2c", "--resume", "actual", "--total-timesteps", 15)
    assert_same_run("expected", "actual")
    assert [float(row["episodic_return"]) for row in read_csv("actual/episodes.csv")] == [10] * 2 + [-2] * 5


def test_reward_normalization_matches_direct_statistics_and_returns_stay_raw():
    envs = make_envs("Truncates", norm_reward=True, gamma=0.5)
    actual = [step_with_zeros(envs)[0].item() for _ in range(6)]
    discounted = [1, 2.5, 4.25] * 2  # it restarts after the time limit
    expected = [min(r / np.sqrt(np.var(discounted[: t + 1]) + 1e-8), 10) for t, r in enumerate([1, 2, 3] * 2)]
    assert actual == pytest.approx(expected)
    assert [row["episodic_return"] for row in envs.finished_episodes] == [6, 6]


def test_instances_and_seeds_have_distinct_initial_states():
    states = [env.x[0] for seed in [1, 2, 3] for env in get_unwrapped(make_envs("Walk", num_envs=4, seed=seed))]
    assert len(set(states)) == 12


TASKS = "--env-id", "toy_envs:Five-v0", "--transfer-env-id", "toy_envs:FiveNegated-v0"


@pytest.mark.parametrize(("script", "num_envs"), [("a2c", 1), ("dac_ppo", 3)])
def test_task_switch_waits_for_next_update_and_drops_partial_episodes(script, num_envs):
    steps = "--num-envs", num_envs, "--total-timesteps", 24 * num_envs, "--transfer-step", 9 * num_envs
    run_command(script, *TASKS, *steps, *get_short_rollout_flags(script), "--num-steps", 4, "--run-dir", "r")
    episodes = read_csv("r/episodes.csv")
    actual = [(int(row["global_step"]), float(row["episodic_return"]), row["env_id"]) for row in episodes]
    expected = [(5, 15, TASKS[1]), (10, 15, TASKS[1]), (17, -15, TASKS[3]), (22, -15, TASKS[3])]  # it switches at 12
    assert actual == [(step * num_envs, *rest) for step, *rest in expected for _ in range(num_envs)]

    before, after = (torch.load(f"r/{name}.pt") for name in ["checkpoint_switch", "checkpoint"])
    assert before["envs"]["steps"] == 12 * num_envs
    # The normalizer and Adam continue. The initial reset and the switch each add one observation.
    assert after["envs"]["obs_moments"]["count"] == 26 * num_envs
    adam_steps = [max(x["step"] for x in saved["carried"]["optimizer"]["state"].values()) for saved in [before, after]]
    assert adam_steps[1] == 2 * adam_steps[0]


@pytest.mark.parametrize("num_envs", [1, 3])
def test_iopg_switches_at_first_episode_end_after_half_of_the_steps(num_envs):
    run_command("iopg", *TASKS, "--num-envs", num_envs, "--total-timesteps", 24 * num_envs, "--run-dir", "r")
    actual = [float(row["episodic_return"]) for row in read_csv("r/episodes.csv")]
    assert actual == [15] * 3 * num_envs + [-15] * num_envs


def test_run_without_finished_episode_prints_warning(capsys):
    run_command("iopg", "--env-id", "toy_envs:Endless-v0", "--total-timesteps", 40)
    assert "No episode ended" in capsys.readouterr().out


def test_module_in_working_directory_has_priority(monkeypatch):
    Path("elsewhere").mkdir()
    Path("elsewhere/own_tasks.py").write_text("raise AssertionError('the wrong module')")
    monkeypatch.setattr(sys, "path", [str(Path("elsewhere").resolve()), *sys.path])
    Path("own_tasks.py").write_text(
        "import gymnasium, toy_envs\ngymnasium.register('Mine-v2', toy_envs.Walk, 0, False, 4)"
    )
    run_command("a2c", "--env-id", "own_tasks:Mine", "--total-timesteps", 20, "--run-dir", "r")
    assert read_csv("r/episodes.csv")[0]["env_id"] == "own_tasks:Mine"
