"""The buffers that calls update. A call changes all of them or none, or else later calls are refused."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from xpuc.format.dtypes import count_bytes
from xpuc.format.manifest import Program, Update, Weight
from xpuc.runtime.drivers.protocol import Barrier, Command, Copy, Device, DeviceBuffer
from xpuc.runtime.execution.memory import Memory
from xpuc.runtime.execution.submissions import run_copies
from xpuc.support import interrupts
from xpuc.support.errors import XpucError


class State:
    def __init__(self, device: Device, memory: Memory, weights: Mapping[int, Weight]) -> None:
        """`weights` are by the index of their buffer."""
        self._device, self._memory, self._weights = device, memory, weights
        self._backups: dict[int, DeviceBuffer] = {}
        self.unchecked: Program | None = None
        """The program that ran last, until its fault flag has been seen to be clear."""
        self.torn_by = ""
        """For messages: the work that has left the state half written, if any has."""

    def nbytes(self, index: int) -> int:
        return count_bytes(self._weights[index].dtype, self._weights[index].shape)

    def before(self, program: Program) -> list[Command]:
        """Set aside what a fault would have to put back.

        This comes first, so that the backups are this call's whenever its flag is set, even if it then stops.
        """
        return [self._back_up(update.state) for update in _copied(program)] if program.faults else []

    def after(self, program: Program) -> Iterator[Command]:
        """Update all state at once, after the outputs are read: either may name a state's old value.

        The old value is set aside where another update needs it.
        """
        updates, saved = _copied(program), _swapped(program)
        yield from map(self._back_up, sorted(saved))
        yield Barrier()
        for update in updates:
            source = self._backups[update.source] if update.source in saved else self._memory[update.source]
            yield Copy(source, self._memory[update.state], self.nbytes(update.state))

    def settle(self) -> None:
        """Call this before using the state. It rolls back a faulted call, even one that was interrupted."""
        if self.torn_by:
            raise XpucError(
                f"the model's state is half written, because {self.torn_by} did not finish",
                "call reset() or load_checkpoint(), or load the model again",
            )
        if self.unchecked and self._memory.read_fault():
            states = [update.state for update in _copied(self.unchecked)]
            copies = [Copy(self._backups[i], self._memory[i], self.nbytes(i)) for i in states]
            with interrupts.held():
                run_copies(self._device, copies)
                self._memory.clear_fault()
        self.unchecked = None

    @contextmanager
    def writing(self, work: str) -> Iterator[None]:
        """For work that writes the state in several steps. It counts as torn until the block finishes."""
        with interrupts.finishing(work):
            self.torn_by = work
            yield
            self.torn_by = ""

    def _back_up(self, index: int) -> Copy:
        if index not in self._backups:
            self._backups[index] = self._device.allocate(self._memory.capacities[index])
        return Copy(self._memory[index], self._backups[index], self.nbytes(index))


def backed_up(program: Program) -> set[int]:
    """The states of which a call keeps a second copy."""
    return {update.state for update in _copied(program)} if program.faults else _swapped(program)


def _swapped(program: Program) -> set[int]:
    updates = _copied(program)
    return {update.state for update in updates} & {update.source for update in updates}


def _copied(program: Program) -> list[Update]:
    """The updates that no kernel writes in place."""
    return [update for update in program.updates if update.source != update.state]
