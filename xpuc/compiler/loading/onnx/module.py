"""The module that stands for a file, and the inputs that the file declares."""

import inspect
import keyword
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnx import ModelProto, TypeProto, ValueInfoProto
from torch import Tensor, nn

from xpuc.compiler.frontend.capture.weights import dtype_name
from xpuc.compiler.frontend.sizes.ranges import Range
from xpuc.compiler.loading.errors import cut_short, flags
from xpuc.compiler.loading.examples import Loaded, source_for
from xpuc.compiler.loading.onnx.graph import GraphBuilder
from xpuc.compiler.loading.onnx.interpreter import Closure, Graph
from xpuc.compiler.loading.onnx.reader import read_model
from xpuc.compiler.loading.onnx.values import Value, bounded, tensor, torch_dtype, typed
from xpuc.compiler.loading.shape_syntax import Input
from xpuc.format.dtypes import Array
from xpuc.format.tensors import to_torch
from xpuc.support.errors import XpucError, explaining
from xpuc.support.wording import count, list_some

_MOST_IN_EXAMPLE = 2**28
"""Elements. A file's word alone does not make xpuc allocate more for an input."""
_TYPICAL = 96
"""About what a dynamic dimension of an image is in the example."""


@dataclass(frozen=True)
class Declared:
    """An input or an output, as the file describes it."""

    name: str
    type: int
    shape: tuple[int | Range, ...] | None


class OnnxModule(nn.Module):
    """It takes the graph's inputs in order, and gives a dict of its outputs."""

    sees_strides = False

    def __init__(self, model: ModelProto, path: Path) -> None:
        super().__init__()
        builder = GraphBuilder(model, path)
        graph = builder.build()
        listed = {each.name: each for each in model.graph.input}
        self.inputs = [_declared(listed[name], "input") for name in graph.inputs]
        self.outputs = [_declared(each, "output") for each in model.graph.output]
        places = [self._add_weight(name, array) for name, array, _ in builder.weights]
        self.weight_names = {place: name for place, (name, *_) in zip(places, builder.weights, strict=True)}
        """For each weight, its name in the file."""
        parameters = _identifiers(list(graph.inputs))
        self.public_names = dict(zip(parameters, graph.inputs, strict=True))
        kinds = {place: kind for place, (*_, kind) in zip(places, builder.weights, strict=True)}
        forward = _forward(graph, parameters, kinds)
        self.__class__ = type(_identifiers([path.stem])[0], (OnnxModule,), {"forward": forward})
        self.eval()

    def _add_weight(self, name: str, array: Array | nn.Module) -> str:
        """Under that name, as far as an attribute can have it. Export writes these names into source code."""
        *steps, last = (re.sub(r"[^\w:/@#+=,()\[\] -]", "_", step) or "_" for step in name.split("."))
        owner: nn.Module = self
        path = []
        for step in steps:
            while step not in owner._modules and _is_taken(owner, step):
                step += "_"
            if step not in owner._modules:
                owner.add_module(step, nn.Module())
            owner = owner.get_submodule(step)
            path.append(step)
        while _is_taken(owner, last):
            last += "_"
        if isinstance(array, nn.Module):
            owner.add_module(last, array)
        else:
            weight = to_torch(array)
            owner.register_parameter(last, nn.Parameter(weight, weight.is_floating_point()))
        return ".".join([*path, last])

    def float(self) -> "OnnxModule":
        """The graph fixes each weight's type, whatever its inputs' are."""
        return self

    def complete_inputs(self, given: Sequence[Input]) -> list[Input]:
        """All inputs, in order. What `given` says of a named dimension holds wherever the file has it."""
        names = [each.name for each in self.inputs]
        chosen = {each.name: each for each in given if each.name}
        unnamed, free = [each for each in given if not each.name], [n for n in names if n not in chosen]
        takes = f"it takes {list_some(names, 20) or 'none'}"
        if strange := [name for name in chosen if name not in names]:
            raise XpucError(f"the model has no input {strange[0]!r}", takes)
        if len(unnamed) > len(free):
            raise XpucError(f"{count(len(given), 'input')} are too many", takes)
        chosen |= zip(free, unnamed, strict=False)
        narrowed: dict[str | None, int | Range] = {}
        for declared in self.inputs:
            if declared.name in chosen:
                for name, extent in _narrowing(declared, chosen[declared.name]):
                    narrowed.setdefault(name, extent)
        completed = [_completed(each, chosen.get(each.name), narrowed) for each in self.inputs]
        return _with_sums(self.inputs, completed)


def load_onnx(path: Path) -> Loaded:
    model = read_model(path)
    with explaining(lambda _: cut_short(path)):
        module = OnnxModule(model, path)
    shapes = [each.shape for each in module.inputs]
    if any(each is None for each in shapes):
        return Loaded(module)
    largest = max((math.prod(n for n in each or () if isinstance(n, int)) for each in shapes), default=0)
    if largest > _MOST_IN_EXAMPLE:
        raise XpucError(f"{path} declares an input of {largest} elements", "export it for a smaller one")
    examples = (math.prod(n if isinstance(n, int) else _TYPICAL for n in each or ()) for each in shapes)
    return Loaded(module, source_for(module, []) if sum(examples) <= 4 * _MOST_IN_EXAMPLE else None)


