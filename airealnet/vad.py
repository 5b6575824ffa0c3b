"""Voice activity detection (VAD) and chunking, so that pauses and the recording level never reach the model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soxr
from numpy.typing import NDArray

from airealnet.runtime import open_session
from audio_airealnet import SAMPLE_RATE_HZ, Waveform
from audio_airealnet.samples import Reblocker

VAD_FILE = "silero_vad_16k_sequence.onnx"
VAD_LICENSE_FILE = "LICENSE-silero-vad"
FRAME_SAMPLES = 512
CONTEXT_SAMPLES = 64
STATE_SHAPE = (1, 1, 128)
STEP_FRAMES = 256

SPEECH_PROBABILITY = 0.5
# Instruments sometimes exceed SPEECH_PROBABILITY, so a step counts only if a run in or before it exceeds this.
CONFIDENT_PROBABILITY = 0.9
MIN_RUN_FRAMES = 5
PAD_FRAMES = 3
LOOKAHEAD_FRAMES = MIN_RUN_FRAMES + PAD_FRAMES
PEAK_QUANTILE = 0.97
TARGET_PEAK_RMS = 0.1
PEAK_DECAY_PER_STEP = 0.25
MIN_RELATIVE_RMS = 10 ** (-60 / 20)
MAX_ZERO_RUN = 8
SLOW_SPEED = 0.7
FAST_SPEED = 1.25
# Below this probability in its first two passes, the fallback skips the other two.
MIN_FALLBACK_PROBABILITY = 0.1
EQUALIZER_BAND_COUNT = 64

MIN_SPEECH_SAMPLES = SAMPLE_RATE_HZ // 4
MIN_TAIL_FRACTION = 0.25
# An empty band contains only resampler rounding errors, which an encoder that standardizes each band would amplify.
# The same low-level noise in every chunk masks them.
DITHER_RMS = 10 ** (-66 / 20)
TELEPHONE_BAND_HZ = (2000, 3400)
UPPER_BAND_HZ = (5000, 7000)
NARROWBAND_POWER_RATIO = 10 ** (-24 / 10)


class FallbackRule(NamedTuple):
    """A step has speech if a run of frames exceeds `confident` and `min_fraction` of its frames exceed `speech`."""

    confident: float
    speech: float
    min_fraction: float


SLOW_RULE = FallbackRule(0.8, SPEECH_PROBABILITY, 0.15)
SLOW_EQUALIZED_RULE = FallbackRule(0.7, SPEECH_PROBABILITY, 0.3)
# Instruments rarely pass under several transforms, so the mean of three has lower thresholds.
MEAN_RULE = FallbackRule(0.5, 0.4, 0.15)


@dataclass(frozen=True)
class Speech:
    """Mono samples, and the index of each on the recording's playback timeline."""

    samples: Waveform
    positions: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, selection: slice | NDArray[np.bool_]) -> Speech:
        return Speech(self.samples[selection], self.positions[selection])

    @staticmethod
    def concatenate(parts: Iterable[Speech] = ()) -> Speech:
        """Join `parts`, of which there may be none."""
        parts = [Speech(np.empty(0, np.float32), np.empty(0, np.int64)), *parts]
        samples = np.concatenate([part.samples for part in parts])
        return Speech(samples, np.concatenate([part.positions for part in parts]))


def locate_vad_files() -> dict[str, Path]:
    """Return the paths of the Silero model and its license, which ship beside this module, by file name."""
    return {name: Path(__file__).with_name(name) for name in (VAD_FILE, VAD_LICENSE_FILE)}


