"""HABLA: Spanish in five Latin American accents, real and from six systems. https://zenodo.org/records/7370805

File and directory names give everything that protocol.txt does, and also the target of a conversion.
"""

import hashlib
import os
import re
from pathlib import Path

import pandas as pd

from builders.corpora import CORPORA
from builders.paths import get_relative_name, scan_corpus
from builders.schema import CLONE, REAL, validate_rows
from real_or_clone.utils.directories import describe_coverage

CORPUS = CORPORA["habla"]
PUBLISHED_CLIPS = 22_816 + 58_000
ACCENTS = {"ar": "Argentina", "cl": "Chile", "co": "Colombia", "pe": "Peru", "ve": "Venezuela"}
GENDERS = {"f": "female", "m": "male"}
CONVERTERS = ("CycleGAN", "Diff", "StarGAN")

_SPEAKER = rf"(?:{'|'.join(ACCENTS)})[fm]_\d{{5}}"
FILE_STEM = re.compile(
    rf"(?P<tts_prefix>TTS-)?(?:(?P<converter>{'|'.join(CONVERTERS)})-)?"
    rf"(?P<source>{_SPEAKER})_\d+(?P<tts_suffix>_TTS)?(?(converter)-(?P<target>{_SPEAKER})(?:_\d*)?)"
)


def read(directory: Path) -> pd.DataFrame:
    """Return every clip as `test`, since there is no official split. A conversion's `speaker` is its target."""
    listing = scan_corpus(directory)
    clips = []
    unrecognized = []
    for parent, names in listing.audio.items():
        directory_names = {listing.root.name, *parent.relative_to(listing.root).parts}
        for name in sorted(names):
            clip = _parse_file_stem(name.rpartition(".")[0], directory_names)
            if clip:
                clips.append({"path": f"{parent}{os.sep}{name}", **clip})
            else:
                unrecognized.append(parent / name)
    if not clips:
        raise FileNotFoundError(f"there is no HABLA audio, such as arf_00295_00000740990.wav, in {listing.root}")
    rows = pd.DataFrame(clips).assign(split="test", source=CORPUS.name, lang="es", licence=CORPUS.license)
    rows.attrs["notes"] = describe_coverage("HABLA", len(rows), PUBLISHED_CLIPS)
    if unrecognized:
        example = get_relative_name(unrecognized[0], listing.root)
        rows.attrs["notes"].append(f"HABLA: left out {len(unrecognized):,} files with unrecognized names: {example}.")
    return validate_rows(rows)


def read_split(directory: Path) -> pd.DataFrame:
    """Split the speakers about 60:20:20, and drop the conversions between speakers of two splits."""
    rows = read(directory)
    splits = {speaker: _assign_speaker_split(speaker) for speaker in {*rows["speaker"], *rows["source_speaker"]} - {""}}
    rows["split"] = rows["speaker"].map(splits)
    is_cross_split = (rows["source_speaker"] != "") & (rows["source_speaker"].map(splits) != rows["split"])
    rows = rows[~is_cross_split].drop(columns="unseen")
    rows.attrs["notes"].append(f"HABLA: left out {is_cross_split.sum():,} conversions between speakers of two splits.")
    return validate_rows(rows)


def _assign_speaker_split(speaker: str) -> str:
    """Use a hash, so that a partial download is split like the complete one."""
    bucket = int.from_bytes(hashlib.sha256(speaker.encode()).digest()) % 5
    return ("train", "train", "train", "validation", "test")[bucket]


def _parse_file_stem(stem: str, directory_names: set[str]) -> dict[str, str | int] | None:
    match = FILE_STEM.fullmatch(stem)
    if not match or (not match["converter"] and not directory_names.isdisjoint((*CONVERTERS, "TTS-VC"))):
        return None
    is_tts = bool(match["tts_prefix"] or match["tts_suffix"] or not directory_names.isdisjoint(("TTS", "TTS-VC")))
    method = "-".join(filter(None, ["TTS" if is_tts else "", match["converter"]]))
    speaker = match["target"] or match["source"]
    source_speaker = match["source"] if match["target"] else ""
    return {
        "id": stem if match["tts_prefix"] or match["tts_suffix"] or not is_tts else f"TTS-{stem}",
        "label": CLONE if method else REAL,
        "generator": method and f"habla/{method}",
        "method": method,
        "speaker": speaker,
        "accent": ACCENTS[speaker[:2]],
        "gender": GENDERS[speaker[2]],
        "source_speaker": source_speaker,
        "source_accent": ACCENTS.get(source_speaker[:2], ""),
        "source_gender": GENDERS.get(source_speaker[2:3], ""),
    }
