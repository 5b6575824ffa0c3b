"""Writes and reads our own CSV files, escaping cells that a spreadsheet would evaluate as formulas."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from real_or_clone.utils.files import write_if_changed

# A leading apostrophe makes a spreadsheet treat such a cell as text.
FORMULA_START = re.compile(r"'*[=+\-@\t\r]")


def escape_cell(cell: object) -> object:
    """Prefix formula-like strings with an apostrophe. Numbers are unchanged, including negative ones."""
    return f"'{cell}" if isinstance(cell, str) and FORMULA_START.match(cell) else cell


def unescape_cell(cell: str) -> str:
    """Remove the apostrophe that `escape_cell` puts before a formula."""
    return cell[1:] if cell.startswith("'") and FORMULA_START.match(cell) else cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a UTF-8 CSV file with escaped cells, unless `path` already has that content."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(header)
    for row in rows:
        writer.writerow(map(escape_cell, row))
    write_if_changed(path, text.getvalue().encode())


def read_csv(path: Path, columns: Sequence[str]) -> list[list[str]]:
    """Return the cells of `columns` for each row of a file that `write_csv` wrote."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = [[row.get(name) for name in columns] for row in csv.DictReader(file)]
    if any(None in row for row in rows):
        raise ValueError(f"{path} needs the columns {', '.join(columns)} in every row")
    return [[unescape_cell(str(cell)) for cell in row] for row in rows]
