"""Splits a recording into the streams that are scored separately: its tracks, and the channels of a call."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from airealnet.repeats import RepeatFilter
from airealnet.spectra import (
    HOP_SAMPLES,
    Floats,
    Spectra,
    average_neighbors,
    compute_harmonic_features,
    compute_power,
    compute_stft,
    invert_stft,
)
from airealnet.vad import Speech, VoiceActivityDetector
from audio_airealnet import SAMPLE_RATE_HZ, TrackBlock, Waveform
from audio_airealnet.samples import Reblocker

DECISION_SAMPLES = 4 * SAMPLE_RATE_HZ
# Separate streams are scored in alternating slices, which bounds the audio that is buffered.
SLICE_SAMPLES = 60 * SAMPLE_RATE_HZ

# A channel dominates a patch of 64 ms by 250 Hz if it is 12 dB above the others. Speech is sparse in such patches, so
# two simultaneous speakers each dominate most of theirs, and two microphones in one room dominate few.
PATCH_FRAMES = 4
PATCH_BINS = 8
DOMINANT_POWER_RATIO = 16.0
MIN_DOMINANT_FRACTION = 0.3
MIN_DOMINANT_SPEECH_SAMPLES = SAMPLE_RATE_HZ // 2
MIN_RELATIVE_POWER = 10 ** (-45 / 10)

MAX_ECHO_FRAMES = 50  # 0.8 s
CONTEXT_SAMPLES = (MAX_ECHO_FRAMES + 10) * HOP_SAMPLES
ACTIVE_POWER_RATIO = 10 ** (-20 / 10)
PEAK_QUANTILE = 0.97
# Unrelated speech reaches a similarity of about BASE + SPREAD / sqrt(frame count) at its best delay.
ECHO_SIMILARITY_BASE = 0.1
ECHO_SIMILARITY_SPREAD = 2.0
GAIN_BAND_BINS = 32
GAIN_CELL_FRACTION = 0.05
ECHO_LOG_DECAY_PER_FRAME = 0.3  # Reverberation of 60 dB in 0.75 s.
ECHO_MARGIN = 6.0
# Of two copies, the quieter one is the echo. Copies at about the same level are one source, and neither is removed.
MAX_ECHO_GAIN = 0.5
MAX_COPY_GAIN = 2.0
# An echo canceller leaves a residual that no longer resembles its source.
RESIDUAL_POWER_RATIO = 200.0
GATE_RADIUS_FRAMES = 6


class ChannelStream(NamedTuple):
    """Audio to be scored separately. `blocks` must be consumed before the next stream is requested.

    Attributes:
        track: None if the file has one audio track.
        channel: None for the downmix.
        repeat_filter: Shared by the slices of this track and channel.
    """

    track: int | None
    channel: int | None
    blocks: Iterable[Speech]
    repeat_filter: RepeatFilter


class EchoPath(NamedTuple):
    """How one channel leaks into another: the delay, the power gain of each bin, and the overall power gain."""

    delay_frames: int
    bin_gains: Floats
    gain: float


class ChannelSplitter:
    """Holds the state of one recording.

    A track is scored as its downmix until two of its channels have had independent speech, and by channel after that.
    """

    def __init__(self, vad: VoiceActivityDetector) -> None:
        self._tracks = defaultdict[int | None, _TrackSplitter](lambda: _TrackSplitter(vad))

    def get_first_channel(self, track: int | None) -> int | None:
        """Return the channel that spoke before `track` was split, or None if it was not split."""
        splitter = self._tracks[track]
        return splitter.speaking_channels[0] if splitter.is_split else None

    def split(self, blocks: Iterable[TrackBlock]) -> Iterator[ChannelStream]:
        """Yield the streams in `blocks`. A track or channel recurs once per slice.

        The decision to split persists across calls, but each call has new repeat filters.

        Args:
            blocks: The output of `AudioStream.iter_tracks`, or windows of it.
        """
        blocks = iter(blocks)
        if (first_block := next(blocks, None)) is None:
            return
        blocks = itertools.chain([first_block], blocks)
        # A single track is streamed. Several are interleaved, so they are buffered a slice at a time.
        slices: Iterable[tuple[int | None, Iterable[TrackBlock]]] = [(None, blocks)]
        if first_block.track is not None:
            slices = ((window.track, [window]) for window in iter_windows(blocks, SLICE_SAMPLES))
        repeat_filters = defaultdict[tuple[int | None, int | None], RepeatFilter](RepeatFilter)
        for track, track_blocks in slices:
            for channel, speech in self._tracks[track].split(track_blocks):
                yield ChannelStream(track, channel, speech, repeat_filters[track, channel])


def iter_windows(blocks: Iterable[TrackBlock], size: int) -> Iterator[TrackBlock]:
    """Yield windows of `size` samples of each track as soon as they are complete, then each track's remainder.

    A window also ends where the channel count changes.
    """
    reblockers = defaultdict[int | None, Reblocker](lambda: Reblocker(size))
    row_counts: dict[int | None, int] = {}
    for samples, positions, track in blocks:
        windows = reblockers[track].flush() if row_counts.get(track) != len(samples) else []
        row_counts[track] = len(samples)
        windows += reblockers[track].push(samples, positions)
        yield from (TrackBlock(window[0], window[1], track) for window in windows)
    for track, reblocker in reblockers.items():
        yield from (TrackBlock(window[0], window[1], track) for window in reblocker.flush())


class _Context:
    """The end of the previous window, which is the source of an echo at the start of the next one."""

    def __init__(self) -> None:
        self._tail = np.empty((0, 0), np.float32)

    def prepend_to(self, channels: Waveform) -> Waveform:
        extended = np.concatenate([self._tail, channels], axis=1) if len(self._tail) == len(channels) else channels
        self._tail = extended[:, -CONTEXT_SAMPLES:].copy()
        return extended


class _TrackSplitter:
    def __init__(self, vad: VoiceActivityDetector) -> None:
        self._vad = vad
        self.speaking_channels: list[int] = []
        self._speech_powers = defaultdict[int, float](float)
        self._echo_paths: dict[tuple[int, int], EchoPath] = {}  # By (source, target) channel.
        self._decision_context = _Context()
        self._echo_context = _Context()

    @property
    def is_split(self) -> bool:
        return len(self.speaking_channels) >= 2

    def split(self, blocks: Iterable[TrackBlock]) -> Iterator[tuple[int | None, Iterable[Speech]]]:
        for is_split, pairs in itertools.groupby(self._classify(blocks), lambda pair: pair[1]):
            windows = (window for window, _ in pairs)
            if not is_split:
                yield None, (Speech(window.samples[0], window.positions) for window in windows)
                continue
            for window in iter_windows(windows, SLICE_SAMPLES):
                for channel, samples in enumerate(self._suppress_echo(window.samples[1:])):
                    yield channel, [Speech(samples, window.positions)]

    def _classify(self, blocks: Iterable[TrackBlock]) -> Iterator[tuple[TrackBlock, bool]]:
        """Yield each window with whether to split it, one window late: the second speaker can start at its end."""
        previous: list[TrackBlock] = []
        for window in iter_windows(blocks, DECISION_SAMPLES):
            if len(window.samples) > 1 and not self.is_split:
                self._detect_speaking_channels(window.samples[1:])
            yield from ((block, self.is_split and len(block.samples) > 1) for block in previous)
            previous = [window]
        yield from ((block, self.is_split and len(block.samples) > 1) for block in previous)

    def _detect_speaking_channels(self, channels: Waveform) -> None:
        if channels.shape[1] < MIN_DOMINANT_SPEECH_SAMPLES:
            return
        extended = self._decision_context.prepend_to(channels)
        start_frame = (extended.shape[1] - channels.shape[1]) // HOP_SAMPLES
        spectra = compute_stft(extended)
        power = compute_power(spectra)
        for channel in range(len(channels)):
            is_new = channel not in self.speaking_channels
            if is_new and self._has_independent_speech(spectra, power, channel, start_frame):
                self.speaking_channels.append(channel)
                self._speech_powers[channel] = _measure_peak(power[channel].sum(1))

    def _has_independent_speech(self, spectra: Spectra, power: Floats, channel: int, start_frame: int) -> bool:
        is_dominant = find_dominant_cells(power, channel)
        is_dominant[:start_frame] = False
        min_power = MIN_DOMINANT_FRACTION * power[channel, start_frame:].sum()
        if not power[channel][is_dominant].sum() > min_power:
            return False
        sources = sorted(set(range(len(power))) - {channel})
        residual = spectra[channel]
        for source in sources:
            if power[source].sum() > power[channel].sum():
                residual = cancel_crosstalk(residual, spectra[source])
        residual_power = compute_power(residual)
        is_independent = np.ones_like(is_dominant)
        for source in sources:
            path = estimate_echo_path(power[source], residual_power)
            if path and path.gain < MAX_COPY_GAIN:
                is_independent &= residual_power > ECHO_MARGIN * predict_echo(power[source], path)
        if not residual_power[is_dominant & is_independent].sum() > min_power:
            return False
        # Zeroing the echo would cut the pattern of speech into the noise, so it is only limited to the noise floor.
        limits = np.minimum(1, np.sqrt(np.median(residual_power, axis=0) / (residual_power + 1e-30)))
        independent = invert_stft(residual * np.pad(np.where(is_independent, 1, limits), [(0, 0), (1, 0)]))
        return sum(map(len, self._vad.find([independent[start_frame * HOP_SAMPLES :]]))) >= MIN_DOMINANT_SPEECH_SAMPLES

    def _suppress_echo(self, channels: Waveform) -> Waveform:
        """Zero each channel where it contains only another channel's echo. Other samples are not modified."""
        extended = self._echo_context.prepend_to(channels)
        power = np.stack([compute_power(compute_stft(samples)) for samples in extended])
        is_kept = ~np.stack([self._find_echo_frames(power, channel) for channel in range(len(channels))])
        return (
            channels * is_kept.repeat(HOP_SAMPLES, axis=1)[:, extended.shape[1] - channels.shape[1] : extended.shape[1]]
        )

    def _find_echo_frames(self, power: Floats, channel: int) -> NDArray[np.bool_]:
        sources = sorted(set(range(len(power))) - {channel})
        echo = np.zeros_like(power[channel])
        for source in sources:
            if path := estimate_echo_path(power[source], power[channel]):
                self._echo_paths[source, channel] = path
            if (path := self._echo_paths.get((source, channel))) and path.gain < MAX_ECHO_GAIN:
                echo += predict_echo(power[source], path)
        total_power = average_neighbors(power[channel].sum(1), 2)
        excess_power = average_neighbors((power[channel] * (power[channel] > ECHO_MARGIN * echo)).sum(1), 2)
        is_explained = excess_power < 0.5 * total_power
        other_power = average_neighbors(power.sum(2)[sources].max(0), GATE_RADIUS_FRAMES)
        is_echo = is_explained | (other_power > RESIDUAL_POWER_RATIO * total_power)

        self._speech_powers[channel] = max(self._speech_powers[channel], _measure_peak(excess_power * ~is_echo))
        is_speech = ~is_explained & (excess_power > ACTIVE_POWER_RATIO * self._speech_powers[channel])
        # Gating single frames would chop up the speech, which the model could take for synthesis.
        is_near_speech = average_neighbors(average_neighbors(is_speech, 2) > 0.9, GATE_RADIUS_FRAMES + 2) > 0
        return (average_neighbors(is_echo, GATE_RADIUS_FRAMES) > 0) & ~is_near_speech


