"""IOAC's carried Jacobian against IOPG's backpropagation through whole episodes."""

import gc
import itertools

import exact
import pytest
import reference
import torch
from agents import (
    assert_close,
    both_spaces,
    compute_reference_gradient,
    import_fork,
    make_case,
    sample_case,
    set_outputs,
    to_float64,
    train_script,
)
from reference import NONE
from support import import_script

from dacrl.common import UserError

IOPG = import_script("iopg")


def split_rollout(rollout, step_count):
    return [type(rollout)(*fields) for fields in zip(*(field.split(step_count) for field in rollout), strict=True)]


def compute_iopg_score(case, t, n):
    """∇log L_t of environment n, by iopg.py's functions on the episode up to step t."""
    start = (case.rollout.previous[: t + 1, n] == NONE).nonzero().max()
    obs, action = case.rollout.obs[start : t + 1, n], case.rollout.action[start : t + 1, n]
    options = torch.arange(case.args.num_options).unsqueeze(0)
    log_pi = IOPG.low_policy(case.agent, obs.unsqueeze(1), options).log_prob(action.unsqueeze(1))
    log_m = IOPG.compute_log_occupancy(case.agent, obs, log_pi, options)
    return exact.compute_gradient((log_m + log_pi)[-1].logsumexp(-1), case.agent)


def compute_ioac_score(case, rollout, occupancy, index):
    """∇log L_t of one sample: with V = 0 and only this reward nonzero, it is the gradient of the policy loss."""
    reward = torch.zeros_like(rollout.reward)
    reward[index] = -reward.numel()
    recorder = exact.Recorder(case.agent)
    case.module.compute_gradients(case.agent, rollout._replace(reward=reward), occupancy, case.args)
    recorder.step()
    return recorder.total


def check_scores_match_iopg(script, space, step_count):
    """The weights are frozen, and each update gets `step_count` steps."""
    case = sample_case(script, space, vf_coef=0.0)
    set_outputs(case.agent.critic, [0.0])
    occupancy = case.module.make_occupancy(case.agent, case.args)
    for index, rollout in enumerate(split_rollout(case.rollout, step_count)):
        for t, n in itertools.product(range(step_count), range(case.args.num_envs)):
            expected = compute_iopg_score(case, index * step_count + t, n)
            assert_close(compute_ioac_score(case, rollout, occupancy, (t, n)), expected)
        case.module.update(case.agent, exact.Recorder(case.agent), rollout, occupancy, case.args)


@both_spaces
@pytest.mark.parametrize("step_count", [1, 3])
def test_each_score_matches_iopg_with_frozen_weights(space, step_count):
    check_scores_match_iopg("ioac", space, step_count)


@pytest.mark.parametrize(
    "fault",
    [
        {"first[t], log_m)": "first[t] + (log_m - log_m.detach()), log_m)"},
        {"    occupancy.jacobian.copy_(next_occupancy.jacobian)\n": ""},
        {"high_policy(agent, rollout.next_obs": "high_policy(agent, rollout.obs"},
    ],
    ids=["jacobian_not_reset", "jacobian_not_carried", "transition_at_wrong_state"],
)
def test_score_check_detects_fault(fault):
    with pytest.raises(AssertionError, match="not close"):
        check_scores_match_iopg(import_fork("ioac", fault), "Box", step_count=1)


def sum_online_gradients(case, rollout, step_count):
    """The mean gradient of updates on `step_count` steps each, with frozen weights, and the final occupancy."""
    recorder, occupancy = exact.Recorder(case.agent), case.module.make_occupancy(case.agent, case.args)
    recorder.weight = step_count / len(rollout.reward)
    for segment in split_rollout(rollout, step_count):
        case.module.update(case.agent, recorder, segment, occupancy, case.args)
    return recorder.total, occupancy


@torch.no_grad()
def sample_long_episode(case, step_count):
    obs, option, steps = torch.randn(step_count + 1, 1, 5), torch.tensor([NONE]), []
    for t in range(step_count):
        previous = option
        option, action = case.module.act(case.agent, obs[t], previous)
        all_false = torch.tensor([False])
        steps.append((obs[t], previous, option, action, torch.randn(1), obs[t + 1], all_false, all_false))
    return case.module.Rollout(*map(torch.stack, zip(*steps, strict=True)))


def mask_options(module, inputs, logits):
    """A forward hook. Option 1 can never start, and option 2 can start in half of the states."""
    is_masked = (inputs[0][..., :1] > 0) & (torch.arange(3) == 2) | (torch.arange(3) == 1)
    return logits.masked_fill(is_masked, -torch.inf)


@pytest.mark.parametrize(("space", "step_count", "is_masked"), [("Box17", 1000, False), ("Discrete", 200, True)])
def test_float32_gradient_matches_float64_reference_on_long_episode(space, step_count, is_masked):
    case = make_case("ioac", space, num_envs=1)
    if is_masked:
        case.agent.master.register_forward_hook(mask_options)
    episode = sample_long_episode(case, step_count)
    actual, occupancy = sum_online_gradients(case, episode, step_count=20)
    assert occupancy.log_m.isfinite().all() and occupancy.jacobian.isfinite().all()

    case.agent, case.rollout = case.agent.double(), to_float64(episode)
    for name, expected in compute_reference_gradient(case, reference.compute_ioac_loss).items():
        assert (actual[name] - expected).norm() < 1e-3 * expected.norm(), name


def count_tensor_bytes():
    """Of the tensors created since Run froze the garbage collector's older objects."""
    return sum(x.nbytes for x in gc.get_objects() if type(x) is torch.Tensor)


def test_memory_does_not_grow_with_episode(monkeypatch):
    module, byte_counts = import_script("ioac"), []
    update = module.update

    def record_update(agent, optimizer, rollout, occupancy, args):
        assert not any(x.requires_grad for x in occupancy), "an autograd graph would grow with the episode"
        gc.collect()
        byte_counts.append(count_tensor_bytes())
        return update(agent, optimizer, rollout, occupancy, args)

    monkeypatch.setattr(module, "update", record_update)
    returns = train_script("ioac", "run", env_id="toy_envs:Endless-v0", hidden_size=4, total_timesteps=400)
    assert returns == [] and len(byte_counts) == 20
    assert byte_counts[2] > 0 and set(byte_counts[2:]) == {byte_counts[2]}


@pytest.mark.parametrize(
    "settings",
    [{"num_envs": 4096}, {"num_options": 32, "hidden_size": 4096}, {"num_steps": 10**7, "hidden_size": 1}],
    ids=str,
)
def test_memory_limit(settings):
    with pytest.raises(UserError, match=r"256 GB\. Lower --num-steps, --num-envs, --num-options or --hidden-size"):
        import_script("ioac").Args(**settings)


def test_memory_limit_counts_observation_size(monkeypatch):
    module = import_script("ioac")
    monkeypatch.delattr(module, "Agent")  # so that an accepted size fails the test instead of exhausting the memory
    args = module.Args(env_id="toy_envs:Image-v0", num_envs=64, num_options=32, hidden_size=128, total_timesteps=1)
    with pytest.raises(UserError, match="256 GB"):
        module.train(args)
