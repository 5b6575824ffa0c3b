"""Expands files, directories, archives and URLs into recordings, for `check` and for the web page alike."""

import codecs
import os
import re
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path, PurePath
from typing import IO, Self

from airealnet.inference import map_with_prefetch
from audio_airealnet import AUDIO_SUFFIXES, VIDEO_SUFFIXES, AudioError, NoAudioTrackError, NotAudio, open_audio
from audio_airealnet.reading import is_url, open_file, translate_os_errors
from real_or_clone.inbox.archives import DEFAULT_LIMITS, Archive, ArchiveLimits, ArchiveType, detect_archive_type
from real_or_clone.utils.directories import scan_directory

# A directory may hold more archives than a process may have open files.
MAX_OPEN_ARCHIVES = 4


@dataclass(frozen=True, slots=True)
class Entry:
    """A recording, or an input that could not be listed.

    Attributes:
        path: The path or URL as the user would write it. A member's path continues that of its archive.
        error: Why the entry can't be checked, if that is already known.
        archive: The path of the archive that holds it.
        archive_type: The type of that archive.
        member_index: Its index in `Archive.members`.
    """

    path: str
    error: str | None = None
    archive: str | None = None
    archive_type: ArchiveType | None = None
    member_index: int = 0

    def resolve_location(self) -> str:
        """Return the URL or absolute path, which does not depend on the working directory."""
        if is_url(self.path):
            return self.path
        file_path = self.archive or self.path
        return os.path.abspath(file_path) + self.path.removeprefix(file_path)  # noqa: PTH100 (it removes "..")


