"""Turns a directory or manifest of real speech into normalized clips with speaker-disjoint splits."""

import os
from collections import Counter
from pathlib import Path
from typing import TypedDict

import numpy as np
import pandas as pd
import soundfile
import soxr
from tqdm.auto import tqdm

from audio_airealnet import SAMPLE_RATE_HZ, AudioError, Waveform, load_audio
from builders.manifest import find_manifest, list_audio_files, list_directory_labels, read_audio_folder, read_manifest
from builders.paths import get_relative_name, get_utf8_path
from builders.schema import CLONE, REAL, UNKNOWN_NAMES, validate_rows
from real_or_clone.augmentation import effects
from real_or_clone.records import CLIP_HASH_DIGITS
from real_or_clone.tables.csv_files import read_csv, write_csv
from real_or_clone.tables.reading import read_text
from real_or_clone.tables.split_names import Location, find_mentioned_split, infer_splits
from real_or_clone.utils.directories import DirectoryListing, scan_directory
from real_or_clone.utils.files import compute_file_sha256, open_atomic

PLAN_FILE = "plan.csv"
PLAN_COLUMNS = ("pair", "recording", "group", "split")
TRANSCRIPT_SUFFIXES = (".txt", ".lab", ".normalized.txt")
TEXT_HEADINGS = ("text", "transcript", "transcription", "sentence")
SPLIT_FRACTIONS = {"train": 0.8, "test": 0.2}
MIN_SAMPLES = SAMPLE_RATE_HZ
# Whisper's input length; Chatterbox also stops at 40 s.
MAX_SAMPLES = 30 * SAMPLE_RATE_HZ
SILENCE_PEAK = 1e-4
LEVEL_DBFS = -26.0
GENERATOR_RATE_HZ = 24_000


class Clip(TypedDict):
    """A recording, or one of its segments once it is planned. It also has the source manifest's other columns."""

    path: str
    source_path: str
    speaker: str
    split: str
    lang: str
    text: str
    pair: str
    """The id of the segment, which it shares with its fakes."""
    recording: str
    """The hash of the source file."""
    group: str
    """The speaker, or else the recording. All clips of a group go to one split."""


def get_real_path(pair: str) -> str:
    """Return the relative path of the real clip of `pair`."""
    return f"real/{pair}.wav"


def write_clip(path: Path, waveform: Waveform) -> None:
    """Write a 16 kHz waveform in the format and at the level that real and fake clips share."""
    with open_atomic(path) as file:
        soundfile.write(file, effects.set_level(waveform, LEVEL_DBFS), SAMPLE_RATE_HZ, "PCM_16", format="WAV")


def read_recordings(source: Path, output_directory: Path) -> pd.DataFrame:
    """Return a row for each real recording in `source`, with `text` and `source_path` columns."""
    if not source.exists():
        raise FileNotFoundError(f"{source} is not a directory or a manifest")
    if manifest := find_manifest(source):
        base = manifest.absolute().parent
        rows = read_manifest(manifest, require_label=False)
    else:
        listing = scan_directory(source)
        base = listing.root
        # The output directory may be inside the source.
        excluded = output_directory.resolve()
        listing.audio = {
            path: names for path, names in listing.audio.items() if not path.resolve().is_relative_to(excluded)
        }
        metadata_rows = read_audio_folder(listing, require_label=False)
        rows = _list_recordings(listing) if metadata_rows is None else metadata_rows
    if clone_count := int((rows["label"] == CLONE).sum()):
        rows.attrs["notes"].append(f"Left out {clone_count:,} files that are labelled as clones.")
    rows = rows[rows["label"] == REAL]
    if rows.empty:
        raise ValueError(f"{source} has no real speech")
    heading = next((name for name in TEXT_HEADINGS if name in rows), None)
    rows["text"] = rows.pop(heading) if heading else ""
    rows["speaker"] = rows["speaker"].mask(rows["speaker"].str.lower().isin(UNKNOWN_NAMES), "")
    rows["source_path"] = [get_relative_name(path, base) for path in rows["path"]]
    return rows


def _list_recordings(listing: DirectoryListing) -> pd.DataFrame:
    paths = list_audio_files(listing)
    if not paths:
        raise ValueError(f"{listing.root} has no audio files")
    locations = [tuple(get_relative_name(path, listing.root).split("/")[:-1]) for path in paths]
    splits, notes = infer_splits(locations)
    labels = [CLONE if CLONE in list_directory_labels(parts) else REAL for parts in locations]
    rows = pd.DataFrame(
        {
            "path": [get_utf8_path(str(path)) for path in paths],
            "label": labels,
            "split": splits,
            "text": list(map(_read_sidecar_transcript, paths)),
        }
    )
    real_indices = rows.index[rows["label"] == REAL]
    speakers = _infer_speakers([(locations[index], splits[index]) for index in real_indices])
    rows["speaker"] = pd.Series(speakers, real_indices)
    rows.attrs["notes"] = notes
    return validate_rows(rows)


def _infer_speakers(locations: list[tuple[Location, str]]) -> list[str]:
    """Return each file's top directory, ignoring directories that name its split or label or hold every file."""
    directories = [
        tuple(
            part
            for part in parts
            if not list_directory_labels((part,)) and not (split and find_mentioned_split(part) == split)
        )
        for parts, split in locations
    ]
    depth = len(os.path.commonprefix(directories))  # noqa: RUF071 (compares tuples, not strings)
    return [parts[depth] if len(parts) > depth else "" for parts in directories]


