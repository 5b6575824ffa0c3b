"""Trains an AIRealNet and writes it as a Hub model directory. Run it with `python` or `accelerate launch`.

The same command resumes an interrupted run.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from real_or_clone.training.settings import (
    ARCHITECTURE_SETTINGS,
    add_setting_flags,
    list_bundled_settings,
    read_settings,
)


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> None:
    """Run the command line."""
    parser = argparse.ArgumentParser(prog, description=__doc__)
    parser.add_argument(
        "--data", required=True, nargs="+", action="extend",
        help="A config such as runC, a manifest, or a directory with real/ and clone/. Several are mixed.",
    )  # fmt: skip
    parser.add_argument("--output", required=True, type=Path, help="A new directory for the checkpoint.")
    parser.add_argument("--init-from", help="Adapt this detector to the data: default, a directory or a Hub id.")
    parser.add_argument("--sounds", type=Path, help="Recorded music, noise and rooms: a manifest or a MUSAN directory.")
    parser.add_argument("--settings", default="default", help=f"A TOML file, or {', '.join(list_bundled_settings())}.")
    parser.add_argument("--feature-cache", type=Path, help="Keep a frozen encoder's features here, for later runs.")
    parser.add_argument("--workers", type=int, help="Processes that decode and augment on the fly.")
    parser.add_argument("--device", help="Such as cpu or cuda:1. Default: a GPU if one works.")
    parser.add_argument("--note", action="append", default=[], help="A line about the data, for the model card.")
    parser.add_argument("--trust-remote-code", action="store_true", help="Import the custom modules of --init-from.")
    add_setting_flags(parser)
    arguments = vars(parser.parse_args(argv))
    data, output, name, notes = (arguments.pop(key) for key in ("data", "output", "settings", "note"))
    options = {
        key: arguments.pop(key)
        for key in ("init_from", "sounds", "feature_cache", "workers", "device", "trust_remote_code")
    }
    if options["init_from"] and (conflicts := sorted(arguments.keys() & ARCHITECTURE_SETTINGS)):
        parser.error(f"--{conflicts[0].replace('_', '-')} can't be changed with --init-from, whose detector decides it")
    try:
        settings = read_settings(name, **arguments)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    from real_or_clone.training.trainer import train  # `--help` and usage errors must not wait for torch.

    try:
        train(data, output, settings, notes=notes, **options)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
