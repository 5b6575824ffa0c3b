"""What editors, players and networks do to speech: dynamics, tempo, pitch, formants, packet loss, loops and cuts."""

import numpy as np
import soxr
from numpy import fft
from numpy.random import Generator

from audio_airealnet import SAMPLE_RATE_HZ, Waveform
from real_or_clone.augmentation.effects import EPSILON, apply_ffmpeg_filter, compute_stft, invert_stft, set_level

VOCODER_OVERLAP = 4
ENVELOPE_CEPSTRA = 28
PACKET_SAMPLES = SAMPLE_RATE_HZ // 50
MEAN_BURST_PACKETS = 2
CONCEALMENT_DECAY = 0.6


def clip_peaks(waveform: Waveform, gain_db: float, is_soft: bool = False) -> Waveform:
    """Amplify by `gain_db` above the level at which the peaks reach full scale, and saturate."""
    driven = waveform * np.float32(10 ** (gain_db / 20) / (np.abs(waveform).max() + EPSILON))
    return np.tanh(driven) if is_soft else driven.clip(-1, 1)


def limit_peaks(waveform: Waveform, gain_db: float, release_ms: float = 50) -> Waveform:
    """Amplify by `gain_db` above full scale into a look-ahead limiter."""
    options = f"level_in={10 ** (gain_db / 20):.3f}:release={release_ms:.0f}:latency=1"
    return apply_ffmpeg_filter(clip_peaks(waveform, 0), "alimiter", options)


def compress_dynamics(waveform: Waveform, threshold_dbfs: float, ratio: float, release_ms: float) -> Waveform:
    """Apply a compressor to speech at the nominal level."""
    options = f"threshold={10 ** (threshold_dbfs / 20):.5f}:ratio={ratio:.1f}:attack=5:release={release_ms:.0f}"
    return apply_ffmpeg_filter(set_level(waveform), "acompressor", options)


def change_tempo(waveform: Waveform, factor: float) -> Waveform:
    """Change the tempo at constant pitch by waveform-similarity overlap-add, as a messaging app does."""
    return apply_ffmpeg_filter(waveform, "atempo", f"{factor:.3f}")


def change_speed(waveform: Waveform, factor: float) -> Waveform:
    """Resample, which multiplies tempo, pitch and formants by `factor`."""
    return soxr.resample(np.pad(waveform, (0, 2)), factor, 1)


def stretch_with_vocoder(waveform: Waveform, factor: float, frame_samples: int = 512) -> Waveform:
    """Change the tempo at constant pitch with a phase vocoder whose bins are locked to their spectral peak."""
    spectra = compute_stft(waveform, frame_samples, VOCODER_OVERLAP)
    magnitude = np.abs(spectra)
    phase = np.angle(spectra)
    frames = np.arange(len(spectra) - 1, step=factor).astype(int)
    frames = np.pad(frames, (0, VOCODER_OVERLAP), "edge")
    bins = np.arange(spectra.shape[1])
    is_peak = (magnitude >= np.roll(magnitude, 1, 1)) & (magnitude >= np.roll(magnitude, -1, 1))
    below = np.maximum.accumulate(np.where(is_peak, bins, 0), 1)
    above = np.minimum.accumulate(np.where(is_peak, bins, bins[-1])[:, ::-1], 1)[:, ::-1]
    nearest_peaks = np.where(bins - below <= above - bins, below, above)
    rotations = np.zeros((len(frames), len(bins)), np.float32)
    for index in range(1, len(frames)):
        # The rotation that continues the previous output frame by one hop.
        rotation = rotations[index - 1] + phase[frames[index - 1] + 1] - phase[frames[index]]
        rotations[index] = rotation[nearest_peaks[frames[index]]]
    output = invert_stft(spectra[frames] * np.exp(1j * rotations), VOCODER_OVERLAP)
    return output[: max(1, round(len(waveform) / factor))]


