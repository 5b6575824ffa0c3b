"""Encoders and data small enough to train on in a test."""

import pandas as pd
import torch
from transformers import AutoConfig, AutoModel

from configuration_airealnet import AIRealNetConfig

TINY_FLAGS = ["--pooled-layers", "2", "--crop-s", "2", "--no-augment"]
STEP_FLAGS = ["--steps", "6", "--batch-size", "8", "--validate-every", "3"]
LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
WAVEFORM = {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2}
PRE_NORM = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
ENCODER_VARIANTS = {
    "wav2vec2": {"model_type": "wav2vec2", **WAVEFORM},
    "xls-r": {"model_type": "wav2vec2", **WAVEFORM, **PRE_NORM},
    "hubert": {"model_type": "hubert", **WAVEFORM, "feat_proj_layer_norm": False},
    "wavlm": {"model_type": "wavlm", **WAVEFORM, "num_buckets": 32, "max_bucket_distance": 40},
    "wavlm-large": {"model_type": "wavlm", **WAVEFORM, **PRE_NORM},
    "w2v-bert": {"model_type": "wav2vec2-bert"},
}


def create_pretrained_encoder(name):
    """transformers' own model, with every weight random, so that none can be left out unnoticed."""
    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model(**LAYERS, **ENCODER_VARIANTS[name])).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1)
    return model


def create_int8_config(**settings):
    """The smallest model with the default detector's architecture whose layers are wide enough for int8."""
    encoder_config = {"model_type": "wav2vec2-bert", **LAYERS, "hidden_size": 256, "intermediate_size": 256}
    defaults = {"pooled_layers": [1], "pooled_states": "feed_forward", "projection_size": 8, "allow_int8": True}
    return AIRealNetConfig(encoder_config, **defaults | settings)


def write_small_manifest(speech_rows, directory, train=6, validation=2):
    """The shortest few clips of each class."""
    by_length = speech_rows.sort_values(["seconds", "path"])
    counts = {"train": train, "validation": validation}
    parts = [by_length[by_length.split == split].groupby("label").head(count) for split, count in counts.items()]
    pd.concat(parts).to_csv(directory / "manifest.csv", index=False)
    return directory / "manifest.csv"
