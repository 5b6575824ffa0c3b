"""Pooling over time, from an encoder's frames to one vector for each span.

A pooling module is constructed from the frame width and has an `output_width`. Its `forward` maps frames
[batch, frames, width] and a boolean span mask [batch, spans, frames] to [batch, spans, output_width].
"""

import torch
from torch import Tensor, nn

MIN_VARIANCE = 1e-8
ATTENTION_WIDTH = 128


def compute_weighted_statistics(frames: Tensor, weights: Tensor) -> Tensor:
    """Concatenate the mean and the standard deviation under `weights`, [batch, spans, frames], which sum to 1."""
    mean = weights @ frames
    deviation = (weights @ (frames * frames) - mean * mean).clamp_min(MIN_VARIANCE).sqrt()
    return torch.cat([mean, deviation], -1)


def compute_uniform_weights(span_mask: Tensor) -> Tensor:
    """Weight the frames of each span equally."""
    return span_mask / span_mask.sum(-1, keepdim=True).clamp_min(1)


class MeanPooling(nn.Module):
    """The mean of a span's frames."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.output_width = width

    def forward(self, frames: Tensor, span_mask: Tensor) -> Tensor:
        return compute_uniform_weights(span_mask) @ frames


class StatisticsPooling(nn.Module):
    """The mean and the standard deviation of a span's frames."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.output_width = 2 * width

    def forward(self, frames: Tensor, span_mask: Tensor) -> Tensor:
        return compute_weighted_statistics(frames, compute_uniform_weights(span_mask))


class AttentiveStatisticsPooling(nn.Module):
    """The mean and the standard deviation under learned frame weights (Okabe et al., 2018)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.output_width = 2 * width
        # The softmax cancels a bias in the last layer.
        self.attention = nn.Sequential(
            nn.Linear(width, ATTENTION_WIDTH), nn.Tanh(), nn.Linear(ATTENTION_WIDTH, 1, bias=False)
        )

    def forward(self, frames: Tensor, span_mask: Tensor) -> Tensor:
        # Finite, because the spans that pad a batch are empty.
        scores = torch.where(span_mask, self.attention(frames).mT, torch.finfo(frames.dtype).min)
        return compute_weighted_statistics(frames, scores.softmax(-1))


POOLING_MODULES: dict[str, type[nn.Module]] = {
    "mean": MeanPooling,
    "mean_std": StatisticsPooling,
    "attentive_stats": AttentiveStatisticsPooling,
}
