"""Running a TorchScript graph in Python, on the CPU, so that export can trace it."""

import re
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, nn

from xpuc.compiler.frontend.capture.interception import INTERPRETERS
from xpuc.compiler.frontend.capture.sources import is_users
from xpuc.compiler.loading.torchscript.operators import Number, as_tensors, call_operator
from xpuc.support.sites import Site

_SCRIPTED = re.compile(r'^\s*File "(.+)", line (\d+)(?:, in (\w+))?')
_TRACED = re.compile(r"^(.+)\((\d+)\): (\S+)$", re.MULTILINE)
_CONTAINERS = {"prim::ListConstruct": list, "prim::TupleConstruct": tuple}
_TYPES: dict[str, Any] = {
    "TensorType": torch.Tensor,
    "StringType": str,
    "NoneType": type(None),
    "AnyType": object,
    "IntType": int | SymInt,
    "FloatType": float | SymFloat,
    "BoolType": bool | SymBool,
    "DictType": dict,
    "ListType": list,
    "AnyListType": list,
    "TupleType": tuple,
    "AnyTupleType": tuple,
}


class Layer(nn.Module):
    """The weights of a TorchScript module and of its children, under their own names."""

    def __init__(self, script: Any) -> None:
        super().__init__()
        self.training = is_training(script)
        self.__dict__.update(original_name=script.original_name, _attributes=script._c)
        for name, tensor in script._parameters.items():
            self._parameters[name] = (
                None if tensor is None else nn.Parameter(tensor, tensor.is_floating_point())
            )
        self._buffers.update(script._buffers.items())
        self._modules.update({name: Layer(child) for name, child in script._modules.items()})

    def read(self, name: str) -> Any:
        for members in (self._parameters, self._buffers, self._modules):
            if name in members:
                return members[name]
        return self.training if name == "training" else self.__dict__["_attributes"].getattr(name)

    def write(self, name: str, value: Any) -> None:
        buffer = self._buffers.get(name)
        if buffer is None:
            raise NotImplementedError(f"it assigns to the attribute {name!r}, and only a buffer can be state")
        if value is not buffer:
            buffer.copy_(as_tensors(value))


def is_training(script: Any) -> bool:
    """A frozen module has no such attribute, and was in eval mode."""
    return bool(script._c.hasattr("training") and script._c.getattr("training"))


def run_graph(graph: Any, *arguments: Any) -> Any:
    (result,) = _Frame().run(graph, arguments)
    return as_tensors(result)


class _Frame:
    def __init__(self) -> None:
        self._values: dict[int, Any] = {}

    def run(self, block: Any, arguments: Sequence[Any] = ()) -> list[Any]:
        self._bind(block.inputs(), arguments)
        for node in block.nodes():
            self._bind(node.outputs(), self._results(node, self._read(node.inputs())))
        return self._read(block.outputs())

    def _bind(self, names: Any, values: Sequence[Any]) -> None:
        self._values.update(zip((name.unique() for name in names), values, strict=True))

    def _read(self, names: Any) -> list[Any]:
        return [self._values[name.unique()] for name in names]

    def _results(self, node: Any, inputs: list[Any]) -> Sequence[Any]:
        match node.kind():
            case "prim::If":
                then, otherwise = node.blocks()
                return self.run(then if inputs[0] else otherwise)
            case "prim::Loop":
                return self._loop(next(node.blocks()), *inputs)
            case "prim::ListUnpack" | "prim::TupleUnpack":
                return list(inputs[0])
            case "prim::ConstantChunk":
                return torch.chunk(inputs[0], node.i("chunks"), node.i("dim"))
        result = _evaluate(node, inputs)
        return [result] if node.outputsSize() == 1 else result if node.outputsSize() else []

    def _loop(self, body: Any, limit: Any, going: Any, *carried: Any) -> Sequence[Any]:
        step, state = 0, list(carried)
        while going and step < limit:
            going, *state = self.run(body, [step, *state])
            step += 1
        return state


def _site(variables: Mapping[str, Any]) -> Site:
    """A scripted node has its line, and a traced one the stack from the inside out."""
    text = variables["node"].sourceRange().partition("_trace.py")[0]
    frames = _SCRIPTED.findall(text)[:1] or _TRACED.findall(text)
    own = [frame for frame in frames if is_users(frame[0])]
    return Site(own[0][0], int(own[0][1]), own[0][2]) if own else Site()


INTERPRETERS[_Frame._results.__code__] = _site


def _evaluate(node: Any, inputs: list[Any]) -> Any:
    match kind := node.kind():
        case "prim::Constant":
            return _constant(node.output().toIValue())
        case "prim::GetAttr":
            owner, name = inputs[0], node.s("name")
            return _on_cpu(owner.read(name) if isinstance(owner, Layer) else vars(owner)[name])
        case "prim::SetAttr" if isinstance(inputs[0], Layer):
            return inputs[0].write(node.s("name"), inputs[1])
        case "prim::SetAttr":
            return vars(inputs[0]).update({node.s("name"): inputs[1]})
        case "prim::CreateObject":
            return types.SimpleNamespace()
        case "prim::Enter" | "prim::Exit" if "grad_mode" in str(node.inputsAt(0).type()):
            return None
        case "prim::ListConstruct" | "prim::TupleConstruct":
            return _CONTAINERS[kind](inputs)
        case "prim::DictConstruct":
            return dict(zip(inputs[::2], inputs[1::2], strict=True))
        case "prim::TupleSlice":
            return inputs[0][node.i("beg") : node.i("end")]
        case "prim::isinstance":
            return any(_is_instance(as_tensors(inputs[0]), wanted) for wanted in node.tys("types"))
        case "prim::Uninitialized":
            return None
        case "prim::unchecked_cast":
            return inputs[0]
    return _on_cpu(call_operator(node, inputs))


def _constant(value: Any) -> Any:
    # A trace records a Python number as a tensor of these types.
    if isinstance(value, torch.Tensor) and value.ndim == 0 and value.dtype in (torch.int64, torch.float64):
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            return Number(value.item(), value.dtype)
    return _on_cpu(value)


def _on_cpu(value: Any) -> Any:
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _is_instance(value: Any, wanted: Any) -> bool:
    kind, inner = wanted.kind(), wanted.containedTypes()
    if kind in ("OptionalType", "UnionType"):
        return (kind == "OptionalType" and value is None) or any(_is_instance(value, each) for each in inner)
    if kind not in _TYPES:
        raise NotImplementedError(f"it tests whether a value is a {wanted.annotation_str}")
    if not isinstance(value, _TYPES[kind]) or (kind == "IntType" and isinstance(value, bool)):
        return False
    if kind == "TupleType":
        return len(value) == len(inner) and all(map(_is_instance, value, inner))
    items = value.items() if kind == "DictType" else zip(value) if kind == "ListType" else ()
    return all(all(map(_is_instance, item, inner)) for item in items)
