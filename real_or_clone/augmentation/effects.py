"""Signal primitives: gain, noise, convolution, filters and the short-time Fourier transform.

Waveforms are mono float32 at 16 kHz.
"""

from fractions import Fraction
from typing import Literal

import av.filter
import numpy as np
from numpy import fft
from numpy.random import Generator

from audio_airealnet import SAMPLE_RATE_HZ, Waveform

TRIM_FRAME_SAMPLES = SAMPLE_RATE_HZ // 50
TRIM_BELOW_PEAK_DB = 40.0
TELEPHONE_BAND_HZ = (300.0, 3400.0)
NOMINAL_LEVEL_DBFS = -26
STFT_FRAME_SAMPLES = 512
NATS_IN_60_DB = 6.9
EPSILON = 1e-12


def trim_silence(waveform: Waveform) -> Waveform:
    """Drop the 20 ms frames at either edge that are more than 40 dB below the loudest frame."""
    frame_count = len(waveform) // TRIM_FRAME_SAMPLES
    if frame_count == 0:
        return waveform
    frames = waveform[: frame_count * TRIM_FRAME_SAMPLES].reshape(frame_count, TRIM_FRAME_SAMPLES)
    power = np.square(frames).mean(axis=1) + EPSILON
    loud_frames = np.flatnonzero(power > power.max() * 10 ** (-TRIM_BELOW_PEAK_DB / 10))
    return waveform[loud_frames[0] * TRIM_FRAME_SAMPLES : (loud_frames[-1] + 1) * TRIM_FRAME_SAMPLES]


def set_level(waveform: Waveform, rms_dbfs: float = NOMINAL_LEVEL_DBFS) -> Waveform:
    """Scale to the RMS level `rms_dbfs`, and clip peaks at full scale as a 16-bit file would."""
    gain = 10 ** (rms_dbfs / 20) / (_compute_power(waveform) ** 0.5 + EPSILON)
    return np.clip(waveform * np.float32(gain), -1, 1)


def add_noise(
    waveform: Waveform, snr_db: float, rng: Generator, color: Literal["white", "pink", "brown"] = "white"
) -> Waveform:
    """Add Gaussian noise of the spectral `color` at the signal-to-noise ratio `snr_db`."""
    noise = rng.standard_normal(len(waveform))
    if color == "brown":
        noise = np.cumsum(noise)
    elif color == "pink":
        fft_length = get_fft_length(len(noise))
        spectrum = fft.rfft(noise, fft_length)
        noise = fft.irfft(spectrum / np.sqrt(np.arange(1, len(spectrum) + 1)), fft_length)[: len(noise)]
    return add_background(waveform, noise - noise.mean(), snr_db)


def add_background(waveform: Waveform, background: np.ndarray, snr_db: float) -> Waveform:
    """Add `background`, scaled to the signal-to-noise ratio `snr_db`."""
    gain = (_compute_power(waveform) / (_compute_power(background) * 10 ** (snr_db / 10) + EPSILON)) ** 0.5
    return (waveform + gain * background).astype(np.float32)


def add_reverb(waveform: Waveform, rt60_s: float, rng: Generator) -> Waveform:
    """Convolve with a synthetic room response of reverberation time `rt60_s`."""
    response = generate_decaying_noise(rt60_s, rng)
    response[0] = 1.0
    return convolve(waveform, response)


def generate_decaying_noise(rt60_s: float, rng: Generator) -> np.ndarray:
    """Return white noise that decays by 60 dB in `rt60_s`."""
    time_s = np.arange(max(1, int(rt60_s * SAMPLE_RATE_HZ))) / SAMPLE_RATE_HZ
    return rng.standard_normal(len(time_s)) * np.exp(-NATS_IN_60_DB * time_s / rt60_s)


def convolve(waveform: Waveform, response: np.ndarray) -> Waveform:
    """Convolve with the impulse `response`, keeping the length and the RMS level."""
    fft_length = get_fft_length(len(waveform) + len(response))
    spectrum = fft.rfft(waveform, fft_length) * fft.rfft(response.astype(np.float32), fft_length)
    wet = fft.irfft(spectrum, fft_length)[: len(waveform)].astype(np.float32)
    return wet * np.float32((_compute_power(waveform) / (_compute_power(wet) + EPSILON)) ** 0.5)


