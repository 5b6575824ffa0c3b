"""The standard transformers workflows on our model."""

import json
import shutil

import pytest
import torch
from transformers import AutoFeatureExtractor, AutoModelForAudioClassification, Wav2Vec2FeatureExtractor, pipeline

from real_or_clone.models import load_detector
from real_or_clone.training.recalibration import calibrate
from tests.support.tiny import create_pretrained_encoder
from tests.support.voices import synthesize_speech

CLIPS = [synthesize_speech(1, 2), synthesize_speech(2, 1.5)]
DATA_LABELS = {"id2label": {"0": "real", "1": "clone"}, "label2id": {"real": "0", "clone": "1"}, "num_labels": 2}


def load_model(directory, **options):
    return AutoModelForAudioClassification.from_pretrained(directory, trust_remote_code=True, **options)


@pytest.fixture
def inputs(tiny_checkpoint):
    extractor = AutoFeatureExtractor.from_pretrained(tiny_checkpoint)
    return extractor(CLIPS, sampling_rate=extractor.sampling_rate, padding=True, return_tensors="pt")


def test_forward_returns_hidden_states_embeddings_and_tuples(tiny_checkpoint, inputs):
    model = load_model(tiny_checkpoint)
    output = model(**inputs, output_hidden_states=True)
    assert [tuple(state.shape) for state in output.hidden_states] == [(2, 99, 32)] * 3
    assert output.embeddings.shape == (2, 96) and output.embeddings.abs().mean().item() == pytest.approx(1)
    assert model(**inputs).hidden_states is None
    assert torch.equal(model(**inputs, return_dict=False)[0], output.logits)


def test_gradient_checkpointing_recomputes_layers_with_equal_gradients(tiny_checkpoint, inputs):
    gradients = []
    passes = []
    for checkpointing in (False, True):
        model = load_model(tiny_checkpoint, dropout=0.0).train()
        model.freeze_feature_encoder()
        if checkpointing:
            model.gradient_checkpointing_enable()
        model.network.encoder.layers[0].register_forward_pre_hook(lambda *_, on=checkpointing: passes.append(on))
        model(**inputs, labels=torch.tensor([0, 1])).loss.backward()
        gradients.append({name: tensor.grad for name, tensor in model.named_parameters() if tensor.grad is not None})
    torch.testing.assert_close(*gradients)
    assert passes == [False, True, True]
    assert not any("front_end" in name for name in gradients[0]) and any(".layers.0." in name for name in gradients[0])


def test_model_object_gets_same_pipeline_as_its_directory(tiny_checkpoint):
    directory_pipeline = pipeline("audio-classification", model=tiny_checkpoint, trust_remote_code=True)
    object_pipeline = pipeline("audio-classification", model=load_model(tiny_checkpoint))
    assert object_pipeline(CLIPS[0], details=True) == directory_pipeline(CLIPS[0], details=True)

    pretrained = AutoModelForAudioClassification.from_config(create_pretrained_encoder("wav2vec2").config)
    stock = pipeline("audio-classification", model=pretrained, feature_extractor=Wav2Vec2FeatureExtractor())
    assert type(stock).__name__ == "AudioClassificationPipeline" and len(stock(CLIPS[0])) == 2


def test_reordering_labels_never_inverts_detector(tiny_checkpoint, inputs, tmp_path):
    swapped = load_model(tiny_checkpoint, id2label={0: "AIVoice", 1: "HumanVoice"})
    swapped.save_pretrained(tmp_path)
    restored = load_model(tmp_path, **DATA_LABELS)
    expected = load_model(tiny_checkpoint)(**inputs).logits
    torch.testing.assert_close([swapped(**inputs).logits, restored(**inputs).logits], [expected.flip(1), expected])
    assert load_detector(tmp_path).check(CLIPS[0]) == load_detector(tiny_checkpoint).check(CLIPS[0])


def test_save_keeps_records_and_calibration_only_for_unchanged_weights(tiny_checkpoint, speech_rows, tmp_path):
    shutil.copytree(tiny_checkpoint, tmp_path / "start")
    (tmp_path / "start" / "evaluation.json").write_text("{}")
    model = load_model(tmp_path / "start")
    model.save_pretrained(tmp_path / "same")
    for name in ("LICENSE", "README.md", "training.json", "evaluation.json"):
        assert (tmp_path / "same" / name).read_bytes() == (tmp_path / "start" / name).read_bytes()
    assert load_detector(tmp_path / "same").check(CLIPS[0]).calibrated

    with torch.no_grad():
        model.network.head.classifier.weight += 0.01
    assert not pipeline("audio-classification", model=model)(CLIPS[0], details=True)["calibrated"]
    model.save_pretrained(changed := tmp_path / "changed")
    assert (changed / "LICENSE").exists() and not (changed / "evaluation.json").exists()
    assert "not calibrated" in (changed / "README.md").read_text()
    assert json.loads((changed / "config.json").read_text())["clone_above"] is None

    speech_rows.query("split != 'train'").assign(split="validation").to_csv(tmp_path / "clips.csv")
    calibrate(str(tmp_path / "clips.csv"), recalibrated := tmp_path / "recalibrated", str(changed), 0.2, 0.2)
    assert (
        load_detector(recalibrated).check(CLIPS[0]).calibrated
        and load_detector(recalibrated).config.aggregate == "fusion"
    )
    assert "trained further" in (recalibrated / "README.md").read_text()

    shutil.copyfile(changed / "model.safetensors", tmp_path / "same" / "model.safetensors")
    assert not load_detector(tmp_path / "same").check(CLIPS[0]).calibrated


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_load_keeps_calibration(tiny_checkpoint, dtype):
    pipe = pipeline("audio-classification", model=load_model(tiny_checkpoint, dtype=dtype))
    assert pipe(CLIPS[0], details=True)["calibrated"]


def test_other_publishers_airealnet_is_rejected(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "airealnet"}')
    with pytest.raises(ValueError, match="not a Real or Clone checkpoint"):
        load_detector(tmp_path)
