"""Provenance labels in a file: C2PA content credentials, and China's `AIGC` label (GB 45438-2025).

A label is an unverified claim. Anyone can add one, and messaging apps strip them.
"""

import html
import itertools
import json
import re
from collections import deque
from collections.abc import Iterator, Mapping
from typing import IO, Any, NotRequired, TypedDict

from audio_airealnet.containers import find_id3_end, iter_chunks, iter_mp4_boxes, read_metadata
from audio_airealnet.reading import MediaBytes

MAX_NAME_LENGTH = 80
MAX_UUID_BOXES = 8
C2PA_MP4_UUID = bytes.fromhex("d8fec3d61b0e483c92975828877ec481")
C2PA_ID3_MARKERS = (b"application/x-c2pa-manifest-store\0", b"application/c2pa\0", b"jumdc2pa")
# The source types that mean generative AI, in whole or in part. `algorithmicallyEnhanced` is only enhancement.
AI_SOURCE_TYPE = re.compile(
    r"(digitalsourcetype/|digsrctype:)(trainedAlgorithmic(Media|Data)|compositeWithTrainedAlgorithmicMedia"
    r"|compositeSynthetic)"
)
SOURCE_TYPE_KEY = re.compile(r"digital_?source_?type$", re.IGNORECASE)
AI_DISCLOSURE_LABEL = "c2pa.ai-disclosure"
OFFLINE_SETTINGS = {
    "verify": {"remote_manifest_fetch": False, "ocsp_fetch": False},
    "core": {"allowed_network_hosts": [], "decode_identity_assertions": False},
}
# Without a trust list every signer is untrusted, and so is the timestamp that extends a certificate's validity.
BENIGN_STATUS_SUFFIXES = (".untrusted", "signingCredential.expired")

AIGC_AI_LABELS = ("1", "2", "3")  # Certainly, possibly and suspected to be generated.
# An XMP property is an element or an attribute.
AIGC_XMP_PROPERTY = re.compile(r"""\w:AIGC(?:(?:\s[^<>]{0,200})?>\s*([^<\s][^<]*)|\s*=\s*(?:"([^"]*)"|'([^']*)'))""")
# A version and type prefix, an 18-character registration or identity number, and a product code.
AIGC_PRODUCER_CODE = re.compile(r"\d{2}[0-9A-Za-z]{25}")


class Provenance(TypedDict):
    """The label in a file's metadata.

    Attributes:
        declares_ai: Whether it says that generative AI made all or part of the file.
        kind: `c2pa` or `aigc`.
        by: The tool or service that it names, or else its signer.
        signature: `valid`, `invalid` or `unchecked`.
        producer_code: The registration code that an AIGC tag has instead of a name.
    """

    declares_ai: bool
    kind: str
    by: str | None
    signature: str
    producer_code: NotRequired[str]


def find_manifest(media: MediaBytes) -> bytes | None:
    """Return the tag, box or chunk that contains a C2PA manifest, without importing the c2pa library."""
    tag = _read_id3_tag(media)
    if any(marker in tag for marker in C2PA_ID3_MARKERS):
        return tag
    if media.peek(4, 4) == b"ftyp":
        for box in iter_mp4_boxes(media):
            if box.name == b"uuid" and media.peek(box.start, 16) == C2PA_MP4_UUID:
                return read_metadata(media, box.start, box.end)
    return _read_riff_chunk(media, b"C2PA")


def read_c2pa(manifest: bytes, file: IO[bytes] | None) -> Provenance:
    """Parse and verify a C2PA manifest.

    Args:
        manifest: The result of `find_manifest`.
        file: The whole file, which the signature covers. If it is None, the signature is `unchecked`.
    """
    if file is None:
        return _scan_manifest(manifest, "unchecked")
    try:  # transformers does not count an import in a `try` as a requirement of an exported model.
        import c2pa
    except ImportError:
        return _scan_manifest(manifest, "unchecked")
    file.seek(0)
    try:
        with c2pa.Context.from_dict(OFFLINE_SETTINGS) as context, c2pa.Reader(None, file, context=context) as reader:
            store = json.loads(reader.json())
    except c2pa.C2paError.NotSupported:
        return _scan_manifest(manifest, "unchecked")
    except c2pa.C2paError, ValueError, RecursionError:
        return _scan_manifest(manifest, "invalid")
    generators = [
        name or _get_signer(parsed) for parsed in store["manifests"].values() for name in _iter_ai_claims(parsed)
    ]
    is_valid = all(status["code"].endswith(BENIGN_STATUS_SUFFIXES) for status in store.get("validation_status", []))
    if generators:
        return _build_label(True, "c2pa", generators[0], "valid" if is_valid else "invalid")
    if not is_valid:  # The library omits the assertions that it could not parse.
        return _scan_manifest(manifest, "invalid")
    return _build_label(False, "c2pa", _get_signer(store["manifests"].get(store.get("active_manifest"), {})), "valid")


