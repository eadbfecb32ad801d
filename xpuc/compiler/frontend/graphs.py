"""Reading FX graphs and their examples."""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, fx
from torch.utils import _pytree as pytree


def ancestors(nodes: Iterable[fx.Node], follows: Callable[[fx.Node], bool] = lambda _: True) -> set[fx.Node]:
    """These nodes, and all that they come from through nodes that it `follows`."""
    found, waiting = set(), list(nodes)
    while waiting:
        node = waiting.pop()
        if node not in found:
            found.add(node)
            waiting += node.all_input_nodes if follows(node) else ()
    return found


def calls_in(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Each followed by those of the graphs that it runs, such as the body of a `with torch.no_grad()`."""
    for node in module.graph.nodes:
        if node.op == "call_function":
            yield node
            for operand in (each for each in node.all_input_nodes if each.op == "get_attr"):
                if isinstance(body := operator.attrgetter(operand.target)(module), fx.GraphModule):
                    yield from calls_in(body)


def named_arguments(node: Any) -> dict[str, Any]:
    """Of an operator's call, with the defaults."""
    defaults = {each.name: each.default_value for each in node.target._schema.arguments}
    return {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}


def tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]
