import csv
import json

import pytest

from real_or_clone.inbox.results_file import ResultsFile

SETTINGS = {"detector": "fingerprint", "threshold": None}


@pytest.fixture(params=["results.csv", "results.jsonl"])
def table_path(request, tmp_path):
    return tmp_path / request.param


def record_rows(table_path, hashes_by_path, directory="/inbox"):
    rows = [
        (f"{directory}/{path}", {"path": path, "sha256": sha256, "verdict": "real"})
        for path, sha256 in hashes_by_path.items()
    ]
    list(ResultsFile(table_path).record(rows, SETTINGS))


def read_rows(table_path):
    with table_path.open(encoding="utf-8", newline="") as file:
        rows = csv.DictReader(file) if table_path.suffix == ".csv" else map(json.loads, file)
        return [(row["path"], row["sha256"]) for row in rows]


def test_run_resumes_after_truncation_at_any_byte(table_path):
    hashes_by_path = {'Голос "1"\r\n.wav': "a", "声.wav": "b"}
    record_rows(table_path, hashes_by_path)
    content = table_path.read_bytes()
    header_size = content.index(b"\n") + 1 if table_path.suffix == ".csv" else 0
    for size in range(header_size, len(content)):
        table_path.write_bytes(content[:size])
        record_rows(table_path, hashes_by_path)
        assert table_path.read_bytes() == content, size


def test_last_row_without_line_break_is_kept(table_path):
    record_rows(table_path, {"a.wav": "a"})
    table_path.write_bytes(table_path.read_bytes().rstrip())
    record_rows(table_path, {"b.wav": "b"})
    assert read_rows(table_path) == [("a.wav", "a"), ("b.wav", "b")]


def test_same_relative_path_in_another_directory_gets_its_own_row(table_path, tmp_path):
    record_rows(table_path, {"inbox/audio.wav": "january"}, tmp_path / "jan")
    for sha256 in ("february", "february", "edited"):
        record_rows(table_path, {"inbox/audio.wav": sha256}, tmp_path / "feb")
        assert read_rows(table_path) == [("inbox/audio.wav", "january"), ("feb/inbox/audio.wav", sha256)]
    assert str(tmp_path) not in table_path.read_text()


def test_moved_directory_does_not_duplicate_rows(table_path):
    record_rows(table_path, {"a.wav": "a"}, "/before")
    record_rows(table_path, {"a.wav": "a"}, "/after")
    assert read_rows(table_path) == [("a.wav", "a")]


def test_rewrite_keeps_mode_and_symbolic_link(table_path):
    record_rows(table_path, {"a.wav": "a"})
    table_path.chmod(0o600)
    link = table_path.with_stem("link")
    link.symlink_to(table_path.name)
    record_rows(link, {"a.wav": "edited"})
    assert link.is_symlink()
    assert table_path.stat().st_mode & 0o777 == 0o600
    assert read_rows(table_path) == [("a.wav", "edited")]
