"""Products of int8 activations and a weight's codes, in x86's integer instructions.

A lane of 32 bits is a column, and holds two steps of the depth as int16 or four as bytes. The instructions
are imported 128 bits wide, as every processor has them. The driver's compiler joins neighbouring ones in the
widest that this processor has, and uses VNNI where there is any.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from operator import add

from xpuc.compiler.codegen.schedules.common.gemm import Codes, Gemm
from xpuc.compiler.codegen.schedules.cpu.vectors import LANES
from xpuc.compiler.codegen.spirv.builder import Value
from xpuc.compiler.codegen.spirv.types import Type
from xpuc.format.spirv import PMADDUBSW, PMADDWD


class DotProduct(ABC):
    """Both operands are parted in the even steps and the odd ones, since that is how a word comes apart."""

    per_lane: int
    unit = 1.0
    """What a sum counts in."""
    bias = 0
    """What is added to each weight, and so must be taken off the sum again."""

    def __init__(self, left: Codes, right: Codes) -> None:
        self.left, self.right = left, right
        self.group, self.words = right.group, right.group // right.per_word

    @staticmethod
    def of(gemm: Gemm) -> "DotProduct | None":
        left, right = gemm.codes
        if not (left and right and gemm.is_in_integers and gemm.panel == LANES):
            return None
        return _Int8(left, right) if right.bits == 8 else _Int4(left, right)

    @abstractmethod
    def part_weights(self, words: Value) -> list[Value]:
        """The even steps and the odd ones."""

    @abstractmethod
    def pack_activations(self, halves: Value) -> Value:
        """Words of them, given int16."""

    @abstractmethod
    def add(self, total: Value, weights: Value, activations: Value) -> Value: ...

    def finish(self, total: Value) -> Value:
        """A group's sum in int32."""
        return total


class _Int8(DotProduct):
    """In int16, since the instruction for bytes would saturate. A weight is the high byte, with its sign."""

    per_lane, unit = 2, 2.0**-8

    def part_weights(self, words: Value) -> list[Value]:
        return [words << 8 & 0xFF00FF00, words & 0xFF00FF00]

    def pack_activations(self, halves: Value) -> Value:
        return halves.reinterpret("i32")

    def add(self, total: Value, weights: Value, activations: Value) -> Value:
        return total + _multiply_pairs(weights, activations, "i16")


class _Int4(DotProduct):
    """In bytes, of which the weights' must be unsigned.

    A sum is two int16, each of half a group. That is at most 16 x 15 x 128.
    """

    per_lane, bias = 4, 8

    def part_weights(self, words: Value) -> list[Value]:
        unsigned = words ^ 0x88888888
        return [unsigned & 0x0F0F0F0F, unsigned >> 4 & 0x0F0F0F0F]

    def pack_activations(self, halves: Value) -> Value:
        return halves.to("i8").reinterpret("i32")

    def add(self, total: Value, weights: Value, activations: Value) -> Value:
        sums = _split(total, 8, "i16"), _split(_multiply_pairs(weights, activations, "i8"), 8, "i16")
        return _join(list(map(add, *sums)))

    def finish(self, total: Value) -> Value:
        return _multiply_pairs(total, total.like(0x00010001), "i16")


def _multiply_pairs(first: Value, second: Value, element: str) -> Value:
    """The products of the elements in two vectors of words. Neighbours are added, at twice the width."""
    k, (name, result) = (
        first.k,
        (PMADDWD, Type("i32", 4)) if element == "i16" else (PMADDUBSW, Type("i16", 8)),
    )
    pieces = zip(*(_split(each, 4, element) for each in first.align(second)), strict=True)
    calls = [k.call_imported(name, k.types.value(result), a.handle, b.handle) for a, b in pieces]
    return _join([Value(k, call.result, result) for call in calls])


def _split(words: Value, count: int, element: str) -> list[Value]:
    """Pieces of `count` words. SPIR-V has no vector of more than 16 elements."""
    return [words.shuffle(range(at, at + count)).reinterpret(element) for at in range(0, LANES, count)]


def _join(pieces: Sequence[Value]) -> Value:
    half = len(pieces) // 2
    return _join(pieces[:half]).followed_by(_join(pieces[half:])) if half else pieces[0].reinterpret("i32")
