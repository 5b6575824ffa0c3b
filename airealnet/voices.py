"""Voice embeddings: pooling, calibrated comparison, and grouping."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from airealnet.calibration import Floats
from airealnet.result import VoiceRecord
from audio_airealnet import Waveform

# One recording's microphone and mood do not average out, so longer speech is no more reliable than this.
MAX_RELIABLE_S = 30.0
MIN_MATCH_SPEECH_S = 1.5
# The projection's dimensions are sorted by their variance between speakers. This fraction of them is leading.
LEADING_DIMENSIONS = 0.25
# Comparing all pairs takes quadratic time and memory, so it is done for this many items at once.
CLUSTER_BATCH_SIZE = 500
# Every recording is another chance of a false match, so the log-likelihood ratio that groups recordings is this
# fraction of log(count). The full Bayesian correction would exceed the highest ratio that a calibration gives.
GROUP_COUNT_PENALTY = 0.5
# A firm verdict or a group needs at least this log-likelihood ratio.
MIN_FIRM_LLR = 2.0

Labels = NDArray[np.intp]
Mask = NDArray[np.bool_]


class Verifier(Protocol):
    """An external speaker verification model, which replaces the detector's voice projection in comparisons."""

    @property
    def fingerprint(self) -> str:
        """A digest of its weights."""

    @property
    def voice_calibration(self) -> Mapping[str, float] | None:
        """The fields of `VoiceCalibration`, if they were fitted for this model."""

    def embed_waveform(self, waveform: Waveform) -> NDArray[np.floating]:
        """Return the embedding of 16 kHz speech."""


class VoiceAttributes(NamedTuple):
    """What a comparison is calibrated for, on one of its sides: the fields of `Voices`, and `leading_fraction`."""

    speech_s: Floats
    narrowband: Floats
    degradation: Floats
    voice_norm: Floats
    leading_fraction: Floats


class Voices(NamedTuple):
    """A batch of voice embeddings, [count, size], each with the `ScoredSpan` fields of the speech behind it.

    Build one with `create_voices`. `member_s` is the mean duration of the rows that were pooled into each.
    """

    embeddings: Floats
    speech_s: Floats
    narrowband: Floats
    degradation: Floats
    voice_norm: Floats
    member_s: Floats

    def select(self, indices: slice | Mask | list[int]) -> Voices:
        """Return the rows that `indices` selects."""
        return Voices(*(column[indices] for column in self))

    def pool(self, labels: Labels | None = None) -> Voices:
        """Return the duration-weighted mean of the rows with each label from 0, or of all rows."""
        labels = np.zeros(len(self.speech_s), np.intp) if labels is None else labels
        speech_s = np.bincount(labels, self.speech_s)
        weights = self.speech_s / speech_s[labels]
        embeddings = np.zeros((len(speech_s), self.embeddings.shape[1]))
        np.add.at(embeddings, labels, self.embeddings * weights[:, None])
        return Voices(embeddings, speech_s, *(np.bincount(labels, column * weights) for column in self[2:]))

    def compute_attributes(self) -> VoiceAttributes:
        """Return the attributes of each row. `leading_fraction` is that of its energy in the leading dimensions."""
        leading = normalize_embeddings(self.embeddings)[:, : round(LEADING_DIMENSIONS * self.embeddings.shape[1])]
        leading_fraction = np.square(leading).sum(1)
        return VoiceAttributes(self.speech_s, self.narrowband, self.degradation, self.voice_norm, leading_fraction)

    def to_dict(self) -> VoiceRecord:
        """Return a batch of one as JSON data."""
        embedding, speech_s, narrowband, degradation, norm = (column[0].round(5).tolist() for column in self[:-1])
        return VoiceRecord(
            embedding=embedding, speech_seconds=speech_s, narrowband=narrowband, degradation=degradation, norm=norm
        )


