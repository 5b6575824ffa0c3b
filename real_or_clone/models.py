"""Loads whatever a user names as a model behind one interface. torch is imported only for a model that needs it."""

import ctypes
import dataclasses
import math
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, Protocol, Self, cast

import soxr

from airealnet.calibration import Calibration, ContextScores, Floats, ScoredSpan
from airealnet.config import ModelConfig
from airealnet.contexts import Runner
from airealnet.inference import InferenceEngine, map_with_prefetch
from airealnet.onnx import INT8_MODEL_FILE, OnnxRunner, select_model_file
from airealnet.references import References
from airealnet.result import Result, VoiceRecord
from airealnet.runtime import validate_precision
from airealnet.scoring import ChunkScores, DecisionPolicy, RecordingScores
from airealnet.serialization import drop_stale_calibration
from airealnet.stereo import ChannelStream
from airealnet.vad import MIN_SPEECH_SAMPLES, Speech, VoiceActivityDetector, is_narrowband, split_into_chunks
from airealnet.voices import Verifier
from audio_airealnet import SAMPLE_RATE_HZ, AudioError, Waveform, load_audio
from real_or_clone import DEFAULT_MODEL
from real_or_clone.checkpoint import Checkpoint, UnsupportedCheckpointError, open_checkpoint
from real_or_clone.external.fake_label import LabelPrompt
from real_or_clone.external.function import (
    EXTERNAL_CONCURRENCY,
    FUNCTION_PREFIX,
    FunctionScorer,
    ScoreFunction,
    get_function_name,
)
from real_or_clone.int8_cache import GRAPH_FILE, prepare_int8_weights
from real_or_clone.records import CALIBRATED_ON, CALIBRATION_FILE, TRAINING_FILE
from real_or_clone.utils.files import read_json
from real_or_clone.utils.imports import import_object

NO_SPEECH = "no_speech"
UNREADABLE = "unreadable"
PRECISION_NAMES = ("fp32", "int8", "bf16", "int8+bf16")
MIN_EXTERNAL_CHUNK_S = 1.0

PrecisionName = Literal["auto", "fp32"]
type Span = tuple[float, float]
type ModelLocation = str | Path | ScoreFunction | None


@dataclass(frozen=True)
class ModelOptions:
    """How to load a model.

    Attributes:
        precision: `auto` for the fast path, or `fp32`. External models always run in fp32.
        device: A torch device name. None selects a CUDA GPU if one works, and otherwise the CPU.
        fake_labels: The labels of external models that mean fake, each as `LABEL` or `MODEL=LABEL`.
        trust_remote_code: Whether to run a model's own code and load pickled weights.
        ask_label: Called if the names of an external model's labels are ambiguous.
    """

    precision: str = "auto"
    device: str | None = None
    fake_labels: Sequence[str] = ()
    trust_remote_code: bool = False
    ask_label: LabelPrompt | None = None


class Score(NamedTuple):
    """What evaluation keeps of one clip's result.

    Attributes:
        log_odds: The natural-log odds that the clip is a clone.
        seconds: The clip's duration.
        verdict: Empty for a model without verdicts.
        reason: Why the clip is unreadable.
        suspect: The suspect spans, in seconds.
    """

    log_odds: float
    seconds: float
    verdict: str = ""
    reason: str = ""
    suspect: tuple[Span, ...] = ()

    @classmethod
    def from_error(cls, reason: object) -> Self:
        """Return the score of a clip that could not be read."""
        return cls(math.nan, math.nan, UNREADABLE, str(reason))


