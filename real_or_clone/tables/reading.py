"""Reads tables with any separator, encoding or header case, below a title or in a workbook.

Parsing is vectorized with Arrow, so a million lines take a fraction of a second.
"""

import csv
import io
import itertools
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from real_or_clone.tables.cells import MissingColumnsError, Table, TableError, normalize_word

MAX_BYTES = 2**30
MAX_LINES_ABOVE_HEADER = 50
# In order of preference: in `c0;2,51` the comma is a decimal mark.
SEPARATORS = "\t;|, "
QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
COLUMNAR_SUFFIXES = (".parquet", ".pq", ".jsonl")
TRUE_WORDS = ("true", "yes", "t", "y", "1")
FALSE_WORDS = ("false", "no", "f", "n", "0")
# The encodings that editors and Excel write. Unrestricted, chardet picks rare ones for short files.
ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "cp1252", "cp1251", "gb18030", "cp932", "cp949"]


class _Header(NamedTuple):
    names: list[str]
    separator: str
    lines_above: int
    headings: Sequence[str] = ()


class _NoRowsError(TableError):
    pass


def read_table(
    path: str | Path,
    required: Sequence[str],
    aliases: Mapping[str, Sequence[str]] | None = None,
    layouts: Mapping[str, str] | None = None,
    flags: Mapping[str, tuple[str, str]] | None = None,
) -> Table:
    """Read a text table, a workbook, or a Parquet or JSON Lines file.

    Args:
        path: The file. A workbook gives the rows of every sheet that has the required columns.
        required: The columns that must be present and have no empty cell.
        aliases: Alternative headings for each column, in order of preference.
        layouts: For files without a header, a pattern for the first line's space-joined cells, and the
            space-joined column names that it implies.
        flags: For a boolean alias such as `is_fake`, the words that TRUE and FALSE stand for.

    Returns:
        The table, with column names in lower case with underscores.

    Raises:
        TableError: If the file is too large, malformed or ambiguous, or lacks a required column.
    """
    path = Path(path)
    aliases = aliases or {}
    flags = flags or {}
    suffix = path.suffix.lower()
    # Parquet is read in batches, and may embed audio.
    if path.stat().st_size > MAX_BYTES and suffix not in (".parquet", ".pq"):
        raise TableError(f"{path} is larger than {MAX_BYTES >> 30} GiB, the limit for a table")
    if suffix in COLUMNAR_SUFFIXES:
        return _read_columnar(path, required, aliases, flags)
    if suffix in WORKBOOK_SUFFIXES:
        sheets = _read_sheets(path)
        encoding = "utf-8"
    else:
        text, encoding = read_text(path)
        sheets = {"": text}
    tables = {}
    unread_sheets = []
    no_rows_error = None
    for sheet, text in sheets.items():
        if header := _find_header(text, set(required), aliases, layouts or {}):
            try:
                tables[sheet] = _expand_flags(_parse_rows(path, text, header, required), header, flags)
            except _NoRowsError as error:
                no_rows_error = error
            except TableError as error:
                raise TableError(f"{error} (sheet {sheet})" if len(sheets) > 1 else error) from None
        elif text.strip():
            unread_sheets.append(sheet)
    if tables:
        return replace(_concatenate_sheets(tables), encoding=encoding, unread_sheets=tuple(unread_sheets))
    if not unread_sheets or no_rows_error:
        raise no_rows_error or TableError(f"{path} is empty")
    first_line = sheets[unread_sheets[0]].lstrip()[:100].partition("\n")[0]
    raise MissingColumnsError(f"{path} needs the columns {', '.join(required)}, but it begins {first_line!r}")


def _read_columnar(
    path: Path, required: Sequence[str], aliases: Mapping[str, Sequence[str]], flags: Mapping[str, tuple[str, str]]
) -> Table:
    from real_or_clone.tables.columnar import read_columns

    columns = read_columns(path)
    names = _normalize_column_names(list(columns), aliases)
    if not set(required) <= set(names):
        raise MissingColumnsError(f"{path} needs the columns {', '.join(required)}, but it has {', '.join(columns)}")
    if len(set(names)) < len(names):
        raise TableError(f"{path}: there are two {max(names, key=names.count)} columns")
    cells = list(columns.values())
    table = Table(path, np.arange(len(cells[0])) + 1, dict(zip(names, cells, strict=True)), "")
    _require_filled(table, required)
    return _expand_flags(table, _Header(names, "", 0, list(columns)), flags)


