"""Ten seconds each of sounds that are not speech."""

import numpy as np

RATE = 16_000
TIME_S = np.arange(10 * RATE) / RATE
MELODY = [0, 4, 7, 12, 9, 5, 2, 7, 11, 4]


def generate_white_noise():
    return 0.1 * np.random.default_rng(0).standard_normal(len(TIME_S))


def generate_tone(hz):
    return 0.3 * np.sin(2 * np.pi * hz * TIME_S)


def synthesize_instrument(base_hz, note_s, decay, vibrato=0.0):
    semitones = np.take(MELODY, (TIME_S / note_s).astype(int), mode="wrap")
    hz = base_hz * 2 ** (semitones / 12) * (1 + vibrato * np.sin(2 * np.pi * 5.5 * TIME_S))
    phase = 2 * np.pi * np.cumsum(hz) / RATE
    return 0.1 * np.exp(-decay * (TIME_S % note_s)) * sum(np.sin(n * phase) / n for n in range(1, 8))


def synthesize_drums():
    return generate_white_noise() * np.exp(-30 * (TIME_S % 0.25)) + generate_tone(60) * np.exp(-15 * (TIME_S % 0.5))


NON_SPEECH_GENERATORS = {
    "silence": lambda: 0 * TIME_S,
    "offset": lambda: 0 * TIME_S + 0.2,
    "hiss": generate_white_noise,
    "faint hiss": lambda: generate_white_noise() / 3000,
    "rumble": lambda: np.cumsum(generate_white_noise()) / 100,
    "hum": lambda: generate_tone(50) + generate_tone(100) / 2 + generate_tone(150) / 3,
    "tone": lambda: generate_tone(440),
    "busy signal": lambda: (generate_tone(480) + generate_tone(620)) * (TIME_S % 1 < 0.5),
    "sweep": lambda: 0.3 * np.sin(2 * np.pi * (100 + 200 * TIME_S) * TIME_S),
    "piano": lambda: synthesize_instrument(262, 0.4, 4),
    "cello": lambda: synthesize_instrument(110, 0.6, 0.5, vibrato=0.01),
    "violin": lambda: synthesize_instrument(392, 0.3, 1, vibrato=0.015),
    "band": lambda: (
        synthesize_instrument(220, 0.25, 3)
        + synthesize_instrument(330, 0.5, 2)
        + synthesize_instrument(82, 1, 1)
        + synthesize_drums()
    ),
}
