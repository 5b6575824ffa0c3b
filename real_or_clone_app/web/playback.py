"""A copy of the decoded audio for drawing and playback, since browsers cannot play AMR, CAF, SILK and others."""

import base64
import io
import tempfile
import wave
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise, repeat
from typing import IO

import av
import numpy as np
from numpy.typing import NDArray

from audio_airealnet import SAMPLE_RATE_HZ, TrackBlock, Waveform
from real_or_clone.reporting.words import ResultData

FRAME_SAMPLES = SAMPLE_RATE_HZ // 100
BLOCK_SAMPLES = 2**16
SAMPLE_BYTES = 4
ENVELOPE_POINT_COUNT = 180
SPEAKER_SAMPLE_S = 20
TARGET_PEAK = 0.9
MIN_SOURCE_PEAK = 0.01  # Limits the gain, so that quiet speech becomes audible but faint hiss does not.
MP3_BITS_PER_SECOND = 48_000  # A constant bit rate lets a browser seek accurately.


class PlaybackBuffer:
    """One track's samples in an unnamed temporary file: the gain is known only at the end, which may be hours away."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (see `close`)
        self._frame_peaks = array("f", [0.0])
        self._sample_count = 0

    @property
    def duration_s(self) -> float:
        return self._sample_count / SAMPLE_RATE_HZ

    def close(self) -> None:
        self._file.close()

    def write(self, samples: Waveform, positions: NDArray[np.int64]) -> None:
        """Store `samples` at their increasing `positions`, as a player would time them. Gaps read as silence."""
        if not len(samples):
            return
        run_starts = [0, *np.flatnonzero(np.diff(positions) > 1) + 1]
        for start, end in pairwise([*run_starts, len(samples)]):
            self._file.seek(SAMPLE_BYTES * int(positions[start]))
            self._file.write(samples[start:end].tobytes())
        self._sample_count = int(positions[-1]) + 1
        self._frame_peaks.extend(repeat(0.0, self._sample_count // FRAME_SAMPLES + 1 - len(self._frame_peaks)))
        np.maximum.at(np.frombuffer(self._frame_peaks, np.float32), positions // FRAME_SAMPLES, np.abs(samples))

    def compute_envelope(self, duration_s: float) -> Waveform:
        """Return the peaks, from 0 to 1, of equal intervals of a time axis that is `duration_s` long."""
        frame_count = round(duration_s * SAMPLE_RATE_HZ) // FRAME_SAMPLES + 1
        peaks = np.asarray(self._frame_peaks)[:frame_count] * self._compute_gain()
        intervals = np.array_split(np.pad(peaks, (0, frame_count - len(peaks))), min(ENVELOPE_POINT_COUNT, frame_count))
        return np.array([interval.max() for interval in intervals])

    def read_blocks(self, start_s: float = 0.0, end_s: float = np.inf) -> Iterator[Waveform]:
        """Yield the peak-normalized samples between two times."""
        gain = self._compute_gain()
        end = round(min(end_s * SAMPLE_RATE_HZ, self._sample_count))
        for offset in range(round(start_s * SAMPLE_RATE_HZ), end, BLOCK_SAMPLES):
            self._file.seek(SAMPLE_BYTES * offset)
            yield np.frombuffer(self._file.read(SAMPLE_BYTES * min(BLOCK_SAMPLES, end - offset)), np.float32) * gain

    def _compute_gain(self) -> float:
        return TARGET_PEAK / max(float(np.max(self._frame_peaks)), MIN_SOURCE_PEAK)


class Playback:
    """The `PlaybackBuffer` of each track of a recording. The key is None if the file has one track."""

    def __init__(self) -> None:
        self.buffers: dict[int | None, PlaybackBuffer] = defaultdict(PlaybackBuffer)

    def close(self) -> None:
        for buffer in self.buffers.values():
            buffer.close()

    def write(self, block: TrackBlock) -> None:
        self.buffers[block.track].write(block.samples[0], block.positions)

    def compute_envelope(self, duration_s: float) -> list[float]:
        """Return the maximum of the tracks' envelopes."""
        return np.max([buffer.compute_envelope(duration_s) for buffer in self.buffers.values()], axis=0).tolist()

    def encode_speaker_samples(self, speakers: Sequence[ResultData], on_block: Callable[[], object]) -> dict[int, str]:
        """Return the start of each speaker's speech as Base64-encoded MP3, by index; nothing for a single speaker."""
        samples = {}
        for speaker in speakers if len(speakers) > 1 else ():
            write_mp3(file := io.BytesIO(), self._read_speech(speaker), on_block)
            samples[speaker["speaker"]] = base64.b64encode(file.getbuffer()).decode()
        return samples

    def _read_speech(self, speaker: ResultData) -> Iterator[Waveform]:
        buffer = self.buffers[speaker.get("track")]
        remaining_s = float(SPEAKER_SAMPLE_S)
        for turn in speaker["turns"]:
            if remaining_s <= 0:
                return
            yield from buffer.read_blocks(turn["start_s"], min(turn["end_s"], turn["start_s"] + remaining_s))
            remaining_s -= turn["end_s"] - turn["start_s"]


def encode_wav(blocks: Iterable[Waveform]) -> bytes:
    """Return `blocks` as a 16-bit mono WAV file."""
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, SAMPLE_RATE_HZ, 0, "NONE", ""))
        for block in blocks:
            writer.writeframes((block * 32767).astype(np.int16).tobytes())
    return file.getvalue()


def write_mp3(file: IO[bytes], blocks: Iterable[Waveform], on_block: Callable[[], object]) -> None:
    """Encode `blocks` into `file`. `on_block` is called before each block, and cancels the work by raising."""
    with av.open(file, "w", format="mp3") as container:
        stream = container.add_stream("libmp3lame", SAMPLE_RATE_HZ, layout="mono", bit_rate=MP3_BITS_PER_SECOND)
        for block in blocks:
            on_block()
            frame = av.AudioFrame.from_ndarray(block[None], format="fltp", layout="mono")
            frame.sample_rate = SAMPLE_RATE_HZ
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
