"""Runs a directory written by `real-or-clone export --onnx`, with neither torch nor transformers.

python onnx_airealnet.py note.opus ...
"""

import json
import os
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from airealnet.contexts import Job, ModelOutputs
from airealnet.inference import InferenceEngine
from airealnet.runtime import Session, open_session, validate_precision
from airealnet.vad import VAD_FILE, VoiceActivityDetector
from audio_airealnet import AudioError

MODEL_FILE = "model.onnx"
INT8_MODEL_FILE = "model-int8.onnx"
INPUT_NAMES = ("waveforms", "stretches")
OUTPUT_NAMES = ("logits", "damage", "voice")
MAX_THREADS_PER_JOB = 8
JOBS_PER_CHUNK = 2


class OnnxRunner:
    """Runs one job on each core, or fewer jobs than cores on several threads each. No job is padded.

    Args:
        model_path: The ONNX file.
        weights_directory: The directory of its external data, if that is not beside it.
    """

    def __init__(self, model_path: Path, weights_directory: Path | None = None) -> None:
        self.model_path = model_path
        self.weights_directory = weights_directory
        # torch obeys this variable, which launchers set to divide the cores between processes.
        thread_limit = os.environ.get("OMP_NUM_THREADS", "")
        self.core_count = (thread_limit.isdigit() and int(thread_limit)) or os.process_cpu_count() or 1
        self.capacity = self.core_count + 1
        self._pool = ThreadPoolExecutor(self.core_count, "score")
        self._sessions: dict[int, Session] = {}
        self._lock = threading.Lock()
        # With so few cores, a first recording gains less from a multithreaded session than it takes to open one.
        # The single-threaded one opens during decoding. If that fails, the first job raises the error.
        self._is_starting = self.core_count <= JOBS_PER_CHUNK
        if self._is_starting:
            self._pool.submit(self._get_session, 1)

    def run(self, jobs: list[Job]) -> list[ModelOutputs]:
        is_starting = self._is_starting
        self._is_starting = False
        if len(jobs) < self.core_count and not is_starting:
            return [self._run_job(job, min(self.core_count, MAX_THREADS_PER_JOB)) for job in jobs]
        return [future.result() for future in [self.submit(job) for job in jobs]]

    def submit(self, job: Job) -> Future[ModelOutputs]:
        return self._pool.submit(self._run_job, job, 1)

    def _run_job(self, job: Job, thread_count: int) -> ModelOutputs:
        inputs = {name: array[None] for name, array in zip(INPUT_NAMES, job, strict=True)}
        outputs = self._get_session(thread_count).run(None, inputs)
        if len(outputs) == 1:  # A graph of release 0.1.0 has no degradation estimate.
            outputs.append(np.zeros_like(outputs[0][..., :1]))
        return np.concatenate(outputs, -1)[0]

    def _get_session(self, thread_count: int) -> Session:
        """Each session holds a packed copy of the weights, so it is created only when it is needed."""
        with self._lock:
            if thread_count not in self._sessions:
                model = self.model_path.read_bytes() if self.weights_directory else self.model_path
                try:
                    self._sessions[thread_count] = open_session(model, thread_count, self.weights_directory)
                except Exception as error:  # ONNX Runtime's exceptions have no common base class.
                    raise OSError(f"{self.model_path.name} cannot be loaded: {error}") from error
            return self._sessions[thread_count]


def select_model_file(directory: Path, precision: str) -> Path:
    """Return an export's int8 graph if it has one and `precision` is `auto`, and otherwise its fp32 graph."""
    validate_precision(precision)
    has_int8 = (directory / INT8_MODEL_FILE).is_file()
    path = directory / (INT8_MODEL_FILE if precision == "auto" and has_int8 else MODEL_FILE)
    if not path.is_file():
        raise FileNotFoundError(f"{directory} has no {path.name}")
    return path


def load_onnx_detector(folder: str | os.PathLike = Path(__file__).parent, precision: str = "auto") -> InferenceEngine:
    """Load an ONNX export.

    Args:
        folder: The export's directory. The default is the directory of this file.
        precision: `auto`, or `fp32` to disable the fast path.

    Returns:
        An engine with `check`, `check_many` and `listen`.

    Raises:
        ValueError: If `precision` is unknown.
        FileNotFoundError: If the directory lacks the config or the graph.
    """
    directory = Path(folder)
    config = SimpleNamespace(**json.loads((directory / "config.json").read_bytes()))
    runner = OnnxRunner(select_model_file(directory, precision))
    return InferenceEngine(config, runner, VoiceActivityDetector(directory / VAD_FILE))


if __name__ == "__main__":
    has_failed = False
    for input_path, result in zip(sys.argv[1:], load_onnx_detector().check_many(sys.argv[1:]), strict=True):
        has_failed |= isinstance(result, AudioError)
        fields = {"error": str(result)} if isinstance(result, AudioError) else result.to_dict()
        print(json.dumps({"path": input_path, **fields}))
    sys.exit(has_failed)
