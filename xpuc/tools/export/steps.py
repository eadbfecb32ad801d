"""The device's work as the lists of words that `runtime/model.h` describes."""

from collections.abc import Iterable, Sequence

from xpuc.format.manifest import Buffer, Copy, Launch
from xpuc.format.sizes import Size
from xpuc.tools.export import syntax
from xpuc.tools.export.expressions import Scope, constant_of

_SMALL = range(0x8000)
_MOST_NAMED = 0x4000
"""Of constants in a model, and of values in a list."""


class Steps:
    """One list. `constants` are the model's, and get those of its sizes that no word holds."""

    def __init__(self, buffers: Sequence[Buffer], constants: dict[int, int]) -> None:
        self._buffers, self._constants = buffers, constants
        self._lines: list[str] = []
        self._values: dict[Size, int] = {}
        self._needs: dict[tuple[int, Size], None] = {}
        self._count = 0

    def __bool__(self) -> bool:
        return bool(self._lines)

    def barrier(self) -> None:
        if self._lines[-1:] != ["BARRIER,"]:
            self._lines.append("BARRIER,")

    def transfer(self, code: str, *buffers: int, nbytes: Size) -> None:
        """A COPY, an UPLOAD or a DOWNLOAD."""
        self._add(code, *buffers, self._word(nbytes))

    def extend(self, instructions: Iterable[Launch | Copy]) -> None:
        for each in instructions:
            self._count += 1
            if isinstance(each, Launch):
                self._launch(each)
            else:
                self.barrier()
                self.transfer("COPY", each.source, each.destination, nbytes=each.nbytes)
                self.barrier()

    def define(self, source: syntax.Source) -> str:
        """The name of its array."""
        needs = [f"NEED, {index}, {self._word(nbytes)}" for index, nbytes in self._needs]
        return source.array("Word", "steps", [*self._lines, *syntax.filled([*needs, "END"])])

    def statement(self, source: syntax.Source, scope: Scope) -> str:
        """What adds it to the stretch."""
        head = f"TRY(add_steps(e, {self.define(source)}, {self._count}"
        values = list(map(scope.size, self._values))
        if len(values) > 1:
            return f"{head}, SIZES(\n{syntax.indented(syntax.filled(values))[:-1]})));"
        return f"{head}, {sizes_argument(values)}));"

    def _launch(self, launch: Launch) -> None:
        if launch.barrier:
            self.barrier()
        sizes, scalars = map(self._word, (*launch.groups, launch.work)), launch.scalars[:-1]
        arguments = (len(launch.buffers), *launch.buffers, len(scalars), *map(self._word, scalars))
        self._add("LAUNCH", launch.kernel, *sizes, *arguments)
        for index, nbytes in launch.writes or [(each, self._buffers[each].nbytes) for each in launch.buffers]:
            if self._buffers[index].kind == "arena":
                self._needs[index, nbytes] = None

    def _add(self, *words: object) -> None:
        self._lines += syntax.filled(map(str, words))

    def _word(self, size: Size) -> str:
        value = constant_of(size)
        if value is not None and value in _SMALL:
            return str(value)
        if value is None:
            macro, place = "V", self._values.setdefault(size, len(self._values))
        else:
            macro, place = "K", self._constants.setdefault(value, len(self._constants))
        if place >= _MOST_NAMED:
            raise syntax.past_limit("different sizes", _MOST_NAMED)
        return f"{macro}({place})"


def sizes_argument(sizes: Sequence[str]) -> str:
    """The two arguments that pass a list of sizes."""
    return f"SIZES({', '.join(sizes)})" if sizes else "0, NULL"
