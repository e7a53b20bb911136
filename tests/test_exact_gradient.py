"""Each script's own update, summed over every transition of a small MDP, against the exact policy gradient."""

import exact
import pytest
import reference
import torch
from agents import DAC, import_fork
from exact import GAMMA, OPTIONS, STATES
from support import FLAT, ROOT, import_script

from dacrl.common.run_directory import execute_stored_script

both_spaces = pytest.mark.parametrize("discrete", [True, False], ids=["Discrete", "Box"])


@pytest.fixture
def record_error(record_property):
    """The error shows in pytest's --junitxml file."""
    return lambda error: record_property("error", error)


@both_spaces
@pytest.mark.parametrize("name", [name for name in FLAT if name != "qac"])  # test_qac.py has its action-value critic
def test_flat_update_matches_exact_gradient(name, discrete, record_error):
    record_error(exact.check(import_script(name), {"critic": "low"}, discrete=discrete))


@both_spaces
@pytest.mark.parametrize("name", DAC)
def test_dac_update_matches_exact_gradient(name, discrete, record_error):
    record_error(exact.check_dac(import_script(name), discrete=discrete, num_options=3 if discrete else 2))


@both_spaces
def test_ahp_update_matches_exact_gradient(discrete, record_error):
    record_error(
        exact.check(import_script("ahp_ppo"), {"critic": "high"}, discrete=discrete, num_options=3 if discrete else 2)
    )


@both_spaces
@pytest.mark.parametrize("name", ["ppoc", "oc"])
def test_option_critic_update_matches_exact_gradient_except_master(name, discrete, record_error):
    """Under an exact critic, PPOC's master has an expected gradient of 0. OC has no master network."""
    follow = ["termination", "actor", "raw_std"]
    record_error(
        exact.check(import_script(name), {"critic": "low"}, follow, discrete=discrete, num_options=3 if discrete else 2)
    )


def test_iopg_update_times_episode_length_matches_exact_gradient(record_error):
    record_error(exact.check_iopg(import_script("iopg")))


@pytest.mark.parametrize("name", ["dac_ppo", "dac_a2c", "ppoc"])
def test_low_gradient_is_exact_with_sampled_next_option(name, record_error):
    record_error(exact.check_sampled_next_option(import_script(name)))


def test_iopg_update_differs_from_exact_gradient():
    """Its loss is a mean over the episode, so long episodes have less weight than in ∇J."""
    with pytest.raises(AssertionError, match="is off by"):
        exact.check_iopg(import_script("iopg"), horizon=2, weight_by_length=False)


def test_check_dac_detects_wrong_gae_decay():
    fork = import_fork("dac_ppo", {"args.gamma * args.gae_lambda *": "7 *"})
    exact.check_dac(fork, multi_step=False, num_options=2)
    with pytest.raises(AssertionError, match="is off by"):
        exact.check_dac(fork, num_options=2)


@pytest.mark.parametrize(
    "fault",
    [
        {"args.gae_lambda * ~rollout.cut": "args.gae_lambda * ~rollout.terminated"},
        {"rollout.option.roll(-1, 0)": "rollout.option"},
    ],
    ids=["trace_crosses_truncation", "wrong_next_option"],
)
def test_check_multi_step_detects_fault(fault):
    with pytest.raises(AssertionError, match="is off by"):
        exact.check_multi_step(import_fork("dac_ppo", fault), {"critic": "low"})


def test_check_dac_accepts_fork_of_released_script():
    """The fork of 2086f25's docs/forking.md, with that page's call. It has two critics and two optimizers."""
    fork = execute_stored_script(ROOT / "tests/stored_runs/2086f25/two_critics/script.py", "fork")

    def update(agent, recorder, batch, args):
        fork.update(agent, {"high_": recorder, "low_": recorder}, batch, 0, args)

    exact.check_dac(fork, extra_critics={"high_critic": "high"}, update=update)


def test_make_args_rejects_misspelled_setting():
    assert exact.make_args(import_script("a2c"), num_steps=7, clip_coef=0.1).num_steps == 7
    with pytest.raises(TypeError, match="gae_lamda"):
        exact.make_args(import_script("a2c"), gae_lamda=0.5)


def solve_low_mdp(module, task, agent, model):
    """v^L, solved in the low MDP alone, whose kernel holds the script's π^H."""
    obs, previous = task.obs[:, None].expand(-1, OPTIONS, -1), torch.arange(OPTIONS).expand(STATES, -1)
    high = module.high_policy(agent, obs.contiguous(), previous).log_probs.exp()
    kernel = torch.einsum("sot,toq->sotq", model.p, high).flatten(2).flatten(0, 1)
    return torch.linalg.solve(torch.eye(len(kernel)) - GAMMA * kernel, model.r.flatten()).view(STATES, OPTIONS)


@pytest.mark.parametrize("name", DAC)
@exact.use_float64()
def test_proposition_1_smdp_and_both_mdps_have_same_objective(name):
    module = import_script(name)
    task, agent, _ = exact.make_problem(module, discrete=True)
    model, master = exact.solve_mdp(task, agent), reference.compute_master_probs(agent, task.obs)

    # The SMDP has no π^H: each option is one transition, with a discounted reward and a discounted final state.
    reward, kernel = torch.zeros(STATES), torch.zeros(STATES, STATES)
    for o, beta in enumerate(agent.termination(task.obs)[..., 0].sigmoid().T):
        visits = torch.linalg.inv(torch.eye(STATES) - GAMMA * model.p[:, o] * (1 - beta))
        reward = reward + master[:, o] * (visits @ model.r[:, o])
        kernel = kernel + master[:, o, None] * (visits @ (GAMMA * model.p[:, o] * beta))
    smdp = task.start @ torch.linalg.solve(torch.eye(STATES) - kernel, reward)

    first = module.high_policy(agent, task.obs, torch.full((STATES,), module.NONE)).log_probs.exp()
    low = task.start @ (first * solve_low_mdp(module, task, agent, model)).sum(-1)
    assert abs(model.J - smdp) < exact.TOLERANCE
    assert abs(low - smdp) < exact.TOLERANCE


@pytest.mark.parametrize("name", DAC)
@exact.use_float64()
def test_proposition_2_low_critic_gives_high_value(name):
    module = import_script(name)
    task, agent, args = exact.make_problem(module, discrete=True)
    model = exact.solve_mdp(task, agent)
    agent.critic = exact.TabularCritic(solve_low_mdp(module, task, agent, model))
    rollout = exact.make_single_env_rollout(module, *(row for _, row in exact.enumerate_transitions(task, model)))

    high, _ = module.make_high_low_batches(agent, rollout, args)
    actual = high.mdp.evaluate(agent, *high.inputs)[2]
    assert (actual - model.high[rollout.obs.argmax(-1), 1 + rollout.previous].flatten()).abs().max() < exact.TOLERANCE
