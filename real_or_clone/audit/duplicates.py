"""Near-duplicate detection by acoustic fingerprints, which survive codecs, gain, resampling and trimming.

Every 16 ms of a clip gets a 32-bit code. Each bit says whether the slope between two adjacent bands rose or fell, after
Haitsma and Kalker. The bands lie inside the telephone band, and logarithms cancel gain and equalization. Candidate
pairs come from sorting the codes, not from comparing all clips.
"""

import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import fft, ndimage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from audio_airealnet import SAMPLE_RATE_HZ, Waveform

FRAME_SAMPLES = 1024
HOP_SAMPLES = 256
FRAMES_PER_S = SAMPLE_RATE_HZ / HOP_SAMPLES
FRAMES_PER_BLOCK = 4096
WINDOW = np.hanning(FRAME_SAMPLES).astype(np.float32)
BIT_COUNT = 32
BAND_EDGES = np.round(np.geomspace(250, 3000, BIT_COUNT + 2) * FRAME_SAMPLES / SAMPLE_RATE_HZ).astype(int)
SMOOTHING_FRAMES = 11
LAG_FRAMES = 12
DYNAMIC_RANGE_DB = 35.0
MIN_MEDIAN_MARGIN_NATS = 0.1
ANCHOR_SPACING_FRAMES = 3
WEAK_BIT_COUNT = 3

type Codes = NDArray[np.uint32]

# An anchor is paired with only the next few that share its code. That keeps the work linear, and the copies of one
# recording still form a connected component.
NEIGHBOR_COUNT = 4
PARTITION_COUNT = 16
PREFILTER_OFFSETS = (-40, -32, -24, -16, -8, 8, 16, 24, 32, 40)
PREFILTER_MAX_BIT_ERROR_RATE = 0.3
# Unrelated clips differ in half of their bits, and a copy through a 12 kbit/s telephone codec in about a tenth.
MAX_BIT_ERROR_RATE = 0.22
# A short overlap must match more closely: (0.5 - bit error rate) * sqrt(frame count) is its distance from chance.
MIN_SIGNIFICANCE = 2.4


class Fingerprint(NamedTuple):
    """The codes of one clip."""

    codes: Codes
    """One for each frame, with 0 where the frame is too quiet or too stationary."""
    anchor_frames: NDArray[np.int32]
    anchor_codes: Codes
    """For each of the most reliable frames, its code with every combination of its weakest bits."""
    checksum: tuple[int, int]
    """Equal for equal samples, also in clips that are too short or too quiet for codes."""


