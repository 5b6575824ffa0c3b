"""The optimization loop. An interrupted run resumes from its last saved state and ends with the same weights."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn
from tqdm.auto import tqdm

from airealnet.config import ModelConfig
from airealnet.labels import clone_margins
from airealnet.network import AIRealNet
from airealnet.precision import Precision
from real_or_clone.metrics import cllr, eer
from real_or_clone.training.batches import Batch
from real_or_clone.training.features import move_inputs
from real_or_clone.training.settings import Settings
from real_or_clone.utils.files import open_atomic

WARMUP_FRACTION = 0.1
MAX_GRADIENT_NORM = 1.0

type History = list[dict[str, float]]


class Objective(nn.Module):
    """The weighted cross-entropy of a batch, plus the squared distance of its embeddings from their anchors.

    Args:
        network: The network to train.
        config: Its config.
        settings: The run's settings.
        is_clone: The label of every clip.
        anchors: For every clip, the pretrained encoder's embedding of its unaugmented speech, or None.
    """

    def __init__(
        self,
        network: AIRealNet,
        config: ModelConfig,
        settings: Settings,
        is_clone: np.ndarray,
        anchors: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.config = config
        self.settings = settings
        self.device = network.head.classifier.weight.device
        self.is_clone = torch.tensor(is_clone, device=self.device)
        self.anchors = anchors

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the summed loss, and the weighted sums of the cross-entropy, the correct excerpts and the weights."""
        inputs = move_inputs(batch.inputs, self.device)
        clips, weights, keeps_voice = move_inputs(batch[1:], self.device)
        pooled = self.network.pool(*inputs) if len(inputs) > 1 else None
        with torch.autocast(self.device.type, enabled=False):
            embeddings = inputs[0] if pooled is None else self.network.head.embed(pooled)
            margins = clone_margins(self.network.head.classify(embeddings), self.config)
            is_clone = self.is_clone[clips]
            targets = 0.5 + (is_clone.float() - 0.5) * (1 - self.settings.label_smoothing)
            cross_entropy = F.binary_cross_entropy_with_logits(margins, targets, weights, reduction="sum")
            loss = cross_entropy
            if self.anchors is not None:
                anchors = self.anchors[clips.to(self.anchors.device)].to(self.device)
                # Anchoring a pitch-shifted view would teach the encoder to ignore what identifies a speaker.
                distances = (embeddings - anchors).square().mean(-1) * keeps_voice
                loss = loss + self.settings.anchor_weight * (weights.square() * distances).sum()
        correct = (weights * ((margins > 0) == is_clone)).sum()
        return loss, torch.stack([cross_entropy.detach(), correct, weights.sum()])


