"""Removes speech that is a copy of earlier speech, such as a loop: a repeat adds no evidence.

Spectral features propose the lag of a copy, and the waveform's correlation at that lag confirms it. A copy keeps its
waveform through codecs, but a person who says the same words again does not.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from airealnet.spectra import HOP_SAMPLES, average_neighbors, compute_harmonic_features, compute_power, compute_stft
from airealnet.vad import Speech, reblock_speech
from audio_airealnet import SAMPLE_RATE_HZ, Waveform

FRAMES_PER_S = SAMPLE_RATE_HZ / HOP_SAMPLES
STEP_SAMPLES = 256 * HOP_SAMPLES
# The bound on the history makes the time linear in the recording's length.
HISTORY_FRAMES = round(300 * FRAMES_PER_S)
MAX_PAUSE_SAMPLES = SAMPLE_RATE_HZ
FEATURE_COUNT = 63

QUERY_FRAMES = 32
QUERY_STRIDE = 4
MIN_LAG_FRAMES = 16
MIN_FEATURE_SIMILARITY = 0.3
MIN_QUERY_CORRELATION = 0.6
MIN_FRAME_CORRELATION = 0.5
MIN_MATCHED_FRACTION = 0.6
# Unvoiced sounds and pauses inside a copy do not correlate after a lossy codec.
MAX_HOLE_FRAMES = 20
MIN_REPEAT_FRAMES = 24
MAX_ACTIVE_LAGS = 4
# New speech over looped music correlates too, but leaves much of the energy unexplained.
MIN_RUN_CORRELATION = 0.8

# A band-pass from 200 to 2,000 Hz, where low-bitrate codecs preserve the waveform.
_TAPS = np.arange(-24, 25)
BAND_PASS = ((np.sinc(_TAPS / 4) / 4 - np.sinc(_TAPS / 40) / 40) * np.hanning(len(_TAPS))).astype(np.float32)


class RepeatFilter:
    """Holds the history of one track or channel of one recording.

    The history is a timeline with zeros in place of the pauses, so that the lag of a copy is constant even if the VAD
    trimmed it differently.
    """

    def __init__(self) -> None:
        self._waveform = np.zeros(0, np.float32)
        self._features = np.zeros((0, FEATURE_COUNT), np.float32)
        self._is_match = np.zeros(0, bool)
        self._best_correlations = np.zeros(0)
        self._frame_count = 0
        self._discarded_samples = 0
        self._last_index = -1
        self._last_position: int | None = None
        self._active_lags: list[int] = []

    def drop_repeats(self, speech: Iterable[Speech]) -> Iterator[Speech]:
        """Yield `speech` without its copies of earlier speech, including that of earlier calls.

        Args:
            speech: The output of the VAD, in order of position.
        """
        # A step is withheld until the next one is matched, since a copy that is found there can start in it.
        pending: list[tuple[Speech, NDArray[np.int64]]] = []
        for step, _ in reblock_speech(speech, STEP_SAMPLES, 0):
            indices = self._append(step)
            self._match(self._get_frame(indices[0]))
            yield from (self._remove_matches(*arguments) for arguments in pending)
            pending = [(step, indices)]
        yield from (self._remove_matches(*arguments) for arguments in pending)

    def _get_frame(self, index: int) -> int:
        return int(index - self._discarded_samples) // HOP_SAMPLES

    def _append(self, step: Speech) -> NDArray[np.int64]:
        """Write `step` to the history and return the timeline index of each sample."""
        previous_position = step.positions[0] - 1 if self._last_position is None else self._last_position
        distances = np.diff(step.positions, prepend=previous_position)
        indices = self._last_index + np.cumsum(np.clip(distances, 1, MAX_PAUSE_SAMPLES))
        self._last_position = int(step.positions[-1])
        self._last_index = int(indices[-1])
        self._reserve(self._get_frame(self._last_index) + 1 - self._frame_count)

        start = max(0, self._frame_count - 2)
        self._frame_count = self._get_frame(self._last_index) + 1
        filtered = np.convolve(step.samples, BAND_PASS)[len(BAND_PASS) // 2 :][: len(step)]
        self._waveform[indices - self._discarded_samples] = filtered
        spectra = compute_stft(self._get_frames(start, self._frame_count).ravel())
        first = min(start, 1)  # The first frame of the excerpt lacks its left half.
        self._features[start + first : self._frame_count] = compute_harmonic_features(compute_power(spectra[first:]))
        return indices

    def _reserve(self, new_frame_count: int) -> None:
        """Make room for more frames, and discard those beyond HISTORY_FRAMES, in amortized constant time."""
        if self._frame_count + new_frame_count <= len(self._is_match):
            return
        start = max(0, self._frame_count - HISTORY_FRAMES)
        kept_count = self._frame_count - start
        spare_count = new_frame_count + min(kept_count + new_frame_count, HISTORY_FRAMES // 4)
        self._waveform = np.pad(self._get_frames(start, self._frame_count).ravel(), (0, spare_count * HOP_SAMPLES))
        self._features = np.pad(self._features[start : self._frame_count], [(0, spare_count), (0, 0)])
        self._is_match = np.pad(self._is_match[start : self._frame_count], (0, spare_count))
        self._best_correlations = np.pad(self._best_correlations[start : self._frame_count], (0, spare_count))
        self._frame_count = kept_count
        self._discarded_samples += start * HOP_SAMPLES

    def _get_frames(self, start: int, end: int, lag: int = 0) -> Waveform:
        return self._waveform[start * HOP_SAMPLES - lag : end * HOP_SAMPLES - lag].reshape(-1, HOP_SAMPLES)

    def _match(self, start: int) -> None:
        """Flag the copied frames from `start` on, and those just before it."""
        self._active_lags = [lag for lag in self._active_lags[-MAX_ACTIVE_LAGS:] if self._flag_matches(lag, start)]
        last_query = self._frame_count - QUERY_FRAMES
        for query in (*range(max(0, start - QUERY_FRAMES // 2), last_query, QUERY_FRAMES), last_query):
            if query < MIN_LAG_FRAMES or self._is_match[query : query + QUERY_FRAMES].mean() > MIN_MATCHED_FRACTION:
                continue
            if (lag := self._search_lag(query)) and self._flag_matches(lag, query - 4 * QUERY_FRAMES):
                self._active_lags.append(lag)

    def _search_lag(self, query: int) -> int | None:
        """Return the lag in samples at which the frames from `query` repeat earlier audio, if there is one."""
        candidate_count = query - MIN_LAG_FRAMES + 1
        offsets = range(0, QUERY_FRAMES, QUERY_STRIDE)
        query_features = self._features[query : query + QUERY_FRAMES : QUERY_STRIDE]
        active_count = np.square(query_features).sum()
        if active_count < len(offsets) / 2:
            return None
        products = query_features @ self._features[: candidate_count + QUERY_FRAMES].T
        similarities = np.sum(
            [row[offset:][:candidate_count] for row, offset in zip(products, offsets, strict=True)], 0
        )
        candidate = int(similarities.argmax())
        if similarities[candidate] < MIN_FEATURE_SIMILARITY * active_count:
            return None

        start = max(0, candidate - 2)
        excerpt = self._get_frames(query, query + QUERY_FRAMES).ravel()
        reference = self._get_frames(start, candidate + 2 + QUERY_FRAMES).ravel()
        size = 1 << len(reference).bit_length()
        correlation = np.fft.irfft(np.fft.rfft(reference, size) * np.fft.rfft(excerpt, size).conj())
        shift = int(np.abs(correlation[: len(reference) - len(excerpt) + 1]).argmax())
        lag = (query - start) * HOP_SAMPLES - shift
        # The mean over frames, so that one loud steady vowel does not decide.
        correlations = self._correlate_frames(lag, query, query + QUERY_FRAMES)
        return lag if abs(correlations.sum()) > MIN_QUERY_CORRELATION * active_count * QUERY_STRIDE else None

    def _correlate_frames(self, lag: int, start: int, end: int) -> NDArray[np.float64]:
        frames = self._get_frames(start, end)
        references = self._get_frames(start, end, lag)
        cross, power, reference_power = (
            average_neighbors(np.einsum("ij,ij->i", left, right), 1)
            for left, right in ((frames, references), (frames, frames), (references, references))
        )
        return cross / (np.sqrt(power * reference_power) + 1e-30)

    def _flag_matches(self, lag: int, start: int) -> bool:
        """Flag the runs of frames from `start` on that correlate at `lag`, and return whether there were any."""
        start = max(start, -(-lag // HOP_SAMPLES))
        if start >= self._frame_count:
            return False
        correlations = np.abs(self._correlate_frames(lag, start, self._frame_count))
        best_correlations = self._best_correlations[start : self._frame_count]
        np.maximum(best_correlations, correlations, out=best_correlations)
        is_correlated = correlations > MIN_FRAME_CORRELATION
        # Unrelated frames correlate by chance, but not most of those in a neighborhood.
        is_match = is_correlated & (average_neighbors(is_correlated, 6) > 0.5)
        self._is_match[start : self._frame_count] |= is_match
        return bool(is_match.any())

    def _remove_matches(self, step: Speech, indices: NDArray[np.int64]) -> Speech:
        start = max(0, self._get_frame(indices[0]) - STEP_SAMPLES // HOP_SAMPLES)
        matches = np.flatnonzero(self._is_match[start : self._frame_count])
        if not len(matches):
            return step
        frames = (indices - self._discarded_samples) // HOP_SAMPLES - start
        # Holes are measured in frames of speech, since a pause is neither a match nor a mismatch.
        speech_counts = np.cumsum(self._get_frames(start, self._frame_count).any(axis=1))
        is_repeat = np.zeros(len(speech_counts), bool)
        for run in np.split(matches, np.flatnonzero(np.diff(speech_counts[matches]) > MAX_HOLE_FRAMES) + 1):
            if len(run) >= MIN_REPEAT_FRAMES and self._is_copy(start + int(run[0]), start + int(run[-1]) + 1):
                reaches_end = speech_counts[-1] - speech_counts[run[-1]] <= MAX_HOLE_FRAMES
                is_repeat[run[0] : len(is_repeat) if reaches_end else run[-1] + 1] = True
        return step[~is_repeat[frames]]

    def _is_copy(self, start: int, end: int) -> bool:
        """Return whether earlier audio explains most of the energy of the frames from `start` to `end`."""
        energies = np.square(self._get_frames(start, end)).sum(axis=1)
        return bool(self._best_correlations[start:end] @ energies > MIN_RUN_CORRELATION * energies.sum())
