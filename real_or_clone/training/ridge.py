"""Fits AIRealNet heads by ridge regression, from zero or as a correction to a trained head."""

import copy
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from airealnet.config import ModelConfig
from airealnet.labels import clone_index, clone_margins
from airealnet.network import Head, normalize
from real_or_clone.training.features import Features, iterate_blocks, sample_rows
from real_or_clone.training.views import FULL_WEIGHT_S

TOLERANCE = 0.03
MAX_ITERATIONS = 500
# The regression target of a clone, and the negative of that of real speech. It is on about the scale of log-odds.
TARGET_MARGIN = 4.0
# A full target margin on degraded views would fit their noise and raise the error on clean clips.
MARGIN_LOSS_PER_DEGRADATION = 0.8
# With this many clips a trained head takes half of the correction. All of it would cost a point of EER elsewhere.
HALF_CORRECTION_CLIP_COUNT = 60
INITIAL_BIAS = 64.0
LINEAR_MARGIN_RANGE = 16.0


def solve_ridge(rows: Tensor, targets: Tensor, weights: Tensor, strength: float) -> Tensor:
    """Solve weighted ridge regressions by conjugate gradients, without forming a width-by-width matrix.

    Args:
        rows: The design matrix, [rows, width], which may be memory-mapped.
        targets: [problems, rows].
        weights: [problems, rows].
        strength: The penalty, in units of the mean squared norm of a row.

    Returns:
        The coefficients followed by the intercept, [problems, width + 1].
    """
    device = targets.device
    row_energy = sum(float(block.square().sum()) for _, block in iterate_blocks(rows, device)) / len(rows)
    # The intercept is a constant feature, large enough that the penalty barely shrinks it.
    constant = (row_energy / 10) ** 0.5
    penalty = strength * row_energy

    def multiply_transposed(coefficients: Tensor | None) -> Tensor:
        """Return Xᵀ W times the predictions of `coefficients`, or times the targets if it is None."""
        total = torch.zeros(len(targets), rows.shape[1] + 1, device=device)
        for indices, block in iterate_blocks(rows, device):
            if coefficients is None:
                values = targets[:, indices] * weights[:, indices]
            else:
                values = (coefficients[:, :-1] @ block.T + constant * coefficients[:, -1:]) * weights[:, indices]
            total[:, :-1] += values @ block
            total[:, -1] += constant * values.sum(1)
        return total

    residual = multiply_transposed(None)
    direction = residual
    solution = torch.zeros_like(residual)
    error = residual.square().sum(1, keepdim=True)
    for _ in range(MAX_ITERATIONS):
        # No eigenvalue is below the penalty, so this bounds the solution's relative error by TOLERANCE.
        if (error.sqrt() <= TOLERANCE * penalty * solution.norm(dim=1, keepdim=True)).all():
            break
        image = multiply_transposed(direction) + penalty * direction
        step = error / (direction * image).sum(1, keepdim=True).clamp_min(1e-30)
        solution = solution + step * direction
        residual = residual - step * image
        previous_error = error
        error = residual.square().sum(1, keepdim=True)
        direction = residual + error / previous_error.clamp_min(1e-30) * direction
    solution[:, -1] *= constant
    return solution


@torch.no_grad()
def fit_heads(
    head: Head, config: ModelConfig, features: Features, clip_weights: Sequence[NDArray], strength: float, is_new: bool
) -> list[Head]:
    """Fit one copy of `head` for each weighting of the clips, in shared passes over the features.

    Args:
        head: The starting point, which is not modified.
        config: The model's config.
        features: The training examples.
        clip_weights: For each fit, the weight of every clip. A held-out clip has the weight 0.
        strength: The ridge penalty.
        is_new: Whether to discard the head's weights, and also to fit its estimate of degradation.
    """
    metadata = features.metadata
    device = head.classifier.weight.device
    head = copy.deepcopy(head).eval()
    if is_new:
        _reset_margin(head, config)

    def to_tensor(values: ArrayLike) -> Tensor:
        return torch.tensor(np.asarray(values, np.float32), device=device)

    sign = 2 * to_tensor(metadata["is_clone"]) - 1
    degradation = to_tensor(metadata["degradation"])
    target_margin = TARGET_MARGIN * (1 - MARGIN_LOSS_PER_DEGRADATION * degradation)
    initial_margin = to_tensor(score_features(head, config, features)["margin"])
    shortfall = sign * (target_margin - sign * initial_margin).clamp_min(0)
    length_weights = np.minimum(metadata["speech_s"] / FULL_WEIGHT_S, 1)
    weights = torch.stack(
        [
            to_tensor(_balance_classes(fit[metadata["clip"]] * length_weights, metadata["is_clone"]))
            for fit in clip_weights
        ]
    )
    clip_count = metadata["clip"].nunique()
    targets = (
        [shortfall, degradation] if is_new else [shortfall * clip_count / (clip_count + HALF_CORRECTION_CLIP_COUNT)]
    )
    solutions = solve_ridge(
        features.embeddings,
        torch.cat([target.expand_as(weights) for target in targets]),
        weights.repeat(len(targets), 1),
        strength,
    ).unflatten(0, (len(targets), -1))

    projected = head.projection(sample_rows(features.embeddings, device))
    norm = float(projected.abs().mean() / normalize(projected, head.order).abs().mean()) if head.order else 1.0
    heads = [copy.deepcopy(head) for _ in clip_weights]
    for index, fitted_head in enumerate(heads):
        _add_to_margin(fitted_head, config, solutions[0, index], norm)
        if is_new:
            fitted_head.damage = solutions[1, index].clone()
    return heads


@torch.no_grad()
def score_features(head: Head, config: ModelConfig, features: Features) -> pd.DataFrame:
    """Return the features' metadata with the head's `margin`, and with its estimate of `degradation`."""
    head.eval()
    outputs = [
        torch.stack([clone_margins(head.classify(block), config), head.estimate_degradation(block)[:, 0]], 1)
        for _, block in iterate_blocks(features.embeddings, head.classifier.weight.device)
    ]
    margin, degradation = torch.cat(outputs).cpu().double().numpy().T
    return features.metadata.assign(margin=margin, degradation=degradation)


def _reset_margin(head: Head, config: ModelConfig) -> None:
    """Make the margin 0 for every input, and exactly linear in what `_add_to_margin` adds.

    Half of the projection's outputs then rise by as much as the other half falls, so their L1 norm is constant.
    """
    size = head.projection.out_features
    index = clone_index(config.id2label)
    half_direction = (1 - 2 * (torch.arange(size) % 2)) * LINEAR_MARGIN_RANGE / size / 2
    head.projection.weight.zero_()
    head.projection.bias.fill_(INITIAL_BIAS if head.order else 0)
    head.classifier.bias.zero_()
    head.classifier.weight[index] = half_direction
    head.classifier.weight[1 - index] = -half_direction


def _add_to_margin(head: Head, config: ModelConfig, solution: Tensor, norm: float) -> None:
    """Move the projection along the classifier's direction. `norm` is the divisor of the second normalization."""
    direction = clone_margins(head.classifier.weight.T, config)
    step = direction * norm / direction.square().sum()
    head.projection.weight.addr_(step, solution[:-1])
    head.projection.bias.add_(step * solution[-1])


def _balance_classes(weights: pd.Series, is_clone: pd.Series) -> pd.Series:
    return (weights * weights.sum() / 2 / weights.groupby(is_clone).transform("sum")).fillna(0)