class TrainingLoop:
    """Optimizes the parameters of `objective` that require gradients.

    If `validate` is given, it returns validation scores, and the weights with the lowest EER on them are kept.
    """

    def __init__(
        self,
        objective: Objective,
        precision: Precision,
        accelerator: Accelerator,
        validate: Callable[[], pd.DataFrame] | None = None,
    ) -> None:
        self.network = objective.network
        settings = objective.settings
        self.settings = settings
        self.precision = precision
        self.accelerator = accelerator
        self.validate = validate
        self.parameters = {name: weight for name, weight in self.network.named_parameters() if weight.requires_grad}
        groups = [
            {
                "params": [
                    weight for name, weight in self.parameters.items() if name.startswith("encoder.") == is_encoder
                ]
            }
            for is_encoder in (False, True)
        ]
        encoder_rate = settings.lora_learning_rate if settings.lora_rank else settings.encoder_learning_rate
        self.peak_rates = (settings.learning_rate, encoder_rate)
        self.optimizer = torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)
        self.objective = accelerator.prepare_model(objective)
        self.history: History = []
        self.best_weights: dict[str, Tensor] = {}

    def run(self, load_batches: Callable[[range], Iterator[list[Batch]]], state_path: Path) -> History:
        """Train, resuming from `state_path` if it exists. Returns one entry for every `validate_every` steps."""
        steps = range(self._load_state(state_path) if state_path.exists() else 0, self.settings.steps)
        totals = []
        is_quiet = not self.accelerator.is_main_process
        with tqdm(desc="training", total=steps.stop, initial=steps.start, unit="step", disable=is_quiet) as progress:
            for step, micro_batches in zip(steps, load_batches(steps), strict=True):
                totals.append(self.run_step(step, micro_batches))
                progress.update()
                if (step + 1) % self.settings.validate_every == 0 or step + 1 == steps.stop:
                    loss, correct, weight = self.accelerator.reduce(torch.stack(totals).sum(0), "sum").tolist()
                    self._record({"step": step + 1, "loss": loss / weight, "accuracy": correct / weight})
                    progress.set_postfix(
                        {key: f"{value:.3f}" for key, value in self.history[-1].items() if key != "step"}
                    )
                    self._save_state(state_path)
                    totals = []
        self.network.load_state_dict(self.best_weights, strict=False)
        self.accelerator.free_memory()
        return self.history

    def run_step(self, step: int, micro_batches: list[Batch]) -> Tensor:
        """Update the weights once, and return the sums that `Objective.forward` reports."""
        torch.manual_seed(hash((self.settings.seed, step, self.accelerator.process_index)) % 2**63)
        for group, peak_rate in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak_rate * compute_rate_factor(step, self.settings.steps)
        self.objective.train()
        totals = []
        for batch in micro_batches:
            with nullcontext() if batch is micro_batches[-1] else self.accelerator.no_sync(self.objective):
                with self.precision.autocast(self.accelerator.device):
                    loss, sums = self.objective(batch)
                # Gradients are averaged over processes.
                self.accelerator.backward(loss * self.accelerator.num_processes / self.settings.batch_size)
            totals.append(sums)
        nn.utils.clip_grad_norm_(self.parameters.values(), MAX_GRADIENT_NORM, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return torch.stack(totals).sum(0)

    def _record(self, entry: dict[str, float]) -> None:
        scores = self.validate().query("is_whole") if self.validate else None
        if not math.isfinite(entry["loss"] + (0 if scores is None else scores["margin"].sum(skipna=False))):
            raise ValueError(f"training diverged by step {entry['step']}: lower the learning rates")
        if scores is not None:
            real, clone = (scores["margin"][scores["is_clone"] == label].to_numpy() for label in (False, True))
            entry["validation_eer"] = eer(-real, -clone)
            entry["validation_loss"] = cllr(-real, -clone) * math.log(2)  # in nats, like the training loss
            entry["validation_accuracy"] = float((real <= 0).mean() + (clone > 0).mean()) / 2
            if all(entry["validation_eer"] <= earlier["validation_eer"] for earlier in self.history):
                self.best_weights = {
                    name: weight.detach().to("cpu", copy=True) for name, weight in self.parameters.items()
                }
        self.history.append(entry)

    def _save_state(self, state_path: Path) -> None:
        if self.accelerator.is_main_process:
            weights = {name: weight.detach() for name, weight in self.parameters.items()}
            state = {"weights": weights, "optimizer": self.optimizer.state_dict(), "best": self.best_weights}
            with open_atomic(state_path) as file:
                torch.save({**state, "history": self.history}, file)

    def _load_state(self, state_path: Path) -> int:
        state: dict[str, Any] = torch.load(state_path, map_location="cpu", weights_only=True)
        self.network.load_state_dict(state["weights"], strict=False)
        self.optimizer.load_state_dict(state["optimizer"])
        self.best_weights = state["best"]
        self.history = state["history"]
        return int(self.history[-1]["step"])


def compute_rate_factor(step: int, step_count: int) -> float:
    """Return the learning rate's fraction of its peak: a linear warm-up, and then a cosine decay."""
    return min((step + 1) / max(WARMUP_FRACTION * step_count, 1), (1 + math.cos(math.pi * step / step_count)) / 2)


def unfreeze_top_layers(network: AIRealNet, layer_count: int) -> None:
    """Freeze the encoder except for its top `layer_count` layers. The front end always stays frozen."""
    network.encoder.requires_grad_(False)
    for layer in list(network.encoder.layers)[::-1][:layer_count]:
        layer.requires_grad_(True)
