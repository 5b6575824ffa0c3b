"""The layers that both encoder families share. Frames are channels-last: [batch, frames, width]."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"gelu": F.gelu, "swish": F.silu, "silu": F.silu}
MAX_CACHED_ATTENTION_SCORES = 1_500_000


def create_length_mask(lengths: Tensor | None, size: int) -> Tensor | None:
    """Return a [batch, size] mask that is false on padding, or None for a batch without `lengths`."""
    return None if lengths is None else torch.arange(size, device=lengths.device) < lengths[:, None]


def cast_to_float64(values: Tensor) -> Tensor:
    """Make long sums independent of the thread count. MPS has no float64, so it gets float32."""
    return values.float() if values.device.type == "mps" else values.double()


def average_over_time(values: Tensor, mask: Tensor | None) -> Tensor:
    """Return the mean of the unmasked frames, [batch, 1, width], in float64."""
    if mask is None:
        return cast_to_float64(values).mean(1, keepdim=True)
    return (cast_to_float64(values) * mask[..., None]).sum(1, keepdim=True) / mask.sum(1)[:, None, None]


def standardize_over_time(values: Tensor, mask: Tensor | None) -> Tensor:
    """Give each channel of each clip zero mean and unit variance over the unmasked frames."""
    centered = values - average_over_time(values, mask).float()
    return centered * (average_over_time(centered * centered, mask) + 1e-12).rsqrt().float()


def compute_frame_distances(frames: Tensor) -> Tensor:
    """Return the [frames, frames] matrix of key index minus query index."""
    index = torch.arange(frames.shape[1], device=frames.device)
    return index - index[:, None]


class ChannelsLastConv1d(nn.Conv1d):
    """A Conv1d that runs as a channels-last 2-D convolution, the layout with the fastest kernels."""

    def forward(self, channels: Tensor) -> Tensor:
        image = channels.mT[:, None].permute(0, 3, 1, 2)
        return F.conv2d(image, self.weight[:, :, None], self.bias, groups=self.groups)[:, :, 0]


def convolve_over_time(convolution: nn.Module, frames: Tensor, left_padding: int, right_padding: int) -> Tensor:
    """Apply a Conv1d to channels-last frames."""
    return convolution(F.pad(frames, (0, 0, left_padding, right_padding)).mT).mT


class FeedForward(nn.Module):
    """`expand` returns the intermediate activations, which can be pooled; `output_dense` finishes the block."""

    def __init__(self, width: int, intermediate_width: int, activation: str, has_output: bool = True) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[activation]
        self.intermediate_dense = nn.Linear(width, intermediate_width)
        if has_output:
            self.output_dense = nn.Linear(intermediate_width, width)

    def expand(self, frames: Tensor) -> Tensor:
        return self.activation(self.intermediate_dense(frames))


class SelfAttention(nn.Module):
    """Multi-head self-attention with one fused projection for queries, keys and values."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.qkv = nn.Linear(width, 3 * width)
        self.out_proj = nn.Linear(width, width)

    def compute_position_bias(
        self, frames: Tensor, query: Tensor, heads: slice, positions: Tensor | None
    ) -> Tensor | None:
        """Return the additive attention bias of `heads`, whose `query` is [batch, heads, frames, head width]."""
        return None

    def forward(self, frames: Tensor, positions: Tensor | None, mask: Tensor | None) -> Tensor:
        projections = self.qkv(frames).unflatten(-1, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        # The fused CPU kernel gains nothing from bf16. Plain products do, on as many heads as fit in the cache.
        is_cpu_bf16 = frames.device.type == "cpu" and torch.is_autocast_enabled("cpu")
        heads_per_step = self.head_count
        if is_cpu_bf16:
            projections = projections.to(torch.bfloat16, memory_format=torch.contiguous_format, copy=True)
            heads_per_step = max(1, MAX_CACHED_ATTENTION_SCORES // (len(frames) * frames.shape[1] ** 2))
        queries, keys, values = projections
        queries = queries * queries.shape[-1] ** -0.5
        padding_bias = None if mask is None else torch.where(mask, 0.0, -torch.inf)[:, None, None].to(queries.dtype)
        outputs = []
        for first_head in range(0, self.head_count, heads_per_step):
            heads = slice(first_head, first_head + heads_per_step)
            query = queries[:, heads]
            bias = self.compute_position_bias(frames, query, heads, positions)
            if padding_bias is not None:
                bias = padding_bias if bias is None else bias + padding_bias
            if is_cpu_bf16 or torch.compiler.is_exporting():
                scores = query @ keys[:, heads].mT
                outputs.append((scores if bias is None else scores.add_(bias)).softmax(-1) @ values[:, heads])
            else:
                outputs.append(F.scaled_dot_product_attention(query, keys[:, heads], values[:, heads], bias, scale=1.0))
        return self.out_proj(torch.cat([output.transpose(1, 2) for output in outputs], 2).flatten(2))
