import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airealnet.calibration import Calibration
from airealnet.scoring import DecisionPolicy, RecordingScores
from tests.support.raw_scores import CONFIG, build_chunks, decide_chunks, list_spans

DECLARES_AI = {"declares_ai": True, "kind": "c2pa", "by": "A maker", "signature": "valid"}
WARNING = {"code": "undecodable_audio", "message": "3 s could not be decoded."}


def decide_margins(margins, aggregate=None, **options):
    return decide_chunks(build_chunks(margins), aggregate, **options)


@pytest.mark.parametrize(
    ("threshold", "expected"),
    [(None, ["real", "uncertain", "uncertain", "clone"]), (0.5, ["real", "real", "clone", "clone"])],
)
def test_user_threshold_replaces_both_configured_thresholds(threshold, expected):
    policy = DecisionPolicy.from_config(CONFIG, threshold=threshold)
    assert [policy.classify_probability(p_clone) for p_clone in (0.1, 0.3, 0.7, 0.95)] == expected


def test_threshold_outside_unit_interval_is_rejected():
    with pytest.raises(ValueError, match="between 0 and 1"):
        DecisionPolicy.from_config(CONFIG, threshold=50)


def test_evidence_grows_with_length_up_to_24_seconds():
    calibration = Calibration(shortness_power=1, length_power=0.5)
    assert calibration.compute_log_odds(2, [3, 6, 24, 600], 0, 0) == pytest.approx([1, 2, 4, 4])
    assert Calibration().compute_log_odds(2, [3, 600], 0, 0) == pytest.approx([2, 2])


@pytest.mark.parametrize(("before_s", "clone_s", "after_s"), [(6, 4, 0), (27, 6, 27), (0, 3, 8)])
def test_cloned_segment_gives_clone_verdict_and_span(before_s, clone_s, after_s):
    margins = [-6] * before_s + [7] * clone_s + [-6] * after_s
    result = decide_margins(margins)
    assert (result.verdict, list_spans(result)) == ("clone", [(before_s, before_s + clone_s)])
    assert decide_margins(margins, "mean").verdict != "clone"


def test_fusion_does_not_grow_with_length_unlike_max():
    margins = np.random.default_rng(0).normal(-5, 2, 150).repeat(12)
    assert decide_margins(margins, "max").verdict != "real"
    assert decide_margins(margins).verdict == "real"


@given(st.floats(-30, 30), st.integers(1, 40), st.sampled_from(["mean", "max", "fusion"]))
def test_constant_margin_is_preserved_by_every_aggregate(margin, count, aggregate):
    assert decide_margins([margin] * count, aggregate).log_odds == pytest.approx(margin, abs=1e-6)


def test_spans_are_sorted_by_score_and_exclude_long_pauses():
    starts_s = np.arange(14) + np.where(np.arange(14) >= 10, 20, 0)
    result = decide_chunks(build_chunks([4, 4, 4, -6, -6, -6, -6, -6, 8, 8, 8, 8, -6, -6], starts_s=starts_s))
    assert list_spans(result) == [(8, 10), (30, 32), (0, 3)]


def test_short_outlier_segment_in_long_recording_is_listed_without_clone_verdict():
    result = decide_margins([-6] * 900 + [14] * 6 + [-6] * 900)
    assert (result.verdict, result.reason, list_spans(result)) == ("uncertain", "partly_fake", [(900, 906)])
    assert decide_margins([-6] * 900 + [14] * 60 + [-6] * 900).verdict == "clone"


def test_segment_needs_more_evidence_among_more_windows():
    assert list_spans(decide_margins([-6, -6, 1.8, 1.8, -6, -6])) == [(2, 4)]
    result = decide_margins(([-6] * 28 + [2.5, 2.5]) * 10 + [-6])
    assert (result.verdict, result.suspect) == ("real", [])


def test_strong_span_is_listed_under_real_verdict():
    result = decide_margins([-6] * 300 + [3, 3, 3] + [-6] * 300)
    assert (result.verdict, list_spans(result)) == ("real", [(300, 303)])


