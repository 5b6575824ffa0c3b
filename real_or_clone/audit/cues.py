"""Shortcut detection: the EER that a classifier reaches from one trivial cue alone.

The classifier is a lookup table with the odds that a clip is real for each value, or range of values. It is always
tested on other clips than it was fitted on, so a cue gains nothing by having many values.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from builders.schema import REAL
from real_or_clone.audit.record import Cue, CueTest, ValueCounts
from real_or_clone.intervals import (
    Bootstrap,
    Clusters,
    Indices,
    Mask,
    compute_binned_error_curves,
    compute_curve_eers,
    find_clusters,
    has_enough_clusters,
)
from real_or_clone.metrics import Floats
from real_or_clone.records import UNKNOWN_GROUP

FOLD_COUNT = 5
MAX_BIN_COUNT = 24
BIN_OFFSET_COUNT = 4
MAX_SCORE_BIN_COUNT = 512
MIN_CLASS_SIZE = 5
# A shortcut must be both useful to a model and significant. The margin allows for about twenty tests on each dataset,
# and for folds that are fitted on each other's clips, which widens the spread by a third in simulation.
MAX_SHORTCUT_EER = 0.40
MIN_STANDARD_ERRORS_BELOW_CHANCE = 4.2


def find_speaker_clusters(rows: pd.DataFrame) -> Clusters:
    """Cluster by speaker if each class has enough speakers, and otherwise by clip.

    An audit looks for faults, so it must not excuse a trait of one large origin or of a single synthetic voice.
    """
    rows = rows.drop(columns="origin", errors="ignore")
    clusters = find_clusters(rows)
    return clusters if has_enough_clusters(clusters.indices, rows["label"]) else find_clusters(rows.assign(speaker=""))


class CueTester:
    """Tests a cue twice: by cross-validation over all of `rows`, and from the train split to the test split."""

    def __init__(self, rows: pd.DataFrame) -> None:
        self.clusters = find_speaker_clusters(rows)
        self._is_real = (rows["label"] == REAL).to_numpy()
        self._bootstrap = Bootstrap(self.clusters.indices)
        folds = (np.random.default_rng(0).permutation(self._bootstrap.width) % FOLD_COUNT)[self._bootstrap.clusters]
        self._fold_splits = [(folds != fold, folds == fold) for fold in range(FOLD_COUNT)]
        self._train_test_split = ((rows["split"] == "train").to_numpy(), (rows["split"] == "test").to_numpy())

    def test_cue(self, name: str, values: pd.Series, unit: str = "") -> Cue:
        """Return a cue's entry in `audit.json`. `values` are numbers, or text with "" for unknown."""
        held_out = self._cross_validate(values, self._fold_splits)
        train_to_test = self._cross_validate(values, [self._train_test_split])
        return {
            "cue": name,
            "real": _format_typical_value(values[self._is_real], unit),
            "clone": _format_typical_value(values[~self._is_real], unit),
            "unit": unit,
            "clone_minus_real": _compute_median_difference(values, self._is_real),
            "most_telling": _find_most_discriminative_value(values, self._is_real),
            "held_out": held_out,
            "train_to_test": train_to_test,
            "flagged": any(test and test["eer"] <= test["flag_below"] for test in (held_out, train_to_test)),
        }

    def _cross_validate(self, values: pd.Series, splits: list[tuple[Mask, Mask]]) -> CueTest | None:
        scores = np.zeros(len(values))
        is_scored = np.zeros(len(values), bool)
        for is_train, is_test in splits:
            if (is_train & self._is_real).any() and (is_train & ~self._is_real).any():
                log_odds = [_fit_log_odds(bins, self._is_real, is_train) for bins in _discretize(values, is_train)]
                scores[is_test] = np.mean(log_odds, axis=0)[is_test]
                is_scored |= is_test
        is_real = is_scored & self._is_real
        is_clone = is_scored & ~self._is_real
        if min(is_real.sum(), is_clone.sum()) < MIN_CLASS_SIZE:
            return None
        bins = _bin_scores(scores)
        counts = (np.bincount(bins, mask)[None].astype(float) for mask in (is_real, is_clone))
        eer = compute_curve_eers(*compute_binned_error_curves(*counts))[0]
        # The first is the standard error of a useless cue's EER. The second is larger where clips are clustered.
        standard_error = max(
            0.25 * (1 / is_real.sum() + 1 / is_clone.sum()) ** 0.5,
            np.nanstd(compute_curve_eers(*self._bootstrap.resample_error_curves(bins, is_real, is_clone))),
        )
        flag_below = min(MAX_SHORTCUT_EER, 0.5 - MIN_STANDARD_ERRORS_BELOW_CHANCE * standard_error)
        return {"eer": float(eer), "flag_below": float(flag_below)}


