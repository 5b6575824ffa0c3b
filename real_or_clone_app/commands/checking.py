"""The `check` and `serve` commands, which are those that the lite install runs."""

import gc
import importlib.util
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from real_or_clone.reporting import words
from real_or_clone_app import options, terminal

if TYPE_CHECKING:
    from real_or_clone.inbox.checking import CheckSummary
    from real_or_clone.inbox.results_file import Row
    from real_or_clone.models import Detector

STANDARD_INPUT = "-"
WEB_MODULES = ("fastapi", "prometheus_client", "python_multipart", "uvicorn")


def check(
    inputs: Annotated[
        list[str] | None,
        typer.Argument(help="Files, directories, archives (.zip, .tgz, .eml) or URLs; or - for a live stream."),
    ] = None,
    path_list: Annotated[
        typer.FileBinaryRead | None,
        typer.Option(
            "--list", metavar="FILE", help="A file of more inputs, separated by newlines or NULs; or - for a pipe."
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(help="Write the results to this .csv or .jsonl file. Run again to resume.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(help="Write a case report to this .html file, or one per recording to a directory.")
    ] = None,
    references: Annotated[
        list[str] | None,
        typer.Option(
            "--reference", metavar="PATH", help="A recording of a known person, or a directory of them. Repeatable."
        ),
    ] = None,
    verifier: Annotated[
        str | None,
        typer.Option(help="An AutoModelForAudioXVector model for --reference.  [default: the detector's own]"),
    ] = None,
    group_voices: Annotated[
        bool, typer.Option("--group-voices", help="Give the recordings of one voice the same voice_group.")
    ] = False,
    prior: Annotated[
        float | None, typer.Option(help="The expected fraction of clones, such as 0.01, for p_clone_given_prior.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="A checkpoint, ONNX export or Hub audio classifier.  [default: built in]"),
    ] = None,
    aggregate: Annotated[
        Literal["mean", "max", "fusion"] | None,
        typer.Option(help="How chunk scores are combined.  [default: the model's]"),
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(min=0, max=1, help="One threshold on p_clone, instead of the model's two.")
    ] = None,
    window: Annotated[float, typer.Option(min=1, max=600, help="Seconds per line, for a live stream.")] = 4.0,
    precision: options.Precision = "auto",
    device: options.Device = None,
    fake_labels: options.FakeLabels = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines, in input order.")] = False,
) -> None:
    """Tell whether recordings are a real voice or a clone."""
    inputs = inputs or []
    references = references or []
    is_live = STANDARD_INPUT in inputs
    if not inputs and not path_list:
        raise typer.BadParameter("name a file, directory or URL, or give --list")
    if is_live and (len(inputs) > 1 or path_list or output or report or group_voices):
        raise typer.BadParameter("a live stream (-) takes no other input, --output, --report or --group-voices")
    if prior is not None and not 0 < prior < 1:
        raise typer.BadParameter(f"must be in (0, 1), got {prior:g}; write 1% as 0.01", param_hint="--prior")
    from real_or_clone import models
    from real_or_clone.inbox.checking import CheckSummary, ReportTargetError, check_files, load_reference_voice
    from real_or_clone.inbox.listing import read_path_list

    decision_options: dict[str, Any] = {"aggregate": aggregate, "threshold": threshold, "prior": prior}
    model_options: dict[str, Any] = {
        "precision": precision,
        "device": device,
        "fake_labels": fake_labels or [],
        "trust_remote_code": trust_remote_code,
        "ask_label": terminal.create_label_prompt(),
    }
    printer = _RowPrinter(as_json, errors_only=bool(output))
    if is_live:
        detector = models.open_model(model, **model_options)
        reference_voice = load_reference_voice(detector, references, verifier, model_options)
        summary = CheckSummary()
        for row in _iter_live_rows(detector, window_s=window, references=reference_voice, **decision_options):
            summary.add_row(row)
            printer.print_row(row)
    else:
        paths = [*inputs, *(read_path_list(path_list.read()) if path_list else [])]
        if not paths:
            raise ValueError("the list names no files")
        try:
            summary = check_files(
                paths,
                output=output,
                report=report,
                model=model,
                references=references,
                verifier=verifier,
                group_voices=group_voices,
                on_row=printer.print_row,
                **decision_options,
                **model_options,
            )
        except ReportTargetError as error:
            raise typer.BadParameter(str(error)) from error
    # Under `accelerate launch`, the other processes have no rows.
    if summary.counts:
        _print_summary(summary, output, report, as_json, group_voices)
    if not as_json:
        _print_caveats(summary, compares_voices=bool(references or group_voices))
    # This skips the garbage collection at exit. With triton loaded, it would cause pages of leak warnings.
    if "triton" not in sys.modules:
        gc.freeze()
    raise typer.Exit(int("error" in summary.counts))


def serve(
    model: options.Model = None,
    host: Annotated[
        str, typer.Option(help="The address to listen on. 0.0.0.0 opens the page to your network.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="With 0, the operating system chooses one.")] = 7860,
    device: options.Device = None,
    access_log: Annotated[bool, typer.Option("--access-log", help="Log each request, without file names.")] = False,
) -> None:
    """Serve a web page and an HTTP API for checking recordings.

    Set REAL_OR_CLONE_API_KEY to require that key as a bearer token.
    """
    if missing_modules := [name for name in WEB_MODULES if importlib.util.find_spec(name) is None]:
        raise OSError(f"serve needs {', '.join(missing_modules)}: install this package with its 'web' extra")

    from real_or_clone.models import load_detector
    from real_or_clone_app.web import serve_page

    serve_page(load_detector(model, device=device), host, port, access_log=access_log)


class _RowPrinter:
    def __init__(self, as_json: bool, errors_only: bool) -> None:
        self._as_json = as_json
        self._errors_only = errors_only
        self._window_formatter = terminal.WindowFormatter()
        self._shown_reference_warnings: set[str] = set()

    def print_row(self, row: Row) -> None:
        # Every row repeats the warnings about the references.
        for warning in (row.get("reference_match") or {}).get("warnings", []):
            if warning["message"] not in self._shown_reference_warnings:
                self._shown_reference_warnings.add(warning["message"])
                terminal.print_line(f"warning: {warning['message']}", err=True)
        if self._as_json:
            typer.echo(json.dumps(row, allow_nan=False))
        elif "start_s" in row:
            typer.echo(self._window_formatter.format_window(row))
        elif "error" in row or not self._errors_only:
            typer.echo(terminal.format_result(row), err="error" in row)


def _iter_live_rows(detector: Detector, **listen_options: Any) -> Iterator[Row]:
    from audio_airealnet import AudioError

    try:
        for start_s, result in detector.listen(sys.stdin.buffer, **listen_options):
            times = {"start_s": round(start_s, 3), "end_s": round(start_s + result.seconds, 3)}
            yield {"path": STANDARD_INPUT, **times, **result.to_dict()}
    except AudioError as error:
        yield {"path": STANDARD_INPUT, "error": str(error)}


def _print_summary(
    summary: CheckSummary, output: Path | None, report: Path | None, as_json: bool, group_voices: bool
) -> None:
    if output:
        typer.echo(terminal.format_summary(summary), err=as_json)
    if group_voices:
        for line in terminal.format_voice_groups(summary):
            terminal.print_line(line, err=as_json)
    for line in terminal.format_skipped_files(summary):
        terminal.print_line(line, err=True)
    if output:
        kept_rows = f", with {summary.kept_row_count:,} more from earlier runs" if summary.kept_row_count else ""
        terminal.print_line(f"Results: {output}{kept_rows}", err=True)
    if report and summary.counts.keys() - {"error"}:
        terminal.print_line(f"Report: {report}", err=True)


def _print_caveats(summary: CheckSummary, compares_voices: bool) -> None:
    if not summary.counts.keys() - {"error", "no_speech"}:
        return
    if "real" in summary.counts:
        typer.secho(words.REAL_CAVEAT, dim=True, err=True)
    if compares_voices:
        typer.secho(words.REFERENCE_CAVEAT, dim=True, err=True)
    typer.secho(words.CAVEAT, dim=True, err=True)
