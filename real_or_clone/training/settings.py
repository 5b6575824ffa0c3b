"""The settings of a training run: `settings/default.toml`, overridden by another file and then by flags."""

import argparse
import tomllib
import typing
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from real_or_clone.utils.files import read_toml

SETTINGS_DIRECTORY = Path(__file__).parents[1] / "settings"
DEFAULT_SETTINGS_PATH = SETTINGS_DIRECTORY / "default.toml"
MODEL_SETTINGS = (
    "pooled_layers",
    "pooled_states",
    "pooling",
    "backend",
    "standardize",
    "norm",
    "dropout",
    "allow_int8",
    "context_s",
)
ARCHITECTURE_SETTINGS = {*MODEL_SETTINGS, "encoder", "label_order"}
FIXED_POOLINGS = ("mean", "mean_std")
GRADIENT_SETTINGS = {"steps", "batch_size", "learning_rate", "weight_decay", "validate_every", "validation_share"}


def _define(description: str, low: float | None = None, high: float | None = None, choices: Any = None) -> Any:
    return field(metadata={"help": description, "low": low, "high": high, "choices": choices})


@dataclass(frozen=True)
class Settings:
    """Everything but the data that determines a trained model. `read_settings` creates one.

    Raises:
        ValueError: If a value has the wrong type or is out of range.
    """

    encoder: str = _define("A wav2vec2, XLS-R, HuBERT, WavLM or Wav2Vec2-BERT model: a Hub id or a directory.")
    pooled_layers: list[int] = _define("The layers to pool, from 1. Layers above the last one are not run.")
    pooled_states: str = _define("The layers' outputs, or their inner activations.", choices=("hidden", "feed_forward"))
    pooling: str = _define("mean, mean_std, attentive_stats, or your own module as MODULE:CLASS.")
    backend: str = _define("Your own module as MODULE:CLASS, in place of the head's linear projection.")
    standardize: bool = _define("Standardize the pooled features with their statistics on the training clips.")
    norm: str = _define("The norm before the projection and before the classifier.", choices=("l1", "l2", "none"))
    dropout: float = _define("The dropout probability of the pooled features.", 0, 0.95)
    allow_int8: bool = _define("Let the fast path run the encoder's layers in int8.")
    context_s: float = _define("The encoder's longest input in inference; at most the training clips' length.", 1, 12)
    label_order: str = _define("data has real first; card has clone first, as published.", choices=("data", "card"))
    voice_size: int = _define("The dimension of the speaker embedding fitted with a ridge head; 0 for none.", 0)

    head: str = _define("How the head is fitted.", choices=("ridge", "gradient"))
    ridge_strength: float = _define("The ridge penalty. A higher one keeps an adapted head nearer its start.", 0.001)
    trainable_layers: int = _define("The number of top layers to fine-tune fully; 0 for none.", 0)
    cached_views: int = _define("Views per clip whose features are computed once; 0 for new views at each step.", 0)
    augment: bool = _define("Apply the steps of the augmentation table.")
    min_crop_s: float = _define("The shortest crop.", 0.25)
    crop_s: float = _define("The longest crop.", 0.25)
    balance_by: list[str] = _define("Within a class, large groups by these columns are down-weighted.")

    lora_rank: int = _define("Fine-tune every linear layer of the encoder with updates of this rank; 0 for none.", 0)
    lora_learning_rate: float = _define("The peak learning rate of the low-rank updates.", 0)
    lora_scale: float = _define("The factor on the low-rank updates when they are merged.", 0, 1)
    anchor_weight: float = _define("The weight of the distance from the pretrained features of the clean clip.", 0)
    calibration_folds: int = _define("Extra LoRA runs, each of which holds out one of 5 folds for calibration.", 0, 5)

    steps: int = _define("Optimizer steps. Without LoRA, naming any optimizer setting selects head = gradient.", 1)
    batch_size: int = _define("Examples per step, over all processes.", 2)
    learning_rate: float = _define("The head's peak learning rate.", 0)
    encoder_learning_rate: float = _define("The peak learning rate of trainable_layers.", 0)
    weight_decay: float = _define("AdamW's weight decay.", 0)
    label_smoothing: float = _define("The label smoothing of the cross-entropy.", 0, 0.5)
    augmentations_per_clip: int = _define("Store and reuse this many augmentations of a clip; 0 for always new.", 0)
    mixed_precision: str = _define("auto is the fastest that the hardware supports.", choices=("auto", "no", "bf16"))
    seed: int = _define("The seed of the initial weights and the batches.", 0)
    view_seed: int = _define("The seed of the augmentation, the folds and a held-out validation split.", 0)

    validate_every: int = _define("Steps between validations, and between saves to resume from.", 1)
    train_on_validation: bool = _define("Treat validation rows as training rows, and calibrate on held-out folds.")
    validation_share: float = _define("The fraction of training rows held out if there is no validation.", 0.01, 0.5)
    false_alarm_rate: float = _define("The fraction of held-out real speech that may be called clone.", 1e-4, 0.5)
    miss_rate: float = _define("The fraction of held-out clones that may be called real.", 1e-4, 0.5)

    effects: dict[str, Any] = _define("User-defined effects by name, as `register_effects` takes them.")
    augmentation: dict[str, dict[str, float]] = _define("For each step, the probability of each effect.")

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            low, high, choices = map(setting.metadata.get, ("low", "high", "choices"))
            if not _has_type(value, setting.type):
                type_name = setting.type if typing.get_args(setting.type) else getattr(setting.type, "__name__", "")
                raise ValueError(f"{setting.name} must be of type {type_name}, got {value!r}")
            if choices and value not in choices:
                raise ValueError(f"{setting.name} must be one of {', '.join(choices)}, got {value!r}")
            if low is not None and not value >= low:
                raise ValueError(f"{setting.name} must be at least {low}, got {value}")
            if high is not None and value > high:
                raise ValueError(f"{setting.name} must be at most {high}, got {value}")
        if self.lora_rank and not self.fits_ridge:
            raise ValueError(
                "lora_rank requires head = ridge, trainable_layers = 0, cached_views of at least 1, a pooling of "
                "mean or mean_std, and no backend"
            )

    @property
    def caches_features(self) -> bool:
        """Whether the pretrained encoder's features are computed once, for a fixed set of views."""
        return self.trainable_layers == 0 and self.cached_views > 0 and self.pooling in FIXED_POOLINGS

    @property
    def fits_ridge(self) -> bool:
        """Whether the head is fitted by ridge regression."""
        return self.caches_features and self.head == "ridge" and not self.backend


