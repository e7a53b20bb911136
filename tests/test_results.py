"""The shipped results, and the generation of docs/results.md and summary.csv from them."""

import json
import re
import shutil
import statistics
from dataclasses import replace
from pathlib import Path

import pytest
from support import ROOT, edit_file, replace_checked

from dacrl.benchmarks import plot_four_rooms
from dacrl.benchmarks.analysis import four_rooms_study
from dacrl.benchmarks.analysis.result_store import format_summary, read_stored_results
from dacrl.benchmarks.analysis.results_page import insert_tables
from dacrl.benchmarks.analysis.results_page_cells import StoredResults
from dacrl.benchmarks.analysis.results_page_tables import make_tables
from dacrl.benchmarks.experiments.suites import TRANSFER
from dacrl.benchmarks.experiments.tuned_settings import get_tuned_label
from dacrl.benchmarks.update_results_page import update_results_page
from dacrl.common.errors import UserError

RESULTS = ROOT / "benchmarks" / "results"
PAGE, TABULAR_PAGE = ((ROOT / "docs" / name).read_text("utf-8") for name in ["results.md", "tabular.md"])


@pytest.fixture(scope="module")
def runs():
    return read_stored_results(RESULTS)


@pytest.fixture(scope="module")
def tables(runs):
    return make_tables(StoredResults(runs))


def get_cell(table, row_label, column_label):
    [row] = [row for row in table.rows if row[0] == row_label]
    return row[table.rows[0].index(column_label)]


def read_window_means(pattern, column, first_step, last_step):
    """For each seed, from the JSON files alone."""
    means = []
    for path in sorted(RESULTS.glob(f"*/{pattern}-*.run.json")):
        curves = json.loads(path.read_bytes())["curves"]
        points = zip(curves["global_step"], curves[column], strict=True)
        means.append(statistics.mean(value for step, value in points if first_step <= step <= last_step))
    return means


def format_expected_mean(values):
    return f"{statistics.mean(values):,.0f}±{statistics.stdev(values) / len(values) ** 0.5:,.0f}"


def test_results_are_under_five_megabytes():
    assert 0 < sum(path.stat().st_size for path in RESULTS.rglob("*") if path.is_file()) < 5e6


def test_tuned_results_have_the_shipped_recipe(runs):
    assert {get_tuned_label(run.task, run.args, run.changes) for run in runs if run.variant == "tuned"} == {"tuned"}


def test_seeds_are_consecutive(runs):
    results = StoredResults(runs)
    assert results.groups
    for (task, method), group in results.groups.items():
        for step in {run.total_steps for run in group}:
            seeds = [run.args["seed"] for run in results.get_runs(task, method, step)]
            assert seeds == list(range(1, len(seeds) + 1)), (task, method, step)


def test_page_and_summary_are_current(runs):
    """Run benchmarks/update_results_page.py, and check the page's prose against the changed tables."""
    assert insert_tables(PAGE, runs) == PAGE
    assert insert_tables(TABULAR_PAGE, runs, "tabular.md") == TABULAR_PAGE
    assert format_summary(runs).decode().splitlines() == (RESULTS / "summary.csv").read_text("utf-8").splitlines()


def test_returns_are_means_over_the_last_five_percent(tables):
    hopper = read_window_means("Hopper/dac_ppo-paper", "episodic_return", 950_001, 1_000_000)
    assert get_cell(tables["single"], "dac_ppo", "Hopper") == f"{format_expected_mean(hopper)} (1,714±200)"
    fish = read_window_means("Fish/ppo-paper", "episodic_return", 950_001, 1_000_000)
    assert get_cell(tables["first-task"], "ppo", "Fish") == f"{format_expected_mean(fish)} (434±44)"
    walker = read_window_means("Walker2/dac_ppo-num_options=8", "episodic_return", 1_900_001, 2_000_000)
    assert get_cell(tables["num-options"], "return at 2M", "8 options") == format_expected_mean(walker)


