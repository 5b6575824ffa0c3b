"""Reads zip files, tar files and e-mails as lists of members. Nothing is ever written under a member's name."""

import email
import email.errors
import email.policy
import io
import lzma
import mimetypes
import os
import re
import shutil
import tarfile
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Literal, NamedTuple, Self

from audio_airealnet import AUDIO_SUFFIXES, AudioError
from audio_airealnet.reading import NamedSpool
from real_or_clone.utils.directories import is_hidden

MAX_MEMBERS = 50_000
MAX_UNPACKED_BYTES = 8 * 2**30
# The standard library parses an e-mail in memory, at several times its size.
MAX_EMAIL_BYTES = 64 * 2**20
# `tarfile` reads the extended headers of a member in one call, whatever size they declare.
MAX_TAR_HEADER_BYTES = 2**20
COPY_BLOCK_BYTES = 2**18
ZIP_INDEX_BYTES_PER_MEMBER = 512
ZIP_END_RECORDS_BYTES = 2**16 + 128  # This includes the longest comment.
ZIP_ENCRYPTED_FLAG = 1
ZIP_UTF8_FLAG = 1 << 11
CORRUPTION_ERRORS = (
    zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, zstd.ZstdError,
    EOFError, NotImplementedError, OSError, OverflowError, RecursionError, ValueError,
)  # fmt: skip

type ArchiveType = Literal["zip", "tar", "email", "unsupported"]

ZIP_MAGIC = rb"PK(\x03\x04|\x05\x06)"
COMPRESSION_MAGIC = rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd"
COMPRESSION_SUFFIX = r"\.(gz|bz2|xz|zst)"
# The type, a pattern for the lowercase file name, and a pattern for the first bytes. Both must match, since Office
# documents are zip files and a recording may have any name.
ARCHIVE_SIGNATURES: tuple[tuple[ArchiveType, str, bytes], ...] = (
    ("zip", r"[^.]*|.*\.zipx?", ZIP_MAGIC),
    ("tar", rf".*\.(tar|tgz|tbz2?|txz|tzst|tar{COMPRESSION_SUFFIX})", COMPRESSION_MAGIC + rb"|.{257}ustar"),
    ("email", r".*\.eml", rb"(\xef\xbb\xbf)?([\w-]+:|From )"),
    ("unsupported", r".*\.(7z|rar|msg|pst|ost|mbox|emlx)", rb"7z\xbc\xaf|Rar!|\xd0\xcf\x11\xe0|!BDN|From |\d+ *\n"),
    ("unsupported", rf".*({'|'.join(map(re.escape, AUDIO_SUFFIXES))}){COMPRESSION_SUFFIX}", COMPRESSION_MAGIC),
)
SIGNATURE_BYTES = 512


@dataclass(frozen=True)
class ArchiveLimits:
    """The largest archive that is accepted."""

    max_members: int = MAX_MEMBERS
    max_unpacked_bytes: int = MAX_UNPACKED_BYTES

    def enforce(self, member_count: int, unpacked_bytes: int = 0) -> None:
        """Raise AudioError if either value exceeds its limit."""
        if member_count > self.max_members:
            raise AudioError(f"the archive holds too many files: the limit is {self.max_members:,}")
        if unpacked_bytes > self.max_unpacked_bytes:
            limit_mib = self.max_unpacked_bytes / 2**20
            raise AudioError(f"the archive is too large: the limit is {limit_mib:,.0f} MiB unpacked")


DEFAULT_LIMITS = ArchiveLimits()


class Member(NamedTuple):
    """A file in an archive. `extract` writes its content to a binary file."""

    name: str
    extract: Callable[[IO[bytes]], None]


