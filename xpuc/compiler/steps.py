"""The launches that a dispatch becomes: usually one, and what each of them costs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from torch_mlir import ir

from xpuc.compiler.codegen.generate import Generated, work_of
from xpuc.compiler.codegen.schedules.common.row_spans import RowSpan
from xpuc.format.manifest import Launch
from xpuc.format.sizes import Size
from xpuc.ir.dispatches import Dispatch
from xpuc.ir.expr import ONE, ZERO, Expr, Index, minimum, product, to_size, total
from xpuc.ir.ops import element_bytes, is_tensor
from xpuc.ir.root_ops import Attention
from xpuc.ir.shapes import Shapes
from xpuc.targets.profiles import Target

_ARITHMETIC = {f"arith.{name}f" for name in ("add", "sub", "mul", "div", "rem", "maximum", "minimum")}


@dataclass(frozen=True)
class Step:
    """A launch, as far as equal dispatches have it in common."""

    generated: Generated
    launch: Launch
    """Without buffers, scalars and origins."""
    result_bytes: list[Size]
    finishes: Expr
    """1 in the calls in which it writes the dispatch's results, and else 0."""
    partials: Index | None = None
    """The shape of a buffer of partial results in f32, which it takes after the dispatch's arguments."""
    splits: Expr = ZERO
    """1 in the calls in which that buffer is used."""
    merges: bool = False
    """Whether it reads that buffer, rather than writes it."""

    @cached_property
    def partial_bytes(self) -> Expr:
        return product(self.partials or ()) * 4 * self.splits


def steps_of(
    dispatch: Dispatch, target: Target, generated: Generated, span: RowSpan | None, kernel: int
) -> Iterator[Step]:
    """`kernel` is the number of the first one's kernel."""

    def step(own: Generated, runs: Expr, finishes: Expr, costs: tuple[Expr, Expr, Expr]) -> Step:
        work, flops, nbytes = (to_size(each * runs) for each in costs)
        merges, groups = own is not generated, (to_size(own.binary.groups * runs), 1, 1)
        launch = Launch(
            kernel + merges,
            (),
            (),
            groups,
            merges,
            work=work,
            flops=flops,
            nbytes=nbytes,
            iterations=to_size(own.binary.iterations * runs),
        )
        sizes = [to_size(dispatch.nbytes(result) * finishes) for result in dispatch.results]
        if merge is None:
            return Step(own, launch, sizes, finishes)
        return Step(own, launch, sizes, finishes, merge.partials, merge.is_needed, merges)

    merge, runs = generated.merge, span.is_taken if span else ONE
    work = work_of(dispatch, target, on_matrix_unit=generated.binary.instruction is not None)
    yield step(
        generated,
        runs,
        1 - merge.is_needed if merge else runs,
        (work, _flops_of(dispatch), _bytes_of(dispatch)),
    )
    if merge:
        nbytes = product(merge.partials) * 4
        yield step(merge.generated, merge.is_needed, ONE, (nbytes, ZERO, nbytes))


def _flops_of(dispatch: Dispatch) -> Expr:
    """Floating-point operations as the model states them: `exp` is one, and nothing counts twice."""
    shapes, counts = dispatch.shapes, []
    for op in dispatch.function.operations:
        if op.name == "linalg.generic":
            generic = shapes.generic(op)
            if steps := sum(map(_is_arithmetic, generic.steps)):
                turns = dispatch.steps if generic is dispatch.runs else product(shapes.extents(generic))
                if dispatch.expert is not None:
                    turns = minimum(turns, dispatch.steps)
                counts.append(turns * steps)
    if dispatch.attention:
        counts.append(_attention_flops(dispatch.attention, shapes))
    return total(counts)


def _bytes_of(dispatch: Dispatch) -> Expr:
    """Each buffer once, but no more of it than the kernel can reach: a few rows of an embedding table."""
    shapes = dispatch.shapes
    reach = product(dispatch.extents)
    if dispatch.attention:
        reach = total(map(shapes.count, dispatch.attention.inputs))
    reads = {tensor: reach * len(list(tensor.uses)) for tensor in dispatch.arguments if is_tensor(tensor)}
    if dispatch.expert is not None:
        # The first loop of such a GEMM is over the rows or batches that choose.
        choices, experts = dispatch.extents[0], dispatch.extents[dispatch.expert]
        for load in dispatch.operand_loads(1):
            reads[load.tensor] = shapes.count(load.tensor) // experts * choices
    writes = [(tensor, product(dispatch.extents)) for tensor in dispatch.results]
    return total(
        minimum(shapes.count(tensor), most) * element_bytes(tensor)
        for tensor, most in [*reads.items(), *writes]
    )


def _is_arithmetic(step: ir.Operation) -> bool:
    return step.name in _ARITHMETIC or (
        step.name.startswith("math.") and isinstance(step.result.type, ir.FloatType)
    )


def _attention_flops(attention: Attention, shapes: Shapes) -> Expr:
    """The two GEMMs, over the scores that a causal mask leaves."""
    *batch, rows, depth = shapes.of(attention.query)
    keys, width = shapes.of(attention.value)[-2:]
    twice_the_scores = rows * keys * 2
    if attention.is_causal:
        side = minimum(rows, keys)
        twice_the_scores = side * (side + 1) + (rows - side) * keys * 2
    return product(batch) * twice_the_scores * (depth + width)
