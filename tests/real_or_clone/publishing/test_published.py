"""Pushed repositories work for another user: from an empty cache, in a separate process."""

import json
import os
import re
import subprocess
import sys
import sysconfig

import httpx2
import pytest
from huggingface_hub import DatasetCard, SpaceCard
from typer.testing import CliRunner
from uv import find_uv_bin

from audio_airealnet import AUDIO_SUFFIXES
from push_to_hub import main
from real_or_clone.models import load_detector
from real_or_clone.publishing.validation import EXAMPLE
from real_or_clone_app.cli import app
from tests.conftest import CHECKOUT
from tests.support.fake_sources import add_sources
from tests.support.writable_hub import FIRST_FILES, WritableHub, read_directory_files

# Without `site`, Python never reads the .pth file that points at our checkout.
WITHOUT_SITE = [sys.executable, "-S"]
LIBRARIES = {"PYTHONPATH": sysconfig.get_path("purelib")}
PIPELINE = """
import importlib.util, json, sys
from transformers import pipeline
specs = map(importlib.util.find_spec, ["real_or_clone", "airealnet", "audio_airealnet"])
assert not any(spec and spec.origin for spec in specs)  # An editable install leaves a directory of data files.
detector = pipeline("audio-classification", model="user/name", trust_remote_code=True)
print(json.dumps(detector(sys.argv[1])))
"""
LOAD_DATASET = """
import json, datasets, fsspec, soundfile
data = datasets.load_dataset("user/name", "tiny")
row = data["test"].cast_column("audio", datasets.Audio(decode=False))[0]
with fsspec.open(row["audio"]["path"]) as file:
    duration_s = soundfile.info(file).duration
print(json.dumps([data.num_rows, data["test"].unique("label"), row["seconds"], duration_s]))
"""


@pytest.fixture(scope="module")
def p_clone(tiny_checkpoint):
    return load_detector(tiny_checkpoint).check(CHECKOUT / EXAMPLE).p_clone


def run_and_parse_json(command, cwd, env):
    return json.loads(subprocess.check_output(command, cwd=cwd, env=env).splitlines()[-1])


def test_pushed_model_runs_in_the_pipeline_and_in_check(tiny_checkpoint, p_clone, tmp_path, monkeypatch):
    with WritableHub() as hub:
        script = [sys.executable, CHECKOUT / "push_to_hub.py", "model", "user/name", "--model", tiny_checkpoint]
        subprocess.run(script, cwd=tmp_path, env=hub.env(tmp_path / "publisher"), check=True)
        reader = hub.env(tmp_path / "reader") | LIBRARIES
        labels = run_and_parse_json([*WITHOUT_SITE, "-c", PIPELINE, CHECKOUT / EXAMPLE], tmp_path, reader)
        hub.use(monkeypatch, tmp_path / "checker")
        result = CliRunner().invoke(app, ["check", str(CHECKOUT / EXAMPLE), "--model", "user/name", "--json"])
    scores = {label["label"]: label["score"] for label in labels}
    assert scores == pytest.approx({"AIVoice": p_clone, "HumanVoice": 1 - p_clone}, abs=1e-4)
    assert json.loads(result.stdout)["p_clone"] == pytest.approx(p_clone, abs=1e-4)


def test_pushed_dataset_has_no_audio_and_loads_with_it(tmp_path, monkeypatch):
    with WritableHub() as hub:
        add_sources(hub)
        hub.use(monkeypatch, tmp_path / "publisher")
        monkeypatch.setenv("DATA_DIR", str(tmp_path / "publisher's data"))
        main(["dataset", "user/name"])
        main(["dataset", "user/name", "--config", "tiny", "--dry-run", str(tmp_path / "dry")])
        reader = hub.env(tmp_path / "reader") | {"DATA_DIR": str(tmp_path / "reader's data")}
        rows, labels, seconds, duration_s = run_and_parse_json([sys.executable, "-c", LOAD_DATASET], tmp_path, reader)
    repo = hub.repos["dataset", "user/name"]
    files = read_directory_files(tmp_path / "dry")
    assert repo.private
    assert list(repo.commits.values()) == [FIRST_FILES, FIRST_FILES | files]
    assert files.keys() == {"README.md", "tiny/recipe.lock.json", "tiny/train.parquet", "tiny/test.parquet"}
    card = DatasetCard(files["README.md"].decode())
    assert card.text.index("Install the `real-or-clone` package") < card.text.index('load_dataset("user/name"')
    assert rows.keys() == {"train", "test"}
    assert sorted(labels) == [0, 1]
    assert duration_s == pytest.approx(seconds, abs=0.01)


def install_package(source, target):
    """Install without dependencies, and return an environment that has only `target` and the libraries."""
    command = [find_uv_bin(), "pip", "install", "--python", sys.executable, "--no-deps", "--target", target, source]
    subprocess.run(command, check=True)
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(target), *LIBRARIES.values()])}


def test_space_pushed_from_a_wheel_installs_and_serves_its_model(tiny_checkpoint, p_clone, tmp_path):
    space = tmp_path / "space"
    push = [*WITHOUT_SITE, tmp_path / "full/bin/real-or-clone", "push", "space", "user/name"]
    env = install_package(CHECKOUT, tmp_path / "full")
    subprocess.run([*push, "--model", tiny_checkpoint, "--dry-run", space], cwd=tmp_path, env=env, check=True)

    files = read_directory_files(space)
    assert [name for name in files if name.endswith(tuple(AUDIO_SUFFIXES))] == [EXAMPLE]
    assert not [name for name in files if "space_files" in name or name.endswith(".safetensors")]
    assert files["LICENSE"] == (CHECKOUT / "LICENSE").read_bytes()
    dockerfile = (CHECKOUT / "Dockerfile").read_text()
    assert files["Dockerfile"].decode() == dockerfile.replace("MODEL=default", "MODEL=model") != dockerfile
    card = SpaceCard.load(space / "README.md").data
    assert card.sdk == "docker" and f"EXPOSE {card.app_port}" in dockerfile

    env = install_package(space / "lite", tmp_path / "lite") | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    command = [*WITHOUT_SITE, tmp_path / "lite/bin/real-or-clone", "serve", "--model", "model", "--port", "0"]
    with subprocess.Popen(command, cwd=space, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", server.stdout.readline())[0]
            with httpx2.Client(base_url=url, timeout=120, trust_env=False) as client:
                assert "Real or Clone" in client.get("/").text
                response = client.post("/api/check", files={"file": client.get("/example.opus").content})
        finally:
            server.kill()
    assert response.json()["p_clone"] == pytest.approx(p_clone, abs=1e-3)
