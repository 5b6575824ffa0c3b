"""Decodes every audio track of a media file with FFmpeg, in process, and accounts for what cannot be decoded."""

import itertools
import math
import os
import re
from collections.abc import Generator, Iterator
from typing import cast

import av
from av.container import InputContainer

from audio_airealnet.containers import (
    CHUNK_LAYOUTS,
    EXACT_DURATION_FORMATS,
    DecodeSummary,
    count_apac_tracks,
    find_next_file,
    has_stale_length,
    is_declared_mp3_end,
    is_truncated,
    measure_skipped_seconds,
    read_declared_audio_end,
)
from audio_airealnet.limits import MAX_TRACKS, AudioError, LossReport, NoAudioTrackError, NotAudio, require_length
from audio_airealnet.packets import TrackDecoder
from audio_airealnet.provenance import Provenance, find_manifest, read_aigc, read_c2pa
from audio_airealnet.raw_formats import detect_raw_format, is_silk, iter_silk_blocks, reject_ambiguous_suffix
from audio_airealnet.reading import PIPE_HEAD_BYTES, FileSource, MediaBytes, open_media
from audio_airealnet.samples import AudioBlock

OPTIONS = {
    # Only self-contained formats: no playlists, and no protocol that could open another file.
    "format_whitelist": "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dss,eac3,flac,flv,ilbc,loas,matroska,mov,mp3,mpeg,"
    "mpegts,nistsphere,ogg,qcp,tta,w64,wav,wv",
    "protocol_whitelist": "none",
    # Decode no video frame, which can be any size, while probing. Only AAC must be decoded to determine its rate.
    "codec_whitelist": "aac,aac_latm",
    # Probing PCM for an embedded bitstream would take longer than decoding it.
    "max_probe_packets": "1",
}
LIVE_OPTIONS = {"analyzeduration": "100000"}  # Microseconds of audio read before the first block.
MAX_CONSECUTIVE_DEMUX_ERRORS = 1_000
MAX_OVERHEAD_BYTES = 512  # Between two packets; an Ogg page header has up to 282.
MAX_PACKET_S = 10.0  # MP4 stores a timestamp gap as one long packet.

WAV_HEADER = re.compile(rb"(RIFF|RF64)....WAVE", re.DOTALL)
MP4_IMAGE_BRANDS = (b"heic", b"avif", b"mif1")
PLAYLIST_START = re.compile(rb"#EXTM3U|ffconcat|\[playlist\]|<MPD", re.IGNORECASE)
WEB_PAGE_START = re.compile(rb"<!doctype html|<html", re.IGNORECASE)


