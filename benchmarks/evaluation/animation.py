"""A GIF of an episode, with the active option's color below each frame."""

import io
import itertools
from dataclasses import replace

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dacrl.benchmarks.evaluation.episodes import EvaluationConfig, generate_steps, open_agent, restart_episodes
from dacrl.benchmarks.evaluation.option_figures import OPTION_COLORS
from dacrl.benchmarks.evaluation.rendering import FRAME_WIDTH, render_frame, select_tracking_camera
from dacrl.benchmarks.evaluation.stored_run import StoredRun
from dacrl.common.checkpoint import Checkpoint

FOOTER_HEIGHT = 36  # pixels
PALETTE_SIZE = 48  # without dithering, few colors keep the file small
MIN_FRAME_MILLISECONDS = 20  # browsers play no faster


def make_gif(run: StoredRun, checkpoint: Checkpoint, config: EvaluationConfig, max_frames: int, stride: int) -> bytes:
    """The start of the episode that --strips shows. Each frame is a state and the option that acts in it."""
    config = replace(config, episodes=1)
    frames: list[Image.Image] = []
    options: list[int] = []
    with open_agent(run, checkpoint, config, render_mode="rgb_array") as agent:
        env = agent.envs.instances[0].env
        steps_per_second = env.metadata.get("render_fps") or 30
        select_tracking_camera(env)
        restart_episodes(agent.envs)
        steps = generate_steps(agent, config)
        while len(frames) < max_frames and not agent.envs.finished_episodes:
            frames.append(render_frame(env))
            options += [int(step.option[0]) for step in itertools.islice(steps, stride)]

    frames = quantize_frames(frames)
    if agent.num_options:
        frames = [add_footer(frame, options, index * stride) for index, frame in enumerate(frames)]
    milliseconds = max(MIN_FRAME_MILLISECONDS, round(1000 * stride / steps_per_second, -1))
    buffer = io.BytesIO()
    frames[0].save(buffer, "GIF", save_all=True, append_images=frames[1:], duration=milliseconds, loop=0)
    return buffer.getvalue()


def quantize_frames(frames: list[Image.Image]) -> list[Image.Image]:
    """All frames share one palette; otherwise the colors flicker."""
    samples = Image.fromarray(np.concatenate([np.asarray(frame)[::4, ::4] for frame in frames]))
    palette = samples.quantize(PALETTE_SIZE, Image.Quantize.MAXCOVERAGE, kmeans=1)
    return [frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames]


def add_footer(frame: Image.Image, options: list[int], step: int) -> Image.Image:
    """The footer shows the active option's color and index, and the strip up to `step`."""
    top, bottom = frame.height, frame.height + FOOTER_HEIGHT
    image = frame.crop((0, 0, FRAME_WIDTH, bottom))
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(14)
    draw.rectangle((0, top, FRAME_WIDTH, bottom), "white")
    draw.rectangle((0, top, 95, top + 23), OPTION_COLORS[options[step]])
    draw.text((104, top + 4), f"option {options[step]}", "black", font)
    draw.text((FRAME_WIDTH - 70, top + 4), f"step {step}", "black", font)
    for x in range(FRAME_WIDTH):
        step_at_x = x * len(options) // FRAME_WIDTH
        if step_at_x <= step:
            draw.line((x, top + 26, x, bottom), OPTION_COLORS[options[step_at_x]])
    return image
