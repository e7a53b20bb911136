"""Where a script's time goes: `python benchmarks/breakdown.py dac_ppo [its flags]` prints µs per environment step.

It wraps each part in a timer, because cProfile's overhead and a sampler's error are as large as these small calls.
"""

import importlib
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch

if ((ROOT := Path(__file__).resolve().parent.parent) / "dacrl").is_dir() and "dacrl" not in sys.modules:
    sys.path.insert(0, str(ROOT))  # in a clone, import from that clone
from dacrl.common import Envs, FusedAdam, Run
from dacrl.common.config import configure_console, parse_command_line
from dacrl.common.errors import UserError

WARMUP_STEPS, TOTAL_STEPS = 2048, 10_240


class Timers:
    """Attributes time to the innermost timed part that is running."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.clock, self.last_time, self.stack = clock, clock(), ["other"]

    def accumulate_time(self) -> None:
        now = self.clock()
        self.seconds[self.stack[-1]] += now - self.last_time
        self.last_time = now

    def wrap_function(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            self.accumulate_time()
            self.stack.append(part)
            result = function(*args, **kwargs)
            self.accumulate_time()
            self.stack.pop()
            return result

        return call


def print_breakdown(name: str, flags: list[str]) -> None:
    script, timers = importlib.import_module(f"dacrl.algorithms.{name}"), Timers()
    parts: dict[str, tuple[Any, str]] = {
        "task": (gym.wrappers.TimeLimit, "step"),
        "Envs": (Envs, "step"),
        "acting": (script, "collect_rollout"),
        "advantages": (script, "update"),
        "loss": (script, "compute_gradients"),
        "backward": (torch.Tensor, "backward"),
        "clipping": (torch.nn.utils, "clip_grad_norm_"),
        "Adam": (FusedAdam, "step"),
    }
    for part, (owner, attribute) in parts.items():
        if hasattr(owner, attribute):
            setattr(owner, attribute, timers.wrap_function(part, getattr(owner, attribute)))

    snapshots: list[tuple[int, dict[str, float]]] = []  # at the end of each update past the warm-up

    def log_and_record(run: Run, *metrics: Any, log: Any = Run.log) -> None:
        log(run, *metrics)
        if run.envs.steps >= WARMUP_STEPS:
            timers.accumulate_time()
            if snapshots and snapshots[-1][0] == run.envs.steps:  # a script may log twice
                snapshots.pop()
            snapshots.append((run.envs.steps, dict(timers.seconds)))

    Run.log = log_and_record  # type: ignore[assignment]
    with tempfile.TemporaryDirectory() as directory:
        script.train(
            parse_command_line(script.Args, [f"--total-timesteps={TOTAL_STEPS}", f"--run-dir={directory}", *flags])
        )
    (first_step, before), (last_step, after) = snapshots[0], snapshots[-1]
    if first_step == last_step:
        raise UserError("the run ended within its warm-up. Raise --total-timesteps.")
    cost = {
        part: 1e6 * (after.get(part, 0) - before.get(part, 0)) / (last_step - first_step) for part in [*parts, "other"]
    }
    print(", ".join(f"{part} {x:.0f}" for part, x in (cost | {"total": sum(cost.values())}).items()))


if __name__ == "__main__":
    configure_console()
    if len(sys.argv) < 2 or not Path(ROOT, "algorithms", f"{sys.argv[1]}.py").is_file():
        raise UserError("name a script in algorithms/, as in: python benchmarks/breakdown.py dac_ppo --compile")
    print_breakdown(sys.argv[1], sys.argv[2:])
