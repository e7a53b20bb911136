"""Compiles a traced graph to C++ with AOTInductor, and caches the result on disk."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from dacrl.common.errors import UserError
from dacrl.common.run_directory import translate_write_errors, write_atomically

# Random numbers come from torch's generator, as in eager mode, so that a run resumes exactly.
INDUCTOR_OPTIONS = {"fallback_random": True, "cpp.threads": 1, "cpp.use_decompose_tanh": True}


def check_cpp_toolchain() -> None:
    if torch.__version__ < "2.13":
        raise UserError(f"--compile needs torch 2.13 or later, and this is {torch.__version__}. Upgrade it.")
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    # The compiler is also run, because macOS has a clang++ stub without the developer tools.
    if not shutil.which(compiler) or subprocess.call([compiler, "--version"], stdout=subprocess.DEVNULL):
        raise UserError(f"--compile needs a C++ compiler, and {compiler} does not run. Install it, or set CXX.")


def get_cache_path(graph: GraphModule, inputs: tuple[Tensor, ...]) -> Path:
    """Keyed by everything that the compiled code depends on, so that an edited script never gets a stale entry."""
    constants = [(key, value.tolist()) for key, value in graph.named_buffers()]
    layouts = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in inputs]
    machine = torch.__version__, platform.machine(), sorted(torch.cpu.get_capabilities().items())
    gpus = [(tensor.device, torch.cuda.get_device_name(tensor.device)) for tensor in inputs if tensor.is_cuda]
    key = repr([graph.code, constants, layouts, machine, INDUCTOR_OPTIONS, *gpus])
    return Path(torch.hub.get_dir()).parent / "dacrl" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.pt2"


def is_intact_zip(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # a missing or corrupt file can fail anywhere in the reader
        return False


def compile_to_cpp(graph: GraphModule, inputs: tuple[Tensor, ...], name: str) -> Any:
    path = get_cache_path(graph, inputs)
    if not is_intact_zip(path):  # the loader would abort the process
        print(f"Compiling {name}; later runs reuse the cache in {path.parent}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore", FutureWarning)  # torch warns about its own internals
            options: Any = {"package_path": f"{directory}/package.pt2", "inductor_configs": dict(INDUCTOR_OPTIONS)}
            package = torch._inductor.aoti_compile_and_package(torch.export.export(graph, inputs), **options)
            with translate_write_errors(path.parent):
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, Path(package).read_bytes())
    return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, inputs[0].get_device()).run
