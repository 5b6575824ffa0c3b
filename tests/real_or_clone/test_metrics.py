import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from real_or_clone import metrics
from real_or_clone.hf_metrics import METRIC_NAMES, metric_path
from tests.support.metric_vectors import TRACK1, TRACK2, generate_scores, rename_official_values, split_classes

SCORE_LISTS = st.lists(st.integers(-6, 6).map(float), min_size=1, max_size=12)


@pytest.mark.parametrize("vector", TRACK1)
def test_track1_equals_the_official_values(vector):
    classes = (vector["bonafide"], vector["spoof"])
    expected = vector["expected"]
    for name in ("eer", "min_dcf", "act_dcf", "cllr"):
        assert getattr(metrics, name)(*classes) == pytest.approx(expected[name], abs=1e-12)
    curve = metrics.error_curve(*classes)
    assert curve.eer_threshold() == pytest.approx(expected["eer_threshold"])
    assert metrics.looks_inverted(*classes) == (vector["name"] == "inverted")


@pytest.mark.parametrize("vector", TRACK2)
def test_track2_equals_the_official_values(vector):
    actual = {"a_dcf": metrics.a_dcf(*split_classes(vector["sasv"]))}
    if "cm" in vector:
        target, nontarget, spoof = split_classes(vector["cm"])
        actual["t_dcf"] = metrics.t_dcf(target + nontarget, spoof)
        actual["t_eer"] = metrics.t_eer(target + nontarget, spoof, *split_classes(vector["asv"]))
    assert actual == pytest.approx(rename_official_values(vector["expected"]), abs=1e-12)


def test_track1_equals_values_derived_from_the_definitions():
    # In ascending order the classes are S S B S B S B B S B. Rejecting the lowest 0, 1, ..., 10 gives these errors.
    bonafide = [-1, 0.5, 2, 3, 5]
    spoof = [-3, -2, -0.5, 1, 4]
    curve = metrics.error_curve(bonafide, spoof)
    assert 5 * curve.miss == pytest.approx([0, 0, 0, 1, 1, 2, 2, 3, 4, 4, 5])
    assert 5 * curve.false_alarm == pytest.approx([5, 4, 3, 3, 2, 2, 1, 1, 1, 0, 0])
    assert (metrics.eer(bonafide, spoof), curve.eer_threshold()) == pytest.approx((2 / 5, 0.5))
    assert (metrics.min_dcf(bonafide, spoof), curve.min_dcf_threshold()) == pytest.approx((3 / 5, -2))
    # The Bayes threshold, -ln 1.9 = -0.64, rejects one bona fide trial and accepts three spoofs.
    assert metrics.act_dcf(bonafide, spoof) == pytest.approx(1.9 * 1 / 5 + 3 / 5)


def test_eer_averages_the_closest_rates_and_counts_ties_against_the_system():
    # In the order B S B S B B B, the rates are closest after three trials.
    assert metrics.eer([0, 2, 4, 5, 6], [1, 3]) == pytest.approx((2 / 5 + 1 / 2) / 2)
    assert metrics.eer([0, 0], [0, 0]) == 1


def test_cllr_equals_the_cross_entropy_in_bits():
    # Likelihood ratios of 1, 3 and 1/7 cost log2(2) and log2(4/3) for bona fide trials, and log2(8/7) for a spoof.
    expected = ((1 + np.log2(4 / 3)) / 2 + np.log2(8 / 7)) / 2
    assert metrics.cllr(np.log([1, 3]), np.log([1 / 7])) == pytest.approx(expected)


def test_a_dcf_equals_the_value_derived_from_its_definition():
    # The best threshold is 2: no target is rejected, and one nontarget in two and one spoof in four are accepted.
    actual = metrics.a_dcf_with_threshold([3, 6], [0, 4], [-1, 1, 2, 5])
    assert actual == pytest.approx(((0.095 / 2 + 0.5 / 4) / 0.595, 2))


def test_t_dcf_equals_the_value_derived_from_its_definition():
    # The verifier alone costs C0 = 0.9405 * 1.88014% + 0.095 * 1.88102%. Spoofs cost C2 = 0.5 * 46.07083%.
    floor = 0.019469692
    spoof_cost = 0.230354145
    assert metrics.t_dcf([2, 3], [0, 1]) == pytest.approx(floor / (floor + spoof_cost))
    assert metrics.t_dcf([2, 4], [0, 1, 1.5, 3]) == pytest.approx((floor + spoof_cost / 4) / (floor + spoof_cost))


def test_t_eer_equals_the_value_derived_from_its_definition():
    # At a threshold of -1, the countermeasure rejects no bona fide trial and accepts half of the
    # spoofs. The verifier at -1 rejects 1/4 of the targets, and accepts 1/4 of the nontargets and half of the spoofs.
    # All three tandem rates are 1/4.
    cm_scores = ([1, 2, 3, 4], [-2, -1, 1.5, 2.5])
    asv_scores = ([-4, 1, 2, 3], [-3, -2, -1, 4], [-6, -5, 5, 6])
    assert metrics.t_eer(*cm_scores, *asv_scores) == pytest.approx(1 / 4)


