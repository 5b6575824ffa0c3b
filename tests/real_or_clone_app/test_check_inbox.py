"""`check` over many files, with a detector that reads each file's score from its samples."""

import csv
import hashlib
import io
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from typer.testing import CliRunner

from airealnet.result import Chunk, Result, Side
from audio_airealnet import AudioError, open_audio
from real_or_clone_app.cli import app
from tests.support.labelled_media import AIGC_TAG, append_riff_chunk
from tests.support.media import encode_with_ffmpeg, encode_with_soundfile, load_example_pcm, make_zip


def encode_percent(percent):
    return encode_with_soundfile(np.full(800, percent, np.int16))


class FakeDetector:
    fingerprint = "first-detector"
    directory = None

    def __init__(self):
        self.scored_count = 0
        self.on_score = lambda: None

    def check_many(self, sources, threshold, **options):
        for source in sources:
            self.on_score()
            self.scored_count += 1
            try:
                stream = open_audio(source)
                p_clone = float(np.clip(round(np.concatenate(list(stream))[0] * 32768) / 100, 0, 1))
            except AudioError as error:
                yield error
                continue
            verdict = "clone" if p_clone > (threshold or 0.5) else "real"
            fields = (
                {"suspect": [Chunk(1, 2, p_clone, 1)], "sides": [Side(1, verdict, p_clone, None)]}
                if p_clone > 0.5
                else {}
            )
            yield Result(verdict, p_clone, p_clone - 0.5, stream.seconds, provenance=stream.provenance, **fields)


@pytest.fixture(autouse=True)
def detector(monkeypatch, tmp_path):
    detector = FakeDetector()
    monkeypatch.setattr("real_or_clone.models.open_model", lambda *_, **__: detector)
    monkeypatch.chdir(tmp_path)
    return detector