def _forward(graph: Graph, parameters: Sequence[str], weights: Mapping[str, int]) -> Any:
    signature = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in parameters]
    )

    def forward(self: OnnxModule, /, *args: Tensor, **kwargs: Tensor) -> dict[str, Tensor]:
        given = zip(signature.bind(*args, **kwargs).args, self.inputs, strict=True)
        captured: dict[str | int, Value] = {
            place: typed(_attribute(self, name), kind) for place, (name, kind) in enumerate(weights.items())
        }
        results = Closure(graph, captured)(*(typed(each, declared.type) for each, declared in given))
        return {name: tensor(each) for name, each in zip(graph.outputs, results, strict=True)}

    itself = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    forward.__dict__["__signature__"] = inspect.Signature([itself, *signature.parameters.values()])
    return forward


def _attribute(owner: Any, name: str) -> Any:
    for step in name.split("."):
        owner = getattr(owner, step)
    return owner


def _is_taken(owner: nn.Module, name: str) -> bool:
    return hasattr(owner, name) or keyword.iskeyword(name) or name in ("weight_names", "public_names")


def _identifiers(names: Sequence[str]) -> list[str]:
    found: list[str] = []
    for name in names:
        identifier = _identifier(name)
        while identifier in (*found, "self", "args", "kwargs"):
            identifier += "_"
        found.append(identifier)
    return found


def _identifier(name: str) -> str:
    word = re.sub(r"\W+", "_", name, flags=re.ASCII)
    return word if word.isidentifier() and not keyword.iskeyword(word) else f"n_{word}"


def _declared(info: ValueInfoProto, role: str) -> Declared:
    kind: TypeProto = info.type
    if kind.WhichOneof("value") not in ("tensor_type", None if role == "output" else ""):
        what = (kind.WhichOneof("value") or "unknown").removesuffix("_type").replace("_", " ")
        raise XpucError(
            f"the {role} {info.name!r} is of the type {what}, and a compiled model's are tensors",
            "export the model with tensors there, or cut it with onnx.utils.extract_model",
        )
    if role == "input" or kind.tensor_type.elem_type:
        torch_dtype(kind.tensor_type.elem_type)
    shape = tuple(map(_extent, kind.tensor_type.shape.dim)) if kind.tensor_type.HasField("shape") else None
    return Declared(info.name, kind.tensor_type.elem_type, shape)


def _extent(dim: Any) -> int | Range:
    """The graph may well allow less than its file declares, so no range is required."""
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    is_named = any(map(str.isalpha, dim.dim_param)) and dim.dim_param != "None"
    # Exporters call the length of a KV cache so, and it is empty in the first call.
    may_be_empty = re.fullmatch(r"past\w*", dim.dim_param)
    # `past_sequence_length + 1` does not count: optimum calls a mask's length so, whatever the new tokens.
    names = [each.strip() for each in dim.dim_param.split("+")]
    terms = tuple(map(_identifier, names)) if names[1:] and all(map(str.isidentifier, names)) else ()
    name = _identifier(dim.dim_param) if is_named else None
    return Range(name, 0 if may_be_empty else None, required=False, terms=terms)


def _narrowing(declared: Declared, given: Input) -> Iterator[tuple[str, int | Range]]:
    dtype, shape = dtype_name(torch_dtype(declared.type)), declared.shape
    pairs = list(zip(shape or (), given.shape, strict=False))
    fits = all(extent == fixed for fixed, extent in pairs if isinstance(fixed, int))
    if not fits or (shape is not None and len(shape) != len(given.shape)) or given.dtype not in (None, dtype):
        own = Input(declared.name, shape or given.shape, dtype)
        raise XpucError(
            f"the file declares {own}, which {given} does not fit",
            "--input can only narrow the dimensions that the file leaves open",
        )
    for open_, extent in pairs:
        if isinstance(open_, Range) and open_.name and extent != Range():
            yield open_.name, _named(extent, open_)


def _named(extent: int | Range, declared: int | Range) -> int | Range:
    if isinstance(extent, Range) and isinstance(declared, Range):
        return replace(extent, name=extent.name or declared.name)
    return extent


def _completed(declared: Declared, given: Input | None, narrowed: Mapping[str | None, int | Range]) -> Input:
    dtype = dtype_name(torch_dtype(declared.type))
    if declared.shape is None:
        if given is None:
            guess = flags("--input", [Input(declared.name, (1, 128))])
            raise XpucError(f"the file gives no shape for {declared.name!r}", f"add one, as in {guess}")
        return replace(given, name=None, dtype=dtype)
    own = [narrowed.get(each.name, each) if isinstance(each, Range) else each for each in declared.shape]
    asked = given.shape if given else [Range()] * len(own)
    shape = (
        mine if n == Range() else _named(n, open_)
        for n, mine, open_ in zip(asked, own, declared.shape, strict=True)
    )
    completed = Input(None, tuple(shape), dtype, given.values if given else None)
    bounded([each for each in completed.shape if isinstance(each, int)])
    return completed


def _with_sums(declared: Sequence[Declared], inputs: Sequence[Input]) -> list[Input]:
    """An axis that the file calls `past + length` gets what `--input` has made of those two."""
    axes = [
        list(zip(own.shape or [0] * len(each.shape), each.shape, strict=True))
        for own, each in zip(declared, inputs, strict=True)
    ]
    plain: dict[object, Any] = {
        own.name: extent.name if isinstance(extent, Range) else extent
        for pairs in axes
        for own, extent in pairs
        if isinstance(own, Range) and own.name and not own.terms
    }

    def summed(own: int | Range, extent: int | Range) -> int | Range:
        if not (isinstance(own, Range) and isinstance(extent, Range)):
            return extent
        is_known = plain.keys() >= set(own.terms)
        return replace(extent, terms=tuple(plain[term] for term in own.terms) if is_known else ())

    return [
        replace(each, shape=tuple(summed(*pair) for pair in pairs))
        for each, pairs in zip(inputs, axes, strict=True)
    ]
