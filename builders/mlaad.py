"""MLAAD: audiobook sentences spoken by over a hundred text-to-speech systems. It is gated.

https://huggingface.co/datasets/mueller91/MLAAD
"""

import csv
import os
import random
import re
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from builders.corpora import CORPORA
from builders.paths import scan_corpus
from builders.recipe.lock_file import Lock
from builders.recipe.sources import RECIPE_COLUMNS, Source, assign_splits, join_safely, select_test_groups
from builders.schema import CLONE, REAL, validate_rows
from real_or_clone.tables.csv_files import read_csv, write_csv
from real_or_clone.utils.directories import describe_coverage

if TYPE_CHECKING:
    from builders.recipe.download import HubRepo

CORPUS = CORPORA["mlaad"]
CLIP_DIRECTORY = re.compile(r".*/(?:fake/(?P<lang>[^/]+)/(?P<generator>[^/]+)|original/(?P<real_lang>[^/]+)(?:/.*)?)")
KEPT_COLUMNS = ("model_name", "architecture", "training_data")

SELECTION = "mlaad_selected.csv"
SELECTION_COLUMNS = ("lang", "generator", "path")
SELECTION_SEED = 13
CLIPS_PER_GENERATOR = {"fr": 150, "en": 120}
OTHER_GENERATOR_TEST_FRACTION = 0.2
COMMERCIAL_KEYWORDS = (
    "ElevenLabs", "OpenAI", "Cartesia", "Gemini", "DeepGram", "MiniMax", "minimax", "Inworld", "Hume",
    "Resemble.ai", "Rime", "Smallest",
)  # fmt: skip


def read(directory: Path) -> pd.DataFrame:
    """Return every downloaded clip as `test`. Only MLAAD-tiny includes real speech."""
    listing = scan_corpus(directory)
    parts = []
    listed_count = 0
    for parent, names in listing.audio.items():
        if match := CLIP_DIRECTORY.fullmatch(parent.as_posix()):
            details = _read_generator_metadata(parent / "meta.csv")
            listed_count += len({*details.index.tolist(), *names})
            part = details.reindex(sorted(names))
            parts.append(
                part.assign(
                    path=f"{parent}{os.sep}" + part.index,
                    label=CLONE if match["generator"] else REAL,
                    generator=match["generator"] or "",
                    lang=(match["lang"] or match["real_lang"]).split("-")[0],
                )
            )
    if not parts:
        raise FileNotFoundError(f"there is no MLAAD audio (fake/<language>/<generator>/*.wav) in {listing.root}")
    rows = pd.concat(parts).reindex(columns=["path", "label", "generator", "lang", "duration", *KEPT_COLUMNS])
    rows[list(KEPT_COLUMNS)] = rows[list(KEPT_COLUMNS)].astype("str")
    rows["seconds"] = pd.to_numeric(rows.pop("duration"), errors="coerce")
    rows = rows.assign(split="test", source=CORPUS.name, licence=CORPUS.license)
    rows.attrs["notes"] = [
        f"MLAAD: {rows['generator'][rows['label'] == CLONE].nunique()} generators in "
        f"{rows['lang'].nunique()} languages are here. It grows, so name its version beside any result.",
        *describe_coverage("MLAAD", len(rows), listed_count),
    ]
    return validate_rows(rows)


def _read_generator_metadata(metadata: Path) -> pd.DataFrame:
    """Return a generator's meta.csv, indexed by file name. It has no quoting, and its columns vary."""
    if not metadata.exists():
        return pd.DataFrame(index=pd.Index([], dtype="str"))
    details = pd.read_csv(
        metadata,
        sep="|",
        quoting=csv.QUOTE_NONE,
        usecols=lambda name: name in ("path", "duration", *KEPT_COLUMNS),
        index_col=False,
        dtype="str",
        keep_default_na=False,
        encoding_errors="replace",
    )
    if "path" not in details:
        raise ValueError(f"{metadata} should be MLAAD's own table: separated by | and with a path column")
    details.index = details.pop("path").str.replace(".*/", "", regex=True)
    # A transcript with a line break leaves a row that names no file.
    return details[details.index.str.endswith(".wav") & ~details.index.duplicated()]


class Mlaad(Source):
    """The recipe's use of the corpus: a sample from each French and English generator, split by generator."""

    name = "mlaad"
    repo_id = "mueller91/MLAAD"
    license = CORPUS.license
    description = CORPUS.description
    download_thread_count = 16

    def get_selected_files(self, data_directory: Path) -> list[str] | None:
        if not (data_directory / SELECTION).exists():
            return None
        return [path for _, _, path in read_csv(data_directory / SELECTION, SELECTION_COLUMNS)]

    def select_files(self, data_directory: Path, repo: HubRepo, lock: Lock) -> None:
        if not (data_directory / SELECTION).exists():
            paths = lock.files.get(self.repo_id) or _sample_files(repo)
            if not all(re.fullmatch(r"mlaad/fake/[^/]+/[^/]+/[^/]+", join_safely("mlaad", path)) for path in paths):
                raise ValueError("the lock file names an MLAAD clip outside fake/<language>/<generator>/")
            rows = [(*path.split("/")[1:3], path) for path in paths]
            write_csv(data_directory / SELECTION, SELECTION_COLUMNS, rows)

    def list_clips(self, data_directory: Path) -> dict[str, list[str] | None]:
        paths = self.get_selected_files(data_directory)
        return {"fake": None} if paths is None else {path: [join_safely("mlaad", path)] for path in paths}

    def fetch_file(self, data_directory: Path, repo: HubRepo, remote_path: str) -> None:
        clip = data_directory / "mlaad" / remote_path
        clip.parent.mkdir(parents=True, exist_ok=True)
        repo.download_file(remote_path, self.get_staging_directory(data_directory)).replace(clip)

    def read_rows(self, data_directory: Path) -> pd.DataFrame:
        selection = read_csv(data_directory / SELECTION, SELECTION_COLUMNS)
        pairs = [(lang, generator) for lang, generator, _ in selection]
        commercial = {pair for pair in set(pairs) if any(word in pair[1] for word in COMMERCIAL_KEYWORDS)}
        test_pairs = commercial | select_test_groups(set(pairs) - commercial, OTHER_GENERATOR_TEST_FRACTION)
        rows = [
            (join_safely("mlaad", path), CLONE, generator, lang, split, "")
            for (lang, generator, path), split in zip(selection, assign_splits(pairs, test_pairs), strict=True)
        ]
        return pd.DataFrame(rows, columns=RECIPE_COLUMNS)


def _sample_files(repo: HubRepo) -> list[str]:
    rng = random.Random(SELECTION_SEED)
    selected_paths = []
    for lang, clip_count in CLIPS_PER_GENERATOR.items():
        for files in repo.list_files(repo.list_directories(f"fake/{lang}")):
            clips = sorted(path for path in files if path.endswith(".wav"))
            selected_paths += rng.sample(clips, min(clip_count, len(clips)))
    return selected_paths
