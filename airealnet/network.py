"""AIRealNet in plain torch: encoder, pooling over time, norm, projection, norm and linear classifier.

It does not import transformers, which takes longer than loading the weights and scoring a voice note.
"""

from collections.abc import Mapping
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from airealnet.config import ModelConfig
from airealnet.conformer import ConformerEncoder
from airealnet.extensions import get_custom_module
from airealnet.layers import create_length_mask, standardize_over_time
from airealnet.pooling import POOLING_MODULES
from airealnet.wav2vec2 import Wav2Vec2Encoder
from airealnet.weights import convert_source_tensors, get_source_names

ENCODERS: dict[str, type[Wav2Vec2Encoder | ConformerEncoder]] = {
    "wav2vec2": Wav2Vec2Encoder,
    "hubert": Wav2Vec2Encoder,
    "wavlm": Wav2Vec2Encoder,
    "wav2vec2-bert": ConformerEncoder,
}
NORM_ORDERS = {"l1": 1, "l2": 2, "none": None}
# Limits the influence of a feature that had almost no variance in training.
MAX_STANDARD_SCORE = 5.0


def convert_encoder_weights(encoder: nn.Module, pretrained: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a state dict for `encoder` from the state dict of the corresponding transformers model."""
    weights = {}
    for name, target in encoder.state_dict().items():
        sources = [pretrained[source_name].detach().float().numpy() for source_name in get_source_names(name)]
        weights[name] = torch.from_numpy(convert_source_tensors(sources, target.ndim))
    return weights


def normalize(vectors: Tensor, order: int | None) -> Tensor:
    """Scale to the norm of a vector of ones. At unit norm the entries, and so the gradients, would be tiny."""
    if order is None:
        return vectors
    return F.normalize(vectors.float(), order, -1) * vectors.shape[-1] ** (1 / order)


class Head(nn.Module):
    """Maps pooled features to logits, a degradation estimate and a speaker embedding.

    The buffers `damage` and `voice` are affine maps of the embedding whose last column is the bias. They are fitted
    in closed form, and are not parameters because distributed training would wait for their gradients.
    """

    mean: Tensor
    deviation: Tensor
    damage: Tensor | None
    voice: Tensor | None

    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self.order = NORM_ORDERS[config.norm]
        self.standardizes = config.standardize
        if self.standardizes:
            self.register_buffer("mean", torch.zeros(width))
            self.register_buffer("deviation", torch.ones(width))
        self.dropout = nn.Dropout(config.dropout)
        projection_class = get_custom_module(config.backend) if config.backend else nn.Linear
        self.projection = projection_class(width, config.projection_size)
        self.classifier = nn.Linear(config.projection_size, len(config.id2label))
        self.register_buffer("damage", torch.zeros(width + 1) if config.estimates_damage else None)
        self.register_buffer("voice", torch.zeros(config.voice_size, width + 1) if config.voice_size else None)

    def reset_parameters(self) -> None:
        if self.standardizes:
            nn.init.zeros_(self.mean)
            nn.init.ones_(self.deviation)
        for buffer in (self.damage, self.voice):
            if buffer is not None:
                nn.init.zeros_(buffer)

    def embed(self, pooled: Tensor) -> Tensor:
        """Standardize and normalize pooled features."""
        if self.standardizes:
            pooled = ((pooled - self.mean) / self.deviation).clamp(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)
        return normalize(pooled, self.order)

    def classify(self, embeddings: Tensor) -> Tensor:
        """Return the logits, [..., labels]."""
        return self.classifier(normalize(self.projection(self.dropout(embeddings)), self.order))

    def estimate_degradation(self, embeddings: Tensor) -> Tensor:
        """Return how much evidence noise or processing has removed, [..., 1]; zero without `damage`."""
        if self.damage is None:
            return torch.zeros_like(embeddings[..., :1])
        # A matrix product with one column is split between threads by rows, which changes its rounding.
        return (embeddings * self.damage[:-1]).sum(-1, keepdim=True) + self.damage[-1]

    def project_voice(self, embeddings: Tensor) -> Tensor:
        """Return the speaker embedding, [..., voice_size], not normalized."""
        if self.voice is None:
            return embeddings[..., :0]
        return F.linear(F.pad(embeddings, (0, 1), value=1.0), self.voice)

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        embeddings = self.embed(pooled)
        return self.classify(embeddings), self.estimate_degradation(embeddings), self.project_voice(embeddings)


class AIRealNet(nn.Module):
    """The whole network. Waveforms are [batch, samples], and samples past a clip's length have no effect on it.

    Args:
        config: The model's config.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        encoder_config = SimpleNamespace(**config.encoder_config)
        encoder_class = ENCODERS[encoder_config.model_type]
        self.pooled_layers = list(config.pooled_layers)
        self.pools_hidden = config.pooled_states == "hidden"
        self.encoder = encoder_class(encoder_config, max(self.pooled_layers), self.pools_hidden)
        state_width = encoder_config.hidden_size if self.pools_hidden else encoder_config.intermediate_size
        states_per_layer = 1 if self.pools_hidden else encoder_class.FEED_FORWARD_BLOCKS_PER_LAYER
        pooling_class = POOLING_MODULES.get(config.pooling) or get_custom_module(config.pooling)
        pooling_modules = [pooling_class(state_width) for _ in range(states_per_layer * len(self.pooled_layers))]
        self.pooling = nn.ModuleList(pooling_modules)
        self.pooled_width: int = sum(module.output_width for module in pooling_modules)
        self.head = Head(config, self.pooled_width)
        self.gradient_checkpointing = False

    def compute_states(
        self, waveforms: Tensor, lengths: Tensor | None = None, hidden_states: list[Tensor] | None = None
    ) -> tuple[list[Tensor], Tensor | None]:
        """Return the frame sequences to pool and their padding mask.

        The first layer's input and every layer's output are appended to `hidden_states`.
        """
        samples = waveforms.float()[..., None]
        samples = standardize_over_time(samples, create_length_mask(lengths, samples.shape[1]))
        frames, mask = self.encoder.embed(samples[..., 0], lengths)
        positions = self.encoder.compute_positions(frames)
        states = [frames] if 0 in self.pooled_layers else []
        for layer_number, layer in enumerate(self.encoder.layers, 1):
            if hidden_states is not None:
                hidden_states.append(frames)
            if self.gradient_checkpointing and self.training:
                frames, activations = checkpoint(layer, frames, positions, mask, use_reentrant=False)
            else:
                frames, activations = layer(frames, positions, mask)
            if layer_number == len(self.encoder.layers):
                frames = self.encoder.normalize_output(frames)
            if layer_number in self.pooled_layers:
                states += [frames] if self.pools_hidden else activations
        if hidden_states is not None:
            hidden_states.append(frames)
        return states, mask

    def pool(
        self,
        waveforms: Tensor,
        lengths: Tensor | None = None,
        spans: Tensor | None = None,
        hidden_states: list[Tensor] | None = None,
    ) -> Tensor:
        """Return [batch, spans, pooled_width] features.

        `spans` is [batch, spans, 2], with each span's start and end as fractions of its clip. The default is one
        span that covers the clip.
        """
        states, mask = self.compute_states(waveforms, lengths, hidden_states)
        frame_count = states[0].shape[1]
        index = torch.arange(frame_count, device=waveforms.device)[None, None]
        fraction = (index + 0.5) / (frame_count if mask is None else mask.sum(1)[:, None, None])
        span_mask = fraction < 1 if spans is None else (fraction >= spans[..., :1]) & (fraction < spans[..., 1:])
        span_mask = span_mask.expand(waveforms.shape[0], -1, -1)
        with torch.autocast(waveforms.device.type, enabled=False):
            pooled = [pooling(state.float(), span_mask) for pooling, state in zip(self.pooling, states, strict=True)]
        return torch.cat(pooled, -1)

    def forward(
        self, waveforms: Tensor, lengths: Tensor | None = None, spans: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits, the degradation and the speaker embedding, each as [batch, spans, width]."""
        pooled = self.pool(waveforms, lengths, spans)
        with torch.autocast(waveforms.device.type, enabled=False):
            return self.head(pooled)
