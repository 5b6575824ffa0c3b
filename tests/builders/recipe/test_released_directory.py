"""A data directory as each release built it, and the rows that it gave for runC.

The clips repeat a moment of our own speech, so that they pack into a few kB. One clone's voice note would not,
and is left out of v1, as by a build that was interrupted.
"""

import json
import shutil
import tarfile

import av
import numpy as np
import pandas as pd
import pytest
import soundfile
from huggingface_hub import constants

from builders.recipe import build
from builders.recipe.lock_file import LOCK_NAME, Lock
from builders.rows import load_rows
from tests.conftest import CHECKOUT
from tests.support.fake_sources import compute_digests


@pytest.fixture(params=["v1", "0.2.0"])
def release_directory(request):
    return CHECKOUT / "tests" / "released" / request.param


@pytest.fixture
def data_directory(release_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("DATA_DIR", str(tmp_path / "data"))
    with tarfile.open(release_directory / "data_folder.tar.xz") as archive:
        archive.extractall(tmp_path / "data", filter="data")
    return tmp_path / "data"


def test_released_directory_gives_the_same_rows_offline_and_no_file_changes(data_directory, release_directory):
    before = compute_digests(data_directory)
    rows = load_rows("runC")
    expected = pd.read_csv(release_directory / "data_folder_rows.csv", dtype={"speaker": str}, keep_default_na=False)
    assert rows.to_dict("list") == expected.assign(path=f"{data_directory}/" + expected["path"]).to_dict("list")
    assert len(load_rows("runC-no-clones")) == (rows["source"] != "clones").sum()
    added = load_rows("runC", for_training=True)[len(rows) :]
    assert added[["source", "label", "split"]].to_numpy().tolist() == [["watermarked", 0, "train"]] * 2
    assert before.items() <= compute_digests(data_directory).items()


def test_rebuilt_voice_notes_match_the_released_ones(data_directory, caplog):
    expected = {path: soundfile.read(path)[0] for path in data_directory.glob("vn/*.wav")}
    shutil.rmtree(data_directory / "vn")
    assert set(load_rows("runC")["condition"]) == {"clean", "opus"}
    for path, samples in expected.items():
        # The Opus encoder may round differently on another processor. A misaligned decoder falls far below this.
        assert np.corrcoef(soundfile.read(path)[0], samples)[0, 1] > 0.98
    assert f"was written with version 0.2.0 or earlier, on av 18 (now {av.__version__})" in caplog.text


def test_lock_names_the_library_versions_that_changed(tmp_path):
    assert Lock().describe_library_changes() == ""
    Lock(libraries=Lock().libraries | {"av": "18.1.1"}).save(tmp_path)
    build.adopt_lock(tmp_path / "new", tmp_path / LOCK_NAME)
    explanation = Lock.from_directory(tmp_path / "new").describe_library_changes()
    assert f"was written with av 18.1.1 (now {av.__version__})." in explanation


def test_released_lock_file_pins_a_new_directory(data_directory, tmp_path):
    build.adopt_lock(tmp_path / "new", data_directory / LOCK_NAME)
    assert (tmp_path / "new" / LOCK_NAME).read_bytes() == (data_directory / LOCK_NAME).read_bytes()
    pins = json.loads((tmp_path / "new" / LOCK_NAME).read_text())
    assert (len(pins["revisions"]), len(pins["files"]["mueller91/MLAAD"])) == (4, 2)
