"""Small agents with random weights, real rollouts of them, and the gradients that their updates compute."""

import dataclasses
import math
from types import SimpleNamespace

import exact
import pytest
import torch
from support import import_script, read_csv, write_fork

from dacrl.common import Envs
from dacrl.common.run_directory import execute_stored_script

PPO_FAMILY = ["ppo", "ppo_kl", "dac_ppo", "ahp_ppo", "ppoc"]
DAC = ["dac_ppo", "dac_a2c"]
EPISODIC = ["iopg"]  # `update` takes one whole episode
RANDOM_RETURN_LIMIT, LEARNED_RETURN = 0.6, 0.85  # on Cues, a random policy gets 0.5 and the optimal policy 1
both_spaces = pytest.mark.parametrize("space", ["Box", "Discrete"])


def import_fork(name, replacements):
    """A copy of a shipped script with these replacements, as a module."""
    return execute_stored_script(write_fork(name, replacements), "fork")


def make_small_args(module, space="Box", **settings):
    defaults = {"env_id": f"tiny_tasks:Noise{space}-v0", "num_envs": 3, "num_steps": 12, "num_options": 3}
    return exact.make_args(
        module, **exact.SINGLE_UNCLIPPED_STEP | defaults | {"gamma": 0.9, "gae_lambda": 0.7} | settings
    )


def make_case(script, space="Box", **settings):
    """`script` is the name of a shipped script, or a module."""
    torch.manual_seed(0)
    module = import_script(script) if isinstance(script, str) else script
    args = make_small_args(module, space, **settings)
    envs = Envs(args)
    return SimpleNamespace(module=module, args=args, envs=envs, agent=exact.randomize_weights(module.Agent(envs, args)))


def to_float64(rollout):
    return type(rollout)(*(x.double() if x.is_floating_point() else x for x in rollout))


def add_rollout(case):
    """Collects a rollout, or for IOPG a truncated episode. Then converts it and the agent to float64."""
    module, option = case.module, torch.full((case.args.num_envs,), -1)
    if hasattr(module, "pop_finished_episodes"):
        partial_episodes, episodes = {}, []
        while not episodes:
            rollout = module.collect_rollout(case.agent, case.envs, option, case.args)
            option = rollout.option[-1]
            episodes = [
                x for x in module.pop_finished_episodes(partial_episodes, rollout, case.args) if not x.terminated[-1]
            ]
        rollout = episodes[0]
    else:
        rollout = module.collect_rollout(case.agent, case.envs, *[option] * hasattr(module, "NONE"), case.args)
        assert rollout.terminated.any(), "a termination must occur"
        assert (rollout.cut & ~rollout.terminated)[:-1].any(), "a truncation must occur"
    case.agent, case.rollout = case.agent.double(), to_float64(rollout)
    return case


def sample_case(name, space="Box", **settings):
    return add_rollout(make_case(name, space, **settings))


def replace_settings(case, **settings):
    """The same agent and rollout under other settings, ignoring those that only other scripts have."""
    args = exact.make_args(case.module, **dataclasses.asdict(case.args) | settings)
    return SimpleNamespace(**vars(case) | {"args": args})


@exact.use_float64()
def record_gradient(case, **options):
    """The gradient that the script's update passes to its optimizer, by parameter name."""
    recorder = exact.Recorder(case.agent)
    exact.call_update(case.module, case.agent, recorder, case.rollout, case.args, **options)
    return recorder.total


@exact.use_float64()
def compute_reference_gradient(case, loss, **options):
    return exact.compute_gradient(loss(case.agent, case.rollout, case.args, **options), case.agent)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-10)


def subtract_tensors(a, b):
    return {name: a[name] - b[name] for name in a}


def get_nonzero_networks(gradient):
    """The networks for which this gradient or weight difference is not 0."""
    return {name.split(".")[0] for name, x in gradient.items() if x.abs().max() > 1e-10}


def copy_weights(agent):
    return {name: x.detach().clone() for name, x in agent.named_parameters()}


@torch.no_grad()
def set_outputs(network, values):
    """Makes a network output these values in every state."""
    network.w3.zero_()
    network.b3.copy_(torch.as_tensor(values).view_as(network.b3))


def assert_frequencies(samples, probabilities):
    """The tolerance is five standard errors."""
    frequencies = samples.bincount(minlength=len(probabilities)) / len(samples)
    for frequency, probability in zip(frequencies.tolist(), probabilities.tolist(), strict=True):
        standard_error = math.sqrt(probability * (1 - probability) / len(samples))
        assert abs(frequency - probability) <= 5 * standard_error, (frequencies, probabilities)


def record_batches(case):
    """The MDP batches that a PPO script's update passes to `run_ppo_epochs`, in order."""
    batches = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(case.module, "run_ppo_epochs", lambda agent, batch, optimizer, args: batches.append(batch) or [])
        record_gradient(case)
    return batches


def train_script(name, run_directory, **settings):
    """Returns each episode's return."""
    module = import_script(name)
    module.train(exact.make_args(module, run_dir=run_directory, **settings))
    return [float(row["episodic_return"]) for row in read_csv(f"{run_directory}/episodes.csv")]


def get_cue_settings(name, space):
    """Hyperparameters for tiny_tasks.Cues."""
    settings = {"env_id": f"tiny_tasks:Cues{space}-v0", "hidden_size": 16, "learning_rate": 0.01, "num_envs": 16}
    if name in PPO_FAMILY:
        return settings | {"total_timesteps": 3000, "num_steps": 12, "num_minibatches": 2, "update_epochs": 2}
    if name in EPISODIC:
        return settings | {"total_timesteps": 1800, "num_envs": 4, "learning_rate": 0.005}
    if name == "ioac":
        return settings | {"total_timesteps": 3000, "num_envs": 6, "num_steps": 12}
    if name == "qac":  # without a baseline its gradient has more variance
        return settings | {"total_timesteps": 8000}
    return settings | {"total_timesteps": 4000, "target_network_frequency": 20}
