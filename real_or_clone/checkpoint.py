"""Reads a checkpoint directory or Hub repository as data: JSON, safetensors and ONNX.

torch is imported only when the network or its weights are loaded.
"""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np

from airealnet.extensions import CUSTOM_MODULE_KEY_PATTERN, CUSTOM_MODULES
from airealnet.onnx import INT8_MODEL_FILE, MODEL_FILE
from airealnet.serialization import (
    EXTENSIONS_MODULE,
    EXTRA_EVALUATION_TEMPLATE,
    PERSISTENT_RECORDS,
    WEIGHT_SPECIFIC_RECORDS,
)
from airealnet.weights import FloatArray
from real_or_clone import DEFAULT_MODEL
from real_or_clone.adapters import find_base_model, merge_adapter
from real_or_clone.encoders import (
    DEFAULT_DETECTOR_DIRECTORY,
    ENCODER_PREFIX,
    GRAPH_RECORD_FILE,
    compute_weights_sha256,
    get_shapes,
    load_pinned_encoder_weights,
    select_encoder_shapes,
)
from real_or_clone.records import CONFIG_FILE, ENCODER_FILE
from real_or_clone.tensor_files import TensorFile
from real_or_clone.utils.files import compute_file_sha256, read_json

if TYPE_CHECKING:
    from torch import Tensor

    from airealnet.network import AIRealNet

WEIGHTS_FILE = "model.safetensors"
LICENSE_FILE = "LICENSE"
RECORD_PATTERNS = (*PERSISTENT_RECORDS, *WEIGHT_SPECIFIC_RECORDS, EXTRA_EVALUATION_TEMPLATE.format("*"))
WEIGHT_PREFIX = "network."
# These keys describe how the directory was saved, or are implied by the weights.
NON_FINGERPRINT_KEYS = (
    "transformers_version", "architectures", "auto_map", "custom_pipelines", "dtype", "calibrated_weights",
    "estimates_damage",
)  # fmt: skip
# The keys that earlier releases did not write. At these values they do not affect the fingerprint.
CONFIG_DEFAULTS = {
    "calibrated_weights": None,
    "estimates_damage": False,
    "backend": None,
    "voice_size": 0,
    "voice_calibration": None,
}
# Other publishers use our model_type. This key is in every config that we have written, and not in theirs.
IDENTIFYING_CONFIG_KEY = "pooled_states"


class UnsupportedCheckpointError(ValueError):
    """The model has another architecture."""


def merge_low_rank_update(base: FloatArray, up: np.ndarray, down: np.ndarray) -> FloatArray:
    """Return `base + up @ down` in fp32, with the same bits on every machine, since fingerprints depend on them."""
    if up.dtype == down.dtype == np.float16:
        # Products of fp16 values are multiples of 2**-48, so float64 sums them exactly in any order.
        update = up.astype(np.float64) @ down.astype(np.float64)
    else:
        update = np.zeros((len(up), down.shape[1]))
        for column, row in zip(up.T.astype(np.float64), down.astype(np.float64), strict=True):
            update += np.outer(column, row)
    return base + update.astype(np.float32).reshape(base.shape)


class PackedWeights:
    """The weights in a packed checkpoint, such as the default detector, which omits the pretrained encoder's.

    Its one safetensors file holds whole tensors, and low-rank updates as `NAME.up` and `NAME.down`.
    """

    def __init__(self, directory: Path) -> None:
        [self.path] = directory.glob("*.safetensors")
        self._file = TensorFile.open(self.path)

    def compose(self, name: str, shape: tuple[int, ...], pretrained: FloatArray | None) -> FloatArray:
        """Return the network's tensor `name`, given its `pretrained` value if it is one of the encoder's."""
        if name in self._file.entries:
            return self._file.read(name)
        if f"{name}.up" in self._file.entries:
            up, down = (self._file.read(f"{name}.{factor}", upcast=False) for factor in ("up", "down"))
            return merge_low_rank_update(np.zeros(shape, np.float32) if pretrained is None else pretrained, up, down)
        if pretrained is None:
            raise ValueError(f"{self.path} lacks the tensor {name}")
        return pretrained


