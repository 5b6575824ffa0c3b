"""In-the-Wild: real and faked speech of 54 public figures, found online.

https://huggingface.co/datasets/mueller91/In-The-Wild
"""

import os
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from builders.corpora import CORPORA
from builders.paths import scan_corpus
from builders.recipe.sources import (
    Source,
    assign_splits,
    detect_corruption,
    extract_member,
    join_safely,
    select_test_groups,
)
from builders.schema import LABEL_WORDS, validate_rows
from real_or_clone.tables.reading import read_table
from real_or_clone.utils.directories import describe_coverage
from real_or_clone.utils.files import write_if_changed

if TYPE_CHECKING:
    from builders.recipe.download import HubRepo

CORPUS = CORPORA["in-the-wild"]
PUBLISHED_CLIPS = 31_779
RELEASE = "release_in_the_wild"
METADATA = f"itw/{RELEASE}/meta.csv"
TEST_SPEAKER_FRACTION = 0.3


def _read_metadata(path: Path) -> pd.DataFrame:
    table = read_table(path, ["file", "speaker", "label"])
    return table.to_pandas()[["file", "speaker"]].assign(label=table.parse_choices("label", LABEL_WORDS))


def read(directory: Path) -> pd.DataFrame:
    """Return every downloaded clip as `test`, since the corpus has no official split."""
    listing = scan_corpus(directory)
    metadata_paths = listing.find(f"{RELEASE}/meta.csv", "meta.csv")
    if not metadata_paths:
        raise FileNotFoundError(f"there is no meta.csv in {listing.root}; unpack {RELEASE}.zip there")
    release = metadata_paths[0].parent
    metadata = _read_metadata(metadata_paths[0])
    rows = metadata[metadata["file"].isin(listing.audio.get(release, []))]
    if rows.empty:
        raise FileNotFoundError(f"none of the audio that {metadata_paths[0]} lists is beside it")
    rows = rows.assign(
        path=f"{release}{os.sep}" + rows["file"],
        id=rows["file"].str.removesuffix(".wav"),
        split="test",
        source=CORPUS.name,
        lang="en",
        licence=CORPUS.license,
    ).drop(columns="file")
    rows.attrs["notes"] = describe_coverage("In-the-Wild", len(rows), PUBLISHED_CLIPS)
    return validate_rows(rows)


class InTheWild(Source):
    """The recipe's use of the corpus: every clip, split by speaker."""

    name = "itw"
    repo_id = "mueller91/In-The-Wild"
    license = CORPUS.license
    description = CORPUS.description

    def list_clips(self, data_directory: Path) -> dict[str, list[str] | None]:
        has_metadata = (data_directory / METADATA).exists()
        return {f"{RELEASE}.zip": self.read_rows(data_directory)["path"].tolist() if has_metadata else None}

    def fetch_file(self, data_directory: Path, repo: HubRepo, remote_path: str) -> None:
        with self.open_archive(data_directory, repo, remote_path) as file, zipfile.ZipFile(file) as archive:
            members = {f"itw/{member.filename}": member for member in archive.infolist()}
            if METADATA not in members:
                raise zipfile.BadZipFile("it has no meta.csv")
            if not (data_directory / METADATA).exists():
                write_if_changed(data_directory / METADATA, archive.read(members[METADATA]))
            # Only what the metadata names is written, whatever else the archive holds.
            for path in self.read_rows(data_directory)["path"]:
                if path in members and detect_corruption(data_directory / path):
                    with suppress(zipfile.BadZipFile, zlib.error):  # it will be listed as missing
                        extract_member(archive.open(members[path]), data_directory / path)

    def read_rows(self, data_directory: Path) -> pd.DataFrame:
        rows = _read_metadata(data_directory / METADATA)
        speakers = rows["speaker"].tolist()
        return rows.assign(
            path=[join_safely(f"itw/{RELEASE}", name) for name in rows.pop("file").tolist()],
            generator="itw",
            lang="en",
            split=assign_splits(speakers, select_test_groups(speakers, TEST_SPEAKER_FRACTION)),
        )
