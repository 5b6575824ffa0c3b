"""VoxPopuli: speeches in the European Parliament, through many microphones.

https://huggingface.co/datasets/facebook/voxpopuli
"""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PureWindowsPath
from typing import IO, TYPE_CHECKING

import pandas as pd
import pyarrow.parquet as pq
import soundfile

from builders.recipe.sources import (
    RECIPE_COLUMNS,
    Source,
    assign_splits,
    detect_corruption,
    join_safely,
    select_test_groups,
)
from builders.schema import REAL
from real_or_clone.tables.csv_files import read_csv, write_csv
from real_or_clone.utils.files import open_atomic

if TYPE_CHECKING:
    from builders.recipe.download import HubRepo

MIN_SECONDS = 2
MAX_CLIPS_PER_LANGUAGE = 4_000
TEST_SPEAKER_FRACTION = 0.2
UNKNOWN_SPEAKER = "None"


@dataclass(frozen=True)
class VoxPopuli(Source):
    """The VoxPopuli source of the recipe."""

    name = "voxpopuli"
    repo_id = "facebook/voxpopuli"
    license = "CC0-1.0"
    description = "VoxPopuli: speeches in the European Parliament"

    langs: tuple[str, ...] = ("en", "fr")
    clips_per_file: int | None = None

    def list_clips(self, data_directory: Path) -> dict[str, list[str] | None]:
        return {
            f"{lang}/test-00000-of-00001.parquet": [path for path, _ in _read_metadata(data_directory, lang)]
            if _get_metadata_path(data_directory, lang).exists()
            else None
            for lang in self.langs
        }

    def fetch_file(self, data_directory: Path, repo: HubRepo, remote_path: str) -> None:
        lang = remote_path.split("/")[0]
        metadata_rows = []
        with self.open_archive(data_directory, repo, remote_path) as table:
            for audio_id, speaker, wav in islice(_read_clips(table), self.clips_per_file or MAX_CLIPS_PER_LANGUAGE):
                path = join_safely(f"voxpopuli/{lang}", f"{audio_id}.wav")
                if detect_corruption(data_directory / path):
                    with open_atomic(data_directory / path) as file:
                        file.write(wav)
                metadata_rows.append((path, lang, speaker))
            if not _get_metadata_path(data_directory, lang).exists():
                write_csv(_get_metadata_path(data_directory, lang), ("path", "lang", "speaker"), metadata_rows)

    def read_rows(self, data_directory: Path) -> pd.DataFrame:
        langs = [lang for lang in self.langs if _get_metadata_path(data_directory, lang).exists()]
        clips = [(path, (lang, speaker)) for lang in langs for path, speaker in _read_metadata(data_directory, lang)]
        speakers = [speaker for _, speaker in clips]
        splits = assign_splits(speakers, select_test_groups(speakers, TEST_SPEAKER_FRACTION))
        rows = [
            (path, REAL, "real", lang, split, "" if speaker == UNKNOWN_SPEAKER else speaker)
            for (path, (lang, speaker)), split in zip(clips, splits, strict=True)
        ]
        return pd.DataFrame(rows, columns=RECIPE_COLUMNS)


def _get_metadata_path(data_directory: Path, lang: str) -> Path:
    return data_directory / "voxpopuli" / lang / "meta.csv"


def _read_metadata(data_directory: Path, lang: str) -> list[tuple[str, str]]:
    # The authors' scripts wrote absolute paths, of which only the file name is valid after a move.
    return [
        (join_safely(f"voxpopuli/{lang}", PureWindowsPath(path).name), speaker)
        for path, speaker in read_csv(_get_metadata_path(data_directory, lang), ("path", "speaker"))
    ]


def _read_clips(table: IO[bytes]) -> Iterator[tuple[str, str, bytes]]:
    """Yield the id, speaker and 16-bit WAV of each clip of at least `MIN_SECONDS`, as the authors' scripts do."""
    parquet = pq.ParquetFile(table, buffer_size=1 << 20, pre_buffer=False)
    for batch in parquet.iter_batches(8, columns=["audio_id", "speaker_id", "audio"], use_threads=False):
        for row in batch.to_pylist():
            published = row["audio"]["bytes"] or b""
            try:
                samples, rate_hz = soundfile.read(io.BytesIO(published), dtype="float32")
            except soundfile.LibsndfileError:
                yield row["audio_id"], row["speaker_id"], published  # It will be listed in skipped.csv.
                continue
            if len(samples) >= MIN_SECONDS * rate_hz:
                wav = io.BytesIO()
                soundfile.write(wav, samples, rate_hz, "PCM_16", format="WAV")
                yield row["audio_id"], row["speaker_id"], wav.getvalue()