class FileDecoder:
    """Iterate once for the interleaved blocks of a file's audio tracks.

    Attributes:
        live: The source cannot seek. Valid after the first block.
        default_track: The `track` of the blocks that a player would play. Valid after the first block.
        losses: What was not decoded so far.
    """

    def __init__(self, source: FileSource, allow_urls: bool, max_seconds: float) -> None:
        self._source = source
        self._allow_urls = allow_urls
        self._max_seconds = max_seconds
        self.live = False
        self.default_track: int | None = None
        self.losses = LossReport()
        self._aigc: Provenance | None = None
        self._c2pa: Provenance | None = None
        self._unverified_manifest: bytes | None = None

    @property
    def provenance(self) -> Provenance | None:
        """The file's label; of two, the one that declares AI."""
        if (manifest := self._unverified_manifest) is not None:
            self._unverified_manifest = None
            try:
                with open_media(self._source, allow_urls=False) as media, media.borrow_file() as file:
                    self._c2pa = read_c2pa(manifest, file)
            except AudioError:  # The file was removed after it was opened.
                self._c2pa = read_c2pa(manifest, None)
        return max(filter(None, (self._c2pa, self._aigc)), key=lambda label: label["declares_ai"], default=None)

    def __iter__(self) -> Iterator[AudioBlock]:
        with open_media(self._source, self._allow_urls) as media:
            self.live = not media.seekable()
            if is_silk(media):
                yield from iter_silk_blocks(media, self._max_seconds, self.losses)
                return
            next_offset = yield from self._decode_file(media, is_first=True)
            while next_offset is not None and not self.live:
                media.restart_at(next_offset)
                try:
                    next_offset = yield from self._decode_file(media, is_first=False)
                except AudioError:  # The preceding files remain usable.
                    break
            self.losses.has_unread_data |= next_offset is not None

    def _decode_file(self, media: MediaBytes, is_first: bool) -> Generator[AudioBlock, None, int | None]:
        """Yield the blocks of one container, and return the offset of a file concatenated to it, if any."""
        with self._open_within_limit(media) as container:
            format_name = _get_format_name(container)
            default_stream = _select_default_stream(container)
            tags = container.metadata | default_stream.metadata
            if is_first:
                has_tracks = len(container.streams.audio) > 1
                self.default_track = container.streams.audio.index(default_stream) if has_tracks else None
                self._read_labels(media, tags, is_complete=not self.live)
            demuxer = _Demuxer(media, container)
            decoders = self._create_decoders(media, container, default_stream)
            yield from self._decode_packets(demuxer, decoders)
            if self.live:
                media.read_ahead(media.size + PIPE_HEAD_BYTES)  # Metadata can follow the last packet.
                self._read_labels(media, tags, is_complete=True)
            self._report_skipped_tracks(media, container, demuxer, decoders)

            usable = [decoder for decoder in decoders.values() if decoder.decoded_s]
            if not usable:
                message = "the file contains no decodable audio: it is blank, truncated or corrupt."
                raise AudioError(f"{message} {self.losses.advice}".strip(" ."))
            decoder = decoders[default_stream.index] if decoders[default_stream.index] in usable else usable[0]
            if format_name == "mp3" and is_declared_mp3_end(media, decoder.decoded_end):
                decoder.discard_trailing_loss()
            summary = DecodeSummary(
                seconds=decoder.playback_s,
                declared_seconds=_get_declared_seconds(container, default_stream),
                missing_seconds=container.duration / av.time_base - demuxer.end_s if container.duration else None,
                packets_end=demuxer.packets_end,
                has_skipped_bytes=demuxer.skip_offset is not None,
                last_packet=decoder.last_packet,
                last_packet_failed=decoder.last_packet_failed,
                rate_hz=decoder.rate_hz,
            )
        next_offset = find_next_file(media, format_name, demuxer.last_offset, demuxer.packets_end)
        self.losses.truncated |= demuxer.is_aborted or any(decoder.ends_in_zeros for decoder in usable)
        if next_offset is None or format_name in EXACT_DURATION_FORMATS:  # The other tests use the file's size.
            self.losses.truncated |= is_truncated(media, format_name, summary)
        self.losses.lost_seconds[self.default_track] += measure_skipped_seconds(media, format_name, summary)
        if format_name in CHUNK_LAYOUTS and format_name != "wav":  # Only the WAV demuxer can ignore the length.
            self.losses.has_unread_data |= has_stale_length(media, format_name)
        return next_offset

    def _create_decoders(
        self, media: MediaBytes, container: InputContainer, default_stream: av.AudioStream
    ) -> dict[int, TrackDecoder]:
        """Return a decoder for the default track and the other supported ones, by stream index."""
        streams = container.streams.audio
        supported = (stream for stream in streams if stream.codec_context and stream is not default_stream)
        raw_format = detect_raw_format(media)
        decoders = {}
        for stream in [default_stream, *itertools.islice(supported, MAX_TRACKS - 1)]:
            context = stream.codec_context
            if raw_format and raw_format.decoder:
                context = cast(av.AudioCodecContext, av.CodecContext.create(raw_format.decoder, "r"))
                context.sample_rate = stream.codec_context.sample_rate
                context.layout = stream.codec_context.layout
            decoders[stream.index] = TrackDecoder(
                context,
                media,
                format_name=_get_format_name(container),
                track=streams.index(stream) if len(streams) > 1 else self.default_track,
                start_s=(container.start_time or 0) / av.time_base,
                losses=self.losses,
            )
        return decoders

    def _decode_packets(self, demuxer: _Demuxer, decoders: dict[int, TrackDecoder]) -> Iterator[AudioBlock]:
        for packet in demuxer:
            if decoder := decoders.get(packet.stream_index):
                yield from decoder.decode_packet(packet, demuxer.skip_offset)
                if decoder.has_too_many_errors:
                    demuxer.is_aborted = True
                    break
        for decoder in decoders.values():
            yield from decoder.flush()

    def _report_skipped_tracks(
        self, media: MediaBytes, container: InputContainer, demuxer: _Demuxer, decoders: dict[int, TrackDecoder]
    ) -> None:
        unsupported_count = sum(not stream.codec_context for stream in container.streams.audio)
        is_spatial = unsupported_count and count_apac_tracks(media) == unsupported_count
        for track, stream in enumerate(container.streams.audio):
            if stream.index in decoders or stream.index not in demuxer.last_packets:
                continue
            if stream.codec_context:
                reason = f"the limit is {MAX_TRACKS} tracks"
            elif is_spatial:
                reason = "it is Apple's spatial audio, which can't be decoded and normally repeats the stereo track"
            else:
                reason = "its codec is not supported"
            self.losses.skipped_tracks[track] = reason

    def _read_labels(self, media: MediaBytes, tags: dict[str, str], is_complete: bool) -> None:
        """Verifying a manifest reads the whole file, so it is deferred if the source can be opened again."""
        self._aigc = read_aigc(media, tags)
        if (manifest := find_manifest(media)) is None:
            return
        if isinstance(self._source, bytes) or (
            isinstance(self._source, str | os.PathLike) and os.path.isfile(self._source)  # noqa: PTH113 (long URLs)
        ):
            self._unverified_manifest = manifest
        else:
            with media.borrow_file() as file:
                self._c2pa = read_c2pa(manifest, file if is_complete else None)

    def _open_within_limit(self, media: MediaBytes) -> InputContainer:
        container = _open_container(media)
        stream = _select_default_stream(container)
        if self.live or (_get_declared_seconds(container, stream) or math.inf) <= self._max_seconds:
            return container
        # The declared duration is missing or may be a bad estimate. Summing the packet durations needs no decoding.
        with container:
            seconds = 0.0
            tick_s = float(stream.time_base or 0)
            for packet in _Demuxer(media, container):
                if packet.stream_index == stream.index:
                    seconds += min((packet.duration or 0) * tick_s, MAX_PACKET_S)
                    require_length(seconds, self._max_seconds)
        media.restart_at(0)
        return _open_container(media)


