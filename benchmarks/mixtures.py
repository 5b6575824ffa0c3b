"""Recordings assembled from labeled clips, with the ground truth of who speaks when."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import soxr

from airealnet.inference import InferenceEngine, map_with_prefetch
from airealnet.scoring import RecordingScores
from airealnet.voices import Verifier
from audio_airealnet import SAMPLE_RATE_HZ, AudioError, Waveform, load_audio
from builders.schema import CLONE
from real_or_clone.augmentation.conditions import NO_CONDITION, Condition
from real_or_clone.augmentation.effects import set_level
from real_or_clone.augmentation.noise_corpus import NoiseCorpus

LEVEL_DBFS = -26


class Excerpt(NamedTuple):
    """`duration_s` of a clip from `offset_s`, after it is resampled to `speed` times its tempo and pitch."""

    path: str
    offset_s: float
    duration_s: float
    is_clone: bool
    person: int = 0
    speed: float = 1.0


class Placement(NamedTuple):
    """An excerpt at its time in a mixture."""

    excerpt: Excerpt
    start_s: float
    channel: int = 0

    @property
    def end_s(self) -> float:
        """The time at which the excerpt ends."""
        return self.start_s + self.excerpt.duration_s


@dataclass(frozen=True)
class Mixture:
    """The plan of one recording. `condition` is applied to all of it."""

    placements: Sequence[Placement]
    condition: str = NO_CONDITION

    @property
    def seconds(self) -> float:
        """The duration of the recording."""
        return max(placement.end_s for placement in self.placements)

    def render(self, noise_corpus: NoiseCorpus) -> Waveform:
        """Return the samples: one row for each channel if there are two."""
        channel_count = 1 + max(placement.channel for placement in self.placements)
        samples = np.zeros((channel_count, count_samples(self.seconds) + 1), np.float32)
        for excerpt, start_s, channel in self.placements:
            clip = set_level(load_audio(excerpt.path), LEVEL_DBFS)
            if excerpt.speed != 1:
                clip = soxr.resample(clip, excerpt.speed, 1)
            clip = clip[count_samples(excerpt.offset_s) :][: count_samples(excerpt.duration_s)]
            samples[channel, count_samples(start_s) :][: len(clip)] = clip
        return samples if channel_count > 1 else Condition(self.condition, noise_corpus).apply(samples[0])


def count_samples(seconds: float) -> int:
    """Return the number of samples in `seconds` at 16 kHz."""
    return round(seconds * SAMPLE_RATE_HZ)


def list_excerpts(rows: pd.DataFrame, person: int = 0) -> list[Excerpt]:
    """Return each row's whole clip."""
    columns = zip(rows["path"], rows["seconds"], rows["label"] == CLONE, strict=True)
    return [Excerpt(path, 0.0, seconds, is_clone, person) for path, seconds, is_clone in columns]


def join_excerpts(excerpts: Iterable[Excerpt], pause_s: float = 0.0, condition: str = NO_CONDITION) -> Mixture:
    """Place excerpts one after another, with `pause_s` of silence between them."""
    placements: list[Placement] = []
    for excerpt in excerpts:
        placements.append(Placement(excerpt, placements[-1].end_s + pause_s if placements else 0.0))
    return Mixture(placements, condition)


def score_mixtures[Key](
    detector: InferenceEngine,
    mixtures: Mapping[Key, Mixture],
    sounds_directory: Path | None = None,
    verifier: Verifier | None = None,
) -> dict[Key, RecordingScores]:
    """Render the mixtures, with the test sounds of `sounds_directory`, and return their raw scores."""
    noise_corpus = NoiseCorpus.create_for_test(sounds_directory, ())
    waveforms = map_with_prefetch(lambda mixture: mixture.render(noise_corpus), mixtures.values())
    scores_by_key = {}
    for key, scores in zip(mixtures, detector.score_many(waveforms, verifier=verifier), strict=True):
        if isinstance(scores, AudioError):
            raise scores
        scores_by_key[key] = scores
    return scores_by_key
