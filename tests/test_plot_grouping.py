"""Which runs plot.py averages, and how it labels them."""

import json
import re
import shutil
from pathlib import Path

import pytest
from support import run_command
from synthetic_runs import CHEETAH, SCRIPT, get_run_counts, get_tables, make_segment, run_plot, write_run

from dacrl.benchmarks.experiments import canonical_digests
from dacrl.common.provenance import compute_code_digest

EDITED_SCRIPT = SCRIPT + "x = 1"


def test_runs_group_by_script_and_settings():
    write_run(seed=1, activation="relu")
    write_run(seed=2, activation="relu", compile=True, script=f'"""Docstring."""{SCRIPT}# comment', root="runs/a/b")
    write_run(seed=3, activation="relu", gamma=0.9)
    write_run(seed=4, activation="relu", total_timesteps=1_000_000)
    write_run("fork", activation="relu")
    write_run("fork", activation="relu", script=EDITED_SCRIPT)
    actual = [(re.sub(r"@\w{8}", "@", label), count) for label, count in get_run_counts("runs")]
    assert actual == [
        ("fork @", 1),
        ("fork @", 1),
        ("ppo", 2),
        ("ppo gamma=0.9", 1),
        ("ppo total_timesteps=1000000", 1),
    ]


def test_label_keeps_setting_that_other_scripts_lack():
    write_run("ppo")
    write_run("dac_ppo", num_options=2)
    assert get_run_counts("runs") == [("dac_ppo num_options=2", 1), ("ppo", 1)]


def test_settings_with_equal_strings_get_distinct_labels():
    write_run(seed=1, mode=1)
    write_run(seed=2, mode="1")
    [(first, _), (second, _)] = get_run_counts("runs")
    assert first != second


def test_unfinished_and_duplicate_runs_are_reported_and_omitted(capsys):
    first = write_run(level=1)
    unfinished = write_run(seed=2, level=100, reached_step=1_990_000)
    duplicate = write_run(level=100, total_timesteps=1_000_000)
    assert get_tables("runs", first)[0] == [["Hopper", "ppo", "1", "2,000,000", "1.00"]]
    stderr = capsys.readouterr().err
    assert f"unfinished (step 1,990,000 of 2,000,000): {unfinished}" in stderr
    assert f"same method and seed as {first}: {duplicate}" in stderr


def test_step_includes_unfinished_run_that_reached_it_without_storing_it():
    write_run(seed=1, level=1, total_timesteps=1_000_000)
    write_run(seed=2, level=3, total_timesteps=40_000_000, reached_step=1_000_000)
    write_run(seed=3, level=100, reached_step=990_000)
    assert get_tables("runs", "--step", "1e6", "--store")[0][0][1:] == ["ppo", "2", "1,000,000", "2.00 [1.00, 3.00]"]
    assert get_run_counts("results") == [("ppo", 1)]


