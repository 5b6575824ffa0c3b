"""Metrics, intervals and charts on simulated scores, and the ids of clips."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import ndtri

from builders.schema import validate_rows
from real_or_clone import metrics
from real_or_clone.clips import assign_clip_ids
from real_or_clone.evaluation.estimates import ScoredClips, compute_group_metrics, resample_metrics
from real_or_clone.intervals import Bootstrap, compute_eer_interval, compute_percentile_interval, find_clusters
from real_or_clone.reporting.charts import ClassScores, build_charts

TRUE_EER = 0.1587


def build_rows(labels, **columns):
    return validate_rows(pd.DataFrame({"path": "x", "label": labels, **columns}))


def build_scored_clips(labels, log_odds, clusters=None):
    verdicts = np.where(log_odds > 1, "clone", np.where(log_odds < -1, "real", "uncertain"))
    results = pd.DataFrame({"log_odds": log_odds, "verdict": verdicts})
    return ScoredClips.from_results(pd.Series(labels), results, clusters=clusters)


def draw_log_odds(labels, rng):
    """Return calibrated log-odds, whose EER and error rates are `TRUE_EER`."""
    return rng.normal(np.where(labels, 2, -2), 2)


@pytest.mark.parametrize(("clip_count", "tolerance", "digits"), [(300, 0.01, 9), (300, 0.01, 0), (50_000, 2e-3, 9)])
def test_resample_with_unit_weights_gives_the_official_metrics(clip_count, tolerance, digits):
    rng = np.random.default_rng(0)
    labels = (rng.random(clip_count) < 0.7).astype(int)
    clips = build_scored_clips(labels, draw_log_odds(labels, rng).round(digits))
    bootstrap = Bootstrap(clips.clusters)
    bootstrap.weights = np.ones_like(bootstrap.weights[:1])
    actual = {name: values[0] for name, values in resample_metrics(clips, bootstrap).items()}
    expected = metrics.compute_track1_metrics(clips.scores[clips.is_real], clips.scores[clips.is_clone])
    assert actual == pytest.approx(expected, abs=tolerance)


def test_both_eer_intervals_match_a_plain_bootstrap_on_large_data():
    rng = np.random.default_rng(0)
    labels = np.arange(4000) % 2
    clips = build_scored_clips(labels, draw_log_odds(labels, rng))
    real = clips.scores[clips.is_real]
    clone = clips.scores[clips.is_clone]
    eers = [metrics.eer(rng.choice(real, 2000), rng.choice(clone, 2000)) for _ in range(1000)]
    expected = pytest.approx(compute_percentile_interval(np.array(eers)), abs=0.002)
    assert compute_percentile_interval(resample_metrics(clips, Bootstrap(clips.clusters))["eer"]) == expected
    assert compute_eer_interval(real, np.arange(2000), clone, np.arange(2000)) == expected


def test_bootstrap_covers_the_true_eer_only_if_it_resamples_speakers():
    rng = np.random.default_rng(0)
    speakers = np.repeat(np.arange(60), 5)
    coverage_counts = {}
    for unit, clusters in {"speaker": speakers, "clip": np.arange(300)}.items():
        bootstrap = Bootstrap(clusters)
        bootstrap.weights = bootstrap.weights[:300]
        coverage_counts[unit] = 0
        for _ in range(40):
            clips = build_scored_clips(speakers % 2, draw_log_odds(np.arange(60) % 2, rng)[speakers])
            low, high = compute_percentile_interval(resample_metrics(clips, bootstrap)["eer"])
            coverage_counts[unit] += low < TRUE_EER < high
    assert coverage_counts["speaker"] >= 35
    assert coverage_counts["clip"] <= 30


@pytest.mark.parametrize(
    ("real_count", "clone_count", "clips_per_speaker"), [(8, 8, 1), (400, 12, 1), (30, 30, 8), (100, 100, 4)]
)
def test_score_intervals_cover_the_true_rates(real_count, clone_count, clips_per_speaker):
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1], [real_count, clone_count])
    speakers = np.arange(len(labels)).repeat(clips_per_speaker)
    samples = (build_scored_clips(labels[speakers], draw_log_odds(labels, rng)[speakers], speakers) for _ in range(100))
    estimates = [compute_group_metrics(clips, has_verdicts=False) for clips in samples]
    for name in ("eer", "miss_rate"):
        lows, highs = np.array([estimate.intervals[name] for estimate in estimates]).T
        assert ((lows <= TRUE_EER) & (highs >= TRUE_EER)).sum() >= 90
        assert np.median(highs - lows) < 2 / min(real_count, clone_count) ** 0.5


@pytest.mark.parametrize(("clip_count", "wilson_limit"), [(1, 0.7935), (5, 0.4345), (100, 0.0370)])
def test_zero_errors_give_a_nonzero_upper_limit(clip_count, wilson_limit):
    labels = np.array([0, 1] * clip_count)
    estimate = compute_group_metrics(build_scored_clips(labels, np.where(labels, 3.0, -3.0)), has_verdicts=True)
    for name in ("false_alarm_rate", "clone_called_real"):
        assert (estimate.values[name], estimate.intervals[name]) == (0, pytest.approx([0, wilson_limit], abs=1e-4))
    # The error curve is discrete, so the EER's limit is slightly lower.
    assert estimate.intervals["eer"] == pytest.approx([0, wilson_limit], rel=0.02)


def test_clusters_are_origins_then_speakers_then_clips():
    speakers = ["a", "b", "c", "c", "d", "e", "None", "None"]
    clusters = find_clusters(build_rows([0] * 8, speaker=speakers, origin=["o", "o", *[""] * 6]))
    assert clusters.indices.tolist() == [0, 0, 1, 1, 2, 3, 4, 5]
    assert clusters.counts == {"origin": 1, "speaker": 3, "clip": 2}
    assert find_clusters(build_rows([0] * 8, speaker=speakers, origin="o")).counts == {"speaker": 5, "clip": 2}
    assert find_clusters(build_rows([0] * 8, speaker="a")).counts == {"speaker": 1}


def test_charts_plot_the_scores_regardless_of_class_balance():
    rng = np.random.default_rng(0)
    labels = (rng.random(100_000) < 0.9).astype(int)
    scores = -draw_log_odds(labels, rng)
    det, calibration, histogram = build_charts({"model": ClassScores(scores[labels == 0], scores[labels == 1])})
    x, y = det.axes.lines[0].get_data()
    assert len(x) < 700
    assert np.interp(ndtri(TRUE_EER), x, y) == pytest.approx(ndtri(TRUE_EER), abs=0.05)
    predicted, observed = calibration.axes.lines[0].get_data()
    assert observed == pytest.approx(predicted, abs=0.03)
    assert sum(int(label.get_text().replace(",", "")) for label in calibration.axes.texts) == 100_000
    steps = [patch.get_data() for patch in histogram.axes.patches]
    means = [np.average((step.edges[1:] + step.edges[:-1]) / 2, weights=step.values) for step in steps]
    assert dict(zip(histogram.legend, means, strict=True)) == pytest.approx({"real": -2, "clone": 2}, abs=0.1)


@pytest.mark.parametrize(
    ("paths", "ids"),
    [
        ("/d/real/a.wav /d/clone/b.wav", "a b"),
        ("/d/real/a.wav /d/clone/a.wav", "real/a clone/a"),
        ("/d/a.wav /d/a.mp3", "a.wav a.mp3"),
    ],
)
def test_ids_are_the_shortest_unique_path_suffixes(paths, ids):
    assert assign_clip_ids(pd.DataFrame({"path": paths.split()})).tolist() == ids.split()


@given(st.lists(st.text("ab./", min_size=1, max_size=6), min_size=1, max_size=8))
def test_ids_are_unique(names):
    assert assign_clip_ids(pd.DataFrame({"path": [f"/data/{name}" for name in names]})).is_unique