def test_ratios_and_geometric_mean(tables):
    def compute_mean(task, method):
        return statistics.mean(read_window_means(f"{task}/{method}", "episodic_return", 1_900_001, 2_000_000))

    ratios = [compute_mean(task, "ppo-tuned") / compute_mean(task, "ppo-paper") for task in TRANSFER]
    expected = ["ppo tuned ÷ default", *(f"{x:.2f}" for x in [*ratios, statistics.geometric_mean(ratios)])]
    assert expected in tables["tuned-transfer"].rows
    actual = get_cell(tables["tuned-transfer"], "ppo tuned ÷ reference", "Fish")
    assert actual == f"{compute_mean('Fish', 'ppo-tuned') / 504:.2f}"  # the reference's dac_ppo


def test_option_statistics_are_listed_by_seed(tables):
    def read_last_values(column):
        return read_window_means("Cheetah/dac_ppo-paper", f"options/{column}", 2_000_000, 2_000_000)

    shares = zip(*(read_last_values(f"share_{option}") for option in range(4)), strict=True)
    expected = "/".join(f"{100 * sorted(x)[-2]:.0f}" for x in shares)
    assert get_cell(tables["deliberation"], "second share at 2M, %", "η=0") == expected
    pairs = zip(read_last_values("beta"), read_last_values("duration"), strict=True)
    expected = "/".join(f"{100 - 100 / (beta * duration):.0f}" for beta, duration in pairs)
    assert get_cell(tables["terminations"], "dac_ppo reselected, %", "Cheetah") == expected


def test_four_rooms_table_and_figure(runs):
    smdp, intra_option = (
        statistics.mean(read_window_means(f"FourRoomsG2-v0/{script}-option_set=hallway", "episodic_length", 0, 50_000))
        for script in ["smdp_q", "intra_option_q"]
    )
    results = StoredResults(runs)
    table = four_rooms_study.make_tables(results)["four-rooms"]
    assert get_cell(table, "G2 hallway", "smdp_q") == f"{smdp:.1f}"
    assert get_cell(table, "G2 hallway", "difference").startswith(f"{intra_option - smdp:+.1f} [")

    axes = four_rooms_study.draw_figure(results).axes[4]
    assert axes.get_title() == "G2, hallway (30 runs)"
    expected = [smdp, intra_option, four_rooms_study.compute_optimal_length("FourRoomsG2-v0", "hallway", 0.1)]
    assert [statistics.mean(line.get_ydata()) for line in axes.lines] == pytest.approx(expected)


def test_four_rooms_figure_needs_the_whole_suite():
    with pytest.raises(UserError, match="no run of smdp_q option_set=primitive on FourRooms-v0 is stored"):
        plot_four_rooms.plot_four_rooms(plot_four_rooms.Args(results=Path()))


def test_other_results_do_not_change_the_tables(runs, tables):
    run = next(run for run in runs if run.title == "Hopper")
    other_task = replace(run, args=run.args | {"env_id": "FourRooms-v0"})
    other_method = replace(run, algorithm="fork", curves={name: 9 * x for name, x in run.curves.items()})
    assert make_tables(StoredResults([*runs, other_task, other_method])) == tables


def test_command_restores_edited_page_and_summary():
    shutil.copytree(RESULTS, "benchmarks/results")
    page, summary = Path("docs/results.md"), Path("benchmarks/results/summary.csv")
    page.parent.mkdir()
    edited_page = re.sub(r"\d±", "0±", PAGE)
    assert edited_page != PAGE
    page.write_text(edited_page, "utf-8")
    Path("docs/tabular.md").write_text(replace_checked(TABULAR_PAGE, "| G1 both", "| G3 both"), "utf-8")
    edit_file(summary, "Hopper", "Jumper")
    update_results_page(Path.cwd())
    assert page.read_text("utf-8") == PAGE
    assert Path("docs/tabular.md").read_text("utf-8") == TABULAR_PAGE
    assert summary.read_text("utf-8") == (RESULTS / "summary.csv").read_text("utf-8")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("<!--end-->", "", "do not alternate"), ("table:swimmer", "table:misspelled", "'misspelled' must be both")],
)
def test_invalid_markers_are_refused(runs, old, new, message):
    with pytest.raises(UserError, match=message):
        insert_tables(replace_checked(PAGE, old, new, 1), runs)
