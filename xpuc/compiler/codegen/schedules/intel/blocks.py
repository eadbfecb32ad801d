"""Loads that a whole sub-group makes in one message. All its work-items must reach them, and agree on where.

Plain blocks are those of `cl_intel_spirv_subgroups`, and 2D blocks those of `cl_intel_subgroup_2d_block_io`.
"""

from dataclasses import dataclass

from torch_mlir import ir

from xpuc.compiler.codegen.spirv.builder import Value, vector
from xpuc.compiler.codegen.spirv.memory import LocalMemory, Memory, private_memory
from xpuc.compiler.codegen.spirv.types import Type
from xpuc.ir.expr import Expr, is_nonnegative

LINE_BYTES = 64
"""The width of the 2D blocks that are prefetched, the least of a surface, and the alignment of its start."""
_LARGEST_SURFACE = 2**24
"""In bytes across, and in lines down."""


def read_block(memory: Memory, start: Expr, type: Type) -> Value:
    """The work-items' first elements lie side by side, then their second ones, and so on."""
    k, pointer = memory.k, memory.pointer(start, 1)
    if type.carrier != memory.stored.carrier:
        storage = "Workgroup" if isinstance(memory, LocalMemory) else "CrossWorkgroup"
        pointer = k.op("Bitcast", k.types.pointer(type.with_lanes(1), storage), pointer).result
    return Value(k, k.op("INTEL.SubgroupBlockRead", k.types.value(type), pointer).result, type)


def read_lanes(memory: Memory, offset: Expr, item: Expr, width: int) -> Value:
    """`memory.load(offset)`, as a block if it has that form. Every variable but `item` is uniform."""
    k = memory.k
    lanes = k.lanes_of(offset)
    start = offset - item - k.lane(lanes) * width
    is_block = k.lanes_of(start) == 1 and not start.depends_on(item)
    if is_block and start.content * memory.stored.nbytes % 4 == 0:
        return read_block(memory, start, Type(f"i{memory.stored.bits}", lanes)).bitcast(memory.element)
    return memory.load(offset)


@dataclass(frozen=True)
class Surface:
    """Lines of 16-bit elements in a buffer. A block reads zeros where it lies outside them."""

    memory: Memory
    start: Expr
    width: Expr
    height: Expr
    pitch: Expr

    @property
    def is_legal(self) -> bool:
        """Whether it keeps the extension's rules at every size. Its height must be at least one."""
        return (
            self.start.content * 2 % LINE_BYTES == 0
            and self.width.content * 2 % 4 == 0
            and self.pitch.content * 2 % 16 == 0
            and self.width.interval[0] * 2 >= LINE_BYTES
            and is_nonnegative(self.pitch - self.width)
            and max(self.pitch.interval[1] * 2, self.height.interval[1]) <= _LARGEST_SURFACE
        )

    def read(self, block: str, x: Expr, y: Expr, type: Type, count: int) -> list[Value]:
        """`count` vectors of `type`. `block` ends the built-in's name, and `x` counts its elements."""
        k = self.memory.k
        destination = private_memory(k, type, count * type.lanes)
        pointee = {"i16": "Pt", "i32": "Pj"}[type.element]
        self._call(f"read_{block}", x, y, pointee, destination.pointer(Expr.of(0), 1))
        return [destination.load(each * type.lanes + k.lane(type.lanes)) for each in range(count)]

    def prefetch(self, lines: int, x: Expr, y: Expr) -> None:
        self._call(f"prefetch_16b_{lines}r16x2c", x, y)

    def _call(self, action: str, x: Expr, y: Expr, suffix: str = "", *others: ir.Value) -> None:
        k, name = self.memory.k, f"intel_sub_group_2d_block_{action}"
        pointer = self.memory.pointer(self.start, 1)
        start = k.op("Bitcast", k.types.pointer(Type("i32"), "CrossWorkgroup"), pointer).result
        numbers = [
            *map(k.index, (self.width * 2, self.height, self.pitch * 2)),
            vector([k.index(x), k.index(y)]),
        ]
        mangled = f"_Z{len(name)}{name}PU3AS1viiiDv2_i{suffix}"
        k.call_imported(mangled, None, start, *(each.handle for each in numbers), *others)
