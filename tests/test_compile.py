"""--compile matches eager mode, or refuses the function."""

import copy
import math
import random
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import (
    SCRIPTS,
    assert_same_run,
    assert_same_update,
    edit_file,
    get_short_rollout_flags,
    run_command,
    write_fork,
)
from torch import nn

from dacrl.common import UserError, compilable, compilation
from dacrl.common.compilation_cache import get_cache_path

GLOBAL_NETWORK = nn.Linear(1, 1)


def get_flags(script, task, total_timesteps):
    flags = "--env-id", f"toy_envs:{task}-v0", "--hidden-size", 8, "--total-timesteps", total_timesteps
    return *flags, *get_short_rollout_flags(script)


@pytest.mark.parametrize("script", SCRIPTS)
def test_traced_update_matches_eager(script, traced_graphs):
    flags = get_flags(script, "Walk" if SCRIPTS.index(script) % 2 else "WalkDiscrete", 92 if script == "iopg" else 1)
    if script == "qac":
        flags = *flags, "--advantage"
    if script == "ioac":  # three updates, so that the carried Jacobian matters
        flags = *flags, "--num-steps", 1, "--num-envs", 2, "--num-options", 2, "--total-timesteps", 6
    run_command(script, *flags, "--run-dir", "eager")
    assert not traced_graphs
    run_command(script, *flags, "--compile", "--run-dir", "compiled")
    assert len(traced_graphs) == {"dac_ppo": 3, "a2c": 3, "dac_a2c": 3, "qac": 3, "iopg": 1}.get(script, 2)
    assert_same_update("eager", "compiled")


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("g++") or shutil.which("clang++")), reason="no C++ compiler")
def test_cpp_build_matches_eager_resumes_exactly_and_is_never_stale(monkeypatch, capsys):
    monkeypatch.setenv("TORCH_HOME", str(Path.cwd()))
    fork, flags = write_fork("dac_ppo"), get_flags("dac_ppo", "Walk", 32)
    run_command(fork, *flags, "--run-dir", "eager")
    run_command(fork, *flags, "--compile", "--run-dir", "compiled")
    assert_same_update("eager", "compiled")
    assert capsys.readouterr().err.count("Compiling") == 3

    corrupt_path = min(Path("dacrl").glob("*.pt2"), key=lambda path: path.stat().st_mtime)
    data = bytearray(corrupt_path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 4096] = b"\xff" * 4096
    corrupt_path.write_bytes(data)
    run_command(fork, *flags, "--compile", "--total-timesteps", 96, "--run-dir", "uninterrupted")
    run_command(fork, "--resume", "compiled", "--total-timesteps", 96)
    assert_same_run("uninterrupted", "compiled")
    assert capsys.readouterr().err.count("Compiling") == 1

    edit_file(fork, "self.mean + self.std *", "self.mean + 0.5 * self.std *")
    run_command(fork, *flags, "--run-dir", "edited eager")
    run_command(fork, *flags, "--compile", "--run-dir", "edited compiled")
    assert_same_update("edited eager", "edited compiled")
    assert capsys.readouterr().err.count("Compiling") == 1


@compilable
def scale_and_subtract(network, x, y):
    return network._scale * network(x) - y


def test_compiled_function_follows_weights_attributes_and_shapes(traced_graphs):
    network, x, y = nn.Linear(2, 2), torch.randn(1, 2), torch.randn(1, 2)
    network._scale = 1.0
    other_network = copy.deepcopy(network)
    with compilation.set_enabled(True), torch.no_grad():
        for modify, inputs, graph_count in [
            (lambda: None, (network, x, x), 1),
            (lambda: None, (network, x, y), 2),
            (lambda: None, (network, y, y), 2),
            (lambda: network.weight.add_(1), (network, y, x), 2),
            (lambda: setattr(network, "_scale", 3.0), (network, x, y), 3),
            (lambda: None, (network, torch.randn(9, 2), y), 4),
            (lambda: None, (other_network, x, y), 4),
        ]:
            modify()
            torch.testing.assert_close(scale_and_subtract(*inputs), scale_and_subtract.__wrapped__(*inputs))
            assert len(traced_graphs) == graph_count


def test_cache_key_includes_constant_tensors():
    def trace_graph(value):
        constant = torch.tensor([0.0] * 2000 + [value])
        return torch.fx.experimental.proxy_tensor.make_fx(lambda x: x + constant)(torch.zeros(1))

    paths = [get_cache_path(trace_graph(value), (torch.zeros(1),)) for value in [1.0, 1.0, 1.00001]]
    assert paths[0] == paths[1] != paths[2]


def test_network_can_be_frozen_or_replaced_between_updates(traced_graphs):
    changes = """
            if envs.steps == 20:
                agent.actor.requires_grad_(False)
            if envs.steps == 40:
                agent.critic = MLP(envs.obs_size, 1, args)
                optimizer.add_param_group({"params": agent.critic.parameters()})
            if args.anneal_lr"""
    fork, flags = write_fork("a2c", {"\n            if args.anneal_lr": changes}), get_flags("a2c", "Walk", 80)
    run_command(fork, *flags, "--run-dir", "eager")
    run_command(fork, *flags, "--compile", "--run-dir", "compiled")
    assert_same_update("eager", "compiled")


