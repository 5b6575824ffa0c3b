"""The encoders whose input is the raw waveform: wav2vec2, XLS-R, HuBERT and WavLM."""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from airealnet.layers import (
    ChannelsLastConv1d,
    FeedForward,
    SelfAttention,
    average_over_time,
    cast_to_float64,
    compute_frame_distances,
    convolve_over_time,
    create_length_mask,
)

# On a CPU the convolutions run on this many frames at a time, so that their activations stay in the cache.
TILE_FRAMES = 100


class StridedConvolution(nn.Module):
    """A convolution computed as a matrix product with its input patches, which is much faster on a CPU."""

    def __init__(self, config: SimpleNamespace, index: int) -> None:
        super().__init__()
        self.kernel_size = config.conv_kernel[index]
        self.stride = config.conv_stride[index]
        input_width = config.conv_dim[index - 1] if index else 1
        self.conv = nn.Linear(self.kernel_size * input_width, config.conv_dim[index], bias=config.conv_bias)
        self.has_frame_norm = config.feat_extract_norm == "layer"
        if self.has_frame_norm or index == 0:
            self.layer_norm = nn.LayerNorm(config.conv_dim[index])

    def extract_patches(self, frames: Tensor) -> Tensor:
        return frames.unfold(1, self.kernel_size, self.stride).mT.flatten(2)

    def forward(self, frames: Tensor) -> Tensor:
        frames = self.conv(self.extract_patches(frames).contiguous())
        return F.gelu(self.layer_norm(frames) if self.has_frame_norm else frames)

    def fold_group_norm(self, samples: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return each clip's weight and bias for the first layer, with its group norm folded in.

        A channel's mean and variance over time follow from the mean and covariance of the 10-sample patches.
        """
        patches = cast_to_float64(self.extract_patches(samples))
        counts = None if lengths is None else (lengths - self.kernel_size) // self.stride + 1
        mask = create_length_mask(counts, patches.shape[1])
        mean = average_over_time(patches, mask)
        centered = patches - mean if mask is None else (patches - mean) * mask[..., None]
        covariance = centered.mT @ centered / (patches.shape[1] if counts is None else counts[:, None, None])
        # The impulse responses include any adapter around `conv`, which `conv.weight` would omit.
        impulses = torch.eye(self.kernel_size + 1, self.kernel_size, device=samples.device)
        responses = cast_to_float64(self.conv(impulses))
        weight = responses[:-1] - responses[-1]
        variance = (covariance @ weight * weight).sum(1, keepdim=True)
        weight = weight * self.layer_norm.weight * (variance + self.layer_norm.eps).rsqrt()
        return weight.float(), (self.layer_norm.bias - mean @ weight).float()


class ConvolutionalFrontEnd(nn.Module):
    """The feature encoder, which turns waveforms into 20 ms frames."""

    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        self.first = StridedConvolution(config, 0)
        self.rest = nn.ModuleList(StridedConvolution(config, index) for index in range(1, len(config.conv_dim)))
        self.hop_samples = math.prod(config.conv_stride)
        self.receptive_field_samples = 1 + sum(
            (kernel_size - 1) * math.prod(config.conv_stride[:index])
            for index, kernel_size in enumerate(config.conv_kernel)
        )

    def forward(self, waveforms: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor | None]:
        samples = waveforms[..., None]
        device_type = samples.device.type
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else torch.float32
        # The first layer stays in fp32: bf16 samples would lose the quiet high bands that the norm amplifies.
        with torch.autocast(device_type, enabled=False):
            folded = None if self.first.has_frame_norm else self.first.fold_group_norm(samples, lengths)
        outputs = []
        for tile in self._split_into_tiles(samples):
            with torch.autocast(device_type, enabled=False):
                if folded is None:
                    frames = self.first(tile).to(dtype)
                else:
                    weight, bias = folded
                    frames = F.gelu(torch.baddbmm(bias, self.first.extract_patches(tile), weight).to(dtype))
            for layer in self.rest:
                frames = layer(frames)
            outputs.append(frames)
        counts = None if lengths is None else (lengths - self.receptive_field_samples) // self.hop_samples + 1
        return torch.cat(outputs, 1), counts

    def _split_into_tiles(self, samples: Tensor) -> list[Tensor]:
        if samples.device.type != "cpu" or torch.compiler.is_exporting():
            return [samples]
        step = max(TILE_FRAMES // len(samples), 4) * self.hop_samples
        size = step + self.receptive_field_samples - self.hop_samples
        starts = range(0, samples.shape[1] - self.receptive_field_samples + 1, step)
        return [samples[:, start : start + size] for start in starts]


class GatedAttention(SelfAttention):
    """WavLM's attention: each query scales the shared position bias by its own gate."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__(width, head_count)
        self.gru_rel_pos_const = nn.Parameter(torch.ones(1, head_count, 1, 1))
        self.gru_rel_pos_linear = nn.Linear(width // head_count, 8)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.gru_rel_pos_const)

    def compute_position_bias(self, frames: Tensor, query: Tensor, heads: slice, positions: Tensor | None) -> Tensor:
        assert positions is not None
        head_inputs = frames.unflatten(-1, (self.head_count, -1)).transpose(1, 2)[:, heads]
        gates = self.gru_rel_pos_linear(head_inputs).unflatten(-1, (2, 4)).sum(-1).sigmoid()
        outer_gate, inner_gate = gates.chunk(2, -1)
        return (outer_gate * (inner_gate * self.gru_rel_pos_const[:, heads] - 1) + 2) * positions[heads]


class TransformerLayer(nn.Module):
    """Returns its output and the intermediate activations of its feed-forward block.

    Without `has_output` it stops before the last projection, whose result nothing would use.
    """

    def __init__(self, config: SimpleNamespace, has_output: bool) -> None:
        super().__init__()
        width = config.hidden_size
        self.has_output = has_output
        self.is_pre_norm = config.do_stable_layer_norm
        attention_class = GatedAttention if config.model_type == "wavlm" else SelfAttention
        self.attention = attention_class(width, config.num_attention_heads)
        self.layer_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.feed_forward = FeedForward(width, config.intermediate_size, config.hidden_act, has_output)
        if has_output or self.is_pre_norm:
            self.final_layer_norm = nn.LayerNorm(width, config.layer_norm_eps)

    def forward(self, frames: Tensor, positions: Tensor | None, mask: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        if self.is_pre_norm:
            frames = frames + self.attention(self.layer_norm(frames), positions, mask)
            activations = self.feed_forward.expand(self.final_layer_norm(frames))
        else:
            frames = self.layer_norm(frames + self.attention(frames, positions, mask))
            activations = self.feed_forward.expand(frames)
        if self.has_output:
            frames = frames + self.feed_forward.output_dense(activations)
            frames = frames if self.is_pre_norm else self.final_layer_norm(frames)
        return frames, [activations]


class Wav2Vec2Encoder(nn.Module):
    """The feature encoder and the first `layer_count` transformer layers."""

    FEED_FORWARD_BLOCKS_PER_LAYER = 1

    def __init__(self, config: SimpleNamespace, layer_count: int, has_output: bool) -> None:
        super().__init__()
        if getattr(config, "conv_pos_batch_norm", False) or config.feat_extract_activation != "gelu":
            raise ValueError("the encoder's conv_pos_batch_norm must be false and its feat_extract_activation gelu")
        width = config.hidden_size
        self.front_end = ConvolutionalFrontEnd(config)
        has_input_norm = getattr(config, "feat_proj_layer_norm", True)
        self.input_norm = nn.LayerNorm(config.conv_dim[-1], config.layer_norm_eps) if has_input_norm else nn.Identity()
        self.input_projection = nn.Linear(config.conv_dim[-1], width)
        self.position_kernel_size = config.num_conv_pos_embeddings
        self.position_conv = ChannelsLastConv1d(
            width, width, self.position_kernel_size, groups=config.num_conv_pos_embedding_groups
        )
        # The pretrained encoder has one norm: before its layers or, if they are pre-norm, after the last one.
        self.is_pre_norm = config.do_stable_layer_norm
        has_outer_norm = not self.is_pre_norm or (has_output and layer_count == config.num_hidden_layers)
        self.outer_norm = nn.LayerNorm(width, config.layer_norm_eps) if has_outer_norm else nn.Identity()
        self.layers = nn.ModuleList(
            TransformerLayer(config, has_output or index < layer_count - 1) for index in range(layer_count)
        )
        self.rel_attn_embed = None
        if config.model_type == "wavlm" and layer_count:
            self.rel_attn_embed = nn.Embedding(config.num_buckets, config.num_attention_heads)
            self.buckets_per_side = config.num_buckets // 2
            self.max_distance = config.max_bucket_distance

    def embed(self, waveforms: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the first layer's input and its padding mask."""
        frames, lengths = self.front_end(waveforms, lengths)
        mask = create_length_mask(lengths, frames.shape[1])
        frames = self.input_projection(self.input_norm(frames.float())).float()
        if mask is not None:
            frames = frames * mask[..., None]
        padding = (self.position_kernel_size // 2, (self.position_kernel_size - 1) // 2)
        frames = frames + F.gelu(convolve_over_time(self.position_conv, frames, *padding))
        return frames if self.is_pre_norm else self.outer_norm(frames), mask

    def compute_positions(self, frames: Tensor) -> Tensor | None:
        """Return WavLM's bias, [heads, frames, frames]. Buckets are exact for short distances, then logarithmic."""
        if self.rel_attn_embed is None:
            return None
        signed_distance = compute_frame_distances(frames)
        distance = signed_distance.abs()
        exact_count = self.buckets_per_side // 2
        log_fraction = (distance.clamp_min(1) / exact_count).log() / math.log(self.max_distance / exact_count)
        log_bucket = (exact_count + log_fraction * (self.buckets_per_side - exact_count)).long()
        bucket = torch.where(distance < exact_count, distance, log_bucket.clamp_max(self.buckets_per_side - 1))
        return self.rel_attn_embed(bucket + self.buckets_per_side * (signed_distance > 0)).permute(2, 0, 1)

    def normalize_output(self, frames: Tensor) -> Tensor:
        return self.outer_norm(frames) if self.is_pre_norm else frames