def write_files(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


def run_check(*arguments, **options):
    return CliRunner().invoke(app, ["check", *arguments], **options)


def read_table(name):
    with Path(name).open(newline="") as file:
        return list(csv.DictReader(file) if name.endswith(".csv") else map(json.loads, file))


def parse_errors(result):
    return {row["path"]: row.get("error") for row in map(json.loads, result.stdout.splitlines())}


def test_directory_is_listed_by_content_and_skipped_files_are_counted():
    audio = {
        "in/a.ts": encode_with_ffmpeg("mpegts", "aac"),
        "in/b": encode_percent(1),
        "in/c.txt": encode_percent(2),
        "in/d.sln": bytes(999),
    }
    write_files(audio | {"in/code.ts": b"let a = 1;\n" * 50, "in/empty": b"", "in/.old/e.wav": encode_percent(3)})
    write_files({"in/letter.docx": make_zip({"word/document.xml": b"<a/>"})})
    for name, target in {"loop": "loop", "up": "..", "here": "."}.items():
        Path("in", name).symlink_to(target)
    os.mkfifo("in/pipe.wav")
    result = run_check("in", "--json")
    assert (result.exit_code, parse_errors(result)) == (0, dict.fromkeys(audio))
    assert "Left out 7 files that are not audio: " in result.stderr and " and 4 more" in result.stderr
    assert "Left out 1 hidden file or directory: in/.old" in result.stderr


def test_unreadable_recording_is_an_error_and_the_run_continues(monkeypatch):
    write_files(
        {
            "in/cut": encode_with_ffmpeg("ipod", "aac")[:999],
            "in/locked/a.wav": encode_percent(1),
            "in/z.wav": encode_percent(2),
        }
    )
    Path("in/loop.wav").symlink_to("loop.wav")

    def scandir(directory, scandir=os.scandir):
        if Path(directory).name == "locked":
            raise PermissionError(13, "Permission denied")
        return scandir(directory)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        result = run_check("in", "--json")
    cut, locked, loop, readable = parse_errors(result).values()
    assert "truncated" in cut and "permission denied" in locked and "symbolic links" in loop
    assert (readable, result.exit_code) == (None, 1)


@pytest.mark.parametrize("flags", [[], ["--output", "all.csv"]])
def test_archive_members_are_checked_in_place(flags):
    members = {
        "_chat.txt": b"hello\n" * 99,
        "PTT-1.opus": encode_percent(1),
        "m/2": encode_percent(2),
        "c.sln16": load_example_pcm().tobytes(),
    }
    write_files({"in/chat.zip": make_zip(members | {"old.zip": make_zip({})}), "in/cut.zip": make_zip(members)[:-40]})
    write_files({"photos.bin": make_zip({"a.txt": b"no sound"})})
    result = run_check("in", "photos.bin", "--json", *flags)
    errors = parse_errors(result)
    assert "inside an archive" in errors.pop("in/chat.zip/old.zip") and "truncated" in errors.pop("in/cut.zip")
    assert errors.pop("photos.bin") == "the archive holds no audio files"
    assert errors == dict.fromkeys(["in/chat.zip/PTT-1.opus", "in/chat.zip/c.sln16", "in/chat.zip/m/2"])
    assert "Left out 2 files that are not audio: in/chat.zip/_chat.txt" in result.stderr


def test_table_has_one_row_per_file_and_summary_ranks_suspects():
    labeled_note = append_riff_chunk(encode_percent(60), b"AIGC", AIGC_TAG.replace("某公司", "=1+1").encode())
    files = {
        "=cmd(),\r\n.wav": labeled_note,
        "b\udcff.wav": encode_percent(10),
        "c.wav": encode_percent(90),
        "d.wav": b"text",
    }
    write_files(files)
    for _ in range(2):
        result = run_check(*files, "missing.wav", "--output", "all.csv")
        rows = read_table("all.csv")
        first, second, _, text, missing = rows
    assert [row["sha256"] for row in rows] == [*(hashlib.sha256(content).hexdigest() for content in files.values()), ""]
    assert first == first | {"path": "'=cmd(),\r\n.wav", "verdict": "clone", "p_clone": "0.6", "error": ""}
    assert first == first | {
        "suspect": "0:01.0-0:02.0 (right)",
        "sides": "right channel: clone",
        "declared_by": "'=1+1",
    }
    assert second["path"] == "b\\udcff.wav" and "not audio" in text["error"] and "no such file" in missing["error"]
    counts, _, *suspects = result.stdout.splitlines()
    assert (counts, result.exit_code) == ("Checked 5 files: 2 clone, 1 real, 2 error.", 1)
    assert [line.split()[0] for line in suspects] == ["c.wav:", "=cmd(),\\r\\n.wav:"]


@pytest.mark.parametrize("output", ["in/all.csv", "in/all.jsonl"])
def test_interrupted_run_resumes_and_scores_only_new_content(output, detector):
    write_files({f"in/{index}.wav": encode_percent(10 * index) for index in range(8)})
    run_check("in", "--output", uninterrupted_output := output.removeprefix("in/"))
    rows_at_interrupt = []

    def interrupt_sixth_file():
        if detector.scored_count == 5:
            rows_at_interrupt.extend(read_table(output))
            raise KeyboardInterrupt

    detector.scored_count = 0
    detector.on_score = interrupt_sixth_file
    run_check("in", "--output", output)
    assert rows_at_interrupt == read_table(uninterrupted_output)[:5]
    os.truncate(output, Path(output).stat().st_size - 9)
    detector.scored_count = 0
    detector.on_score = lambda: None
    result = run_check("in", "--output", output)
    assert (detector.scored_count, Path(output).read_bytes()) == (3, Path(uninterrupted_output).read_bytes())
    assert "Left out" not in result.stderr

    write_files(
        {
            "in/0.wav": encode_percent(99),
            "in/copy.wav": encode_percent(99),
            "in/chat.zip": make_zip({"forwarded": encode_percent(30)}),
        }
    )
    run_check("in", "--output", output)
    assert detector.scored_count == 4
    assert [float(row["p_clone"]) for row in read_table(output)] == [
        0.99,
        *(index / 10 for index in range(1, 8)),
        0.3,
        0.99,
    ]


def test_cache_depends_on_threshold_detector_and_headerless_suffix(detector):
    write_files({"a.wav": encode_percent(60), "b.ulaw": bytes(999), "b.alaw": bytes(999)})
    run_check("a.wav", "--output", "all.csv")
    run_check("a.wav", "--output", "all.csv", "--threshold", "0.7")
    assert [(row["verdict"], row["threshold"]) for row in read_table("all.csv")] == [("real", "0.7")]
    detector.fingerprint = "second"
    run_check("a.wav", "b.ulaw", "b.alaw", "--output", "all.csv")
    assert detector.scored_count == 5


@pytest.mark.parametrize("output", ["all.csv", "all.jsonl"])
def test_rows_of_deleted_files_are_kept(output):
    write_files({"monday.wav": encode_percent(1), "tuesday.wav": encode_percent(2)})
    run_check("monday.wav", "typo.wav", "--output", output)
    Path("monday.wav").unlink()
    assert "with 1 more from earlier runs" in run_check("tuesday.wav", "--output", output).stderr
    assert [row["path"] for row in read_table(output)] == ["monday.wav", "tuesday.wav"]


def test_error_does_not_replace_earlier_verdict():
    write_files({"a.wav": encode_percent(90), "b.wav": encode_percent(10)})
    run_check("a.wav", "--output", "results.csv")
    Path("a.wav").unlink()
    for name in ("a.wav", "b.wav"):
        run_check(name, "--output", "results.csv")
    assert hashlib.sha256(encode_percent(90)).hexdigest() in Path("results.csv").read_text()


def test_unrelated_file_is_never_overwritten(detector):
    write_files({"a.wav": encode_percent(1)})
    run_check("a.wav", "--output", "results.csv")
    table_bytes = Path("results.csv").read_bytes()
    other_files = {
        "manifest.csv": b"path,label\r\na.wav,real\r\n",
        "results.csv": table_bytes.replace(b"\r\n", b",notes\r\n"),
        "comment.csv": table_bytes[:-2] + b",called him back\r\n",
        "last-line.csv": table_bytes + b"called him back\r\n",
        "latin.csv": b"\xe9",
        "rows.jsonl": b'{"path": "a.wav"}\n',
        "one.jsonl": b'{"path": "a.wav"}',
    }
    write_files(other_files)
    for name, content in other_files.items():
        assert isinstance(run_check("a.wav", "--output", name).exception, FileExistsError), name
        assert Path(name).read_bytes() == content
    assert ".csv or .jsonl" in str(run_check("a.wav", "--output", "a.wav").exception)
    assert detector.scored_count == 1


def test_concurrent_run_is_rejected():
    write_files({"a.wav": encode_percent(1)})
    with FileLock(".all.csv.journal/lock"):
        assert "another run is writing" in str(run_check("a.wav", "--output", "all.csv").exception)


def test_open_file_count_is_bounded(detector):
    write_files(
        {f"in/{index}.zip": make_zip({"a.wav": encode_percent(index)}) for index in range(150)}
        | {f"in/{index}.wav": encode_percent(-index) for index in range(150)}
    )
    counts = []
    detector.on_score = lambda: counts.append(len(list(Path("/dev/fd").iterdir())))
    detector.on_score()
    assert run_check("in", "--output", "all.csv").exit_code == 0
    assert len(read_table("all.csv")) == 300 and max(counts) < counts[0] + 60


def test_path_list_is_read_from_file_or_pipe():
    write_files({"a.wav": encode_percent(1), "in/b c.wav": encode_percent(2), "list.txt": b"in\n"})
    assert list(parse_errors(run_check("a.wav", "--list", "list.txt", "--json"))) == ["a.wav", "in/b c.wav"]
    assert list(parse_errors(run_check("--list", "-", "--json", input="in/b c.wav\n"))) == ["in/b c.wav"]
    assert "names no files" in str(run_check("--list", "-", input="\n").exception)


def test_case_reports_are_named_by_hash_and_overwrite_only_themselves():
    write_files({"a.wav": encode_percent(90), "chat.zip": make_zip({"../a.wav": encode_percent(10)})})
    for _ in range(2):
        assert run_check("a.wav", "--report", "case.html", "--threshold", "0.75").exit_code == 0
    report = Path("case.html").read_text()
    assert hashlib.sha256(encode_percent(90)).hexdigest() in report and "threshold 0.75" in report
    assert isinstance(run_check("chat.zip", "--report", "case.html").exception, FileExistsError)
    assert Path("case.html").read_text() == report
    Path("case.html").write_text(older := re.sub(r"\d{4}(-\d\d-\d\d \d\d:\d\d UTC)", r"2001\1", report))
    run_check("a.wav", "--report", "case.html", "--threshold", "0.75")
    assert Path("case.html").read_text() == older != report
    run_check("a.wav", "chat.zip", "missing.wav", "--report", "cases")
    assert len(parse_errors(run_check(".", "--report", ".", "--json"))) == 2
    names = {f"a.wav-{hashlib.sha256(encode_percent(score)).hexdigest()[:12]}.html" for score in (10, 90)}
    assert {path.name for path in Path("cases").iterdir()} == names


@pytest.mark.parametrize("path", ["Smith, J (case 12)/a.wav", "https://Smith:key@example.org/a.wav?token=Smith"])
def test_case_report_shows_only_the_file_name(path, monkeypatch):
    monkeypatch.setattr("real_or_clone.inbox.listing.open_file", lambda *_, **__: io.BytesIO(encode_percent(90)))
    assert run_check(path, "--report", "cases").exit_code == 0
    [report_path] = Path("cases").iterdir()
    assert report_path.name.startswith("a.wav-")
    assert "Smith" not in report_path.read_text()
