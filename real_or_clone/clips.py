"""The clips that an evaluation or audit covers, and the names under which reports show them."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from builders.paths import get_relative_name, quote_name
from builders.rows import concatenate_rows, get_clip_directory, load_rows
from builders.schema import CLONE, REAL, SPLITS, UNKNOWN_NAMES
from real_or_clone.records import DataSummary

ALL_SPLITS = "all"
# A manifest with one of these names is reported together with its directory's name.
GENERIC_FILE_STEMS = ("manifest", "metadata", "meta", "labels")


@dataclass(frozen=True)
class Clips:
    """The rows of one or more datasets. `names`, `splits` and `directories` have an entry for each dataset."""

    rows: pd.DataFrame
    dataset_indices: NDArray[np.intp]
    """The dataset of each row."""
    names: list[str]
    splits: list[str]
    """The requested split, or the default one."""
    directories: list[Path]
    notes: list[str]
    has_train_split: bool

    @property
    def split(self) -> str:
        """The datasets' common split, or the split of each."""
        return self.splits[0] if len(set(self.splits)) == 1 else " + ".join(self.splits)

    def select(self, mask: NDArray[np.bool_]) -> Clips:
        """Return the clips where `mask` is true."""
        return replace(self, rows=self.rows[mask].reset_index(drop=True), dataset_indices=self.dataset_indices[mask])

    def assign_ids(self) -> Clips:
        """Return these clips with a unique `id` column."""
        return replace(self, rows=self.rows.assign(id=assign_clip_ids(self.rows)))

    def describe(self) -> DataSummary:
        """Return the `data` entry of a report, which names no directory above a dataset's own."""
        return {
            "name": " + ".join(self.names),
            "split": self.split,
            "clips": len(self.rows),
            "real": int((self.rows["label"] == REAL).sum()),
            "clone": int((self.rows["label"] == CLONE).sum()),
            "notes": list(self.notes),
        }

    def list_real_files(self) -> list[str]:
        """Return the paths of the real clips that exist."""
        return list(filter(os.path.isfile, self.rows["path"][self.rows["label"] == REAL]))

    def get_relative_paths(self) -> pd.Series:
        """Return each path relative to its dataset's directory, or for files far outside it to their common parent."""
        paths = self.rows["path"].copy()
        for index, directory in enumerate(self.directories):
            mask = self.dataset_indices == index
            relative_paths = paths[mask].str.removeprefix(f"{quote_name(str(directory))}{os.sep}")
            if (is_outside := relative_paths == paths[mask]).any():
                relative_paths[is_outside] = _shorten_outside_paths(relative_paths[is_outside].tolist(), directory)
            paths[mask] = relative_paths
        return paths


def load_clips(data: Sequence[str | Path], split: str | None) -> tuple[Clips, NDArray[np.bool_]]:
    """Load the rows of several datasets.

    Args:
        data: Config names, `NAME=DIRECTORY`, manifests or directories.
        split: A split, `all`, or None for each dataset's test split, else its validation split, else all.

    Returns:
        All clips, and the mask of those in `split`.

    Raises:
        ValueError: If a dataset lacks `split`.
    """
    datasets = [load_rows(source) for source in data]
    rows = concatenate_rows(datasets)
    splits = [_choose_split(source, dataset, split) for source, dataset in zip(data, datasets, strict=True)]
    dataset_indices = np.repeat(np.arange(len(datasets)), list(map(len, datasets)))
    requested_splits = np.array(splits)[dataset_indices]
    clips = Clips(
        rows=rows,
        dataset_indices=dataset_indices,
        names=_name_datasets(data),
        splits=splits,
        directories=list(map(get_clip_directory, data)),
        notes=list(rows.attrs.get("notes", [])),
        has_train_split=bool((rows["split"] == "train").any()),
    )
    return clips, (requested_splits == ALL_SPLITS) | (rows["split"] == requested_splits).to_numpy()


