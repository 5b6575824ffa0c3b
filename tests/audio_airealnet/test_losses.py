"""Audio that is not decoded is reported in `warnings`, and valid files have none."""

import errno
import io
import struct
from functools import cache

import numpy as np
import pytest

from audio_airealnet import AudioError, load_audio, open_audio
from tests.support.labelled_media import append_riff_chunk
from tests.support.media import Pipe, encode_with_ffmpeg, encode_with_soundfile, load_example_pcm, make_amr

DURATION_S = 8
FORMATS = {
    "opus": ("ogg", "libopus", {}),
    "webm": ("webm", "libopus", {}),
    "live webm": ("webm", "libopus", {"to_pipe": True, "live": "1", "cluster_time_limit": "1000"}),
    "fragmented mp4": ("mp4", "aac", {"movflags": "empty_moov", "frag_duration": "500000"}),
    "mp3": ("mp3", "libmp3lame", {}),
    "mp3 without xing": ("mp3", "libmp3lame", {"write_xing": "0"}),
    "adts": ("adts", "aac", {}),
    "flac": ("flac", "flac", {}),
    "mpegts": ("mpegts", "mp2", {}),
    "avi": ("avi", "libmp3lame", {}),
    "flv": ("flv", "aac", {}),
}


@cache
def encode_format(name):
    format, codec, options = FORMATS[name]
    return encode_with_ffmpeg(format, codec, 16_000, samples=load_example_pcm(seconds=DURATION_S)[None], **options)


def read_stream(source):
    list(stream := open_audio(source))
    return stream


def get_codes(stream):
    return [warning["code"] for warning in stream.warnings]


def fill_with_zeros(content, start_fraction, end_fraction):
    start = round(start_fraction * len(content))
    end = round(end_fraction * len(content))
    return content[:start] + bytes(end - start) + content[end:]


def build_id3_tag(size):
    return b"ID3\4\0\0" + bytes(size >> shift & 127 for shift in (21, 14, 7, 0)) + bytes(size)


@pytest.mark.parametrize("wrap", [bytes, Pipe])
@pytest.mark.parametrize("name", FORMATS)
def test_zero_filled_ranges_are_reported(name, wrap):
    content = encode_format(name)
    intact = read_stream(wrap(content))
    assert (intact.warnings, intact.duration_s) == ([], pytest.approx(DURATION_S, abs=0.2))
    assert get_codes(read_stream(wrap(fill_with_zeros(content, 0.6, 1))))[0] == "truncated"
    assert read_stream(wrap(fill_with_zeros(content, 0.4, 0.6))).warnings


@pytest.mark.parametrize("codec", ["aac", "libopus", "alac"])
def test_undecodable_mp4_packets_are_measured_and_keep_later_times(codec, tmp_path):
    samples = load_example_pcm(seconds=DURATION_S)[None]
    content = encode_with_ffmpeg("mp4", codec, 16_000, samples=samples, path=tmp_path / "a.mp4", movflags="faststart")
    assert read_stream(fill_with_zeros(content, 0.5, 1)).truncated
    stream = read_stream(fill_with_zeros(content, 0.4, 0.6))
    [warning] = stream.warnings
    assert (warning["code"], stream.truncated) == ("undecodable_audio", False)
    assert float(warning["message"].split()[1]) == pytest.approx(DURATION_S - stream.seconds, abs=0.1)
    assert stream.duration_s == pytest.approx(DURATION_S, abs=0.1)


def test_xhe_aac_failure_gives_advice(monkeypatch):
    """FFmpeg has no xHE-AAC encoder, so the failing packets are AAC-LC and the profile check is stubbed."""
    from audio_airealnet import packets

    assert packets._is_usac(bytes.fromhex("f9464322")) and not packets._is_usac(bytes.fromhex("1408"))
    monkeypatch.setattr(packets, "_is_usac", lambda _: True)
    content = encode_with_ffmpeg("mp4", "aac", 16_000)
    assert "xHE-AAC" in read_stream(fill_with_zeros(content, 0.2, 0.6)).warnings[0]["message"]


@pytest.mark.parametrize("name", ["mp3", "mp3 without xing", "adts"])
def test_tags_and_seams_are_not_losses(name):
    cover_art = np.random.default_rng(0).bytes(30_000).replace(b"\xff", b"\xfe")
    ape_tag = b"APETAGEX" + struct.pack("<II", 2000, len(cover_art)) + bytes(16) + cover_art
    content = encode_format(name)
    for tagged in (content + ape_tag + b"TAG" + bytes(125), (build_id3_tag(20_000) + content) * 12):
        assert read_stream(tagged).warnings == []


