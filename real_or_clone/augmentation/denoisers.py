"""Noise suppression, as calling apps and audio editors apply it."""

from importlib.util import find_spec

import numpy as np
import soxr
from numpy.random import Generator

from audio_airealnet import SAMPLE_RATE_HZ, Waveform
from real_or_clone.augmentation.effects import EPSILON, apply_ffmpeg_filter, compute_stft, invert_stft, set_level

RNNOISE_DELAY_FRAMES = 2
FRAME_SAMPLES = (320, 512, 640, 1024)
MIN_GAIN_DB = (-40, -12)
MIN_GATE_GAIN_DB = (-70, -15)
MIN_NEURAL_GAIN_DB = (-70, -30)


def find_missing_rnnoise() -> str:
    """Describe RNNoise if it is not installed, and otherwise return an empty string."""
    return "" if find_spec("pyrnnoise") else 'pyrnnoise (pip install ".[rnnoise]")'


def apply_rnnoise(waveform: Waveform) -> Waveform:
    """Apply RNNoise, the recurrent denoiser of many calling apps."""
    from pyrnnoise import rnnoise

    delay = RNNOISE_DELAY_FRAMES * rnnoise.FRAME_SIZE
    samples = soxr.resample(set_level(waveform), SAMPLE_RATE_HZ, rnnoise.SAMPLE_RATE)
    padding = delay + rnnoise.FRAME_SIZE + -len(samples) % rnnoise.FRAME_SIZE
    frames = np.pad(samples.clip(-1, 1), (0, padding)).reshape(-1, rnnoise.FRAME_SIZE)
    state = rnnoise.create()
    try:
        denoised = np.concatenate([rnnoise.process_mono_frame(state, frame)[0] for frame in frames])
    finally:
        rnnoise.destroy(state)
    return soxr.resample(denoised[delay:] / np.float32(2**15), rnnoise.SAMPLE_RATE, SAMPLE_RATE_HZ)[: len(waveform)]


def apply_noisy_mask(noisy: Waveform, noise: Waveform, rng: Generator) -> Waveform:
    """Apply a time-frequency mask from a randomly imprecise estimate of `noise`, which `noisy` contains."""
    spectra = compute_stft(noisy)
    power = _compute_power(spectra)
    noise_power = _compute_power(compute_stft(noise))
    accuracy = rng.random()
    estimate = accuracy * noise_power + (1 - accuracy) * noise_power.mean(0) + np.quantile(power, 0.15, axis=0)
    gains = (power / (power + rng.uniform(1, 4) * estimate + EPSILON)) ** rng.uniform(0.5, 2)
    gains[1:] = np.maximum(gains[1:], rng.uniform(0, 0.7) * gains[:-1])
    return _apply_gains(spectra, gains, rng)[: len(noisy)]


def simulate_neural_denoiser(noisy: Waveform, noise: Waveform, rng: Generator) -> Waveform:
    """Imitate a network that regresses the clean spectrum.

    Where speech dominates it is recovered. Where `noise` or the recording's own noise floor dominates, the output
    is a smoothed, attenuated magnitude with the noisy phase, and the pauses are nearly silent.
    """
    frame_samples = int(rng.choice(FRAME_SAMPLES[:3]))
    spectra = compute_stft(noisy, frame_samples)
    speech = compute_stft(noisy - noise, frame_samples)
    speech_power = _compute_power(speech)
    floor = rng.uniform(1, 6) * np.quantile(speech_power, 0.12, axis=0)
    noise_power = _compute_power(spectra - speech) + floor + EPSILON
    blur = (rng.uniform(0.3, 1.2), rng.uniform(0.5, 4))
    smooth_speech = _blur(np.maximum(speech_power - floor, 0) ** 0.3, blur) ** (1 / 0.3)
    ratio = smooth_speech / (smooth_speech + _blur(noise_power, blur))
    gains = ratio ** rng.uniform(0.3, 1.2)
    if rng.random() < 0.5:  # A mapping network also replaces the fine structure of the masked bins.
        gains *= np.minimum(np.sqrt(smooth_speech / (_compute_power(spectra) + EPSILON)), 4) ** (1 - ratio)
    recovered = spectra + rng.random() * np.sqrt(ratio) * (speech - spectra)
    return _apply_gains(recovered, gains, rng, MIN_NEURAL_GAIN_DB)[: len(noisy)]


