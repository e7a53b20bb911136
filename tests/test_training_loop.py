"""What each script's `train` carries from one update to the next: options, episodes, the target network and Adam."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from agents import (
    DAC,
    EPISODIC,
    copy_weights,
    get_nonzero_networks,
    make_small_args,
    set_outputs,
    subtract_tensors,
    train_script,
)
from reference import NONE
from support import SCRIPTS, WITH_OPTIONS, import_script, read_csv

from dacrl.common import Envs, UserError


def record_training(name, prepare=lambda agent: None, **settings):
    """Trains a script, and returns its result, every step that the environments took and every call of `update`."""
    module, steps, updates, rollouts = import_script(name), [], [], []
    make_agent, collect_rollout, update, step = module.Agent, module.collect_rollout, module.update, Envs.step

    def make_prepared_agent(envs, args):
        prepare(agent := make_agent(envs, args))
        return agent

    def record_step(envs, action):
        obs, first = envs.obs, envs.first
        reward, next_obs, terminated, done = result = step(envs, action)
        transition = {
            "obs": obs,
            "action": action,
            "reward": reward,
            "next_obs": next_obs,
            "terminated": terminated,
        }
        steps.append(transition | {"first": first, "done": done})
        return result

    def record_rollout(*arguments):
        rollouts.append(collect_rollout(*arguments))
        return rollouts[-1]

    def record_update(*arguments):
        call = SimpleNamespace(**inspect.signature(update).bind(*arguments).arguments)
        call.before, call.adam = copy_weights(call.agent), dict(call.optimizer.param_groups[0])
        call.target_weights = copy_weights(call.target) if hasattr(call, "target") else None
        updates.append(call)
        return update(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "Agent", make_prepared_agent)
        patch.setattr(module, "collect_rollout", record_rollout)
        patch.setattr(module, "update", record_update)
        patch.setattr(Envs, "step", record_step)
        run_result = module.train(make_small_args(module, **{"num_steps": 4, "total_timesteps": 120} | settings))
    return SimpleNamespace(
        steps=SimpleNamespace(**{key: torch.stack([row[key] for row in steps]) for key in steps[0]}),
        rollouts=module.Rollout(*map(torch.cat, zip(*rollouts, strict=True))),
        updates=updates,
        result=run_result,
    )


@pytest.fixture(scope="module", params=SCRIPTS)
def recorded_run(request, tmp_path_factory):
    """The script's name, the run directory, and the record of a run at a constant learning rate."""
    directory = tmp_path_factory.mktemp("run")
    return request.param, directory, record_training(request.param, learning_rate=0.01, run_dir=str(directory))


SWITCH = {"transfer_env_id": "tiny_tasks:NoiseBox-v0", "transfer_step": 48}


def test_rollouts_match_environment_steps(recorded_run):
    name, _, run = recorded_run
    for field in ["obs", "action", "reward", "next_obs", "terminated"]:
        assert torch.equal(getattr(run.rollouts, field), getattr(run.steps, field))
    rollout_ends = (torch.arange(40) % 4 == 3).unsqueeze(1) & (name not in EPISODIC)
    assert torch.equal(run.rollouts.cut, run.steps.done | rollout_ends)


@pytest.mark.parametrize("name", WITH_OPTIONS)
def test_option_persists_per_environment_when_beta_is_zero(name):
    run = record_training(name, lambda agent: set_outputs(agent.termination, [-100.0] * 3), epsilon=1.0, **SWITCH)
    first, previous, option = run.steps.first, run.rollouts.previous, run.rollouts.option
    assert (first[1:] & ~run.steps.done[:-1]).any(), "the task switch must truncate an episode"
    assert first[0].all() and first[1:][run.steps.done[:-1]].all()
    assert torch.equal(previous, option.roll(1, 0).masked_fill(first, NONE))
    assert torch.equal(option[~first], previous[~first])
    assert (option[:, 0] != option[:, 1]).any() and (option != option.roll(1, 0))[1:].any()


