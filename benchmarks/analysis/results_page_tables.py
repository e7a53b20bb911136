"""The generated tables of docs/results.md. To add one, list it in `make_tables`, and put its markers on the page.

A table names its tasks and methods, so other stored results do not affect it.
"""

from collections.abc import Iterable, Sequence

from dacrl.benchmarks.analysis.results_page_cells import (
    Measure,
    Row,
    StoredResults,
    compute_reselection_percentage,
    make_column_measure,
    make_mean_row,
    make_ratio_row,
    make_return_measure,
    make_return_row,
    make_seeds_row,
    make_share_measure,
)
from dacrl.benchmarks.analysis.run_loading import AFTER_SWITCH, SUCCESS
from dacrl.benchmarks.analysis.tables import Table, make_iqm_table
from dacrl.benchmarks.experiments.suites import SINGLE, SWITCH_STEP, TOTAL_STEPS, TRANSFER
from dacrl.common.errors import UserError

DAC, PPO_WITH_BONUS = "dac_ppo", "ppo ent_coef=0.01"
FLAT_PPOS = [PPO_WITH_BONUS, "ppo update_epochs=5"]
ALL_PAIRS_METHODS = [DAC, "ahp_ppo", "ppo"]
PAPER_METHODS = [*ALL_PAIRS_METHODS, "ppoc", "oc", "iopg"]
SINGLE_METHODS = [*PAPER_METHODS, "dac_a2c"]
STEPS = {"1M": SWITCH_STEP, "2M": TOTAL_STEPS}
RETURN_1M, RETURN_2M = make_return_measure(SWITCH_STEP), make_return_measure(TOTAL_STEPS)
MEAN_AFTER_SWITCH = make_column_measure(AFTER_SWITCH, TOTAL_STEPS)
ACTION_STD = make_column_measure("charts/action_std", SWITCH_STEP)
MAZE_VARIANT = "ent_coef=0.01 num_envs=8 num_steps=256"
MAZE_TASKS = {
    "DoorKey-5x5": "minigrid:MiniGrid-DoorKey-5x5-v0 +ImgObsWrapper +SuccessOnReward",
    "PointMaze UMaze": "gymnasium_robotics:PointMaze_UMaze-v3 continuing_task=False",
}


def make_task_table(results: StoredResults, caption: str, task_names: Iterable[str], rows: Sequence[Row]) -> Table:
    """A column for each task. The caption gains the number of runs behind a cell."""
    tasks = list(task_names)
    has_totals = any(row.format_total for row in rows)
    lines, run_counts = [["", *tasks] + ["Geometric mean"] * has_totals], set()
    for row in rows:
        values = {task: results.compute_values(task, row.method, row.measure) for task in tasks}
        if not (counts := {len(x) for x in values.values()} - {0}):
            raise UserError(
                f"no run of {row.method} is stored for the table {caption!r}. Store one, or remove the row."
            )
        run_counts |= counts
        line = [f"{row.method} {row.note}".strip()]
        line += [row.format_cell(results, task, x) if len(x) else "" for task, x in values.items()]
        if has_totals:
            line.append(row.format_total(results, tasks) if row.format_total else "")
        lines.append(line)
    count_range = " to ".join(map(str, sorted({min(run_counts), max(run_counts)})))
    return Table(f"{caption}, {count_range} seeds", lines)


def make_suite_iqm_table(results: StoredResults, tasks: Iterable[str], methods: Sequence[str], step: int) -> Table:
    panels = {task: {method: results.get_runs(task, method, step) for method in methods} for task in tasks}
    return Table(f"Interquartile mean at {step / 1e6:g}M, normalized", make_iqm_table("", panels, "", step).rows)


def make_tuned_rows(measure: Measure) -> list[Row]:
    rows = []
    for script in [DAC, "ppo"]:
        method = f"{script} tuned"
        rows.append(make_mean_row(method, measure))
        rows.append(make_ratio_row(method, measure, "÷ default", script))
        rows.append(make_ratio_row(method, measure, "÷ reference", None))
    rows.append(make_ratio_row(f"{DAC} tuned", measure, "÷ ppo tuned", "ppo tuned"))
    rows.append(make_seeds_row(f"{DAC} tuned", make_share_measure(measure.step), "top share, %"))
    return rows


def make_variant_table(results: StoredResults, task: str, columns: dict[str, str], rows: Sequence[Row]) -> Table:
    """One task, with a column for each method. `columns` maps a heading to a method, which replaces each row's."""
    lines = [["", *columns]]
    for row in rows:
        values = [results.compute_values(task, method, row.measure) for method in columns.values()]
        lines.append([row.note, *(row.format_cell(results, task, x) for x in values)])
    return Table(f"{DAC} on {task}", lines)


