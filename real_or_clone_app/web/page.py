"""The page's static files, and the routes and events that its scripts use. They are not part of the public API."""

import asyncio
import base64
import json
import mimetypes
import tempfile
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import IO, Annotated, Any, cast
from urllib.parse import unquote

from fastapi import APIRouter, Depends, FastAPI, params
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, JSONResponse, Response, StreamingResponse
from starlette.staticfiles import StaticFiles

from audio_airealnet import AudioError
from real_or_clone import EXAMPLE_PATH
from real_or_clone.inbox.archives import ArchiveLimits
from real_or_clone.inbox.listing import Entry, Inbox
from real_or_clone.inbox.results_file import format_csv
from real_or_clone.reporting.finding import STYLE_FILE, render_finding, render_summary
from real_or_clone.reporting.pages import render_page
from real_or_clone.reporting.words import compute_suspicion_rank
from real_or_clone_app.web import limits
from real_or_clone_app.web.playback import Playback, write_mp3
from real_or_clone_app.web.scheduler import RequestCancelledError
from real_or_clone_app.web.uploads import CheckJob, NamedFile, UploadManager

PROGRESS_INTERVAL_S = 0.5
UNBUFFERED_HEADERS = {"X-Accel-Buffering": "no"}  # Otherwise nginx buffers the progress events.

PLAYBACK_CHUNK_BYTES = 2**18
ARCHIVE_LIMIT_MESSAGE = (
    "the page has checked as much of one export as it can hold. "
    "Run “real-or-clone check” on your own computer for the whole of it"
)

type Event = dict[str, Any]


def add_page_routes(app: FastAPI, uploads: UploadManager, authentication: Sequence[params.Depends]) -> None:
    """Add the page to `app`. The routes that take data depend on `authentication`."""

    async def open_job(request: Request) -> AsyncIterator[CheckJob]:
        async with uploads.open_job(request) as job:
            yield job

    async def check_upload(
        job: Annotated[CheckJob, Depends(open_job)], in_directory: bool = False, return_voice: bool = False
    ) -> StreamingResponse:
        for file in (job.file, *job.reference_files):
            file.name = unquote(file.name)
        source = EventSource(job, in_directory=in_directory, return_voice=return_voice)
        return StreamingResponse(
            _stream_events(job, source), media_type="application/x-ndjson", headers=UNBUFFERED_HEADERS
        )

    async def group_voices(job: Annotated[CheckJob, Depends(open_job)]) -> Response:
        return JSONResponse(await job.submit(lambda: _apply_to_json(job.detector.group_voices, job)))

    async def create_table(job: Annotated[CheckJob, Depends(open_job)]) -> Response:
        table = await job.submit(lambda: _apply_to_json(format_csv, job))
        # Without a byte order mark, Excel does not decode the file as UTF-8.
        return Response(table.encode("utf-8-sig", "backslashreplace"), media_type="text/csv")

    page = render_page(
        __package__,
        "index.html",
        limits=limits,
        requires_api_key=bool(authentication),
        supports_voices=uploads.detector.has_voices,
    )
    router = APIRouter(include_in_schema=False)
    router.add_api_route("/", lambda: HTMLResponse(page), methods=["GET", "HEAD"])
    router.add_api_route("/finding.css", lambda: FileResponse(STYLE_FILE))
    router.add_api_route("/example.opus", lambda: FileResponse(EXAMPLE_PATH))
    router.add_api_route("/page/check", check_upload, methods=["POST"], dependencies=authentication)
    router.add_api_route("/page/group", group_voices, methods=["POST"], dependencies=authentication)
    router.add_api_route("/page/table", create_table, methods=["POST"], dependencies=authentication)
    app.include_router(router)
    # The Windows registry may map .js to text/plain, which browsers do not execute.
    mimetypes.add_type("text/javascript", ".js")
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))


async def _stream_events(job: CheckJob, source: EventSource) -> AsyncIterator[str]:
    """Each event is produced only after the previous one was sent, so nothing is buffered for a slow client."""
    events = job.resources.enter_context(closing(source.iter_events()))
    with suppress(RequestCancelledError):
        while True:
            next_event = job.submit(lambda: next(events, None))
            try:
                while not (await asyncio.wait([next_event], timeout=PROGRESS_INTERVAL_S))[0]:
                    yield json.dumps(source.get_progress()) + "\n"
            finally:
                next_event.cancel()
            if (event := next_event.result()) is None:
                return
            yield json.dumps(event) + "\n"


