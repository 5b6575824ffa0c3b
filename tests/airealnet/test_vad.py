import numpy as np
import pandas as pd
import pytest
import soxr
from hypothesis import given
from hypothesis import strategies as st

from airealnet.vad import (
    MIN_SPEECH_SAMPLES,
    Speech,
    VoiceActivityDetector,
    dilate_runs,
    is_narrowband,
    split_into_chunks,
)
from audio_airealnet import SAMPLE_RATE_HZ as RATE
from audio_airealnet import load_audio
from real_or_clone.augmentation import codecs
from tests.conftest import SHARED, SPEECH, needs_shared
from tests.support.media import EXAMPLE
from tests.support.sounds import NON_SPEECH_GENERATORS

VAD = VoiceActivityDetector()
LONG_WAVEFORM = np.tile(load_audio(EXAMPLE), 3)


def extract_speech(*blocks):
    return Speech.concatenate(VAD.find(blocks))


@pytest.mark.parametrize("name", NON_SPEECH_GENERATORS)
def test_non_speech_sounds_have_no_speech(name):
    assert len(extract_speech(NON_SPEECH_GENERATORS[name]().astype(np.float32))) < MIN_SPEECH_SAMPLES


@needs_shared
def test_loud_high_voices_are_detected():
    lengths = [len(extract_speech(load_audio(path))) for path in (SPEECH / "odd" / "missed-speech").iterdir()]
    assert len(lengths) == 4 and min(lengths) > 0.9 * RATE


@needs_shared
def test_recorded_music_has_no_speech():
    music = pd.read_csv(SHARED / "sounds" / "manifest.csv").query("kind == 'music' and split == 'train'").path[::4]
    assert max(len(extract_speech(load_audio(SHARED / "sounds" / path))) for path in music) < MIN_SPEECH_SAMPLES


def test_speech_keeps_its_positions():
    speech = extract_speech(LONG_WAVEFORM)
    assert len(speech) > 0.85 * len(LONG_WAVEFORM)
    assert (np.diff(speech.positions) > 0).all()
    np.testing.assert_array_equal(speech.samples, LONG_WAVEFORM[speech.positions])


@pytest.mark.parametrize("block_samples", [1_601, 131_072, 200_000])
def test_result_is_independent_of_block_size(block_samples):
    blocks = np.split(LONG_WAVEFORM, range(block_samples, len(LONG_WAVEFORM), block_samples))
    np.testing.assert_array_equal(extract_speech(*blocks).positions, extract_speech(LONG_WAVEFORM).positions)


def test_result_is_independent_of_level_and_leading_silence():
    expected = extract_speech(LONG_WAVEFORM).positions
    np.testing.assert_array_equal(extract_speech(LONG_WAVEFORM / 1024).positions, expected)
    np.testing.assert_array_equal(extract_speech(np.pad(LONG_WAVEFORM, (12_345, 0))).positions, expected + 12_345)


def test_noisy_pause_is_removed():
    pause = 1e-3 * np.random.default_rng(0).standard_normal(20 * RATE).astype(np.float32)
    positions = extract_speech(LONG_WAVEFORM[: 5 * RATE], pause, LONG_WAVEFORM[5 * RATE : 10 * RATE]).positions
    assert ((positions > 5 * RATE) & (positions < 25 * RATE)).sum() < 0.5 * RATE
    assert (positions > 25 * RATE).sum() > 4 * RATE


def test_short_runs_are_dropped_and_long_runs_padded():
    voiced = np.array([flag == "#" for flag in "..####.......#####......"])
    assert "".join(".#"[int(flag)] for flag in dilate_runs(voiced)) == "..........###########..."


@given(st.lists(st.integers(0, 20 * RATE), max_size=5))
def test_chunks_cover_all_speech_with_minimum_length(sizes):
    total = sum(sizes)
    speech = Speech(np.zeros(total, np.float32), np.arange(total))
    parts = [speech[start - size : start] for size, start in zip(sizes, np.cumsum(sizes), strict=True)]
    chunks = list(split_into_chunks(parts, 12.0))
    if total < MIN_SPEECH_SAMPLES:
        assert chunks == []
        return
    assert [is_last for _, is_last in chunks] == [False] * (len(chunks) - 1) + [True]
    np.testing.assert_array_equal(Speech.concatenate(chunk for chunk, _ in chunks).positions, speech.positions)
    assert all(min(total, 3 * RATE) <= len(chunk) <= 12 * RATE for chunk, _ in chunks)


def test_telephone_codecs_are_narrowband(speech_rows):
    clips = [load_audio(path) for path in speech_rows.path[:20]]
    assert not any(map(is_narrowband, clips))
    assert all(is_narrowband(codecs.apply_codec(clip, "mulaw")) for clip in clips)
    assert sum(is_narrowband(codecs.apply_codec(clip, "opus", 12_000, 8_000)) for clip in clips) >= 19


@needs_shared
def test_raised_high_voices_are_detected():
    waveforms = map(load_audio, (SPEECH / "odd" / "missed-speech").iterdir())
    assert min(len(extract_speech(soxr.resample(waveform, 1.3, 1))) for waveform in waveforms) > 0.5 * RATE
