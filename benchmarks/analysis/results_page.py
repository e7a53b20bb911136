"""Replaces the text between each pair of markers in a page of the docs with its generated table."""

import re
from collections.abc import Sequence

from dacrl.benchmarks.analysis import four_rooms_study, results_page_tables
from dacrl.benchmarks.analysis.results_page_cells import StoredResults
from dacrl.benchmarks.analysis.run_loading import Result
from dacrl.benchmarks.analysis.tables import format_markdown
from dacrl.common.errors import UserError

END_MARKER = "<!--end-->"
TABLE_MODULES = {"results.md": results_page_tables, "tabular.md": four_rooms_study}  # by the page's file name


def insert_tables(page: str, runs: Sequence[Result], filename: str = "results.md") -> str:
    """A table goes between `<!--table:NAME-->` and END_MARKER."""
    module = TABLE_MODULES[filename]
    tables = module.make_tables(StoredResults(runs))
    markers = re.findall(rf"<!--table:(\S+)-->|{END_MARKER}", page)  # an end marker gives ""
    if any(markers[1::2]) or len(markers) % 2 or not all(markers[::2]):
        raise UserError(f"the page's markers do not alternate. Put {END_MARKER} after each <!--table:NAME-->.")
    if unmatched_names := set(markers[::2]) ^ tables.keys():
        raise UserError(f"the table {min(unmatched_names)!r} must be both on the page and in {module.__name__}.")

    def format_block(match: re.Match[str]) -> str:
        return f"<!--table:{match[1]}-->\n{format_markdown(tables[match[1]])}\n{END_MARKER}"

    return re.sub(rf"<!--table:(\S+)-->.*?{END_MARKER}", format_block, page, flags=re.DOTALL)
