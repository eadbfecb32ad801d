"""The device's work as the lists of words that `runtime/model.h` describes. They lie in the data file."""

from collections.abc import Iterable, Sequence
from enum import IntEnum

import numpy as np

from xpuc.format.manifest import Buffer, Copy, Launch
from xpuc.format.sizes import Size
from xpuc.tools.export import syntax
from xpuc.tools.export.data import DataFile
from xpuc.tools.export.expressions import Scope, constant_of

_FIRST_CONSTANT, _FIRST_VALUE = 0x8000, 0xC000
_MOST_NAMED = 0x4000
"""Of constants in a model, and of values in a list."""


class Code(IntEnum):
    END = 0
    BARRIER = 1
    LAUNCH = 2
    NEED = 3
    COPY = 4
    UPLOAD = 5
    DOWNLOAD = 6


class Steps:
    """One list. `constants` are the model's, and get those of its sizes that no word holds."""

    def __init__(self, data: DataFile, buffers: Sequence[Buffer], constants: dict[int, int]) -> None:
        self._data, self._buffers, self._constants = data, buffers, constants
        self._steps: list[tuple[int, ...]] = []
        self._values: dict[Size, int] = {}
        self._needs: dict[tuple[int, Size], None] = {}
        self._count = 0

    def __bool__(self) -> bool:
        return bool(self._steps)

    def barrier(self) -> None:
        if self._steps[-1:] != [(Code.BARRIER,)]:
            self._steps.append((Code.BARRIER,))

    def transfer(self, code: Code, *buffers: int, nbytes: Size) -> None:
        """A COPY, an UPLOAD or a DOWNLOAD."""
        self._steps.append((code, *buffers, self._word(nbytes)))

    def extend(self, instructions: Iterable[Launch | Copy]) -> None:
        for each in instructions:
            self._count += 1
            if isinstance(each, Launch):
                self._launch(each)
            else:
                self.barrier()
                self.transfer(Code.COPY, each.source, each.destination, nbytes=each.nbytes)
                self.barrier()

    def store(self) -> int:
        """Its offset among the lists."""
        needs = [(Code.NEED, index, self._word(nbytes)) for index, nbytes in self._needs]
        words = [word for step in (*self._steps, *needs, (Code.END,)) for word in step]
        # The variant is refused later if an index does not fit.
        return self._data.listed(np.array(words).astype("<u2").tobytes())

    def statement(self, scope: Scope) -> str:
        """What adds it to the stretch."""
        head = f"TRY(add_steps(e, {self.store()}, {self._count}"
        values = list(map(scope.size, self._values))
        if len(values) > 1:
            return f"{head}, SIZES(\n{syntax.indented(syntax.filled(values))[:-1]})));"
        return f"{head}, {sizes_argument(values)}));"

    def _launch(self, launch: Launch) -> None:
        if launch.barrier:
            self.barrier()
        sizes, scalars = map(self._word, (*launch.groups, launch.work)), launch.scalars[:-1]
        arguments = (len(launch.buffers), *launch.buffers, len(scalars), *map(self._word, scalars))
        self._steps.append((Code.LAUNCH, launch.kernel, *sizes, *arguments))
        for index, nbytes in launch.writes or [(each, self._buffers[each].nbytes) for each in launch.buffers]:
            if self._buffers[index].kind == "arena":
                self._needs[index, nbytes] = None

    def _word(self, size: Size) -> int:
        value = constant_of(size)
        if value is not None and value in range(_FIRST_CONSTANT):
            return value
        if value is None:
            first, place = _FIRST_VALUE, self._values.setdefault(size, len(self._values))
        else:
            first, place = _FIRST_CONSTANT, self._constants.setdefault(value, len(self._constants))
        if place >= _MOST_NAMED:
            raise syntax.past_limit("different sizes", _MOST_NAMED)
        return first + place


def sizes_argument(sizes: Sequence[str]) -> str:
    """The two arguments that pass a list of sizes."""
    return f"SIZES({', '.join(sizes)})" if sizes else "0, NULL"
