"""The names, layouts and 8-bit quantization of encoder weights. It needs NumPy only."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

PRETRAINED_NAME_PATTERNS = {
    r"^layers\.": "encoder.layers.",
    r"^input_norm\.": "feature_projection.layer_norm.",
    r"^input_projection\.": "feature_projection.projection.",
    r"^position_conv\.": "encoder.pos_conv_embed.conv.",
    r"^outer_norm\.": "encoder.layer_norm.",
    r"^rel_attn_embed\.": "encoder.layers.0.attention.rel_attn_embed.",
    r"\.self_attn\.out_proj\.": ".self_attn.linear_out.",
    r"^front_end\.first\.": "feature_extractor.conv_layers.0.",
}
INT8_MAX = 127
UINT8_ZERO_POINT = 128
# x86 processors without VNNI add pairs of products in 16 bits, which larger weights would overflow.
SEVEN_BIT_MAX = 64
MIN_QUANTIZATION_RANGE = 1e-12
MIN_INT8_WIDTH = 256
ENCODER_LAYERS_PREFIX = "encoder.layers."

type FloatArray = NDArray[np.float32]


def get_source_names(name: str) -> list[str]:
    """Return the names of the tensors in a transformers model that make up the encoder tensor `name`."""
    for pattern, replacement in PRETRAINED_NAME_PATTERNS.items():
        name = re.sub(pattern, replacement, name)
    name = re.sub(r"^front_end\.rest\.(\d+)", lambda match: f"feature_extractor.conv_layers.{int(match[1]) + 1}", name)
    if ".qkv." not in name:
        return [name]
    template = "linear_{}" if ".self_attn." in name else "{}_proj"
    return [name.replace("qkv", template.format(part)) for part in "qkv"]


def convert_source_tensors(sources: Sequence[FloatArray], dimension_count: int) -> FloatArray:
    """Concatenate the tensors that `get_source_names` lists.

    The kernel of a convolution that runs as a matrix product is flattened to `dimension_count` dimensions.
    """
    weight = np.concatenate(sources)
    return weight.mT.reshape(len(weight), -1) if weight.ndim > dimension_count else weight


def is_quantizable(name: str, shape: Sequence[int]) -> bool:
    """Return whether the network's parameter `name` is a matrix that the fast path multiplies in int8."""
    return name.startswith(ENCODER_LAYERS_PREFIX) and len(shape) == 2 and min(shape) >= MIN_INT8_WIDTH


def quantize_weight(weight: FloatArray, max_value: int = SEVEN_BIT_MAX) -> tuple[NDArray[np.int8], FloatArray]:
    """Quantize an [outputs, inputs] matrix symmetrically, with one scale for each output.

    Returns:
        The integers in [-max_value, max_value], transposed to [inputs, outputs], and the scales.
    """
    scale = np.maximum(np.abs(weight).max(1), np.float32(MIN_QUANTIZATION_RANGE)) / np.float32(max_value)
    return np.ascontiguousarray(np.rint(weight / scale[:, None]).astype(np.int8).T), scale
