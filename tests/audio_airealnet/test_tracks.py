"""Every audio track is decoded, at the player's times."""

from collections import defaultdict

import numpy as np
import pytest

from audio_airealnet import NoAudioTrackError, decoding, load_audio, open_audio
from tests.support.media import Pipe, encode_with_ffmpeg, load_example_pcm, measure_correlation, mux_tracks

FIRST, SECOND = np.split(load_example_pcm(seconds=6), 2)
CODECS = {"mp4": "aac", "matroska": "flac", "webm": "libopus", "ogg": "libopus", "mpegts": "aac"}


def read_tracks(source):
    stream = open_audio(source)
    blocks = defaultdict(list)
    for block in stream.iter_tracks():
        blocks[block.track].append(block)
    samples = {track: np.concatenate([block.samples[0] for block in blocks[track]]) for track in blocks}
    times_s = {track: np.concatenate([block.positions for block in blocks[track]]) / 16_000 for track in blocks}
    return stream, samples, times_s


@pytest.mark.parametrize("wrap", [bytes, Pipe])
@pytest.mark.parametrize("format", CODECS)
def test_every_track_is_decoded(format, wrap):
    stream, samples, _ = read_tracks(wrap(mux_tracks(format, CODECS[format], [[(0, FIRST)], [(0, SECOND)]])))
    assert (sorted(samples), stream.warnings, stream.seconds) == ([0, 1], [], pytest.approx(3, abs=0.1))
    priming_samples = 1024 * (format == "mpegts")
    for track, expected in enumerate([FIRST, SECOND]):
        assert measure_correlation(samples[track][priming_samples:], expected) > 0.8


def test_load_audio_returns_the_default_track():
    content = mux_tracks("matroska", "flac", [[(0, FIRST)], [(0, SECOND)]], default_track=1)
    np.testing.assert_array_equal(load_audio(content), SECOND / 32768)


@pytest.mark.parametrize("gap_s", [0.5, 30, 20_000])
@pytest.mark.parametrize("format", ["mp4", "matroska", "webm"])
def test_timestamp_gap_shifts_positions_without_adding_samples(format, gap_s):
    content = mux_tracks(format, "libopus", [[(0, FIRST), (3 + gap_s, SECOND)]])
    stream, samples, times_s = read_tracks(content)
    assert (stream.warnings, len(samples[None])) == ([], pytest.approx(96_000, abs=400))
    assert times_s[None][[16_000, 64_000]] == pytest.approx([1, 4 + gap_s], abs=0.03)
    assert stream.duration_s == pytest.approx(6 + gap_s, abs=0.03)


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_late_track_starts_at_its_timestamp(format):
    stream, _, times_s = read_tracks(mux_tracks(format, "aac", [[(20, FIRST)], [(5, SECOND)]], video=True))
    assert ([times_s[0][0], times_s[1][0]], stream.warnings) == (pytest.approx([20, 5], abs=0.1), [])


@pytest.mark.parametrize(("codec_tag", "reason"), [(b"abcd", "codec is not supported"), (b"apac", "spatial audio")])
def test_unsupported_track_is_reported(codec_tag, reason):
    before, _, after = mux_tracks("mov", "pcm_alaw", [[(0, FIRST)], [(0, SECOND)]]).rpartition(b"alaw")
    stream, samples, _ = read_tracks(before + codec_tag + after)
    [warning] = stream.warnings
    assert (list(samples), warning["code"]) == ([0], "undecodable_track")
    assert reason in warning["message"]


def test_tracks_beyond_the_limit_are_reported(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_TRACKS", 2)
    stream, samples, _ = read_tracks(mux_tracks("matroska", "flac", [[(0, FIRST)]] * 3))
    assert sorted(samples) == [0, 1]
    assert stream.warnings[0]["message"] == "Audio track 3 was not analyzed: the limit is 2 tracks."


def test_video_without_audio_has_its_own_error():
    with pytest.raises(NoAudioTrackError):
        open_audio(encode_with_ffmpeg("mp4", "aac", samples=np.zeros((1, 0), np.int16), video=True))
