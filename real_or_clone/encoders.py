"""The weights of pretrained encoders. Only the layers that run are downloaded, into a verified cache."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from huggingface_hub import cached_assets_path
from numpy.typing import ArrayLike

from airealnet.weights import FloatArray, convert_source_tensors, get_source_names
from real_or_clone.records import CONFIG_FILE, ENCODER_FILE
from real_or_clone.tensor_files import Shapes, TensorFile, encode_header, write_resumable
from real_or_clone.utils.files import PARTIAL_SUFFIX, read_json
from real_or_clone.utils.logging import logger

if TYPE_CHECKING:
    from torch import Tensor, nn

DEFAULT_DETECTOR_DIRECTORY = Path(__file__).parent / "default_detector"
GRAPH_RECORD_FILE = "graph.json"
ENCODER_PREFIX = "encoder."
PRETRAINED_FILE = "model.safetensors"
# The magnitude and direction of a weight-normalized convolution, as older and newer versions of torch name them.
WEIGHT_NORM_PAIRS = (
    ("weight_g", "weight_v"),
    ("parametrizations.weight.original0", "parametrizations.weight.original1"),
)


class UnsupportedWeightLayoutError(OSError):
    """The weights are not in one safetensors file under known names."""


class EncoderReader:
    """Reads an encoder's tensors from the cache where possible, and otherwise from the pretrained model's file.

    Args:
        repo: The pretrained model's Hub id, or its directory if `revision` is None.
        revision: Its commit hash.
        shapes: The tensors to read, by their names in our encoder.

    Raises:
        UnsupportedWeightLayoutError: If the model's file is missing or lacks a tensor.
        OSError: If the Hub cannot be reached.
    """

    def __init__(self, repo: str, revision: str | None, shapes: Shapes) -> None:
        self.shapes = shapes
        self.cached_weights = _read_cached_tensors(f"{repo}@{revision}") if revision else {}
        self.missing_names = [name for name in shapes if name not in self.cached_weights]
        if self.missing_names:
            self._file, is_remote = _open_pretrained_file(repo, revision)
            source_names = [source_name for name in self.missing_names for source_name in get_source_names(name)]
            self._stored_names = _match_stored_names(source_names, self._file.entries.keys())
            if is_remote:
                stored_names = itertools.chain(*self._stored_names.values())
                byte_count = sum(map(self._file.get_byte_count, stored_names))
                logger.info(f"Downloading {byte_count / 1e6:.0f} MB of {repo}. This happens once.")

    def read(self, name: str) -> FloatArray:
        if name in self.cached_weights:
            return self.cached_weights[name]
        sources = []
        for source_name in get_source_names(name):
            tensors = [self._file.read(stored_name) for stored_name in self._stored_names[source_name]]
            sources.append(tensors[0] if len(tensors) == 1 else _apply_weight_norm(*tensors))
        return convert_source_tensors(sources, len(self.shapes[name]))


def compute_weights_sha256(weights: Mapping[str, ArrayLike], preamble: str = "") -> str:
    """Hash `preamble` and the values of arrays or CPU tensors, in the order of their names."""
    digest = hashlib.sha256(preamble.encode())
    for name in sorted(weights):
        digest.update(np.ascontiguousarray(weights[name]).data)
    return digest.hexdigest()


def get_shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor in a module's state dict."""
    return {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}


def select_encoder_shapes(network_shapes: Shapes) -> dict[str, tuple[int, ...]]:
    """Return the encoder's entries of a whole network's shapes, under their names within the encoder."""
    return {
        name.removeprefix(ENCODER_PREFIX): tuple(shape)
        for name, shape in network_shapes.items()
        if name.startswith(ENCODER_PREFIX)
    }


def load_pinned_encoder_weights(pin: Mapping[str, str], shapes: Shapes) -> dict[str, FloatArray]:
    """Load the pretrained weights that a detector was trained on, downloading them if the cache is absent or corrupt.

    Args:
        pin: The `repo`, its `revision` and the `sha256` of the weights.
        shapes: The encoder's tensors.

    Returns:
        Arrays that are mapped copy-on-write from the cache.

    Raises:
        OSError: If the download fails or has another hash.
    """
    path = _get_cache_path(pin["sha256"])
    if weights := _read_verified_file(path):
        return weights
    with lock_cache():
        if weights := _read_verified_file(path):
            return weights
        if path.exists():
            logger.warning(f"Replacing {path}, which is corrupt or unreadable.")
            path.unlink()
        reader = EncoderReader(pin["repo"], pin["revision"], shapes)
        return _fill_cache(reader, f"{pin['repo']}@{pin['revision']}", pin["sha256"])


def load_pretrained_encoder_weights(repo_or_directory: str | Path, encoder: nn.Module) -> dict[str, Tensor] | None:
    """Load a pretrained model's weights for training.

    Args:
        repo_or_directory: The model's Hub id or directory.
        encoder: The encoder whose tensors are needed.

    Returns:
        A state dict for `encoder`, or None if only transformers can read the model's files.

    Raises:
        OSError: If the download fails.
    """
    import torch

    repo = str(repo_or_directory)
    shapes = get_shapes(encoder)
    try:
        if Path(repo).is_dir():
            reader = EncoderReader(repo, None, shapes)
            weights = {name: reader.read(name) for name in shapes}
        else:
            revision = resolve_encoder_revision(repo, encoder)
            with lock_cache():
                reader = EncoderReader(repo, revision, shapes)
                weights = _fill_cache(reader, f"{repo}@{revision}") if reader.missing_names else reader.cached_weights
    except UnsupportedWeightLayoutError:
        return None
    return {name: torch.from_numpy(weights[name]) for name in shapes}


