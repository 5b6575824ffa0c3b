"""The `real-or-clone` command."""

import gc
import os
import sys
from typing import Annotated

import typer

from real_or_clone import get_version
from real_or_clone_app.commands import checking, data, evaluation, training

COMMANDS = (
    checking.check, checking.serve, training.calibrate, training.export, data.build, data.generate, data.setup_cloner,
    data.verify, training.train, evaluation.evaluate, evaluation.metrics, evaluation.audit, data.push,
)  # fmt: skip
# These commands pass their arguments, including --help, to the parser of a top-level script.
PASSTHROUGH_COMMANDS = (training.train, data.push)
PASSTHROUGH_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}
# Importing torch allocates a million live objects. At the default threshold, scanning them takes a quarter of a check.
GC_THRESHOLD = 100_000

app = typer.Typer(
    help="Tell a human voice from an AI clone.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in COMMANDS:
    if command in PASSTHROUGH_COMMANDS:
        app.command(context_settings=PASSTHROUGH_SETTINGS, add_help_option=False)(command)
    else:
        app.command()(command)


def print_version(is_requested: bool) -> None:
    """Print the version and exit if `--version` was passed."""
    if is_requested:
        typer.echo(f"real-or-clone {get_version()}")
        raise typer.Exit


@app.callback()
def parse_common_options(
    version: Annotated[bool, typer.Option("--version", callback=print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    """Run a command. Invalid input (ValueError or OSError) and a missing dependency print one line and exit with 1."""
    gc.set_threshold(GC_THRESHOLD)
    # The idle threads of NumPy's BLAS would otherwise spin for about 0.1 s after each call.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    try:
        app(prog_name="real-or-clone")
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        sys.exit(
            f"error: this use of `{sys.argv[1]}` needs {error.name}, which is not installed. real-or-clone-lite runs "
            "only `check` and `serve`, with the default detector or an ONNX export. For the full install, "
            "real-or-clone, run `pip install .` in a checkout."
        )