def _has_type(value: Any, expected_type: Any) -> bool:
    if container := typing.get_origin(expected_type):
        elements = value.values() if isinstance(value, dict) else value
        element_type = typing.get_args(expected_type)[-1]
        return isinstance(value, container) and all(_has_type(element, element_type) for element in elements)
    return expected_type in (Any, type(value)) or (expected_type is float and type(value) is int)


def list_bundled_settings() -> dict[str, Path]:
    """Return the paths of the package's settings files by name."""
    return {path.stem: path for path in sorted(SETTINGS_DIRECTORY.glob("*.toml"))}


def read_settings(name_or_path: str | Path = "default", **overrides: Any) -> Settings:
    """Read the settings of a training run.

    Args:
        name_or_path: The name of a bundled settings file, or the path of a TOML file.
        **overrides: Values that replace the file's. In both, a step of `augmentation` replaces the default step of
            that name, and a new step runs after the default ones.

    Returns:
        The validated settings.

    Raises:
        ValueError: If the file is not TOML, or a name or value is invalid.
    """
    path = list_bundled_settings().get(str(name_or_path), Path(name_or_path))
    values = tomllib.loads(DEFAULT_SETTINGS_PATH.read_text("utf-8"))
    layers = [{} if path == DEFAULT_SETTINGS_PATH else read_toml(path), overrides]
    changes = layers[0] | overrides
    # A ridge head on a frozen encoder takes no optimizer steps, so it would silently ignore those settings.
    if changes.keys() & GRADIENT_SETTINGS and not changes.get("lora_rank"):
        values["head"] = "gradient"
    for layer in layers:
        for name, value in layer.items():
            values[name] = values[name] | value if type(values.get(name)) is type(value) is dict else value
    if unknown_names := values.keys() - {setting.name for setting in fields(Settings)}:
        raise ValueError(f"there is no setting named {', '.join(sorted(unknown_names))}")
    return Settings(**values)


def add_setting_flags(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each setting that is not a table. Only the flags that are passed appear in the namespace."""
    group = parser.add_argument_group("settings")
    defaults = read_settings()
    for setting in fields(Settings):
        options: dict[str, Any] = {"type": setting.type, "choices": setting.metadata["choices"]}
        if typing.get_origin(setting.type) is dict:
            continue
        if setting.type is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif typing.get_origin(setting.type) is list:
            options = {"type": typing.get_args(setting.type)[0], "nargs": "*"}
        description = f"{setting.metadata['help']} [{getattr(defaults, setting.name)}]"
        group.add_argument(
            f"--{setting.name.replace('_', '-')}", default=argparse.SUPPRESS, help=description, **options
        )
