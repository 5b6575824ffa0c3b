"""The ASVspoof 5 metrics. Higher scores mean bona fide, or target; error rates are fractions."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

# Prior times cost, as the challenge fixes them.
SPOOF_WEIGHT = 0.05 * 10
BONAFIDE_WEIGHT = 0.95 * 1
TARGET_WEIGHT = 0.9405 * 1
NONTARGET_WEIGHT = 0.0095 * 10
BAYES_THRESHOLD = float(-np.log(BONAFIDE_WEIGHT / SPOOF_WEIGHT))

# Error rates of the organisers' speaker verifier, which t-DCF places behind every countermeasure.
ASV_MISS = 0.01880141010575793
ASV_NONTARGET_FALSE_ALARM = 0.01881016557566423
ASV_SPOOF_FALSE_ALARM = 0.4607082907604729


class ErrorCurve(NamedTuple):
    """Point k rejects the k lowest scores, up to and including `thresholds[k]`."""

    miss: Floats
    """The fraction of bona fide trials rejected."""
    false_alarm: Floats
    """The fraction of spoof trials accepted."""
    thresholds: Floats

    def find_eer_index(self) -> int:
        """Return the first point at which the two rates are closest."""
        return int(np.abs(self.miss - self.false_alarm).argmin())

    def eer(self) -> float:
        """Return the mean of the two rates where they are closest."""
        index = self.find_eer_index()
        return float(self.miss[index] + self.false_alarm[index]) / 2

    def min_dcf(self) -> float:
        """Return the lowest detection cost on the curve."""
        return float(np.min(compute_detection_cost(self.miss, self.false_alarm)))

    def eer_threshold(self) -> float:
        """Return the threshold of `eer`. Scores above it are accepted."""
        return float(self.thresholds[self.find_eer_index()])

    def min_dcf_threshold(self) -> float:
        """Return the threshold of `min_dcf`. Scores above it are accepted."""
        return float(self.thresholds[compute_detection_cost(self.miss, self.false_alarm).argmin()])


def compute_detection_cost(miss: ArrayLike, false_alarm: ArrayLike) -> Floats:
    """Return the challenge's cost of these error rates, normalized so that accepting everything costs 1."""
    cost = BONAFIDE_WEIGHT * np.asarray(miss) + SPOOF_WEIGHT * np.asarray(false_alarm)
    return cost / min(BONAFIDE_WEIGHT, SPOOF_WEIGHT)


def error_curve(bonafide_scores: ArrayLike, spoof_scores: ArrayLike) -> ErrorCurve:
    """Compute both error rates at every threshold. Tied scores are not merged, and count against the system.

    Args:
        bonafide_scores: The scores of the bona fide trials.
        spoof_scores: The scores of the spoof trials.

    Returns:
        The curve, with one point more than there are trials.

    Raises:
        ValueError: If a class is empty or a score is NaN.
    """
    scores, (miss, false_alarm) = _sweep_thresholds(bonafide=bonafide_scores, spoof=spoof_scores)
    return ErrorCurve(miss, false_alarm, _compute_thresholds(scores))


def eer(bonafide_scores: ArrayLike, spoof_scores: ArrayLike) -> float:
    """Compute the equal error rate: the mean of the two error rates where they are closest.

    Args:
        bonafide_scores: The scores of the bona fide trials.
        spoof_scores: The scores of the spoof trials.

    Returns:
        The EER as a fraction.

    Raises:
        ValueError: If a class is empty or a score is NaN.
    """
    return error_curve(bonafide_scores, spoof_scores).eer()


def min_dcf(bonafide_scores: ArrayLike, spoof_scores: ArrayLike) -> float:
    """Compute the normalized detection cost at the best threshold, track 1's primary metric.

    Args:
        bonafide_scores: The scores of the bona fide trials.
        spoof_scores: The scores of the spoof trials.

    Returns:
        The cost, from 0 to 1.

    Raises:
        ValueError: If a class is empty or a score is NaN.
    """
    return error_curve(bonafide_scores, spoof_scores).min_dcf()


def act_dcf(bonafide_scores: ArrayLike, spoof_scores: ArrayLike) -> float:
    """Compute the normalized detection cost at the Bayes threshold, for natural-log likelihood ratios.

    Args:
        bonafide_scores: The scores of the bona fide trials.
        spoof_scores: The scores of the spoof trials.

    Returns:
        The cost, from 0 to 2.9.

    Raises:
        ValueError: If a class is empty or a score is NaN.
    """
    miss = np.mean(_validate_scores("bonafide", bonafide_scores) < BAYES_THRESHOLD)
    false_alarm = np.mean(_validate_scores("spoof", spoof_scores) >= BAYES_THRESHOLD)
    return float(compute_detection_cost(miss, false_alarm))


