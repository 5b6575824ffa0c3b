import json
import os
import shutil
import socket
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from safetensors.torch import load_file
from transformers import pipeline

from airealnet.network import AIRealNet
from real_or_clone.augmentation import effects, registry
from real_or_clone.models import load_detector
from real_or_clone.training import loop, output, ridge, views
from real_or_clone.training.fitting import TrainingRun
from real_or_clone.training.settings import read_settings
from real_or_clone.utils import files
from tests.conftest import CHECKOUT
from tests.support.tiny import STEP_FLAGS, TINY_FLAGS, write_small_manifest
from tests.support.voices import synthesize_speech
from train_accelerate import main

FINE_TUNE = [*STEP_FLAGS, "--trainable-layers", "1", "--workers", "0"]
LORA = [*STEP_FLAGS, "--lora-rank", "2", "--calibration-folds", "1", "--workers", "0"]


@pytest.fixture
def flags(speech_rows, tiny_encoder, tmp_path):
    return ["--data", str(write_small_manifest(speech_rows, tmp_path)), "--encoder", str(tiny_encoder), *TINY_FLAGS]


def train(flags, output_directory, *extra_flags):
    main([*flags, "--output", str(output_directory), *extra_flags])
    return load_file(output_directory / "model.safetensors")


def read_record(directory):
    return json.loads((directory / "training.json").read_text())


def test_output_is_a_hub_package(tiny_checkpoint):
    names = {path.name for path in tiny_checkpoint.iterdir()}
    assert {"config.json", "model.safetensors", "modeling_airealnet.py", "README.md", "requirements.txt"} <= names
    assert not any(name.startswith(".") or name.endswith((".pt", ".bin", ".pkl")) for name in names)
    config = json.loads((tiny_checkpoint / "config.json").read_text())
    assert config["id2label"] == {"0": "HumanVoice", "1": "AIVoice"}
    assert config["aggregate"] == "fusion" and config["real_below"] <= 0.5 <= config["clone_above"]
    for name in ("config.json", "training.json", "README.md"):
        assert str(tiny_checkpoint.parents[1]) not in (tiny_checkpoint / name).read_text()


def synthesize_noisy_if_odd(index):
    speech = synthesize_speech(100 + index, 2)
    return effects.add_noise(speech, 3, np.random.default_rng(index)) if index % 2 else speech


