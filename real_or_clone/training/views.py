"""Training inputs. A view is a clip's speech as the encoder receives it: unaugmented, augmented, or spliced."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from airealnet.vad import MIN_SPEECH_SAMPLES, Speech, VoiceActivityDetector, is_narrowband, normalize_level
from audio_airealnet import SAMPLE_RATE_HZ, AudioError, Waveform, load_audio
from real_or_clone.augmentation.effects import EPSILON, set_level
from real_or_clone.augmentation.noise_corpus import NoiseCorpus
from real_or_clone.augmentation.policy import AugmentationPolicy
from real_or_clone.augmentation.registry import EffectContext
from real_or_clone.training.settings import Settings

# Exactly one of a clip's first three views is unaugmented, so a third of the clips are with one view per clip.
UNAUGMENTED_PERIOD = 3
SPLICE_PROBABILITY = 0.15
SPLICE_CONTEXT_FRACTION = (0.65, 1.0)
FIRST_SEGMENT_FRACTION = (0.25, 0.75)
SEGMENT_LEVEL_DBFS = (-29.0, -23.0)
SHORT_EXCERPT_S = (0.5, 2.0)
BOUNDARY_EXCERPT_S = (0.5, 1.3)
# Pauses and a faster tempo shorten the speech, so the augmentation's input is longer than a crop.
AUGMENTATION_INPUT_FACTOR = 1.5
FULL_WEIGHT_S = 4.0
INT16_MAX = 2**15 - 1

get_vad = cache(VoiceActivityDetector)


class Utterance(NamedTuple):
    """One clip's speech after augmentation and voice activity detection, quantized to 16 bits."""

    clip: int
    samples: NDArray[np.int16]
    degradation: float
    changes_voice: bool
    narrowband: bool

    def crop(self, crop_s: float, rng: Generator) -> Waveform:
        """Return a random crop of at most `crop_s`."""
        length = min(max(round(crop_s * SAMPLE_RATE_HZ), MIN_SPEECH_SAMPLES), len(self.samples))
        start = rng.integers(len(self.samples) - length + 1)
        return self.samples[start : start + length].astype(np.float32)


class Excerpt(NamedTuple):
    """A sample range of a view that comes from one utterance. Its pooled features are one training example."""

    utterance: Utterance
    start: int
    stop: int


class View(NamedTuple):
    """One input of the encoder."""

    waveform: Waveform
    excerpts: list[Excerpt]
    is_unaugmented: bool = False

    @property
    def fractions(self) -> NDArray[np.float32]:
        """Each excerpt's start and stop as fractions of the waveform's length."""
        bounds = np.array([(excerpt.start, excerpt.stop) for excerpt in self.excerpts], np.float32)
        return bounds / np.float32(len(self.waveform))

    def describe_excerpts(self) -> list[dict[str, Any]]:
        """Return each excerpt's row of `Features.metadata`."""
        return [
            {
                "clip": utterance.clip,
                "is_unaugmented": self.is_unaugmented,
                "is_whole": index == 0 and stop == len(self.waveform),
                "speech_s": (stop - start) / SAMPLE_RATE_HZ,
                "narrowband": utterance.narrowband,
                "degradation": utterance.degradation,
                "changes_voice": utterance.changes_voice,
            }
            for index, (utterance, start, stop) in enumerate(self.excerpts)
        ]


