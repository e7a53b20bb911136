"""Identifies the code behind a run: library versions, the git commit, and digests of source files."""

import ast
import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

from dacrl.common.errors import UserError

COMMON = Path(__file__).resolve().parent
# The other modules of common/ can change what a run learns.
IO_MODULES = {"__init__", "config", "errors", "logger", "provenance", "run_directory", "signals"}
SOURCES: dict[tuple[str, int], tuple[bytes, object]] = {}


def read_loaded_source(path: str, owner: object) -> bytes:
    """Cached until a reload replaces `owner`, so that an edit is not recorded before it has any effect."""
    return SOURCES.setdefault((path, id(owner)), (Path(path).read_bytes(), owner))[0]


def check_source_is_running(path: str, source: bytes) -> None:
    """Imports take seconds, during which the script may have been edited for the next experiment."""
    for frame, _ in traceback.walk_stack(None):
        code = frame.f_code
        if (code.co_filename, code.co_name) == (path, "<module>") and code != compile(source, path, "exec"):
            raise UserError(f"{path} was edited while it was starting, so it cannot be stored. Run it again.")


def compute_digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:8]


def normalize_ast(node: object) -> object:
    """The syntax tree without docstrings. Unlike ast.dump, it omits the empty fields that new Python versions add."""
    if isinstance(node, list):
        return [normalize_ast(x) for x in node if not (isinstance(x, ast.Expr) and isinstance(x.value, ast.Constant))]
    if isinstance(node, ast.AST):
        children = [(name, normalize_ast(x)) for name, x in ast.iter_fields(node) if x not in (None, [])]
        return type(node).__name__, children
    return node


@functools.cache
def compute_code_digest(source: bytes) -> str:
    """Independent of comments, docstrings and layout."""
    return compute_digest(normalize_ast(ast.parse(source)))


def compute_common_digest(directory: Path = COMMON) -> str:
    paths = sorted(path for path in directory.glob("*.py") if path.stem not in IO_MODULES)
    return compute_digest(*(compute_code_digest(read_loaded_source(str(path), None)) for path in paths))


COMMON_DIGEST = compute_common_digest()


def is_library_module(name: str, path: str | None) -> bool:
    """False for the user's own code, and for the scripts even when they are installed."""
    is_installed = "site-packages" in (path or "") or "dist-packages" in (path or "")
    is_stdlib = name.partition(".")[0] in sys.stdlib_module_names
    return name.startswith("dacrl.common") or is_stdlib or (is_installed and "dacrl" not in Path(path or "").parts[-3:])


@functools.cache
def find_imports(source: bytes, package: str | None) -> list[str]:
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [module, *(f"{module}.{alias.name}" for alias in node.names)]
    return names


def compute_digests(env_modules: Iterable[str], script_path: str, script_source: bytes) -> dict[str, str]:
    """By top-level package: common/, the environment's modules, and the user's files that they or the script import."""
    env_packages = {name.partition(".")[0] for name in env_modules} - {"gymnasium"}
    pending = [*env_modules, *find_imports(script_source, None)]
    packages: dict[str, dict[str, str]] = {}
    while pending:
        if not (module := sys.modules.get(pending.pop())):
            continue
        package, path = module.__name__.partition(".")[0], getattr(module, "__file__", None) or ""
        if module.__name__.startswith("dacrl.algorithms."):  # a script that a fork imports
            package = module.__name__
        is_covered = package == "dacrl" or path == script_path or module.__name__ in packages.get(package, {})
        if (
            path.endswith(".py")
            and not is_covered
            and (package in env_packages or not is_library_module(package, path))
        ):
            source = read_loaded_source(path, module.__spec__ or module)
            packages.setdefault(package, {})[module.__name__] = compute_code_digest(source)
            pending += find_imports(source, module.__package__)
    return {"dacrl": COMMON_DIGEST} | {name: compute_digest(sorted(x.items())) for name, x in sorted(packages.items())}


@functools.cache
def get_library_versions() -> dict[str, str]:
    versions = {}
    for name in ["torch", "numpy", "gymnasium", "mujoco", "dm_control"]:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


@functools.cache
def get_git_commit() -> str | None:
    if not ((COMMON.parent / ".git").exists() and shutil.which("git")):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, cwd=COMMON, capture_output=True, text=True, check=False).stdout.strip() or None
