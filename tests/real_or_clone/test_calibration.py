from dataclasses import astuple

import numpy as np
import pandas as pd
import pytest

from airealnet.calibration import Calibration, sigmoid
from airealnet.scoring import DecisionPolicy
from real_or_clone.calibration import (
    compute_conformal_quantile,
    fit_calibration,
    fit_decision_policy,
    get_min_clip_count,
)


def create_scores(margin, is_clone, **columns):
    columns = {"speech_s": 6.0, "narrowband": False, "degradation": 0.0, **columns}
    return pd.DataFrame({"clip": range(len(margin)), "margin": margin, "is_clone": is_clone, **columns})


def test_calibration_recovers_the_true_odds():
    truth = Calibration(0.7, -0.5, 0.4, 0.6, 1.0, 0.5, -1.0)
    rng = np.random.default_rng(0)
    count = 40_000
    columns = {
        "speech_s": rng.uniform(1, 8, count),
        "narrowband": rng.random(count) < 0.4,
        "degradation": rng.random(count),
    }
    is_clone = rng.random(count) < 0.8
    # Normal with mean ±v/2 and variance v is its own log-likelihood ratio.
    log_odds = rng.normal(np.where(is_clone, 2, -2), 2)
    at_zero, at_one = (truth.compute_log_odds(margin, *columns.values()) for margin in (0, 1))
    fitted = fit_calibration(create_scores((log_odds - at_zero) / (at_one - at_zero), is_clone, **columns))
    assert astuple(fitted) == pytest.approx(astuple(truth), abs=0.2)
    full, *reduced_log_odds = fitted.compute_log_odds(8, [6, 1.5, 6, 6], [False, False, True, False], [0, 0, 0, 0.7])
    assert all(0 < value < full for value in reduced_log_odds)


def test_noise_is_no_evidence_even_where_noisy_clips_are_mostly_real():
    rng = np.random.default_rng(0)
    is_clone = np.arange(20_000) % 2 == 1
    degradation = np.where(rng.random(len(is_clone)) < np.where(is_clone, 0.1, 0.6), 0.8, 0)
    fitted = fit_calibration(create_scores(rng.normal(np.where(is_clone, 2, -2), 2), is_clone, degradation=degradation))
    assert fitted.compute_log_odds(0, 6, False, [0, 0.8]) == pytest.approx([0, 0], abs=0.15)


def test_small_separable_sample_does_not_saturate_the_probability():
    margins = np.array([-9.0, -8, -7, 7, 8, 9])
    many_views = pd.concat([create_scores(margins, margins > 0)] * 20)
    assert 0.7 < sigmoid(fit_calibration(many_views).compute_log_odds(9, 6, False, 0)) < 0.9


@pytest.mark.parametrize(("count", "low", "high"), [(6, -0.7, 0), (4000, -2.2, -1.8)])
def test_prior_calibration_moves_further_with_more_clips(count, low, high):
    is_clone = np.arange(count) % 2 == 1
    margins = np.random.default_rng(0).normal(np.where(is_clone, 2, -2), 2) + 2
    assert low < fit_calibration(create_scores(margins, is_clone), Calibration(shortness_power=0.5)).offset < high


@pytest.mark.parametrize("rate", [0.01, 0.05, 0.3])
def test_threshold_keeps_its_rate_on_new_clips(rate):
    rng = np.random.default_rng(0)
    passed = [1 - compute_conformal_quantile(rng.random(get_min_clip_count(rate) + 20), rate) for _ in range(2000)]
    assert rate / 2 < np.mean(passed) < 1.05 * rate


def fit_thresholds(real_p_clones, clone_p_clones, **columns):
    p_clone = np.r_[real_p_clones, clone_p_clones]
    scores = create_scores(p_clone, np.arange(len(p_clone)) >= len(real_p_clones), p_clone=p_clone, **columns)
    policy, rates = fit_decision_policy(DecisionPolicy(None, "mean", 0.123, 0.876), scores, 0.02, 0.02)
    return policy.real_below, policy.clone_above, *rates.values()


def test_thresholds_never_cross_even_odds():
    assert fit_thresholds([0.01] * 200, [0.99] * 200) == (0.5, 0.5, 0.02, 0.02)
    real_below, *_ = fit_thresholds([0.01] * 200, [0.3] * 200)
    assert real_below < 0.3 == pytest.approx(real_below)


def test_threshold_is_kept_with_too_few_clips():
    assert fit_thresholds([0.7] * 49, [0.3] * 48) == (0.123, 0.7, 0.02, None)


@pytest.mark.parametrize(("column", "usual", "rare"), [("degradation", 0.0, 0.6), ("speech_s", 6.0, 20.0)])
def test_false_alarm_rate_holds_within_poor_and_long_recordings(column, usual, rare):
    real_p_clones = [0.6] * 5000 + [0.9] * 60
    assert fit_thresholds(real_p_clones, [])[1] == 0.6
    assert fit_thresholds(real_p_clones, [], **{column: [usual] * 5000 + [rare] * 60})[1] == 0.9