@dataclass(frozen=True)
class ViewGenerator:
    """Creates views deterministically from a clip's content. It has no access to labels or file names' order.

    If `cache_directory` is set, each utterance is computed once and stored there.
    """

    paths: Sequence[str]
    sha256s: Sequence[str]
    settings: Settings
    policy: AugmentationPolicy
    noise_corpus: NoiseCorpus
    cache_directory: Path | None = None

    def create_view(self, clip: int, index: int) -> View:
        """Return view number `index` of the row `clip`.

        Raises:
            AudioError: If the clip cannot be decoded or is silent.
        """
        clip_seed = int(self.sha256s[clip][:16], 16)
        rng = np.random.default_rng([self.settings.view_seed, clip_seed, index])
        if index == clip_seed % UNAUGMENTED_PERIOD:
            view = crop_utterance(self.load_utterance(clip, None), self.settings.context_s, rng)
            return view._replace(is_unaugmented=True)
        if rng.random() < SPLICE_PROBABILITY:
            first = self.load_utterance(clip, index if rng.random() < 0.5 else None)
            try:
                second = self.load_utterance(int(rng.integers(len(self.paths))), index if rng.random() < 0.5 else None)
            except AudioError:  # The error is reported for that clip's own views.
                second = first
            return splice_utterances(
                first, second, self.settings.context_s * rng.uniform(*SPLICE_CONTEXT_FRACTION), rng
            )
        return crop_utterance(self.load_utterance(clip, index), self.draw_crop_s(rng), rng)

    def draw_crop_s(self, rng: Generator) -> float:
        """Return a random crop length."""
        return rng.uniform(min(self.settings.min_crop_s, self.settings.crop_s), self.settings.crop_s)

    def load_utterance(self, clip: int, index: int | None) -> Utterance:
        """Return augmentation number `index` of the row `clip`, or its unaugmented speech if `index` is None.

        Raises:
            AudioError: If the clip cannot be decoded or is silent.
        """
        if self.cache_directory is None:
            return self._create_utterance(clip, index)
        path = self.cache_directory / str(index) / f"{self.sha256s[clip][:24]}.safetensors"
        if not path.exists():
            utterance = self._create_utterance(clip, index)
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path = path.with_name(uuid.uuid4().hex)  # Another worker may be writing the same utterance.
            save_file({"samples": utterance.samples, "attributes": np.array(utterance[2:], float)}, temporary_path)
            temporary_path.replace(path)
        stored = load_file(path)
        degradation, changes_voice, narrowband = stored["attributes"].tolist()
        return Utterance(clip, stored["samples"], degradation, bool(changes_voice), bool(narrowband))

    def _create_utterance(self, clip: int, index: int | None) -> Utterance:
        waveform, speech = _decode_clip(self.paths[clip], self.sha256s[clip])
        rng = np.random.default_rng([self.settings.view_seed, int(self.sha256s[clip][:16], 16), index or 0, 1])
        context = EffectContext(rng, self.noise_corpus)
        samples = speech.samples
        if index is not None and self.settings.augment:
            length = round(AUGMENTATION_INPUT_FACTOR * self.settings.crop_s * SAMPLE_RATE_HZ)
            positions = speech.positions[rng.integers(max(len(speech) - length, 0) + 1) :]
            augmented = self.policy.apply(waveform[positions[0] : positions[-1] + 1][:length], context)
            # As in inference, voice activity is detected in the processed audio.
            samples = _detect_speech(np.resize(augmented, max(len(augmented), MIN_SPEECH_SAMPLES))).samples
        quantized = np.round(samples * np.float32(INT16_MAX / (np.abs(samples).max() + EPSILON))).astype(np.int16)
        return Utterance(clip, quantized, context.degradation, context.changes_voice, is_narrowband(samples))


def crop_utterance(utterance: Utterance, crop_s: float, rng: Generator) -> View:
    """Return a view of a random crop, whose excerpts are the whole crop and a short window of it."""
    waveform = utterance.crop(crop_s, rng)
    length = min(round(rng.uniform(*SHORT_EXCERPT_S) * SAMPLE_RATE_HZ), len(waveform))
    start = int(rng.integers(len(waveform) - length + 1))
    excerpts = [Excerpt(utterance, 0, len(waveform)), Excerpt(utterance, start, start + length)]
    return View(normalize_level(waveform), excerpts)


def splice_utterances(first: Utterance, second: Utterance, total_s: float, rng: Generator) -> View:
    """Return a view of two crops in sequence, whose excerpts are each crop and its part next to the boundary."""
    first_s = total_s * rng.uniform(*FIRST_SEGMENT_FRACTION)
    segments = [first.crop(first_s, rng), second.crop(total_s - first_s, rng)]
    boundary = len(segments[0])
    stop = boundary + len(segments[1])
    before, after = (round(rng.uniform(*BOUNDARY_EXCERPT_S) * SAMPLE_RATE_HZ) for _ in segments)
    excerpts = [
        Excerpt(first, 0, boundary),
        Excerpt(first, max(0, boundary - before), boundary),
        Excerpt(second, boundary, stop),
        Excerpt(second, boundary, min(stop, boundary + after)),
    ]
    waveform = np.concatenate([set_level(segment, rng.uniform(*SEGMENT_LEVEL_DBFS)) for segment in segments])
    return View(normalize_level(waveform), excerpts)


def collate_views(views: Sequence[View]) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return the arguments of `AIRealNet.pool`: padded waveforms, their lengths if those differ, and fractions."""
    lengths = [len(view.waveform) for view in views]
    return (
        pad_sequence([torch.from_numpy(view.waveform) for view in views], batch_first=True),
        torch.tensor(lengths) if len(set(lengths)) > 1 else None,
        pad_sequence([torch.from_numpy(view.fractions) for view in views], batch_first=True),
    )


@lru_cache(8)
def _decode_clip(path: str, _sha256: str) -> tuple[Waveform, Speech]:
    waveform = load_audio(path, allow_urls=False)
    if len(waveform) < MIN_SPEECH_SAMPLES or not waveform.any():
        raise AudioError(f"it is silent or shorter than {MIN_SPEECH_SAMPLES / SAMPLE_RATE_HZ:g} s")
    return waveform, _detect_speech(waveform)


def _detect_speech(waveform: Waveform) -> Speech:
    """Return the whole waveform if no speech is detected, because a labelled clip is known to contain speech."""
    speech = Speech.concatenate(get_vad().find([waveform]))
    return speech if len(speech) >= MIN_SPEECH_SAMPLES else Speech(waveform, np.arange(len(waveform)))
