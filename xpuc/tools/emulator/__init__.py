"""The devices `emulator:dg2` and `emulator:bmg`, which run an artifact's Intel machine code on the processor.

`loader` finds a kernel and its arguments in a binary, `decoder` turns Intel's disassembly of it into records,
`executor` runs those in C, and `driver` puts all that behind the runtime's driver protocol.
"""

from xpuc.support.extras import importing_emulator

with importing_emulator():
    from xpuc.tools.emulator.driver import EmulatorDriver

__all__ = ["EmulatorDriver"]
