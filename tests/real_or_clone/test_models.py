"""External models, for `check` and for `evaluate`."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
from transformers import (
    Wav2Vec2Model,
    pipeline,
)

from airealnet.calibration import sigmoid
from audio_airealnet import SAMPLE_RATE_HZ, AudioError, LiveAudio, load_audio
from real_or_clone.evaluation.run import evaluate
from real_or_clone.external.network import find_input_limit
from real_or_clone.models import ModelOptions, load_models, open_model
from real_or_clone.training.recalibration import calibrate
from real_or_clone_app import terminal
from tests.support.external_models import PLAIN_CODE, save_model, save_plain_model
from tests.support.fake_hub import FakeHub
from tests.support.labelled_media import AIGC_TAG, append_riff_chunk
from tests.support.scored_clips import write_clips
from tests.support.voices import synthesize_speech


@pytest.fixture(scope="module")
def waveforms(speech_rows):
    paths = speech_rows.query("split == 'train' and seconds == 6").path[:6]
    return [load_audio(path)[: 32_000 + 1000 * index] for index, path in enumerate(paths)]


@pytest.fixture(scope="module")
def manifest(waveforms, tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("clips"), [*waveforms, waveforms[0][8000:8100]], label=[0, 1] * 3 + [0])


@pytest.fixture(autouse=True)
def isolated_modules_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")


def compute_log_odds(location, sources, **options):
    return [score.log_odds for score in open_model(location, **options).score_clips(sources)]


def compute_stock_log_odds(location, waveform, label):
    [p_fake] = [row["score"] for row in pipeline("audio-classification", location)(waveform) if row["label"] == label]
    return np.log(p_fake / (1 - p_fake))


def test_scores_equal_stock_pipeline_and_are_independent_of_other_inputs(waveforms, tmp_path):
    model = save_model(tmp_path, ("fake", "not_fake"))
    together = compute_log_odds(model, [*waveforms, waveforms[0][:1], np.tile(waveforms[0], 16)])
    assert together[2] == pytest.approx(compute_stock_log_odds(model, waveforms[2], "fake"), abs=1e-4)
    assert together[2] == compute_log_odds(model, waveforms[2:3])[0]
    assert np.isfinite(together).all()
    assert np.ptp(together) > 0.1


def test_files_are_decoded_at_model_rate_with_full_bandwidth(waveforms, tmp_path):
    model = save_model(tmp_path / "model", rate_hz=48_000)
    upsampled = soxr.resample(waveforms[0], SAMPLE_RATE_HZ, 48_000)
    with_high_tone = upsampled + 0.5 * np.sin(np.arange(len(upsampled), dtype=np.float32) * 2.7)
    soundfile.write(tmp_path / "clip.wav", with_high_tone, 48_000, "FLOAT")
    expected = [compute_stock_log_odds(model, waveform, "spoof") for waveform in (with_high_tone, upsampled)]
    assert compute_log_odds(model, [str(tmp_path / "clip.wav"), waveforms[0]]) == pytest.approx(expected, abs=0.002)
    assert abs(expected[0] - expected[1]) > 0.01


def test_ambiguous_fake_label_is_prompted_for(waveforms, tmp_path, monkeypatch):
    model = save_model(tmp_path, ("LABEL_0", "LABEL_1"))
    with pytest.raises(ValueError, match="name one of LABEL_0, LABEL_1 with --fake-label"):
        open_model(model)
    [second] = compute_log_odds(model, waveforms[:1], fake_labels=["LABEL_1"])
    assert compute_log_odds(model, waveforms[:1], fake_labels=[f"{tmp_path.name}=LABEL_0"]) == [-second]

    answers = iter(["LABEL_2", "LABEL_1"])
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("typer.prompt", lambda *_, **__: next(answers))
    assert compute_log_odds(model, waveforms[:1], ask_label=terminal.create_label_prompt()) == [second]
    fingerprints = {open_model(model, fake_labels=[label]).fingerprint for label in ("LABEL_0", "LABEL_1")}
    assert len(fingerprints) == 2


def test_misspelled_fake_label_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="--fake-label Spoof is not a label"):
        open_model(save_model(tmp_path), fake_labels=["Spoof"])


def test_single_logit_follows_label_name(waveforms, tmp_path):
    fake, real = (
        compute_log_odds(save_model(tmp_path / label, [label]), waveforms[:1])[0] for label in ("fake", "real")
    )
    assert fake == -real != 0


def test_model_failure_affects_only_its_clip(waveforms, tmp_path):
    detector = open_model(save_model(tmp_path))
    forward = detector.scorer.network.model.forward
    detector.scorer.network.model.forward = lambda input_values: forward(input_values.reshape(1, len(waveforms[0])))
    failed, scored = detector.score_clips(waveforms[1::-1])
    assert (failed.verdict, failed.reason, scored.verdict) == ("unreadable", "the model failed with RuntimeError", "")


def test_encoder_without_trained_head_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="not a trained audio classifier"):
        open_model(save_model(tmp_path, model_class=Wav2Vec2Model))


def test_remote_code_runs_only_when_trusted(waveforms, tmp_path):
    directory = Path(save_model(tmp_path / "model"))
    [plain] = compute_log_odds(str(directory), waveforms[:1])
    (directory / "custom.py").write_text(
        "from transformers import Wav2Vec2ForSequenceClassification as Base\n"
        "class Doubled(Base):\n"
        "    def forward(self, **inputs):\n"
        "        output = super().forward(**inputs)\n"
        "        output.logits = output.logits * 2\n"
        "        return output\n"
    )
    config = json.loads((directory / "config.json").read_text())
    config["auto_map"] = {"AutoModelForAudioClassification": "custom.Doubled"}
    (directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="--trust-remote-code"):
        open_model(directory)
    assert compute_log_odds(str(directory), waveforms[:1], trust_remote_code=True) == [pytest.approx(2 * plain)]


def test_models_from_the_hub_need_safetensors(manifest, tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in Path(save_model(tmp_path / "model")).iterdir()}
    pickled = {name.replace("model.safetensors", "pytorch_model.bin"): data for name, data in files.items()}
    with FakeHub() as hub:
        hub.use(monkeypatch, tmp_path / "home")
        hub.add_repo("someone/safe", files, kind="model")
        hub.add_repo("someone/pickled", pickled, kind="model")
        record, _ = evaluate(manifest, ["someone/safe"], tmp_path / "out")
        with pytest.raises(ValueError, match="no safetensors"):
            evaluate(manifest, ["someone/pickled"], tmp_path / "out")
    assert (record["models"][0]["name"], record["models"][0]["clips"]["scored"]) == ("someone/safe", 7)
    assert not list(tmp_path.rglob("*.bin"))


@pytest.mark.parametrize("pickled", [False, True])
def test_extractor_and_output_may_be_plain_dicts(pickled, waveforms, tmp_path):
    model = open_model(save_plain_model(tmp_path / "model", pickled), trust_remote_code=True)
    assert model.check(waveforms[0]).log_odds == pytest.approx(
        20 * np.resize(waveforms[0], 64_600).std(ddof=1), rel=1e-4
    )


def test_external_model_has_detector_interface(waveforms, tmp_path):
    model = open_model(save_plain_model(tmp_path / "model"), trust_remote_code=True)
    sources = [waveforms[0], np.zeros(16_000), tmp_path / "missing.wav", waveforms[0][:12_000]]
    clone, silence, missing, short = model.check_many(sources)
    assert (clone, clone.verdict, clone.seconds) == (model.check(waveforms[0]), "clone", 2)
    assert [(span.start_s, span.end_s) for span in clone.suspect] == [pytest.approx((0, 2), abs=0.3)]
    assert not clone.calibrated
    assert (silence.verdict, silence.p_clone) == ("no_speech", None)
    assert isinstance(missing, AudioError)
    assert (short.verdict, short.reason) == ("uncertain", "too_short")
    assert model.check(waveforms[0], threshold=0.999).verdict == "real"
    with pytest.raises(AudioError, match=r"limit|longer"):
        model.check(waveforms[0], max_seconds=1)

    windows = list(model.listen(LiveAudio([np.zeros(32_000), waveforms[0]], SAMPLE_RATE_HZ), window_s=2))
    assert [(start_s, result.verdict) for start_s, result in windows] == [(0, "no_speech"), (2, "clone")]
    assert (windows[1][1].chunks[0].start_s, windows[1][1].running["verdict"]) == (pytest.approx(2, abs=0.3), "clone")


def test_metadata_label_affects_check_but_not_evaluation(waveforms, tmp_path):
    directory = save_plain_model(tmp_path / "model")
    (tmp_path / "model/calibration.json").write_text(json.dumps({"offset": -9}))
    soundfile.write(clip := tmp_path / "clip.wav", waveforms[0], SAMPLE_RATE_HZ)
    clip.write_bytes(append_riff_chunk(clip.read_bytes(), b"AIGC", AIGC_TAG.encode()))
    detector = open_model(directory, trust_remote_code=True)
    assert detector.check(clip).reason == "declares_ai"
    assert [score.verdict for score in detector.score_clips([str(clip)])] == ["real"]


def test_calibrate_accepts_external_model(tmp_path):
    """Its log-odds grow with the level, and the clones are the louder clips."""
    clips = [synthesize_speech(number, 1.5) * np.float32(1 + 2 * (number % 2)) for number in range(22)]
    manifest = write_clips(tmp_path / "data", clips, label=[0, 1] * 11)
    model = save_plain_model(tmp_path / "model")
    options = {"trust_remote_code": True}
    assert open_model(model, **options).check(clips[0]).verdict == "clone"
    calibrate(str(manifest), tmp_path / "fitted", model, 0.2, 0.2, **options)
    results = list(open_model(tmp_path / "fitted", **options).check_many(clips))
    assert all(result.calibrated for result in results)
    assert np.mean([result.verdict == ("real", "clone")[index % 2] for index, result in enumerate(results)]) > 0.8


def test_calibration_file_of_external_model_is_applied(waveforms, tmp_path):
    directory = save_model(tmp_path, ("LABEL_0", "LABEL_1"))
    plain = open_model(directory, fake_labels=["LABEL_1"])
    before = plain.check(waveforms[0]).log_odds
    fingerprint = plain.fingerprint
    record = {"scale": 0.01, "offset": 0.5, "real_below": 0.2, "clone_above": 0.9, "fake_labels": ["LABEL_1"]}
    (tmp_path / "calibration.json").write_text(json.dumps(record))
    detector = open_model(directory)
    result = detector.check(waveforms[0])
    assert result.p_clone == pytest.approx(sigmoid(0.01 * before + 0.5))
    assert (result.verdict, result.reason) == ("uncertain", "borderline")
    assert [score.verdict for score in detector.score_clips(waveforms[:1])] == ["uncertain"]
    assert detector.fingerprint != fingerprint
    (tmp_path / "calibration.json").write_text(json.dumps(record | {"scale": -1}))
    with pytest.raises(ValueError, match="a positive scale"):
        open_model(directory)


TRUNCATING_MODEL_CODE = PLAIN_CODE.replace("np.resize(audio, 64_600)", "audio").replace(
    "input_values.std", "input_values[:64_600].std"
)


@pytest.mark.parametrize("code", [PLAIN_CODE, TRUNCATING_MODEL_CODE], ids=["extractor", "model"])
def test_truncating_model_is_given_whole_recording_in_parts(code, tmp_path):
    detector = open_model(save_plain_model(tmp_path / "model", code=code), trust_remote_code=True)
    assert 3.9 < detector.scorer.max_input_s <= 64_600 / SAMPLE_RATE_HZ
    quiet = synthesize_speech(0, 12)
    loud_ending = np.concatenate([quiet[:-32_000], 4 * quiet[-32_000:]])
    assert detector.check(loud_ending).chunks[-1].p_clone > detector.check(quiet).chunks[-1].p_clone + 0.1
    quiet_score, loud_score = detector.score_clips([quiet, loud_ending])
    assert loud_score.log_odds > quiet_score.log_odds + 0.3


def crop_randomly(waveform):
    start = np.random.default_rng().integers(max(1, len(waveform) - 4999))
    return np.resize(waveform[start:], 5000)


@pytest.mark.parametrize(
    ("extract", "low", "high"),
    [
        (lambda waveform: waveform, 30_000, 30_000),
        (lambda waveform: np.resize(waveform, 5000), 5000, 5000),
        (lambda waveform: np.resize((waveform - waveform.mean()) / waveform.std(), 5000), 5000, 5000),
        (lambda waveform: waveform[-5000:], 5000, 5000),
        (crop_randomly, 4000, 5000),
        (lambda waveform: waveform + np.random.default_rng().normal(size=len(waveform)), 30_000, 30_000),
    ],
    ids=["whole", "head", "normalized", "tail", "random-crop", "dithered"],
)
def test_input_limit_is_found(extract, low, high):
    assert low <= find_input_limit(extract, 30_000, 100, is_extractor=True) <= high


@pytest.mark.parametrize(
    "code",
    [
        "import absent_package\n" + PLAIN_CODE,
        PLAIN_CODE.replace('        return {"logits', "        __import__('absent_package')\n        return {\"logits"),
    ],
    ids=["at-import", "in-forward"],
)
def test_missing_import_is_named(code, tmp_path):
    with pytest.raises(ValueError, match="needs the Python package absent_package, which is not installed"):
        open_model(save_plain_model(tmp_path / "model", code=code), trust_remote_code=True)


def test_python_function_is_loaded_by_name_or_as_object(waveforms, tmp_path, monkeypatch):
    (tmp_path / "my_system.py").write_text("def score(waveform):\n    return waveform.std(keepdims=True) * 20\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    by_name, by_object = load_models(["python:my_system:score", len], ModelOptions())
    assert (by_name.name, by_object.name) == ("python:my_system:score", "python:builtins:len")
    assert [score.log_odds for score in by_object.score_clips(waveforms[:2])] == [32_000, 33_000]
    assert by_name.check(waveforms[0]).log_odds == pytest.approx(20 * waveforms[0].std(), rel=1e-4)
    assert by_name.verdict_bounds is None
    assert open_model("python:my_system:score").fingerprint != by_name.fingerprint


@pytest.mark.parametrize(
    ("function", "reason"), [(lambda _: np.nan, "not a finite number"), (lambda _: 1 / 0, "ZeroDivisionError")]
)
def test_python_function_failure_is_error_of_clip(function, reason, waveforms):
    [score] = open_model(function).score_clips(waveforms[:1])
    assert score.verdict == "unreadable" and reason in score.reason


def test_python_function_must_return_one_number(waveforms):
    with pytest.raises(ValueError, match="must return one number"):
        open_model(lambda _: np.zeros(2)).check(waveforms[0])
