"""Files that each release wrote still open whole, and new files keep every key that the released ones have.

`released/v1` is from 0.1.0. Checkpoints and data directories have test modules of their own.
"""

import csv
import json
import shutil
import tarfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

from real_or_clone import EXAMPLE_PATH, check_files, evaluate
from real_or_clone.records import CALIBRATION_FILE, EVALUATION_FILE, TRAINING_FILE, read_record
from real_or_clone_app.cli import app
from tests.conftest import CHECKOUT

RELEASED = CHECKOUT / "tests" / "released"
RELEASES = ["v1", "0.2.0"]


@pytest.fixture(scope="module")
def released_checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released") / "checkpoint"
    with tarfile.open(RELEASED / "0.2.0" / "checkpoint.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


def collect_keys(value, depth, prefix=""):
    """Return the dotted paths of the keys in JSON data, down to `depth` levels of objects."""
    if isinstance(value, list):
        return {key for item in value for key in collect_keys(item, depth, prefix)}
    if not isinstance(value, dict) or not depth:
        return set()
    return {
        path
        for key, item in value.items()
        for path in (prefix + key, *collect_keys(item, depth - 1, f"{prefix}{key}."))
    }


def read_table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("track", ["track1", "track2"])
def test_score_files_give_the_released_metrics(release, track):
    paths = [str(RELEASED / release / f"{track}_{name}.tsv") for name in ("scores", "keys")]
    actual = json.loads(CliRunner().invoke(app, ["metrics", *paths, "--json"]).stdout)
    for key, expected in read_record(RELEASED / release / f"{track}_metrics.json").items():
        assert actual[key] == pytest.approx(expected), key


@pytest.mark.parametrize("name", ["results.csv", "results.jsonl"])
def test_results_table_keeps_its_rows_and_keys(name, released_checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copyfile(EXAMPLE_PATH, "example.opus")
    table_path = Path(shutil.copyfile(RELEASED / "0.2.0" / name, name))
    released_example, released_copy, _ = read_table(table_path)
    check_files("example.opus", output=table_path, model=released_checkpoint, precision="fp32")
    kept_copy, new_example = read_table(table_path)
    assert kept_copy.items() >= released_copy.items()
    assert collect_keys(new_example, 2) >= collect_keys(released_example, 2)
    assert all(new_example[key] == released_example[key] for key in ("path", "verdict", "sha256", "detector"))


def test_new_evaluation_has_the_released_keys(released_checkpoint, speech_rows, tmp_path):
    speech_rows.groupby("label").tail(6).assign(split="test").to_csv(tmp_path / "test.csv", index=False)
    record, _ = evaluate([tmp_path / "test.csv"], [released_checkpoint], tmp_path / "out", precision="fp32")
    released_record = read_record(RELEASED / "0.2.0" / EVALUATION_FILE)
    assert collect_keys(released_record, 2) <= collect_keys(record, 2)
    assert released_record["models"][0]["metrics"].keys() <= record["models"][0]["metrics"].keys()


def test_new_checkpoint_has_the_released_keys(released_checkpoint, tiny_checkpoint):
    assert read_record(released_checkpoint / CALIBRATION_FILE)["clips"] == {"real": 10, "clone": 10}
    for name, depth in ((TRAINING_FILE, 2), ("config.json", 1)):
        released, new = (json.loads((path / name).read_text()) for path in (released_checkpoint, tiny_checkpoint))
        assert collect_keys(released, depth) <= collect_keys(new, depth)
