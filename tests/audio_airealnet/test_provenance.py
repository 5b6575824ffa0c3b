import html
import io
import sys
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airealnet.serialization import write_flat_code
from audio_airealnet import load_audio, open_audio
from tests.conftest import SPEECH, needs_shared
from tests.support.labelled_media import AIGC_TAG, SOURCE_TYPES, append_riff_chunk, sign_manifest, sign_with_c2pa
from tests.support.media import Pipe, encode_with_ffmpeg, encode_with_soundfile, load_example_pcm

CODECS = {"wav": "pcm_s16le", "mp3": "libmp3lame", "mp4": "aac", "flac": "flac", "ogg": "libopus", "webm": "libopus"}
SIGNABLE = ["wav", "mp3", "mp4", "flac"]


def build_label(declares_ai, kind, by, signature):
    return {"declares_ai": declares_ai, "kind": kind, "by": by, "signature": signature}


@cache
def encode_unlabeled(format):
    return encode_with_ffmpeg(format, CODECS[format], 16_000)


@cache
def encode_signed(format):
    return sign_with_c2pa(encode_unlabeled(format), format)


@pytest.mark.parametrize("format", SIGNABLE)
def test_manifest_is_read_from_every_source_type_without_changing_samples(format, tmp_path):
    (path := tmp_path / "note").write_bytes(encode_signed(format))
    expected = build_label(True, "c2pa", "Voice Works", "valid")
    for source in (
        path,
        str(path),
        encode_signed(format),
        bytearray(encode_signed(format)),
        io.BytesIO(encode_signed(format)),
    ):
        queried_first = open_audio(source)
        assert queried_first.provenance == expected
        np.testing.assert_array_equal(np.concatenate(list(queried_first)), load_audio(encode_unlabeled(format)))
        list(queried_last := open_audio(source))
        assert (queried_last.provenance, queried_last.truncated) == (expected, False)


@pytest.mark.parametrize(
    ("source_type", "declares_ai"),
    [("digitalCapture", False), ("algorithmicallyEnhanced", False), ("compositeWithTrainedAlgorithmicMedia", True)],
)
def test_only_generative_source_types_declare_ai(source_type, declares_ai):
    provenance = open_audio(sign_with_c2pa(encode_unlabeled("wav"), "wav", source_type, {"name": "Editor"})).provenance
    assert provenance == build_label(declares_ai, "c2pa", "Editor" if declares_ai else "Test Signer", "valid")


@pytest.mark.parametrize("format", SIGNABLE)
def test_edited_manifest_is_invalid(format):
    provenance = open_audio(encode_signed(format).replace(b"Voice Works", b"Other Works")).provenance
    assert (provenance["declares_ai"], provenance["signature"]) == (True, "invalid")


def test_manifest_copied_to_other_audio_is_invalid():
    manifest = encode_signed("wav").partition(b"C2PA")[2][4:]
    forged = append_riff_chunk(encode_with_soundfile(load_example_pcm() // 2), b"C2PA", manifest)
    assert open_audio(forged).provenance == build_label(True, "c2pa", "Voice Works", "invalid")


@given(st.integers(0, 2**32))
def test_corrupt_manifest_does_not_stop_decoding(seed):
    rng = np.random.default_rng(seed)
    data = np.frombuffer(encode_signed("wav"), np.uint8).copy()
    data[rng.integers(encode_signed("wav").index(b"C2PA") + 8, len(data), size=20)] ^= 0x55
    stream = open_audio(data.tobytes())
    assert (stream.provenance["signature"], sum(map(len, stream))) == ("invalid", 48_000)


def test_manifest_is_unchecked_without_library_or_complete_file(monkeypatch, tmp_path):
    unchecked = build_label(True, "c2pa", None, "unchecked")
    assert open_audio(Pipe(encode_signed("mp3"))).provenance == unchecked
    (path := tmp_path / "gone.mp3").write_bytes(encode_signed("mp3"))
    stream = open_audio(path)
    path.unlink()
    assert stream.provenance == unchecked
    monkeypatch.setitem(sys.modules, "c2pa", None)
    assert open_audio(encode_signed("mp3")).provenance == unchecked


def test_c2pa_is_imported_only_when_provenance_is_requested(monkeypatch):
    with_manifest = encode_signed("mp3")
    monkeypatch.delitem(sys.modules, "c2pa")
    assert [open_audio(source).provenance for source in [*map(encode_unlabeled, CODECS), load_example_pcm()]] == [
        None
    ] * 7
    load_audio(with_manifest)
    assert "c2pa" not in sys.modules


def test_exported_model_requires_no_optional_library(tmp_path):
    from transformers.dynamic_module_utils import get_imports

    write_flat_code("audio_airealnet", tmp_path, as_package=True)
    required = {name for path in tmp_path.glob("*.py") for name in get_imports(path)}
    assert (tmp_path / "provenance_airealnet.py").exists() and "av" in required
    assert not required & {"c2pa", "pysilk"}


@pytest.mark.parametrize("format", CODECS)
def test_aigc_tag_is_read_in_every_container(format):
    options = {"movflags": "use_metadata_tags"} if format == "mp4" else {}
    content = encode_with_ffmpeg(format, CODECS[format], 16_000, tags={"AIGC": AIGC_TAG}, **options)
    content = append_riff_chunk(content, b"AIGC", AIGC_TAG.encode() + b"\0") if format == "wav" else content
    assert open_audio(content).provenance == build_label(True, "aigc", "某公司", "unchecked")


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        (b'{"AIGC": {"Label": 2, "ContentProducer": "a\\u001b\\nb"}}', build_label(True, "aigc", "ab", "unchecked")),
        (b'{"Label": "1", "ContentProducer": "%s"}' % (b"x" * 999), build_label(True, "aigc", "x" * 80, "unchecked")),
        (b'{"Label": "1", "ContentProducer": [1]}', build_label(True, "aigc", None, "unchecked")),
        (b'{"Label": "0"}', None),
        *(
            (malformed, build_label(True, "aigc", None, "invalid"))
            for malformed in (b'{"Lab', b"[" * 9999, b"[]", b"\xff")
        ),
    ],
    ids=range(8),
)
def test_unusual_aigc_tags(tag, expected):
    assert open_audio(append_riff_chunk(encode_unlabeled("wav"), b"AIGC", tag)).provenance == expected