class Inbox:
    """The recordings among some inputs. Create one with `from_paths` or `from_file`.

    Attributes:
        entries: The recordings and errors, in order.
        not_audio: The paths of the files that were skipped because they hold no audio.
        hidden: The paths of the hidden files and directories, which were not examined.
    """

    def __init__(self, limits: ArchiveLimits = DEFAULT_LIMITS, file: IO[bytes] | None = None) -> None:
        self.entries: list[Entry] = []
        self.not_audio: list[str] = []
        self.hidden: list[str] = []
        self._file = file
        self._archive_lock = threading.Lock()
        # An evicted archive closes its files when the last thread that reads it drops its reference.
        self._load_archive = lru_cache(MAX_OPEN_ARCHIVES)(
            lambda path, archive_type: Archive(path if file is None else file, archive_type, limits)
        )

    @classmethod
    def from_paths(cls, inputs: Iterable[str], *, ignore: Collection[Path] = ()) -> Self:
        """List files, directories, archives and URLs.

        Args:
            inputs: The paths and URLs.
            ignore: The files and directories that the run itself writes.

        Returns:
            The inbox. An input that can't be read is an entry with an `error`.
        """
        inbox = cls()
        ignored_paths = {path.absolute() for path in ignore}
        for path in inputs:
            if os.path.isdir(path):  # noqa: PTH112 (`Path.is_dir` would normalize a URL)
                inbox._add_container(path, "directory", inbox._list_directory(path, ignored_paths))
            else:
                inbox._add_explicit_file(path)
        inbox.not_audio.sort()
        return inbox

    @classmethod
    def from_file(
        cls, file: IO[bytes], name: str, *, in_directory: bool = False, limits: ArchiveLimits = DEFAULT_LIMITS
    ) -> Self:
        """List an upload, which is a recording or an archive.

        Args:
            file: A seekable binary file, which is left open.
            name: The name to list it under. It is never opened as a path.
            in_directory: Whether it was found in a directory, so that holding no audio is not an error.
            limits: The largest archive to accept.

        Returns:
            The inbox. A file that can't be read is an entry with an `error`.
        """
        inbox = cls(limits, file)
        if in_directory:
            inbox._add_entries(inbox._list_file(name))
        else:
            inbox._add_explicit_file(name)
        return inbox

    @contextmanager
    def open(self, entry: Entry) -> Iterator[IO[bytes]]:
        """Open an entry as a binary file at offset 0.

        Raises:
            AudioError: If the entry has an `error` or can't be opened.
        """
        if entry.error:
            raise AudioError(entry.error)
        if self._file is not None and not entry.archive:
            self._file.seek(0)
            yield self._file
            return
        with translate_os_errors():
            file = self._open_member(entry) if entry.archive else open_file(entry.path, allow_urls=True)
        with file:
            yield file

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._load_archive.cache_clear()

    def _open_member(self, entry: Entry) -> IO[bytes]:
        with self._archive_lock:
            archive = self._load_archive(entry.archive, entry.archive_type)
        members = archive.members[entry.member_index : entry.member_index + 1]
        if not members or entry.path != f"{entry.archive}/{members[0].name}":
            raise AudioError("the archive has changed since it was listed")
        return archive.open(members[0])

    def _add_explicit_file(self, path: str) -> None:
        if archive_type := self._detect_archive_type(path, is_explicit=True):
            description = "e-mail" if archive_type == "email" else "archive"
            self._add_container(path, description, self._list_archive(path, archive_type))
        else:
            self.entries.append(Entry(path))

    def _add_container(self, path: str, description: str, candidates: Iterable[Entry]) -> None:
        entry_count = len(self.entries)
        self._add_entries(candidates)
        if len(self.entries) == entry_count:
            self.entries.append(Entry(path, f"the {description} holds no audio files"))

    def _add_entries(self, candidates: Iterable[Entry]) -> None:
        for path, entry in map_with_prefetch(lambda entry: (entry.path, self._probe(entry)), candidates):
            if entry:
                self.entries.append(entry)
            else:
                self.not_audio.append(path)

    def _list_directory(self, directory: str, ignored_paths: set[Path]) -> Iterator[Entry]:
        errors: dict[Path, str] = {}

        def record_error(path: Path, error: OSError) -> None:
            errors[path] = f"can't list the directory: {(error.strerror or str(error)).lower()}"

        listing = scan_directory(Path(directory), on_error=record_error)
        depth = len(listing.root.parts)

        def format_path(path: Path) -> str:
            return str(Path(directory, *path.parts[depth:]))

        self.hidden += sorted(format_path(path) for path in listing.hidden if path not in ignored_paths)
        audio_paths = [parent / name for parent, names in listing.audio.items() for name in names]
        for path in sorted([*audio_paths, *listing.others, *errors], key=lambda path: (path.parts[:-1], path.name)):
            if path in ignored_paths:
                continue
            if path in errors:
                yield Entry(format_path(path), errors[path])
            # Opening a pipe would block. A broken link is an error only if it is named as audio.
            elif path.is_fifo() or not (path.suffix.lower() in AUDIO_SUFFIXES or path.is_file()):
                self.not_audio.append(format_path(path))
            else:
                yield from self._list_file(format_path(path))

    def _list_file(self, path: str) -> Iterator[Entry]:
        archive_type = None if _get_suffix(path) in AUDIO_SUFFIXES else self._detect_archive_type(path)
        if not archive_type:
            yield Entry(path)
        elif entries := self._list_archive(path, archive_type):
            yield from entries
        else:
            self.not_audio.append(path)

    def _list_archive(self, path: str, archive_type: ArchiveType) -> list[Entry]:
        try:
            with self._archive_lock:
                archive = self._load_archive(path, archive_type)
        except AudioError as error:
            return [Entry(path, str(error))]
        self.hidden += [f"{path}/{member.name}" for member in archive.hidden]
        return [
            Entry(f"{path}/{member.name}", None, path, archive_type, index)
            for index, member in enumerate(archive.members)
        ]

    def _detect_archive_type(self, path: str, is_explicit: bool = False) -> ArchiveType | None:
        # A pipe can be read only once, and a URL is downloaded only once.
        if self._file is None and not os.path.isfile(path):  # noqa: PTH113
            return None
        try:
            with self.open(Entry(path)) as file:
                return detect_archive_type(file, path, is_explicit)
        except AudioError, OSError:  # The error is reported when the file is opened as audio.
            return None

    def _probe(self, entry: Entry) -> Entry | None:
        """Return `entry`, with an `error` if probing found one, or None if it holds no audio."""
        suffix = _get_suffix(entry.path)
        # A video may have no audio track: chat apps store GIFs that way.
        if entry.error or (suffix in AUDIO_SUFFIXES and suffix not in VIDEO_SUFFIXES):
            return entry
        try:
            with self.open(entry) as file:
                if entry.archive and detect_archive_type(file, entry.path):
                    raise AudioError("an archive inside an archive is not opened: unpack the outer one first")
                open_audio(file)
        except AudioError as error:
            if isinstance(error, NoAudioTrackError):
                return None
            if suffix in AUDIO_SUFFIXES:
                return entry
            return None if isinstance(error, NotAudio) else replace(entry, error=str(error))
        return entry


def read_path_list(content: bytes) -> list[str]:
    """Parse the file of `check --list`.

    Args:
        content: UTF-8, or UTF-16 with a byte order mark. Paths are separated by NUL, as `find -print0` writes them,
            or else are one per line, optionally in double quotes, as Windows copies them.

    Returns:
        The paths.
    """
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    text = content.decode(encoding, "surrogateescape")
    if "\0" in text:
        return [path for path in text.split("\0") if path.strip("\r\n")]
    return [re.sub('^"(.*)"$', r"\1", line) for line in re.split("[\r\n]", text) if line.strip()]


def _get_suffix(path: str) -> str:
    return PurePath(path).suffix.lower()
