"""The last step of legalization: a read-only check of the final binaries against the target's profile.

Intel's offline compiler accepts most of what is refused here, and its driver may end the process on it. The
runtime judges a variant by its manifest, so that must not claim less than the modules need either.
"""

from collections.abc import Iterator, Mapping

from xpuc.format.manifest import Kernel, Variant
from xpuc.format.spirv import CPU_IMPORTS, FLOAT64, Declarations, Op
from xpuc.ir.verifier import InvalidModule
from xpuc.targets.profiles import Flavour, Target

_NEWEST_VERSION: dict[Flavour, tuple[int, int]] = {"kernel": (1, 2), "shader": (1, 5)}
_NEWEST_WITH_XMX = (1, 4)

_COOPERATIVE_MATRIX = 6022
_SCALARS = {"Float16": 9, "Int64": 11, "Int16": 22, "Int8": 39}
_CAPABILITIES: dict[Flavour, dict[str, int]] = {
    "kernel": {
        **_SCALARS,
        "Addresses": 4,
        "Linkage": 5,
        "Kernel": 6,
        "Vector16": 7,
        "Float16Buffer": 8,
        "Int64Atomics": 12,
        "Groups": 18,
        "GenericPointer": 38,
        "SubgroupDispatch": 58,
        "SubgroupShuffleINTEL": 5568,
        "SubgroupBufferBlockIOINTEL": 5569,
    },
    "shader": {
        **_SCALARS,
        "Shader": 1,
        "GroupNonUniform": 61,
        "GroupNonUniformShuffle": 65,
        "StorageBuffer16BitAccess": 4433,
        "StorageBuffer8BitAccess": 4448,
        "SignedZeroInfNanPreserve": 4466,
        "RoundingModeRTE": 4467,
        "VulkanMemoryModel": 5345,
        "PhysicalStorageBufferAddresses": 5347,
    },
}
"""Those that a module may declare for any target of the flavour."""

_VECTOR_LENGTHS: dict[Flavour, set[int]] = {"kernel": {2, 3, 4, 8, 16}, "shader": {2, 3, 4}}
_PRIVATE_STORAGE = (6, 7)
"""Private and Function, the storage classes in which a bool needs no layout."""


def check_modules(variant: Variant, modules: Mapping[str, bytes], target: Target) -> None:
    problems = []
    for kernel in variant.every_kernel:
        module = Declarations.read(modules[kernel.module])
        found = [
            *_check_capabilities(module, target),
            *_check_types(module, variant, target),
            *_check_groups(module, kernel, target),
            *_check_memory(module, kernel, target),
            *_check_imports(module, variant, target),
        ]
        problems += [f"  {kernel.module} ({kernel.schedule}) {problem}" for problem in found]
    if problems:
        raise InvalidModule(
            "\n".join([f"the kernels made for {target.name} go beyond its profile", *problems]),
            "this is a fault in xpuc: report it with the output of --dump-ir, and try another target",
        )


def _check_capabilities(module: Declarations, target: Target) -> Iterator[str]:
    uses_xmx = target.flavour == "kernel" and module.subgroup_size is not None
    if module.version > (newest := _NEWEST_WITH_XMX if uses_xmx else _NEWEST_VERSION[target.flavour]):
        yield "is SPIR-V {}.{}, and the limit is {}.{}".format(*module.version, *newest)
    allowed = set(_CAPABILITIES[target.flavour].values())
    if target.fp64:
        allowed.add(FLOAT64)
    if target.matrix and target.flavour == "shader":
        allowed.add(_COOPERATIVE_MATRIX)
    for capability in sorted(module.capabilities - allowed):
        yield f"declares the capability {'Float64' if capability == FLOAT64 else capability}"


def _check_types(module: Declarations, variant: Variant, target: Target) -> Iterator[str]:
    stated = {"int32", "float32", *variant.features}
    for opcode, *operands in module.types.values():
        if opcode in (Op.TypeInt, Op.TypeFloat):
            name = f"{Op(opcode).name.removeprefix('Type').lower()}{operands[0]}"
            if name == "float64" and not target.fp64:
                yield "uses float64"
            elif opcode == Op.TypeFloat and operands[1:]:
                yield "computes in bfloat16 or another encoding that is not IEEE 754"
            elif opcode == Op.TypeInt and operands[1] and target.flavour == "kernel":
                yield "has an integer type with a sign"
            elif name not in stated:
                yield f"uses {name}, which the variant does not state"
        elif opcode == Op.TypeVector and operands[1] not in _VECTOR_LENGTHS[target.flavour]:
            yield f"has vectors of {operands[1]}"
        elif _exposes_bool(module, opcode, operands):
            yield "has a bool in memory or as an argument"


def _exposes_bool(module: Declarations, opcode: int, operands: list[int]) -> bool:
    in_memory = opcode == Op.TypePointer and operands[0] not in _PRIVATE_STORAGE
    exposed = operands[1:] if in_memory or opcode == Op.TypeFunction else []
    return any(module.types.get(type_id) == (Op.TypeBool,) for type_id in exposed)


def _check_groups(module: Declarations, kernel: Kernel, target: Target) -> Iterator[str]:
    if module.group_size != kernel.group_size:
        yield f"declares work-groups of {module.group_size}, and the variant states {kernel.group_size}"
    if kernel.group_size > target.max_group_size:
        yield f"has work-groups of {kernel.group_size}, and the limit is {target.max_group_size}"
    # A shader gets its sub-group size from the pipeline.
    if target.flavour == "kernel" and module.subgroup_size != kernel.subgroup_size:
        yield f"declares sub-groups of {module.subgroup_size}, and the variant states {kernel.subgroup_size}"
    if kernel.subgroup_size not in (None, target.subgroup_size):
        yield f"relies on sub-groups of {kernel.subgroup_size}, which the profile does not promise"
    elif kernel.group_size % (kernel.subgroup_size or 1):
        yield f"relies on full sub-groups of {kernel.subgroup_size} in work-groups of {kernel.group_size}"


def _check_memory(module: Declarations, kernel: Kernel, target: Target) -> Iterator[str]:
    local = f"declares {module.local_memory} bytes of local memory"
    if module.local_memory > target.local_memory:
        yield f"{local}, and the limit is {target.local_memory}"
    elif module.local_memory > kernel.local_memory:
        yield f"{local}, and the variant states {kernel.local_memory}"
    limit = target.max_argument_bytes
    if limit is not None and (nbytes := sum(module.arguments)) > limit:
        yield f"takes {nbytes} bytes of arguments, and the limit is {limit}"


def _check_imports(module: Declarations, variant: Variant, target: Target) -> Iterator[str]:
    for name in module.imports:
        if name in CPU_IMPORTS and target.family == "cpu":
            continue
        if target.matrix is None or target.flavour != "kernel":
            yield f"imports {name}, and the profile has no XMX"
        elif variant.matrix is None:
            yield f"imports {name}, and the variant does not state that it needs XMX"
