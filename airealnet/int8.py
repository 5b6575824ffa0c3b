"""Matrix products in 8-bit integers for torch, through the library with the fastest kernels for the processor."""

from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache

import numpy as np
import torch
from torch import Tensor

from airealnet.runtime import open_session
from airealnet.weights import INT8_MAX, MIN_QUANTIZATION_RANGE, SEVEN_BIT_MAX, UINT8_ZERO_POINT, quantize_weight

# oneDNN compiles a kernel for each row count. Rounding it up limits their number.
ONEDNN_ROW_MULTIPLE = 8
MIN_ROWS_PER_THREAD = 16
# The values of onnx.TensorProto.DataType.
ONNX_DATA_TYPES = {"float32": 1, "uint8": 2, "int8": 3}
# The number of threads over which `OnnxRuntimeKernel` divides a product in the calling thread.
product_thread_count = ContextVar("product_thread_count", default=1)


def compute_row_scales(rows: Tensor) -> Tensor:
    """Return the [rows, 1] quantization steps. With one for each frame, a loud frame costs no other its precision."""
    magnitude = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True))
    return magnitude.clamp_min(MIN_QUANTIZATION_RANGE) / INT8_MAX


class Int8Kernel(ABC):
    """Computes `F.linear` for one weight matrix, quantizing the input dynamically."""

    @abstractmethod
    def __init__(self, weight: Tensor) -> None: ...

    @abstractmethod
    def multiply(self, rows: Tensor) -> Tensor:
        """Round `rows`, which are in [-127, 127], and multiply them by the weight. `rows` may be overwritten."""

    def __call__(self, frames: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = frames.reshape(-1, frames.shape[-1]).float()
        scales = compute_row_scales(rows)
        output = self.multiply(rows * scales.reciprocal())
        output = output.mul_(scales) if bias is None else torch.addcmul(bias, output, scales, out=output)
        return output.view(*frames.shape[:-1], -1)


class OneDnnKernel(Int8Kernel):
    """The fastest kernel with AVX-512 VNNI."""

    def __init__(self, weight: Tensor) -> None:
        integers, scale = quantize_weight(weight.numpy(), INT8_MAX)
        self.weight = torch.ops.onednn.qlinear_prepack(torch.from_numpy(integers).T.contiguous(), None)
        self.weight_scale = torch.from_numpy(scale)
        self.weight_zero_point = torch.zeros(len(scale), dtype=torch.long)

    def multiply(self, rows: Tensor) -> Tensor:
        signed = torch.empty(len(rows) + -len(rows) % ONEDNN_ROW_MULTIPLE, rows.shape[1], dtype=torch.int8)
        signed[: len(rows)] = rows.round_()
        # The fast kernels take unsigned inputs. Flipping the top bit adds the zero point.
        unsigned = signed.view(torch.uint8).bitwise_xor_(UINT8_ZERO_POINT)
        return torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, UINT8_ZERO_POINT, self.weight, self.weight_scale, self.weight_zero_point,
            None, 1.0, 0, torch.float32, "none", [], "",
        )[: len(rows)]  # fmt: skip


class OnnxRuntimeKernel(Int8Kernel):
    """The fastest kernel with AVX2, AVX-VNNI or Arm's dot products."""

    def __init__(self, weight: Tensor) -> None:
        features = torch.cpu.get_capabilities()
        can_overflow = features.get("avx2") and not (features.get("avx_vnni") or features.get("avx512_vnni"))
        integers, scale = quantize_weight(weight.numpy(), SEVEN_BIT_MAX if can_overflow else INT8_MAX)
        # A session packs its constant weight once. It is single-threaded, or every matrix would own a thread pool.
        self.session = open_session(_encode_matmul_model(integers, scale), use_arena=False)

    def multiply(self, rows: Tensor) -> Tensor:
        part_count = max(1, min(product_thread_count.get(), len(rows) // MIN_ROWS_PER_THREAD))
        first_part, *other_parts = rows.tensor_split(part_count)
        futures = [_get_thread_pool().submit(self._run_session, part.numpy()) for part in other_parts]
        outputs = [self._run_session(first_part.numpy()), *(future.result() for future in futures)]
        return torch.from_numpy(np.concatenate(outputs) if futures else outputs[0])

    def _run_session(self, rows: np.ndarray) -> np.ndarray:
        return self.session.run(None, {"rows": rows})[0]


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="matmul")


def _encode_matmul_model(weight: np.ndarray, weight_scale: np.ndarray) -> bytes:
    """Serialize a two-node ONNX model, without making every checkpoint depend on the `onnx` package."""
    constants = {
        "weight": weight,
        "weight_scale": weight_scale,
        "one": np.array(1, np.float32),
        "zero_point": np.array(UINT8_ZERO_POINT, np.uint8),
    }
    nodes = [
        ("", "QuantizeLinear", ["rows", "one", "zero_point"], "integers"),
        (
            "com.microsoft",
            "MatMulIntegerToFloat",
            ["integers", "weight", "one", "weight_scale", "zero_point"],
            "output",
        ),
    ]
    float_type = _encode_field(1, _encode_field(1, ONNX_DATA_TYPES["float32"]))
    graph = _encode_field(2, "matmul")
    graph += _encode_field(11, _encode_field(1, "rows") + _encode_field(2, float_type))
    graph += _encode_field(12, _encode_field(1, "output") + _encode_field(2, float_type))
    for domain, operator, inputs, output in nodes:
        node = b"".join(_encode_field(1, name) for name in inputs)
        graph += _encode_field(
            1, node + _encode_field(2, output) + _encode_field(4, operator) + _encode_field(7, domain)
        )
    for name, array in constants.items():
        tensor = b"".join(_encode_field(1, size) for size in array.shape)
        tensor += _encode_field(2, ONNX_DATA_TYPES[array.dtype.name]) + _encode_field(8, name)
        graph += _encode_field(5, tensor + _encode_field(9, array.tobytes()))
    opsets = _encode_field(8, _encode_field(2, 17))
    opsets += _encode_field(8, _encode_field(1, "com.microsoft") + _encode_field(2, 1))
    return _encode_field(1, 8) + opsets + _encode_field(7, graph)


def _encode_field(number: int, value: int | str | bytes) -> bytes:
    """Encode one protocol buffer field whose `number` is below 16."""
    if isinstance(value, int):
        return bytes([number << 3]) + _encode_varint(value)
    content = value.encode() if isinstance(value, str) else value
    return bytes([number << 3 | 2]) + _encode_varint(len(content)) + content


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)