@pytest.fixture(scope="module")
def noisy_clones(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("noisy")
    for index in range(24):
        (directory := data_directory / ("real", "clone")[index % 2]).mkdir(exist_ok=True)
        soundfile.write(directory / f"{index}.wav", synthesize_noisy_if_odd(index), 16_000)
    (directory / "broken.wav").write_bytes(b"not audio")
    return data_directory


LONGER = ["--steps", "30", "--validate-every", "30", "--learning-rate", "0.01"]
METHODS = {
    "ridge": [],
    "ridge in the card's order": ["--label-order", "card"],
    "gradient": [*STEP_FLAGS, *LONGER],
    "fine-tuned": [*FINE_TUNE, *LONGER],
    "lora": [*LORA, "--calibration-folds", "2"],
}


@pytest.mark.parametrize("method", METHODS)
def test_training_on_directories_learns_the_right_labels(method, noisy_clones, tiny_encoder, tmp_path, caplog):
    train(
        ["--data", str(noisy_clones), "--encoder", str(tiny_encoder), *TINY_FLAGS, *METHODS[method]], tmp_path / "model"
    )
    assert "broken.wav" in caplog.text
    results = load_detector(tmp_path / "model").check_many(map(synthesize_noisy_if_odd, range(24, 28)))
    assert [result.p_clone > 0.5 for result in results] == [False, True, False, True]


def test_only_the_top_layers_are_fine_tuned(flags, tiny_checkpoint, tmp_path):
    frozen = load_file(tiny_checkpoint / "model.safetensors")
    tuned = train(flags, tmp_path / "model", *FINE_TUNE)
    changed_names = {name for name in frozen if ".encoder." in name and not torch.equal(frozen[name], tuned[name])}
    assert changed_names == {name for name in frozen if ".encoder.layers.1." in name}
    assert [entry["step"] for entry in read_record(tmp_path / "model")["history"]] == [3, 6]
    for plot in ("loss.png", "accuracy.png"):
        assert (tmp_path / "model" / plot).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "mode", [STEP_FLAGS, [*FINE_TUNE, "--augment", "--batch-size", "2", "--crop-s", "1"]], ids=["frozen", "fine-tuned"]
)
def test_interrupted_run_resumes_to_the_same_weights(mode, flags, tmp_path, monkeypatch):
    uninterrupted = train(flags, tmp_path / "whole", *mode)
    step = loop.TrainingLoop.run_step
    steps_run = []

    def step_or_stop(self, index, batch):
        steps_run.append(index)
        if steps_run == [0, 1, 2, 3, 4]:
            raise KeyboardInterrupt
        return step(self, index, batch)

    monkeypatch.setattr(loop.TrainingLoop, "run_step", step_or_stop)
    with pytest.raises(KeyboardInterrupt):
        train(flags, tmp_path / "resumed", *mode)
    with pytest.raises(SystemExit, match="other data or settings"):
        train(flags, tmp_path / "resumed", *mode, "--seed", "1")
    if mode is STEP_FLAGS:
        monkeypatch.setattr(AIRealNet, "pool", None)
    torch.testing.assert_close(train(flags, tmp_path / "resumed", *mode), uninterrupted, atol=0, rtol=0)
    assert steps_run[5:] == [3, 4, 5]
    assert read_record(tmp_path / "resumed") == read_record(tmp_path / "whole")


def test_killed_process_resumes_to_the_same_weights(flags, tmp_path):
    flags = [*flags, *STEP_FLAGS, "--steps", "400", "--validate-every", "20"]
    killed = tmp_path / "killed"
    command = [sys.executable, CHECKOUT / "train_accelerate.py", *flags, "--output", killed]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not (killed / ".training" / "state-0.pt").exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert not (killed / "model.safetensors").exists()
    torch.testing.assert_close(train(flags, killed), train(flags, tmp_path / "whole"), atol=0, rtol=0)


