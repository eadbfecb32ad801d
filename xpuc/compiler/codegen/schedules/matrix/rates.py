"""What one compute unit gets done in a cycle. The figures only rank tiles."""

from dataclasses import dataclass
from math import ceil, hypot, inf, sqrt

XMX_REGISTERS = 128
"""The words of a work-item, whose sub-group is a hardware thread. With half as many threads, twice that."""


@dataclass(frozen=True)
class Load:
    """The work-groups of a launch."""

    groups: int
    group_size: int
    registers: float
    """Of a work-item."""
    local_bytes: int
    busy: float
    """The cycles for which one keeps its compute unit from other work."""
    waiting: float
    """Those in which it waits for memory, and another can work."""


@dataclass(frozen=True)
class Rates:
    products: float
    """Multiply-adds of the matrix instruction."""
    instructions: float
    """Other instructions, counted for each work-item."""
    loaded_bytes: float
    """From the cache that all units share."""
    cached_bytes: float
    """From its own cache or shared local memory."""
    results: float
    """Elements that an epilogue writes."""
    latency: float
    """Cycles, of a round's loads."""
    registers: int
    local_bytes: int
    """The words and the bytes that its work-groups share."""
    serial_items: float = inf
    """A work-group with more has sub-groups whose loads and products overlap, even if it runs alone."""
    whole_waves: float = inf
    """After so many waves the work-groups have drifted apart, and a partial wave counts only in part."""

    def cycles(self, load: Load, units: int) -> float:
        """Roughly: a lone work-group waits for memory, and many are bound by their shared work."""
        per_unit = ceil(load.groups / units)
        by_registers = self.registers // (load.group_size * min(load.registers, 256))
        resident = max(min(by_registers, self.local_bytes // max(load.local_bytes, 1)), 1)
        waves = per_unit / resident
        alone = load.busy * sqrt(min(self.serial_items / load.group_size, 1)) + load.waiting
        return hypot(per_unit * load.busy, (waves if waves > self.whole_waves else ceil(waves)) * alone)


RATES = {
    # Fitted to `xpuc tune` on NVIDIA's H100 and H200, over convolutional networks and transformers.
    "fma": Rates(64, 128, 51, inf, 9, 600, 2**16, 228 * 2**10),
    "cooperative": Rates(3200, 128, 150, 220, 19, 450, 2**16, 228 * 2**10, 128, 2),
    # An Xe core, from published microbenchmarks of the A770. None was measured here.
    "xmx": Rates(1024, 128, 32, 128, 8, 300, 2**17, 128 * 2**10),
}
