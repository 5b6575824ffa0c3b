"""Receives each upload within the server's limits, checks it on a thread of its own, and then deletes it."""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from typing import IO, Any

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message

from airealnet.references import References
from airealnet.scoring import DecisionPolicy
from audio_airealnet import SAMPLE_RATE_HZ, AudioError, TrackBlock
from audio_airealnet.limits import require_length
from audio_airealnet.reading import get_file_name
from real_or_clone.inbox.results_file import Row
from real_or_clone.models import Detector
from real_or_clone.records import FORMAT_VERSION
from real_or_clone.reporting.case_report import render_case_report
from real_or_clone_app.web import limits
from real_or_clone_app.web.monitoring import ServerMetrics
from real_or_clone_app.web.playback import Playback
from real_or_clone_app.web.scheduler import ScheduledTask, Scheduler

FORM_OVERHEAD_BYTES = 10_000
MAX_TEXT_FIELD_COUNT = 8


class NamedFile:
    """A file with the name that the client sent, whose extension is all that identifies a headerless format."""

    def __init__(self, file: IO[bytes] | NamedFile, name: str) -> None:
        self._file = file
        self.name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._file, attribute)


class CheckJob:
    """One request's files and worker thread. `decoded_s` and `fraction_read` are the current recording's progress."""

    def __init__(
        self,
        detector: Detector,
        task: ScheduledTask,
        metrics: ServerMetrics,
        upload: UploadFile,
        references: Sequence[UploadFile],
    ) -> None:
        self.detector = detector
        self.task = task
        self.metrics = metrics
        self.resources = ExitStack()
        self.file, *self.reference_files = (
            NamedFile(self.resources.enter_context(part.file), part.filename or "") for part in (upload, *references)
        )
        self.decoded_s = 0.0
        self.fraction_read = 0.0
        self._references: References | None = None
        self._executor = ThreadPoolExecutor(1, "check")

    def submit[T](self, function: Callable[[], T]) -> asyncio.Future[T]:
        """Run `function` on the job's thread."""
        return asyncio.wrap_future(self._executor.submit(function))

    async def close(self) -> None:
        """Cancel the work, and close the files once the thread has stopped using them, even if this is cancelled."""
        self.task.cancel()
        closing = self.submit(self.resources.close)
        self._executor.shutdown(wait=False)
        await asyncio.shield(closing)

    def load_references(self) -> None:
        """Prepare the reference recordings, if any, for `build_report`. The caller holds the task's slot.

        Raises:
            AudioError: If a reference is unreadable or too long, or the detector can't compare voices.
            RequestCancelledError: If the client has disconnected.
        """
        if not self.reference_files:
            return
        if not self.detector.has_voices:
            raise AudioError("this detector has no voice projection, so it can't use reference recordings")
        self._references = self.detector.load_references(
            [NamedFile(file, get_file_name(file.name)) for file in self.reference_files],
            allow_urls=False,
            max_seconds=limits.MAX_REFERENCE_S,
            on_block=lambda block: self.task.yield_slot(len(block.positions) / SAMPLE_RATE_HZ),
        )

    def build_report(
        self,
        file: NamedFile,
        playback: Playback | None = None,
        *,
        aggregate: str | None = None,
        threshold: float | None = None,
        max_seconds: float = limits.MAX_SECONDS,
        **check_options: Any,
    ) -> Row:
        """Check one recording. The caller holds the task's slot.

        Args:
            file: The upload or a member of it.
            playback: Receives the decoded audio.
            aggregate: As in `Detector.check`.
            threshold: As in `Detector.check`.
            max_seconds: The maximum duration.
            **check_options: Further options of `Detector.check`.

        Returns:
            The result's JSON data, with the file's name and hash and the detector's settings.

        Raises:
            AudioError: If the recording is unreadable or too long.
            RequestCancelledError: If the client has disconnected.
        """
        size_bytes = file.seek(0, os.SEEK_END)

        def handle_block(block: TrackBlock) -> None:
            if len(block.positions):
                self.decoded_s = max(self.decoded_s, (int(block.positions[-1]) + 1) / SAMPLE_RATE_HZ)
            self.fraction_read = file.tell() / size_bytes
            if playback:
                require_length(self.decoded_s, max_seconds)  # Playback fills timestamp gaps, so they count too.
                playback.write(block)
            self.task.yield_slot(len(block.positions) / SAMPLE_RATE_HZ)

        file.seek(0)
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        result = self.detector.check(
            file,
            aggregate=aggregate,
            threshold=threshold,
            references=self._references,
            allow_urls=False,
            max_seconds=max_seconds,
            on_block=handle_block,
            use_all_cores=self.task.is_only_task,
            **check_options,
        )
        self.metrics.record_result(result)
        policy = DecisionPolicy.from_config(self.detector.config, aggregate, threshold)
        return {
            "format_version": FORMAT_VERSION,
            "path": file.name,
            "sha256": sha256,
            **result.to_dict(),
            **({"references": [file.name for file in self.reference_files]} if self.reference_files else {}),
            "detector": {
                "fingerprint": self.detector.fingerprint,
                "aggregate": policy.aggregate,
                "real_below": policy.real_below,
                "clone_above": policy.clone_above,
            },
        }

    def render_case_report(self, report: Row, **options: Any) -> str:
        """Render the case report for the output of `build_report`, with `render_case_report`'s further `options`."""
        return render_case_report(
            report,
            file_name=report["path"],
            sha256=report["sha256"],
            detector=self.detector,
            reference_names=report.get("references", ()),
            **options,
        )


