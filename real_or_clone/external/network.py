"""External transformers models as classifiers and speaker verifiers.

Each runs in fp32 on one waveform at a time, since padding would make its outputs depend on the batch.
"""

import bisect
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import soxr
import torch
from transformers import AutoModel, AutoModelForAudioClassification, AutoModelForAudioXVector

from airealnet.calibration import Floats
from airealnet.contexts import require_finite
from airealnet.inference import map_with_prefetch
from airealnet.precision import select_device
from airealnet.voices import normalize_embeddings
from audio_airealnet import SAMPLE_RATE_HZ, AudioError, Waveform, load_audio
from real_or_clone.external.fake_label import LabelPrompt, match_label_options, select_fake_labels
from real_or_clone.external.function import EXTERNAL_CONCURRENCY, MAX_INPUT_S, build_model_error
from real_or_clone.external.repository import Repository
from real_or_clone.utils.files import read_json

MIN_INPUT_S = 0.5
# Longer than the remainder that framing and subsampling drop.
PROBE_BLOCK_S = 0.25
# Normalizing a clip before truncating it changes the kept samples by rounding errors.
FEATURE_TOLERANCE = 1e-4


def find_input_limit(
    function: Callable[[Waveform], np.ndarray], max_samples: int, block_samples: int, is_extractor: bool
) -> int:
    """Find how many samples `function` reads, by testing whether it depends on a clip's first and last blocks.

    Args:
        function: Maps a waveform to features or logits.
        max_samples: The upper bound.
        block_samples: The size of the block that is changed.
        is_extractor: Whether `function` is cheap, so that the limit is found to the sample.

    Returns:
        The limit, or `max_samples` if there is none or `function` is constant or random at any length.
    """
    # An extractor may normalize before it truncates, so its probe keeps the clip's mean and variance.
    gain = 1 if is_extractor else 3
    tolerance = FEATURE_TOLERANCE if is_extractor else 0
    step = 1 if is_extractor else block_samples // 5
    noise = np.random.default_rng(0).uniform(-0.3, 0.3, max_samples).astype(np.float32)

    @cache
    def is_truncated(length: int) -> bool:
        expected = function(noise[:length].copy())

        def is_unchanged_by(block: slice) -> bool:
            waveform = noise[:length].copy()
            waveform[block] = gain * waveform[block][::-1]
            return np.allclose(function(waveform), expected, rtol=0, atol=tolerance)

        # A random crop changes the output of an identical input.
        return (
            is_unchanged_by(slice(-block_samples, None))
            or is_unchanged_by(slice(block_samples))
            or not is_unchanged_by(slice(0))
        )

    if not is_truncated(max_samples) or is_truncated(block_samples):
        return max_samples
    lengths = range(block_samples, max_samples, step)
    first_truncated_length = block_samples + step * bisect.bisect_left(lengths, True, key=is_truncated)
    return max(first_truncated_length - block_samples - (step - 1), block_samples)


class ExternalNetwork:
    """A transformers model with its feature extractor. Threads may share one.

    Args:
        repository: The model's files.
        auto_class: The transformers class that loads it.
        kind: What the model must be, for error messages.
        output_name: The output to return.
        device: A torch device name; None selects one.
    """

    def __init__(
        self, repository: Repository, auto_class: type[AutoModel], kind: str, output_name: str, device: str | None
    ) -> None:
        self.repository = repository
        self.output_name = output_name
        self.device = select_device(device)
        self.model = repository.load_model(auto_class, kind)
        self.extractor = repository.load_extractor()
        self.rate_hz: int = getattr(self.extractor, "sampling_rate", SAMPLE_RATE_HZ)
        self._lock = threading.Lock()
        self._is_on_device = False
        self.max_input_samples = self._find_input_limit()

    def run(self, waveform: Waveform) -> np.ndarray:
        """Return the flattened output, with one row for each of the equal parts that the model can read whole.

        Raises:
            AudioError: If the model fails on this clip. Stopping instead would stop every resumed run there too.
        """
        parts = np.array_split(waveform, max(1, math.ceil(len(waveform) / self.max_input_samples)))
        try:
            outputs = np.stack([self._run_part(part) for part in parts])
        except RuntimeError as error:
            raise build_model_error(error) from error
        require_finite(outputs)
        return outputs

    def release_device(self) -> None:
        """Move the model to the CPU until the next clip, so that any number of models can share one GPU."""
        with self._lock:
            self.model.to("cpu")
            self._is_on_device = False

    def _find_input_limit(self) -> int:
        def compute_features(waveform: Waveform) -> np.ndarray:
            return np.concatenate([tensor.flatten().double() for tensor in self._extract_features(waveform).values()])

        block_samples = round(PROBE_BLOCK_S * self.rate_hz)
        limit = find_input_limit(compute_features, round(MAX_INPUT_S * self.rate_hz), block_samples, is_extractor=True)
        # The models of transformers itself never truncate, and probing a model takes several passes.
        if self.repository.custom_classes:
            try:
                limit = find_input_limit(self._run_part, limit, block_samples, is_extractor=False)
            except RuntimeError as error:
                raise ValueError(
                    f"{self.repository.location} failed on a test clip: {error}".splitlines()[0]
                ) from error
            self.release_device()
        return limit

    def _extract_features(self, waveform: Waveform) -> dict[str, torch.Tensor]:
        with self.repository.report_missing_imports():
            features = self.extractor(waveform, sampling_rate=self.rate_hz, return_tensors="pt")
        return {name: torch.as_tensor(value) for name, value in features.items()}

    def _run_part(self, part: Waveform) -> np.ndarray:
        # A short clip is repeated to fill the receptive field of the convolutions.
        part = np.resize(part, max(len(part), round(MIN_INPUT_S * self.rate_hz)))
        with self._lock:
            if not self._is_on_device:
                self.model.to(self.device)
                self._is_on_device = True
            with torch.inference_mode(), self.repository.report_missing_imports():
                features = self._extract_features(part)
                outputs = self.model(**{name: tensor.to(self.device) for name, tensor in features.items()})
        # transformers' own output classes are mappings too.
        if not isinstance(outputs, Mapping) or self.output_name not in outputs:
            raise ValueError(f"{type(self.model).__name__} gives no output named {self.output_name}")
        return outputs[self.output_name].flatten().cpu().double().numpy()


