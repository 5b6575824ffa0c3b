"""Atomic file and directory writes, so that a command can be killed at any moment."""

import hashlib
import json
import os
import shutil
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

PARTIAL_SUFFIX = ".partial"
SOURCE_DIRECTORY = Path(__file__).parents[2]
SOURCE_PATTERNS = ("*_airealnet.py", "train_accelerate.py", "*airealnet/**/*.py", "real_or_clone/**/*.py")


def get_data_directory() -> Path:
    """Return the directory of corpora and built datasets: `$DATA_DIR`, or `~/roc_data`."""
    return Path(os.environ.get("DATA_DIR") or "~/roc_data").expanduser().absolute()


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` if the block succeeds.

    An existing file keeps its permissions, and a symbolic link keeps pointing to the new content.
    The caller ensures that no other process writes `path` at the same time.
    """
    if path.is_symlink():
        path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    try:
        with partial_path.open("wb") as file:
            # A new file has no mode to copy, and some file systems have no modes.
            with suppress(OSError):
                shutil.copymode(path, partial_path)
            yield file
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def write_if_changed(path: Path, content: bytes) -> None:
    """Write `content` atomically, unless `path` already holds it."""
    if not path.exists() or path.read_bytes() != content:
        with open_atomic(path) as file:
            file.write(content)


def require_empty_directory(directory: Path) -> None:
    """Raise FileExistsError unless `directory` is absent, empty, or holds only a failed attempt to fill it."""
    if directory.exists() and (
        not directory.is_dir() or any(path.name != PARTIAL_SUFFIX for path in directory.iterdir())
    ):
        raise FileExistsError(f"{directory} is not empty; name a new directory")


@contextmanager
def create_directory_atomic(directory: Path) -> Iterator[Path]:
    """Yield a staging directory, whose files move into `directory` if the block succeeds.

    Raises:
        FileExistsError: If `directory` is not empty.
    """
    require_empty_directory(directory)
    staging_directory = directory / PARTIAL_SUFFIX
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
        for path in list(staging_directory.iterdir()):
            path.replace(directory / path.name)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def compute_file_sha256(path: str | Path) -> str:
    """Return the SHA-256 of a file's content in hexadecimal."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_json(path: Path, record: Mapping[str, Any]) -> None:
    """Write `record` atomically. A non-finite number raises ValueError."""
    write_if_changed(path, (json.dumps(record, indent=1, allow_nan=False) + "\n").encode())


def read_json(path: Path) -> dict[str, Any]:
    """Return the content of a JSON file, or an empty dict if there is no such file."""
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from error


def hash_source_code() -> str:
    """Return a hash of the code that determines scores and weights. The version number misses a checkout's updates."""
    return _hash_source_directory(SOURCE_DIRECTORY)


@cache
def _hash_source_directory(directory: Path) -> str:
    hashes = [compute_file_sha256(path) for pattern in SOURCE_PATTERNS for path in sorted(directory.glob(pattern))]
    return hashlib.sha256(" ".join(hashes).encode()).hexdigest()


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file in any encoding.

    Raises:
        ValueError: If it is not TOML.
    """
    import chardet

    content = path.read_bytes()
    try:
        return tomllib.loads(content.decode(chardet.detect(content)["encoding"] or "utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is not a TOML file: {error}") from error
