"""Scores with the values that the official ASVspoof 5 code gives for them."""

import json

import numpy as np
import pytest

from tests.conftest import SHARED, needs_shared


def _load_official_vectors():
    synthetic = json.loads((SHARED / "formats/metric_vectors.json").read_text())
    real = json.loads((SHARED / "formats/metric_vectors_real.json").read_text()) | {"name": "real_scores"}
    target, nontarget, spoof = split_classes(real["cm"])
    track1 = {"name": "real_scores", "bonafide": target + nontarget, "spoof": spoof}
    return (
        [*synthetic["track1"], track1 | {"expected": real["expected_track1"]}],
        [*synthetic["track2"], real | {"expected": real["expected_track2"]}],
    )


def generate_scores():
    """Track 2 scores of our own, in the official vectors' shape."""
    rng = np.random.default_rng(0)
    means = {"cm": (2, 2, -1), "asv": (2, -2, 1), "sasv": (3, -1, 0)}
    classes = {"target": 30, "nontarget": 50, "spoof": 1200}
    return {
        kind: {
            name: rng.normal(mean, 1.5, classes[name]).tolist() for name, mean in zip(classes, class_means, strict=True)
        }
        for kind, class_means in means.items()
    }


def split_classes(scores):
    return scores["target"], scores["nontarget"], scores["spoof"]


def rename_official_values(expected):
    """Under our names, and t-EER as a fraction."""
    values = {name: value for name, value in expected.items() if not name.endswith("threshold")}
    if "min_tdcf" in values:
        values["t_dcf"] = values.pop("min_tdcf")
        values["t_eer"] = values.pop("teer_percent") / 100
    return values


TRACK1, TRACK2 = (
    [pytest.param(vector, id=vector["name"], marks=needs_shared) for vector in vectors]
    for vectors in (_load_official_vectors() if SHARED.is_dir() else [[{"name": "official"}]] * 2)
)
