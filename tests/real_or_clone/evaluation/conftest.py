import pandas as pd
import pytest
from typer.testing import CliRunner

from real_or_clone_app.cli import app
from tests.support.scored_clips import (
    RuleDetector,
    decode_score_from_waveform,
    encode_score_as_waveform,
    patch_models,
    write_clips,
)

CLIPS = pd.DataFrame(
    [
        (-4, "real", "test", "books", "", "en", 0.05),
        (-3, "real", "test", "books", "", "en", 0.05),
        (-2, "real", "test", "calls", "", "fr", 0.05),
        (2, "real", "test", "calls", "", "fr", 2),
        (4, "clone", "test", "books", "old", "en", 0.05),
        (3, "clone", "test", "books", "old", "en", 0.05),
        (0.5, "clone", "test", "books", "new", "fr", 0.05),
        (-2.5, "clone", "test", "books", "new", "", 2),
        (1, "clone", "train", "books", "old", "en", 0.05),
    ],
    columns=["log_odds", "label", "split", "source", "generator", "lang", "length_s"],
)


def write_dataset(directory, clips=CLIPS, **columns):
    waveforms = list(map(encode_score_as_waveform, clips["log_odds"], clips["length_s"], strict=False))
    return write_clips(directory, waveforms, **{**dict(clips.drop(columns=["log_odds", "length_s"])), **columns})


@pytest.fixture
def manifest(tmp_path):
    return write_dataset(tmp_path / "data")


@pytest.fixture
def detector(monkeypatch):
    detector = RuleDetector(decode_score_from_waveform)
    detector.verdict_bounds = {"real_below": 0.27, "clone_above": 0.73}
    patch_models(monkeypatch, "evaluation", detector)
    return detector


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def run_evaluate(*arguments):
    return CliRunner().invoke(app, ["evaluate", *map(str, arguments)], catch_exceptions=False)


def get_breakdown(record, name, metric):
    return {row["group"]: row[metric] for row in record["models"][0]["breakdowns"][name]}
