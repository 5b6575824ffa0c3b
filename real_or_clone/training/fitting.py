"""The three training methods: a ridge head, low-rank fine-tuning between two ridge fits, and gradient training."""

import copy
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from accelerate import Accelerator
from numpy.typing import NDArray
from torch import Tensor

from airealnet.config import ModelConfig
from airealnet.network import AIRealNet, Head
from airealnet.precision import Precision, select_precision
from builders.schema import CLONE
from real_or_clone.augmentation.noise_corpus import NoiseCorpus
from real_or_clone.augmentation.policy import AugmentationPolicy
from real_or_clone.training.batches import (
    AudioSource,
    BalancedSampler,
    Batch,
    FeatureSource,
    StepBatches,
    compute_clip_weights,
)
from real_or_clone.training.features import FeatureExtractor, Features, load_in_workers
from real_or_clone.training.loop import History, Objective, TrainingLoop, unfreeze_top_layers
from real_or_clone.training.ridge import fit_heads, score_features
from real_or_clone.training.settings import Settings
from real_or_clone.training.splits import assign_folds, require_both_classes
from real_or_clone.training.views import UNAUGMENTED_PERIOD, ViewGenerator

MAX_WORKER_COUNT = 8
# Backpropagation through the default encoder stores about 0.5 GB for each clip.
CPU_MICRO_BATCH_SIZE = 8
STATISTICS_CLIP_COUNT = 256


class TrainingResult(NamedTuple):
    """A trained network.

    Attributes:
        network: The network.
        scores: Held-out scores, in the form that `real_or_clone.calibration` takes.
        method: How the scored clips were held out.
        history: The curves of gradient training.
        features: The network's features of every row, if the method computed them.
    """

    network: AIRealNet
    scores: pd.DataFrame
    method: str
    history: History
    features: Features | None = None


