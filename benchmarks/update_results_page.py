"""For maintainers: regenerate the result tables in docs/, and summary.csv, from benchmarks/results/."""

import sys
from dataclasses import dataclass
from pathlib import Path

if ((ROOT := Path(__file__).resolve().parent.parent) / "dacrl").is_dir() and "dacrl" not in sys.modules:
    sys.path.insert(0, str(ROOT))  # in a clone, import from that clone
from dacrl.benchmarks.analysis.result_store import format_summary, read_stored_results
from dacrl.benchmarks.analysis.results_page import TABLE_MODULES, insert_tables
from dacrl.common.config import configure_console, parse_command_line
from dacrl.common.errors import UserError
from dacrl.common.run_directory import translate_write_errors, write_atomically


@dataclass(frozen=True)
class Args:
    """Regenerate the tables of docs/results.md and docs/tabular.md, and summary.csv, from the stored results."""


def update_results_page(root: Path = ROOT) -> None:
    results_directory = root / "benchmarks" / "results"
    runs = read_stored_results(results_directory)
    contents = {}
    for filename in TABLE_MODULES:
        page_path = root / "docs" / filename
        if not page_path.is_file():
            raise UserError(f"{page_path} is missing. Run this command in a clone.")
        contents[page_path] = insert_tables(page_path.read_text("utf-8"), runs, filename).encode()
    contents[results_directory / "summary.csv"] = format_summary(runs)
    for path, data in contents.items():
        is_current = path.is_file() and path.read_bytes() == data
        if not is_current:
            with translate_write_errors(path):
                write_atomically(path, data)
        print(f"{path.relative_to(root)} {'is current' if is_current else 'was updated'}")


if __name__ == "__main__":
    configure_console()
    parse_command_line(Args)
    update_results_page()
