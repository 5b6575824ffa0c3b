"""The entry point for every type of audio input. It yields float32 at 16 kHz, a block at a time."""

import io
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from audio_airealnet.decoding import FileDecoder
from audio_airealnet.limits import MAX_SECONDS, require_length
from audio_airealnet.limits import AudioError as AudioError
from audio_airealnet.limits import NoAudioTrackError as NoAudioTrackError
from audio_airealnet.limits import NotAudio as NotAudio
from audio_airealnet.provenance import Provenance
from audio_airealnet.raw_formats import AMBIGUOUS_SUFFIXES, HEADERLESS_FORMATS, get_headerless_suffix
from audio_airealnet.samples import (
    AudioBlock,
    convert_blocks,
    iter_array_blocks,
    iter_live_blocks,
    iter_torchcodec_blocks,
)
from audio_airealnet.samples import TrackBlock as TrackBlock

SAMPLE_RATE_HZ = 16_000
Waveform = NDArray[np.float32]

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".3gpp", ".3g2", ".webm", ".mkv", ".avi", ".wmv", ".flv", ".ogv", ".mpg", ".mpeg"}
)
# The extensions of recordings. Except for the headerless formats, the content determines how a file is decoded.
AUDIO_SUFFIXES = frozenset(
    {".wav", ".wave", ".w64", ".rf64", ".aif", ".aiff", ".aifc", ".au", ".caf", ".sph", ".flac", ".ape", ".wv"}
    | {".opus", ".ogg", ".oga", ".spx", ".mp3", ".mp2", ".mpga", ".m4a", ".m4b", ".aac", ".amr", ".awb"}
    | {".3ga", ".wma", ".ac3", ".mka", ".weba", ".qta", ".silk", ".aud", ".qcp", ".dss", ".ds2"}
    | {*VIDEO_SUFFIXES, *HEADERLESS_FORMATS, *AMBIGUOUS_SUFFIXES}
)


@dataclass(frozen=True)
class LiveAudio:
    """Audio that arrives over time, such as a microphone's. Its total length is unlimited.

    Attributes:
        blocks: Arrays of samples.
        rate_hz: Their sampling rate.
    """

    blocks: Iterable[ArrayLike]
    rate_hz: int


class AudioStream:
    """An opened recording, decoded on demand. It can be read once.

    Iterating yields the default track as mono blocks, without its timestamp gaps. `iter_tracks` yields everything.

    Attributes:
        source_rate_hz: The sampling rate of the first block.
        codec: The codec of the first block.
        live: The source is a pipe or a LiveAudio.
        seconds: The duration of the samples yielded so far, for the longest track.
        duration_s: The playback time at the end of those samples, which includes timestamp gaps.
    """

    def __init__(self, blocks: Iterable[AudioBlock], live: bool, rate_hz: int, max_seconds: float) -> None:
        self._decoder = blocks if isinstance(blocks, FileDecoder) else None
        self._rate_hz = rate_hz
        self._max_seconds = max_seconds
        remaining_blocks = iter(blocks)
        if (first_block := next(remaining_blocks, None)) is None:
            raise AudioError("the audio is empty: it has no samples")
        self._unread_blocks: Iterator[AudioBlock] | None = itertools.chain([first_block], remaining_blocks)
        self.source_rate_hz: int = first_block.rate_hz
        self.codec: str = first_block.codec
        self.live: bool = self._decoder.live if self._decoder else live
        self.seconds = 0.0
        self.duration_s = 0.0

    @property
    def truncated(self) -> bool:
        """Whether the end of the file is missing. Valid after the last block."""
        return bool(self._decoder and self._decoder.losses.truncated)

    @property
    def warnings(self) -> list[dict[str, str]]:
        """A `code` and a `message` for each part that could not be decoded. Complete after the last block."""
        return self._decoder.losses.list_warnings() if self._decoder else []

    @property
    def provenance(self) -> Provenance | None:
        """The file's label (`declares_ai`, `kind`, `by`, `signature`) or None. A pipe's is final at its end."""
        return self._decoder.provenance if self._decoder else None

    def __iter__(self) -> Iterator[Waveform]:
        return (block.samples[0] for block in self._convert_blocks(default_track_only=True))

    def iter_tracks(self) -> Iterator[TrackBlock]:
        """Yield the interleaved blocks of every audio track, with their channels and playback positions.

        Raises:
            AudioError: The stream was already read, is too long, or has invalid samples.
        """
        return self._convert_blocks(default_track_only=False)

    def _convert_blocks(self, default_track_only: bool) -> Iterator[TrackBlock]:
        # This generator takes the only reference, so the file closes as soon as the generator is dropped.
        blocks = self._unread_blocks
        self._unread_blocks = None
        if blocks is None:
            raise AudioError("this stream has already been read")
        if default_track_only and self._decoder:
            default_track = self._decoder.default_track
            blocks = (block for block in blocks if block.track == default_track)
        sample_counts = Counter[int | None]()
        for block in convert_blocks(blocks, self._rate_hz, keep_channels=not default_track_only):
            sample_counts[block.track] += len(block.positions)
            self.seconds = max(sample_counts.values()) / self._rate_hz
            self.duration_s = max(self.duration_s, (int(block.positions[-1]) + 1) / self._rate_hz)
            if not self.live:
                require_length(self.seconds, self._max_seconds)
            yield block
        if not sample_counts:
            raise AudioError("the audio is empty: it has no samples")