class UploadManager:
    """The state that the requests to one application share."""

    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self.metrics = ServerMetrics(lambda: self.request_count)
        self._scheduler = Scheduler(limits.MAX_CONCURRENCY)
        self._received_bytes: dict[int, int] = {}  # By the id of each request in progress.

    @property
    def request_count(self) -> int:
        return len(self._received_bytes)

    @asynccontextmanager
    async def open_job(self, request: Request) -> AsyncIterator[CheckJob]:
        """Receive the request's form, and yield a job that is cancelled as soon as the client disconnects.

        Raises:
            HTTPException: If the form is invalid, or a limit is exceeded.
        """
        if self.request_count >= limits.MAX_REQUESTS:
            raise _build_busy_error()
        self._received_bytes[id(request)] = 0
        try:
            upload, references = await self._receive_form(request)
            job = CheckJob(self.detector, ScheduledTask(self._scheduler), self.metrics, upload, references)
            disconnect_watcher = asyncio.create_task(_cancel_on_disconnect(request, job))
            try:
                yield job
            finally:
                disconnect_watcher.cancel()
                await job.close()
        finally:
            del self._received_bytes[id(request)]

    async def _receive_form(self, request: Request) -> tuple[UploadFile, list[UploadFile]]:
        """Each file is in memory or in an unnamed temporary file, so closing it deletes it."""

        async def receive_within_limits() -> Message:
            message = await asyncio.wait_for(request.receive(), limits.UPLOAD_IDLE_TIMEOUT_S)
            self._received_bytes[id(request)] += len(message.get("body", b""))
            _require_size(self._received_bytes[id(request)])
            if sum(self._received_bytes.values()) > limits.MAX_TOTAL_UPLOAD_MB * 10**6:
                raise _build_busy_error()
            return message

        _require_size(int(request.headers.get("Content-Length", 0)))
        try:
            async with asyncio.timeout(limits.UPLOAD_TIMEOUT_S):
                form = await Request(request.scope, receive_within_limits).form(
                    max_files=1 + limits.MAX_REFERENCE_COUNT, max_fields=MAX_TEXT_FIELD_COUNT
                )
        except (TimeoutError, ClientDisconnect) as error:
            raise HTTPException(408, "the upload stalled, or took too long") from error
        except OSError as error:
            raise HTTPException(507, "the server has no disk space for the upload") from error
        uploads, references = (
            [part for part in form.getlist(field) if isinstance(part, UploadFile)] for field in ("file", "reference")
        )
        if len(uploads) == 1 and len(form.multi_items()) == 1 + len(references):
            return uploads[0], references
        await form.close()
        raise HTTPException(
            400,
            "send one recording as the form field 'file', any known recordings as 'reference', and options in the URL",
        )


async def _cancel_on_disconnect(request: Request, job: CheckJob) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    job.task.cancel()


def _require_size(size_bytes: int) -> None:
    if size_bytes > limits.MAX_UPLOAD_MB * 10**6 + FORM_OVERHEAD_BYTES:
        raise HTTPException(413, f"the file is too large: the limit is {limits.MAX_UPLOAD_MB:,} MB")


def _build_busy_error() -> HTTPException:
    return HTTPException(503, "the server is busy: try again shortly", {"Retry-After": "10"})