@pytest.mark.parametrize("anneal", [False, True])
def test_adam_updates_every_weight_with_scheduled_learning_rate(recorded_run, anneal):
    name, _, run = recorded_run
    if anneal:
        run = record_training(name, anneal_lr=True, learning_rate=0.01)
    call = run.updates[0]
    assert isinstance(call.optimizer, torch.optim.Adam) and call.adam["eps"] == 1e-5
    assert all(change.any() for change in subtract_tensors(copy_weights(call.agent), call.before).values())

    if name in EPISODIC:  # a rollout lasts until an episode ends, and each ended episode is an update
        ends = run.steps.done.sum(1)
        starts = [0, *(ends.nonzero().flatten() + 1).tolist()]
        starts = [start for start, count in zip(starts, ends[ends > 0], strict=False) for _ in range(count)]
    else:
        starts = range(0, 40, 4)
    expected = [0.01 * (1 - anneal * start / 40) for start in starts]
    assert [call.adam["lr"] for call in run.updates] == pytest.approx(expected)


HIGH, LOW = {"master", "termination", "critic"}, {"actor", "raw_std", "critic"}


@pytest.mark.parametrize("name", DAC)
@pytest.mark.parametrize(
    ("schedule", "expected"), [("both", [HIGH | LOW] * 4), ("alternate", [LOW, HIGH] * 2), ("high_only", [HIGH] * 4)]
)
def test_schedule_updates_only_its_levels(name, schedule, expected):
    updates = record_training(name, schedule=schedule, total_timesteps=60).updates
    assert [
        get_nonzero_networks(subtract_tensors(updates[n + 1].before, updates[n].before)) for n in range(4)
    ] == expected


@pytest.mark.parametrize(
    ("frequency", "source_indices"),
    [(12, [0, 0, 0, 3, 3, 3, 6, 6, 6, 9]), (10, [0, 0, 0, 3, 3, 5, 5, 5, 8, 8]), (1, range(10))],
)
def test_oc_target_network_update_period(frequency, source_indices):
    """The period counts steps of each environment, four to an update here."""
    updates = record_training("oc", target_network_frequency=frequency).updates
    for call, source in zip(updates, source_indices, strict=True):
        matches = [
            n
            for n, other in enumerate(updates)
            if not get_nonzero_networks(subtract_tensors(call.target_weights, other.before))
        ]
        assert matches == [source]


@pytest.mark.parametrize("num_envs", [1, 4])
def test_iopg_trains_once_on_each_episode(num_envs):
    run = record_training("iopg", num_envs=num_envs, total_timesteps=240, **SWITCH)
    steps, expected, truncated_count = run.steps, {}, 0
    for n in range(num_envs):
        starts = steps.first[:, n].nonzero().flatten().tolist()
        for start, end in zip(starts, [*starts[1:], len(steps.first)], strict=True):
            if end < len(steps.first) or steps.done[-1, n]:
                expected[steps.reward[start, n].item()] = slice(start, end), n
                truncated_count += not steps.done[end - 1, n]
    assert num_envs == 1 or truncated_count, "the task switch must truncate an episode"

    episodes = [call.episode for call in run.updates]
    assert sorted(episode.reward[0].item() for episode in episodes) == sorted(expected)
    for episode in episodes:
        for field in ["obs", "action", "reward", "next_obs", "terminated"]:
            assert torch.equal(getattr(episode, field), getattr(steps, field)[expected[episode.reward[0].item()]])
        # A truncation or the task switch bootstraps because cut is True and terminated is False.
        assert episode.cut.tolist() == [False] * (len(episode.cut) - 1) + [True]


ENDLESS = {"env_id": "tiny_tasks:PartlyEndless-v0", "hidden_size": 4, "num_envs": 2, "total_timesteps": 400}


@pytest.mark.parametrize("endless_count", [1, 2])
def test_iopg_stops_when_an_episode_never_ends(endless_count):
    with pytest.raises(UserError, match=r"(?s)did not end within --max-episode-steps=20.*Stopped at step 42\."):
        train_script("iopg", "run", **ENDLESS, env_kwargs={"endless_count": endless_count}, max_episode_steps=20)


def test_iopg_accepts_episodes_of_exactly_max_episode_steps():
    settings = ENDLESS | {"env_kwargs": {"endless_count": 0}, "total_timesteps": 12}
    assert train_script("iopg", "accepted", **settings, max_episode_steps=3) == [3] * 4
    with pytest.raises(UserError, match="did not end within --max-episode-steps=2"):
        train_script("iopg", "rejected", **settings, max_episode_steps=2)


def test_train_returns_run_directory_and_final_return(recorded_run):
    _, directory, run = recorded_run
    returns = [float(row["episodic_return"]) for row in read_csv(directory / "episodes.csv")]
    assert run.result.run_directory.samefile(directory)
    assert len(returns) > 20 and run.result.final_return == pytest.approx(sum(returns[-20:]) / 20)
