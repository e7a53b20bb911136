"""Copies of the code that a sweep's runs execute, so that later edits do not affect them.

OUT/.code/DIGEST/dacrl/common/       the layout of the wheel, which leaves the name `common` to the user
OUT/.code/DIGEST/DIGEST/SCRIPT.py    one level down, as in a clone, with the modules that it imports beside it
"""

import contextlib
import importlib.util
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import dacrl
from dacrl.benchmarks.experiments.script_source import ScriptInfo, read_script
from dacrl.common.errors import UserError
from dacrl.common.provenance import compute_code_digest, compute_digest, find_imports
from dacrl.common.run_directory import write_atomically

ROOT = Path(__file__).resolve().parents[2]  # holds algorithms/ and common/, in a clone and when installed
Files = dict[str, bytes]  # contents by relative path


class Script(NamedTuple):
    path: Path
    source: bytes
    info: ScriptInfo
    imports: set[str]  # the names in its import statements
    local_files: Files  # the modules and packages beside it that it imports, directly or indirectly

    @property
    def name(self) -> str:
        return self.path.stem

    def compute_local_digests(self) -> list[str]:
        digests = []
        for name, source in sorted(self.local_files.items()):
            if name.endswith(".py"):
                with contextlib.suppress(SyntaxError, ValueError):  # a package may hold a file that is never imported
                    digests.append(compute_digest(name, compute_code_digest(source)))
        return digests


def get_package_names(module_names: Iterable[str]) -> set[str]:
    return {name.partition(".")[0] for name in module_names}


def is_legacy_fork(imports: set[str]) -> bool:
    """Whether `common` means dacrl.common, as in the scripts of format 1."""
    return "common.Envs" in imports or ("common" in imports and "dacrl" not in get_package_names(imports))


def load_script(name: str) -> Script:
    path = Path(name) if Path(name).is_file() else ROOT / "algorithms" / f"{name.removesuffix('.py')}.py"
    if not path.is_file():
        known_names = ", ".join(sorted(file.stem for file in (ROOT / "algorithms").glob("[!_]*.py")))
        raise UserError(f"there is no script {name}. Give a file's path, or one of: {known_names}.")
    source, info = read_script(path)
    imports = set(find_imports(source, None))
    excluded = {"common"} if is_legacy_fork(imports) else set()
    return Script(path, source, info, imports, read_local_modules(path.resolve().parent, imports, excluded))


def read_package(parent: Path, name: str, pattern: str = "*") -> Files:
    files = {}
    for path in sorted((parent / name).rglob(pattern)):
        relative_path = path.relative_to(parent)
        is_ignored = any(part.startswith(".") or part == "__pycache__" for part in relative_path.parts)
        if path.is_file() and not is_ignored:
            files[relative_path.as_posix()] = path.read_bytes()
    return files


def read_module(directory: Path, name: str) -> Files:
    """The files of this top-level module or package, if `import name` would find it in `directory`."""
    if (directory / name / "__init__.py").is_file():
        return read_package(directory, name)
    if (directory / f"{name}.py").is_file():
        return {f"{name}.py": (directory / f"{name}.py").read_bytes()}
    if (directory / name).is_dir():  # a namespace package, unless a regular one is installed, as for wandb/
        spec = importlib.util.find_spec(name)
        if not (spec and spec.origin):
            return read_package(directory, name, "*.py")
    return {}


def read_local_modules(directory: Path, module_names: Iterable[str], excluded: set[str]) -> Files:
    """Those of the modules that are in `directory`, and the modules there that they import."""
    files: Files = {}
    pending, visited = get_package_names(module_names), {"dacrl", *excluded}
    while pending := pending - visited:
        name = min(pending)
        visited.add(name)
        for relative_path, source in read_module(directory, name).items():
            files[relative_path] = source
            if relative_path.endswith(".py"):
                with contextlib.suppress(SyntaxError, ValueError):  # the run reports it, if it imports the file
                    pending |= get_package_names(find_imports(source, None))
    return files


def create_snapshot(script: Script, task_modules: set[str]) -> tuple[str, Files]:
    """The script's path and all of the snapshot's files, relative to the sweep's output directory."""
    package_files = {"__init__.py": Path(dacrl.__file__).read_bytes()} | read_package(ROOT, "common")
    for name in ["algorithms", "benchmarks"]:
        if any(module.startswith(f"dacrl.{name}") for module in script.imports):
            package_files |= read_package(ROOT, name)

    script_files = {f"{script.name}.py": script.source} | script.local_files
    script_directory = script.path.resolve().parent
    if script_directory != Path.cwd():  # a run imports the environment's module from the working directory first
        script_files |= read_local_modules(script_directory, task_modules, set())
    if is_legacy_fork(script.imports):  # this file makes `common` another name for dacrl.common
        script_files["common/__init__.py"] = package_files["common/__init__.py"]

    root = f".code/{compute_digest(package_files)}"
    directory = f"{root}/{compute_digest(script_files)}"
    files = {f"{root}/dacrl/{name}": data for name, data in package_files.items()}
    files |= {f"{directory}/{name}": data for name, data in script_files.items()}
    return f"{directory}/{script.name}.py", files


def write_snapshot(output_directory: Path, files: Files) -> None:
    """Needs no lock: a path determines its contents, and each write is atomic."""
    for name, data in files.items():
        path = output_directory / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, data)
