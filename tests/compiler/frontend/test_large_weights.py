"""Eager runs and stored weights of a model whose checkpoint is mapped."""

import re
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import xpuc
from xpuc.compiler.frontend.eager.large_weights import LargeWeights

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="pages are released on Linux")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_large_half_gemm_is_rounded_once(dtype, has_bias):
    x, weight, bias = (torch.randint(-9, 9, shape).to(dtype) for shape in ((9, 700), (1001, 700), (1001,)))
    wanted = x.float() @ weight.float().t() + bias.float() * has_bias
    with LargeWeights():
        found = torch.nn.functional.linear(x, weight, bias if has_bias else None)
    assert torch.equal(found, wanted.to(dtype)) and found.is_contiguous()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_convolution_is_rounded_once_and_keeps_its_layout(dtype):
    x, weight = (torch.randint(-9, 9, shape).to(dtype) for shape in ((2, 16, 7, 7), (8, 16, 3, 3)))
    with LargeWeights():
        found = torch.conv2d(x.contiguous(memory_format=torch.channels_last), weight)
    assert torch.equal(found, torch.conv2d(x.float(), weight.float()).to(dtype))
    assert found.is_contiguous(memory_format=torch.channels_last)


def mapped_linear(path):
    save_file(torch.nn.Linear(1024, 4096).state_dict(), path)
    linear = torch.nn.Linear(1024, 4096, device="meta")
    linear.load_state_dict(load_file(path), assign=True)
    return linear.requires_grad_(False)


def resident_kib(path):
    (mapping,) = re.findall(
        rf"{re.escape(str(path))}\n.*?Rss: +(\d+)", Path("/proc/self/smaps").read_text(), re.S
    )
    return int(mapping)


@on_linux
def test_compiling_leaves_a_mapped_checkpoint_in_its_file(tmp_path):
    linear, x = mapped_linear(path := tmp_path / "model.safetensors"), torch.randn(1, 1024)
    wanted = linear(x)
    assert resident_kib(path) >= 16 * 1024
    xpuc.compile(linear, (x,), targets=["cpu"], quantize="int8")
    assert resident_kib(path) < 4 * 1024
    assert torch.equal(linear(x), wanted)


@on_linux
def test_a_write_to_a_mapped_weight_is_kept(tmp_path):
    linear, x = mapped_linear(tmp_path / "model.safetensors"), torch.randn(1, 1024)
    linear.weight[2000, 5] = 100
    with LargeWeights():
        linear(x)
    assert linear.weight[2000, 5] == 100
