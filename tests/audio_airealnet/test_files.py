import contextlib
import io
import os
import struct
import threading
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from audio_airealnet import AUDIO_SUFFIXES, AudioError, load_audio, open_audio
from audio_airealnet.reading import get_file_name
from tests.conftest import SPEECH, needs_shared
from tests.support.media import EXAMPLE, Pipe, encode_with_ffmpeg, encode_with_soundfile, load_example_pcm, make_amr

ID3V1_TAG = b"TAG" + bytes(125)

# Each is three seconds long.
FILES = {
    "whatsapp.opus": lambda: encode_with_ffmpeg("opus", "libopus"),
    "vorbis.oga": lambda: encode_with_soundfile(load_example_pcm(44_100), 44_100, "OGG", "VORBIS"),
    "iphone.m4a": lambda: encode_with_ffmpeg("ipod", "aac", 44_100),
    "fragments.mp4": lambda: encode_with_ffmpeg("mp4", "aac", movflags="empty_moov", frag_duration="500000"),
    "imessage.caf": lambda: encode_with_ffmpeg("caf", "alac"),
    "pcm.caf": lambda: encode_with_soundfile(load_example_pcm(), format="CAF"),
    "phone.amr": make_amr,
    "phone.3gp": lambda: make_amr("3gp"),
    "browser.webm": lambda: encode_with_ffmpeg("webm", "libopus", to_pipe=True, live="1"),
    "saved.webm": lambda: encode_with_ffmpeg("webm", "libopus"),
    "video.mp4": lambda: encode_with_ffmpeg("mp4", "aac", video=True),
    "video.mkv": lambda: encode_with_ffmpeg("matroska", "flac", video=True),
    "mulaw.wav": lambda: encode_with_soundfile(load_example_pcm(8_000), 8_000, subtype="ULAW"),
    "studio.wav": lambda: encode_with_soundfile(load_example_pcm(96_000), 96_000, subtype="PCM_24"),
    "large.rf64": lambda: encode_with_soundfile(load_example_pcm(), format="RF64"),
    "large.w64": lambda: encode_with_soundfile(load_example_pcm(), format="W64"),
    "mac.aiff": lambda: encode_with_soundfile(load_example_pcm(), format="AIFF"),
    "sun.au": lambda: encode_with_soundfile(load_example_pcm(), format="AU"),
    "corpus.sph": lambda: encode_with_soundfile(load_example_pcm(), format="NIST"),
    "plain.flac": lambda: encode_with_soundfile(load_example_pcm(), format="FLAC"),
    "piped.flac": lambda: encode_with_ffmpeg("flac", "flac", to_pipe=True),
    "piped.wav": lambda: encode_with_ffmpeg("wav", "pcm_s16le", to_pipe=True),
    "lame.mp3": lambda: encode_with_ffmpeg("mp3", "libmp3lame", 44_100),
    "bare.mp3": lambda: encode_with_ffmpeg("mp3", "libmp3lame", 24_000, write_xing="0", id3v2_version="0"),
    "memo.qta": lambda: encode_with_ffmpeg("mov", "aac"),
    "adts.aac": lambda: encode_with_ffmpeg("adts", "aac"),
}
INDEX_AT_END = ["iphone.m4a", "imessage.caf", "phone.3gp", "video.mp4", "memo.qta"]


@cache
def get_content(name):
    return FILES[name]()


def read_stream(source):
    stream = open_audio(source)
    waveform = np.concatenate(list(stream))
    assert waveform.dtype == np.float32
    assert stream.seconds == len(waveform) / 16_000
    return stream, waveform


@pytest.mark.parametrize("name", FILES)
def test_valid_file_decodes_fully_from_every_source_type(name, tmp_path):
    assert f".{name.partition('.')[2]}" in AUDIO_SUFFIXES
    path = tmp_path / "concat:note vocale à 10:30 %d.txt"
    path.write_bytes(get_content(name))
    stream, waveform = read_stream(path)
    assert (stream.seconds, stream.warnings, stream.live) == (pytest.approx(3, abs=0.08), [], False)
    if not name.startswith("phone"):
        start = load_example_pcm()[:32_000].astype(float)
        correlation = np.abs(np.correlate(waveform[:34_000], start)).max()
        assert correlation > 0.9 * np.linalg.norm(start) * np.linalg.norm(waveform[:32_000])

    with path.open("rb") as file:
        for source in (str(path), get_content(name), file, file, {"bytes": get_content(name), "path": "gone.wav"}):
            np.testing.assert_array_equal(load_audio(source), waveform)
        assert not file.closed
    piped, piped_waveform = read_stream(Pipe(get_content(name)))
    assert not piped.warnings
    np.testing.assert_array_equal(piped_waveform[:47_000], waveform[:47_000])


@pytest.mark.parametrize("name", ["lame.mp3", "bare.mp3", "adts.aac", "piped.flac", "browser.webm", "iphone.m4a"])
def test_trailing_id3v1_tag_is_not_truncation(name):
    assert not read_stream(get_content(name) + ID3V1_TAG)[0].warnings


