"""Intel's CPU runtime miscompiles some kernels that have barriers, as those made for a GPU do.

It takes the negation of a float to be the same in all work-items, and so keeps only one of its values across
a barrier. Those kernels hold no negation, but its optimizer would make some out of `x * -1` and the like.
"""

from xpuc.runtime.drivers.protocol import DeviceInfo
from xpuc.runtime.spirv.binary import Op, instructions


def safe_options(spirv: bytes, info: DeviceInfo) -> bytes:
    """What to add to a module's build options. The kernels of the target `cpu` have no barriers."""
    is_exposed = info.kind == "cpu" and any(each.opcode == Op.ControlBarrier for each in instructions(spirv))
    return b" -cl-opt-disable" if is_exposed else b""
