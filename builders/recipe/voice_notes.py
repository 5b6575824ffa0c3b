"""Turns every clip, real or cloned, into a voice note by one recipe, so that quality cannot reveal the label.

A clip is named by its POSIX path relative to the data directory, and that name seeds all of its random draws.
"""

import json
import os
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import soundfile
from tqdm.auto import tqdm

from audio_airealnet import SAMPLE_RATE_HZ, AudioError, Waveform, load_audio
from builders.recipe.lock_file import Lock
from builders.recipe.sources import compute_clip_key, detect_corruption
from real_or_clone.augmentation import codecs, effects
from real_or_clone.utils.files import open_atomic, write_if_changed
from real_or_clone.utils.locks import WORK_DIRECTORY, lock_each_task
from real_or_clone.utils.logging import logger

CONDITIONS = ("clean", "opus", "phone", "noise", "reverb")
MIN_SAMPLES = SAMPLE_RATE_HZ
MAX_SAMPLES = 8 * SAMPLE_RATE_HZ
SNR_DB = (8, 25)
RT60_S = (0.2, 0.7)
RMS_DBFS = (-30, -18)
OPUS_BPS = 16_000
PHONE_BPS = 12_000
WAV_HEADER_BYTES = 44
MIN_CLIPS_PER_PROCESS = 24


def get_voice_note_path(clip: str) -> str:
    """Return the relative path of the voice note of `clip`."""
    return f"vn/{compute_clip_key(clip)}.wav"


def get_clip_condition(clip: str) -> str:
    """Return the condition of `clip`, which depends only on the hash of its path."""
    return CONDITIONS[int(compute_clip_key(clip), 16) % len(CONDITIONS)]


def simulate_voice_note(waveform: Waveform, clip: str) -> Waveform:
    """Trim, crop, degrade and level `waveform`. The order of the random draws is part of the recipe."""
    rng = np.random.default_rng(int(compute_clip_key(clip), 16) % 2**32)
    condition = get_clip_condition(clip)
    waveform = effects.trim_silence(waveform)
    if len(waveform) < MIN_SAMPLES:
        raise AudioError("under 1 s without its silence")
    if len(waveform) > MAX_SAMPLES:
        start = rng.integers(0, len(waveform) - MAX_SAMPLES)
        waveform = waveform[start : start + MAX_SAMPLES]
    if condition == "noise":
        snr_db = rng.uniform(*SNR_DB)
        waveform = effects.add_noise(waveform, snr_db, rng, "brown" if rng.random() < 0.5 else "white")
    elif condition == "reverb":
        waveform = effects.add_reverb(waveform, rng.uniform(*RT60_S), rng)
    if condition == "phone":
        waveform = codecs.apply_telephone_codec(waveform, "opus", PHONE_BPS)
    elif condition != "clean":
        waveform = codecs.apply_codec(waveform, "opus", OPUS_BPS)
    return effects.set_level(waveform, rng.uniform(*RMS_DBFS))


def read_outcome(data_directory: Path, clip: str) -> float | str | None:
    """Return the voice note's duration in seconds, the reason that `clip` was rejected, or None if it is pending."""
    try:
        sample_count = ((data_directory / get_voice_note_path(clip)).stat().st_size - WAV_HEADER_BYTES) // 2
        if sample_count >= MIN_SAMPLES:
            return sample_count / SAMPLE_RATE_HZ
    except FileNotFoundError:
        pass
    if reason := detect_corruption(data_directory / clip):
        return reason
    rejection_path = _get_rejection_path(data_directory, clip)
    return rejection_path.read_text(encoding="utf-8") if rejection_path.exists() else None


def _get_rejection_path(data_directory: Path, clip: str) -> Path:
    """The name includes the size and ctime of the clip, so that a repaired file is retried."""
    stat = (data_directory / clip).stat()
    return data_directory / WORK_DIRECTORY / "refused" / f"{compute_clip_key(clip)}-{stat.st_size}-{stat.st_ctime_ns}"


def _count_available_cores() -> int:
    """Divide the cores among the processes that `accelerate launch` started on this machine."""
    return max(1, (os.process_cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def make_voice_notes(data_directory: Path, clips: Sequence[str], workers: int | None = None) -> None:
    """Process the pending clips, sharing the work with any other build of `data_directory`."""
    pending = [clip for clip in clips if read_outcome(data_directory, clip) is None]
    if not pending:
        return
    if explanation := Lock.from_directory(data_directory).describe_library_changes():
        logger.warning(explanation)
    workers = workers or min(_count_available_cores(), len(pending) // MIN_CLIPS_PER_PROCESS)
    progress = (
        _process_in_workers(data_directory, pending, workers)
        if workers > 1
        else _process_clips(data_directory, pending)
    )
    with closing(progress):
        for _ in tqdm(progress, desc="voice notes", total=len(pending), unit="clip", disable=None):
            pass


def _process_clips(data_directory: Path, clips: list[str]) -> Generator[None]:
    batches = defaultdict(list)
    for clip in clips:
        batches[f"notes-{compute_clip_key(clip)[:2]}"].append(clip)
    for batch in lock_each_task(data_directory, batches):
        for clip in batches[batch]:
            if read_outcome(data_directory, clip) is None:
                _process_clip(data_directory, clip)
                yield


def _process_clip(data_directory: Path, clip: str) -> None:
    try:
        voice_note = simulate_voice_note(load_audio(data_directory / clip), clip)
    except AudioError as error:
        write_if_changed(_get_rejection_path(data_directory, clip), str(error).encode())
        return
    with open_atomic(data_directory / get_voice_note_path(clip)) as file:
        soundfile.write(file.fileno(), voice_note, SAMPLE_RATE_HZ, "PCM_16", format="WAV", closefd=False)


def _process_in_workers(data_directory: Path, clips: list[str], workers: int) -> Generator[None]:
    """Yield once per finished clip. A multiprocessing pool would re-import the user's script and survive a kill.

    The workers report progress on one pipe, and exit when its reader is gone.
    """
    command = [sys.executable, "-m", __name__, str(data_directory.absolute())]
    package_parent = Path(__file__).parents[2]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    read_descriptor, write_descriptor = os.pipe()
    with ExitStack() as stack, os.fdopen(read_descriptor, "rb") as progress_reader:
        with os.fdopen(write_descriptor, "wb") as progress_writer:
            processes = [
                stack.enter_context(
                    subprocess.Popen(
                        command, stdin=subprocess.PIPE, stdout=progress_writer, cwd=package_parent, env=env
                    )
                )
                for _ in range(workers)
            ]
        job = json.dumps(clips).encode()
        for process in processes:
            assert process.stdin
            with process.stdin:
                process.stdin.write(job)
        yield from (None for _ in progress_reader)
    if exit_codes := [process.returncode for process in processes if process.returncode]:
        raise ChildProcessError(f"a voice-note worker stopped with code {exit_codes[0]}; build again to resume")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    for _ in _process_clips(Path(sys.argv[1]), json.load(sys.stdin)):
        print(flush=True)