TEMPERATURE, UNUSED_COUNTER = 1.0, 0
SCHEDULE, NAMESPACE, ARRAY, TENSOR = {"scale": 1.0}, SimpleNamespace(scale=1.0), np.ones(1), torch.ones(1)


class Constants:
    scale = 1.0


def read_variables():
    return TEMPERATURE * SCHEDULE["scale"] * NAMESPACE.scale * ARRAY.item() * TENSOR * Constants.scale


@pytest.mark.parametrize(
    ("name", "modify"),
    [
        ("TEMPERATURE", lambda: globals().update(TEMPERATURE=TEMPERATURE + 1)),
        ("SCHEDULE", lambda: SCHEDULE.update(scale=SCHEDULE["scale"] + 1)),
        ("NAMESPACE", lambda: setattr(NAMESPACE, "scale", NAMESPACE.scale + 1)),
        ("ARRAY", lambda: np.add(ARRAY, 1, out=ARRAY)),
        ("TENSOR", lambda: TENSOR.add_(1)),
        ("scale", lambda: setattr(Constants, "scale", Constants.scale + 1)),
    ],
)
def test_changed_global_variable_is_refused(name, modify, traced_graphs, monkeypatch):
    multiply, x = compilable(lambda x: x * read_variables()), torch.ones(1)
    with compilation.set_enabled(True):
        assert multiply(x) == read_variables()
        monkeypatch.setattr(sys.modules[__name__], "UNUSED_COUNTER", 1)
        assert multiply(x) == read_variables()
        modify()
        with pytest.raises(UserError, match=f"reads the variable {name}, which changed"):
            multiply(x)


@pytest.mark.parametrize("as_argument", [False, True])
def test_changed_closure_variable_is_refused(as_argument, traced_graphs):
    scale, x = 1.0, torch.ones(1)

    def multiply(x):
        return x * scale

    function, arguments = (lambda x, f: f(x), (x, multiply)) if as_argument else (multiply, (x,))
    function = compilable(function)
    with compilation.set_enabled(True):
        assert function(*arguments) == function(*arguments) == 1
        scale = 2.0
        with pytest.raises(UserError, match="reads the variable scale, which changed"):
            function(*arguments)


def make_scaler(scale):
    def set_scale(value):
        nonlocal scale
        scale = value

    return lambda x: x * scale, set_scale


apply_scale, set_global_scale = make_scaler(1.0)
MISSING, mean = math.nan, 0


def test_changed_closure_of_a_called_function_is_refused(traced_graphs):
    function, x = compilable(lambda x: apply_scale(x) + 0), torch.ones(1)
    with compilation.set_enabled(True):
        assert function(x) == 1
        set_global_scale(5.0)
        with pytest.raises(UserError, match="reads the variable scale, which changed"):
            function(x)


def test_new_closure_is_traced_again(traced_graphs):
    apply_function, x = compilable(lambda x, function: function(x)), torch.ones(1)
    with compilation.set_enabled(True):
        assert [apply_function(x, make_scaler(scale)[0]).item() for scale in range(8)] == list(range(8))


def test_nan_constant_and_global_named_like_an_attribute_are_accepted(traced_graphs, monkeypatch):
    function, x = compilable(lambda x: torch.where(x > 0, x, MISSING).mean()), torch.ones(1)
    with compilation.set_enabled(True):
        assert function(x) == 1
        monkeypatch.setattr(sys.modules[__name__], "mean", 1)
        assert function(x) == 1


def accumulate_gradients(network, x):
    network(x).sum().backward()
    return x


def rebind_buffer(network, x):
    network.count = network.count + 1
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda network, x: GLOBAL_NETWORK(x).detach(), "among its arguments"),
        (lambda network, x: network(x), "detach"),
        (lambda network, x: x * np.random.rand(), "only from torch"),  # noqa: NPY002
        (lambda network, x: x * random.random(), "only from torch"),
        (accumulate_gradients, "zero_grad"),
        (rebind_buffer, "set no attribute"),
    ],
)
def test_function_with_side_effects_is_refused(traced_graphs, function, message):
    network = nn.Linear(1, 1)
    network.count = nn.Buffer(torch.zeros(()))
    with compilation.set_enabled(True), pytest.raises(UserError, match=message):
        compilable(function)(network, torch.zeros(1, 1))


def test_unsupported_arguments_are_refused(traced_graphs):
    multiply, x = compilable(lambda x, number: x * number), torch.zeros(1)
    with compilation.set_enabled(True):
        with pytest.raises(UserError, match="cannot trace a SGD"):
            multiply(x, torch.optim.SGD(GLOBAL_NETWORK.parameters()))
        with pytest.raises(UserError, match="exceeded MAX_RECOMPILATIONS=16"):
            for number in range(99):
                multiply(x, number)
