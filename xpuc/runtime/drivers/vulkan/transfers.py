"""Reads and writes outside a recording, through one staging area."""

from xpuc.format.dtypes import HostBytes
from xpuc.runtime.drivers.vulkan.memory import Pool, Span, Staging, align
from xpuc.runtime.drivers.vulkan.queue import HOST, TRANSFER, CommandBuffer, Queue

_STAGING_BYTES = 8 * 2**20


class Transfers:
    """Writes gather in the staging area until it is full or the device is next used.

    So a model's thousand small weights take a few submissions, not a thousand.
    """

    def __init__(self, queue: Queue, host_memory: Pool) -> None:
        self._queue = queue
        self._commands = CommandBuffer(queue, owner=queue)
        self._staging = host_memory.allocate(_STAGING_BYTES)
        self._used = 0
        # For each destination's address, the staged bytes and the destination. A later write to the same
        # address would need a barrier, so it starts a new batch.
        self._pending: dict[int, tuple[Span, Span]] = {}

    def write(self, destination: Span, data: HostBytes) -> None:
        for start in range(0, data.nbytes, _STAGING_BYTES):
            piece = data[start : start + _STAGING_BYTES]
            target = destination.part(start, piece.nbytes)
            if self._used + piece.nbytes > _STAGING_BYTES or target.address in self._pending:
                self.finish()
            self._queue.drain()
            staged = self._staging.part(self._used, piece.nbytes)
            Staging(staged).write(piece)
            self._used += align(piece.nbytes)
            self._pending[target.address] = (staged, target)

    def read(self, source: Span, into: HostBytes) -> None:
        self.finish()
        for start in range(0, into.nbytes, _STAGING_BYTES):
            piece = into[start : start + _STAGING_BYTES]
            self._commands.begin()
            self._commands.copy(source.part(start, piece.nbytes), self._staging, piece.nbytes)
            self._commands.barrier({TRANSFER}, {HOST})
            self._commands.end()
            self._commands.execute()
            Staging(self._staging.part(0, piece.nbytes)).read(piece)

    def finish(self) -> None:
        """Leave the device idle, with every write done."""
        self._queue.drain()
        if self._pending:
            self._commands.begin()
            for staged, target in self._pending.values():
                self._commands.copy(staged, target, staged.nbytes)
            self._commands.end()
            self._commands.execute()
            self._pending.clear()
        self._used = 0

    def forget(self, span: Span) -> None:
        """Drop the writes to a span that is about to be freed."""
        self._queue.drain()
        for start in range(0, span.nbytes, _STAGING_BYTES):
            self._pending.pop(span.address + start, None)
        if not self._pending:
            self._used = 0
