"""From corpora on a Hub to verdicts: build runC, train on it, and score its test split."""

import json

import datasets
import pytest
from transformers import pipeline

import train_accelerate
from tests.conftest import CHECKOUT
from tests.support.fake_sources import add_reference_clones, serve_sources
from tests.support.tiny import TINY_FLAGS


def test_training_on_run_c_and_scoring_its_test_split(tiny_encoder, tmp_path, monkeypatch):
    model = tmp_path / "model"
    add_reference_clones(tmp_path / "data")
    monkeypatch.chdir(CHECKOUT)
    with serve_sources(tmp_path) as hub:
        flags = ["--data", "runC", "--output", str(model), "--encoder", str(tiny_encoder)]
        train_accelerate.main([*flags, *TINY_FLAGS])
        hub.requests.clear()
        data = datasets.load_dataset("real_or_clone_data", "runC", cache_dir=tmp_path / "cache")
        assert not hub.requests

    trained_on = json.loads((model / "training.json").read_text())["data"]
    used = sum(sum(trained_on["clips"][split].values()) for split in ("train", "validation"))
    assert used == len(data["train"]) == 61
    assert set(trained_on["sources"]) == {"fleurs", "mlaad", "itw", "clones", "voxpopuli"}
    assert not {"ElevenLabs-v3", "real", "itw"} & set(trained_on["generators"])

    classify = pipeline("audio-classification", model=str(model), trust_remote_code=True)
    # Undecoded, since `datasets` would need the system's FFmpeg.
    answers = classify(list(data["test"].cast_column("audio", datasets.Audio(decode=False))["audio"]))
    scores = [{entry["label"]: entry["score"] for entry in answer} for answer in answers]
    assert len(scores) == 28
    for score in scores:
        assert score["AIVoice"] + score["HumanVoice"] == pytest.approx(1)
    assert len({score["AIVoice"] for score in scores}) > 20
