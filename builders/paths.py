"""Resolves the paths in a table, including those from another machine and names that are not UTF-8."""

import hashlib
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from real_or_clone.utils.directories import DirectoryListing, scan_directory
from real_or_clone.utils.files import get_data_directory

ABSOLUTE_PATH = re.compile(r"[A-Za-z]:[/\\]|~?[/\\]")
# `os.fsdecode` maps each byte that is not valid UTF-8 to one of these surrogates.
UNDECODABLE_BYTE = re.compile("[\udc80-\udcff]")

type DirectoryParts = tuple[str, ...]


def quote_name(name: str) -> str:
    """Percent-encode the bytes of a file name that are not valid UTF-8."""
    return UNDECODABLE_BYTE.sub(lambda match: f"%{ord(match[0]) - 0xDC00:02X}", name)


def get_utf8_path(path: str) -> str:
    """Return the absolute `path`, or a symbolic link to it in `$DATA_DIR/links` if it is not valid UTF-8.

    Arrow, Parquet and JSON hold only Unicode, so rows cannot contain such a path itself.
    """
    if path.isascii() or not UNDECODABLE_BYTE.search(path):
        return path
    target = Path(path)
    digest = hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
    # Quoting can triple the length, and a name is limited to 255 bytes.
    name = quote_name(target.name).encode()[-200:].decode(errors="ignore")
    link = get_data_directory() / "links" / digest / name
    link.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(target)
    return str(link)


def scan_corpus(directory: Path, skip: tuple[str, ...] = ()) -> DirectoryListing:
    """List a published corpus. Audio whose name is not UTF-8 cannot be part of it, and is omitted."""
    listing = scan_directory(Path(get_utf8_path(str(directory.expanduser().absolute()))), skip=skip)
    listing.audio = {
        parent: [name for name in names if name.isascii() or not UNDECODABLE_BYTE.search(name)]
        for parent, names in listing.audio.items()
        if not UNDECODABLE_BYTE.search(str(parent))
    }
    return listing


def get_relative_name(path: str | Path, directory: Path) -> str:
    """Return `path` relative to `directory`, or its base name if it is outside, for text that may be published."""
    path = Path(path)
    return quote_name(path.relative_to(directory).as_posix() if path.is_relative_to(directory) else path.name)


def resolve_paths(table_paths: list[str], directory: Path, encoding: str = "utf-8") -> tuple[list[str], np.ndarray]:
    """Find the files that a table lists.

    Args:
        table_paths: The paths as written in the table.
        directory: The absolute directory of the table.
        encoding: The table's encoding, in which the file names may be stored too.

    Returns:
        The absolute paths, and whether each file exists.
    """
    base = str(directory)

    def find_file(path: str) -> str | None:
        return next(filter(os.path.isfile, _list_candidates(path, base, encoding)), None)

    files = list(map(find_file, table_paths))
    if None in files:
        relocated = _relocate_paths(dict(zip(table_paths, files, strict=True)), directory)
        files = [
            find_file(relocated[path]) if path in relocated else file
            for path, file in zip(table_paths, files, strict=True)
        ]
    paths = [file or next(_list_candidates(path, base)) for path, file in zip(table_paths, files, strict=True)]
    return list(map(get_utf8_path, paths)), np.array([file is not None for file in files], bool)


def _list_candidates(table_path: str, base: str, encoding: str = "utf-8") -> Iterator[str]:
    """Yield the local paths that `table_path` may mean, best first. pathlib would double the time."""
    for tail in (os.path.expanduser(table_path.replace("\\", "/")), table_path):  # noqa: PTH111
        path = os.path.join(base, tail)  # noqa: PTH118
        # Collapsing `..` lexically is wrong after a symbolic link.
        yield os.path.realpath(path) if ".." in tail.split("/") else os.path.normpath(path)
        if not tail.isascii():
            # macOS and Windows use different Unicode normalization forms.
            for form in ("NFC", "NFD"):
                yield str(Path(base, unicodedata.normalize(form, tail)))
            if encoding.startswith(("cp", "gb")):
                yield str(Path(base, tail.encode(encoding, "replace").decode("utf-8", "surrogateescape")))


def _relocate_paths(files: dict[str, str | None], base: Path) -> dict[str, str]:
    """Map another machine's absolute paths to paths below `base`, for data that was copied with its table.

    `files` maps each path to its local file, or None. Directories are matched instead of file names, because
    many generators name a clip `001.wav`.
    """
    components = {path: tuple(re.split(r"[/\\]+", path.lstrip("/\\"))) for path in files if ABSOLUTE_PATH.match(path)}
    directories = {parts[:-1] for parts in components.values()}
    # A file that is missing from a directory of this machine has not moved.
    local_directories = {parts[:-1] for path, parts in components.items() if files[path]}
    roots = {_casefold(root) for directory in directories if (root := _find_original_root(directory, base))}
    if not roots and len(directories) == 1 and len(components) == len(files):
        # The table lists a single directory, which may have been renamed.
        names = [parts[-1] for parts in components.values()]
        present_count = sum(any(map(os.path.isfile, _list_candidates(name, str(base)))) for name in names)
        if present_count > max(1, len(names) / 2):
            roots = set(map(_casefold, directories))
    suffixes = {}
    for directory in directories:
        for depth in range(1, len(directory) + 1):
            if _casefold(directory[:depth]) in roots:
                suffixes[directory] = directory[depth:]
                break
    source_counts = Counter(suffix for _, suffix in {(_casefold(parts), suffix) for parts, suffix in suffixes.items()})
    return {
        path: "/".join([*suffix, parts[-1]])
        for path, parts in components.items()
        if parts[:-1] not in local_directories
        and (suffix := suffixes.get(parts[:-1])) is not None
        and source_counts[suffix] == 1
    }


def _find_original_root(directory: DirectoryParts, base: Path) -> DirectoryParts | None:
    """Return the prefix of `directory` that corresponds to `base`, using the longest suffix that exists there."""
    for depth in range(1, len(directory)):
        if any(map(os.path.isdir, _list_candidates("/".join(directory[depth:]), str(base)))):
            return directory[:depth]
    return directory if _casefold(directory[-1:]) == _casefold((base.name,)) else None


def _casefold(directory: DirectoryParts) -> DirectoryParts:
    return tuple(map(str.casefold, directory))
