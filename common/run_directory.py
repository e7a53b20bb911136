"""File access for a run directory: locking, atomic writes, config.json and the stored script."""

import contextlib
import errno
import json
import os
import re
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import filelock

from dacrl.common.errors import UserError

FORMAT_VERSION = 2
LEASE_SECONDS = 30.0


@contextlib.contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write to {path}: {error.strerror}. Check the path and the free space.") from None


def write_atomically(path: Path, data: bytes) -> None:
    partial_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial_path.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def acquire_lock(path: Path) -> contextlib.AbstractContextManager[object]:
    """An exclusive lock that a killed process does not keep. Raises filelock.Timeout if a live process holds it."""
    try:
        return filelock.FileLock(path, fallback_to_soft=False).acquire(timeout=0)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    # The file system has no flock. The holder renews a lease, which expires after a crash on any host.
    return filelock.SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS).acquire(timeout=1.5 * LEASE_SECONDS)


def read_config(run_directory: Path) -> dict[str, Any]:
    """config.json, migrated to the current format."""
    path = run_directory / "config.json"
    if not path.is_file():
        raise UserError(f"{run_directory} has no config.json. Name the run directory that training printed.")
    try:
        config: dict[str, Any] = json.loads(path.read_bytes())
        version, _, _, settings = (config[key] for key in ["format_version", "algorithm", "run_id", "args"])
        if version == 1:  # it recorded neither code digests nor the run of --init-from
            segment = {"step": 0, "total_timesteps": settings["total_timesteps"]}
            segment |= {"versions": config.get("versions", {}), "digests": {}}
            config |= {"format_version": 2, "segments": [segment], "parent": None}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is corrupt ({error!r}). Restore it from a backup.") from None
    if config["format_version"] != FORMAT_VERSION:
        raise UserError(
            f"{run_directory} has format {version}. This release reads 1 to {FORMAT_VERSION}. Upgrade dacrl."
        )
    return config


def execute_stored_script(path: Path, module_name: str) -> ModuleType:
    """Not an import, which would leave a __pycache__ in the run directory."""
    if not path.is_file():
        raise UserError(f"{path} is missing. Restore the script that trained this run.")
    # A script of format 1 imports the top-level name `common`, which in the user's project may be another package.
    source = re.sub(rb"(?m)^from common import Envs\b", b"from dacrl.common import Envs", path.read_bytes())
    module = sys.modules[module_name] = ModuleType(module_name)  # dataclasses and tyro look it up there
    module.__file__ = str(path.absolute())
    search_path = [*sys.path]
    try:
        exec(compile(source, module.__file__, "exec"), vars(module))
    finally:
        sys.path[:] = search_path
    return module
