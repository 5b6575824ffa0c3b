"""Scoring speed, start-up time and memory, beside the stock pipeline with wav2vec2-base in fp32.

The stock pipeline does not chunk, so it gets long recordings already split into 12 s files. It needs ffmpeg.
On a machine with a GPU, both sides use it.
"""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import soundfile

from benchmarks.harness import (
    COMMAND,
    STOCK_ENCODER,
    JoinedClips,
    print_header,
    print_row,
    run_command,
    save_stock_model,
)

CHUNK_S = 12
SHORT_FILE_COUNTS = {2: 120, 12: 24}
LONG_FILE_COUNT = 2
LONG_FILE_S = 600
START_UP_ROUNDS = 3
STOCK_SCRIPT = """import sys
from transformers import pipeline
print(pipeline("audio-classification", model=sys.argv[1])(sys.argv[2]))
"""


class InferenceBenchmark:
    """Writes its inputs and models into `directory` as they are needed. `scale` multiplies the amount of audio."""

    def __init__(self, speech: JoinedClips, directory: Path, scale: float) -> None:
        self.speech = speech
        self.directory = directory
        self.scale = scale
        self.stock_model = save_stock_model(directory / "stock")
        self.voice_note = speech.write(directory / "note.wav", 10)
        self.warm_up_paths = [str(speech.write(directory / f"warm-up-{index}.wav", 3)) for index in range(2)]

    @cached_property
    def exported_model(self) -> Path:
        from real_or_clone.export import export_detector

        export_detector(self.directory / "exported")
        return self.directory / "exported"

    @cached_property
    def workloads(self) -> dict[str, list[str]]:
        sizes = [(max(2, round(count * self.scale)), length_s) for length_s, count in SHORT_FILE_COUNTS.items()]
        sizes.append((LONG_FILE_COUNT, CHUNK_S * max(2, round(LONG_FILE_S * self.scale / CHUNK_S))))
        return {
            f"{count} of {length_s} s": [
                str(self.speech.write(self.directory / f"{length_s}-{index}.wav", length_s)) for index in range(count)
            ]
            for count, length_s in sizes
        }

    @cached_property
    def stock_seconds(self) -> list[float]:
        jobs = [[[chunk for path in paths for chunk in split_file(path)]] for paths in self.workloads.values()]
        return self._time_jobs("pipeline", self.stock_model, jobs)

    def measure_default_throughput(self) -> None:
        self._print_throughput("default", self.exported_model)

    def measure_published_throughput(self) -> None:
        """Use the published architecture, which has the same 12 layers as the stock model."""
        from modeling_airealnet import AIRealNetForAudioClassification

        AIRealNetForAudioClassification.from_encoder(STOCK_ENCODER).save_pretrained(self.directory / "published")
        self._print_throughput(self.directory / "published", self.directory / "published")

    def measure_start_up(self) -> None:
        """Time one 10 s note from process start, on an idle machine and with a busy loop on every core."""
        commands = {
            "stock script": (sys.executable, "-c", STOCK_SCRIPT, self.stock_model, self.voice_note),
            "check": (COMMAND, "check", self.voice_note),
            "check --model, on torch": (COMMAND, "check", "--model", self.exported_model, self.voice_note),
        }
        print_header(["one 10 s note", "seconds", "speed-up", "peak, MB", "CPU, s", "CPU time when busy"])
        stock_s = 0.0
        for name, command in commands.items():
            run_command(*command)
            idle = [run_command(*command) for _ in range(START_UP_ROUNDS)]
            with occupy_cores():
                busy_cpu_s = run_command(*command).cpu_seconds
            seconds = statistics.median(measurement.seconds for measurement in idle)
            cpu_s = statistics.median(measurement.cpu_seconds for measurement in idle)
            peak_mb = max(measurement.peak_mb for measurement in idle)
            stock_s = stock_s or seconds
            speed_up = f"{stock_s / seconds:.1f}x"
            print_row(name, f"{seconds:.2f}", speed_up, f"{peak_mb:,.0f}", f"{cpu_s:.2f}", f"{busy_cpu_s / cpu_s:.2f}x")

    def _print_throughput(self, detector_model: str | Path, pipeline_model: Path) -> None:
        jobs: list[list[Any]] = [calls for paths in self.workloads.values() for calls in (paths, [paths])]
        stock_seconds = self.stock_seconds
        detector_seconds = self._time_jobs("detector", detector_model, jobs)
        pipeline_seconds = self._time_jobs("pipeline", pipeline_model, jobs)
        print_header([Path(detector_model).name, "stock, s", "check", "check_many", "pipeline", "pipeline, a list"])
        for index, (name, stock_s) in enumerate(zip(self.workloads, stock_seconds, strict=True)):
            pair = slice(2 * index, 2 * index + 2)
            speed_ups = (f"{stock_s / seconds:.1f}x" for seconds in detector_seconds[pair] + pipeline_seconds[pair])
            print_row(name, f"{stock_s:.1f}", *speed_ups)

    def _time_jobs(self, kind: str, model: str | Path, jobs: list[list[Any]]) -> list[float]:
        request = {"kind": kind, "model": str(model), "warm_up": self.warm_up_paths, "jobs": jobs}
        (request_path := self.directory / "request.json").write_text(json.dumps(request))
        return json.loads(run_command(sys.executable, "-m", "benchmarks.timed_pipeline", request_path).output)


@contextmanager
def occupy_cores() -> Iterator[None]:
    """Run one busy loop for each core."""
    with ExitStack() as stack:
        for _ in range(os.process_cpu_count() or 1):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        yield


def split_file(path: str) -> list[str]:
    """Write a recording as files of at most `CHUNK_S` seconds, and return their paths."""
    samples, rate_hz = soundfile.read(path)
    chunk_paths = []
    for start in range(0, len(samples), CHUNK_S * rate_hz):
        chunk_paths.append(f"{path}.{start}.wav")
        soundfile.write(chunk_paths[-1], samples[start : start + CHUNK_S * rate_hz], rate_hz)
    return chunk_paths
