"""The weights that a trace holds as constants, because the model read them through `.data`."""

import re
from typing import Any

from torch import nn

from xpuc.compiler.loading.copied_weights import find_original, is_dense, is_uniform

_IGNORING_VALUES = re.compile(r"aten::(new_\w+|\w+_like|size)|prim::(dtype|device)")
_FRAME = re.compile(r"([^/\\\n]+)\((\d+)\): ")


def tie_constants(graph: Any, module: nn.Module) -> None:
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