class Detector(Protocol):
    """A loaded model. Threads may share one. `airealnet.inference.InferenceEngine` documents the methods' options.

    Attributes:
        name: The model's name in reports.
        config: Its aggregation, calibration and decision thresholds.
        precision: The number formats that it runs in, such as `int8` or `fp32`.
        directory: The directory of its records; None for an external model.
    """

    name: str
    config: ModelConfig
    precision: str
    directory: Path | None

    @property
    def fingerprint(self) -> str:
        """Changes with the weights, the calibration and the precision."""

    @property
    def training_record(self) -> dict[str, Any]:
        """The content of `training.json`; empty if there is none."""

    @property
    def training_data(self) -> dict[str, Any]:
        """The `data` of `training_record`."""

    @property
    def verdict_bounds(self) -> dict[str, float] | None:
        """`real_below` and `clone_above`; None if `score_clips` gives no verdicts."""

    @property
    def has_voices(self) -> bool:
        """Whether the model can compare speakers."""

    def check(self, source: Any, **options: Any) -> Result:
        """Return the verdict on one recording."""

    def check_many(self, sources: Iterable[Any], **options: Any) -> Iterator[Result | AudioError]:
        """Yield each recording's result or error, lazily and in order."""

    def listen(self, source: Any, *args: Any, **options: Any) -> Iterator[tuple[float, Result]]:
        """Yield the start and the result of each window of a live stream."""

    def score(self, source: Any, *args: Any, **options: Any) -> RecordingScores:
        """Return one recording's scores before calibration."""

    def score_many(self, sources: Iterable[Any], **options: Any) -> Iterator[RecordingScores | AudioError]:
        """Yield each recording's scores before calibration, or its error."""

    def score_clips(self, sources: Iterable[str | Waveform]) -> Iterator[Score]:
        """Yield a score for each file or 16 kHz waveform, from its audio alone."""

    def load_references(self, sources: Any, verifier: Verifier | None = None, **options: Any) -> References:
        """Embed known recordings of one person."""

    def group_voices(self, voices: Sequence[VoiceRecord | None]) -> list[int | None]:
        """Return the same number for the recordings that sound like one voice."""

    def embed_many(self, sources: Iterable[Any], verifier: Verifier | None = None) -> Iterator[Floats | None]:
        """Yield each recording's speaker embedding."""


class ClipScorer(Protocol):
    """What an external model supplies.

    Attributes:
        rate_hz: The sampling rate of its input.
        max_input_s: The longest input that it reads whole.
        calibration_path: Where its `calibration.json` would be.
    """

    rate_hz: int
    max_input_s: float
    calibration_path: Path | None

    @property
    def fingerprint(self) -> str:
        """Changes with anything that changes the scores."""

    def compute_log_odds(self, waveform: Waveform) -> float:
        """Return the uncalibrated log-odds of a clone for a clip of any length, or raise AudioError."""

    def release_device(self) -> None:
        """Free the GPU's memory until the next clip."""

    def save(self, directory: Path) -> dict[str, object]:
        """Copy the model into `directory`, and return the keys that its `calibration.json` must have."""


class BaseDetector(InferenceEngine):
    """The part of `Detector` that is the same for our models and external ones."""

    name = DEFAULT_MODEL
    directory: Path | None = None

    @cached_property
    def training_record(self) -> dict[str, Any]:
        if self.directory is None:
            return {}
        record = read_json(self.directory / TRAINING_FILE)
        # A later `calibrate` adds to the clips that the model was calibrated on.
        if later_hashes := read_json(self.directory / CALIBRATION_FILE).get(CALIBRATED_ON):
            data = record.setdefault("data", {})
            data[CALIBRATED_ON] = sorted({*data.get(CALIBRATED_ON, []), *later_hashes})
        return record

    @property
    def training_data(self) -> dict[str, Any]:
        return self.training_record.get("data", {})

    @property
    def verdict_bounds(self) -> dict[str, float] | None:
        policy = DecisionPolicy.from_config(self.config)
        return {"real_below": policy.real_below, "clone_above": policy.clone_above}

    def score_clips(self, sources: Iterable[str | Waveform]) -> Iterator[Score]:
        for result in self.check_many(sources, audio_only=True):
            if isinstance(result, AudioError):
                yield Score.from_error(result)
            else:
                suspect = tuple((span.start_s, span.end_s) for span in result.suspect)
                yield Score(float(result.log_odds), float(result.seconds), result.verdict, suspect=suspect)


