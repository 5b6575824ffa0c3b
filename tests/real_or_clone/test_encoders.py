"""Downloading and caching an encoder's layers, against a fake Hub."""

import errno
import json
import os
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from huggingface_hub import cached_assets_path, hf_hub_download
from safetensors.torch import load_file, save, save_file
from transformers import AutoConfig, AutoModel

from airealnet.network import AIRealNet, convert_encoder_weights
from airealnet.weights import get_source_names
from configuration_airealnet import AIRealNetConfig
from real_or_clone import encoders, tensor_files
from real_or_clone.encoders import (
    compute_weights_sha256,
    get_cache_directory,
    get_shapes,
    load_pinned_encoder_weights,
    load_pretrained_encoder_weights,
)
from tests.support.fake_hub import FakeHub, Reply
from tests.support.tiny import ENCODER_VARIANTS, LAYERS, create_pretrained_encoder

REPO = "some/encoder"
FILE = "model.safetensors"
HEADER_REQUEST_COUNT = 2


def convert_encoder(pretrained, layer_count):
    """Return our encoder with the effective weights of a transformers model."""
    encoder = AIRealNet(AIRealNetConfig(pretrained.config, pooled_layers=[layer_count])).encoder
    modules = pretrained.named_modules()
    effective_weights = {f"{name}.weight": module.weight for name, module in modules if hasattr(module, "weight")}
    encoder.load_state_dict(convert_encoder_weights(encoder, pretrained.state_dict() | effective_weights))
    return encoder


def load_pinned(pin, encoder):
    return load_pinned_encoder_weights(pin, get_shapes(encoder))


def assert_has_weights(encoder, weights, atol=0):
    tensors = {name: torch.as_tensor(weight) for name, weight in weights.items()}
    torch.testing.assert_close(tensors, dict(encoder.state_dict()), atol=atol, rtol=0)


def count_source_tensors(encoder):
    return sum(len(get_source_names(name)) for name in encoder.state_dict())


def list_cache_files():
    return [path for path in get_cache_directory().iterdir() if path.suffix != ".lock"]


@pytest.fixture(scope="module")
def pretrained():
    return create_pretrained_encoder("w2v-bert")


@pytest.fixture(scope="module")
def encoder(pretrained):
    return convert_encoder(pretrained, 1)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(encoders, "cached_assets_path", partial(cached_assets_path, assets_dir=tmp_path / "assets"))
    monkeypatch.setattr(time, "sleep", lambda _: None)
    with FakeHub() as hub:
        hub.use(monkeypatch, tmp_path / "hf")
        yield hub


@pytest.fixture
def pin(hub, pretrained, encoder, tmp_path, monkeypatch):
    repo = hub.add_repo(REPO, {FILE: save(pretrained.state_dict())}, kind="model")
    pin = {"repo": REPO, "revision": repo.head, "sha256": compute_weights_sha256(encoder.state_dict())}
    (tmp_path / "encoder.json").write_text(json.dumps(pin))
    shapes = {f"encoder.{name}": shape for name, shape in get_shapes(encoder).items()}
    (tmp_path / "graph.json").write_text(json.dumps({"shapes": shapes}))
    monkeypatch.setattr(encoders, "DEFAULT_DETECTOR_DIRECTORY", tmp_path)
    return pin