class ClassifierScorer:
    """Scores a clip with the log-odds of a classifier's fake labels against its other labels.

    Args:
        repository: The model's files.
        device: A torch device name; None selects one.
        label_options: The user's `--fake-label` values.
        ask_label: Called if the labels' names are ambiguous.

    Raises:
        ValueError: If the fake labels cannot be determined, or the model is not a trained classifier.
    """

    def __init__(
        self, repository: Repository, device: str | None, label_options: Sequence[str], ask_label: LabelPrompt | None
    ) -> None:
        self.repository = repository
        self.calibration_path: Path | None = repository.calibration_path
        location = str(repository.adapter_directory or repository.location)
        id2label = repository.config.id2label
        labels = [str(id2label[index]) for index in range(len(id2label))]
        matched_options = match_label_options(label_options, labels, location)
        stored_labels = read_json(repository.calibration_path).get("fake_labels", [])
        requested_labels = list(matched_options.values()) or [label for label in stored_labels if label in labels]
        self.used_label_options = set(matched_options)
        self.fake_labels = select_fake_labels(location, labels, requested_labels, ask_label)
        self._is_fake = np.array([label in self.fake_labels for label in labels])
        self.network = ExternalNetwork(
            repository, AutoModelForAudioClassification, "audio classifier", "logits", device
        )
        self.rate_hz = self.network.rate_hz
        self.max_input_s = self.network.max_input_samples / self.rate_hz

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the weights, the code, the calibration and the fake labels."""
        return self.repository.compute_digest(self._is_fake.tolist())

    def compute_log_odds(self, waveform: Waveform) -> float:
        """Return the mean log-odds over the clip's parts, or raise AudioError if the model fails on it."""
        logits = self.network.run(waveform)
        if logits.shape[1] != len(self._is_fake):
            raise ValueError(f"{self.repository.location} has {len(self._is_fake)} labels but {logits.shape[1]} logits")
        if logits.shape[1] == 1:
            return float(logits.mean() if self._is_fake[0] else -logits.mean())
        fake, real = (np.logaddexp.reduce(logits[:, mask], axis=1) for mask in (self._is_fake, ~self._is_fake))
        return float((fake - real).mean())

    def release_device(self) -> None:
        """Move the model to the CPU until the next clip."""
        self.network.release_device()

    def save(self, directory: Path) -> dict[str, object]:
        """Copy the model into `directory`, and return the keys that its `calibration.json` must have."""
        self.repository.copy_to(directory)
        return {"fake_labels": self.fake_labels}


class Verifier:
    """An external speaker verification model. Threads may share one.

    Args:
        location: The model's directory or Hub id.
        device: A torch device name; None selects one.
        trust_remote_code: Whether to run the model's own code and load pickled weights.

    Raises:
        FileNotFoundError: If there is no such model.
        ValueError: If it is not a trained speaker verifier, or has code that is not trusted.
    """

    def __init__(self, location: str, *, device: str | None = None, trust_remote_code: bool = False) -> None:
        self.repository = Repository(location, trust_remote_code)
        self.network = ExternalNetwork(
            self.repository, AutoModelForAudioXVector, "speaker verifier", "embeddings", device
        )
        self.voice_calibration = read_json(self.repository.calibration_path).get("voice_calibration")

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the weights, the code and the calibration."""
        return self.repository.compute_digest()

    def embed_waveform(self, waveform: Waveform) -> Floats:
        """Return the unit-length embedding of 16 kHz speech, or raise AudioError if the model fails on it."""
        if self.network.rate_hz != SAMPLE_RATE_HZ:
            waveform = soxr.resample(waveform, SAMPLE_RATE_HZ, self.network.rate_hz)
        return self._embed_at_model_rate(waveform)

    def embed(self, paths: Iterable[str]) -> Iterator[Floats | None]:
        """Yield each file's embedding, or None if it cannot be read."""

        def embed_file(path: str) -> Floats | None:
            try:
                return self._embed_at_model_rate(load_audio(path, allow_urls=False, rate_hz=self.network.rate_hz))
            except AudioError:
                return None

        return map_with_prefetch(embed_file, paths, EXTERNAL_CONCURRENCY)

    def _embed_at_model_rate(self, waveform: Waveform) -> Floats:
        return normalize_embeddings(self.network.run(waveform).mean(0))
