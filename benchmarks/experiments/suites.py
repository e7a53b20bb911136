"""The paper's tasks, under its names, and the suites of experiments on them."""

import json
import re
from typing import NamedTuple

from dacrl.benchmarks.experiments.naming import format_settings
from dacrl.common.config import Settings
from dacrl.common.errors import UserError

SEEDS = tuple(range(1, 11))
TOTAL_STEPS = 2_000_000
SWITCH_STEP = 1_000_000


class Task(NamedTuple):
    env_id: str
    transfer_env_id: str | None = None
    env_kwargs: str = "{}"  # JSON with sorted keys, so that a Task is hashable
    env_wrappers: tuple[str, ...] = ()

    @property
    def ids(self) -> "Task":
        """The task without its keyword arguments and wrappers."""
        return Task(self.env_id, self.transfer_env_id)

    @property
    def name(self) -> str:
        joined_ids = " to ".join(filter(None, [self.env_id, self.transfer_env_id]))
        name = next((name for name, task in TASKS.items() if task == self.ids), joined_ids)
        wrappers = [f"+{wrapper.rpartition(':')[2]}" for wrapper in self.env_wrappers]
        return " ".join([name, *format_settings(json.loads(self.env_kwargs)).split(), *wrappers])

    @property
    def suite(self) -> str:
        if self not in TASKS.values():
            return "custom"
        return "transfer" if self.transfer_env_id else "single"

    @property
    def modules(self) -> set[str]:
        """The `module:` prefixes of its ids and wrappers."""
        names = [self.env_id, self.transfer_env_id or "", *self.env_wrappers]
        return {name.rpartition(":")[0] for name in names} - {""}

    @property
    def settings(self) -> Settings:
        """Where the paper's settings differ from a script's defaults on this task."""
        return {"activation": "relu"} if self.ids in TRANSFER.values() else {}


def make_task(settings: Settings) -> Task:
    """The task of a run with these settings. dm_control's ids are the same with and without -v0."""
    env_id, transfer_env_id = (
        re.sub(r"^(dm_control/.*)-v0$", r"\1", settings.get(name) or "") for name in ["env_id", "transfer_env_id"]
    )
    env_kwargs = json.dumps(settings.get("env_kwargs", {}), sort_keys=True)
    return Task(env_id, transfer_env_id or None, env_kwargs, tuple(settings.get("env_wrappers", ())))


def parse_task(name: str) -> Task:
    """A name from the paper, an environment id, or two ids separated by a comma."""
    if not all(ids := name.split(",")) or len(ids) > 2:
        raise UserError(f"{name!r} is not a task. Give an environment id, FIRST,SECOND, or one of: {', '.join(TASKS)}.")
    return TASKS.get(name) or make_task(dict(zip(["env_id", "transfer_env_id"], ids, strict=False)))


SINGLE = {name: Task(f"{name}-v5") for name in ["HalfCheetah", "Walker2d", "Hopper", "Swimmer"]}
TRANSFER = {
    "CartPole": Task("dm_control/cartpole-balance", "dm_control/cartpole-balance_sparse"),
    "Reacher": Task("dm_control/reacher-easy", "dm_control/reacher-hard"),
    "Cheetah": Task("dm_control/cheetah-run", "dm_control/cheetah-backward"),
    "Fish": Task("dm_control/fish-upright", "dm_control/fish-downleft"),
    "Walker1": Task("dm_control/walker-squat", "dm_control/walker-stand"),
    "Walker2": Task("dm_control/walker-walk", "dm_control/walker-backward"),
}
TASKS = SINGLE | TRANSFER


class Suite(NamedTuple):
    scripts: tuple[str, ...]
    tasks: tuple[str, ...]
    vary: tuple[str, ...] = ()
    steps: int = TOTAL_STEPS
    tuned: bool = False  # with the settings in tuned_settings.py
    seeds: tuple[int, ...] = SEEDS


METHODS = ("dac_ppo", "ppo", "ahp_ppo", "ppoc", "oc", "iopg")
SUITES = {
    "single": Suite((*METHODS, "dac_a2c"), tuple(SINGLE)),  # Figure 1
    "transfer": Suite(METHODS, tuple(TRANSFER)),  # Figure 2
    "options": Suite(("dac_ppo",), ("Walker2",), ("num-options=2,4,8",)),  # §4.2, result 3
    "tuned-single": Suite(("dac_ppo", "ppo"), tuple(SINGLE), steps=1_000_000, tuned=True),
    "tuned-transfer": Suite(("dac_ppo", "ppo"), tuple(TRANSFER), tuned=True),
    "four-rooms": Suite(  # §2: SMDP against intra-option learning
        ("smdp_q", "intra_option_q"),
        ("FourRooms-v0", "FourRoomsG2-v0"),
        ("option-set=primitive,hallway,both",),
        steps=50_000,
        seeds=tuple(range(1, 31)),
    ),
}
