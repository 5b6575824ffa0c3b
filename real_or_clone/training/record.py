"""The parts of `training.json` that describe a run's settings and data."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from builders.schema import CLONE, LABEL_NAMES
from real_or_clone.records import CALIBRATED_ON, CLIP_HASH_DIGITS, TRAINED_ON, TrainingData
from real_or_clone.training.settings import Settings


def describe_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings, with only the name of a local encoder's directory."""
    encoder = Path(settings.encoder)
    return asdict(settings) | ({"encoder": encoder.name} if encoder.exists() else {})


def describe_data(rows: pd.DataFrame, notes: Sequence[str], inherited: Mapping[str, Any]) -> TrainingData:
    """Summarize `rows`, together with the `inherited` data of the detector that the run started from."""
    splits = {"train": rows[rows["is_training"]], "validation": rows[~rows["is_training"]]}

    def count_values(column: str, key: str) -> dict[str, int]:
        return dict((Counter(rows[column]) + Counter(inherited.get(key, {}))).most_common())

    def list_hashes(split: str, key: str) -> list[str]:
        return sorted({*splits[split]["sha256"].str[:CLIP_HASH_DIGITS], *inherited.get(key, [])})

    generators = splits["train"]["generator"][splits["train"]["label"] == CLONE]
    return {
        "clips": {
            split: {name: int((split_rows["label"] == label).sum()) for label, name in enumerate(LABEL_NAMES)}
            for split, split_rows in splits.items()
        },
        "hours": round(float(rows["seconds"].sum()) / 3600, 2) if rows["seconds"].notna().all() else None,
        "sources": count_values("source", "sources"),
        "generators": sorted({*generators, *inherited.get("generators", [])} - {""}),
        "languages": count_values("lang", "languages"),
        "licences": count_values("licence", "licences"),
        "notes": [*inherited.get("notes", []), *notes],
        TRAINED_ON: list_hashes("train", TRAINED_ON),
        CALIBRATED_ON: list_hashes("validation", CALIBRATED_ON),
    }
