"""The results table of `check --output`, as CSV or JSON Lines. It grows row by row and keeps earlier runs' rows."""

import csv
import hashlib
import io
import json
import os
from collections.abc import Callable, Collection, Generator, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from real_or_clone.reporting.words import ResultData, format_span, get_side_name, get_speaker_name
from real_or_clone.tables.csv_files import escape_cell, unescape_cell
from real_or_clone.utils.files import write_if_changed
from real_or_clone.utils.locks import lock_directory

# A `path`, and the fields of `Result.to_dict()` or an `error`.
type Row = dict[str, Any]

# Columns are only ever appended, so that a table of any release has a prefix of them.
COLUMNS = [
    "path", "verdict", "p_clone", "reason", "suspect", "sides", "declares_ai", "declared_by", "signature",
    "seconds", "speech_seconds", "truncated", "error", "sha256", "detector",
    "lean", "warnings", "speakers", "voice_group", "reference_match", "reference_similarity",
    "reference_log_likelihood_ratio", "p_clone_given_prior", "prior", "threshold", "aggregate", "references",
    "location_id",
]  # fmt: skip
RELEASED_COLUMN_COUNTS = (15, len(COLUMNS))
MAX_ITEMS_PER_CELL = 10


class StoredRow(NamedTuple):
    """A serialized row, with the fields that decide whether a later row replaces it."""

    text: str
    path: str
    sha256: str | None
    location_id: str | None
    is_error: bool
    voice_group: int | None


class CsvFormat:
    """One summary row per recording, for spreadsheets."""

    header = ",".join(COLUMNS) + "\r\n"

    def serialize(self, row: ResultData) -> StoredRow:
        provenance = row.get("provenance") or {}
        match = row.get("reference_match") or {}
        speakers = row.get("speakers") or []
        values = {
            **row,
            "declares_ai": provenance.get("declares_ai"),
            "declared_by": provenance.get("by"),
            "signature": provenance.get("signature"),
            "suspect": _join_items(row.get("suspect", [])[:MAX_ITEMS_PER_CELL], format_span),
            "sides": _join_items(row.get("sides", []), lambda side: f"{get_side_name(side)}: {side['verdict']}"),
            "warnings": _join_items(row.get("warnings", []), lambda warning: warning["message"]),
            "speakers": _join_items(speakers, lambda speaker: f"{get_speaker_name(speaker)}: {speaker['verdict']}"),
            "reference_match": match.get("verdict"),
            "reference_similarity": match.get("similarity"),
            "reference_log_likelihood_ratio": match.get("log_likelihood_ratio"),
        }
        cells = ("" if values.get(column) is None else str(escape_cell(values[column])) for column in COLUMNS)
        return self._serialize_cells([_escape_surrogates(cell) for cell in cells])

    def parse(self, content: bytes) -> list[StoredRow]:
        text = content.decode(errors="surrogateescape")
        header, *rows = csv.reader(io.StringIO(text, newline=""))
        if header not in [COLUMNS[:count] for count in RELEASED_COLUMN_COUNTS]:
            raise ValueError("unexpected header")
        # A killed run or a full disk may have cut the last row at any byte, also inside a quoted line break.
        is_terminated = text.endswith("\n") and text.count('"') % 2 == 0
        if rows and not is_terminated and len(rows[-1]) < len(header):
            rows.pop()
        if any(len(cells) != len(header) for cells in rows):
            raise ValueError("unexpected column count")
        return [self._serialize_cells(cells + [""] * (len(COLUMNS) - len(cells))) for cells in rows]

    def _serialize_cells(self, cells: list[str]) -> StoredRow:
        buffer = io.StringIO()
        csv.writer(buffer).writerow(cells)
        values = dict(zip(COLUMNS, cells, strict=True))
        return StoredRow(
            # This raises UnicodeError for a table that was saved in another encoding.
            text=buffer.getvalue().encode().decode(),
            path=unescape_cell(values["path"]),
            sha256=values["sha256"] or None,
            location_id=values["location_id"] or None,
            is_error=bool(values["error"]),
            voice_group=int(values["voice_group"]) if values["voice_group"] else None,
        )


class JsonLinesFormat:
    """The whole result of each recording."""

    header = ""

    def serialize(self, row: ResultData) -> StoredRow:
        return StoredRow(
            text=json.dumps(row) + "\n",
            path=_escape_surrogates(row["path"]),
            sha256=row["sha256"],
            location_id=row.get("location_id"),
            is_error="error" in row,
            voice_group=row.get("voice_group"),
        )

    def parse(self, content: bytes) -> list[StoredRow]:
        *lines, last_line = content.split(b"\n")
        rows = [json.loads(line) for line in lines]
        # A killed run or a full disk may have cut the last row at any byte.
        if not b'{"path": '.startswith(last_line[:9]):
            raise ValueError("unexpected last line")
        with suppress(ValueError):
            rows.append(json.loads(last_line))
        if not all(_is_result_row(row) for row in rows):
            raise ValueError("unexpected keys")
        return [self.serialize(row) for row in rows]


