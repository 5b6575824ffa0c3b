"""The Wav2Vec2-BERT encoder: log-mel frames, then conformer layers."""

from functools import cache
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from airealnet.layers import (
    ACTIVATIONS,
    ChannelsLastConv1d,
    FeedForward,
    SelfAttention,
    cast_to_float64,
    compute_frame_distances,
    convolve_over_time,
    create_length_mask,
    standardize_over_time,
)

# Kaldi's filter bank, on which the encoder was pretrained.
WINDOW_SAMPLES = 400
HOP_SAMPLES = 160
FFT_SIZE = 512
MEL_BANDS = 80
MIN_FREQUENCY_HZ = 20.0
MAX_FREQUENCY_HZ = 8000.0
PRE_EMPHASIS = 0.97
STACKED_FRAMES = 2
MEL_FLOOR = 1e-12


@cache
@torch.inference_mode(False)
def create_window_and_filters(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the Povey window and the [FFT bins, mel bands] filter bank."""
    window = torch.hann_window(WINDOW_SAMPLES, periodic=False, dtype=torch.float64) ** 0.85
    bins = torch.log1p(torch.linspace(0, MAX_FREQUENCY_HZ, FFT_SIZE // 2 + 1, dtype=torch.float64) / 700)
    low, high = torch.log1p(torch.tensor([MIN_FREQUENCY_HZ, MAX_FREQUENCY_HZ], dtype=torch.float64) / 700)
    step = (high - low) / (MEL_BANDS + 1)
    centers = low + step * torch.arange(1, MEL_BANDS + 1)
    filters = (1 - (bins[:, None] - centers).abs() / step).clamp_min(0)
    return window.float().to(device), filters.float().to(device)


def compute_log_mel_frames(waveforms: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return [batch, frames, 160] pairs of 10 ms frames, each band standardized over its clip, and their counts."""
    window, filters = create_window_and_filters(waveforms.device)
    segments = waveforms.unfold(1, WINDOW_SAMPLES, HOP_SAMPLES)
    segments = segments - segments.mean(-1, keepdim=True)
    segments = segments - PRE_EMPHASIS * torch.cat([segments[..., :1], segments[..., :-1]], -1)
    spectrum = torch.fft.rfft(F.pad(segments * window, (0, FFT_SIZE - WINDOW_SAMPLES)))
    real, imaginary = torch.view_as_real(spectrum).unbind(-1)
    energies = ((real.square() + imaginary.square()) @ filters).clamp_min(MEL_FLOOR)
    # The last bit of ONNX Runtime's fp32 logarithm depends on the thread count, and int8 rounding amplifies it.
    bands = cast_to_float64(energies).log().float()
    if lengths is not None:
        lengths = (lengths - WINDOW_SAMPLES) // HOP_SAMPLES + 1
    bands = standardize_over_time(bands, create_length_mask(lengths, bands.shape[1]))
    frames = bands.unfold(1, STACKED_FRAMES, STACKED_FRAMES).mT.flatten(2)
    return frames, None if lengths is None else lengths // STACKED_FRAMES


class RelativeAttention(SelfAttention):
    """Self-attention with Shaw's relative position embeddings."""

    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__(config.hidden_size, config.num_attention_heads)
        self.distance_count = config.left_max_position_embeddings + 1 + config.right_max_position_embeddings
        self.distance_embedding = nn.Embedding(self.distance_count, config.hidden_size // self.head_count)

    def compute_position_bias(self, frames: Tensor, query: Tensor, heads: slice, positions: Tensor | None) -> Tensor:
        assert positions is not None
        bias_by_distance = query @ self.distance_embedding(torch.arange(self.distance_count, device=query.device)).T
        return bias_by_distance.gather(-1, positions.expand(*query.shape[:2], -1, -1))


class ConvolutionBlock(nn.Module):
    """The conformer's convolution module. It is causal, so right padding never reaches a clip's frames."""

    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        width = config.hidden_size
        self.kernel_size = config.conv_depthwise_kernel_size
        self.activation = ACTIVATIONS[config.hidden_act]
        self.layer_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.pointwise_conv1 = nn.Linear(width, 2 * width, bias=False)
        self.depthwise_conv = ChannelsLastConv1d(width, width, self.kernel_size, groups=width, bias=False)
        self.depthwise_layer_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.pointwise_conv2 = nn.Linear(width, width, bias=False)

    def forward(self, frames: Tensor) -> Tensor:
        gated = F.glu(self.pointwise_conv1(self.layer_norm(frames)))
        convolved = convolve_over_time(self.depthwise_conv, gated, self.kernel_size - 1, 0)
        return self.pointwise_conv2(self.activation(self.depthwise_layer_norm(convolved)))


class ConformerLayer(nn.Module):
    """Returns its output and the intermediate activations of both feed-forward blocks.

    Without `has_output` it stops before the last projection, whose result nothing would use.
    """

    def __init__(self, config: SimpleNamespace, has_output: bool) -> None:
        super().__init__()
        width = config.hidden_size
        self.has_output = has_output
        self.ffn1_layer_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.ffn1 = FeedForward(width, config.intermediate_size, config.hidden_act)
        self.self_attn_layer_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.self_attn = RelativeAttention(config)
        self.conv_module = ConvolutionBlock(config)
        self.ffn2_layer_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.ffn2 = FeedForward(width, config.intermediate_size, config.hidden_act, has_output)
        if has_output:
            self.final_layer_norm = nn.LayerNorm(width, config.layer_norm_eps)

    def forward(self, frames: Tensor, distance_ids: Tensor, mask: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        first_activations = self.ffn1.expand(self.ffn1_layer_norm(frames))
        frames = frames.add(self.ffn1.output_dense(first_activations), alpha=0.5)
        frames = frames + self.self_attn(self.self_attn_layer_norm(frames), distance_ids, mask)
        frames = frames + self.conv_module(frames)
        second_activations = self.ffn2.expand(self.ffn2_layer_norm(frames))
        if self.has_output:
            frames = self.final_layer_norm(frames.add(self.ffn2.output_dense(second_activations), alpha=0.5))
        return frames, [first_activations, second_activations]


class ConformerEncoder(nn.Module):
    """The first `layer_count` layers of Wav2Vec2-BERT."""

    FEED_FORWARD_BLOCKS_PER_LAYER = 2

    def __init__(self, config: SimpleNamespace, layer_count: int, has_output: bool) -> None:
        super().__init__()
        if config.position_embeddings_type != "relative_key":
            raise ValueError(f"position_embeddings_type must be relative_key, got {config.position_embeddings_type!r}")
        self.max_left_distance = config.left_max_position_embeddings
        self.max_right_distance = config.right_max_position_embeddings
        self.input_norm = nn.LayerNorm(MEL_BANDS * STACKED_FRAMES, config.layer_norm_eps)
        self.input_projection = nn.Linear(MEL_BANDS * STACKED_FRAMES, config.hidden_size)
        self.layers = nn.ModuleList(
            ConformerLayer(config, has_output or index < layer_count - 1) for index in range(layer_count)
        )

    def embed(self, waveforms: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the first layer's input and its padding mask."""
        with torch.autocast(waveforms.device.type, enabled=False):
            frames, lengths = compute_log_mel_frames(waveforms, lengths)
            return self.input_projection(self.input_norm(frames)), create_length_mask(lengths, frames.shape[1])

    def compute_positions(self, frames: Tensor) -> Tensor:
        """Return the [frames, frames] indices into each layer's distance embedding."""
        distances = compute_frame_distances(frames)
        return distances.clamp(-self.max_left_distance, self.max_right_distance) + self.max_left_distance

    def normalize_output(self, frames: Tensor) -> Tensor:
        return frames
