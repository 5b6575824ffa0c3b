import numpy as np
import pytest

from airealnet import repeats
from airealnet.repeats import RepeatFilter
from airealnet.vad import Speech, VoiceActivityDetector
from audio_airealnet import SAMPLE_RATE_HZ, load_audio
from real_or_clone.augmentation.effects import add_background
from real_or_clone.augmentation.synthetic_sounds import generate_music
from tests.conftest import SPEECH, needs_shared
from tests.support.marker_runner import create_marker_engine
from tests.support.media import EXAMPLE, encode_with_ffmpeg
from tests.support.voices import synthesize_speech

VAD = VoiceActivityDetector()
WAVEFORM = load_audio(EXAMPLE)
EXCERPT = WAVEFORM[6_400:25_731]  # 1.2 s, and not a whole number of frames.


def find_new_speech(waveform, repeat_filter=None):
    return Speech.concatenate((repeat_filter or RepeatFilter()).drop_repeats(VAD.find([waveform])))


def apply_codec(waveform, format, codec, bitrate):
    samples = (waveform[None] * 30_000).astype(np.int16)
    return load_audio(encode_with_ffmpeg(format, codec, 16_000, samples=samples, codec_options={"b": bitrate}))


@pytest.mark.parametrize("codec", [None, ("ogg", "libopus", "12000"), ("mp3", "libmp3lame", "24000")], ids=str)
@pytest.mark.parametrize(("original", "count"), [(EXCERPT, 5), (WAVEFORM[:96_077], 4)], ids=["loop", "paste"])
def test_only_the_first_copy_is_kept(original, count, codec):
    waveform = apply_codec(np.tile(original, count), *codec) if codec else np.tile(original, count)
    positions = find_new_speech(waveform).positions
    assert (positions < len(original)).sum() > 0.85 * len(original)
    assert (positions >= len(original)).sum() < 0.25 * SAMPLE_RATE_HZ


def test_new_speech_between_scaled_copies_is_kept():
    first, second, third = np.array_split(WAVEFORM, 3)
    pause = np.zeros(5 * SAMPLE_RATE_HZ, np.float32)
    waveform = np.concatenate([first, second, pause, -0.5 * first, third, pause, second])
    assert len(find_new_speech(waveform)) == pytest.approx(len(find_new_speech(WAVEFORM)), abs=0.4 * SAMPLE_RATE_HZ)


def test_speech_without_copies_is_unchanged():
    for waveform in (WAVEFORM, synthesize_speech(0, 20)):
        expected = Speech.concatenate(VAD.find([waveform]))
        np.testing.assert_array_equal(find_new_speech(waveform).positions, expected.positions)


def test_history_is_bounded_and_persists_across_calls(monkeypatch):
    monkeypatch.setattr(repeats, "HISTORY_FRAMES", 700)
    repeat_filter = RepeatFilter()
    lengths = [len(find_new_speech(WAVEFORM, repeat_filter)) for _ in range(6)]
    assert lengths[0] > 7 * SAMPLE_RATE_HZ and sum(lengths[1:]) < 0.25 * SAMPLE_RATE_HZ
    find_new_speech(synthesize_speech(0, 30), repeat_filter)
    assert len(find_new_speech(WAVEFORM, repeat_filter)) == lengths[0]


def test_looped_recording_has_the_speech_duration_of_its_excerpt():
    engine = create_marker_engine()
    expected_s = engine.check(EXCERPT).speech_seconds
    assert engine.check(np.tile(EXCERPT, 20)).speech_seconds == pytest.approx(expected_s, abs=0.1)


@needs_shared
def test_published_originals_have_no_repeats():
    for path in sorted((SPEECH / "originals").glob("*.*"))[::3]:
        if path.suffix != ".csv":
            speech = list(VAD.find([load_audio(path)]))
            assert sum(map(len, RepeatFilter().drop_repeats(speech))) == sum(map(len, speech))


@pytest.mark.parametrize("snr_db", [0, -3])
@pytest.mark.parametrize("seed", range(3))
def test_new_speech_over_looped_music_is_kept(seed, snr_db):
    music = np.resize(generate_music(2 * SAMPLE_RATE_HZ, np.random.default_rng(seed)), len(WAVEFORM))
    speech = Speech(add_background(WAVEFORM, music, snr_db), np.arange(len(WAVEFORM)))
    kept = Speech.concatenate(RepeatFilter().drop_repeats([speech]))
    assert np.square(WAVEFORM[kept.positions]).sum() > 0.9 * np.square(WAVEFORM).sum()
