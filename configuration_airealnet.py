"""Every setting of an AIRealNet. The defaults are the published architecture, on wav2vec2-base.

By default the labels are in the order of our data: 0 is `HumanVoice` and 1 is `AIVoice`.
"""

from collections.abc import Collection
from typing import Any, ClassVar

from transformers import AutoConfig, PreTrainedConfig

from airealnet.extensions import CUSTOM_MODULE_KEY_PATTERN
from airealnet.labels import LABEL_ORDERS
from airealnet.network import ENCODERS, NORM_ORDERS
from airealnet.pooling import POOLING_MODULES
from airealnet.scoring import AGGREGATES

MIN_CHUNK_S = 1.0


class AIRealNetConfig(PreTrainedConfig):
    """The architecture, calibration and decision thresholds of an AIRealNet.

    Args:
        encoder_config: The encoder's own config, as an object or a dict. XLS-R is a `wav2vec2`.
        encoder_name: The source of its pretrained weights, for the record.
        encoder_layers: How many of its layers may run; all by default. None above the last pooled layer does.
        pooled_layers: The layers to pool, from 1; 0 is the first layer's input. The last layer by default.
        pooled_states: `hidden` for a layer's output, `feed_forward` for its intermediate activations.
        pooling: `mean`, `mean_std`, `attentive_stats`, or a key from `airealnet.extensions.register_module`.
        standardize: Whether pooled features are standardized by their training statistics, before the norm.
        norm: `l1`, `l2` or `none`, before the projection and again before the classifier.
        projection_size: The output width of the projection.
        backend: A key from `register_module` for a module that replaces the linear projection.
        dropout: The dropout probability on the pooled features.
        estimates_damage: Whether the head also estimates the degradation caused by noise and processing.
        voice_size: The width of the speaker embedding; 0 for none.
        voice_calibration: How speaker similarities become likelihood ratios; None until it is fitted.
        allow_int8: Whether the fast path may run the encoder's layers in int8.
        sampling_rate: The input rate in Hz, which must be 16,000.
        chunk_s: The maximum duration of speech in a chunk.
        context_s: The encoder's maximum input duration, if less. A chunk's score is then the mean of equal parts.
        aggregate: How chunk scores become one score: `mean`, `max` or `fusion`.
        calibration: The fields of `airealnet.calibration.Calibration`; None until it is fitted.
        calibrated_weights: The checksum of the calibrated weights. Both calibrations are dropped if they change.
        threshold: The threshold on `p_clone` that applies where `real_below` and `clone_above` are not set.
        real_below: The verdict is `real` below this `p_clone`.
        clone_above: The verdict is `clone` above this `p_clone`, and `uncertain` between the two.

    Raises:
        ValueError: If a setting is out of range.
    """

    model_type = "airealnet"
    keys_to_ignore_at_inference: ClassVar = ["embeddings", "hidden_states"]

    def __init__(
        self,
        encoder_config: dict[str, Any] | PreTrainedConfig | None = None,
        encoder_name: str | None = None,
        encoder_layers: int | None = None,
        pooled_layers: Collection[int] | None = None,
        pooled_states: str = "hidden",
        pooling: str = "mean",
        standardize: bool = False,
        norm: str = "l1",
        projection_size: int = 256,
        dropout: float = 0.0,
        allow_int8: bool = False,
        sampling_rate: int = 16_000,
        chunk_s: float = 12.0,
        context_s: float | None = None,
        aggregate: str = "mean",
        calibration: dict[str, float] | None = None,
        threshold: float = 0.5,
        real_below: float | None = None,
        clone_above: float | None = None,
        estimates_damage: bool = False,
        calibrated_weights: str | None = None,
        backend: str | None = None,
        voice_size: int = 0,
        voice_calibration: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(encoder_config, PreTrainedConfig):
            encoder_config = encoder_config.to_dict()
        encoder_settings = {"model_type": "wav2vec2", **(encoder_config or {})}
        require_choice("the encoder's model_type", encoder_settings["model_type"], ENCODERS)
        encoder_settings = AutoConfig.for_model(**encoder_settings).to_dict()
        self.encoder_config = {key: value for key, value in encoder_settings.items() if not key.startswith("_")}
        self.encoder_name = encoder_name

        layer_count = self.encoder_config["num_hidden_layers"]
        self.encoder_layers = layer_count if encoder_layers is None else encoder_layers
        require_choice("encoder_layers", self.encoder_layers, range(layer_count + 1))
        self.pooled_layers = sorted(set(pooled_layers or [self.encoder_layers]))
        self.pooled_states = require_choice("pooled_states", pooled_states, ("hidden", "feed_forward"))
        first_layer = 0 if pooled_states == "hidden" else 1
        for layer in self.pooled_layers:
            require_choice("a pooled layer", layer, range(first_layer, self.encoder_layers + 1))
        if not CUSTOM_MODULE_KEY_PATTERN.fullmatch(pooling):
            require_choice("pooling", pooling, POOLING_MODULES)
        self.pooling = pooling
        self.standardize = standardize
        self.norm = require_choice("norm", norm, NORM_ORDERS)
        self.projection_size = projection_size
        if backend is not None and not CUSTOM_MODULE_KEY_PATTERN.fullmatch(backend):
            raise ValueError(f"backend must be None or a key from register_module, got {backend!r}")
        self.backend = backend
        self.dropout = dropout
        self.estimates_damage = estimates_damage
        self.voice_size = voice_size
        self.allow_int8 = allow_int8

        self.sampling_rate = require_choice("sampling_rate", sampling_rate, (16_000,))
        if min(chunk_s, chunk_s if context_s is None else context_s) < MIN_CHUNK_S:
            raise ValueError(f"chunk_s and context_s must be at least {MIN_CHUNK_S}, got {chunk_s} and {context_s}")
        self.chunk_s = chunk_s
        self.context_s = context_s
        self.aggregate = require_choice("aggregate", aggregate, AGGREGATES)
        self.calibration = calibration
        self.voice_calibration = voice_calibration
        self.calibrated_weights = calibrated_weights
        self.threshold = threshold
        self.real_below = real_below
        self.clone_above = clone_above

        kwargs.setdefault("id2label", dict(enumerate(LABEL_ORDERS["data"])))
        kwargs.setdefault("label2id", {label: int(index) for index, label in kwargs["id2label"].items()})
        super().__init__(**kwargs)


def require_choice[Value](name: str, value: Value, choices: Collection[Any]) -> Value:
    """Return `value`, or raise ValueError if it is not in `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, got {value!r}")
    return value