def find_dominant_cells(power: Floats, channel: int) -> NDArray[np.bool_]:
    """Return the time-frequency cells in which `channel` dominates, after louder channels are scaled to its level.

    Args:
        power: Shape [channels, frames, bins].
    """
    totals = power.sum((1, 2))
    patches = np.add.reduceat(power, np.arange(0, power.shape[1], PATCH_FRAMES), axis=1)
    patches = patches.reshape(*patches.shape[:2], -1, PATCH_BINS).sum(3)
    gains = np.clip(totals[channel] / (totals + 1e-30), MIN_RELATIVE_POWER, 1)
    others = np.delete(patches * gains[:, None, None], channel, axis=0).max(0)
    is_dominant = patches[channel] > DOMINANT_POWER_RATIO * others
    is_dominant &= totals[channel] > MIN_RELATIVE_POWER * totals.max()
    return is_dominant.repeat(PATCH_FRAMES, axis=0).repeat(PATCH_BINS, axis=1)[: power.shape[1]]


def cancel_crosstalk(target: Spectra, source: Spectra) -> Spectra:
    """Subtract the least-squares fit of `source` in each bin, which removes a panned voice even under loud noise."""
    gains = (target * source.conj()).sum(0) / (np.square(np.abs(source)).sum(0) + 1e-30)
    return target - gains * source


