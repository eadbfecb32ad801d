"""The GPUs that can be emulated."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    family: str
    """Its target, which is also what follows `emulator:` in the device's name."""
    device_id: int
    platform: str
    """As iga64 names its instruction set."""
    register_bytes: int
    subgroup_sizes: frozenset[int]
    always_writes_accumulator: bool
    """Whether `mach`, `addc` and `subb` do so without the option AccWrEn."""


GPUS = (
    Gpu("dg2", 0x56A0, "12p71", 32, frozenset({8, 16, 32}), always_writes_accumulator=False),
    Gpu("bmg", 0xE20B, "2", 64, frozenset({16, 32}), always_writes_accumulator=True),
)
