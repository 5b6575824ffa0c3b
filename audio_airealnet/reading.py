"""Byte access to a media file from any source. FFmpeg reads through it and can open nothing else."""

import io
import os
import re
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from audio_airealnet.fetching import download
from audio_airealnet.limits import AudioError, require_size

PROBE_BYTES = 4096
# The start and the end of a pipe stay in memory, for the labels and the integrity checks.
PIPE_HEAD_BYTES = 16 * 2**20
PIPE_TAIL_BYTES = 2**18
SPOOL_BYTES = 8 * 2**20
# FFmpeg's parsers buffer all that they read while they search for the next packet.
MAX_BYTES_WITHOUT_PACKET = 128 * 2**20

type FileSource = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]


class NamedSpool(tempfile.SpooledTemporaryFile):
    """A temporary file, in memory up to SPOOL_BYTES, with the `name` of the file that it is a copy of."""

    name = ""

    def __init__(self, name: str) -> None:
        super().__init__(SPOOL_BYTES)
        self.name = name


class MediaBytes:
    """A file object for PyAV. It has no `name` attribute, so FFmpeg detects the format from the content.

    Attributes:
        size: The file's size in bytes; for a pipe, the bytes received so far.
        exceeded_search_limit: Reading stopped after MAX_BYTES_WITHOUT_PACKET.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        name = getattr(file, "name", None)
        self.file_name = name if isinstance(name, str) else ""
        self._read = getattr(file, "read1", file.read)  # read1 returns the available bytes without blocking for more.
        self._seekable = hasattr(file, "seekable") and file.seekable()
        self._head = bytearray()
        self._tail = bytearray()
        self._origin = 0
        self._position = 0
        self._failure: BaseException | None = None
        self._stop: tuple[int, Callable[[], bool]] | None = None
        self.bytes_without_packet = 0
        self.exceeded_search_limit = False
        self.size = 0
        if self._seekable:
            file.seek(0, io.SEEK_END)
            self.size = file.tell()
            require_size(self.size)
            file.seek(0)

    def seekable(self) -> bool:
        return self._seekable

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            return -1
        self._file.seek(self._origin + min(position, self.size))
        self._position = position
        return position

    def read(self, count: int) -> bytes:
        if self._failure or self.exceeded_search_limit:
            return b""
        try:
            data = self._read_until_stop(count)
        except BaseException as failure:  # PyAV would swallow KeyboardInterrupt, the usual end of a live stream.
            self._failure = failure
            return b""
        self._position += len(data)
        self.bytes_without_packet += len(data)
        self.exceeded_search_limit = self.bytes_without_packet > MAX_BYTES_WITHOUT_PACKET
        return data

    def peek(self, offset: int, count: int) -> bytes:
        """Return up to `count` bytes at `offset` without changing the position.

        A pipe has only its retained head and tail, and is read ahead only within its first PROBE_BYTES.
        """
        if not self._seekable:
            if offset < PROBE_BYTES:
                self.read_ahead(min(offset + count, PROBE_BYTES))
            return self._get_retained(offset, count)
        self._file.seek(self._origin + min(offset, self.size))
        data = self._file.read(count)
        self.seek(self._position)
        return data

    def read_ahead(self, end: int) -> None:
        """Block until a pipe has delivered `end` bytes or has closed."""
        while not self._seekable and self.size < end and self._receive(min(end - self.size, 2**16)):
            pass

    def stop_at(self, offset: int, predicate: Callable[[], bool]) -> None:
        """Make `read` report the end of a pipe at `offset`, if `predicate` is true when it gets there."""
        self._stop = (offset, predicate)

    @contextmanager
    def borrow_file(self) -> Iterator[IO[bytes] | None]:
        """Yield a seekable file for another reader, or None for a pipe that exceeded PIPE_HEAD_BYTES."""
        if self._seekable:
            yield self._file
            self.seek(self._position)
        else:
            yield io.BytesIO(self._head) if self.size == len(self._head) else None

    def restart_at(self, offset: int) -> None:
        """Treat `offset` as the start of the file from now on."""
        self._origin += offset
        self.size -= offset
        self.bytes_without_packet = 0
        self.exceeded_search_limit = False
        self.seek(0)

    def raise_failure(self) -> None:
        """Raise the exception that `read` withheld from PyAV, if any."""
        if self._failure:
            raise self._failure

    def _read_until_stop(self, count: int) -> bytes:
        if self._seekable:
            return self._read(count)
        if self._stop:
            offset, predicate = self._stop
            if self._position < offset:
                count = min(count, offset - self._position)
            elif self._position == offset and predicate():
                return b""
        return self._get_retained(self._position, count) or self._receive(count)

    def _get_retained(self, offset: int, count: int) -> bytes:
        tail_offset = offset - self.size + len(self._tail)
        if tail_offset >= 0:
            return bytes(self._tail[tail_offset : tail_offset + count])
        return bytes(self._head[offset : offset + count])

    def _receive(self, count: int) -> bytes:
        data = self._read(count)
        self._head += data[: PIPE_HEAD_BYTES - len(self._head)]
        self._tail += data
        del self._tail[:-PIPE_TAIL_BYTES]
        self.size += len(data)
        return data


@contextmanager
def open_media(source: FileSource, allow_urls: bool) -> Iterator[MediaBytes]:
    """Open a path, URL, bytes or binary file object. A file object is left open.

    Raises:
        AudioError: `source` cannot be read.
    """
    with ExitStack() as resources, translate_os_errors():
        if isinstance(source, str | os.PathLike):
            file = resources.enter_context(open_file(source, allow_urls))
        elif isinstance(source, bytes | bytearray | memoryview):
            file = io.BytesIO(source)
        elif isinstance(source, io.TextIOBase):
            raise AudioError("the file is open in text mode: open it with 'rb', or use sys.stdin.buffer")
        elif getattr(source, "closed", False):
            raise AudioError("the file is closed")
        else:
            file = source
        media = MediaBytes(file)
        if not media.seekable() and _needs_random_access(media):
            media = _copy_pipe(media, resources.enter_context(NamedSpool(media.file_name)))
        yield media


@contextmanager
def translate_os_errors() -> Iterator[None]:
    """Convert an OSError to an AudioError. `str(error)` can contain an absolute path, so it is not used."""
    try:
        yield
    except OSError as error:
        cause = error.strerror.lower() if error.strerror else type(error).__name__
        raise AudioError(f"can't read the file: {cause}") from error


def open_file(source: str | os.PathLike, allow_urls: bool) -> IO[bytes]:
    """Open a path, or download a URL, and return a binary file that the caller closes."""
    if not (isinstance(source, str) and is_url(source)):
        return _open_path(os.fsdecode(source))
    if not allow_urls:
        raise AudioError("URLs are not accepted here")
    file = NamedSpool(get_file_name(source))
    try:
        download(source, file)
    except BaseException:
        file.close()
        raise
    return file


def is_url(path: str) -> bool:
    """Return whether `path` is an HTTP or HTTPS URL."""
    return path.lower().startswith(("http://", "https://"))


def get_file_name(path: str) -> str:
    """Return the last component of a URL or a POSIX or Windows path, without directories, credentials or query."""
    if is_url(path):
        path = re.sub(r"^\w+://[^/?#]*|[?#].*", "", path, flags=re.DOTALL)
    return re.split(r"[/\\]", path)[-1] or "recording"


def _open_path(name: str) -> io.BufferedReader:
    if "\0" in name:
        raise AudioError("a file name can't contain a null character")
    path = Path(name)
    if re.match(r"\w+://", name) and not path.exists():
        raise AudioError("only http and https URLs are accepted")
    mode = path.stat().st_mode
    if not (stat.S_ISREG(mode) or stat.S_ISFIFO(mode)):
        raise AudioError(f"this is {'a directory' if stat.S_ISDIR(mode) else 'a device'}, not an audio file")
    return path.open("rb")


def _needs_random_access(pipe: MediaBytes) -> bool:
    """CAF, and MP4 unless `moov` is its second box, can have the index after the audio."""
    start = pipe.peek(0, 8)
    if start[4:] == b"ftyp":
        return pipe.peek(int.from_bytes(start[:4]) + 4, 4) != b"moov"
    return start.startswith(b"caff")


def _copy_pipe(pipe: MediaBytes, file: IO[bytes]) -> MediaBytes:
    while data := pipe.read(2**20):
        require_size(pipe.size)
        file.write(data)
        pipe.bytes_without_packet = 0
    pipe.raise_failure()
    return MediaBytes(file)
