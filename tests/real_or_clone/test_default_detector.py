"""The shipped detector's results on real recordings."""

import argparse
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import pipeline

from airealnet.precision import Precision
from airealnet.runners import BatchRunner
from audio_airealnet import SAMPLE_RATE_HZ as RATE
from audio_airealnet import load_audio
from real_or_clone import EXAMPLE_PATH
from real_or_clone.augmentation.codecs import apply_codec
from real_or_clone.augmentation.conditions import select_conditions
from real_or_clone.checkpoint import open_checkpoint
from real_or_clone.encoders import DEFAULT_DETECTOR_DIRECTORY
from real_or_clone.export import export_detector
from real_or_clone.make_default import factorize_update, pack_checkpoint
from real_or_clone.models import compute_fingerprints, load_detector
from real_or_clone.training.settings import add_setting_flags, read_settings
from real_or_clone.utils.files import read_json
from tests.conftest import CHECKOUT, SHARED, SPEECH, needs_shared
from tests.support.media import encode_with_soundfile
from tests.support.sounds import NON_SPEECH_GENERATORS
from tests.support.voices import synthesize_speech


@pytest.fixture(scope="module")
def clips(recorded_rows):
    """Validation clips of at least 5 s from one corpus of voices, by label."""
    rows = recorded_rows.query("split == 'validation' and seconds >= 5 and source == 'LibriTTS'")
    return {label: [load_audio(path) for path in group.path[:12]] for label, group in rows.groupby("label")}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    export_detector(directory := tmp_path_factory.mktemp("exported"))
    return directory


@pytest.fixture(scope="module")
def fp32_detector():
    return load_detector(precision="fp32")


def compute_log_odds(detector, sources):
    return np.array([result.log_odds for result in detector.check_many(sources)])


@needs_shared
def test_recordings_in_their_original_formats_are_classified(default_detector):
    rows = pd.read_csv(SPEECH / "originals" / "manifest.csv")
    verdicts = pd.Series([result.verdict for result in default_detector.check_many(SPEECH / "originals" / rows.path)])
    assert (verdicts == rows.label).mean() >= 0.75
    assert ((rows.label == "real") & (verdicts == "clone")).sum() <= 1


def test_example_is_a_clone(default_detector):
    assert default_detector.check(EXAMPLE_PATH).verdict == "clone"


def test_weights_are_small_and_were_trained_with_the_committed_settings(default_detector):
    assert sum(path.stat().st_size for path in DEFAULT_DETECTOR_DIRECTORY.iterdir()) < 25e6
    make = ["make", "--dry-run", "detector"]
    recipe = subprocess.run(make, cwd=CHECKOUT, capture_output=True, text=True, check=True).stdout
    command = next(line for line in recipe.replace("\\\n", " ").splitlines() if "train_accelerate.py" in line)
    parser = argparse.ArgumentParser()
    parser.add_argument("--settings", dest="name_or_path", default="default")
    add_setting_flags(parser)
    flags, _ = parser.parse_known_args(shlex.split(command))
    assert default_detector.training_record["settings"] == vars(read_settings(**vars(flags)))
    assert default_detector.config.norm == "l1"


def test_containers_and_channel_layouts_get_the_same_score(default_detector):
    samples = np.round(synthesize_speech(0, 1.5) * 2**15) / 2**15
    layouts = [samples, np.stack([samples, 0 * samples], 1), np.stack([samples, -samples], 1)]
    files = [
        encode_with_soundfile(layout, format=name, subtype="PCM_24") for layout in layouts for name in ("WAV", "FLAC")
    ]
    expected = default_detector.check(samples).log_odds
    assert compute_log_odds(default_detector, files) == pytest.approx([expected] * 6, abs=1e-6)


