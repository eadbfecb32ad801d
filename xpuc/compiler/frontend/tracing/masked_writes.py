"""`y[mask] = f(x[mask])` for an elementwise `f`, which is `where(mask, f(x), y)` and needs no count."""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten

WRITES = (aten.index_put_.default, aten.index_put.default)
_ASSERT = aten._assert_scalar.default
_CONVERSIONS = (aten.to.dtype, aten._to_copy.default)
_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")
"""Of integers they may fail, and must not for an element that the mask leaves out."""


def uncounted_nodes(graph: fx.Graph) -> set[fx.Node]:
    """Those that can run on all elements: the selections, the steps of `f`, and the writes.

    Export's asserts about their sizes are among them.
    """
    found: set[fx.Node] = set()
    for write in (node for node in graph.nodes if node.target in WRITES):
        if (steps := _steps_before(write)) and not _is_disturbed(steps, write):
            others = {user for node in steps for user in node.users} - steps - {write}
            if (asserts := _idle_asserts(others, write.args[1][0])) is not None:
                found |= {*steps, *asserts, write}
    return found


def write_everywhere(
    target: Any, x: Tensor, indices: list[Tensor], values: Tensor, accumulate: bool = False
) -> Tensor:
    """An `index_put` with one mask, whose values have not been selected."""
    chosen = indices[0][(..., *[None] * (x.ndim - indices[0].ndim))]
    result = torch.where(chosen, x + values.to(x.dtype) if accumulate else values.to(x.dtype), x)
    return x.copy_(result) if target is aten.index_put_.default else result


def _steps_before(write: Any) -> set[fx.Node]:
    """The selections and the steps of `f`, if the write has that form."""
    if (mask := _mask_of(write)) is None:
        return set()
    rank, steps, pending = _rank(write) - _rank(mask) + 1, set(), [write.args[2]]
    while pending:
        steps.add(node := pending.pop())
        selected = {each for each in node.all_input_nodes if _rank(each) >= rank}
        if node.target is aten.index.Tensor and _rank(node) == rank and _are_equal(_mask_of(node), mask):
            continue
        if not (selected and _rank(node) == rank and _is_elementwise(node)):
            return set()
        pending += selected - steps
    return steps


def _rank(node: fx.Node) -> int:
    return int(getattr(node.meta.get("val"), "ndim", 0))


def _mask_of(node: Any) -> fx.Node | None:
    """If that is all that it indexes with."""
    first, *others = node.args[1]
    is_mask = first is not None and first.meta["val"].dtype == torch.bool and _rank(first)
    return first if is_mask and not others else None


def _is_elementwise(node: Any) -> bool:
    if node.target in _CONVERSIONS:
        return True
    if torch.Tag.pointwise not in getattr(node.target, "tags", ()) or not torch.is_tensor(node.meta["val"]):
        return False
    return node.meta["val"].is_floating_point() or node.target._opname.rstrip("_") not in _DIVISIONS


def _are_equal(a: Any, b: Any) -> bool:
    """As the two masks in `x[x > 0] = x[x > 0] * 2` are."""
    if a is b:
        return True
    if not (isinstance(a, fx.Node) and isinstance(b, fx.Node) and a.target is b.target):
        return False
    return (a.args, a.kwargs) == (b.args, b.kwargs) and _is_elementwise(a)


def _is_disturbed(steps: set[fx.Node], write: fx.Node) -> bool:
    """Whether a write in place, or a graph that may hold one, could change a mask or what it comes from."""
    masks = {_mask_of(node) for node in (*steps, write) if node.target in (aten.index.Tensor, *WRITES)}
    node = min(steps if len(masks) == 1 else filter(None, masks))
    while (node := node.next) is not write:
        schema = getattr(node.target, "_schema", None)
        if node not in steps and (node.op == "get_attr" or (schema and schema.is_mutable)):
            return True
    return False


def _idle_asserts(sizes: set[fx.Node], mask: fx.Node) -> set[fx.Node] | None:
    """These nodes and all that follows from them, if that only asserts what holds of any count."""
    if any(node.target is not aten.sym_size.int for node in sizes):
        return None
    most, found = mask.meta["val"].numel(), set(sizes)
    for test in {user for size in sizes for user in size.users}:
        if test.target is not aten.sym_constrain_range_for_size.default:
            count, bound = (*test.args, None)[:2]
            is_idle = (
                (test.target is operator.ge and bound == 0)
                or (test.target is operator.eq and bound in sizes)
                or (
                    test.target is operator.le
                    and isinstance(bound, int)
                    and statically_known_true(bound >= most)
                )
            )
            if not (is_idle and count in sizes and all(each.target is _ASSERT for each in test.users)):
                return None
        found |= {test, *test.users}
    return found
