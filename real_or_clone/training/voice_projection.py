"""Fits the linear projection that turns the head's embeddings into speaker embeddings, and calibrates it.

It is linear discriminant analysis on principal components. A class is a labelled speaker where there is one, and
otherwise a single clip, whose crops and augmentations provide the variation to discard.
"""

import itertools

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from airealnet.config import ModelConfig
from airealnet.network import Head
from airealnet.voices import create_voices
from builders.schema import REAL
from real_or_clone.training.features import Features, iterate_blocks
from real_or_clone.training.voice_calibration import (
    MAX_SPEAKER_CLIPS,
    MIN_SPEAKER_CLIPS,
    VoiceClip,
    build_trials,
    fit_voice_calibration,
)
from real_or_clone.utils.logging import logger

COMPONENT_COUNT = 1024
PCA_ROWS = 16_384
# The fraction of the mean within-class variance that is added to the diagonal.
SHRINKAGE = 0.05
# The weight of the variance between origins in the variance to discard. Without it, a studio resembles a voice.
ORIGIN_WEIGHT = 0.1
# The mean of an origin with few speakers is mostly those speakers, so it is shrunk as if it had this many more.
ORIGIN_PSEUDO_COUNT = 3
MIN_SPEAKER_COUNT = 10
# The trials grow with the square of the number of speakers.
MAX_SPEAKER_COUNT = 300


def add_voice_projection(
    head: Head, config: ModelConfig, features: Features | None, rows: pd.DataFrame, size: int
) -> None:
    """Fit and calibrate a projection of `size` dimensions for a new `head`, or warn if the data cannot support one."""
    speaker_rows = select_speaker_rows(rows)
    if features is None or speaker_rows.empty:
        requirement = f"{MIN_SPEAKER_COUNT} speakers of one source with {MIN_SPEAKER_CLIPS} real clips each"
        logger.warning(f"voice_size is set to 0: the voice projection needs cached features and {requirement}.")
        return
    speakers = _get_speaker_ids(rows)
    is_held_out = (rows["split"] == "validation") | (
        speakers.isin(speakers[speaker_rows.index]) & (rows["label"] == REAL)
    )
    if is_held_out.all():
        is_held_out = rows["label"] == REAL
    classes = speakers.fillna(rows["sha256"])[~is_held_out]
    origins = rows.get("origin", rows["source"])
    head.voice = fit_voice_projection(features, classes, origins, size, head.classifier.weight.device)
    config.voice_size = size
    config.voice_calibration = calibrate_voice_projection(head, features, rows)


def _get_speaker_ids(rows: pd.DataFrame) -> pd.Series:
    return (rows["source"].astype(str) + "/" + rows["speaker"].astype(str)).where(rows["speaker"] != "")


