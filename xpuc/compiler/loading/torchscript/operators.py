"""TorchScript's operators: PyTorch's own on tensors, and Python's on the rest, which keeps sizes symbolic."""

import functools
import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend.paths.raising import ModelError
from xpuc.compiler.loading.torchscript.rows import ON_ROWS, Rows

_KEY_PADDING = 1
"""The `mask_type` of a mask with a row for each sequence. The others broadcast to the scores as they are."""


def multi_head_attention(*arguments: Any) -> tuple[Tensor, Tensor | None]:
    """`aten::_native_multi_head_attention`"""
    *inputs, _, heads, weight, bias, out_weight, out_bias, mask, need_weights, average, mask_type = arguments
    query, key, value = (
        F.linear(*operands).unflatten(-1, (heads, -1)).transpose(1, 2)
        for operands in zip(inputs, weight.chunk(3), bias.chunk(3), strict=True)
    )
    kept = None if mask is None else (mask[:, None, None] if mask_type == _KEY_PADDING else mask) == 0
    attended = F.scaled_dot_product_attention(query, key, value, kept)
    result = F.linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, None
    scores = query @ key.mT * query.shape[-1] ** -0.5
    weights = (scores if kept is None else torch.where(kept, scores, -torch.inf)).softmax(-1)
    return result, weights.mean(1) if average else weights


def encoder_layer(x: Tensor, width: int, heads: int, *arguments: Any) -> Tensor:
    """`aten::_transformer_encoder_layer_fwd`"""
    projections, (gelu, norm_first, eps) = arguments[:4], arguments[4:7]
    first_norm, second_norm, widening, narrowing, (mask, mask_type) = (
        arguments[start : start + 2] for start in range(7, 17, 2)
    )

    def attend(x: Tensor) -> Tensor:
        return multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, *widening)
        return F.linear(F.gelu(hidden) if gelu else F.relu(hidden), *narrowing)

    for block, (gain, bias) in (attend, first_norm), (feed_forward, second_norm):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], gain, bias, eps))
        else:
            x = F.layer_norm(x + block(x), [width], gain, bias, eps)
    return x


_TRANSFORMER_LAYERS = re.compile(r"torch[/\\]nn[/\\]modules[/\\](transformer|activation)")


@dataclass(frozen=True)
class Number:
    """A tensor of no dimensions whose value is known, as a trace makes of each size."""

    value: Any
    dtype: torch.dtype


def as_tensors(tree: Any) -> Any:
    return pytree.tree_map_only(Number, lambda number: torch.full((), number.value, dtype=number.dtype), tree)


def _number(value: Any, wide: bool = False) -> Number:
    if isinstance(value, float | torch.SymFloat):
        return Number(value, torch.float64 if wide else torch.float32)
    return Number(value, torch.bool if isinstance(value, bool | torch.SymBool) else torch.int64)


def _item(value: Any) -> Any:
    return value.value if isinstance(value, Number) else value.item() if torch.is_tensor(value) else value


def _truth(value: Any) -> Any:
    number = _item(value)
    return number if isinstance(number, bool | torch.SymBool) else number != 0


def _negation(value: Any) -> Any:
    """SymPy would make `x >= 1` of `not x < 1`, which a NaN belies."""
    is_exact = isinstance(value, torch.SymBool) and all(
        each.is_integer for each in value.node.expr.free_symbols
    )
    return torch.sym_not(value) if is_exact else not value


def _tensor(data: Any, dtype: int | None, *_: Any) -> Tensor:
    """TorchScript knows a dtype by its number, which only an operator's overload takes."""
    return torch.tensor(data, dtype=None if dtype is None else torch.ops.aten.empty([0], dtype=dtype).dtype)


def _divide(a: Any, b: Any, rounding: str | None = None) -> Any:
    if rounding is None:
        return a / b
    return a // b if rounding == "floor" or (a >= 0 and b > 0) else math.trunc(a / b)


def _raise(message: str, *_: Any) -> None:
    raise ModelError(message)


def _in_place(method: str) -> Callable[..., Any]:
    def change(container: Any, *args: Any) -> Any:
        getattr(container, method)(*args)
        return container

    return change


