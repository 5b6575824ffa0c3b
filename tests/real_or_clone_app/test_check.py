import json
import os
import shutil
import socket
import subprocess
import sys
from importlib.metadata import version
from unittest.mock import Mock

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from audio_airealnet import LiveAudio, load_audio
from builders.rows import load_rows
from real_or_clone.checkpoint import UnsupportedCheckpointError
from real_or_clone.models import compute_fingerprints, load_detector
from real_or_clone_app.cli import app
from tests.support.media import EXAMPLE, encode_with_soundfile
from tests.support.tiny import ENCODER_VARIANTS, LAYERS, write_small_manifest
from tests.support.voices import synthesize_speech

COMMAND = [sys.executable, "-c", "from real_or_clone_app.cli import main; main()"]


@pytest.fixture(scope="module")
def clip_path(tmp_path_factory):
    soundfile.write(path := tmp_path_factory.mktemp("clip") / "clip.wav", synthesize_speech(0, 6), 16_000)
    return path


@pytest.fixture(scope="module")
def long_path(tmp_path_factory):
    soundfile.write(path := tmp_path_factory.mktemp("long") / "long.flac", synthesize_speech(1, 30), 16_000)
    return path


@pytest.fixture
def run_command(tiny_checkpoint):
    def run_command(command, *arguments):
        return CliRunner().invoke(app, [command, "--model", str(tiny_checkpoint), *map(str, arguments)])

    return run_command


def parse_rows(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_json_lines_keep_input_order_and_include_errors(run_command, clip_path, long_path, tmp_path):
    for name in ("notes/inner", "empty"):
        (tmp_path / name).mkdir(parents=True)
    shutil.copyfile(clip_path, tmp_path / "notes" / "b.WAV")
    soundfile.write(tmp_path / "notes" / "inner" / "quiet.wav", np.zeros(16_000), 16_000)
    (tmp_path / "notes" / "a.mp3").write_text("not audio")
    (tmp_path / "notes" / "list.txt").write_text("not a recording")
    result = run_command("check", "--json", long_path, tmp_path / "notes", tmp_path / "empty", "missing.wav", clip_path)
    lines = parse_rows(result)
    long, text, copy, quiet, empty, missing, clip = lines
    assert result.exit_code == 1
    assert [line["path"].rsplit("/")[-1] for line in lines[1:4]] == ["a.mp3", "b.WAV", "quiet.wav"]
    assert set(text) == set(empty) == set(missing) == {"path", "error"}
    assert "no audio files" in empty["error"] and "no such file" in missing["error"]
    assert {**copy, "path": ""} == {**clip, "path": ""}
    assert (quiet["verdict"], quiet["p_clone"], quiet["chunks"], quiet["seconds"]) == ("no_speech", None, [], 1)
    assert [set(chunk) for chunk in long["chunks"]] == [{"start_s", "end_s", "p_clone"}] * 3
    assert len(long["timeline"]) > len(long["chunks"])
    assert "Left out 1 file that is not audio" in result.stderr


def test_unlistable_directory_is_an_error_and_the_run_continues(run_command, clip_path, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "real_or_clone.utils.directories.os.scandir", Mock(side_effect=PermissionError("permission denied"))
    )
    directory, clip = parse_rows(run_command("check", "--json", tmp_path, clip_path))
    assert "permission denied" in directory["error"] and clip["p_clone"] is not None


def test_text_output_has_verdict_probability_and_one_bar_per_chunk(run_command, long_path):
    result = run_command("check", long_path, "--threshold", "0")
    assert result.exit_code == 0
    assert "long.flac: clone, " in result.stdout and "% probability of a clone" in result.stdout
    assert result.stdout.count("[") == 3


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["-", EXAMPLE],
        ["-", "--output", "a.csv"],
        ["--list", "missing.txt"],
        [EXAMPLE, EXAMPLE, "--report", "a.html"],
        [EXAMPLE, "--threshold", "2"],
        [EXAMPLE, "--prior", "1"],
        ["-", "--group-voices"],
        [EXAMPLE, "--aggregate", "median"],
    ],
)
def test_usage_error_exits_with_2(run_command, flags):
    assert run_command("check", *flags).exit_code == 2


