"""xpuc's dialect: its ops beside `host_ops`, and every attribute that the stages leave on the IR.

The dialect is not registered with MLIR, so its attributes are plain arrays, dictionaries, integers and
strings. The accessors here convert them to the declared types, and `verifier` checks where they stand.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar, cast, get_args

import msgspec
from torch_mlir import ir

from xpuc.format.manifest import Part, Quantization
from xpuc.ir.coding import Coding
from xpuc.ir.layout import Layout
from xpuc.ir.ops import create, data_of, from_attribute, to_attribute

if TYPE_CHECKING:
    from xpuc.format.sizes import Size as Size
else:
    Size = int | str | tuple  # msgspec takes no recursive alias.

T = TypeVar("T")

PREFIX = "xpuc."

SIZE = "xpuc.size"
"""An op with no operands, which gives the index that a size expression in the module's symbols has."""
FENCE = "xpuc.fence"
"""An op that gives a tensor to a branch or a loop. MLIR would else carry what holds there back outside."""
BUTTERFLIES = "xpuc.butterflies"
"""An op for one stage of a fast Fourier transform, which `root_ops.Butterflies` describes."""
ROUTINE = "xpuc.routine"
"""An op for a sequential algorithm on each problem of a batch, which `root_ops.Routine` describes."""
EXPAND_CODES = "xpuc.expand_codes"
"""An op that gives a weight in f32, from the planes of its codes and then its other parts."""


def make_size_op(size: Size) -> ir.Value:
    ir.Context.current.allow_unregistered_dialects = True
    return create(SIZE, ir.IndexType.get(), value=to_attribute(size)).result


def size_of(op: ir.Operation) -> Size:
    """The expression of a size op."""
    return _EXPRESSION.of(op)


@dataclass
class Attribute(Generic[T]):
    """An attribute of ops. One of type bool is a flag, which is present or absent."""

    name: str
    place: str
    """The name of the op that may have it, or one of `PROGRAM`, `DISPATCH`, `ROOT` and `ANY_OP`."""

    def is_on(self, op: ir.Operation) -> bool:
        return self.name in op.attributes

    def of(self, op: ir.Operation) -> T:
        (type,) = get_args(self.__dict__["__orig_class__"])  # `T`, as `Attribute[T](...)` records it.
        return cast(T, data_of(op, self.name, type))

    def get(self, op: ir.Operation, default: T) -> T:
        return self.of(op) if self.is_on(op) else default

    def set(self, op: ir.Operation, value: T) -> None:
        op.attributes[self.name] = to_attribute(value)


PROGRAM = "a program"
"""A public function, which the runtime runs: an entry point, or `init`."""
DISPATCH = "a dispatch"
"""A private function, which becomes one kernel."""
ROOT = "an op in a dispatch"
ANY_OP = "any op"

# From the front end.
SYMBOLS = Attribute[dict[str, tuple[int, ...]]]("xpuc.symbols", "builtin.module")
"""Each symbol's lower bound and, if it has one, its upper bound. A float has neither."""
INVARIANT = Attribute[tuple[str, ...]]("xpuc.invariant", "builtin.module")
"""The symbols that count independent rows, each of which must have the same bits however many there are."""
DECODED = Attribute[str]("xpuc.decoded", "builtin.module")
"""The one of those that counts the texts of a batch that decodes. They are padded on the left."""
REPORTED = Attribute[tuple[str, ...]]("xpuc.reported", PROGRAM)
"""The symbols from data that the host needs for the results."""
ALGORITHM = Attribute[tuple[str, tuple[int, ...]]]("xpuc.algorithm", ROUTINE)
"""Its name and its options."""
STANDS_FOR = Attribute[tuple[str, tuple[int, ...]]]("xpuc.stands_for", "linalg.generic")
"""The algorithm of the routine that a generic stands in for, while torch-mlir lowers the module."""
ARRIVES_AS = Attribute[Coding]("xpuc.arrives_as", EXPAND_CODES)
WIDE_CALLS = Attribute[tuple[int, ...]]("xpuc.wide_calls", PROGRAM)
"""The operator calls whose operands stay in f32 under fp16, each by its `Origin.call`."""
SCALE = Attribute[float]("xpuc.scale", "tm_tensor.attention")
CAUSAL = Attribute[bool]("xpuc.causal", "tm_tensor.attention")
IN_ORDER = Attribute[str]("xpuc.in_order", "tensor.scatter")
"""Its writes may name the same place. This is the op that combines the old element and the new, or "last"."""
EITHER = Attribute[bool]("xpuc.either", "linalg.generic")
"""Its two inputs are equal: one is made in order, and one by matching indices. The target decides."""

FOURIER = Attribute[bool]("xpuc.fourier", "linalg.generic")
"""It is a forward transform, from the parts `[row, place]` to `[row, part, term]`."""
RUNS = Attribute[bool]("xpuc.runs", "linalg.generic")
"""It folds runs of its first input's rows. Only the steps from its second input up to its third count."""
EXPERTS = Attribute[str]("xpuc.experts", "linalg.generic")
"""It is a GEMM that also sums over the first axis of its right operand, of which one step counts for a row.

If "chosen", a third input names that expert for each batch. If "sorted", each expert has the rows from its
element of a third input up to that of a fourth.
"""

