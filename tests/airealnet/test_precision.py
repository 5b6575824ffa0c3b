"""Device selection, the int8 kernels and the fast path. The `meta` device acts as a GPU without kernels."""

import pytest
import torch
from torch import nn

from airealnet import precision
from airealnet.int8 import OneDnnKernel, OnnxRuntimeKernel, product_thread_count
from airealnet.network import AIRealNet
from airealnet.precision import FastPath, Precision, fall_back_to_cpu, has_cpu_feature, select_device, select_precision
from tests.support.tiny import create_int8_config

KERNELS = [OnnxRuntimeKernel, *([OneDnnKernel] if has_cpu_feature("avx512_vnni", "VNNI", "BF16") else [])]
WAVEFORM = torch.randn(1, 16_000, generator=torch.Generator().manual_seed(0))


def test_failing_device_falls_back_to_cpu_with_one_warning_line(caplog):
    assert fall_back_to_cpu(torch.device("meta")).type == "cpu"
    (line,) = caplog.messages
    assert line.startswith("Using the CPU, since meta does not work: ") and "\n" not in line


@pytest.mark.parametrize(("failure", "expected"), [("no kernel image", "cpu"), (None, "cuda")])
def test_available_gpu_is_selected_only_if_probe_succeeds(failure, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(precision, "probe_device", lambda _: failure)
    assert select_device().type == expected


@pytest.mark.parametrize(("name", "message"), [("meta", "can't be used"), ("gpu", "is not a device")])
def test_requested_device_must_work(name, message):
    with pytest.raises(ValueError, match=message):
        select_device(name)


@pytest.mark.parametrize("kernel_class", KERNELS)
@torch.inference_mode()
def test_int8_relative_error_is_independent_of_frame_level(kernel_class):
    torch.manual_seed(0)
    linear = nn.Linear(256, 48, bias=False)
    frames = torch.randn(2, 5, 256) * torch.logspace(-3, 3, 5)[:, None]
    errors = (kernel_class(linear.weight.detach())(frames) - linear(frames)).norm(dim=-1) / linear(frames).norm(dim=-1)
    assert errors.min() > 0 and errors.max() < 0.02


@pytest.mark.parametrize("kernel_class", KERNELS)
@torch.inference_mode()
def test_int8_maximum_sums_do_not_overflow(kernel_class):
    weight = torch.stack([torch.ones(256), -torch.ones(256)])
    bias = torch.tensor([0.5, 2.0])
    torch.testing.assert_close(kernel_class(weight)(weight, bias), weight @ weight.T + bias, atol=0.01, rtol=0)


def test_int8_output_is_independent_of_thread_count():
    kernel = OnnxRuntimeKernel(torch.randn(48, 256))
    frames = torch.randn(100, 256)
    outputs = []
    for thread_count in (1, 3):
        with product_thread_count.set(thread_count):
            outputs.append(kernel(frames))
    assert torch.equal(*outputs)


@pytest.mark.parametrize(
    ("features", "expected"), [({"avx2": True}, "int8"), ({"neon": True, "dot": True}, "int8"), ({}, "fp32")]
)
def test_int8_needs_processor_support_and_allow_int8(features, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert str(select_precision("auto", torch.device("cpu"), allow_int8=True)) == expected
    assert str(select_precision("auto", torch.device("cpu"), allow_int8=False)) == "fp32"


def add_output_hook(linear):
    linear.register_forward_hook(lambda _module, _inputs, output: -output)


def override_forward(linear):
    linear.forward = lambda frames: -nn.Linear.forward(linear, frames)


def add_parametrization(linear):
    class Negate(nn.Module):
        def forward(self, weight):
            return -weight

    nn.utils.parametrize.register_parametrization(linear, "weight", Negate())


def update_in_place(linear):
    with torch.no_grad():
        linear.weight.triu_()


def update_through_data(linear):
    linear.weight.data *= -1


@pytest.mark.parametrize("formats", [Precision(int8=True), Precision(bf16=True)], ids=str)
@pytest.mark.parametrize(
    "modify", [add_output_hook, override_forward, add_parametrization, update_in_place, update_through_data]
)
def test_fast_path_follows_later_modifications_of_layer(modify, formats):
    torch.manual_seed(0)
    network = AIRealNet(create_int8_config()).eval()
    fast_path = FastPath(network, formats)
    with fast_path.activate():
        original = network.pool(WAVEFORM)
    modify(network.encoder.layers[0].ffn1.intermediate_dense)
    with torch.no_grad():
        expected = network.pool(WAVEFORM)
    with fast_path.activate():
        actual = network.pool(WAVEFORM)
    assert 0 < (actual - expected).norm() < 0.1 * (original - expected).norm()