def _discretize(values: pd.Series, is_train: Mask) -> Iterator[Indices]:
    """Yield each clip's bin: text by its value, and numbers by quantiles of the training clips.

    Numbers get several binnings with shifted edges, whose average resolves a boundary inside a bin.
    """
    numbers = values.to_numpy() if pd.api.types.is_numeric_dtype(values) else None
    bin_count = int(np.clip(is_train.sum() ** 0.5 / 1.5, 4, MAX_BIN_COUNT))
    if numbers is None or values.nunique() <= bin_count or np.isnan(numbers[is_train]).all():
        yield pd.factorize(values, use_na_sentinel=False)[0]
        return
    quantile_count = bin_count * BIN_OFFSET_COUNT
    quantiles = np.nanquantile(numbers[is_train], (np.arange(quantile_count) + 0.5) / quantile_count)
    for offset in range(BIN_OFFSET_COUNT):
        edges, multiplicities = np.unique(quantiles[offset::BIN_OFFSET_COUNT], return_counts=True)
        # A value that many clips share, such as a length limit, gets its own bin.
        edges = np.union1d(edges, np.nextafter(edges[multiplicities > 1], np.inf))
        yield np.where(np.isnan(numbers), len(edges) + 1, edges.searchsorted(numbers, "right"))


def _fit_log_odds(bins: Indices, is_real: Mask, is_train: Mask) -> Floats:
    """Return each clip's log-odds of real under equal class weights. Smoothing keeps a sparse bin near 0."""
    real_counts = np.bincount(bins[is_train & is_real], minlength=bins.max() + 1)
    clone_counts = np.bincount(bins[is_train & ~is_real], minlength=bins.max() + 1)
    prior = 1 / is_train.sum()
    return np.log((real_counts / real_counts.sum() + prior) / (clone_counts / clone_counts.sum() + prior))[bins]


def _bin_scores(scores: Floats) -> Indices:
    """Equal scores share a bin, where ties count half. The official EER of a constant cue would be 100%."""
    edges = np.unique(scores)
    if len(edges) > MAX_SCORE_BIN_COUNT:
        edges = np.unique(np.quantile(scores, np.linspace(0, 1, MAX_SCORE_BIN_COUNT)))
    return edges.searchsorted(scores)


def _format_typical_value(values: pd.Series, unit: str) -> str:
    if values.dropna().empty:
        return ""
    if pd.api.types.is_numeric_dtype(values):
        median = values.median()
        return f"{round(median, 2 if abs(median) < 100 else 0):g} {unit}".strip()
    fractions = values.value_counts(normalize=True)
    return f"{fractions.index[0] or UNKNOWN_GROUP} ({fractions.iloc[0]:.0%})"


def _compute_median_difference(values: pd.Series, is_real: Mask) -> float | None:
    """Return the clones' median minus the real clips', if it exceeds a quarter of the standard deviation."""
    if not pd.api.types.is_numeric_dtype(values):
        return None
    difference = values[~is_real].median() - values[is_real].median()
    return float(difference) if abs(difference) > values.std() / 4 else None


def _find_most_discriminative_value(values: pd.Series, is_real: Mask) -> ValueCounts | None:
    """For a discrete cue, return the value with the largest chi-squared distance between the two classes."""
    is_numeric = pd.api.types.is_numeric_dtype(values)
    if is_real.all() or not is_real.any() or (is_numeric and not 0 < values.nunique() <= MAX_BIN_COUNT):
        return None
    counts = pd.DataFrame({"real": is_real, "clone": ~is_real}).groupby(values.to_numpy()).sum()
    real_fractions = counts["real"] / is_real.sum()
    clone_fractions = counts["clone"] / (~is_real).sum()
    value = ((real_fractions - clone_fractions) ** 2 / (real_fractions + clone_fractions)).idxmax()
    name = f"{value:g}" if is_numeric else value or UNKNOWN_GROUP
    return {"value": name, "real": int(counts["real"][value]), "clone": int(counts["clone"][value])}
