"""Calibrates a trained model on its held-out scores, and reports the metrics that those scores support."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import pandas as pd

from airealnet.calibration import Calibration, Floats
from airealnet.config import ModelConfig
from airealnet.scoring import DecisionPolicy
from real_or_clone.calibration import compute_log_odds, fit_calibration, fit_decision_policy, score_whole_views
from real_or_clone.intervals import compute_eer_interval, find_clusters
from real_or_clone.metrics import cllr, eer
from real_or_clone.records import CLIP_HASH_DIGITS
from real_or_clone.training.settings import Settings
from real_or_clone.utils.logging import logger

MIN_CLIPS_FOR_METRICS = 10
JOINED_CLIP_COUNT = 4
VOICE_COLUMNS = ("label", "origin", "source", "generator", "speaker")


def calibrate_model(
    config: ModelConfig, scores: pd.DataFrame, rows: pd.DataFrame, settings: Settings, method: str
) -> dict[str, Any]:
    """Set the calibration and the thresholds of `config`.

    A config that is already calibrated belongs to a detector being adapted. Its calibration is the prior, and its
    thresholds can only become stricter.

    Args:
        config: The model's config, which is modified.
        scores: Held-out scores.
        rows: The rows that `scores["clip"]` indexes.
        settings: The run's settings.
        method: How the clips were held out.

    Returns:
        The `validation` part of `training.json`.
    """
    initial = DecisionPolicy.from_config(config)
    joined_scores = join_clips_by_voice(scores, rows)
    calibration = fit_calibration(pd.concat([scores, joined_scores], ignore_index=True), initial.calibration)
    # Where too few clips are held out, these thresholds keep the rates for any calibrated probability.
    fallback = initial
    if not initial.calibration:
        fallback = replace(initial, real_below=settings.miss_rate, clone_above=1 - settings.false_alarm_rate)
    whole_views = score_whole_views(calibration, scores)
    policy, rates = fit_decision_policy(
        fallback,
        pd.concat([whole_views, score_whole_views(calibration, joined_scores)], ignore_index=True),
        settings.false_alarm_rate,
        settings.miss_rate,
    )
    config.calibration = asdict(calibration)
    config.aggregate = "fusion"
    config.clone_above = max(policy.clone_above, initial.clone_above if initial.calibration else 0)
    config.real_below = min(policy.real_below, initial.real_below if initial.calibration else 1)

    whole_views["cluster"] = find_clusters(rows).indices[whole_views["clip"]]
    unaugmented = whole_views[whole_views["is_unaugmented"]]
    record = {"method": method, "clips": _count_clips(unaugmented), **_compute_metrics(unaugmented), **rates}
    record["eer_all_views"] = _compute_metrics(whole_views)["eer"]
    if "initial_margin" in whole_views:
        before = whole_views.assign(margin=whole_views["initial_margin"])
        before["log_odds"] = compute_log_odds(initial.calibration or Calibration(), before)
        record["eer_before"] = _compute_metrics(before[before["is_unaugmented"]])["eer"]
        has_higher_eer = (record["eer"] or 0) > (record["eer_before"] or 0)
        record["is_worse"] = has_higher_eer or cllr(*_split_scores(whole_views)) > cllr(*_split_scores(before))
    return record


def drop_known_clips(scores: pd.DataFrame, rows: pd.DataFrame, known_hashes: Sequence[str]) -> pd.DataFrame:
    """Drop the scores of clips that the initial detector was trained on, since no fold can hold those out.

    If that would leave only one class, all scores are returned with a warning.
    """
    is_known = rows["sha256"].str[:CLIP_HASH_DIGITS].isin(known_hashes).to_numpy()[scores["clip"]]
    if scores["is_clone"][~is_known].nunique() == 2:
        return scores[~is_known]
    logger.warning("The initial detector was trained on all clips of one class, so the error rate is optimistic.")
    return scores


def join_clips_by_voice(scores: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """Return the scores of long recordings, each made of several clips of one voice in similar audio quality.

    Inference averages the margins of consecutive contexts in the same way, so these rows show what more speech adds.
    """
    voices = rows[[column for column in VOICE_COLUMNS if column in rows]]
    is_identified = (rows["speaker"] != "") | (rows["generator"] != "")
    views = scores[scores["is_whole"] & is_identified.to_numpy()[scores["clip"]]].sort_values("degradation")
    voice = voices.groupby(list(voices), dropna=False).ngroup().to_numpy()[views["clip"]]
    # Views of equal rank within their clips have similar degradation, and no two of them are of one clip.
    keys = [voice, views["is_unaugmented"], views.groupby(["clip", "is_unaugmented"]).cumcount()]
    groups = [*keys, views.groupby(keys).cumcount() // JOINED_CLIP_COUNT]
    averaged = ["margin", "narrowband", "degradation"]
    sums = views[averaged].mul(views["speech_s"], axis=0).assign(speech_s=views["speech_s"]).groupby(groups).sum()
    joined = views.groupby(groups).first().assign(speech_s=sums["speech_s"])
    joined[averaged] = sums[averaged].div(sums["speech_s"], axis=0)
    return joined[views.groupby(groups).size() > 1].reset_index(drop=True)


def summarize_validation(record: dict[str, Any]) -> list[str]:
    """Describe the record that `calibrate_model` returns, one sentence a line."""
    clips = f"{record['clips']['real']:,} real and {record['clips']['clone']:,} cloned clips"
    if record["eer"] is None:
        lines = [f"The {record['method']} had {clips}, which is too few to give an error rate."]
    else:
        low, high = record["eer_interval"]
        lines = [
            f"In {record['method']} on {clips}, the EER is {record['eer']:.1%} (95% interval {low:.1%} to {high:.1%}), "
            f"and {record['eer_all_views']:.1%} over all views."
        ]
    if record.get("eer_before") is not None:
        lines.append(f"The detector that it started from has {record['eer_before']:.1%} on the same clips.")
    if record.get("is_worse"):
        lines.append("On these clips it is WORSE than the detector that it started from: keep using that one.")
    if names := [name.replace("_", " ") for name in ("false_alarm_rate", "miss_rate") if record[name] is None]:
        lines.append(f"There are too few clips to measure its {' or '.join(names)}, so its thresholds are strict.")
    return lines


def _count_clips(views: pd.DataFrame) -> dict[str, int]:
    return {"real": views["clip"][~views["is_clone"]].nunique(), "clone": views["clip"][views["is_clone"]].nunique()}


def _split_scores(views: pd.DataFrame) -> list[Floats]:
    """Return the real and the cloned views' scores, higher for real speech."""
    return [-views["log_odds"][views["is_clone"] == is_clone].to_numpy() for is_clone in (False, True)]


def _compute_metrics(views: pd.DataFrame) -> dict[str, Any]:
    if min(_count_clips(views).values()) < MIN_CLIPS_FOR_METRICS:
        return dict.fromkeys(("eer", "eer_interval", "cllr"))
    real, clone = _split_scores(views)
    real_clusters, clone_clusters = (views["cluster"][views["is_clone"] == label].to_numpy() for label in (False, True))
    interval = compute_eer_interval(real, real_clusters, clone, clone_clusters)
    return {"eer": eer(real, clone), "eer_interval": interval, "cllr": cllr(real, clone)}
