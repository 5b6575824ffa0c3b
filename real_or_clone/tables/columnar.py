"""Reads Parquet and JSON Lines files into text columns."""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pyarrow.parquet as pq

from audio_airealnet import AUDIO_SUFFIXES
from real_or_clone.tables.cells import TableError
from real_or_clone.utils.files import get_data_directory, write_if_changed
from real_or_clone.utils.locks import lock_task

BATCH_ROW_COUNT = 65_536
AUDIO_BATCH_ROW_COUNT = 64


def read_columns(path: Path) -> dict[str, pa.StringArray]:
    """Return every column as text. A `datasets` audio column becomes `path`, and class labels become names."""
    try:
        parts = [_convert_to_text(batch) for batch in _read_batches(path)]
    except (pa.ArrowException, TableError) as error:
        raise TableError(f"{path} can't be read as a table: {error}") from None
    if not parts:
        raise TableError(f"{path} has no rows")
    return {name: pa.concat_arrays([part[name] for part in parts]) for name in parts[0]}


def _read_batches(path: Path) -> Iterator[pa.RecordBatch]:
    if path.suffix.lower() == ".jsonl":
        yield from pyarrow.json.read_json(path).to_batches()
        return
    with pq.ParquetFile(path, pre_buffer=False) as file:
        has_audio = any(_is_audio(field.type) for field in file.schema_arrow)
        for batch in file.iter_batches(AUDIO_BATCH_ROW_COUNT if has_audio else BATCH_ROW_COUNT):
            yield batch.replace_schema_metadata(file.schema_arrow.metadata)


def _is_audio(data_type: pa.DataType) -> bool:
    return pa.types.is_struct(data_type) and any(field.name in ("path", "bytes", "array") for field in data_type)


def _convert_to_text(batch: pa.RecordBatch) -> dict[str, pa.StringArray]:
    metadata = json.loads((batch.schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    audio_name = next((field.name for field in batch.schema if _is_audio(field.type)), None)
    columns = {}
    for name, cells in zip(batch.schema.names, batch.columns, strict=True):
        feature = features.get(name)
        if name.startswith("__index_level_") or "binary" in str(cells.type).partition("<")[0]:
            continue
        if name == audio_name:
            name = "path"
            cells = pa.array(_get_audio_paths(cells), pa.string())
        elif name == "path" and audio_name:
            name = "source_path"
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            # Many datasets list the fakes first, and -1 means unlabelled.
            cells = pa.array(feature["names"]).take(pc.if_else(pc.less(cells, 0), None, cells))
        elif pa.types.is_nested(cells.type):
            cells = pa.array([None if cell is None else json.dumps(cell, default=str) for cell in cells.to_pylist()])
        columns[name] = pc.utf8_trim_whitespace(cells.cast(pa.string()).fill_null(""))
    return columns


def _get_audio_paths(cells: pa.StructArray) -> list[str | None]:
    if cells.type.get_field_index("array") >= 0:
        raise TableError("its audio is stored as numbers; cast that column to datasets.Audio() and save it again")
    clips = [clip or {} for clip in cells.to_pylist()]
    return [
        _extract_audio(clip["bytes"], clip.get("path")) if clip.get("bytes") else clip.get("path") for clip in clips
    ]


def _extract_audio(content: bytes, name: str | None) -> str:
    """Write embedded audio under its original name, in a directory named for its hash, and return the path."""
    digest = hashlib.sha256(content).hexdigest()[:32]
    original_path = PureWindowsPath(name or "")
    stem = re.sub(r"[^\w-]", "_", original_path.stem)[-60:] or digest
    suffix = original_path.suffix if original_path.suffix.lower() in AUDIO_SUFFIXES else ""
    path = get_data_directory() / "unpacked" / digest[:2] / digest / (stem + suffix)
    if not path.exists():
        with lock_task(get_data_directory(), "unpacked"):
            write_if_changed(path, content)
    return str(path)
