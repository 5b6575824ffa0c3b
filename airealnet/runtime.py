"""The precision settings of both runtimes, and ONNX Runtime sessions without telemetry or spin-waiting."""

import os
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Protocol

import numpy as np

# Read once, when the library is imported. Without it, the library stores a device id and queues usage events.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

PRECISIONS = ("auto", "fp32")
# On a CPU, the fused operator takes several times as long as an addition and a layer norm.
SLOW_OPTIMIZERS = ("SkipLayerNormFusion",)


class Session(Protocol):
    """The part of `onnxruntime.InferenceSession` that we use."""

    def run(self, output_names: list[str] | None, inputs: Mapping[str, np.ndarray], /) -> list[np.ndarray]:
        """Return the named outputs, or all of them for None."""


def validate_precision(precision: str) -> None:
    """Raise ValueError unless `precision` is one of `PRECISIONS`."""
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, got {precision!r}")


def open_session(
    model: str | Path | bytes, threads: int = 1, weights_directory: Path | None = None, use_arena: bool = True
) -> Session:
    """Create a CPU inference session.

    Args:
        model: The path or the content of an ONNX file.
        threads: The number of threads that compute one operator.
        weights_directory: The directory of the external data, for a model that is given as bytes.
        use_arena: Whether the session keeps its working memory between runs.

    Returns:
        An `onnxruntime.InferenceSession`, which threads may share.
    """
    # transformers runs the import statements of remote code before the code itself, which would be too early.
    onnxruntime = import_module("onnxruntime")
    onnxruntime.disable_telemetry_events()  # Windows has a second kind, which ignores the variable.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # On a busy machine, spinning threads take many times the CPU time of the work itself.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Memory plans are kept for each input shape, and clips have any length.
    options.enable_mem_pattern = False
    options.enable_cpu_mem_arena = use_arena
    if weights_directory:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(weights_directory))
    return onnxruntime.InferenceSession(
        model, options, providers=["CPUExecutionProvider"], disabled_optimizers=SLOW_OPTIMIZERS
    )
