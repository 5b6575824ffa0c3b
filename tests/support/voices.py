"""Synthetic speech of any length: the example's syllables, shuffled and resampled.

The VAD accepts it, and no two clips are duplicates. A detector's score on it is meaningless.
"""

from functools import cache

import numpy as np
import pandas as pd
import soundfile
import soxr

from audio_airealnet import SAMPLE_RATE_HZ, load_audio
from tests.support.media import EXAMPLE

CLIPS_PER_CLASS = {"train": 16, "validation": 6, "test": 8}
FADE = np.linspace(0, 1, 160, dtype=np.float32)


@cache
def _load_syllables():
    example = load_audio(EXAMPLE)
    segments = np.array_split(example, len(example) // 4800)
    return [segment for segment in segments if segment.std() > example.std() / 2]


def synthesize_speech(seed, seconds=3.0):
    """The same seed always gives the same clip."""
    rng = np.random.default_rng(seed)
    length = round(seconds * SAMPLE_RATE_HZ)
    pitch = rng.uniform(0.8, 1.15)
    segments = []
    while sum(map(len, segments)) < length:
        syllable = _load_syllables()[rng.integers(len(_load_syllables()))]
        segment = soxr.resample(syllable, SAMPLE_RATE_HZ * pitch * rng.uniform(0.92, 1.08), SAMPLE_RATE_HZ)
        segment[: len(FADE)] *= FADE
        segment[-len(FADE) :] *= FADE[::-1]
        segments.append(segment)
    speech = np.concatenate(segments)[:length]
    return speech * np.float32(0.05 / speech.std())


def write_labelled_speech(directory):
    """Clips of 2 to 6 s with a manifest. The labels alternate, independently of the audio."""
    splits = [split for split, count in CLIPS_PER_CLASS.items() for _ in range(2 * count)]
    rows = []
    for seed, split in enumerate(splits):
        path = directory / f"clip{seed}.wav"
        seconds = 2.0 + seed // 2 % 5
        is_clone = seed % 2
        soundfile.write(path, synthesize_speech(seed, seconds), SAMPLE_RATE_HZ)
        rows.append(
            {
                "path": str(path),
                "label": "clone" if is_clone else "real",
                "split": split,
                "source": "made",
                "generator": f"engine{seed % 3}" if is_clone else None,
                "speaker": f"voice{seed}",
                "lang": "en",
                "seconds": seconds,
                "origin": f"{split}{seed // 4}",
                "licence": "CC0-1.0",
            }
        )
    pd.DataFrame(rows).to_csv(directory / "manifest.csv", index=False)
    return pd.DataFrame(rows)
