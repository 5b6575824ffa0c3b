"""`evaluate` with our own checkpoints, in one process and in several."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from real_or_clone.evaluation.run import evaluate
from tests.support.scored_clips import write_clips
from tests.support.voices import synthesize_speech

BIN = Path(sys.executable).parent


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """The last clip is too short to hold speech."""
    clips = [*(synthesize_speech(index, 2.0) for index in range(6)), synthesize_speech(6)[8000:8100]]
    return write_clips(tmp_path_factory.mktemp("clips"), clips, label=[0, 1] * 3 + [0])


def test_checkpoint_scores_equal_those_of_check_without_heavy_imports(manifest, tiny_checkpoint, tmp_path):
    from real_or_clone.models import load_detector

    run = subprocess.run(
        [BIN / "real-or-clone", "evaluate", manifest, "--model", tiny_checkpoint, "--precision", "fp32"],
        cwd=tmp_path, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}, capture_output=True, text=True,
        check=True,
    )  # fmt: skip
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "pandas" in imported
    assert not imported & {"transformers", "datasets", "accelerate"}
    assert "real called clone %" in run.stdout

    [table] = tmp_path.glob("evaluations/*/clips.csv")
    detector = load_detector(tiny_checkpoint, precision="fp32")
    clips = pd.read_csv(table)
    results = [detector.check(manifest.parent / f"{name}.wav") for name in clips["id"]]
    assert clips["log_odds"].tolist() == pytest.approx([result.log_odds for result in results], abs=1e-5)
    assert clips["verdict"].tolist() == [result.verdict for result in results]
    assert results[-1].verdict == "no_speech"


def test_uncalibrated_checkpoint_has_both_bounds_at_its_threshold(manifest, tiny_encoder, tmp_path):
    from modeling_airealnet import AIRealNetForAudioClassification

    AIRealNetForAudioClassification.from_encoder(str(tiny_encoder)).save_pretrained(tmp_path / "new")
    record, _ = evaluate(manifest, [tmp_path / "new"], tmp_path / "report")
    assert record["models"][0]["verdict_bounds"] == {"real_below": 0.5, "clone_above": 0.5}


def test_two_processes_write_the_same_files_as_one(manifest, tiny_checkpoint, tmp_path):
    evaluate(manifest, [tiny_checkpoint], tmp_path / "one", channels=["g711"])
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    launch = [BIN / "accelerate", "launch", "--multi_gpu", "--num_processes", "2", "--main_process_port", port]
    arguments = [manifest, "--model", tiny_checkpoint, "--channel", "g711", "--output", tmp_path / "two"]
    run = subprocess.run(
        [*launch, "--no_python", BIN / "real-or-clone", "evaluate", *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True, check=False,
    )  # fmt: skip
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("clips scored") == 1
    line_counts = [len(path.read_text().splitlines()) for path in (tmp_path / "two").glob(".scores/*/*.tsv")]
    assert sorted(line_counts) == [3, 3, 3, 4, 4, 4]  # The hashes, the clips as they are, and the channel.
    for name in ("evaluation.json", "clips.csv", "report.html"):
        assert (tmp_path / "two" / name).read_text() == (tmp_path / "one" / name).read_text()

    evaluate(manifest, [tiny_checkpoint], tmp_path / "two", channels=["g711"])
    assert len(list((tmp_path / "two").glob(".scores/*/*.tsv"))) == 6
