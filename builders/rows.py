"""Loads any data argument as rows, without the seconds that importing `datasets` takes."""

import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from builders.corpora import CONFIG_NAMES, CORPORA, RECIPES, WATERMARKED, get_recipe_directory, validate_config_name
from builders.manifest import read_user_data
from builders.schema import find_unseen, get_known_generators, validate_rows


def load_config_rows(config: str, directory: Path | None = None) -> pd.DataFrame:
    """Return a config's rows, after building whatever is missing."""
    validate_config_name(config)
    if config in RECIPES:
        from builders.recipe.build import build_recipe

        return build_recipe(config, get_recipe_directory(config, directory))
    return CORPORA[config].read(directory)


def load_rows(data: str | Path | Sequence[str | Path], for_training: bool = False) -> pd.DataFrame:
    """Load one dataset, or concatenate several.

    Args:
        data: A config name, `NAME=DIRECTORY`, a manifest, an audio folder, a directory with `real/` and
            `clone/`, or a list of these.
        for_training: If true, a config that trains on Chatterbox clones also gets real training clips with
            the same watermark.

    Returns:
        One row per clip. `attrs["notes"]` lists warnings for the user, such as missing clips. The notes
        contain no absolute paths.

    Raises:
        OSError: If `data` does not exist, or a config cannot be built.
        ValueError: If a manifest or corpus is invalid.
    """
    datasets = [data] if isinstance(data, str | os.PathLike) else data
    parts = [_load_dataset(dataset) for dataset in datasets]
    if for_training:
        configs = [
            (name, get_clip_directory(dataset), part)
            for dataset, part in zip(datasets, parts, strict=True)
            if (name := _get_config_name(dataset))
        ]
        clone_rows = {directory: part for name, directory, part in configs if _trains_on_clones(name)}
        included = {directory for name, directory, _ in configs if name == WATERMARKED}
        parts += [
            _load_watermarked_rows(directory, part)
            for directory, part in clone_rows.items()
            if directory not in included
        ]
    return concatenate_rows(parts)


def get_clip_directory(data: str | Path) -> Path:
    """Return the directory of a manifest or config, to which its clips' paths are reported as relative."""
    if (config := _get_config_name(data)) is None:
        path = Path(data).expanduser().absolute()
        return path if path.is_dir() else path.parent
    directory = Path(suffix) if (suffix := str(data).partition("=")[2]) else None
    if config in RECIPES:
        return get_recipe_directory(config, directory)
    return CORPORA[config].locate(directory)


def concatenate_rows(parts: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate validated tables and their notes, and update `unseen`."""
    if not parts:
        raise ValueError("no data was named")
    if len(parts) == 1:
        return parts[0]
    rows = pd.concat(parts, ignore_index=True)
    # One part may train on a generator or speaker that another holds out.
    rows["unseen"] &= find_unseen(rows)
    rows.attrs = {"notes": [note for part in parts for note in part.attrs.get("notes", [])]}
    return validate_rows(rows)


def _trains_on_clones(config: str) -> bool:
    return config in RECIPES and "clones" in RECIPES[config].training_sources


def _load_watermarked_rows(data_directory: Path, recipe_rows: pd.DataFrame) -> pd.DataFrame:
    """Return real training clips with the watermark, without which a detector learns it as a shortcut."""
    from builders.recipe.cloning import build_watermarked_rows

    if build_watermarked_rows(data_directory).empty:
        rows = recipe_rows.head(0)
        note = (
            "The clones came without watermarked copies of real clips, so a detector may learn Chatterbox's "
            "watermark. For both, build in another DATA_DIR after `real-or-clone setup-cloner`."
        )
    else:
        rows = _load_dataset(f"{WATERMARKED}={data_directory}").query("split == 'train'")
        note = f"Added {len(rows):,} real training clips with Chatterbox's watermark, so that it is in both classes."
    rows.attrs = {"notes": [note]}
    return rows


def _get_config_name(data: str | Path) -> str | None:
    name = str(data).partition("=")[0]
    return name if name in CONFIG_NAMES and not (isinstance(data, Path) and data.exists()) else None


def _load_dataset(data: str | Path) -> pd.DataFrame:
    config = _get_config_name(data)
    if config is None:
        path = Path(data).expanduser()
        if not path.exists():
            raise FileNotFoundError(f"{data} is not a file, a directory or a config ({', '.join(CONFIG_NAMES)})")
        return read_user_data(path)
    _, separator, directory = str(data).partition("=")
    if separator and not directory:
        raise ValueError(f"{data} needs a directory after the =")
    rows = load_config_rows(config, Path(directory) if separator else None)
    return rows.assign(generator=get_known_generators(rows)) if config in RECIPES else rows
