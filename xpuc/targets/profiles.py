"""Target profiles. A target is data: passes and schedules ask the profile and never test its name."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from xpuc.support.errors import XpucError
from xpuc.targets.intel_gpus import FAMILIES, LARGEST_BUFFER, VENDOR_ID, GpuFamily, families_named
from xpuc.targets.matrices import MatrixInstruction, MatrixShape, RegisterLayout, cooperative, xmx

Flavour: TypeAlias = Literal["kernel", "shader"]
"""The kind of SPIR-V: Kernel for Level Zero and OpenCL, Shader for Vulkan."""

Family: TypeAlias = Literal["gpu", "cpu"]
"""The family of schedules, and the kind of device that they suit."""

Feature: TypeAlias = Literal["float16", "float64", "int8", "int16", "int64"]
"""An optional scalar type, both in arithmetic and in memory."""


RESERVE_STEP = 32
"""By how much `Target.reserved_registers` grows with each try."""


@dataclass(frozen=True)
class Target:
    name: str
    description: str
    flavour: Flavour
    family: Family
    fp64: bool
    max_group_size: int
    local_memory: int
    """Bytes that a work-group may use."""
    max_allocation: int
    compute_units: int
    """How many work-groups it takes to occupy a typical device. It steers how work is cut up."""
    vector_bytes: int
    """The widest load or store."""
    matrices: tuple[MatrixInstruction, ...] = ()
    """The instructions of its matrix unit. The first is for fp16."""
    has_2d_blocks: bool = False
    """Whether it has the loads of `cl_intel_subgroup_2d_block_io`."""
    vendor_id: int | None = None
    """Of the Vulkan devices that it is meant for."""
    ocloc: str | None = None
    """What Intel's offline compiler calls this family of GPUs."""
    max_argument_bytes: int | None = None
    """Of one kernel's arguments together. A shader has no limit, since its block may lie in memory."""
    registers: int = 64
    """The 32-bit values that a GPU's work-item can keep without spilling. It bounds tile sizes."""
    reserved_registers: int = 0
    """Those that a tile leaves free beyond its planner's estimate, once its kernel has spilled."""

    @property
    def matrix(self) -> MatrixShape | None:
        """The shape by which a device is matched with it."""
        return self.matrices[0].shape if self.matrices else None

    @property
    def subgroup_size(self) -> int | None:
        """Set when kernels may rely on it."""
        return self.matrices[0].width if self.matrices else None

    def instruction(self, left: str, right: str) -> MatrixInstruction | None:
        """For operands of these types."""
        return next((each for each in self.matrices if (each.left, each.right) == (left, right)), None)


_KIB, _GIB = 2**10, 2**30

_VULKAN = Target(
    "vulkan",
    "any Vulkan 1.2 device with buffer device addresses",
    flavour="shader",
    family="gpu",
    fp64=False,
    max_group_size=256,
    local_memory=32 * _KIB,
    max_allocation=4 * _GIB,
    compute_units=64,
    vector_bytes=16,
)

_INTEL_GPU = Target(
    "intel-gpu",
    "any Intel GPU: no fp64, no XMX",
    flavour="kernel",
    family="gpu",
    fp64=False,
    max_group_size=256,
    local_memory=64 * _KIB,
    max_allocation=LARGEST_BUFFER,
    compute_units=32,
    vector_bytes=16,
    max_argument_bytes=2048,
)


def _family_target(family: GpuFamily) -> Target:
    return replace(
        _INTEL_GPU,
        name=family.name,
        description=family.title,
        fp64=family.fp64,
        max_group_size=family.max_group_size,
        local_memory=family.local_kib * _KIB,
        compute_units=family.compute_units,
        matrices=xmx(family.xmx_width, has_dpasw=family.has_dpasw) if family.xmx_width else (),
        has_2d_blocks=family.xmx_width == 16,
        ocloc=family.ocloc,
    )


def _vulkan_target(
    name: str, unit: str, vendor_id: int, shape: MatrixShape, width: int, *, units: int, registers: int
) -> Target:
    """For a driver whose register layouts are not known."""
    return replace(
        _VULKAN,
        name=name,
        description=f"{unit}, through cooperative matrices",
        max_group_size=512,
        compute_units=units,
        matrices=cooperative(shape, width),
        vendor_id=vendor_id,
        registers=registers,
    )


TARGETS: dict[str, Target] = {
    target.name: target
    for target in (
        _INTEL_GPU,
        *map(_family_target, FAMILIES),
        _VULKAN,
        replace(
            _VULKAN,
            name="vulkan-nvidia",
            description="NVIDIA GPUs with tensor cores, through cooperative matrices",
            fp64=True,
            max_group_size=1024,
            local_memory=48 * _KIB,
            compute_units=128,
            # As driver 580 lays out all three matrices on Hopper.
            matrices=cooperative((16, 16, 16), 32, RegisterLayout("w2 w3 w4 e2", "e0 w0 w1 e1")),
            vendor_id=0x10DE,
            registers=256,
        ),
        _vulkan_target("vulkan-dg2", "Arc A's XMX", VENDOR_ID, (8, 8, 16), 8, units=32, registers=128),
        _vulkan_target(
            "vulkan-bmg",
            "the XMX of Arc B and other Xe2 GPUs",
            VENDOR_ID,
            (8, 16, 16),
            16,
            units=32,
            registers=128,
        ),
        _vulkan_target(
            "vulkan-amd",
            "the WMMA of AMD's RDNA 3 and later",
            0x1002,
            (16, 16, 16),
            32,
            units=48,
            registers=192,
        ),
        replace(
            _VULKAN,
            name="vulkan-lavapipe",
            description="Mesa's software device with cooperative matrices, to check them without a GPU",
            fp64=True,
            compute_units=8,
            matrices=cooperative((8, 8, 8), 8),
            vendor_id=0x10005,
            registers=128,
        ),
        Target(
            "cpu",
            "x86-64 processors, through Intel's OpenCL runtime",
            flavour="kernel",
            family="cpu",
            fp64=True,
            max_group_size=1,
            local_memory=0,
            max_allocation=8 * _GIB,
            compute_units=8,
            vector_bytes=64,
            max_argument_bytes=3840,
        ),
    )
}

DEFAULT_TARGETS = ("intel-gpu", "dg2", "bmg", "vulkan", "cpu")


def find_target(name: str) -> Target:
    """By its own name, or by an Intel GPU's code name, product name or PCI id."""
    if isinstance(name, str):
        if name.lower() in TARGETS:
            return TARGETS[name.lower()]
        if families := families_named(name):
            # A name such as "Iris Xe" is sold in several families, and only one target runs on them all.
            return TARGETS[families[0].name] if len(families) == 1 else _INTEL_GPU
    raise XpucError(
        f"unknown target {name!r}",
        f"choose from {', '.join(TARGETS)}, or name an Intel GPU as in a770 or 0x56a0; "
        "intel-gpu runs on any, and `xpuc targets` describes them",
    )
