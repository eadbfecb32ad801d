"""Weights that arrive as codes, as in a GGUF file or a GPTQ checkpoint, and stay so.

A `CodedWeight` is a module whose call gives the weight. PyTorch expands it for each use and then drops it.
In a compiled model the kernels that read it expand it, and only the codes are stored.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from xpuc.compiler.frontend.primitives import expand_codes
from xpuc.format.quantization import GROUPS
from xpuc.ir.coding import FLOAT_CODES, PLANE_PADDING, Coding, Part
from xpuc.support.errors import XpucError

_CHUNK = 2**19
"""Elements that are expanded at a time, so that the steps stay in the cache."""
_EACH_BYTE = 0x01010101
_FACTORS: dict[Part, Part] = {"scales": "block_scales", "offsets": "block_offsets"}


class CodedWeight(nn.Module):
    """An element is `(code - zero) * (scale * block scale) + offset * block offset`, in float32.

    Groups and blocks lie along the last axis, and the last of each may be short. For groups along another
    axis, give the transposed weight and transpose the result.
    """

    def __init__(
        self,
        codes: Tensor,
        bits: int,
        scales: Tensor,
        group: int | None = None,
        *,
        zeros: Tensor | None = None,
        offsets: Tensor | None = None,
        block: int = 0,
        block_scales: Tensor | None = None,
        block_offsets: Tensor | None = None,
    ) -> None:
        """Raises `ValueError` if the tensors do not fit together.

        Args:
            codes: One for each element: int8 or uint8 whose values fit in `bits`, or float8.
            bits: From 1 to 8.
            scales: They broadcast to one for each group, as `zeros` and `offsets` do. All keep their dtypes.
            group: The elements in one. None is a whole row.
            block: The elements in one. `block_scales` and `block_offsets` have a factor for each.
        """
        super().__init__()
        self.shape, length = tuple(codes.shape), codes.shape[-1]
        float_type = str(codes.dtype).removeprefix("torch.") if codes.is_floating_point() else ""
        _check(codes, bits, float_type)
        bias = 1 << bits - 1 if codes.dtype == torch.uint8 else 0
        signed = (codes - bias if bias else codes).contiguous().view(torch.int8)
        if zeros is not None and not zeros.is_floating_point():
            bias, zeros = _narrowed_zeros(bias, zeros)
        if group is None or group >= length:
            group = length + -length % GROUPS[8]
        given: dict[Part, Tensor | None] = {
            "scales": scales,
            "block_scales": block_scales,
            "zeros": zeros,
            "offsets": offsets,
            "block_offsets": block_offsets,
        }
        parts = {part: each for part, each in given.items() if each is not None}
        is_long = block_scales is not None or scales.dtype not in (torch.float16, torch.bfloat16)
        coding = Coding(bits, codes.ndim - 1, group, tuple(parts), block, bias, float_type, is_long)
        planes = _packed(signed, coding)
        names = ["codes", "lower_bits", "lowest_bits"][: len(planes)]
        for name, plane in zip(names, planes, strict=True):
            self.register_parameter(name, nn.Parameter(plane, requires_grad=False))
        # As buffers, since transformers takes a model's dtype from its first float parameter.
        for part, each in parts.items():
            shape = [*self.shape[:-1], -(-length // max(coding.sharing(part), 1))]
            try:
                self.register_buffer(part, each.expand(shape).clone(memory_format=torch.contiguous_format))
            except RuntimeError:
                raise ValueError(f"its {part} are {list(each.shape)} instead of {shape}") from None
        self._names, self._spelled = (*names, *parts), msgspec.json.encode(coding).decode()

    def forward(self) -> Tensor:
        return expand_codes([getattr(self, name) for name in self._names], self.shape, self._spelled)


class HalfWeight(nn.Module):
    """A weight that is stored in a half type, in a model that computes in float32."""

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.shape, self.values = values.shape, nn.Parameter(values, requires_grad=False)

    def forward(self) -> Tensor:
        return self.values


def attach(module: nn.Module, name: str, source: nn.Module, dtype: torch.dtype = torch.float32) -> None:
    """From now on the parameter `name` of `module` is what a call of `source` gives, in `dtype`."""
    del module._parameters[name]
    module.add_module(f"stored_{name}", source)
    kind: Any = type(module)
    module.__class__ = _computing(kind, name, dtype)


@functools.cache
def _computing(kind: Any, name: str, dtype: torch.dtype) -> type:
    members = {name: _Computed(name, dtype), "__module__": kind.__module__}
    if name != "weight":
        # A loop over a mixture's experts reads their one tensor for each of them.
        @functools.wraps(kind.forward)
        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            vars(module)[name] = getattr(module, name)
            try:
                return kind.forward(module, *args, **kwargs)
            finally:
                del vars(module)[name]

        members["forward"] = forward
    return type(kind.__name__, (kind,), members)


@dataclass(frozen=True)
class _Computed:
    name: str
    dtype: torch.dtype

    def __get__(self, module: nn.Module | None, _: type) -> Any:
        return self if module is None else getattr(module, f"stored_{self.name}")().to(self.dtype)


def _check(codes: Tensor, bits: int, float_type: str) -> None:
    if float_type in FLOAT_CODES and bits == 8:
        largest = torch.tensor(torch.finfo(codes.dtype).max).to(codes.dtype).view(torch.uint8)
        if codes.numel() and (codes.view(torch.uint8) & 0x7F).max() > largest:
            raise ValueError("it holds an infinity or a NaN")
    elif codes.dtype not in (torch.int8, torch.uint8) or not 1 <= bits <= 8:
        raise XpucError(
            f"a weight's codes cannot be {bits} bits of {codes.dtype}",
            "use integers of up to 8 bits, float8_e4m3fn or float8_e5m2",
        )
    if not codes.numel():
        raise ValueError("it is empty")


def _narrowed_zeros(bias: int, zeros: Tensor) -> tuple[int, Tensor | None]:
    """The lowest goes into the bias, which leaves a byte for each, or nothing if they are all the same."""
    lowest, highest = map(int, zeros.aminmax())
    if lowest == highest:
        return bias - lowest, None
    if highest - lowest > 255:
        return bias, zeros.float()
    return bias - lowest - 128, (zeros.int() - lowest - 128).to(torch.int8)


def _packed(codes: Tensor, coding: Coding) -> list[Tensor]:
    if coding.bits == 8:
        return [codes]
    if rest := -codes.shape[-1] % (PLANE_PADDING if coding.has_planes else 2):
        codes = nn.functional.pad(codes, (0, rest))
    if not coding.has_planes:
        pairs = codes.view(torch.int16)
        return [(pairs & 0x0F | pairs >> 4 & 0xF0).to(torch.int8)]
    planes = []
    for width, lowest in coding.planes:
        fields = codes.view(torch.int32).unflatten(-1, (-1, 8 // width)).unbind(-1)
        placed = ((each >> lowest & _mask(width)) << place * width for place, each in enumerate(fields))
        planes.append(functools.reduce(torch.bitwise_or, placed).contiguous().view(torch.int8))
    return planes


def _unpacked(planes: Sequence[Tensor], coding: Coding) -> Tensor:
    """A byte for each code, with the padding."""
    if coding.bits == 8:
        return planes[0].view(getattr(torch, coding.float_type or "int8"))
    if coding.has_planes:
        words: Tensor | int = 0
        for plane, (width, lowest) in zip(planes, coding.planes, strict=True):
            fields = [plane.view(torch.int32) >> shift & _mask(width) for shift in range(0, 8, width)]
            words = (joined := torch.stack(fields, -1).flatten(-2) << lowest + 8 - coding.bits | words)
    else:
        pairs = planes[0].to(torch.int16)
        joined = pairs << 4 & 0xF0 | pairs >> 4 << 12
    return joined.view(torch.int8) >> 8 - coding.bits


def _mask(width: int) -> int:
    return ((1 << width) - 1) * _EACH_BYTE


@torch.library.impl("xpuc::expand_codes", "CPU")
def _expand_in_pytorch(tensors: list[Tensor], shape: list[int], spelled: str) -> Tensor:
    coding, length = msgspec.json.decode(spelled, type=Coding), shape[-1]
    weight, step = torch.empty(shape, dtype=torch.float32), max(_CHUNK // length, 1)
    count = len(coding.planes)
    pieces = (each.reshape(-1, each.shape[-1]).split(step) for each in (weight, *tensors))
    for rows, *own in zip(*pieces, strict=True):
        parts = {part: each.float() for part, each in zip(coding.parts, own[count:], strict=True)}
        for part, factor in _FACTORS.items():
            if factor in parts:
                spread = parts[factor].repeat_interleave(coding.block // coding.group, -1)
                parts[part] = parts[part] * spread[:, : parts[part].shape[1]]
        rows.copy_(_unpacked(own[:count], coding)[:, :length])
        whole, rest = divmod(length, coding.group)
        _scale(rows[:, : length - rest].unflatten(1, (whole, coding.group)), parts, slice(whole), coding.bias)
        if rest:
            _scale(rows[:, None, length - rest :], parts, slice(whole, None), coding.bias)
    return weight


def _scale(groups: Tensor, parts: dict[Part, Tensor], which: slice, bias: int) -> None:
    if bias:
        groups += bias
    if "zeros" in parts:
        groups -= parts["zeros"][:, which, None]
    groups *= parts["scales"][:, which, None]
    if "offsets" in parts:
        groups += parts["offsets"][:, which, None]
