"""Target profiles. A target is data: passes and schedules ask the profile and never test its name."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from xpuc.support.errors import XpucError
from xpuc.targets.intel_gpus import FAMILIES, LARGEST_BUFFER, GpuFamily, families_named

Flavour: TypeAlias = Literal["kernel", "shader"]
"""The kind of SPIR-V: Kernel for Level Zero and OpenCL, Shader for Vulkan."""

Family: TypeAlias = Literal["gpu", "cpu"]
"""The family of schedules, and the kind of device that they suit."""

Feature: TypeAlias = Literal["float16", "float64", "int8", "int16", "int64"]
"""An optional scalar type, both in arithmetic and in memory."""

MatrixShape: TypeAlias = tuple[int, int, int]
"""M, N and K of a sub-group's matrix instruction with fp16 operands and an fp32 accumulator."""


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
    subgroup_size: int | None = None
    """Set when kernels may rely on it."""
    matrix: MatrixShape | None = None
    ocloc: str | None = None
    """What Intel's offline compiler calls this family of GPUs."""
    max_argument_bytes: int | None = None
    """Of one kernel's arguments together. A shader has no limit, since its block may lie in memory."""
    registers: int = 64
    """The 32-bit values that a GPU's work-item can keep without spilling. It bounds tile sizes."""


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
        subgroup_size=family.xmx_width,
        matrix=family.matrix,
        ocloc=family.ocloc,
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
            subgroup_size=32,
            matrix=(16, 16, 16),
            registers=256,
        ),
        replace(
            _VULKAN,
            name="vulkan-lavapipe",
            description="Mesa's software device with cooperative matrices, to check them without a GPU",
            fp64=True,
            compute_units=8,
            subgroup_size=8,
            matrix=(8, 8, 8),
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
