"""Gives a traced graph's random draws the generator's state, which each call then advances."""

import torch
from torch import fx
from torch._guards import detect_fake_mode

from xpuc.compiler.frontend.primitives import random_bits
from xpuc.format.seeds import RANDOM_STATE

aten = torch.ops.aten


def add_random_state(graph: fx.Graph) -> bool:
    """If the graph draws at all, the state becomes its last argument, and the next state its last result."""
    draws = list(graph.find_nodes(op="call_function", target=random_bits))
    if not draws:
        return False
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        state = graph.placeholder("random_state")
    for number, draw in enumerate(draws):
        draw.args = (draw.args[0], state, number)

    output = graph.output_node()
    with graph.inserting_before(output):
        zero_and_one = graph.call_function(aten.arange.default, (2,))
        advanced = graph.call_function(aten.add.Tensor, (state, zero_and_one))
    output.args = ([*output.args[0], advanced],)  # type: ignore[misc]

    fake_mode = detect_fake_mode([draws[0].meta["val"]])
    assert fake_mode is not None
    with fake_mode:
        example = torch.empty(RANDOM_STATE.shape, dtype=torch.int64)
    for node in (state, zero_and_one, advanced):
        node.meta.update(val=example, origin=draws[0].meta["origin"])
    return True
