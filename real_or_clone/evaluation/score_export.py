"""Per-clip scores: `clips.csv`, and the official files of both ASVspoof 5 tracks."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv
from scipy.special import expit

from builders.schema import LABEL_NAMES, TRIAL_CLASSES
from real_or_clone import score_files
from real_or_clone.clips import Clips
from real_or_clone.evaluation.scoring import NOT_SAMPLED, ModelRun
from real_or_clone.intervals import Mask
from real_or_clone.metrics import BAYES_THRESHOLD, Floats
from real_or_clone.records import ModelEvaluation, Track2Metrics
from real_or_clone.reporting.directories import slugify
from real_or_clone.tables.csv_files import escape_cell

METADATA_COLUMNS = ("id", "source", "generator", "speaker", "lang")


def write_clip_table(path: Path, clips: Clips, runs: Sequence[ModelRun], similarity: Floats | None) -> None:
    """Write a row for each clip, model and condition. `similarity` is each clip's speaker similarity, if any."""
    metadata = pd.DataFrame({name: clips.rows[name].map(escape_cell) for name in METADATA_COLUMNS})
    metadata["label"] = clips.rows["label"].map(dict(enumerate(LABEL_NAMES)))
    dataset_names = np.array(list(map(escape_cell, clips.names)))[clips.dataset_indices]
    relative_paths = clips.get_relative_paths().map(escape_cell)
    with path.open("wb") as file:
        for run in runs:
            for condition, results in run.results.items():
                table = metadata.assign(
                    model=escape_cell(run.system.name),
                    channel=escape_cell(condition),
                    seconds=results["seconds"].round(3),
                    log_odds=results["log_odds"],
                    p_clone=expit(results["log_odds"]),
                    verdict=results["verdict"],
                    dataset=dataset_names,
                    path=relative_paths,
                    trained_on=run.is_trained_on,
                    **({} if similarity is None else {"speaker_similarity": similarity}),
                )
                table = table[table["verdict"] != NOT_SAMPLED]
                options = csv.WriteOptions(include_header=file.tell() == 0)
                csv.write_csv(pa.Table.from_pandas(table, preserve_index=False), file, options)


def write_official_files(
    directory: Path,
    clips: Clips,
    runs: Sequence[ModelRun],
    is_held_out: Mask,
    trials: pd.DataFrame | None,
    models: Sequence[ModelEvaluation],
) -> None:
    """Write each model's score and key files, replacing those of an earlier run and keeping the user's other files.

    Args:
        directory: The parent of the models' directories.
        clips: All clips.
        runs: Each model's results on them.
        is_held_out: The clips of the headline, which are the ones written.
        trials: Track 2's trials, with `row` and `asv_score`, or None.
        models: Each model's entry in the record, which receives track 2's metrics and warnings.
    """
    for path in [*directory.glob("*/track[12]_scores.tsv"), *directory.glob("*/track[12]_keys.tsv")]:
        path.unlink()
        if not any(path.parent.iterdir()):
            path.parent.rmdir()
    names = [slugify(run.system.name) for run in runs]
    if len({name.lower() for name in names}) < len(names):
        names = [f"{number}-{name}" for number, name in enumerate(names, 1)]
    for name, run, model in zip(names, runs, models, strict=True):
        (directory / name).mkdir(parents=True, exist_ok=True)
        scored_clips = run.get_scored_clips(clips)
        mask = (scored_clips.is_real | scored_clips.is_clone) & is_held_out
        score_files.write_track1(
            directory / name / "track1_scores.tsv",
            directory / name / "track1_keys.tsv",
            clips.rows["id"][mask].tolist(),
            scored_clips.scores[mask],
            scored_clips.is_real[mask],
        )
        if trials is not None:
            _write_track2(directory / name, trials[mask[trials["row"]]], scored_clips.scores, model)


def _write_track2(directory: Path, trials: pd.DataFrame, clip_scores: Floats, model: ModelEvaluation) -> None:
    if absent_classes := set(TRIAL_CLASSES) - set(trials["asv_label"].unique()):
        model["warnings"].append(f"There are no track 2 metrics, because no {min(absent_classes)} trial is left.")
        return
    cm_scores = clip_scores[trials["row"]]
    asv_scores = trials["asv_score"].to_numpy()
    # A cascade: trials that the countermeasure rejects rank below all others, which the verifier orders. Unlike a
    # weighted sum, this suits verifier scores on any scale, so nothing is fitted to the trials.
    fused_scores = np.where(cm_scores >= BAYES_THRESHOLD, asv_scores, asv_scores.min() + cm_scores)
    paths = (directory / "track2_scores.tsv", directory / "track2_keys.tsv")
    score_files.write_track2(*paths, trials, cm_scores, asv_scores, fused_scores)
    track2 = score_files.read_trials(*paths)
    try:
        model["track2"] = cast(Track2Metrics, {"trials": track2.count_trials(), **track2.metrics()})
        model["warnings"] += track2.list_warnings()
    except ValueError as error:  # The rest of the report does not depend on track 2.
        model["warnings"].append(f"There are no track 2 metrics: {error}.")
