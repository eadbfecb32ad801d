"""The devices `emulator:dg2` and `emulator:bmg`, which run an artifact's Intel machine code on the processor.

`loader` finds a kernel and its arguments in a binary, `decoder` turns Intel's disassembly of it into records,
`executor` runs those in C, and `driver` puts all that behind the runtime's driver protocol.
"""

import sys

from xpuc.support.errors import XpucError
from xpuc.support.extras import importing_emulator

if sys.platform == "win32":
    raise XpucError("the emulator does not run on Windows", "use it on Linux, or in WSL")

with importing_emulator():
    from xpuc.tools.emulator.driver import EmulatorDriver

__all__ = ["EmulatorDriver"]