def resolve_encoder_revision(repo: str, encoder: nn.Module) -> str:
    """Return the commit to train on: the pinned one for the default detector's encoder, and otherwise the newest."""
    from huggingface_hub import hf_hub_download

    pin = read_json(DEFAULT_DETECTOR_DIRECTORY / ENCODER_FILE)
    pinned_shapes = select_encoder_shapes(read_json(DEFAULT_DETECTOR_DIRECTORY / GRAPH_RECORD_FILE).get("shapes", {}))
    # `encoder` follows the repository's newest config, which the pinned weights need not fit.
    if repo == pin["repo"] and all(
        pinned_shapes.get(name, shape) == shape for name, shape in get_shapes(encoder).items()
    ):
        return pin["revision"]
    return Path(hf_hub_download(repo, CONFIG_FILE)).parent.name


def get_cache_directory() -> Path:
    """Return the directory of the cached weights, under `HF_HOME`."""
    return cached_assets_path("real-or-clone", "encoders")


@contextmanager
def lock_cache() -> Iterator[None]:
    """Exclude other processes from writing the cache. Reading a verified file needs no lock or write access."""
    from filelock import FileLock

    directory = get_cache_directory()
    try:
        with FileLock(directory / "download.lock", mode=0o666, is_singleton=True):
            yield
    except PermissionError as error:
        raise OSError(f"the weights cannot be cached in {directory}: permission denied; set HF_HOME") from error


def _get_cache_path(sha256: str) -> Path:
    return get_cache_directory() / f"{sha256[:16]}.safetensors"


def _read_verified_file(path: Path, source: str | None = None) -> dict[str, FloatArray]:
    """Return the tensors of a cache file if their hash is its name, and if it was made from `source`."""
    with suppress(OSError, ValueError, KeyError):
        file = TensorFile.open(path)
        if source in (None, file.metadata.get("source")):
            weights = file.read_all()
            if compute_weights_sha256(weights).startswith(path.stem):
                return weights
    return {}


def _read_cached_tensors(source: str) -> dict[str, FloatArray]:
    """Collect the tensors that were downloaded before, possibly for another number of layers."""
    weights: dict[str, FloatArray] = {}
    for path in sorted(get_cache_directory().glob("*.safetensors")):
        weights |= _read_verified_file(path, source)
    return weights


def _fill_cache(reader: EncoderReader, source: str, expected_sha256: str | None = None) -> dict[str, FloatArray]:
    shapes = dict(sorted(reader.shapes.items()))
    header = encode_header(shapes, {"source": source})
    partial_path = get_cache_directory() / f"{hashlib.sha256(header).hexdigest()[:16]}{PARTIAL_SUFFIX}"
    sizes = {name: 4 * math.prod(shape) for name, shape in shapes.items()}
    write_resumable(partial_path, header, sizes, lambda name: reader.read(name).tobytes())
    with partial_path.open("rb") as file:
        file.seek(len(header))
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    if expected_sha256 not in (None, sha256):
        partial_path.unlink()
        raise OSError(f"the download from {source} is not what the detector was trained on; run again to repeat it")
    return TensorFile.open(partial_path.replace(_get_cache_path(sha256))).read_all()


def _open_pretrained_file(repo: str, revision: str | None) -> tuple[TensorFile, bool]:
    """Return the pretrained model's weights file, and whether it is remote."""
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError

    path = try_to_load_from_cache(repo, PRETRAINED_FILE, revision=revision) if revision else f"{repo}/{PRETRAINED_FILE}"
    # The Hub's cache also records which files do not exist, with a value that is neither None nor a path.
    if isinstance(path, str) and Path(path).is_file():
        return TensorFile.open(Path(path)), False
    if revision and path is None:
        with suppress(EntryNotFoundError):
            return TensorFile.open_remote(repo, PRETRAINED_FILE, revision), True
    raise UnsupportedWeightLayoutError(f"{repo} has no {PRETRAINED_FILE}")


def _match_stored_names(source_names: Iterable[str], stored_names: Set[str]) -> dict[str, list[str]]:
    """A model with a head stores its base model's tensors under a prefix, such as `wav2vec2.`."""
    for prefix in ("", *sorted({f"{name.partition('.')[0]}." for name in stored_names})):
        matches = {}
        for source_name in source_names:
            stem = prefix + source_name.removesuffix("weight")
            candidates = [[prefix + source_name], *([stem + name for name in pair] for pair in WEIGHT_NORM_PAIRS)]
            matches[source_name] = next((names for names in candidates if set(names) <= stored_names), [])
        if all(matches.values()):
            return matches
    raise UnsupportedWeightLayoutError(f"{PRETRAINED_FILE} lacks some of the encoder's weights")


def _apply_weight_norm(magnitude: FloatArray, direction: FloatArray) -> FloatArray:
    reduced_axes = tuple(axis for axis, size in enumerate(magnitude.shape) if size == 1)
    norm = np.sqrt(np.square(direction, dtype=np.float64).sum(reduced_axes, keepdims=True))
    return (direction * (magnitude / norm)).astype(np.float32)
