"""What a TorchScript trace shows of its mode.

Scripted code reads each layer's `training` flag as it runs. A trace has the flags too, as they were when it
was saved, but its operators got the mode as constants.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from xpuc.compiler.loading.modes import (
    BATCH_COUNTER,
    DROPPING_LAYERS,
    Mode,
    Switch,
    eval_arguments,
    is_modal_class,
    resolve_graph_mode,
    takes_mode,
    training_branches,
)
from xpuc.compiler.loading.torchscript.interpreter import is_training

_TRACED_FUNCTION = "PlaceholderModule"
"""What a function is saved in. Its flag means nothing."""
_SCRIPTED = re.compile(r'\s*File "(?!code/)')
"""How the source range of a scripted node begins. That of a traced one is a Python stack."""
_FRAME = re.compile(r"^(.+)\((\d+)\): ", re.MULTILINE)
_TRACER = re.compile(r"torch[/\\]jit[/\\]_trace\.py")


@dataclass(frozen=True)
class _Call:
    """A traced operator, and the layer whose code called it."""

    node: Any
    graph: Any
    name: str
    layer: Any
    schema: Any
    arguments: dict[str, Any]
    """The values of the constants, and for the others the node that makes them."""

    @property
    def place(self) -> str:
        kind = self.layer.original_name
        what = kind if is_modal_class(kind) else f"{self.node.kind()} in {kind}"
        return f"{what} {self.name!r}" if self.name else what

    @property
    def changes(self) -> dict[str, Any]:
        return eval_arguments(self.node.kind(), self.arguments)

    @property
    def is_torchs(self) -> bool:
        """Whether its layer is one of `torch.nn`, which all follow their flag."""
        return bool(self.layer._c._type().qualified_name().startswith("__torch__.torch.nn."))

    @property
    def frames(self) -> list[tuple[str, str]]:
        """The files and lines of the model that were running."""
        return _FRAME.findall(_TRACER.split(self.node.sourceRange())[0])

    @property
    def is_random(self) -> bool:
        return bool(self.node.isNondeterministic()) and not takes_mode(self.arguments)

    @property
    def written(self) -> str | None:
        """The attribute that it writes to."""
        target = self.node.inputsAt(0).node() if self.schema.is_mutable else None
        return target.s("name") if target and target.kind() == "prim::GetAttr" else None


def resolve_trace_modes(script: Any, path: Path, mode: Mode) -> None:
    """It changes the graphs of the layers, so it must come before they are inlined."""
    calls = list(_traced_calls(script))
    # eval() sets the flags of a trace, and leaves its operators as they are.
    is_stale = any(call.changes and call.is_torchs and not is_training(call.layer) for call in calls)
    shows_training = _ran_in_training(calls) if is_stale else script.original_name != _TRACED_FUNCTION
    if mode is Mode.AS_SHOWN and not is_stale:
        calls = [call for call in calls if is_training(script) and is_training(call.layer)]

    switches, draws = [], []
    for call in calls:
        if call.changes:
            statistics = call.arguments.get("running_mean")
            is_computed = statistics is not None and statistics.kind() != "prim::GetAttr"
            switches.append(Switch(call.place, partial(_turn_off, call), is_computed))
        elif call.is_random and DROPPING_LAYERS.search(call.layer.original_name):
            switches.append(Switch(call.place, None))
        elif call.is_random:
            draws.append(call.place)
    states = [call.written for call in calls if switches and call.written not in (None, BATCH_COUNTER)]
    branches = training_branches(frame for call in calls for frame in call.frames)
    leftovers = [*branches, *draws, *(f"the write to {name}" for name in states)]
    if resolve_graph_mode(switches, shows_training, leftovers, path, mode):
        for call in calls:
            if call.written == BATCH_COUNTER:
                call.node.output().replaceAllUsesWith(call.node.inputsAt(0))
                call.node.destroy()


def _ran_in_training(calls: list[_Call]) -> bool:
    """Whether no layer ran in eval mode, and one other than a dropout did not."""
    own = [(call, call.layer.original_name) for call in calls if call.is_torchs]
    flags = [
        call.arguments.get("train", call.arguments.get("training"))
        for call, kind in own
        if is_modal_class(kind)
    ]
    return False not in flags and any(call.changes and not DROPPING_LAYERS.search(kind) for call, kind in own)


def _traced_calls(script: Any) -> Iterator[_Call]:
    for name, layer in script.named_modules():
        for method in layer._c._method_names():
            graph = layer._c._get_method(method).graph
            for node in graph.nodes():
                if node.schema() != "(no schema)" and not _SCRIPTED.match(node.sourceRange()):
                    schema = torch._C.parse_schema(node.schema())
                    pairs = zip(schema.arguments, node.inputs(), strict=False)
                    arguments = {argument.name: _value(given) for argument, given in pairs}
                    yield _Call(node, graph, name, layer, schema, arguments)


def _value(given: Any) -> Any:
    is_plain = given.node().kind() == "prim::Constant" and not isinstance(given.type(), torch.TensorType)
    return given.toIValue() if is_plain else given.node()


def _turn_off(call: _Call) -> None:
    for name, value in call.changes.items():
        constant = call.graph.insertConstant(value)
        constant.node().moveBefore(call.node)
        call.node.replaceInput(list(call.arguments).index(name), constant)
