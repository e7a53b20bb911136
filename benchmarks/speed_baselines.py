"""The baselines that speed.py runs as subprocesses. Prints the steps per second after a warm-up."""

import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

if ((ROOT := Path(__file__).resolve().parent.parent) / "dacrl").is_dir() and "dacrl" not in sys.modules:
    sys.path.insert(0, str(ROOT))  # in a clone, import from that clone
from dacrl.common.config import RunConfig, configure_console, parse_command_line
from dacrl.common.env_registry import Env, make_env

ROLLOUT_SIZE = 2048


@dataclass(frozen=True, kw_only=True)
class Args(RunConfig):
    """Time Stable-Baselines3's PPO, or the environment alone."""

    baseline: Literal["sb3", "env"]


def make_task_env(args: Args) -> Env:
    return make_env(args.env_id, args.env_kwargs, args.env_wrappers)


def time_sb3(args: Args) -> float:
    """With ppo.py's networks, observation normalizer, rollout size, minibatches and epochs."""
    from gymnasium.wrappers import FlattenObservation
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    def make_flat_env() -> Env:
        env = make_task_env(args)
        return env if len(env.observation_space.shape or ()) == 1 else FlattenObservation(env)

    torch.set_num_threads(1)
    envs = VecNormalize(DummyVecEnv([make_flat_env] * args.num_envs), norm_reward=False)
    networks = {"net_arch": {"pi": [64, 64], "vf": [64, 64]}, "activation_fn": torch.nn.Tanh}
    sizes: Any = {"n_steps": ROLLOUT_SIZE // args.num_envs, "batch_size": ROLLOUT_SIZE // 32, "n_epochs": 10}
    model = PPO("MlpPolicy", envs, policy_kwargs=networks, seed=1, device="cpu", **sizes)
    model.learn(1)
    warmup_steps, start_time = model.num_timesteps, time.perf_counter()
    model.learn(args.total_timesteps - warmup_steps, reset_num_timesteps=False)
    return float(model.num_timesteps - warmup_steps) / (time.perf_counter() - start_time)


def time_env(args: Args) -> float:
    """Under random actions. No learner can be faster."""
    env = make_task_env(args)
    env.reset(seed=1)
    env.action_space.seed(1)
    actions = [env.action_space.sample() for _ in range(args.total_timesteps)]
    start_time = time.perf_counter()
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
    return len(actions) / (time.perf_counter() - start_time)


if __name__ == "__main__":
    configure_console()
    args = parse_command_line(Args)
    print(time_sb3(args) if args.baseline == "sb3" else time_env(args))