@dataclass(frozen=True)
class VoiceCalibration:
    """Maps the cosine of two voice embeddings to a log-likelihood ratio. The field names are stored in `config.json`.

    Noise in an embedding shrinks its cosine with any other. The cosine is corrected for that by the pair's
    reliability, and the evidence is weighted by it.

    Two kinds of voice have high cosines with other people, so the threshold rises for them. A studio or a language
    that the projection was not fitted on adds one offset to all of its speakers' embeddings, which shows in their
    norms. And the leading dimensions separate broad classes of speakers, so a voice that lies mostly in them is common.

    Attributes:
        scale: The log-likelihood ratio per unit of corrected cosine, at full reliability.
        threshold: The corrected cosine at which the evidence is even.
        noise_s: The duration of clean speech at which half of an embedding's variance is noise.
        degradation_noise_s: What full degradation adds to `noise_s`.
        reliability_power: The exponent of the reliability in the weight of the evidence.
        narrowband_shift: Added to `threshold` if both voices are narrowband.
        mismatch_shift: Added to `threshold` if only one is.
        norm_shift: Added to `threshold` for each side's logarithm of `voice_norm / min_norm`, if that is positive.
        min_norm: The `voice_norm` below which the threshold falls no further.
        leading_shift: Added to `threshold` for each side's `leading_fraction`.
        same_above: The verdict is `same` above this log-likelihood ratio.
        different_below: The verdict is `different` below this one.
        speaker_threshold: In diarization, clusters whose windows have a lower mean cosine are different speakers.
    """

    scale: float = 20.0
    threshold: float = 0.5
    noise_s: float = 1.0
    degradation_noise_s: float = 1.0
    reliability_power: float = 1.0
    narrowband_shift: float = 0.0
    mismatch_shift: float = 0.0
    norm_shift: float = 0.0
    min_norm: float = 1.0
    leading_shift: float = 0.0
    same_above: float = MIN_FIRM_LLR
    different_below: float = -MIN_FIRM_LLR
    speaker_threshold: float = 0.35

    def compute_reliability(self, side: VoiceAttributes) -> Floats:
        """Return the expected cosine between an embedding and its noise-free value."""
        speech_s = np.minimum(side.speech_s, MAX_RELIABLE_S)
        noise_s = self.noise_s + self.degradation_noise_s * np.clip(side.degradation, 0, 1)
        return np.sqrt(speech_s / (speech_s + noise_s))

    def compute_llr(self, similarity: Floats, first: VoiceAttributes, second: VoiceAttributes) -> Floats:
        """Return the log-likelihood ratio of each cosine in `similarity`, given the attributes of its two sides."""
        reliability = self.compute_reliability(first) * self.compute_reliability(second)
        threshold = self.threshold + self._compute_side_shift(first) + self._compute_side_shift(second)
        threshold += self.narrowband_shift * first.narrowband * second.narrowband
        threshold += self.mismatch_shift * np.abs(first.narrowband - second.narrowband)
        return self.scale * reliability**self.reliability_power * (similarity / reliability - threshold)

    def compare_voices(self, rows: Voices, columns: Voices) -> Floats:
        """Return the log-likelihood ratio of every pair, [len(rows), len(columns)]."""
        return self._calibrate_pairs(compute_cosines(rows, columns), rows, columns)

    def compare_groups(self, rows: Voices, columns: Voices) -> Floats:
        """Do the same for pooled unit vectors, by the mean cosine of their members.

        The cosine of two means would rise as they take in more people, until one group holds a whole population.
        """
        rows, columns = (groups._replace(speech_s=groups.member_s) for groups in (rows, columns))
        return self._calibrate_pairs(compute_mean_cosines(rows, columns), rows, columns)

    def _calibrate_pairs(self, similarity: Floats, rows: Voices, columns: Voices) -> Floats:
        row_attributes = VoiceAttributes(*(field[:, None] for field in rows.compute_attributes()))
        return self.compute_llr(similarity, row_attributes, columns.compute_attributes())

    def _compute_side_shift(self, side: VoiceAttributes) -> Floats:
        log_norm = np.log(np.maximum(side.voice_norm / self.min_norm, 1))
        return self.norm_shift * log_norm + self.leading_shift * side.leading_fraction


def create_voices(
    embeddings: ArrayLike,
    speech_s: ArrayLike,
    narrowband: ArrayLike = 0.0,
    degradation: ArrayLike = 0.0,
    voice_norm: ArrayLike = 0.0,
) -> Voices:
    """Return a batch of `embeddings`, [count, size], scaled to unit length. A scalar field applies to every row."""
    unit_embeddings = normalize_embeddings(embeddings)
    fields = (speech_s, narrowband, degradation, voice_norm, speech_s)
    return Voices(unit_embeddings, *(np.full(len(unit_embeddings), field, np.float64) for field in fields))


def concatenate_voices(batches: Sequence[Voices]) -> Voices:
    """Join batches into one."""
    return Voices(*map(np.concatenate, zip(*batches, strict=True)))


