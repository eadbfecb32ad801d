"""The last look at a kernel before a driver gets it. Drivers trust their input, and may crash on it."""

from array import array

from xpuc.runtime.drivers.protocol import DeviceInfo, KernelSource
from xpuc.runtime.errors import XpucError
from xpuc.runtime.spirv.binary import EXECUTION_MODELS, Op, boundaries, has_header, literal
from xpuc.runtime.targets import Flavour

_ENTRY_POINT = int(Op.EntryPoint)
"""Every instruction is compared with it, and an enum's member is slow to look up."""


def check_source(source: KernelSource, info: DeviceInfo) -> None:
    """This is no validator: it catches a damaged module, and one that is meant for another device."""
    if problem := _find_damage(source, info.flavour):
        raise XpucError(problem, "compile the model again")
    if problem := _find_mismatch(source, info):
        raise XpucError(problem, "choose another target or device")


def _find_damage(source: KernelSource, flavour: Flavour) -> str | None:
    spirv = source.spirv
    if not has_header(spirv):
        return "its module is not SPIR-V"
    words = array("I", spirv).tolist()
    try:
        starts = boundaries(words)[:-1]
    except ValueError:
        return "its SPIR-V module is damaged"
    if not starts or words[starts[-1]] & 0xFFFF != Op.FunctionEnd:
        return "its SPIR-V module is cut short"
    name = literal(source.entry)
    has_entry = any(
        words[start + 3 : start + 3 + len(name)] == name and words[start + 1] == EXECUTION_MODELS[flavour]
        for start in starts
        if words[start] & 0xFFFF == _ENTRY_POINT
    )
    return None if has_entry else f"its module has no entry point {source.entry} in the {flavour} flavour"


def _find_mismatch(source: KernelSource, info: DeviceInfo) -> str | None:
    if source.group_size > info.max_group_size:
        return f"it needs work-groups of {source.group_size}, and {info.name} allows {info.max_group_size}"
    if source.subgroup_size is not None and source.subgroup_size not in info.subgroup_sizes:
        return f"it needs sub-groups of {source.subgroup_size}, which {info.name} does not have"
    return None
