import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForAudioClassification, SeamlessM4TFeatureExtractor, Wav2Vec2FeatureExtractor

from airealnet.network import normalize
from configuration_airealnet import AIRealNetConfig
from modeling_airealnet import AIRealNetForAudioClassification
from tests.support.tiny import ENCODER_VARIANTS, create_pretrained_encoder

SAMPLES = 24_240  # an even number of 10 ms frames, which Wav2Vec2-BERT's own extractor does not pad


def generate_waveforms(count, samples=SAMPLES):
    rng = np.random.default_rng(0)
    envelope = 0.05 + np.abs(np.sin(np.arange(samples) / 2000))
    return torch.from_numpy((0.1 * rng.standard_normal((count, samples)) * envelope + 0.01).astype(np.float32))


@pytest.fixture(scope="module", params=ENCODER_VARIANTS)
def encoder(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pretrained")
    pretrained = create_pretrained_encoder(request.param)
    pretrained.save_pretrained(directory)
    return pretrained, str(directory)


def test_defaults_are_the_published_architecture():
    config = AIRealNetConfig()
    assert config.id2label == {0: "HumanVoice", 1: "AIVoice"}
    assert (config.sampling_rate, config.chunk_s, config.threshold) == (16_000, 12, 0.5)
    assert (config.pooling, config.norm, config.pooled_layers) == ("mean", "l1", [12])
    with torch.device("meta"):
        network = AIRealNetForAudioClassification(config).network
    assert len(network.encoder.layers) == 12
    assert network.head.projection.weight.shape == (256, 768)
    assert network.head.classifier.weight.shape == (2, 256)


def test_every_layer_matches_transformers(encoder):
    pretrained, directory = encoder
    model = AIRealNetForAudioClassification.from_encoder(directory, pooled_layers=[0, 1, 2]).eval()
    audio = generate_waveforms(2)
    is_conformer = pretrained.config.model_type == "wav2vec2-bert"
    extractor = SeamlessM4TFeatureExtractor() if is_conformer else Wav2Vec2FeatureExtractor()
    inputs = extractor(list(audio.numpy()), sampling_rate=16_000, return_tensors="pt")
    with torch.no_grad():
        expected = pretrained(**inputs, output_hidden_states=True)
        states, _ = model.network.compute_states(audio)
    for actual_state, expected_state in zip(
        states, [*expected.hidden_states[:2], expected.last_hidden_state], strict=True
    ):
        torch.testing.assert_close(actual_state, expected_state, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("pooled_states", ["hidden", "feed_forward"])
def test_padding_has_no_effect_and_every_weight_gets_a_gradient(encoder, pooled_states):
    model = AIRealNetForAudioClassification.from_encoder(encoder[1], pooled_states=pooled_states, pooling="mean_std")
    audio = generate_waveforms(3)
    lengths = torch.tensor([SAMPLES, 9_137, 560])
    mask = torch.arange(SAMPLES) < lengths[:, None]
    output = model(audio, mask.long(), labels=torch.tensor([0, 1, 1]))
    unpadded_logits = torch.cat(
        [model(audio[index : index + 1, :length]).logits for index, length in enumerate(lengths)]
    )
    torch.testing.assert_close(output.logits, unpadded_logits, atol=2e-3, rtol=0)
    torch.testing.assert_close(output.loss, -output.logits.log_softmax(-1)[[0, 1, 2], [0, 1, 1]].mean())
    output.loss.backward()
    assert [name for name, tensor in model.named_parameters() if tensor.grad is None] == []


def test_layers_above_last_pooled_layer_are_not_created(tiny_encoder):
    model = AIRealNetForAudioClassification.from_encoder(str(tiny_encoder), encoder_layers=2, pooled_layers=[1])
    assert len(model.network.encoder.layers) == 1


@pytest.mark.parametrize(("norm", "is_scale_invariant"), [("l1", True), ("l2", True), ("none", False)])
def test_norm_makes_logits_scale_invariant(tiny_encoder, norm, is_scale_invariant):
    head = AIRealNetForAudioClassification.from_encoder(str(tiny_encoder), norm=norm).network.head
    pooled = torch.randn(4, 32, generator=torch.Generator().manual_seed(0))
    assert torch.allclose(head(pooled)[0], head(7 * pooled)[0], atol=1e-5) == is_scale_invariant


def test_l1_normalization_scales_unit_norm_by_width():
    assert normalize(torch.tensor([1.0, -3.0]), 1).tolist() == [0.5, -1.5]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"norm": "l3"}, "norm"),
        ({"pooling": "max"}, "pooling"),
        ({"encoder_layers": 13}, "encoder_layers"),
        ({"encoder_layers": 4, "pooled_layers": [5]}, "pooled layer"),
        ({"pooled_layers": [0], "pooled_states": "feed_forward"}, "pooled layer"),
        ({"encoder_config": {"model_type": "bert"}}, "model_type"),
    ],
)
def test_invalid_setting_is_named_in_error(settings, message):
    with pytest.raises(ValueError, match=message):
        AIRealNetConfig(**settings)


def test_auto_class_loads_every_weight_and_saves_complete_directory(encoder, tmp_path):
    model = AIRealNetForAudioClassification.from_encoder(encoder[1], standardize=True).eval()
    model.network.head.mean.normal_()
    model.save_pretrained(tmp_path / "first")
    loaded = AutoModelForAudioClassification.from_pretrained(tmp_path / "first", trust_remote_code=True)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    loaded.save_pretrained(tmp_path / "second")
    assert {path.name for path in (tmp_path / "second").iterdir()} == {
        path.name for path in (tmp_path / "first").iterdir()
    }
    config = json.loads((tmp_path / "second" / "config.json").read_text())
    assert "AutoModelForAudioClassification" in config["auto_map"]
    assert str(tmp_path.parent) not in json.dumps(config)


def test_too_few_samples_are_rejected(tiny_encoder):
    with pytest.raises(ValueError, match="at least 560 samples"):
        AIRealNetForAudioClassification.from_encoder(str(tiny_encoder))(generate_waveforms(1, 399))
