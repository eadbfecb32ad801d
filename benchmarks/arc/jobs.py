"""Each job as a PyTorch module with seeded operands."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import xpuc

Shape = tuple[int, ...]
_SHORTEST_GROUP = 32
"""Of the codes that share a scale in xpuc."""


@dataclass(frozen=True)
class Job:
    name: str
    operation: Literal["linear", "matmul", "convolution", "attention"]
    shapes: tuple[Shape, ...]
    """Of the inputs."""
    weight_shape: Shape = ()
    dtype: str = "float16"
    quantize: str | None = None
    is_causal: bool = False
    is_dynamic: bool = False
    """Whether the rows of the input are known only at the call."""

    @property
    def is_decoding(self) -> bool:
        """Memory sets the pace of such a job, and the matrix unit that of the others."""
        return self.operation == "linear" and self.shapes[0][-2] == 1

    @property
    def bits(self) -> int:
        return 8 if self.quantize in ("int8", "w8a8") else 4

    @property
    def flops(self) -> int:
        first = self.shapes[0]
        if self.operation == "attention":
            return math.prod(first) * self.shapes[1][-2] * (2 if self.is_causal else 4)
        if self.operation == "convolution":
            return 2 * math.prod(first) // first[1] * math.prod(self.weight_shape)
        return 2 * math.prod(first) * (self.weight_shape[0] if self.weight_shape else self.shapes[1][-1])

    def inputs(self) -> list[np.ndarray]:
        random = np.random.default_rng(0)
        return [random.standard_normal(shape, np.float32).astype(self.dtype) for shape in self.shapes]

    def codes_and_scales(self) -> tuple[np.ndarray, np.ndarray]:
        """By row and group, with the groups that OpenVINO compresses to: 128 for int4 and a row for int8.

        Each of xpuc's shorter groups has the extreme code, so that its quantizer finds the same weights.
        """
        random, (rows, depth) = np.random.default_rng(1), self.weight_shape
        group, highest = (128, 7) if self.bits == 4 else (depth, 127)
        codes = random.integers(-highest, highest, (rows, depth // group, group), np.int8, endpoint=True)
        codes[..., ::_SHORTEST_GROUP] = -8 if self.bits == 4 else highest
        exponents = random.integers(4, 7, (rows, depth // group, 1)) + self.bits
        return codes, np.exp2(-exponents).astype(self.dtype)

    def weight(self) -> np.ndarray:
        if self.quantize:
            codes, scales = self.codes_and_scales()
            return (codes * scales.astype(np.float32)).reshape(self.weight_shape).astype(self.dtype)
        return (np.random.default_rng(1).standard_normal(self.weight_shape, np.float32) / 64).astype(
            self.dtype
        )

    def compile(self, targets: list[str]) -> xpuc.Artifact:
        inputs = tuple(torch.empty(shape, dtype=getattr(torch, self.dtype)) for shape in self.shapes)
        rows = {1: torch.export.Dim("rows", max=self.shapes[0][-2])}
        dynamic = {"inputs": (rows,)} if self.is_dynamic else None
        program = torch.export.export(_Module(self), inputs, dynamic_shapes=dynamic)
        return xpuc.compile(program, targets=targets, quantize=self.quantize)

    def expected(self) -> np.ndarray:
        """From PyTorch, in float32."""
        with torch.no_grad():
            return _Module(self).float()(*(torch.from_numpy(each).float() for each in self.inputs())).numpy()


class _Module(torch.nn.Module):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.operation, self.is_causal = job.operation, job.is_causal
        if job.weight_shape:
            self.weight = torch.nn.Parameter(torch.from_numpy(job.weight()), requires_grad=False)

    def forward(self, *inputs: Tensor) -> Tensor:
        match self.operation:
            case "linear":
                return functional.linear(*inputs, self.weight)
            case "matmul":
                return torch.matmul(*inputs)
            case "convolution":
                return functional.conv2d(*inputs, self.weight, padding=1)
        is_grouped = inputs[0].shape[1] != inputs[1].shape[1]
        return functional.scaled_dot_product_attention(
            *inputs, is_causal=self.is_causal, enable_gqa=is_grouped
        )


def all_jobs(size: int = 4096) -> list[Job]:
    """`size` is the side of the GEMMs, a multiple of 128, and the other jobs shrink with it."""
    square, tokens, heads = (size, size), size // 2, max(size // 128, 4)
    gemm = Job("fp16 GEMM", "linear", ((1, *square),), square)
    prefill = replace(gemm, shapes=((1, size // 4, size),))
    # A model's weights come from memory, so these must not fit in an Arc's cache of up to 18 MB.
    decoding = replace(gemm, shapes=((1, 1, size),), weight_shape=(4 * size, size))
    channels = max(size // 32, 16)

    def attention(name: str, head: int, key_heads: int, is_causal: bool) -> Job:
        keys = (1, key_heads, tokens, head)
        return Job(name, "attention", ((1, heads, tokens, head), keys, keys), is_causal=is_causal)

    return [
        gemm,
        Job("fp16 GEMM of two inputs", "matmul", (square, square)),
        replace(gemm, name="fp16 GEMM, dynamic rows", is_dynamic=True),
        Job("3x3 convolution", "convolution", ((heads, channels, 28, 28),), (channels, channels, 3, 3)),
        attention("attention, heads of 64", 64, heads, is_causal=False),
        attention("attention, heads of 128", 128, heads, is_causal=False),
        attention("causal attention, heads of 64", 64, heads, is_causal=True),
        attention("causal grouped attention, heads of 128", 128, heads // 4, is_causal=True),
        *(replace(prefill, name=f"{kind} prefill", quantize=kind) for kind in ("int4", "w4a8", "w8a8")),
        replace(decoding, name="int4 decoding, fp32", quantize="int4", dtype="float32"),
        *(replace(decoding, name=f"{kind} decoding", quantize=kind) for kind in ("int4", "w4a8", "w8a8")),
    ]
