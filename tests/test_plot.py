"""The plot.py command and its figures."""

import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, SCRIPTS, edit_file, read_csv, run_command
from synthetic_runs import CHEETAH, FISH, get_figures, get_tables, read_tables, run_plot, write_run

from dacrl.benchmarks.analysis.figures import assign_styles
from dacrl.common.errors import UserError

PLOT = ROOT / "benchmarks/plot.py"


def test_curve_is_mean_of_last_20_episodes_with_standard_error_band():
    levels = [0, 3, 12]
    for seed, level in enumerate(levels):
        write_run(seed=seed, level=level, slope=1)
    [axes] = get_figures("runs")["single"].axes
    steps, curve = axes.lines[0].get_data()
    expected = [5 + statistics.mean(range(1, int(step) // 10_000 + 1)[-20:]) for step in steps]
    assert len(steps) == 100
    assert curve == pytest.approx(expected)
    band_top = axes.collections[0].get_paths()[0].vertices[:, 1].max()
    assert band_top == pytest.approx(expected[-1] + statistics.stdev(levels) / 3**0.5)


def test_episodic_length_is_plotted_tabulated_and_stored():
    directory = write_run()
    edit_file(directory / "episodes.csv", "\n2000000,0.0,10000,", "\n2000000,0.0,8000,")
    assert get_tables("runs", "--columns", "episodic_length", "--store")[0][0][-1] == "9800"  # the last 10 episodes
    [axes] = get_figures("results", "--columns", "episodic_length")["single-episodic_length"].axes
    assert list(axes.lines[0].get_ydata()[-2:]) == [10_000, 9900]


def test_curve_restarts_at_marked_task_switch():
    curve, switch_line = get_figures(write_run(slope=2, **CHEETAH))["transfer"].axes[0].lines
    assert curve.get_ydata()[[49, 50, -1]] == pytest.approx([181, 204, 381])  # episodes 81-100, 102 and 181-200
    assert list(switch_line.get_xdata()) == [1_000_000] * 2


def test_step_ends_curves_of_directories_and_stored_results_at_common_steps():
    run_plot(write_run(slope=1, root="old"), "--store")
    write_run(seed=2, level=10, slope=1, total_timesteps=1_500_000)
    steps, curve = get_figures("runs", "results", "--step", 50_000)["single"].axes[0].lines[0].get_data()
    assert (list(steps), list(curve)) == ([20_000, 40_000], [6.5, 7.5])


def test_metric_curves_skip_empty_cells():
    figures = get_figures(write_run(), "--columns", "charts/action_std", "kl")
    assert figures["single-charts_action_std"].axes[0].lines[0].get_ydata()[:2] == pytest.approx([0.0015, 0.0035])
    assert figures["single-kl"].axes[0].lines[0].get_ydata()[:2] == pytest.approx([1, 3])


def test_success_curve_is_rate_over_last_20_episodes():
    write_run(success=lambda n: n > 195)
    [axes] = get_figures("runs", "--columns", "success")["single-success"].axes
    assert axes.lines[0].get_ydata()[-4:] == pytest.approx([0, 0.05, 0.15, 0.25])


def write_evaluations(directory, returns_by_step):
    rows = [f"{step},{value},{2 * value},{value / 100}\n" for step, value in returns_by_step.items()]
    (directory / "eval.csv").write_text("global_step,episodic_return,episodic_length,success\n" + "".join(rows))


def test_evaluations_are_averaged_only_at_checkpoints_that_all_seeds_evaluated():
    write_evaluations(write_run(seed=1), {500_000: 10, 1_000_000: 20, 1_500_000: 30, 2_000_896: 40})
    write_evaluations(write_run(seed=2), {500_100: 30, 1_250_000: 99, 2_000_000: 60})
    columns = ["--columns", "eval/episodic_return", "eval/episodic_length", "eval/success"]
    lines = [axes.lines[0] for axes in get_figures("runs", "--stack", *columns)["single-stacked"].axes]
    assert [list(line.get_xdata()) for line in lines] == [[500_100, 2_000_896]] * 3
    assert [list(line.get_ydata()) for line in lines] == [[20, 50], [40, 100], [0.2, 0.5]]
    [row] = read_tables()["single: mean over runs of the last evaluation"]
    assert row[2:] == ["2", "2,000,000 to 2,000,896", "50.0 [40.0, 60.0]", "100 [80, 120]", "0.50 [0.40, 0.60]"]
    assert get_tables("runs", "--step", "1e6", *columns)[1][0][3:5] == ["500,000 to 500,100", "20.0 [10.0, 30.0]"]
    assert get_tables("runs", "--step", "1e5", *columns)[1][0][3:] == ["n/a"] * 4


def test_stacked_columns_share_their_tasks_x_axis():
    write_run(level=7, env_id="HalfCheetah-v5", total_timesteps=1_000_000)
    edit_file(write_run(level=9) / "metrics.csv", "kl", "other")
    [(name, figure)] = get_figures("runs", "--stack", "--columns", "kl", "episodic_return").items()
    assert name == "single-stacked"
    cells = sorted(figure.axes, key=lambda axes: axes.get_subplotspec().num1)  # row-major order
    assert [axes.get_title() for axes in cells] == ["HalfCheetah (1 run)", "Hopper (1 run)", "", ""]
    assert [[line.get_ydata()[-2] for line in axes.lines] for axes in cells] == [[99], [], [7], [9]]
    assert cells[0].get_xlim() == cells[2].get_xlim() != cells[1].get_xlim() == cells[3].get_xlim()
    assert cells[1].get_xlim() == pytest.approx((0, 2e6), rel=0.06)


def test_second_row_of_stacked_tasks_starts_below_the_first():
    for level, name in enumerate(["HalfCheetah", "Walker2d", "Hopper", "Swimmer"]):
        write_run(level=level, env_id=f"{name}-v5")
    figure = get_figures("runs", "--stack", "--columns", "episodic_return", "kl")["single-stacked"]
    cells = {axes.get_subplotspec().num1: axes.lines[0].get_ydata()[-1] for axes in figure.axes}
    assert cells == dict(enumerate([0, 1, 199, 199, 2, 3, 199, 199]))


def test_panel_title_gives_run_counts():
    for env_id, run_counts in {"HalfCheetah-v5": [1, 1], "Walker2d-v5": [3, 1], "Hopper-v5": [2, 2]}.items():
        for algorithm, run_count in zip(["ppo", "oc"], run_counts, strict=True):
            for seed in range(run_count):
                write_run(algorithm, seed, env_id=env_id)
    titles = [axes.get_title() for axes in get_figures("runs")["single"].axes]
    assert titles == ["HalfCheetah (1 run)", "Walker2d (1 to 3 runs)", "Hopper (2 runs)"]


def test_method_has_same_color_in_every_panel():
    for algorithm, task in [("fork", CHEETAH), ("fork", FISH), ("another_fork", FISH)]:
        write_run(algorithm, **task)
    panels = get_figures("runs")["transfer"].axes
    first, second = ({line.get_label(): line.get_color() for line in axes.lines} for axes in panels)
    assert first["fork"] == second["fork"] != second["another_fork"]


def test_scripts_have_fixed_distinct_colors():
    scripts = {*SCRIPTS, "qac", "ioac", "smdp_q", "intra_option_q"}
    styles = assign_styles([*scripts, *"abcdef"])
    assert len({style["color"] for style in styles.values()}) == len(scripts) + 6
    assert all(assign_styles([script])[script] == styles[script] for script in scripts)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("nowhere", "does not exist"),
        ("runs --columns charts/actionstd", "nearest are: charts/action_std"),
        ("runs --columns eval/success", "evaluate.py RUN --checkpoint all"),
        ("runs --tasks Fish", "no finished run matches Fish.*Hopper"),
        ("runs --scripts oc", "no finished run matches oc.*ppo"),
        ("runs --against oc", "Choose from: 'ppo'"),
        ("runs --variant x", "add --store"),
        ("runs --step 0", "--step is 0"),
        ("runs --window 5", "--window is 5.0"),
        ("runs --window nan", "--window is nan"),
    ],
)
def test_invalid_argument_is_reported(argv, message):
    write_run()
    with pytest.raises(UserError, match=message):
        run_plot(*argv.split())


@pytest.mark.slow
def test_missing_library_is_reported_in_one_line():
    program = f"import runpy, sys; sys.modules['pandas'] = None; runpy.run_path({str(PLOT)!r}, run_name='__main__')"
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert process.returncode == 1
    assert process.stderr == "error: plotting needs pandas. Run `pip install matplotlib pandas scipy`.\n"


@pytest.mark.slow
def test_output_works_in_cp1252():
    write_run("dac_β")
    env = os.environ | {"PYTHONIOENCODING": "cp1252"}
    process = subprocess.run([sys.executable, PLOT, "runs"], env=env, capture_output=True, check=True)
    assert rb"| dac_\u03b2" in process.stdout
    assert "| dac_β" in Path("runs/plots/table.md").read_text("utf-8")


def test_user_text_is_escaped_and_only_output_directories_are_written():
    directory = write_run("=1+1|$\\nope$<b>_%", env_id="../a&b")
    paths_before = {*Path().rglob("*")}
    run_command(PLOT, directory, "--out", "out")
    [[row]] = read_tables().values()
    assert row[:2] == [r"../a\&b", r"=1+1\|\$\\nope\$\<b\>\_%"]
    new_paths = {path.as_posix() for path in {*Path().rglob("*")} - paths_before}
    assert new_paths == {"out", "out/table.md", "out/custom.png", "out/custom.pdf"}
    assert Path("out/custom.pdf").read_bytes().startswith(b"%PDF")
    run_plot(directory, "--format", "latex", "--store")
    expected_cell = r"{=1+1\textbar{}\$\textbackslash{}nope\$\textless{}b\textgreater{}\_\%}"
    assert expected_cell in Path("out/table.tex").read_text()
    assert read_csv("results/summary.csv")[0]["algorithm"].startswith("'=1+1")
