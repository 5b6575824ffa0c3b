"""Names for report files and for the default output directory of a run."""

import re
import zlib
from collections.abc import Sequence
from pathlib import Path

MAX_SLUG_LENGTH = 60


def slugify(text: str) -> str:
    """Return `text` as part of a file name. A long text is truncated and gets a checksum, so it stays unique."""
    slug = re.sub(r"[^\w.+]+", "-", text).strip("-.") or "_"
    if len(slug) <= MAX_SLUG_LENGTH:
        return slug
    return f"{slug[: MAX_SLUG_LENGTH - 10]}-{zlib.crc32(slug.encode()):08x}"


def build_run_directory(root: str, data: Sequence[str | Path], tags: Sequence[str], inputs: Sequence[object]) -> Path:
    """Name the output directory of a run.

    Args:
        root: The parent directory.
        data: The datasets, whose names start the directory's name.
        tags: Further parts of the name, such as the split and the models.
        inputs: All datasets, models and score files. The name ends in a checksum of their absolute paths.

    Returns:
        The same path for the same run.
    """
    locations = [_resolve_location(location) for location in inputs if isinstance(location, str | Path)]
    checksum = zlib.crc32(ascii([*tags, *locations]).encode())
    parts = ["+".join(map(_abbreviate_location, data)), *filter(None, tags)]
    return Path(root, "_".join([*map(slugify, parts), f"{checksum:08x}"]))


def _resolve_location(location: str | Path) -> str:
    is_path = Path(location).expanduser().exists()
    name, separator, target = ("", "", str(location)) if is_path else str(location).rpartition("=")
    path = Path(target).expanduser()
    return f"{name}{separator}{path.resolve() if path.exists() else target}"


def _abbreviate_location(location: str | Path) -> str:
    path = Path(location).expanduser()
    if not path.exists():
        return str(location).partition("=")[0]
    return "-".join(path.resolve().parts[-2 if path.is_file() else -1 :])
