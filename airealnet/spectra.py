"""Short-time spectra, and the feature with which echo suppression and repeat detection recognize a copy."""

import numpy as np
from numpy.typing import NDArray

from audio_airealnet import Waveform

HOP_SAMPLES = 256
FFT_SIZE = 2 * HOP_SAMPLES
BIN_COUNT = FFT_SIZE // 2
HANN_WINDOW = np.hanning(FFT_SIZE + 1)[:-1].astype(np.float32)
HARMONIC_BINS = slice(4, 76)  # 150 to 2,400 Hz, which survives telephone codecs.
ENVELOPE_BINS = 9
DYNAMIC_RANGE = 1e-4

Floats = NDArray[np.float32]
Spectra = NDArray[np.complex64]


def compute_stft(samples: Waveform) -> Spectra:
    """Return spectra of shape [..., hops, BIN_COUNT + 1]. Frame `i` is centered on the start of hop `i`."""
    padding = [(0, 0)] * (samples.ndim - 1) + [(HOP_SAMPLES, -samples.shape[-1] % HOP_SAMPLES)]
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(samples, padding), FFT_SIZE, axis=-1)
    return np.fft.rfft(frames[..., ::HOP_SAMPLES, :] * HANN_WINDOW).astype(np.complex64, copy=False)


def invert_stft(spectra: Spectra) -> Waveform:
    """Return the samples of one channel's `spectra`, without the last hop."""
    frames = np.fft.irfft(spectra).astype(np.float32, copy=False)
    return (frames[:-1, HOP_SAMPLES:] + frames[1:, :HOP_SAMPLES]).ravel()


def compute_power(spectra: Spectra) -> Floats:
    """Return the power of each bin above 0 Hz."""
    return np.square(np.abs(spectra[..., 1:]))


def compute_harmonic_features(power: Floats) -> Floats:
    """Return each frame's log spectrum minus its envelope, as a unit vector, or zeros for a silent frame.

    It depends on the pitch and the noise in that frame, and hardly on the gain, an equalizer or a codec.
    """
    band = power[..., HARMONIC_BINS]
    log_power = np.log(band / (band.max(axis=-1, keepdims=True) + 1e-30) + DYNAMIC_RANGE) - np.log(
        np.float32(DYNAMIC_RANGE)
    )
    cumulative = np.cumsum(log_power, axis=-1)
    envelope = (cumulative[..., ENVELOPE_BINS:] - cumulative[..., :-ENVELOPE_BINS]) / ENVELOPE_BINS
    features = log_power[..., ENVELOPE_BINS // 2 + 1 : -(ENVELOPE_BINS // 2)] - envelope
    return features / (np.linalg.norm(features, axis=-1, keepdims=True) + 1e-3)


def average_neighbors(values: NDArray, radius: int) -> NDArray[np.float64]:
    """Return the moving average of `values` over `radius` frames on each side, with zeros beyond the ends."""
    return np.convolve(values, np.ones(2 * radius + 1))[radius : radius + len(values)] / (2 * radius + 1)