def _expand_flags(table: Table, header: _Header, flags: Mapping[str, tuple[str, str]]) -> Table:
    words = {normalize_word(heading): values for heading, values in flags.items()}
    for name, heading in zip(header.names, map(normalize_word, header.headings), strict=False):
        if heading in words and normalize_word(name) != heading:
            values = dict.fromkeys(TRUE_WORDS, words[heading][0]) | dict.fromkeys(FALSE_WORDS, words[heading][1])
            encoded = table.columns[name].dictionary_encode()
            expanded = [values.get(normalize_word(cell), cell) for cell in encoded.dictionary.to_pylist()]
            table.columns[name] = pa.array(expanded).take(encoded.indices)
    return table


def _concatenate_sheets(tables: Mapping[str, Table]) -> Table:
    """Concatenate the rows of all sheets. A column that a sheet lacks is empty for its rows."""
    parts = list(tables.values())
    if len(parts) == 1:
        return parts[0]
    columns = {
        name: pa.concat_arrays([part.columns.get(name, pa.repeat("", len(part))) for part in parts])
        for name in dict.fromkeys(name for part in parts for name in part.columns)
    }
    sheets = np.repeat(np.array(list(tables), object), list(map(len, parts)))
    return replace(parts[0], lines=np.concatenate([part.lines for part in parts]), columns=columns, sheets=sheets)


def read_text(path: Path) -> tuple[str, str]:
    """Return the text of a file with LF line endings, and its detected encoding."""
    data = path.read_bytes()
    encoding = chardet.detect(data, max_bytes=MAX_BYTES, include_encodings=ENCODINGS, compat_names=False)["encoding"]
    if encoding is None or "\0" in (text := data.decode(encoding, errors="replace")):
        raise TableError(f"{path} is not a text table; save it as CSV (UTF-8) or .xlsx")
    del data
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text, encoding


def _read_sheets(path: Path) -> dict[str, str]:
    from python_calamine import CalamineError, CalamineWorkbook

    sheets = {}
    try:
        with CalamineWorkbook.from_path(path) as book:
            for name in book.sheet_names:
                rows = book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
                text = io.StringIO()
                csv.writer(text, delimiter="\t", lineterminator="\n").writerows(map(_format_cell, row) for row in rows)
                sheets[name] = text.getvalue()
    except CalamineError as error:
        raise TableError(f"{path} is not a readable workbook: {error}") from None
    return sheets


def _format_cell(cell: object) -> str:
    text = str(cell).replace("\n", " ")
    return text.removesuffix(".0") if isinstance(cell, float) else text


def _find_header(
    text: str, required: set[str], aliases: Mapping[str, Sequence[str]], layouts: Mapping[str, str]
) -> _Header | None:
    """Return the line with the most known column names, or else a first row that matches a layout."""
    known = {*required, *aliases}
    headers: list[_Header] = []
    first_rows: list[_Header] = []
    only_comments_above = True
    for line_index, line in enumerate(text[:100_000].split("\n")[:MAX_LINES_ABOVE_HEADER]):
        is_comment = not line.strip() or line.lstrip('"').startswith(("#", "sep="))
        for separator in SEPARATORS:
            stripped_line = line.strip() if separator == " " else line
            cells = [
                cell.strip() for cell in next(csv.reader([stripped_line], delimiter=separator, skipinitialspace=True))
            ]
            headers.append(_Header(_normalize_column_names(cells, aliases), separator, line_index + 1, cells))
            # Without a header, a title is indistinguishable from a malformed row, which must not be dropped.
            if only_comments_above and not is_comment:
                filled_cells = list(itertools.dropwhile(operator.not_, reversed(cells)))[::-1]
                first_rows += [
                    _Header(names.split(), separator, line_index)
                    for pattern, names in layouts.items()
                    if len(names.split()) == len(filled_cells) and re.fullmatch(pattern, " ".join(filled_cells))
                ]
        only_comments_above &= is_comment
    complete = [header for header in headers + first_rows if required <= set(header.names)]
    return max(complete, key=lambda header: len(known.intersection(header.names)), default=None)


