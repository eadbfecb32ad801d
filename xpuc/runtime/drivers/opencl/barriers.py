"""Intel's CPU runtime miscompiles some kernels that have barriers, as those made for a GPU do.

It takes the negation of a float to be the same in all work-items, and so keeps only one of its values across
a barrier. Those kernels hold no negation, but its optimizer would make some out of `x * -1` and the like.
"""

from xpuc.runtime.drivers.protocol import DeviceInfo
from xpuc.runtime.spirv.binary import Op, instructions

_SUBGROUP_SIZE = 35


def safe_options(spirv: bytes, info: DeviceInfo) -> bytes:
    """What to add to a module's build options. The kernels of the target `cpu` have no barriers.

    Unoptimized kernels with sub-groups end the process. They are for XMX, which a CPU has only in tests.
    """
    if info.kind != "cpu":
        return b""
    module = list(instructions(spirv))
    has_barrier = any(each.opcode == Op.ControlBarrier for each in module)
    modes = {each.operands[1] for each in module if each.opcode == Op.ExecutionMode}
    return b" -cl-opt-disable" if has_barrier and _SUBGROUP_SIZE not in modes else b""
