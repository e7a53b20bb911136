"""Static inspection of a script, which is never executed: its code digest, its flags and their defaults."""

import ast
import contextlib
import functools
import json
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

from dacrl.benchmarks.experiments.suites import Task
from dacrl.common.config import RunArgs, RunConfig, Settings, serialize_args
from dacrl.common.errors import UserError
from dacrl.common.provenance import compute_code_digest

# Runs that differ only in these fields are the same method.
NON_IDENTITY_FIELDS = {"seed", "run_dir", "resume", "checkpoint_frequency", "track", "compile", "device"}
TASK_FIELDS = {*Task._fields, "transfer_step", "total_timesteps"}


class ScriptInfo(NamedTuple):
    code: str  # the digest of this file, before canonical_digests.get_canonical_digest
    flags: frozenset[str]
    defaults: Settings  # those that are plain literals

    def find_changes(self, task: Task, settings: Settings) -> Settings:
        """The settings that differ from the script's defaults, or on the paper's tasks from the paper's settings."""
        defaults, ignored = self.defaults | task.settings, NON_IDENTITY_FIELDS | TASK_FIELDS
        if settings.get("anneal_lr"):  # a short run is then not a prefix of a long one
            ignored -= {"total_timesteps"}
        return {name: x for name, x in sorted(settings.items()) if name not in ignored and x != defaults.get(name, ...)}


@functools.cache
def parse_script(source: bytes) -> ScriptInfo:
    classes = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef) and node.name == "Args"]
    statements = [statement for node in classes for statement in node.body if isinstance(statement, ast.AnnAssign)]
    declared = {ast.unparse(statement.target): statement.value for statement in statements}
    defaults = {name: x for name, x in serialize_args(RunConfig()).items() if name not in declared}
    for name, value in declared.items():
        with contextlib.suppress(ValueError, TypeError):  # through JSON, like the values in config.json
            defaults[name] = json.loads(json.dumps(ast.literal_eval(value or ast.Pass())))
    inherits_run_args = any("RunArgs" in ast.unparse(base) for node in classes for base in node.bases)
    inherited = [field.name for field in fields(RunArgs)] if inherits_run_args else []
    constants = {ast.unparse(x.target) for x in statements if "ClassVar" in ast.unparse(x.annotation)}
    return ScriptInfo(compute_code_digest(source), frozenset([*declared, *inherited]) - constants, defaults)


def read_script(path: Path) -> tuple[bytes, ScriptInfo]:
    try:
        source = path.read_bytes()
        return source, parse_script(source)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path, or restore the file.") from None
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{path} is not valid Python: {error}. Fix or restore the file.") from None