@pytest.mark.parametrize(
    ("result", "reason", "lean"),
    [
        (decide_chunks(build_chunks([9], window_s=0.9)), "too_short", "clone"),
        (decide_chunks(build_chunks([-9], window_s=0.3)), "too_short", "real"),
        (decide_margins([0.5] * 4), "borderline", "clone"),
        (decide_margins([-0.5] * 4), "borderline", "real"),
        (decide_chunks(build_chunks([0.5] * 4, degradation=0.6)), "poor_audio", "clone"),
        (decide_margins([-6] * 8 + [2.5] * 3), "partly_fake", "clone"),
        (decide_margins([-6] * 360 + [4] * 3 + [-6] * 360), "weak_segment", "real"),
        (decide_margins([-6] * 4, provenance=DECLARES_AI), "declares_ai", None),
        (decide_margins([-6] * 4, warnings=[WARNING]), "incomplete", "real"),
        (decide_margins([-6] * 4, truncated=True), "incomplete", "real"),
    ],
)
def test_uncertain_verdict_has_reason_and_lean(result, reason, lean):
    assert (result.verdict, result.reason, result.lean) == ("uncertain", reason, lean)


@pytest.mark.parametrize("margin", [-6, 0.5, 6])
@pytest.mark.parametrize(("name", "value"), [("provenance", DECLARES_AI), ("warnings", [WARNING])])
def test_label_or_warning_only_withholds_real_verdict(margin, name, value):
    plain = decide_margins([margin] * 4)
    flagged = decide_margins([margin] * 4, **{name: value})
    assert (flagged.p_clone, getattr(flagged, name)) == (plain.p_clone, value)
    assert flagged.verdict == {"real": "uncertain"}.get(plain.verdict, plain.verdict)
    assert (plain.lean is None) == (plain.verdict != "uncertain")
    assert decide_margins([margin] * 4, provenance=DECLARES_AI | {"declares_ai": False}).verdict == plain.verdict


def test_warning_withholds_real_verdict_from_sides_and_speakers():
    chunks = [*build_chunks([-6] * 8, 0, people=[0] * 8), *build_chunks([-6] * 8, 1, people=[1] * 8)]
    result = decide_chunks(chunks, warnings=[WARNING])
    assert [part.reason for part in [result, *result.sides, *result.speakers]] == ["incomplete"] * 5


def test_call_takes_verdict_of_worst_side():
    result = decide_chunks(build_chunks([-6] * 20, 0) + build_chunks([6] * 3, 1))
    assert (result.verdict, [side.verdict for side in result.sides]) == ("clone", ["real", "clone"])
    assert (list_spans(result), result.to_dict()["suspect"][0]["channel"]) == ([(0, 3)], 1)
    assert set(decide_margins([6] * 3).to_dict()["suspect"][0]) == {"start_s", "end_s", "p_clone"}
    one_word = decide_chunks(build_chunks([-6] * 20, 0) + build_chunks([6], 1, window_s=0.5))
    assert (one_word.verdict, one_word.sides[1].reason) == ("real", "too_short")


def test_tracks_are_sides():
    chunks = build_chunks([6] * 4, track=1) + build_chunks([-6] * 4, 1, track=0) + build_chunks([-6] * 4, 0, track=0)
    fields = json.loads(json.dumps(decide_chunks(chunks).to_dict()))
    sides = [(side["track"], side["channel"], side["verdict"]) for side in fields["sides"]]
    assert sides == [(0, 0, "real"), (0, 1, "real"), (1, None, "clone")]
    assert (fields["verdict"], fields["suspect"][0]["track"]) == ("clone", 1)


def test_sides_report_missing_calibration():
    scores = RecordingScores(build_chunks([1] * 4, 0) + build_chunks([1] * 4, 1), 4)
    policy = DecisionPolicy.from_config(CONFIG)
    assert [side.calibrated for side in policy.build_result(scores).sides] == [True, True]
    uncalibrated = dataclasses.replace(policy, calibration=None)
    assert [side.calibrated for side in uncalibrated.build_result(scores).sides] == [False, False]


def test_prior_adds_probability_and_changes_nothing_else():
    margins = [np.log(99)] * 6
    result = decide_margins(margins, prior=0.01)
    assert (result.p_clone, result.p_clone_given_prior) == pytest.approx((0.99, 0.5))
    assert dataclasses.replace(result, prior=None, p_clone_given_prior=None) == decide_margins(margins)
    assert decide_chunks([], prior=0.01).p_clone_given_prior is None


@pytest.mark.parametrize("prior", [0, 1, 5, -0.1, float("nan")])
def test_prior_outside_open_unit_interval_is_rejected(prior):
    with pytest.raises(ValueError, match="prior must be"):
        decide_margins([0], prior=prior)


def test_uncalibrated_score_gives_no_probability_under_a_prior():
    scores = RecordingScores(build_chunks([3] * 6), 6.0)
    policy = DecisionPolicy.from_config(CONFIG)
    assert policy.build_result(scores, prior=0.01).p_clone_given_prior > 0.01
    assert dataclasses.replace(policy, calibration=None).build_result(scores, prior=0.01).p_clone_given_prior is None
