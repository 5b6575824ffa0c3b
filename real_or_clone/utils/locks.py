"""File locks between processes. The operating system releases the locks of a process that dies."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from filelock import FileLock


WORK_DIRECTORY = ".build"


@contextmanager
def lock_directory(directory: Path, work_name: str, output_patterns: Iterable[str] = ()) -> Iterator[Path]:
    """Take exclusive ownership of an output directory that a command may resume in or rewrite.

    The work directory `directory / work_name` marks the outputs as the command's own, and holds its lock and caches.
    In a distributed run, only the main process takes the lock.

    Args:
        directory: The output directory. It is created if necessary.
        work_name: The name of the work directory.
        output_patterns: Glob patterns of the files that the command overwrites.

    Yields:
        The work directory.

    Raises:
        FileExistsError: If a file matches `output_patterns` and there is no work directory, or if another process
            holds the lock.
    """
    work_directory = directory / work_name
    if not work_directory.is_dir():
        matches = [path for pattern in output_patterns for path in directory.glob(pattern) if path != work_directory]
        if matches:
            raise FileExistsError(f"{min(matches)} exists and would be overwritten; choose another --output")
    work_directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = _create_lock(work_directory / "lock").acquire(blocking=False)
    except TimeoutError as error:
        raise FileExistsError(f"another run is writing to {directory}; wait, or choose another --output") from error
    with lock:
        yield work_directory


def get_work_path(data_directory: Path, *parts: str) -> Path:
    """Return a path in the work directory of a dataset build, creating its parent."""
    path = data_directory.joinpath(WORK_DIRECTORY, *parts)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def lock_task(data_directory: Path, task: str) -> FileLock:
    """Return the lock of one task of a dataset build."""
    return _create_lock(get_work_path(data_directory, "claims", task))


def lock_each_task(data_directory: Path, tasks: Iterable[str]) -> Iterator[str]:
    """Yield every task while holding its lock: unlocked tasks first, then the others as they are released.

    Builds that share `data_directory` split their work this way. The caller checks whether a task is already done.
    """
    contended_tasks = []
    for task in tasks:
        try:
            lock = lock_task(data_directory, task).acquire(blocking=False)
        except TimeoutError:
            contended_tasks.append(task)
            continue
        with lock:
            yield task
    for task in contended_tasks:
        with lock_task(data_directory, task):
            yield task


def _create_lock(path: Path) -> FileLock:
    from filelock import FileLock  # It imports asyncio, which would slow the start of every `check`.

    return FileLock(path)
