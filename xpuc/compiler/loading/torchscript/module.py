"""A file from `torch.jit.save`, traced or scripted, as an ordinary module."""

import ast
import inspect
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from xpuc.compiler.frontend import Source
from xpuc.compiler.frontend.capture.sources import summary_of
from xpuc.compiler.loading.copied_weights import find_original, is_dense, is_uniform
from xpuc.compiler.loading.errors import cut_short, has_effects, incompatible, needs_trust
from xpuc.compiler.loading.examples import Loaded
from xpuc.compiler.loading.modes import Mode, resolve_module_mode
from xpuc.compiler.loading.pickled.reader import Reader
from xpuc.compiler.loading.torchscript.interpreter import Layer, run_graph
from xpuc.compiler.loading.torchscript.modes import resolve_trace_modes
from xpuc.support.errors import XpucError, explaining

_TRACED_INPUTS = "traced_inputs"
_LITERALS = ("annotate", "float", "complex", "torch.device")
"""The calls that TorchScript spells constants with."""

_IGNORING_VALUES = re.compile(r"aten::(new_\w+|\w+_like|size)|prim::(dtype|device)")
_FRAME = re.compile(r"([^/\\\n]+)\((\d+)\): ")


def load_torchscript(path: Path, trust: bool, mode: Mode) -> Loaded:
    with explaining(lambda error: _explain(error, path)), path.open("rb") as file:
        archive = torch._C.PyTorchFileReader(file)
        if not trust and (reason := next(_run_by_loading(archive), None)):
            raise needs_trust(path, reason)
        examples = _traced_inputs(archive, path, trust)
        file.seek(0)
        script = torch.jit.load(file, map_location="cpu")
    if not script._c._has_method("forward"):
        raise XpucError(f"{path} has no method `forward`", "save a module that has one")
    resolve_trace_modes(script, path, mode)
    graph = script.inlined_graph
    if not trust and (operator := next(_with_effects(graph), None)):
        raise needs_trust(path, f"calls {operator}")
    module = _as_module(script, graph)
    resolve_module_mode(module, path, mode)
    _tie_constants(graph, module)
    return Loaded(module, None if examples is None else Source(module, tuple(examples)))


def _run_by_loading(archive: Any) -> Iterator[str]:
    """Loading calls each `__setstate__`, and evaluates the default values of parameters."""
    for record in archive.get_all_records():
        if not record.lower().endswith(".py"):
            continue
        code = archive.get_record(record)
        if b"__setstate__" in code:
            yield "defines __setstate__"
        try:
            signatures = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.arguments)]
        except (SyntaxError, ValueError):
            yield f"has code that cannot be checked, in {record}"
            continue
        for default in (each for node in signatures for each in (*node.defaults, *node.kw_defaults) if each):
            for call in ast.walk(default):
                if isinstance(call, ast.Call) and ast.unparse(call.func) not in _LITERALS:
                    yield f"calls {ast.unparse(call.func)} for a default value"


def _with_effects(block: Any) -> Iterator[str]:
    for node in block.nodes():
        if has_effects(*node.kind().split("::")):
            yield node.kind()
        for inner in node.blocks():
            yield from _with_effects(inner)


def _traced_inputs(archive: Any, path: Path, trust: bool) -> Any:
    if not archive.has_record(f"{_TRACED_INPUTS}.pkl"):
        return None

    def storage(reference: tuple[Any, ...]) -> Any:
        _, kind, key, *_ = reference
        data = torch.UntypedStorage.from_buffer(
            archive.get_record(f"{_TRACED_INPUTS}/{key}"), dtype=torch.uint8
        )
        return torch.storage.TypedStorage(wrap_storage=data, dtype=kind.dtype, _internal=True)

    pickled = io.BytesIO(archive.get_record(f"{_TRACED_INPUTS}.pkl"))
    return Reader(path, trust).read(pickled, storage).get("forward")


def _as_module(script: Any, graph: Any) -> nn.Module:
    """Export cannot follow sizes through TorchScript's own interpreter, so `forward` runs the graph."""
    module = Layer(script)
    parameters = [
        inspect.Parameter(
            argument.name,
            inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=argument.default_value if argument.has_default_value() else inspect.Parameter.empty,
        )
        for argument in script.forward.schema.arguments[1:]
    ]
    signature = inspect.Signature(parameters)

    def forward(self: Layer, /, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return run_graph(graph, self, *bound.arguments.values())

    itself = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    forward.__dict__["__signature__"] = inspect.Signature([itself, *parameters])
    module.__class__ = type(script.original_name, (Layer,), {"forward": forward})
    return module


def _explain(error: Exception, path: Path) -> XpucError:
    """TorchScript's errors come from C++, and all have one type."""
    text = str(error)
    if unknown := re.search(r"Unknown builtin op: ((\w+)::\w+)", text):
        if unknown[2] in ("aten", "prim"):
            return incompatible(path, f"it calls {unknown[1]}")
        return XpucError(f"{path} calls {unknown[1]}, which is not PyTorch's", "save the model without it")
    if "with version" in text or "Arguments for call are not valid" in text:
        return incompatible(path, summary_of(error))
    if "PytorchStreamReader" in text:
        return cut_short(path)
    return XpucError(
        f"cannot load the TorchScript in {path}: {summary_of(error)}",
        "it may be damaged; copy or save it again",
    )


# The weights that a trace holds as constants, because the model read them through `.data`.


def _tie_constants(graph: Any, module: nn.Module) -> None:
    """Make the inlined `graph` read each from its layer, so that new weights reach it."""
    weights = {name: each for name, each in module.state_dict().items() if is_dense(each)}
    read = {_path(node) for node in graph.findAllNodes("prim::GetAttr") if node.hasUses()}
    for node in graph.findAllNodes("prim::Constant"):
        constant = node.output().toIValue()
        if not is_dense(constant) or is_uniform(constant):
            continue
        if all(_IGNORING_VALUES.fullmatch(use.user.kind()) for use in node.output().uses()):
            continue
        frame = _FRAME.search(node.sourceRange())
        if name := find_original(constant, weights, read, ":".join(frame.groups()) if frame else ""):
            value = next(graph.inputs())
            for step in name.split("."):
                value = graph.create("prim::GetAttr", [value]).s_("name", step).insertBefore(node).output()
            node.output().replaceAllUsesWith(value)


def _path(node: Any) -> str:
    owner = node.input().node()
    return f"{_path(owner)}.{node.s('name')}" if owner.kind() == "prim::GetAttr" else str(node.s("name"))
