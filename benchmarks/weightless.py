"""Programs of models whose weights are never held where they compile, and seeded weights for them."""

import math
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import xpuc
from xpuc.format.archive import write_archive
from xpuc.format.dtypes import DTYPES, Array
from xpuc.format.manifest import Manifest
from xpuc.format.quantization import Quantization, dequantize, stored_shapes
from xpuc.format.tensors import to_torch

SPREAD = 0.02
"""The standard deviation of a matrix's weights."""


def compile_zeros(model: torch.nn.Module, *arguments: Any, **options: Any) -> xpuc.Artifact:
    """The programs are the same for all weights that fit fp16, and zeros need no multiplying or rounding."""
    zeros = {
        name: each.new_zeros((), device="cpu").expand(each.shape) for name, each in model.state_dict().items()
    }
    model.load_state_dict(zeros, assign=True)
    with (
        mock.patch("xpuc.compiler.frontend.eager.large_weights._is_slow_gemm", _is_gemm),
        mock.patch("xpuc.compiler.frontend.eager.large_weights.multiply", _zero_product),
        mock.patch("xpuc.compiler.pipeline.mark_wide_calls"),
        mock.patch("xpuc.compiler.pipeline.quantize", _zero_codes),
    ):
        return xpuc.compile(model, *arguments, **options)


def _is_gemm(func: Any, *_: object) -> bool:
    return func is torch.ops.aten.mm.default


def _zero_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return left.new_zeros(len(left), right.shape[1])


def _zero_codes(array: Array, form: Quantization, name: str) -> list[Array]:
    pairs = zip(("int8", "bfloat16"), stored_shapes(form), strict=True)
    return [np.broadcast_to(np.zeros((), DTYPES[dtype]), shape) for dtype, shape in pairs]


def save_programs(artifact: xpuc.Artifact, path: Path) -> None:
    """With the constants, but without the model's weights. State starts as zeros."""
    weights = artifact.manifest.weights
    manifest = replace(artifact.manifest, zeros=tuple(each.name for each in weights if each.mutable))
    constants = {w.name: artifact.weights[w.name] for w in weights if not (w.persistent or w.mutable)}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        write_archive(file, manifest, artifact.modules, constants)


def seed_weights(manifest: Manifest, twin: torch.nn.Module, device: str) -> dict[str, Array]:
    """The weights as they are stored. `twin`, the model in PyTorch, gets their values in fp32, on `device`.

    Layers of one name and shape get the same codes, so that few need expanding.
    """
    random = np.random.default_rng(0)

    @cache
    def draw(role: str, form: Quantization) -> tuple[Array, Array, torch.Tensor]:
        codes_shape, scales_shape = stored_shapes(form)
        codes = random.integers(-128, 128, codes_shape, np.int8)
        step = SPREAD * math.sqrt(12) / 2**form.bits
        scales = (step * random.choice([-1.25, -0.75, 0.75, 1.25], scales_shape)).astype(DTYPES["bfloat16"])
        return codes, scales, to_torch(dequantize(codes, scales, form)).to(device)

    stored, values = {}, {}
    for weight in manifest.weights:
        if form := weight.quantization:
            role = weight.name.split(".")[-2]
            stored[weight.name], stored[form.scales], values[weight.name] = draw(
                role, replace(form, scales="")
            )
        elif weight.persistent and weight.name not in stored:
            is_matrix = len(weight.shape) > 1
            drawn = (
                random.normal(0, SPREAD, weight.shape) if is_matrix else random.uniform(0.5, 1, weight.shape)
            )
            stored[weight.name] = drawn.astype(DTYPES[weight.dtype])
            values[weight.name] = to_torch(stored[weight.name]).float()
    twin.load_state_dict(values, assign=True)
    twin.to(device)
    return stored
