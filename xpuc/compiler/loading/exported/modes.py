"""What an exported program shows of its mode. It keeps no `training` flags, but does keep source lines."""

import re
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from xpuc.compiler.frontend.capture.sources import origin_of_node
from xpuc.compiler.frontend.graphs import named_arguments
from xpuc.compiler.loading.exported.aliases import written_inputs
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

_ADDITIONS = (torch.ops.aten.add_.Tensor, torch.ops.aten.add.Tensor)
_ALWAYS_ON = re.compile(r"\btrain(ing)?\s*=\s*True\s*[,)]")
_FOLLOWS_MODE = re.compile(r"(training\s*=|,)\s*self\.training\s*[,)]")
_FRAME = re.compile(r'File "(.+)", line (\d+)')
_STATISTICS = ("running_mean", "running_var")


def resolve_program_mode(program: ExportedProgram, path: Path, mode: Mode) -> None:
    """Switches dropout and batch norm to eval mode, if the program was exported in training mode.

    It was if no layer was in eval mode, and some layer other than a dropout was in training mode.
    Dropout layers alone prove nothing: they are what Monte Carlo dropout puts back in training mode.
    """
    buffers = program.graph_signature.inputs_to_buffers
    modules = [each for each in program.graph_module.modules() if isinstance(each, fx.GraphModule)]
    nodes = [node for each in modules for node in each.graph.nodes]
    operators = [node for node in nodes if isinstance(node.target, torch._ops.OpOverload)]
    counters = {name for name, target in buffers.items() if target.endswith(BATCH_COUNTER)}
    counting = [node for node in operators if _counts_batches(node, counters)]

    switches, draws, modes = [], [], {True} if counting else set()
    for node in operators:
        arguments = named_arguments(node)
        if not takes_mode(arguments):
            if _is_random(node) and DROPPING_LAYERS.search(_layer(node)):
                switches.append(Switch(_place(node), None))
            elif _is_random(node):
                draws.append(_place(node))
            continue
        if _is_always_on(node):
            continue
        if changes := eval_arguments(str(node.target), arguments):
            is_computed = any(
                getattr(arguments.get(name), "op", "") == "call_function" for name in _STATISTICS
            )
            switches.append(Switch(_place(node), partial(_set_arguments, node, changes), is_computed))
        modes |= _modes_shown(node, arguments, bool(changes))

    if not switches:
        return
    states = [buffers[name] for name in written_inputs(program) if name in buffers]
    writes = [f"the write to {name}" for name in states if not name.endswith((*_STATISTICS, BATCH_COUNTER))]
    frames = (frame for node in operators for frame in _FRAME.findall(node.meta.get("stack_trace") or ""))
    if resolve_graph_mode(switches, modes == {True}, training_branches(frames) + draws + writes, path, mode):
        for node in counting:
            _stop_counting(node)
        for module in modules:
            module.recompile()


def _modes_shown(node: fx.Node, arguments: dict[str, Any], is_on: bool) -> set[bool]:
    """The `training` flag of the layer that called the operator, if the call tells of the model's."""
    layer, flag = _layer(node), arguments.get("train", arguments.get("training"))
    if not (layer.startswith("torch.nn.") or _FOLLOWS_MODE.search(_line(node))):
        return set()
    if flag is False:
        return {False} if is_modal_class(layer) else set()
    is_training = is_on or (flag is True and "running_mean" not in arguments)
    return {True} if is_training and not DROPPING_LAYERS.search(layer) else set()


def _is_always_on(node: fx.Node) -> bool:
    return bool(_ALWAYS_ON.search(_line(node))) and "self.training" not in _line(node)


def _is_random(node: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in node.target.tags


def _counts_batches(node: fx.Node, counters: set[str]) -> bool:
    return node.target in _ADDITIONS and getattr(node.args[0], "name", None) in counters


def _stop_counting(node: fx.Node) -> None:
    if node.users:
        node.update_arg(1, 0)  # A decomposed program has the sum among its results.
    else:
        node.graph.erase_node(node)


def _set_arguments(node: fx.Node, changes: dict[str, Any]) -> None:
    for place, name in enumerate(named_arguments(node)):
        if name in changes and place < len(node.args):
            node.update_arg(place, changes[name])
        elif name in changes:
            node.update_kwarg(name, changes[name])


def _layer(node: fx.Node) -> str:
    """The full name of the class of the innermost module that was running."""
    return str([("", ""), *node.meta.get("nn_module_stack", {}).values()][-1][1])


def _line(node: fx.Node) -> str:
    """The line of the innermost `forward` that was running."""
    return str(node.meta.get("stack_trace") or "").rstrip().rpartition("\n")[2]


def _place(node: fx.Node) -> str:
    origin, layer = origin_of_node(node, 0), _layer(node).rpartition(".")[2]
    name = layer if is_modal_class(layer) else origin.operator
    return f"{name} at {PurePath(origin.file).name}:{origin.line}" if origin.file else name
