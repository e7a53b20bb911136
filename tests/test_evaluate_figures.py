"""evaluate.py: --strips, --map and --gif."""

import ctypes.util
import itertools
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from evaluation_support import EVALUATE, copy_clock_run, evaluate, overwrite_weights, parse_option_table, train
from PIL import Image, ImageColor, ImageSequence
from support import run_command

from dacrl.benchmarks.evaluation import animation, option_figures, rendering
from dacrl.benchmarks.evaluation.stored_run import StoredRun
from dacrl.common.errors import UserError
from dacrl.common.four_rooms import CELLS

OPTION_RGB = np.array([ImageColor.getrgb(color) for color in option_figures.OPTION_COLORS])


@pytest.fixture
def run():
    return copy_clock_run()


def decode_option(pixel):
    return OPTION_RGB.tolist().index(list(pixel[:3]))


def read_strips(path):
    """For each strip of the image, its option in the middle of each of ten steps."""
    pixels = np.asarray(Image.open(path).convert("RGB"))
    pixels = pixels[:, : int(0.86 * pixels.shape[1])]  # without the shares
    is_option_color = (pixels[:, :, None] == OPTION_RGB[:3]).all(-1).any(-1)
    is_strip_row = is_option_color.mean(1) > 0.8
    strips = []
    for y in np.flatnonzero(is_strip_row & ~np.roll(is_strip_row, 1)):
        xs = np.flatnonzero(is_option_color[y])
        strips.append([decode_option(pixels[y, xs[len(xs) * (2 * step + 1) // 20]]) for step in range(10)])
    return strips


def read_frames(path):
    with Image.open(path) as image:
        return [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(image)]


def test_strips_show_switch_above_end(run):
    evaluate(run, "--strips", "both.png")
    assert read_strips("both.png") == [[0] * 8 + [1] * 2, [0] * 3 + [1] * 7]

    checkpoint = torch.load(run / "checkpoint.pt")  # as in a training run, just after the switch
    checkpoint["envs"] |= {"steps": 16, "switched": False}
    torch.save(checkpoint, run / "checkpoint.pt")
    evaluate(run, "--strips", "one.png")
    assert read_strips("one.png") == [[0] * 8 + [1] * 2]


def test_missing_matplotlib(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(UserError, match="pip install matplotlib"):
        evaluate(run, "--strips", "a.png")


def test_option_colors_are_distinct():
    assert len(OPTION_RGB) == 16
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(OPTION_RGB, 2)) > 60


@pytest.mark.parametrize(("flags", "times"), [([], range(10)), (["--gif-every", 2, "--gif-frames", 3], [0, 2, 4])])
def test_gif_frame_shows_its_active_option(flags, times, run):
    evaluate(run, "--gif", "a.gif", *flags)
    frames = read_frames("a.gif")
    assert [int(frame[0, 0, 0]) for frame in frames] == pytest.approx([20 * time for time in times], abs=3)
    assert [decode_option(frame[-25, 10]) for frame in frames] == [time >= 3 for time in times]
    assert Image.open("a.gif").info["duration"] == 50 * times[1]


def test_four_rooms_map():
    train("FourRooms-v0", "--num-options", 2)
    cell = CELLS.index((2, 9))
    with overwrite_weights("run/checkpoint.pt") as (weights, statistics):
        statistics["mean"][:], statistics["std"][:] = 0.5, 0.5  # a one-hot input becomes ±1
        weights["actor.b3"][:, 0] = torch.tensor([[0.7, 0.1, 0.1, 0.1], [0.1, 0.4, 0.25, 0.25]]).log()
        weights["termination.w1"][1, cell, 0] = 100
        weights["termination.w2"][1, 0, 0], weights["termination.w3"][1, 0, 0] = 100, 100

    figure = option_figures.draw_four_rooms(StoredRun(Path("run")), 2)
    panels = [axes for axes in figure.get_axes() if axes.images]
    for panel, arrow in zip(panels, [(0, -0.7), (0.4, 0)], strict=True):  # up and right
        assert panel.yaxis_inverted()
        assert np.c_[panel.collections[0].U, panel.collections[0].V] == pytest.approx(np.tile(arrow, (103, 1)))
        assert panel.lines[0].get_xydata().tolist() == [[9, 7]]
    assert np.argwhere(panels[1].images[0].get_array().filled(0) > 0.01).tolist() == [[2, 9]]
    assert panels[0].images[0].get_array()[2, 9] == 0.5

    report = evaluate("run", "--map", "map.pdf", "--mean-actions", "--episodes", 2, "--save", "steps.npz")
    assert Path("map.pdf").read_bytes().startswith(b"%PDF")
    expected_distance = math.sqrt(1 - 0.07**0.5 - 0.04**0.5 - 2 * 0.025**0.5)
    assert parse_option_table(report)[0][2:] == ["0.00", f"{expected_distance:.2f}"]
    assert np.array_equal(np.load("steps.npz")["action"], np.load("steps.npz")["option"])
    with pytest.raises(UserError, match="no rgb_array render mode"):
        evaluate("run", "--gif", "a.gif")


def test_unavailable_gl_backend(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    train("InvertedPendulum-v5")
    with pytest.raises(UserError, match="MUJOCO_GL=disable cannot render"):
        evaluate("run", "--gif", "a.gif")
    monkeypatch.delenv("MUJOCO_GL")
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setitem(sys.modules, "mujoco.egl", None)
    with pytest.raises(UserError, match="apt-get install libegl1 libgl1-mesa-dri"):
        run_command(EVALUATE, "run", "--gif", "a.gif")
    monkeypatch.delenv("MUJOCO_GL")
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setitem(sys.modules, "mujoco.glfw", None)
    assert "cannot render with glfw" in rendering.select_gl_backend()


@pytest.mark.skipif(not ctypes.util.find_library("EGL"), reason="needs EGL: apt-get install libegl1 libgl1-mesa-dri")
@pytest.mark.parametrize("env_id", ["Hopper-v5", "dm_control/quadruped-escape"])
@pytest.mark.slow
def test_mujoco_renders_without_display(env_id):
    """In a subprocess, since dm_control selects its backend on import."""
    if env_id.startswith("dm_control"):
        pytest.importorskip("dacrl.common.control")
    train(env_id)
    flags = ["--gif", "a.gif", "--gif-frames", "2", "--gif-every", "4", "--episodes", "1", "--max-steps", "8"]
    unset = ["MUJOCO_GL", "PYOPENGL_PLATFORM", "DISPLAY"]
    environ = {name: value for name, value in os.environ.items() if name not in unset}
    process = subprocess.run([sys.executable, EVALUATE, "run", *flags], env=environ, capture_output=True, check=False)
    assert (process.returncode, process.stderr) == (0, b"")
    first, second = (frame[: -animation.FOOTER_HEIGHT] for frame in read_frames("a.gif"))
    assert len(np.unique(first.reshape(-1, 3), axis=0)) > 20
    assert (first != second).any()
