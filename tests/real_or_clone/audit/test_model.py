import itertools
import json

import numpy as np
import pandas as pd
import pytest
import soundfile
from typer.testing import CliRunner

from audio_airealnet import SAMPLE_RATE_HZ
from real_or_clone.audit.model import PERTURBATIONS, sample_rows
from real_or_clone.audit.run import audit
from real_or_clone_app.cli import app
from tests.support.scored_clips import RuleDetector, patch_models, write_clips
from tests.support.voices import synthesize_speech

WATERMARK_HZ = 5000


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Twelve clips, and copies of them with a faint tone as a watermark."""
    directory = tmp_path_factory.mktemp("clips")
    voices = [synthesize_speech(index, 1.0) for index in range(12)]
    write_clips(directory, voices, label=["real", "clone"] * 6)
    watermark = 0.01 * np.sin(2 * np.pi * WATERMARK_HZ * np.arange(len(voices[0])) / SAMPLE_RATE_HZ)
    for index, voice in enumerate(voices):
        soundfile.write(directory / f"marked{index}.wav", voice + watermark, SAMPLE_RATE_HZ)
    pairs = "".join(f"C:\\copies\\marked{index}.wav;clip{index}.wav\n" for index in range(12))
    (directory / "pairs.csv").write_text(f"Path;Original\n{pairs}")
    return directory


def measure_band_fraction_db(waveform, low_hz, high_hz):
    power = np.abs(np.fft.rfft(waveform)) ** 2
    hz = np.fft.rfftfreq(len(waveform), 1 / SAMPLE_RATE_HZ)
    return 10 * np.log10(power[(hz >= low_hz) & (hz < high_hz)].sum() / power.sum() + 1e-12)


def measure_voice_band(waveform):
    return measure_band_fraction_db(waveform, 1000, 3000)


RULES = {
    "voice": (measure_voice_band, set()),
    "start": (lambda waveform: 8.0 * (not waveform[:8000].any()), {"1 s of silence before"}),
    "length": (lambda waveform: len(waveform) / 4000, {"1 s of silence before", "1 s of silence after"}),
    "level": (lambda waveform: np.log(np.square(waveform).sum()), {"12 dB quieter", "raised to full scale"}),
    "watermark": (
        lambda waveform: max(measure_band_fraction_db(waveform, WATERMARK_HZ - 1, WATERMARK_HZ + 1), -30),
        {"watermark"},
    ),
}


def audit_rule(rule, directory, tmp_path, monkeypatch):
    patch_models(monkeypatch, "audit", RuleDetector(rule))
    monkeypatch.setattr("real_or_clone.audit.run.AUDITED_CONDITIONS", ())
    options = {"models_only": True, "watermarked": str(directory / "pairs.csv")}
    return audit(directory / "manifest.csv", ["rule"], tmp_path, **options)[0]


@pytest.mark.parametrize("name", RULES)
def test_planted_shortcut_is_the_only_finding(name, directory, tmp_path, monkeypatch):
    rule, expected = RULES[name]
    record = audit_rule(rule, directory, tmp_path, monkeypatch)
    assert {finding["subject"] for finding in record["findings"]} == expected
    changes = {change["change"]: change for change in record["models"][0]["changes"]}
    assert list(changes) == [*PERTURBATIONS, "watermark"]
    if name == "length":
        assert changes["1 s of silence after"]["shift"] == pytest.approx(4)


def test_model_that_depends_on_the_top_of_the_band_is_flagged(directory, tmp_path, monkeypatch):
    record = audit_rule(
        lambda waveform: measure_band_fraction_db(waveform, 7700, 8000), directory, tmp_path, monkeypatch
    )
    assert {finding["subject"] for finding in record["findings"]} >= {"resampled via 22.05 kHz", "MP3 at 64 kbit/s"}


@pytest.mark.parametrize(
    ("noisy_clones", "fault"),
    [([-5], "calls 6 of 6 clones real"), ([0], "can't decide on 6 of 6 clones"), ([0, 5, 5], None)],
)
def test_model_is_flagged_if_a_background_changes_its_verdicts(noisy_clones, fault, tmp_path, monkeypatch):
    """The clones are the longer clips, and every clip ends in a pause that a background fills."""
    voices = [np.pad(synthesize_speech(index, 0.5 + index % 2 / 4), (0, 3200)) for index in range(12)]
    noisy_scores = itertools.cycle(noisy_clones)
    detector = RuleDetector(
        lambda waveform: -5 if len(waveform) < 13_000 else next(noisy_scores) if waveform[-2000:].any() else 5
    )
    detector.verdict_bounds = {"real_below": 0.27, "clone_above": 0.73}
    patch_models(monkeypatch, "audit", detector)
    monkeypatch.setattr("real_or_clone.audit.model.PERTURBATIONS", {})
    manifest = write_clips(tmp_path, voices, label=["real", "clone"] * 6)
    record, _ = audit(manifest, ["rule"], tmp_path / "out", models_only=True)
    conditions = {entry["condition"]: entry["classes"] for entry in record["models"][0]["conditions"]}
    assert list(conditions) == ["music", "ambience", "chatter", "denoised"]
    assert not any(classes["real"]["flagged"] for classes in conditions.values())
    if fault:
        assert {finding["subject"] for finding in record["findings"]} >= {"music", "ambience", "chatter"}
        assert (
            f"music condition (generated music at 12 dB SNR), rule {fault} (0 before)."
            in record["findings"][0]["message"]
        )
    else:
        assert conditions["chatter"]["clone"]["undecided_after"] == 2
        assert (record["findings"], record["conclusion"]["status"]) == ([], "incomplete")
        assert record["not_checked"][0].startswith("The data: --models-only")


def test_sample_is_balanced_and_deterministic():
    rows = pd.DataFrame({"label": [0] * 10 + [1] * 500, "path": range(510)})
    assert sample_rows(rows, 12)["label"].sum() == 6
    assert sample_rows(rows, 40)["label"].sum() == 30
    assert sample_rows(rows, 12).equals(sample_rows(rows, 12))


def test_command_audits_data_and_a_checkpoint(directory, tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("DATA_DIR", str(tmp_path / "empty"))
    monkeypatch.chdir(tmp_path)
    arguments = ["audit", str(directory / "manifest.csv"), "--model", str(tiny_checkpoint), "--sample", "4"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0
    assert "Not checked. Watermark" in result.stdout
    assert "12 dB quieter" in result.stdout
    [path] = tmp_path.glob("audits/*/audit.json")
    record = json.loads(path.read_text())
    assert [change["clips"] for change in record["models"][0]["changes"]] == [4] * len(PERTURBATIONS)
    assert len(record["dataset"]["cues"]) == 7
