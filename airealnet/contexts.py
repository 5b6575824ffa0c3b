"""Divides speech into encoder contexts and windows, and reads a runner's outputs for them."""

import itertools
import math
from concurrent.futures import Future
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from airealnet.calibration import ContextScores, Embeddings, ScoredSpan
from airealnet.config import ModelConfig
from airealnet.labels import clone_margins
from airealnet.vad import Speech, is_narrowband, normalize_level
from airealnet.voices import Verifier
from audio_airealnet import SAMPLE_RATE_HZ, AudioError, Waveform

WINDOW_S = 1.0
# Speaker changes and splices tend to be at pauses, so a window ends at one.
PAUSE_SAMPLES = SAMPLE_RATE_HZ // 5
MIN_WINDOW_SAMPLES = SAMPLE_RATE_HZ // 10
# X-vector models are unreliable on one window alone, so they get this much audio around its center.
VERIFIER_SAMPLES = 2 * SAMPLE_RATE_HZ

ModelOutputs = NDArray[np.float32]
"""[spans, 3 + voice_size]: the two logits, the degradation, and the voice embedding."""
DEGRADATION_COLUMN = 2


class Job(NamedTuple):
    """The input of one encoder pass. `fractions`, [spans, 2], has the spans' bounds as fractions of `waveform`."""

    waveform: Waveform
    fractions: NDArray[np.float32]


class Runner(Protocol):
    """Runs the network. `capacity` is the number of jobs that it can usefully have in progress."""

    capacity: int

    def run(self, jobs: list[Job]) -> list[ModelOutputs]:
        """Run `jobs` synchronously on all cores and return one output array per job."""

    def submit(self, job: Job) -> Future[ModelOutputs]:
        """Schedule `job` to run concurrently with other recordings' jobs."""


class InferenceRequest:
    """One encoder pass. Its frames are pooled again for every run of consecutive windows, which is cheap."""

    def __init__(self, speech: Speech) -> None:
        self.edges = compute_window_edges(speech)
        self.runs = list(itertools.combinations(range(len(self.edges)), 2))
        fractions = self.edges[np.array(self.runs)] / len(speech)
        self.job = Job(normalize_level(speech.samples), fractions.astype(np.float32))
        ranges = [
            find_longest_contiguous_range(positions) for positions in np.split(speech.positions, self.edges[1:-1])
        ]
        self.starts_s, self.ends_s = (np.array(ranges).T / SAMPLE_RATE_HZ).tolist()
        self.narrowband = is_narrowband(speech.samples)

    def read_outputs(
        self, outputs: ModelOutputs, config: ModelConfig, verifier: Verifier | None = None
    ) -> ContextScores:
        """Attach times to the runner's outputs.

        Raises:
            AudioError: If an output is NaN or infinite.
        """
        require_finite(outputs)
        edges_s = (self.edges / SAMPLE_RATE_HZ).tolist()
        margins = clone_margins(outputs, config).tolist()
        degradations = outputs[:, DEGRADATION_COLUMN].tolist()
        voice_norms = np.linalg.norm(outputs[:, DEGRADATION_COLUMN + 1 :], axis=1).tolist()
        runs = {}
        for (start, stop), *values in zip(self.runs, margins, degradations, voice_norms, strict=True):
            speech_s = edges_s[stop] - edges_s[start]
            bounds_s = (self.starts_s[start], self.ends_s[stop - 1])
            runs[start, stop] = ScoredSpan(*bounds_s, speech_s, self.narrowband, *values)
        voices = outputs[[stop == start + 1 for start, stop in self.runs], DEGRADATION_COLUMN + 1 :]
        verifier_voices = self._embed_windows(verifier) if verifier else None
        return ContextScores(runs, len(self.starts_s), voices if voices.size else None, verifier_voices)

    def _embed_windows(self, verifier: Verifier) -> Embeddings:
        waveform = self.job.waveform
        centers = (self.edges[:-1] + self.edges[1:]) // 2
        starts = np.clip(centers - VERIFIER_SAMPLES // 2, 0, max(0, len(waveform) - VERIFIER_SAMPLES))
        embeddings = [verifier.embed_waveform(waveform[start : start + VERIFIER_SAMPLES]) for start in starts]
        require_finite(embeddings)
        return np.array(embeddings, np.float32)


def require_finite(outputs: ArrayLike) -> None:
    """Raise AudioError if a model's `outputs` hold NaN or infinity, which must never become a verdict."""
    if not np.isfinite(np.asarray(outputs)).all():
        raise AudioError("the model output is not a finite number")


def build_requests(chunk: Speech, context_s: float) -> list[InferenceRequest]:
    """Divide `chunk` into equal contexts of at most `context_s` seconds."""
    count = math.ceil(len(chunk) / round(context_s * SAMPLE_RATE_HZ))
    edges = [index * len(chunk) // count for index in range(count + 1)]
    return [InferenceRequest(chunk[start:stop]) for start, stop in itertools.pairwise(edges)]


def find_longest_contiguous_range(positions: NDArray[np.int64]) -> tuple[int, int]:
    """Return a window's start and stop in the recording, excluding any fragment on the other side of a pause."""
    longest_run = max(np.split(positions, np.flatnonzero(np.diff(positions) > PAUSE_SAMPLES) + 1), key=len)
    return longest_run[0], longest_run[-1] + 1


def compute_window_edges(speech: Speech) -> NDArray[np.int64]:
    """Return the sample offsets of windows of about WINDOW_S between pauses. A short fragment joins its neighbor."""
    pauses = np.flatnonzero(np.diff(speech.positions) > PAUSE_SAMPLES) + 1
    breaks = [0]
    for pause in pauses.tolist():
        if min(pause - breaks[-1], len(speech) - pause) >= MIN_WINDOW_SAMPLES:
            breaks.append(pause)
    edges = [0]
    for start, stop in itertools.pairwise([*breaks, len(speech)]):
        count = max(1, round((stop - start) / SAMPLE_RATE_HZ / WINDOW_S))
        edges += [start + index * (stop - start) // count for index in range(1, count + 1)]
    return np.array(edges)
