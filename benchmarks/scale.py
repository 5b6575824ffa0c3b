"""Time and peak memory of `check` on a very long recording and a very large directory, beside a tenth of each."""

import json
from pathlib import Path

import numpy as np

from benchmarks.harness import COMMAND, JoinedClips, print_header, print_row, run_command

COLUMNS = ("check on", "audio, s", "with speech", "seconds", "peak, MB")
LONG_RECORDING_S = 3600
FILE_COUNT = 50_000
# Most files are short, to keep the run to minutes. One in a hundred has any length up to a chunk, as memory varies
# with length.
SHORT_FILE_COUNT = 500
SHORT_RANGE_S = (0.5, 0.7)
VARIED_FILE_COUNT = 200
VARIED_RANGE_S = (0.5, 12.0)


def measure_long_recording(speech: JoinedClips, directory: Path, scale: float) -> None:
    print_header(COLUMNS)
    for seconds in (LONG_RECORDING_S * scale / 10, LONG_RECORDING_S * scale):
        measure_check(f"{seconds / 60:.1f} minutes", speech.write(directory / f"long-{seconds}.wav", seconds))


def measure_many_files(speech: JoinedClips, directory: Path, scale: float) -> None:
    rng = np.random.default_rng(0)

    def write_clips(name: str, count: int, range_s: tuple[float, float]) -> list[Path]:
        return [speech.write(directory / name / f"{index}.wav", rng.uniform(*range_s)) for index in range(count)]

    short_paths = write_clips("short", SHORT_FILE_COUNT, SHORT_RANGE_S)
    varied_paths = write_clips("varied", VARIED_FILE_COUNT, VARIED_RANGE_S)
    print_header(COLUMNS)
    for file_count in (round(FILE_COUNT * scale / 10), round(FILE_COUNT * scale)):
        (input_directory := directory / f"many-{file_count}").mkdir()
        for index in range(file_count):
            is_varied = index % 100 == 0
            source = (
                varied_paths[index // 100 % VARIED_FILE_COUNT] if is_varied else short_paths[index % SHORT_FILE_COUNT]
            )
            # Each file differs in its last samples, because `--output` scores identical files only once.
            suffix = bytes([index % 256, 0, index // 256, 0])
            (input_directory / f"{index}.wav").write_bytes(source.read_bytes()[: -len(suffix)] + suffix)
        measure_check(f"{file_count:,} files", input_directory)


def measure_check(name: str, path: Path) -> None:
    output_path = path.with_name(f"{path.name}.jsonl")
    measurement = run_command(COMMAND, "check", "--output", output_path, path)
    rows = [json.loads(line) for line in output_path.read_text("utf-8").splitlines()]
    audio_s = sum(row["seconds"] for row in rows)
    scored_count = sum(row["p_clone"] is not None for row in rows)
    print_row(name, f"{audio_s:,.0f}", f"{scored_count:,}", f"{measurement.seconds:.1f}", f"{measurement.peak_mb:,.0f}")