def compute_t_eer_exhaustively(cm_bonafide, cm_spoof, target, nontarget, spoof):
    cm_miss, cm_alarm, _ = metrics.error_curve(cm_bonafide, cm_spoof)
    class_indices = np.repeat([0, 1, 2], [len(target), len(nontarget), len(spoof)])
    class_indices = class_indices[np.argsort(np.concatenate([target, nontarget, spoof]), kind="stable")]
    rejected = np.vstack([[0, 0, 0], np.cumsum(class_indices[:, None] == [0, 1, 2], axis=0)])
    totals = rejected[-1]
    best_gap = np.inf
    best = None
    for counts in rejected:
        miss = counts[0] / totals[0]
        other_alarm, spoof_alarm = (totals - counts)[1:] / totals[1:]
        if miss < (other_alarm + spoof_alarm) / 2:
            alarms = (1 - cm_miss) * other_alarm + cm_alarm * spoof_alarm
            point = np.abs(cm_miss + (1 - cm_miss) * miss - alarms / 2).argmin()
            with np.errstate(all="ignore"):
                gap = abs(other_alarm / spoof_alarm - cm_alarm[point] / (1 - cm_miss[point]))
            if best is None or gap < best_gap:
                best_gap = gap
                best = spoof_alarm * cm_alarm[point]
    return best


@given(*[SCORE_LISTS] * 5)
def test_t_eer_equals_a_full_search_on_small_tied_sets(bonafide, spoof, target, nontarget, asv_spoof):
    classes = (bonafide, spoof, target, nontarget, asv_spoof)
    assert metrics.t_eer(*classes) == pytest.approx(compute_t_eer_exhaustively(*classes))


def test_t_eer_equals_a_full_search_over_several_blocks():
    rng = np.random.default_rng(0)
    sizes = ((1, 900), (-1, 2000), (2, 2000), (-1, 6000), (1, 6000))
    classes = [rng.normal(mean, 1.5, count) for mean, count in sizes]
    assert metrics.t_eer(*classes) == compute_t_eer_exhaustively(*classes)


def test_cllr_stays_finite_for_a_very_wrong_score():
    assert metrics.cllr([-1000], [-1000]) == pytest.approx(1000 / (2 * np.log(2)))


def test_invalid_scores_are_rejected():
    with pytest.raises(ValueError, match="no spoof scores"):
        metrics.eer([1.0], [])
    with pytest.raises(ValueError, match="1 of the bonafide scores are NaN"):
        metrics.cllr([1.0, np.nan], [0.0])
    with pytest.raises(ValueError, match="3 distinct"):
        metrics.t_dcf([1, 1, 0], [0, 0])


@pytest.fixture
def load(tmp_path, monkeypatch):
    import evaluate

    monkeypatch.setattr(evaluate.config, "HF_MODULES_CACHE", tmp_path / "modules")
    monkeypatch.setattr(evaluate.config, "HF_EVALUATE_OFFLINE", True)
    return lambda name: evaluate.load(metric_path(name), cache_dir=str(tmp_path))


def test_every_metric_loads_through_evaluate(load):
    scores_by_kind = generate_scores()

    def join_classes(kind):
        return np.concatenate(split_classes(scores_by_kind[kind]))

    classes = np.repeat(["target", "nontarget", "spoof"], list(map(len, split_classes(scores_by_kind["cm"]))))
    inputs = {
        "a_dcf": {"predictions": join_classes("sasv"), "references": classes},
        "t_dcf": {"predictions": join_classes("cm"), "references": classes.tolist()},
        "t_eer": {"predictions": join_classes("cm"), "asv_scores": join_classes("asv"), "references": classes.tolist()},
    }
    two_classes = {"predictions": join_classes("cm"), "references": (classes == "spoof").astype(int)}
    actual = {}
    for name in METRIC_NAMES:
        actual |= load(name).compute(**inputs.get(name, two_classes))
    target, nontarget, spoof = split_classes(scores_by_kind["cm"])
    expected = {name: getattr(metrics, name)(target + nontarget, spoof) for name in METRIC_NAMES if name not in inputs}
    expected["t_dcf"] = metrics.t_dcf(target + nontarget, spoof)
    expected["a_dcf"] = metrics.a_dcf(*split_classes(scores_by_kind["sasv"]))
    expected["t_eer"] = metrics.t_eer(target + nontarget, spoof, *split_classes(scores_by_kind["asv"]))
    assert json.loads(json.dumps(actual)) == pytest.approx(expected, abs=1e-12)


def test_evaluate_module_respects_the_score_direction(load):
    eer = load("eer")
    p_clone = {"predictions": [0.1, 0.2, 0.9], "references": ["real", "Bona-Fide", "fake"]}
    with pytest.warns(UserWarning, match="look inverted"):
        assert eer.compute(**p_clone) == {"eer": 1.0}
    eer.add_batch(**p_clone)
    assert eer.compute(higher_is="clone") == {"eer": 0.0}
    with pytest.raises(ValueError, match="'2' is not one of"):
        eer.compute(predictions=[0.1, 0.2], references=[0, 2])
