"""--compile: traces a script's small, frequently called functions, and dispatches each call to its compiled form.

torch.compile's guards and its separate backward pass cost more than these small networks do. So a function is traced
whole, including its backward pass and clipping, with the weights as inputs, and compiled into one call.
"""

import contextlib
import copy
import enum
import functools
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from operator import itemgetter
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, NoneType
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from dacrl.common.compilation_cache import check_cpp_toolchain, compile_to_cpp
from dacrl.common.compilation_guard import ConstantGuard, is_frozen_dataclass
from dacrl.common.errors import UserError

P = ParamSpec("P")
R = TypeVar("R")
MAX_RECOMPILATIONS = 16
FUNCTION_TYPES = (FunctionType, BuiltinFunctionType)
CONSTANT_TYPES = (NoneType, int, float, str, Path, enum.Enum, torch.dtype, torch.device, *FUNCTION_TYPES)
BUILTIN_MODULE_ATTRIBUTES = set(vars(nn.Module()))


def decompose_affine(bias: Tensor, a: Tensor, b: Tensor, **scales: float) -> Any:
    """bias + a @ b. For the few samples of one step, a fused loop is faster than a BLAS call."""
    if scales or a.shape[-2] > 4 or a.shape[-2] * b.numel() > 2**17:
        return NotImplemented
    return bias + (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)


