"""From scores to the record that `evaluation.json` holds."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import pandas as pd

from real_or_clone.augmentation.conditions import NO_CONDITION
from real_or_clone.clips import Clips
from real_or_clone.evaluation.estimates import (
    METRICS,
    Estimate,
    ScoredClips,
    build_group_row,
    compute_breakdowns,
    compute_pooled_metrics,
    resample_metrics,
    round_intervals,
)
from real_or_clone.evaluation.scoring import NOT_SAMPLED, ModelRun, PrecomputedScores
from real_or_clone.evaluation.spans import FakeSpans, compute_span_metrics
from real_or_clone.intervals import (
    CONFIDENCE,
    MIN_CLIP_COUNT,
    RESAMPLE_COUNT,
    Bootstrap,
    Clusters,
    Indices,
    Mask,
    compute_mean_interval,
    compute_percentile_interval,
    find_clusters,
    has_enough_clusters,
)
from real_or_clone.metrics import looks_inverted, looks_like_probabilities
from real_or_clone.models import NO_SPEECH, UNREADABLE
from real_or_clone.records import (
    FORMAT_VERSION,
    TRAINED_ON,
    AverageRow,
    EvaluationRecord,
    GroupRow,
    Metrics,
    ModelEvaluation,
)
from real_or_clone.reporting.evaluation_tables import PAIRED_DIFFERENCE


class _Comparison(NamedTuple):
    clusters: Clusters
    resampled_unit: str
    estimates: list[Estimate]


def build_record(
    all_clips: Clips, all_runs: Sequence[ModelRun], is_held_out: Mask, by: Sequence[str], fake_spans: FakeSpans
) -> EvaluationRecord:
    """Compute every metric of an evaluation.

    Args:
        all_clips: The scored clips.
        all_runs: Each model's results on them.
        is_held_out: The clips that no model was trained on. All models are compared on these.
        by: Further columns to break down by.
        fake_spans: The ground truth of partly fake clips.

    Returns:
        The record, without the entries for conditions and speakers.
    """
    clips = all_clips.select(is_held_out)
    runs = [run.select(is_held_out) for run in all_runs]
    comparison = _compare_models(clips, runs)
    clusters = comparison.clusters.indices
    datasets = _summarize_datasets(clips, runs) if len(clips.names) > 1 else None
    held_out_spans = [fake_spans.get(row, []) for row in np.flatnonzero(is_held_out).tolist()] if fake_spans else []
    models = []
    for index, (run, full_run, estimate) in enumerate(zip(runs, all_runs, comparison.estimates, strict=True)):
        scored_clips = run.get_scored_clips(clips, clusters)
        results = run.results[NO_CONDITION]
        unseen_by, is_unseen = run.find_unseen_generators(clips)
        seconds = results["seconds"].fillna(runs[0].results[NO_CONDITION]["seconds"])
        breakdowns = {"channel": _summarize_conditions(clips, run, clusters, estimate)} if len(run.results) > 1 else {}
        breakdowns |= compute_breakdowns(clips.rows, scored_clips, seconds, is_unseen, run.has_verdicts, by)
        if full_run.is_trained_on.any():
            breakdowns["trained_on"] = [_summarize_training_clips(all_clips, full_run)]
        unscored_counts = {status: int((results["verdict"] == status).sum()) for status in (NO_SPEECH, UNREADABLE)}
        model: ModelEvaluation = {
            "name": run.system.name,
            "fingerprint": run.system.fingerprint,
            "precision": run.system.precision,
            "verdict_bounds": run.system.verdict_bounds,
            "unseen_by": unseen_by,
            "clips": {"scored": len(results) - sum(unscored_counts.values()), **unscored_counts},
            "trained_on": int(full_run.is_trained_on.sum()) if TRAINED_ON in run.system.training_data else None,
            "warnings": _list_warnings(scored_clips, full_run),
            "metrics": estimate.values,
            "intervals": round_intervals(estimate.intervals),
            "counts": estimate.counts,
            "breakdowns": breakdowns,
            "unscored": _list_unscored(all_clips.rows["id"], full_run),
        }
        if datasets:
            model["datasets"] = datasets[index]
            model["average"] = _average_datasets(datasets[index], datasets[0])
        if run.has_verdicts and any(held_out_spans):
            model["spans"] = compute_span_metrics(held_out_spans, scored_clips, results)
        models.append(model)
    data = clips.describe()
    if excluded_count := int((~is_held_out).sum()):
        data["trained_on"] = excluded_count
        data["notes"].append(f"Left out {excluded_count:,} of {len(is_held_out):,} clips that a model was trained on.")
    return {
        "format_version": FORMAT_VERSION,
        "data": data,
        "bootstrap": {
            "resamples": RESAMPLE_COUNT,
            "confidence": CONFIDENCE,
            "clustered_by": comparison.clusters.columns,
            "clusters": sum(comparison.clusters.counts.values()),
            "cluster_counts": comparison.clusters.counts,
            "resampled": comparison.resampled_unit,
        },
        "models": models,
    }


def _compare_models(clips: Clips, runs: Sequence[ModelRun]) -> _Comparison:
    """Estimate each model's metrics, with bootstrap intervals for its costs and its EER minus the first model's."""
    clusters = find_clusters(clips.rows)
    can_resample_clusters = has_enough_clusters(clusters.indices, clips.rows["label"])
    bootstrap = Bootstrap(clusters.indices if can_resample_clusters else np.arange(len(clips.rows)))
    estimates = []
    first_eers = None
    for index, run in enumerate(runs):
        scored_clips = run.get_scored_clips(clips, clusters.indices)
        estimate = compute_pooled_metrics(scored_clips, run.has_verdicts)
        resamples = resample_metrics(scored_clips, bootstrap)
        eers = resamples.pop("eer", None)
        if index == 0:
            first_eers = eers
        elif eers is not None and first_eers is not None:
            resamples[PAIRED_DIFFERENCE] = eers - first_eers
        for name, values in resamples.items():
            low, high = compute_percentile_interval(values)
            if low < high:
                estimate.intervals[name] = [low, high]
        estimates.append(estimate)
    return _Comparison(clusters, "clusters" if can_resample_clusters else "clips", estimates)


def _summarize_conditions(clips: Clips, run: ModelRun, clusters: Indices, headline: Estimate) -> list[GroupRow]:
    """If the channels scored only a sample, so does their baseline row."""
    is_sampled = np.all([results["verdict"] != NOT_SAMPLED for results in run.results.values()], axis=0)
    rows = []
    for condition in run.results:
        group = run.get_scored_clips(clips, clusters, condition).select(is_sampled)
        is_headline = condition == NO_CONDITION and is_sampled.all()
        estimate = headline if is_headline else compute_pooled_metrics(group, run.has_verdicts)
        rows.append(build_group_row(condition, group, estimate))
    return rows


def _summarize_training_clips(clips: Clips, run: ModelRun) -> GroupRow:
    group = run.get_scored_clips(clips, find_clusters(clips.rows).indices).select(run.is_trained_on)
    return build_group_row("trained on", group, compute_pooled_metrics(group, run.has_verdicts))


def _summarize_datasets(clips: Clips, runs: Sequence[ModelRun]) -> list[list[GroupRow]]:
    """For each model, return a row for each dataset, as if that dataset had been evaluated alone."""
    rows_by_model: list[list[GroupRow]] = [[] for _ in runs]
    for index, name in enumerate(clips.names):
        mask = clips.dataset_indices == index
        dataset = clips.select(mask)
        dataset_runs = [run.select(mask) for run in runs]
        clusters, resampled_unit, estimates = _compare_models(dataset, dataset_runs)
        for rows, run, estimate in zip(rows_by_model, dataset_runs, estimates, strict=True):
            row = build_group_row(name, run.get_scored_clips(dataset, clusters.indices), estimate)
            rows.append(row | {"resampled": resampled_unit})
    return rows_by_model


def _average_datasets(rows: list[GroupRow], first_model_rows: list[GroupRow]) -> AverageRow:
    """Take each metric's unweighted mean over the datasets that have it."""
    means: dict[str, float | None] = dict.fromkeys(METRICS)
    dataset_counts: dict[str, int] = {}
    intervals = {}

    def combine_intervals(name: str, estimates: list[tuple[float, GroupRow]]) -> None:
        if estimates and all(name in row["intervals"] for _, row in estimates):
            ends = [row["intervals"][name] for _, row in estimates]
            intervals[name] = compute_mean_interval([value for value, _ in estimates], ends)

    for name in METRICS:
        if estimates := [(value, row) for row in rows if (value := row.get(name)) is not None]:
            means[name] = float(np.mean([value for value, _ in estimates]))
            dataset_counts[name] = len(estimates)
            combine_intervals(name, estimates)
    differences = [
        (row["eer"] - first["eer"], row)
        for row, first in zip(rows, first_model_rows, strict=True)
        if row["eer"] is not None and first["eer"] is not None
    ]
    combine_intervals(PAIRED_DIFFERENCE, differences)
    return {**cast(Metrics, means), "datasets": dataset_counts, "intervals": round_intervals(intervals)}


