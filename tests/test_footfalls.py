"""footfalls.py, against the heights of the cheetah's limbs in the running simulator."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
from evaluation_support import overwrite_weights, train
from support import run_command

from dacrl.benchmarks import footfalls
from dacrl.benchmarks.evaluation.episodes import EvaluationConfig
from dacrl.common.env_registry import make_env
from dacrl.common.errors import UserError

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("dm_control"), reason="dm_control is not installed")
CHEETAH = "dm_control/cheetah-run"


def compute_leg_height(physics, leg):
    """The lowest point of a leg's three capsules."""
    names = [leg + part for part in ["thigh", "shin", "foot"]]
    radius, half_length, _ = physics.named.model.geom_size[names].T
    data = physics.named.data
    return (data.geom_xpos[names, "z"] - half_length * abs(data.geom_xmat[names, "zz"]) - radius).min()


def test_stance_matches_leg_heights():
    env = make_env(CHEETAH, {}, [])
    other_physics = make_env("dm_control/cheetah-backward", {}, []).unwrapped.env.physics
    env.reset(seed=0)
    env.action_space.seed(0)
    physics, seen_stances = env.unwrapped.env.physics, set()
    expected_stances = {(0, 0): "no leg", (1, 0): "back leg", (0, 1): "front leg", (1, 1): "both legs"}
    for _ in range(500):
        obs = env.step(np.sign(env.action_space.sample()))[0]
        actual = footfalls.STANCES[footfalls.classify_stance(other_physics, obs)]
        assert actual == expected_stances[compute_leg_height(physics, "b") < 0, compute_leg_height(physics, "f") < 0]
        seen_stances.add(actual)
    assert seen_stances == set(footfalls.STANCES)


def test_only_active_option_has_full_share_of_every_stance(monkeypatch, capsys):
    run = train(CHEETAH)
    with overwrite_weights(run / "checkpoint.pt") as (weights, _):
        weights["master.b3"][2] = 99
    monkeypatch.setattr(footfalls, "EvaluationConfig", lambda: EvaluationConfig(episodes=1, max_steps=200))
    capsys.readouterr()
    footfalls.print_footfalls(footfalls.Args(run))
    *stances, total = [line[13:].split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert total == ["100%", "0%", "0%", "100%", "0%"]
    assert all(row[1:] == total[1:] for row in stances)
    assert sum(int(row[0][:-1]) for row in stances) == pytest.approx(100, abs=2)


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        ("dac_a2c", ["HalfCheetah-v5"], "Name a cheetah run with options"),
        ("a2c", [CHEETAH], "Name a cheetah run with options"),
        ("dac_a2c", [CHEETAH, "--env-wrappers", "gymnasium.wrappers:NormalizeObservation"], "--env-wrappers"),
    ],
)
def test_unsupported_run_is_refused(script, flags, message):
    train(*flags, "--num-envs", 1, script=script)
    with pytest.raises(UserError, match=message):
        run_command(Path(footfalls.__file__), "run")