def normalize_embeddings(embeddings: ArrayLike) -> Floats:
    """Scale the last axis to unit length."""
    embeddings = np.asarray(embeddings, np.float64)
    return embeddings / np.maximum(np.linalg.norm(embeddings, axis=-1, keepdims=True), 1e-12)


def compute_cosines(rows: Voices, columns: Voices) -> Floats:
    """Return the cosine of every pair, [len(rows), len(columns)]."""
    return normalize_embeddings(rows.embeddings) @ normalize_embeddings(columns.embeddings).T


def compute_mean_cosines(rows: Voices, columns: Voices) -> Floats:
    """Return the average linkage of clusters: the dot product of two means of unit vectors is their mean cosine."""
    return rows.embeddings @ columns.embeddings.T


def renumber_labels(labels: Labels) -> Labels:
    """Number the labels from 0 in order of first appearance."""
    indices = {label: index for index, label in enumerate(dict.fromkeys(labels.tolist()))}
    return np.array([indices[label] for label in labels.tolist()], np.intp)


def cluster_voices(
    voices: Voices,
    compare: Callable[[Voices, Voices], Floats],
    threshold: float,
    partition: Callable[[Voices], Labels] | None = None,
) -> Labels:
    """Cluster voices agglomeratively, in batches of CLUSTER_BATCH_SIZE.

    Each batch is clustered by itself, and each of its clusters then joins the closest earlier one or starts another.

    Args:
        voices: Unit-length embeddings.
        compare: Scores every pair of two batches of clusters.
        threshold: Clusters merge if they score above it.
        partition: Returns a batch's initial clusters. By default, each row is one.

    Returns:
        Each row's cluster, numbered from 0 in order of first appearance.
    """
    labels = np.empty(0, np.intp)
    clusters = voices.select(slice(0))
    for start in range(0, len(voices.speech_s), CLUSTER_BATCH_SIZE):
        batch = voices.select(slice(start, start + CLUSTER_BATCH_SIZE))
        initial_labels = partition(batch) if partition else np.arange(len(batch.speech_s))
        batch_labels = _merge_clusters(batch.pool(initial_labels), compare, threshold)[initial_labels]
        centroids = batch.pool(batch_labels)
        cluster_count = len(clusters.speech_s)
        # The last column stands for starting a new cluster.
        scores = np.pad(compare(centroids, clusters), ((0, 0), (0, 1)), constant_values=threshold)
        targets = scores.argmax(1)
        is_new = targets == cluster_count
        targets[is_new] += np.arange(is_new.sum())
        labels = np.concatenate([labels, targets[batch_labels]])
        clusters = concatenate_voices([clusters, centroids]).pool(np.concatenate([np.arange(cluster_count), targets]))
    return renumber_labels(labels)


def _merge_clusters(clusters: Voices, compare: Callable[[Voices, Voices], Floats], threshold: float) -> Labels:
    """Merge reciprocal nearest neighbors that score above `threshold`, until there are none."""
    labels = np.arange(len(clusters.speech_s))
    while True:
        merged = clusters.pool(labels)
        scores = compare(merged, merged)
        np.fill_diagonal(scores, -np.inf)
        indices = np.arange(len(scores))
        nearest = scores.argmax(1)
        has_partner = (nearest[nearest] == indices) & (scores.max(1) > threshold)
        if not has_partner.any():
            return labels
        labels = renumber_labels(np.where(has_partner, np.minimum(indices, nearest), indices))[labels]


def group_voices(voices: Sequence[VoiceRecord | None], calibration: VoiceCalibration) -> list[int | None]:
    """Group recordings that sound like one voice.

    Args:
        voices: Each recording's `Result.voice`, or None.
        calibration: That of the model which made the embeddings.

    Returns:
        Group numbers from 0 in order of first appearance, and None where there is no voice or too little speech.
    """
    usable = {
        index: voice for index, voice in enumerate(voices) if voice and voice["speech_seconds"] >= MIN_MATCH_SPEECH_S
    }
    if not usable:
        return [None] * len(voices)
    rows = [
        (voice["embedding"], voice["speech_seconds"], voice["narrowband"], voice["degradation"], voice["norm"])
        for voice in usable.values()
    ]
    batch = create_voices(*zip(*rows, strict=True))
    threshold = max(MIN_FIRM_LLR, GROUP_COUNT_PENALTY * math.log(len(usable)))
    groups = dict(zip(usable, cluster_voices(batch, calibration.compare_groups, threshold).tolist(), strict=True))
    return [groups.get(index) for index in range(len(voices))]
