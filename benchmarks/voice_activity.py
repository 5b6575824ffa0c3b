"""Measure how often the VAD misses speech and accepts music or ambience, and how often repeats are misjudged.

python -m benchmarks.voice_activity SPEECH/manifest.csv SOUNDS/manifest.csv --split validation --sounds-split test
"""

import argparse
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
import soxr

from airealnet.repeats import RepeatFilter
from airealnet.vad import MIN_SPEECH_SAMPLES, VoiceActivityDetector
from audio_airealnet import SAMPLE_RATE_HZ, Waveform, load_audio
from real_or_clone.augmentation.codecs import apply_codec
from real_or_clone.augmentation.conditions import select_conditions

EXCERPT_SAMPLES = 6 * SAMPLE_RATE_HZ
LOOP_SAMPLES = 19_331  # 1.2 s, and not a whole number of frames.
HIGH_VOICE_SPEED = 1.7


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech_manifest", type=Path)
    parser.add_argument("sounds_manifest", type=Path)
    parser.add_argument("--split", default="validation")
    parser.add_argument("--sounds-split", default="test")
    parser.add_argument("--clip-count", type=int, default=300)
    arguments = parser.parse_args()
    vad = VoiceActivityDetector()

    def count_detections(waveforms: Iterable[Waveform]) -> str:
        has_speech = [sum(map(len, vad.find([waveform]))) >= MIN_SPEECH_SAMPLES for waveform in waveforms]
        return f"speech in {sum(has_speech)} of {len(has_speech)}"

    def measure_new_speech_s(waveform: Waveform) -> tuple[float, float]:
        speech = list(vad.find([waveform]))
        new_speech = RepeatFilter().drop_repeats(speech)
        return sum(map(len, speech)) / SAMPLE_RATE_HZ, sum(map(len, new_speech)) / SAMPLE_RATE_HZ

    rows = pd.read_csv(arguments.speech_manifest)
    paths = rows.path[rows.split == arguments.split].sample(arguments.clip_count, random_state=0)
    clips = [load_audio(arguments.speech_manifest.parent / path) for path in paths]
    [replay] = select_conditions(["replayed"], arguments.sounds_manifest.parent, [])
    print("unmodified:", count_detections(clips))
    print("replayed:", count_detections(map(replay.apply, clips)))
    print("high voice:", count_detections(soxr.resample(clip, HIGH_VOICE_SPEED, 1) for clip in clips))
    sounds = pd.read_csv(arguments.sounds_manifest)
    for kind in ("music", "ambience"):
        paths = sounds.path[(sounds.kind == kind) & (sounds.split == arguments.sounds_split)]
        waveforms = (load_audio(arguments.sounds_manifest.parent / path) for path in paths)
        excerpts = (part for full in waveforms for part in np.array_split(full, len(full) // EXCERPT_SAMPLES or 1))
        print(f"{kind}:", count_detections(excerpts))

    durations_s = np.array([measure_new_speech_s(clip) for clip in clips])
    print(f"clips with a repeat: {(durations_s[:, 1] < durations_s[:, 0]).sum()} of {len(clips)}")
    loops = [np.tile(clip[:LOOP_SAMPLES], 5) for clip in clips[: len(clips) // 4]]
    encoded = (apply_codec(loop, "opus", 12_000) for loop in loops)
    for name, waveforms in (("lossless", loops), ("12 kbit/s Opus", encoded)):
        kept_s = np.array([measure_new_speech_s(waveform)[1] for waveform in waveforms])
        print(f"1.2 s looped five times, {name}: under 1.5 s kept in {(kept_s < 1.5).sum()} of {len(kept_s)}")


if __name__ == "__main__":
    main()
