"""The HTTP API for programs: `/api/check`, `/api/report`, `/health` and `/metrics`."""

import base64
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from fastapi import APIRouter, FastAPI, Query
from fastapi.exceptions import RequestValidationError
from fastapi.params import Depends
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response

from airealnet.result import Result
from audio_airealnet import AudioError
from real_or_clone_app.web import limits
from real_or_clone_app.web.playback import SPEAKER_SAMPLE_S, Playback, encode_wav
from real_or_clone_app.web.scheduler import RequestCancelledError
from real_or_clone_app.web.uploads import CheckJob, UploadManager


class DecisionOptions(BaseModel, extra="forbid"):
    threshold: float | None = Field(None, ge=0, le=1, description="One threshold on p_clone in place of the two.")
    aggregate: Literal["mean", "max", "fusion"] | None = Field(None, description="How chunks become one score.")
    prior: float | None = Field(
        None, gt=0, lt=1, description="The expected fraction of clones, for p_clone_given_prior."
    )


class CheckOptions(DecisionOptions):
    playback: bool = Field(
        False, description=f"Also return the audio as a WAV, for a recording of up to {limits.MAX_WAV_PLAYBACK_S} s."
    )


class ReportOptions(DecisionOptions):
    playback: bool = Field(
        False, description=f"Embed up to {SPEAKER_SAMPLE_S} s of each speaker's audio, if there are several speakers."
    )


@dataclass(frozen=True, kw_only=True)
class Report(Result):
    """The result, with the file and the detector that it came from."""

    format_version: int
    path: str
    sha256: str
    detector: dict[str, str | float]
    references: list[str] = field(default_factory=list)
    playback_wav_base64: str | None = None


class ErrorResponse(BaseModel):
    error: str


class Health(BaseModel):
    status: Literal["ok"]
    fingerprint: str
    requests: int = Field(description="Checks that are uploading, waiting or being scored.")


ERROR_DESCRIPTIONS = {
    400: "An option is unknown or out of range, or the form is not one `file` and any `reference` files.",
    401: "The server has an API key, and the request's bearer token is missing or different.",
    408: "The upload stalled, or took too long.",
    413: f"The upload is over {limits.MAX_UPLOAD_MB:,} MB.",
    422: f"The file or a reference is not usable audio, or the file is over {limits.MAX_HOURS} hours long.",
    503: "The server is busy. Try again after `Retry-After` seconds.",
    507: "The server has no disk space for the upload.",
}
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"description": description, "content": {"application/json": {"schema": ErrorResponse.model_json_schema()}}}
    for status, description in ERROR_DESCRIPTIONS.items()
}
FILE_SCHEMA = {"type": "string", "format": "binary"}
FORM_SCHEMA = {
    "type": "object",
    "required": ["file"],
    "properties": {
        "file": FILE_SCHEMA,
        "reference": {"type": "array", "items": FILE_SCHEMA, "maxItems": limits.MAX_REFERENCE_COUNT},
    },
}
# FastAPI reads a declared form completely before any of our limits can apply, so the form is only documented.
FORM_OPENAPI = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": FORM_SCHEMA}}}}


def add_api_routes(app: FastAPI, uploads: UploadManager, authentication: Sequence[Depends]) -> None:
    """Add the API to `app`. Every route except `/health` depends on `authentication`."""
    router = APIRouter(dependencies=authentication)

    async def run_job(request: Request, build_response: Callable[[CheckJob], Response]) -> Response:
        def run_in_slot(job: CheckJob) -> Response:
            with job.task.acquire_slot():
                job.load_references()
                return build_response(job)

        if len(request.query_params.multi_items()) > len(request.query_params):
            raise HTTPException(400, "an option is given twice")
        async with uploads.open_job(request) as job:
            try:
                return await job.submit(lambda: run_in_slot(job))
            except AudioError as error:
                job.metrics.record_error()
                return JSONResponse({"path": job.file.name, "error": str(error)}, 422)
            except RequestCancelledError:
                return Response(status_code=408)

    @app.get("/health")
    async def get_health() -> Health:
        """Responds once the detector is loaded, however busy the server is."""
        return Health(status="ok", fingerprint=uploads.detector.fingerprint, requests=uploads.request_count)

    @router.post("/api/check", response_model=Report, responses=ERROR_RESPONSES, openapi_extra=FORM_OPENAPI)
    async def check_recording(request: Request, options: Annotated[CheckOptions, Query()]) -> Response:
        """Tell whether one recording is a human voice or an AI clone, and whether it sounds like the references."""
        return await run_job(request, lambda job: _build_check_response(job, options))

    @router.post("/api/report", response_class=HTMLResponse, responses=ERROR_RESPONSES, openapi_extra=FORM_OPENAPI)
    async def create_case_report(request: Request, options: Annotated[ReportOptions, Query()]) -> Response:
        """Check one recording, and return its case report as a self-contained HTML file."""
        return await run_job(request, lambda job: _build_report_response(job, options))

    @router.get("/metrics", response_class=PlainTextResponse)
    async def get_metrics() -> Response:
        """Counts and latencies in Prometheus' text format."""
        return Response(generate_latest(uploads.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app.include_router(router)

    @app.exception_handler(HTTPException)
    async def handle_http_error(_: Request, error: HTTPException) -> Response:
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)

    @app.exception_handler(RequestValidationError)
    async def handle_invalid_options(_: Request, error: RequestValidationError) -> Response:
        problems = "; ".join(f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors())
        return JSONResponse({"error": f"{problems} (the options are {', '.join(CheckOptions.model_fields)})"}, 400)


def _build_check_response(job: CheckJob, options: CheckOptions) -> Response:
    decision_options = options.model_dump(exclude={"playback"})
    if not options.playback:
        return JSONResponse(job.build_report(job.file, **decision_options))
    with closing(Playback()) as playback:
        report = job.build_report(job.file, playback, max_seconds=limits.MAX_WAV_PLAYBACK_S, **decision_options)
        first_track = min(playback.buffers, key=lambda track: track or 0)
        wav = encode_wav(playback.buffers[first_track].read_blocks())
    return JSONResponse(report | {"playback_wav_base64": base64.b64encode(wav).decode()})


def _build_report_response(job: CheckJob, options: ReportOptions) -> Response:
    decision_options = options.model_dump(exclude={"playback"})
    with closing(Playback()) as playback:
        report = job.build_report(job.file, playback if options.playback else None, **decision_options)
        samples = playback.encode_speaker_samples(report["speakers"], job.task.yield_slot) if options.playback else {}
    html = job.render_case_report(
        report, aggregate=options.aggregate, threshold=options.threshold, speaker_samples=samples
    )
    return HTMLResponse(html, headers={"Content-Disposition": 'attachment; filename="case-report.html"'})