class Archive:
    """An open archive, which threads may share.

    Args:
        source: A path, or a seekable binary file, which is left open.
        archive_type: The result of `detect_archive_type`.
        limits: A zip file is checked against them before anything is unpacked; other types while they are read.

    Attributes:
        members: The files, ordered by name.
        hidden: The hidden files, such as those that macOS adds, which are not in `members`.

    Raises:
        AudioError: If the archive is corrupt, exceeds a limit or has an unsupported type.
    """

    def __init__(
        self, source: str | Path | IO[bytes], archive_type: ArchiveType, limits: ArchiveLimits = DEFAULT_LIMITS
    ) -> None:
        if archive_type == "unsupported":
            raise AudioError("this type of archive or mailbox is not read: extract its files and check those")
        list_members = {"zip": _list_zip, "tar": _list_tar, "email": _list_email}[archive_type]
        with ExitStack() as resources:
            try:
                file = resources.enter_context(Path(source).open("rb")) if isinstance(source, str | Path) else source
                file.seek(0)
                members = sorted(list_members(file, limits, resources), key=lambda member: member.name)
            except AudioError:
                raise
            except CORRUPTION_ERRORS as error:
                raise AudioError(f"the archive is truncated or corrupt: {_describe_error(error)}") from error
            self._finalizer = weakref.finalize(self, resources.pop_all().close)
        self.members = [member for member in members if not _is_hidden_member(member)]
        self.hidden = [member for member in members if _is_hidden_member(member)]

    def open(self, member: Member) -> NamedSpool:
        """Return a temporary copy of a member, which the caller closes.

        Decoders seek backwards, which in a compressed member would decompress it again from the start.

        Raises:
            AudioError: If the member is corrupt, encrypted or compressed by an unsupported method.
        """
        with ExitStack() as resources:
            copy = resources.enter_context(NamedSpool(member.name))
            try:
                member.extract(copy)
            except AudioError:
                raise
            except CORRUPTION_ERRORS as error:
                raise AudioError(f"the file can't be unpacked: {_describe_error(error)}") from error
            copy.seek(0)
            resources.pop_all()
        return copy

    def close(self) -> None:
        """Close the archive and delete its temporary files. Dropping the last reference does the same."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def detect_archive_type(file: IO[bytes], name: str, is_explicit: bool = False) -> ArchiveType | None:
    """Identify an archive by its name and first bytes, so that a truncated one is recognized too.

    Args:
        file: A seekable binary file, which is left at offset 0.
        name: Its path or name.
        is_explicit: Whether the user named this file, in which case a zip file may have any name.

    Returns:
        The type, or None if the file is not an archive.
    """
    file.seek(0)
    head = file.read(SIGNATURE_BYTES)
    file.seek(0)
    if is_explicit and re.match(ZIP_MAGIC, head):
        return "zip"
    base_name = PurePath(name).name.lower()
    for archive_type, name_pattern, magic in ARCHIVE_SIGNATURES:
        if re.match(magic, head, re.DOTALL) and re.fullmatch(name_pattern, base_name, re.DOTALL):
            return archive_type
    return None


def _is_hidden_member(member: Member) -> bool:
    return any(is_hidden(part) for part in PurePosixPath(member.name).parts if part != "..")


def _describe_error(error: Exception) -> str:
    """Return the first line of an error's message, without the path that an OSError carries."""
    return (getattr(error, "strerror", None) or str(error)).partition("\n")[0].rstrip(":")


def _list_zip(file: IO[bytes], limits: ArchiveLimits, resources: ExitStack) -> list[Member]:
    # `zipfile` builds an object for every member before they can be counted.
    limits.enforce(_read_zip_index_size(file) // ZIP_INDEX_BYTES_PER_MEMBER)
    archive = resources.enter_context(zipfile.ZipFile(file))
    infos = [info for info in archive.infolist() if not info.filename.endswith("/")]
    # `zipfile` never unpacks more of a member than its declared size.
    limits.enforce(len(infos), sum(info.file_size for info in infos))
    return [Member(_decode_zip_name(info), partial(_extract_zip_member, archive, info)) for info in infos]


def _read_zip_index_size(file: IO[bytes]) -> int:
    file.seek(max(0, file.seek(0, os.SEEK_END) - ZIP_END_RECORDS_BYTES))
    tail = file.read()
    end = tail.rfind(b"PK\5\6")
    if end < 0:
        return 0
    is_zip64 = tail[:end][-20:].startswith(b"PK\6\7")
    return int.from_bytes(tail[end - 36 : end - 28] if is_zip64 else tail[end + 12 : end + 16], "little")


def _decode_zip_name(info: zipfile.ZipInfo) -> str:
    # macOS writes UTF-8 names without the flag, which `zipfile` then decodes as code page 437.
    if not info.flag_bits & ZIP_UTF8_FLAG:
        with suppress(UnicodeError):
            return info.filename.encode("cp437").decode()
    return info.filename


def _extract_zip_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo, destination: IO[bytes]) -> None:
    if info.flag_bits & ZIP_ENCRYPTED_FLAG:
        raise AudioError("the file is protected by a password: unpack the archive first")
    # `zipfile` does not bound the memory of its other decompressors.
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise AudioError("the file is compressed by a method other than Deflate: unpack the archive first")
    with archive.open(info) as content:
        shutil.copyfileobj(content, destination)