def _apply_to_json[T](function: Callable[[Any], T], job: CheckJob) -> T:
    """Call `function` with the upload, which is JSON data that the page kept from earlier responses."""
    content = job.file.read(limits.MAX_JSON_MB * 10**6)
    if job.file.read(1):
        raise HTTPException(413, f"the list is too long: the limit is {limits.MAX_JSON_MB} MB of results")
    try:
        with job.task.acquire_slot():
            return function(json.loads(content))
    except RequestCancelledError as error:
        raise HTTPException(408, "the client disconnected") from error
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise HTTPException(400, "the results are not from this server: check the recordings again") from error


class EventSource:
    """Checks an upload with the listing rules of `check`. `in_directory` skips it silently if it is not audio."""

    def __init__(self, job: CheckJob, *, in_directory: bool, return_voice: bool) -> None:
        self._job = job
        self._in_directory = in_directory
        self._return_voice = return_voice and job.detector.has_voices
        self._entry_count = 1
        self._done_count = 0
        self._playback_s = 0.0

    def get_progress(self) -> Event:
        """Return a `progress` event. Any thread may call this."""
        return {
            "type": "progress",
            "is_waiting": self._job.task.is_waiting,
            "decoded_s": self._job.decoded_s,
            "done_count": self._done_count,
            "entry_count": self._entry_count,
            "fraction": (self._done_count + self._job.fraction_read) / self._entry_count,
        }

    def iter_events(self) -> Generator[Event]:
        """Yield `playback` chunks and a `result`, or a `failure`, for each recording, and then `end` or `error`."""
        try:
            yield from self._iter_upload_events()
        except AudioError as error:
            yield {"type": "error", "error": str(error)}

    def _iter_upload_events(self) -> Iterator[Event]:
        job = self._job
        archive_limits = ArchiveLimits(limits.MAX_ARCHIVE_MEMBERS, limits.MAX_UNPACKED_MIB * 2**20)
        with job.task.acquire_slot():
            job.load_references()
            inbox = Inbox.from_file(
                cast("IO[bytes]", job.file), job.file.name, in_directory=self._in_directory, limits=archive_limits
            )
        with inbox:
            self._entry_count = max(1, len(inbox.entries))
            for entry in inbox.entries:
                if self._done_count >= limits.MAX_ARCHIVE_RECORDINGS or self._playback_s > limits.MAX_ARCHIVE_S:
                    raise AudioError(ARCHIVE_LIMIT_MESSAGE)
                job.decoded_s = 0.0
                job.fraction_read = 0.0
                yield self.get_progress()
                try:
                    yield from self._iter_recording_events(inbox, entry)
                except AudioError as error:
                    job.metrics.record_error()
                    if entry.path == job.file.name:
                        raise
                    yield {"type": "failure", "path": entry.path, "error": str(error)}
                self._done_count += 1
        yield {"type": "end", "skipped_count": len(inbox.not_audio) + len(inbox.hidden)}

    def _iter_recording_events(self, inbox: Inbox, entry: Entry) -> Iterator[Event]:
        job = self._job
        mp3_files: dict[int, IO[bytes]] = {}
        with ExitStack() as temporary_files:
            # Nothing is yielded while the slot is held, since a slow client would then block the others.
            with job.task.acquire_slot(), inbox.open(entry) as file, closing(Playback()) as playback:
                report = job.build_report(NamedFile(file, entry.path), playback, return_voice=self._return_voice)
                for track, buffer in playback.buffers.items():
                    mp3_files[track or 0] = temporary_files.enter_context(tempfile.TemporaryFile())
                    write_mp3(mp3_files[track or 0], buffer.read_blocks(), job.task.yield_slot)
                    self._playback_s += buffer.duration_s
                envelope = playback.compute_envelope(report["seconds"])
                speaker_samples = playback.encode_speaker_samples(report["speakers"], job.task.yield_slot)
            for track, mp3_file in sorted(mp3_files.items()):
                mp3_file.seek(0)
                while chunk := mp3_file.read(PLAYBACK_CHUNK_BYTES):
                    yield {"type": "playback", "track": track, "base64": base64.b64encode(chunk).decode()}
        voice = report.pop("voice", None)  # It stays out of the JSON that the user downloads.
        reference_names = report.get("references", ())
        yield {
            "type": "result",
            "report": report,
            "rank": compute_suspicion_rank(report),
            "summary_html": render_summary(report),
            "finding_html": render_finding(report, reference_names=reference_names, envelope=envelope, playable=True),
            "case_report_html": job.render_case_report(report),
            "playable_case_report_html": (
                job.render_case_report(report, speaker_samples=speaker_samples) if speaker_samples else None
            ),
            **({"voice": voice} if voice else {}),
        }