def select_speaker_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the real clips that calibrate voice comparisons, or none if no source has enough known speakers."""
    speakers = _get_speaker_ids(rows)[rows["label"] == REAL]
    speakers = speakers[speakers.map(speakers.value_counts()) >= MIN_SPEAKER_CLIPS]
    speakers = speakers[speakers.isin(speakers.unique()[:MAX_SPEAKER_COUNT])]
    selected_rows = rows.loc[speakers.groupby(speakers).head(MAX_SPEAKER_CLIPS).index]
    has_enough = (selected_rows.groupby("source")["speaker"].nunique() >= MIN_SPEAKER_COUNT).any()
    return selected_rows if has_enough else selected_rows[:0]


@torch.no_grad()
def calibrate_voice_projection(head: Head, features: Features | None, rows: pd.DataFrame) -> dict[str, float] | None:
    """Return the `voice_calibration` of the projection in `head`, or None with a warning if it cannot be fitted."""
    speaker_rows = select_speaker_rows(rows)
    if features is None or speaker_rows.empty:
        logger.warning("The data has too few known speakers to calibrate voice comparisons, so all will be uncertain.")
        return None
    metadata = features.metadata.reset_index(drop=True)
    metadata = metadata[metadata["clip"].isin(speaker_rows.index) & ~metadata["changes_voice"]]
    embeddings = features.embeddings[metadata.index.to_list()].to(head.classifier.weight.device).float()
    metadata = metadata.assign(degradation=head.estimate_degradation(embeddings)[:, 0].cpu().numpy())
    return fit_on_excerpts(head.project_voice(embeddings).cpu().numpy(), metadata, speaker_rows)


def fit_on_excerpts(embeddings: np.ndarray, metadata: pd.DataFrame, rows: pd.DataFrame) -> dict[str, float]:
    """Fit the calibration on trials of every excerpt against one and three unaugmented clips."""
    speech_s, narrowband, degradation = metadata[["speech_s", "narrowband", "degradation"]].to_numpy(float).T
    voices = create_voices(embeddings, speech_s, narrowband, degradation, np.linalg.norm(embeddings, axis=1))
    clips = [
        VoiceClip(voices.select([index]), rows.at[clip, "source"], rows.at[clip, "speaker"], str(clip))
        for index, clip in enumerate(metadata["clip"])
    ]
    references = list(itertools.compress(clips, metadata["is_unaugmented"] & metadata["is_whole"]))
    windows = list(itertools.compress(clips, metadata["is_unaugmented"] & ~metadata["is_whole"]))
    return fit_voice_calibration(pd.concat([build_trials(clips, references, count) for count in (1, 3)]), windows)


@torch.no_grad()
def fit_voice_projection(
    features: Features, classes: pd.Series, origins: pd.Series, size: int, device: torch.device
) -> Tensor:
    """Fit the projection.

    Args:
        features: Embeddings of several views of each clip.
        classes: The speaker of each clip that may be used, indexed by clip.
        origins: The collection that each clip was published in, indexed by clip.
        size: The dimension of the speaker embedding.
        device: Where to compute.

    Returns:
        The weights followed by the bias, [size, width + 1].
    """
    metadata = features.metadata
    indices = np.flatnonzero(metadata["clip"].isin(classes.index) & ~metadata["changes_voice"]).tolist()
    sample = features.embeddings[indices[:: max(1, len(indices) // PCA_ROWS) | 1]].to(device).float()
    mean = sample.mean(0)
    torch.manual_seed(0)
    components = torch.svd_lowrank(sample - mean, min(COMPONENT_COUNT, *sample.shape), niter=3)[2]
    reduced = torch.cat([(block - mean) @ components for _, block in iterate_blocks(features.embeddings, device)])
    reduced = reduced[indices].cpu().double()

    clips = metadata["clip"].iloc[indices]
    labels = torch.from_numpy(pd.factorize(classes[clips])[0])
    centroids = _average_by_label(reduced, labels)
    center = centroids.mean(0)
    class_origins = origins[clips].astype(str).groupby(labels.numpy()).last()
    origin_labels = torch.from_numpy(pd.factorize(class_origins)[0])
    origin_means = _average_by_label(centroids - center, origin_labels, ORIGIN_PSEUDO_COUNT)[origin_labels]
    # A short excerpt varies with its phonemes much more than a whole clip does, and would dominate the estimate.
    lengths = torch.from_numpy(metadata["speech_s"].to_numpy()[indices]).sqrt()[:, None]
    residuals = (reduced - centroids[labels]) * lengths / lengths.square().mean().sqrt()
    nuisance = residuals.T @ residuals / len(residuals) + ORIGIN_WEIGHT * origin_means.T @ origin_means / len(centroids)
    variances, axes = torch.linalg.eigh(nuisance)
    whitening = axes / (variances + SHRINKAGE * variances.mean()).sqrt()
    between = (centroids - center - origin_means) @ whitening
    directions = torch.linalg.eigh(between.T @ between)[1].flip(1)[:, :size]

    discriminants = (whitening @ directions).float().to(device)
    weights = (components @ discriminants).T
    bias = -(weights @ mean + center.float().to(device) @ discriminants)
    projection = torch.zeros(size, len(mean) + 1, device=device)
    projection[: len(weights)] = torch.cat([weights, bias[:, None]], 1)
    return projection


def _average_by_label(vectors: Tensor, labels: Tensor, pseudo_count: int = 0) -> Tensor:
    counts = torch.bincount(labels)[:, None] + pseudo_count
    return vectors.new_zeros(len(counts), vectors.shape[1]).index_add_(0, labels, vectors) / counts