class CheckpointDetector(BaseDetector):
    """One of our models. An ONNX export, and the default detector's fast path on a CPU, run without torch.

    Args:
        checkpoint: The model.
        options: Its precision and device.

    Raises:
        ValueError: If the options are invalid, or the model needs torch and that is not installed.
        OSError: If its weights cannot be read or downloaded.
    """

    def __init__(self, checkpoint: Checkpoint, options: ModelOptions) -> None:
        validate_precision(options.precision)
        self.checkpoint = checkpoint
        self.directory = checkpoint.directory
        runner: Runner
        if checkpoint.is_onnx_export:
            if options.device not in (None, "cpu"):
                raise ValueError(f"an ONNX export runs on the CPU, got device {options.device!r}")
            model_path = select_model_file(checkpoint.directory, options.precision)
            runner = OnnxRunner(model_path)
            self.precision = "int8" if model_path.name == INT8_MODEL_FILE else "fp32"
        elif _can_run_packaged_graph(checkpoint, options):
            runner = OnnxRunner(checkpoint.directory / GRAPH_FILE, prepare_int8_weights(checkpoint))
            self.precision = "int8"
        else:
            runner, self.precision = _create_torch_runner(checkpoint, options)
        super().__init__(checkpoint.config, runner, VoiceActivityDetector())

    @cached_property
    def fingerprint(self) -> str:
        # A second copy of the weights would double the resident memory.
        network = getattr(self.runner, "network", None)
        return f"{self.checkpoint.compute_digest(network)}-{self.precision}"


class ExternalDetector(BaseDetector):
    """An external model under our verdict rules. It gets the audio with its pauses, as its authors intended.

    Args:
        scorer: The model.

    Raises:
        ValueError: If its `calibration.json` is invalid.
    """

    precision = "fp32"

    def __init__(self, scorer: ClipScorer) -> None:
        self.scorer = scorer
        # `score_channel` calls the scorer itself, so the engine reads only the runner's capacity.
        runner = cast(Runner, SimpleNamespace(capacity=EXTERNAL_CONCURRENCY))
        super().__init__(_read_external_config(scorer.calibration_path), runner, VoiceActivityDetector())

    @property
    def fingerprint(self) -> str:
        return self.scorer.fingerprint

    @property
    def verdict_bounds(self) -> dict[str, float] | None:
        return super().verdict_bounds if self.config.calibration else None

    def score_clips(self, sources: Iterable[str | Waveform]) -> Iterator[Score]:
        """Without a calibration, score every clip whole and give no verdict, as the model's own pipeline does."""
        try:
            if self.config.calibration:
                yield from super().score_clips(sources)
            else:
                yield from map_with_prefetch(self._score_whole_clip, sources, EXTERNAL_CONCURRENCY)
        finally:
            self.scorer.release_device()

    def _score_whole_clip(self, source: str | Waveform) -> Score:
        try:
            waveform = load_audio(source, rate_hz=self.scorer.rate_hz)
            return Score(self.scorer.compute_log_odds(waveform), len(waveform) / self.scorer.rate_hz)
        except AudioError as error:
            return Score.from_error(error)

    def score_channel(
        self, stream: ChannelStream, use_all_cores: bool, verifier: Verifier | None = None
    ) -> Iterator[ChunkScores]:
        """Score each chunk that contains speech. No chunk is longer than the model reads."""
        for chunk, _ in split_into_chunks(stream.blocks, max(self.scorer.max_input_s, MIN_EXTERNAL_CHUNK_S)):
            speech = Speech.concatenate(self.vad.find([chunk]))
            if len(speech) >= MIN_SPEECH_SAMPLES:
                waveform = chunk.samples
                if self.scorer.rate_hz != SAMPLE_RATE_HZ:
                    waveform = soxr.resample(waveform, SAMPLE_RATE_HZ, self.scorer.rate_hz)
                span = ScoredSpan(
                    start_s=int(speech.positions[0]) / SAMPLE_RATE_HZ,
                    end_s=(int(speech.positions[-1]) + 1) / SAMPLE_RATE_HZ,
                    speech_s=len(speech) / SAMPLE_RATE_HZ,
                    narrowband=is_narrowband(speech.samples),
                    margin=self.scorer.compute_log_odds(waveform),
                )
                yield ChunkScores([ContextScores({(0, 1): span}, 1)], stream.channel, stream.track)


