"""Choose how the tensors between dispatches lie in memory. Those that the host sees stay row-major."""

from collections.abc import Collection
from dataclasses import dataclass

from torch_mlir import ir

from xpuc.ir.dialect import PACKED
from xpuc.ir.dispatches import Access, Dispatch, dispatches_of
from xpuc.ir.expr import Expr, Index
from xpuc.ir.functions import INIT, Function, programs
from xpuc.ir.generics import Generic, Roles
from xpuc.ir.layout import Layout
from xpuc.ir.ops import element_bytes, element_of, producer, values_of
from xpuc.ir.shapes import Shapes
from xpuc.ir.verifier import FUSED
from xpuc.passes.base import Pass
from xpuc.targets.profiles import Target


@dataclass(frozen=True)
class Layouts(Pass):
    """Images go channels-last, and a GEMM's weights are packed as its kernel reads them.

    The choice is the attribute `xpuc.layout` on the dispatches' arguments and results.
    """

    name = "layouts"
    needs = (FUSED,)
    target: Target
    panel: int = 16
    """Columns of a packed weight that lie side by side: a CPU's register tile, and a GPU's matrix."""

    def apply(self, module: ir.Module) -> None:
        shapes = Shapes(module)
        found = programs(module)
        calls = [dispatches_of(program, shapes) for program in found]
        chosen: dict[ir.Value, Layout] = {}
        for program, own in zip(found, calls, strict=True):
            if program.name != INIT:
                chosen |= self._choose(program, own)
        # What init derives has one layout everywhere: a matrix unit's, or else the first that was chosen.
        for values in _derived_values(found):
            if layouts := [chosen[value] for value in values if value in chosen]:
                chosen.update(dict.fromkeys(values, max(layouts, key=lambda layout: layout.joined)))
        for own in calls:
            for call, dispatch in own.items():
                _annotate(dispatch.function, call, chosen)

    def _choose(self, program: Function, calls: dict[ir.Operation, Dispatch]) -> dict[ir.Value, Layout]:
        derived = {argument for argument, each in program.takes.items() if each.derived is not None}
        packable = derived | {
            value
            for call, dispatch in calls.items()
            for value, result in zip(call.results, dispatch.results, strict=True)
            if PACKED.is_on(result.owner)
        }
        # A scatter's destination and its result share a buffer, and so the default layout.
        scatters = {call: each.scatter for call, each in calls.items() if each.scatter}
        pinned = {*program.results, *(call.result for call in scatters)}
        pinned |= {call.operands[each.destination.arg_number] for call, each in scatters.items()}
        pinned |= {value for op in program.operations if op not in calls for value in values_of(op)}
        chosen: dict[ir.Value, Layout] = {}

        def propose(value: ir.Value, layout: Layout | None) -> None:
            if layout and (value in derived or (producer(value) is not None and value not in pinned)):
                chosen.setdefault(value, layout)

        for call, dispatch in calls.items():
            for place, layout in self._preferences(dispatch, [value in packable for value in call.operands]):
                propose(call.operands[place], layout)
        for call, dispatch in calls.items():
            channel = _output_channel(dispatch, [chosen.get(value) for value in call.operands])
            for result, store in zip(call.results, dispatch.stores() if channel else (), strict=False):
                propose(result, _innermost(store.index, channel))  # type: ignore[arg-type]
        return chosen

    def _preferences(self, dispatch: Dispatch, packable: list[bool]) -> list[tuple[int, Layout | None]]:
        """The layouts that a matmul or a convolution prefers, by the numbers of its arguments."""
        if not dispatch.products:
            return []
        gemm = dispatch.products[0]
        roles, preferred = Roles.of(gemm, dispatch.extents), []
        if gemm.is_windowed(0) and (channel := _input_channel(dispatch, roles)):
            preferred += [
                (load.tensor.arg_number, _innermost(load.index, channel))
                for load in dispatch.operand_loads(0)
            ]
        if roles.columns or gemm.is_windowed(0):
            preferred += [
                (load.tensor.arg_number, self._packing(dispatch, product, roles, load))
                for product in dispatch.products
                for load in dispatch.operand_loads(1, product)
                if packable[load.tensor.arg_number]
            ]
        return preferred

    def _packing(self, dispatch: Dispatch, product: Generic, roles: Roles, load: Access) -> Layout:
        def dims_of(loops: tuple[int, ...]) -> list[int]:
            moved = [
                dim
                for loop in loops
                for dim, at in enumerate(load.index)
                if at.depends_on(dispatch.loops[loop])
            ]
            return list(dict.fromkeys(moved))

        order = dims_of(
            roles.columns + roles.batch + roles.depth if roles.columns else roles.depth + roles.batch
        )
        stack = [dim for dim in dims_of(roles.experts) if dim not in order]
        order = stack + order
        others = [dim for dim in range(len(load.index)) if dim not in order]
        if not len(roles.columns) == len(dims_of(roles.columns)) == 1:
            return Layout((*order, *others))
        depth = len(dims_of(roles.depth))
        is_operand = load.tensor == product.operands[1]
        panels = matrix_panels(self.target, dispatch.matrix_elements)
        expansion = dispatch.expansions(product)[1]
        panel = panels[0] if panels and (is_operand or expansion) else self.panel
        shared = [each.source for each in expansion.parts.values()] if expansion else []
        is_codes = element_of(load.tensor) == "i8" and load.tensor not in shared
        if depth and ((panels and is_operand) or is_codes):
            per_word = 4 // element_bytes(load.tensor)
            return Layout((*order[:-depth], *others, *order[-depth:]), panel, depth, per_word, len(stack))
        return Layout((*order, *others), panel, stacked=len(stack))