class _BoundedTarInfo(tarfile.TarInfo):
    """Rejects oversized extended headers. `_proc_member` is the hook that `tarfile` offers to subclasses."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        if not self.isreg() and self.size > MAX_TAR_HEADER_BYTES:
            raise tarfile.ReadError(f"a header declares {self.size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


def _list_tar(file: IO[bytes], limits: ArchiveLimits, resources: ExitStack) -> list[Member]:
    def iter_files(archive: tarfile.TarFile) -> Iterator[tuple[str, IO[bytes]]]:
        declared_bytes = 0
        for member_count, info in enumerate(archive, 1):
            declared_bytes += info.size
            limits.enforce(member_count, max(declared_bytes, info.offset))
            if info.isreg() and (content := archive.extractfile(info)):
                yield info.name.removeprefix("./"), content
        # `tarfile` takes a truncated or corrupt header for the end of the archive.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("the end-of-archive marker is missing")
        # The checksum of a compressed stream is verified only at its end.
        while block := archive.fileobj.read(COPY_BLOCK_BYTES):
            limits.enforce(0, archive.fileobj.tell() - declared_bytes)
            if block.strip(b"\0"):
                raise tarfile.ReadError("data follows the end-of-archive marker")

    with tarfile.open(fileobj=file, tarinfo=_BoundedTarInfo) as archive:
        return _spool_members(iter_files(archive), resources)


def _list_email(file: IO[bytes], limits: ArchiveLimits, resources: ExitStack) -> list[Member]:
    content = file.read(MAX_EMAIL_BYTES + 1)
    if len(content) > MAX_EMAIL_BYTES:
        raise AudioError(f"the e-mail is over {MAX_EMAIL_BYTES // 2**20} MiB: save its attachments and check those")
    # Every part starts with a boundary line, so they can be counted before they are parsed.
    limits.enforce(content.count(b"\n--") // 2, len(content))
    message = email.message_from_bytes(content.removeprefix(b"\xef\xbb\xbf"), policy=email.policy.default)
    if any(isinstance(defect, email.errors.CloseBoundaryNotFoundDefect) for defect in message.defects):
        raise ValueError("the e-mail ends before its last boundary")

    def iter_files() -> Iterator[tuple[str, IO[bytes]]]:
        parts = (part for part in message.walk() if part.get_filename() or part.get_content_maintype() != "text")
        for index, part in enumerate((part for part in parts if not part.is_multipart()), 1):
            default_name = f"attachment-{index}{mimetypes.guess_extension(part.get_content_type()) or ''}"
            payload = part.get_payload(decode=True)
            yield part.get_filename() or default_name, io.BytesIO(payload if isinstance(payload, bytes) else b"")

    return _spool_members(iter_files(), resources)


def _spool_members(files: Iterable[tuple[str, IO[bytes]]], resources: ExitStack) -> list[Member]:
    """Copy the files of a sequential archive into one temporary file, which gives them random access."""
    spool = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    lock = threading.Lock()

    def extract(start: int, end: int, destination: IO[bytes]) -> None:
        with lock:
            spool.seek(start)
            for offset in range(start, end, COPY_BLOCK_BYTES):
                destination.write(spool.read(min(COPY_BLOCK_BYTES, end - offset)))

    members = []
    for name, content in files:
        start = spool.tell()
        shutil.copyfileobj(content, spool)
        members.append(Member(name, partial(extract, start, spool.tell())))
    return members
