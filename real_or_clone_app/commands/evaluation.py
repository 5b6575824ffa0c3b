"""The `evaluate`, `metrics` and `audit` commands."""

import json
import math
from pathlib import Path
from typing import Annotated

import typer

from real_or_clone.records import AUDIT_FILE, EVALUATION_FILE, FORMAT_VERSION
from real_or_clone_app import options, terminal


def evaluate(
    data: options.Data,
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            help="default, a checkpoint or adapter, any Hub audio-classification model, or python:MODULE:CALLABLE. "
            "Repeat to compare several.",
        ),
    ] = None,
    scores: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=FILE", help="Another system's scores (higher is real), as one more model. Repeatable."
        ),
    ] = None,
    output: options.Output = None,
    split: options.Split = None,
    channels: Annotated[
        list[str] | None,
        typer.Option(
            "--channel", help="Also score after a channel, such as opus16, music, denoised or all. Repeatable."
        ),
    ] = None,
    channel_clips: Annotated[
        int | None, typer.Option(help="Score each channel on a balanced sample of this many clips.  [default: all]")
    ] = None,
    sounds: options.Sounds = None,
    settings: Annotated[
        Path | None, typer.Option(help="A settings file whose effects table defines further channels.")
    ] = None,
    by: Annotated[list[str] | None, typer.Option(help="Print the breakdown by this column. Repeatable.")] = None,
    precision: options.Precision = "auto",
    device: options.Device = None,
    fake_labels: options.FakeLabels = None,
    trust_remote_code: options.TrustRemoteCode = False,
    verifier: Annotated[
        str | None,
        typer.Option(
            help="An x-vector model for ASVspoof 5's track 2 and X-Voice's speaker similarity, or none to skip both.  "
            "[default: our own voice embedding]"
        ),
    ] = None,
    asv_scores: Annotated[
        Path | None,
        typer.Option(help="Speaker-verification scores (spk, filename, asv-score) to fuse with, for track 2."),
    ] = None,
    asv_trials: Annotated[Path | None, typer.Option(help="Their trial list.  [default: ASVspoof 5's own]")] = None,
    embed_audio: Annotated[
        bool, typer.Option("--embed-audio", help="Put the audio of the most confident errors into the report.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Score labelled clips, print the metrics, and write a report.

    Run the same command again to resume. It exits with 1 if a clip could not be read.
    """
    from real_or_clone.evaluation import estimates, report, run
    from real_or_clone.reporting import evaluation_tables as tables

    outcome = run.evaluate(
        data,
        models or [],
        output,
        split=split,
        scores=scores or [],
        channels=channels or [],
        channel_clips=channel_clips,
        sounds=sounds,
        settings=settings,
        by=by or [],
        precision=precision,
        device=device,
        fake_labels=fake_labels or [],
        trust_remote_code=trust_remote_code,
        ask_label=terminal.create_label_prompt(),
        asv_scores=asv_scores,
        asv_trials=asv_trials,
        verifier=verifier,
        embed_audio=embed_audio,
    )
    if outcome is None:
        return
    record, directory = outcome
    if as_json:
        typer.echo((directory / EVALUATION_FILE).read_text("utf-8"), nl=False)
    else:
        for table in tables.build_headline_tables(record) + tables.build_optional_tables(record):
            terminal.print_table(table)
        requested = {*estimates.RUN_BREAKDOWNS, *map(estimates.get_breakdown_name, by or [])}
        for name, table in tables.build_breakdown_tables(record, brief=True).items():
            if name in requested or (name == "real_source" and len(table.rows) > len(record["models"])):
                terminal.print_table(table, max_rows=40 * len(record["models"]))
        if (unscored := tables.build_unscored_table(record)).rows:
            terminal.print_table(unscored, max_rows=10)
    for note in record["data"]["notes"]:
        terminal.print_line(f"note: {note}", err=True)
    for model in record["models"]:
        for warning in model["warnings"]:
            terminal.print_line(f"warning: {model['name']}: {warning}", err=True)
    terminal.print_line(f"Report: {directory / report.REPORT_FILE}", err=True)
    if any(clip["status"] == "unreadable" for model in record["models"] for clip in model["unscored"]):
        raise typer.Exit(1)


METRIC_FORMATS = {
    "eer": ("EER", "{:.3%}"),
    "min_dcf": ("minDCF", "{:.5f}"),
    "act_dcf": ("actDCF", "{:.5f}"),
    "cllr": ("Cllr", "{:.5f} bits"),
    "a_dcf": ("a-DCF", "{:.5f}"),
    "t_dcf": ("t-DCF", "{:.5f}"),
    "t_eer": ("t-EER", "{:.3%}"),
}


def metrics(
    scores: Annotated[Path, typer.Argument(help="A track 1 or track 2 score file. Higher means bona fide.")],
    keys: Annotated[
        Path | None,
        typer.Argument(help="Its key file, or the corpus's protocol file. Optional if the scores have a label column."),
    ] = None,
    labels: Annotated[
        Path | None,
        typer.Option(help="Write the label that each trial gets at the threshold to this .tsv or .csv file."),
    ] = None,
    threshold: Annotated[
        str | None,
        typer.Option(help="For --labels: eer, min_dcf, act_dcf, a_dcf or a number.  [default: min_dcf, or a_dcf]"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with error rates as fractions.")] = False,
) -> None:
    """Compute the official ASVspoof 5 metrics from a score file and its keys."""
    from real_or_clone.score_files import read_trials

    if threshold is not None and labels is None:
        raise ValueError("--threshold needs --labels, the file to write")
    if labels is not None and labels.exists() and any(map(labels.samefile, filter(None, (scores, keys)))):
        raise ValueError(f"--labels would overwrite {labels}, which is an input; name another file")
    trials = read_trials(scores, keys)
    values = trials.metrics()
    thresholds = trials.compute_thresholds()
    warnings = trials.list_warnings()
    if labels is not None:
        decision_threshold = _parse_threshold(threshold, thresholds)
        trials.write_labels(labels, decision_threshold)
        typer.echo(f"Labels, accepting scores above {decision_threshold:g}: {labels}", err=True)
    if as_json:
        record = {"format_version": FORMAT_VERSION, **values, "thresholds": thresholds, "track": trials.track}
        typer.echo(json.dumps(record | {"trials": trials.count_trials(), "warnings": warnings}))
    else:
        counts = ", ".join(f"{count:,} {name}" for name, count in trials.count_trials().items())
        typer.echo(f"Track {trials.track}: {counts}")
        for name, value in values.items():
            title, template = METRIC_FORMATS[name]
            suffix = f"at threshold {thresholds[name]:g}" if name in thresholds else ""
            typer.echo(f"{title:<8}{template.format(value):<10}{suffix}".rstrip())
    for warning in warnings:
        terminal.print_line(f"warning: {warning}", err=True)


def _parse_threshold(option: str | None, thresholds: dict[str, float]) -> float:
    if option is None or option in thresholds:
        return thresholds[option or next(iter(thresholds))]
    try:
        threshold = float(option)
    except ValueError:
        threshold = math.nan
    if not math.isfinite(threshold):
        raise ValueError(f"--threshold takes a number or one of {', '.join(thresholds)}, not {option!r}")
    return threshold


def audit(
    data: options.Data,
    models: Annotated[
        list[str] | None,
        typer.Option("--model", help="Also audit this model: default, a checkpoint or a Hub id. Repeatable."),
    ] = None,
    output: options.Output = None,
    cues: Annotated[list[str] | None, typer.Option("--cue", help="Also test this column as a cue. Repeatable.")] = None,
    models_only: Annotated[bool, typer.Option("--models-only", help="Skip the audit of the data.")] = False,
    split: options.Split = None,
    sample: Annotated[int, typer.Option(min=4, help="The number of clips of the split that a model scores.")] = 80,
    watermarked: Annotated[
        Path | None,
        typer.Option(
            help="A table of watermarked copies (path) of real clips (original).  [default: the clone step's]"
        ),
    ] = None,
    sounds: options.Sounds = None,
    precision: options.Precision = "auto",
    device: options.Device = None,
    fake_labels: options.FakeLabels = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.AsJson = False,
) -> None:
    """Look for leaks and shortcuts in a dataset, and for what else a model's scores react to.

    It exits with 1 if a clip could not be read.
    """
    from real_or_clone.audit import run, tables

    record, directory = run.audit(
        data,
        models or [],
        output,
        cues=cues or [],
        models_only=models_only,
        split=split,
        sample_size=sample,
        watermarked=watermarked,
        sounds=sounds,
        precision=precision,
        device=device,
        fake_labels=fake_labels or [],
        trust_remote_code=trust_remote_code,
        ask_label=terminal.create_label_prompt(),
    )
    unreadable = tables.build_unreadable_table(record)
    if as_json:
        typer.echo((directory / AUDIT_FILE).read_text("utf-8"), nl=False)
    else:
        for table in tables.build_summary_tables(record):
            terminal.print_table(table)
        if unreadable.rows:
            terminal.print_table(unreadable, max_rows=10)
        terminal.print_line(record["conclusion"]["message"])
        for finding in record["findings"]:
            terminal.print_line(f"- {finding['message']}")
        for message in record["not_checked"]:
            terminal.print_line(f"Not checked. {message}")
    for note in record["remarks"] + record["data"]["notes"]:
        terminal.print_line(f"note: {note}", err=True)
    terminal.print_line(f"Report: {directory / run.REPORT_FILE}", err=True)
    if unreadable.rows:
        raise typer.Exit(1)
