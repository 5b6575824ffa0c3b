"""Reads the user's own data: a manifest, a Hugging Face audio folder, or a directory with `real/` and `clone/`."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from builders.paths import get_relative_name, get_utf8_path, quote_name, resolve_paths
from builders.schema import (
    COLUMNS,
    LABEL_FLAGS,
    LABEL_NAMES,
    LABEL_NUMBERS,
    LABEL_WORDS,
    LABELS,
    REAL,
    UNKNOWN_NAMES,
    validate_rows,
)
from real_or_clone.tables.cells import MissingColumnsError, Table, TableError, normalize_word
from real_or_clone.tables.csv_files import FORMULA_START
from real_or_clone.tables.reading import read_table
from real_or_clone.tables.split_names import SPLIT_FLAGS, SPLIT_WORDS, Location, infer_splits, parse_split_name
from real_or_clone.utils.directories import DirectoryListing, scan_directory

MANIFEST_NAMES = ("manifest.csv", "manifest.tsv", "manifest.xlsx", "manifest.parquet", "manifest.jsonl")
AUDIO_FOLDER_METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
ALIASES = {
    "path": (
        "file_path", "audio_path", "wav_path", "file", "filename", "audio", "audio_file", "wav",
        "audio_filepath", "audio_filename", "wav_filepath", "wav_filename", "wav_file",
    ),
    "label": ("labels", "cm_label", *LABEL_FLAGS, "class", "key", "ground_truth", "true_label", "truth", "gt"),
    "split": ("subset", "partition", *SPLIT_FLAGS),
    "generator": ("attack",),
    "speaker": ("speaker_id", "spk"),
    "lang": ("language",),
    "condition": ("aug",),
    "licence": ("license",),
}  # fmt: skip
# A column with one of these headings is the split if any cell names a split. Other columns need a majority.
LIKELY_SPLIT_HEADINGS = ("set", "fold", "phase", "usage")
CELL_PATTERNS = {"path": r".+\.\w+", "label": f"({'|'.join(LABELS)})", "split": f"({'|'.join(SPLIT_WORDS)})"}
HEADERLESS_LAYOUTS = {
    "(?i)" + " ".join(CELL_PATTERNS[name] for name in names): " ".join(names)
    for columns in (("path", "label"), ("path", "split", "label"))
    for names in permutations(columns)
}
MAX_SPLIT_SPELLINGS = 20
ESCAPED_FORMULA = f"^'({FORMULA_START.pattern})"
NORMALIZED_LABEL_WORDS = {normalize_word(word): label for word, label in LABEL_WORDS.items()}
# Values that differ only in letter case are one group, with the spelling that comes first.
GROUP_COLUMNS = ["source", "generator", "condition", "gender", "accent", "codec"]


def read_user_data(path: str | Path) -> pd.DataFrame:
    """Read a manifest or a directory.

    Args:
        path: A manifest; or a directory that has a manifest, audio folder metadata, or labelled
            subdirectories, in that order of preference.

    Returns:
        Validated rows. `attrs["notes"]` describes what was inferred or left out, with relative paths only.

    Raises:
        ValueError: If a table is invalid, or the directory has no labelled audio.
    """
    path = Path(path).expanduser()
    if manifest := find_manifest(path):
        return read_manifest(manifest)
    listing = scan_directory(path)
    rows = read_audio_folder(listing)
    return _read_labelled_directory(listing) if rows is None else rows


def find_manifest(path: Path) -> Path | None:
    """Return `path` if it is not a directory, and otherwise the manifest in it, if there is one."""
    if not path.is_dir():
        return path
    files = filter(Path.is_file, path.glob("manifest.*", case_sensitive=False))
    return next(iter(_select_by_name(files, MANIFEST_NAMES)), None)


def _select_by_name(paths: Iterable[Path], names: Sequence[str]) -> list[Path]:
    """Return the paths that have one of `names` in any letter case, ordered by name, then by depth."""
    matches = [path for path in paths if path.name.lower() in names]
    return sorted(matches, key=lambda path: (names.index(path.name.lower()), len(path.parts), path.name not in names))


def list_directory_labels(location: Location) -> list[int]:
    """Return the label of each directory in `location` that is named by a label word, outermost first."""
    return [NORMALIZED_LABEL_WORDS[word] for word in map(normalize_word, location) if word in NORMALIZED_LABEL_WORDS]


def read_manifest(path: str | Path, *, require_label: bool = True) -> pd.DataFrame:
    """Read a table with `path` and `label` columns.

    Args:
        path: The table. Its paths are absolute, or relative to it.
        require_label: If false, a table without labels lists real speech.

    Returns:
        Validated rows with absolute paths, and notes in `attrs["notes"]`.

    Raises:
        TableError: If the table is invalid, or none of its files exists.
    """
    required = ["path", "label"] if require_label else ["path"]
    table = read_table(Path(path).expanduser(), required, ALIASES, HEADERLESS_LAYOUTS, LABEL_FLAGS | SPLIT_FLAGS)
    if "vn_path" in table:
        # In the recipe's manifest_vn.csv, `aug` and `seconds` describe the voice note and not its source.
        table.columns["source_path"] = table.columns["path"]
        table.columns["path"] = table.columns.pop("vn_path")
    # `build` and `generate` write manifests with escaped cells.
    table.columns = {
        name: pc.replace_substring_regex(cells, ESCAPED_FORMULA, r"\1") for name, cells in table.columns.items()
    }
    rows = table.to_pandas().drop(columns="unseen", errors="ignore")
    for name in rows.columns.difference([*COLUMNS, "id"]):
        if rows[name].str.lower().isin(["true", "false"]).all():
            rows[name] = rows[name].str.lower() == "true"

    labels = np.full(len(table), REAL)
    notes = []
    if "label" in table:
        labels = table.parse_choices("label", LABELS)
        notes += _check_numeric_labels(table, rows, labels)
    table_name = quote_name(table.path.name)
    if table.encoding.startswith(("cp", "gb")):
        notes.append(
            f"{table_name} is not UTF-8 and was read as {table.encoding}; if names look wrong, save it as CSV (UTF-8)."
        )
    if table.unread_sheets:
        notes.append(f"{table_name}: left out {', '.join(table.unread_sheets)}, for lack of paths and labels.")
    rows["label"] = labels
    rows["split"], split_notes = _read_splits(table)
    if "seconds" in table:
        rows["seconds"] = table.parse_numbers("seconds", optional=True)
        table.require(~(rows["seconds"] < 0), "is negative", "seconds")
    if "lang" in table:
        rows["lang"] = rows["lang"].str.lower()
    for name in rows.columns.intersection(GROUP_COLUMNS):
        rows[name] = rows[name].groupby(rows[name].astype("str").str.lower()).transform("first")
    if "generator" in table:
        placeholders = [
            name
            for name in rows["generator"].unique()
            if name.lower() in UNKNOWN_NAMES or normalize_word(name) in NORMALIZED_LABEL_WORDS
        ]
        rows.loc[rows["generator"].isin(placeholders) & (labels == REAL), "generator"] = ""

    rows["path"], exists = resolve_paths(rows["path"].tolist(), table.path.absolute().parent, table.encoding)
    rows.attrs["notes"] = notes + split_notes + _check_files(table, rows, exists)
    return validate_rows(rows)


def _read_splits(table: Table) -> tuple[np.ndarray, list[str]]:
    """Return the splits from their column; for rows without one, from sheet names or else directory names."""
    column = "split" if "split" in table else _find_split_column(table)
    splits = np.full(len(table), "", object)
    notes = []
    if column:
        cells = table.columns[column].unique().to_pylist()
        spellings = {cell: split for cell in cells if (split := parse_split_name(cell))}
        splits = table.parse_choices(column, SPLIT_WORDS | spellings | {"": ""}).astype(object)
        if column != "split":
            notes.append(f"{quote_name(table.path.name)}: the column {column} is read as the split.")
    if table.sheets is not None and (splits == "").any():
        sheet_splits, sheet_notes = infer_splits([(sheet,) for sheet in table.sheets])
        splits = np.where(splits == "", sheet_splits, splits)
        notes += sheet_notes
    if not column and (splits == "").all():
        locations = _get_distinct_directories(table.columns["path"].to_pylist())
        directory_splits, directory_notes = infer_splits(locations, trust_names=False)
        splits = np.array(directory_splits)
        notes += directory_notes
    return splits, notes


def _find_split_column(table: Table) -> str | None:
    candidates = []
    for name in (name for name in table.columns if name not in COLUMNS):
        counts = pd.Series(table.columns[name], dtype="str").value_counts().drop("", errors="ignore")
        match_count = sum(count for cell, count in counts.head(MAX_SPLIT_SPELLINGS).items() if parse_split_name(cell))
        if match_count > (0 if name in LIKELY_SPLIT_HEADINGS else max(1, counts.sum() / 2)):
            candidates.append(name)
    if len(candidates) > 1:
        raise TableError(f"{table.path}: {' and '.join(candidates)} each look like the split; name one column split")
    return candidates[0] if candidates else None


def _get_distinct_directories(paths: list[str]) -> list[Location]:
    """Return the directory names in each path, without the prefix that all paths share."""
    directories = [path.replace("\\", "/").rpartition("/")[0] for path in paths]
    locations = {directory: tuple(directory.split("/")) for directory in set(directories)}
    prefix_length = len(os.path.commonprefix(list(locations.values())))  # noqa: RUF071 (compares tuples)
    return [locations[directory][prefix_length:] for directory in directories]


def _check_numeric_labels(table: Table, rows: pd.DataFrame, labels: np.ndarray) -> list[str]:
    """Many corpora use 1 for real, so note how numbers are read, and raise if the paths contradict them."""
    if not any(normalize_word(cell) in LABEL_NUMBERS for cell in rows["label"].unique()):
        return []
    locations = _get_distinct_directories(rows["path"].tolist())
    innermost_labels = {location: next(reversed(list_directory_labels(location)), None) for location in set(locations)}
    directory_labels = pd.Series([innermost_labels[location] for location in locations], dtype=float)
    contradicts = directory_labels.notna() & (directory_labels != labels)
    if directory_labels.nunique() == len(LABEL_NAMES) and contradicts.sum() > directory_labels.count() / 2:
        message = "contradicts the file's directory: here 0 is real and 1 is clone; swap them, or write the words"
        table.require(~contradicts, message, "label")
    return [f"{quote_name(table.path.name)}: label 0 is read as real, and 1 as clone."]


def _check_files(table: Table, rows: pd.DataFrame, exists: np.ndarray) -> list[str]:
    if not exists.any():
        raise table.create_error(
            0,
            f"there is no file {rows['path'][0]}, nor any other listed. Paths are relative to the manifest's "
            "directory; for paths from another machine, put the manifest beside the copied directories",
        )
    is_duplicate = rows["path"].duplicated()
    if is_duplicate.any():
        first_labels = rows.groupby("path")["label"].transform("first")
        table.require(first_labels == rows["label"], "was listed above with the other label", "path")
    notes = []
    for problem, mask in (("a missing file", ~exists), ("a file already listed", is_duplicate.to_numpy())):
        if mask.any():
            index = int(mask.argmax())
            name = table.columns["path"][index].as_py().replace("\\", "/").rpartition("/")[2]
            notes.append(
                f"{quote_name(table.path.name)}: {mask.sum():,} of {len(rows):,} rows name {problem}, "
                f"first on {table.describe_position(index)} ({name})."
            )
    return notes


def read_audio_folder(listing: DirectoryListing, *, require_label: bool = True) -> pd.DataFrame | None:
    """Read the metadata tables of a Hugging Face audio folder, which may have one in each split's directory.

    Returns None if no table has the required columns.
    """
    tables: dict[Path, pd.DataFrame] = {}
    for path in _select_by_name(listing.others, AUDIO_FOLDER_METADATA_NAMES):
        if path.parent not in tables:
            with suppress(MissingColumnsError):
                tables[path.parent] = read_manifest(path, require_label=require_label)
    if not tables:
        return None
    splits, notes = infer_splits([_get_location(directory, listing.root) for directory in tables])
    parts = []
    for part, split in zip(tables.values(), splits, strict=True):
        notes += part.attrs["notes"]
        parts.append(part.assign(split=part["split"].replace("", split)))
    rows = pd.concat(parts, ignore_index=True).drop(columns="unseen")
    listed_paths = set(rows["path"])
    unlisted = [path for path in list_audio_files(listing) if get_utf8_path(str(path)) not in listed_paths]
    notes += _describe_omitted(unlisted, "audio files that the metadata does not list", listing.root)
    rows.attrs = {"notes": list(dict.fromkeys(notes))}
    return validate_rows(rows)


def list_audio_files(listing: DirectoryListing) -> list[Path]:
    """Return the paths of all audio files in `listing`."""
    return [directory / name for directory, names in listing.audio.items() for name in sorted(names)]


def _read_labelled_directory(listing: DirectoryListing) -> pd.DataFrame:
    """Read the audio below `real/` and `clone/`, which may be inside or above `train/`, `test/` and so on."""
    clips = []
    unlabelled = []
    for directory, names in listing.audio.items():
        location = _get_location(directory, listing.root)
        labels = set(list_directory_labels(location))
        if len(labels) > 1:
            raise ValueError(f"{directory} is named both real and clone; name a subdirectory, or write a manifest")
        if labels:
            label = labels.pop()
            clips += [
                (get_utf8_path(f"{directory}{os.sep}{name}"), label, "/".join(location)) for name in sorted(names)
            ]
        else:
            unlabelled += [directory / name for name in names]
    if not clips:
        raise ValueError(
            f"{listing.root} has no audio in a real/ or clone/ directory, and no manifest.csv or metadata.csv "
            "with paths and labels"
        )
    rows = pd.DataFrame(clips, columns=["path", "label", "folder"])
    rows["split"], notes = infer_splits([tuple(directory.split("/")) for directory in rows["folder"]])
    rows = rows.sort_values("label", kind="stable")
    rows.attrs["notes"] = [
        *notes,
        *_describe_omitted(unlabelled, "audio files outside real/ and clone/", listing.root),
        *_describe_omitted(listing.others, "files not named as audio", listing.root),
    ]
    return validate_rows(rows)


def _get_location(directory: Path, base: Path) -> Location:
    return tuple(map(quote_name, directory.relative_to(base).parts))


def _describe_omitted(paths: list[Path], description: str, base: Path) -> list[str]:
    return [f"Left out {len(paths):,} {description}, such as {get_relative_name(min(paths), base)}."] if paths else []