def load_models(locations: Sequence[ModelLocation], options: ModelOptions) -> list[Detector]:
    """Load several models and give them distinct names.

    Args:
        locations: Each is None or `default`; the directory or Hub id of a checkpoint, an ONNX export or any
            `audio-classification` model; a PEFT adapter's directory; `python:MODULE:CALLABLE`; or a function from a
            16 kHz waveform to a score that is higher for a clone. An empty list loads the default detector.
        options: How to load them.

    Returns:
        The detectors, in order.

    Raises:
        FileNotFoundError: If a model does not exist.
        ValueError: If a model is invalid or not trusted, or one of `fake_labels` applies to no model.
    """
    locations = locations or [DEFAULT_MODEL]
    detectors: list[Detector] = []
    unused_labels = set(options.fake_labels)
    for location, name in zip(locations, get_model_names(locations), strict=True):
        detector: CheckpointDetector | ExternalDetector
        if callable(location):
            detector = ExternalDetector(FunctionScorer(location))
        elif str(location).startswith(FUNCTION_PREFIX):
            detector = ExternalDetector(FunctionScorer(import_object(str(location).removeprefix(FUNCTION_PREFIX))))
        else:
            try:
                detector = CheckpointDetector(open_checkpoint(location, options.trust_remote_code), options)
            except UnsupportedCheckpointError:
                _prepare_torch_import(f"the external model {location}")
                from real_or_clone.external.network import ClassifierScorer
                from real_or_clone.external.repository import Repository

                repository = Repository(str(location), options.trust_remote_code)
                scorer = ClassifierScorer(repository, options.device, options.fake_labels, options.ask_label)
                unused_labels -= scorer.used_label_options
                detector = ExternalDetector(scorer)
        detector.name = name
        detectors.append(detector)
    if unused_labels:
        raise ValueError(f"--fake-label {min(unused_labels)} is not a label of any model that needs one")
    return detectors


def open_model(model: ModelLocation, **options: Any) -> Detector:
    """Load one model of any kind.

    Args:
        model: Anything that `load_models` accepts as a location.
        **options: The fields of `ModelOptions`.

    Returns:
        A detector with `check`, `check_many` and `listen`.

    Raises:
        FileNotFoundError: If the model does not exist.
        ValueError: If it is invalid or not trusted.
    """
    return load_models([model], ModelOptions(**options))[0]


def load_detector(
    model: str | Path | None = None,
    *,
    precision: str = "auto",
    device: str | None = None,
    trust_remote_code: bool = False,
) -> CheckpointDetector:
    """Load the default detector or another Real or Clone model.

    Args:
        model: The directory or Hub id of a checkpoint or an ONNX export, or a PEFT adapter's directory.
        precision: `auto` for the fast path, or `fp32`.
        device: A torch device name. None selects a CUDA GPU if one works, and otherwise the CPU.
        trust_remote_code: Whether to import the checkpoint's custom pooling and back-end modules, if it has any.
            No other code of a checkpoint is ever run.

    Returns:
        A detector with `check`, `check_many` and `listen`.

    Raises:
        FileNotFoundError: If the model does not exist.
        ValueError: If it is not a Real or Clone model, or is corrupt.
        OSError: If the weights cannot be downloaded or cached.
    """
    detector = CheckpointDetector(open_checkpoint(model, trust_remote_code), ModelOptions(precision, device))
    [detector.name] = get_model_names([model])
    return detector


