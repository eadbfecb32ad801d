"""Which calls of a model take values that fp16 may not hold, found by running the exported graph in PyTorch.

`lower-precision` leaves those calls in float32. What an example does not show is caught when it happens, by
the check that the same pass puts into each conversion.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from xpuc.compiler.frontend import ImportedModel
from xpuc.compiler.frontend.capture.examples import Example, graph_arguments
from xpuc.compiler.frontend.capture.export import quiet
from xpuc.compiler.frontend.capture.sources import origin_of_node, summary_of
from xpuc.compiler.frontend.eager.large_weights import run_operator
from xpuc.compiler.frontend.graphs import calls_in
from xpuc.compiler.frontend.paths.operators import IN_PYTHON
from xpuc.ir.dialect import WIDE_CALLS
from xpuc.ir.functions import functions
from xpuc.support.errors import warn_once

aten = torch.ops.aten

_HEADROOM = 32
"""In Flan-T5, real text gives some layers values that are tens of times those of a short example."""
_LARGEST = torch.finfo(torch.float16).max / _HEADROOM
_SMALLEST = torch.finfo(torch.float16).smallest_normal

_ENOUGH_TOKENS, _MOST_RUNS = 512, 16
_ADDING_GEMMS = (aten.addmm, aten.baddbmm, aten.addbmm, aten.addmv)
_GEMMS = (aten.mm, aten.bmm, aten.mv, aten.dot, *_ADDING_GEMMS)

_Place: TypeAlias = tuple[tuple[str, ...], str, str, int]
"""A call's layers, operator and line, and how many such came before it. The same in all entry points."""


def mark_wide_calls(imported: ImportedModel, wide_entries: Collection[str] = ()) -> None:
    """What one entry point shows holds for all: a prompt tells more about decoding than one token does."""
    states = {name for each in imported.weights if each.mutable for name in (each.name, *each.aliases)}
    places, wide = {}, set()
    for entry, program in imported.programs.items():
        places[entry] = _places(program.graph_module)
        nodes = (
            places[entry] if entry in wide_entries else _measure(program, imported.examples[entry], states)
        )
        wide |= {places[entry][node] for node in nodes}
    with imported.module.context:
        for entry, function in functions(imported.module).items():
            # An origin numbers the calls from 1, in the order of `calls_in`.
            if calls := [call for call, place in enumerate(places[entry].values(), 1) if place in wide]:
                WIDE_CALLS.set(function.op, tuple(calls))


def fits_fp16(tensor: Tensor) -> bool:
    """Whether its largest finite element is a normal fp16 number, with headroom for other inputs."""
    if tensor.is_complex():
        return fits_fp16(tensor.abs())
    if not (tensor.is_floating_point() and tensor.numel()):
        return True
    lowest, highest = map(float, tensor.aminmax())
    if not math.isfinite(highest - lowest) and not tensor.isfinite().all():
        return fits_fp16(tensor.nan_to_num(0, 0, 0))
    peak = max(highest, -lowest)
    return peak == 0 or _SMALLEST <= peak <= _LARGEST


def random_tokens(vocabulary: int, shape: Iterable[int]) -> Tensor:
    """By Zipf's law: special tokens and punctuation bring the largest values, and mostly have low ids."""
    return ((vocabulary + 1) ** torch.rand(tuple(shape))).long().sub(1).clamp(max=vocabulary - 1)


def _places(module: fx.GraphModule) -> dict[fx.Node, _Place]:
    places, seen = {}, Counter[object]()
    for node in dict.fromkeys(calls_in(module)):
        origin = origin_of_node(node, 0)
        layers = tuple(path for path, _ in node.meta.get("nn_module_stack", {}).values())
        key = layers, origin.operator, origin.site
        places[node] = (*key, seen[key])
        seen[key] += 1
    return places


