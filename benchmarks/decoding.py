"""Decoding to 16 kHz mono, compared with the usual tools, in CPU time including child processes."""

import argparse
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile
import soxr

from audio_airealnet import SAMPLE_RATE_HZ, load_audio

EXAMPLE = Path(__file__).parents[1] / "real_or_clone" / "example.opus"
FORMATS = {  # name: (suffix, subtype, rate in Hz, channels)
    "Opus 48 kHz": ("ogg", "OPUS", 48_000, 1),
    "WAV 16 kHz": ("wav", "PCM_16", 16_000, 1),
    "WAV 44.1 kHz stereo": ("wav", "PCM_16", 44_100, 2),
    "FLAC 16 kHz": ("flac", "PCM_16", 16_000, 1),
    "MP3 44.1 kHz": ("mp3", "MPEG_LAYER_III", 44_100, 1),
}


def decode_with_soundfile(path: Path) -> np.ndarray:
    samples, rate_hz = soundfile.read(path, dtype="float32")
    mono = samples.mean(axis=1) if samples.ndim == 2 else samples
    return mono if rate_hz == SAMPLE_RATE_HZ else soxr.resample(mono, rate_hz, SAMPLE_RATE_HZ)


def decode_with_stock_pipeline(path: Path) -> np.ndarray:
    from transformers.pipelines.audio_utils import ffmpeg_read

    return ffmpeg_read(path.read_bytes(), SAMPLE_RATE_HZ)


def get_cpu_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def measure_cpu_ms_per_file(decode: Callable[[Path], np.ndarray], path: Path, budget_s: float) -> float:
    decode(path)
    start_s = get_cpu_seconds()
    file_count = 0
    while not file_count or get_cpu_seconds() - start_s < budget_s:
        decode(path)
        file_count += 1
    return 1000 * (get_cpu_seconds() - start_s) / file_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, nargs="+", default=[2, 12, 600], help="recording lengths")
    parser.add_argument("--budget", type=float, default=0.5, help="CPU seconds per measurement")
    parser.add_argument("--no-stock", action="store_true", help="skip transformers' ffmpeg subprocess")
    options = parser.parse_args()
    decoders = {"audio_airealnet": load_audio, "soundfile + soxr": decode_with_soundfile}
    if shutil.which("ffmpeg") and not options.no_stock:
        decoders["stock pipeline"] = decode_with_stock_pipeline

    print(f"{'CPU ms per file':<22}{'seconds':>8}" + "".join(f"{name:>18}" for name in decoders))
    with tempfile.TemporaryDirectory() as directory:
        for name, (suffix, subtype, rate_hz, channels) in FORMATS.items():
            for seconds in options.seconds:
                samples = np.resize(load_audio(EXAMPLE, rate_hz=rate_hz), round(seconds * rate_hz))
                path = Path(directory) / f"recording.{suffix}"
                with soundfile.SoundFile(path, "w", rate_hz, channels, subtype) as file:
                    for start in range(0, len(samples), rate_hz):
                        file.write(np.repeat(samples[start : start + rate_hz, None], channels, axis=1))
                costs_ms = [measure_cpu_ms_per_file(decode, path, options.budget) for decode in decoders.values()]
                print(f"{name:<22}{seconds:>8g}" + "".join(f"{cost:>18.2f}" for cost in costs_ms))


if __name__ == "__main__":
    main()
