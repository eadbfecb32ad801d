"""Shaders ask for IEEE arithmetic, which is optional in Vulkan: a device is asked for as much as it has."""

from xpuc.runtime.drivers.vulkan import api as vk
from xpuc.runtime.drivers.vulkan.structs import VkPhysicalDeviceFloatControlsProperties as FloatControls
from xpuc.runtime.spirv.binary import Instruction, Op, assemble, instructions

_PRESERVE, _ROUND_TO_EVEN = 4461, 4462
"""The execution modes SignedZeroInfNanPreserve and RoundingModeRTE. Each takes a width in bits."""

_CAPABILITIES = {_PRESERVE: 4466, _ROUND_TO_EVEN: 4467}
_WIDTHS = (16, 32, 64)

# The widths that must all round alike.
_TIED_WIDTHS = {
    vk.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY: {16, 64},
    vk.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE: {16, 32, 64},
}


def fit_float_controls(spirv: bytes, offered: FloatControls) -> bytes:
    """The module without the float controls that the device lacks, which would make it invalid there."""
    module = list(instructions(spirv))
    asked = set(filter(None, map(_control_of, module)))
    kept = asked & _supported(offered)
    tied = {(_ROUND_TO_EVEN, width) for width in _TIED_WIDTHS.get(offered.roundingModeIndependence, ())}
    if tied & (asked - kept):
        kept -= tied
    if kept == asked:
        return spirv
    unused = _CAPABILITIES.keys() - {mode for mode, _ in kept}
    capabilities = [Instruction(Op.Capability, [_CAPABILITIES[mode]]) for mode in unused]
    dropped = asked - kept
    return assemble(
        spirv, (each for each in module if _control_of(each) not in dropped and each not in capabilities)
    )


def _control_of(instruction: Instruction) -> tuple[int, int] | None:
    match instruction.operands:
        case [_, mode, width] if mode in _CAPABILITIES and instruction.opcode == Op.ExecutionMode:
            return mode, width
    return None


def _supported(offered: FloatControls) -> set[tuple[int, int]]:
    fields = {_PRESERVE: "shaderSignedZeroInfNanPreserveFloat", _ROUND_TO_EVEN: "shaderRoundingModeRTEFloat"}
    return {
        (mode, width)
        for mode, field in fields.items()
        for width in _WIDTHS
        if getattr(offered, f"{field}{width}")
    }
