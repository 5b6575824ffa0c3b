"""Confidence intervals that respect clusters: clips of one speaker or origin have correlated errors.

Every rate and every EER gets Wilson's score interval on the effective sample size of its clusters. Costs and paired
differences are not proportions, so they get a percentile bootstrap over the same clusters.
"""

from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit

from real_or_clone.clips import get_speaker_ids, get_text_column
from real_or_clone.metrics import Floats, error_curve

CONFIDENCE = 0.95
Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
# A group with fewer clips of a class is marked as too small, and is not resampled.
MIN_CLIP_COUNT = 10
MIN_CLUSTER_COUNT = 5
RESAMPLE_COUNT = 1000
MAX_RESAMPLED_CLUSTER_COUNT = 1500
# Histogram edges within each class, densest in the tails, where good detectors operate.
EDGE_QUANTILES = np.array([NormalDist().cdf(z) for z in np.linspace(-4.5, 4.5, 384)])

type Mask = NDArray[np.bool_]
type Indices = NDArray[np.intp]


class Clusters(NamedTuple):
    """An assignment of clips to clusters."""

    indices: Indices
    """The cluster of each clip, from 0."""
    counts: dict[str, int]
    """The number of clusters that each of `origin`, `speaker` and `clip` defines, where it defines any."""

    @property
    def columns(self) -> list[str]:
        """The manifest columns that define any cluster."""
        return [name for name in self.counts if name != "clip"]


def find_clusters(rows: pd.DataFrame) -> Clusters:
    """Assign each clip to its `origin`, or else its `speaker`, or else a cluster of its own.

    Args:
        rows: Validated rows. Their `origin` is ignored if it leaves a class with fewer than `MIN_CLUSTER_COUNT`
            clusters, since it then names corpora and not recording sessions.

    Returns:
        The clusters.
    """
    ids_by_column = {"speaker": get_speaker_ids(rows)}
    if "origin" in rows:
        clusters = _assign_clusters({"origin": get_text_column(rows, "origin"), **ids_by_column}, len(rows))
        if has_enough_clusters(clusters.indices, rows["label"]):
            return clusters
    return _assign_clusters(ids_by_column, len(rows))


def has_enough_clusters(clusters: Indices, labels: ArrayLike) -> bool:
    """Return whether every class in `labels` has at least `MIN_CLUSTER_COUNT` clusters."""
    return bool(pd.Series(clusters).groupby(np.asarray(labels)).nunique().min() >= MIN_CLUSTER_COUNT)


def compute_rate_interval(is_counted: Mask, clusters: Indices) -> list[float]:
    """Compute the confidence interval of a rate.

    Args:
        is_counted: For each clip, whether it is in the rate's numerator.
        clusters: The cluster of each clip.

    Returns:
        `[low, high]`.
    """
    return compute_wilson_interval(float(is_counted.mean()), compute_effective_count(is_counted, clusters))


def compute_eer_interval(
    real_scores: Floats, real_clusters: Indices, clone_scores: Floats, clone_clusters: Indices
) -> list[float]:
    """Compute the confidence interval of an EER, by inverting the score test as Wilson's interval does.

    A value is inside the interval if, at some threshold, both observed error rates are jointly compatible with it.

    Args:
        real_scores: The scores of the real clips. Higher means real.
        real_clusters: The cluster of each real clip.
        clone_scores: The scores of the clones.
        clone_clusters: The cluster of each clone.

    Returns:
        `[low, high]`.
    """
    curve = error_curve(real_scores, clone_scores)
    threshold = curve.eer_threshold()
    real_count = compute_effective_count(real_scores <= threshold, real_clusters)
    clone_count = compute_effective_count(clone_scores > threshold, clone_clusters)
    lows, highs = _invert_score_test((curve.miss, real_count), (curve.false_alarm, clone_count))
    return [float(lows.min(initial=curve.eer())), float(highs.max(initial=curve.eer()))]


def compute_wilson_interval(rate: float, sample_size: float) -> list[float]:
    """Return `[low, high]`, Wilson's score interval for a `rate` among `sample_size` independent observations."""
    lows, highs = _invert_score_test((np.array([rate]), sample_size))
    return [float(lows[0]), float(highs[0])]


def compute_effective_count(values: NDArray, clusters: Indices) -> float:
    """Compute the number of independent clips whose mean would be as precise as the mean of `values`.

    This is the clip count over the design effect, with Korn and Graubard's correction for few clusters. It is never
    less than if the clips of each cluster were identical, so a single cluster counts as 1.
    """
    _, indices, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    clip_count = len(values)
    min_count = float(clip_count**2 / np.square(sizes).sum())
    if len(sizes) in (1, clip_count):
        return min_count
    residuals = np.bincount(indices, values) - values.mean() * sizes
    variance = len(sizes) / (len(sizes) - 1) * np.square(residuals).sum() / clip_count**2
    count = min(values.var() / variance, clip_count) if variance > 1e-18 else clip_count
    t_quantile = stdtrit(max(min_count - 1, 0.1), (1 + CONFIDENCE) / 2)
    return max(float(count * (Z / t_quantile) ** 2), min_count)


def compute_mean_interval(values: Sequence[float], intervals: Sequence[Sequence[float]]) -> list[float]:
    """Combine the intervals of independent estimates into one for their mean, adding each side in quadrature."""
    distances = np.asarray(intervals) - np.asarray(values)[:, None]
    below, above = np.linalg.norm(distances, axis=0) / len(values)
    return [float(np.mean(values) - below), float(np.mean(values) + above)]