@pytest.mark.parametrize("mode", [[], FINE_TUNE, LORA], ids=["ridge", "fine-tuned", "lora"])
def test_two_processes_produce_the_weights_of_one(mode, flags, tiny_checkpoint, tmp_path):
    flags = [*flags, *mode, "--dropout", "0", "--mixed-precision", "no"]
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    script = [CHECKOUT / "train_accelerate.py", *flags, "--output", tmp_path / "two"]
    process = subprocess.run([*launch, "--main_process_port", port, *script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("Wrote ") == 1
    expected = train(flags, tmp_path / "one")
    actual = load_file(tmp_path / "two" / "model.safetensors")
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0.02)
    # A few steps move the encoder by much less than that tolerance, so its update is compared separately.
    pretrained = load_file(tiny_checkpoint / "model.safetensors")
    actual_update, expected_update = (
        torch.cat([(weights[name] - pretrained[name]).flatten() for name in pretrained if ".encoder." in name])
        for weights in (actual, expected)
    )
    assert bool(expected_update.any()) == bool(mode)
    assert (actual_update - expected_update).norm() <= 0.05 * expected_update.norm()
    for actual_entry, expected_entry in zip(
        read_record(tmp_path / "two")["history"], read_record(tmp_path / "one")["history"], strict=True
    ):
        assert actual_entry == pytest.approx(expected_entry, abs=2e-3)


def test_nonempty_output_directory_is_not_modified(flags, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "config.json").write_text("mine")
    with pytest.raises(SystemExit, match="not empty"):
        train(flags, tmp_path / "mine")
    assert [path.read_text() for path in (tmp_path / "mine").iterdir()] == ["mine"]


def test_changed_clip_is_detected_with_the_same_size_and_mtime(speech_rows, tiny_encoder, tmp_path, caplog):
    rows = pd.read_csv(write_small_manifest(speech_rows, tmp_path))
    rows.loc[0, "path"] = str(shutil.copyfile(rows.path[0], tmp_path / "clip.wav"))
    rows.to_csv(tmp_path / "manifest.csv", index=False)
    flags = ["--data", str(tmp_path / "manifest.csv"), "--encoder", str(tiny_encoder), *TINY_FLAGS]
    flags += ["--feature-cache", str(tmp_path / "cache")]
    first = train(flags, tmp_path / "first")
    name = "network.head.mean"
    assert torch.equal(train(flags, tmp_path / "again")[name], first[name])
    train(flags, tmp_path / "first")
    assert "already holds this run" in caplog.text
    rows.assign(licence="CC-BY-NC-4.0").to_csv(tmp_path / "manifest.csv", index=False)
    with pytest.raises(SystemExit, match="not empty"):
        train(flags, tmp_path / "first")
    rows.to_csv(tmp_path / "manifest.csv", index=False)
    before = (tmp_path / "clip.wav").stat()
    soundfile.write(tmp_path / "clip.wav", synthesize_speech(99, rows.seconds[0]), 16_000)
    os.utime(tmp_path / "clip.wav", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (tmp_path / "clip.wav").stat().st_size == before.st_size
    with pytest.raises(SystemExit, match="not empty"):
        train(flags, tmp_path / "first")
    assert not torch.equal(train(flags, tmp_path / "changed")[name], first[name])


def test_changed_augmentation_is_not_served_from_the_cache(flags, tmp_path, monkeypatch):
    flags = [*flags, "--feature-cache", str(tmp_path / "cache")]
    first = train(flags, tmp_path / "first")
    name = "network.head.mean"
    monkeypatch.setattr(views, "normalize_level", lambda speech: np.tanh(30 * speech))
    assert not torch.equal(train(flags, tmp_path / "changed")[name], first[name])


def test_concurrent_run_on_the_same_output_is_rejected(flags, tmp_path, monkeypatch):
    run = TrainingRun.run
    errors = []

    def run_beside_another(*arguments):
        with pytest.raises(SystemExit, match="another run") as error:
            train(flags, tmp_path / "model", "--seed", "1")
        errors.append(error)
        return run(*arguments)

    monkeypatch.setattr(TrainingRun, "run", run_beside_another)
    train(flags, tmp_path / "model")
    assert (len(errors), read_record(tmp_path / "model")["settings"]["seed"]) == (1, 0)


def test_few_clips_give_no_error_rate_and_no_clone_verdict(tiny_checkpoint, speech_rows):
    metrics = read_record(tiny_checkpoint)["validation"]
    assert metrics["clips"] == {"real": 8, "clone": 8}
    assert metrics["eer"] is metrics["false_alarm_rate"] is metrics["miss_rate"] is None
    assert "too few clips" in (tiny_checkpoint / "README.md").read_text()
    new_clips = speech_rows.query("split == 'test'").path
    assert "clone" not in {result.verdict for result in load_detector(tiny_checkpoint).check_many(new_clips)}


@pytest.mark.parametrize("mode", [[], FINE_TUNE, LORA], ids=["ridge", "fine-tuned", "lora"])
def test_adapting_starts_from_a_detector_and_keeps_its_history(mode, tiny_checkpoint, noisy_clones, tmp_path, caplog):
    flags = ["--data", str(noisy_clones), "--init-from", str(tiny_checkpoint), "--no-augment", "--crop-s", "2", *mode]
    flags += ["--view-seed", "1"]
    start = load_file(tiny_checkpoint / "model.safetensors")
    adapted = train(flags, tmp_path / "model")
    assert torch.equal(adapted["network.head.mean"], start["network.head.mean"])
    assert not torch.equal(adapted["network.head.projection.weight"], start["network.head.projection.weight"])
    initial_record = read_record(tiny_checkpoint)
    adapted_record = read_record(tmp_path / "model")
    assert set(initial_record["data"]["clip_sha256"]) < set(adapted_record["data"]["clip_sha256"])
    assert adapted_record["settings"]["pooled_layers"] == [2]
    assert ("WORSE" in caplog.text) == adapted_record["validation"]["is_worse"]
    if not mode:
        assert adapted_record["validation"]["eer"] <= 0.1 and not adapted_record["validation"]["is_worse"]
        assert "12 real and 12 cloned clips" in caplog.text and "started from has" in caplog.text


def test_harmful_adaptation_is_reported(noisy_clones, tiny_encoder, tmp_path, caplog, monkeypatch):
    train(["--data", str(noisy_clones), "--encoder", str(tiny_encoder), *TINY_FLAGS], tmp_path / "good")
    config = json.loads((tmp_path / "good" / "config.json").read_text())
    (tmp_path / "good" / "config.json").write_text(json.dumps(config | {"calibration": None}))
    add = ridge._add_to_margin
    monkeypatch.setattr(
        ridge, "_add_to_margin", lambda head, config, solution, norm: add(head, config, -20 * solution, norm)
    )
    train(["--data", str(noisy_clones), "--init-from", str(tmp_path / "good"), "--no-augment"], tmp_path / "bad")
    assert "WORSE" in caplog.text and "did worse" in (tmp_path / "bad" / "README.md").read_text()


def test_unreadable_class_is_an_error(noisy_clones, tiny_encoder, tmp_path):
    shutil.copytree(noisy_clones / "real", tmp_path / "data" / "real")
    (tmp_path / "data" / "clone").mkdir()
    for index in range(3):
        (tmp_path / "data" / "clone" / f"{index}.wav").write_text(f"not audio {index}")
    with pytest.raises(SystemExit, match="0 clone clips"):
        train(["--data", str(tmp_path / "data"), "--encoder", str(tiny_encoder), *TINY_FLAGS], tmp_path / "model")


def test_architecture_flags_conflict_with_init_from(flags, tiny_checkpoint, tmp_path, capsys):
    with pytest.raises(SystemExit):
        train(flags, tmp_path / "model", "--init-from", str(tiny_checkpoint))
    assert "--encoder can't be changed with --init-from" in capsys.readouterr().err


def test_lora_adds_a_scaled_low_rank_update_to_every_linear_layer(flags, tiny_checkpoint, tmp_path):
    pretrained = load_file(tiny_checkpoint / "model.safetensors")
    flags = [*flags, *LORA, "--calibration-folds", "0", "--lora-learning-rate", "0.01", "--mixed-precision", "no"]
    full = train(flags, tmp_path / "full")
    half = train(flags, tmp_path / "half", "--lora-scale", "0.5", "--augmentations-per-clip", "0")
    assert full.keys() == pretrained.keys()
    updates = {name: full[name] - pretrained[name] for name in full if ".encoder." in name}
    changed_names = {name for name, update in updates.items() if update.any()}
    assert changed_names == {name for name, update in updates.items() if update.ndim == 2 and "front_end" not in name}
    assert "network.encoder.input_projection.weight" in changed_names
    for name in changed_names:
        assert torch.linalg.matrix_rank(updates[name], rtol=1e-3) == 2
        torch.testing.assert_close(half[name] - pretrained[name], updates[name] / 2, atol=1e-6, rtol=1e-3)
    assert read_record(tmp_path / "full")["validation"]["method"] == "validation"


def test_lora_fold_is_neither_trained_on_nor_omitted_from_calibration(flags, tmp_path, monkeypatch):
    fine_tune = TrainingRun.fine_tune
    run = TrainingRun.run
    trained_clips = []
    results = []

    def record_clips(self, head, clip_weights, *arguments):
        trained_clips.append(set(np.flatnonzero(clip_weights)))
        return fine_tune(self, head, clip_weights, *arguments)

    monkeypatch.setattr(TrainingRun, "fine_tune", record_clips)
    monkeypatch.setattr(TrainingRun, "run", lambda self: results.append(run(self)) or results[0])
    train([*flags, *LORA, "--train-on-validation", "--augmentations-per-clip", "2"], tmp_path / "model")
    fold_clips, all_clips = trained_clips
    assert len(all_clips) == 16
    assert set(results[0].scores["clip"]) == all_clips - fold_clips != set()


@pytest.mark.parametrize(
    "path", ["real_or_clone/calibration.py", "audio_airealnet/decoding.py", "modeling_airealnet.py"]
)
def test_run_id_depends_on_the_source_code(path, tmp_path, monkeypatch):
    assert (files.SOURCE_DIRECTORY / path).is_file()
    run_ids = []
    for name, code in (("old", "1"), ("moved", "1"), ("new", "2")):
        (tmp_path / name / path).parent.mkdir(parents=True)
        (tmp_path / name / path).write_text(code)
        monkeypatch.setattr(files, "SOURCE_DIRECTORY", tmp_path / name)
        run_ids.append(output.OutputDirectory(tmp_path, []).run_id)
    assert run_ids[0] == run_ids[1] != run_ids[2]


def test_settings_file_adds_an_effect_to_the_augmentation(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(registry, "_user_effects", {})
    (tmp_path / "training_effects.py").write_text(
        "lengths = []\ndef reverse(waveform, context):\n    lengths.append(len(waveform))\n    return waveform[::-1]\n"
    )
    empty_steps = "".join(f"{step} = {{}}\n" for step in read_settings().augmentation)
    (tmp_path / "mine.toml").write_text(
        f'[effects]\nreversed = "training_effects:reverse"\n[augmentation]\n{empty_steps}mine = {{ reversed = 1.0 }}\n'
    )
    train(flags, tmp_path / "model", "--settings", "mine.toml", "--augment")
    assert len(sys.modules["training_effects"].lengths) > 30
    assert read_record(tmp_path / "model")["settings"]["augmentation"]["mine"] == {"reversed": 1.0}


@pytest.mark.parametrize("modules", [["--pooling", "attentive_stats"], ["--backend", "training_modules:Backend"]])
def test_custom_modules_are_trained_and_run_in_the_pipeline(modules, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "training_modules.py").write_text(
        "from torch import nn\n"
        "class Backend(nn.Sequential):\n"
        "    def __init__(self, input_width, output_width):\n"
        "        super().__init__(nn.Linear(input_width, 8), nn.Tanh(), nn.Linear(8, output_width))\n"
    )
    flags = [*flags, *STEP_FLAGS, *modules, "--workers", "0"]
    initial = train(flags, tmp_path / "initial", "--learning-rate", "0")
    trained = train(flags, tmp_path / "model")
    names = [name for name in trained if ".pooling." in name or ".projection.0." in name]
    assert names and not any(trained[name].equal(initial[name]) for name in names if name.endswith("weight"))
    speech = synthesize_speech(1, 2)
    classifier = pipeline("audio-classification", model=tmp_path / "model", trust_remote_code=True, precision="fp32")
    expected = load_detector(tmp_path / "model", precision="fp32", trust_remote_code=True).check(speech)
    assert classifier(speech, details=True)["log_odds"] == pytest.approx(expected.log_odds, abs=1e-4)


def test_adapting_validates_only_on_clips_that_are_new_to_the_detector(tiny_checkpoint, speech_rows, tmp_path):
    speech_rows.query("split == 'train'").to_csv(tmp_path / "clips.csv", index=False)
    flags = ["--data", str(tmp_path / "clips.csv"), "--init-from", str(tiny_checkpoint), "--no-augment"]
    train(flags, tmp_path / "model", "--crop-s", "1")
    record = read_record(tmp_path / "model")
    assert record["data"]["clips"]["train"] == {"real": 16, "clone": 16}
    assert record["validation"]["clips"] == {"real": 10, "clone": 10}
