"""Test tones, and measurements of waveforms."""

import numpy as np

from audio_airealnet import SAMPLE_RATE_HZ


def generate_tone(hz):
    return (0.1 * np.sin(2 * np.pi * hz * np.arange(SAMPLE_RATE_HZ) / SAMPLE_RATE_HZ)).astype(np.float32)


def measure_level_db(waveform):
    return 10 * np.log10(np.mean(np.square(waveform, dtype=np.float64)) + 1e-20)


def find_peak_hz(waveform):
    return np.abs(np.fft.rfft(waveform)).argmax() * SAMPLE_RATE_HZ / len(waveform)
