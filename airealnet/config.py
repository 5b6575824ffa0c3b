"""The type of a model's config, for the modules that run without transformers."""

from typing import Any, Protocol


class ModelConfig(Protocol):
    """An `AIRealNetConfig`, which documents the attributes, or a namespace with the content of `config.json`."""

    encoder_config: dict[str, Any]
    encoder_name: str | None
    pooled_layers: list[int]
    pooled_states: str
    pooling: str
    standardize: bool
    norm: str
    projection_size: int
    backend: str | None
    dropout: float
    estimates_damage: bool
    voice_size: int
    voice_calibration: dict[str, Any] | None
    allow_int8: bool
    chunk_s: float
    context_s: float | None
    aggregate: str
    calibration: dict[str, float] | None
    calibrated_weights: str | None
    threshold: float
    real_below: float | None
    clone_above: float | None
    id2label: Any
