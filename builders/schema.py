"""The row schema that every corpus, manifest and dataset is read into."""

import re
from typing import TYPE_CHECKING

import numpy as np

from airealnet.labels import CLONE_WORDS, REAL_WORDS

# `metrics` needs only the label tables, and importing pandas would slow its start.
if TYPE_CHECKING:
    import pandas as pd

REAL = 0
CLONE = 1
LABEL_NAMES = ("real", "clone")

LABEL_WORDS = dict.fromkeys(REAL_WORDS, REAL) | dict.fromkeys(CLONE_WORDS, CLONE)
LABEL_NUMBERS = {"0": REAL, "1": CLONE}
LABELS = LABEL_WORDS | LABEL_NUMBERS
# Boolean columns such as `is_fake`, and the labels that TRUE and FALSE stand for.
LABEL_FLAGS = {
    prefix + word: (LABEL_NAMES[label], LABEL_NAMES[1 - label])
    for prefix in ("is_", "")
    for word, label in LABEL_WORDS.items()
}
# The classes of a speaker-verification trial, in the order of the metrics' arguments.
TRIAL_CLASSES = {"target": 0, "nontarget": 1, "spoof": 2}

SPLITS = ("train", "validation", "test")
TEXT_COLUMNS = ("split", "source", "generator", "speaker", "lang", "condition", "licence")
COLUMNS = (
    "path", "label", "split", "source", "generator", "speaker", "lang", "condition", "seconds", "licence",
    "unseen",
)  # fmt: skip
# Placeholders for an unknown speaker or generator.
UNKNOWN_NAMES = ("", "-", "?", "none", "n/a", "unknown")
# The published manifests use these where a clip has no generator, or an unknown one.
GENERATOR_PLACEHOLDERS = ("real", "itw")
# Patterns for the aliases of one system, matched against a name without case and punctuation.
GENERATOR_ALIASES = {
    "chatterbox|kartoffelbox": "chatterbox",
    "(suno|dataset)bark": "bark",
    # The two evaluation attacks that ASVspoof 2019 lists as known.
    "asvspoof2019a16": "asvspoof2019a04",
    "asvspoof2019a19": "asvspoof2019a06",
}


def validate_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Complete, type and check the schema's columns.

    Args:
        rows: A table with at least `path` and `label`.

    Returns:
        The rows with the schema's columns first. Other columns and `attrs` are kept. Missing text is "".

    Raises:
        ValueError: If a required column is missing, or a path, label or split is invalid.
    """
    for required in ("path", "label"):
        if required not in rows:
            raise ValueError(f"rows need a '{required}' column; these have {list(rows.columns)}")
    rows = rows.reset_index(drop=True)
    for name in ("path", *TEXT_COLUMNS):
        rows[name] = rows[name].astype("str") if name in rows else ""
    for name in rows.select_dtypes("str"):
        rows[name] = rows[name].fillna("")
    _require_valid(rows, "path", rows["path"] != "", "an audio file")
    _require_valid(rows, "label", rows["label"].isin((REAL, CLONE)), "0 (real) or 1 (clone)")
    _require_valid(rows, "split", rows["split"].isin(("", *SPLITS)), "train, validation, test or empty")
    rows["label"] = rows["label"].astype("int64")
    rows["seconds"] = rows["seconds"].astype("float64") if "seconds" in rows else np.nan
    if "unseen" not in rows or rows["unseen"].dtype != bool:
        rows["unseen"] = find_unseen(rows)
    return rows[[*COLUMNS, *(name for name in rows.columns if name not in COLUMNS)]]


def find_unseen(rows: pd.DataFrame) -> np.ndarray:
    """Return whether the training rows lack each row's generator; without one, its speaker; or else its source."""
    is_training = rows["split"] == "train"

    def is_new(names: pd.Series) -> pd.Series:
        return ~names.isin([*UNKNOWN_NAMES, *names[is_training].unique()])

    generators = normalize_generator_names(get_known_generators(rows))
    speakers = rows["speaker"].str.lower()
    is_new_source = is_new(rows["source"].str.lower()) & is_training.any()
    conditions = [generators != "", ~speakers.isin(UNKNOWN_NAMES)]
    return np.select(conditions, [is_new(generators), is_new(speakers)], is_new_source)


def get_known_generators(rows: pd.DataFrame) -> pd.Series:
    """Return the `generator` column with "" for each placeholder."""
    return rows["generator"].mask(rows["generator"].isin(GENERATOR_PLACEHOLDERS), "")


def normalize_generator_names(generators: pd.Series) -> pd.Series:
    """Map all names of one system, such as `Glow-TTS` and `glowtts`, to one name, and placeholders to ""."""

    def normalize_name(generator: str) -> str:
        name = "" if generator.lower() in UNKNOWN_NAMES else re.sub(r"[^\w+]|_", "", generator.lower())
        return next((target for pattern, target in GENERATOR_ALIASES.items() if re.search(pattern, name)), name)

    names = {generator: normalize_name(generator) for generator in generators.unique()}
    return generators.map(names).astype("str").rename(None)


def _require_valid(rows: pd.DataFrame, column: str, is_valid: pd.Series, expected: str) -> None:
    if not is_valid.all():
        index = int(is_valid.argmin())
        raise ValueError(f"row {index}: {column} is '{rows[column][index]}', expected {expected}")