def cllr(bonafide_scores: ArrayLike, spoof_scores: ArrayLike) -> float:
    """Compute the cross-entropy of natural-log likelihood ratios, with both classes weighted equally.

    Args:
        bonafide_scores: The scores of the bona fide trials.
        spoof_scores: The scores of the spoof trials.

    Returns:
        The cost in bits: 0 is perfect, and 1 is uninformative.

    Raises:
        ValueError: If a class is empty or a score is NaN.
    """
    bonafide_cost = np.logaddexp(0, -_validate_scores("bonafide", bonafide_scores)).mean()
    spoof_cost = np.logaddexp(0, _validate_scores("spoof", spoof_scores)).mean()
    return float((bonafide_cost + spoof_cost) / (2 * np.log(2)))


def compute_track1_metrics(bonafide_scores: ArrayLike, spoof_scores: ArrayLike) -> dict[str, float]:
    """Return `eer`, `min_dcf`, `act_dcf` and `cllr` by name, sorting the scores only once."""
    curve = error_curve(bonafide_scores, spoof_scores)
    return {
        "eer": curve.eer(),
        "min_dcf": curve.min_dcf(),
        "act_dcf": act_dcf(bonafide_scores, spoof_scores),
        "cllr": cllr(bonafide_scores, spoof_scores),
    }


def a_dcf(target_scores: ArrayLike, nontarget_scores: ArrayLike, spoof_scores: ArrayLike) -> float:
    """Compute the minimum cost of one score that must reject other speakers and spoofs, track 2's primary metric.

    Args:
        target_scores: The scores of the claimed speaker's bona fide trials.
        nontarget_scores: The scores of other speakers' bona fide trials.
        spoof_scores: The scores of the spoof trials.

    Returns:
        The cost, which is 1 for a system that accepts every trial.

    Raises:
        ValueError: If a class is empty or a score is NaN.
    """
    return a_dcf_with_threshold(target_scores, nontarget_scores, spoof_scores)[0]


def a_dcf_with_threshold(
    target_scores: ArrayLike, nontarget_scores: ArrayLike, spoof_scores: ArrayLike
) -> tuple[float, float]:
    """Return `a_dcf`, and the threshold at which it is reached."""
    scores, (miss, nontarget_alarm, spoof_alarm) = _sweep_thresholds(
        target=target_scores, nontarget=nontarget_scores, spoof=spoof_scores
    )
    costs = TARGET_WEIGHT * miss + NONTARGET_WEIGHT * nontarget_alarm + SPOOF_WEIGHT * spoof_alarm
    min_cost = float(costs.min() / min(TARGET_WEIGHT, NONTARGET_WEIGHT + SPOOF_WEIGHT))
    return min_cost, float(_compute_thresholds(scores)[costs.argmin()])


def t_dcf(bonafide_scores: ArrayLike, spoof_scores: ArrayLike) -> float:
    """Compute a countermeasure's minimum tandem cost. Bona fide is target and nontarget together.

    Args:
        bonafide_scores: The scores of the bona fide trials.
        spoof_scores: The scores of the spoof trials.

    Returns:
        The normalized cost, up to 1.

    Raises:
        ValueError: If a class is empty or a score is NaN,
            or if the scores are infinite or have fewer than 3 distinct values.
    """
    curve = error_curve(bonafide_scores, spoof_scores)
    scores = curve.thresholds[1:]
    if not np.isfinite(scores).all() or np.count_nonzero(np.diff(scores)) < 2:
        raise ValueError("t-DCF needs finite scores with at least 3 distinct values, not decisions")
    floor = TARGET_WEIGHT * ASV_MISS + NONTARGET_WEIGHT * ASV_NONTARGET_FALSE_ALARM
    miss_weight = TARGET_WEIGHT - floor
    false_alarm_weight = SPOOF_WEIGHT * ASV_SPOOF_FALSE_ALARM
    costs = floor + miss_weight * curve.miss + false_alarm_weight * curve.false_alarm
    return float(costs.min() / (floor + min(miss_weight, false_alarm_weight)))


