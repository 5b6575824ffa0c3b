"""Container structure that FFmpeg does not expose: chunk and box offsets, tags, and evidence of truncation."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from audio_airealnet.reading import MediaBytes

MAX_CHUNK_COUNT = 100_000
MAX_METADATA_BYTES = 16 * 2**20
# Some writers count the header or a pad byte in the length of the audio.
TOLERANCE_BYTES = 128
TOLERANCE_S = 0.02
MIN_TAIL_BYTES = 1024
TAIL_TOLERANCE_S = 0.5
MIN_TAIL_FRACTION = 0.25
MAX_PADDING_FRACTION = 0.02
EXACT_DURATION_FORMATS = ("flac", "wv", "ape", "tta", "au", "nistsphere")

CHUNK_NAME = re.compile(rb"[A-Za-z_(][ -~]{3}")
CHUNKED_FILE_HEADER = re.compile(rb"RIFF....WAVE|RF64....WAVE|FORM....AIF[FC]|caff\0\x01|riff\.\x91", re.DOTALL)
# How a file starts, in the formats whose demuxer stops at a concatenated one. An Ogg demuxer stops where a chained
# stream changes its codec or channel count. Every WavPack block has a header, and the first has the sample index 0.
FILE_HEADERS = {
    "ogg": rb"OggS\x00\x02",
    "flv": rb"FLV\x01.\x00{3}\x09",
    "asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
    "wv": rb"wvpk.{5}\x04.{6}\x00{4}",
    "tta": rb"TTA1[\x01\x02]\x00",
}
# The short search keeps the cost low for a chain of many small files; the long one gets past cover art.
FILE_HEADER_SEARCH_BYTES = (2**18, MAX_METADATA_BYTES)
# The field that holds the size of the whole file, and its `struct` format. ASF's is in the File Properties object.
FILE_SIZE_FIELDS = {
    "avi": (rb"\ARIFF(.{4})", "<I"),
    "asf": (rb"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11.{32}(.{8})", "<Q"),
    "flv": (rb"\x00\x08filesize\x00(.{8})", ">d"),
}
FILE_SIZE_SEARCH_BYTES = 2**16
OGG_END_OF_STREAM_FLAG = 4
MAX_OGG_PAGE_BYTES = 27 + 255 + 255 * 255
MP3_KBPS = {
    "mpeg1": (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    "mpeg2": (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
# Segment, Cluster, SimpleBlock and BlockGroup: the elements that contain audio.
MATROSKA_AUDIO_IDS = (b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75", b"\xa3", b"\xa0")


class ContainerElement(NamedTuple):
    """A chunk or box, with the declared start and end offsets of its content."""

    name: bytes
    start: int
    end: int


class ChunkLayout(NamedTuple):
    """The chunk syntax of a RIFF-like format. `header_format` is the `struct` format of a name and a length."""

    first_offset: int
    header_format: str
    length_includes_header: bool
    alignment: int
    audio_name: bytes


CHUNK_LAYOUTS = {
    "wav": ChunkLayout(12, "<4sI", False, 2, b"data"),
    "w64": ChunkLayout(40, "<4s12xQ", True, 8, b"data"),
    "aiff": ChunkLayout(12, ">4sI", False, 2, b"SSND"),
    "caf": ChunkLayout(8, ">4sq", False, 1, b"data"),
}


class DecodeSummary(NamedTuple):
    """The state at the end of decoding.

    Attributes:
        seconds: The duration of the default track, including its undecodable packets.
        declared_seconds: That duration according to the header, or FFmpeg's estimate.
        missing_seconds: The container's duration minus the end time of the last packet of any stream, if known.
        packets_end: The offset after the last packet of any stream.
        has_skipped_bytes: The demuxer skipped more than its overhead between two packets.
    """

    seconds: float
    declared_seconds: float | None
    missing_seconds: float | None
    packets_end: int
    has_skipped_bytes: bool
    last_packet: bytes
    last_packet_failed: bool
    rate_hz: int


def iter_chunks(media: MediaBytes, format_name: str) -> Iterator[ContainerElement]:
    """Yield the top-level chunks. Stop before audio with a placeholder length, which runs to the end of the file."""
    layout = CHUNK_LAYOUTS[format_name]
    offset = layout.first_offset
    header_bytes = struct.calcsize(layout.header_format)
    rf64_length = 0
    for _ in range(MAX_CHUNK_COUNT):
        if len(header := media.peek(offset, header_bytes)) < header_bytes:
            return
        name, length = struct.unpack(layout.header_format, header)
        start = offset if layout.length_includes_header else offset + header_bytes
        if name == b"ds64":
            rf64_length = int.from_bytes(media.peek(start + 8, 8), "little")
        if (name == layout.audio_name and _is_placeholder(length := rf64_length or length)) or length < 0:
            return
        yield ContainerElement(name, offset + header_bytes, start + length)
        offset = max(offset + header_bytes, start + length + -length % layout.alignment)


def iter_mp4_boxes(media: MediaBytes) -> Iterator[ContainerElement]:
    """Yield the top-level boxes, up to the first invalid length."""
    offset = 0
    while len(header := media.peek(offset, 16)) >= 8:
        is_large = (length := int.from_bytes(header[:4])) == 1
        length = int.from_bytes(header[8:]) if is_large else length
        if length < 8:
            return
        yield ContainerElement(header[4:8], offset + (16 if is_large else 8), offset + length)
        offset += length


def read_metadata(media: MediaBytes, start: int, end: int) -> bytes:
    """Return the bytes from `start` to `end`, at most MAX_METADATA_BYTES."""
    return media.peek(start, max(0, min(end - start, MAX_METADATA_BYTES)))


def measure_tag(header: bytes) -> int:
    """Return the size in bytes of the ID3 or APE tag that starts with `header`, or 0 if there is none."""
    if header.startswith(b"ID3"):
        return 10 + sum(byte << 7 * (3 - index) for index, byte in enumerate(header[6:10]))
    if header.startswith(b"APETAGEX"):
        return 32 + int.from_bytes(header[12:16], "little")
    return 128 if header.startswith(b"TAG") else 0


def find_id3_end(media: MediaBytes) -> int:
    """Return the end offset of the ID3v2 tag at the start of the file, or 0 if there is none."""
    header = media.peek(0, 10)
    return measure_tag(header) if header.startswith(b"ID3") else 0


def skip_tags(media: MediaBytes, offset: int) -> int:
    """Return the offset after the consecutive ID3 and APE tags at `offset`."""
    while tag_bytes := measure_tag(media.peek(offset, 16)):
        offset += tag_bytes
    return offset


def read_declared_audio_end(media: MediaBytes, format_name: str) -> int | None:
    """Return the declared end offset of a chunked file's audio, or None for a placeholder."""
    audio_name = CHUNK_LAYOUTS[format_name].audio_name
    return next((chunk.end for chunk in iter_chunks(media, format_name) if chunk.name == audio_name), None)