def _measure(program: ExportedProgram, example: Example, states: set[str]) -> set[fx.Node]:
    """One run on the example. Its token ids are often placeholders, so further runs draw others."""
    specs = dict(zip(program.graph.nodes, program.graph_signature.input_specs, strict=False))
    inputs = {node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT}
    unchanging = {
        node for node, spec in specs.items() if spec.kind == InputKind.PARAMETER and spec.target not in states
    }
    arguments = [
        value.detach().clone() if isinstance(value, Tensor) and node not in unchanging else value
        for node, value in zip(specs, graph_arguments(program, example), strict=True)
    ]
    measurement, failure = _Measurement(inputs, unchanging), ""
    with quiet(), torch.no_grad(), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        for run in range(_MOST_RUNS + 1):
            measurement.draws_tokens = run > 0
            failure = measurement.run(program.graph_module, arguments)
            if not measurement.takes_tokens or measurement.tokens_drawn >= _ENOUGH_TOKENS:
                break
    if failure:
        warn_once(
            f"xpuc: cannot measure which values fit fp16, since PyTorch fails on the example {failure}. "
            "The calls after that use fp16, and raise an error if they overflow; give a realistic example"
        )
    return measurement.wide


class _Measurement:
    """Runs a graph, and notes the calls with an operand that does not fit."""

    def __init__(self, inputs: set[fx.Node], unchanging: set[fx.Node]) -> None:
        self.wide: set[fx.Node] = set()
        self.takes_tokens, self.draws_tokens, self.tokens_drawn = False, False, 0
        self._inputs, self._unchanging = inputs, unchanging
        self._verdicts: dict[fx.Node, bool] = {}
        self._last: fx.Node

    def run(self, module: fx.GraphModule, arguments: list[Any]) -> str:
        """Returns where and why PyTorch refused the arguments, or nothing."""
        try:
            _Interpreter(module, self).run(*arguments)
        except (IndexError, RuntimeError, ValueError) as error:
            origin = origin_of_node(self._last, 0)
            return f"in {origin.operator}{origin.site and ' at '}{origin.site}: {summary_of(error)}"
        return ""

    def call(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        self._last = node
        function: Any = node.target
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if not isinstance(function, torch._ops.OpOverload):
            return IN_PYTHON.get(function, function)(*args, **kwargs)
        if not all(self._fits(operand, values[operand]) for operand in _without_addends(node)):
            self.wide.add(node)
        if function is aten.embedding.default and self._is_input(node.all_input_nodes[-1]):
            self.takes_tokens = True
            if self.draws_tokens:
                args = (args[0], random_tokens(len(args[0]), args[1].shape), *args[2:])
                self.tokens_drawn += args[1].numel()
        with _InnerGemms(partial(self.wide.add, node), known=pytree.tree_leaves(args)):
            return function(*args, **kwargs)

    def _fits(self, operand: fx.Node, value: Any) -> bool:
        if operand not in self._unchanging or operand not in self._verdicts:
            self._verdicts[operand] = not isinstance(value, Tensor) or fits_fp16(value)
        return self._verdicts[operand]

    def _is_input(self, node: fx.Node) -> bool:
        """Or a view of one, unlike the positions that a model counts for itself."""
        if getattr(node.target, "is_view", False):
            return self._is_input(node.all_input_nodes[0])
        return node in self._inputs


def _without_addends(node: fx.Node) -> list[fx.Node]:
    """Its operands but for a bias or a mask, which is added in float32 anyway and may well be -1e9."""
    function: Any = node.target
    addends = {"bias", "attn_mask", "self" if function.overloadpacket in _ADDING_GEMMS else None}
    named = dict(zip((each.name for each in function._schema.arguments), node.args, strict=False))
    operands: list[fx.Node] = []
    fx.map_arg(
        [value for name, value in (named | node.kwargs).items() if name not in addends], operands.append
    )
    return operands


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, measurement: _Measurement) -> None:
        super().__init__(module)
        self._measurement = measurement

    def run_node(self, n: fx.Node) -> Any:
        if n.op == "call_function":
            return self._measurement.call(n, self.env)
        value = super().run_node(n)
        return _Interpreter(value, self._measurement).run if isinstance(value, fx.GraphModule) else value


class _InnerGemms(TorchDispatchMode):
    """Sees the factors that one call makes for itself, as a GEMM's result that goes into the next."""

    def __init__(self, on_misfit: Callable[[], None], known: Iterable[Any]) -> None:
        """`known` are the call's operands, which are not read a second time."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_misfit = on_misfit
        self._known = {each.untyped_storage().data_ptr() for each in known if isinstance(each, Tensor)}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for factor in args[-2:] if func.overloadpacket in _GEMMS else ():
            if factor.untyped_storage().data_ptr() not in self._known and not fits_fp16(factor):
                self._on_misfit()
        return run_operator(func, args, kwargs or {})
