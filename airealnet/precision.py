"""The selection of a device and its number formats, and the fast path that runs a network in those formats."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from airealnet.int8 import OneDnnKernel, OnnxRuntimeKernel
from airealnet.runtime import validate_precision
from airealnet.weights import ENCODER_LAYERS_PREFIX, is_quantizable

CPU = torch.device("cpu")
# At the default of 1,024, the caches of compiled kernels grow by 600 MB on clips of many lengths. Only these
# variables set their sizes, and they are read at the first matrix product.
KERNEL_CACHE_SIZES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "96", "LRU_CACHE_CAPACITY": "16"}
BF16_PREFIXES = (ENCODER_LAYERS_PREFIX, "encoder.front_end.rest.")


def select_device(requested: str | torch.device | None = None) -> torch.device:
    """Select the device for inference or training.

    Args:
        requested: A torch device or its name. None selects a CUDA GPU if one works, and otherwise the CPU.

    Returns:
        A device that has passed `probe_device`.

    Raises:
        ValueError: If the requested device is unknown or does not work.
    """
    if requested is None:
        return fall_back_to_cpu(torch.device("cuda")) if torch.cuda.is_available() else CPU
    try:
        device = torch.device(requested)
    except RuntimeError as error:
        raise ValueError(f"{requested!r} is not a device; name one such as cpu, cuda, cuda:1 or mps") from error
    if failure := probe_device(device):
        raise ValueError(f"the device {device} can't be used: {failure}")
    return device


def fall_back_to_cpu(device: torch.device) -> torch.device:
    """Return `device` if it works. Otherwise log a warning and return the CPU."""
    if failure := probe_device(device):
        logging.getLogger("real_or_clone").warning(f"Using the CPU, since {device} does not work: {failure}")
        return CPU
    return device


@cache
def probe_device(device: torch.device) -> str | None:
    """Run each kind of operation that the network needs, and return the error message if one fails.

    torch reports a GPU as available even if it has no kernels for it.
    """
    if device.type == "cpu":
        return None
    try:
        frames = torch.ones(1, 1, 8, 8, device=device)
        attended = F.scaled_dot_product_attention(frames, frames, F.conv2d(frames, frames[..., :1, :1]) @ frames)
        torch.fft.rfft(attended).abs().sum().item()
    except Exception as error:  # Each backend raises a different type, some AssertionError.
        return (str(error).strip().splitlines() or [type(error).__name__])[0]
    return None


@dataclass(frozen=True)
class Precision:
    """The reduced number formats in use. With neither, everything is fp32."""

    bf16: bool = False
    int8: bool = False

    def __str__(self) -> str:
        return "+".join(name for name in ("int8", "bf16") if getattr(self, name)) or "fp32"

    def autocast(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, torch.bfloat16, enabled=self.bf16)


def select_precision(requested: str, device: torch.device, allow_int8: bool) -> Precision:
    """Return the fastest formats of `device` if `requested` is `auto`, and fp32 if it is `fp32`."""
    validate_precision(requested)
    if requested == "fp32" or device.type not in ("cpu", "cuda"):
        return Precision()
    if device.type == "cuda":
        return Precision(bf16=torch.cuda.is_bf16_supported(including_emulation=False))
    features = torch.cpu.get_capabilities()
    has_int8_kernels = bool(features.get("avx2") or features.get("dot"))
    return Precision(bf16=has_cpu_feature("avx512_bf16", "BF16"), int8=allow_int8 and has_int8_kernels)


def has_cpu_feature(feature: str, *isa_keywords: str) -> bool:
    """Return whether oneDNN can use `feature`. A user's ISA limit permits it if it contains one of `isa_keywords`."""
    max_isa = os.environ.get("ONEDNN_MAX_CPU_ISA", os.environ.get("DNNL_MAX_CPU_ISA", "ALL")).upper()
    is_permitted = any(keyword in max_isa for keyword in (*isa_keywords, "FP16", "AMX", "AVX10", "ALL", "DEFAULT"))
    return is_permitted and not max_isa.startswith("AVX2") and bool(torch.cpu.get_capabilities().get(feature))


class ConvertedWeight(NamedTuple):
    """A reduced-precision `F.linear` for one weight, and the weight's version and diagonal at conversion."""

    linear: Callable[..., Tensor]
    version: int
    diagonal: Tensor


class FastPath:
    """Runs a network in reduced precision without copying or modifying it. Threads may share one.

    The network's own code runs, with any adapters and hooks. Only `F.linear` calls on its encoder weights are
    replaced, and a weight is converted again when it has changed.
    """

    def __init__(self, network: nn.Module, precision: Precision) -> None:
        for variable, size in KERNEL_CACHE_SIZES.items():
            os.environ.setdefault(variable, size)
        self.precision = precision
        self.device = next(network.parameters()).device
        self._int8_kernel = OneDnnKernel if has_cpu_feature("avx512_vnni", "VNNI", "BF16") else OnnxRuntimeKernel
        self.uses_torch_threads = not precision.int8 or self._int8_kernel is OneDnnKernel
        self._converters: dict[Tensor, Callable[[Tensor], Callable[..., Tensor]]] = {}
        self._converted_weights: dict[Tensor, ConvertedWeight] = {}
        self._lock = threading.Lock()
        # A GPU casts weights to bf16 faster than Python could intercept the calls.
        for name, weight in network.named_parameters() if self.device.type == "cpu" else ():
            if precision.int8 and is_quantizable(name, weight.shape):
                self._converters[weight] = self._int8_kernel
            elif precision.bf16 and name.startswith(BF16_PREFIXES) and weight.ndim == 2:
                self._converters[weight] = _create_bf16_linear

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Enable inference mode and the reduced precision in the calling thread."""
        interceptor = _LinearInterceptor(self._compute_linear) if self._converters else nullcontext()
        with torch.inference_mode(), self.precision.autocast(self.device), interceptor:
            yield

    # The parameters are named as in `F.linear`, whose callers may pass keywords.
    def _compute_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight not in self._converters:
            return F.linear(input, weight, bias)
        # Writing through `weight.data`, as PEFT's merge does, changes the values but not the version.
        version = 0 if weight.is_inference() else weight._version
        with self._lock:
            converted = self._converted_weights.get(weight)
            if not converted or converted.version != version or not torch.equal(converted.diagonal, weight.diagonal()):
                linear = self._converters[weight](weight.detach().float())
                converted = ConvertedWeight(linear, version, weight.diagonal().clone())
                self._converted_weights[weight] = converted
        return converted.linear(input, bias=bias)


class _LinearInterceptor(TorchFunctionMode):
    def __init__(self, linear: Callable[..., Tensor]) -> None:
        super().__init__()
        self.linear = linear

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return (self.linear if function is F.linear else function)(*args, **(kwargs or {}))


def _create_bf16_linear(weight: Tensor) -> Callable[..., Tensor]:
    return partial(F.linear, weight=weight.bfloat16())
