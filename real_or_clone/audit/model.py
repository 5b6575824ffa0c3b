"""The audit of a model: its verdicts under backgrounds, and its scores under perturbations that should not matter."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import soxr
from scipy.special import expit

from audio_airealnet import SAMPLE_RATE_HZ, Waveform
from builders.schema import CLONE, LABEL_NAMES
from real_or_clone import metrics
from real_or_clone.audit.cues import find_speaker_clusters
from real_or_clone.audit.record import ConditionResult, ModelAudit, PerturbationResult, VerdictChanges
from real_or_clone.augmentation.codecs import apply_codec
from real_or_clone.augmentation.conditions import Condition
from real_or_clone.batch import track_progress
from real_or_clone.clips import assign_clip_ids
from real_or_clone.evaluation.scoring import Transform, score_transformed
from real_or_clone.intervals import Indices, Mask, compute_effective_count, compute_wilson_interval
from real_or_clone.metrics import Floats
from real_or_clone.models import UNREADABLE, Detector

DEFAULT_SAMPLE_SIZE = 80
MAX_CLIP_SAMPLES = 6 * SAMPLE_RATE_HZ
AUDITED_CONDITIONS = ("music", "ambience", "chatter", "denoised")
# A class is flagged if significantly more than this fraction of it becomes wrong, or undecided.
MAX_VERDICT_CHANGE = {"wrong": 0.05, "undecided": 0.25}
# A perturbation is flagged if it moves the average clip by significantly more than this fraction of the spread.
MAX_MOVEMENT = 0.2
MIN_STANDARD_ERRORS = 2.5
# A model with a smaller spread gives every clip the same answer, which would make any jitter look large.
MIN_SPREAD_NATS = 1.0


def _resample_round_trip(waveform: Waveform) -> Waveform:
    """Resample to 22.05 kHz and back, with the medium-quality filter that much software uses."""
    return soxr.resample(soxr.resample(waveform, SAMPLE_RATE_HZ, 22_050, "MQ"), 22_050, SAMPLE_RATE_HZ, "MQ")


PERTURBATIONS: dict[str, Transform] = {
    "1 s of silence before": lambda waveform: np.pad(waveform, (SAMPLE_RATE_HZ, 0)),
    "1 s of silence after": lambda waveform: np.pad(waveform, (0, SAMPLE_RATE_HZ)),
    "12 dB quieter": lambda waveform: waveform / np.float32(4),
    "raised to full scale": lambda waveform: waveform / max(float(np.abs(waveform).max()), 1e-6),
    "resampled via 22.05 kHz": _resample_round_trip,
    "MP3 at 64 kbit/s": lambda waveform: apply_codec(waveform, "mp3", 64_000),
    "Opus at 32 kbit/s": lambda waveform: apply_codec(waveform, "opus", 32_000),
}


def sample_rows(rows: pd.DataFrame, size: int) -> pd.DataFrame:
    """Return a seeded sample of `size` rows, half of each class where there are enough."""
    shuffled = rows.sample(frac=1, random_state=0)
    rank_in_class = shuffled.groupby("label").cumcount().to_numpy()
    return shuffled.iloc[rank_in_class.argsort(kind="stable")[:size]].reset_index(drop=True)


def audit_model(
    detector: Detector, sample: pd.DataFrame, watermarked: pd.DataFrame, conditions: Sequence[Condition]
) -> ModelAudit:
    """Score a sample unchanged, under each condition, and after each perturbation.

    Args:
        detector: The model.
        sample: Manifest rows with an `id`.
        watermarked: Pairs of a watermarked copy (`path`) and its real clip (`original`).
        conditions: The conditions under which verdicts are counted.

    Returns:
        The model's entry in `audit.json`.

    Raises:
        ValueError: If fewer than two clips can be read.
    """
    errors: dict[str, str] = {}

    def score_files(paths: pd.Series, ids: pd.Series, title: str, transform: Transform = np.asarray) -> pd.DataFrame:
        pending = score_transformed(detector, lambda waveform: transform(waveform[:MAX_CLIP_SAMPLES]), paths)
        scores = list(track_progress(pending, len(paths), f"{detector.name}: {title}"))
        errors.update({clip_id: score.reason for clip_id, score in zip(ids, scores, strict=True) if score.reason})
        return pd.DataFrame(scores)

    baseline = score_files(sample["path"], sample["id"], "unchanged")
    log_odds = baseline["log_odds"].to_numpy()
    is_scored = np.isfinite(log_odds)
    if is_scored.sum() < 2:
        raise ValueError(f"a model audit needs at least 2 readable clips, and has {is_scored.sum()}")
    spread = max(float(np.nanstd(log_odds)), MIN_SPREAD_NATS)
    is_clone = (sample["label"] == CLONE).to_numpy()
    clusters = find_speaker_clusters(sample).indices
    changes = []
    for name, transform in PERTURBATIONS.items():
        perturbed = score_files(sample["path"], sample["id"], name, transform)
        changes.append(_measure_movement(name, baseline, perturbed, is_clone, clusters, spread))
    condition_entries = []
    for condition in conditions:
        processed = score_files(sample["path"], sample["id"], condition.name, condition.apply)
        condition_entries.append(_measure_condition(condition, baseline, processed, sample["label"], clusters))
    if pair_count := len(watermarked):
        ids = assign_clip_ids(watermarked)
        originals = score_files(watermarked["original"], "original of " + ids, "before the watermark")
        copies = score_files(watermarked["path"], "watermarked " + ids, "watermark")
        changes.append(
            _measure_movement("watermark", originals, copies, np.zeros(pair_count, bool), np.arange(pair_count), spread)
        )
    return {
        "name": detector.name,
        "fingerprint": detector.fingerprint,
        "precision": detector.precision,
        "clips": int(is_scored.sum()),
        "classes": {"real": int(is_scored[~is_clone].sum()), "clone": int(is_scored[is_clone].sum())},
        "spread": spread,
        "eer": _compute_eer(log_odds[is_scored], is_clone[is_scored]),
        "changes": list(filter(None, changes)),
        "conditions": condition_entries,
        "unreadable": [{"id": clip_id, "reason": reason} for clip_id, reason in errors.items()],
    }


def _measure_movement(
    name: str, before: pd.DataFrame, after: pd.DataFrame, is_clone: Mask, clusters: Indices, spread: float
) -> PerturbationResult | None:
    log_odds = np.stack([before["log_odds"], after["log_odds"]])
    is_paired = np.isfinite(log_odds).all(axis=0)
    if is_paired.sum() < 2:
        return None
    old_log_odds, new_log_odds = log_odds[:, is_paired]
    movements = np.abs(new_log_odds - old_log_odds) / spread
    standard_error = movements.std(ddof=1) / compute_effective_count(movements, clusters[is_paired]) ** 0.5
    return {
        "change": name,
        "clips": len(movements),
        "movement": float(movements.mean()),
        "shift": float((new_log_odds - old_log_odds).mean()),
        "p_clone_change": float(np.abs(expit(new_log_odds) - expit(old_log_odds)).mean()),
        "flipped": float(((new_log_odds > 0) != (old_log_odds > 0)).mean()),
        "eer": _compute_eer(new_log_odds, is_clone[is_paired]),
        "flagged": bool(movements.mean() - MIN_STANDARD_ERRORS * standard_error > MAX_MOVEMENT),
    }


def _compute_eer(log_odds: Floats, is_clone: Mask) -> float | None:
    return metrics.eer(-log_odds[~is_clone], -log_odds[is_clone]) if 0 < is_clone.sum() < len(is_clone) else None


def _measure_condition(
    condition: Condition, before: pd.DataFrame, after: pd.DataFrame, labels: pd.Series, clusters: Indices
) -> ConditionResult:
    """Count each class separately, since an improvement on one could hide a regression on the other."""
    is_paired = (before["verdict"] != UNREADABLE) & (after["verdict"] != UNREADABLE)
    classes = {}
    for label, class_name in enumerate(LABEL_NAMES):
        if (mask := (is_paired & (labels == label)).to_numpy()).any():
            classes[class_name] = _count_verdict_changes(before[mask], after[mask], label, clusters[mask])
    is_flagged = any(entry["flagged"] for entry in classes.values())
    return {"condition": condition.name, "channel": condition.describe(), "classes": classes, "flagged": is_flagged}


def _count_verdict_changes(before: pd.DataFrame, after: pd.DataFrame, label: int, clusters: Indices) -> VerdictChanges:
    old_failures = _find_failures(before, label)
    new_failures = _find_failures(after, label)
    faults = []
    for kind, max_change in MAX_VERDICT_CHANGE.items():
        changes = new_failures[kind].astype(float) - old_failures[kind]
        low, _ = compute_wilson_interval(max(changes.mean(), 0), compute_effective_count(changes, clusters))
        if low > max_change:
            faults.append(kind)
    return {
        "clips": len(clusters),
        "faults": faults,
        "wrong_before": int(old_failures["wrong"].sum()),
        "wrong_after": int(new_failures["wrong"].sum()),
        "undecided_before": int(old_failures["undecided"].sum()),
        "undecided_after": int(new_failures["undecided"].sum()),
        "flagged": bool(faults),
    }


def _find_failures(scores: pd.DataFrame, label: int) -> dict[str, Mask]:
    """A model without verdicts is thresholded at p_clone = 0.5."""
    verdicts = np.where(scores["verdict"] == "", np.where(scores["log_odds"] > 0, "clone", "real"), scores["verdict"])
    return {"wrong": verdicts == LABEL_NAMES[1 - label], "undecided": ~np.isin(verdicts, LABEL_NAMES)}
