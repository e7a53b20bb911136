"""Reads and validates a run's CSV files, also after a spreadsheet has saved them in its own dialect."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from dacrl.common.errors import UserError

STEP, ENV_ID = "global_step", "env_id"
FORMAT_HINT = "Restore it, or save it as UTF-8 CSV with the header on line 1 and plain numbers."


def parse_csv(path: Path) -> pd.DataFrame:
    """Every column, with its name stripped of whitespace. The first column is text, so that 2.000 stays visible."""
    try:
        text = path.read_text("utf-8-sig", errors="replace")
        header = text.partition("\n")[0]
        delimiter = csv.Sniffer().sniff(header, ",;\t").delimiter if re.search("[;\t]", header) else ","
        if text.rpartition("\n")[2] and text.rpartition("\n")[2].count(delimiter) < header.count(delimiter):
            raise UserError(f"{path} is truncated: its last line is incomplete. Restore it from a backup.")
        names = next(csv.reader([header], delimiter=delimiter), [])
        table = pd.read_csv(
            io.StringIO(text),
            sep=delimiter,
            decimal="," if delimiter != "," and re.search(r"\d,\d", text) else ".",
            dtype={name: str for name in names if name.strip().lower() == STEP},
            skipinitialspace=True,
            skip_blank_lines=False,  # so that a row's index gives its line number
            low_memory=False,
        )
    except (OSError, ValueError, csv.Error) as error:
        raise UserError(f"cannot read {path}: {str(error).strip()}. {FORMAT_HINT}") from None
    if not isinstance(table.index, pd.RangeIndex):
        raise UserError(f"{path} has more cells in its rows than in its header. {FORMAT_HINT}")
    return table.rename(columns=str.strip)


def convert_column(path: Path, name: str, cells: pd.Series, is_required: bool) -> pd.Series:
    """Finite numbers, except for env_id. Only an optional column may have empty cells."""
    if name == ENV_ID:
        values, is_valid = cells.astype("string").str.strip(), cells.notna()
    else:
        values = pd.to_numeric(cells, errors="coerce")
        is_valid = np.isfinite(values)
    if not is_required:
        is_valid |= cells.isna()
    if name == STEP and values.dtype.kind == "f":  # 2.048 and 2.000 have thousands separators
        is_valid &= ~cells.str.contains(r"\.\d{3}$", na=False)
    if not is_valid.all():
        invalid = cells[~is_valid].astype("string").fillna("")
        raise UserError(f"{path}, line {invalid.index[0] + 2}: {name} cannot be {invalid.iloc[0]!r}. {FORMAT_HINT}")
    return values


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = (), prefix: str = "") -> pd.DataFrame:
    """The named columns and, if `prefix` is given, those that start with it, sorted by step. Letter case is ignored."""
    table = parse_csv(path)
    header = list(table)
    names_by_lowercase = {name.lower(): name for name in [*optional, *required] if name not in header}
    sources: dict[str, str] = {}  # each output column's name in the file
    for source in header:
        if source in required or source in optional or (prefix and source.startswith(prefix)):
            name = source
        elif source.lower() in names_by_lowercase or (prefix and source.lower().startswith(prefix)):
            name = names_by_lowercase.get(source.lower(), source.lower())
        else:
            continue
        if name in sources:
            raise UserError(f"{path} has two columns named {name}. {FORMAT_HINT}")
        sources[name] = source
    for name in required:
        if name not in sources:
            raise UserError(f"{path} has no column {name}: its first line is {','.join(header)[:60]!r}. {FORMAT_HINT}")
    table = table[list(sources.values())].dropna(how="all")
    columns = {name: convert_column(path, name, table[source], name in required) for name, source in sources.items()}
    return pd.DataFrame(columns).sort_values(STEP, kind="stable")
