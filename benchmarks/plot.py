"""Figures and tables from run directories and stored results. See docs/plotting.md."""

import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

if ((ROOT := Path(__file__).resolve().parent.parent) / "dacrl").is_dir() and "dacrl" not in sys.modules:
    sys.path.insert(0, str(ROOT))  # in a clone, import from that clone
from dacrl.common.config import check_range, configure_console, parse_command_line
from dacrl.common.errors import UserError
from dacrl.common.run_directory import translate_write_errors

try:
    from dacrl.benchmarks.analysis import figures, run_selection, tables
    from dacrl.benchmarks.analysis.grouping import Panels, group_runs
    from dacrl.benchmarks.analysis.result_store import store_results
    from dacrl.benchmarks.analysis.run_loading import RETURN, WINDOW_FRACTION
    from dacrl.benchmarks.experiments.naming import slugify
except ModuleNotFoundError as error:
    configure_console()  # the main guard is not reached
    raise UserError(f"plotting needs {error.name}. Run `pip install matplotlib pandas scipy`.") from None

TABLE_FORMATS = {"markdown": (tables.format_markdown, "table.md"), "latex": (tables.format_latex, "table.tex")}


@dataclass(frozen=True)
class Args:
    """Draw learning curves and print their tables. Runs are grouped by code and settings."""

    paths: Positional[tuple[Path, ...]]  # run directories, stored results, or directories that contain them
    out: Path = Path("runs/plots")  # the output directory for figures and tables
    columns: tuple[str, ...] = (RETURN,)  # columns of episodes.csv or metrics.csv, or eval/COLUMN of eval.csv
    stack: bool = False  # one figure, with each task's columns stacked vertically
    tasks: tuple[str, ...] = ()  # only these tasks: the paper's names, environment ids, or FIRST,SECOND
    scripts: tuple[str, ...] = ()  # only the runs of these scripts
    step: int | None = None  # end curves and tables at this step, and include unfinished runs that have reached it
    window: float = WINDOW_FRACTION  # the final return covers this last fraction of the steps
    against: str | None = None  # the label of the baseline for differences; by default ppo, or else the first
    format: Literal["markdown", "latex"] = "markdown"  # the format of the tables
    store: bool = False  # also add the finished runs to --results, and write its summary.csv
    variant: str | None = None  # the name to store them under; by default paper, tuned or the changed settings
    results: Path = Path(__file__).resolve().parent / "results"  # the output directory for --store

    def __post_init__(self) -> None:
        if self.variant is not None and not (self.store and self.variant.strip()):
            raise UserError("--variant names the runs that are being stored. Give it a name, and add --store.")
        check_range(self, "step", low=1)
        if not 0 < self.window <= 1:
            raise UserError(f"--window is {self.window}, but must be a fraction above 0 and at most 1.")


def report_missing_returns(suites: dict[str, Panels], window_fraction: float) -> None:
    for panels in suites.values():
        for run in tables.list_runs(panels):
            if math.isnan(run.get_final_return(run.total_steps, window_fraction)):
                cause = "no episode ended" if run.logs else "no episode or stored point is"
                print(f"No final return, as {cause} within --window {window_fraction}: {run.path}", file=sys.stderr)


def save_figures(suites: dict[str, Panels], styles: figures.Styles, args: Args) -> list[str]:
    """Returns the file names."""
    column_groups = [args.columns] if args.stack else [(column,) for column in args.columns]
    filenames = []
    for suite, panels in suites.items():
        for columns in column_groups:
            layers = {column: run_selection.select_runs_with_column(panels, column) for column in columns}
            layers = {column: layer for column, layer in layers.items() if layer}
            if layers:
                suffix = "stacked" if args.stack else columns[0]
                stem = suite if suffix == RETURN else f"{suite}-{slugify(suffix)}"
                figures.save_figure(layers, styles, args.out / stem)
                filenames += [f"{stem}.png", f"{stem}.pdf"]
    return filenames


def plot_results(args: Args) -> None:
    runs = run_selection.load_results(args.paths, args.columns, args.step)
    runs = run_selection.filter_runs(runs, args.tasks, args.scripts)
    for column in args.columns:
        run_selection.check_column(column, runs)
    suites = group_runs([run.truncate(args.step or run.total_steps) for run in runs])
    report_missing_returns(suites, args.window)
    styles = figures.assign_styles(label for panels in suites.values() for panel in panels.values() for label in panel)
    against = args.against or ("ppo" if "ppo" in styles else next(iter(styles)))
    if against not in styles:
        raise UserError(f"--against {against} is not a method's label. Choose from: {', '.join(map(repr, styles))}.")
    if args.store:
        store_results([run for run in runs if run.is_finished], args.results, args.variant)

    format_table, table_filename = TABLE_FORMATS[args.format]
    text = "\n".join(map(format_table, tables.make_tables(suites, args.columns, against, args.window)))
    print(text)
    with translate_write_errors(args.out):
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / table_filename).write_text(text, "utf-8")
        filenames = [table_filename, *save_figures(suites, styles, args)]
    print(f"Wrote {', '.join(filenames)} in {args.out}", file=sys.stderr)


if __name__ == "__main__":
    configure_console()
    plot_results(parse_command_line(Args))