def _read_sidecar_transcript(audio_path: Path) -> str:
    for suffix in TRANSCRIPT_SUFFIXES:
        if (path := audio_path.with_suffix(suffix)).is_file():
            return " ".join(read_text(path)[0].split())
    return ""


def prepare_clips(recordings: pd.DataFrame, directory: Path) -> tuple[pd.DataFrame, list[tuple[str, str]]]:
    """Write the real clips and the plan to `directory`, reusing those of an earlier run.

    Returns:
        A row for each clip, with its id in `pair`, and the source path and reason of each skipped recording.
    """
    plan_path = directory / PLAN_FILE
    previous = pd.DataFrame(read_csv(plan_path, PLAN_COLUMNS) if plan_path.exists() else [], columns=PLAN_COLUMNS)
    previous_pairs = previous.groupby("recording")["pair"].agg(list).to_dict()
    rows_by_hash, skipped = _deduplicate_recordings(recordings)
    if previous_pairs and previous_pairs.keys().isdisjoint(rows_by_hash):
        raise FileExistsError(f"{directory} was generated from other recordings; choose another --output")
    clips = []
    for recording, row in tqdm(rows_by_hash.items(), desc="real clips", unit="file", disable=None):
        pairs = previous_pairs.get(recording, [])
        if not pairs or not all((directory / get_real_path(pair)).exists() for pair in pairs):
            try:
                pairs = _write_segments(row["path"], recording, directory)
            except AudioError as error:
                skipped.append((row["source_path"], str(error)))
                continue
        group = f"speaker {row['speaker'].lower()}" if row["speaker"] else recording
        # A transcript covers the whole recording, so it does not describe one segment.
        text = row["text"] if len(pairs) == 1 else ""
        clips += [row | {"pair": pair, "recording": recording, "group": group, "text": text} for pair in pairs]
    if not clips:
        raise ValueError(f"no recording is usable; {skipped[0][0]}: {skipped[0][1]}")
    rows = pd.DataFrame(clips)
    rows["split"] = _assign_splits(rows, dict(zip(previous["group"], previous["split"], strict=True)))
    write_csv(plan_path, PLAN_COLUMNS, rows[list(PLAN_COLUMNS)].to_numpy())
    return rows, skipped


def _deduplicate_recordings(recordings: pd.DataFrame) -> tuple[dict[str, Clip], list[tuple[str, str]]]:
    """Return the first row for each content hash, and the source path and reason of every other row."""
    rows_by_hash: dict[str, Clip] = {}
    skipped = []
    for row in recordings.to_dict("records"):
        try:
            first = rows_by_hash.setdefault(compute_file_sha256(row["path"])[:CLIP_HASH_DIGITS], row)
        except OSError as error:
            skipped.append((row["source_path"], str(error.strerror)))
            continue
        if first is not row:
            skipped.append((row["source_path"], f"duplicate of {first['source_path']}"))
    return rows_by_hash, skipped


def _write_segments(path: str, recording: str, directory: Path) -> list[str]:
    waveform = effects.trim_silence(load_audio(path))
    # Every fake is resampled from its generator's rate. Without the same low-pass filter on real clips,
    # the energy just below 8 kHz would reveal the label.
    upsampled = soxr.resample(waveform, SAMPLE_RATE_HZ, GENERATOR_RATE_HZ)
    waveform = soxr.resample(upsampled, GENERATOR_RATE_HZ, SAMPLE_RATE_HZ)
    pairs = []
    for index, segment in enumerate(np.array_split(waveform, max(1, -(-len(waveform) // MAX_SAMPLES)))):
        if len(segment) >= MIN_SAMPLES and np.abs(segment).max() > SILENCE_PEAK:
            pairs.append(f"{recording}-{index}")
            write_clip(directory / get_real_path(pairs[-1]), segment)
    if not pairs:
        raise AudioError("under 1 s without its silence")
    return pairs


def _assign_splits(rows: pd.DataFrame, previous_splits: dict[str, str]) -> pd.Series:
    """Keep explicit and previous splits, and put each other group in the split that is furthest below its fraction."""
    explicit = rows[rows["split"] != ""]
    splits = previous_splits | dict(zip(explicit["group"], explicit["split"], strict=True))
    clip_counts = Counter(rows["group"].map(splits).dropna())
    for group, size in rows["group"].value_counts().sort_index().sort_values(ascending=False, kind="stable").items():
        if group not in splits:
            splits[group] = min(SPLIT_FRACTIONS, key=lambda split: clip_counts[split] / SPLIT_FRACTIONS[split])
            clip_counts[splits[group]] += size
    return rows["split"].mask(rows["split"] == "", rows["group"].map(splits))


def describe_splits(clips: pd.DataFrame) -> list[str]:
    """Return notes on how the splits were made and on any way in which they may leak."""
    has_speaker = clips["group"] != clips["recording"]
    split_counts = clips[has_speaker].groupby("group")["split"].nunique()
    notes = [f"Speakers: {len(split_counts):,}."] if has_speaker.any() else []
    if not has_speaker.all():
        notes.append(
            f"{(~has_speaker).sum():,} clips have no speaker and were split by recording, so one voice may be in two "
            "splits. Put each speaker in a subdirectory, or name them in a manifest's speaker column."
        )
    if leak_count := int((split_counts > 1).sum()):
        notes.append(f"The source's own splits put {leak_count:,} speakers in more than one split.")
    return notes