def estimate_echo_path(source_power: Floats, target_power: Floats) -> EchoPath | None:
    """Return the path from `source_power` to `target_power` ([frames, bins]), or None if they are unrelated."""
    frame_powers = source_power.sum(1)
    active = np.flatnonzero(frame_powers > ACTIVE_POWER_RATIO * _measure_peak(frame_powers))
    if not len(active):
        return None
    source_features = compute_harmonic_features(source_power[active])
    source_features -= source_features.mean(0)  # A steady pitch or hum is similar at every delay.
    padding = [(MAX_ECHO_FRAMES, MAX_ECHO_FRAMES), (0, 0)]
    target_features = np.pad(compute_harmonic_features(target_power), padding)
    shifts = range(2 * MAX_ECHO_FRAMES + 1)
    similarities = [np.einsum("ij,ij", source_features, target_features[active + shift]) for shift in shifts]
    if max(similarities) / len(active) < ECHO_SIMILARITY_BASE + ECHO_SIMILARITY_SPREAD / math.sqrt(len(active)):
        return None
    delay_frames = int(np.argmax(similarities)) - MAX_ECHO_FRAMES
    active = active[(active + delay_frames >= 0) & (active + delay_frames < len(target_power))]
    source_bands, target_bands = (
        cells.reshape(len(active), -1, GAIN_BAND_BINS).swapaxes(0, 1).reshape(-1, len(active) * GAIN_BAND_BINS)
        for cells in (source_power[active], target_power[active + delay_frames])
    )
    # The median over the source's strongest cells ignores the target's own speech, which is in other cells.
    cell_count = math.ceil(GAIN_CELL_FRACTION * source_bands.shape[1])
    strongest = np.argpartition(source_bands, -cell_count, axis=1)[:, -cell_count:]
    gains = np.median(np.take_along_axis(target_bands / (source_bands + 1e-20), strongest, axis=1), axis=1)
    gain = float(np.average(gains, weights=source_bands.sum(1)))
    return EchoPath(delay_frames, gains.repeat(GAIN_BAND_BINS), gain)


def predict_echo(source_power: Floats, path: EchoPath) -> Floats:
    """Return an upper estimate of the echo's power: delayed, with one frame of tolerance and a reverberation tail."""
    ramp = ECHO_LOG_DECAY_PER_FRAME * np.arange(len(source_power), dtype=np.float32)[:, None]
    reverberant = np.exp(np.maximum.accumulate(np.log(source_power + 1e-30) + ramp) - ramp)
    reverberant[:-1] = np.maximum(reverberant[:-1], reverberant[1:])
    padded = np.pad(reverberant, [(MAX_ECHO_FRAMES, MAX_ECHO_FRAMES), (0, 0)])
    return padded[MAX_ECHO_FRAMES - path.delay_frames :][: len(source_power)] * path.bin_gains


def _measure_peak(frame_powers: NDArray[np.floating]) -> float:
    return float(np.quantile(frame_powers, PEAK_QUANTILE))