def apply_telephone_band(waveform: Waveform) -> Waveform:
    """Band-pass to 300-3400 Hz with the magnitude response of two-pole Butterworth filters and zero phase."""
    fft_length = get_fft_length(len(waveform) + TRIM_FRAME_SAMPLES)
    # A digital filter's response equals the analog response on this warped frequency axis.
    warped = np.tan(np.pi * fft.rfftfreq(fft_length)) + EPSILON
    low, high = np.tan(np.pi * np.array(TELEPHONE_BAND_HZ) / SAMPLE_RATE_HZ)
    attenuation = (1 + np.square(np.square(low / warped))) * (1 + np.square(np.square(warped / high)))
    gain = (1 / np.sqrt(attenuation)).astype(np.float32)
    return fft.irfft(fft.rfft(waveform, fft_length) * gain, fft_length)[: len(waveform)].astype(np.float32)


def apply_random_equalizer(
    waveform: np.ndarray, spread_db: float, rng: Generator, tilt_db_per_octave: float = 0.0
) -> Waveform:
    """Apply an eight-band equalizer whose gains have the standard deviation `spread_db`."""
    fft_length = get_fft_length(len(waveform))
    hz = np.maximum(fft.rfftfreq(fft_length, 1 / SAMPLE_RATE_HZ), 50)
    gains = draw_band_gains(hz, spread_db, 8, rng) * 10 ** (tilt_db_per_octave * np.log2(hz / 1000) / 20)
    return fft.irfft(fft.rfft(waveform, fft_length) * gains, fft_length)[: len(waveform)].astype(np.float32)


def draw_band_gains(hz: np.ndarray, spread_db: float, band_count: int, rng: Generator) -> np.ndarray:
    """Return random linear gains at the frequencies `hz`, interpolated between log-spaced bands."""
    centers = np.linspace(np.log(60), np.log(SAMPLE_RATE_HZ / 2), band_count)
    return 10 ** (np.interp(np.log(hz), centers, rng.normal(0, spread_db, band_count)) / 20)


def apply_ffmpeg_filter(waveform: Waveform, name: str, options: str) -> Waveform:
    """Apply the FFmpeg audio filter `name`. An input that is too short to produce output is returned unchanged."""
    graph = av.filter.Graph()
    time_base = Fraction(1, SAMPLE_RATE_HZ)
    source = graph.add_abuffer(sample_rate=SAMPLE_RATE_HZ, format="flt", layout="mono", time_base=time_base)
    output_format = graph.add("aformat", "sample_fmts=flt")
    graph.link_nodes(source, graph.add(name, options), output_format, graph.add("abuffersink")).configure()
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(waveform)[None], format="flt", layout="mono")
    frame.sample_rate = SAMPLE_RATE_HZ
    frame.pts = 0
    graph.push(frame)
    graph.push(None)
    blocks = []
    try:
        while True:
            blocks.append(graph.pull().to_ndarray()[0])
    except av.EOFError:
        return np.concatenate(blocks, dtype=np.float32) if blocks else waveform


def compute_stft(waveform: Waveform, frame_samples: int = STFT_FRAME_SAMPLES, overlap: int = 2) -> np.ndarray:
    """Return the spectra, [frames, bins], of sine-windowed frames whose hop is `frame_samples / overlap`."""
    hop = frame_samples // overlap
    padded = np.pad(waveform, (frame_samples - hop, frame_samples - hop + -len(waveform) % hop))
    frames = np.lib.stride_tricks.sliding_window_view(padded, frame_samples)[::hop]
    return fft.rfft(frames * _create_window(frame_samples))


def invert_stft(spectra: np.ndarray, overlap: int = 2) -> Waveform:
    """Invert `compute_stft` by overlap-add. The output is padded to a whole number of hops."""
    frames = fft.irfft(spectra)
    hops = np.split(frames * _create_window(frames.shape[1]), overlap, axis=1)
    aligned = [hop[overlap - 1 - index : len(hop) - index] for index, hop in enumerate(hops)]
    return (np.sum(aligned, axis=0).ravel() * (2 / overlap)).astype(np.float32)


def get_fft_length(sample_count: int) -> int:
    """Round up to 4 to 8 times a power of two. Importing SciPy for this would double a worker's start-up time."""
    step = 1 << max(1, sample_count.bit_length() - 3)
    return -(-sample_count // step) * step


def _create_window(frame_samples: int) -> np.ndarray:
    return np.sin(np.pi * (np.arange(frame_samples, dtype=np.float32) + 0.5) / frame_samples)


def _compute_power(samples: np.ndarray) -> float:
    return float(np.square(samples).mean(dtype=np.float64))
