"""Music, ambience and impulse responses generated from random numbers, so that training needs no download."""

import numpy as np
from numpy import fft
from numpy.random import Generator

from audio_airealnet import SAMPLE_RATE_HZ, Waveform
from real_or_clone.augmentation.effects import (
    EPSILON,
    apply_random_equalizer,
    draw_band_gains,
    generate_decaying_noise,
)

SCALES = ((0, 2, 4, 5, 7, 9, 11), (0, 2, 3, 5, 7, 8, 10), (0, 3, 5, 7, 10))
WAVETABLE_SAMPLES = 2048
RT60_S = (0.15, 0.9)
DEVICE_RESPONSE_SAMPLES = 1024


def generate_music(sample_count: int, rng: Generator) -> Waveform:
    """Generate a bass, two harmony voices and a melody in one key, usually with drums."""
    beat_samples = round(SAMPLE_RATE_HZ * 60 / rng.uniform(70, 170))
    scale_hz = rng.uniform(45, 85) * 2 ** (np.array(SCALES[rng.integers(len(SCALES))]) / 12)
    tracks = [
        _generate_instrument(sample_count, scale_hz * 2**octave, round(beat_samples * rng.choice(beats)), rng)
        for octave, beats in ((0, (1, 2)), (1, (2, 4)), (2, (1, 2, 4)), (3, (0.25, 0.5, 1)))
    ]
    if rng.random() < 0.7:
        since_onset_s = np.arange(sample_count) % (beat_samples // 2) / SAMPLE_RATE_HZ
        noise = apply_random_equalizer(rng.standard_normal(sample_count), 10, rng)
        tracks.append(noise * np.exp(-rng.uniform(15, 60) * since_onset_s))
    return np.asarray(sum(rng.uniform(0.3, 1) * track / (track.std() + EPSILON) for track in tracks), np.float32)


def generate_ambience(sample_count: int, rng: Generator) -> Waveform:
    """Generate stationary colored noise with two amplitude-modulated layers."""
    layers = []
    for knots_per_s, modulation_depth in ((0.3, 0.2), (rng.uniform(0.5, 3), 1.0), (rng.uniform(5, 30), 1.5)):
        knots = rng.standard_normal(2 + round(knots_per_s * sample_count / SAMPLE_RATE_HZ))
        log_envelope = np.interp(np.linspace(0, len(knots) - 1, sample_count), range(len(knots)), knots)
        noise = apply_random_equalizer(rng.standard_normal(sample_count), 6, rng, rng.uniform(-7, 0))
        layer = np.exp(modulation_depth * log_envelope) * noise
        layers.append(rng.uniform(0.2, 1) * layer / max(layer.std(), EPSILON))
    return np.sum(layers, axis=0, dtype=np.float32)


def generate_room_response(rng: Generator) -> Waveform:
    """Generate the direct path and a reverberant tail whose relative energy is -8 to 4 dB."""
    tail = apply_random_equalizer(generate_decaying_noise(rng.uniform(*RT60_S), rng), 2, rng, tilt_db_per_octave=-1.5)
    response = tail * np.float32(10 ** (rng.uniform(-8, 4) / 20) / np.linalg.norm(tail))
    response[0] = 1
    return response


def generate_device_response(rng: Generator) -> Waveform:
    """Generate the impulse response of a small loudspeaker or microphone: a band-pass with resonances."""
    hz = fft.rfftfreq(DEVICE_RESPONSE_SAMPLES, 1 / SAMPLE_RATE_HZ) + 1
    band = 1 / np.sqrt((1 + (rng.uniform(80, 600) / hz) ** 4) * (1 + (hz / rng.uniform(3500, 9000)) ** 8))
    # Folding the cepstrum gives the minimum-phase response, which has no pre-ringing.
    cepstrum = fft.irfft(np.log(band * draw_band_gains(hz, 5, 24, rng)))
    cepstrum[1 : DEVICE_RESPONSE_SAMPLES // 2] *= 2
    cepstrum[DEVICE_RESPONSE_SAMPLES // 2 + 1 :] = 0
    return fft.irfft(np.exp(fft.rfft(cepstrum))).astype(np.float32)


def _generate_instrument(sample_count: int, notes_hz: np.ndarray, note_samples: int, rng: Generator) -> np.ndarray:
    note, since_onset = np.divmod(np.arange(sample_count) + rng.integers(note_samples), note_samples)
    vibrato = rng.choice([0, 0.004, 0.012]) * np.sin(2 * np.pi * 5.5 * np.arange(sample_count) / SAMPLE_RATE_HZ)
    cycles = np.cumsum(rng.choice(notes_hz, note[-1] + 1)[note] * (1 + vibrato)) / SAMPLE_RATE_HZ
    harmonics = np.arange(1, min(40, SAMPLE_RATE_HZ / 2 // notes_hz.max()))
    amplitudes = rng.random(len(harmonics)) / harmonics ** rng.uniform(0.5, 2)
    wavetable = fft.irfft(np.r_[0, amplitudes * np.exp(2j * np.pi * rng.random(len(harmonics)))], WAVETABLE_SAMPLES)
    since_onset_s = since_onset / SAMPLE_RATE_HZ
    envelope = np.minimum(since_onset_s / rng.uniform(0.003, 0.08), 1) * np.exp(-rng.uniform(0, 7) * since_onset_s)
    return wavetable[(cycles % 1 * WAVETABLE_SAMPLES).astype(int)] * envelope
