"""For the tests of evaluation: a task and agents whose weights are set so that the expected results are known."""

import contextlib
import functools
import io
import json
import math
import os
import re
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from support import ROOT, get_short_rollout_flags, run_command

EVALUATE = ROOT / "benchmarks" / "evaluate.py"


class Clock(gym.Env):
    """Observes the time, rewards `scale` times the action, and lasts one of `lengths`. Frames brighten with time."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012
    observation_space = gym.spaces.Box(0, np.inf, (1,), np.float64)
    action_space = gym.spaces.Box(0, 4, (1,), np.float64)

    def __init__(self, scale=1, lengths=(10,), render_mode=None):
        self.scale, self.lengths, self.render_mode = scale, lengths, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.length = 0, self.np_random.choice(self.lengths)
        return np.zeros(1), {}

    def step(self, action):
        self.time += 1
        return np.array([float(self.time)]), self.scale * action[0], bool(self.time == self.length), False, {}

    def render(self):
        return np.full((30, 40, 3), 20 * self.time, np.uint8)


def register_env(name, entry_point, **kwargs):
    gym.register(env_id := f"evaluate/{name}-v0", entry_point, kwargs=kwargs)
    return env_id


CLOCK = register_env("Clock", Clock)
NEGATED_CLOCK = register_env("NegatedClock", Clock, scale=-1)
SHORT_OR_LONG = register_env("ShortOrLong", Clock, lengths=(1, 40))


def train(env_id, *flags, script="dac_ppo", run_directory="run"):
    """`script` is a shipped script's name, or the Path of a fork."""
    rollout_flags = [] if isinstance(script, Path) else get_short_rollout_flags(script)
    run_command(script, "--run-dir", run_directory, "--env-id", env_id, "--total-timesteps", 64, *rollout_flags, *flags)
    return Path(run_directory)


def evaluate(*flags):
    """Returns the output of evaluate.py. MUJOCO_GL is restored, since dm_control reads it once in a process."""
    gl_backend = {"MUJOCO_GL": os.environ.get("MUJOCO_GL", "disable")}
    with mock.patch.dict(os.environ, gl_backend), contextlib.redirect_stdout(io.StringIO()) as output:
        run_command(EVALUATE, *flags)
    return output.getvalue()


def parse_option_table(report):
    """For each option: its share, its duration and its distances."""
    return [line.split()[1:] for line in report.splitlines() if re.match(r" +\d+ ", line)]


def update_stored_settings(run_directory, **settings):
    path = Path(run_directory, "config.json")
    config = json.loads(path.read_text())
    config["args"] |= settings
    path.write_text(json.dumps(config))


@contextlib.contextmanager
def overwrite_weights(path):
    """Yields a checkpoint's weights, set to 0, and its observation statistics. Saves the changes to both."""
    checkpoint = torch.load(path)
    weights = {name: weight.zero_() for name, weight in checkpoint["carried"]["agent"].items()}
    yield weights, checkpoint["envs"]["obs_moments"]
    torch.save(checkpoint, path)


def set_clock_agent(path, change_time):
    """Option 0 takes action 1 until `change_time`. Then option 1 takes 3 and never terminates. Option 2 is unused."""
    with overwrite_weights(path) as (weights, statistics):
        statistics["mean"][:], statistics["std"][:] = change_time - 0.5, 2
        weights["master.w1"][0, 0], weights["master.w2"][0, 0] = 100, 100
        weights["master.w3"][:2, 0] = torch.tensor([-100, 100])
        weights["termination.b3"][:, 0, 0] = torch.tensor([100, -100, math.log(1 / 3)])
        weights["actor.b3"][:, 0, 0] = torch.tensor([-0.5, 0.5, 0]).atanh()
        weights["raw_std"][:, 0] = torch.tensor([0.25, 0.5, 1]).expm1().log()


@functools.cache
def train_clock_run():
    directory = tempfile.TemporaryDirectory()  # deleted at exit
    flags = ["--transfer-env-id", NEGATED_CLOCK, "--num-options", 3, "--norm-reward"]
    run = train(CLOCK, *flags, run_directory=directory.name)
    set_clock_agent(run / "checkpoint_switch.pt", 8)
    set_clock_agent(run / "checkpoint.pt", 3)
    return directory


def copy_clock_run():
    """With mean actions, the return is 8·1 + 2·3 = 14 at the switch, and -(3·1 + 7·3) = -24 at the end."""
    return shutil.copytree(train_clock_run().name, Path("run"))
