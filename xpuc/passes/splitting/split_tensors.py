"""A tensor that is too large for one allocation, or for 32-bit indices, is cut into parts along an axis."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from torch_mlir import ir

from xpuc.ir.dialect import CHECKS, INLINE, LARGER_CALLS, PARTS, SIZE, TILE
from xpuc.ir.functions import Function, functions, programs
from xpuc.ir.host_ops import Check, host_op
from xpuc.ir.limits import Limits, has_long_axis, input_symbols
from xpuc.ir.ops import dependencies, element_bytes, erase_unused, is_tensor, to_attribute, walk
from xpuc.ir.origin import Refusal, refusal_error
from xpuc.ir.parts import Parts, make_lookup
from xpuc.ir.requirements import SMALLER_PIECES, TOO_MANY, Requirements, indexed_results
from xpuc.ir.shapes import LARGEST_INDEX, Shapes
from xpuc.ir.verifier import GENERICS, RESOLVED_SHAPES, TENSORS_ONLY, UNFUSED
from xpuc.passes.base import Pass
from xpuc.passes.fusion.roots import find_roots
from xpuc.passes.splitting.splitter import Splitter
from xpuc.targets.profiles import Target

_LARGEST_AT_BOUNDS = 16 * 2**30
"""Bytes. Bounds that allow a larger tensor are taken for none: no Arc holds an op between two such."""
_MOST_COPIED, _COPIED_SHARE = 2**30, 1 / 4
"""The larger of these bounds the weights that a copy keeps on the device again: bytes, and a share of all."""


@dataclass(frozen=True)
class SplitTensors(Pass):
    """Arguments and results that are too large become one for each part, marked `xpuc.part`.

    An op is cut into tiles if its result is too large, or if it reads a tensor in parts. That goes on up
    to a reduction whose result fits. What is too large only in some calls stays whole.
    """

    name = "split-tensors"
    needs = (GENERICS, RESOLVED_SHAPES, UNFUSED, TENSORS_ONLY)
    target: Target
    covers_bounds: bool = False
    """Whether such calls get a copy of the program, cut for its upper bounds: `xpuc.larger_calls`."""

    def apply(self, module: ir.Module) -> None:
        limits = Limits(Shapes(module), self.target.max_allocation)
        found = programs(module)
        outgrown = [each for each in found if self.covers_bounds and _is_outgrown(each, limits)]
        copies = {each: _copy(each, module) for each in outgrown}
        planned = {each: set[str]() for each in found if Splitter(limits).has_large_tensors(each)}
        planned |= {each: input_symbols(each) for each in copies.values()}

        limits = replace(limits, shapes=Shapes(module))
        for program, symbols in planned.items():
            Splitter(replace(limits, symbols=symbols)).split_inputs(program)
        limits = replace(limits, shapes=Shapes(module))
        splitters = {each: Splitter(replace(limits, symbols=symbols)) for each, symbols in planned.items()}
        stored = {each: splitter.stored_in(each) for each, splitter in splitters.items()}
        cuts = Splitter(limits).weight_cuts(list(planned))
        changed = [each for each, splitter in splitters.items() if splitter.run(each, stored[each], cuts)]
        for program in changed:
            _clean(program, cuts)

        shapes = Shapes(module)
        for program in changed:
            _check_counts(program, replace(splitters[program].limits, shapes=shapes))
        for program in found:
            _refuse_long_axes(program)
        for program, copy in copies.items():
            _link(program, copy, shapes)


# The copy for larger calls.


def _is_outgrown(program: Function, limits: Limits) -> bool:
    """Whether it holds some calls within its bounds but not all, and those bounds could be meant.

    One that writes state has no copy, since only one of the two might write it in place.
    """
    shapes, symbols = limits.shapes, input_symbols(program)
    if any(each.state for each in program.result_attributes):
        return False
    if not symbols or any(shapes.symbols[name].interval[1] >= LARGEST_INDEX for name in symbols):
        return False
    at_bounds = replace(limits, symbols=symbols)
    made = [result for op in program.operations for result in indexed_results(op, shapes)]
    tensors = [*program.arguments, *made, *program.results]
    if not (
        growing := {each for each in tensors if at_bounds.overflows(each) and not limits.overflows(each)}
    ):
        return False
    roots = [result for op in find_roots(program, shapes) for result in op.results if is_tensor(result)]
    stored = growing.intersection([*program.arguments, *roots])
    largest = max((shapes.count(each).interval[1] * element_bytes(each) for each in stored), default=0)
    return largest <= _LARGEST_AT_BOUNDS and bool(stored or any(map(at_bounds.is_beyond_indices, growing)))


def _copy(program: Function, module: ir.Module) -> Function:
    name, taken = f"{program.name}_larger", functions(module)
    while name in taken:
        name += "_"
    op = program.op.clone(ir.InsertionPoint(module.body)).operation
    op.attributes["sym_name"] = to_attribute(name)
    return Function(op)


def _link(program: Function, copy: Function, shapes: Shapes) -> None:
    """The copy takes the calls that are too large for the program, unless it is alike or costs too much."""
    own, others = ((len(each.arguments), len(each.operations), len(each.results)) for each in (program, copy))
    if own == others or _copies_too_much(program, copy, shapes):
        copy.op.erase()
        return
    counts = tuple(slack for slack, message in CHECKS.get(program.op, ()) if message.endswith(TOO_MANY))
    LARGER_CALLS.set(program.op, (copy.name, counts))
    CHECKS.set(program.op, CHECKS.get(copy.op, ()))


def _copies_too_much(program: Function, copy: Function, shapes: Shapes) -> bool:
    """Its tiles get packed weights of their own, which every load pays for, whatever its calls are."""
    sizes = {name: shapes.count(each).offset * element_bytes(each) for each, name in copy.weights.items()}
    copied = sum(sizes[name] for name in _sliced_weights(copy) - _sliced_weights(program))
    return copied > max(_MOST_COPIED, sum(sizes.values()) * _COPIED_SHARE)


def _sliced_weights(program: Function) -> set[str]:
    """The names of those that are cut in the work that `hoist` may take."""
    behind, sliced = {each: {name} for each, name in program.weights.items()}, set[str]()
    for op in program.operations:
        needed = dependencies(op)
        if op.name != SIZE and not INLINE.is_on(op) and all(each in behind for each in needed):
            names = {name for each in needed for name in behind[each]}
            behind |= dict.fromkeys(op.results, names)
            if op.name == "tensor.extract_slice" or TILE.is_on(op):
                sliced |= names
    return sliced


# After cutting.


def _clean(program: Function, split_weights: Collection[str]) -> None:
    """Lookups choose among the parts, and what was replaced goes, with the checks of its elements."""
    erase_unused(program.body)
    for op in walk(program.op):
        if op.name == "tensor.extract" and Parts.of(op.operands[0]):
            with ir.InsertionPoint(op), op.location:
                op.result.replace_all_uses_with(make_lookup(op.operands[0], list(op.operands)[1:]))
            op.erase()
        elif isinstance(check := host_op(op), Check) and check.message.endswith(TOO_MANY):
            op.erase()
    erase_unused(program.body)
    for place, each in reversed(list(enumerate(program.argument_attributes))):
        if (each.weight or each.state) in split_weights:
            program.body.erase_argument(place)
            del program.argument_attributes[place]
    program.commit()
    CHECKS.set(
        program.op, tuple(each for each in CHECKS.get(program.op, ()) if not each[1].endswith(TOO_MANY))
    )


def _refuse_long_axes(program: Function) -> None:
    """The last op is the one to blame, since it keeps the others from being cut away."""
    for op in reversed(program.operations):
        if op.name != "tensor.empty" and not PARTS.is_on(op) and has_long_axis(op):
            refusal = Refusal.of(op, "it cannot be cut along an axis of 2**31 elements or more")
            raise refusal_error([refusal], hint="give the tensor more axes, and do not flatten it")


def _check_counts(program: Function, limits: Limits) -> None:
    """A tensor that is in parts for its count is never counted through, unless it is stored. Each axis is.

    An op with a static axis that is too long has a refusal of its own.
    """
    shapes = limits.shapes
    requirements, roots = Requirements(program, shapes, SMALLER_PIECES), set(find_roots(program, shapes))
    for op, scope in requirements.scopes.items():
        for result in () if has_long_axis(op) else indexed_results(op, shapes):
            is_uncounted = Parts.of(result) and op not in roots and limits.is_beyond_indices(result)
            for each in shapes.of(result) if is_uncounted else [shapes.count(result)]:
                requirements.add(op, scope, LARGEST_INDEX - each, TOO_MANY)
    requirements.commit()
