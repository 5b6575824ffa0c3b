"""Sample-level processing: array inputs, reblocking, downmixing and resampling."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import soxr
from numpy.typing import NDArray

from audio_airealnet.limits import AudioError, require_format, require_length

ARRAY_CODEC = "array"
BLOCK_S = 2.0
LIVE_BLOCK_S = 0.1
MAX_AMPLITUDE = 2.0**31  # Integer samples that were cast to float without scaling still pass.
MAX_SEPARATE_CHANNELS = 8

POLARITY_WINDOW_S = 0.25
POLARITY_TIME_CONSTANT_S = 2.0
POLARITY_DECAY = math.exp(-POLARITY_WINDOW_S / POLARITY_TIME_CONSTANT_S)
INVERSION_CORRELATION = -0.5

Samples = NDArray[np.float32]


class AudioBlock(NamedTuple):
    """Consecutive samples in the source's format.

    Attributes:
        samples: Shape [channels, time].
        track: The index among the file's audio tracks; None if there is only one.
        gap_s: The playback time without samples between the track's previous block and this one.
    """

    samples: NDArray[Any]
    rate_hz: int
    codec: str
    track: int | None = None
    gap_s: float = 0.0


class TrackBlock(NamedTuple):
    """Samples of one track at the output rate.

    Attributes:
        samples: Shape [rows, time]. Row 0 is the downmix; the channels follow if there are 2 to MAX_SEPARATE_CHANNELS.
        positions: The index of each sample on the playback timeline. It increases, and jumps at a timestamp gap.
        track: The index among the file's audio tracks; None if there is only one.
    """

    samples: Samples
    positions: NDArray[np.int64]
    track: int | None = None


class Reblocker:
    """Regroups a stream of parallel arrays into blocks of `size` along their last axis.

    Args:
        size: The length of each block.
        min_remainder: A block is withheld until this many further samples have arrived.
    """

    def __init__(self, size: int, min_remainder: int = 0) -> None:
        self._size = size
        self._min_remainder = min_remainder
        self._pending: list[tuple[NDArray[Any], ...]] = []
        self._pending_length = 0

    def push(self, *arrays: NDArray[Any]) -> list[tuple[NDArray[Any], ...]]:
        """Append `arrays`, which have equal lengths, and return the blocks that they complete."""
        if length := arrays[0].shape[-1]:
            self._pending.append(arrays)
            self._pending_length += length
        block_count = (self._pending_length - self._min_remainder) // self._size
        if block_count < 1:
            return []
        [merged] = self.flush()
        end = block_count * self._size
        self.push(*(array[..., end:] for array in merged))
        starts = range(0, end, self._size)
        return [tuple(array[..., start : start + self._size] for array in merged) for start in starts]

    def flush(self) -> list[tuple[NDArray[Any], ...]]:
        """Return the remainder as a list of one block, or an empty list if there is none."""
        pending = self._pending
        self._pending = []
        self._pending_length = 0
        if len(pending) < 2:
            return pending
        return [tuple(np.concatenate(parts, axis=-1) for parts in zip(*pending, strict=True))]


def iter_array_blocks(array: Any, rate: Any, max_seconds: float, codec: str = ARRAY_CODEC) -> Iterator[AudioBlock]:
    """Split an array, tensor or list into blocks. Of two axes, the shorter one holds the channels."""
    samples = _convert_to_matrix(array)
    rate_hz = _parse_rate_hz(rate)
    if not samples.size:
        return
    if samples.shape[0] > samples.shape[1]:
        samples = samples.T
    require_length(samples.shape[1] / rate_hz, max_seconds)
    if samples.dtype.kind == "i" and samples.itemsize > 2:
        # A wide integer type does not determine the scale: a list of 16-bit samples becomes int64.
        peak = max(int(samples.max()), -int(samples.min()) - 1)
        bit_depth = next((bits for bits in (16, 24, 32) if peak < 2 ** (bits - 1)), 64)
        unused_bits = 8 * samples.itemsize - bit_depth
        for block in _split_array(samples, rate_hz, codec):
            yield block._replace(samples=block.samples << unused_bits)
    else:
        yield from _split_array(samples, rate_hz, codec)


def iter_torchcodec_blocks(decoder: Any, max_seconds: float) -> Iterator[AudioBlock]:
    """Decode a torchcodec AudioDecoder, the value of a `datasets` audio column."""
    require_length(decoder.metadata.duration_seconds or 0, max_seconds)
    try:
        decoded = decoder.get_all_samples()
    except RuntimeError as error:  # Its message can contain an absolute path.
        raise AudioError("torchcodec can't decode the dataset's audio") from error
    yield from iter_array_blocks(decoded.data, decoded.sample_rate, max_seconds, decoder.metadata.codec)


def iter_live_blocks(arrays: Iterable[Any], rate: Any) -> Iterator[AudioBlock]:
    """Validate and yield the arrays of a LiveAudio as they arrive."""
    rate_hz = _parse_rate_hz(rate)
    channel_count = 0
    for samples in map(_convert_to_matrix, arrays):
        if samples.dtype.kind != "f" and samples.itemsize > 4:
            raise AudioError(f"live {samples.dtype} samples have no known scale: send int16, int32 or floats")
        if samples.size:
            # The first block fixes the channel count, since the axes of a short last block are ambiguous.
            channel_count = channel_count or min(samples.shape)
            if channel_count not in samples.shape:
                raise AudioError(f"a block of shape {samples.shape} follows blocks of {channel_count} channel(s)")
            yield from _split_array(samples if len(samples) == channel_count else samples.T, rate_hz, ARRAY_CODEC)


def convert_blocks(blocks: Iterable[AudioBlock], rate_hz: int, keep_channels: bool) -> Iterator[TrackBlock]:
    """Convert interleaved blocks of any tracks to float32 at `rate_hz`, downmix them and assign their positions.

    The concatenated output of a track does not depend on the block boundaries of the input.

    Args:
        keep_channels: Append the individual channels to the downmix.

    Raises:
        AudioError: A sample is not finite.
    """
    converters: dict[int | None, _TrackConverter] = {}
    for block in blocks:
        if block.track not in converters:
            converters[block.track] = _TrackConverter(block.track, rate_hz, keep_channels)
        yield from converters[block.track].push(block)
    for converter in converters.values():
        yield from converter.flush()


class _TrackConverter:
    """The downmixer, resamplers and timeline of one track. They run across gaps, so a gap costs no samples."""

    def __init__(self, track: int | None, rate_hz: int, keep_channels: bool) -> None:
        self._track = track
        self._rate_hz = rate_hz
        self._keep_channels = keep_channels
        self._source_format = (0, 0)
        self._row_count = 1
        self._downmixer: _Downmixer | None = None
        self._resamplers: list[soxr.ResampleStream] = []
        self._input_s = 0.0
        self._output_count = 0
        self._position_offset = 0
        self._pending_gaps: list[tuple[int, int]] = []  # The output index and the length of each gap.

    def push(self, block: AudioBlock) -> Iterator[TrackBlock]:
        if self._source_format != (block.rate_hz, len(block.samples)):
            yield from self.flush()
            self._configure(block.rate_hz, len(block.samples))
        if block.gap_s:
            self._pending_gaps.append((round(self._input_s * self._rate_hz), round(block.gap_s * self._rate_hz)))
        self._input_s += block.samples.shape[1] / block.rate_hz
        samples = _convert_to_float(block.samples)
        yield from self._resample(self._downmixer.push(samples) if self._downmixer else samples, is_last=False)

    def flush(self) -> Iterator[TrackBlock]:
        yield from self._resample(self._downmixer.flush() if self._downmixer else np.empty((1, 0), np.float32), True)

    def _configure(self, source_rate_hz: int, channel_count: int) -> None:
        self._source_format = (source_rate_hz, channel_count)
        has_channel_rows = self._keep_channels and 2 <= channel_count <= MAX_SEPARATE_CHANNELS
        self._row_count = 1 + channel_count * has_channel_rows
        self._downmixer = _Downmixer(source_rate_hz, channel_count, self._row_count) if channel_count > 1 else None
        resampler_count = self._row_count * (source_rate_hz != self._rate_hz)
        self._resamplers = [soxr.ResampleStream(source_rate_hz, self._rate_hz, 1) for _ in range(resampler_count)]

    def _resample(self, samples: Samples, is_last: bool) -> Iterator[TrackBlock]:
        if self._resamplers:
            pairs = zip(self._resamplers, samples, strict=True)
            samples = np.stack([resampler.resample_chunk(row, last=is_last) for resampler, row in pairs])
        if samples.size:
            yield TrackBlock(samples, self._assign_positions(samples.shape[1]), self._track)

    def _assign_positions(self, count: int) -> NDArray[np.int64]:
        start = self._output_count
        self._output_count += count
        positions = np.arange(start + self._position_offset, self._output_count + self._position_offset)
        while self._pending_gaps and self._pending_gaps[0][0] < self._output_count:
            index, length = self._pending_gaps.pop(0)
            positions[max(0, index - start) :] += length
            self._position_offset += length
        return positions


class _Downmixer:
    """Averages the channels, after inverting each one that would cancel the preceding ones.

    The polarity changes only at a correlation below INVERSION_CORRELATION, so independent channels are just averaged.
    The output has `row_count` rows: the average, then the unmodified channels.
    """

    def __init__(self, rate_hz: int, channel_count: int, row_count: int) -> None:
        self._reblocker = Reblocker(round(POLARITY_WINDOW_S * rate_hz))
        self._weights = np.full(channel_count, 1 / channel_count, np.float32)
        self._covariance = np.zeros((channel_count, channel_count))
        self._row_count = row_count

    def push(self, samples: Samples) -> Samples:
        return self._mix_windows(self._reblocker.push(samples))

    def flush(self) -> Samples:
        return self._mix_windows(self._reblocker.flush())

    def _mix_windows(self, windows: Iterable[tuple[Samples, ...]]) -> Samples:
        outputs = [np.empty((self._row_count, 0), np.float32)]
        for (window,) in windows:
            self._update_polarity(window)
            outputs.append(np.vstack([(self._weights[:, None] * window).sum(axis=0), window[: self._row_count - 1]]))
        return np.concatenate(outputs, axis=1)

    def _update_polarity(self, window: Samples) -> None:
        centered = window - window.mean(axis=1, keepdims=True)
        covariance = POLARITY_DECAY * self._covariance + np.einsum("it,jt->ij", centered, centered)
        self._covariance = covariance
        for channel in range(1, len(window)):
            preceding = self._weights[:channel]
            cross_power = preceding @ covariance[:channel, channel] * np.sign(self._weights[channel])
            power_product = preceding @ covariance[:channel, :channel] @ preceding * covariance[channel, channel]
            if cross_power < INVERSION_CORRELATION * math.sqrt(abs(power_product)):
                self._weights[channel] *= -1


def _convert_to_float(samples: NDArray[Any]) -> Samples:
    if samples.dtype.kind == "f":
        if not float(np.abs(samples).max()) <= MAX_AMPLITUDE:
            raise AudioError(f"the audio has samples that are NaN, infinite or larger than {MAX_AMPLITUDE:.0f}")
        return samples.astype(np.float32, order="C")
    floats = samples.astype(np.float32, order="C")
    floats *= 2.0 ** (1 - 8 * samples.itemsize)
    return floats - 1 if samples.dtype.kind == "u" else floats


def _split_array(samples: NDArray[Any], rate_hz: int, codec: str) -> Iterator[AudioBlock]:
    require_format(rate_hz, len(samples))
    length = round(BLOCK_S * rate_hz)
    for start in range(0, samples.shape[1], length):
        yield AudioBlock(samples[:, start : start + length], rate_hz, codec)


def _convert_to_matrix(array: Any) -> NDArray[Any]:
    if hasattr(array, "detach"):
        array = array.detach().cpu()
        array = array.float() if array.is_floating_point() else array  # NumPy has no bfloat16.
    try:
        samples = np.asarray(array)
    except ValueError as error:
        raise AudioError("the samples are not an array: its rows differ in length") from error
    if samples.dtype.kind not in "fiu":
        type_name = samples.dtype if samples.ndim else type(array).__name__
        raise AudioError(f"samples must be an array of integers or floats, not {type_name}")
    if samples.ndim == 0 or samples.squeeze().ndim > 2:
        raise AudioError(f"an array of shape {samples.shape} is not one recording's channels and samples")
    return np.atleast_2d(samples.squeeze())


def _parse_rate_hz(rate: Any) -> int:
    try:
        rate_hz = round(float(rate))
    except (TypeError, ValueError, OverflowError) as error:
        raise AudioError(f"the sampling rate must be a number of Hz, not {rate!r}") from error
    require_format(rate_hz, channel_count=1)
    return rate_hz
