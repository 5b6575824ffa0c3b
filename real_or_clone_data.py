"""The Real or Clone dataset, and the corpora that we evaluate on, for the `datasets` library.

    load_dataset(real_or_clone_data.PATH, "runC")   # reads the card, whose files are `roc://` URLs
    load_dataset("real_or_clone_data", "runC")      # the same, where the working directory has the card
    RealOrCloneData(config_name="runC")             # the builder itself

In each case the rows become Parquet tables in `$DATA_DIR/parquet/`, which point at the audio files.
"""

import functools
import hashlib
import os
import re
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem
from huggingface_hub import DatasetCard, hf_hub_download

from builders.corpora import CARD_PATH, CORPORA, DEFAULT_CONFIG, RECIPES, get_recipe_directory
from builders.recipe import build
from builders.recipe.lock_file import LOCK_NAME
from builders.rows import load_config_rows
from builders.schema import LABEL_NAMES, SPLITS, TEXT_COLUMNS
from real_or_clone.utils.files import get_data_directory, write_if_changed
from real_or_clone.utils.locks import lock_task
from real_or_clone.utils.logging import logger

PATH = str(CARD_PATH.parent)
"""The directory of the installed dataset card, which `load_dataset` accepts from any working directory."""
SOURCES = "sources"
ROW_GROUP_SIZE = 10_000
FEATURES = {
    "audio": datasets.Audio(),
    "label": datasets.ClassLabel(names=list(LABEL_NAMES)),
    **dict.fromkeys(TEXT_COLUMNS, datasets.Value("string")),
    "seconds": datasets.Value("float64"),
    "unseen": datasets.Value("bool"),
}
CARD_PATTERN = re.compile(r"[\w-]+/\w+\.parquet")
PUBLISHED_VOICE_NOTE = re.compile(r"hub/(?P<repo_id>[^/]+/[^/]+)/(?P<config>[^/]+)/(?P<note>vn/[0-9a-f]{16}\.wav)")
STALE_CACHE_MESSAGE = (
    f"datasets {datasets.__version__} asked for our tables in a way that could return an earlier build's rows. "
    "Use real_or_clone_data.RealOrCloneData(config_name=...), or load_dataset of datasets 5.2."
)


@dataclass(frozen=True)
class ParquetTables:
    """The Parquet files of a config: one for every split, including empty ones."""

    files: dict[str, Path]
    nonempty_splits: list[str]
    digest: str


def _convert_to_arrow(rows: pd.DataFrame) -> pa.Table:
    """Convert rows to the storage format of `datasets`, whose own encoder would open every audio file."""
    paths = pa.array(rows["path"], pa.string())
    paths = paths.combine_chunks() if isinstance(paths, pa.ChunkedArray) else paths
    audio = pa.StructArray.from_arrays([pa.nulls(len(rows), pa.binary()), paths], ["bytes", "path"])
    table = pa.Table.from_pandas(rows.drop(columns="path"), preserve_index=False).add_column(0, "audio", audio)
    inferred = datasets.Features.from_arrow_schema(table.schema)
    text = dict.fromkeys(rows.select_dtypes("str").columns.drop("path"), datasets.Value("string"))
    return table.cast(datasets.Features({**inferred, **text, **FEATURES}).arrow_schema)


def _serialize_parquet(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, table.schema, compression="zstd") as writer:
        if len(table):  # `datasets` cannot read an empty row group
            writer.write_table(table, ROW_GROUP_SIZE)
    return sink.getvalue().to_pybytes()


def _split_table(rows: pd.DataFrame) -> dict[str, pa.Table]:
    """Return a table for each split. Rows without a split go to `train`, following `datasets`."""
    table = _convert_to_arrow(rows)
    splits = rows["split"].replace("", "train")
    return {split: table.filter((splits == split).to_numpy()) for split in SPLITS}


def _build_sources_table() -> pa.Table:
    entries = [
        (source.name, "runC", source.description, source.license, source.url) for source in build.PUBLISHED_SOURCES
    ]
    entries += [(name, name, corpus.description, corpus.license, corpus.url) for name, corpus in CORPORA.items()]
    columns = ("source", "config", "description", "licence", "url")
    return pa.table(dict(zip(columns, zip(*entries, strict=True), strict=True)))


