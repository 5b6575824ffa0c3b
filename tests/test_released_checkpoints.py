"""Checkpoints as each release wrote them, with their own code. Only the voice-activity files were taken out."""

import json
import shutil
import tarfile

import pytest
from transformers import pipeline

from airealnet.vad import locate_vad_files
from real_or_clone.export import export_detector
from real_or_clone.models import load_detector
from tests.conftest import CHECKOUT
from tests.support.media import EXAMPLE

# What the release itself said of the example.
RELEASES = {
    "v1": {"log_odds": -0.110244, "fingerprint": "2bea818cea373043-fp32", "card_text": "EER in validation: 50.00%"},
    "0.2.0": {"log_odds": 0.404669, "fingerprint": "87bb71d02feb02d7-fp32", "card_text": "test.csv"},
}


@pytest.fixture(params=RELEASES)
def released(request, tmp_path):
    with tarfile.open(CHECKOUT / "tests" / "released" / request.param / "checkpoint.tar.xz") as archive:
        archive.extractall(directory := tmp_path / "released", filter="data")
    for name, source in locate_vad_files().items():
        shutil.copyfile(source, directory / name)
    return directory, RELEASES[request.param]


def test_released_checkpoint_keeps_its_score_and_fingerprint(released):
    directory, expected = released
    detector = load_detector(directory, precision="fp32")
    assert detector.check(EXAMPLE, aggregate="mean").log_odds == pytest.approx(expected["log_odds"], abs=1e-3)
    assert detector.fingerprint == expected["fingerprint"]


def test_reexported_checkpoint_gives_the_released_score_in_the_pipeline(released, tmp_path):
    directory, expected = released
    export_detector(tmp_path / "new", directory)
    pipe = pipeline("audio-classification", model=tmp_path / "new", trust_remote_code=True, precision="fp32")
    assert pipe(EXAMPLE, details=True)["log_odds"] == pytest.approx(expected["log_odds"], abs=1e-3)


def test_reexport_keeps_label_order_thresholds_and_records(released, tmp_path):
    export_detector(tmp_path / "new", released[0])
    old, new = (json.loads((directory / "config.json").read_text()) for directory in (released[0], tmp_path / "new"))
    assert all(new[key] == old[key] for key in ("id2label", "calibration", "real_below", "clone_above"))
    card = (tmp_path / "new" / "README.md").read_text()
    assert "refitted after training" in card
    assert released[1]["card_text"] in card
    assert "No evaluation" not in card
