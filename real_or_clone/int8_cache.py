"""The default detector's weights in int8, which its packaged ONNX graph reads as external data.

The package holds the graph, which `export.write_default_graph` generates from the torch network, and `graph.json`.
The first run builds the weights file with NumPy alone, and every later run verifies its checksum.
"""

import hashlib
import math
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TypedDict

import numpy as np
import xxhash

from airealnet.weights import FloatArray, is_quantizable, quantize_weight
from real_or_clone.checkpoint import Checkpoint, PackedWeights
from real_or_clone.encoders import (
    ENCODER_PREFIX,
    GRAPH_RECORD_FILE,
    EncoderReader,
    get_cache_directory,
    load_pinned_encoder_weights,
    lock_cache,
    select_encoder_shapes,
)
from real_or_clone.records import ENCODER_FILE
from real_or_clone.tensor_files import write_resumable
from real_or_clone.utils.files import PARTIAL_SUFFIX, read_json
from real_or_clone.utils.logging import logger

GRAPH_FILE = "graph.onnx"
WEIGHTS_FILE_TEMPLATE = "{}.int8"


class GraphRecord(TypedDict):
    """`graph.json` of a packed checkpoint. That of an ONNX export has only the first two keys."""

    digest: str
    source_checksum: str
    weights_checksum: str
    shapes: dict[str, tuple[int, ...]]


def encode_tensor(name: str, weight: FloatArray) -> dict[str, np.ndarray]:
    """Return the graph's initializers for the network's tensor `name`, in the order of the weights file."""
    if not is_quantizable(name, weight.shape):
        return {name: weight}
    integers, scale = quantize_weight(weight)
    return {f"{name}_scale": scale, name: integers}


def prepare_int8_weights(checkpoint: Checkpoint) -> Path:
    """Verify the cached int8 weights of a packed checkpoint, and build them if they are absent or corrupt.

    Args:
        checkpoint: A packed checkpoint with a graph.

    Returns:
        The directory of the weights file.

    Raises:
        OSError: If the download fails, the disk is full, or the result has the wrong checksum.
        ValueError: If the graph was generated for another config or other weights.
    """
    record = GraphRecord(**read_json(checkpoint.directory / GRAPH_RECORD_FILE))  # type: ignore[typeddict-item]
    if record.get("source_checksum") != checkpoint.compute_source_checksum():
        raise ValueError(
            f"the graph in {checkpoint.directory} is outdated; run real_or_clone.export.write_default_graph"
        )
    path = get_cache_directory() / WEIGHTS_FILE_TEMPLATE.format(record["weights_checksum"])
    if not _has_checksum(path, record["weights_checksum"]):
        with lock_cache():
            if not _has_checksum(path, record["weights_checksum"]):
                if path.exists():
                    logger.warning(f"Replacing {path}, which is corrupt or unreadable.")
                    path.unlink()
                _write_weights(checkpoint, record, path)
    return path.parent


def _has_checksum(path: Path, expected_checksum: str) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest() == expected_checksum
    return False


def _write_weights(checkpoint: Checkpoint, record: GraphRecord, path: Path) -> None:
    shapes = record["shapes"]
    pin = read_json(checkpoint.directory / ENCODER_FILE)
    read_pretrained: Callable[[str], FloatArray]
    if find_spec("torch"):  # The full install keeps the fp32 weights too, for training and exporting.
        read_pretrained = load_pinned_encoder_weights(pin, select_encoder_shapes(shapes)).__getitem__
    else:
        read_pretrained = EncoderReader(pin["repo"], pin["revision"], select_encoder_shapes(shapes)).read
    packed = PackedWeights(checkpoint.directory)

    def encode_block(name: str) -> bytes:
        pretrained = read_pretrained(name.removeprefix(ENCODER_PREFIX)) if name.startswith(ENCODER_PREFIX) else None
        initializers = encode_tensor(name, packed.compose(name, shapes[name], pretrained))
        return b"".join(array.tobytes() for array in initializers.values())

    sizes = {
        name: math.prod(shape) + 4 * shape[0] if is_quantizable(name, shape) else 4 * math.prod(shape)
        for name, shape in shapes.items()
    }
    partial_path = path.with_name(path.name + PARTIAL_SUFFIX)
    write_resumable(partial_path, b"", sizes, encode_block)
    if not _has_checksum(partial_path, record["weights_checksum"]):
        partial_path.unlink()
        raise OSError(
            f"the download from {pin['repo']} is not what the detector was trained on; run again to repeat it"
        )
    partial_path.replace(path)