def matrix_elements(fused: ir.Module) -> set[str]:
    """The types in which a matrix unit could take the right operands of its dispatches."""
    with fused.context, ir.Location.unknown():
        shapes = Shapes(fused)
        dispatches = (each for program in programs(fused) for each in dispatches_of(program, shapes).values())
        return {element for each in dispatches for element in each.matrix_elements}


def matrix_panels(target: Target, elements: Collection[str]) -> tuple[int, ...]:
    """For each of these types that the target's matrix unit can read straight from memory, its columns."""
    return tuple(each.shape[1] for each in target.matrices if each.layouts and each.right in elements)


def _derived_values(found: list[Function]) -> list[list[ir.Value]]:
    """For each of init's results, it and the arguments that stand for it."""
    values: dict[int, list[ir.Value]] = {}
    for program in found:
        for value, attributes in (*program.takes.items(), *program.returns):
            if attributes.derived is not None:
                values.setdefault(attributes.derived, []).append(value)
    return list(values.values())


def _input_channel(dispatch: Dispatch, roles: Roles) -> Expr | None:
    """The loop over a convolution's input channels. A depthwise one has them among its batch loops."""
    plain = dispatch.reductions[0].plain_loops(0)
    loops = [loop for loop in (*roles.batch, *roles.depth) if loop in plain]
    return dispatch.loops[loops[-1]] if loops else None


def _output_channel(dispatch: Dispatch, layouts: list[Layout | None]) -> Expr | None:
    """The loop that should run innermost in its results, if there is a reason to say."""
    if dispatch.products and (gemm := dispatch.products[0]).is_windowed(0):
        roles = Roles.of(gemm, dispatch.extents)
        return dispatch.loops[roles.columns[-1]] if roles.columns else _input_channel(dispatch, roles)
    if dispatch.roles or not any(layouts):
        return None
    for load in dispatch.loads():
        if layout := layouts[load.tensor.arg_number]:
            innermost = load.index[layout.order[-1]]
            return innermost if innermost in dispatch.loops else None
    return None


def _innermost(index: Index, loop: Expr) -> Layout | None:
    """The layout in which the dimensions that `loop` moves come last."""
    order = sorted(range(len(index)), key=lambda dim: index[dim].depends_on(loop))
    return Layout(tuple(order)) if any(at.depends_on(loop) for at in index) else None


def _annotate(function: Function, call: ir.Operation, chosen: dict[ir.Value, Layout]) -> None:
    values = (*call.operands, *call.results)
    for value, each in zip(values, function.argument_attributes + function.result_attributes, strict=True):
        if value in chosen and not chosen[value].is_row_major:
            each.layout = chosen[value]
    function.commit()
