"""Pooling modules, and users' own modules in checkpoints."""

import json
import re
import sys

import pytest
import torch
from transformers import AutoModelForAudioClassification, pipeline

from airealnet.extensions import CUSTOM_MODULES, register_module
from airealnet.pooling import POOLING_MODULES, AttentiveStatisticsPooling, StatisticsPooling
from airealnet.serialization import write_flat_code
from modeling_airealnet import AIRealNetForAudioClassification
from real_or_clone.export import export_detector
from real_or_clone.models import load_detector
from real_or_clone.utils.imports import import_object
from tests.conftest import CHECKOUT
from tests.support.voices import synthesize_speech

SPEECH = synthesize_speech(0, 3)
USER_CODE = """
from torch import nn

from airealnet.pooling import compute_uniform_weights


class GatedPooling(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.output_width = 5
        self.gate = nn.Linear(width, 5)

    def forward(self, frames, span_mask):
        return compute_uniform_weights(span_mask) @ self.gate(frames).tanh()


class Perceptron(nn.Sequential):
    def __init__(self, input_width, output_width):
        super().__init__(nn.Linear(input_width, 7), nn.GELU(), nn.Linear(7, output_width))
"""


@pytest.fixture
def saved(tiny_encoder, tmp_path, monkeypatch):
    """The directory and the log-odds of a model with custom modules, whose source file no longer exists."""
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_modules.py").write_text(USER_CODE)
    pooling, backend = (register_module(import_object(f"my_modules:{name}")) for name in ("GatedPooling", "Perceptron"))
    model = AIRealNetForAudioClassification.from_encoder(str(tiny_encoder), pooling=pooling, backend=backend)
    model.save_pretrained(directory := tmp_path / "custom")
    log_odds = load_detector(directory, precision="fp32").check(SPEECH).log_odds
    (tmp_path / "my_modules.py").unlink()
    del sys.modules["my_modules"]
    CUSTOM_MODULES.clear()
    yield directory, log_odds
    CUSTOM_MODULES.clear()


def run_pipeline(directory):
    pipe = pipeline("audio-classification", model=directory, trust_remote_code=True, precision="fp32")
    return pipe(SPEECH, details=True)["log_odds"]


def test_custom_modules_run_in_pipeline_and_survive_saving_again(saved, tmp_path):
    directory, expected = saved
    assert run_pipeline(directory) == expected
    model = AutoModelForAudioClassification.from_pretrained(directory, trust_remote_code=True)
    assert model.network.pooling[0].gate.weight.shape == (5, 32)
    model.save_pretrained(tmp_path / "resaved")
    assert run_pipeline(tmp_path / "resaved") == expected


def test_custom_modules_are_imported_only_when_trusted(saved, tmp_path):
    directory, expected = saved
    with pytest.raises(ValueError, match=r"GatedPooling-\w+; read its code, then pass --trust-remote-code"):
        load_detector(directory)
    assert load_detector(directory, precision="fp32", trust_remote_code=True).check(SPEECH).log_odds == expected
    export_detector(tmp_path / "exported", directory, trust_remote_code=True)
    assert run_pipeline(tmp_path / "exported") == expected


def test_config_cannot_name_module_to_import(saved, tmp_path):
    directory, _ = saved
    (tmp_path / "named_in_config.py").write_text(USER_CODE)
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"pooling": "named_in_config:GatedPooling"}))
    with pytest.raises(ValueError, match="custom module"):
        load_detector(directory, trust_remote_code=True)
    assert "named_in_config" not in sys.modules


def test_nested_class_is_rejected():
    class Nested(torch.nn.Module): ...

    with pytest.raises(ValueError, match="top level of an importable module"):
        register_module(Nested)


@pytest.mark.parametrize("name", POOLING_MODULES)
def test_pooling_depends_only_on_frames_in_span(name):
    torch.manual_seed(0)
    pooling = POOLING_MODULES[name](6)
    frames = torch.randn(1, 10, 6)
    index = torch.arange(10)
    pooled = pooling(frames, torch.stack([index < 4, index < 0])[None])
    assert pooled.shape == (1, 2, pooling.output_width) and pooled.isfinite().all()
    torch.testing.assert_close(pooled[:, :1], pooling(frames[:, :4], torch.ones(1, 1, 4, dtype=torch.bool)))


def test_attentive_statistics_equal_plain_statistics_under_uniform_attention():
    torch.manual_seed(0)
    frames = torch.randn(2, 10, 6)
    span_mask = torch.ones(2, 1, 10, dtype=torch.bool)
    expected = torch.cat([frames.mean(1), frames.std(1, correction=0)], -1)[:, None]
    pooling = AttentiveStatisticsPooling(6)
    assert not torch.allclose(pooling(frames, span_mask), expected, atol=1e-3)
    torch.nn.init.zeros_(pooling.attention[-1].weight)
    torch.testing.assert_close(pooling(frames, span_mask), expected)
    torch.testing.assert_close(StatisticsPooling(6)(frames, span_mask), expected)


def test_modules_with_same_flat_name_are_rejected(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "labels_airealnet.py").write_text("from airealnet.labels import clone_index\n")
    with pytest.raises(ValueError, match=r"would both be saved as labels_airealnet\.py"):
        write_flat_code("labels_airealnet", tmp_path, as_package=True)


def test_documented_pooling_equals_built_in_attentive_statistics():
    blocks = re.findall(r"```python\n(.*?)```", (CHECKOUT / "docs" / "transformers.md").read_text(), re.DOTALL)
    [code] = [block for block in blocks if "class AttentivePooling" in block]
    exec(code, namespace := {})
    documented = namespace["AttentivePooling"](6)
    built_in = AttentiveStatisticsPooling(6)
    documented.load_state_dict(built_in.state_dict())
    inputs = (torch.randn(2, 10, 6), torch.rand(2, 3, 10) < 0.5)
    torch.testing.assert_close(documented(*inputs), built_in(*inputs))