FORMATS: dict[str, CsvFormat | JsonLinesFormat] = {".csv": CsvFormat(), ".jsonl": JsonLinesFormat()}


class ResultsFile:
    """A results table on disk.

    Args:
        path: A `.csv` or `.jsonl` file, which need not exist.

    Attributes:
        cache_directory: The hidden directory beside the table that holds its lock and its result cache.
        kept_row_count: After `record`, the number of rows from earlier runs that remain.

    Raises:
        ValueError: If `path` has another suffix.
        FileExistsError: If `path` holds anything but a results table.
    """

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in FORMATS:
            raise ValueError(f"--output must end in {' or '.join(FORMATS)}, got {path.name}")
        self.path = path
        target = path.resolve() if path.is_symlink() else path
        self.cache_directory = target.with_name(f".{target.name}.journal")
        self.kept_row_count = 0
        self._format = FORMATS[path.suffix.lower()]
        self._read_rows()

    def record(self, rows: Iterable[tuple[str, Row]], settings: Mapping[str, Any]) -> Generator[Row]:
        """Append each row to the table and yield it. At the end, remove the rows that were superseded.

        A result supersedes the earlier rows of its location, and those with the same path and content.
        An error supersedes no result, and lasts only until the next run.

        Args:
            rows: Pairs of a location, from `Entry.resolve_location`, and a row.
            settings: The fields to add to every row.

        Raises:
            FileExistsError: If another run is writing the table.
        """
        with lock_directory(self.cache_directory.parent, self.cache_directory.name):
            earlier_rows = self._read_rows()
            self._write_rows(earlier_rows)
            stored_texts = {row.text for row in earlier_rows}
            earlier_by_path = {row.path: row for row in reversed(earlier_rows) if not row.is_error}
            new_rows: dict[str, StoredRow] = {}
            with self.path.open("a", encoding="utf-8", newline="", buffering=1) as file:
                for location, row in rows:
                    fields = {**row, "sha256": row.get("sha256"), **settings, "location_id": _hash_location(location)}
                    stored_row = self._format.serialize(fields)
                    earlier = earlier_by_path.get(stored_row.path)
                    if earlier and not stored_row.is_error and _get_keys(earlier).isdisjoint(_get_keys(stored_row)):
                        # The same relative path meant another file in an earlier run.
                        stored_row = self._format.serialize(fields | {"path": self._make_relative(location)})
                    if stored_row.text not in stored_texts:
                        file.write(stored_row.text)
                    new_rows[stored_row.text] = stored_row
                    yield row
            new_keys = {key for row in new_rows.values() if not row.is_error for key in _get_keys(row)}
            kept_rows = [row for row in earlier_rows if not row.is_error and new_keys.isdisjoint(_get_keys(row))]
            grouped_rows = sorted(new_rows.values(), key=lambda row: (row.voice_group is None, row.voice_group))
            self._write_rows([*kept_rows, *grouped_rows])
            self.kept_row_count = len(kept_rows)

    def find_free_voice_group(self, locations: Collection[str]) -> int:
        """Return the first group number above those of the rows that new results for `locations` leave in place."""
        location_ids = set(map(_hash_location, locations))
        groups = (row.voice_group for row in self._read_rows() if row.location_id not in location_ids)
        return max((group + 1 for group in groups if group is not None), default=0)

    def _make_relative(self, location: str) -> str:
        directory = self.path.absolute().parent
        has_same_drive = Path(location).anchor == directory.anchor
        return os.path.relpath(location, directory) if has_same_drive else location

    def _read_rows(self) -> list[StoredRow]:
        content = self.path.read_bytes() if self.path.exists() else b""
        try:
            return self._format.parse(content) if content else []
        except (ValueError, csv.Error) as error:
            raise FileExistsError(
                f"{self.path} is not a table as check writes it, and would be overwritten; choose another --output"
            ) from error

    def _write_rows(self, rows: Iterable[StoredRow]) -> None:
        write_if_changed(self.path, (self._format.header + "".join(row.text for row in rows)).encode())


def format_csv(rows: Iterable[ResultData]) -> str:
    """Return rows, each with a `path` and a result or an `error`, as the CSV that `check --output` writes."""
    csv_format = CsvFormat()
    return csv_format.header + "".join(csv_format.serialize(row).text for row in rows)


def _get_keys(row: StoredRow) -> set[str | tuple[str, str | None] | None]:
    """Return the keys under which two rows count as rows of one file."""
    return {row.location_id, (row.path, row.sha256)} - {None}


def _hash_location(location: str) -> str:
    """A table is often passed on, so it identifies an absolute path without revealing it."""
    return hashlib.blake2b(ascii(location).encode(), digest_size=8).hexdigest()


def _is_result_row(row: object) -> bool:
    return isinstance(row, dict) and {"sha256", "detector"} <= row.keys() and isinstance(row.get("path"), str)


def _join_items(items: Iterable[ResultData], format_item: Callable[[ResultData], str]) -> str:
    return "; ".join(map(format_item, items))


def _escape_surrogates(text: str) -> str:
    """A file name that is not UTF-8 is decoded to surrogates, which UTF-8 can't encode."""
    return text.encode(errors="backslashreplace").decode()