class Bootstrap:
    """Seeded resamples of whole clusters. Every metric and model gets the same ones, which pairs their differences.

    A resample is a row of weights, one for each cluster, so all resamples of a metric are one matrix product with the
    clusters' score histograms. Beyond one sort, the cost does not grow with the number of clips.

    Args:
        clusters: The cluster of each clip, from 0.
    """

    def __init__(self, clusters: Indices) -> None:
        cluster_count = int(clusters.max(initial=-1)) + 1
        rng = np.random.default_rng(0)
        # Independent clusters that are merged at random are still independent, and keep the matrices small.
        self.width = min(max(cluster_count, 1), MAX_RESAMPLED_CLUSTER_COUNT)
        self.clusters = (rng.permutation(cluster_count) % self.width)[clusters]
        draws = rng.integers(self.width, size=(RESAMPLE_COUNT, self.width))
        self.weights = np.stack([np.bincount(row, minlength=self.width) for row in draws]).astype(np.float32)

    def resample_means(self, values: NDArray, mask: Mask) -> Floats:
        """Return the mean of `values[mask]` in each resample, or NaN where a resample has none of them."""
        totals = np.bincount(self.clusters[mask], values[mask], self.width)
        counts = np.bincount(self.clusters[mask], minlength=self.width)
        with np.errstate(invalid="ignore"):
            return (self.weights @ totals) / (self.weights @ counts)

    def resample_error_curves(self, bins: Indices, is_real: Mask, is_clone: Mask) -> tuple[Floats, Floats]:
        """Return `compute_binned_error_curves` for each resample. Higher `bins` mean real."""
        bin_count = int(bins[is_real | is_clone].max()) + 1

        def resample_histogram(mask: Mask) -> Floats:
            cells = self.clusters[mask] * bin_count + bins[mask]
            counts = np.bincount(cells, minlength=self.width * bin_count).reshape(self.width, bin_count)
            return (self.weights @ counts.astype(np.float32)).astype(np.float64)

        return compute_binned_error_curves(resample_histogram(is_real), resample_histogram(is_clone))


def assign_rank_bins(scores: Floats, is_real: Mask, is_clone: Mask) -> Indices:
    """Bin clips by rank. Ties count against the system, as in the official metrics."""
    indices = np.concatenate([np.flatnonzero(is_real), np.flatnonzero(is_clone)])
    order = indices[np.argsort(scores[indices], kind="stable")]
    starts_bin = np.zeros(len(order) + 1, bool)
    for mask in (is_real, is_clone):
        ranks = np.flatnonzero(mask[order])
        edges = ranks[(EDGE_QUANTILES * len(ranks)).astype(int)]
        starts_bin[edges] = True
        starts_bin[edges + 1] = True
    bins = np.zeros(len(scores), np.intp)
    bins[order] = np.cumsum(starts_bin[:-1])
    return bins


def compute_binned_error_curves(real_counts: Floats, clone_counts: Floats) -> tuple[Floats, Floats]:
    """For each row of bin counts, return the real rejection rate and the clone acceptance rate at each bin edge."""

    def compute_cdf(counts: Floats) -> Floats:
        cumulative = np.pad(counts.cumsum(axis=1), ((0, 0), (1, 0)))
        with np.errstate(invalid="ignore"):
            return cumulative / cumulative[:, -1:]

    return compute_cdf(real_counts), 1 - compute_cdf(clone_counts)


def compute_curve_eers(rejection_rates: Floats, acceptance_rates: Floats) -> Floats:
    """Return where each pair of curves crosses. They are interpolated linearly within a bin, so ties count half."""
    gaps = rejection_rates - acceptance_rates
    rows = np.arange(len(gaps))
    after = (gaps >= 0).argmax(axis=1)
    fraction = gaps[rows, after] / (gaps[rows, after] - gaps[rows, after - 1])
    return rejection_rates[rows, after] - fraction * (rejection_rates[rows, after] - rejection_rates[rows, after - 1])


def compute_percentile_interval(resamples: Floats) -> list[float]:
    """Return the central `CONFIDENCE` of `resamples`, ignoring those that lacked a class and are NaN."""
    tail = (1 - CONFIDENCE) / 2
    return np.nanquantile(resamples, [tail, 1 - tail]).tolist()


def _assign_clusters(ids_by_column: dict[str, pd.Series], clip_count: int) -> Clusters:
    indices = np.full(clip_count, -1)
    counts: dict[str, int] = {}
    for column, ids in (ids_by_column | {"clip": pd.Series(np.arange(clip_count))}).items():
        if (mask := (indices < 0) & (ids != "").to_numpy()).any():
            codes, unique_ids = pd.factorize(ids[mask])
            indices[mask] = sum(counts.values()) + codes
            counts[column] = len(unique_ids)
    return Clusters(indices, counts)


def _invert_score_test(*samples: tuple[Floats, float]) -> tuple[Floats, Floats]:
    """Solve `sum(size * (rate - p)**2) = Z**2 * p * (1 - p)` for p, wherever it has roots, over `(rates, size)`."""
    quadratic = Z**2 + sum(size for _, size in samples)
    linear = Z**2 / 2 + np.sum([size * rates for rates, size in samples], axis=0)
    constant = np.sum([size * rates**2 for rates, size in samples], axis=0)
    discriminant = linear**2 - quadratic * constant
    has_roots = discriminant >= 0
    larger = linear[has_roots] + np.sqrt(discriminant[has_roots])
    # Rounding makes the upper end exactly 1 for a rate of 1.
    return constant[has_roots] / larger, (larger / quadratic).round(12)
