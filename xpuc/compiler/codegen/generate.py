"""From a dispatch to its SPIR-V module."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from xpuc.compiler.codegen.evaluator import Evaluator, Faults
from xpuc.compiler.codegen.math import arithmetic
from xpuc.compiler.codegen.math.emulation import emulation_work
from xpuc.compiler.codegen.schedules.common.butterflies import emit_butterflies
from xpuc.compiler.codegen.schedules.common.gemm import is_gemv
from xpuc.compiler.codegen.schedules.common.row_spans import RowSpan
from xpuc.compiler.codegen.schedules.cpu.attention import emit_cpu_attention
from xpuc.compiler.codegen.schedules.cpu.decode_attention import CpuDecoding
from xpuc.compiler.codegen.schedules.cpu.gemm import emit_cpu_gemm
from xpuc.compiler.codegen.schedules.cpu.gemv import emit_cpu_gemv
from xpuc.compiler.codegen.schedules.cpu.rows import emit_cpu_rows
from xpuc.compiler.codegen.schedules.cpu.vectors import REGISTER_LANES
from xpuc.compiler.codegen.schedules.gpu.attention import emit_gpu_attention
from xpuc.compiler.codegen.schedules.gpu.decode_attention import GpuDecoding
from xpuc.compiler.codegen.schedules.gpu.gemm import emit_gpu_gemm
from xpuc.compiler.codegen.schedules.gpu.gemv import emit_gpu_gemv
from xpuc.compiler.codegen.schedules.gpu.rows import emit_gpu_rows
from xpuc.compiler.codegen.schedules.intel.gemv import emit_xmx_gemv
from xpuc.compiler.codegen.schedules.routines import emit_routine, routine_steps
from xpuc.compiler.codegen.spirv.kernel import Binary, Choice, Kernel, Preference
from xpuc.compiler.codegen.spirv.types import Type
from xpuc.format.sizes import DEVICE_LANES, Size
from xpuc.ir.dialect import BUTTERFLIES, ROUTINE, SIZE, size_of
from xpuc.ir.dispatches import Dispatch
from xpuc.ir.expr import ZERO, Expr, Index, from_size, product, to_size
from xpuc.ir.ops import is_tensor, walk
from xpuc.ir.origin import Refusal
from xpuc.passes.fusion.roots import arithmetic_cost
from xpuc.targets.profiles import Target

Schedule: TypeAlias = Callable[[Kernel, Evaluator], str]
"""Emits a kernel's body, and returns its description."""

_ACCESS_COST = 16
"""Multiply-adds that fit in the time of a load or a store."""

_STREAMED_COST = 8
"""Those in the time of a GEMV's weight, which is read in order and is often narrow."""

_MATRIX_SPEED = 8
"""XMX against the vector unit beside it. Tensor cores gain more."""

_EVALUATED = {
    "arith.constant",
    "cf.assert",
    "linalg.index",
    "linalg.yield",
    "tensor.extract",
    "tensor.yield",
    "tm_tensor.yield",
}


@dataclass(frozen=True)
class Generated:
    """It takes the dispatch's arguments, its results and, if it sets or reads the flag, the fault buffer.

    Its scalars are `symbols`, the first assert's fault number if it has any, and the slice's first group.
    """

    binary: Binary
    schedule: str
    symbols: tuple[Size, ...]
    choice: Choice | None
    merge: "Merge | None" = None


@dataclass(frozen=True)
class Merge:
    """A second kernel, for the calls in which the first writes partial results instead of the dispatch's.

    Both take one more buffer for those, after the dispatch's arguments.
    """

    generated: Generated
    partials: Index
    """Their shape, in f32."""
    is_needed: Expr
    """1 or 0."""


def generate(
    dispatch: Dispatch,
    target: Target,
    prefer: Preference,
    span: RowSpan | None = None,
    *,
    keep_text: bool = False,
) -> Generated:
    write = partial(_write_kernel, dispatch, target, prefer, keep_text=keep_text)
    if not (dispatch.attention and dispatch.attention.has_few_rows(dispatch.shapes)):
        return write(_schedule_for(dispatch, target, span))
    plan = (CpuDecoding if target.family == "cpu" else GpuDecoding)(dispatch, target)
    if plan.is_split == 0:
        return write(plan.attend)
    first, second = (write(emit, has_partials=True) for emit in (plan.attend, plan.merge))
    return replace(first, merge=Merge(second, plan.partials, plan.is_split))