class VoiceActivityDetector:
    """Runs the Silero VAD model on a stream, in constant memory. It is thread-safe.

    Args:
        model_path: The ONNX file; by default, the one in this package.
    """

    def __init__(self, model_path: str | Path | None = None) -> None:
        self.session = open_session(model_path or locate_vad_files()[VAD_FILE], threads=1)

    def find(self, blocks: Iterable[Waveform | Speech]) -> Iterator[Speech]:
        """Yield the speech in a stream. The result does not depend on the block sizes or the level.

        Args:
            blocks: Waveforms, whose positions count from 0, or Speech blocks, which keep theirs.
        """
        buffer = Speech.concatenate()
        flags = np.empty((0, 2), bool)
        start_frame = 0
        for step, step_flags, is_last in self._classify_frames(blocks):
            # The decision on a frame depends on its neighbors, so the last frames wait for the next step.
            buffer = Speech.concatenate([buffer, step])
            flags = np.concatenate([flags, step_flags])
            end_frame = len(flags) if is_last else len(flags) - LOOKAHEAD_FRAMES
            mask = (dilate_runs(flags[:, 0]) & flags[:, 1])[start_frame:end_frame]
            decided = buffer[start_frame * FRAME_SAMPLES : end_frame * FRAME_SAMPLES]
            yield decided[mask.repeat(FRAME_SAMPLES)[: len(decided)]]
            buffer = buffer[(end_frame - LOOKAHEAD_FRAMES) * FRAME_SAMPLES :]
            flags = flags[end_frame - LOOKAHEAD_FRAMES :]
            start_frame = LOOKAHEAD_FRAMES

    def _classify_frames(self, blocks: Iterable[Waveform | Speech]) -> Iterator[tuple[Speech, NDArray[np.bool_], bool]]:
        """Yield each step's audio, the (voiced, audible) flags of its frames, and whether it is the last step."""
        hidden = np.zeros(STATE_SHAPE, np.float32)
        cell = np.zeros(STATE_SHAPE, np.float32)
        context = np.zeros(CONTEXT_SAMPLES, np.float32)
        peak_rms = 0.0
        previous_probability = np.empty(0, np.float32)
        follows_non_speech = False
        for step, is_last in reblock_speech(drop_digital_silence(blocks), STEP_FRAMES * FRAME_SAMPLES, 1):
            frames = split_frames(step.samples, context)
            context = step.samples[-CONTEXT_SAMPLES:]
            rms = frames.std(axis=1)
            peak_rms = max(float(np.quantile(rms, PEAK_QUANTILE)), peak_rms * PEAK_DECAY_PER_STEP, 1e-12)
            inputs = {"input": frames * np.float32(TARGET_PEAK_RMS / peak_rms), "h": hidden, "c": cell}
            probability, hidden, cell = self.session.run(None, inputs)
            if has_confident_run(np.concatenate([previous_probability, probability]), CONFIDENT_PROBABILITY):
                is_voiced = probability > SPEECH_PROBABILITY
            else:
                # In the short last step of a piece of music, a few frames would reach the fraction by chance.
                reference_count = STEP_FRAMES if follows_non_speech else len(frames)
                is_voiced = self._classify_with_fallback(step.samples, len(frames), reference_count)
            follows_non_speech = not is_voiced.any()
            previous_probability = probability
            yield step, np.stack([is_voiced, rms > peak_rms * MIN_RELATIVE_RMS], 1), is_last

    def _classify_with_fallback(self, samples: Waveform, frame_count: int, reference_count: int) -> NDArray[np.bool_]:
        """The model misses very high voices, whispers and far microphones, but finds most after these transforms."""
        is_voiced = np.zeros(frame_count, bool)
        if len(samples) < MIN_SPEECH_SAMPLES:
            return is_voiced
        slowed = soxr.resample(samples, SLOW_SPEED, 1)
        equalized = equalize_spectrum(samples)
        slow_probability = self._predict(slowed, frame_count)
        equalized_probability = self._predict(equalized, frame_count)
        if not has_confident_run(np.maximum(slow_probability, equalized_probability), MIN_FALLBACK_PROBABILITY):
            return is_voiced
        fast_probability = self._predict(soxr.resample(equalized, FAST_SPEED, 1), frame_count)
        for rule, probability in (
            (SLOW_RULE, slow_probability),
            (SLOW_EQUALIZED_RULE, self._predict(equalize_spectrum(slowed), frame_count)),
            (MEAN_RULE, (slow_probability + equalized_probability + fast_probability) / 3),
        ):
            is_speech = probability > rule.speech
            is_frequent = is_speech.sum() >= rule.min_fraction * reference_count
            if has_confident_run(probability, rule.confident) and is_frequent:
                is_voiced |= is_speech
        return is_voiced

    def _predict(self, samples: Waveform, frame_count: int) -> NDArray[np.float32]:
        """Return the speech probability of `samples` from a reset state, resampled to `frame_count` frames."""
        frames = split_frames(samples, np.zeros(CONTEXT_SAMPLES, np.float32))
        gain = np.float32(TARGET_PEAK_RMS / max(np.quantile(frames.std(axis=1), PEAK_QUANTILE), 1e-12))
        state = np.zeros(STATE_SHAPE, np.float32)
        probability = self.session.run(None, {"input": frames * gain, "h": state, "c": state})[0]
        return probability[np.arange(frame_count) * len(frames) // frame_count]


def split_frames(samples: Waveform, context: Waveform) -> Waveform:
    """Return the model's input: each frame, preceded by the last CONTEXT_SAMPLES before it."""
    padded = np.concatenate([context, samples, np.zeros(-len(samples) % FRAME_SAMPLES, np.float32)])
    frames = np.lib.stride_tricks.sliding_window_view(padded, CONTEXT_SAMPLES + FRAME_SAMPLES)[::FRAME_SAMPLES]
    return frames - samples.mean()


def has_confident_run(probability: NDArray[np.floating], threshold: float) -> bool:
    """Return whether MIN_RUN_FRAMES consecutive frames exceed `threshold`."""
    return bool(dilate_runs(probability > threshold).any())


def equalize_spectrum(samples: Waveform) -> Waveform:
    """Filter `samples` so that the long-term spectrum falls by 6 dB per octave above 500 Hz, like close speech."""
    spectrum = np.fft.rfft(samples - samples.mean(), 1 << len(samples).bit_length())
    hz = np.linspace(0, SAMPLE_RATE_HZ / 2, len(spectrum))
    band_hz = hz[1:].reshape(EQUALIZER_BAND_COUNT, -1).mean(1)
    band_power = np.square(np.abs(spectrum[1:])).reshape(EQUALIZER_BAND_COUNT, -1).mean(1)
    power = np.interp(hz, band_hz, np.maximum(band_power, band_power.max() * 1e-5 + 1e-30))
    return np.fft.irfft(spectrum / np.sqrt(power * (1 + (hz / 500) ** 2)))[: len(samples)].astype(np.float32)


def drop_digital_silence(blocks: Iterable[Waveform | Speech]) -> Iterator[Speech]:
    """Shorten runs of zeros to MAX_ZERO_RUN, so that leading silence does not shift the frame grid."""
    start = 0
    last_nonzero = -MAX_ZERO_RUN - 1
    for block in filter(len, blocks):
        indices = np.arange(start, start + len(block))
        speech = block if isinstance(block, Speech) else Speech(block, indices)
        latest_nonzero = np.maximum.accumulate(np.where(speech.samples != 0, indices, last_nonzero))
        start += len(block)
        last_nonzero = latest_nonzero[-1]
        yield speech[indices - latest_nonzero <= MAX_ZERO_RUN]


def dilate_runs(is_voiced: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return the frames within PAD_FRAMES of a run of at least MIN_RUN_FRAMES voiced frames."""
    run_ends = np.convolve(is_voiced, np.ones(MIN_RUN_FRAMES)) == MIN_RUN_FRAMES
    is_near_run = np.convolve(run_ends, np.ones(MIN_RUN_FRAMES + 2 * PAD_FRAMES)) > 0
    return is_near_run[LOOKAHEAD_FRAMES - 1 :][: len(is_voiced)]


def reblock_speech(parts: Iterable[Speech], size: int, min_remainder: int) -> Iterator[tuple[Speech, bool]]:
    """Yield blocks of `size` samples and then the remainder, each with whether it is the remainder.

    A remainder that follows a block has at least `min_remainder` samples. An empty one is not yielded.
    """
    reblocker = Reblocker(size, min_remainder)
    for part in parts:
        yield from ((Speech(*arrays), False) for arrays in reblocker.push(part.samples, part.positions))
    yield from ((Speech(*arrays), True) for arrays in reblocker.flush())


def split_into_chunks(speech: Iterable[Speech], chunk_s: float) -> Iterator[tuple[Speech, bool]]:
    """Yield chunks of up to `chunk_s`, each with whether it is the last.

    A short tail is merged with the previous chunk, and the two are split evenly.
    """
    size = round(chunk_s * SAMPLE_RATE_HZ)
    for chunk, is_last in reblock_speech(speech, size, round(size * MIN_TAIL_FRACTION)):
        if len(chunk) > size:
            yield chunk[: len(chunk) // 2], False
            yield chunk[len(chunk) // 2 :], True
        elif len(chunk) >= MIN_SPEECH_SAMPLES:
            yield chunk, is_last


@cache
def generate_dither() -> Waveform:
    """Return 4 s of fixed white noise at DITHER_RMS."""
    # RandomState, unlike Generator, guarantees the same numbers in every NumPy release.
    return (np.random.RandomState(0).standard_normal(4 * SAMPLE_RATE_HZ) * DITHER_RMS).astype(np.float32)


def normalize_level(samples: Waveform) -> Waveform:
    """Scale to unit variance and add dither. This is the model's input in training and in inference."""
    return samples / np.float32(samples.std(dtype=np.float64) + 1e-20) + np.resize(generate_dither(), len(samples))


def is_narrowband(samples: Waveform) -> bool:
    """Return whether `samples` has telephone bandwidth."""
    frames = samples[: len(samples) - len(samples) % FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)[::4]
    power = np.square(np.abs(np.fft.rfft(frames * np.hanning(FRAME_SAMPLES).astype(np.float32)))).sum(0)
    hz = np.fft.rfftfreq(FRAME_SAMPLES, 1 / SAMPLE_RATE_HZ)
    telephone_power, upper_power = (
        power[(hz >= low_hz) & (hz < high_hz)].sum() for low_hz, high_hz in (TELEPHONE_BAND_HZ, UPPER_BAND_HZ)
    )
    return bool(upper_power < NARROWBAND_POWER_RATIO * telephone_power)
