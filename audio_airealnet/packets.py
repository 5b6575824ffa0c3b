"""Decodes the packets of one track into blocks, and tracks playback time and lost audio."""

import re
from collections.abc import Iterator
from contextlib import suppress

import av

from audio_airealnet.containers import skip_tags
from audio_airealnet.limits import MIN_REPORTED_LOSS_S, AudioError, LossReport, require_format
from audio_airealnet.reading import MediaBytes
from audio_airealnet.samples import BLOCK_S, LIVE_BLOCK_S, AudioBlock

MAX_CONSECUTIVE_ERRORS = 100_000

# In other formats FFmpeg derives timestamps by counting packets.
TIMESTAMPED_FORMATS = ("asf", "avi", "flac", "flv", "matroska", "mov", "mpeg", "mpegts", "ogg")
MIN_GAP_S = 0.1
# A larger jump, or one backward, is a timestamp reset, which players skip.
MAX_GAP_S = 24 * 3600.0
MAX_MPEG_GAP_S = 10.0
MAX_OVERLAP_S = 1.0
MAX_PAGE_S = 2.0

# Without container framing, FFmpeg's parser attaches invalid bytes and tags to a neighboring frame.
MAX_FRAME_BYTES = {"aac_latm": 8192, "ac3": 4096, "eac3": 4096, "mp2": 2881, "mp3": 2881}
# A valid packet of these codecs is never all zeros, but some of their decoders accept one.
NONZERO_CODECS = ("aac", "ac3", "alac", "amr_nb", "amr_wb", "eac3", "flac", "gsm", "mp2", "mp3", "opus")
ZEROS = re.compile(rb"\0{8,}")
# FFmpeg rejects AMR's silence descriptor and no-data frames, whose types start here.
AMR_FIRST_DTX_TYPE = {"amr_nb": 8, "amr_wb": 9}
AMR_FRAME_S = 0.02
XHE_AAC_ADVICE = "FFmpeg supports xHE-AAC only in part: export the recording as WAV from a player that supports it."