def make_variant_return_rows() -> list[Row]:
    measures = {"return at 1M": RETURN_1M, "return at 2M": RETURN_2M, "mean after the switch": MEAN_AFTER_SWITCH}
    return [make_mean_row(DAC, measure, note) for note, measure in measures.items()]


def make_deliberation_rows() -> list[Row]:
    rows = make_variant_return_rows()
    for name, step in STEPS.items():
        rows.append(
            make_seeds_row(DAC, make_column_measure("options/duration", step), f"duration at {name}", decimals=1)
        )
        rows.append(make_seeds_row(DAC, make_share_measure(step), f"top share at {name}, %"))
    return [*rows, make_seeds_row(DAC, make_share_measure(TOTAL_STEPS, rank=1), "second share at 2M, %")]


def make_termination_rows() -> list[Row]:
    return [
        make_seeds_row(DAC, make_column_measure("options/beta", TOTAL_STEPS), "β", decimals=2),
        make_seeds_row(DAC, make_column_measure("options/duration", TOTAL_STEPS), "duration", decimals=1),
        make_seeds_row(DAC, Measure(TOTAL_STEPS, compute_reselection_percentage), "reselected, %"),
    ]


def make_success_table(results: StoredResults) -> Table:
    measure = Measure(100_000, lambda run, step: 100 * run.get_window_mean(SUCCESS, step))
    rows = [make_seeds_row(f"{script} {MAZE_VARIANT}", measure, "") for script in [DAC, "ppo"]]
    table = make_task_table(results, "Success rate at 100k, %", MAZE_TASKS.values(), rows)
    script_rows = [[row[0].removesuffix(f" {MAZE_VARIANT}"), *row[1:]] for row in table.rows[1:]]
    return Table(table.caption, [["", *MAZE_TASKS], *script_rows])


def make_tables(results: StoredResults) -> dict[str, Table]:
    """By the name in the page's marker."""
    transfer_methods = [*PAPER_METHODS, *FLAT_PPOS]
    after_switch_rows = [make_mean_row(method, MEAN_AFTER_SWITCH) for method in transfer_methods]
    std_rows = [make_mean_row(method, ACTION_STD, decimals=2) for method in [DAC, "ppo", *FLAT_PPOS]]
    ratio_rows = [make_ratio_row(method, RETURN_2M, "", DAC) for method in ["ppo", PPO_WITH_BONUS]]
    task_tables: dict[str, tuple[str, Iterable[str], list[Row]]] = {
        "single": ("Return at 1M", SINGLE, [make_return_row(x, SWITCH_STEP) for x in SINGLE_METHODS]),
        "swimmer": ("Return at 2M", ["Swimmer"], [make_return_row(x, TOTAL_STEPS) for x in [DAC, "ppo"]]),
        "first-task": ("Return at 1M", TRANSFER, [make_return_row(x, SWITCH_STEP) for x in PAPER_METHODS]),
        "second-task": ("Return at 2M", TRANSFER, [make_return_row(x, TOTAL_STEPS) for x in transfer_methods]),
        "after-switch": ("Mean return after the switch", TRANSFER, after_switch_rows),
        "action-std": ("Action std at 1M", TRANSFER, std_rows),
        "flat-ppo-ratios": (f"Return at 2M relative to {DAC}", TRANSFER, ratio_rows),
        "tuned-single": ("Return at 1M", SINGLE, make_tuned_rows(RETURN_1M)),
        "tuned-transfer": ("Return at 2M", TRANSFER, make_tuned_rows(RETURN_2M)),
        "terminations": ("Options at 2M", TRANSFER, make_termination_rows()),
    }
    tables = {name: make_task_table(results, *definition) for name, definition in task_tables.items()}

    tables["single-iqm"] = make_suite_iqm_table(results, SINGLE, SINGLE_METHODS, SWITCH_STEP)
    tables["transfer-iqm"] = make_suite_iqm_table(results, TRANSFER, ALL_PAIRS_METHODS, TOTAL_STEPS)
    costs = {"η=0": DAC} | {f"η={cost}": f"{DAC} deliberation_cost={cost}" for cost in [0.01, 0.03, 0.1]}
    tables["deliberation"] = make_variant_table(results, "Cheetah", costs, make_deliberation_rows())
    option_counts = {"2 options": f"{DAC} num_options=2", "4 options": DAC, "8 options": f"{DAC} num_options=8"}
    tables["num-options"] = make_variant_table(results, "Walker2", option_counts, make_variant_return_rows())
    tables["mazes"] = make_success_table(results)
    return tables
