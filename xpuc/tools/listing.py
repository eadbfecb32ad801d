"""A program's instructions as lines of text, with launches under the numbers that other tools give them."""

from collections.abc import Iterator, Sequence
from itertools import count, groupby

from xpuc.format.manifest import Check, Copy, If, Instruction, Launch, Let, Program, Read, While
from xpuc.format.sizes import format_size
from xpuc.support.wording import list_some


def list_instructions(program: Program) -> list[str]:
    return list(_lines(program.instructions, count()))


def _lines(instructions: Sequence[Instruction], numbers: Iterator[int]) -> Iterator[str]:
    def nested(heading: str, body: Sequence[Instruction]) -> list[str]:
        return [heading, *(f"  {line}" for line in _lines(body, numbers))]

    for _, group in groupby(instructions, type):
        alike = list(group)
        if launches := [each for each in alike if isinstance(each, Launch)]:
            first, *others = (next(numbers) for _ in launches)
            names = dict.fromkeys(name.removeprefix("aten.") for each in launches for name in each.operators)
            which = f"launches {first} to {others[-1]}" if others else f"launch {first}"
            yield f"{which}: {list_some(names, limit=5)}" if names else which
        for each in alike:
            match each:
                case Copy(source, destination, nbytes):
                    yield f"copy {format_size(nbytes)} bytes from buffer {source} to buffer {destination}"
                case Read(symbol, buffer, dtype):
                    yield f"read {symbol}: {dtype} from buffer {buffer}"
                case Let(symbol, value):
                    yield f"let {symbol} = {format_size(value)}"
                case Check(left, relation, right, message):
                    yield f"check {format_size(left)} {relation} {format_size(right)}: {message}"
                case If(condition, then, otherwise):
                    yield from nested(f"if {format_size(condition)}", then)
                    yield from nested("else", otherwise) if otherwise else ()
                case While(condition, body):
                    yield from nested(f"while {format_size(condition)}", body)