class TrackDecoder:
    """Decodes one audio track.

    Args:
        context: FFmpeg's decoder.
        track: The value of `track` in the blocks.
        start_s: The timestamp at which the container's playback starts.
        losses: Receives the duration of the undecodable packets.

    Attributes:
        decoded_s: The duration of the decoded samples.
        playback_s: That duration plus the gaps.
        decoded_end: The offset after the last packet that was decoded.
    """

    def __init__(
        self,
        context: av.AudioCodecContext,
        media: MediaBytes,
        *,
        format_name: str,
        track: int | None,
        start_s: float,
        losses: LossReport,
    ) -> None:
        context.thread_count = 1
        self._context = context
        self._codec = context.codec.canonical_name
        self._media = media
        self._format_name = format_name
        self._track = track
        self._timestamp_origin_s = start_s
        self._losses = losses
        self._block_s = BLOCK_S if media.seekable() else LIVE_BLOCK_S
        self._fifo = av.AudioFifo()  # Converting each frame to an array would cost more than decoding it.
        self._block_gap_s = 0.0
        self._skipped_s = 0.0
        self._decoded_bytes = 0
        self._tags_end = 0
        self._skip_offset: int | None = None
        self._skip_time_s = -MAX_GAP_S
        self._gap_time_s = -MAX_GAP_S
        self._unexplained_gap_s = 0.0
        self._error_count = 0
        self._trailing_loss_s = 0.0
        self._trailing_zeros_s = 0.0
        self.decoded_end = 0
        self.rate_hz = 0
        self.decoded_s = 0.0
        self.playback_s = 0.0
        self.last_packet = b""

    @property
    def last_packet_failed(self) -> bool:
        return self._error_count > 0

    @property
    def has_too_many_errors(self) -> bool:
        return self._error_count > MAX_CONSECUTIVE_ERRORS

    @property
    def ends_in_zeros(self) -> bool:
        """Whether the last packets are zeros, as in an unfinished download."""
        return self._trailing_zeros_s >= MIN_REPORTED_LOSS_S

    def decode_packet(self, packet: av.Packet, skip_offset: int | None) -> list[AudioBlock]:
        """Decode `packet` and return the blocks that it completes.

        Args:
            skip_offset: Where the demuxer last resumed after skipping bytes.
        """
        data = bytes(packet)
        self.last_packet = data
        if skip_offset != self._skip_offset:
            self._skip_offset = skip_offset
            self._skip_time_s = self.decoded_s
            self._report_corrupt_gap()
        if data[0] >> 3 & 15 >= AMR_FIRST_DTX_TYPE.get(self._codec, 16):
            self._skipped_s += AMR_FRAME_S
            return []
        is_zeros = not data[0] and self._codec in NONZERO_CODECS and bool(ZEROS.fullmatch(data))
        frames = None
        if not is_zeros:
            with suppress(av.FFmpegError):
                frames = self._context.decode(packet)
        lost_s = self._measure_loss(packet, failed=frames is None)
        if lost_s:
            self._losses.lost_seconds[self._track] += lost_s
            self._skipped_s += lost_s
        self._trailing_zeros_s = self._trailing_zeros_s + lost_s if is_zeros else 0.0
        if frames is None:
            self._error_count += 1
            self._trailing_loss_s += lost_s
            if self._codec == "aac" and _is_usac(self._context.extradata):
                self._losses.advice = XHE_AAC_ADVICE
            return []
        self._error_count = 0
        self._trailing_loss_s = 0.0
        self.decoded_end = (packet.pos or 0) + len(data)
        self._decoded_bytes += min(len(data), MAX_FRAME_BYTES.get(self._codec, 0))
        return [block for frame in frames for block in self._append_frame(frame)]

    def flush(self) -> Iterator[AudioBlock]:
        """Yield the samples that remain in the decoder and the FIFO."""
        with suppress(av.FFmpegError):
            for frame in self._context.decode(None):
                yield from self._append_frame(frame)
        yield from self._read_fifo()

    def discard_trailing_loss(self) -> None:
        """Treat the undecodable bytes after `decoded_end` as padding."""
        self._losses.lost_seconds[self._track] -= self._trailing_loss_s
        self._trailing_zeros_s = 0.0

    def _measure_loss(self, packet: av.Packet, failed: bool) -> float:
        """Return the seconds of audio that are lost in `packet`."""
        if self._codec not in MAX_FRAME_BYTES or self._format_name in TIMESTAMPED_FORMATS or packet.pos is None:
            return (float((packet.duration or 0) * (packet.time_base or 0)) or AMR_FRAME_S) if failed else 0.0
        end = packet.pos + packet.size - (0 if failed else MAX_FRAME_BYTES[self._codec])
        if end <= packet.pos or not self._decoded_bytes:
            return 0.0
        start = max(packet.pos, self._tags_end)
        self._tags_end = skip_tags(self._media, start)
        if self._tags_end > packet.pos:  # FFmpeg discards the frame after a tag too, which is a Xing header.
            end -= MAX_FRAME_BYTES[self._codec]
        return max(0, end - self._tags_end) * self.decoded_s / self._decoded_bytes

    def _measure_gap(self, frame: av.AudioFrame) -> float:
        """Return the playback time between the previous frame and `frame`, or 0 if it is under MIN_GAP_S."""
        if self._format_name not in TIMESTAMPED_FORMATS:
            gap_s = self._skipped_s
        elif (time_s := frame.time) is None:
            return 0.0
        else:
            gap_s = time_s - self._timestamp_origin_s - self.playback_s
            is_mpeg = self._format_name.startswith("mpeg") and self.decoded_s
            if not -MAX_OVERLAP_S < gap_s < (MAX_MPEG_GAP_S if is_mpeg else MAX_GAP_S):
                self._timestamp_origin_s += gap_s
                return 0.0
        if gap_s < MIN_GAP_S:
            return 0.0
        self._gap_time_s = self.decoded_s
        self._unexplained_gap_s = max(0.0, gap_s - self._skipped_s) if self.decoded_s else 0.0
        self._skipped_s = 0.0
        self._report_corrupt_gap()
        return gap_s

    def _report_corrupt_gap(self) -> None:
        """A recorder's pause skips time but no bytes. Corruption skips both, up to a container page apart."""
        is_clock_drift = self._unexplained_gap_s < MIN_REPORTED_LOSS_S
        if not is_clock_drift and abs(self._gap_time_s - self._skip_time_s) < MAX_PAGE_S:
            self._losses.lost_seconds[self._track] += self._unexplained_gap_s
            self._unexplained_gap_s = 0.0

    def _append_frame(self, frame: av.AudioFrame) -> list[AudioBlock]:
        rate_hz = self._context.sample_rate  # An MP3 frame carries the rate of the previous frame.
        gap_s = self._measure_gap(frame)
        frame.sample_rate = rate_hz
        frame.pts = None  # The FIFO would reject a timestamp gap.
        blocks = []
        if gap_s or not self._write_fifo(frame):
            blocks = self._read_fifo()
            require_format(rate_hz, frame.layout.nb_channels)
            self.rate_hz = rate_hz
            self._block_gap_s += gap_s
            self._fifo = av.AudioFifo()
            self._fifo.write(frame)
        self.decoded_s += frame.samples / rate_hz
        self.playback_s += gap_s + frame.samples / rate_hz
        return blocks + self._read_fifo() if self._fifo.samples >= self._block_s * rate_hz else blocks

    def _write_fifo(self, frame: av.AudioFrame) -> bool:
        """Return False for the first frame, and if the rate, channel layout or sample format changed."""
        if not self.rate_hz:
            return False
        try:
            self._fifo.write(frame)
        except ValueError:
            return False
        return True

    def _read_fifo(self) -> list[AudioBlock]:
        if (frame := self._fifo.read()) is None:
            return []
        try:
            samples = frame.to_ndarray()
        except ValueError as error:
            raise AudioError(f"the audio codec {self._codec} is not supported") from error
        planes = samples if frame.format.is_planar else samples.reshape(frame.samples, -1).T
        block = AudioBlock(planes, self.rate_hz, self._codec, self._track, self._block_gap_s)
        self._block_gap_s = 0.0
        return [block]


def _is_usac(audio_specific_config: bytes | None) -> bool:
    """xHE-AAC is audio object type 42, which is coded as the escape value 31 and then 10 in six bits."""
    return int.from_bytes((audio_specific_config or b"")[:2]) >> 5 == 31 << 6 | 10
