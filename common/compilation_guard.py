"""Tracing turns each variable that a function reads into a constant. This detects a later change of one."""

import dis
import functools
import pickle
import sys
from collections.abc import Callable
from types import FrameType, FunctionType, ModuleType
from typing import Any

from torch.utils._pytree import tree_leaves

from dacrl.common.errors import UserError
from dacrl.common.provenance import is_library_module


def compute_fingerprint(value: object) -> object:
    if isinstance(value, int | float | str):
        return value if value == value else None  # NaN differs from itself
    return [leaf if callable(leaf) else pickle.dumps(leaf) for leaf in tree_leaves(value)]


def is_frozen_dataclass(value: Any) -> bool:
    return hasattr(value, "__dataclass_params__") and bool(value.__dataclass_params__.frozen)


def is_user_namespace(value: object) -> bool:
    """A module or class of the user's, except a frozen dataclass, whose attributes are only defaults."""
    module = sys.modules.get(value.__module__) if isinstance(value, type) else value
    if not isinstance(module, ModuleType) or is_library_module(module.__name__, vars(module).get("__file__")):
        return False
    return not is_frozen_dataclass(value)


class ConstantGuard:
    def __init__(self) -> None:
        self.variables: list[tuple[str, Callable[[], Any], object]] = []  # name, getter, fingerprint
        self.visited: dict[object, object] = {}

    def watch_closure(self, function: object) -> None:
        if not isinstance(function, FunctionType) or not self._mark_visited(function):
            return
        if not is_library_module(function.__globals__.get("__name__", ""), function.__code__.co_filename):
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                self._watch_variable(name, cell, functools.partial(getattr, cell, "cell_contents"))

    def watch_frame(self, frame: FrameType, event: str, arg: object) -> None:
        """A hook for sys.settrace. Watches the globals and the module and class attributes that user code names."""
        code, namespace = frame.f_code, frame.f_globals
        if not self._mark_visited(code) or is_library_module(namespace.get("__name__", ""), code.co_filename):
            return
        for instruction in dis.get_instructions(code):
            if instruction.opname == "LOAD_GLOBAL" and instruction.argval in namespace:
                self._watch_variable(
                    instruction.argval, namespace, functools.partial(namespace.get, instruction.argval)
                )
        for owner in filter(is_user_namespace, namespace.values()):
            for name in vars(owner).keys() & code.co_names:
                self._watch_variable(name, owner, functools.partial(vars(owner).get, name))

    def check(self, function_name: str) -> None:
        for name, read_value, fingerprint in self.variables:
            if compute_fingerprint(read_value()) != fingerprint:
                raise UserError(
                    f"{function_name} reads the variable {name}, which changed after --compile traced it. "
                    "Pass it as a tensor argument, or keep it in a buffer of the agent."
                )

    def _mark_visited(self, value: object, name: str = "") -> bool:
        """True only the first time."""
        is_new = (id(value), name) not in self.visited
        self.visited[id(value), name] = value
        return is_new

    def _watch_variable(self, name: str, owner: object, read_value: Callable[[], Any]) -> None:
        value = read_value()
        self.watch_closure(value)
        is_definition = isinstance(value, type | ModuleType) or hasattr(value, "__get__")
        if not is_definition and self._mark_visited(owner, name):
            self.variables.append((name, read_value, compute_fingerprint(value)))
