"""What a stretch of a program needs of the variant's buffers."""

from collections.abc import Iterable, Mapping

from xpuc.format.manifest import Copy, Launch, Variant
from xpuc.format.sizes import evaluate


class Footprint:
    """An arena's own `nbytes` may name symbols that are not set yet, so its uses are what sizes it."""

    def __init__(self, variant: Variant) -> None:
        self._buffers = variant.buffers
        self.sizes: dict[int, int] = {}
        """The bytes needed of each buffer that is named."""
        self.written: set[int] = set()
        self.unlendable: set[int] = set()
        """Those that a copy names, or a launch that does not say what it writes."""

    @property
    def arenas(self) -> dict[int, int]:
        return {index: nbytes for index, nbytes in self.sizes.items() if self._buffers[index].kind == "arena"}

    def need(self, sizes: Iterable[tuple[int, int]]) -> None:
        for index, nbytes in sizes:
            self.sizes[index] = max(self.sizes.get(index, 0), nbytes)

    def add(self, step: Launch | Copy, symbols: Mapping[str, int]) -> None:
        for index in step.buffers:
            self.sizes.setdefault(index, 0)
        if isinstance(step, Copy):
            self.need((index, evaluate(step.nbytes, symbols)) for index in step.buffers)
            self.written.add(step.destination)
            self.unlendable.update(step.buffers)
            return
        writes = step.writes or [(index, self._buffers[index].nbytes) for index in step.buffers]
        self.need((index, evaluate(nbytes, symbols)) for index, nbytes in writes)
        self.written.update(index for index, _ in writes)
        self.unlendable.update(() if step.writes else step.buffers)