# From the passes that optimize.
RUN = Attribute[int]("xpuc.run", BUTTERFLIES)
CHECKS = Attribute[tuple[tuple[Size, str], ...]]("xpuc.checks", PROGRAM)
"""Sizes that must not be negative in a call, each with the message of the host's check."""
LARGER_CALLS = Attribute[tuple[str, tuple[Size, ...]]]("xpuc.larger_calls", PROGRAM)
"""The program that takes a call instead if one of these sizes is negative, or a buffer would be too large."""
INLINE = Attribute[bool]("xpuc.inline", "linalg.generic")
"""It is computed wherever it is read: neither hoisting nor fusion stores its result."""
CODING = Attribute[Coding]("xpuc.coding", "linalg.generic")
"""It is an expansion, whose first operands are the planes and the parts that this names."""
PAIRED = Attribute[bool]("xpuc.paired", "linalg.generic")
"""It is a GEMV with the loops of its dispatch's first, and reads nothing that the other computes."""
PARTS = Attribute[bool]("xpuc.parts", "tensor.concat")
"""It may be too large to store, so whatever reads it reads its pieces."""
TILE = Attribute[bool]("xpuc.tile", ANY_OP)
"""It computes only a share of what its location names."""

PACKED = Attribute[bool]("xpuc.packed", "linalg.generic")
"""It is a copy that is stored, in the layout that suits its one reader."""

# From fusion.
DOMAIN = Attribute[tuple[Size, ...]]("xpuc.domain", DISPATCH)
"""The extents of the kernel's loops."""
REDUCED = Attribute[tuple[int, ...]]("xpuc.reduced", DISPATCH)
"""Which of those loops are reductions."""
POSITION = Attribute[tuple[Size, ...]]("xpuc.position", ROOT)
"""The op is a root, and these are its own loops in terms of the domain's `d0`, `d1` ..."""

# From memory planning.
BUFFERS = Attribute[tuple[Size, ...]]("xpuc.buffers", PROGRAM)
"""The bytes of each buffer for its inputs, temporaries and results."""
INTO = Attribute[tuple[int | str, ...]]("xpuc.into", "func.call")
"""For each result, the number of its buffer, or the name of the state that it overwrites."""
BARRIER = Attribute[bool]("xpuc.barrier", "func.call")
"""It waits for all the calls before it."""
VARIABLES = Attribute[tuple[tuple[int, int], ...]]("xpuc.variables", PROGRAM)
"""Each variable, with the number of its buffer."""
ALONGSIDE = Attribute[int]("xpuc.alongside", DISPATCH)
"""How many GEMMs of its size share the device at once, as a query's, key's and value's do."""
STOPS_AFTER_FAULT = Attribute[bool]("xpuc.stops_after_fault", DISPATCH)
"""It does nothing once an assert has failed, because it overwrites state."""
PROBE = Attribute[str]("xpuc.probe", DISPATCH)
"""It is the GEMM of a known-answer test, whose left operand is to be "staged" or "gathered"."""

ATTRIBUTES = {each.name: each for each in list(globals().values()) if isinstance(each, Attribute)}
"""All of the above, by name."""

_EXPRESSION = Attribute[Size]("value", SIZE)


class ValueAttributes(msgspec.Struct, omit_defaults=True, rename=lambda field: PREFIX + field):
    """The attributes of a function's argument or result. In the IR, `input` is `xpuc.input`, and so on."""

    input: str | None = None
    weight: str | None = None
    state: str | None = None
    """A mutated buffer: as an argument its old value, and as a result its new one."""
    derived: int | None = None
    """The number of the result of `init` that it is, or that it brings to an entry point."""
    shape: tuple[Size, ...] | None = None
    """The extents, where some are dynamic."""
    exact: bool = False
    """A weight that keeps its dtype under any option, such as the parts of a complex one."""
    constant: bool = False
    """A weight that `state_dict()` lacks, and so was not learned: a filter bank, or a Fourier basis."""
    quantization: Quantization | None = None
    """The weight holds codes."""
    part: tuple[str, Part] | None = None
    """It is that part of the weight, the state or the input with that name. A result's name is empty."""
    layout: Layout | None = None
    """Absent for row-major."""
    buffer: int | None = None
    """An input's place among the program's `BUFFERS`."""

    @staticmethod
    def read(attribute: ir.Attribute) -> "ValueAttributes":
        return msgspec.convert(from_attribute(attribute), ValueAttributes)


VALUE_PLACES = {
    ("argument", PROGRAM): set(ValueAttributes.__struct_fields__) - {"layout"},
    ("result", PROGRAM): {"state", "derived", "part"},
    ("argument", DISPATCH): {"shape", "layout"},
    ("result", DISPATCH): {"layout"},
}
"""The fields of `ValueAttributes` that each kind of value may have."""
