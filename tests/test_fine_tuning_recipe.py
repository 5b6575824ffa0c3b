"""The `Trainer` recipe, run as the docs print it, on a small detector."""

import shutil

import datasets
import pytest

from real_or_clone.models import load_detector
from tests.conftest import CHECKOUT
from tests.support.fake_sources import add_sources, serve_sources
from tests.support.voices import synthesize_speech
from tests.test_docs import extract_snippets


def test_trainer_recipe_keeps_label_order_and_drops_calibration(tiny_checkpoint, tmp_path, monkeypatch):
    try:
        import torchcodec.decoders  # noqa: F401
    except ImportError, OSError, RuntimeError:
        pytest.skip("datasets decodes with torchcodec, which needs the system's FFmpeg")
    shutil.copytree(tiny_checkpoint, tmp_path / "detector")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (recipe,) = (
        code for code in extract_snippets(CHECKOUT / "docs" / "transformers.md", "python") if "Trainer" in code
    )
    with serve_sources(tmp_path, add_sources):
        exec(recipe, names := {})
    assert "eval_accuracy" in names["trainer"].state.log_history[0]

    before, after = (load_detector(tmp_path / name) for name in ("detector", "tuned"))
    assert before.check(synthesize_speech(0)).calibrated and not after.check(synthesize_speech(0)).calibrated
    margins = [
        [detector.score(synthesize_speech(seed)).chunks[0].parts[0].whole.margin for seed in range(6)]
        for detector in (before, after)
    ]
    assert margins[1] != margins[0] and margins[1] == pytest.approx(margins[0], abs=0.3)
    assert (tmp_path / "tuned" / "LICENSE").read_bytes() == (tiny_checkpoint / "LICENSE").read_bytes()