@dataclass
class TrainingRun:
    """Trains `network` on `rows`, whose column `is_training` is false for validation rows."""

    network: AIRealNet
    config: ModelConfig
    rows: pd.DataFrame
    settings: Settings
    policy: AugmentationPolicy
    noise_corpus: NoiseCorpus
    accelerator: Accelerator
    is_new: bool
    work_directory: Path
    feature_cache: Path | None = None
    worker_count: int | None = None

    def run(self) -> TrainingResult:
        """Train by the method that the settings select."""
        takes_steps = self.settings.lora_rank or not self.settings.fits_ridge
        if takes_steps and self.settings.batch_size < self.accelerator.num_processes:
            raise ValueError(f"batch_size must be at least the process count, {self.accelerator.num_processes}")
        return self._fit_ridge() if self.settings.fits_ridge else self._train_by_gradient()

    @cached_property
    def is_training(self) -> NDArray[np.bool_]:
        return self.rows["is_training"].to_numpy()

    @cached_property
    def clip_weights(self) -> NDArray[np.float64]:
        """The weight of each training row, and 0 for validation rows."""
        weights = np.zeros(len(self.rows))
        weights[self.is_training] = compute_clip_weights(self.rows[self.is_training], self.settings.balance_by)
        return weights

    @cached_property
    def extractor(self) -> FeatureExtractor:
        settings = self.settings
        # Unless augmentations are reused, a cache of them would only grow.
        cache_directory = self.work_directory / "utterances" if settings.augmentations_per_clip else None
        paths = list(self.rows["path"])
        generator = ViewGenerator(
            paths, list(self.rows["sha256"]), settings, self.policy, self.noise_corpus, cache_directory
        )
        worker_count = self.worker_count
        if worker_count is None:
            local_process_count = int(os.environ.get("LOCAL_WORLD_SIZE", self.accelerator.num_processes))
            worker_count = min(MAX_WORKER_COUNT, max(1, (os.process_cpu_count() or 1) // local_process_count - 1))
        # Features need no gradient, so they use the precision that inference will use.
        precision = self.select_precision(allow_int8=settings.allow_int8 and settings.trainable_layers == 0)
        is_clone = (self.rows["label"] == CLONE).to_numpy()
        return FeatureExtractor(generator, is_clone, precision, self.work_directory, worker_count)

    def select_precision(self, allow_int8: bool = False) -> Precision:
        """Return the precision that `mixed_precision` selects on this device."""
        if self.settings.mixed_precision == "auto":
            return select_precision("auto", self.accelerator.device, allow_int8)
        return Precision(bf16=self.settings.mixed_precision == "bf16")

    def extract_frozen_features(self) -> Features:
        """Return the starting encoder's features of every row."""
        features = self.extractor.extract(
            self.network,
            self.rows.index,
            self.settings.cached_views,
            standardizes=self.is_new,
            cache_directory=self.feature_cache or self.work_directory / "features",
        )
        readable_rows = self.rows.loc[features.metadata["clip"].unique()]
        require_both_classes(readable_rows[readable_rows["is_training"]], "readable train", 2)
        return features

    def load_batches(self, source: FeatureSource | AudioSource, steps: range) -> Iterator[list[Batch]]:
        """Yield this process's micro-batches for each step."""
        accelerator = self.accelerator
        is_audio = isinstance(source, AudioSource)
        batch_size = self.settings.batch_size
        micro_batch_size = CPU_MICRO_BATCH_SIZE if is_audio and accelerator.device.type == "cpu" else batch_size
        local_shard = slice(accelerator.process_index, None, accelerator.num_processes)
        batches = StepBatches(source, self.settings.seed, batch_size, local_shard, micro_batch_size)
        if is_audio:
            return load_in_workers(batches, steps, self.extractor.worker_count, accelerator.device)
        return map(batches.__getitem__, steps)

    def create_audio_source(self, clip_weights: NDArray[np.float64]) -> AudioSource:
        """Return a source of views of the clips whose weight is positive."""
        sampler = BalancedSampler(self.extractor.is_clone, clip_weights)
        return AudioSource(self.extractor.generator, sampler, self.settings.augmentations_per_clip)

    def prepare_source(self) -> tuple[FeatureSource | AudioSource, Features | None]:
        """Return the examples of gradient training and the cached features, if any, and standardize a new head."""
        if self.settings.caches_features:
            features = self.extract_frozen_features()
            weights = self.clip_weights * self.rows.index.isin(features.metadata["clip"])
            return FeatureSource(features, BalancedSampler(self.extractor.is_clone, weights)), features
        if self.is_new and self.config.standardize:
            clips = self.rows.index[self.is_training][:STATISTICS_CLIP_COUNT]
            self.extractor.extract(self.network, clips, 2, standardizes=True)
        return self.create_audio_source(self.clip_weights), None

    def _fit_ridge(self) -> TrainingResult:
        settings = self.settings
        features = self.extract_frozen_features()
        folds = np.full(len(self.rows), -1)
        folds[self.is_training] = assign_folds(self.rows[self.is_training], settings.view_seed)
        # Each fit holds out one fold. The last holds out only the validation rows, and is the result.
        held_out_folds = np.unique(folds[self.is_training])[
            : settings.calibration_folds if settings.lora_rank else None
        ]
        masks = [folds == fold for fold in (*held_out_folds, -1)]
        weights = [self.clip_weights * ~mask for mask in masks]
        heads = fit_heads(self.network.head, self.config, features, weights, settings.ridge_strength, self.is_new)
        initial_margins = score_features(self.network.head, self.config, features)["margin"]
        anchors = _select_anchors(features, len(self.rows)) if settings.lora_rank and settings.anchor_weight else None

        scores = []
        network = self.network
        history: History = []
        for index, (mask, head) in enumerate(zip(masks, heads, strict=True)):
            if settings.lora_rank:
                network, history = self.fine_tune(head, weights[index], anchors, f"state-{index}.pt")
                features = self.refit_head(network, weights[index])
            else:
                network.head = head
            fold_scores = score_features(network.head, self.config, features)
            if not self.is_new:
                fold_scores["initial_margin"] = initial_margins
            scores.append(fold_scores[mask[fold_scores["clip"]]])
        method = "cross-validation" if len(held_out_folds) else "validation"
        return TrainingResult(network, pd.concat(scores, ignore_index=True), method, history, features)

    def fine_tune(
        self, head: Head, clip_weights: NDArray[np.float64], anchors: Tensor | None, state_name: str
    ) -> tuple[AIRealNet, History]:
        """Return a copy of the starting network with `head`, after low-rank fine-tuning and merging."""
        from real_or_clone.training.lora import add_lora, merge_lora

        network = copy.deepcopy(self.network)
        network.head = head.requires_grad_(self.settings.learning_rate > 0)
        torch.manual_seed(self.settings.seed)
        add_lora(network.encoder, self.settings.lora_rank)
        history = self._optimize(network, self.create_audio_source(clip_weights), state_name, anchors)
        merge_lora(network.encoder, self.settings.lora_scale)
        return network, history

    def refit_head(self, network: AIRealNet, clip_weights: NDArray[np.float64]) -> Features:
        """Fit the ridge head of a fine-tuned network again, and return the network's features of every row."""
        settings = self.settings
        features = self.extractor.extract(network, self.rows.index, settings.cached_views, standardizes=self.is_new)
        (network.head,) = fit_heads(
            network.head, self.config, features, [clip_weights], settings.ridge_strength, self.is_new
        )
        return features

    def _train_by_gradient(self) -> TrainingResult:
        network = self.network
        unfreeze_top_layers(network, self.settings.trainable_layers)
        source, features = self.prepare_source()

        def validate() -> pd.DataFrame:
            clips = self.rows.index[~self.is_training]
            scores = score_features(
                network.head, self.config, features or self.extractor.extract(network, clips, UNAUGMENTED_PERIOD)
            )
            return scores[scores["clip"].isin(clips)].reset_index(drop=True)

        initial_scores = None if self.is_new else validate()
        history = self._optimize(network, source, "state-0.pt", validate=validate)
        scores = validate()
        if initial_scores is not None:
            scores["initial_margin"] = initial_scores["margin"]
        return TrainingResult(network, scores, "validation", history, features)

    def _optimize(
        self,
        network: AIRealNet,
        source: FeatureSource | AudioSource,
        state_name: str,
        anchors: Tensor | None = None,
        validate: Callable[[], pd.DataFrame] | None = None,
    ) -> History:
        objective = Objective(network, self.config, self.settings, self.extractor.is_clone, anchors)
        loop = TrainingLoop(objective, self.select_precision(), self.accelerator, validate)
        return loop.run(partial(self.load_batches, source), self.work_directory / state_name)


def _select_anchors(features: Features, clip_count: int) -> Tensor:
    """Return each clip's embedding of its unaugmented view, or of its least degraded excerpt if there is none."""
    ranked = features.metadata.sort_values(
        ["is_unaugmented", "is_whole", "degradation"], ascending=[False, False, True]
    )
    excerpts = ranked.drop_duplicates("clip").reset_index(names="excerpt").set_index("clip")["excerpt"]
    return features.embeddings[excerpts.reindex(range(clip_count), fill_value=0).to_list()]