def _write_tables(config: str) -> ParquetTables:
    """Build a config, and store each split under a hash of the content, so that no file ever changes."""
    rows = None if config == SOURCES else load_config_rows(config)
    tables = {"train": _build_sources_table()} if rows is None else _split_table(rows)
    contents = {split: _serialize_parquet(table) for split, table in tables.items()}
    digest = hashlib.sha256(b"".join(contents.values())).hexdigest()[:16]
    files = {split: get_data_directory() / "parquet" / config / f"{split}-{digest}.parquet" for split in tables}
    with lock_task(get_data_directory(), "tables"):
        if rows is not None and not files["train"].exists():
            logger.info(build.format_build_summary(config, rows))
        for split, file in files.items():
            write_if_changed(file, contents[split])
    return ParquetTables(files, [split for split, table in tables.items() if len(table)], digest)


class RealOrCloneData(datasets.ArrowBasedBuilder):
    """The `datasets` builder of every config.

    Args:
        config_name: A recipe such as `runC` (the default) or `tiny`, or a corpus such as `asvspoof5`.
    """

    BUILDER_CONFIGS: ClassVar = [
        datasets.BuilderConfig(name, "1.0.0", description=config.description)
        for configs in (RECIPES, CORPORA)
        for name, config in configs.items()
    ]
    DEFAULT_CONFIG_NAME = DEFAULT_CONFIG

    @functools.cached_property
    def tables(self) -> ParquetTables:
        return _write_tables(self.config.name)

    def _info(self) -> datasets.DatasetInfo:
        return datasets.DatasetInfo(self.config.description, features=datasets.Features(FEATURES))

    def download_and_prepare(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Cache by content, since one config gives different rows in another data directory."""
        self.hash = self.tables.digest
        super().download_and_prepare(output_dir or f"{self.cache_dir}-{self.hash}", *args, **kwargs)

    def _split_generators(self, dl_manager: datasets.DownloadManager) -> list[datasets.SplitGenerator]:
        files = self.tables.files
        self.info.features = datasets.Features.from_arrow_schema(pq.read_schema(files["train"]))
        return [datasets.SplitGenerator(split, {"file": str(files[split])}) for split in self.tables.nonempty_splits]

    def _generate_tables(self, file: str) -> Iterator[tuple[int, pa.Table]]:
        with pq.ParquetFile(file) as table:
            yield from enumerate(map(table.read_row_group, range(table.num_row_groups)))


class RocFileSystem(LocalFileSystem):
    """The data directory as `roc://`. `datasets` runs no loading scripts, but it does query fsspec file systems.

    Globbing `roc://<config>/<split>.parquet` builds that config. So does opening a voice note that a
    Hub repository's rows point at (see `write_hub_directory`).
    """

    protocol = "roc"
    _prepared: ClassVar[WeakKeyDictionary[datasets.DatasetBuilder, ParquetTables]] = WeakKeyDictionary()

    @classmethod
    def _strip_protocol(cls, path: str | Path) -> str:
        address = os.fspath(path).removeprefix("roc://")
        # `datasets` drops a match with fewer hidden directories than its pattern, as under ~/.cache it would have.
        return address if CARD_PATTERN.fullmatch(address) else (get_data_directory() / address).as_posix()

    def glob(self, path: str, maxdepth: int | None = None, detail: bool = False, **_: Any) -> Any:
        requested = Path(self._strip_protocol(path))
        file = self._get_caller_tables(requested.parent.name).files[requested.stem]
        matches = {file.relative_to(get_data_directory()).as_posix(): self.info(file)}
        return matches if detail else list(matches)

    def _get_caller_tables(self, config: str) -> ParquetTables:
        """Build `config` once for each calling `datasets` builder."""
        builder = _find_calling_builder()
        if builder is None:
            if config != SOURCES:  # The card's first config is also resolved before a builder exists.
                raise RuntimeError(STALE_CACHE_MESSAGE)
            return _write_tables(config)
        if builder not in self._prepared:
            tables = _write_tables(config)
            self._prepared[builder] = tables
            _bind_builder(builder, tables)
        return self._prepared[builder]

    def _open(self, path: str, mode: str = "rb", *args: Any, **kwargs: Any) -> Any:
        address = self._strip_protocol(path).removeprefix(f"{get_data_directory().as_posix()}/")
        if (match := PUBLISHED_VOICE_NOTE.fullmatch(address)) and (config := match["config"]) in RECIPES:
            data_directory = get_recipe_directory(config)
            if build.uses_external_clones(config):
                raise FileExistsError(
                    f"{data_directory} has other clones than {match['repo_id']}; set another DATA_DIR"
                )
            path = str(data_directory / match["note"])
            if not self.exists(path):
                lock = hf_hub_download(match["repo_id"], f"{config}/{LOCK_NAME}", repo_type="dataset")
                build.adopt_lock(data_directory, Path(lock))
                build.build_recipe(config, data_directory)
        return super()._open(path, mode, *args, **kwargs)


def _find_calling_builder() -> datasets.DatasetBuilder | None:
    """Return the innermost builder on the call stack that has no config yet. `datasets` has no hook for this."""
    for frame, _ in traceback.walk_stack(None):
        caller = frame.f_locals.get("self")
        if isinstance(caller, datasets.DatasetBuilder) and not hasattr(caller, "config"):
            return caller
    return None


def _bind_builder(builder: datasets.DatasetBuilder, tables: ParquetTables) -> None:
    """Add the digest of `tables` to the builder's cache key, and restrict it to their non-empty splits.

    It caches by the card's text alone, whatever the files' names and dates, and so would return the rows
    of an earlier data directory. And it fails on a split that the card lists but this copy of a corpus lacks.
    """
    builder.hash = f"{builder.hash}-{tables.digest}"
    loaders = {"as_dataset": datasets.DatasetDict, "as_streaming_dataset": datasets.IterableDatasetDict}
    for name, dict_class in loaders.items():
        # A streaming dataset is pickled with its builder, which rules out a closure.
        setattr(builder, name, functools.partial(_load_splits, getattr(builder, name), dict_class, tables))


def _load_splits(load: Any, dict_class: type, tables: ParquetTables, split: str | None = None, **kwargs: Any) -> object:
    if tables.digest not in load.__self__.cache_dir:
        raise RuntimeError(STALE_CACHE_MESSAGE)
    if split:
        return load(split, **kwargs)
    return dict_class({name: load(name, **kwargs) for name in tables.nonempty_splits})


def write_hub_directory(output_directory: Path, repo_id: str, configs: Sequence[str] = ()) -> list[str]:
    """Write what a Hub repository needs: the card, and each config's rows and lock file, but no audio.

    `datasets` reads a repository's tables only from that repository, so here it is the audio that gets a
    `roc://` address.

    Args:
        output_directory: Where the repository's files are written.
        repo_id: The Hub id, which becomes part of each clip's address.
        configs: Names in `RECIPES`. By default those already built, or else `tiny`.

    Returns:
        The names of the configs that were written.

    Raises:
        ValueError: If a reader could not rebuild a config from its lock file.
    """
    names = list(configs) or [name for name in RECIPES if build.is_built(name)] or ["tiny"]
    if unsupported := [name for name in names if name not in RECIPES]:
        raise ValueError(f"{unsupported[0]} can't be rebuilt from a lock file; choose from {', '.join(RECIPES)}")
    if irreproducible := [name for name in names if build.uses_external_clones(name)]:
        raise ValueError(
            f"{irreproducible[0]} can't be rebuilt from a lock file, since its clones were not made by us; "
            "publish with --config runC-no-clones"
        )
    card = DatasetCard.load(CARD_PATH)
    card.data["configs"] = []
    for name in names:
        data_directory = get_recipe_directory(name)
        rows = load_config_rows(name)
        rows["path"] = f"roc://hub/{repo_id}/{name}" + rows["path"].str.removeprefix(str(data_directory))
        tables = {split: table for split, table in _split_table(rows).items() if len(table)}
        for split, table in tables.items():
            write_if_changed(output_directory / name / f"{split}.parquet", _serialize_parquet(table))
        write_if_changed(output_directory / name / LOCK_NAME, (data_directory / LOCK_NAME).read_bytes())
        files = [{"split": split, "path": f"{name}/{split}.parquet"} for split in tables]
        card.data["configs"].append({"config_name": name, "default": name == DEFAULT_CONFIG, "data_files": files})
    example = "tiny" if "tiny" in names else names[0]
    card.text = card.text.replace("import real_or_clone_data\n", "")
    card.text = card.text.replace('real_or_clone_data.PATH, "tiny"', f'"{repo_id}", "{example}"')
    card.save(output_directory / "README.md")
    return names