def test_short_and_narrowband_speech_has_smaller_log_odds(default_detector, clips):
    originals = [*clips["real"][:3], *clips["clone"][:3]]
    original_size = np.abs(compute_log_odds(default_detector, originals)).mean()
    for variants in ([clip[: RATE * 3 // 2] for clip in originals], [apply_codec(clip, "mulaw") for clip in originals]):
        assert np.abs(compute_log_odds(default_detector, variants)).mean() < 0.95 * original_size


@pytest.mark.parametrize("name", ["silence", "hiss", "tone", "band"])
def test_non_speech_gets_no_score(default_detector, name):
    result = default_detector.check(NON_SPEECH_GENERATORS[name]())
    assert (result.verdict, result.p_clone, result.seconds) == ("no_speech", None, 10)


def test_splice_is_a_clone_and_is_located(default_detector, clips):
    first, second = clips["real"][:2]
    assert default_detector.check(np.concatenate([first, second])).verdict == "real"
    result = default_detector.check(np.concatenate([first, load_audio(EXAMPLE_PATH)[: 4 * RATE], second]))
    (span,) = result.suspect
    assert result.verdict == "clone"
    assert (span.start_s, span.end_s) == pytest.approx((len(first) / RATE, len(first) / RATE + 4), abs=1)


def test_stereo_call_identifies_the_cloned_channel(default_detector, clips):
    result = default_detector.check(np.stack([clips["real"][0][: 4 * RATE], load_audio(EXAMPLE_PATH)[: 4 * RATE]]))
    assert [side.verdict for side in result.sides] == ["real", "clone"]


@pytest.mark.parametrize("name", ["music", "chatter", "denoised", "2x", "clipped", "pitch-up", "looped"])
def test_condition_inverts_no_verdict(default_detector, clips, recorded_rows, name):
    (condition,) = select_conditions([name], SHARED / "sounds", recorded_rows.query("label == 'real'").path[:20])
    processed = [condition.apply(clip[: 4 * RATE]) for label in ("real", "clone") for clip in clips[label][:2]]
    results = list(default_detector.check_many(processed))
    assert "clone" not in [result.verdict for result in results[:2]]
    assert "real" not in [result.verdict for result in results[2:]]
    # A detector that abstained on everything would pass those two.
    assert sum(result.log_odds for result in results[2:]) > sum(result.log_odds for result in results[:2]) + 2


@needs_shared
@pytest.mark.parametrize(
    ("name", "wrong_verdict"),
    [
        ("clipped-clone", "real"),
        ("looped-human", "clone"),
        pytest.param("pitch-shifted-human", "clone", marks=pytest.mark.xfail(reason="a known error in accuracy.md")),
    ],
)
def test_edit_by_another_tool_gives_no_wrong_verdict(default_detector, name, wrong_verdict):
    result = default_detector.check(SHARED / "failing" / "audio" / f"{name}.flac")
    assert result.verdict not in (wrong_verdict, "no_speech")


def test_very_short_speech_gets_no_firm_verdict(default_detector):
    result = default_detector.check(load_audio(EXAMPLE_PATH)[: RATE * 6 // 10])
    assert (result.verdict, result.reason) == ("uncertain", "too_short")


@needs_shared
def test_file_that_declares_ai_is_never_real(default_detector):
    results = list(default_detector.check_many(sorted((SPEECH / "odd" / "labelled").glob("*.mp3"))))
    assert len(results) >= 4
    assert all(result.provenance["declares_ai"] and result.verdict != "real" for result in results)


def test_fast_path_stays_near_fp32(default_detector, fp32_detector, clips):
    sources = [*clips["real"][:2], *clips["clone"][:2]]
    assert fp32_detector.precision == "fp32"
    assert np.abs(compute_log_odds(default_detector, sources) - compute_log_odds(fp32_detector, sources)).mean() < 0.3


def test_score_is_independent_of_threads_and_other_inputs(default_detector):
    sources = [synthesize_speech(seed, 1.3 + 0.44 * seed) for seed in range(5)]
    thread_count = torch.get_num_threads()
    # Some processors' libraries sum the head's products in another order on two threads.
    expected = pytest.approx([default_detector.check(source).log_odds for source in sources], abs=1e-4)
    assert compute_log_odds(default_detector, sources).tolist() == expected
    assert [result.log_odds for result in ThreadPoolExecutor(3).map(default_detector.check, sources)] == expected
    assert torch.get_num_threads() == thread_count


def test_padded_gpu_batches_give_the_same_scores(fp32_detector, monkeypatch):
    sources = [synthesize_speech(seed, 2.06 + 0.25 * seed) for seed in range(3)]
    expected = compute_log_odds(fp32_detector, sources)
    monkeypatch.setattr(fp32_detector, "runner", BatchRunner(fp32_detector.runner.network, Precision()))
    assert compute_log_odds(fp32_detector, sources) == pytest.approx(expected, abs=2e-3)


def test_export_is_the_same_detector_with_its_license(fp32_detector, exported):
    classifier = pipeline("audio-classification", model=exported, trust_remote_code=True, precision="fp32")
    details = classifier(EXAMPLE_PATH, details=True)
    assert details.pop("labels")[0]["label"] == "AIVoice"
    assert details == fp32_detector.check(EXAMPLE_PATH).to_dict()
    assert details["calibrated"]
    for name in ("LICENSE", "README.md"):
        assert "non-commercial" in (exported / name).read_text()
    assert read_json(exported / "evaluation.json")["models"][0]["fingerprint"] in compute_fingerprints(exported)


def test_packing_an_export_reproduces_the_shipped_weights(exported, tmp_path):
    pack_checkpoint(exported, tmp_path)
    assert read_json(tmp_path / "encoder.json") == read_json(DEFAULT_DETECTOR_DIRECTORY / "encoder.json")
    actual, expected = (open_checkpoint(model).load_network().state_dict() for model in (tmp_path, None))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_low_rank_update_is_factorized_and_a_higher_rank_is_rejected():
    torch.manual_seed(1)
    update = 1e-3 * torch.randn(64, 3) @ torch.randn(3, 48)
    factors = factorize_update("weight", update, 3, torch.float16)
    torch.testing.assert_close(factors["weight.up"].float() @ factors["weight.down"].float(), update, atol=2e-5, rtol=0)
    with pytest.raises(ValueError, match=re.escape("the update of weight exceeds rank 2")):
        factorize_update("weight", update, 2, torch.float16)
