"""Lists a directory tree in one pass, separating audio files from other files."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from audio_airealnet import AUDIO_SUFFIXES

_SUFFIXES = tuple(spelling for suffix in AUDIO_SUFFIXES for spelling in (suffix, suffix.upper()))


@dataclass
class DirectoryListing:
    """The files below a directory.

    Attributes:
        root: The absolute path of the directory.
        audio: The names of the audio files of each directory that has any, unordered.
        others: The files whose suffix is not in `AUDIO_SUFFIXES`.
        hidden: The hidden files and directories, which were not scanned.
    """

    root: Path
    audio: dict[Path, list[str]] = field(default_factory=dict)
    others: list[Path] = field(default_factory=list)
    hidden: list[Path] = field(default_factory=list)

    def find(self, *patterns: str) -> list[Path]:
        """Return the non-audio files that match a glob pattern from the right, ordered by pattern, then by depth."""
        return [
            path
            for pattern in patterns
            for path in sorted((path for path in self.others if path.match(pattern)), key=lambda path: len(path.parts))
        ]


def is_hidden(name: str) -> bool:
    """Return whether a file name is hidden or belongs to the operating system."""
    return name.startswith((".", "__MACOSX", "lost+found"))


def scan_directory(
    root: Path, *, skip: tuple[str, ...] = (), on_error: Callable[[Path, OSError], object] | None = None
) -> DirectoryListing:
    """List every file below a directory, following symbolic links.

    Args:
        root: The directory.
        skip: Name prefixes of the subdirectories to omit.
        on_error: Called for a subdirectory that can't be listed, instead of raising.

    Returns:
        The listing. A symbolic link that forms a cycle is in `others`.

    Raises:
        OSError: If `root` is not a directory, or a subdirectory can't be listed and `on_error` is None.
    """
    root = root.expanduser().absolute()
    if not root.is_dir():
        raise FileNotFoundError(f"there is no directory {root}")
    listing = DirectoryListing(root)

    def visit(directory: Path, ancestors: frozenset[Path]) -> None:
        target = directory.resolve()
        if target in ancestors or any(target in ancestor.parents for ancestor in ancestors):
            listing.others.append(directory)
            return
        try:
            entries = os.scandir(directory)
        except OSError as error:
            if on_error is None:
                raise
            on_error(directory, error)
            return
        audio_names = []
        directory_names = []
        other_names = []
        with entries:
            for entry in entries:
                name = entry.name
                if is_hidden(name):
                    listing.hidden.append(directory / name)
                # A symbolic link with an audio suffix is assumed to be a file, which avoids one stat call per clip.
                elif name.endswith(_SUFFIXES) and not entry.is_dir(follow_symlinks=False):
                    audio_names.append(name)
                elif os.path.isdir(entry):  # noqa: PTH112 (`entry.is_dir` raises on a link to itself)
                    directory_names.append(name)
                elif Path(name).suffix.lower() in AUDIO_SUFFIXES:
                    audio_names.append(name)
                else:
                    other_names.append(name)
        if audio_names:
            listing.audio[directory] = audio_names
        listing.others += [directory / name for name in sorted(other_names)]
        for name in sorted(directory_names):
            if not name.startswith(skip):
                visit(directory / name, ancestors | {target})

    visit(root, frozenset())
    return listing


def describe_coverage(corpus_name: str, clip_count: int, expected_count: int) -> list[str]:
    """Return a warning for a partial download, or no warning for a complete one."""
    if clip_count >= expected_count:
        return []
    percentage = 1000 * clip_count // expected_count / 10
    return [
        f"{corpus_name} is partial: {clip_count:,} of {expected_count:,} clips ({percentage:.1f}%). "
        "Published results use all of them."
    ]
