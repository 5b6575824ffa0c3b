"""`calibrate`: refits a detector's thresholds, and on request its calibration, to the user's labelled clips."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from tqdm.auto import tqdm

from airealnet.calibration import merge_spans
from airealnet.scoring import DecisionPolicy, RecordingScores
from audio_airealnet import AudioError
from builders.rows import load_rows
from builders.schema import CLONE, LABEL_NAMES, REAL
from real_or_clone.calibration import fit_calibration, fit_decision_policy, get_min_clip_count
from real_or_clone.cards import write_model_card
from real_or_clone.export import write_hub_model
from real_or_clone.models import CheckpointDetector, Detector, ExternalDetector, open_model
from real_or_clone.records import (
    CALIBRATED_ON,
    CALIBRATION_FILE,
    FORMAT_VERSION,
    TRAINED_ON,
    CalibrationRecord,
    compute_clip_hash,
)
from real_or_clone.training.settings import read_settings
from real_or_clone.utils.files import create_directory_atomic, read_json, require_empty_directory, write_json
from real_or_clone.utils.logging import logger

MIN_CLONES_FOR_CALIBRATION = 10


class Recalibration(NamedTuple):
    """The decision policies before and after `calibrate`, and the raw scores of its clips by label name."""

    before: DecisionPolicy
    after: DecisionPolicy
    recordings: dict[str, list[RecordingScores]]


def calibrate(
    data: str,
    output: Path,
    model: str | None = None,
    false_alarm_rate: float | None = None,
    miss_rate: float | None = None,
    probabilities: bool = False,
    **model_options: Any,
) -> Recalibration:
    """Write a copy of a detector with thresholds that are fitted to labelled clips.

    Args:
        data: A manifest, directory or config. Its validation rows are used if it has any, and never its test rows.
        output: A new directory for the detector.
        model: The detector, or None for the default one.
        false_alarm_rate: The fraction of real speech that may be called `clone`. The default is the trainer's.
        miss_rate: The fraction of clones that may be called `real`. The default is the trainer's. With too few
            clones, that threshold is kept.
        probabilities: Whether to refit the calibration too. A model without one always gets it fitted.
        **model_options: The options of `open_model`.

    Returns:
        The old and new policies, and the clips' scores.

    Raises:
        ValueError: If a rate is out of range, or there are too few clips.
        FileExistsError: If `output` is not empty.
    """
    requested_rates = {"false_alarm_rate": false_alarm_rate, "miss_rate": miss_rate}
    settings = read_settings("default", **{name: rate for name, rate in requested_rates.items() if rate is not None})
    require_empty_directory(output)
    rows = load_rows(data)
    is_validation = rows["split"] == "validation"
    rows = rows[is_validation if is_validation.any() else rows["split"] != "test"]
    _require_real_clips(int((rows["label"] == REAL).sum()), settings.false_alarm_rate)

    detector = open_model(model, **model_options)
    rows = _drop_training_clips(rows.assign(sha256=rows["path"].map(compute_clip_hash)), detector)
    recordings = _score_rows(detector, rows)
    real = recordings[LABEL_NAMES[REAL]]
    clones = recordings[LABEL_NAMES[CLONE]]
    _require_real_clips(len(real), settings.false_alarm_rate)
    scores = _tabulate_scores(real, clones)
    before = DecisionPolicy.from_config(detector.config)
    policy = before
    if fits_calibration := probabilities or not before.calibration:
        if len(clones) < MIN_CLONES_FOR_CALIBRATION:
            raise ValueError(f"fitting probabilities needs {MIN_CLONES_FOR_CALIBRATION} clones, got {len(clones)}")
        policy = dataclasses.replace(policy, calibration=fit_calibration(scores, before.calibration))
        if not before.calibration and isinstance(detector, CheckpointDetector):
            policy = dataclasses.replace(policy, aggregate="fusion")
    scores["p_clone"] = [policy.build_result(recording).p_clone for recording in [*real, *clones]]
    policy, rates = fit_decision_policy(policy, scores, settings.false_alarm_rate, settings.miss_rate)
    _require_real_clips(len(real) if rates["false_alarm_rate"] else 0, settings.false_alarm_rate)
    if rates["miss_rate"] is None:
        clone_count = get_min_clip_count(settings.miss_rate)
        logger.warning(f"real_below is unchanged: a miss_rate of {settings.miss_rate:g} needs {clone_count} clones.")
    record: CalibrationRecord = {
        "format_version": FORMAT_VERSION,
        "data": Path(data).name,
        "clips": {name: len(class_recordings) for name, class_recordings in recordings.items()},
        "false_alarm_rate": settings.false_alarm_rate,
        "miss_rate": rates["miss_rate"],
        "probabilities": bool(fits_calibration),
        CALIBRATED_ON: sorted(set(rows["sha256"]) - {""}),
    }
    _write_detector(output, detector, policy, record)
    return Recalibration(before, policy, recordings)


def _drop_training_clips(rows: pd.DataFrame, detector: Detector) -> pd.DataFrame:
    """A model is overconfident on its training clips, so thresholds from them would be too lenient."""
    is_training = rows["sha256"].isin(detector.training_data.get(TRAINED_ON, []))
    if is_training.any():
        logger.warning(f"Skipped {is_training.sum():,} clips that the model was trained on.")
    return rows[~is_training]


def _score_rows(detector: Detector, rows: pd.DataFrame) -> dict[str, list[RecordingScores]]:
    recordings: dict[str, list[RecordingScores]] = {name: [] for name in LABEL_NAMES}
    outcomes = tqdm(detector.score_many(rows["path"], audio_only=True), total=len(rows), unit="clip", disable=None)
    for path, label, outcome in zip(rows["path"], rows["label"], outcomes, strict=True):
        if isinstance(outcome, AudioError) or not outcome.chunks:
            logger.warning(f"Skipped {path}: {outcome if isinstance(outcome, AudioError) else 'no speech'}")
        else:
            recordings[LABEL_NAMES[label]].append(outcome)
    return recordings


def _tabulate_scores(real: list[RecordingScores], clones: list[RecordingScores]) -> pd.DataFrame:
    spans = (
        merge_spans([context.whole for chunk in recording.chunks for context in chunk.parts])
        for recording in [*real, *clones]
    )
    scores = pd.DataFrame(map(vars, spans))
    return scores.assign(clip=scores.index, is_clone=scores.index >= len(real))


def _write_detector(
    output_directory: Path, detector: Detector, policy: DecisionPolicy, record: CalibrationRecord
) -> None:
    config_changes = {
        name: value
        for name, value in dataclasses.asdict(policy).items()
        if name in ("calibration", "aggregate", "real_below", "clone_above")
    }
    with create_directory_atomic(output_directory) as directory:
        external_keys = {}
        if isinstance(detector, CheckpointDetector):
            write_hub_model(directory, detector.checkpoint, **config_changes)
        elif isinstance(detector, ExternalDetector):
            external_keys = config_changes | detector.scorer.save(directory)
        # An earlier run's clips still determine whatever this run did not refit.
        records = (record, detector.training_data, read_json(directory / CALIBRATION_FILE))
        hashes = {clip_hash for entry in records for clip_hash in entry.get(CALIBRATED_ON, [])}
        write_json(directory / CALIBRATION_FILE, {**record, **external_keys, CALIBRATED_ON: sorted(hashes)})
        if isinstance(detector, CheckpointDetector):
            write_model_card(directory)


def _require_real_clips(clip_count: int, false_alarm_rate: float) -> None:
    if clip_count < get_min_clip_count(false_alarm_rate):
        raise ValueError(
            f"a false_alarm_rate of {false_alarm_rate:g} needs at least {get_min_clip_count(false_alarm_rate)} real "
            f"clips with speech outside the test split that the model was not trained on, and there are {clip_count}"
        )