@dataclass(frozen=True)
class Checkpoint:
    """One of our models on disk: a Hub model directory, a packed checkpoint or an ONNX export.

    Attributes:
        directory: Its files. For an adapter, those of the base model.
        config: The content of `config.json`.
        adapter_directory: A PEFT adapter that is merged into the weights.
    """

    directory: Path
    config: SimpleNamespace
    adapter_directory: Path | None = None

    @property
    def is_packed(self) -> bool:
        return self._lacks_weights_file_but_has(ENCODER_FILE)

    @property
    def is_onnx_export(self) -> bool:
        return self._lacks_weights_file_but_has(MODEL_FILE, INT8_MODEL_FILE)

    def _lacks_weights_file_but_has(self, *names: str) -> bool:
        return not (self.directory / WEIGHTS_FILE).exists() and any((self.directory / name).is_file() for name in names)

    def list_records(self) -> list[Path]:
        """Return the license and the training, calibration and evaluation records that apply to these weights."""
        patterns = PERSISTENT_RECORDS if self.adapter_directory else RECORD_PATTERNS
        return [path for pattern in patterns for path in self.directory.glob(pattern)]

    def create_empty_network(self) -> AIRealNet:
        """Construct the network on the meta device."""
        import torch

        from airealnet.network import AIRealNet

        try:
            with torch.device("meta"):
                return AIRealNet(self.config)
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"{self.directory / CONFIG_FILE} is incomplete: {error}") from error

    def load_network(self) -> AIRealNet:
        """Load the network for inference in fp32. Its weights are mapped copy-on-write where possible.

        Raises:
            ValueError: If the weights are corrupt or do not fit the config.
            OSError: If they are missing or cannot be downloaded.
        """
        if self.is_onnx_export:
            raise ValueError(f"{self.directory} is an ONNX export; this needs the checkpoint that it was made from")
        network = self.create_empty_network()
        weights = self._load_packed_weights(network) if self.is_packed else read_weights(self.directory / WEIGHTS_FILE)
        try:
            network.load_state_dict(weights, assign=True)
        except RuntimeError as error:
            raise ValueError(f"the weights in {self.directory} do not fit its {CONFIG_FILE}") from error
        # An interrupted copy can leave a file of the right size that ends in zeros.
        for name, weight in network.encoder.named_parameters():
            if weight.ndim == 2 and not weight.diagonal().any() and not weight.any():
                raise ValueError(f"the weights in {self.directory} are corrupt: encoder.{name} is all zeros")
        if self.adapter_directory:
            from modeling_airealnet import AIRealNetForAudioClassification

            model = AIRealNetForAudioClassification.from_network(network, vars(self.config))
            network = merge_adapter(model, self.adapter_directory).network
        return network.eval().requires_grad_(False)

    def _load_packed_weights(self, network: AIRealNet) -> dict[str, Tensor]:
        import torch

        shapes = get_shapes(network)
        pretrained = load_pinned_encoder_weights(
            read_json(self.directory / ENCODER_FILE), select_encoder_shapes(shapes)
        )
        packed = PackedWeights(self.directory)
        return {
            name: torch.from_numpy(packed.compose(name, shape, pretrained.get(name.removeprefix(ENCODER_PREFIX))))
            for name, shape in shapes.items()
        }

    def compute_digest(self, network: AIRealNet | None = None) -> str:
        """Hash the settings and the fp32 weights, which are loaded unless `network` has them.

        A checkpoint and its exports have the same digest.
        """
        if network is None and not self.adapter_directory and (self.is_packed or self.is_onnx_export):
            record = read_json(self.directory / GRAPH_RECORD_FILE)
            if record.get("source_checksum") == (source_checksum := self.compute_source_checksum()):
                return record["digest"]
            if self.is_onnx_export:
                return source_checksum
        weights = {name: tensor.cpu() for name, tensor in (network or self.load_network()).state_dict().items()}
        return compute_weights_sha256(weights, self._serialize_settings())[:16]

    def compute_source_checksum(self) -> str:
        """Hash what determines the digest of a packed checkpoint or an ONNX export, without loading its network."""
        if self.is_packed:
            paths = [PackedWeights(self.directory).path]
        else:
            # The int8 graph sorts first. It identifies the weights even if the larger fp32 graph was deleted.
            paths = sorted(self.directory.glob("model*.onnx"))[:1]
        parts = [self._serialize_settings(), read_json(self.directory / ENCODER_FILE), *map(compute_file_sha256, paths)]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]

    def _serialize_settings(self) -> str:
        settings = {
            key: value
            for key, value in vars(self.config).items()
            if key not in NON_FINGERPRINT_KEYS and (key, value) not in CONFIG_DEFAULTS.items()
        }
        settings["encoder_config"] = None  # The weights imply it, and transformers adds fields over time.
        return json.dumps(settings, sort_keys=True)