@pytest.mark.parametrize("name", ["mp3", "opus", "webm", "flac"])
def test_zero_padding_after_declared_end_is_not_a_loss(name):
    assert read_stream(encode_format(name) + bytes(20_000)).warnings == []


def test_amr_dtx_frames_are_a_gap_without_warning():
    silence = (b"\x44" + bytes(5) + b"\x7c" * 7) * 25
    stream = read_stream(make_amr() + silence + make_amr().removeprefix(b"#!AMR\n") + silence)
    assert (stream.seconds, stream.duration_s, stream.warnings) == (pytest.approx(6), pytest.approx(10), [])


@pytest.mark.parametrize("wrap", [bytes, Pipe])
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_U8", "ULAW", "FLOAT"])
def test_audio_after_stale_wav_length_is_decoded(subtype, wrap):
    content = encode_with_soundfile(load_example_pcm() / 32768, subtype=subtype)
    offset = content.index(b"data") + 4
    stale = content[:offset] + struct.pack("<I", 16_000) + content[offset + 4 :]
    stream = open_audio(wrap(stale))
    np.testing.assert_array_equal(np.concatenate(list(stream)), load_audio(content))
    assert stream.warnings == []


@pytest.mark.parametrize("wrap", [bytes, Pipe])
def test_metadata_after_wav_data_is_not_decoded(wrap):
    wav = encode_with_soundfile(load_example_pcm())
    for content in (append_riff_chunk(wav, b"LIST", b"INFO" + bytes(9_000)), wav + build_id3_tag(9_000)):
        stream = read_stream(wrap(content))
        assert (stream.seconds, stream.warnings) == (3, [])


@pytest.mark.parametrize("format", ["AIFF", "CAF"])
def test_audio_after_stale_length_in_other_formats_is_reported(format):
    content = encode_with_soundfile(load_example_pcm(), format=format)
    assert get_codes(read_stream(content + bytes(100) + load_example_pcm().tobytes())) == ["unread_data"]


def test_concatenated_wav_and_m4a_files_are_decoded_or_reported():
    wav = encode_with_soundfile(load_example_pcm())
    for content in (wav, encode_with_ffmpeg("ipod", "aac")):
        stream = read_stream(content * 2)
        assert (stream.seconds, stream.warnings) == (pytest.approx(6, abs=0.1), [])
    assert get_codes(read_stream(Pipe(wav * 2))) == ["unread_data"]


@pytest.mark.parametrize(("format", "codec"), [("flv", "aac"), ("asf", "wmav2"), ("wv", "wavpack"), ("tta", "tta")])
def test_file_that_the_demuxer_does_not_reach_is_decoded_or_reported(format, codec):
    content = encode_with_ffmpeg(format, codec, codec_options={"b": "64000"})
    for source, seconds, expected_codes in [
        (content, 3, []),
        (Pipe(content), 3, []),
        (content * 3, 9, []),
        (content + build_id3_tag(300_000) + content, 6, []),
        (Pipe(content * 2), 3, ["unread_data"]),
    ]:
        stream = read_stream(source)
        assert (stream.seconds, get_codes(stream)) == (pytest.approx(seconds, abs=0.15), expected_codes)


@pytest.mark.parametrize("wrap", [bytes, Pipe])
@pytest.mark.parametrize(("format", "codec"), [("avi", "libmp3lame"), ("asf", "wmav2"), ("flv", "aac")])
def test_file_shorter_than_its_declared_size_is_truncated(format, codec, wrap):
    content = encode_with_ffmpeg(format, codec, codec_options={"b": "64000"})
    assert read_stream(wrap(content[: len(content) * 3 // 5])).truncated
    without_size = encode_with_ffmpeg(format, codec, codec_options={"b": "64000"}, to_pipe=True)
    for complete in (content, without_size):
        assert read_stream(wrap(complete)).warnings == []


def test_wavpack_block_after_corruption_is_not_another_file():
    content = encode_with_ffmpeg("wv", "wavpack", samples=load_example_pcm(48_000, DURATION_S)[None])
    corrupt = fill_with_zeros(content, 0.3, 0.6)
    assert read_stream(corrupt).truncated
    assert read_stream(corrupt + content).truncated


@pytest.mark.parametrize("error", [OSError("/home/ann/case 12/a.wav: gone"), OSError(errno.EIO, "I/O", "/home/ann/a")])
def test_read_error_message_has_no_path(error):
    class FailingFile(io.BytesIO):
        def read1(self, count):
            raise error

    with pytest.raises(AudioError, match=r"can't read the file: (OSError|i/o)$"):
        load_audio(FailingFile(encode_with_soundfile(load_example_pcm())))
