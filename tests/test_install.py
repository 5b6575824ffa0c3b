"""Both distributions as users get them: a wheel in a new environment, outside the checkout."""

import json
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from uv import find_uv_bin

from airealnet.vad import VAD_FILE, locate_vad_files
from real_or_clone import EXAMPLE_PATH
from tests.conftest import CHECKOUT
from tests.support.fake_hub import FakeHub
from tests.support.fake_sources import add_corpora
from tests.support.tiny import TINY_FLAGS

UV = find_uv_bin()
LOCK = CHECKOUT / "requirements.lock"
PLATFORMS = ("x86_64-manylinux_2_28", "aarch64-manylinux_2_28", "x86_64-pc-windows-msvc", "aarch64-apple-darwin")
MAX_LITE_BYTES = 400e6
OFFLINE = {"HF_HUB_OFFLINE": "1"}
README_SNIPPET = """
import json
import real_or_clone, real_or_clone_data
from datasets import load_dataset
from transformers import pipeline

data = load_dataset(real_or_clone_data.PATH, "runC-no-clones")
detector = pipeline("audio-classification", model="model", trust_remote_code=True)
print(json.dumps([len(data["train"]), detector(real_or_clone.EXAMPLE_PATH)]))
"""
SERVE_SCRIPT = """
import real_or_clone
from starlette.testclient import TestClient
from real_or_clone_app.web import build_app

with TestClient(build_app(real_or_clone.load_detector())) as client, open(real_or_clone.EXAMPLE_PATH, "rb") as file:
    client.get("/").raise_for_status()
    print(client.post("/api/report", files={"file": file}).raise_for_status().text)
"""


def read_project(directory):
    return tomllib.loads((directory / "pyproject.toml").read_text())["project"]


@pytest.fixture
def run(tmp_path):
    def run_command(*command, env=None, exit_code=0):
        # Without bytecode, each process would compile torch again.
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPATH": ""} | (env or {})
        process = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert process.returncode == exit_code, process.stderr
        return process.stderr if exit_code else process.stdout

    return run_command


@pytest.mark.parametrize("platform", PLATFORMS)
def test_locked_dependencies_have_wheels_for_platform(platform, run):
    options = ["--python-version", "3.14", "--python-platform", platform, "--only-binary", ":all:", "--extra", "dev"]
    pins = run(
        UV, "pip", "compile", CHECKOUT / "pyproject.toml", "--constraints", LOCK, "--no-annotate", *options,
        env={"MACOSX_DEPLOYMENT_TARGET": "14.0"},
    )  # fmt: skip
    pin_pattern = re.compile(r"^[\w.-]+==\S+", re.MULTILINE)
    assert {"torch", "onnxruntime", "av"} <= {pin.partition("==")[0] for pin in pin_pattern.findall(pins)}
    assert set(pin_pattern.findall(pins)) <= set(pin_pattern.findall(LOCK.read_text())), "run `make lock`"


def test_lock_has_only_pinned_versions():
    for line in LOCK.read_text().splitlines():
        requirement = Requirement(line)
        assert requirement.url is None and str(requirement.specifier).startswith("==")


def test_lite_metadata_is_subset_of_full_metadata():
    full, lite = (read_project(directory) for directory in (CHECKOUT, CHECKOUT / "lite"))
    assert all(lite[key] == full[key] for key in ("version", "requires-python", "license", "scripts"))
    assert full["requires-python"] == f">={(CHECKOUT / '.python-version').read_text().strip()}"
    assert set(lite["dependencies"]) < set(full["dependencies"])
    assert lite["optional-dependencies"]["web"] == full["optional-dependencies"]["web"]
    assert (CHECKOUT / "lite" / "LICENSE").read_bytes() == (CHECKOUT / "LICENSE").read_bytes()


def test_packaged_vad_model_is_that_of_silero():
    [original] = [file for file in metadata.files("silero-vad") if file.name == VAD_FILE]
    assert locate_vad_files()[VAD_FILE].read_bytes() == original.read_binary()


def test_lite_checks_and_serves_without_torch(default_detector, run, tmp_path):
    command = tmp_path / "env" / "bin" / "real-or-clone"
    run(UV, "build", "--out-dir", "dist", CHECKOUT / "lite")
    [wheel] = (tmp_path / "dist").glob("*.whl")
    run(UV, "venv", "--python", sys.executable, "env")
    run(UV, "pip", "install", "--python", "env", "--constraints", LOCK, f"{wheel}[web]")
    files = [path for path in (tmp_path / "env" / "lib").rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < MAX_LITE_BYTES
    packages = {path.name for path in (tmp_path / "env" / "lib").glob("*/site-packages/*")}
    assert "onnxruntime" in packages and packages.isdisjoint({"torch", "transformers", "pandas", "scipy"})

    run(command, "check", "--output", "results.jsonl", "--report", "report.html", EXAMPLE_PATH, env=OFFLINE)
    result = json.loads((tmp_path / "results.jsonl").read_text())
    expected = default_detector.check(EXAMPLE_PATH).to_dict()
    assert result.keys() >= expected.keys()
    assert result["log_odds"] == pytest.approx(expected["log_odds"], abs=0.4)
    assert result["detector"] in run(command.with_name("python"), "-c", SERVE_SCRIPT, env=OFFLINE)
    for arguments in (["evaluate", "data"], ["train", "--help"], ["check", "--precision", "fp32", EXAMPLE_PATH]):
        assert re.fullmatch(r"error: .*full.* install.*\n", run(command, *arguments, exit_code=1))


def test_check_build_train_and_readme_snippet_work_from_wheel(default_detector, tiny_encoder, run, tmp_path):
    command = tmp_path / "env" / "bin" / "real-or-clone"
    run(UV, "build", "--wheel", "--out-dir", "dist", CHECKOUT)
    [wheel] = (tmp_path / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        [license_name] = [name for name in names if name.endswith("licenses/real_or_clone/default_detector/LICENSE")]
        assert b"non-commercial" in archive.read(license_name)
    assert not [name for name in names if name.startswith(("tests/", "benchmarks/", "runs/"))]
    run(UV, "venv", "--python", sys.executable, "env")
    run(UV, "pip", "install", "--python", "env", "--constraints", LOCK, wheel)

    result = json.loads(run(command, "check", "--json", EXAMPLE_PATH, env=OFFLINE))
    assert result["log_odds"] == pytest.approx(default_detector.check(EXAMPLE_PATH).log_odds, abs=0.2)

    with FakeHub() as hub:
        add_corpora(hub)
        env = hub.env(tmp_path / "hf") | {
            "DATA_DIR": str(tmp_path / "data"),
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPATH": "",
        }
        run(command, "build", "runC-no-clones", env=env)
        flags = ["--data", "runC-no-clones", "--output", "model", "--encoder", tiny_encoder, *TINY_FLAGS]
        run(command, "train", *flags, env=env)
        row_count, labels = json.loads(run(command.with_name("python"), "-c", README_SNIPPET, env=env))
    assert row_count > 0
    assert {label["label"] for label in labels} == {"AIVoice", "HumanVoice"}
    assert json.loads(run(command, "check", "--json", "--model", "model", EXAMPLE_PATH))["p_clone"] is not None