def _extremum(choose: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *values: functools.reduce(choose, values[0] if len(values) == 1 else values)


_ON_ANYTHING: dict[str, Callable[..., Any]] = {
    "size": lambda x, axis=None: list(as_tensors(x).shape) if axis is None else x.shape[axis],
    "numel": lambda x: as_tensors(x).numel(),
    "dim": lambda x: as_tensors(x).ndim,
    "len": lambda x: x.shape[0] if torch.is_tensor(x) else len(x),
    "device": lambda *_: torch.device("cpu"),
    "data": lambda x: x,
    "tensor": _tensor,
    "tolist": lambda x, *_: x.tolist(),
    "NumToTensor": _number,
    **dict.fromkeys(("Int", "IntImplicit"), lambda x: torch.sym_int(_item(x))),
    **dict.fromkeys(("Float", "FloatImplicit"), lambda x: torch.sym_float(_item(x))),
    **dict.fromkeys(("ScalarImplicit", "item"), _item),
    "Bool": _truth,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "format": lambda text, *values: functools.reduce(
        lambda done, v: done.replace("{}", str(v), 1), values, text
    ),
    "RaiseException": _raise,
    **dict.fromkeys(("warn", "Print", "set_grad_enabled"), lambda *_: None),
    "is_grad_enabled": lambda: False,
    "requires_grad": lambda x: isinstance(x, torch.nn.Parameter) and x.requires_grad,
    "_native_multi_head_attention": multi_head_attention,
    "_transformer_encoder_layer_fwd": encoder_layer,
    "_convolution": lambda *args: torch.convolution(*args[:9]),
}
_ON_CONTAINERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("__getitem__", "TupleIndex"), operator.getitem),
    **{name: _in_place(name) for name in ("append", "extend", "insert", "clear", "reverse", "update")},
    **{name: getattr(operator, name) for name in ("add", "mul", "eq", "ne")},
    "_set_item": _in_place("__setitem__"),
    "add_": operator.iadd,
    "__contains__": operator.contains,
    "slice": lambda items, *bounds: items[slice(*bounds)],
    "pop": lambda items, *args: items.pop(*args),
    "get": lambda items, *args: items.get(*args),
    "copy": lambda items: items.copy(),
    **dict.fromkeys(("list", "keys"), list),
    "values": lambda items: list(items.values()),
    "items": lambda items: list(items.items()),
}
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ("mul", "neg", "floordiv", "eq", "ne", "lt", "le", "gt", "ge")
    },
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "div": _divide,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "__and__": operator.and_,
    "__or__": operator.or_,
    "__not__": _negation,
    "abs": abs,
    "__range_length": lambda start, stop, step: torch.sym_max(-((start - stop) // step), 0),
    "__derive_index": lambda iteration, start, step: start + iteration * step,
    "min": _extremum(torch.sym_min),
    "max": _extremum(torch.sym_max),
    "detach": lambda a: a,
}
_ON_PYTHON_NUMBERS = {"floor": math.floor, "ceil": math.ceil, "sqrt": torch._sym_sqrt, "pow": operator.pow}  # type: ignore[attr-defined]


def call_operator(node: Any, inputs: Sequence[Any]) -> Any:
    name = node.kind().partition("::")[2]
    # PyTorch's transformer layers turn to nested tensors, unless a gradient may be wanted.
    if name in ("is_grad_enabled", "requires_grad") and _TRANSFORMER_LAYERS.search(node.sourceRange()):
        return True
    if inputs and (isinstance(inputs[0], Rows) or (name in ("stack", "cat") and inputs[0] == [])):
        if name not in ON_ROWS:
            raise NotImplementedError(f"it uses {node.kind()} on a list whose length varies")
        return ON_ROWS[name](Rows.of(inputs[0]), *inputs[1:])
    if name == "unbind" and isinstance(as_tensors(inputs[0]).shape[inputs[1]], torch.SymInt):
        return Rows(inputs[0].movedim(inputs[1], 0))
    if name in _ON_ANYTHING:
        return _ON_ANYTHING[name](*inputs)
    if name in _ON_CONTAINERS and isinstance(inputs[0], list | tuple | dict):
        return _ON_CONTAINERS[name](*inputs)
    leaves = pytree.tree_leaves(inputs)
    if not any(map(torch.is_tensor, leaves)):
        numbers = [each for each in inputs if isinstance(each, Number)]
        if not numbers and (function := _ON_NUMBERS.get(name) or _ON_PYTHON_NUMBERS.get(name)):
            return function(*inputs)
        if numbers and name not in ("min", "max") and (function := _ON_NUMBERS.get(name.removesuffix("_"))):
            return _number(function(*map(_item, inputs)), any(n.dtype == torch.float64 for n in numbers))
    return _call_torch(node, name, inputs)


def _call_torch(node: Any, name: str, inputs: Sequence[Any]) -> Any:
    if node.schema() == "(no schema)":
        raise NotImplementedError(f"it uses {node.kind()}, a part of TorchScript that xpuc does not read")
    schema = torch._C.parse_schema(node.schema())
    if schema.is_mutable and isinstance(inputs[0], list | dict):
        raise NotImplementedError(f"it changes a container with {node.kind()}")
    packet = getattr(getattr(torch.ops, node.kind().partition("::")[0]), name)
    overload = getattr(packet, schema.overload_name or "default")
    if torch._C._should_allow_numbers_as_tensors(name) and torch.is_tensor(inputs[0]):
        inputs = [each.value if isinstance(each, Number) else each for each in inputs]
    pairs = list(zip(schema.arguments, as_tensors(list(inputs)), strict=True))
    args = [value for argument, value in pairs if not argument.kwarg_only]
    kwargs = {argument.name: value for argument, value in pairs if argument.kwarg_only}
    return overload(*args, **kwargs)
