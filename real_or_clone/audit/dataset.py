"""The audit of a dataset: cues that predict the label, and speakers, generators and recordings in several splits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from airealnet.inference import map_with_prefetch
from audio_airealnet import SAMPLE_RATE_HZ, AudioError, Waveform, open_audio
from builders.schema import CLONE, LABEL_NAMES, SPLITS, normalize_generator_names
from real_or_clone.audit.cues import CueTester
from real_or_clone.audit.duplicates import (
    FRAME_SAMPLES,
    Fingerprint,
    Match,
    assign_groups,
    compute_fingerprint,
    compute_power_spectra,
    find_matches,
)
from real_or_clone.audit.record import CrossingName, DatasetAudit, DuplicateGroup, Duplicates, SplitOverlap
from real_or_clone.augmentation.effects import EPSILON, TRIM_BELOW_PEAK_DB, TRIM_FRAME_SAMPLES
from real_or_clone.batch import track_progress
from real_or_clone.clips import Clips, get_speaker_ids, get_text_column

UNITS = {"length": "s", "leading silence": "s", "trailing silence": "s", "loudness": "dBFS", "bandwidth": "Hz"}
STANDARD_CUE_COLUMNS = ("source", "codec", "condition")
BANDWIDTH_BELOW_PEAK_DB = 50.0
# Resampling filters pass about this fraction of the sample rate unchanged.
PASSBAND_FRACTION = 0.45
# The cues that can make another cue predictive by themselves: added silence also lengthens a clip and lowers its RMS.
CONFOUNDERS = {
    "length": ("leading silence", "trailing silence"),
    "loudness": ("leading silence", "trailing silence"),
    "bandwidth": ("sample rate",),
}


class ClipFeatures(NamedTuple):
    """All that the dataset audit needs of one decoded clip."""

    cues: dict[str, float | str]
    trimmed_cues: dict[str, float]
    """The length and loudness without leading and trailing silence."""
    source_rate_hz: int
    fingerprint: Fingerprint


def audit_dataset(clips: Clips, cue_columns: Sequence[str] = ()) -> DatasetAudit:
    """Decode every clip once, and look for leaks and shortcuts.

    Args:
        clips: The clips, with ids.
        cue_columns: Manifest columns to test as cues, beside the standard ones.

    Returns:
        The `dataset` entry of `audit.json`.

    Raises:
        AudioError: If no clip can be read.
    """
    rows = clips.rows
    columns = [name for name in STANDARD_CUE_COLUMNS if name in rows and get_text_column(rows, name).ne("").any()]
    column_cues = {name: _parse_cue_column(rows, name) for name in [*columns, *cue_columns]}
    outcomes = list(track_progress(map_with_prefetch(_extract_clip_features, rows["path"]), len(rows), "decoding"))
    features = [outcome for outcome in outcomes if isinstance(outcome, ClipFeatures)]
    if not features:
        raise AudioError(f"none of the {len(rows):,} clips can be read; {rows['path'][0]}: {outcomes[0]}")
    is_readable = np.array([isinstance(outcome, ClipFeatures) for outcome in outcomes])
    readable_clips = clips.select(is_readable)

    cues = dict(pd.DataFrame([clip.cues for clip in features]).items())
    controlled_cues = pd.DataFrame([clip.trimmed_cues for clip in features]).assign(
        bandwidth=cues["bandwidth"].clip(upper=PASSBAND_FRACTION * min(clip.source_rate_hz for clip in features))
    )
    for name, values in column_cues.items():
        cues[f"{name} column" if name in cues else name] = values[is_readable].reset_index(drop=True)
    tester = CueTester(readable_clips.rows)
    results = {name: tester.test_cue(name, values, UNITS.get(name, "")) for name, values in cues.items()}
    for name, confounders in CONFOUNDERS.items():
        causes = [confounder for confounder in confounders if results[confounder]["flagged"]]
        if causes and results[name]["flagged"] and not tester.test_cue(name, controlled_cues[name])["flagged"]:
            results[name]["explained_by"] = causes[0]
    generators = rows["generator"][rows["label"] == CLONE]
    return {
        "splits": {split: count for split in SPLITS if (count := int((rows["split"] == split).sum()))},
        "speakers": find_speaker_leaks(rows),
        "generators": _find_split_overlap(rows, generators, normalize_generator_names(generators)),
        "duplicates": _summarize_duplicates(readable_clips, find_matches([clip.fingerprint for clip in features])),
        "cues": list(results.values()),
        "folds_by": tester.clusters.columns,
        "unreadable": [
            {"id": clip_id, "reason": str(outcome)}
            for clip_id, outcome in zip(rows["id"], outcomes, strict=True)
            if isinstance(outcome, AudioError)
        ],
    }


def _parse_cue_column(rows: pd.DataFrame, name: str) -> pd.Series:
    """Return the column as numbers if all of its known values are numbers, and otherwise as text."""
    text = get_text_column(rows, name)
    numbers = pd.to_numeric(text, errors="coerce").astype("float64")
    return numbers if np.isfinite(numbers[text != ""]).all() else text


def _extract_clip_features(path: str) -> ClipFeatures | AudioError:
    try:
        stream = open_audio(path)
        waveform: Waveform = np.concatenate(list(stream))
    except AudioError as error:
        return error
    band_power, spectrum = compute_power_spectra(waveform)
    frame_power = np.add.reduceat(np.square(waveform), np.arange(0, len(waveform), TRIM_FRAME_SAMPLES))
    is_loud = frame_power >= frame_power.max() * 10 ** (-TRIM_BELOW_PEAK_DB / 10)
    leading_frames = int(is_loud.argmax())
    trailing_frames = int(is_loud[::-1].argmax())
    trimmed = waveform[leading_frames * TRIM_FRAME_SAMPLES : (len(is_loud) - trailing_frames) * TRIM_FRAME_SAMPLES]
    audible_bins = np.flatnonzero(spectrum >= spectrum.max() * 10 ** (-BANDWIDTH_BELOW_PEAK_DB / 10))
    cues: dict[str, float | str] = {
        "length": len(waveform) / SAMPLE_RATE_HZ,
        "leading silence": leading_frames * TRIM_FRAME_SAMPLES / SAMPLE_RATE_HZ,
        "trailing silence": trailing_frames * TRIM_FRAME_SAMPLES / SAMPLE_RATE_HZ,
        "loudness": _measure_level_db(waveform),
        "bandwidth": float(audible_bins[-1] * SAMPLE_RATE_HZ / FRAME_SAMPLES),
        "sample rate": f"{stream.source_rate_hz} Hz",
        "codec": stream.codec,
    }
    trimmed_cues = {"length": len(trimmed) / SAMPLE_RATE_HZ, "loudness": _measure_level_db(trimmed)}
    return ClipFeatures(cues, trimmed_cues, stream.source_rate_hz, compute_fingerprint(waveform, band_power))


def _measure_level_db(waveform: Waveform) -> float:
    return round(10 * np.log10(np.square(waveform).mean(dtype=np.float64) + EPSILON), 1)


def find_speaker_leaks(rows: pd.DataFrame) -> SplitOverlap:
    """Return the speakers in several splits. Every column whose name ends in `speaker` counts, for converted clips."""
    names = pd.concat([get_speaker_ids(rows, column) for column in rows if str(column).endswith("speaker")])
    # The values of a flag such as `unseen_speaker` are not names.
    names = names[~names.str.lower().isin(("true", "false", "yes", "no"))]
    return _find_split_overlap(rows, names, names.str.lower())


def _summarize_duplicates(clips: Clips, matches: Sequence[Match]) -> Duplicates:
    """Return the groups of clips that hold the same recording, those that cross splits first, and their counts."""
    group_indices = assign_groups(matches, len(clips.rows))
    min_similarities: dict[int, float] = {}
    for match in matches:
        index = group_indices[match.first]
        min_similarities[index] = min(match.similarity, min_similarities.get(index, 1.0))
    copies = clips.rows[["id", "split"]].assign(
        path=clips.get_relative_paths(),
        dataset=np.array(clips.names)[clips.dataset_indices],
        label=np.array(LABEL_NAMES)[clips.rows["label"]],
        group=group_indices,
    )[np.isin(group_indices, list(min_similarities))]
    members: dict[int, list[dict[str, str]]] = {}
    for clip in copies.to_dict("records"):
        members.setdefault(clip.pop("group"), []).append(clip)
    groups: list[DuplicateGroup] = [
        {
            "clips": group,
            "similarity": min_similarities[index],
            "crosses_splits": len({clip["split"] for clip in group} - {""}) > 1,
            "crosses_datasets": len({clip["dataset"] for clip in group}) > 1,
            "mixed_labels": len({clip["label"] for clip in group}) > 1,
        }
        for index, group in members.items()
    ]
    groups.sort(
        key=lambda group: (group["crosses_splits"], group["crosses_datasets"], group["mixed_labels"]), reverse=True
    )
    overlap = _find_split_overlap(clips.rows, copies["id"], copies["group"].astype("str"))
    repeat_counts = copies["split"][copies.duplicated(["group", "dataset", "split", "label"])].value_counts()
    return {
        "across_datasets": sum(group["crosses_datasets"] for group in groups),
        "within_splits": {split: int(count) for split, count in repeat_counts.items()},
        "crossing": len(overlap["crossing"]),
        "affected": overlap["affected"],
        "mixed_labels": sum(group["mixed_labels"] for group in groups),
        "groups": groups,
    }


def _find_split_overlap(rows: pd.DataFrame, names: pd.Series, keys: pd.Series) -> SplitOverlap:
    """`names` is indexed by row, and may repeat a row. Names with equal `keys` are the same, and "" is unknown."""
    entries = pd.DataFrame({"row": names.index, "name": names.to_numpy(), "key": keys.to_numpy()})
    entries = entries[entries["key"] != ""].drop_duplicates(["row", "key"])
    named_clip_count = entries["row"].nunique()
    entries["split"] = pd.Index(SPLITS).get_indexer(rows["split"])[entries["row"]]
    entries = entries[entries["split"] >= 0]
    splits_by_key = entries.groupby("key")["split"]
    first_split = splits_by_key.transform("min")
    crossing = entries[first_split != splits_by_key.transform("max")]
    affected = entries[entries["split"] > first_split].drop_duplicates("row")
    counts = crossing.groupby(["key", "split"]).size().unstack(fill_value=0)
    counts = counts.reindex(columns=range(len(SPLITS)), fill_value=0)
    spellings = crossing.groupby("key")["name"].first()
    crossing_names: list[CrossingName] = [
        {"name": spellings[key], "train": train, "validation": validation, "test": test}
        for key, train, validation, test in sorted(counts.itertuples(), key=lambda row: -sum(row[1:]))
    ]
    return {
        "clips_named": named_clip_count,
        "names": splits_by_key.ngroups,
        "crossing": crossing_names,
        "affected": {split: int((affected["split"] == index).sum()) for index, split in enumerate(SPLITS) if index},
    }
