"""Batches for gradient training. A step's batch depends only on the seed and the step number."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from audio_airealnet import SAMPLE_RATE_HZ, AudioError
from real_or_clone.training.features import Features
from real_or_clone.training.views import (
    FULL_WEIGHT_S,
    SPLICE_PROBABILITY,
    Utterance,
    View,
    ViewGenerator,
    collate_views,
    crop_utterance,
    splice_utterances,
)
from real_or_clone.utils.logging import logger

MAX_DRAW_COUNT = 20
UNAUGMENTED_PROBABILITY = 0.2

type Example = tuple[bool, Generator]
"""Whether an example is a clone, and the generator of its random choices."""


class Batch(NamedTuple):
    """`inputs` are the arguments of `AIRealNet.pool`, or embeddings. The other fields are [examples, excerpts]."""

    inputs: Sequence[Tensor | None]
    clips: Tensor
    weights: Tensor  # 0 for padding
    keeps_voice: Tensor


def compute_clip_weights(rows: pd.DataFrame, balance_by: Sequence[str]) -> NDArray[np.float64]:
    """Weight each clip so that, within a class, a group of n clips sums to √n. The mean weight is 1."""
    columns = ["label", *(name for name in balance_by if name in rows)]
    weights = rows.groupby(columns, dropna=False)["label"].transform("size").to_numpy() ** -0.5
    return weights / weights.mean()


class BalancedSampler:
    """Draws both classes equally often, and each clip of a class in proportion to its weight."""

    def __init__(self, is_clone: NDArray[np.bool_], weights: NDArray[np.float64]) -> None:
        self.cumulative_weights = [np.cumsum(weights * mask) for mask in (~is_clone, is_clone)]
        if not all(cumulative[-1] for cumulative in self.cumulative_weights):
            raise ValueError("none of one class's training clips could be read")

    def draw_clip(self, is_clone: bool, rng: Generator) -> int:
        """Return the row of a random clip of one class."""
        cumulative = self.cumulative_weights[is_clone]
        return int(np.searchsorted(cumulative, rng.random() * cumulative[-1], side="right"))


class FeatureSource:
    """Examples from a frozen encoder's precomputed embeddings."""

    def __init__(self, features: Features, sampler: BalancedSampler) -> None:
        self.embeddings = features.embeddings
        self.excerpts_by_clip = features.metadata.groupby("clip").indices
        self.sampler = sampler

    def create_batch(self, examples: Sequence[Example], _step_rng: Generator) -> Batch:
        """Draw one excerpt for each example."""
        clips = [self.sampler.draw_clip(is_clone, rng) for is_clone, rng in examples]
        excerpts = [rng.choice(self.excerpts_by_clip[clip]) for clip, (_, rng) in zip(clips, examples, strict=True)]
        ones = torch.ones(len(clips), 1)
        return Batch([self.embeddings[excerpts, None].float()], torch.tensor(clips)[:, None], ones, ones)


class AudioSource:
    """Examples that are cropped, spliced and augmented on the fly.

    `augmentation_count` limits the distinct augmentations of each clip, and 0 means no limit.
    """

    def __init__(self, generator: ViewGenerator, sampler: BalancedSampler, augmentation_count: int) -> None:
        self.generator = generator
        self.sampler = sampler
        self.augmentation_count = augmentation_count or 2**62

    def create_batch(self, examples: Sequence[Example], step_rng: Generator) -> Batch:
        """Create one view for each example. All have one crop length, so that only short clips are padded."""
        crop_s = self.generator.draw_crop_s(step_rng)
        views = [self._draw_view(is_clone, crop_s, rng) for is_clone, rng in examples]
        rows = [
            [
                (utterance.clip, min((stop - start) / SAMPLE_RATE_HZ / FULL_WEIGHT_S, 1), not utterance.changes_voice)
                for utterance, start, stop in view.excerpts
            ]
            for view in views
        ]
        table = pad_sequence([torch.tensor(row, dtype=torch.float64) for row in rows], batch_first=True)
        return Batch(collate_views(views), table[..., 0].long(), table[..., 1].float(), table[..., 2].float())

    def _draw_view(self, is_clone: bool, crop_s: float, rng: Generator) -> View:
        utterance = self._draw_utterance(is_clone, rng)
        if rng.random() < SPLICE_PROBABILITY:
            # Half of the splices are within one class, so that a change of speaker or room is no evidence.
            return splice_utterances(utterance, self._draw_utterance(rng.random() < 0.5, rng), crop_s, rng)
        return crop_utterance(utterance, crop_s, rng)

    def _draw_utterance(self, is_clone: bool, rng: Generator) -> Utterance:
        for _ in range(MAX_DRAW_COUNT):
            clip = self.sampler.draw_clip(is_clone, rng)
            index = None if rng.random() < UNAUGMENTED_PROBABILITY else int(rng.integers(self.augmentation_count))
            try:
                return self.generator.load_utterance(clip, index)
            except AudioError as error:
                logger.warning(f"Skipped {self.generator.paths[clip]}: {error}")
        raise ValueError(f"{MAX_DRAW_COUNT} consecutive training clips could not be read")


@dataclass(frozen=True)
class StepBatches(Dataset):
    """Indexed by step. Each item is this process's shard of the step's batch, split into micro-batches."""

    source: FeatureSource | AudioSource
    seed: int
    batch_size: int
    local_shard: slice
    micro_batch_size: int

    def __getitem__(self, step: int) -> list[Batch]:
        rngs = np.random.default_rng([self.seed, step]).spawn(self.batch_size)
        examples = [((index + step) % 2 == 1, rng) for index, rng in enumerate(rngs)][self.local_shard]
        return [
            self.source.create_batch(micro_batch, np.random.default_rng([self.seed, step]))
            for micro_batch in batched(examples, self.micro_batch_size, strict=False)
        ]
