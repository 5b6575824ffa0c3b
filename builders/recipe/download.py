"""Downloads whatever a data directory lacks of the recipe's sources, from pinned revisions on the Hub."""

import posixpath
import shutil
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import IO, Any

from huggingface_hub import HfApi, HfFileSystem, RepoFile, RepoFolder, hf_hub_url, hf_raise_for_status
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers, http_backoff, httpx, tqdm
from rich import filesize
from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential

from builders.recipe.lock_file import Lock
from builders.recipe.sources import Source, compute_clip_key, detect_corruption
from real_or_clone.utils.locks import WORK_DIRECTORY, get_work_path
from real_or_clone.utils.logging import logger

# Covers the extracted files, one archive beside its contents, and the voice notes.
DISK_BYTES_PER_DOWNLOADED_BYTE = 2.5
MAX_MISSING_FRACTION_OFFLINE = 0.01
UPSTREAM_CORRUPTION_DIRECTORY = "damaged_at_source"
LISTING_THREAD_COUNT = 8
MIN_PROGRESS_BAR_BYTES = 20_000_000
NETWORK_ERRORS = (httpx.TransportError, OfflineModeIsEnabled)

# The Hub's library retries a download after a rate limit or a broken connection, but not after a 5xx.
retry_on_server_error = retry(
    retry=retry_if_exception(lambda error: isinstance(error, HfHubHTTPError) and error.response.is_server_error),
    stop=stop_after_attempt(6),
    wait=wait_exponential(),
    reraise=True,
)


class _LargeFileProgressBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if (kwargs.get("total") or 0) < MIN_PROGRESS_BAR_BYTES:
            kwargs["disable"] = True
        super().__init__(*args, **kwargs)


class HubRepo:
    """A client that pins `revision` (by default the newest) and checks read access when it is created."""

    def __init__(self, repo_id: str, revision: str | None = None, repo_type: str = "dataset") -> None:
        self.repo_id = repo_id
        self.repo_type = repo_type
        self._api = HfApi()
        self._listings: dict[str, dict[str, RepoFile | RepoFolder]] = {}
        info = self._get_api(f"revision/{revision or 'main'}?expand=sha&expand=gated").json()
        self.revision: str = info["sha"]
        if info.get("gated"):
            try:
                self._get_api("auth-check")
            except GatedRepoError as error:
                raise PermissionError(
                    f"{repo_id} is gated, and no token that may read it was found. Accept its terms at "
                    f"https://huggingface.co/{repo_type}s/{repo_id}, then run `hf auth login` or set "
                    "HF_TOKEN. The `tiny` config needs no token."
                ) from error

    def _get_api(self, route: str) -> httpx.Response:
        # HfApi's own methods for these routes do not retry after a rate limit.
        url = f"{self._api.endpoint}/api/{self.repo_type}s/{self.repo_id}/{route}"
        response = http_backoff("GET", url, headers=build_hf_headers(), retry_on_exceptions=(), timeout=30)
        hf_raise_for_status(response)
        return response

    def _list_directory(self, directory: str) -> dict[str, RepoFile | RepoFolder]:
        if directory not in self._listings:
            tree = self._api.list_repo_tree(self.repo_id, directory, revision=self.revision, repo_type=self.repo_type)
            self._listings[directory] = {entry.path: entry for entry in tree}
        return self._listings[directory]

    def list_directories(self, parent: str) -> list[str]:
        """Return the subdirectories of `parent`, in the Hub's order."""
        return [path for path, entry in self._list_directory(parent).items() if isinstance(entry, RepoFolder)]

    def list_files(self, directories: Iterable[str]) -> list[list[str]]:
        with ThreadPoolExecutor(LISTING_THREAD_COUNT) as pool:
            return [
                [path for path, entry in listing.items() if isinstance(entry, RepoFile)]
                for listing in pool.map(self._list_directory, directories)
            ]

    def _get_size(self, path: str) -> int:
        entry = self._list_directory(posixpath.dirname(path)).get(path)
        if not isinstance(entry, RepoFile):
            raise FileNotFoundError(f"{self.repo_id} has no {path} at revision {self.revision}")
        return entry.size

    def get_total_size(self, paths: Sequence[str]) -> int:
        self.list_files(set(map(posixpath.dirname, paths)))  # Fills the listing cache concurrently.
        return sum(map(self._get_size, paths))

    @retry_on_server_error
    def download_file(self, path: str, directory: Path) -> Path:
        """Download a file, resuming from any partial copy in `directory`.

        `hf_hub_download` resumes only within one call: the next one would start an 8 GB archive again.
        """
        size = self._get_size(path)
        local_path = directory / self.revision / path
        url = hf_hub_url(self.repo_id, path, repo_type=self.repo_type, revision=self.revision)
        local_path.parent.mkdir(parents=True, exist_ok=True)
        with local_path.open("ab") as file:
            http_get(
                url,
                file,
                resume_size=file.tell(),
                expected_size=size,
                headers=build_hf_headers(),
                displayed_filename=path,
                tqdm_class=_LargeFileProgressBar,
            )
        return local_path

    def open_file(self, path: str) -> IO[bytes]:
        """Open a dataset's file remotely, so that only the parts that are read get downloaded."""
        file_system = HfFileSystem(endpoint=self._api.endpoint, skip_instance_cache=True)
        return file_system.open(f"datasets/{self.repo_id}@{self.revision}/{path}")