def read_aigc(media: MediaBytes, tags: Mapping[str, str]) -> Provenance | None:
    """Return the file's AIGC label if it declares AI or is malformed.

    Args:
        tags: FFmpeg's metadata, which covers ID3, Vorbis comments, Matroska and MP4, but not WAV chunks.
    """
    tags = {key.upper(): value for key, value in tags.items()}
    text = tags.get("AIGC") or _read_riff_chunk(media, b"AIGC") or _find_aigc_in_xmp(media, tags.get("XMP", ""))
    if not text:
        return None
    try:
        fields = json.loads(text.rstrip(b"\0") if isinstance(text, bytes) else text)
        fields = fields.get("AIGC", fields)
        declares_ai = str(fields["Label"]) in AIGC_AI_LABELS
        producer = fields.get("ContentProducer")
    except ValueError, RecursionError, AttributeError, KeyError, TypeError:
        return _build_label(True, "aigc", None, "invalid")  # The tag's name already declares AI.
    if not declares_ai:
        return None
    if isinstance(producer, str) and AIGC_PRODUCER_CODE.fullmatch(producer):
        return _build_label(True, "aigc", None, "unchecked") | {"producer_code": producer}
    return _build_label(True, "aigc", producer, "unchecked")


def _find_aigc_in_xmp(media: MediaBytes, xmp_tag: str) -> str | None:
    packets = [_read_id3_tag(media), _read_riff_chunk(media, b"_PMX") or b""]
    if media.peek(4, 4) == b"ftyp":  # FFmpeg does not read a box after the audio of a pipe or of a fragmented file.
        boxes = (box for box in iter_mp4_boxes(media) if box.name == b"uuid")
        packets += [read_metadata(media, box.start, box.end) for box in itertools.islice(boxes, MAX_UUID_BOXES)]
    for text in [xmp_tag, *(packet.decode(errors="replace") for packet in packets if b":AIGC" in packet)]:
        if match := AIGC_XMP_PROPERTY.search(text):
            return html.unescape(match[1] or match[2] or match[3] or "")
    return None


def _iter_ai_claims(manifest: Mapping[str, Any]) -> Iterator[object]:
    """Yield the tool named by each claim of AI, or None, at any depth of the assertions and ingredients."""
    pending = deque([manifest.get("assertions"), manifest.get("ingredients")])
    while pending:
        node = pending.popleft()
        if isinstance(node, list):
            pending.extend(node)
        elif isinstance(node, dict):
            pending.extend(node.values())
            if any(SOURCE_TYPE_KEY.search(key) and AI_SOURCE_TYPE.search(str(value)) for key, value in node.items()):
                agent = node.get("softwareAgent")
                yield agent.get("name") if isinstance(agent, dict) else agent
            elif str(node.get("label")).startswith(AI_DISCLOSURE_LABEL):
                yield node["data"].get("modelName") if isinstance(node.get("data"), dict) else None


def _get_signer(manifest: Mapping[str, Any]) -> object:
    return manifest.get("signature_info", {}).get("issuer")


def _scan_manifest(manifest: bytes, signature: str) -> Provenance:
    """Search the raw bytes of a manifest that could not be parsed."""
    text = manifest.decode("latin-1")
    return _build_label(bool(AI_SOURCE_TYPE.search(text)) or AI_DISCLOSURE_LABEL in text, "c2pa", None, signature)


def _build_label(declares_ai: bool, kind: str, by: object, signature: str) -> Provenance:
    # `by` is untrusted text that appears in terminal output and reports.
    name = "".join(filter(str.isprintable, by[:MAX_NAME_LENGTH])).strip() if isinstance(by, str) else ""
    return {"declares_ai": declares_ai, "kind": kind, "by": name or None, "signature": signature}


def _read_id3_tag(media: MediaBytes) -> bytes:
    return read_metadata(media, 0, find_id3_end(media))


def _read_riff_chunk(media: MediaBytes, name: bytes) -> bytes | None:
    if media.peek(0, 4) not in (b"RIFF", b"RF64"):
        return None
    chunk = next((chunk for chunk in iter_chunks(media, "wav") if chunk.name == name), None)
    return read_metadata(media, chunk.start, chunk.end) if chunk else None
