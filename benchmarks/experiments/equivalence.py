"""Adds the working tree's digests to equivalent_digests.json, if its code trains like that of a git revision."""

import io
import json
import runpy
import shutil
import subprocess
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from dacrl.benchmarks.experiments.canonical_digests import COMMON, DIGESTS_PATH
from dacrl.benchmarks.experiments.equivalence_cases import (
    COMMON_CASES,
    COMMON_SCRIPT,
    COMPILED_CASE,
    SCRIPT_CASES,
    TABULAR_CASES,
    Case,
)
from dacrl.benchmarks.experiments.equivalence_runs import Worker, find_difference, read_job_result
from dacrl.benchmarks.experiments.script_source import read_script
from dacrl.common.errors import UserError
from dacrl.common.provenance import compute_code_digest
from dacrl.common.run_directory import translate_write_errors, write_atomically


class Version(NamedTuple):
    """A copy of the code, which an edit during the check cannot affect."""

    worker: Worker  # trains with this version's common/
    scripts: dict[str, Path]
    digests: dict[str, str]  # of each script, and of common/


class Comparison(NamedTuple):
    label: str
    optional: bool
    base_directory: Path
    current_directory: Path


def resolve_commit(root: Path, revision: str) -> str:
    command = ["git", "rev-parse", "--verify", "--short", "--end-of-options", f"{revision}^0"]
    process = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    if process.returncode:
        raise UserError(f"{revision!r} is not a commit of {root}. Check --base.")
    return process.stdout.strip()


def is_training_code(path: str) -> bool:
    return path.endswith(".py") and Path(path).parent.name in ("algorithms", "common", "dacrl")


def export_revision(root: Path, commit: str, directory: Path) -> None:
    data = subprocess.check_output(["git", "archive", "--format=zip", "-0", commit], cwd=root)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        archive.extractall(directory, [name for name in archive.namelist() if is_training_code(name)])


def copy_working_tree(root: Path, directory: Path) -> None:
    for path in root.glob("*/*.py"):
        if is_training_code(str(path)):
            (directory / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, directory / path.parent.name / path.name)


def load_version(directory: Path) -> Version:
    # A script imports the common/ next to its directory. After this move it has none, and gets the worker's.
    script_directory = Path(shutil.move(directory / "algorithms", f"{directory}_scripts"))
    scripts = {path.stem: path for path in sorted(script_directory.glob("[!_]*.py"))}
    digests = {name: read_script(path)[1].code for name, path in scripts.items()}
    provenance_path = directory / "common" / "provenance.py"  # each revision defines the digest that its runs record
    digests[COMMON] = runpy.run_path(str(provenance_path))["COMMON_DIGEST"] if provenance_path.exists() else "2086f25"
    return Version(Worker(directory), scripts, digests)


def get_script_cases(flags: frozenset[str]) -> list[Case]:
    return SCRIPT_CASES + TABULAR_CASES if "option_set" in flags else SCRIPT_CASES


def plan_script_comparisons(name: str, base: Version, current: Version) -> list[Comparison]:
    """Both texts run on the current common/, so that a change there does not affect the result."""
    scripts = base.scripts[name], current.scripts[name]
    shared_flags = read_script(scripts[0])[1].flags & read_script(scripts[1])[1].flags
    comparisons = []
    for case in get_script_cases(shared_flags):
        directories = [current.worker.add_job(script, case, shared_flags) for script in scripts]
        comparisons.append(Comparison(case.name, case.optional, *directories))
    return comparisons


def plan_common_comparisons(base: Version, current: Version) -> list[Comparison]:
    """The base's scripts run on both versions of common/."""
    cases: list[tuple[str, Case]] = []
    for name, script in base.scripts.items():
        cases += [(name, case) for case in get_script_cases(read_script(script)[1].flags)]
    cases += [(COMMON_SCRIPT, case) for case in COMMON_CASES]
    compilers = [version.worker.directory / "common" / "compilation.py" for version in (base, current)]
    if len({compute_code_digest(path.read_bytes()) for path in compilers}) > 1:
        cases.append((COMMON_SCRIPT, COMPILED_CASE))
    comparisons = []
    for name, case in cases:
        script = base.scripts[name]
        directories = [
            version.worker.add_job(script, case, read_script(script)[1].flags) for version in (base, current)
        ]
        comparisons.append(Comparison(f"{name}.py, {case.name}", case.optional, *directories))
    return comparisons


def find_failures(name: str, comparisons: list[Comparison]) -> list[str]:
    failures, compared_count = [], 0
    for comparison in comparisons:
        base_result = read_job_result(comparison.base_directory)
        if comparison.optional and base_result.get("is_rejected"):
            print(f"{name}: skipped [{comparison.label}], which the base refuses with {base_result['error']}")
            continue
        compared_count += 1
        if difference := find_difference(comparison.base_directory, comparison.current_directory):
            failures.append(f"[{comparison.label}] {difference}")
    return failures if compared_count else ["the base refuses every case. Add one to equivalence_cases.py"]


def update_equivalent_digests(root: Path, revision: str) -> bool:
    """Returns whether every digest of the working tree at `root` is now listed."""
    digests_path = root / "benchmarks" / DIGESTS_PATH.name
    groups = json.loads(digests_path.read_bytes())
    commit = resolve_commit(root, revision)
    reasons: dict[str, str] = {}
    failures: dict[str, list[str]] = {}
    plans: dict[str, list[Comparison]] = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        base_directory, current_directory = Path(temporary_directory, "base"), Path(temporary_directory, "current")
        export_revision(root, commit, base_directory)
        copy_working_tree(root, current_directory)
        base, current = load_version(base_directory), load_version(current_directory)
        for name, digest in current.digests.items():
            listed_digests = [entry["digest"] for entry in groups.get(name, [])]
            if digest in listed_digests:
                continue
            if not listed_digests:
                reasons[name] = "the first version"
            elif base.digests.get(name) not in listed_digests:
                failures[name] = [f"commit {commit} has no listed version of it. Pass an earlier revision as --base"]
            elif name == COMMON:
                plans[name] = plan_common_comparisons(base, current)
            else:
                plans[name] = plan_script_comparisons(name, base, current)

        with ThreadPoolExecutor() as executor:
            list(executor.map(Worker.run_jobs, [base.worker, current.worker]))
        for name, comparisons in plans.items():
            if messages := find_failures(name, comparisons):
                failures[name] = messages
            else:
                reasons[name] = f"trains to the same weights as {base.digests[name]}, of commit {commit}"

    for name, digest in current.digests.items():
        status = f"added: {reasons[name]}" if name in reasons else "REFUSED" if name in failures else "already listed"
        print(f"{name} {digest}: {status}", *failures.get(name, []), sep="\n    ")
        if name in reasons:
            groups.setdefault(name, []).append({"digest": digest, "reason": reasons[name]})
    if reasons:
        with translate_write_errors(digests_path):
            write_atomically(digests_path, (json.dumps(groups, indent=2) + "\n").encode())
    return not failures
