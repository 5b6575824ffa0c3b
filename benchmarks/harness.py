"""What the detector's benchmarks share: recordings made from labelled speech, measured processes and tables."""

import argparse
import itertools
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE

import numpy as np
import soundfile

from audio_airealnet import SAMPLE_RATE_HZ, Waveform, load_audio
from builders.rows import load_rows

STOCK_ENCODER = "facebook/wav2vec2-base-960h"
COMMAND = str(Path(sys.executable).with_name("real-or-clone"))
VERDICTS = ("real", "uncertain", "clone")
MEMORY_POLL_INTERVAL_S = 0.02
WRITE_BLOCK_S = 60


@dataclass(frozen=True)
class ProcessMeasurement:
    seconds: float
    cpu_seconds: float
    peak_mb: float
    output: str


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="A manifest of labelled speech.")
    return parser


def run_command(*command: object) -> ProcessMeasurement:
    """Measure a process from its start to its exit. It may cache bytecode, as an installed package does."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    start_times = os.times()
    start_s = time.perf_counter()
    with (
        subprocess.Popen(list(map(str, command)), stdout=PIPE, stderr=PIPE, text=True, env=environment) as process,
        ThreadPoolExecutor(1) as watcher,
    ):
        peak_mb = watcher.submit(watch_peak_mb, process.pid)
        output, errors = process.communicate()
        seconds = time.perf_counter() - start_s
    if process.returncode:
        raise RuntimeError(f"{command[:3]} failed:\n{errors[-2000:]}")
    end_times = os.times()
    user_seconds = end_times.children_user - start_times.children_user
    system_seconds = end_times.children_system - start_times.children_system
    return ProcessMeasurement(seconds, user_seconds + system_seconds, peak_mb.result(), output)


def watch_peak_mb(pid: int) -> float:
    """Return Linux's high-water mark of resident memory. A child's `ru_maxrss` would start from this process's."""
    peak_kib = 0
    with suppress(OSError):
        while match := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
            peak_kib = int(match[1])
            time.sleep(MEMORY_POLL_INTERVAL_S)
    return peak_kib * 1024 / 1e6


class JoinedClips:
    """Concatenated training clips. They repeat only when all are used, since the detector skips repeated speech."""

    def __init__(self, data: str) -> None:
        rows = load_rows(data)
        self.clips: Iterator[Waveform] = map(load_audio, itertools.cycle(rows["path"][rows["split"] != "test"]))

    def take(self, seconds: float) -> Waveform:
        sample_count = round(seconds * SAMPLE_RATE_HZ)
        clips = [next(self.clips)]
        while sum(map(len, clips)) < sample_count:
            clips.append(next(self.clips))
        return np.concatenate(clips)[:sample_count]

    def write(self, path: Path, seconds: float) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        with soundfile.SoundFile(path, "w", SAMPLE_RATE_HZ, 1, "PCM_16") as file:
            for start_s in np.arange(0, seconds, WRITE_BLOCK_S):
                file.write(self.take(min(WRITE_BLOCK_S, seconds - start_s)))
        return path


def save_stock_model(directory: Path) -> Path:
    """Save transformers' own classifier on wav2vec2-base. Its head is untrained, which costs the same."""
    from transformers import AutoFeatureExtractor, AutoModelForAudioClassification

    AutoModelForAudioClassification.from_pretrained(STOCK_ENCODER).save_pretrained(directory)
    AutoFeatureExtractor.from_pretrained(STOCK_ENCODER).save_pretrained(directory)
    return directory


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(names: Sequence[str]) -> None:
    print()
    print_row(*names)
    print("|" + "---|" * len(names))
