"""Imports the objects that a user names on the command line or in a settings file."""

import pkgutil
import sys
from pathlib import Path
from typing import Any


def import_object(name: str) -> Any:
    """Import `MODULE:ATTRIBUTE` from the installed packages or the working directory.

    Raises:
        ValueError: If it cannot be imported.
    """
    # `python script.py` and `python -m` find a module beside the user's files, but a console script would not.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot import {name!r}: {error}") from error