@pytest.mark.parametrize("name", sorted(FILES.keys() - {*INDEX_AT_END, "piped.wav"}))
def test_truncated_file_decodes_up_to_its_end(name):
    stream, waveform = read_stream(get_content(name)[: len(get_content(name)) * 4 // 5 + 5])
    assert stream.truncated and stream.warnings[0]["code"] == "truncated"
    assert 0.9 < stream.seconds < 2.8
    np.testing.assert_array_equal(waveform[:12_000], load_audio(get_content(name))[:12_000])


@pytest.mark.parametrize("name", ["whatsapp.opus", "studio.wav", "plain.flac", "lame.mp3", "saved.webm"])
def test_truncated_pipe_is_flagged(name):
    assert read_stream(Pipe(get_content(name)[: len(get_content(name)) * 4 // 5]))[0].truncated


def test_truncated_m4a_requires_its_index(tmp_path):
    index_first = encode_with_ffmpeg("ipod", "aac", path=tmp_path / "a.m4a", movflags="faststart")
    assert not read_stream(index_first)[0].warnings
    assert read_stream(index_first[:-5000])[0].truncated
    for name in INDEX_AT_END:
        with pytest.raises(AudioError, match="truncated"):
            load_audio(get_content(name)[: len(get_content(name)) // 2])


@pytest.mark.parametrize("length", [0, 0x7FFFF000, 0x80000000, 0xFFFFFFFF, 96_044])
def test_wav_with_placeholder_length_is_complete(length):
    wav = bytearray(encode_with_soundfile(load_example_pcm()))
    wav[40:44] = struct.pack("<I", length)
    for source in (wav, Pipe(wav)):
        stream, _ = read_stream(source)
        assert (stream.seconds, stream.warnings) == (3, [])


def test_ogg_without_final_page_is_complete():
    ogg = get_content("whatsapp.opus")
    assert not read_stream(ogg[: ogg.rindex(b"OggS")])[0].warnings


@needs_shared
def test_published_originals_have_no_warnings():
    paths = [path for path in (SPEECH / "originals").iterdir() if path.suffix in AUDIO_SUFFIXES]
    assert len(paths) == 26
    assert not any(read_stream(path)[0].warnings for path in paths)


@needs_shared
def test_concatenated_mp3s_from_a_speech_service():
    stream, _ = read_stream(SPEECH / "odd" / "joined-26s.mp3")
    assert (stream.seconds, stream.warnings, stream.codec) == (pytest.approx(26.2, abs=0.1), [], "mp3")


@pytest.mark.parametrize(
    ("format", "codec", "rates_hz"),
    [
        ("mp3", "libmp3lame", (44_100, 16_000, 48_000)),
        ("adts", "aac", (44_100, 16_000, 48_000)),
        ("ogg", "libopus", (48_000,) * 3),
    ],
)
def test_concatenated_files_may_change_rate_and_channels(format, codec, rates_hz):
    parts = [
        encode_with_ffmpeg(format, codec, rate_hz, samples=np.stack([load_example_pcm(rate_hz)] * channels))
        for rate_hz, channels in zip(rates_hz, (1, 2, 1), strict=True)
    ]
    stream, waveform = read_stream(b"".join(parts))
    assert (stream.seconds, stream.warnings) == (pytest.approx(9, abs=0.3), [])
    assert stream.source_rate_hz == rates_hz[0]
    excerpt = load_example_pcm()[4_000:12_000].astype(float)
    correlation = [np.correlate(third[:16_000], excerpt).max() for third in np.array_split(waveform, 3)]
    assert min(correlation) > 0.6 * max(correlation)


def test_chained_ogg_streams_may_change_codec():
    opus = get_content("whatsapp.opus")
    vorbis = get_content("vorbis.oga")
    narrowband = encode_with_soundfile(load_example_pcm(8_000), 8_000, "OGG", "VORBIS")
    for parts in ([opus, opus], [vorbis, opus, narrowband], [vorbis, narrowband], [vorbis, vorbis]):
        stream, _ = read_stream(b"".join(parts))
        assert (stream.seconds, stream.warnings) == (pytest.approx(3 * len(parts), abs=0.1), [])


def test_corrupt_frame_loses_only_that_frame():
    flac = bytearray(get_content("plain.flac"))
    flac[20_000:20_200] = bytes(200)
    assert 2.4 < read_stream(flac)[0].seconds <= 3


@pytest.mark.parametrize("rate_hz", [16_000, 44_100])
def test_lossless_formats_give_identical_waveforms(rate_hz):
    samples = load_example_pcm(rate_hz)
    expected = load_audio({"array": samples, "sampling_rate": rate_hz})
    files = [
        encode_with_soundfile(samples / 32768 if subtype in ("FLOAT", "DOUBLE") else samples, rate_hz, format, subtype)
        for format, subtypes in {
            "WAV": ["PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"],
            "FLAC": ["PCM_16", "PCM_24"],
            "AIFF": ["PCM_16"],
            "CAF": ["PCM_24"],
            "NIST": ["PCM_16"],
        }.items()
        for subtype in subtypes
    ]
    files += [encode_with_ffmpeg(*arguments, rate_hz) for arguments in [("ipod", "alac"), ("ogg", "flac")]]
    for file in files:
        np.testing.assert_array_equal(load_audio(file), expected)


@pytest.mark.parametrize(
    ("gains", "level"),
    [((1, 1), 1), ((1, -1), 1), ((1, 0), 1 / 2), ((0, 1), 1 / 2), ((0, 0, 1, -1, 0, 1, 0, -1), 1 / 2)],
)
def test_silent_or_inverted_channels_change_only_the_level(gains, level):
    samples = np.concatenate([np.zeros(30_000, np.int16), load_example_pcm(44_100)])
    channels = np.outer(samples, gains).astype(np.int16)
    expected = level * load_audio(encode_with_soundfile(samples, 44_100))
    for source in (
        encode_with_soundfile(channels, 44_100),
        encode_with_soundfile(channels, 44_100, "FLAC"),
        {"array": channels, "sampling_rate": 44_100},
    ):
        np.testing.assert_array_equal(load_audio(source), expected)


def test_independent_channels_are_averaged():
    channels = np.stack([load_example_pcm(), np.roll(load_example_pcm(), 20_000)], axis=1)
    np.testing.assert_allclose(load_audio(encode_with_soundfile(channels)), channels.mean(axis=1) / 32768, atol=1e-6)


def test_polarity_inversion_mid_recording_does_not_cancel_speech():
    channels = np.concatenate(
        [np.outer(load_example_pcm() // 8, (1, 1)), np.outer(load_example_pcm(), (1, -1))]
    ).astype(np.int16)
    np.testing.assert_array_equal(load_audio(channels)[-40_000:], load_example_pcm()[-40_000:] / 32768)


def test_non_utf8_tags_are_accepted():
    flac = encode_with_ffmpeg("flac", "flac").replace(b"Lavf", b"caf\xe9")
    assert read_stream(flac)[0].seconds == 3


@pytest.mark.parametrize(
    ("name", "max_delay_s"),
    [("mulaw.wav", 0.5), ("piped.wav", 0.8), ("browser.webm", 0.7), ("lame.mp3", 0.6), ("adts.aac", 0.8)],
)
def test_pipe_yields_blocks_incrementally(name, max_delay_s):
    pipe = Pipe(get_content(name))
    stream = open_audio(pipe)
    next(iter(stream))
    assert stream.live
    assert 3 * pipe.sent_bytes / len(get_content(name)) < max_delay_s


def test_fifo_yields_blocks_before_writer_closes(tmp_path):
    os.mkfifo(fifo := tmp_path / "microphone")
    received = threading.Event()
    wait_results = []

    def write_recording():
        with fifo.open("wb", buffering=0) as file:
            file.write(get_content("mulaw.wav")[:8_000])
            wait_results.append(received.wait(timeout=30))
            file.write(get_content("mulaw.wav")[8_000:])

    threading.Thread(target=write_recording).start()
    stream = open_audio(fifo)
    for _ in stream:
        received.set()
    assert (wait_results, stream.seconds) == ([True], 3)


def test_keyboard_interrupt_propagates_from_pipe():
    class InterruptedPipe(Pipe):
        def read(self, count):
            if self.sent_bytes > 10_000:
                raise KeyboardInterrupt
            return super().read(count)

    with pytest.raises(KeyboardInterrupt):
        load_audio(InterruptedPipe(get_content("mulaw.wav")))


def test_higher_output_rate_keeps_the_upper_band():
    tone = np.sin(2 * np.pi * 10_000 * np.arange(48_000) / 48_000)
    wav = encode_with_soundfile(tone, 48_000)
    assert load_audio(wav, rate_hz=24_000).std() == pytest.approx(tone.std(), rel=0.01)
    assert load_audio(wav).std() < 0.01


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("case 12/who? #1.wav", "who? #1.wav"),
        (r"C:\case 12\a.wav", "a.wav"),
        ("HTTPS://user:key@example.org/case/a.wav?next=/b#c", "a.wav"),
        ("https://user:key@example.org?token=/secret", "recording"),
    ],
)
def test_file_name_has_no_directory_credentials_or_query(path, expected):
    assert get_file_name(path) == expected


def test_stream_can_be_read_only_once():
    stream, _ = read_stream(EXAMPLE)
    assert (stream.codec, stream.source_rate_hz) == ("opus", 48_000)
    with pytest.raises(AudioError, match="already been read"):
        list(stream)


@settings(max_examples=300)
@given(st.sampled_from(sorted(FILES)), st.integers(0, 2**32), st.booleans())
def test_fuzzed_file_gives_finite_audio_or_audio_error(name, seed, piped):
    rng = np.random.default_rng(seed)
    data = np.frombuffer(get_content(name), np.uint8)[: rng.integers(1, 60_000)].copy()
    data[rng.integers(min(len(data), rng.choice([60, 800, 60_000])), size=4)] = rng.integers(256, size=4)
    with contextlib.suppress(AudioError):
        assert np.isfinite(load_audio((Pipe if piped else io.BytesIO)(data.tobytes()))).all()