@pytest.mark.parametrize(
    ("env_id", "change", "expected"),
    [
        ("Hopper-v5", {"dacrl": "edited"}, ["ppo dacrl=2086f25", "ppo dacrl=edited"]),
        ("maze:Maze-v0", {"maze": "edited"}, ["ppo maze=edited", "ppo maze=original"]),
        ("Hopper-v5", {"versions": {"mujoco": "5"}}, ["ppo mujoco=4.2.0", "ppo mujoco=5"]),
        ("maze:Maze-v0", {"versions": {"mujoco": "5"}}, ["ppo mujoco=4.2.0", "ppo mujoco=5"]),
        ("CartPole-v1", {"versions": {"gymnasium": "2"}}, ["ppo gymnasium=1.4.0", "ppo gymnasium=2"]),
        ("dm_control/fish-swim", {"versions": {"dm_control": "2"}}, ["ppo dm_control=1.0.54", "ppo dm_control=2"]),
        ("Hopper-v5", {"versions": {"dm_control": "2", "torch": "3"}}, ["ppo"]),
        ("CartPole-v1", {"versions": {"mujoco": "5"}}, ["ppo"]),
        ("dm_control/fish-swim", {"versions": {"gymnasium": "2"}}, ["ppo"]),
    ],
)
def test_code_and_relevant_library_versions_separate_methods(env_id, change, expected):
    write_run(seed=1, env_id=env_id, segments=[make_segment(maze="original")])
    write_run(seed=2, env_id=env_id, segments=[make_segment(**{"maze": "original"} | change)])
    assert get_run_counts("runs") == [(label, 2 // len(expected)) for label in expected]


def test_equivalent_digests_are_one_method(monkeypatch):
    script_digests = [compute_code_digest(script.encode()) for script in [SCRIPT, EDITED_SCRIPT]]
    groups = {"dacrl": ["2086f25", "renamed"], "ppo": script_digests}
    monkeypatch.setattr(canonical_digests, "read_digest_groups", lambda: groups)
    write_run(seed=1, format_version=1)
    write_run(seed=2, script=EDITED_SCRIPT, segments=[make_segment(), make_segment(500_000, dacrl="renamed")])
    assert get_run_counts("runs") == [("ppo", 2)]


def test_run_with_two_code_versions_is_a_separate_method():
    old, new = make_segment(dacrl="a"), make_segment(dacrl="b")
    for seed, segments in enumerate([[old], [new], [old, new | {"step": 500_000}]]):
        write_run(seed=seed, segments=segments)
    expected = [("ppo dacrl=a", 1), ("ppo dacrl=a then b from step 500000", 1), ("ppo dacrl=b", 1)]
    assert get_run_counts("runs") == expected
    assert get_run_counts("runs", "--step", 500_000) == [("ppo dacrl=a", 2), ("ppo dacrl=b", 1)]


@pytest.mark.parametrize("env_id", ["maze:Maze-v0", "Maze-v0"])
def test_format_1_run_on_user_module_is_labeled_unrecorded(env_id):
    write_run(seed=1, env_id=env_id, format_version=1)
    write_run(seed=2, env_id=env_id, segments=[make_segment(maze="abc")])
    assert get_run_counts("runs") == [("ppo maze=abc", 1), ("ppo maze=unrecorded", 1)]


def test_method_has_one_label_across_tasks_with_different_modules():
    for algorithm in ["ppo", "oc"]:
        write_run(algorithm, env_id="maze:Maze-v0", segments=[make_segment(maze="a")])
        write_run(algorithm, env_id="maze.large:Maze-v1", segments=[make_segment(maze="b")])
        write_run(algorithm, env_id="grid:Grid-v0", segments=[make_segment(grid="c")])
        write_run(algorithm, env_id="CartPole-v1")
    assert [row[0] for row in get_tables("runs")[2]] == ["oc", "ppo"]


def test_label_with_version_is_the_same_on_tasks_that_do_not_use_the_library():
    for env_id in ["Ant-v5", "CartPole-v1"]:
        write_run("ppo", env_id=env_id)
        write_run("oc", env_id=env_id, segments=[make_segment(versions={"mujoco": "5"})])
    assert [row[0] for row in get_tables("runs")[2]] == ["oc mujoco=5", "ppo mujoco=4.2.0"]


@pytest.mark.parametrize("package", ["dacrl", "helper"])
def test_different_algorithm_code_on_two_tasks_is_two_methods(package):
    write_run(env_id="Walker2d-v5", segments=[make_segment(**{package: "a"})])
    write_run(env_id="Hopper-v5", segments=[make_segment(**{package: "b"})])
    assert get_run_counts("runs") == [(f"ppo {package}=a", 1), (f"ppo {package}=b", 1)]


def test_stored_baseline_keeps_plain_label_beside_newer_library():
    run_plot(write_run(root="old"), "--store")
    write_run(segments=[make_segment(versions={"mujoco": "5"})])
    assert get_run_counts("results", "runs") == [("ppo", 1), ("ppo mujoco=5", 1)]


def test_annealed_runs_group_by_schedule_followed():
    short, long = make_segment(total=1_000_000), make_segment(total=2_000_000)
    annealed = {"anneal_lr": True, "total_timesteps": 1_000_000}
    write_run(seed=1, **annealed)
    write_run(seed=2, anneal_lr=True)
    write_run(seed=3, anneal_lr=True, segments=[short, long | {"step": 1_000_000}])  # extended
    write_run(seed=4, segments=[long], **annealed)  # shortened to its checkpoint's step
    write_run(seed=5, segments=[long, short | {"step": 500_000}], **annealed)  # shortened, and trained further
    mistyped = make_segment(1_000_000, 40_000_000, dacrl="edited")  # stopped before its first update
    write_run(seed=6, anneal_lr=True, total_timesteps=40_000_000, reached_step=1_000_000, segments=[short, mistyped])
    assert get_run_counts("runs") == [
        ("ppo total_timesteps=1000000", 2),
        ("ppo total_timesteps=1000000 then 2000000 from step 1000000", 1),
        ("ppo total_timesteps=2000000", 1),
        ("ppo total_timesteps=2000000 stopped_at=1000000", 1),
        ("ppo total_timesteps=2000000 then 1000000 from step 500000", 1),
    ]


def test_extended_run_without_annealing_is_an_ordinary_seed():
    write_run(seed=1)
    write_run(seed=2, segments=[make_segment(total=1_000_000), make_segment(1_000_000)])
    assert get_run_counts("runs") == [("ppo", 2)]


def write_child(seed, format_version, env_id="Hopper-v5", parent_env_id=None, **parent_settings):
    directory = write_run("oc", seed, root="parents", env_id=parent_env_id or env_id, **parent_settings)
    config = json.loads((directory / "config.json").read_text())
    code = compute_code_digest((directory / "script.py").read_bytes())
    parent = {"config": config, "code": code, "step": config["args"]["total_timesteps"]}
    write_run(seed=seed, env_id=env_id, init_from=str(directory), parent=parent, format_version=format_version)


@pytest.mark.parametrize("format_version", [1, 2])
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"gamma": 0.9}, ["parent.gamma=0.99", "parent.gamma=0.9"]),
        ({"total_timesteps": 10_000}, ["parent.step=2000000", "parent.step=10000"]),
        ({"parent_env_id": "Hopper-v4"}, ["parent.task=Hopper-v5", "parent.task=Hopper-v4"]),
        ({"segments": [make_segment(dacrl="x")]}, ["parent.dacrl=2086f25", "parent.dacrl=x"]),
        (
            {"script": EDITED_SCRIPT},
            [f"parent.code={compute_code_digest(x.encode())}" for x in [SCRIPT, EDITED_SCRIPT]],
        ),
    ],
)
def test_init_from_groups_by_parents_method_task_and_step(format_version, change, expected):
    write_child(1, format_version)
    write_child(2, 2)
    assert get_run_counts("runs") == [("ppo init_from=oc", 2)]
    write_child(3, format_version, **change)
    assert dict(get_run_counts("runs")) == {f"ppo {expected[0]}": 2, f"ppo {expected[1]}": 1}


