"""What the ASVspoof editions share: a protocol lists trial ids, and each id names a FLAC file."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from builders.schema import CLONE, LABEL_WORDS, TRIAL_CLASSES, validate_rows
from real_or_clone.tables import protocols
from real_or_clone.tables.reading import read_table
from real_or_clone.utils.directories import DirectoryListing, describe_coverage

RELEASE_DIRECTORIES = ("flac", "flac_T", "flac_D", "flac_E", "flac_E_eval")


def read_protocol(path: Path, layouts: dict[str, str], edition: str) -> pd.DataFrame:
    """Return rows without `path`. Editions reuse attack ids for other systems, so `generator` names the edition."""
    table = read_table(path, ["spk", "filename", "attack", "cm_label"], layouts=layouts)
    labels = table.parse_choices("cm_label", LABEL_WORDS)
    table.require_unique("filename")
    rows = table.to_pandas().drop(columns="cm_label").rename(columns={"spk": "speaker", "filename": "id"})
    rows["attack"] = rows["attack"].where(labels == CLONE, "")
    return rows.assign(label=labels, generator=(f"{edition}/" + rows["attack"]).where(labels == CLONE, ""))


def read_trial_list(path: str | Path) -> pd.DataFrame:
    """Read a speaker-verification list: the claimed speaker `spk`, `filename`, `gender`, `attack`, `asv_label`."""
    layouts = protocols.ASVSPOOF5_TRIALS | protocols.ASVSPOOF2019_TRIALS
    table = read_table(path, ["spk", "filename", "asv_label"], layouts=layouts)
    table.require_unique("spk", "filename")
    labels = table.parse_choices("asv_label", {name: name for name in TRIAL_CLASSES})
    trials = table.to_pandas().assign(asv_label=labels)
    return trials.reindex(columns=["spk", "filename", "gender", "attack", "asv_label"], fill_value="")


def translate_cells(cells: pd.Series, mapping: dict[str, str]) -> pd.Series:
    """Replace the cells that `mapping` lists, looking up each distinct value only once."""
    codes, values = pd.factorize(cells)
    translated = pd.array([mapping.get(value, value) for value in values], dtype="str")
    return pd.Series(translated.take(codes), index=cells.index)


def find_audio_paths(ids: pd.Series, listing: DirectoryListing) -> pd.Series:
    """Return each id's file, or a missing value. The release's directories take precedence over copies."""
    names = []
    prefixes = []
    counts = []
    for directory in sorted(listing.audio, key=lambda directory: directory.name not in RELEASE_DIRECTORIES):
        names.append(pa.array(listing.audio[directory], pa.large_string()))
        prefixes.append(f"{directory}{os.sep}")
        counts.append(len(names[-1]))
    files = pa.concat_arrays(names or [pa.array([], pa.large_string())])
    indices = pc.index_in(pa.array(ids + ".flac"), files)
    if indices.null_count and pc.ends_with(files, ".wav").true_count:
        indices = pc.coalesce(indices, pc.index_in(pa.array(ids + ".wav"), files))
    directory_indices = pa.array(np.repeat(np.arange(len(counts)), counts)).take(indices)
    empty_string = pa.scalar("", pa.large_string())
    paths = pc.binary_join_element_wise(
        pa.array(prefixes, empty_string.type).take(directory_indices), files.take(indices), empty_string
    )
    return pd.Series(paths, dtype="str", index=ids.index)


def filter_rows_with_audio(
    rows: pd.DataFrame, listing: DirectoryListing, title: str, published: dict[str, int]
) -> pd.DataFrame:
    """Keep the rows whose audio exists, and note the coverage of each split."""
    rows = rows.assign(path=find_audio_paths(rows["id"], listing))
    listed_counts = rows["split"].value_counts()
    present = rows.dropna(subset="path")
    if present.empty:
        raise FileNotFoundError(
            f"{listing.root} has {title}'s protocol but none of its audio, such as {rows['id'].iloc[0]}.flac"
            + format_extraction_hint(listing)
        )
    present_counts = present["split"].value_counts()
    present.attrs["notes"] = [
        note
        for split, total in published.items()
        for note in describe_coverage(
            f"{title} {split}", int(present_counts.get(split, 0)), max(total, int(listed_counts.get(split, 0)))
        )
    ]
    return validate_rows(present)


def create_missing_protocol_error(listing: DirectoryListing, name: str) -> FileNotFoundError:
    """Return the error for a corpus directory that lacks the protocol file `name`."""
    return FileNotFoundError(
        f"there is no {name} in or below {listing.root}; name the directory that holds both the protocols and "
        f"the audio{format_extraction_hint(listing)}"
    )


def format_extraction_hint(listing: DirectoryListing) -> str:
    """Return a sentence that names an unextracted archive in `listing`, or "" if there is none."""
    archives = listing.find("*.tar", "*.tar.gz", "*.zip")
    return f". Unpack the archives there first, such as {archives[0].name}" if archives else ""