def open_checkpoint(model: str | Path | None, trust_remote_code: bool = False) -> Checkpoint:
    """Locate a checkpoint and read its config.

    Args:
        model: A directory or Hub id of a checkpoint or an ONNX export, or a PEFT adapter's directory. None or
            `default` is the default detector.
        trust_remote_code: Whether to import the checkpoint's custom pooling and back-end modules, if it has any.

    Returns:
        The checkpoint, whose weights are not loaded yet.

    Raises:
        FileNotFoundError: If there is no such model.
        UnsupportedCheckpointError: If it has another architecture.
    """
    directory = DEFAULT_DETECTOR_DIRECTORY if model in (None, DEFAULT_MODEL) else Path(str(model)).expanduser()
    adapter_directory = None
    if base_model := find_base_model(directory):
        adapter_directory = directory
        model = base_model
        directory = DEFAULT_DETECTOR_DIRECTORY if model == DEFAULT_MODEL else Path(model)
    if not directory.is_dir():
        directory = download_checkpoint(str(model), trust_remote_code)
    if not (directory / CONFIG_FILE).is_file():
        raise FileNotFoundError(f"{model} is not a checkpoint: it has no {CONFIG_FILE}")
    checkpoint = Checkpoint(directory, read_config(directory / CONFIG_FILE, model))
    if trust_remote_code and not checkpoint.is_onnx_export:
        _register_custom_modules(checkpoint)
    return dataclasses.replace(checkpoint, adapter_directory=adapter_directory)


def _register_custom_modules(checkpoint: Checkpoint) -> None:
    keys = (getattr(checkpoint.config, name, None) or "" for name in ("pooling", "backend"))
    if any(CUSTOM_MODULE_KEY_PATTERN.fullmatch(key) and key not in CUSTOM_MODULES for key in keys):
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        CUSTOM_MODULES.update(
            get_class_from_dynamic_module(f"{EXTENSIONS_MODULE}.CUSTOM_MODULES", checkpoint.directory)
        )


def download_checkpoint(repo_id: str, with_code: bool = False) -> Path:
    """Download the config, weights and records of a Hub repository, and return their directory."""
    from huggingface_hub import snapshot_download

    validate_hub_checkpoint(repo_id)
    patterns = [CONFIG_FILE, WEIGHTS_FILE, MODEL_FILE, INT8_MODEL_FILE, GRAPH_RECORD_FILE, *RECORD_PATTERNS]
    return Path(snapshot_download(repo_id, allow_patterns=[*patterns, "*_airealnet.py"] if with_code else patterns))


def validate_hub_checkpoint(repo_id: str) -> None:
    """Raise as `open_checkpoint` does unless the Hub repository has one of our configs."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError

    try:
        config_path = Path(hf_hub_download(repo_id, CONFIG_FILE))
    except (HFValidationError, HfHubHTTPError, EntryNotFoundError) as error:
        raise FileNotFoundError(f"{repo_id} is neither a directory nor a readable model on the Hub") from error
    read_config(config_path, repo_id)


def read_config(path: Path, model: str | Path | None) -> SimpleNamespace:
    """Read a `config.json`, or raise UnsupportedCheckpointError with the name `model`."""
    config = read_json(path)
    if config.get("model_type") != "airealnet" or IDENTIFYING_CONFIG_KEY not in config:
        raise UnsupportedCheckpointError(f"{model} is not a Real or Clone checkpoint")
    return SimpleNamespace(**CONFIG_DEFAULTS | config)


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read a Hub model's weights as a state dict for `AIRealNet`, with floating-point tensors in fp32."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}; weights are read from safetensors only")
    try:
        tensors = load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{path} is corrupt: {error}") from error
    return {
        name.removeprefix(WEIGHT_PREFIX): tensor.float() if tensor.is_floating_point() else tensor
        for name, tensor in tensors.items()
    }
