"""The Dockerfile's commands, run without a container engine."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from real_or_clone_app.cli import app
from tests.conftest import CHECKOUT
from tests.support.fake_detector import FakeDetector
from tests.support.web_server import run_server

DOCKERFILE = CHECKOUT / "Dockerfile"
HADOLINT = shutil.which("hadolint", path=Path(sys.executable).parent) or shutil.which("hadolint")


def get_arguments(instruction):
    [arguments] = re.findall(rf"^{instruction} (.*)", DOCKERFILE.read_text().replace("\\\n", " "), re.MULTILINE)
    return arguments


@pytest.mark.skipif(not HADOLINT, reason="needs hadolint")
def test_dockerfile_passes_hadolint():
    completed = subprocess.run([HADOLINT, DOCKERFILE], capture_output=True, text=True)
    assert (completed.returncode, completed.stdout) == (0, "")


def test_image_has_the_projects_python_and_a_non_root_user():
    assert get_arguments("FROM") == f"python:{(CHECKOUT / '.python-version').read_text().strip()}-slim"
    assert int(get_arguments("USER")) > 0


def test_command_serves_the_model_on_the_exposed_port(monkeypatch):
    calls = []
    monkeypatch.setattr("real_or_clone.models.load_detector", lambda model, device: model)
    monkeypatch.setattr("real_or_clone_app.web.serve_page", lambda *args, **kwargs: calls.append(args))
    *_, script = json.loads(get_arguments("CMD"))
    builtin, program, *arguments = shlex.split(script)
    assert (builtin, program) == ("exec", "real-or-clone")  # Without `exec`, SIGTERM would stop at the shell.
    CliRunner().invoke(app, arguments)
    assert calls == [("$MODEL", "0.0.0.0", int(get_arguments("EXPOSE")))]


def test_health_check_succeeds_only_while_the_server_runs(monkeypatch):
    monkeypatch.setenv("REAL_OR_CLONE_API_KEY", "s3cret")
    _, option, program = json.loads(get_arguments("HEALTHCHECK").partition("CMD")[2])
    assert get_arguments("EXPOSE") in program
    with run_server(FakeDetector()) as url:
        command = [sys.executable, option, program.replace(get_arguments("EXPOSE"), url.rpartition(":")[2])]
        assert subprocess.run(command).returncode == 0
    assert subprocess.run(command, capture_output=True).returncode == 1
