"""What the schedules for attention with few rows share, as in decoding: reading the keys sets the pace.

So the heads that have the same keys and values pool their rows, and a long run of keys is cut into *splits*
(flash-decoding). Each split leaves partial results, which a second kernel merges. A call whose keys make one
split needs neither them nor that kernel.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from torch_mlir import ir

from xpuc.compiler.codegen.evaluator import Evaluator
from xpuc.compiler.codegen.schedules.common.attention import LOWEST, Heads, larger, weight
from xpuc.compiler.codegen.spirv.builder import Value
from xpuc.compiler.codegen.spirv.kernel import Kernel
from xpuc.compiler.codegen.spirv.memory import Memory
from xpuc.ir.dispatches import Dispatch
from xpuc.ir.expr import Expr, Index, ceil_div, delinearize, linearize, maximum, minimum, product, variable
from xpuc.ir.ops import producer
from xpuc.ir.views import RESHAPES, Read, anywhere, confine, trace

_LARGEST_GROUP = 128
UNSPLIT_BLOCKS = 4
"""Going through so many blocks takes no longer than a barrier and the second kernel."""
_TRAILER = 4
"""Floats after the columns of a partial result: its largest score, the sum of its weights, and padding."""


class Decoding(ABC):
    """How one attention is shared out. A *tile* is some of the rows of a group of heads."""

    rows: int
    """In a tile."""
    block: int
    """The keys that are weighed at once."""
    splits: Expr
    """At least one. They take the blocks in turn, `turn` at a time, and each gets some."""

    def __init__(self, dispatch: Dispatch) -> None:
        assert dispatch.attention is not None
        *batch, self.head_rows, columns = dispatch.extents
        keys, depth = dispatch.shapes.of(dispatch.attention.key)[-2:]
        self.heads, self.depth, self.columns = product(batch), depth.offset, columns.offset
        self.keys = minimum(keys, self.head_rows) if dispatch.attention.is_causal else keys
        """Those that any row sees."""
        self.group = _group_size(dispatch, dispatch.attention.factors[1:])
        self.group_rows = self.group * int(self.head_rows.interval[1])
        self._shapes = dispatch.shapes
        self.is_batch = dispatch.shapes.is_decoded(self.heads) and not dispatch.attention.is_causal
        """Then each text sums in one order, whatever the others are. Its keys are counted from
        the last, since the padding comes first, and its splits do not depend on the number of texts."""
        self.turn = UNSPLIT_BLOCKS if self.is_batch else 1

    @abstractmethod
    def attend(self, kernel: Kernel, evaluator: Evaluator) -> str: ...

    @abstractmethod
    def merge(self, kernel: Kernel, evaluator: Evaluator) -> str: ...

    def even_rows(self, most: int) -> int:
        """The rows of a tile, if a group is to have as few tiles as possible."""
        return -(-self.group_rows // -(-self.group_rows // most))

    @property
    def tiles(self) -> Expr:
        return self.heads // self.group * -(-self.group_rows // self.rows)

    @property
    def blocks(self) -> Expr:
        return ceil_div(self.keys, self.block)

    def split_batch(self, groups: int, most: int) -> Expr:
        """The splits with which a lone text gets so many work-groups."""
        wanted = min(max(groups // max(self._shapes.for_one_text(self.tiles).typical, 1), 1), most)
        return maximum(minimum(ceil_div(self.blocks, self.turn), wanted), 1)

    @property
    def is_split(self) -> Expr:
        """1 or 0."""
        return minimum(self.splits - 1, 1)

    @property
    def partials(self) -> Index:
        """The shape of the partial results, in a call that has them."""
        padded = self.columns + -self.columns % _TRAILER
        return self.heads, self.head_rows, self.splits, Expr.of(padded + _TRAILER)

    def describe(self) -> str:
        rows = f"{self.rows} row{'s' * (self.rows > 1)}"
        return f"attention, {rows} by {self.block} keys" + ", split" * (self.is_split != 0)


def _group_size(dispatch: Dispatch, tensors: Sequence[ir.Value]) -> int:
    """How many neighbouring heads have the same `tensors`, however the model came to repeat them."""
    shapes, batch = dispatch.shapes, dispatch.extents[:-2]

    def is_leaf(value: ir.Value) -> bool:
        """Whether its elements may depend on their index in any way but through what they read."""
        op = producer(value)
        if op is not None and op.name == "linalg.generic":
            return any(step.name == "linalg.index" for step in shapes.generic(op).steps)
        return op is None or op.name not in {*RESHAPES, "tensor.extract_slice"}

    def is_shared_by(size: int) -> bool:
        member = variable("member", 0, size - 1)
        head = delinearize(variable("group", 0, product(batch) // size - 1) * size + member, batch)
        wanted = [Read(tensor, (*head, *anywhere(tensor, shapes)[-2:])) for tensor in tensors]
        return not any(at.depends_on(member) for read in trace(wanted, is_leaf, shapes) for at in read.index)

    sizes = (size for size in range(_LARGEST_GROUP, 1, -1) if product(batch).content % size == 0)
    return next(filter(is_shared_by, sizes), 1)


class Share:
    """The work of one work-group: a tile's rows, and the keys of one split."""

    def __init__(self, plan: Decoding, kernel: Kernel, evaluator: Evaluator, group_size: int = 1) -> None:
        self.plan, self.k, self._kernel = plan, kernel.k, kernel
        self.heads = Heads(evaluator, backwards=plan.is_batch)
        number, self.item = kernel.grid(plan.tiles * plan.splits, group_size)
        counts = [plan.heads // plan.group, plan.splits, Expr.of(-(-plan.group_rows // plan.rows))]
        group, self.split, self._tile = (
            self.k.bind(self.k.index(at), count - 1)
            for at, count in zip(delinearize(number, counts), counts, strict=True)
        )
        self.head = group * plan.group
        """The first of its group, which stands for all where keys and values are read."""
        left, lap = plan.blocks - self.split * plan.turn, plan.splits * plan.turn
        whole = left // lap * plan.turn + minimum(left % lap, plan.turn)
        self.blocks = ceil_div(left, lap) if plan.turn == 1 else whole

    def first_key(self, block: Expr) -> Expr:
        """Of one of its own blocks."""
        plan = self.plan
        number = (block // plan.turn * plan.splits + self.split) * plan.turn + block % plan.turn
        return self.k.bind(self.k.index(number), plan.blocks - 1) * plan.block

    def locate(self, row: Expr) -> tuple[Expr, Expr]:
        """The head, and the row there. A spare row of the tile repeats a real one."""
        return self._locate(row)[:2]

    def _locate(self, row: Expr) -> tuple[Expr, Expr, tuple[Expr, ...]]:
        plan = self.plan
        most = plan.group_rows // plan.group
        member, in_group = confine(self._tile * plan.rows + row, Expr.of(plan.group_rows))
        within, in_head = confine(member % most, plan.head_rows)
        return self.head + member // most, within, (*in_group, *in_head)

    def write(self, row: Expr, column: Expr, peak: Value, weights: Value, total: Value) -> None:
        """The result itself if this is the only split, and else a partial one."""
        k, is_split, (head, within, exists) = self.k, self.plan.is_split, self._locate(row)
        if is_split != 1:
            with k.when(k.holds([*exists, -is_split])):
                self.heads.write(head, within, column, total, weights)
        if is_split != 0:
            with k.when(k.holds([*exists, is_split - 1])):
                partial = Partial.of(self.plan, self._kernel, self.heads, (head, within, self.split))
                partial.store(column, peak, weights, total)


@dataclass(frozen=True)
class Partial:
    """One split's result for one row, in the buffer that follows the dispatch's arguments."""

    memory: Memory
    start: Expr
    trailer: Expr
    exists: Value | None

    @staticmethod
    def of(plan: Decoding, kernel: Kernel, heads: Heads, place: tuple[Expr, Expr, Expr]) -> "Partial":
        """For a head, a row and a split. A split past the last has no weight."""
        head, row, split = place
        start = linearize((head, row, minimum(split, plan.splits - 1), Expr.of(0)), plan.partials)
        memory = kernel.buffers[len(heads.evaluator.dispatch.arguments)]
        return Partial(
            memory, start, start + plan.partials[-1] - _TRAILER, kernel.k.below(split, plan.splits)
        )

    def store(self, column: Expr, peak: Value, weights: Value, total: Value) -> None:
        k = self.memory.k
        self.memory.store(self.start + column, total)
        with k.when(k.below(column - k.lane(k.lanes_of(column)), 1)):
            self.memory.store(self.trailer, peak)
            self.memory.store(self.trailer + 1, weights)

    def peak(self) -> Value:
        return self._load(self.trailer, LOWEST)

    def weights(self) -> Value:
        return self._load(self.trailer + 1, 0)

    def total(self, column: Expr) -> Value:
        return self._load(self.start + column, 0)

    def _load(self, offset: Expr, otherwise: float) -> Value:
        value = self.memory.load(offset)
        return self.exists.select(value, otherwise) if self.exists else value


class Merger:
    """Adds up results over different keys, each of which is relative to its own largest score."""

    def __init__(self, peaks: Sequence[Value]) -> None:
        self.peak = reduce(larger, peaks)
        self._shrinks = [weight(each, self.peak) for each in peaks]

    def add(self, sums: Sequence[Value]) -> Value:
        return reduce(add, (each * shrink for each, shrink in zip(sums, self._shrinks, strict=True)))