def test_only_used_layers_are_downloaded_verified_and_cached(hub, pin, encoder):
    with pytest.raises(OSError, match="not what the detector was trained on"):
        load_pinned({**pin, "sha256": "0" * 64}, encoder)
    with pytest.raises(OSError, match="must be downloaded once from some/other"):
        load_pinned({**pin, "repo": "some/other"}, encoder)
    hub.downloads.clear()
    assert_has_weights(encoder, load_pinned(pin, encoder))
    assert hub.downloads[FILE] == HEADER_REQUEST_COUNT + count_source_tensors(encoder)
    hub.requests.clear()
    assert_has_weights(encoder, load_pinned(pin, encoder))
    assert not hub.requests
    [path] = list_cache_files()
    assert_has_weights(encoder, load_file(path))


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: content[: len(content) // 2].ljust(len(content), b"\0"),
        lambda content: content[:-1000],
        lambda content: content[:-1] + bytes([content[-1] ^ 1]),
        lambda content: content[::-1],
        lambda content: b"",
    ],
    ids=["zero-padded", "truncated", "one-bit", "garbage", "empty"],
)
@pytest.mark.parametrize("is_training", [False, True])
def test_corrupt_cache_is_downloaded_again(pin, encoder, corrupt, is_training):
    load_pinned(pin, encoder)
    [path] = list_cache_files()
    path.write_bytes(corrupt(path.read_bytes()))
    weights = load_pretrained_encoder_weights(REPO, encoder) if is_training else load_pinned(pin, encoder)
    assert_has_weights(encoder, weights)
    assert_has_weights(encoder, load_file(path))


def test_cache_file_has_default_permissions(pin, encoder, tmp_path):
    load_pinned(pin, encoder)
    assert [path.stat().st_mode for path in list_cache_files()] == [(tmp_path / "encoder.json").stat().st_mode]


def test_disk_usage_never_exceeds_final_size(hub, pin, encoder, monkeypatch):
    route = hub.route
    file_counts = set()

    def count_files_and_route(request):
        file_counts.add(len(list_cache_files()))
        return route(request)

    monkeypatch.setattr(hub, "route", count_files_and_route)
    load_pinned(pin, encoder)
    assert file_counts == {0, 1}


def test_full_disk_gives_advice_and_download_resumes(pin, encoder, monkeypatch):
    def fill_disk(*args):
        yield from list(map_with_prefetch(*args))[:5]
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    map_with_prefetch = tensor_files.map_with_prefetch
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"no space is left in .* set HF_HOME"):
        patch.setattr(tensor_files, "map_with_prefetch", fill_disk)
        load_pinned(pin, encoder)
    with list_cache_files()[0].open("ab") as file:
        file.write(b"part")
    assert_has_weights(encoder, load_pinned(pin, encoder))


@pytest.mark.parametrize("order", [1, -1])
def test_checking_and_training_share_one_download(hub, pin, encoder, order):
    first, second = [partial(load_pinned, pin), partial(load_pretrained_encoder_weights, REPO)][::order]
    first(encoder)
    hub.requests.clear()
    assert_has_weights(encoder, second(encoder))
    assert not hub.requests
    assert len(list_cache_files()) == 1


def test_cache_of_previous_release_is_reused_for_deeper_encoder(hub, pin, pretrained, encoder):
    path = get_cache_directory() / f"{pin['sha256'][:16]}.safetensors"
    weights = {name: weight.contiguous() for name, weight in encoder.state_dict().items()}
    save_file(weights, path, {"source": f"{REPO}@{pin['revision']}"})
    assert_has_weights(encoder, load_pinned(pin, encoder))
    assert not hub.requests
    deeper = convert_encoder(pretrained, 2)
    assert_has_weights(deeper, load_pretrained_encoder_weights(REPO, deeper))
    assert hub.downloads[FILE] == HEADER_REQUEST_COUNT + count_source_tensors(deeper) - count_source_tensors(encoder)


def test_other_repository_gets_no_cached_weights(hub, pin, pretrained, encoder):
    load_pinned(pin, encoder)
    zeros = {name: torch.zeros_like(weight) for name, weight in pretrained.state_dict().items()}
    hub.add_repo("some/zeros", {FILE: save(zeros), "config.json": b"{}"}, kind="model")
    assert not any(weight.any() for weight in load_pretrained_encoder_weights("some/zeros", encoder).values())