def assign_clip_ids(rows: pd.DataFrame) -> pd.Series:
    """Return the corpus's trial ids if they are unique, and otherwise the shortest path suffixes that are."""
    if "id" in rows and rows["id"].fillna("").ne("").all() and rows["id"].is_unique:
        return rows["id"].astype("str")
    paths = rows["path"].str.replace("\\", "/")
    file_count = paths.nunique()
    ids = next(suffixes for suffixes in _iterate_path_suffixes(paths) if suffixes.nunique() == file_count)
    if file_count == len(rows):
        return ids
    occurrence = ids.groupby(ids).cumcount() + 1
    return ids.where(occurrence == 1, ids + " (" + occurrence.astype("str") + ")")


def get_text_column(rows: pd.DataFrame, name: str) -> pd.Series:
    """Return the column `name` as text, with "" for unknown. Raises ValueError if `rows` lacks it."""
    if name not in rows:
        raise ValueError(f"the data has no column '{name}'; it has {', '.join(map(str, rows.columns))}")
    return rows[name].astype("str").fillna("")


def get_speaker_ids(rows: pd.DataFrame, column: str = "speaker") -> pd.Series:
    """Return speaker ids, with "" for unknown. A bare number is local to its corpus, so `source` precedes it."""
    ids = get_text_column(rows, column)
    ids = ids.mask(ids.str.lower().isin(UNKNOWN_NAMES), "")
    is_local = ids.str.isdigit() & (rows["source"] != "")
    return pd.Series(np.where(is_local, rows["source"] + " " + ids, ids), rows.index, dtype="str")


def _shorten_outside_paths(paths: list[str], directory: Path) -> list[str]:
    """Keep a prefix such as `../audio`, but not one that spells out the directories above the files."""
    # Rows list a file whose name is not UTF-8 by a symbolic link to it.
    targets = {path: Path(path).readlink() for path in filter(os.path.islink, paths)}
    names = {
        path: get_relative_name(target, directory)
        for path, target in targets.items()
        if target.is_relative_to(directory)
    }
    root = os.path.commonprefix(paths).rpartition(os.sep)[0] + os.sep  # noqa: RUF071
    prefix = Path()
    if directory.is_relative_to(Path(root).parent):
        prefix = Path(os.path.relpath(root, directory))
    return [names.get(path) or (prefix / path.removeprefix(root)).as_posix() for path in paths]


def _choose_split(source: str | Path, rows: pd.DataFrame, requested: str | None) -> str:
    choices = [*(name for name in SPLITS if (rows["split"] == name).any()), ALL_SPLITS]
    if requested is None:
        return next(name for name in ("test", "validation", ALL_SPLITS) if name in choices)
    if requested not in choices:
        raise ValueError(f"{source} has no '{requested}' split; choose from {', '.join(choices)}")
    return requested


def _name_datasets(data: Sequence[str | Path]) -> list[str]:
    """Name a config by itself, and a file or directory by the shortest path suffix that is unique."""

    def name_dataset(source: str | Path, depth: int) -> str:
        path = Path(source).expanduser()
        if not path.exists():
            return str(source).partition("=")[0]
        path = path.resolve()
        return quote_name("/".join(path.parts[1:][-max(depth, 2 if path.stem.lower() in GENERIC_FILE_STEMS else 1) :]))

    for depth in (1, 2, 3):
        names = [name_dataset(source, depth) for source in data]
        if len(set(names)) == len(names):
            return names
    return [f"{name_dataset(source, 1)} ({position})" for position, source in enumerate(data, 1)]


def _iterate_path_suffixes(paths: pd.Series) -> Iterator[pd.Series]:
    """Yield suffixes with ever more directories, each first without the extension."""
    for depth in range(paths.str.count("/").max()):
        suffixes = paths.str.replace(rf"^.*/((?:[^/]*/){{{depth}}}[^/]*)$", r"\1", regex=True)
        yield suffixes.str.replace(r"\.[^./]*$", "", regex=True)
        yield suffixes
    yield paths
