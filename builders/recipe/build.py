"""Builds the Real or Clone dataset: downloads, clones, splits, simulates voice notes and writes the manifests."""

import hashlib
from dataclasses import replace
from pathlib import Path

import pandas as pd

from builders.corpora import RECIPES, WATERMARKED, get_recipe_directory
from builders.fleurs import Fleurs
from builders.in_the_wild import InTheWild
from builders.mlaad import Mlaad
from builders.recipe.cloning import CloneSource, PiperSource, build_watermarked_rows, has_external_clones
from builders.recipe.download import download_missing
from builders.recipe.lock_file import LOCK_NAME, Lock
from builders.recipe.sources import Source, cap_test_rows
from builders.recipe.voice_notes import get_clip_condition, get_voice_note_path, make_voice_notes, read_outcome
from builders.schema import LABEL_NAMES, SPLITS, validate_rows
from builders.voxpopuli import VoxPopuli
from real_or_clone.tables.csv_files import write_csv
from real_or_clone.utils.locks import lock_task
from real_or_clone.utils.logging import logger

type Sources = tuple[Source | CloneSource, ...]

# In the manifest's order, on which the sample of test rows depends.
PUBLISHED_SOURCES: Sources = (Fleurs(), Mlaad(), InTheWild(), CloneSource(), VoxPopuli())
TINY_SOURCES: Sources = (
    Fleurs(langs=("en",), splits=("dev", "test"), clips_per_file=6),
    PiperSource(),
    VoxPopuli(langs=("en",), clips_per_file=10),
)
MANIFEST_COLUMNS = ["path", "label", "source", "generator", "lang", "split"]
PUBLISHED_COUNTS = {"train": (24_670, 26_344), "test": (4_120, 6_002)}


def _get_sources(config: str) -> tuple[Sources, str]:
    """Return a config's sources, and the suffix that distinguishes its manifests from the published runs'."""
    if config == "tiny":
        return TINY_SOURCES, ""
    if config == "runC-no-clones":
        return tuple(source for source in PUBLISHED_SOURCES if isinstance(source, Source)), "_no_clones"
    if config == WATERMARKED:
        sources = tuple(source for source in PUBLISHED_SOURCES if isinstance(source, Fleurs | CloneSource))
        return sources, f"_{WATERMARKED}"
    return PUBLISHED_SOURCES, ""


def is_built(config: str) -> bool:
    """Return whether a build of `config` has written its table of skipped clips."""
    return (get_recipe_directory(config) / f"skipped{_get_sources(config)[1]}.csv").exists()


def uses_external_clones(config: str) -> bool:
    """Return whether `config` has a clone source and its directory has external clones."""
    uses_clones = any(isinstance(source, CloneSource) for source in _get_sources(config)[0])
    return uses_clones and has_external_clones(get_recipe_directory(config))


def build_recipe(
    config: str, data_directory: Path, workers: int | None = None, device: str | None = None
) -> pd.DataFrame:
    """Run the steps of the recipe that are not complete in `data_directory`.

    Args:
        config: A key of `RECIPES`.
        data_directory: Where the sources, voice notes and manifests are stored.
        workers: The number of processes that make voice notes. By default one for each core.
        device: The torch device for Chatterbox.

    Returns:
        The config's rows, whose paths are the voice notes.

    Raises:
        OSError: If a source can be neither found, downloaded nor generated.
        ValueError: If a source has no usable clip.
    """
    sources, suffix = _get_sources(config)
    skipped, notes = _acquire_clips(data_directory, sources, device)
    if config == WATERMARKED:
        source_rows = _read_watermarked_rows(data_directory)
        skipped = []
    else:
        parts = [
            source.read_rows(data_directory).assign(source=source.name, licence=source.license) for source in sources
        ]
        source_rows = pd.concat(parts, ignore_index=True)

    selected = cap_test_rows(source_rows)
    clips = selected["path"].tolist()
    make_voice_notes(data_directory, clips, workers)
    outcomes = {clip: read_outcome(data_directory, clip) for clip in clips}
    skipped += [[clip, reason] for clip, reason in outcomes.items() if isinstance(reason, str)]
    durations = {clip: round(seconds, 2) for clip, seconds in outcomes.items() if isinstance(seconds, float)}
    voice_notes = selected[selected["path"].isin(durations)]
    usable_clips = voice_notes["path"].tolist()
    voice_notes = voice_notes.assign(
        vn_path=list(map(get_voice_note_path, usable_clips)),
        aug=list(map(get_clip_condition, usable_clips)),
        seconds=list(map(durations.get, usable_clips)),
    )
    skipped_path = data_directory / f"skipped{suffix}.csv"
    with lock_task(data_directory, "manifests"):
        _write_manifest(data_directory / f"manifest{suffix}.csv", source_rows[MANIFEST_COLUMNS])
        columns = [*MANIFEST_COLUMNS, "vn_path", "aug", "seconds"]
        _write_manifest(data_directory / f"manifest_vn{suffix}.csv", voice_notes[columns])
        write_csv(skipped_path, ("path", "reason"), skipped)
    if unusable := [name for name in source_rows["source"].unique() if name not in voice_notes["source"].to_numpy()]:
        raise ValueError(f"no clip of {unusable[0]} is usable; {skipped_path} says why")

    rows = voice_notes[(voice_notes["split"] == "test") | voice_notes["source"].isin(RECIPES[config].training_sources)]
    rows = rows.rename(columns={"path": "source_path", "vn_path": "path", "aug": "condition"})
    rows = rows.assign(path=f"{data_directory}/" + rows["path"])
    if skipped:
        notes.append(f"Skipped {len(skipped):,} clips; {skipped_path.name} in the data directory says why.")
    rows.attrs = {"notes": notes}
    return validate_rows(rows)