def has_stale_length(media: MediaBytes, format_name: str) -> bool:
    """Return whether samples, and not metadata, follow the declared end of a chunked file's audio."""
    layout = CHUNK_LAYOUTS[format_name]
    if (end := read_declared_audio_end(media, format_name)) is None:
        return False
    media.read_ahead(end + 2 * TOLERANCE_BYTES)
    if media.size <= end + TOLERANCE_BYTES:
        return False
    header_bytes = struct.calcsize(layout.header_format)
    for offset in {end, end + -end % layout.alignment}:  # Some writers omit the padding.
        header = media.peek(offset, 32)
        if len(header) < 32 or measure_tag(header) or CHUNKED_FILE_HEADER.match(header):
            return False
        name, length = struct.unpack(layout.header_format, header[:header_bytes])
        max_length = max(MAX_METADATA_BYTES, media.size - offset)
        if CHUNK_NAME.match(name) and name != layout.audio_name and 0 <= length < max_length:
            return False
    return True


def find_next_file(media: MediaBytes, format_name: str, last_packet_offset: int, packets_end: int) -> int | None:
    """Return the offset of a file that was concatenated to the decoded one and that FFmpeg did not read."""
    if format_name in FILE_HEADERS:
        # A WavPack packet can hold several blocks with one sample index. In other formats `packets_end` is inexact.
        start = packets_end if format_name == "wv" else last_packet_offset + 1
        for count in FILE_HEADER_SEARCH_BYTES:
            tail = read_metadata(media, start, min(start + count, media.size))
            if match := re.search(FILE_HEADERS[format_name], tail, re.DOTALL):
                return start + match.start()
    if format_name == "mov":
        starts = (box.start - 8 for box in iter_mp4_boxes(media) if box.name == b"ftyp")
        return next((start for start in starts if start > last_packet_offset), None)
    if format_name in CHUNK_LAYOUTS:
        ends = (chunk.end + padding for chunk in iter_chunks(media, format_name) for padding in (0, 1))
        return next((end for end in ends if CHUNKED_FILE_HEADER.match(media.peek(end, 12))), None)
    return None


