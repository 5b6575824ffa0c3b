"""The model that a run starts from: a new head on a pretrained encoder, or a trained detector."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from airealnet.extensions import register_module
from airealnet.labels import LABEL_ORDERS, clone_index
from configuration_airealnet import AIRealNetConfig
from modeling_airealnet import AIRealNetForAudioClassification
from real_or_clone.checkpoint import Checkpoint
from real_or_clone.encoders import load_pretrained_encoder_weights
from real_or_clone.export import create_hub_model
from real_or_clone.training.settings import MODEL_SETTINGS, Settings
from real_or_clone.utils.imports import import_object


def create_initial_model(settings: Settings, checkpoint: Checkpoint | None) -> AIRealNetForAudioClassification:
    """Return a trainable copy of `checkpoint`, or else a new model of the architecture in `settings`."""
    torch.manual_seed(settings.seed)
    if checkpoint:
        model = create_hub_model(checkpoint)
        # The checkpoint's weights are memory-mapped from its file, which training must not modify.
        weights = {name: weight.clone() for name, weight in model.network.state_dict().items()}
        model.network.load_state_dict(weights, assign=True)
        return model.requires_grad_(True)
    architecture: dict[str, Any] = {name: getattr(settings, name) for name in MODEL_SETTINGS} | {
        "encoder_layers": max(settings.pooled_layers, default=None),
        "estimates_damage": settings.fits_ridge,
        "pooling": _resolve_module(settings.pooling),
        "backend": _resolve_module(settings.backend) or None,
        "id2label": dict(enumerate(LABEL_ORDERS[settings.label_order])),
    }
    encoder_config = AutoConfig.from_pretrained(settings.encoder, trust_remote_code=False)
    name = Path(settings.encoder).name if Path(settings.encoder).exists() else settings.encoder
    model = AIRealNetForAudioClassification(AIRealNetConfig(encoder_config, name, **architecture))
    if (encoder_weights := load_pretrained_encoder_weights(settings.encoder, model.network.encoder)) is None:
        return AIRealNetForAudioClassification.from_encoder(settings.encoder, **architecture)
    model.network.encoder.load_state_dict(encoder_weights)
    return model


def inherit_architecture(settings: Settings, checkpoint: Checkpoint) -> Settings:
    """Return `settings` with the architecture of `checkpoint`."""
    config = checkpoint.config
    architecture: dict[str, Any] = {name: getattr(config, name) for name in MODEL_SETTINGS} | {
        "context_s": config.context_s or config.chunk_s,
        "backend": config.backend or "",
        "encoder": config.encoder_name or "",
        "label_order": "data" if clone_index(config.id2label) == 1 else "card",
        "voice_size": config.voice_size or settings.voice_size,
    }
    return dataclasses.replace(settings, **architecture)


def _resolve_module(name: str) -> str:
    """Return the config's value for a built-in module's name or a user's `MODULE:CLASS`."""
    return register_module(import_object(name)) if ":" in name else name
