"""Low-rank adaptation of an encoder through PEFT."""

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import nn


def add_lora(encoder: nn.Module, rank: int) -> None:
    """Freeze `encoder`, and add a trainable update of `rank` to each linear layer, the input projection included."""
    # No gradient reaches a convolutional front end.
    names = [
        name
        for name, module in encoder.named_modules()
        if isinstance(module, nn.Linear) and not name.startswith("front_end.")
    ]
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=names), encoder.requires_grad_(False))
    for module in encoder.modules():
        if isinstance(module, LoraLayer):
            # Autocast already converts the input, and a float32 copy of it would double the memory traffic.
            module.cast_input_dtype_enabled = False


@torch.no_grad()
def merge_lora(encoder: nn.Module, scale: float) -> None:
    """Add `scale` times each update to its base weight and remove the adapters, so inference costs no more."""
    for name, module in list(encoder.named_modules()):
        if isinstance(module, LoraLayer):
            module.scale_layer(scale)
            module.merge()
            encoder.set_submodule(name, module.get_base_layer())
