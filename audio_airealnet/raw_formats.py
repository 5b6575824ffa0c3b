"""Formats that FFmpeg cannot probe: telephone systems' headerless files, bare AMR frames, and WeChat's SILK."""

import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from audio_airealnet.limits import AudioError, LossReport, require_length
from audio_airealnet.reading import MediaBytes
from audio_airealnet.samples import BLOCK_S, AudioBlock

# QQ's files can start with the AMR signature, and FFmpeg would decode them to noise.
SILK_HEADER = re.compile(rb"(#!AMR\n)?[\0-\3]?#!SILK_V3")
SILK_RATE_HZ = 24_000
SILK_FRAME_S = 0.02
MAX_SILK_FRAMES_PER_PACKET = 5
MAX_SILK_PACKET_BYTES = 1024
SILK_END_MARKER = b"\xff\xff"
# Discontinuous transmission (DTX) writes empty packets, but a real one every 0.4 s. A longer run is zero filling.
MAX_DTX_PACKETS = 100
ZERO_RUN = re.compile(rb"(?:\0\0){%d,}+" % MAX_DTX_PACKETS)


class RawFormat(NamedTuple):
    """FFmpeg's demuxer, its options, and the decoder if it is not the demuxer's own."""

    demuxer: str
    options: dict[str, str]
    decoder: str | None = None


NARROWBAND = {"sample_rate": "8000"}
ASTERISK_PCM_RATES_HZ = {"": 8_000, "44": 44_100} | {str(khz): 1000 * khz for khz in (12, 16, 24, 32, 48, 96, 192)}
HEADERLESS_FORMATS = {
    **dict.fromkeys((".ulaw", ".ul", ".ulw", ".mulaw", ".pcmu", ".g711u"), RawFormat("mulaw", NARROWBAND)),
    **dict.fromkeys((".alaw", ".al", ".alw", ".pcma", ".g711a"), RawFormat("alaw", NARROWBAND)),
    **{f".sln{name}": RawFormat("s16le", {"sample_rate": str(hz)}) for name, hz in ASTERISK_PCM_RATES_HZ.items()},
    **{f".g726-{8 * bits}": RawFormat("g726le", NARROWBAND | {"code_size": str(bits)}) for bits in (2, 3, 4, 5)},
    ".gsm": RawFormat("gsm", NARROWBAND),
    ".g722": RawFormat("g722", {}),
    ".g723": RawFormat("g723_1", {}),
    ".g729": RawFormat("g729", {}),
    ".vox": RawFormat("u8", NARROWBAND, "adpcm_ima_oki"),  # FFmpeg has no demuxer for it.
}
# These extensions do not determine the encoding, or FFmpeg cannot read the bare frames.
AMBIGUOUS_SUFFIXES = frozenset({".pcm", ".g711", ".g726", ".ilbc", ".siren7", ".siren14", ".g719"})
CONTAINER_HEADER = re.compile(
    rb"RIFF|RF64|FORM|\.snd|OggS|fLaC|caff|ID3[\2-\4]\0|#!AMR|#!iLBC|\x1aE\xdf\xa3|....ftyp", re.DOTALL
)

# The size of a frame, by the frame type in its first byte.
AMR_FRAME_BYTES = {
    "amrnb": {0: 13, 1: 14, 2: 16, 3: 18, 4: 20, 5: 21, 6: 27, 7: 32, 8: 6, 15: 1},
    "amrwb": {0: 18, 1: 24, 2: 33, 3: 37, 4: 41, 5: 47, 6: 51, 7: 59, 8: 61, 9: 6, 15: 1},
}
AMR_PROBE_BYTES = 512
MIN_AMR_DISTINCT_BYTES = 100  # A repeated character, such as a row of commas, also parses as frames.


def get_headerless_suffix(name: str) -> str:
    """Return the lowercase extension of `name` if it affects decoding, or else an empty string."""
    suffix = PurePath(name).suffix.lower()
    return suffix if suffix in HEADERLESS_FORMATS or suffix in AMBIGUOUS_SUFFIXES else ""


def detect_raw_format(media: MediaBytes) -> RawFormat | None:
    """Return the format of a headerless file, or None if FFmpeg has to probe `media`."""
    if CONTAINER_HEADER.match(media.peek(0, 8)):
        return None
    if raw_format := HEADERLESS_FORMATS.get(get_headerless_suffix(media.file_name)):
        return raw_format
    head = media.peek(0, AMR_PROBE_BYTES)
    return next((RawFormat(name, {}) for name, sizes in AMR_FRAME_BYTES.items() if _is_amr(head, sizes)), None)


def reject_ambiguous_suffix(name: str) -> None:
    """Raise AudioError with conversion advice if the extension of `name` is in AMBIGUOUS_SUFFIXES."""
    if (suffix := get_headerless_suffix(name)) in AMBIGUOUS_SUFFIXES:
        raise AudioError(
            f"a headerless {suffix} file does not state its encoding: export it as WAV, or rename it to .sln, .sln16 "
            "or .sln48 (16-bit PCM at 8, 16 or 48 kHz), .ulaw, .alaw or .g726-32"
        )


