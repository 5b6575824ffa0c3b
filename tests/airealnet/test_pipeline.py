import http.server
import io
import json
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest
import soundfile
import soxr
from datasets import Audio, Dataset
from transformers import pipeline
from transformers.pipelines.pt_utils import KeyDataset

from airealnet.vad import VAD_FILE
from audio_airealnet import load_audio
from modeling_airealnet import AIRealNetForAudioClassification
from real_or_clone.export import export_onnx
from real_or_clone.models import load_detector
from tests.support.fake_hub import TOKEN, FakeHub
from tests.support.marker_runner import create_marker_engine, synthesize_person
from tests.support.voices import synthesize_speech


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("clip") / "clip.wav"
    soundfile.write(path, soxr.resample(synthesize_speech(1), 16_000, 22_050), 22_050)
    return path


@pytest.fixture(scope="module")
def long_clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("long") / "long.mp3"
    soundfile.write(path, synthesize_speech(2, 28), 16_000)
    return path


@pytest.fixture(scope="module")
def pipe(tiny_checkpoint):
    return pipeline("audio-classification", model=tiny_checkpoint, trust_remote_code=True)


def get_p_clone(labels):
    return next(entry["score"] for entry in labels if entry["label"] == "AIVoice")


def run_without_modules(modules, script, *arguments, cwd):
    """Runs a script in a process that can't import `modules` or the checkout, and can't use the network."""
    prelude = (
        "import pathlib, sys\n"
        "sys.path = [p for p in sys.path if not pathlib.Path(p, 'train_accelerate.py').exists()]\n"
        f"sys.modules.update(dict.fromkeys({modules!r}))\n"
        "sys.addaudithook(lambda event, _: event in ('socket.connect', 'socket.getaddrinfo') and sys.exit(event))\n"
    )
    # An empty environment: ONNX Runtime's telemetry disables itself when CI variables are set.
    environment = {"HOME": str(cwd / "home"), "HF_HOME": str(cwd / "hf"), "PATH": "", "OMP_NUM_THREADS": "1"}
    (cwd / "home").mkdir()
    command = [sys.executable, "-c", prelude + script, *map(str, arguments)]
    process = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert not list((cwd / "home").rglob("Microsoft"))
    return [json.loads(line) for line in process.stdout.splitlines()]


def test_returns_both_labels_best_first(pipe, tiny_checkpoint, clip):
    labels = pipe(str(clip))
    assert [set(entry) for entry in labels] == [{"score", "label"}] * 2
    assert {entry["label"] for entry in labels} == {"AIVoice", "HumanVoice"}
    assert labels[0]["score"] >= labels[1]["score"] == pytest.approx(1 - labels[0]["score"])
    assert get_p_clone(labels) == load_detector(tiny_checkpoint).check(clip).p_clone
    assert pipe(clip, top_k=None) == labels
    assert pipe(clip, top_k=1) == labels[:1]


def test_every_kind_of_input_gets_the_same_score(pipe, clip):
    samples, rate_hz = soundfile.read(clip, dtype="float32")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=clip.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        inputs = [
            clip.read_bytes(),
            io.BytesIO(clip.read_bytes()),
            f"http://127.0.0.1:{server.server_port}/{clip.name}",
            load_audio(clip),
            {"array": samples, "sampling_rate": rate_hz},
            {"raw": np.stack([samples, samples]), "sampling_rate": rate_hz},
            {"audio": {"path": str(clip), "bytes": None}, "label": 0},
        ]
        scores = [get_p_clone(pipe(source)) for source in inputs]
        server.shutdown()
    assert scores == pytest.approx([get_p_clone(pipe(clip))] * len(inputs), abs=1e-3)
    resampled = {"array": soxr.resample(samples, rate_hz, 44_100), "sampling_rate": 44_100}
    assert get_p_clone(pipe(resampled)) == pytest.approx(scores[0], abs=0.05)


def test_pipeline_score_is_independent_of_other_inputs(pipe, speech_rows, long_clip):
    paths = [*speech_rows.path[:4], str(long_clip)]
    expected = [pipe(path) for path in paths]
    assert pipe(paths, batch_size=4) == expected
    assert pipe(paths[::-1]) == expected[::-1]
    assert list(pipe(iter(paths))) == expected
    assert list(pipe(speech_rows.path[:4])) == expected[:4]
    dataset = Dataset.from_dict({"audio": [{"path": path} for path in paths]})
    assert list(pipe(dataset)) == list(pipe(dataset["audio"])) == list(pipe(KeyDataset(dataset, "audio"))) == expected
    assert pipe([]) == []


def test_accepts_decoded_audio_column(pipe, clip):
    try:
        audio = Audio().decode_example({"path": str(clip), "bytes": None})
    except ImportError, OSError, RuntimeError:
        pytest.skip("datasets decodes with torchcodec, model_name needs the system's FFmpeg")
    assert get_p_clone(pipe(audio)) == pytest.approx(get_p_clone(pipe(clip)), abs=1e-3)


def test_iterator_is_read_lazily(pipe, clip):
    endless = iter(lambda: clip, None)
    assert next(pipe(endless)) == pipe(clip)


