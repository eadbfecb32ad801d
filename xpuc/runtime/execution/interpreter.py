"""The host's part of a program: it follows branches and loops, and gathers the work for the device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, TypeAlias

from xpuc.format.dtypes import Array
from xpuc.format.manifest import Buffer, Check, Copy, If, Instruction, Launch, Let, Read, While
from xpuc.format.sizes import INT64, Size, Symbols, evaluate, evaluate_number, symbols_in
from xpuc.format.symbols import format_symbols, holds
from xpuc.support import interrupts
from xpuc.support.errors import XpucError

MOST_UNROLLED = 4096
"""A loop's stretch ends with the iteration that reaches so many launches and copies."""


@dataclass(frozen=True, eq=False)
class Block:
    """Launches and copies with nothing between them."""

    steps: tuple[Launch | Copy, ...]
    symbols: tuple[str, ...]
    """Those that they name."""


Blocks: TypeAlias = list[tuple[Sequence[Launch | Copy], Symbols]]


class Stretch(NamedTuple):
    """What the device can do before the host must wait for it. Equal stretches make equal commands."""

    visits: tuple[tuple[Block, tuple[int, ...]], ...]
    """Each block in turn, with the values of its symbols."""
    reads: tuple[Read, ...]

    def blocks(self) -> Blocks:
        return [(block.steps, dict(zip(block.symbols, values, strict=True))) for block, values in self.visits]

    def assign(self, arrays: Sequence[Array], symbols: Symbols) -> None:
        """Set the symbols of its reads, from one 0-d array for each."""
        for read, array in zip(self.reads, arrays, strict=True):
            symbols[read.symbol] = float(array) if "float" in read.dtype else int(array)


class _Jump(NamedTuple):
    distance: int
    """From the next place."""
    unless: Size = 0


class _Reads(NamedTuple):
    reads: tuple[Read, ...]


_Operation: TypeAlias = Block | _Reads | _Jump | Let | Check


class Interpreter:
    """It holds the instructions as a flat list with jumps, so that a place in them is a number."""

    def __init__(self, instructions: Sequence[Instruction], buffers: Sequence[Buffer]) -> None:
        self._code = list(_flatten(instructions, buffers))

    def follow(self, place: int, symbols: Symbols) -> tuple[Stretch, int | None]:
        """The stretch that starts at `place`, and where the next does, if any. It updates `symbols`."""
        visits, steps = [], 0
        while place < len(self._code):
            operation = self._code[place]
            place += 1
            if isinstance(operation, Block):
                visits.append((operation, tuple(map(symbols.__getitem__, operation.symbols))))
                steps += len(operation.steps)
            elif isinstance(operation, _Jump):
                if not evaluate(operation.unless, symbols):
                    place += operation.distance
                if operation.distance < 0:
                    interrupts.allow()
                    if steps >= MOST_UNROLLED:
                        return Stretch(tuple(visits), ()), place
            elif isinstance(operation, _Reads):
                return Stretch(tuple(visits), operation.reads), place
            elif isinstance(operation, Let):
                symbols[operation.symbol] = value = evaluate_number(operation.value, symbols)
                if isinstance(value, int) and value not in INT64:
                    raise XpucError(f"the model's integer {operation.symbol} is {value}, which is past int64")
            elif not holds(operation, symbols):
                names = sorted(symbols_in(operation.left) | symbols_in(operation.right))
                values = format_symbols({name: symbols[name] for name in names})
                raise XpucError(f"{operation.message} ({values})" if values else operation.message)
        return Stretch(tuple(visits), ()), None


def _flatten(instructions: Sequence[Instruction], buffers: Sequence[Buffer]) -> Iterator[_Operation]:
    for _, group in groupby(instructions, lambda each: isinstance(each, Launch | Copy) or type(each)):
        alike = list(group)
        if steps := tuple(each for each in alike if isinstance(each, Launch | Copy)):
            sizes = {size for step in steps for size in step.sizes()}
            unstated = (step for step in steps if isinstance(step, Launch) and not step.writes)
            sizes.update(buffers[index].nbytes for launch in unstated for index in launch.buffers)
            yield Block(steps, tuple({name for size in sizes for name in symbols_in(size)}))
        elif reads := tuple(each for each in alike if isinstance(each, Read)):
            yield _Reads(reads)
        for each in alike:
            if isinstance(each, If):
                then, otherwise = list(_flatten(each.then, buffers)), list(_flatten(each.otherwise, buffers))
                yield from (_Jump(len(then) + 1, each.condition), *then, _Jump(len(otherwise)), *otherwise)
            elif isinstance(each, While):
                body = list(_flatten(each.body, buffers))
                yield from (_Jump(len(body) + 1, each.condition), *body, _Jump(-len(body) - 2))
            elif isinstance(each, Let | Check):
                yield each
