"""Between a model's nested arguments and result, and the flat tensors of its signature."""

import dataclasses
import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from xpuc.format import tensors
from xpuc.format.dtypes import Array
from xpuc.format.manifest import Signature, Tree
from xpuc.format.sizes import evaluate, evaluate_number
from xpuc.format.symbols import bind_symbols
from xpuc.runtime.device_tensors import DeviceTensor
from xpuc.support.errors import XpucError
from xpuc.support.wording import count, list_some


def flatten_arguments(signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """What the call passes for each input. An argument that holds only constants may be left out."""
    inputs = _flatten_call(signature, args, kwargs)
    if signature.layouts:
        _check_layouts(signature, inputs)
    return inputs


def _flatten_call(signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    tree = signature.arguments
    if not kwargs and len(args) == len(tree.keys) and signature.is_flat:
        return list(args)
    if len(args) > len(tree.keys):
        raise _bad_call(
            signature, f"the model takes {count(len(tree.keys), 'argument')}, but got {len(args)}"
        )
    values: dict[Any, Any] = dict(zip(tree.keys, args, strict=False))
    for name, value in kwargs.items():
        if name in values:
            raise _bad_call(signature, f"{name!r} is given both by position and by name")
        values[name] = value
    leaves: list[Any] = [None] * len(signature.inputs)
    _flatten_dict(signature, tree, values, "", leaves)
    return leaves


def _check_layouts(signature: Signature, inputs: Sequence[Any]) -> None:
    """Only a tensor's elements reach the device, so kernels cannot follow other strides as eager would."""
    views = [
        value if isinstance(value, DeviceTensor) else tensors.to_array(value, spec.name)
        for value, spec in zip(inputs, signature.inputs, strict=True)
    ]
    symbols = bind_symbols(signature, [view.shape for view in views])
    for layout in signature.layouts:
        value, view, name = inputs[layout.input], views[layout.input], signature.inputs[layout.input].name
        strides, wanted = _strides_of(view), [evaluate(stride, symbols) for stride in layout.strides]
        offset = value.storage_offset() if tensors.is_torch(value) else 0
        if 0 in view.shape:
            continue
        if any(extent > 1 and a != b for extent, a, b in zip(view.shape, strides, wanted, strict=True)):
            problem = f"has the strides {strides}, and the example had {wanted}"
        elif layout.offset not in (None, offset):
            problem = f"starts at element {offset} of its storage, and the example did at {layout.offset}"
        else:
            continue
        raise XpucError(
            f"the model's result depends on how its inputs lie in memory, and {name!r} {problem}",
            "pass a copy that is laid out like the example, or compile with an example like this input",
        )


def _strides_of(view: Array | DeviceTensor) -> list[int]:
    if isinstance(view, DeviceTensor):
        return [math.prod(view.shape[axis + 1 :]) for axis in range(len(view.shape))]
    return [stride // view.itemsize for stride in view.strides]


def name_inputs(signature: Signature, given: Sequence[tuple[str | None, Array]]) -> dict[str, Array]:
    """Arrays without a name fill the first inputs that the named ones leave. Some may stay unfilled."""
    names = [spec.name for spec in signature.inputs]
    taken = [name for name, _ in given if name is not None]
    if twice := [name for name in taken if taken.count(name) > 1]:
        raise XpucError(f"the input {twice[0]!r} is given twice")
    if unknown := [name for name in taken if name not in names]:
        raise XpucError(f"the model has no input {list_some(unknown)}", f"its inputs are {', '.join(names)}")
    if len(given) > len(names):
        raise miscounted_inputs(signature, len(given))
    left = (name for name in names if name not in taken)
    return {next(left) if name is None else name: array for name, array in given}


def miscounted_inputs(signature: Signature, given: int) -> XpucError:
    return _bad_call(signature, f"the model takes {count(len(signature.inputs), 'input')}, but got {given}")


def build_tree(tree: Tree, tensors: Sequence[Any], symbols: Mapping[str, int]) -> Any:
    if tree.kind == "tensor":
        return tensors[tree.index]
    if tree.kind == "constant":
        return tree.value
    if tree.kind == "size":
        return evaluate(tree.size, symbols)
    if tree.kind == "real":
        return float(evaluate_number(tree.size, symbols))
    if tree.kind == "truth":
        return bool(evaluate(tree.size, symbols))
    children = [build_tree(child, tensors, symbols) for child in tree.children]
    if tree.kind == "dict":
        return dict(zip(tree.keys, children, strict=True))
    return tuple(children) if tree.kind == "tuple" else children


def _flatten(signature: Signature, tree: Tree, value: Any, path: str, leaves: list[Any]) -> None:
    if tree.kind == "tensor":
        leaves[tree.index] = value
    elif tree.kind == "constant":
        _check_constant(tree, value, path)
    elif tree.kind == "dict":
        entries = _as_mapping(value)
        if entries is None:
            raise _bad_call(signature, f"{path} is {type(value).__name__}, but the model takes a dict there")
        _flatten_dict(signature, tree, entries, path, leaves)
    elif not isinstance(value, tuple | list):
        raise _bad_call(
            signature, f"{path} is {type(value).__name__}, but the model takes a {tree.kind} there"
        )
    elif len(value) != len(tree.children):
        problem = f"{path} has {count(len(value), 'item')}, but the model takes {len(tree.children)}"
        raise _bad_call(signature, problem)
    else:
        for index, child in enumerate(tree.children):
            _flatten(signature, child, value[index], f"{path}[{index}]", leaves)


def _flatten_dict(
    signature: Signature, tree: Tree, values: Mapping[Any, Any], path: str, leaves: list[Any]
) -> None:
    missing, found = [], 0
    for key, child in zip(tree.keys, tree.children, strict=True):
        if key in values:
            found += 1
            _flatten(signature, child, values[key], _join(path, key), leaves)
        elif _holds_tensors(child):
            missing.append(_join(path, key))
    if found < len(values):
        unknown = [_join(path, key) for key in values if key not in tree.keys]
        raise _bad_call(signature, f"the model has no argument {list_some(unknown)}")
    if missing:
        raise _bad_call(signature, f"missing {count(len(missing), 'argument')}: {list_some(missing)}")


def _as_mapping(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _check_constant(tree: Tree, value: Any, path: str) -> None:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool | int | float | str | None):
        both_nan = value != value and tree.value != tree.value
        if value == tree.value or both_nan:
            return
        given = reprlib.repr(value)
    else:
        given = type(value).__name__
    raise XpucError(
        f"{path} is {given}, but it was fixed at {tree.value!r} when the model was exported",
        "leave it out, or compile the model with the value that you need",
    )


def _holds_tensors(tree: Tree) -> bool:
    return tree.kind == "tensor" or any(map(_holds_tensors, tree.children))


def _join(path: str, key: object) -> str:
    return f"{path}[{key!r}]" if path else str(key)


def _bad_call(signature: Signature, problem: str) -> XpucError:
    return XpucError(problem, f"the signature is {signature}")