def shift_pitch(waveform: Waveform, semitones: float, vocoder_frame_samples: int | None = None) -> Waveform:
    """Shift pitch and formants at constant tempo, by overlap-add or, given a frame size, by a phase vocoder."""
    factor = 2 ** (semitones / 12)
    if vocoder_frame_samples:
        return change_speed(stretch_with_vocoder(waveform, 1 / factor, vocoder_frame_samples), factor)
    return change_speed(change_tempo(waveform, 1 / factor), factor)


def shift_formants(waveform: Waveform, semitones: float) -> Waveform:
    """Warp the cepstral envelope along frequency at constant pitch."""
    spectra = compute_stft(waveform, overlap=VOCODER_OVERLAP)
    magnitude = np.abs(spectra)
    cepstra = fft.irfft(np.log(magnitude + 1e-4 * magnitude.max() + EPSILON))
    cepstra[:, ENVELOPE_CEPSTRA : 1 - ENVELOPE_CEPSTRA] = 0
    envelope = fft.rfft(cepstra).real
    source_bins = np.minimum(np.arange(envelope.shape[1]) / 2 ** (semitones / 12) + 0.5, envelope.shape[1] - 1)
    gains = np.exp(envelope[:, source_bins.astype(int)] - envelope)
    return invert_stft(spectra * gains, VOCODER_OVERLAP)[: len(waveform)]


def drop_packets(waveform: Waveform, loss_rate: float, conceals: bool, rng: Generator) -> Waveform:
    """Lose 20 ms packets in bursts. A lost packet is silent or, if `conceals`, a fading copy of the previous one."""
    packets = np.pad(waveform, (0, -len(waveform) % PACKET_SAMPLES)).reshape(-1, PACKET_SAMPLES)
    for start in np.flatnonzero(rng.random(len(packets) - 1) < loss_rate / MEAN_BURST_PACKETS) + 1:
        stop = int(start) + rng.geometric(1 / MEAN_BURST_PACKETS)
        for index in range(start, min(stop, len(packets))):
            packets[index] = packets[index - 1] * (CONCEALMENT_DECAY if conceals else 0)
    return packets.ravel()[: len(waveform)]


def loop_excerpt(waveform: Waveform, excerpt_s: float, rng: Generator) -> Waveform:
    """Repeat a random excerpt of `excerpt_s` to the length of the input."""
    length = min(round(excerpt_s * SAMPLE_RATE_HZ), len(waveform))
    start = rng.integers(len(waveform) - length + 1)
    return np.resize(waveform[start : start + length], len(waveform))


def cut_and_shuffle(waveform: Waveform, segment_s: float, rng: Generator) -> Waveform:
    """Cut at random samples into segments of mean length `segment_s`, and join them in random order."""
    cut_count = int(len(waveform) / SAMPLE_RATE_HZ / segment_s)
    segments = np.split(waveform, np.sort(rng.integers(len(waveform), size=cut_count)))
    return np.concatenate([segments[index] for index in rng.permutation(len(segments))])


def reduce_bit_depth(waveform: Waveform, bit_count: int) -> Waveform:
    """Quantize the peak-normalized waveform to `bit_count` bits."""
    return np.round(clip_peaks(waveform, 0) * 2 ** (bit_count - 1)) / 2 ** (bit_count - 1)


def add_echo(waveform: Waveform, delay_s: float, gain_db: float) -> Waveform:
    """Add one delayed copy."""
    delayed = np.pad(waveform, (round(delay_s * SAMPLE_RATE_HZ), 0))[: len(waveform)]
    return waveform + np.float32(10 ** (gain_db / 20)) * delayed


def limit_bandwidth(waveform: Waveform, rate_hz: int) -> Waveform:
    """Resample to `rate_hz` and back."""
    narrowband = soxr.resample(np.pad(waveform, (0, 16)), SAMPLE_RATE_HZ, rate_hz)
    return soxr.resample(narrowband, rate_hz, SAMPLE_RATE_HZ)[: len(waveform)]
