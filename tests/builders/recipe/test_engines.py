"""The installation of an engine, with the installer's commands recorded instead of run."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from builders.recipe.engines import CHATTERBOX, PIPER
from builders.recipe.lock_file import Lock

UNINSTALLED_PIPER = replace(PIPER, module="not_installed")


@pytest.fixture
def commands(tmp_path, monkeypatch):
    monkeypatch.setenv("DATA_DIR", str(tmp_path))
    commands = []

    def record_command(command, **_):
        commands.append(command)
        if "venv" in command:
            Path(command[-1]).mkdir(parents=True)
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(subprocess, "run", record_command)
    return commands


def test_environment_uses_this_interpreter_and_passes_the_smoke_test(commands):
    CHATTERBOX.install()
    create, install, smoke_test = commands
    assert create[create.index("--python") + 1] == sys.executable
    assert install[-len(CHATTERBOX.requirements) :] == list(CHATTERBOX.requirements)
    assert smoke_test[0] == str(CHATTERBOX.find_python())


def test_environment_of_an_earlier_release_is_replaced_once(commands):
    PIPER.environment_directory.mkdir(parents=True)
    (PIPER.environment_directory / "ready").touch()
    (PIPER.environment_directory / "old package").touch()
    assert UNINSTALLED_PIPER.find_python() is None
    for _ in range(2):
        UNINSTALLED_PIPER.prepare(Lock({PIPER.repo_id: "0" * 40}))
    assert len(commands) == 3
    assert [path.name for path in PIPER.environment_directory.iterdir()] == ["ready"]


@pytest.mark.parametrize(("platform", "python"), [("linux", "bin/python"), ("win32", "Scripts/python.exe")])
def test_interpreter_path_follows_the_platform(commands, monkeypatch, tmp_path, platform, python):
    PIPER.install()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        actual = PIPER.find_python()
    assert actual == tmp_path / "envs" / "piper" / python
