"""The `train`, `calibrate` and `export` commands."""

from pathlib import Path
from typing import Annotated

import typer

from real_or_clone_app.options import Device, FakeLabels, Model, TrustRemoteCode
from real_or_clone_app.terminal import create_label_prompt


def train(context: typer.Context) -> None:
    """Train a detector: --data D --output DIR."""
    from train_accelerate import main

    main(context.args, prog="real-or-clone train")


def calibrate(
    data: Annotated[str, typer.Argument(help="A manifest, a directory with real/ and clone/, or a config.")],
    output: Annotated[Path, typer.Option(help="A new directory for the refitted detector.")],
    model: Model = None,
    false_alarm_rate: Annotated[
        float | None,
        typer.Option(help="The fraction of real speech that may be called clone.", show_default="as in training"),
    ] = None,
    miss_rate: Annotated[
        float | None,
        typer.Option(help="The fraction of clones that may be called real.", show_default="as in training"),
    ] = None,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Refit p_clone too.")] = False,
    device: Device = None,
    fake_label: FakeLabels = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Refit the verdict thresholds to your own labelled clips."""
    from real_or_clone.training import recalibration

    options = {"device": device, "fake_labels": fake_label or (), "trust_remote_code": trust_remote_code}
    result = recalibration.calibrate(
        data, output, model, false_alarm_rate, miss_rate, probabilities, ask_label=create_label_prompt(), **options
    )
    for heading, policy in (("Before", result.before), ("After", result.after)):
        typer.echo(f"{heading}: real below {policy.real_below:.3f}, clone above {policy.clone_above:.3f}")
        for label, recordings in result.recordings.items():
            verdicts = [policy.build_result(recording).verdict for recording in recordings]
            counts = ", ".join(f"{verdicts.count(name)} {name}" for name in ("real", "uncertain", "clone"))
            typer.echo(f"  {len(verdicts)} {label} clips: {counts}")
    typer.echo(f"Wrote {output}; pass it as --model.")


def export(
    directory: Annotated[Path, typer.Argument(help="A new or empty directory.")],
    model: Model = None,
    onnx: Annotated[bool, typer.Option("--onnx", help="Export for ONNX Runtime, which needs no torch.")] = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Write the detector as a Hub model directory, or as ONNX."""
    from real_or_clone.export import export_detector, export_onnx

    (export_onnx if onnx else export_detector)(directory, model, trust_remote_code)
    typer.echo(f"Wrote {directory}. The terms of its weights are in {directory / 'LICENSE'}.")