def decompose_norms(tensors: list[Tensor], order: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    """The list operation in gradient clipping has no C++ implementation."""
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


DECOMPOSITIONS: Any = {
    torch.ops.aten.addmm.default: decompose_affine,
    torch.ops.aten.baddbmm.default: decompose_affine,
    torch.ops.aten._foreach_norm.Scalar: decompose_norms,
}


class ModuleInfo(NamedTuple):
    weights: list[Tensor]
    attributes: list[tuple[dict[str, Any], str]]  # the namespace and name of each other attribute
    signature: int


ModuleCache = dict[nn.Module, ModuleInfo]
# None unless --compile is on.
caches: ContextVar[tuple[dict[Any, "CompiledFunction"], ModuleCache] | None] = ContextVar("caches", default=None)


@contextlib.contextmanager
def set_enabled(enabled: bool) -> Iterator[None]:
    if enabled:
        check_cpp_toolchain()
    token = caches.set(({}, {}) if enabled else None)
    try:
        yield
    finally:
        caches.reset(token)


def clear_module_cache() -> None:
    """Called between updates, because a script may have replaced a network."""
    if active_caches := caches.get():
        active_caches[1].clear()


def compilable(function: Callable[P, R]) -> Callable[P, R]:
    """Calls the function itself, or its compiled form inside a Run with --compile. docs/speed.md has the rules."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if (active_caches := caches.get()) is None:
            return function(*args, **kwargs)
        functions, modules = active_caches
        tensors: list[Tensor] = []
        signature: list[Any] = [function, torch.is_grad_enabled(), *kwargs]
        flatten_arguments((*args, *kwargs.values()), tensors, signature, modules)
        compiled = functions.get(tuple(signature))
        if compiled is None and len(set(map(id, tensors))) < len(tensors):
            ids = [id(tensor) for tensor in tensors]
            signature += map(ids.index, ids)  # a trace cannot distinguish the uses of a repeated tensor
            compiled = functions.get(tuple(signature))
        if compiled is None:
            if sum(other[0] is function for other in functions) == MAX_RECOMPILATIONS:
                raise UserError(
                    f"{function.__name__} exceeded {MAX_RECOMPILATIONS=}. "
                    "Pass scalars that vary as tensors, and define functions outside the loop."
                )
            with set_enabled(False):
                compiled = functions[tuple(signature)] = CompiledFunction(function, args, kwargs, tensors)
        result: R = compiled(tensors)
        return result

    return call


def flatten_arguments(values: Iterable[Any], tensors: list[Tensor], signature: list[Any], modules: ModuleCache) -> None:
    """Splits arguments into input tensors and compile-time constants. It runs at every call; pytree is too slow."""
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            signature += (value.shape, value.dtype, value.stride(), value.requires_grad)
        elif isinstance(value, nn.Module):
            info = modules.get(value) or modules.setdefault(value, inspect_module(value))
            tensors += info.weights
            signature += (info.signature, value.training)
            if torch.is_grad_enabled():
                signature += [weight.requires_grad for weight in info.weights]
            if info.attributes:
                flatten_arguments([namespace[name] for namespace, name in info.attributes], tensors, signature, modules)
        elif isinstance(value, tuple | list | dict):
            signature += (type(value), len(value))
            flatten_arguments(value.items() if isinstance(value, dict) else value, tensors, signature, modules)
        elif isinstance(value, CONSTANT_TYPES) or is_frozen_dataclass(value):
            # A function is kept alive, because a new closure could otherwise reuse its address and its repr.
            signature.append(value if isinstance(value, FUNCTION_TYPES) else repr(value))
        else:
            raise UserError(f"--compile cannot trace a {type(value).__name__}. Use it outside compilable functions.")


def inspect_module(module: nn.Module) -> ModuleInfo:
    weights: list[Tensor] = []
    attributes = []
    structure: list[Any] = []
    for path, submodule in module.named_modules():
        structure.append((path, type(submodule)))
        for name, weight in (*submodule._parameters.items(), *submodule._buffers.items()):
            weights += [] if weight is None else [weight]
            structure.append((name, weight if weight is None else (weight.shape, weight.dtype)))
        for name in sorted(vars(submodule).keys() - BUILTIN_MODULE_ATTRIBUTES):
            is_function = isinstance(value := vars(submodule)[name], FUNCTION_TYPES)
            structure.append((name, value if is_function else ...))
            attributes += [] if is_function else [(vars(submodule), name)]
    return ModuleInfo(weights, attributes, hash(tuple(structure)))


def capture_side_effects(arguments: Iterable[Any]) -> object:
    """The state that a function could change during tracing, and that its compiled form would not."""
    tensors: list[Tensor] = []
    signature = [pickle.dumps((random.getstate(), np.random.get_state()))]  # noqa: NPY002
    flatten_arguments(arguments, tensors, signature, {})
    return signature, list(map(id, tensors))


class CompiledFunction:
    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any, tensors: list[Tensor]) -> None:
        from torch.fx.experimental.proxy_tensor import make_fx  # slow to import

        def check_rule(condition: object, rule: str) -> None:
            if not condition:
                raise UserError(f"--compile cannot compile {function.__name__}, which must {rule}.")

        def call_functionally(*inputs: Tensor) -> list[Tensor]:
            # A deep copy with a prefilled memo substitutes the traced inputs for the original tensors.
            memo = {id(original): traced for original, traced in zip(tensors, inputs, strict=True)}
            traced_args, traced_kwargs = arguments = copy.deepcopy((args, kwargs), dict(memo))
            weights = {index: memo[id(tensors[index])] for index in sentinel_grads}
            for index, weight in weights.items():
                weight.grad = sentinel_grads[index]
            state, tracer = capture_side_effects(arguments), sys.gettrace()
            sys.settrace(self.guard.watch_frame)
            try:
                leaves, self.output_spec = pytree.tree_flatten(function(*traced_args, **traced_kwargs))
            finally:
                sys.settrace(tracer)
            outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
            self.leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]  # the others are constants
            check_rule(
                capture_side_effects(arguments) == state, "set no attribute, and draw random numbers only from torch"
            )
            check_rule(not any(output.requires_grad for output in outputs), "detach what it returns")
            check_rule(not any(grad._version for grad in sentinel_grads.values()), "call zero_grad() before backward()")
            grads = {index: x.grad for index, x in weights.items() if x.grad is not sentinel_grads[index]}
            self.cleared_grads = [index for index, grad in grads.items() if grad is None]
            self.assigned_grads = [index for index, grad in grads.items() if grad is not None]
            return [*outputs, *(grad for grad in grads.values() if grad is not None)]

        self.name, self.guard = function.__name__, ConstantGuard()
        for leaf in pytree.tree_leaves((function, args, kwargs)):
            self.guard.watch_closure(leaf)
        with torch.inference_mode(False):  # a sentinel in each .grad reveals what the function does to it
            trainable = {n: x for n, x in enumerate(tensors) if x.requires_grad or isinstance(x, nn.Parameter)}
            sentinel_grads = {index: torch.zeros_like(weight) for index, weight in trainable.items()}
        # Tracing runs the function, and the random stream must not depend on whether the cache had it.
        with torch.random.fork_rng(devices=[tensors[0].device] if tensors[0].is_cuda else []):
            inputs = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in tensors]
            graph = make_fx(call_functionally, DECOMPOSITIONS)(*inputs)
            check_rule(not list(graph.parameters()), "have every network that it uses among its arguments")
            self.run = compile_to_cpp(graph, tuple(tensor.detach() for tensor in tensors), self.name)
        # `act` runs at every step and returns a tensor or a tuple of tensors, which need no general unflattening.
        self.unpack_outputs: Any = None
        changes_grads = self.cleared_grads or self.assigned_grads
        if all(leaf is Tensor for leaf in self.leaves) and not changes_grads:
            if self.output_spec.is_leaf():
                self.unpack_outputs = itemgetter(0)
            elif self.output_spec == pytree.tree_structure((0,) * len(self.leaves)):
                self.unpack_outputs = tuple

    def __call__(self, tensors: list[Tensor]) -> Any:
        self.guard.check(self.name)
        if self.unpack_outputs:
            return self.unpack_outputs(self.run(tensors))
        outputs = iter(self.run(tensors))
        leaves = [next(outputs) if leaf is Tensor else leaf for leaf in self.leaves]
        for index in self.cleared_grads:
            tensors[index].grad = None
        for index, grad in zip(self.assigned_grads, outputs, strict=True):
            tensors[index].grad = grad
        return self.output_spec.unflatten(leaves)