def _acquire_clips(data_directory: Path, sources: Sources, device: str | None) -> tuple[list[list[str]], list[str]]:
    """Download and clone. Return the path and reason of each clip that an engine rejected, and notes."""
    hub_sources = [source for source in sources if isinstance(source, Source)]
    clone_sources = [source for source in sources if isinstance(source, CloneSource)]
    with lock_task(data_directory, "downloads"):
        lock = Lock.from_directory(data_directory)
        pending = [source for source in clone_sources if source.prepare(data_directory, lock, device)]
        notes = download_missing(data_directory, hub_sources, lock)
        _add_selections(data_directory, lock).save(data_directory)
        for source in pending:
            source.write_plan(data_directory)
    for source in pending:
        source.generate_clips(data_directory, lock, device)
    return [row for source in clone_sources for row in source.read_rejections(data_directory)], notes


def _add_selections(data_directory: Path, lock: Lock) -> Lock:
    selections = {
        source.repo_id: paths
        for source in PUBLISHED_SOURCES
        if isinstance(source, Source) and (paths := source.get_selected_files(data_directory))
    }
    return replace(lock, files=lock.files | selections)


def _read_watermarked_rows(data_directory: Path) -> pd.DataFrame:
    rows = build_watermarked_rows(data_directory).drop(columns="original")
    if rows.empty:
        raise FileNotFoundError(f"the clones in {data_directory} were not made by us, so it has no watermarked copies")
    return rows.assign(source=WATERMARKED, licence=Fleurs.license)


def _write_manifest(path: Path, rows: pd.DataFrame) -> None:
    """Write `rows`. An existing file that no build of ours wrote, such as the authors', is renamed first."""
    existing = path.read_bytes() if path.exists() else None
    prefixes = tuple(f"{','.join(rows.columns)}\r\n{source}/".encode() for source in ("fleurs", WATERMARKED))
    if existing is not None and not existing.startswith(prefixes):
        backup_path = path.with_suffix(f".kept-{hashlib.sha1(existing).hexdigest()[:8]}.csv")
        path.replace(backup_path)
        logger.warning(f"{path} was not written by this build, and is now {backup_path.name}")
    write_csv(path, list(rows.columns), zip(*(rows[name].tolist() for name in rows), strict=True))


def adopt_lock(data_directory: Path, lock_path: Path) -> None:
    """Pin the builds in `data_directory` to the lock file at `lock_path`.

    Raises:
        ValueError: If the lock file is malformed, or the directory is already pinned to other revisions or files.
    """
    requested = Lock.read(lock_path)
    with lock_task(data_directory, "downloads"):
        current = _add_selections(data_directory, Lock.from_directory(data_directory))
        if conflicts := current.find_conflicts(requested):
            raise ValueError(
                f"{data_directory} is pinned to another version of {', '.join(conflicts)} than the lock file; "
                "set DATA_DIR to an empty directory for this build"
            )
        libraries = (current if (data_directory / LOCK_NAME).exists() else requested).libraries
        Lock(current.revisions | requested.revisions, current.files | requested.files, libraries).save(data_directory)


def format_build_summary(name: str, rows: pd.DataFrame, group_column: str = "source") -> str:
    """Return a table of clip counts by split and group, with any published counts, followed by the notes."""
    counts = pd.crosstab([rows["split"], rows[group_column]], rows["label"]).reindex(columns=[0, 1], fill_value=0)
    published = PUBLISHED_COUNTS if name in RECIPES and name.startswith("run") else {}
    width = max(len(group) for group in ("published runC", *rows[group_column].unique()))
    lines = [f"{name:{width + 12}}" + "".join(f"{label:>10}" for label in LABEL_NAMES)]
    for split in (split for split in (*SPLITS, "") if split in counts.index):
        entries = [(group, tuple(row)) for group, row in counts.loc[split].iterrows() if group]
        entries.append(("all", tuple(counts.loc[split].sum())))
        if split in published:
            entries.append(("published runC", published[split]))
        lines += [f"{split or 'no split':12}{group:{width}}{real:10,}{clone:10,}" for group, (real, clone) in entries]
    return "\n".join([*lines, *rows.attrs.get("notes", [])])