def compute_power_spectra(waveform: Waveform) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
    """Return each frame's power in the fingerprint's bands, and the whole clip's power in each FFT bin."""
    padded = np.pad(waveform, (0, max(0, FRAME_SAMPLES - len(waveform))))
    frames = sliding_window_view(padded, FRAME_SAMPLES)[::HOP_SAMPLES]
    band_power = []
    spectrum = np.zeros(FRAME_SAMPLES // 2 + 1)
    for start in range(0, len(frames), FRAMES_PER_BLOCK):
        power = np.square(np.abs(fft.rfft(frames[start : start + FRAMES_PER_BLOCK] * WINDOW)))
        band_power.append(np.add.reduceat(power, BAND_EDGES, axis=1)[:, :-1])
        spectrum += power.sum(axis=0)
    return np.concatenate(band_power), spectrum


def compute_fingerprint(waveform: Waveform, band_power: NDArray[np.float32]) -> Fingerprint:
    """Return the fingerprint of `waveform`, given its `band_power` from `compute_power_spectra`."""
    smoothed = ndimage.convolve1d(band_power, np.hanning(SMOOTHING_FRAMES + 2)[1:-1], axis=0)
    slopes = np.diff(np.log(smoothed + 1e-20), axis=1)
    changes = slopes[LAG_FRAMES:] - slopes[:-LAG_FRAMES]
    level = smoothed.sum(axis=1)
    is_loud = level > level.max() * 10 ** (-DYNAMIC_RANGE_DB / 10)
    margins = np.abs(changes)
    weakest_first = margins.argsort(axis=1)
    sorted_margins = np.take_along_axis(margins, weakest_first, axis=1)
    is_changing = sorted_margins[:, BIT_COUNT // 2] > MIN_MEDIAN_MARGIN_NATS
    is_valid = is_loud[LAG_FRAMES:] & is_loud[:-LAG_FRAMES] & is_changing
    codes = np.packbits(changes > 0, axis=1, bitorder="little").view("<u4")[:, 0] * is_valid

    # Copies select mostly the same anchors, so only the anchors need to be indexed.
    reliability = sorted_margins[:, WEAK_BIT_COUNT : WEAK_BIT_COUNT + 3].sum(axis=1) * is_valid
    is_peak = reliability == ndimage.maximum_filter1d(reliability, ANCHOR_SPACING_FRAMES)
    anchors = np.flatnonzero(is_peak & is_valid)
    variants = codes[anchors, None]
    for bit in weakest_first[anchors, :WEAK_BIT_COUNT].T.astype(np.uint32):
        variants = np.hstack([variants, variants ^ (np.uint32(1) << bit[:, None])])
    return Fingerprint(codes, anchors.astype(np.int32), variants, (len(waveform), zlib.crc32(waveform.tobytes())))


class Match(NamedTuple):
    """Two clips, by index, that hold the same recording."""

    first: int
    second: int
    similarity: float
    """The fraction of equal bits: 0.5 by chance, and 1 for equal samples."""
    overlap_s: float


def find_matches(fingerprints: Sequence[Fingerprint]) -> list[Match]:
    """Return enough pairs of matching clips to connect all copies of each recording."""
    matches: dict[tuple[int, int], Match] = {}
    for first, second, shift in find_candidates(fingerprints).tolist():
        error_rate, frame_count = _compare_codes(fingerprints[first].codes, fingerprints[second].codes, shift)
        if error_rate <= MAX_BIT_ERROR_RATE and (0.5 - error_rate) * frame_count**0.5 >= MIN_SIGNIFICANCE:
            match = Match(first, second, 1 - error_rate, frame_count / FRAMES_PER_S)
            matches[first, second] = max(match, matches.get((first, second), match))
    first_by_checksum: dict[tuple[int, int], int] = {}
    for second, fingerprint in enumerate(fingerprints):
        if (first := first_by_checksum.setdefault(fingerprint.checksum, second)) != second:
            matches.setdefault((first, second), Match(first, second, 1.0, len(fingerprint.codes) / FRAMES_PER_S))
    return sorted(matches.values())


def assign_groups(matches: Sequence[Match], clip_count: int) -> NDArray[np.int32]:
    """Return the connected component of each clip in the graph of `matches`."""
    edges = np.array([match[:2] for match in matches], int).reshape(-1, 2).T
    graph = coo_array((np.ones(len(matches)), tuple(edges)), (clip_count, clip_count))
    return connected_components(graph, directed=False)[1]


def find_candidates(fingerprints: Sequence[Fingerprint]) -> NDArray[np.int64]:
    """Return rows of two clip indices and a shift in frames, at which they share a code and pass the prefilter."""
    padding = np.zeros(max(PREFILTER_OFFSETS), np.uint32)
    all_codes = np.concatenate([padding, *(part for clip in fingerprints for part in (clip.codes, padding))])
    starts = np.cumsum([len(padding), *(len(clip.codes) + len(padding) for clip in fingerprints)])
    offsets = np.concatenate([start + clip.anchor_frames for start, clip in zip(starts, fingerprints, strict=False)])
    keys = np.concatenate([clip.anchor_codes for clip in fingerprints]).ravel()
    candidates = [np.empty((0, 3), np.int64)]
    for key_indices in _find_equal_keys(keys):
        offset_pairs = offsets[key_indices >> WEAK_BIT_COUNT]
        offset_pairs = offset_pairs[:, _apply_prefilter(all_codes, *offset_pairs)]
        clip_pairs = starts.searchsorted(offset_pairs, "right") - 1
        first_frames, second_frames = offset_pairs - starts[clip_pairs]
        rows = np.column_stack([*clip_pairs, first_frames - second_frames])
        candidates.append(np.unique(rows[clip_pairs[0] != clip_pairs[1]], axis=0))
    return np.unique(np.concatenate(candidates), axis=0)


def _find_equal_keys(keys: Codes) -> Iterator[NDArray[np.intp]]:
    """Yield arrays of shape [2, n] with the indices of equal keys, the lower first. Partitions bound the memory."""
    partitions = keys.astype(np.uint8) % PARTITION_COUNT
    for partition in range(PARTITION_COUNT):
        indices = np.flatnonzero(partitions == partition)
        indices = indices[keys[indices].argsort(kind="stable")]
        sorted_keys = keys[indices]
        for step in range(1, NEIGHBOR_COUNT + 1):
            is_equal = sorted_keys[step:] == sorted_keys[:-step]
            yield np.stack([indices[:-step][is_equal], indices[step:][is_equal]])


def _apply_prefilter(codes: Codes, first_offsets: NDArray, second_offsets: NDArray) -> NDArray[np.bool_]:
    error_counts = np.zeros(len(first_offsets), int)
    frame_counts = np.zeros(len(first_offsets), int)
    for offset in PREFILTER_OFFSETS:
        first = codes[first_offsets + offset]
        second = codes[second_offsets + offset]
        is_valid = (first != 0) & (second != 0)
        error_counts += np.bitwise_count(first ^ second) * is_valid
        frame_counts += is_valid
    return (frame_counts >= 2) & (error_counts <= PREFILTER_MAX_BIT_ERROR_RATE * BIT_COUNT * frame_counts)


def _compare_codes(first: Codes, second: Codes, shift: int) -> tuple[float, int]:
    """Return the bit error rate where the clips overlap, and the number of frames compared."""
    first = first[max(shift, 0) :]
    second = second[max(-shift, 0) :][: len(first)]
    first = first[: len(second)]
    is_valid = (first != 0) & (second != 0)
    return float(np.bitwise_count(first[is_valid] ^ second[is_valid]).mean()) / BIT_COUNT, int(is_valid.sum())
