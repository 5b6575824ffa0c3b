"""Small models in the shapes that other people publish."""

import json

import torch
from safetensors.torch import save_file
from transformers import Wav2Vec2Config, Wav2Vec2FeatureExtractor, Wav2Vec2ForSequenceClassification

PLAIN_CODE = """
import numpy as np
import torch
from transformers import PretrainedConfig, PreTrainedModel, SequenceFeatureExtractor

class Config(PretrainedConfig):
    model_type = "plain"

class Extractor(SequenceFeatureExtractor):
    def __init__(self, feature_size=1, sampling_rate=16000, padding_value=0.0, **kwargs):
        super().__init__(feature_size, sampling_rate, padding_value, **kwargs)

    def __call__(self, audio, **_):
        return {"input_values": torch.from_numpy(np.resize(audio, 64_600))}

class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.head = torch.nn.Linear(1, 2, bias=False)
        self.post_init()

    def forward(self, input_values):
        return {"logits": self.head(input_values.std(0).view(1, 1))}
"""


def save_model(directory, labels=("bonafide", "spoof"), rate_hz=16_000, model_class=Wav2Vec2ForSequenceClassification):
    torch.manual_seed(0)
    config = Wav2Vec2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16, conv_dim=[8] * 7,
        num_conv_pos_embeddings=8, num_conv_pos_embedding_groups=2, classifier_proj_size=8,
        initializer_range=0.5, tdnn_dim=[8] * 5, xvector_output_dim=16, id2label=dict(enumerate(labels)),
    )  # fmt: skip
    model_class(config).save_pretrained(directory)
    Wav2Vec2FeatureExtractor(sampling_rate=rate_hz).save_pretrained(directory)
    return str(directory)


def save_plain_model(directory, pickled=False, code=PLAIN_CODE):
    """Like DF Arena's: its own code under AutoModel, plain dicts in and out, and no batch axis.

    Its log-odds of spoof are 20 times the deviation of the first 64,600 samples, to which a shorter clip is tiled.
    """
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "plain.py").write_text(code)
    classes = {"AutoConfig": "plain.Config", "AutoModel": "plain.Model", "AutoFeatureExtractor": "plain.Extractor"}
    config = {"model_type": "plain", "auto_map": classes, "id2label": {"1": "bonafide", "0": "spoof"}}
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "preprocessor_config.json").write_text(json.dumps({"feature_extractor_type": "Extractor"}))
    weights = {"head.weight": torch.tensor([[10.0], [-10.0]])}
    if pickled:
        torch.save(weights, directory / "pytorch_model.bin")
    else:
        save_file(weights, directory / "model.safetensors")
    return str(directory)
