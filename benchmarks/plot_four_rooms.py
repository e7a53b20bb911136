"""The figure and the table of docs/tabular.md, from stored results of the four-rooms suite."""

import sys
from dataclasses import dataclass
from pathlib import Path

if ((ROOT := Path(__file__).resolve().parent.parent) / "dacrl").is_dir() and "dacrl" not in sys.modules:
    sys.path.insert(0, str(ROOT))  # in a clone, import from that clone
from dacrl.common.config import configure_console, parse_command_line
from dacrl.common.errors import UserError
from dacrl.common.run_directory import translate_write_errors

try:
    import matplotlib as mpl

    from dacrl.benchmarks.analysis import four_rooms_study
    from dacrl.benchmarks.analysis.figures import RC_PARAMS
    from dacrl.benchmarks.analysis.result_store import read_stored_results
    from dacrl.benchmarks.analysis.results_page_cells import StoredResults
    from dacrl.benchmarks.analysis.tables import format_markdown
except ModuleNotFoundError as error:
    configure_console()  # the main guard is not reached
    raise UserError(f"plotting needs {error.name}. Run `pip install matplotlib pandas scipy`.") from None


@dataclass(frozen=True)
class Args:
    """Draw the episode lengths of the four-rooms suite against the exact optimum, and print their table."""

    results: Path = Path(__file__).resolve().parent / "results"  # a directory that plot.py --store has written
    out: Path = Path("runs/plots")  # the output directory for four_rooms_tabular.png


def plot_four_rooms(args: Args) -> None:
    results = StoredResults(read_stored_results(args.results))
    print(format_markdown(four_rooms_study.make_tables(results)["four-rooms"]))
    path = args.out / "four_rooms_tabular.png"
    with translate_write_errors(args.out), mpl.rc_context(RC_PARAMS):
        args.out.mkdir(parents=True, exist_ok=True)
        four_rooms_study.draw_figure(results).savefig(path, dpi=150)
    print(f"Wrote {path}", file=sys.stderr)


if __name__ == "__main__":
    configure_console()
    plot_four_rooms(parse_command_line(Args))