def t_eer(
    cm_bonafide_scores: ArrayLike,
    cm_spoof_scores: ArrayLike,
    asv_target_scores: ArrayLike,
    asv_nontarget_scores: ArrayLike,
    asv_spoof_scores: ArrayLike,
) -> float:
    """Compute the rate at which all three errors of a countermeasure (CM) and a verifier (ASV) in tandem are equal.

    Args:
        cm_bonafide_scores: The countermeasure's scores of the target and nontarget trials.
        cm_spoof_scores: The countermeasure's scores of the spoof trials.
        asv_target_scores: The verifier's scores of the target trials.
        asv_nontarget_scores: The verifier's scores of the nontarget trials.
        asv_spoof_scores: The verifier's scores of the spoof trials.

    Returns:
        The t-EER as a fraction.

    Raises:
        ValueError: If a class is empty or a score is NaN.
    """
    cm = error_curve(cm_bonafide_scores, cm_spoof_scores)
    _, asv = _sweep_thresholds(target=asv_target_scores, nontarget=asv_nontarget_scores, spoof=asv_spoof_scores)
    usable_count = np.count_nonzero(asv[0] < (asv[1] + asv[2]) / 2)
    miss, nontarget_alarm, spoof_alarm = (rates[:usable_count] for rates in asv)
    points = _find_balancing_points(cm, miss, nontarget_alarm, spoof_alarm)
    with np.errstate(divide="ignore", invalid="ignore"):
        gaps = np.abs(nontarget_alarm / spoof_alarm - cm.false_alarm[points] / (1 - cm.miss[points]))
    best = np.where(np.isnan(gaps), np.inf, gaps).argmin()
    return float(spoof_alarm[best] * cm.false_alarm[points[best]])


def looks_inverted(bonafide_scores: ArrayLike, spoof_scores: ArrayLike) -> bool:
    """Return whether spoofs outscore bona fide trials more often than the reverse. Ties count for neither."""
    bonafide = np.sort(_validate_scores("bonafide", bonafide_scores))
    spoof = np.sort(_validate_scores("spoof", spoof_scores))
    wins = spoof.searchsorted(bonafide, side="left").sum()
    losses = (len(spoof) - spoof.searchsorted(bonafide, side="right")).sum()
    return bool(losses > wins)


def looks_like_probabilities(bonafide_scores: Floats, spoof_scores: Floats) -> bool:
    """Return whether every score is in [0, 1]."""
    return all(scores.min() >= 0 and scores.max() <= 1 for scores in (bonafide_scores, spoof_scores))


def _compute_thresholds(sorted_scores: Floats) -> Floats:
    """The first threshold rejects no trial."""
    return np.concatenate([sorted_scores[:1] - 0.001, sorted_scores])


def _find_balancing_points(cm: ErrorCurve, miss: Floats, nontarget_alarm: Floats, spoof_alarm: Floats) -> NDArray:
    """For each ASV point, the CM point at which the tandem's misses come closest to its false alarms.

    Their difference rises along both curves, so bisection finds what a search of every pair would, and the
    answers at the two ends of a block of ASV points bound the answers inside it.
    """

    def compute_excess(indices: NDArray, block: slice | NDArray) -> Floats:
        rejected = cm.miss[indices]
        false_alarms = (1 - rejected) * nontarget_alarm[block] + cm.false_alarm[indices] * spoof_alarm[block]
        return rejected + (1 - rejected) * miss[block] - false_alarms / 2

    def bisect_excess(block: slice | NDArray, count: int, lowest: int, highest: int) -> NDArray:
        indices = np.full(count, lowest)
        for bit in reversed(range(int(highest - lowest).bit_length())):
            indices += (compute_excess(np.minimum(indices + (1 << bit) - 1, highest), block) < 0) << bit
        return indices

    block_size = 4096
    edges = np.append(np.arange(0, len(miss), block_size), len(miss) - 1)
    bounds = bisect_excess(edges, len(edges), 0, len(cm.miss) - 1)
    points = []
    for start, highest, lowest in zip(edges, bounds, bounds[1:], strict=False):
        block = slice(start, start + block_size)
        above = bisect_excess(block, len(miss[block]), lowest, highest)
        below = np.maximum(above - 1, 0)
        points.append(
            np.where(np.abs(compute_excess(below, block)) <= np.abs(compute_excess(above, block)), below, above)
        )
    return np.concatenate(points)


def _sweep_thresholds(**classes: ArrayLike) -> tuple[Floats, list[Floats]]:
    """Return the sorted scores and, after each, the first class's rejection rate and the others' acceptance rates."""
    # Merging sorted runs is several times quicker than one stable sort, and orders ties the same way.
    runs = [np.sort(_validate_scores(name, scores)) for name, scores in classes.items()]
    scores = np.concatenate(runs)
    order = scores.argsort(kind="stable")
    class_indices = np.repeat(np.arange(len(runs), dtype=np.int8), [len(run) for run in runs])[order]
    rates = []
    for index, run in enumerate(runs):
        rejected = np.zeros(len(scores) + 1, np.int64)
        np.cumsum(class_indices == index, out=rejected[1:])
        rates.append((len(run) - rejected if index else rejected) / len(run))
    return scores[order], rates


def _validate_scores(name: str, scores: ArrayLike) -> Floats:
    values = np.asarray(scores, dtype=np.float64).ravel()
    if not len(values):
        raise ValueError(f"there are no {name} scores, and the metric needs every class")
    if np.isnan(values).any():
        raise ValueError(f"{np.isnan(values).sum()} of the {name} scores are NaN")
    return values
