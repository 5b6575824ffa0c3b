"""Packed checkpoints and ONNX exports, which run without torch."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from huggingface_hub import cached_assets_path
from safetensors.torch import save, save_file
from transformers import AutoConfig, AutoModel

from airealnet.contexts import Job
from airealnet.network import AIRealNet, convert_encoder_weights
from audio_airealnet import AudioError
from real_or_clone import EXAMPLE_PATH, encoders, int8_cache, models
from real_or_clone.checkpoint import merge_low_rank_update, open_checkpoint
from real_or_clone.encoders import DEFAULT_DETECTOR_DIRECTORY, compute_weights_sha256, get_cache_directory
from real_or_clone.export import export_detector, export_onnx, write_default_graph
from real_or_clone.models import load_detector
from tests.support.fake_hub import FakeHub
from tests.support.tiny import create_int8_config
from tests.support.voices import synthesize_speech

SPEECH = synthesize_speech(0, 2)
JOB = Job(SPEECH, np.array([[0, 1], [0.5, 1]], np.float32))
UPDATED_WEIGHT = "encoder.layers.0.ffn1.output_dense.weight"
VOICE_SIZE = 5


def use_cache(monkeypatch, hub, directory):
    hub.use(monkeypatch, directory)
    monkeypatch.setattr(encoders, "cached_assets_path", partial(cached_assets_path, assets_dir=directory / "assets"))


@pytest.fixture(scope="module")
def hub():
    with FakeHub() as hub:
        yield hub


@pytest.fixture(scope="module")
def packed(hub, tmp_path_factory):
    """The directory of a packed checkpoint with low-rank updates, and the network that it stands for."""
    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("packed")
    config = create_int8_config(voice_size=VOICE_SIZE, estimates_damage=True, pooling="mean_std")
    config.to_json_file(directory / "config.json", use_diff=False)
    pretrained = AutoModel.from_config(AutoConfig.for_model(**config.encoder_config)).state_dict()
    repo = hub.add_repo("some/encoder", {"model.safetensors": save(pretrained)}, kind="model")
    network = AIRealNet(config).eval().requires_grad_(False)
    network.encoder.load_state_dict(convert_encoder_weights(network.encoder, pretrained))
    pin = {
        "repo": "some/encoder",
        "revision": repo.head,
        "sha256": compute_weights_sha256(network.encoder.state_dict()),
    }
    (directory / "encoder.json").write_text(json.dumps(pin))
    network.head.voice.normal_(std=0.03)
    network.head.damage.normal_(std=0.03)
    network.head.projection.weight.zero_()
    tensors = {name: tensor for name, tensor in network.head.state_dict(prefix="head.").items() if tensor.any()}
    for name, dtype in ((UPDATED_WEIGHT, torch.float16), ("head.projection.weight", torch.float32)):
        weight = network.get_parameter(name)
        up, down = ((0.1 * torch.randn(shape)).to(dtype) for shape in ((len(weight), 3), (3, weight.shape[1])))
        weight += up.float() @ down.float()
        tensors |= {f"{name}.up": up, f"{name}.down": down}
    save_file(tensors, directory / "weights.safetensors")
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_cache(monkeypatch, hub, tmp_path_factory.mktemp("cache"))
        write_default_graph(directory)
    return directory, network


@pytest.fixture
def empty_cache(hub, tmp_path, monkeypatch):
    use_cache(monkeypatch, hub, tmp_path / "hf")


@pytest.fixture
def without_torch(empty_cache, monkeypatch):
    for module in (int8_cache, models):
        monkeypatch.setattr(module, "find_spec", lambda _: None)


def run_network(network):
    return torch.cat(network(torch.from_numpy(JOB.waveform)[None], None, torch.from_numpy(JOB.fractions)[None]), -1)[0]


def test_low_rank_updates_are_merged(packed, empty_cache):
    directory, network = packed
    torch.testing.assert_close(open_checkpoint(directory).load_network().state_dict(), network.state_dict())


def test_low_rank_merge_is_independent_of_summation_order():
    rng = np.random.default_rng(0)
    base = rng.standard_normal((300, 200), np.float32)
    up, down = ((0.1 * rng.standard_normal(shape)).astype(np.float16) for shape in ((300, 32), (32, 200)))
    expected = merge_low_rank_update(base, up[:, ::-1].astype(np.float32), down[::-1].astype(np.float32))
    assert np.array_equal(merge_low_rank_update(base, up, down), expected)


def test_first_run_without_torch_keeps_only_int8_and_matches_network(packed, hub, without_torch):
    directory, network = packed
    [outputs] = load_detector(directory).runner.run([JOB])
    assert outputs.shape == (2, 3 + VOICE_SIZE)
    assert 0 < np.abs(outputs - run_network(network).numpy()).max() < 0.03
    assert sorted(path.suffix for path in get_cache_directory().iterdir()) == [".int8", ".lock"]
    hub.requests.clear()
    assert np.array_equal(load_detector(directory).runner.run([JOB])[0], outputs)
    assert not hub.requests


def test_corrupt_int8_cache_is_rebuilt(packed, without_torch, caplog):
    expected = load_detector(packed[0]).check(SPEECH)
    [path] = get_cache_directory().glob("*.int8")
    content = path.read_bytes()
    path.unlink()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    assert load_detector(packed[0]).check(SPEECH) == expected
    assert path.read_bytes() == content and "corrupt" in caplog.text


def test_torch_model_without_torch_names_full_install(packed, without_torch):
    with pytest.raises(ValueError, match="needs the full real-or-clone install"):
        load_detector(packed[0], precision="fp32")


def test_outdated_graph_is_rejected(packed, empty_cache, tmp_path):
    directory = shutil.copytree(packed[0], tmp_path / "edited")
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"norm": "l2"}))
    with pytest.raises(ValueError, match="outdated"):
        load_detector(directory)


@pytest.mark.parametrize("thread_count", [2, 3, 8])
def test_output_is_independent_of_thread_count(packed, empty_cache, monkeypatch, thread_count):
    monkeypatch.setenv("OMP_NUM_THREADS", str(thread_count))
    runner = load_detector(packed[0]).runner
    speech = synthesize_speech(1, 6)
    for length in range(30_000, len(speech), 1_621):
        job = Job(speech[:length], JOB.fractions)
        assert np.array_equal(runner.run([job])[0], runner.submit(job).result())


def test_onnx_export_loads_with_scores_and_digest_of_its_source(packed, empty_cache, tmp_path, monkeypatch):
    directory, network = packed
    export_onnx(export_directory := tmp_path / "onnx", directory)
    sources = {precision: load_detector(directory, precision=precision) for precision in ("auto", "fp32")}
    expected_fingerprints = {precision: source.fingerprint for precision, source in sources.items()}
    monkeypatch.setattr(models, "find_spec", lambda _: None)
    exports = {precision: load_detector(export_directory, precision=precision) for precision in sources}
    assert {precision: export.fingerprint for precision, export in exports.items()} == expected_fingerprints
    assert exports["auto"].check(SPEECH) == sources["auto"].check(SPEECH)
    np.testing.assert_allclose(exports["fp32"].runner.run([JOB])[0], run_network(network), atol=1e-3)

    config = json.loads((export_directory / "config.json").read_text())
    (export_directory / "config.json").write_text(json.dumps(config | {"threshold": 0.9}))
    assert load_detector(export_directory).fingerprint != expected_fingerprints["auto"]
    (export_directory / "model-int8.onnx").write_bytes(b"corrupt")
    with pytest.raises(OSError, match=r"model-int8\.onnx cannot be loaded"):
        load_detector(export_directory).check(SPEECH)


def test_non_finite_weights_give_error_instead_of_verdict(packed, empty_cache, tmp_path):
    export_detector(tmp_path / "model", packed[0])
    detector = load_detector(tmp_path / "model", precision="fp32")
    detector.runner.network.head.classifier.bias.fill_(torch.nan)
    with pytest.raises(AudioError, match="not a finite number"):
        detector.check(SPEECH)


def test_zero_padded_checkpoint_is_rejected(packed, empty_cache, tmp_path):
    export_detector(tmp_path / "model", packed[0])
    content = (path := tmp_path / "model" / "model.safetensors").read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with pytest.raises(ValueError, match="corrupt"):
        load_detector(tmp_path / "model")


def test_packaged_graph_matches_torch_network():
    graph = load_detector(device="cpu")
    reference = load_detector(precision="fp32")
    assert graph.precision == "int8"
    assert graph.fingerprint == reference.fingerprint.replace("-fp32", "-int8")
    actual, expected = (detector.check(EXAMPLE_PATH) for detector in (graph, reference))
    assert actual.calibrated and expected.calibrated
    assert actual.log_odds == pytest.approx(expected.log_odds, abs=0.4)
    assert b".py" not in (DEFAULT_DETECTOR_DIRECTORY / "graph.onnx").read_bytes()