def test_repository_with_new_shapes_is_read_at_newest_commit(hub, pin, encoder):
    load_pinned(pin, encoder)
    newer = AutoModel.from_config(AutoConfig.for_model("wav2vec2-bert", **LAYERS | {"hidden_size": 16}))
    hub.repos["model", REPO].commit({FILE: save(newer.state_dict()), "config.json": b"{}"})
    narrower = convert_encoder(newer, 1)
    assert_has_weights(narrower, load_pretrained_encoder_weights(REPO, narrower))


def test_rate_limits_and_truncated_responses_are_retried(hub, pin, encoder, monkeypatch):
    route = hub.route
    failures = {3: Reply(503), 7: Reply(206, b"short", cut_after=2)}
    hub.rate_limited = {("GET", FILE)}
    request_numbers = iter(range(1, 1000))
    monkeypatch.setattr(hub, "route", lambda request: failures.pop(next(request_numbers), None) or route(request))
    assert_has_weights(encoder, load_pinned(pin, encoder))
    assert not hub.rate_limited and not failures


def test_interrupted_download_resumes(hub, pin, encoder, monkeypatch):
    route = hub.route
    monkeypatch.setattr(tensor_files, "map_with_prefetch", lambda function, names, _: map(function, names))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="must be downloaded once"):
        patch.setattr(hub, "route", lambda request: Reply(403) if hub.downloads[FILE] > 15 else route(request))
        load_pinned(pin, encoder)
    assert_has_weights(encoder, load_pinned(pin, encoder))
    assert hub.downloads[FILE] == 2 * HEADER_REQUEST_COUNT + count_source_tensors(encoder)


def test_mirror_without_range_support_fails_at_first_request_with_working_advice(hub, pin, encoder):
    hub.serves_ranges = False
    with pytest.raises(OSError, match=f"range requests.*hf download {REPO} {FILE} --revision {pin['revision']}"):
        load_pinned(pin, encoder)
    assert hub.downloads[FILE] == 1
    assert Path(hf_hub_download(REPO, FILE, revision=pin["revision"])).exists()
    assert_has_weights(encoder, load_pinned(pin, encoder))


@pytest.mark.parametrize("name", ENCODER_VARIANTS)
def test_every_encoder_variant_is_read_from_directory(name, tmp_path):
    pretrained = create_pretrained_encoder(name)
    pretrained.save_pretrained(tmp_path)
    encoder = convert_encoder(pretrained, 2)
    assert_has_weights(encoder, load_pretrained_encoder_weights(tmp_path, encoder), atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes_prefix_and_legacy_weight_norm_are_read(hub, dtype):
    pretrained = create_pretrained_encoder("wav2vec2").to(dtype)
    tensors = {"lm_head.weight": torch.ones(2), "steps": torch.tensor(1)}
    for name, weight in pretrained.state_dict().items():
        for new, old in (("original0", "weight_g"), ("original1", "weight_v")):
            name = name.replace(f"parametrizations.weight.{new}", old)
        tensors[f"wav2vec2.{name}"] = weight
    hub.add_repo(REPO, {FILE: save(tensors, {"format": "pt"}), "config.json": b"{}"}, kind="model")
    encoder = convert_encoder(pretrained.float(), 1)
    assert_has_weights(encoder, load_pretrained_encoder_weights(REPO, encoder), atol=1e-6)


def test_unsupported_layouts_return_none(hub, pretrained, encoder, tmp_path):
    hub.add_repo(REPO, {"pytorch_model.bin": b"pickled", "config.json": b"{}"}, kind="model")
    assert load_pretrained_encoder_weights(REPO, encoder) is None
    assert load_pretrained_encoder_weights(tmp_path, encoder) is None
    pretrained.save_pretrained(tmp_path)
    renamed = {name.replace("bias", "beta"): weight.clone() for name, weight in load_file(tmp_path / FILE).items()}
    save_file(renamed, tmp_path / FILE)
    assert load_pretrained_encoder_weights(tmp_path, encoder) is None
