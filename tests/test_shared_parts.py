"""The scripts repeat each other deliberately. These tests keep the copies identical, and in one order."""

import ast
import graphlib
import itertools
import shutil
from pathlib import Path

import pytest
from agents import DAC
from support import FLAT, ROOT, SCRIPTS, WITH_OPTIONS, edit_file, write_fork

import dacrl.common

PROJECT_MODULES = ["dacrl", "common", "algorithms", "benchmarks", *SCRIPTS]
A2C = ["a2c", "dac_a2c"]
# For each definition that is specific to an algorithm, the groups of scripts that have their own variant. All other
# scripts that define the name share one more variant.
VARIANTS = {
    "Args": [[name] for name in SCRIPTS],
    "Agent": [["ppo", "a2c"], ["ppo_kl"], ["ahp_ppo"], ["oc"], ["iopg", "ioac"], ["qac"]],
    "master_policy": [["oc"]],
    "act": [FLAT, ["ahp_ppo"]],
    "Rollout": [FLAT, ["ahp_ppo"], ["iopg"]],
    "collect_rollout": [FLAT, ["ahp_ppo"], ["iopg"]],
    "policy": [["ppo_kl"]],
    "MDP": [["ppo_kl"]],
    "MDPBatch": [[*A2C, "qac"], ["ppo_kl"], ["ppoc"]],
    "make_mdp_batch": [["a2c"], ["dac_a2c"], ["dac_ppo"], ["ppo_kl"], ["ppoc"]],
    "evaluate_flat": [["ppo_kl"], ["qac"]],
    "make_flat_batch": [A2C, ["qac"]],
    "make_high_low_batches": [A2C],
    "compute_ppo_loss": [["ppo_kl"], ["ppoc"]],
    "compute_log_occupancy": [["ioac"]],
    "compute_gradients": [[*A2C, "qac"], ["oc"], ["iopg"], ["ioac"]],
    "update": [[name] for name in SCRIPTS],
    "compute_policy_metrics": [FLAT],
    "train": [FLAT, DAC, ["oc"], ["iopg"], ["ioac"]],
}


def read_definitions(path):
    """Each top-level name with its text, decorators and comments included, in order."""
    lines = path.read_text("utf-8").splitlines()
    definitions = {}
    for node in ast.parse("\n".join(lines)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign):
            name = node.targets[0].id if isinstance(node, ast.Assign) else node.name
            start = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
            definitions[name] = "\n".join(lines[start - 1 : node.end_lineno])
    return definitions


def check_shared_definitions(directory):
    scripts = {name: read_definitions(directory / f"{name}.py") for name in SCRIPTS}
    seen, order = {}, graphlib.TopologicalSorter()
    for script, definitions in scripts.items():
        for name, text in definitions.items():
            variant = next((tuple(group) for group in VARIANTS.get(name, []) if script in group), ())
            first, expected = seen.setdefault((name, variant), (script, text))
            assert text == expected, f"{name} differs between {first}.py and {script}.py"
        for earlier, later in itertools.pairwise(definitions):
            order.add(later, earlier)
    order.prepare()  # raises if no one order fits all the scripts


def test_shared_definitions_are_identical_and_in_one_order():
    check_shared_definitions(ROOT / "algorithms")


@pytest.fixture
def script_directory():
    return Path(shutil.copytree(ROOT / "algorithms", "algorithms"))


def test_check_ignores_forks_and_detects_drift_in_shipped_scripts(script_directory):
    """Both files get the same edit, so the fork passes only because it is not a shipped script."""
    write_fork("oc", {"& ~rollout.terminated": ""}, script_directory / "fork.py")
    check_shared_definitions(script_directory)
    (script_directory / "fork.py").replace(script_directory / "oc.py")
    with pytest.raises(AssertionError, match="compute_returns differs"):
        check_shared_definitions(script_directory)


def test_check_detects_reordered_definition(script_directory):
    path = script_directory / "oc.py"
    definition = read_definitions(path)["gather_last_dim"]
    edit_file(path, definition, "")
    edit_file(path, "def train(", f"{definition}\ndef train(")
    with pytest.raises(graphlib.CycleError):
        check_shared_definitions(script_directory)


def test_shared_flags_have_one_type_and_one_order():
    types, order = {}, graphlib.TopologicalSorter()
    for script in SCRIPTS:
        [args] = ast.parse(read_definitions(ROOT / "algorithms" / f"{script}.py")["Args"]).body
        fields = {node.target.id: ast.unparse(node.annotation) for node in args.body if isinstance(node, ast.AnnAssign)}
        assert ("num_options" in fields) == (script in WITH_OPTIONS)
        for name, annotation in fields.items():
            assert types.setdefault(name, annotation) == annotation
        for earlier, later in itertools.pairwise(fields):
            order.add(later, earlier)
    order.prepare()


def find_private_imports(path):
    """Everything that the script imports from this project, except the public names of dacrl.common."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    project_names = {name for name in names if name.split(".")[0] in PROJECT_MODULES}
    return project_names - {f"dacrl.common.{name}" for name in dacrl.common.__all__}


@pytest.mark.parametrize("script", SCRIPTS)
def test_script_imports_only_public_names(script):
    assert find_private_imports(ROOT / "algorithms" / f"{script}.py") == set()


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("from dacrl.common import Envs, logger", "dacrl.common.logger"),
        ("from dacrl.common.envs import Envs", "dacrl.common.envs.Envs"),
        ("import dacrl.benchmarks", "dacrl.benchmarks"),
        ("from ppo import MLP", "ppo.MLP"),
    ],
)
def test_private_import_is_detected(statement, expected):
    assert find_private_imports(write_fork("a2c", {"import math": statement})) == {expected}