def test_manifest_without_ai_claim_does_not_hide_aigc_tag():
    content = sign_with_c2pa(
        append_riff_chunk(encode_unlabeled("wav"), b"AIGC", AIGC_TAG.encode()), "wav", "digitalCapture"
    )
    assert open_audio(content).provenance["kind"] == "aigc"


@needs_shared
def test_published_files_with_expired_certificate_are_valid():
    """ElevenLabs' certificate has expired since it signed these, which is not tampering."""
    labels = [open_audio(path).provenance for path in sorted((SPEECH / "odd" / "labelled").iterdir())]
    assert labels == [
        *[build_label(True, "aigc", "MiniMax", "unchecked")] * 2,
        *[build_label(True, "c2pa", "ElevenLabs", "valid")] * 2,
        build_label(False, "c2pa", "C2PA Test Signing Cert", "valid"),
    ]


def build_actions(*actions, **fields):
    created = {"action": "c2pa.created", "digitalSourceType": SOURCE_TYPES + "digitalCapture"}
    return {"label": "c2pa.actions", "data": {"actions": [created, *actions], **fields}}


AI_SOURCE_TYPE = SOURCE_TYPES + "trainedAlgorithmicMedia"
AI_ACTION = {"action": "c2pa.edited", "digitalSourceType": AI_SOURCE_TYPE, "softwareAgent": {"name": "Voice Works"}}
METADATA = {
    "@context": {"Iptc4xmpExt": "http://iptc.org/std/Iptc4xmpExt/2008-02-29/"},
    "Iptc4xmpExt:DigitalSourceType": AI_SOURCE_TYPE,
}
DISCLOSURE = {"modelType": "c2pa.types.model", "modelName": "Voice Works"}
INGREDIENT = {"title": "a.mp3", "format": "mp3", "relationship": "inputTo", "digital_source_type": AI_SOURCE_TYPE}
AI_MANIFESTS = {
    "template": {"assertions": [build_actions({"action": "c2pa.edited"}, templates=[AI_ACTION])]},
    "related": {"assertions": [build_actions({"action": "c2pa.edited", "related": [AI_ACTION]})]},
    "disclosure": {"assertions": [build_actions(), {"label": "c2pa.ai-disclosure", "data": DISCLOSURE}]},
    "metadata": {"assertions": [build_actions(), {"label": "c2pa.metadata", "kind": "Json", "data": METADATA}]},
    "ingredient": {"assertions": [build_actions()], "ingredients": [INGREDIENT]},
}


@pytest.mark.parametrize("location", AI_MANIFESTS)
def test_ai_claim_is_found_anywhere_in_manifest(location):
    content = sign_manifest(encode_unlabeled("mp3"), "mp3", AI_MANIFESTS[location])
    expected_name = "Test Signer" if location in ("metadata", "ingredient") else "Voice Works"
    assert open_audio(content).provenance == build_label(True, "c2pa", expected_name, "valid")
    assert open_audio(content.replace(b"Test Signer", b"Fake Signer")).provenance["declares_ai"]


@pytest.mark.parametrize("format", SIGNABLE)
def test_piped_manifest_is_verified_at_end_of_stream(format):
    stream = open_audio(Pipe(encode_signed(format)))
    np.testing.assert_array_equal(np.concatenate(list(stream))[:47_000], load_audio(encode_unlabeled(format))[:47_000])
    assert stream.seconds < 3.1
    assert (stream.provenance, stream.warnings) == (build_label(True, "c2pa", "Voice Works", "valid"), [])


@pytest.mark.parametrize("format", ["mp4", "wav"])
@pytest.mark.parametrize(
    "description", [f"><TC260:AIGC>{AIGC_TAG}</TC260:AIGC>", f' TC260:AIGC="{html.escape(AIGC_TAG)}">'], ids=range(2)
)
def test_aigc_label_is_read_from_xmp(format, description):
    xmp = f'<rdf:Description xmlns:TC260="http://www.tc260.org.cn/ns/AIGC/1.0/"{description}</rdf:Description>'.encode()
    box = (24 + len(xmp)).to_bytes(4) + b"uuid" + bytes.fromhex("be7acfcb97a942e89c71999491e3afac") + xmp
    content = encode_unlabeled(format)
    content = content + box if format == "mp4" else append_riff_chunk(content, b"_PMX", xmp)
    for source in (content, Pipe(content)):
        list(stream := open_audio(source))
        assert stream.provenance == build_label(True, "aigc", "某公司", "unchecked")


def test_aigc_producer_code_is_not_a_name():
    code = "001191110000MA0000000X10001"
    content = append_riff_chunk(encode_unlabeled("wav"), b"AIGC", AIGC_TAG.replace("某公司", code).encode())
    assert open_audio(content).provenance == build_label(True, "aigc", None, "unchecked") | {"producer_code": code}