def _write_kernel(
    dispatch: Dispatch,
    target: Target,
    prefer: Preference,
    emit: Schedule,
    *,
    keep_text: bool,
    has_partials: bool = False,
) -> Generated:
    tensors, asserts = [*dispatch.arguments, *[None] * has_partials, *dispatch.results], dispatch.asserts
    symbols = {to_size(symbol): symbol for symbol in _symbols_of(dispatch)}
    if emit in (emit_cpu_gemm, emit_cpu_attention):
        symbols[DEVICE_LANES] = REGISTER_LANES
    elements = ["f32" if each is None else Type.of(each.type.element_type).element for each in tensors]
    has_flag = bool(asserts) or dispatch.stops_after_fault
    kernel = Kernel(target, elements + ["i32"] * has_flag, len(symbols) + bool(asserts) + 1, prefer)
    kernel.first_group = kernel.scalars[-1]
    for symbol, scalar in zip(symbols.values(), kernel.scalars, strict=False):
        kernel.k.define(symbol, scalar)
    faults = Faults(asserts, kernel.buffers[-1], kernel.scalars[-2]) if asserts else None
    evaluator = Evaluator(kernel.k, dispatch, dict(zip(tensors, kernel.buffers, strict=False)), faults)
    with kernel.k.when(kernel.buffers[-1].load(ZERO).equals(0) if dispatch.stops_after_fault else None):
        schedule = emit(kernel, evaluator)
    if faults:
        faults.report()
    return Generated(kernel.finish(keep_text=keep_text), schedule, tuple(symbols), kernel.choice)


def _schedule_for(dispatch: Dispatch, target: Target, span: RowSpan | None) -> Schedule:
    on_cpu = target.family == "cpu"
    if dispatch.attention:
        return emit_cpu_attention if on_cpu else emit_gpu_attention
    if dispatch.roots[0].name == BUTTERFLIES:
        return emit_butterflies
    if dispatch.roots[0].name == ROUTINE:
        return emit_routine
    if is_gemv(dispatch) or (is_gemv(dispatch, products=2) and not on_cpu):
        is_xmx = target.instruction("i8", "i8") and not dispatch.products[1:]
        emit = emit_cpu_gemv if on_cpu else emit_xmx_gemv if is_xmx else emit_gpu_gemv
        return partial(emit, strip=span.likely[0] if span else None)
    if dispatch.roles and not dispatch.products[1:]:
        return emit_cpu_gemm if on_cpu else partial(emit_gpu_gemm, span=span)
    return emit_cpu_rows if on_cpu else emit_gpu_rows


def work_of(dispatch: Dispatch, target: Target, *, on_matrix_unit: bool) -> Expr:
    """Roughly how long it takes, in plain multiply-adds."""
    speed = _MATRIX_SPEED if on_matrix_unit else 1
    accesses = len(dispatch.arguments) + len(dispatch.roots)
    per_element = accesses * _ACCESS_COST + sum(map(arithmetic_cost, dispatch.function.operations))
    steps, emulation = dispatch.steps, emulation_work(dispatch, target)
    if dispatch.attention:
        keys, depth = dispatch.shapes.of(dispatch.attention.key)[-2:]
        products = (steps + product(dispatch.extents[:-1]) * (depth + _ACCESS_COST)) * keys
        return products // speed + steps * per_element
    if dispatch.roots[0].name == ROUTINE:
        return steps * routine_steps(dispatch) * _ACCESS_COST
    if is_gemv(dispatch, len(dispatch.products) or 1):
        results = product(dispatch.extents[dim] for dim in dispatch.parallel)
        return steps * len(dispatch.products) * _STREAMED_COST + results * per_element + emulation
    if dispatch.roles:
        return (
            steps // speed
            + product(dispatch.extents[dim] for dim in dispatch.parallel) * per_element
            + emulation
        )
    return steps * per_element + emulation


def refusals_of(dispatch: Dispatch) -> list[Refusal]:
    """Its scalar ops that no instruction or function computes."""
    scalar_ops = [
        step
        for op in dispatch.function.operations
        for step in walk(op)
        if step.name not in _EVALUATED | {SIZE} and not any(map(is_tensor, step.results))
    ]
    return [Refusal.of(op, f"it needs {op.name}") for op in scalar_ops if not arithmetic.supports(op)]


def _symbols_of(dispatch: Dispatch) -> list[Expr]:
    shapes = dispatch.shapes
    sizes = [extent for argument in dispatch.arguments for extent in shapes.of(argument)] + list(
        dispatch.extents
    )
    for op in dispatch.function.operations:
        if op.name == SIZE:
            sizes.append(from_size(size_of(op), shapes.symbols))
    sizes += [at for root in dispatch.roots for at in dispatch.position(root, dispatch.loops)]
    return shapes.symbols_in(sizes)
