"""plot.py --store: stored results, their variants and summary.csv."""

import json
import shutil
from pathlib import Path

import pytest
from support import ROOT, edit_file, read_csv, replace_checked
from synthetic_runs import CHEETAH, SCRIPT, get_run_counts, get_tables, make_segment, run_plot, write_run

from dacrl.benchmarks.analysis.result_store import format_summary, read_stored_results
from dacrl.benchmarks.experiments import canonical_digests
from dacrl.benchmarks.experiments.suites import Task
from dacrl.benchmarks.experiments.tuned_settings import get_recipe
from dacrl.common.errors import UserError
from dacrl.common.provenance import compute_code_digest

SHIPPED = ROOT / "benchmarks/results"


def test_summary_has_last_20_episodes_and_stored_copy_counts_once():
    for seed in [1, 2]:
        write_run("dac_ppo", seed, level=10 * seed + 0.5, slope=1, **CHEETAH)
    write_run("ppo", level=5, total_timesteps=1_000_000, gamma=0.9)
    expected = get_tables("runs", "--store")
    assert [list(row.values()) for row in read_csv("results/summary.csv")] == [
        ["single", "Hopper", "ppo", "gamma=0.9", "1000000", "1", "5.00", ""],
        ["transfer", "Cheetah", "dac_ppo", "paper", "1000000", "2", "106.00", "5.00"],
        ["transfer", "Cheetah", "dac_ppo", "paper", "2000000", "2", "206.00", "5.00"],
    ]
    assert get_tables("results", "runs") == expected
    [_, [stored_row]] = get_tables("results", "--columns", "charts/action_std")
    [_, [directory_row]] = get_tables("runs", "--columns", "charts/action_std")
    assert stored_row[5:] == directory_row[5:] == ["166 [162, 172]", "0.20 [0.20, 0.20]"]


def test_shipped_summary_is_reproduced_byte_for_byte():
    assert format_summary(read_stored_results(SHIPPED)) == (SHIPPED / "summary.csv").read_bytes()


def test_record_has_documented_fields_and_no_paths():
    parent_directory = write_run("oc", root=Path("parents").resolve(), init_from=str(Path("gone").resolve()))
    parent = {"config": json.loads((parent_directory / "config.json").read_text()), "code": "c0de", "step": 2_000_000}
    write_run(root=Path("runs").resolve(), init_from=str(parent_directory), parent=parent)
    run_plot("runs", "--store")
    [path] = Path("results").rglob("*.json")
    record = json.loads(path.read_text())
    metadata_fields = ["algorithm", "code", "changes", "args", "segments", "parent"]
    assert list(record) == ["format", *metadata_fields, "variant", "run_id", "git_commit", "versions", "curves"]
    assert list(record["parent"]) == metadata_fields
    episode_columns = ["episodic_return", "episodic_length", "last_episode_step"]
    assert list(record["curves"]) == ["global_step", *episode_columns, "charts/action_std"]
    assert (record["format"], record["git_commit"], record["variant"]) == (2, "abc", "init_from=oc")
    assert Path.cwd().name in json.dumps(parent)  # the input has absolute paths
    assert Path.cwd().name not in path.read_text()
    assert get_run_counts("results", "runs") == [("ppo init_from=oc", 1)]


def test_new_seed_joins_format_1_results_without_rewriting_them(monkeypatch):
    Path("results").mkdir()
    originals = sorted(SHIPPED.glob("single/Hopper/ppo-paper-*-[123].run.json"))
    copies = [Path(shutil.copy(path, "results")) for path in originals]
    groups = {"ppo": [json.loads(originals[0].read_text())["code"], compute_code_digest(SCRIPT.encode())]}
    monkeypatch.setattr(canonical_digests, "read_digest_groups", lambda: groups)
    run_plot(write_run(seed=4, total_timesteps=1_000_000), "--store")
    assert get_run_counts("results") == [("ppo", 4)]
    run_plot(write_run(seed=1), "--store")
    assert [(row["variant"], row["runs"]) for row in read_csv("results/summary.csv")] == [
        ("paper", "4"),
        ("paper", "1"),
    ]
    assert [path.read_bytes() for path in copies] == [path.read_bytes() for path in originals]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format":2', '"format":3', "has format 3"),
        ('"env_id"', '"x', "is corrupt"),
        ('"digests"', '"x"', "is corrupt"),
    ],
)
def test_unreadable_record_is_refused(old, new, message):
    run_plot(write_run(), "--store")
    edit_file(next(Path("results").rglob("*.json")), old, new)
    with pytest.raises(UserError, match=message):
        run_plot("results")


