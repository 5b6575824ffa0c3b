"""What the recipe's sources share: their interface, their clips' paths and keys, and the seeded test splits.

Every voice-note worker imports this module, so it loads neither pandas nor the Hub's client.
"""

import hashlib
import io
import random
import shutil
import tarfile
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING

from builders.recipe.lock_file import Lock
from real_or_clone.utils.files import open_atomic
from real_or_clone.utils.locks import WORK_DIRECTORY

if TYPE_CHECKING:
    import pandas as pd

    from builders.recipe.download import HubRepo

RECIPE_COLUMNS = ["path", "label", "generator", "lang", "split", "speaker"]
SPLIT_SEED = 13
CAP_SEED = 0
MAX_TEST_CLIPS_PER_SOURCE = 4_000
# A program that streams a WAV file can't know its size, and declares one near 2 or 4 GiB.
UNDECLARED_WAV_BYTES = 0x7FFF_0000

type Group = str | tuple[str, str]
"""What a split keeps together: a speaker, or a language with a speaker or generator."""


class Source(ABC):
    """A corpus on the Hub. Its clips are named by POSIX paths relative to the data directory."""

    name: str
    repo_id: str
    license: str
    description: str
    download_thread_count = 1
    clips_per_file: int | None = None
    """If set, only this many clips are streamed from each remote file."""

    @property
    def url(self) -> str:
        return f"https://huggingface.co/datasets/{self.repo_id}"

    def select_files(self, data_directory: Path, repo: HubRepo, lock: Lock) -> None:  # noqa: B027
        """Sample the repository's files, for a source whose files the recipe does not name."""

    def get_selected_files(self, data_directory: Path) -> list[str] | None:
        """Return the result of `select_files`, for the lock file."""
        return None

    @abstractmethod
    def list_clips(self, data_directory: Path) -> dict[str, list[str] | None]:
        """Return the clips that the metadata lists for each remote file, or None where it has no metadata yet."""

    @abstractmethod
    def fetch_file(self, data_directory: Path, repo: HubRepo, remote_path: str) -> None:
        """Write a remote file's metadata and those of its clips that are missing or truncated."""

    @abstractmethod
    def read_rows(self, data_directory: Path) -> pd.DataFrame:
        """Return `RECIPE_COLUMNS`, in the recipe's order."""

    def get_staging_directory(self, data_directory: Path) -> Path:
        return data_directory / WORK_DIRECTORY / f"download-{self.name}"

    @contextmanager
    def open_archive(self, data_directory: Path, repo: HubRepo, remote_path: str) -> Iterator[IO[bytes]]:
        """Open a remote archive. Its download is kept until the extraction has succeeded."""
        from pyarrow import ArrowInvalid

        staging_directory = self.get_staging_directory(data_directory)
        archive = None if self.clips_per_file else repo.download_file(remote_path, staging_directory)
        try:
            with archive.open("rb") if archive else repo.open_file(remote_path) as file:
                yield file
        except (tarfile.TarError, zipfile.BadZipFile, ArrowInvalid, EOFError) as error:
            shutil.rmtree(staging_directory, ignore_errors=True)
            raise OSError(f"{remote_path} of {self.repo_id} is corrupt ({error}); build again") from error
        if archive:
            archive.unlink()


def extract_member(member: IO[bytes], path: Path) -> None:
    """Copy an archive's `member` to `path` atomically, and close it."""
    with member, open_atomic(path) as file:
        shutil.copyfileobj(member, file)


def compute_clip_key(path: str) -> str:
    """Return the recipe's key for a POSIX path relative to the data directory."""
    return hashlib.sha1(path.encode()).hexdigest()[:16]


def join_safely(directory: str, name: str) -> str:
    """Join an untrusted `name` to `directory`, raising `ValueError` if it would point outside."""
    if "\\" in name or not {"", ".", ".."}.isdisjoint(name.split("/")):
        raise ValueError(f"{name!r} is not a file name inside {directory}/")
    return f"{directory}/{name}"


def detect_corruption(path: Path) -> str:
    """Return "missing", "empty" or "cut off", or "" for an intact clip. Reads only the header."""
    try:
        with path.open("rb", buffering=0) as file:
            header = file.read(8)
            size = file.seek(0, io.SEEK_END)
    except FileNotFoundError:
        return "missing"
    if size < 8:
        return "empty"
    declared_size = int.from_bytes(header[4:], "little")
    return "cut off" if header.startswith(b"RIFF") and size < declared_size < UNDECLARED_WAV_BYTES else ""


def select_test_groups(groups: Iterable[Group], fraction: float) -> set[Group]:
    """Return a seeded random `fraction` of the distinct `groups`."""
    ordered = sorted(set(groups))
    return set(random.Random(SPLIT_SEED).sample(ordered, round(len(ordered) * fraction)))


def assign_splits(groups: Iterable[Group], test_groups: set[Group]) -> list[str]:
    """Return "test" for each of `groups` that is in `test_groups`, and "train" for the others."""
    return ["test" if group in test_groups else "train" for group in groups]


def cap_test_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Sample each source's test rows down, keeping the manifest's order."""
    rng = random.Random(CAP_SEED)
    is_kept = rows["split"] != "test"
    for _, group in rows[~is_kept].groupby("source", sort=False):
        is_kept.loc[rng.sample(list(group.index), min(MAX_TEST_CLIPS_PER_SOURCE, len(group)))] = True
    return rows[is_kept]