def open_audio(
    source: Any, *, allow_urls: bool = True, rate_hz: int = SAMPLE_RATE_HZ, max_seconds: float = MAX_SECONDS
) -> AudioStream:
    """Open a recording for decoding in constant memory.

    Args:
        source: A path, URL, bytes, binary file, dict, `datasets` audio, LiveAudio, or an array or tensor at 16 kHz.
        allow_urls: Whether an http or https URL is downloaded or rejected.
        rate_hz: The sampling rate of the output.
        max_seconds: The maximum duration of a source that is not live.

    Returns:
        The stream, with its first block already decoded.

    Raises:
        AudioError: `source` cannot be used. Iterating over the stream can raise it too.
    """
    blocks = _open_blocks(source, allow_urls, max_seconds)
    return AudioStream(blocks, isinstance(source, LiveAudio), rate_hz, max_seconds)


def load_audio(
    source: Any, *, allow_urls: bool = True, rate_hz: int = SAMPLE_RATE_HZ, max_seconds: float = MAX_SECONDS
) -> Waveform:
    """Decode the default track of a recording into one array.

    Args:
        source: Anything that `open_audio` accepts.
        allow_urls: Whether an http or https URL is downloaded or rejected.
        rate_hz: The sampling rate of the output.
        max_seconds: The maximum duration, of a live source too.

    Returns:
        Mono float32 samples.

    Raises:
        AudioError: `source` cannot be used.
    """
    stream = open_audio(source, allow_urls=allow_urls, rate_hz=rate_hz, max_seconds=max_seconds)
    blocks = []
    for block in stream:
        require_length(stream.seconds, max_seconds)
        blocks.append(block)
    return np.concatenate(blocks)


def _open_blocks(source: Any, allow_urls: bool, max_seconds: float) -> Iterable[AudioBlock]:
    if isinstance(source, Mapping):
        fields = {key: value for key, value in source.items() if value is not None}
        if array_key := next((key for key in ("array", "raw") if key in fields), None):
            if "sampling_rate" not in fields:
                raise AudioError(f"a dict with '{array_key}' also needs 'sampling_rate'")
            return iter_array_blocks(fields[array_key], fields["sampling_rate"], max_seconds)
        if (source := fields.get("bytes", fields.get("path"))) is None:
            raise AudioError("a dict needs 'array' or 'raw' with 'sampling_rate', or else 'bytes' or 'path'")
        if "bytes" in fields and get_headerless_suffix(name := str(fields.get("path"))):
            source = io.BytesIO(source)
            source.name = name
    if isinstance(source, LiveAudio):
        return iter_live_blocks(source.blocks, source.rate_hz)
    if isinstance(source, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(source, "read"):
        return FileDecoder(source, allow_urls, max_seconds)
    if hasattr(source, "get_all_samples"):
        return iter_torchcodec_blocks(source, max_seconds)
    if hasattr(source, "__array__") or isinstance(source, list):
        return iter_array_blocks(source, SAMPLE_RATE_HZ, max_seconds)
    raise AudioError(
        f"{type(source).__name__} is not audio: pass a path, URL, bytes, binary file, array, "
        "dict with 'array' and 'sampling_rate', or LiveAudio"
    )