def test_stored_seed_is_replaced_only_by_longer_run():
    for level, steps in [(1, 1_000_000), (2, 2_000_000), (3, 2_000_000)]:
        run_plot(write_run(level=level, total_timesteps=steps), "--store")
    assert [(row["runs"], row["mean"]) for row in read_csv("results/summary.csv")] == [("1", "2.00")] * 2
    assert len(list(Path("results").rglob("*.json"))) == 1


EDITED_SCRIPT = replace_checked(SCRIPT, "0.99", "0.9")


@pytest.mark.parametrize(
    ("change", "label", "stored_label"),
    [
        ({"script": EDITED_SCRIPT, "gamma": 0.9}, f"ppo @{compute_code_digest(EDITED_SCRIPT.encode())}", "ppo mine"),
        ({"segments": [make_segment(dacrl="edited")]}, "ppo dacrl=edited", "ppo mine dacrl=edited"),
    ],
    ids=["script", "common"],
)
def test_edited_code_cannot_be_stored_as_the_baseline(change, label, stored_label):
    run_plot(write_run(), "--store")
    edited = write_run(seed=2, **change)
    assert get_run_counts("results", edited) == [("ppo", 1), (label, 1)]
    for argv in [[], ["--variant", "paper"]]:
        with pytest.raises(UserError, match="would both be ppo `paper`"):
            run_plot(edited, "--store", *argv)
    run_plot(edited, "--store", "--variant", "mine")
    assert get_run_counts("results") == [("ppo", 1), (stored_label, 1)]


def test_named_variant_is_one_method_with_different_settings_on_each_task():
    write_run(level=1, gamma=0.9)
    write_run(level=2, gamma=0.9999, env_id="Swimmer-v5")
    run_plot("runs", "--store", "--variant", "tuned")
    means, [iqm_row] = get_tables("results")
    assert [row[:3] for row in means] == [["Hopper", "ppo tuned", "1"], ["Swimmer", "ppo tuned", "1"]]
    assert iqm_row[0] == "ppo tuned"
    swimmer_settings_on_hopper = write_run(seed=2, level=3, gamma=0.9999)
    means = get_tables("results", swimmer_settings_on_hopper)[0]
    assert sorted(row[2:] for row in means) == [["1", "2,000,000", f"{level}.00"] for level in [1, 2, 3]]


def test_tuned_recipe_is_one_method_before_and_after_storing():
    for env_id in ["Hopper-v5", "Swimmer-v5"]:
        settings = get_recipe(Task(env_id), []) | {"env_id": env_id, "total_timesteps": 1_000_000}
        write_run(**settings)
        write_run(level=1, clip_coef=0.1, **settings)
    for argv in [["runs"], ["runs", "--store"], ["results"]]:
        means, _, iqm_rows = get_tables(*argv)
        assert [row[1] for row in means] == ["ppo tuned", "ppo tuned clip_coef=0.1"] * 2
        assert len(iqm_rows) == 2
    longer = write_run(**settings | {"total_timesteps": 2_000_000})
    assert get_run_counts(longer) == [("ppo tuned total_timesteps=2000000", 1)]


def test_variant_for_already_stored_method_is_reported(capsys):
    run_plot(write_run(gamma=0.9), "--store")
    run_plot("runs", "--store", "--variant", "myopic")
    assert "ppo `gamma=0.9` keeps the name" in capsys.readouterr().err


def test_two_script_versions_under_one_variant_keep_two_labels():
    write_run()
    write_run(script=SCRIPT + "x = 1", env_id="Swimmer-v5")
    run_plot("runs", "--store", "--variant", "tuned")
    assert len({label for label, _ in get_run_counts("results")}) == 2
