"""benchmarks/check_equivalence.py, on a temporary git repository, and the list of digests that the project ships."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support import ROOT, SCRIPTS, edit_file

from dacrl.benchmarks.check_equivalence import Args, check_equivalence
from dacrl.benchmarks.experiments import equivalence
from dacrl.benchmarks.experiments.canonical_digests import COMMON, read_digest_groups
from dacrl.benchmarks.experiments.equivalence_cases import COMMON_CASES, SCRIPT_CASES
from dacrl.benchmarks.experiments.script_source import NON_IDENTITY_FIELDS, read_script
from dacrl.common.errors import UserError
from dacrl.common.provenance import COMMON_DIGEST, compute_code_digest

DIGESTS = Path("benchmarks/equivalent_digests.json")
# It takes only Discrete actions, has few flags and keeps its weights in a plain tensor.
TABULAR_SCRIPT = """
from dataclasses import dataclass
import torch
from dacrl.common import Envs, Run, RunArgs, UserError, parse

@dataclass(frozen=True)
class Args(RunArgs):
    env_id: str = "FourRooms-v0"
    total_timesteps: int = 1000
    step_size: float = 1 / 4

args = parse(Args, __file__)
torch.manual_seed(0)
envs = Envs(args)
if not envs.discrete:
    raise UserError("it needs Discrete actions.")
table = torch.zeros(envs.obs_size, envs.action_size)
with Run(__file__, args, envs, table=table) as run:
    for _ in run:
        state, action = envs.raw_obs.argmax(), torch.randint(envs.action_size, (1,))
        table[state, action] += args.step_size * (envs.step(action)[0] - table[state, action])
"""


def get_digest(name):
    return compute_code_digest(Path(f"algorithms/{name}.py").read_bytes())


def read_groups():
    return {name: [entry["digest"] for entry in group] for name, group in json.loads(DIGESTS.read_bytes()).items()}


def create_repository(scripts):
    """Commits common/ and these scripts in the working directory, with each of their digests listed."""
    for name in ["common", "dacrl", "algorithms", "benchmarks"]:
        Path(name).mkdir()
    for path in [*ROOT.glob("common/*.py"), ROOT / "dacrl" / "__init__.py"]:
        shutil.copyfile(path, path.relative_to(ROOT))
    for name, text in scripts.items():
        Path(f"algorithms/{name}.py").write_text(text, "utf-8")
    digests = {COMMON: COMMON_DIGEST} | {name: get_digest(name) for name in scripts}
    DIGESTS.write_text(json.dumps({name: [{"digest": digest, "reason": "base"}] for name, digest in digests.items()}))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in [["init"], ["add", "."], ["commit", "--no-verify", "-m", "Base"]]:
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    return read_groups()


def read_shipped_script(name):
    return (ROOT / "algorithms" / f"{name}.py").read_text("utf-8")


@pytest.mark.slow
def test_only_equivalent_scripts_are_added(capsys):
    scripts = dict.fromkeys(["renamed", "coefficient"], read_shipped_script("ppo"))
    scripts |= dict.fromkeys(["tabular", "default", "crash", "unchanged"], TABULAR_SCRIPT)
    expected = create_repository(scripts)
    edit_file("algorithms/renamed.py", "log_ratio", "log_quotient")
    edit_file("algorithms/renamed.py", "(ratio * advantage,", "(advantage / (-log_quotient).exp(),")  # other rounding
    edit_file("algorithms/coefficient.py", "0.5 * F.mse_loss", "0.55 * F.mse_loss")
    edit_file("algorithms/tabular.py", "state", "cell")
    edit_file("algorithms/default.py", "= 1000", "= 2000")  # every case overrides this default
    edit_file("algorithms/crash.py", "args.step_size", "args.alpha")
    Path("algorithms/new.py").write_text("x = 1")

    with pytest.raises(UserError, match="the refused digests were not added"):
        check_equivalence(Args(), Path.cwd())

    for name in ["renamed", "tabular", "new"]:
        expected[name] = [*expected.get(name, []), get_digest(name)]
    assert read_groups() == expected
    output = capsys.readouterr().out
    assert f"coefficient {get_digest('coefficient')}: REFUSED\n    [Box actions] agent." in output
    assert "one environment] the default of --total-timesteps changed from 1000 to 2000" in output
    assert "one environment] the working tree failed with AttributeError" in output
    assert "tabular: skipped [Box actions], which the base refuses" in output


@pytest.mark.slow
def test_changed_clip_in_common_is_refused(monkeypatch, capsys):
    """The case with raw observations passes, because the clip does not apply to it."""
    monkeypatch.setattr(equivalence, "SCRIPT_CASES", [SCRIPT_CASES[0], SCRIPT_CASES[-1]])
    monkeypatch.setattr(equivalence, "COMMON_CASES", [case for case in COMMON_CASES if case.parent])
    expected = create_repository({"dac_ppo": read_shipped_script("dac_ppo")})
    edit_file("common/normalization.py", "-10.0", "-9.0")

    with pytest.raises(UserError, match="the refused digests were not added"):
        check_equivalence(Args(), Path.cwd())

    assert read_groups() == expected
    failed_cases = re.findall(r"\[dac_ppo.py, (.*)\] agent\.\S+ differs by up to", capsys.readouterr().out)
    assert failed_cases == ["Box actions", "--init-from"]


def test_unlisted_base_and_unknown_revision_are_refused(capsys):
    create_repository({"tabular": TABULAR_SCRIPT})
    edit_file(DIGESTS, get_digest("tabular"), "00000000")
    expected = read_groups()
    with pytest.raises(UserError, match="were not added"):
        check_equivalence(Args(), Path.cwd())
    assert "has no listed version of it. Pass an earlier revision as --base" in capsys.readouterr().out
    assert read_groups() == expected
    with pytest.raises(UserError, match="'nonexistent' is not a commit"):
        check_equivalence(Args("nonexistent"), Path.cwd())


@pytest.mark.parametrize("name", SCRIPTS)
def test_cases_vary_every_flag(name):
    """A flag that keeps its default in every case could hide a change. Add it to equivalence_cases.py."""
    script = read_script(ROOT / "algorithms" / f"{name}.py")[1]
    settings = [item for case in SCRIPT_CASES for item in case.settings.items()]
    varied_flags = {flag for flag, value in settings if value != script.defaults.get(flag)}
    assert script.flags - varied_flags - NON_IDENTITY_FIELDS <= {"init_from", "env_kwargs", "env_wrappers"}


def test_current_digests_are_listed():
    """After an edit to a script or to common/, run benchmarks/check_equivalence.py. See CONTRIBUTING.md."""
    digests = {path.stem: read_script(path)[1].code for path in ROOT.glob("algorithms/[!_]*.py")}
    digests[COMMON] = COMMON_DIGEST
    assert [name for name, digest in digests.items() if digest not in read_digest_groups().get(name, [])] == []


def test_stored_results_are_in_their_scripts_groups():
    records = [json.loads(path.read_bytes()) for path in (ROOT / "benchmarks" / "results").rglob("*.run.json")]
    assert records
    for record in records:
        assert record["code"] in read_digest_groups()[record["algorithm"]], record["run_id"]
