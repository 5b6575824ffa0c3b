import contextlib
import io
import sys
from functools import cache

import numpy as np
import pysilk
import pytest
from hypothesis import given
from hypothesis import strategies as st

from audio_airealnet import AudioError, load_audio, open_audio
from audio_airealnet.raw_formats import MAX_SILK_FRAMES_PER_PACKET
from tests.support.media import Pipe, load_example_pcm, measure_correlation


@cache
def encode_wechat_file():
    pysilk.encode(io.BytesIO(load_example_pcm(24_000).tobytes()), file := io.BytesIO(), 24_000, 24_000)
    return file.getvalue()


def test_all_header_variants_give_the_same_waveform():
    waveform = load_audio(encode_wechat_file())
    assert len(waveform) == 48_000 and measure_correlation(waveform[80:], load_example_pcm()) > 0.7
    content = encode_wechat_file()
    prefixed = [prefix + content[1:] for prefix in (b"\0", b"\1", b"\2", b"\3", b"#!AMR\n\2")]
    for source in (*prefixed, content[1:] + b"\xff\xff", Pipe(content)):
        stream = open_audio(source)
        np.testing.assert_array_equal(np.concatenate(list(stream)), waveform)
        assert (stream.codec, stream.warnings) == ("silk", [])


def test_truncated_file_decodes_up_to_its_end():
    list(stream := open_audio(encode_wechat_file()[:-5]))
    assert (stream.seconds, stream.truncated) == (2.98, True)


def test_errors_name_the_cause(monkeypatch):
    content = encode_wechat_file()
    with pytest.raises(AudioError, match="too long"):
        open_audio(content, max_seconds=2)
    monkeypatch.setitem(sys.modules, "pysilk.backends.cffi", None)
    with pytest.raises(AudioError, match="pip install silk-python"):
        open_audio(content)


@given(st.integers(0, 2**32))
def test_fuzzed_file_gives_bounded_audio_or_audio_error(seed):
    rng = np.random.default_rng(seed)
    data = np.frombuffer(encode_wechat_file(), np.uint8).copy()
    data[rng.integers(10, len(data), size=4)] = rng.integers(256, size=4)
    with contextlib.suppress(AudioError):
        assert len(load_audio(data.tobytes())) <= 48_000 * MAX_SILK_FRAMES_PER_PACKET


def encode_packets(samples, packet_ms, use_dtx=False):
    """`pysilk.encode` writes only 20 ms packets, so this calls the SDK."""
    from pysilk.backends.cffi import ffi, lib

    lib.SKP_Silk_SDK_Get_Encoder_Size(state_size := ffi.new("int32_t *"))
    state = ffi.new("char[]", state_size[0])
    lib.SKP_Silk_SDK_InitEncoder(state, ffi.new("SKP_SILK_SDK_EncControlStruct *"))
    packet_samples = 24 * packet_ms
    control = ffi.new("SKP_SILK_SDK_EncControlStruct *", [24_000, 24_000, packet_samples, 24_000, 0, 0, 0, use_dtx])
    packets = []
    for start in range(0, len(samples) - packet_samples + 1, packet_samples):
        payload = ffi.new("uint8_t[]", 1250)
        length = ffi.new("int16_t *", 1250)
        pcm = ffi.from_buffer("int16_t[]", samples[start : start + packet_samples])
        assert lib.SKP_Silk_SDK_Encode(state, control, pcm, packet_samples, payload, length) == 0
        packets.append(ffi.buffer(payload, length[0])[:])
    return packets


def frame_packets(packets):
    return b"#!SILK_V3" + b"".join(len(packet).to_bytes(2, "little") + packet for packet in packets)


@pytest.mark.parametrize("packet_ms", [20, 40, 60, 80, 100])
def test_long_and_dtx_packets_are_decoded_in_time(packet_ms):
    speech = load_example_pcm(24_000, 2.4)
    packets = encode_packets(np.concatenate([speech, np.zeros(4 * len(speech), np.int16), speech]), packet_ms, True)
    assert b"" in packets
    stream = open_audio(frame_packets(packets))
    waveform = np.concatenate(list(stream))
    assert (stream.seconds, stream.warnings) == (pytest.approx(14.4), [])
    assert measure_correlation(waveform[12 * 16_000 + 80 :], load_example_pcm()) > 0.7


def test_zero_filled_tail_is_not_dtx():
    list(stream := open_audio(encode_wechat_file() + bytes(10_000)))
    assert (stream.seconds, stream.truncated) == (3, True)


def test_concatenated_files_are_decoded():
    list(stream := open_audio(encode_wechat_file() + b"\xff\xff" + encode_wechat_file() * 2))
    assert (stream.seconds, stream.warnings) == (9, [])