def count_apac_tracks(media: MediaBytes) -> int:
    """Count an MP4's tracks in the Apple Positional Audio Codec, in which an iPhone stores spatial audio."""
    indexes = (read_metadata(media, box.start, box.end) for box in iter_mp4_boxes(media) if box.name == b"moov")
    return len(re.findall(rb"stsd.{12}apac", next(indexes, b""), re.DOTALL))


def is_truncated(media: MediaBytes, format_name: str, summary: DecodeSummary) -> bool:
    """Return whether a file that was decoded to its end proves that its end is missing or filled with zeros.

    A length that FFmpeg estimated, or that the recorder left as a placeholder, is no proof.
    """
    if format_name in CHUNK_LAYOUTS:
        return (read_declared_audio_end(media, format_name) or 0) > media.size + TOLERANCE_BYTES
    if format_name in EXACT_DURATION_FORMATS and summary.declared_seconds:
        return summary.seconds < summary.declared_seconds - TOLERANCE_S
    if format_name in FILE_SIZE_FIELDS and _read_declared_size(media, format_name) > media.size + TOLERANCE_BYTES:
        return True
    has_tail = media.size - summary.packets_end >= MIN_TAIL_BYTES
    is_complete = summary.missing_seconds is not None and summary.missing_seconds < TAIL_TOLERANCE_S
    is_zero_filled = has_tail and not any(media.peek(media.size - MIN_TAIL_BYTES, MIN_TAIL_BYTES))
    match format_name:
        case "mov":
            return _is_mp4_truncated(media, is_zero_filled)
        case "ogg":
            return _is_ogg_truncated(media, summary, has_tail)
        case "matroska" if _is_matroska_truncated(media):
            return True
        case "matroska" | "flv" | "asf" if has_tail and summary.missing_seconds is not None:
            # A sloppy duration and an index at the end are no proof: the tail must have room for the missing packets.
            missing_bytes = summary.missing_seconds / summary.seconds * summary.packets_end
            return not is_complete and media.size - summary.packets_end > MIN_TAIL_FRACTION * missing_bytes
        case "mp3" if _read_mp3_declared_end(media) > media.size + TOLERANCE_BYTES or _is_mp3_frame_short(summary):
            return True
        case "aac" if len(summary.last_packet) < _measure_adts_frame(summary.last_packet):
            return True
        case "amr" | "flac" | "mpegts" if summary.last_packet_failed:
            return True
        case "mpeg" | "mpegts":  # FFmpeg derives their duration from the packets that exist.
            return is_zero_filled and media.size - summary.packets_end > MAX_PADDING_FRACTION * media.size
    return is_zero_filled and not is_complete


def is_declared_mp3_end(media: MediaBytes, offset: int) -> bool:
    """Return whether an MP3's Xing header says that its audio ends at `offset`."""
    declared_end = _read_mp3_declared_end(media)
    return declared_end > 0 and -TOLERANCE_BYTES <= offset - declared_end <= find_id3_end(media) + TOLERANCE_BYTES


def measure_skipped_seconds(media: MediaBytes, format_name: str, summary: DecodeSummary) -> float:
    """Estimate the audio that the demuxer skipped in a format whose timestamps show no gap for it."""
    if format_name == "avi" and summary.has_skipped_bytes and (summary.missing_seconds or 0) > TAIL_TOLERANCE_S:
        return summary.missing_seconds or 0.0
    if format_name != "aac" or media.size - summary.packets_end < MIN_TAIL_BYTES:
        return 0.0
    # The ADTS packet offsets omit skipped bytes, so the frames are walked up to the first invalid one.
    offset = 0
    frame_bytes = 0
    while frame_length := _measure_adts_frame(media.peek(offset := skip_tags(media, offset), 6)):
        offset += frame_length
        frame_bytes += frame_length
    if not media.peek(offset, 1):
        return 0.0
    skipped_bytes = media.size - summary.packets_end - (offset - frame_bytes) + find_id3_end(media)
    return max(0, skipped_bytes) * summary.seconds / summary.packets_end