class _Demuxer:
    """Iterates over the non-empty packets of all streams, past errors, and tracks the bytes that they cover.

    Attributes:
        last_offset: The offset of the latest packet.
        packets_end: The offset after the latest packet.
        skip_offset: Where FFmpeg last resumed after more than MAX_OVERHEAD_BYTES outside any packet.
        last_packets: The latest packet of each stream that had one, by stream index.
        is_aborted: Reading stopped before the end of the file.
    """

    def __init__(self, media: MediaBytes, container: InputContainer) -> None:
        self._media = media
        self._container = container
        self.last_packets: dict[int, av.Packet] = {}
        self.last_offset = 0
        self.packets_end = 0
        self.skip_offset: int | None = None
        self.is_aborted = False

    @property
    def end_s(self) -> float:
        """The latest end timestamp of any stream."""
        end_times_s = (
            float((packet.pts + (packet.duration or 0)) * packet.time_base)
            for packet in self.last_packets.values()
            if packet.pts is not None and packet.time_base
        )
        return max(end_times_s, default=0.0)

    def __iter__(self) -> Iterator[av.Packet]:
        is_indexed = _get_format_name(self._container) == "mov"
        if is_indexed:  # The index lets FFmpeg seek past the video.
            for stream in self._container.streams.video:
                stream.discard = av.stream.Discard.all
        error_count = 0
        while error_count < MAX_CONSECUTIVE_DEMUX_ERRORS:
            try:
                for packet in self._container.demux():
                    if packet.size:
                        error_count = 0
                        self._record_packet(packet, is_indexed)
                        yield packet
                break
            except av.FFmpegError:
                error_count += 1
        self._media.raise_failure()
        self.is_aborted = self._media.exceeded_search_limit

    def _record_packet(self, packet: av.Packet, is_indexed: bool) -> None:
        self._media.bytes_without_packet = 0
        self.last_packets[packet.stream_index] = packet
        offset = packet.pos
        if offset is not None and offset > self.last_offset:  # The packets of an Ogg page share its offset.
            if offset - self.packets_end > MAX_OVERHEAD_BYTES and self.last_offset and not is_indexed:
                self.skip_offset = offset
            self.last_offset = offset
            self.packets_end = offset
        self.packets_end += packet.size


def _open_container(media: MediaBytes) -> InputContainer:
    options = OPTIONS if media.seekable() else OPTIONS | LIVE_OPTIONS
    if media.peek(4, 4) == b"ftyp":
        options = options | {"export_xmp": "1"}
    if _configure_wav_end(media):
        options = options | {"ignore_length": "1"}
    if raw_format := detect_raw_format(media):
        options = options | {"format_whitelist": raw_format.demuxer} | raw_format.options
    try:
        return av.open(media, "r", raw_format.demuxer if raw_format else None, container_options=options)
    except av.FFmpegError as error:
        media.raise_failure()
        reject_ambiguous_suffix(media.file_name)
        raise _diagnose_unreadable(media.peek(0, 512)) from error


def _configure_wav_end(media: MediaBytes) -> bool:
    """Return whether FFmpeg must ignore the length in a WAV header, which an interrupted recorder leaves stale."""
    if not WAV_HEADER.match(media.peek(0, 12)):
        return False
    if media.seekable():
        return has_stale_length(media, "wav")
    if (end := read_declared_audio_end(media, "wav")) is not None:
        media.stop_at(end, lambda: not has_stale_length(media, "wav"))
    return True


def _diagnose_unreadable(head: bytes) -> AudioError:
    if not head:
        return NotAudio("the file is empty")
    if head[:4] == b"caff" or (head[4:8] == b"ftyp" and head[8:12] not in MP4_IMAGE_BRANDS):
        return AudioError("the file is truncated or corrupt: its index is missing, and no audio can be read without it")
    if PLAYLIST_START.search(head):
        return NotAudio("this is a playlist, not audio: the files that it names are never opened")
    if WEB_PAGE_START.search(head):
        return NotAudio("this is a web page, not audio")
    return NotAudio("not audio in a supported format, or its header is corrupt")


def _select_default_stream(container: InputContainer) -> av.AudioStream:
    if not container.streams.audio:
        raise NoAudioTrackError("the file has no audio track")
    streams = [stream for stream in container.streams.audio if stream.codec_context]
    if not streams:
        raise AudioError("the audio track's codec is not supported: export the recording as WAV")
    return max(streams, key=lambda stream: av.stream.Disposition.default in stream.disposition)


def _get_format_name(container: InputContainer) -> str:
    return container.format.name.partition(",")[0]


def _get_declared_seconds(container: InputContainer, stream: av.AudioStream) -> float | None:
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return container.duration / av.time_base if container.duration else None