def test_scores_whole_recording_and_aggregates(pipe, long_clip):
    details = pipe(long_clip, details=True, aggregate="mean")
    chunks = [chunk["p_clone"] for chunk in details["chunks"]]
    assert details["seconds"] == pytest.approx(28, abs=0.1)
    assert len(chunks) == 3
    assert details["chunks"][0]["start_s"] < 0.5 and details["chunks"][-1]["end_s"] > 27.5
    assert details["p_clone"] == get_p_clone(details["labels"]) == pytest.approx(np.mean(chunks))
    assert get_p_clone(pipe(long_clip, aggregate="max")) == pytest.approx(max(chunks))
    assert [pipe(long_clip, details=True, threshold=threshold)["verdict"] for threshold in (0, 1)] == ["clone", "real"]


def test_prior_returns_details_with_unchanged_labels(pipe, clip):
    details = pipe(clip, prior=0.01)
    assert details["labels"] == pipe(clip) == pipe(clip, prior=0.01, details=False)
    assert details["p_clone_given_prior"] == pytest.approx(1 / (1 + 99 * np.exp(-details["log_odds"])))
    with pytest.raises(ValueError, match="prior must be"):
        pipe([], prior=5)


def test_references_are_matched(tiny_checkpoint):
    voice_pipe = pipeline(
        "audio-classification", model=AIRealNetForAudioClassification.from_pretrained(tiny_checkpoint)
    )
    voice_pipe.engine = create_marker_engine(has_voices=True)
    reference, *notes = (synthesize_person(person, seed, 3) for seed, person in enumerate([0, 0, 1]))
    outputs = voice_pipe(notes, references=[reference])
    assert [output["reference_match"]["verdict"] for output in outputs] == ["same", "different"]


def test_no_speech_comes_first(pipe):
    labels = pipe(np.zeros(32_000, np.float32))
    assert labels[0] == {"score": 1.0, "label": "NoSpeech"}
    assert {entry["label"]: entry["score"] for entry in labels[1:]} == {"AIVoice": 0, "HumanVoice": 0}


def test_bad_input_and_options_are_named(pipe, clip):
    with pytest.raises(ValueError, match=r"input 1: .*no such file"):
        pipe([clip, "missing.wav"])
    with pytest.raises(ValueError, match="aggregate"):
        pipe(clip, aggregate="median")
    with pytest.raises(TypeError, match="agregate"):
        pipe(clip, agregate="max")


def test_private_repo_is_read_with_callers_token_and_revision(pipe, tiny_checkpoint, tmp_path, monkeypatch, clip):
    with FakeHub() as hub:
        hub.use(monkeypatch, tmp_path)
        monkeypatch.delenv("HF_TOKEN")
        files = {path.name: path.read_bytes() for path in tiny_checkpoint.iterdir()}
        repo = hub.add_repo("user/name", files, kind="model", private=True)
        pinned = repo.head
        repo.commit({VAD_FILE: b"a later, broken file"})
        remote = pipeline("audio-classification", "user/name", trust_remote_code=True, token=TOKEN, revision=pinned)
    assert remote(clip) == pipe(clip)


def test_runs_without_our_package_or_ffmpeg(pipe, tiny_checkpoint, tmp_path, long_clip):
    script = (
        "import json, transformers\n"
        "pipe = transformers.pipeline('audio-classification', model=sys.argv[1], trust_remote_code=True)\n"
        "print(json.dumps(pipe(sys.argv[2])))\n"
    )
    absent = [
        "real_or_clone",
        "airealnet",
        "audio_airealnet",
        "c2pa",
        "silero_vad",
        "torchaudio",
        "torchcodec",
        "soundfile",
    ]
    (labels,) = run_without_modules(absent, script, tiny_checkpoint, long_clip, cwd=tmp_path)
    assert get_p_clone(labels) == pytest.approx(get_p_clone(pipe(long_clip)), abs=1e-6)


@pytest.mark.parametrize("model_name", ["tiny", "default"])
def test_onnx_export_needs_no_torch_and_gives_same_scores(model_name, tiny_checkpoint, tmp_path, clip):
    model = tiny_checkpoint if model_name == "tiny" else None
    export_onnx(tmp_path / "onnx", model)
    script = (
        "import json, runpy\nsys.path.insert(0, 'onnx')\nimport onnx_airealnet\n"
        "print(json.dumps(onnx_airealnet.load_onnx_detector(precision='fp32').check(sys.argv[1]).to_dict()))\n"
        "runpy.run_path('onnx/onnx_airealnet.py', run_name='__main__')"
    )
    plain, fast = run_without_modules(["torch", "transformers", "silero_vad"], script, clip, cwd=tmp_path)
    expected = load_detector(model, precision="fp32").check(clip)
    assert plain["log_odds"] == pytest.approx(expected.log_odds, abs=0.01)
    timeline = [window["p_clone"] for window in plain["timeline"]]
    assert timeline == pytest.approx([window.p_clone for window in expected.timeline], abs=0.005)
    assert fast["log_odds"] == pytest.approx(expected.log_odds, abs=0.4)
    assert (fast["log_odds"] != plain["log_odds"]) == (model_name == "default")
