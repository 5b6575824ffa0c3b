"""PEFT adapters, in the pipeline and as directories."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForAudioClassification, pipeline

from airealnet.serialization import compute_weights_checksum
from modeling_airealnet import AIRealNetForAudioClassification
from real_or_clone.export import export_detector
from real_or_clone.models import load_detector, open_model
from tests.support.external_models import save_model
from tests.support.tiny import create_int8_config
from tests.support.voices import synthesize_speech

SPEECH = synthesize_speech(0, 2)
# The names that docs/transformers.md lists for the default detector.
TARGET_MODULES = ["qkv", "out_proj", "intermediate_dense", "output_dense", "pointwise_conv1", "pointwise_conv2"]


def add_adapter(model, target_modules=TARGET_MODULES, **options):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=4, target_modules=target_modules, init_lora_weights=False, **options))


def run_pipeline(model, precision):
    return pipeline("audio-classification", model=model, precision=precision)(SPEECH, details=True)["log_odds"]


@pytest.fixture(scope="module")
def base_directory(tmp_path_factory):
    torch.manual_seed(0)
    model = AIRealNetForAudioClassification(create_int8_config(calibration={"scale": 1.0}))
    model.config.calibrated_weights = compute_weights_checksum(model.network)
    model.save_pretrained(directory := tmp_path_factory.mktemp("adapters") / "base")
    return directory


@pytest.fixture
def adapted(base_directory, tmp_path):
    model = AIRealNetForAudioClassification.from_pretrained(base_directory)
    model = add_adapter(model, modules_to_save=["classifier"]).eval()
    model.save_pretrained(tmp_path / "adapter")
    return model


def test_fast_path_applies_whole_adapter(adapted, base_directory):
    base = load_detector(base_directory, precision="fp32").check(SPEECH).log_odds
    fast, unmerged = (run_pipeline(adapted, precision) for precision in ("auto", "fp32"))
    merged = run_pipeline(adapted.merge_and_unload(), "fp32")
    assert unmerged == pytest.approx(merged, abs=1e-4)
    assert abs(fast - merged) < 0.05 * abs(base - merged)


def test_adapter_reaches_every_linear_layer_of_waveform_encoder(tiny_encoder):
    model = add_adapter(AIRealNetForAudioClassification.from_encoder(str(tiny_encoder)), "all-linear").eval()
    unmerged = run_pipeline(model, "fp32")
    assert unmerged == pytest.approx(run_pipeline(model.merge_and_unload(), "fp32"), abs=1e-3)


def test_adapter_directory_is_loaded_uncalibrated_with_own_fingerprint(adapted, base_directory, tmp_path):
    base = load_detector(base_directory, precision="fp32")
    base_result = base.check(SPEECH)
    detector = open_model(tmp_path / "adapter", precision="fp32")
    result = detector.check(SPEECH)
    assert result.log_odds == pytest.approx(run_pipeline(adapted, "fp32"), abs=1e-4)
    assert base_result.calibrated and not result.calibrated
    assert detector.fingerprint != base.fingerprint
    assert load_detector(base_directory, precision="fp32").check(SPEECH) == base_result
    export_detector(tmp_path / "merged", tmp_path / "adapter")
    assert load_detector(tmp_path / "merged", precision="fp32").check(SPEECH) == result


def test_relative_base_model_is_found_beside_adapter(adapted, base_directory, tmp_path):
    (tmp_path / "detector").symlink_to(base_directory)
    config_path = tmp_path / "adapter" / "adapter_config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"base_model_name_or_path": "detector"}))
    assert load_detector(tmp_path / "adapter").directory == tmp_path / "detector"


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_adapter_with_unmatched_tensors_is_rejected(adapted, tmp_path):
    path = tmp_path / "adapter" / "adapter_model.safetensors"
    save_file({name.replace("qkv", "q_proj"): tensor.clone() for name, tensor in load_file(path).items()}, path)
    with pytest.raises(ValueError, match=r"does not fit its base model at .*q_proj"):
        load_detector(tmp_path / "adapter")


def test_adapter_of_external_model_is_merged(tmp_path):
    base_directory = save_model(tmp_path / "base")
    model = add_adapter(AutoModelForAudioClassification.from_pretrained(base_directory), ["v_proj", "projector"])
    model.save_pretrained(tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(save_model(tmp_path / "merged"))
    base, adapter, merged = (
        open_model(tmp_path / name).check(SPEECH).log_odds for name in ("base", "adapter", "merged")
    )
    assert adapter == pytest.approx(merged, abs=1e-4)
    assert abs(adapter - base) > 0.01