def apply_wiener_filter(noisy: Waveform, rng: Generator) -> Waveform:
    """Apply a decision-directed Wiener filter, which assumes stationary noise."""
    spectra = compute_stft(noisy, int(rng.choice(FRAME_SAMPLES)))
    power = _compute_power(spectra) + EPSILON
    floor = np.quantile(power, 0.25, axis=0)
    flatness = rng.random()
    noise_power = rng.uniform(1, 8) * floor ** (1 - flatness) * np.median(floor) ** flatness
    smoothing = rng.uniform(0.4, 0.98)
    gains = np.empty_like(power)
    previous_snr = 0.0
    for index, posterior_snr in enumerate(power / noise_power):
        prior_snr = smoothing * previous_snr + (1 - smoothing) * np.maximum(posterior_snr - 1, 0)
        gains[index] = prior_snr / (1 + prior_snr)
        previous_snr = np.square(gains[index]) * posterior_snr
    return _apply_gains(spectra, gains, rng)[: len(noisy)]


def apply_spectral_gate(noisy: Waveform, rng: Generator) -> Waveform:
    """Apply an audio editor's spectral gate, which opens each band only near its peaks."""
    frame_samples = int(rng.choice(FRAME_SAMPLES))
    spectra = compute_stft(noisy, frame_samples)
    magnitude = np.abs(spectra)
    is_open = magnitude > rng.uniform(1.3, 3.3) * magnitude.mean(0)
    blur = (rng.uniform(0, 0.025) * 2 * SAMPLE_RATE_HZ / frame_samples, rng.uniform(0.5, 8))
    return _apply_gains(spectra, _blur(is_open, blur), rng, MIN_GATE_GAIN_DB)[: len(noisy)]


def apply_noise_gate(noisy: Waveform, rng: Generator) -> Waveform:
    """Attenuate all bands between words, and leave the noise under the words."""
    spectra = compute_stft(noisy)
    power = _compute_power(spectra).sum(1, keepdims=True)
    is_open = power > np.quantile(power, rng.uniform(0.15, 0.45))
    return _apply_gains(spectra, _blur(is_open, (rng.uniform(0, 1.5), 0)), rng, MIN_GATE_GAIN_DB)[: len(noisy)]


def apply_fft_denoiser(
    waveform: Waveform, reduction_db: float = 25, noise_db: float = -35, tracks_noise: bool = True
) -> Waveform:
    """Apply FFmpeg's `afftdn`."""
    options = f"nr={reduction_db:.0f}:nf={noise_db:.0f}:tn={tracks_noise:d}"
    return apply_ffmpeg_filter(set_level(waveform), "afftdn", options)


def apply_wavelet_denoiser(waveform: Waveform, noise_db: float) -> Waveform:
    """Apply FFmpeg's `afwtdn`."""
    return apply_ffmpeg_filter(set_level(waveform), "afwtdn", f"sigma={noise_db:.0f}dB")[: len(waveform)]


def apply_nonlocal_means(waveform: Waveform) -> Waveform:
    """Apply FFmpeg's `anlmdn`."""
    return apply_ffmpeg_filter(set_level(waveform), "anlmdn", "s=10")


def _compute_power(spectra: np.ndarray) -> np.ndarray:
    return np.square(np.abs(spectra))


def _blur(values: np.ndarray, sigma_frames_bins: tuple[float, float]) -> np.ndarray:
    from scipy.ndimage import gaussian_filter  # Only training needs it, and the import takes 0.1 s.

    return gaussian_filter(values.astype(np.float32), sigma_frames_bins)


def _apply_gains(
    spectra: np.ndarray, gains: np.ndarray, rng: Generator, min_gain_db: tuple[int, int] = MIN_GAIN_DB
) -> Waveform:
    return invert_stft(spectra * np.maximum(gains, 10 ** (rng.uniform(*min_gain_db) / 20)))
