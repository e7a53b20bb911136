"""The flags that every script has, command-line parsing, and conversion of Args to and from config.json."""

import contextlib
import io
import json
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields
from enum import Enum
from types import TracebackType
from typing import Annotated, Any, TypeVar

import numpy as np
import torch
import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec

from dacrl.common.errors import UserError
from dacrl.common.provenance import read_loaded_source

T = TypeVar("T")
Settings = dict[str, Any]  # the fields of an Args, as JSON values


def parse_integer(tokens: list[str]) -> int:
    """Also accepts 2e6 and 2_000_000."""
    number = float(tokens[0])
    if not number.is_integer():
        raise ValueError(f"{tokens[0]} is not an integer")
    return int(number)


def parse_json_object(tokens: list[str]) -> Settings:
    value = json.loads(tokens[0])
    if not isinstance(value, dict):
        raise ValueError(f"{tokens[0]} is not a JSON object")
    return value


INTEGER = PrimitiveConstructorSpec(1, "INT", parse_integer, lambda x: isinstance(x, int), lambda x: [str(x)])
JSON = PrimitiveConstructorSpec(1, "JSON", parse_json_object, lambda x: isinstance(x, dict), lambda x: [json.dumps(x)])


@dataclass(frozen=True, kw_only=True)
class RunArgs:
    """The flags that `Envs` and `Run` implement. A script's Args adds the hyperparameters."""

    transfer_env_id: str | None = None  # a second task to switch to; the agent gets no signal
    transfer_step: int | None = None  # the step of the task switch; half of --total-timesteps by default
    env_kwargs: Annotated[Settings, JSON] = field(default_factory=dict)  # keyword arguments for gymnasium.make
    env_wrappers: tuple[str, ...] = ()  # wrappers as module:Class, innermost first
    run_dir: str | None = None  # the output directory; a new one under runs/ by default
    resume: str | None = None  # a run directory to continue
    init_from: str | None = None  # a run directory or checkpoint that provides the initial weights and normalizer
    checkpoint_frequency: int | None = None  # also keep a checkpoint every this many steps
    track: bool = False  # also log to Weights & Biases
    compile: bool = False  # compile the @compilable functions to C++
    device: str = "cpu"  # cpu or cuda

    def __init_subclass__(cls) -> None:
        # Cache the script's text at its import, because it may be edited before `train` is called.
        if os.path.isfile(path := sys._getframe(1).f_globals.get("__file__", "")):
            read_loaded_source(path, cls)

    def check_range(self, *names: str, low: float, high: float = math.inf) -> None:
        check_range(self, *names, low=low, high=high)

    def check_task_switch(self, rollout_size: int) -> None:
        """Require that the second task gets a rollout, given that the switch happens between rollouts."""
        if self.transfer_env_id and not self.resume:
            config = make_run_config(self)
            if math.ceil(config.switch_step / rollout_size) * rollout_size >= config.total_timesteps:
                raise UserError(
                    f"a switch at step {config.switch_step:,} leaves no rollout for the second task. "
                    "Lower --transfer-step or raise --total-timesteps."
                )


@dataclass(frozen=True, kw_only=True)
class RunConfig(RunArgs):
    """Every setting that common/ reads. The defaults apply where a script's Args lacks the field."""

    env_id: str = "HalfCheetah-v5"
    total_timesteps: int = 2_000_000
    seed: int = 1
    num_envs: int = 1
    norm_obs: bool = True
    norm_reward: bool = False
    gamma: float = 0.99

    def __post_init__(self) -> None:
        self.check_range("total_timesteps", "transfer_step", "checkpoint_frequency", low=1)
        self.check_range("seed", low=0, high=2**32 - 1)
        self.check_range("num_envs", low=1, high=4096)
        self.check_range("gamma", low=0, high=1)
        if self.transfer_step and not self.transfer_env_id:
            raise UserError("--transfer-step needs a second task. Add --transfer-env-id.")
        if self.device != "cpu":
            gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
            if self.device not in gpus and not (self.device == "cuda" and gpus):
                raise UserError(f"--device {self.device} is not available. Choose from: {', '.join(['cpu', *gpus])}.")

    @property
    def switch_step(self) -> int:
        return int(self.transfer_step or math.ceil(self.total_timesteps / 2))


