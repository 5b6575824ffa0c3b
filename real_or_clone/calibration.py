"""Fits the calibration, which maps margins to log-odds, and the thresholds that map probabilities to verdicts.

Scores are a table with one row per held-out span of speech: `clip`, `is_clone` and `CALIBRATION_INPUTS`.
"""

import math
from dataclasses import astuple, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.optimize import minimize

from airealnet.calibration import FULL_EVIDENCE_S, Calibration, Floats, sigmoid
from airealnet.scoring import MIN_FIRM_VERDICT_S, POOR_AUDIO_DEGRADATION, DecisionPolicy

CALIBRATION_INPUTS = ["margin", "speech_s", "narrowband", "degradation"]
# For each field of Calibration: its bounds, and the number of clips that it takes to move it by 1 from its default
# and from an earlier calibration. Short or narrowband speech can only lose certainty.
FIELD_CONSTRAINTS = {
    "scale": ((1e-3, None), 0, 10),
    "offset": ((None, None), 0, 2),
    "shortness_power": ((0.1, 1.0), 0.5, 500),
    "narrowband_scale": ((0.2, 0.95), 0.5, 500),
    "narrowband_offset": ((None, None), 0.5, 500),
    "damage_scale": ((0.05, 2.0), 0.5, 500),
    "damage_offset": ((None, None), 0.5, 500),
    "length_power": ((0.0, 0.5), 0.5, 20),
}
DEGRADATION_BIN_EDGES = np.arange(0.05, 0.7, 0.1)
# Smooths the counts, so that one or two rows of a class in a bin do not get a large weight.
PSEUDO_COUNT = 5


def compute_log_odds(calibration: Calibration, scores: pd.DataFrame) -> Floats:
    """Apply `calibration` to each row of `scores`."""
    return calibration.compute_log_odds(*scores[CALIBRATION_INPUTS].to_numpy(float).T)


def score_whole_views(calibration: Calibration, scores: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that cover a whole view, with the columns `log_odds` and `p_clone`."""
    whole_views = scores[scores["is_whole"]]
    log_odds = compute_log_odds(calibration, whole_views)
    return whole_views.assign(log_odds=log_odds, p_clone=sigmoid(log_odds))


def fit_calibration(scores: pd.DataFrame, prior: Calibration | None = None) -> Calibration:
    """Fit by logistic regression, with equal class weights at each level of degradation.

    Args:
        scores: Held-out scores of both classes.
        prior: An earlier calibration, from which the fit moves only as far as the number of clips supports.
    """
    is_clone = scores["is_clone"].to_numpy()
    inputs = scores[CALIBRATION_INPUTS].to_numpy(float).T
    weights = _compute_balanced_weights(scores)
    # Platt's targets: n clips cannot support odds beyond n + 1 to 1, even if none is misclassified.
    clip_counts = scores.groupby("is_clone")["clip"].transform("nunique").to_numpy()
    targets = is_clone if prior else np.where(is_clone, clip_counts + 1, 1) / (clip_counts + 2)
    initial_values = np.array(astuple(prior or Calibration()))
    bounds, *penalties = zip(*(FIELD_CONSTRAINTS[name] for name in vars(Calibration())), strict=True)
    penalty = np.array(penalties[prior is not None]) / scores["clip"].nunique()

    def compute_loss(values: NDArray) -> float:
        log_odds = Calibration(*values).compute_log_odds(*inputs)
        cross_entropy = weights @ (np.logaddexp(0, log_odds) - targets * log_odds)
        return float(cross_entropy + penalty @ (values - initial_values) ** 2)

    return Calibration(*minimize(compute_loss, initial_values, bounds=bounds).x.tolist())


def fit_decision_policy(
    policy: DecisionPolicy, scores: pd.DataFrame, false_alarm_rate: float, miss_rate: float
) -> tuple[DecisionPolicy, dict[str, float | None]]:
    """Set the thresholds so that each rate holds overall, in good audio, in poor audio and in long recordings.

    A subset counts only if it has enough clips to measure the rate. No threshold crosses 0.5.

    Args:
        policy: The policy whose thresholds remain where there are too few clips.
        scores: Held-out recordings, with the column `p_clone`.
        false_alarm_rate: The greatest fraction of real speech that may be called `clone`.
        miss_rate: The greatest fraction of clones that may be called `real`.

    Returns:
        The new policy, and each rate by name, or None if its threshold was not fitted.
    """
    scores = scores[scores["speech_s"] >= MIN_FIRM_VERDICT_S]
    real_subsets = _select_subsets(scores[~scores["is_clone"]], false_alarm_rate)
    clone_subsets = _select_subsets(scores[scores["is_clone"]], miss_rate)
    if real_subsets:
        quantile = max(compute_conformal_quantile(subset, false_alarm_rate) for subset in real_subsets)
        policy = replace(policy, clone_above=max(0.5, quantile))
    if clone_subsets:
        quantile = -max(compute_conformal_quantile(-subset, miss_rate) for subset in clone_subsets)
        policy = replace(policy, real_below=min(0.5, math.nextafter(quantile, 0)))
    rates = {
        "false_alarm_rate": false_alarm_rate if real_subsets else None,
        "miss_rate": miss_rate if clone_subsets else None,
    }
    return policy, rates


def compute_conformal_quantile(scores: NDArray, rate: float) -> float:
    """Return the lowest threshold that a new exchangeable score exceeds with a probability of at most `rate`.

    With fewer than `get_min_clip_count(rate)` scores there is none, and the highest score is returned.
    """
    rank = math.ceil((len(scores) + 1) * (1 - rate) - 1e-9)
    return float(np.sort(scores)[min(rank, len(scores)) - 1])


def get_min_clip_count(rate: float) -> int:
    """Return the number of clips that a threshold for `rate` requires."""
    return math.ceil(1 / rate - 1e-9) - 1


def _select_subsets(scores: pd.DataFrame, rate: float) -> list[Floats]:
    is_poor = scores["degradation"] >= POOR_AUDIO_DEGRADATION
    subsets = (scores, scores[is_poor], scores[~is_poor], scores[scores["speech_s"] > FULL_EVIDENCE_S])
    return [subset["p_clone"].to_numpy() for subset in subsets if subset["clip"].nunique() >= get_min_clip_count(rate)]


def _compute_balanced_weights(scores: pd.DataFrame) -> Floats:
    """Return weights that sum to 1 in each class. Noisy clips are mostly real, which must not become evidence."""
    classes = scores["is_clone"].to_numpy(int)
    is_narrowband = scores["narrowband"].to_numpy(float) > 0.5
    is_long = scores["speech_s"].to_numpy() > FULL_EVIDENCE_S
    bins = np.digitize(scores["degradation"], DEGRADATION_BIN_EDGES) * 4 + is_narrowband * 2 + is_long
    counts = np.zeros((bins.max() + 1, 2))
    np.add.at(counts, (bins, classes), 1)
    fractions = (counts + PSEUDO_COUNT) / counts.sum(0)
    weights = (fractions.mean(1, keepdims=True) / fractions)[bins, classes]
    return weights / np.bincount(classes, weights)[classes]
