"""Compare making voice notes in process with the published recipe, which starts up to three ffmpeg processes per clip.

    python -m benchmarks.voice_notes SPEECH_DIRECTORY [--clips 400] [--workers N]
    python -m benchmarks.voice_notes SPEECH_DIRECTORY --memory 5000 50000

Both get the same clips, cores and conditions, and start-up counts. The baseline needs ffmpeg on PATH.
"""

import argparse
import itertools
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import soundfile
import soxr

from audio_airealnet import AUDIO_SUFFIXES, SAMPLE_RATE_HZ, Waveform, load_audio
from builders.recipe import voice_notes
from real_or_clone.augmentation import codecs

# The corpora's formats: FLEURS, In-the-Wild and VoxPopuli, MLAAD.
FORMATS = (("FLOAT", 16_000), ("PCM_16", 16_000), ("PCM_16", 22_050))
RAW_FORMAT = ("-f", "f32le", "-ac", "1", "-ar", str(SAMPLE_RATE_HZ))
MAX_DISTINCT_CLIPS = 60


def write_clips(
    speech_directory: Path, data_directory: Path, clip_count: int, seconds: tuple[float, float]
) -> list[str]:
    """Write clips cut from the speech. After `MAX_DISTINCT_CLIPS` they are hard links."""
    files = itertools.cycle(sorted(path for path in speech_directory.rglob("*") if path.suffix in AUDIO_SUFFIXES))
    rng = np.random.default_rng(0)
    (data_directory / "clips").mkdir()
    clips = [f"clips/{index}.wav" for index in range(clip_count)]
    for index, clip in enumerate(clips):
        if index >= MAX_DISTINCT_CLIPS:
            (data_directory / clip).hardlink_to(data_directory / clips[index % MAX_DISTINCT_CLIPS])
            continue
        sample_count = int(rng.uniform(*seconds) * SAMPLE_RATE_HZ)
        samples = np.zeros(0, np.float32)
        while len(samples) < sample_count:
            samples = np.concatenate([samples, load_audio(next(files))[SAMPLE_RATE_HZ // 4 :]])
        subtype, rate_hz = FORMATS[index % len(FORMATS)]
        soundfile.write(
            data_directory / clip, soxr.resample(samples[:sample_count], SAMPLE_RATE_HZ, rate_hz), rate_hz, subtype
        )
    return clips


def run_ffmpeg(*arguments: str, data: bytes = b"") -> bytes:
    command = ["ffmpeg", "-loglevel", "error", "-threads", "1", *arguments, "pipe:1"]
    return subprocess.run(command, input=data, capture_output=True, check=True).stdout


def apply_ffmpeg_codec(waveform: Waveform, codec: str, bitrate_bps: int, rate_hz: int = SAMPLE_RATE_HZ) -> Waveform:
    band = ("-af", "highpass=f=300,lowpass=f=3400", "-ar", str(rate_hz)) if rate_hz < SAMPLE_RATE_HZ else ()
    encoding = ("-c:a", f"lib{codec}", "-b:a", str(bitrate_bps), "-f", "ogg")
    encoded = run_ffmpeg(*RAW_FORMAT, "-i", "pipe:0", *band, *encoding, data=waveform.tobytes())
    return np.frombuffer(run_ffmpeg("-i", "pipe:0", *RAW_FORMAT, data=encoded), np.float32)


def patch_codecs() -> None:
    codecs.apply_codec = apply_ffmpeg_codec
    codecs.apply_telephone_codec = partial(apply_ffmpeg_codec, rate_hz=codecs.TELEPHONE_RATE_HZ)


def make_note_with_ffmpeg(data_directory: Path, clip: str) -> None:
    waveform = np.frombuffer(run_ffmpeg("-i", str(data_directory / clip), *RAW_FORMAT), np.float32)
    note = voice_notes.simulate_voice_note(waveform, clip)
    soundfile.write(data_directory / voice_notes.get_voice_note_path(clip), note, SAMPLE_RATE_HZ, "PCM_16")


def run_published_recipe(data_directory: Path, clips: list[str], workers: int) -> None:
    with multiprocessing.get_context("fork").Pool(workers, patch_codecs) as pool:
        pool.map(partial(make_note_with_ffmpeg, data_directory), clips, chunksize=2)
        pool.close()
        pool.join()


def measure_throughput(
    make_notes: Callable[..., None], data_directory: Path, clips: list[str], workers: int
) -> tuple[float, float]:
    """Return the clips per second, and the CPU milliseconds per clip."""
    shutil.rmtree(data_directory / "vn", ignore_errors=True)
    (data_directory / "vn").mkdir()
    start_time = time.perf_counter()
    cpu_before = sum(os.times()[:4])
    make_notes(data_directory, clips, workers)
    wall_s = time.perf_counter() - start_time
    cpu_s = sum(os.times()[:4]) - cpu_before
    assert len(list((data_directory / "vn").iterdir())) == len(clips)
    return len(clips) / wall_s, 1000 * cpu_s / len(clips)


def compare_speed(speech_directory: Path, clip_count: int, workers: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        clips = write_clips(speech_directory, Path(directory), clip_count, (5, 12))
        in_process = measure_throughput(voice_notes.make_voice_notes, Path(directory), clips, workers)
        baseline = measure_throughput(run_published_recipe, Path(directory), clips, workers)
    print(f"{clip_count} clips of 5-12 s, {workers} workers\n{'':18}{'clips/s':>10}{'CPU ms/clip':>14}")
    for name, (rate, cpu_ms) in (("in process", in_process), ("ffmpeg processes", baseline)):
        print(f"{name:18}{rate:10.1f}{cpu_ms:14.1f}")
    print(f"{'ratio':18}{in_process[0] / baseline[0]:9.1f}x{baseline[1] / in_process[1]:13.1f}x")


def measure_peak_memory_mb(data_directory: Path, clip_count: int, workers: int) -> float:
    """Return the peak resident memory of a new process and its workers, sampled twice per second."""
    script = (
        "import pathlib; from builders.recipe.voice_notes import make_voice_notes; "
        f"clips = [f'clips/{{number}}.wav' for number in range({clip_count})]; "
        f"make_voice_notes(pathlib.Path({str(data_directory)!r}), clips, {workers})"
    )
    parent = psutil.Popen([sys.executable, "-c", script])
    peak_bytes = 0
    while parent.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak_bytes = max(peak_bytes, sum(process.memory_info().rss for process in (parent, *parent.children())))
        time.sleep(0.5)
    assert parent.returncode == 0
    return peak_bytes / 2**20


def compare_memory(speech_directory: Path, sizes: list[int], workers: int) -> None:
    print(f"clips of 1.1 s, {workers} workers\n{'clips':>8}{'notes':>8}{'peak MB':>10}")
    for clip_count in sizes:
        with tempfile.TemporaryDirectory() as directory:
            write_clips(speech_directory, Path(directory), clip_count, (1.1, 1.1))
            peak_mb = measure_peak_memory_mb(Path(directory), clip_count, workers)
            print(f"{clip_count:8}{len(list(Path(directory, 'vn').iterdir())):8}{peak_mb:10.0f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("speech", type=Path, help="a directory with speech in any format")
    parser.add_argument("--clips", type=int, default=400)
    parser.add_argument("--workers", type=int, default=os.process_cpu_count())
    parser.add_argument("--memory", type=int, nargs="+", metavar="CLIPS", help="measure memory instead")
    arguments = parser.parse_args()
    if arguments.memory:
        compare_memory(arguments.speech, arguments.memory, arguments.workers)
    else:
        compare_speed(arguments.speech, arguments.clips, arguments.workers)
