"""Renders a task's frames without a display."""

import importlib
import os
import sys
import warnings

import gymnasium as gym
import mujoco
import numpy as np
from PIL import Image

from dacrl.common.env_registry import Env
from dacrl.common.envs import Envs
from dacrl.common.errors import UserError

FRAME_WIDTH = 320  # pixels
GL_INSTALL_HINTS = {
    "egl": "Install EGL: on Debian or Ubuntu, `apt-get install libegl1 libgl1-mesa-dri`.",
    "osmesa": "Install OSMesa: on Debian or Ubuntu, `apt-get install libosmesa6`.",
    "glfw": "GLFW needs a display. On Linux, unset MUJOCO_GL and `apt-get install libegl1 libgl1-mesa-dri`.",
}


def select_gl_backend() -> str | None:
    """Set MUJOCO_GL, before dm_control reads it on import. Returns an error message if MuJoCo cannot render."""
    default_backend = "egl" if sys.platform == "linux" else "glfw"
    backend = os.environ["MUJOCO_GL"] = os.environ.get("MUJOCO_GL") or default_backend
    if backend not in GL_INSTALL_HINTS:
        return f"MUJOCO_GL={backend} cannot render. Unset it, or set it to one of {', '.join(GL_INSTALL_HINTS)}."
    original_hook = sys.unraisablehook
    sys.unraisablehook = lambda _: None  # a partly initialized context fails again in __del__
    try:
        with warnings.catch_warnings(action="ignore"):  # GLFW warns before it fails
            context = importlib.import_module(f"mujoco.{backend}").GLContext(1, 1)
            context.make_current()
            mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 100).free()
            context.free()
    except Exception as error:  # a missing library raises AttributeError, ImportError, OSError and others
        os.environ["MUJOCO_GL"] = "disable"  # the task may render without MuJoCo
        return f"MuJoCo cannot render with {backend} ({type(error).__name__}). {GL_INSTALL_HINTS[backend]}"
    finally:
        sys.unraisablehook = original_hook
    return None


def check_can_render(envs: Envs, gl_error: str | None) -> None:
    task = envs.instances[0].env.unwrapped
    if "rgb_array" not in task.metadata.get("render_modes", []):
        raise UserError(f"{envs.env_id} has no rgb_array render mode. Omit --gif, or add that mode.")
    if gl_error and (hasattr(task, "mujoco_renderer") or "dm_control/" in envs.env_id):
        raise UserError(gl_error)


def select_tracking_camera(env: Env) -> None:
    """The default camera of Gymnasium's MuJoCo tasks is fixed, and the robot leaves its view."""
    if renderer := getattr(env.unwrapped, "mujoco_renderer", None):
        renderer.camera_id = mujoco.mj_name2id(renderer.model, mujoco.mjtObj.mjOBJ_CAMERA, "track")


def render_frame(env: Env) -> Image.Image:
    try:
        image = Image.fromarray(np.asarray(env.render())).convert("RGB")
    except gym.error.DependencyNotInstalled as error:
        raise UserError(f"rendering this task needs another package: {error}") from None
    return image.resize((FRAME_WIDTH, round(FRAME_WIDTH * image.height / image.width)), Image.Resampling.BOX)