def check_range(args: object, *names: str, low: float, high: float = math.inf) -> None:
    """Require low <= value <= high for each of these fields, unless it is None or a fork has deleted it."""
    for name in names:
        value = getattr(args, name, None)
        if value is not None and not low <= value <= high:
            allowed = f"at least {low}" if high == math.inf else f"from {low} to {high:,.0f}"
            raise UserError(f"{format_flag(name)} is {value}, but must be {allowed}.")


def make_run_config(args: object) -> RunConfig:
    return RunConfig(**{x.name: getattr(args, x.name) for x in fields(RunConfig) if hasattr(args, x.name)})


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def print_exception(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    if isinstance(error, UserError):
        print(f"error: {error}", file=sys.stderr)
    else:
        sys.__excepthook__(kind, error, traceback)


def configure_console() -> None:
    """Every command calls this first. An uncaught UserError then prints its message without a traceback."""
    sys.excepthook = print_exception
    if isinstance(sys.stdout, io.TextIOWrapper):  # cp1252, as on a Windows pipe, has no Greek letters
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)


def parse_command_line(cls: type[T], argv: Sequence[str] | None = None, **options: Any) -> T:
    """tyro.cli with one-line errors."""
    registry = ConstructorRegistry()
    registry.primitive_rule(lambda info: INTEGER if info.type is int else None)
    try:
        with contextlib.redirect_stderr(io.StringIO()) as captured_stderr:
            args: T = tyro.cli(cls, args=argv, registry=registry, **options)
    except SystemExit as exit_request:
        if not exit_request.code:  # --help
            raise
        message = re.sub(r"\x1b\[[\d;]*m|[\u2500-\u257f]", " ", captured_stderr.getvalue().partition("\n")[2])
        raise UserError(" ".join(message.split())) from None
    return args


def serialize_args(args: Any) -> Settings:
    def encode_value(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        return value.name if isinstance(value, Enum) else str(value)

    return dict(json.loads(json.dumps(asdict(args), default=encode_value)))


def format_argv(settings: Settings, prefix: str = "") -> Iterator[str]:
    for name, value in settings.items():
        if name == "env_kwargs":
            yield f"{format_flag(name)}={json.dumps(value)}"
        elif isinstance(value, dict):  # a nested dataclass
            yield from format_argv(value, f"{prefix}{name}.")
        elif isinstance(value, list):
            yield from [format_flag(prefix + name), *map(str, value)]
        else:
            yield f"{format_flag(prefix + name)}={value}"


def deserialize_args(cls: Any, settings: Settings) -> Any:
    """The settings go through the parser, which converts each to the type that `cls` declares."""
    declared = {x.name: settings[x.name] for x in fields(cls) if x.name in settings}
    return parse_command_line(cls, list(format_argv(declared)), config=[tyro.conf.FlagConversionOff])


def check_round_trip(args: object) -> None:
    """Raise UserError for a setting that --resume could not restore from config.json."""
    settings = serialize_args(args)
    if settings.get("env_kwargs") != getattr(args, "env_kwargs", None):
        raise UserError(
            "env_kwargs must hold JSON values, to round-trip through config.json. Use lists and string keys."
        )
    try:
        restored = serialize_args(deserialize_args(type(args), settings))
        cause = next((f"{format_flag(name)} changes" for name in settings if restored[name] != settings[name]), "")
    except UserError as error:
        cause = str(error)
    if cause:
        raise UserError(f"the settings do not round-trip through config.json: {cause}. Give that flag a simpler type.")