def _is_placeholder(length: float) -> bool:
    """A recorder that writes to a pipe stores zero, or a value near the maximum of the field."""
    return length <= 0 or length > 2**62 or any(0 <= limit - length <= 2**25 for limit in (2**31, 2**32))


def _read_declared_size(media: MediaBytes, format_name: str) -> float:
    """Return the file size in the header, or 0 if it is absent or a placeholder."""
    pattern, field_format = FILE_SIZE_FIELDS[format_name]
    match = re.search(pattern, media.peek(0, FILE_SIZE_SEARCH_BYTES), re.DOTALL)
    size = struct.unpack(field_format, match[1])[0] if match else 0
    return 0 if _is_placeholder(size) else size


def _is_mp4_truncated(media: MediaBytes, is_zero_filled: bool) -> bool:
    is_fragmented = False
    boxes_end = 0
    for box in iter_mp4_boxes(media):
        if box.name in (b"mdat", b"moof") and box.end > media.size:
            return True
        is_fragmented |= box.name == b"moof"
        boxes_end = box.end
    # No index lists the missing fragments, so no packet fails in their place.
    return is_fragmented and is_zero_filled and media.size - boxes_end >= MIN_TAIL_BYTES


def _is_ogg_truncated(media: MediaBytes, summary: DecodeSummary, has_tail: bool) -> bool:
    end = min(media.size, summary.packets_end + MAX_OGG_PAGE_BYTES)
    start = max(0, end - 2 * MAX_OGG_PAGE_BYTES)
    tail = media.peek(start, end - start)
    if (page_start := tail.rfind(b"OggS\0")) < 0:
        return False
    page = tail[page_start:]
    if len(page) < 27 or len(page) < _measure_ogg_page(page):
        return True
    # A missing end-of-stream flag alone is no proof: recorders often omit it from complete files.
    return has_tail and not page[5] & OGG_END_OF_STREAM_FLAG and not measure_tag(page[_measure_ogg_page(page) :])


def _measure_ogg_page(page: bytes) -> int:
    return 27 + page[26] + sum(page[27 : 27 + page[26]])


def _is_matroska_truncated(media: MediaBytes) -> bool:
    offset = 0
    while header := media.peek(offset, 12):
        id_bytes = 9 - header[0].bit_length()
        if id_bytes > 4 or len(header) <= id_bytes or not header[id_bytes]:
            return False
        length_bytes = 9 - header[id_bytes].bit_length()
        unknown_length = 2 ** (7 * length_bytes) - 1
        length = int.from_bytes(header[id_bytes : id_bytes + length_bytes]) & unknown_length
        offset += id_bytes + length_bytes
        if length != unknown_length:  # Browsers write unknown lengths; the loop then descends into the element.
            offset += length
        if offset > media.size:
            return header[:id_bytes] in MATROSKA_AUDIO_IDS
    return False


def _read_mp3_declared_end(media: MediaBytes) -> int:
    """Return the byte count in the Xing or Info header of the first frame, or 0 if there is none."""
    frame = media.peek(find_id3_end(media), 64)
    header = frame[max(frame.find(b"Xing"), frame.find(b"Info")) :]
    has_frame_and_byte_counts = len(header) >= 16 and header[7] & 3 == 3
    # Compared with the whole file's size, since some encoders include the ID3 tag.
    return int.from_bytes(header[12:16]) if has_frame_and_byte_counts else 0


def _is_mp3_frame_short(summary: DecodeSummary) -> bool:
    frame = summary.last_packet
    if len(frame) < 4 or int.from_bytes(frame[:2]) & 0xFFE6 != 0xFFE2:  # Not layer III: a trailing tag, for example.
        return False
    version, sample_count = ("mpeg1", 1152) if frame[1] & 0x08 else ("mpeg2", 576)
    return len(frame) < sample_count * MP3_KBPS[version][frame[2] >> 4] * 1000 // 8 // summary.rate_hz


def _measure_adts_frame(header: bytes) -> int:
    """Return the frame length in an ADTS header, or 0 if `header` is not one."""
    if int.from_bytes(header[:2]) & 0xFFF6 != 0xFFF0:
        return 0
    return int.from_bytes(header[3:6]) >> 5 & 0x1FFF