def _normalize_column_names(cells: list[str], aliases: Mapping[str, Sequence[str]]) -> list[str]:
    names = [re.sub(r"\W+", "_", cell.casefold()).strip("_") for cell in cells]
    words = [normalize_word(name) for name in names]
    for name, others in aliases.items():
        word = next((word for word in map(normalize_word, (name, *others)) if word in words), None)
        names = [name if word == other else old for old, other in zip(names, words, strict=True)]
    return names


def _parse_rows(path: Path, text: str, header: _Header, required: Sequence[str]) -> Table:
    split = _split_quoted if '"' in text else _split_plain
    records, lines = split(path, text, header)
    cells = records.values
    offsets = records.offsets.to_numpy()
    if not text.isascii() or any(character in text for character in ' \t"' if character != header.separator):
        cells = pc.utf8_trim_whitespace(cells)
    filled_before = np.zeros(len(cells) + 1, np.int32)
    np.cumsum(pc.binary_length(cells).to_numpy() > 0, out=filled_before[1:])
    is_filled = np.diff(filled_before[offsets]) > 0
    starts = offsets[:-1][is_filled]
    ends = offsets[1:][is_filled]
    if not is_filled.any():
        raise _NoRowsError(f"{path} has a header but no rows")

    table = Table(path, lines[is_filled], {}, header.separator)
    width = len(header.names)
    table.require(
        filled_before[ends] == filled_before[np.minimum(starts + width, ends)],
        f"there are more than {width} cells; put quotes around a value that contains {header.separator!r}",
    )
    for column_index, name in enumerate(header.names):
        if name in table.columns:
            raise TableError(f"{path}, line {header.lines_above}: there are two {name} columns")
        if name not in ("", "-"):
            indices = starts + column_index
            table.columns[name] = cells.take(pa.array(indices, mask=indices >= ends)).fill_null("")
    _require_filled(table, required)
    return table


def _require_filled(table: Table, names: Sequence[str]) -> None:
    for name in names:
        table.require(pc.binary_length(table.columns[name]).to_numpy() > 0, f"{name} is empty")


def _split_plain(path: Path, text: str, header: _Header) -> tuple[pa.ListArray, NDArray]:
    lines = pc.split_pattern(pa.array([text], pa.string()), "\n").values[header.lines_above :]
    if header.separator == " ":
        records = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines))
    else:
        records = pc.split_pattern(lines, header.separator)
    return records, np.arange(len(lines)) + header.lines_above + 1


def _split_quoted(path: Path, text: str, header: _Header) -> tuple[pa.ListArray, NDArray]:
    body = list(io.StringIO(text))[header.lines_above :]
    body = [line.rstrip(" \n") + "\n" for line in body]
    # Speech corpora separate with tabs or pipes and do not escape quotes in transcripts. A CSV reader would
    # merge the rows between two such quotes into one cell.
    if header.separator in "\t|" and all(
        line.count(header.separator) == len(header.names) - 1 for line in body if line.strip()
    ):
        rows = [list(map(_unquote_cell, line.split(header.separator))) for line in body]
        return pa.array(rows, pa.list_(pa.string())), np.arange(len(rows)) + header.lines_above + 1
    reader = csv.reader(body, delimiter=header.separator, skipinitialspace=True, strict=True)
    records = []
    lines = [header.lines_above + 1]
    try:
        for record in reader:
            records.append(record)
            lines.append(header.lines_above + reader.line_num + 1)
    except csv.Error:
        raise TableError(
            f"{path}, line {lines[-1]}: a quote opens a cell but does not close it; "
            'inside a quoted cell, write a quote as ""'
        ) from None
    return pa.array(records, pa.list_(pa.string())), np.array(lines[:-1], int)


def _unquote_cell(cell: str) -> str:
    quoted = QUOTED_CELL.fullmatch(cell.strip())
    return quoted[1].replace('""', '"') if quoted else cell
