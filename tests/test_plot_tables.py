"""The numbers in plot.py's tables."""

import itertools
import statistics

import numpy as np
import pytest
from support import ROOT
from synthetic_runs import CHEETAH, FISH, get_tables, read_tables, run_plot, write_run

from dacrl.benchmarks.analysis.statistics import bootstrap_estimate, compute_iqm, compute_mean

IQM_CAPTION = "single: interquartile mean of normalized returns over 2 tasks at step {:,}"


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        ([], ["2,000,000", "391", "302"]),  # episodes 191-200, and 102-200
        (["--window", 0.01], ["2,000,000", "399", "302"]),  # 199-200
        (["--window", 1], ["2,000,000", "302", "302"]),  # only the second task
        (["--step", 1_000_000], ["1,000,000", "196", "n/a"]),  # 96-100
        (["--step", 1_010_000], ["1,010,000", "n/a", "n/a"]),  # episode 101 still belongs to the first task
        (["--step", 1_035_000], ["1,035,000", "205", "205"]),  # 102-103
    ],
)
def test_final_return_is_mean_over_window_of_current_task(argv, expected):
    [[row]] = get_tables(write_run(slope=2, **CHEETAH), *argv)
    assert row[3:] == expected


def test_stored_result_uses_its_points_in_the_window():
    run_plot(write_run(slope=2, **CHEETAH), "--store")
    assert get_tables("results")[0][0][4] == "373"  # the points at 1.92M to 2M are 365, 369, 373, 377 and 381
    assert get_tables("results", "--step", 1_050_000)[0][0][4:] == ["205", "206"]  # 204 at 1.02M, 206 at 1.04M


def test_stored_result_is_not_interpolated_in_any_column():
    run_plot(write_run(slope=2, **CHEETAH), "--store")
    columns = ["--columns", "charts/action_std"]
    assert get_tables("results", "--step", 1_010_000, *columns)[0][0][4:] == ["n/a"] * 3
    assert get_tables("results", "--step", 1_039_000, *columns)[0][0][4:] == ["204", "204", "0.10"]


@pytest.mark.parametrize(("last_episode_step", "expected"), [(1_900_000, "n/a"), (1_910_000, "7.00")])
def test_final_return_needs_an_episode_in_the_window(last_episode_step, expected):
    write_run(level=7, last_episode_step=last_episode_step)
    assert get_tables("runs", "--store")[0][0][4] == expected
    assert get_tables("results")[0][0][4] == expected


def test_table_lists_drawn_metric_at_its_step():
    write_run(level=7)
    [[row]] = get_tables("runs", "--columns", "kl", "episodic_return")
    assert row == ["Hopper", "ppo", "1", "2,000,000", "7.00", "199"]
    assert get_tables("runs", "--columns", "kl", "--step", "1e6")[0][0][3:] == ["1,000,000", "7.00", "99.0"]
    assert get_tables("runs", "--columns", "kl", "--step", 25_000)[0][0][5] == "3.00"  # the row of (20,000, 30,000]


def test_success_rate_is_listed_compared_and_stored():
    write_run("ppo", success=lambda n: n > 197)
    write_run("oc", success=lambda n: n % 2 == 0)
    write_run("a2c")
    means, differences = get_tables("runs", "--store")
    assert [(row[1], row[5]) for row in means] == [("a2c", "n/a"), ("oc", "0.50"), ("ppo", "0.30")]
    assert differences[1][5] == "+0.20"
    assert get_tables("results")[0][1][5] == "0.50"


def test_difference_is_taken_at_last_common_step():
    write_run("ppo", slope=1)
    write_run("fork", level=7, slope=1, total_timesteps=1_000_000)
    assert get_tables("runs")[1] == [["Hopper", "fork", "1 and 1", "1,000,000", "+7.00"]]


def test_iqm_pools_tasks_of_methods_that_ran_on_all():
    for task, levels in [(CHEETAH, [0, 100, 200, 900]), (FISH, [300, 400, 700, 1000])]:
        for seed, level in enumerate(levels):
            write_run("fork", seed, level, **task)
            write_run("ppo", seed, 100, **task)
    write_run("oc", **FISH)
    fork, ppo = get_tables("runs")[2]
    assert [cell.split()[0] for cell in fork[:3]] == ["fork", "0.40", "+0.30"]  # the mean of 200, 300, 400 and 700
    assert ppo[:2] == ["ppo", "0.10 [0.10, 0.10]"]


@pytest.mark.parametrize("other_steps", [10_000, 3_000_000])
def test_iqm_is_independent_of_another_methods_length(other_steps):
    for env_id in ["Hopper-v5", "Walker2d-v5"]:
        write_run("ppo", slope=1, env_id=env_id)
        write_run("oc", level=100, env_id=env_id)  # ahead of ppo only in the first half
        write_run("a2c", level=-1000, env_id=env_id, total_timesteps=other_steps)
    run_plot("runs")
    tables = read_tables()
    assert tables[IQM_CAPTION.format(2_000_000)] == [["oc", "0.00", "-1.00"], ["ppo", "1.00", ""]]
    assert tables[IQM_CAPTION.format(other_steps)][0][:2] == ["a2c", "0.00"]


def test_short_runs_leave_iqm_of_shipped_results_unchanged():
    shipped = [ROOT / "benchmarks/results/single" / task for task in ["Hopper", "Walker2d"]]
    expected = get_tables(*shipped, "--scripts", "oc", "ppo")[2]
    for env_id in ["Hopper-v5", "Walker2d-v5"]:
        write_run("a2c", level=20, env_id=env_id, total_timesteps=10_000)
    assert get_tables(*shipped, "runs", "--scripts", "oc", "ppo", "a2c")[2] == expected
    assert expected[0][0] == "oc" and expected[0][2].startswith("-")


def test_bootstrap_interval_matches_full_enumeration():
    scores, baseline = [1.0, 2, 4, 9], [0.0, 3, 5]
    means = [[statistics.fmean(draw) for draw in itertools.product(x, repeat=len(x))] for x in [scores, baseline]]
    expected = [4 - 8 / 3, *np.percentile(np.subtract.outer(*means), [2.5, 97.5])]
    actual = bootstrap_estimate(compute_mean, [np.array(scores)], [np.array(baseline)])
    assert actual == pytest.approx(expected, abs=0.2)
    # Runs are resampled within each task, so variance between tasks does not widen the interval.
    assert bootstrap_estimate(compute_iqm, [np.zeros(4), np.ones(4)]) == (0.5, 0.5, 0.5)
