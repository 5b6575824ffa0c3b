"""Spans of speech with the model's raw scores, and the calibration that maps those scores to log-odds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

# `shortness_power` applies below this duration of speech, and `length_power` above it.
FULL_EVIDENCE_S = 6.0
# More speech from one voice and channel repeats the same errors, so the evidence stops growing here.
MAX_EVIDENCE_S = 24.0

Floats = NDArray[np.float64]
Embeddings = NDArray[np.float32]


@dataclass(frozen=True)
class ScoredSpan:
    """A time range with the model's raw outputs.

    Attributes:
        speech_s: The duration of the speech between `start_s` and `end_s`.
        narrowband: The fraction of the speech that is limited to the telephone band.
        margin: The clone logit minus the real logit.
        degradation: The model's estimate of the fraction of the evidence that noise or processing removed.
        voice_norm: The length of the voice embedding; 0 if the model has no voice projection.
    """

    start_s: float
    end_s: float
    speech_s: float
    narrowband: float
    margin: float
    degradation: float = 0.0
    voice_norm: float = 0.0


@dataclass(frozen=True)
class ContextScores:
    """The outputs of one encoder pass, whose input is divided into windows.

    Attributes:
        runs: `runs[start, stop]` scores the windows from `start` to `stop - 1` together.
        voices: The windows' voice embeddings, [window_count, voice_size], if the model has a voice projection.
        verifier_voices: The same from an external verifier, if one was requested.
    """

    runs: dict[tuple[int, int], ScoredSpan]
    window_count: int
    voices: Embeddings | None = field(default=None, compare=False, repr=False)
    verifier_voices: Embeddings | None = field(default=None, compare=False, repr=False)

    @property
    def whole(self) -> ScoredSpan:
        """The scores of all of the windows together."""
        return self.runs[0, self.window_count]


@dataclass(frozen=True)
class Calibration:
    """Maps a margin to the log-odds of a clone, with equal priors. The defaults are the identity.

    The log-odds of short, narrowband and degraded speech shrink towards 0, and those of long speech grow.
    The field names are stored in `config.json`.
    """

    scale: float = 1.0
    offset: float = 0.0
    shortness_power: float = 0.0
    narrowband_scale: float = 1.0
    narrowband_offset: float = 0.0
    damage_scale: float = 1.0
    damage_offset: float = 0.0
    length_power: float = 0.0

    def compute_log_odds(
        self, margin: ArrayLike, speech_s: ArrayLike, narrowband: ArrayLike, degradation: ArrayLike
    ) -> Floats:
        """Calibrate arrays of the `ScoredSpan` fields with the same names, element by element."""
        narrowband = np.asarray(narrowband, dtype=np.float64)
        degradation = np.clip(np.asarray(degradation, dtype=np.float64), 0, 1)
        offset = self.offset + narrowband * self.narrowband_offset + degradation * self.damage_offset
        length = np.minimum(speech_s, MAX_EVIDENCE_S) / FULL_EVIDENCE_S
        length_weight = length ** np.where(length < 1, self.shortness_power, self.length_power)
        quality_weight = self.narrowband_scale**narrowband * self.damage_scale**degradation
        return (self.scale * np.asarray(margin) + offset) * length_weight * quality_weight

    def calibrate_spans(self, spans: Iterable[ScoredSpan]) -> Floats:
        """Return each span's log-odds."""
        table = np.array([(span.margin, span.speech_s, span.narrowband, span.degradation) for span in spans])
        return self.compute_log_odds(*table.reshape(-1, 4).T)


def merge_spans(spans: Sequence[ScoredSpan]) -> ScoredSpan:
    """Merge spans that are in time order into one, weighting each by its duration of speech."""
    speech_s = sum(span.speech_s for span in spans)
    means = (
        sum(getattr(span, name) * span.speech_s for span in spans) / speech_s
        for name in ("narrowband", "margin", "degradation", "voice_norm")
    )
    return ScoredSpan(spans[0].start_s, spans[-1].end_s, speech_s, *means)


def sigmoid(log_odds: ArrayLike) -> Floats:
    """Convert log-odds to probabilities without overflow."""
    return np.exp(-np.logaddexp(0, -np.asarray(log_odds, dtype=np.float64)))
