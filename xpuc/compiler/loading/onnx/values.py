"""What flows between nodes: tensors, and small arrays whose elements are known without running a kernel.

ONNX computes shapes as tensors. Keeping those as arrays of symbolic sizes keeps them off the device.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
import sympy
import torch
from onnx import TensorProto
from torch import Tensor
from torch.types import py_sym_types
from torch.utils._python_dispatch import _disable_current_modes

from xpuc.compiler.frontend.capture.weights import dtype_name
from xpuc.compiler.frontend.sizes.symbols import expression_of
from xpuc.format.dtypes import DTYPES, Array
from xpuc.format.tensors import to_array, to_torch
from xpuc.ir.shapes import LARGEST_INDEX
from xpuc.support.errors import XpucError

Size: TypeAlias = Any
"""An `int` or a `SymInt`."""

MOST_KNOWN = 1024
"""Elements. What is larger is left to kernels."""


@dataclass(frozen=True, eq=False)
class Known:
    array: Array
    """Of Python objects if any element is symbolic."""
    dtype: torch.dtype

    @staticmethod
    def of(elements: Iterable[Any], shape: Sequence[int], dtype: torch.dtype = torch.int64) -> "Known":
        listed = list(map(_plain, elements))
        if any(isinstance(each, py_sym_types) for each in listed):
            return Known(np.fromiter(listed, object).reshape(shape), dtype)
        return Known(np.array(listed).astype(DTYPES[dtype_name(dtype)]).reshape(shape), dtype)

    @staticmethod
    def holding(real: Tensor) -> "Known":
        return Known(to_array(real, "a constant"), real.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def is_constant(self) -> bool:
        return self.array.dtype != object

    @property
    def elements(self) -> list[Any]:
        listed: list[Any] = self.array.ravel().tolist()
        return listed

    def real(self) -> Tensor:
        """A constant as a tensor that has values."""
        real: Tensor = to_torch(self.array.copy())
        return real


@dataclass(frozen=True)
class Narrow:
    """A value of a type that PyTorch cannot compute in, such as int4, held exactly in a wider one."""

    wide: Tensor | Known
    type: int

    @property
    def shape(self) -> Sequence[Size]:
        return self.wide.shape


Value: TypeAlias = Any
"""One of the above or a tensor. A sequence is a list of those, and an optional that is empty is None."""


def _plain(number: Any) -> Any:
    if isinstance(number, py_sym_types) and not number.node.expr.free_symbols:
        return number.node.pytype(number.node.expr)
    return number


# Element types.


def type_name(kind: int) -> str:
    return str(TensorProto.DataType.Name(kind)).lower()


def torch_dtype(kind: int) -> torch.dtype:
    """That of an ONNX type, or the wider one that holds it."""
    name = onnx.helper.tensor_dtype_to_np_dtype(kind).name
    if name not in DTYPES:
        if kind == TensorProto.STRING:
            raise XpucError("tensors of strings cannot be compiled", "move that step out of the model")
        name = "float32" if "float" in name else "uint8" if name.startswith("u") else "int8"
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def is_narrow(kind: int) -> bool:
    return onnx.helper.tensor_dtype_to_np_dtype(kind).name not in DTYPES


def typed(wide: Value, kind: int) -> Value:
    return Narrow(wide, kind) if is_narrow(kind) else wide


def type_of(value: Value) -> int:
    if isinstance(value, Narrow):
        return value.type
    return int(onnx.helper.np_dtype_to_tensor_dtype(DTYPES[dtype_name(value.dtype)]))


# Conversions.


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def tensor(value: Value) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Narrow):
        return tensor(value.wide)
    if not isinstance(value, Known):
        raise XpucError("a sequence is given where a tensor is needed")
    if not value.is_constant:
        return as_vector(value.elements, value.dtype).reshape(value.shape)
    if not value.array.size:
        return torch.empty(value.shape, dtype=value.dtype)
    # A kernel has such a constant in its code, and need not load it.
    if value.array.size <= MOST_KNOWN and len(set(map(repr, value.elements))) == 1:
        return torch.full(value.shape, value.elements[0], dtype=value.dtype)
    with untraced():
        return value.real()


def as_vector(numbers: Sequence[Any], dtype: torch.dtype = torch.int64) -> Tensor:
    if not any(isinstance(each, py_sym_types) for each in numbers):
        return tensor(Known.of(numbers, [len(numbers)], dtype))
    return torch.stack([as_scalar(each, dtype) for each in numbers])


def as_scalar(number: Any, dtype: torch.dtype = torch.int64) -> Tensor:
    if isinstance(number, torch.SymBool):
        return torch.full((), torch.sym_ite(number, 1, 0)).to(dtype)
    return torch.full((), number, dtype=dtype)


def is_data(value: Value) -> bool:
    """Whether only a kernel knows its elements."""
    return isinstance(value, Tensor) and not is_same(value.numel(), 0)


def numbers(value: Value) -> list[Any]:
    """The elements of an operand, or of the attribute that it once was. A tensor's are read in each call."""
    if isinstance(value, Known):
        return value.elements
    if isinstance(value, Tensor):
        if not isinstance(value.numel(), int):
            raise XpucError("the length of a shape or a list of axes varies", "make that dimension static")
        return [each.item() for each in value.reshape(-1).unbind()] if value.numel() else []
    return list(value) if isinstance(value, list | tuple) else [value]


def number(value: Value) -> Any:
    (only,) = numbers(value)
    return only


def sizes(value: Value) -> list[Size]:
    found = numbers(value)
    for each in found:
        require(each >= 0, "a size is negative")
    return found


def bounded(shape: Sequence[Size]) -> Sequence[Size]:
    """Asked before a node makes a tensor larger than its operands, since PyTorch would allocate it."""
    if math.prod(each for each in shape if isinstance(each, int)) > LARGEST_INDEX and not any(
        is_same(n, 0) for n in shape
    ):
        raise XpucError(f"a tensor of {list(shape)} is too large: it may have {LARGEST_INDEX} elements")
    return shape


def require(condition: Any, message: str) -> None:
    """A condition on data is checked in each call."""
    if condition is False:
        raise XpucError(message)
    if isinstance(condition, Tensor):
        torch._assert(condition.all(), message)
    elif condition is not True:
        torch._check(condition, lambda: message)


def is_same(a: Size, b: Size) -> bool:
    """Whether they are in every call. Unlike `==`, it does not count as a branch of the model."""
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    return bool(sympy.expand(expression_of(a) - expression_of(b)) == 0)


def axis_of(axis: Value, rank: int, but_last: bool = False) -> int:
    """Counted from the start. Each value that an axis from data may have is a path through the model."""
    if is_data(axis):
        last = rank - 1 - but_last
        require((axis >= -rank) & (axis < rank) & (axis % rank <= last), "an axis is out of range")
        place = number(axis % rank)
        return next((each for each in range(last) if place == each), last)
    given = int(number(axis))
    require(-rank <= given < rank, f"the axis {given} is out of range for a tensor with {rank}")
    return given % rank


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """As it broadcasts against one axis of a tensor."""
    return vector.reshape(*vector.shape, *[1] * (rank - axis % rank - 1))
