"""FLEURS: people reading Wikipedia sentences, with no speaker ids.

https://huggingface.co/datasets/google/fleurs
"""

import posixpath
import tarfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import pandas as pd

from builders.recipe.sources import RECIPE_COLUMNS, Source, detect_corruption, extract_member, join_safely
from builders.schema import REAL
from real_or_clone.utils.files import write_if_changed

if TYPE_CHECKING:
    from builders.recipe.download import HubRepo

LOCALES = {"en": "en_us", "fr": "fr_fr"}
RATE_HZ = 16_000
COLUMN_COUNT = 7


class Recording(NamedTuple):
    """One recording of a FLEURS metadata table."""

    path: str
    text: str
    seconds: float
    line: str


def list_recordings(data_directory: Path, lang: str, split: str) -> list[Recording]:
    """Return the recordings that the downloaded metadata lists, sorted by path."""
    table = _get_table_path(data_directory, lang, split)
    return _parse_table(table, f"fleurs/{LOCALES[lang]}/{split}") if table.exists() else []


def _get_table_path(data_directory: Path, lang: str, split: str) -> Path:
    return data_directory / "fleurs" / LOCALES[lang] / f"{split}.tsv"


def _parse_table(table: Path, directory: str) -> list[Recording]:
    recordings = {}
    # Quotes in the transcripts are plain text, which a CSV reader would misparse.
    for line_number, line in enumerate(table.read_text(encoding="utf-8").split("\n"), start=1):
        if not line.strip():
            continue
        fields = line.split("\t")
        if len(fields) < COLUMN_COUNT or not fields[-2].isdigit():
            raise ValueError(f"{table}, line {line_number}: expected FLEURS's {COLUMN_COUNT} tab-separated columns")
        path = join_safely(directory, fields[1])
        recordings[path] = Recording(path, fields[2], int(fields[-2]) / RATE_HZ, line)
    return sorted(recordings.values())


@dataclass(frozen=True)
class Fleurs(Source):
    """The FLEURS source of the recipe."""

    name = "fleurs"
    repo_id = "google/fleurs"
    license = "CC-BY-4.0"
    description = "FLEURS: sentences read aloud"

    langs: tuple[str, ...] = ("en", "fr")
    splits: tuple[str, ...] = ("train", "dev", "test")
    clips_per_file: int | None = None

    def _get_archives(self) -> dict[str, tuple[str, str]]:
        return {
            f"data/{LOCALES[lang]}/audio/{split}.tar.gz": (lang, split) for lang in self.langs for split in self.splits
        }

    def list_clips(self, data_directory: Path) -> dict[str, list[str] | None]:
        return {
            archive: [recording.path for recording in list_recordings(data_directory, lang, split)]
            if _get_table_path(data_directory, lang, split).exists()
            else None
            for archive, (lang, split) in self._get_archives().items()
        }

    def fetch_file(self, data_directory: Path, repo: HubRepo, remote_path: str) -> None:
        lang, split = self._get_archives()[remote_path]
        directory = f"fleurs/{LOCALES[lang]}"
        table = _get_table_path(data_directory, lang, split)
        metadata = table
        if not table.exists():
            metadata = repo.download_file(
                f"data/{LOCALES[lang]}/{split}.tsv", self.get_staging_directory(data_directory)
            )
        lines = {recording.path: recording.line for recording in _parse_table(metadata, f"{directory}/{split}")}
        extracted_lines = []
        with (
            self.open_archive(data_directory, repo, remote_path) as file,
            tarfile.open(fileobj=file, mode="r|gz") as archive,
        ):
            for member in archive:
                # Only what the metadata names is written, whatever else the archive holds.
                path = f"{directory}/{posixpath.normpath(member.name)}"
                if path in lines and member.isfile() and (clip := archive.extractfile(member)):
                    if detect_corruption(data_directory / path):
                        extract_member(clip, data_directory / path)
                    extracted_lines.append(f"{lines[path]}\n")
                if len(extracted_lines) == self.clips_per_file:
                    break
            write_if_changed(table, "".join(extracted_lines).encode() if self.clips_per_file else metadata.read_bytes())

    def read_rows(self, data_directory: Path) -> pd.DataFrame:
        rows = [
            (recording.path, REAL, "real", lang, "test" if split == "test" else "train", "")
            for lang, split in self._get_archives().values()
            for recording in list_recordings(data_directory, lang, split)
        ]
        return pd.DataFrame(rows, columns=RECIPE_COLUMNS)