def _list_warnings(clips: ScoredClips, run: ModelRun) -> list[str]:
    real_scores = clips.scores[clips.is_real]
    clone_scores = clips.scores[clips.is_clone]
    warnings = []
    if len(real_scores) and len(clone_scores):
        if looks_inverted(real_scores, clone_scores):
            warnings.append(
                "The scores look inverted: clones seem more real than real clips. Check both sides' labels."
            )
        # Log-odds are negated to give scores, so p_clone arrives between -1 and 0.
        if not run.has_verdicts and any(
            looks_like_probabilities(sign * real_scores, sign * clone_scores) for sign in (1, -1)
        ):
            warnings.append(
                "Every score is between 0 and 1, like a probability. The EER and minDCF hold, but the other metrics "
                "need log-likelihood ratios, such as ln(p / (1 - p))."
            )
    if 0 < clips.min_class_size < MIN_CLIP_COUNT:
        warnings.append(
            f"{len(real_scores):,} real clips and {len(clone_scores):,} clones are too few for a rate: "
            "read the intervals."
        )
    if count := int(run.is_trained_on.sum()):
        warnings.append(f"It was trained on {count:,} of the clips, which are kept out of the headline.")
    if count := int((run.is_calibrated_on & ~run.is_trained_on).sum()):
        warnings.append(f"It was calibrated on {count:,} of the clips, so its verdict rates and costs are optimistic.")
    if isinstance(run.system, PrecomputedScores) and (count := run.system.unused_score_count):
        warnings.append(f"{count:,} of its scores match none of the clips, and are left out.")
    return warnings


def _list_unscored(ids: pd.Series, run: ModelRun) -> list[dict[str, str]]:
    """List the clips without a score. A condition lists only those whose status it changed."""
    entries = []
    for condition, results in run.results.items():
        mask = results["verdict"].isin([NO_SPEECH, UNREADABLE])
        if condition != NO_CONDITION:
            mask &= results["verdict"] != run.results[NO_CONDITION]["verdict"]
        for clip_id, status, reason in zip(ids[mask], results["verdict"][mask], results["reason"][mask], strict=True):
            entries.append({"id": clip_id, "channel": condition, "status": status, "reason": reason})
    return entries
