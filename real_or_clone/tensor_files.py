"""Reads single tensors of local and remote safetensors files, and writes weight files resumably, without torch."""

import bisect
import errno
import itertools
import json
import math
from collections.abc import Buffer, Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from airealnet.inference import map_with_prefetch
from airealnet.weights import FloatArray

MAX_CONCURRENT_READS = 4
LENGTH_FIELD_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # The limit of the safetensors format.
HTTP_TIMEOUT_S = 60
# NumPy has no bfloat16, which is the upper half of a float32.
STORAGE_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}

type Shapes = Mapping[str, tuple[int, ...]]


class TensorFile:
    """The floating-point tensors of a safetensors file.

    Args:
        description: The file's name in error messages.
        read_range: Returns the file's bytes from a start offset up to a stop offset.

    Raises:
        ValueError: If the header is invalid.
    """

    def __init__(self, description: str, read_range: Callable[[int, int], Buffer]) -> None:
        self._read_range = read_range
        header_size = int.from_bytes(bytes(read_range(0, LENGTH_FIELD_BYTES)), "little")
        if not 0 < header_size <= MAX_HEADER_BYTES:
            raise ValueError(f"{description} is not a safetensors file")
        self._data_offset = LENGTH_FIELD_BYTES + header_size
        header = json.loads(bytes(read_range(LENGTH_FIELD_BYTES, self._data_offset)))
        self.metadata: dict[str, str] = header.get("__metadata__") or {}
        self.entries = {name: entry for name, entry in header.items() if entry.get("dtype") in STORAGE_TYPES}

    @classmethod
    def open(cls, path: Path) -> Self:
        """Map a local file copy-on-write, so that only the tensors in use take memory."""
        content = np.asarray(np.memmap(path, np.uint8, "c"))
        return cls(str(path), lambda start, stop: content[start:stop].data)

    @classmethod
    def open_remote(cls, repo: str, filename: str, revision: str) -> Self:
        """Open a file on the Hugging Face Hub, which is then read by HTTP range requests."""
        return cls(f"{filename} of {repo}", partial(_download_range, repo, filename, revision))

    def get_byte_count(self, name: str) -> int:
        start, stop = self.entries[name]["data_offsets"]
        return stop - start

    def read(self, name: str, upcast: bool = True) -> np.ndarray:
        """Return the tensor `name` in fp32, or without `upcast` in its stored NumPy type."""
        entry = self.entries[name]
        start, stop = (self._data_offset + offset for offset in entry["data_offsets"])
        values = np.frombuffer(self._read_range(start, stop), STORAGE_TYPES[entry["dtype"]]).reshape(entry["shape"])
        if entry["dtype"] == "BF16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32, copy=False) if upcast else values

    def read_all(self) -> dict[str, FloatArray]:
        return {name: self.read(name) for name in self.entries}


def encode_header(shapes: Shapes, metadata: Mapping[str, str]) -> bytes:
    """Return the start of a safetensors file whose fp32 tensors follow in the order of `shapes`."""
    entries: dict[str, Any] = {"__metadata__": metadata}
    offset = 0
    for name, shape in shapes.items():
        size = 4 * math.prod(shape)
        entries[name] = {"dtype": "F32", "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(LENGTH_FIELD_BYTES, "little") + header


def write_resumable(path: Path, header: bytes, sizes: Mapping[str, int], encode: Callable[[str], bytes]) -> None:
    """Write a header and one block for each tensor, continuing after the last complete block already in `path`.

    Args:
        path: The output file. It never takes more disk space than its final size.
        header: The bytes before the first block.
        sizes: Each block's size in bytes, in file order.
        encode: Returns the block for a name. It is called from several threads.

    Raises:
        OSError: If the disk is full, or `encode` cannot read its source.
    """
    from tqdm.auto import tqdm

    offsets = list(itertools.accumulate(sizes.values(), initial=len(header)))
    try:
        with path.open("ab") as file:
            complete_count = bisect.bisect_right(offsets, file.tell()) - 1
            if complete_count < 0:
                file.truncate(0)
                file.write(header)
                complete_count = 0
            else:
                file.truncate(offsets[complete_count])
            byte_counts = {"initial": offsets[complete_count], "total": offsets[-1]}
            with tqdm(desc="Weights", unit="B", unit_scale=True, leave=False, disable=None, **byte_counts) as progress:
                for block in map_with_prefetch(encode, list(sizes)[complete_count:], MAX_CONCURRENT_READS):
                    progress.update(file.write(block))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise OSError(
            f"no space is left in {path.parent} for {offsets[-1] / 1e6:.0f} MB of weights; "
            "free some and run again to resume, or set HF_HOME to another disk"
        ) from error


def _download_range(repo: str, filename: str, revision: str, start: int, stop: int) -> bytes:
    import httpx2
    from huggingface_hub import hf_hub_url
    from huggingface_hub.errors import EntryNotFoundError, OfflineModeIsEnabled
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff, http_stream_backoff

    def validate_response(response: httpx2.Response) -> None:
        hf_raise_for_status(response)
        if response.status_code != httpx2.codes.PARTIAL_CONTENT:
            raise OSError(
                f"the server for {repo} does not support range requests. Use another HF_ENDPOINT, or download the "
                f"whole file once: hf download {repo} {filename} --revision {revision}"
            )

    url = hf_hub_url(repo, filename, revision=revision)
    headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    options: dict[str, Any] = {"headers": headers, "follow_redirects": True, "timeout": HTTP_TIMEOUT_S}
    try:
        if start == 0:
            # The first request is streamed, so that a whole file in the response is rejected before it is read.
            with http_stream_backoff("GET", url, retry_on_exceptions=(), **options) as response:
                validate_response(response)
                response.read()
        else:
            response = http_backoff("GET", url, **options)
            validate_response(response)
    except EntryNotFoundError:
        raise
    except (httpx2.HTTPError, OfflineModeIsEnabled) as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise OSError(f"the weights must be downloaded once from {repo} on the Hugging Face Hub: {cause}") from error
    if len(response.content) != stop - start:
        raise OSError(f"{filename} of {repo} is truncated")
    return response.content
