"""A table of text cells, with conversions to numbers and choices whose errors name the line."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    import pandas as pd

NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
MISSING_NUMBER = r"(?i)^(|-|#?n/?a|nan|none|null)$"
AMBIGUOUS_THOUSANDS = r"^[-+]?[1-9]\d{0,2},\d{3}$"


class TableError(ValueError):
    """A table is malformed or ambiguous."""


class MissingColumnsError(TableError):
    """A table lacks a required column."""


def normalize_word(text: str) -> str:
    """Remove case, spacing and punctuation, so that `Bona-Fide` equals `bonafide` and `1.0` equals `1`."""
    text = unicodedata.normalize("NFKC", text).casefold()
    if re.fullmatch(r"[-+]?\d+([.,]\d*)?", text):
        return re.sub(r"[.,]0*$", "", text)
    return re.sub(r"[\W_]+", "", text)


@dataclass
class Table:
    """The columns of a file as text, with each row's position in the file."""

    path: Path
    lines: NDArray
    """Each row's line number, from 1."""
    columns: dict[str, pa.StringArray]
    separator: str
    encoding: str = "utf-8"
    sheets: NDArray | None = None
    """Each row's sheet name, if a workbook has rows on several sheets."""
    unread_sheets: tuple[str, ...] = ()
    """The non-empty sheets that lack the required columns."""

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def to_pandas(self) -> pd.DataFrame:
        return pa.table(self.columns).to_pandas()

    def filter_rows(self, mask: ArrayLike) -> Self:
        mask = np.asarray(mask)
        columns = {name: cells.filter(mask) for name, cells in self.columns.items()}
        sheets = None if self.sheets is None else self.sheets[mask]
        return replace(self, lines=self.lines[mask], columns=columns, sheets=sheets)

    def describe_position(self, row_index: int) -> str:
        line = f"line {self.lines[row_index]}"
        return line if self.sheets is None else f"{line} of sheet {self.sheets[row_index]}"

    def create_error(self, row_index: int, message: str) -> TableError:
        return TableError(f"{self.path}, {self.describe_position(row_index)}: {message}")

    def require(self, is_valid: ArrayLike, message: str, column: str | None = None) -> None:
        """Raise `TableError` for the first invalid row, quoting its cell of `column`."""
        invalid = np.flatnonzero(~np.asarray(is_valid))
        if len(invalid):
            prefix = f"{column} {self.columns[column][int(invalid[0])].as_py()[:200]!r} " if column else ""
            suffix = f" ({len(invalid):,} lines are affected)" if len(invalid) > 1 else ""
            raise self.create_error(int(invalid[0]), prefix + message + suffix)

    def parse_choices(self, column: str, mapping: Mapping[str, int] | Mapping[str, str]) -> NDArray:
        """Map each cell through `mapping`, ignoring case and punctuation. Raise `TableError` for any other cell."""
        values = {normalize_word(word): value for word, value in mapping.items()}
        encoded = self.columns[column].dictionary_encode()
        words = [normalize_word(cell) for cell in encoded.dictionary.to_pylist()]
        indices = encoded.indices.to_numpy()
        is_known = np.array([word in values for word in words], bool)
        self.require(is_known[indices], f"is not one of: {', '.join(filter(None, mapping))}", column)
        return np.array([values[word] for word in words])[indices]

    def parse_numbers(self, column: str, *, optional: bool = False) -> NDArray[np.float64]:
        """Parse finite numbers with decimal points or commas. If `optional`, missing values become NaN."""
        try:
            values = self.columns[column].cast(pa.float64()).to_numpy()
        except pa.ArrowInvalid:
            values = self._parse_localized_numbers(column, optional)
        self.require(~np.isinf(values) if optional else np.isfinite(values), "is not a finite number", column)
        return values

    def _parse_localized_numbers(self, column: str, optional: bool) -> NDArray[np.float64]:
        cells = pc.replace_substring(self.columns[column], "\N{MINUS SIGN}", "-")
        has_comma = pc.match_substring(cells, ",")
        if has_comma.true_count:
            # Spreadsheets use the semicolon separator exactly where the comma is the decimal mark.
            is_grouped = self.separator != ";" and pc.match_substring_regex(cells, AMBIGUOUS_THOUSANDS) == has_comma
            if is_grouped or pc.match_substring(cells, ".").true_count:
                message = "is ambiguous; use one decimal mark and no thousands separator"
                self.require(pc.invert(has_comma), message, column)
            cells = pc.replace_substring(cells, ",", ".")
        is_number = pc.match_substring_regex(cells, NUMBER)
        is_valid = pc.or_(is_number, pc.match_substring_regex(cells, MISSING_NUMBER)) if optional else is_number
        self.require(is_valid, "is not a number", column)
        return pc.if_else(is_number, cells, "nan").cast(pa.float64()).to_numpy()

    def join_columns(self, *columns: str) -> pa.StringArray:
        """Return each row's cells of `columns`, joined by tabs."""
        arrays = [self.columns[column] for column in columns]
        return pc.binary_join_element_wise(*arrays, "\t") if len(arrays) > 1 else arrays[0]

    def require_unique(self, *columns: str) -> None:
        """Raise `TableError` for the first row that repeats an earlier row's cells of `columns`."""
        keys = self.join_columns(*columns)
        if len(keys.unique()) < len(keys):
            first_indices = pc.index_in(keys, keys).to_numpy()
            duplicates = np.flatnonzero(first_indices != np.arange(len(keys)))
            index = int(duplicates[0])
            key = " ".join(keys[index].as_py().split())
            position = self.describe_position(first_indices[index])
            raise self.create_error(index, f"duplicate of {key!r} on {position} ({len(duplicates):,} in all)")