def _is_amr(head: bytes, frame_sizes: dict[int, int]) -> bool:
    offset = 0
    while offset < len(head):
        # Bit 2 marks a good frame, bits 3 to 6 are the frame type, and the others are zero.
        if head[offset] & 0x87 != 0x04 or head[offset] >> 3 not in frame_sizes:
            return False
        offset += frame_sizes[head[offset] >> 3]
    return len(set(head)) >= MIN_AMR_DISTINCT_BYTES


def is_silk(media: MediaBytes) -> bool:
    """Return whether `media` starts with a SILK header."""
    return bool(SILK_HEADER.match(media.peek(0, 16)))


def iter_silk_blocks(media: MediaBytes, max_seconds: float, losses: LossReport) -> Iterator[AudioBlock]:
    """Decode a SILK file, and record in `losses` what is missing or corrupt.

    Raises:
        AudioError: silk-python is not installed, or the recording is longer than `max_seconds`.
    """
    decoder = _SilkDecoder()
    content = b"".join(iter(lambda: media.read(2**20), b""))
    media.raise_failure()
    losses.truncated = media.exceeded_search_limit
    for packet_count, _ in enumerate(_iter_silk_packets(content, losses), 1):
        require_length(packet_count * SILK_FRAME_S, max_seconds)
    pcm = bytearray()
    for packet in _iter_silk_packets(content, losses):
        packet_pcm, is_valid = decoder.decode_packet(packet)
        pcm += packet_pcm
        if not is_valid:
            losses.lost_seconds[None] += max(SILK_FRAME_S, len(packet_pcm) / 2 / SILK_RATE_HZ)
        if len(pcm) >= 2 * BLOCK_S * SILK_RATE_HZ:
            yield AudioBlock(np.frombuffer(pcm, np.int16)[None], SILK_RATE_HZ, "silk")
            pcm = bytearray()
    if pcm:
        yield AudioBlock(np.frombuffer(pcm, np.int16)[None], SILK_RATE_HZ, "silk")


def _iter_silk_packets(content: bytes, losses: LossReport) -> Iterator[bytes]:
    """Yield the length-prefixed packets, of concatenated files too, up to the first framing error."""
    offset = 0
    while offset < len(content):
        length = int.from_bytes(content[offset : offset + 2], "little")
        if header := SILK_HEADER.match(content, offset):
            offset = header.end()
        elif content.startswith(SILK_END_MARKER, offset):
            offset += len(SILK_END_MARKER)
            if not SILK_HEADER.match(content, offset):
                losses.has_unread_data = len(content[offset:].strip(b"\0")) > MAX_SILK_PACKET_BYTES
                return
        elif length > MAX_SILK_PACKET_BYTES or offset + 2 + length > len(content) or ZERO_RUN.match(content, offset):
            losses.truncated = True
            return
        else:
            yield content[offset + 2 : offset + 2 + length]
            offset += 2 + length


class _SilkDecoder:
    """Calls the SILK SDK inside silk-python, whose own `decode` returns only the first frame of each packet."""

    def __init__(self) -> None:
        try:  # transformers does not count an import in a `try` as a requirement of an exported model.
            from pysilk.backends.cffi import ffi, lib
        except ImportError as error:
            raise AudioError("this is SILK, the voice format of WeChat: to read it, pip install silk-python") from error
        self._ffi: Any = ffi
        self._sdk: Any = lib
        state_size = ffi.new("int32_t *")
        lib.SKP_Silk_SDK_Get_Decoder_Size(state_size)
        self._state = ffi.new("char[]", state_size[0])
        lib.SKP_Silk_SDK_InitDecoder(self._state)
        control_fields = {"API_sampleRate": SILK_RATE_HZ, "framesPerPacket": 1}
        self._control = ffi.new("SKP_SILK_SDK_DecControlStruct *", control_fields)
        self._frame = ffi.new("int16_t[]", SILK_RATE_HZ)
        self._frame_length = ffi.new("int16_t *")
        self._frames_per_packet = 1

    def decode_packet(self, packet: bytes) -> tuple[bytes, bool]:
        """Return the 16-bit PCM and whether `packet` was valid. An empty (DTX) packet gives comfort noise."""
        frames = []
        is_valid = True
        for _ in range(MAX_SILK_FRAMES_PER_PACKET if packet else self._frames_per_packet):
            self._frame_length[0] = 0
            status = self._sdk.SKP_Silk_SDK_Decode(
                self._state, self._control, not packet, packet, len(packet), self._frame, self._frame_length
            )
            is_valid &= status == 0
            frames.append(self._ffi.buffer(self._frame, 2 * self._frame_length[0])[:])
            if packet and not self._control.moreInternalDecoderFrames:
                break
        if is_valid:
            self._frames_per_packet = len(frames)
        return b"".join(frames), is_valid