def test_truncated_file_is_flagged(run_command, clip_path, tmp_path):
    (tmp_path / "cut.wav").write_bytes(clip_path.read_bytes()[: clip_path.stat().st_size // 2])
    cut, whole = parse_rows(run_command("check", "--json", tmp_path / "cut.wav", clip_path))
    assert cut["truncated"] and not whole["truncated"]
    assert cut["seconds"] == pytest.approx(whole["seconds"] / 2, abs=0.3) and cut["p_clone"] is not None


def test_live_stream_is_answered_before_it_ends_without_transformers(tiny_checkpoint, long_path):
    content = encode_with_soundfile(np.concatenate([load_audio(long_path)[:128_000], np.zeros(80_000, np.float32)]))
    script = "import sys; sys.modules.update(transformers=None, pandas=None); " + COMMAND[-1]
    command = [*COMMAND[:-1], script, "check", "-", "--json", "--model", tiny_checkpoint]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(content[:160_000])
        process.stdin.flush()
        first = json.loads(process.stdout.readline())
        remaining_output, _ = process.communicate(content[160_000:])
    lines = [first, *map(json.loads, remaining_output.splitlines())]
    assert process.returncode == 0
    assert [(line["start_s"], line["end_s"]) for line in lines] == [(0, 4), (4, 8), (8, 12), (12, 13)]
    assert [line["p_clone"] is None for line in lines] == [False, False, True, True]
    assert 4 <= lines[1]["chunks"][0]["start_s"] < 5


def test_listen_reads_no_further_than_one_window(tiny_checkpoint, long_path):
    samples = load_audio(long_path)
    blocks = []

    def iter_microphone_blocks():
        while True:
            blocks.append(samples[len(blocks) * 1600 :][:1600])
            yield blocks[-1]

    detector = load_detector(tiny_checkpoint)
    start_s, result = next(detector.listen(LiveAudio(iter_microphone_blocks(), 16_000), window_s=3))
    assert (start_s, result.p_clone) == (0, detector.check(samples[:48_000]).p_clone)
    assert len(blocks) <= 32


def test_two_processes_write_the_same_table_as_one(run_command, tiny_checkpoint, speech_rows, tmp_path):
    inputs = [*speech_rows.path[:4], "missing.wav"]
    assert run_command("check", *inputs, "--output", tmp_path / "one.csv").exit_code == 1
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    # What `accelerate launch` sets, without the time that it takes to start.
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    command = [*COMMAND, "check", *inputs, "--model", tiny_checkpoint, "--output", tmp_path / "two.csv"]
    first, second = (
        subprocess.Popen(command, env=os.environ | world | {"RANK": rank, "LOCAL_RANK": rank}, stdout=subprocess.PIPE)
        for rank in "01"
    )
    assert [b"Checked 5 files" in process.communicate()[0] for process in (first, second)] == [True, False]
    assert (first.returncode, second.returncode) == (1, 0)
    assert (tmp_path / "two.csv").read_text() == (tmp_path / "one.csv").read_text()
    assert [len(path.read_text().splitlines()) for path in tmp_path.glob(".two.csv.journal/*/*.tsv")] == [2, 2]


def test_external_model_supports_output_and_report(clip_path, tmp_path):
    from transformers import AutoConfig, AutoModelForAudioClassification, Wav2Vec2FeatureExtractor

    config = AutoConfig.for_model(**LAYERS, **ENCODER_VARIANTS["wav2vec2"], id2label={0: "apple", 1: "pear"})
    for part in (AutoModelForAudioClassification.from_config(config), Wav2Vec2FeatureExtractor()):
        part.save_pretrained(tmp_path / "model")
    p_clones = []
    for label in ("apple", "pear"):
        flags = ["--model", tmp_path / "model", "--fake-label", label, "--output", tmp_path / "all.jsonl", "--json"]
        flags += ["--report", tmp_path / f"{label}.html", "--device", "cpu"]
        [row] = parse_rows(CliRunner().invoke(app, list(map(str, ["check", clip_path, *flags]))))
        assert row["sha256"] in (tmp_path / f"{label}.html").read_text()
        p_clones.append(row["p_clone"])
    assert sum(p_clones) == pytest.approx(1) and p_clones[0] != p_clones[1]


def test_version_option_prints_package_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"real-or-clone {version('real-or-clone')}\n"


def test_help_imports_no_numerical_library():
    script = "import sys; sys.modules.update(dict.fromkeys(['torch', 'numpy', 'pandas', 'fastapi'])); " + COMMAND[-1]
    assert "check" in subprocess.run([*COMMAND[:-1], script, "--help"], capture_output=True, text=True).stdout


def test_missing_dependency_names_the_install():
    script = "import sys; sys.modules.update(dict.fromkeys(['torch', 'pandas'])); " + COMMAND[-1]
    process = subprocess.run([*COMMAND[:-1], script, "evaluate", "clips.csv"], capture_output=True, text=True)
    [line] = process.stderr.splitlines()
    assert process.returncode == 1
    assert "`evaluate` needs" in line and "pip install ." in line


def test_checkpoint_code_is_never_run(tiny_checkpoint, tmp_path):
    directory = shutil.copytree(tiny_checkpoint, tmp_path / "model")
    (directory / "modeling_airealnet.py").write_text("raise SystemExit('ran')")
    assert load_detector(directory).fingerprint == load_detector(tiny_checkpoint).fingerprint
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").rename(directory / "kept")
    with pytest.raises(FileNotFoundError, match="safetensors only"):
        load_detector(directory)
    (directory / "model.safetensors").write_bytes((directory / "kept").read_bytes()[:500])
    with pytest.raises(ValueError, match="corrupt"):
        load_detector(directory)
    (directory / "config.json").write_text('{"model_type": "wav2vec2"}')
    with pytest.raises(UnsupportedCheckpointError):
        load_detector(directory)
    with pytest.raises(FileNotFoundError, match="neither a directory nor a readable model"):
        load_detector(tmp_path / "nowhere")


def test_export_keeps_the_model_and_overwrites_nothing(run_command, tiny_checkpoint, tmp_path):
    assert run_command("export", tmp_path / "copy").exit_code == 0
    assert compute_fingerprints(tmp_path / "copy") == compute_fingerprints(tiny_checkpoint)
    assert isinstance(run_command("export", tmp_path / "copy").exception, FileExistsError)


def test_calibrate_meets_requested_error_rates(run_command, speech_rows, tmp_path):
    unseen = speech_rows[~speech_rows.path.isin(load_rows(write_small_manifest(speech_rows, tmp_path)).path)]
    manifest = write_small_manifest(unseen.assign(split="validation"), tmp_path, train=0, validation=20)
    rates = ["--false-alarm-rate", "0.1", "--miss-rate", "0.1"]
    assert run_command("calibrate", manifest, "--output", tmp_path / "calibrated", *rates).exit_code == 0
    detector = load_detector(tmp_path / "calibrated")
    rows = load_rows(manifest)
    results = list(detector.check_many(rows.path))
    real, clone = (
        sorted(result.p_clone for result, label in zip(results, rows.label, strict=True) if label == expected_label)
        for expected_label in (0, 1)
    )
    assert detector.config.clone_above == max(0.5, real[-2])
    assert detector.config.real_below == pytest.approx(min(0.5, clone[1]))
    assert json.loads((tmp_path / "calibrated" / "calibration.json").read_text())["clips"] == {"real": 20, "clone": 20}
    too_few = run_command("calibrate", manifest, "--output", tmp_path / "other", "--false-alarm-rate", "0.01")
    assert "at least 99 real clips" in str(too_few.exception)


def test_calibrate_rejects_test_rows(run_command, speech_rows, tmp_path):
    speech_rows[speech_rows.split == "test"].to_csv(tmp_path / "test.csv", index=False)
    assert "there are 0" in str(
        run_command("calibrate", tmp_path / "test.csv", "--output", tmp_path / "calibrated").exception
    )
