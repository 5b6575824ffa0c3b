"""AIRealNet as a transformers model. Saving one writes a directory that runs without our package."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, PreTrainedModel, Wav2Vec2FeatureExtractor
from transformers.utils import ModelOutput, cached_file

from airealnet.extensions import CUSTOM_MODULES
from airealnet.labels import clone_index
from airealnet.layers import create_length_mask, standardize_over_time
from airealnet.network import AIRealNet, convert_encoder_weights
from airealnet.pipeline import TASK, AIRealNetPipeline, register_model_pipeline
from airealnet.serialization import (
    compute_weights_checksum,
    copy_model_records,
    drop_stale_calibration,
    matches_checksum,
    write_flat_code,
)
from airealnet.vad import VAD_FILE, VAD_LICENSE_FILE, generate_dither, locate_vad_files
from configuration_airealnet import AIRealNetConfig

NUMPY_REQUIREMENTS = ("numpy>=2", "av>=19", "soxr>=1", "onnxruntime>=1.22", "httpx2", "networkx>=3.4")
REQUIREMENTS = ("torch>=2.13", "transformers>=5.27", *NUMPY_REQUIREMENTS)
MIN_SAMPLES = 560
FEATURE_ENCODER_PREFIXES = ("front_end.", "input_norm.", "input_projection.")
HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")


@dataclass
class AIRealNetOutput(ModelOutput):
    """The output of `AIRealNetForAudioClassification`.

    Attributes:
        loss: The cross-entropy, if labels were given.
        logits: The raw logits, in the order of `config.id2label`.
        hidden_states: The first layer's input and each layer's output. If intermediate activations are pooled, the
            last layer stops before its final projection.
        embeddings: The pooled features after the first norm.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    embeddings: Tensor | None = None


