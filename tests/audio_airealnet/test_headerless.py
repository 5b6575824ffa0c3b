import numpy as np
import pytest

from audio_airealnet import AUDIO_SUFFIXES, AudioError, NotAudio, load_audio, open_audio
from tests.conftest import SPEECH, needs_shared
from tests.support.media import (
    encode_with_ffmpeg,
    encode_with_soundfile,
    load_example_pcm,
    make_amr,
    measure_correlation,
)

FILES = {
    "call.ulaw": lambda: encode_with_soundfile(load_example_pcm(8_000), 8_000, "RAW", "ULAW"),
    "CALL.ALAW": lambda: encode_with_soundfile(load_example_pcm(8_000), 8_000, "RAW", "ALAW"),
    "call.PCMU": lambda: encode_with_soundfile(load_example_pcm(8_000), 8_000, "RAW", "ULAW"),
    "call.ulw": lambda: encode_with_soundfile(load_example_pcm(8_000), 8_000, "RAW", "ULAW"),
    "call.PCMA": lambda: encode_with_soundfile(load_example_pcm(8_000), 8_000, "RAW", "ALAW"),
    "call.vox": lambda: encode_with_soundfile(load_example_pcm(8_000), 8_000, "RAW", "VOX_ADPCM"),
    "call.g726-32": lambda: encode_with_ffmpeg("g726le", "g726le", 8_000),
    "call.sln44": lambda: load_example_pcm(44_100).tobytes(),
    "call.sln48": lambda: load_example_pcm(48_000).tobytes(),
    "call.gsm": lambda: encode_with_soundfile(load_example_pcm(8_000), 8_000, "RAW", "GSM610"),
    "call.g722": lambda: encode_with_ffmpeg("g722", "g722", 16_000),
    "call.sln": lambda: load_example_pcm(8_000).tobytes(),
    "call.sln16": lambda: load_example_pcm().tobytes(),
    "really-a-wav.gsm": lambda: encode_with_soundfile(load_example_pcm()),
}


@pytest.mark.parametrize("name", FILES)
def test_telephone_file_is_decoded_by_extension(name, tmp_path):
    (path := tmp_path / name).write_bytes(FILES[name]())
    waveform = load_audio(path)
    assert len(waveform) == pytest.approx(48_000, abs=320) and measure_correlation(waveform, load_example_pcm()) > 0.85
    with path.open("rb") as file:
        for source in (file, {"bytes": path.read_bytes(), "path": name}):
            np.testing.assert_array_equal(load_audio(source), waveform)


def test_format_is_not_guessed_without_extension():
    with pytest.raises(NotAudio):
        load_audio(FILES["call.gsm"]())


@needs_shared
def test_asterisk_prompt_matches_in_four_formats():
    first, *others = map(load_audio, sorted((SPEECH / "odd" / "pbx").iterdir()))
    assert len(others) == 3
    for other in others:
        assert len(other) == pytest.approx(len(first), abs=320) and measure_correlation(first, other) > 0.85


@pytest.mark.parametrize(
    ("name", "content", "codec"),
    [
        ("call.g729", np.random.default_rng(0).bytes(3_000), "g729"),  # FFmpeg has no encoder for it.
        ("call.g723", encode_with_ffmpeg("g723_1", "g723_1", 8_000, codec_options={"b": "6300"}), "g723_1"),
        ("wechat.aud", make_amr().removeprefix(b"#!AMR\n"), "amr_nb"),
        ("wechat.amr", make_amr().removeprefix(b"#!AMR\n"), "amr_nb"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bare_codec_frames_are_decoded(name, content, codec, tmp_path):
    (path := tmp_path / name).write_bytes(content)
    list(stream := open_audio(path))
    assert path.suffix in AUDIO_SUFFIXES
    assert (stream.codec, stream.seconds, stream.warnings) == (codec, pytest.approx(3, abs=0.05), [])


def test_repeated_character_is_not_detected_as_amr():
    with pytest.raises(NotAudio):
        load_audio(b"," * 5_000)


def test_ambiguous_extension_gives_error_with_advice(tmp_path):
    (path := tmp_path / "call.pcm").write_bytes(load_example_pcm().tobytes())
    with pytest.raises(AudioError, match=r"rename it to \.sln") as raised:
        load_audio(path)
    assert not isinstance(raised.value, NotAudio) and path.suffix in AUDIO_SUFFIXES
