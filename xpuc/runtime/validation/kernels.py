"""Checks that a variant describes its kernels as their SPIR-V does. A driver takes both on trust."""

from collections.abc import Iterator, Mapping, Sequence

from xpuc.runtime.drivers.protocol import PUSH_CONSTANT_BYTES
from xpuc.runtime.manifest import Kernel, Variant
from xpuc.runtime.schema import ManifestError
from xpuc.runtime.spirv.binary import has_header
from xpuc.runtime.spirv.declarations import FLOAT64, PREFETCH, Declarations

ELF_MAGIC = b"\x7fELF"
_ADDRESS_BYTES, _SCALAR_BYTES = 8, 4


def validate_kernels(variants: Sequence[Variant], modules: Mapping[str, bytes]) -> None:
    """The variants' indices must have been checked."""
    declared: dict[bytes, Declarations] = {}
    for variant in variants:
        for kernel, given in _arguments_given(variant):
            spirv = bytes(modules.get(kernel.module, b""))
            if spirv not in declared:
                declared[spirv] = _read(spirv, kernel.module)
            module = declared[spirv]
            problems = list(_check_description(kernel, modules))
            # A module with no entry point declares nothing to compare with, and no driver builds it.
            if module.entry is not None:
                problems += _check_module(module, kernel, variant)
                problems += (problem for counts in given for problem in _check_arguments(module, *counts))
            if problems:
                raise ManifestError(f"{kernel.module} {problems[0]}")


def _arguments_given(variant: Variant) -> Iterator[tuple[Kernel, list[tuple[int, int]]]]:
    """Each kernel, with the numbers of buffers and of scalars that its launches pass."""
    programs = [variant.init, *variant.programs.values()]
    programs += [program for probe in variant.probes for program in (probe.init, probe.program)]
    given: dict[str, set[tuple[int, int]]] = {kernel.module: set() for kernel in variant.kernels}
    for launch in (launch for program in programs for launch in program.launches):
        counts = (len(launch.buffers), len(launch.scalars))
        given[variant.kernels[launch.kernel].module].add(counts)
    yield from ((kernel, sorted(given[kernel.module])) for kernel in variant.kernels)
    for trial in variant.trials:
        if trial.instead_of not in given:
            raise ManifestError(f"a trial stands in for {trial.instead_of}, which is not of its variant")
        yield trial.kernel, sorted(given[trial.instead_of])


def _read(spirv: bytes, name: str) -> Declarations:
    if not has_header(spirv):
        raise ManifestError(f"{name} is not a SPIR-V module")
    try:
        return Declarations.read(spirv)
    except (LookupError, ValueError) as error:
        raise ManifestError(f"{name} is a malformed SPIR-V module") from error


def _check_description(kernel: Kernel, modules: Mapping[str, bytes]) -> Iterator[str]:
    if kernel.group_size <= 0 or kernel.local_memory < 0:
        yield "has a bad work-group"
    if kernel.subgroup_size is not None and not 0 < kernel.subgroup_size <= kernel.group_size:
        yield f"cannot have sub-groups of {kernel.subgroup_size}"
    if not kernel.entry.isascii() or (kernel.native and not kernel.native.entry.isascii()):
        yield "has a bad name"
    if kernel.native and modules.get(kernel.native.member, b"")[:4] != ELF_MAGIC:
        yield f"has native code, but {kernel.native.member} is not a binary"


def _check_module(module: Declarations, kernel: Kernel, variant: Variant) -> Iterator[str]:
    if (module.entry, module.flavour) != (kernel.entry, variant.flavour):
        yield f"has no entry point {kernel.entry!r} in the {variant.flavour} flavour"
    if module.group_size not in (None, kernel.group_size):
        yield f"has work-groups of {module.group_size}, and the manifest says {kernel.group_size}"
    # A shader gets its sub-group size from the pipeline.
    if module.flavour == "kernel" and module.subgroup_size != kernel.subgroup_size:
        yield f"has sub-groups of {module.subgroup_size}, and the manifest says {kernel.subgroup_size}"
    if module.local_memory > kernel.local_memory:
        yield f"takes more than the {kernel.local_memory} bytes of local memory that the manifest says"
    # A driver for a GPU without float64 may end the process on it.
    if FLOAT64 in module.capabilities and "float64" not in variant.features:
        yield "uses float64, which its variant does not state"
    if set(module.imports) - {PREFETCH} and variant.matrix is None:
        yield "uses a matrix unit, which its variant does not state"


def _check_arguments(module: Declarations, buffers: int, scalars: int) -> Iterator[str]:
    given = (_ADDRESS_BYTES,) * buffers + (_SCALAR_BYTES,) * scalars
    if module.flavour == "shader" and sum(given) > PUSH_CONSTANT_BYTES:
        given = (_ADDRESS_BYTES,)
    if module.arguments != given:
        yield f"does not take the {buffers} buffers and {scalars} scalars that a launch passes"
