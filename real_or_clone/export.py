"""Writes a detector as a Hub model directory, or as an ONNX directory that needs no torch."""

import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from airealnet import onnx
from airealnet.serialization import compute_weights_checksum, drop_stale_calibration, write_flat_code
from airealnet.vad import locate_vad_files
from modeling_airealnet import NUMPY_REQUIREMENTS, AIRealNetForAudioClassification
from real_or_clone.cards import write_model_card
from real_or_clone.checkpoint import Checkpoint, open_checkpoint
from real_or_clone.encoders import DEFAULT_DETECTOR_DIRECTORY, GRAPH_RECORD_FILE, get_shapes
from real_or_clone.int8_cache import GRAPH_FILE, GraphRecord
from real_or_clone.records import CONFIG_FILE
from real_or_clone.utils.files import create_directory_atomic, write_json


def export_detector(directory: str | Path, model: str | Path | None = None, trust_remote_code: bool = False) -> None:
    """Write a complete Hub model directory with the current code.

    Args:
        directory: A new or empty directory.
        model: A checkpoint's directory or Hub id, or an adapter's directory. The default is the default detector.
        trust_remote_code: Whether to import the checkpoint's custom modules, if it has any.

    Raises:
        FileExistsError: If `directory` is not empty.
    """
    with create_directory_atomic(Path(directory)) as partial_directory:
        write_hub_model(partial_directory, open_checkpoint(model, trust_remote_code))
        write_model_card(partial_directory)


def export_onnx(directory: str | Path, model: str | Path | None = None, trust_remote_code: bool = False) -> None:
    """Write the network as ONNX, also in int8 if it allows that, with the code that decodes and scores audio.

    Args:
        directory: A new or empty directory.
        model: A checkpoint's directory or Hub id, or an adapter's directory. The default is the default detector.
        trust_remote_code: Whether to import the checkpoint's custom modules, if it has any.

    Raises:
        FileExistsError: If `directory` is not empty.
        ValueError: If the `onnx` extra is not installed.
    """
    _require_onnx_extra()
    from real_or_clone.onnx_graph import write_graph

    with create_directory_atomic(Path(directory)) as partial_directory:
        checkpoint = open_checkpoint(model, trust_remote_code)
        network = checkpoint.load_network()
        drop_stale_calibration(checkpoint.config, network)
        write_graph(network, partial_directory / onnx.MODEL_FILE, int8=False)
        if checkpoint.config.allow_int8:
            write_graph(network, partial_directory / onnx.INT8_MODEL_FILE, int8=True)
        write_json(partial_directory / CONFIG_FILE, vars(checkpoint.config))
        source_checksum = Checkpoint(partial_directory, checkpoint.config).compute_source_checksum()
        record = {"digest": checkpoint.compute_digest(network), "source_checksum": source_checksum}
        write_json(partial_directory / GRAPH_RECORD_FILE, record)
        write_flat_code(onnx.__name__, partial_directory, as_package=False)
        for name, source_path in locate_vad_files().items():
            shutil.copyfile(source_path, partial_directory / name)
        (partial_directory / "requirements.txt").write_text("\n".join(NUMPY_REQUIREMENTS) + "\n")
        copy_records(checkpoint, partial_directory)


def write_default_graph(directory: Path = DEFAULT_DETECTOR_DIRECTORY) -> None:
    """Generate the weightless int8 graph of a packed checkpoint, after its weights, config or network code changed."""
    _require_onnx_extra()
    from real_or_clone.onnx_graph import write_graph_without_weights

    checkpoint = open_checkpoint(directory)
    network = checkpoint.load_network()
    record = GraphRecord(
        digest=checkpoint.compute_digest(network),
        source_checksum=checkpoint.compute_source_checksum(),
        weights_checksum=write_graph_without_weights(network, directory / GRAPH_FILE),
        shapes=get_shapes(network),
    )
    write_json(directory / GRAPH_RECORD_FILE, record)


def create_hub_model(checkpoint: Checkpoint) -> AIRealNetForAudioClassification:
    """Load a checkpoint as a transformers model with the package's code."""
    return AIRealNetForAudioClassification.from_network(checkpoint.load_network(), vars(checkpoint.config))


def write_hub_model(directory: Path, checkpoint: Checkpoint, **config_changes: Any) -> None:
    """Save a checkpoint's weights and records in `directory`, with `config_changes` applied to its config."""
    model = create_hub_model(checkpoint)
    model.config.update(config_changes)
    is_calibrated = model.config.calibration or model.config.voice_calibration
    model.config.calibrated_weights = compute_weights_checksum(model.network) if is_calibrated else None
    model.save_pretrained(directory)
    copy_records(checkpoint, directory)


def copy_records(checkpoint: Checkpoint, directory: Path) -> None:
    """Copy a checkpoint's license and records into `directory`."""
    for path in checkpoint.list_records():
        shutil.copyfile(path, directory / path.name)


def _require_onnx_extra() -> None:
    if not find_spec("onnxscript"):
        raise ValueError("the ONNX export needs the `onnx` extra: pip install '.[onnx]'")
