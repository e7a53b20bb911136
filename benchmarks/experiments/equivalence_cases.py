"""The short training runs of the equivalence check. A script gets only those of a case's flags that it has."""

from typing import NamedTuple

from dacrl.common.config import Settings


class Case(NamedTuple):
    name: str
    settings: Settings
    optional: bool = False  # skipped if the base refuses it, as a tabular script refuses Box actions
    parent: "Case | None" = None  # the run for --init-from


def make_case(name: str, env_id: str, parent: Case | None = None, optional: bool = False, **settings: object) -> Case:
    return Case(name, SMALL_RUN | {"env_id": env_id} | settings, optional, parent)


WALK, CORRIDOR = "equivalence_envs:Walk", "equivalence_envs:Corridor"
# Six updates. The learning rate is high enough for PPO's ratio to reach its clip.
SMALL_RUN: Settings = {"total_timesteps": 216, "num_envs": 3, "num_steps": 12, "hidden_size": 8, "learning_rate": 0.01}
SMALL_RUN |= {"num_minibatches": 2, "update_epochs": 2, "target_network_frequency": 24}
NON_DEFAULT: Settings = {
    "seed": 7,
    "activation": "relu",
    "init_raw_std": -0.4,
    "anneal_lr": True,
    "max_grad_norm": 3.0,
    "norm_reward": True,
    "gamma": 0.9,
    "vf_coef": 0.6,
    "ent_coef": 0.05,
    "gae_lambda": 0.8,
    "gae_target": True,
    "clip_coef": 0.03,
    "target_kl": 0.0003,
    "num_options": 3,
    "high_ent_coef": 0.07,
    "deliberation_cost": 0.2,
    "xi": 0.15,
    "epsilon": 0.3,
    "max_episode_steps": 50,
    "advantage": True,
    "num_action_samples": 3,
}
SWITCH: Settings = {"transfer_step": 144}

# For each script, and for common/ with each script.
SCRIPT_CASES = [
    make_case("Box actions", WALK, optional=True),
    make_case("Discrete actions, one environment", CORRIDOR, optional=True, num_envs=1, total_timesteps=72),
    make_case(
        "Box actions, non-default flags, task switch",
        WALK,
        optional=True,
        transfer_env_id=f"{WALK}Reversed",
        **SWITCH | NON_DEFAULT,
    ),
    make_case(
        "Discrete actions, non-default flags, task switch",
        CORRIDOR,
        optional=True,
        transfer_env_id=f"{CORRIDOR}Reversed",
        schedule="alternate",
        **SWITCH | NON_DEFAULT,
    ),
    make_case("high_only, raw observations", WALK, optional=True, schedule="high_only", norm_obs=False),
]
# Also these, for a script that has --option-set. They are long enough to use most of the hallway options' tables.
FOUR_ROOMS: Settings = {"transfer_env_id": "FourRoomsG2-v0", "total_timesteps": 6000, "epsilon": 0.5}
TABULAR_CASES = [
    make_case(f"Four Rooms, {name} options", "FourRooms-v0", option_set=name, **FOUR_ROOMS)
    for name in ["primitive", "hallway", "both"]
]

# For common/, with this one script.
COMMON_SCRIPT = "dac_ppo"
ONE_ENV: Settings = {"num_envs": 1, "num_steps": 40, "total_timesteps": 80}
NORMALIZED_REWARDS = make_case("reward clipping", WALK, norm_reward=True, **ONE_ENV)  # one return has a std of 0
COMMON_CASES = [
    NORMALIZED_REWARDS,
    make_case("--init-from", f"{WALK}Reversed", parent=NORMALIZED_REWARDS, norm_reward=True),
    make_case("non-unit action bounds", f"{WALK}NonUnit"),
    make_case("integer actions", f"{WALK}Integer"),
    make_case("MultiDiscrete actions", f"{WALK}MultiDiscrete", optional=True),
    make_case("--env-kwargs", WALK, env_kwargs={"reward_scale": 2}),
    make_case("--env-wrappers", WALK, env_wrappers=["gymnasium.wrappers:TimeAwareObservation"]),
    make_case("Four Rooms", "FourRooms-v0", transfer_env_id="FourRoomsG2-v0", num_steps=100, total_timesteps=1800),
    make_case("Gymnasium MuJoCo", "Hopper-v5", **ONE_ENV),
    *(
        make_case(task, f"dm_control/{task}", norm_reward=True, **ONE_ENV)
        for task in ["cheetah-backward", "fish-downleft", "walker-squat", "walker-backward"]
    ),
    make_case(
        "dm_control's time limit", "dm_control/cartpole-balance", num_envs=1, num_steps=150, total_timesteps=1200
    ),
]
COMPILED_CASE = make_case("--compile", WALK, compile=True)
