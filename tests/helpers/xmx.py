"""Operands whose products are exact, and models of many layers, for the tests of matrix units."""

import copy
import re

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

from tests.helpers import eager
from tests.helpers.emulator import assembly
from tests.helpers.tiles import launched
from xpuc.format.quantization import GROUPS


class SideBySide(nn.ModuleList):
    """Each layer has an input of its own, so that one compilation covers many shapes."""

    def forward(self, *inputs):
        return tuple(layer(x) for layer, x in zip(self, inputs, strict=True))


def integers(*shape, dtype=torch.float16):
    """Sums of their products are exact in fp32, so only the last rounding is left, and it is the same."""
    return torch.randint(-3, 4, shape).to(dtype)


def with_integers(model, dtype=torch.float16):
    for parameter in model.parameters():
        parameter.data = integers(*parameter.shape, dtype=dtype)
    return model.requires_grad_(False)


def with_codes(model, bits, dtype=torch.float16):
    """Weights that quantizing keeps: each group has both extreme codes, and a power of two as its scale."""
    highest, group = 2 ** (bits - 1) - 1, GROUPS[bits]
    for weight in with_integers(model, dtype).parameters():
        if weight.ndim > 1:
            codes = torch.randint_like(weight, -highest, highest + 1)
            codes[:, ::group], codes[:, 1::group] = -8 if bits == 4 else -highest, highest
            scales = 2.0 ** -torch.randint_like(weight[:, ::group], bits, bits + 3)
            weight.data = codes * scales.repeat_interleave(group, 1)[:, : weight.shape[1]]
    return model


def linear_layers(shapes, dtype=torch.float16):
    """And their inputs. A shape is rows, depth and columns."""
    model = SideBySide(nn.Linear(depth, columns, bias=False) for _, depth, columns in shapes)
    return with_integers(model, dtype), [integers(rows, depth, dtype=dtype) for rows, depth, _ in shapes]


def in_float64(model, *inputs):
    """The results of a module or a function, rounded once to the type of the first input."""
    wide = copy.deepcopy(model).double() if isinstance(model, nn.Module) else model
    # PyTorch's fused attention gives NaN for a causal mask with a negative scale.
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
        results = wide(*(each.double() if each.is_floating_point() else each for each in inputs))
    return pytree.tree_map(lambda each: each.to(inputs[0].dtype), results)


def assert_on_xmx(model, inputs, target, *, tolerance=0, further_inputs=(), **options):
    """All that multiplies does so on the matrix unit, nothing spills, and the results are right."""
    artifact = eager.compile_checked(model, *inputs, targets=[target], **options)
    with eager.load(artifact, target) as run:
        for each in (inputs, *further_inputs):
            eager.assert_same(run(*each), in_float64(model, *each), tolerance=tolerance)
    (variant,) = artifact.manifest.variants
    schedules = [kernel.schedule for kernel in launched(variant, ("GEM", "attention"))]
    assert schedules and all(each.endswith("matrix unit") for each in schedules), schedules
    assert_no_spills(variant)
    return artifact


def assert_no_spills(variant):
    spills = [(each.module, each.schedule, each.native.spill_bytes) for each in variant.kernels]
    assert not any(nbytes for *_, nbytes in spills), [each for each in spills if each[-1]]


def listings(artifact, schedule="GEMM"):
    """The disassembly of each launch with that schedule."""
    kernels = launched(artifact.manifest.variants[0], schedule, artifact.manifest.main)
    return ["\n".join(assembly(artifact, each)) for each in kernels]


def has_integer_dpas(text, bits):
    return bool(re.search(rf"dpas\.8x\d .*:d .*:{'s4' if bits == 4 else 'b'} .*:b", text))
