"""What a stretch of a program needs of the variant's buffers."""

from collections.abc import Iterable

from xpuc.format.manifest import Copy, Launch, Variant
from xpuc.format.sizes import Size, SizeValues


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

    def add(self, steps: Iterable[Launch | Copy], values: SizeValues) -> None:
        named: set[int] = set()
        writes: set[tuple[int, Size]] = set()
        for step in steps:
            named.update(step.buffers)
            if isinstance(step, Copy):
                self.need([(step.source, values[step.nbytes])])
                writes.add((step.destination, step.nbytes))
                self.unlendable.update(step.buffers)
            elif step.writes:
                writes.update(step.writes)
            else:
                writes.update((index, self._buffers[index].nbytes) for index in step.buffers)
                self.unlendable.update(step.buffers)
        self.sizes.update(dict.fromkeys(named - self.sizes.keys(), 0))
        self.need((index, values[nbytes]) for index, nbytes in writes)
        self.written.update(index for index, _ in writes)