def download_missing(data_directory: Path, sources: Sequence[Source], lock: Lock) -> list[str]:
    """Complete every source. Access and disk space are checked for all before the first download starts.

    Returns:
        A note for each source that is used without some of its remote files.
    """
    incomplete = [source for source in sources if _list_incomplete_files(data_directory, source)]
    if incomplete:
        _download_sources(data_directory, incomplete, lock)
    for source in sources:
        shutil.rmtree(source.get_staging_directory(data_directory), ignore_errors=True)
    return [
        f"{source.name} is used without {', '.join(missing)}, which is neither in the data directory nor downloadable."
        for source in incomplete
        if (missing := [path for path, clips in source.list_clips(data_directory).items() if clips is None])
    ]


def _download_sources(data_directory: Path, sources: Sequence[Source], lock: Lock) -> None:
    repos = {}
    for source in sources:
        try:
            repos[source] = HubRepo(source.repo_id, lock.revisions.get(source.repo_id))
        except (*NETWORK_ERRORS, OSError) as error:
            cause = " ".join(str(error).split())
            if _is_usable_offline(data_directory, source, lock):
                logger.warning(f"{source.name}: missing or corrupt clips can't be downloaded and are skipped: {cause}")
            elif isinstance(error, PermissionError):
                raise
            else:
                raise ConnectionError(
                    f"{source.name} is not complete in {data_directory}, and can't be downloaded: {cause}"
                ) from error
    if not repos:
        return
    lock.revisions.update({repo.repo_id: repo.revision for repo in repos.values()})
    lock.save(data_directory)
    try:
        for source, repo in repos.items():
            source.select_files(data_directory, repo, lock)
        pending = {source: _list_incomplete_files(data_directory, source) for source in repos}
        _check_disk_space(data_directory, repos, pending)
        for source, repo in repos.items():
            with ThreadPoolExecutor(source.download_thread_count) as pool:
                # Single-threaded downloads stay in the main thread, where Ctrl-C can interrupt them.
                map_function = pool.map if source.download_thread_count > 1 else map
                results = map_function(partial(source.fetch_file, data_directory, repo), pending[source])
                list(tqdm(results, desc=source.name, total=len(pending[source]), unit="file", disable=None))
            _record_upstream_corruption(data_directory, source)
    except NETWORK_ERRORS as error:
        raise ConnectionError(f"the download was interrupted ({error}); build again to resume it") from error


def _check_disk_space(data_directory: Path, repos: dict[Source, HubRepo], pending: dict[Source, list[str]]) -> None:
    """Log the size of the download, or raise `OSError` if the built dataset would not fit."""
    sizes = {
        source.name: repo.get_total_size(pending[source]) for source, repo in repos.items() if not source.clips_per_file
    }
    if not sizes:
        return
    required_bytes = round(sum(sizes.values()) * DISK_BYTES_PER_DOWNLOADED_BYTE)
    free_bytes = shutil.disk_usage(data_directory).free
    staged_paths = (path for source in repos for path in source.get_staging_directory(data_directory).rglob("*"))
    staged_bytes = sum(path.stat().st_size for path in staged_paths if path.is_file())
    details = ", ".join(f"{name} {filesize.decimal(size)}" for name, size in sizes.items())
    summary = (
        f"{filesize.decimal(sum(sizes.values()))} to download ({details}), "
        f"about {filesize.decimal(required_bytes)} once built"
    )
    if required_bytes > free_bytes + staged_bytes:
        raise OSError(
            f"{summary}, but {data_directory} has only {filesize.decimal(free_bytes)} free. "
            "Set DATA_DIR to a larger disk."
        )
    resumed = f"; {filesize.decimal(staged_bytes)} were downloaded by an earlier build" if staged_bytes else ""
    logger.info(f"{summary}, into {data_directory}{resumed}")


def _find_corrupt_clips(data_directory: Path, clips: list[str]) -> list[str]:
    markers = data_directory / WORK_DIRECTORY / UPSTREAM_CORRUPTION_DIRECTORY
    return [
        clip
        for clip in clips
        if detect_corruption(data_directory / clip) and not (markers / compute_clip_key(clip)).exists()
    ]


def _list_incomplete_files(data_directory: Path, source: Source) -> list[str]:
    return [
        remote_path
        for remote_path, clips in source.list_clips(data_directory).items()
        if clips is None or _find_corrupt_clips(data_directory, clips)
    ]


def _record_upstream_corruption(data_directory: Path, source: Source) -> None:
    """Mark the clips that are still corrupt after a download, so that later builds do not fetch them again."""
    for clips in source.list_clips(data_directory).values():
        for clip in _find_corrupt_clips(data_directory, clips or []):
            get_work_path(data_directory, UPSTREAM_CORRUPTION_DIRECTORY, compute_clip_key(clip)).touch()


def _is_usable_offline(data_directory: Path, source: Source, lock: Lock) -> bool:
    """The authors' scripts may fetch only some splits or languages, but a download of ours must be complete."""
    clip_lists = source.list_clips(data_directory).values()
    clips = [clip for clip_list in clip_lists for clip in clip_list or []]
    missing_count = sum(not (data_directory / clip).exists() for clip in clips)
    if None in clip_lists and (not clips or source.repo_id in lock.revisions):
        return False
    return missing_count <= MAX_MISSING_FRACTION_OFFLINE * len(clips)
