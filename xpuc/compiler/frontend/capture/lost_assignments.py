"""Finding that `torch.export` has dropped `self.buffer = value` from a program that the user exported.

It does so in submodules. What may be left is the source line of the value, or a value that nothing uses.
"""

import re
from collections.abc import Collection, Iterator

import torch
from torch import fx
from torch.export import ExportedProgram

from xpuc.compiler.frontend.capture.assignments import fits
from xpuc.compiler.frontend.capture.sources import origin_of_node
from xpuc.support.errors import XpucError


def refuse_lost_assignments(program: ExportedProgram, states: Collection[str]) -> None:
    signature = program.graph_signature
    inputs = set(signature.user_inputs)
    for buffer in program.graph.find_nodes(op="placeholder"):
        name = signature.inputs_to_buffers.get(buffer.name, "")
        owner, _, key = name.rpartition(".")
        if not owner or name in states or not buffer.users:
            continue
        assignment = re.compile(rf"\.{re.escape(key)}(,[\w., ]+)? ?=[^=]")
        for node in _nodes(program.graph_module):
            if (
                (_is_unused(node) or assignment.search(node.meta.get("stack_trace") or ""))
                and any(path == owner for path, _ in node.meta.get("nn_module_stack", {}).values())
                and fits(node.meta.get("val"), buffer.meta["val"])
                and _is_computed_from(node, {buffer.name, *inputs})
            ):
                site = origin_of_node(node, 0).site
                raise XpucError(
                    f"the program drops a value{site and ' at '}{site} that seems meant for the buffer "
                    f"{name!r}; torch.export loses `self.buffer = value` in a submodule",
                    "write self.buffer.copy_(value) and export again, or compile the module itself",
                )


def _nodes(graph_module: fx.GraphModule) -> Iterator[fx.Node]:
    """Those that compute a new value. `self.mask = self.mask.to(x.device)` needs no keeping."""
    for module in graph_module.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            if node.op == "call_function" and not getattr(node.target, "is_view", False):
                yield node


def _is_unused(node: fx.Node) -> bool:
    """One of an operator's several results is often left unused on purpose."""
    return isinstance(node.target, torch._ops.OpOverload) and not (
        node.users or node.target._schema.is_mutable
    )


def _is_computed_from(result: fx.Node, placeholders: Collection[object]) -> bool:
    """In the body of a `with` block, a placeholder has the name of its operand."""
    needed = {result}
    for node in reversed(result.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return any(node.op == "placeholder" and node.name in placeholders for node in needed)
