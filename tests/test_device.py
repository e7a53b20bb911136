"""--device. Without a GPU, the meta device reveals any tensor that was left on the CPU."""

import dataclasses
import os
import statistics
import subprocess
import sys

import exact
import pytest
import reference
import torch
from agents import (
    EPISODIC,
    LEARNED_RETURN,
    assert_close,
    both_spaces,
    compute_reference_gradient,
    get_cue_settings,
    record_gradient,
    replace_settings,
    sample_case,
    train_script,
)
from support import (
    ROOT,
    SCRIPTS,
    WITH_OPTIONS,
    assert_same_run,
    get_short_rollout_flags,
    get_transfer_flags,
    import_script,
    run_command,
    run_until_signal,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dacrl.common import Envs

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
LARGE_BATCH = {"num_envs": 64, "num_steps": 64, "num_minibatches": 1, "update_epochs": 2}


class SingleDeviceMode(TorchDispatchMode):
    """Rejects operations that mix devices, except for CPU scalars, as CUDA does."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.dim()]
        assert len({x.device for x in tensors}) <= 1, op
        if op is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return True
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("script", SCRIPTS)
def test_act_and_update_use_one_device(script):
    module = import_script(script)
    small = {"num_steps": 4, "num_minibatches": 1, "update_epochs": 1, "total_timesteps": 4, "num_envs": 2}
    args = exact.make_args(module, env_id="toy_envs:Walk-v0", **small)
    agent = module.Agent(envs := Envs(args), args)
    option = [torch.full((2,), -1)] if script in WITH_OPTIONS else []
    rollout = module.Rollout(*(field.to("meta") for field in module.collect_rollout(agent, envs, *option, args)))
    agent.to("meta")
    with SingleDeviceMode():
        module.act(agent, rollout.obs[0], *(x.to("meta") for x in option))
        rollout = module.Rollout(*(field[:, 0] for field in rollout)) if script in EPISODIC else rollout
        optimizer = torch.optim.SGD(agent.parameters())
        exact.call_update(module, agent, optimizer, rollout, dataclasses.replace(args, device="meta"))
    assert any(weight.grad is not None and weight.grad.is_meta for weight in agent.parameters())


@needs_gpu
@pytest.mark.parametrize("script", SCRIPTS)
def test_checkpoint_resumes_on_another_device(script):
    flags = "--env-id", "toy_envs:Walk-v0", *get_short_rollout_flags(script), "--run-dir", "r"
    run_command(script, *flags, "--total-timesteps", 100, "--device", "cuda")
    for steps, device in [(200, "cpu"), (300, "cuda")]:
        run_command(script, "--resume", "r", "--total-timesteps", steps, "--device", device)
        checkpoint = torch.load("r/checkpoint.pt")
        assert checkpoint["envs"]["steps"] >= steps
        assert checkpoint["carried"]["agent"]["critic.w1"].device.type == device


@needs_gpu
@pytest.mark.parametrize("script", SCRIPTS)
@both_spaces
def test_gpu_gradient_matches_cpu_reference(script, space):
    case = sample_case(script, space, ent_coef=0.11, high_ent_coef=0.23, deliberation_cost=0.4)
    expected = compute_reference_gradient(case, reference.LOSSES[script])
    case.agent.cuda()
    case.rollout = type(case.rollout)(*(field.cuda() for field in case.rollout))
    assert_close(
        {name: x.cpu() for name, x in record_gradient(replace_settings(case, device="cuda")).items()}, expected
    )


@needs_gpu
@pytest.mark.parametrize("script", SCRIPTS)
@both_spaces
def test_script_learns_on_gpu(script, space):
    assert (
        statistics.fmean(train_script(script, "run", **get_cue_settings(script, space), device="cuda")[-150:])
        > LEARNED_RETURN
    )


@needs_gpu
@pytest.mark.parametrize("script", SCRIPTS)
def test_gpu_resume_matches_uninterrupted_run(script):
    flags = *get_transfer_flags(script), "--device", "cuda", "--run-dir"
    run_command(script, *flags, "uninterrupted")
    run_until_signal(script, [*flags, "resumed"], 141)
    run_until_signal(script, ["--resume", "resumed"], 180)
    run_command(script, "--resume", "resumed")
    assert_same_run("uninterrupted", "resumed")


@needs_gpu
@pytest.mark.parametrize("script", SCRIPTS)
def test_gpu_run_is_deterministic_with_large_batches(script):
    """Sums over many samples are where a GPU's threads can race."""
    for run_directory in "ab":
        train_script(script, run_directory, env_id="Hopper-v5", device="cuda", total_timesteps=8192, **LARGE_BATCH)
    assert_same_run("a", "b")


@needs_gpu
def test_gpu_run_evaluates_and_resumes_without_gpu():
    train_script("dac_ppo", "run", **get_cue_settings("dac_ppo", "Box") | {"total_timesteps": 192}, device="cuda")
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    resume = ["--resume", "run", "--device", "cpu", "--total-timesteps", "384"]
    for script, *flags in [["benchmarks/evaluate.py", "run"], ["algorithms/dac_ppo.py", *resume]]:
        subprocess.run([sys.executable, ROOT / script, *flags], env=env, check=True)
    assert torch.load("run/checkpoint.pt")["envs"]["steps"] == 384