def test_children_of_each_tasks_own_parent_are_one_method():
    for env_id in ["Hopper-v5", "Walker2d-v5"]:
        write_child(1, 2, env_id)
    assert get_tables("runs")[1] == [["ppo init_from=oc", "0.00"]]


def test_format_1_parent_is_found_from_another_working_directory(monkeypatch):
    for seed in [1, 2]:
        write_child(seed, 1)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert get_run_counts("../runs") == [("ppo init_from=oc", 2)]
    shutil.rmtree("../parents")
    assert [count for _, count in get_run_counts("../runs")] == [1, 1]


def test_trained_children_of_their_own_seeds_parent_are_one_method():
    flags = ["--env-id", "CartPole-v1", "--total-timesteps", 40, "--num-envs", 2]
    for seed in [1, 2]:
        run_command("a2c", *flags, "--seed", seed, "--run-dir", f"parents/{seed}")
        run_command("a2c", *flags, "--seed", seed, "--run-dir", f"runs/{seed}", "--init-from", f"parents/{seed}")
    shutil.rmtree("parents")
    assert get_run_counts("runs") == [("a2c init_from=a2c num_envs=2", 2)]


def test_environment_id_is_not_the_paper_task_of_the_same_name():
    pair = CHEETAH | {"env_id": "dm_control/cartpole-balance", "transfer_env_id": "dm_control/cartpole-balance_sparse"}
    write_run(level=1, **pair)
    write_run(level=2, env_id="CartPole")
    for argv in [["runs", "--store"], ["results"], ["runs", "--tasks", "CartPole"]]:
        actual = [(row[0], row[4]) for [row] in get_tables(*argv)]
        assert actual == [("CartPole", "1.00"), ("CartPole (environment id)", "2.00")]


def test_env_kwargs_and_wrappers_with_equal_strings_separate_tasks():
    write_run(level=1, env_id="Lake-v1")
    write_run(level=2, env_id="Lake-v1", env_wrappers=["a:Scale"])
    write_run(level=3, env_id="Lake-v1", env_wrappers=["b:Scale"])
    write_run(level=4, env_id="Lake-v1", env_kwargs={"size": "4"})
    write_run(level=5, env_id="Lake-v1", env_kwargs={"size": 4})
    write_run(level=6, env_id="Lake-v1", env_kwargs={"size": 8})
    write_run(level=7, env_id="Other-v1")
    suffixes = ["", " +a:Scale", " +b:Scale", ' {"size": "4"}', ' {"size": 4}', " size=8"]
    expected = {f"Lake-v1{suffix}": ("ppo", f"{level}.00") for level, suffix in enumerate(suffixes, 1)}
    for argv in [["runs", "--store"], ["results"]]:
        assert {row[0]: (row[1], row[4]) for row in get_tables(*argv, "--tasks", "Lake-v1")[0]} == expected
