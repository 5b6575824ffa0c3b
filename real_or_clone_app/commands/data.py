"""The `build`, `generate`, `setup-cloner`, `verify` and `push` commands."""

import os
from pathlib import Path
from typing import Annotated

import typer

from builders.generation import DEFAULT_CODEC, DEFAULT_TRANSCRIBER
from real_or_clone_app.options import Device


def build(
    config: Annotated[
        str, typer.Argument(help="runA, runB, runC, runC-no-clones, tiny, or a corpus such as asvspoof5.")
    ],
    directory: Annotated[
        Path | None,
        typer.Option("--from", exists=True, help="The config's data directory. It is remembered for load_dataset."),
    ] = None,
    lock: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="Repeat the build of this lock file.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Processes that make voice notes. Default: one per core.")
    ] = None,
    device: Device = None,
) -> None:
    """Build a dataset config in $DATA_DIR (default ~/roc_data), as load_dataset does on demand.

    Run it again to resume, or on several machines that share the directory to split the work.
    Only cloning uses --device.
    """
    from builders import corpora
    from builders.recipe import build
    from builders.rows import load_config_rows

    corpora.validate_config_name(config)
    if config in corpora.RECIPES:
        data_directory = corpora.get_recipe_directory(config, directory)
        if lock:
            build.adopt_lock(data_directory, lock)
        rows = build.build_recipe(config, data_directory, workers, device)
    elif lock:
        raise typer.BadParameter(f"{config} is read in place, and has no lock file", param_hint="--lock")
    else:
        rows = load_config_rows(config, directory)
    if directory:
        corpora.register_directory(config, directory)
    if int(os.environ.get("LOCAL_RANK", 0)):
        return  # Under `accelerate launch`, only one process on each machine reports.
    typer.echo(build.format_build_summary(config, rows))
    if corpora.install_dataset_card():
        typer.echo(f'From this directory: load_dataset("real_or_clone_data", "{config}")')


def generate(
    source: Annotated[
        Path,
        typer.Argument(exists=True, help="A directory of real speech, one subdirectory per speaker, or a manifest."),
    ],
    output: Annotated[Path, typer.Option(file_okay=False, help="The directory for the clips and manifest.csv.")],
    codec: Annotated[
        list[str] | None,
        typer.Option(help=f"A Mimi, EnCodec or DAC model, repeatable. Default, without --engine: {DEFAULT_CODEC}."),
    ] = None,
    codebooks: Annotated[
        list[int] | None, typer.Option(min=1, help="How many codebooks the codecs keep, repeatable. Sets the bitrate.")
    ] = None,
    engine: Annotated[
        list[str] | None, typer.Option(help="chatterbox (clones each voice) or piper (stock voices), repeatable.")
    ] = None,
    lang: Annotated[str | None, typer.Option(help="The language code of the speech. Default: detected.")] = None,
    transcriber: Annotated[
        str, typer.Option(help="The Whisper model that transcribes clips without a transcript for the engines.")
    ] = DEFAULT_TRANSCRIBER,
    device: Device = None,
) -> None:
    """Generate a labelled fake of each real clip, and a manifest with speaker-disjoint splits.

    Run it again to resume, or to add recordings, codecs or engines.
    """
    from builders.generation.run import MANIFEST_FILE, generate_fakes
    from builders.recipe.build import format_build_summary

    rows = generate_fakes(
        source,
        output,
        codecs=codec or (),
        codebooks=codebooks or (),
        engines=engine or (),
        lang=lang or "",
        transcriber=transcriber,
        device=device,
    )
    typer.echo(format_build_summary("generator", rows, "generator"))
    typer.echo(f"Wrote {output / MANIFEST_FILE}")


def setup_cloner() -> None:
    """Install Chatterbox in an environment of its own, under $DATA_DIR (several GB).

    Building runA, runB or runC then clones FLEURS speakers with it, which needs a GPU to be practical.
    """
    from builders.recipe.engines import CHATTERBOX

    with CHATTERBOX.lock_environment():
        CHATTERBOX.install()
    CHATTERBOX.check_device(None)
    typer.echo("Chatterbox is set up. Next: real-or-clone build runC")


def verify(
    corpus: Annotated[str, typer.Argument(help="The corpus: asvspoof5.")],
    directory: Annotated[Path | None, typer.Option("--from", help="Its directory, if not in $DATA_DIR.")] = None,
) -> None:
    """Check downloaded archives and protocols against their published MD5 sums."""
    from builders.corpora import CORPORA

    verifiable = [name for name, entry in CORPORA.items() if entry.verifier]
    if corpus not in verifiable:
        raise typer.BadParameter(f"there are checksums for {', '.join(verifiable)}, not for {corpus!r}")
    for line in CORPORA[corpus].verify(directory):
        typer.echo(line)


def push(context: typer.Context) -> None:
    """Publish a checkpoint, the dataset or the web page on the Hugging Face Hub."""
    import push_to_hub

    push_to_hub.main(context.args, context.command_path)