class AIRealNetForAudioClassification(PreTrainedModel):
    """A speech encoder with a pooling layer and a head that tells a human voice from a clone.

    Args:
        config: The architecture and the calibration.
    """

    config_class = AIRealNetConfig
    base_model_prefix = "airealnet"
    main_input_name = "input_values"
    input_modalities = "audio"
    supports_gradient_checkpointing = True
    pipeline_class = AIRealNetPipeline

    def __init__(self, config: AIRealNetConfig) -> None:
        super().__init__(config)
        self.network = AIRealNet(config)
        self._hub_options: dict[str, Any] = {}
        self._loaded_checksum: str | None = None
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if callable(reset_parameters := getattr(module, "reset_parameters", None)):
            reset_parameters()

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """Load as any transformers model does, then drop a stale calibration and apply a new label order."""
        loaded = super().from_pretrained(*args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model._hub_options = {name: kwargs[name] for name in HUB_OPTIONS if kwargs.get(name) is not None}
        if model.name_or_path:
            model._finish_loading()
        return loaded

    def _finish_loading(self) -> None:
        drop_stale_calibration(self.config, self.network)
        stored_config, _ = AIRealNetConfig.get_config_dict(self.name_or_path, **self._hub_options)
        with suppress(ValueError):  # Labels other than real and clone mean a different task.
            # Fine-tuning recipes pass the dataset's label order, so the classifier's rows are reordered to match.
            if clone_index(stored_config["id2label"]) != clone_index(self.config.id2label):
                for weight in self.network.head.classifier.parameters():
                    weight.data = weight.data.flip(0)
        self._loaded_checksum = compute_weights_checksum(self.network)
        is_calibrated = self.config.calibration or self.config.voice_calibration
        self.config.calibrated_weights = self._loaded_checksum if is_calibrated else None

    def find_checkpoint_file(self, name: str) -> Path | None:
        """Return the file `name` from the directory or Hub revision of the weights, or None if there is none."""
        if not self.name_or_path:
            return None
        try:
            return Path(cached_file(self.name_or_path, name, **self._hub_options))
        except OSError:
            return None

    def get_vad_file(self, name: str) -> Path:
        """Return the checkpoint's voice activity file `name`, or the package's for a new model."""
        if not self.name_or_path:
            return locate_vad_files()[name]
        return Path(cached_file(self.name_or_path, name, **self._hub_options))

    @classmethod
    def from_encoder(cls, encoder: str, **settings: Any) -> Self:
        """Create a model with a new head on a pretrained encoder.

        Args:
            encoder: The encoder's Hub id or directory.
            **settings: Arguments of `AIRealNetConfig`.

        Returns:
            The model, in fp32.
        """
        encoder_name = Path(encoder).name if Path(encoder).exists() else encoder
        encoder_config = AutoConfig.from_pretrained(encoder, trust_remote_code=False)
        model = cls(AIRealNetConfig(encoder_config, encoder_name, **settings))
        encoder_config.num_hidden_layers = max(model.config.pooled_layers)
        pretrained = AutoModel.from_pretrained(encoder, config=encoder_config, dtype=torch.float32)
        weights = pretrained.state_dict()
        for name, module in pretrained.named_modules():
            if nn.utils.parametrize.is_parametrized(module):
                weights[f"{name}.weight"] = module.weight.detach()
        model.network.encoder.load_state_dict(convert_encoder_weights(model.network.encoder, weights))
        return model

    @classmethod
    def from_network(cls, network: AIRealNet, settings: dict[str, Any]) -> Self:
        """Wrap a network without copying its weights.

        Args:
            network: The network.
            settings: The content of its `config.json`.

        Returns:
            The model, without any calibration that was fitted for other weights.
        """
        with torch.device("meta"):
            model = cls(AIRealNetConfig.from_dict(dict(settings)))
        model.network = network
        drop_stale_calibration(model.config, network)
        return model

    def freeze_feature_encoder(self) -> None:
        """Disable gradients for the layers that turn the waveform into frames."""
        for name, weight in self.network.encoder.named_parameters():
            if name.startswith(FEATURE_ENCODER_PREFIXES):
                weight.requires_grad_(False)

    def freeze_base_model(self) -> None:
        """Disable gradients for the whole encoder."""
        self.network.encoder.requires_grad_(False)

    def forward(
        self,
        input_values: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> AIRealNetOutput | tuple[Any, ...]:
        """Classify a batch of clips.

        Args:
            input_values: 16 kHz waveforms at any level, [batch, samples], padded on the right.
            attention_mask: 1 for audio and 0 for padding, in the same shape.
            labels: Class indices in the order of `config.id2label`.
            output_hidden_states: Whether to return each layer's output.
            return_dict: Whether to return an `AIRealNetOutput` instead of a tuple.

        Returns:
            The raw logits and the embeddings, with the loss if there are `labels`.

        Raises:
            ValueError: If a clip is shorter than `MIN_SAMPLES`.
        """
        sample_count = input_values.shape[-1]
        lengths = None if attention_mask is None else attention_mask.sum(-1).long()
        if (sample_count if lengths is None else lengths.min()) < MIN_SAMPLES:
            raise ValueError(f"a clip must have at least {MIN_SAMPLES} samples")
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        hidden_states: list[Tensor] | None = [] if output_hidden_states else None
        samples = standardize_over_time(input_values.float()[..., None], create_length_mask(lengths, sample_count))
        # The trainer and the pipeline add the same dither.
        dither = torch.from_numpy(np.resize(generate_dither(), sample_count)).to(samples.device)
        pooled = self.network.pool(samples[..., 0] + dither, lengths, None, hidden_states)[:, 0]
        with torch.autocast(pooled.device.type, enabled=False):
            embeddings = self.network.head.embed(pooled)
            logits = self.network.head.classify(embeddings)
        loss = None if labels is None else F.cross_entropy(logits, labels.view(-1))
        output = AIRealNetOutput(loss, logits, None if hidden_states is None else tuple(hidden_states), embeddings)
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()

    def save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        """Save the weights with the code, feature extractor, voice activity model, requirements and records.

        Args:
            save_directory: The output directory.
            *args: Further arguments of `PreTrainedModel.save_pretrained`.
            **kwargs: Its keyword arguments.

        Raises:
            OSError: If a file cannot be written.
        """
        drop_stale_calibration(self.config, self.network)
        self.config.auto_map = {
            "AutoConfig": "configuration_airealnet.AIRealNetConfig",
            "AutoModel": f"modeling_airealnet.{type(self).__name__}",
            "AutoModelForAudioClassification": f"modeling_airealnet.{type(self).__name__}",
        }
        pipeline = {"impl": f"pipeline_airealnet.{AIRealNetPipeline.__name__}", "type": "audio"}
        self.config.custom_pipelines = {TASK: {**pipeline, "pt": ["AutoModelForAudioClassification"]}}
        directory = Path(save_directory)
        directory.mkdir(parents=True, exist_ok=True)
        custom_keys = [key for key in (self.config.pooling, self.config.backend) if key in CUSTOM_MODULES]
        write_flat_code(__name__, directory, True, {key: CUSTOM_MODULES[key] for key in custom_keys})
        for name in (VAD_FILE, VAD_LICENSE_FILE):
            source_path = self.get_vad_file(name)
            if source_path.resolve() != (directory / name).resolve():
                shutil.copyfile(source_path, directory / name)
        (directory / "requirements.txt").write_text("\n".join(REQUIREMENTS) + "\n")
        extractor = Wav2Vec2FeatureExtractor(sampling_rate=self.config.sampling_rate, return_attention_mask=True)
        extractor.save_pretrained(directory)
        weights_changed = not matches_checksum(self.network, self._loaded_checksum)
        copy_model_records(self.find_checkpoint_file, directory, weights_changed)
        try:
            super().save_pretrained(save_directory, *args, **kwargs)
        except SafetensorError as error:  # safetensors reports a full disk with its own exception type.
            raise OSError(f"the weights could not be written to {directory}: {error}") from error
        for weights_path in directory.glob("*.safetensors"):  # safetensors creates them with mode 0600.
            shutil.copymode(directory / "requirements.txt", weights_path)


register_model_pipeline()
