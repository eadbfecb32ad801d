"""Running a TorchScript graph in Python, on the CPU, so that export can trace it."""

import re
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, nn
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.types import py_sym_types
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend.capture.interception import INTERPRETERS
from xpuc.compiler.frontend.capture.sources import is_users
from xpuc.compiler.frontend.paths.loops import BodyNeeded, trace_loop
from xpuc.compiler.loading.torchscript.operators import Number, as_tensors, call_operator
from xpuc.compiler.loading.torchscript.rows import Rows
from xpuc.support.sites import Site

_SCRIPTED = re.compile(r'^\s*File "(.+)", line (\d+)(?:, in (\w+))?')
_TRACED = re.compile(r"^(.+)\((\d+)\): (\S+)$", re.MULTILINE)
_LOOKUPS = ("prim::GetAttr", "prim::Constant")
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
    if any(isinstance(each, Rows) for each in pytree.tree_leaves(result)):
        raise NotImplementedError("it returns a list whose length varies; return torch.stack of it")
    return as_tensors(result)


class _Frame:
    def __init__(self, fetched: dict[int, Any] | None = None) -> None:
        """A loop's body that is exported by itself has `fetched` what it reads from outside."""
        self._fetched = fetched or {}
        self._values: dict[int, Any] = dict(self._fetched)

    def run(self, block: Any, arguments: Sequence[Any] = ()) -> list[Any]:
        self._bind(block.inputs(), arguments)
        for node in block.nodes():
            if not (node.kind() in _LOOKUPS and node.output().unique() in self._fetched):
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
                if isinstance(inputs[0], Rows):
                    torch._check(inputs[0].stacked.shape[0] == node.outputsSize())
                    return [inputs[0].stacked[place] for place in range(node.outputsSize())]
                return list(inputs[0])
            case "prim::ConstantChunk":
                return torch.chunk(inputs[0], node.i("chunks"), node.i("dim"))
        result = _evaluate(node, inputs)
        return [result] if node.outputsSize() == 1 else result if node.outputsSize() else []

    def _loop(self, body: Any, limit: Any, going: Any, *carried: Any) -> Sequence[Any]:
        """Iterations are unrolled for as long as it is known that there is one more."""
        iteration, state, may_trace = 0, list(carried), True
        while True:
            if may_trace and going is not False and (isinstance(going, SymBool) or isinstance(limit, SymInt)):
                try:
                    if (last := self._trace(body, iteration, going, limit, state)) is not NotImplemented:
                        return list(last)
                except BodyNeeded:
                    raise
                except Exception:
                    # A loop over the inputs' sizes can still be unrolled, which fixes them.
                    if free_unbacked_symbols(
                        [each for each in (going, limit) if isinstance(each, py_sym_types)]
                    ):
                        raise
                    may_trace = False
            if not (going and iteration < limit):
                return state
            going, *state = self.run(body, [iteration, *state])
            iteration += 1

    def _trace(self, body: Any, iteration: int, going: Any, limit: Any, state: list[Any]) -> Any:
        """The rest of the loop as one call. It may decline to start with the first iteration."""
        outer = self._fetch(body)
        growing = [node.inputsAt(0).unique() for node in _nodes_in(body) if _extends_tensors(node)]
        grown = [name for name in outer if name in growing]
        lists: list[Any] = [x for x in (*state, *map(outer.get, grown)) if growing and _holds_tensors(x)]
        if not iteration and (any(each is None for each in state) or [] in lists):
            return NotImplemented
        as_rows = {id(each): Rows.of(each) for each in lists}
        first = [as_rows.get(id(each), each) for each in (iteration, going, *state, *map(outer.pop, grown))]
        carried, others = _Leaves(first, is_carried=True), _Leaves(list(outer.values()), is_carried=False)

        def step(now: list[Any], given: list[Any]) -> list[Any]:
            (count, _, *values), around = carried.rebuilt(now), others.rebuilt(given[1:])
            rows = values[len(state) :]
            frame = _Frame(dict(zip([*outer, *grown], [*around, *rows], strict=True)))
            again, *new = frame.run(body, [count, *values[: len(state)]])
            after = _Leaves([count + 1, again, *new, *rows], is_carried=True)
            if (
                after.outline != carried.outline
                or _Leaves(around, is_carried=False).structure != others.structure
            ):
                raise NotImplementedError(
                    "a loop whose count varies changes a variable's type, or any container but a tensor list"
                )
            return after.operands

        key = next(body.inputs()).unique(), carried.outline, others.outline
        last = trace_loop(key, step, carried.operands, [limit, *others.operands], is_first=not iteration)
        if last is NotImplemented:
            return last
        values = carried.rebuilt(last)[2:]
        # Other variables may name the lists that have grown in place.
        for old, new in zip(map(self._values.get, grown), values[len(state) :], strict=True):
            self._values.update({name: new for name, value in self._values.items() if value is old})
        return values[: len(state)]

    def _fetch(self, body: Any) -> dict[int, Any]:
        """What the body reads from outside, with the weights and tensor constants that it looks up."""
        inner = {each.unique() for node in _nodes_in(body) for each in _defined_by(node)}
        inner |= {each.unique() for each in body.inputs()}
        found: dict[int, Any] = {}
        for node in _nodes_in(body):
            found |= {
                name: self._values[name] for each in node.inputs() if (name := each.unique()) not in inner
            }
            if node.kind() in _LOOKUPS and all(
                isinstance(found.get(x.unique()), Layer) for x in node.inputs()
            ):
                found[node.output().unique()] = _evaluate(node, [found[x.unique()] for x in node.inputs()])
            if node.kind() == "prim::SetAttr":
                raise NotImplementedError("it assigns to an attribute in a loop whose count varies")
        return found


def _nodes_in(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes_in(inner)
    yield block.returnNode()


def _defined_by(node: Any) -> list[Any]:
    return [*node.outputs(), *(each for block in node.blocks() for each in block.inputs())]


def _extends_tensors(node: Any) -> bool:
    is_extension = node.kind() in ("aten::append", "aten::extend", "aten::add_", "aten::add")
    return is_extension and str(node.inputsAt(0).type()) == "List[Tensor]"


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, Rows) or (isinstance(value, list) and all(map(torch.is_tensor, value)))


class _Leaves:
    """Nested values, taken apart into the operands of a loop and what stays as it is."""

    def __init__(self, values: list[Any], is_carried: bool) -> None:
        self._leaves, self.structure = pytree.tree_flatten(as_tensors(values))
        kinds = (torch.Tensor, Rows, *py_sym_types, *((int, float) if is_carried else ()))
        self._places = [place for place, leaf in enumerate(self._leaves) if isinstance(leaf, kinds)]
        self.operands = [
            getattr(self._leaves[place], "stacked", self._leaves[place]) for place in self._places
        ]
        constants = (
            isinstance(leaf, Rows)
            if isinstance(leaf, kinds)
            else (type(leaf), id(leaf) if isinstance(leaf, Layer) else repr(leaf))
            for leaf in self._leaves
        )
        self.outline: tuple[Any, ...] = str(self.structure), *constants

    def rebuilt(self, operands: list[Any]) -> list[Any]:
        leaves = list(self._leaves)
        for place, operand in zip(self._places, operands, strict=True):
            leaves[place] = Rows(operand) if isinstance(leaves[place], Rows) else operand
        values: list[Any] = pytree.tree_unflatten(leaves, self.structure)
        return values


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
