"""Generates ONNX graphs from the torch network. It needs the `onnx` extra."""

import copy
import logging
from pathlib import Path

import numpy as np
import torch
import xxhash
from onnxscript import ir, optimizer
from torch import Tensor, nn

from airealnet.int8 import compute_row_scales
from airealnet.network import AIRealNet
from airealnet.onnx import INPUT_NAMES, OUTPUT_NAMES
from airealnet.weights import UINT8_ZERO_POINT, is_quantizable, quantize_weight
from audio_airealnet import SAMPLE_RATE_HZ
from real_or_clone.int8_cache import WEIGHTS_FILE_TEMPLATE, encode_tensor

EXAMPLE_SPANS = ((0.0, 1.0), (0.0, 0.5), (0.5, 1.0))


class ExportedInt8Linear(nn.Module):
    """A linear layer that exports as ONNX Runtime's int8 product. Its 7-bit weights are safe on any processor."""

    weight: Tensor
    weight_scale: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        integers, scale = quantize_weight(linear.weight.detach().numpy())
        self.register_buffer("weight", torch.from_numpy(integers))
        self.register_buffer("weight_scale", torch.from_numpy(scale))
        self.bias = linear.bias

    def forward(self, frames: Tensor) -> Tensor:
        rows = frames.flatten(0, -2)
        scales = compute_row_scales(rows)
        unit_scale = torch.tensor(1.0)
        zero_point = torch.tensor(UINT8_ZERO_POINT, dtype=torch.uint8)
        integers = torch.onnx.ops.symbolic(
            "QuantizeLinear", [rows * scales.reciprocal(), unit_scale, zero_point], dtype=torch.uint8, shape=rows.shape
        )
        output = scales * torch.onnx.ops.symbolic(
            "com.microsoft::MatMulIntegerToFloat",
            [integers, self.weight, unit_scale, self.weight_scale, zero_point],
            dtype=torch.float32,
            shape=(rows.shape[0], self.weight.shape[1]),
            version=1,
        )
        return (output if self.bias is None else output + self.bias).unflatten(0, frames.shape[:-1])


def trace_graph(network: AIRealNet, int8: bool) -> ir.Model:
    """Export `network` for one clip of any length. Its weights become initializers under their state dict names."""
    spans = torch.tensor([EXAMPLE_SPANS])
    example = (torch.linspace(0, 1000, 3 * SAMPLE_RATE_HZ).sin()[None], None, spans)
    network(*example)  # Creates the cached constants from real tensors, not from the exporter's fake ones.
    if int8:
        replacements: dict[int, object] = {id(tensor): tensor for tensor in network.parameters()}
        for name, module in network.named_modules():
            if isinstance(module, nn.Linear) and is_quantizable(f"{name}.weight", module.weight.shape):
                replacements[id(module)] = ExportedInt8Linear(module)
        network = copy.deepcopy(network, replacements).eval()
    # It warns about each torchvision operator that it cannot register.
    logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)
    dynamic_axis = {1: torch.export.Dim.DYNAMIC}
    program = torch.onnx.export(
        network,
        example,
        input_names=INPUT_NAMES,
        output_names=OUTPUT_NAMES,
        dynamic_shapes=(dynamic_axis, None, dynamic_axis),
        optimize=False,
        verbose=False,
    )
    assert program is not None
    model = program.model
    # While the weights are inputs, constant folding cannot copy their values into the graph.
    weight_names = network.state_dict().keys()
    weights = [model.graph.initializers.pop(name) for name in list(model.graph.initializers) if name in weight_names]
    tensors = [weight.const_value for weight in weights]
    for weight in weights:
        weight.const_value = None
        model.graph.inputs.append(weight)
    optimizer.optimize_ir(model)
    for weight, tensor in zip(weights, tensors, strict=True):
        model.graph.inputs.remove(weight)
        weight.const_value = tensor
        model.graph.register_initializer(weight)
    _remove_debug_metadata(model)
    return model


def write_graph(network: AIRealNet, path: Path, int8: bool) -> None:
    """Write an ONNX file with its weights, which go to a second file if they exceed protobuf's limit of 2 GB."""
    model = trace_graph(network, int8)
    byte_count = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    ir.save(model, path, external_data=f"{path.name}.data" if byte_count > 2e9 else None)


def write_graph_without_weights(network: AIRealNet, path: Path) -> str:
    """Write an int8 graph whose external data is the file that `int8_cache` builds, and return that file's checksum."""
    arrays: dict[str, np.ndarray] = {}
    for name, tensor in network.state_dict().items():
        arrays |= encode_tensor(name, tensor.numpy())
    checksum = xxhash.xxh3_64()
    for array in arrays.values():
        checksum.update(array.tobytes())
    location = WEIGHTS_FILE_TEMPLATE.format(checksum.hexdigest())
    model = trace_graph(network, int8=True)
    offset = 0
    for name, array in arrays.items():
        if name in model.graph.initializers:
            data_type = ir.DataType.from_numpy(array.dtype)
            model.graph.initializers[name].const_value = ir.ExternalTensor(
                location, offset, array.nbytes, data_type, shape=ir.Shape(array.shape), name=name
            )
        offset += array.nbytes
    path.write_bytes(ir.to_proto(model).SerializeToString())
    return checksum.hexdigest()


def _remove_debug_metadata(model: ir.Model) -> None:
    """The exporter records stack traces, which contain the paths of this machine."""
    model.graph.metadata_props.clear()
    for value in (*model.graph.inputs, *model.graph.initializers.values()):
        value.metadata_props.clear()
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        for owner in (node, *node.outputs):
            owner.metadata_props.clear()