def compute_fingerprints(model: str | Path | None) -> set[str]:
    """Return a checkpoint's fingerprint at each precision."""
    digest = open_checkpoint(model).compute_digest()
    return {f"{digest}-{precision}" for precision in PRECISION_NAMES}


def get_model_names(locations: Sequence[ModelLocation]) -> list[str]:
    """Name directories by their last path component, or their last two if that is ambiguous, and others as given."""

    def get_name(location: ModelLocation, depth: int) -> str:
        if callable(location):
            return get_function_name(location)
        if location in (None, DEFAULT_MODEL):
            return DEFAULT_MODEL
        path = Path(str(location))
        return "/".join(path.resolve().parts[1:][-depth:]) if path.exists() else str(location)

    for depth in (1, 2):
        names = [get_name(location, depth) for location in locations]
        if len(set(names)) == len(names):
            return names
    return [f"{name} ({number})" for number, name in enumerate(names, 1)]


def _can_run_packaged_graph(checkpoint: Checkpoint, options: ModelOptions) -> bool:
    has_graph = checkpoint.is_packed and (checkpoint.directory / GRAPH_FILE).is_file()
    if not has_graph or checkpoint.adapter_directory or options.precision == "fp32" or not checkpoint.config.allow_int8:
        return False
    return not _has_usable_gpu() if options.device is None else str(options.device) == "cpu"


def _has_usable_gpu() -> bool:
    """Importing torch takes seconds, so it is asked only if the ROCm or CUDA driver has a device."""
    if not find_spec("torch"):
        return False
    try:
        cuda_library = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
        if not Path("/dev/kfd").exists() and ctypes.CDLL(cuda_library).cuInit(0) != 0:
            return False
    except OSError:
        return False
    from airealnet.precision import select_device

    return select_device().type != "cpu"


def _prepare_torch_import(subject: str) -> None:
    """Raise ValueError if torch is not installed, naming the `subject` that needs it."""
    if not find_spec("torch"):
        raise ValueError(
            f"{subject} needs the full real-or-clone install. real-or-clone-lite runs the default detector in int8 "
            "on a CPU, and any directory written by `real-or-clone export --onnx`"
        )
    # Read when torch is first imported. On a busy machine, spinning threads multiply the CPU time.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def _create_torch_runner(checkpoint: Checkpoint, options: ModelOptions) -> tuple[Runner, str]:
    _prepare_torch_import("this model, precision or device")
    from airealnet.precision import select_device, select_precision
    from airealnet.runners import create_runner

    device = select_device(options.device)
    precision = select_precision(options.precision, device, checkpoint.config.allow_int8)
    network = checkpoint.load_network()
    drop_stale_calibration(checkpoint.config, network)
    return create_runner(network.to(device), precision), str(precision)


def _read_external_config(path: Path | None) -> SimpleNamespace:
    """Return what `DecisionPolicy` reads of a config. Without the file, the raw probability is thresholded at 0.5."""
    record = read_json(path) if path else {}
    values = record.get("calibration") or record
    calibration = {field.name: values[field.name] for field in dataclasses.fields(Calibration) if field.name in values}
    bounds = {name: record.get(name, 0.5) for name in ("real_below", "clone_above")}
    if not (
        all(isinstance(value, int | float) and math.isfinite(value) for value in (calibration | bounds).values())
        and calibration.get("scale", 1) > 0
        and 0 <= bounds["real_below"] <= bounds["clone_above"] <= 1
    ):
        raise ValueError(f"{path} needs finite numbers: a positive scale, and 0 <= real_below <= clone_above <= 1")
    if bounds.keys() & record.keys():
        calibration.setdefault("scale", 1.0)
    aggregate = record.get("aggregate", "mean")
    return SimpleNamespace(calibration=calibration or None, aggregate=aggregate, threshold=0.5, **bounds)
