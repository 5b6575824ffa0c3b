"""Tracks, channels, echo and timestamp gaps, from the file to the result."""

import numpy as np
import pytest

from audio_airealnet import SAMPLE_RATE_HZ
from tests.support.marker_runner import create_marker_engine, synthesize_clone
from tests.support.media import Pipe, encode_with_ffmpeg, mux_tracks
from tests.support.voices import synthesize_speech


@pytest.fixture(scope="module")
def engine():
    return create_marker_engine()


def convert_to_pcm(waveform):
    return (waveform * 30_000).astype(np.int16)


def delay(waveform, seconds):
    return np.pad(waveform, (round(seconds * SAMPLE_RATE_HZ), 0))[: len(waveform)]


def add_noise(channels):
    return np.array(channels) + 1e-4 * np.random.default_rng(0).standard_normal(np.shape(channels))


def get_verdicts(result):
    return {(side.track, side.channel): side.verdict for side in result.sides}


@pytest.mark.parametrize("gain_db", [-20, -30])
@pytest.mark.parametrize("crosstalk", [0, 0.01])
def test_quiet_overlapping_channel_is_scored_separately(engine, gain_db, crosstalk):
    real = synthesize_speech(0, 6)
    result = engine.check(add_noise([real, 10 ** (gain_db / 20) * synthesize_clone(1, 6) + crosstalk * real]))
    assert get_verdicts(result) == {(None, 0): "real", (None, 1): "clone"}


def test_quiet_channel_among_four_is_scored_separately(engine):
    silence = np.zeros(6 * SAMPLE_RATE_HZ)
    result = engine.check(add_noise([synthesize_speech(0, 6), silence, 0.1 * synthesize_clone(1, 6), silence]))
    assert get_verdicts(result) == {(None, 0): "real", (None, 2): "clone"}


@pytest.mark.parametrize(("gain", "delay_s"), [(0.1, 0.15), (0.3, 0.6), (0.03, 0.02)])
def test_delayed_echo_is_not_attributed_to_the_other_channel(engine, gain, delay_s):
    silence = np.zeros(5 * SAMPLE_RATE_HZ)
    real = np.concatenate([synthesize_speech(0, 5), silence, synthesize_speech(2, 5), silence])
    clone = np.concatenate([silence, synthesize_clone(1, 5), silence, synthesize_clone(3, 5)])
    result = engine.check(add_noise([real + gain * delay(clone, delay_s), clone + gain * delay(real, delay_s)]))
    assert get_verdicts(result) == {(None, 0): "real", (None, 1): "clone"}
    assert result.speech_seconds == pytest.approx(20, abs=1)


@pytest.mark.parametrize(("gain", "delay_s"), [(0.1, 0.15), (1, 0.025), (0.5, 0.4)])
def test_delayed_copy_of_one_speaker_is_not_a_side(engine, gain, delay_s):
    speech = synthesize_speech(0, 9)
    assert engine.check(add_noise([speech, gain * delay(speech, delay_s)])).sides == []


def test_panned_voice_under_independent_noise_is_not_a_side(engine):
    speech = synthesize_speech(0, 9)
    noise = 0.005 * np.random.default_rng(0).standard_normal((2, len(speech)))
    assert engine.check(np.stack([speech, 0.1 * speech]) + noise).sides == []


@pytest.mark.parametrize("real_s", [4, 70])
def test_every_track_is_a_side(engine, real_s):
    tracks = [[(0, convert_to_pcm(synthesize_speech(0, real_s)))], [(2, convert_to_pcm(synthesize_clone(1, 4)))]]
    result = engine.check(mux_tracks("matroska", "flac", tracks))
    assert (result.verdict, get_verdicts(result)) == ("clone", {(0, None): "real", (1, None): "clone"})
    [span] = result.suspect
    assert (span.track, span.start_s, span.end_s) == (1, pytest.approx(2, abs=0.2), pytest.approx(6, abs=0.2))


def test_spans_have_player_times_after_a_gap(engine):
    segments = [(0, convert_to_pcm(synthesize_speech(0, 6))), (36, convert_to_pcm(synthesize_clone(1, 4)))]
    content = mux_tracks("matroska", "pcm_s16le", [segments])
    result = engine.check(content)
    assert [result.suspect[0].start_s, result.suspect[0].end_s, result.seconds] == pytest.approx([36, 40, 40], abs=0.2)
    assert [start_s for start_s, _ in engine.listen(Pipe(content))] == pytest.approx([0, 4, 38])


def test_undecoded_audio_prevents_the_verdict_real(engine):
    content = encode_with_ffmpeg("flac", "flac", 16_000, samples=convert_to_pcm(synthesize_speech(0, 9))[None])
    assert engine.check(content).verdict == "real"
    start = len(content) // 2
    corrupt = content[:start] + bytes(start // 4) + content[start + start // 4 :]
    result = engine.check(corrupt)
    assert (result.verdict, [warning["code"] for warning in result.warnings]) == ("uncertain", ["undecodable_audio"])
    *_, (_, last) = engine.listen(Pipe(corrupt))
    assert last.running["verdict"] == "uncertain"
