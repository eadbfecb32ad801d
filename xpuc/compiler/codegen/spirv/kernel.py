"""The frame around a schedule: one SPIR-V module, its arguments, its grid and its serialization.

`xpuc.runtime.drivers.protocol` describes how the arguments arrive.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from torch_mlir import ir
from torch_mlir.dialects import gpu

from xpuc.compiler.codegen.math.floats import with_native_division
from xpuc.compiler.codegen.spirv.builder import Value, enum
from xpuc.compiler.codegen.spirv.memory import AddressMemory, Memory, PointerMemory
from xpuc.compiler.codegen.spirv.substitutions import builder_for
from xpuc.compiler.codegen.spirv.types import I32, I64, Type, TypeTable
from xpuc.format.spirv import ENTRY, PUSH_CONSTANT_BYTES, annotate_entry_point
from xpuc.ir.expr import ONE, ZERO, Expr
from xpuc.ir.ops import run_upstream
from xpuc.targets.matrices import MatrixInstruction
from xpuc.targets.profiles import Feature, Target

T = TypeVar("T")
Preference: TypeAlias = Callable[[str], str | None]
"""Names the tile for a problem, if there is a reason to."""

_VECTOR_OF_16_FLOATS = 16 << 16 | 5
"""Tells a CPU's compiler that the kernel has its own vectors, which saves a third of its build time."""

_OPTIONAL_TYPES: dict[str, tuple[Feature, str]] = {
    "f16": ("float16", "Float16"),
    "f64": ("float64", "Float64"),
    "i8": ("int8", "Int8"),
    "i16": ("int16", "Int16"),
    "i64": ("int64", "Int64"),
}


@dataclass(frozen=True)
class Binary:
    spirv: bytes
    text: str
    """The module in MLIR's `spirv` dialect, if it was asked for."""
    groups: Expr
    group_size: int
    local_memory: int
    features: frozenset[Feature]
    instruction: MatrixInstruction | None
    """Of the matrix unit, if it uses that."""
    iterations: Expr


@dataclass(frozen=True)
class Choice:
    """Among the tiles for a problem, by their names."""

    problem: str
    chosen: str
    ranked: tuple[str, ...]


class Kernel:
    """A kernel being written. It needs a current MLIR context and location."""

    def __init__(
        self, target: Target, elements: Sequence[str], scalars: int, prefer: Preference = lambda _: None
    ) -> None:
        """It takes a buffer for each of `elements`, then `scalars` int32 values."""
        self._prefer = prefer
        self.choice: Choice | None = None
        self.instruction: MatrixInstruction | None = None
        self._shader = target.flavour == "shader"
        self._elements = elements
        types = TypeTable(target)
        parameters = []
        if not self._shader:
            stored = [Type("i8" if element == "i1" else element) for element in elements]
            parameters = [types.pointer(type, "CrossWorkgroup") for type in stored] + [
                types.value(I32)
            ] * scalars
        self._outer = ir.Module.parse(
            f"""module attributes {{gpu.container_module}} {{ gpu.module @kernel {{
                  spirv.module {"PhysicalStorageBuffer64 GLSL450" if self._shader else "Physical64 OpenCL"} {{
                    spirv.func @{ENTRY}() "None" {{ spirv.Return }} }} }} }}"""
        )
        self._container = self._outer.body.operations[0].operation
        self._module = self._container.regions[0].blocks[0].operations[0].operation
        self._globals = self._module.regions[0].blocks[0]
        function = self._globals.operations[0].operation
        function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(parameters, []))
        entry = function.regions[0].blocks[0]
        entry.operations[0].erase()
        self.k = k = builder_for(target)(target, self._globals, entry, types)

        self.buffers: list[Memory]
        if self._shader:
            arguments = self._load_block([I64] * len(elements) + [I32] * scalars)
            self.buffers = [AddressMemory(k, *pair) for pair in zip(elements, arguments, strict=False)]
            self.scalars = arguments[len(elements) :]
        else:
            handles = [entry.add_argument(type, ir.Location.unknown()) for type in parameters]
            self.buffers = [
                PointerMemory(k, *pair, "CrossWorkgroup") for pair in zip(elements, handles, strict=False)
            ]
            self.scalars = [Value(k, handle, I32) for handle in handles[len(elements) :]]
        self._groups, self._group_size = ONE, 1
        self.first_group: Value | int = 0
        """Added to every group's number, so that a launch can run in slices."""
        self._subgroup_size: int | None = None
        self.doubles_registers = False
        """Whether an Intel GPU runs half as many threads of it, with twice the registers."""

    def _load_block(self, fields: list[Type]) -> list[Value]:
        k = self.k
        offsets = [sum(field.nbytes for field in fields[:place]) for place in range(len(fields) + 1)]
        if offsets[-1] > PUSH_CONSTANT_BYTES:
            (table,) = self._load_block([I64])
            return [
                AddressMemory(k, field.element, table).load(Expr.of(offset // field.nbytes))
                for field, offset in zip(fields, offsets, strict=False)
            ]
        members = ", ".join(
            f"{field.text} [{offset}]" for field, offset in zip(fields, offsets, strict=False)
        )
        pointer = ir.Type.parse(f"!spirv.ptr<!spirv.struct<({members}), Block>, PushConstant>")
        block = k.declare_global(pointer, "PushConstant")
        values = []
        for place, field in enumerate(fields):
            member = k.op("AccessChain", k.types.pointer(field, "PushConstant"), block, k.index(place).handle)
            values.append(Value(k, k.op("Load", k.types.value(field), member.result).result, field))
        return values

    def choose(self, problem: str, ranked: Sequence[T]) -> T:
        """The tile that tuning prefers if it is among `ranked`, and else the first."""
        by_name = {str(tile): tile for tile in ranked}
        tile = by_name.get(self._prefer(problem) or "", ranked[0])
        self.choice = Choice(problem, str(tile), tuple(by_name))
        return tile

    def grid(self, groups: Expr, group_size: int = 1) -> tuple[Expr, Expr]:
        """Set the launch's size, and give a work-item's group and its place in the group."""
        k = self.k
        self._group_size = group_size
        thread = k.bind(k.builtin("LocalInvocationId", 0), group_size - 1) if group_size > 1 else ZERO
        self._groups = groups
        return k.bind(k.builtin("WorkgroupId", 0) + self.first_group, groups - 1), thread

    def require_subgroups(self, size: int) -> None:
        """In the Kernel flavour: sub-groups of exactly this size, and Intel's block reads."""
        self._subgroup_size = size

    def finish(self, *, keep_text: bool = False) -> Binary:
        k = self.k
        k.op("Return", None)
        self._declare_entry_point()
        requirements = self._requirements()
        self._module.attributes["vce_triple"] = ir.Attribute.parse(requirements)
        if k.uses_matrices:
            self._module.attributes["memory_model"] = enum("memory_model", "Vulkan")
        environment = f"[#spirv.target_env<{requirements}, #spirv.resource_limits<>>]"
        self._container.attributes["targets"] = ir.Attribute.parse(environment)
        self._outer.operation.verify()
        text = str(self._module) if keep_text else ""
        run_upstream(self._outer, "gpu-module-to-binary")
        (packed,) = self._outer.body.operations[0].attributes["objects"]
        spirv = gpu.ObjectAttr(packed).object
        if k.divides_natively:
            spirv = with_native_division(spirv)
        if self.doubles_registers:
            spirv = annotate_entry_point(spirv, "num-thread-per-eu 4")
        features = frozenset(_OPTIONAL_TYPES[each][0] for each in k.types.carriers & _OPTIONAL_TYPES.keys())
        return Binary(
            spirv,
            text,
            self._groups,
            self._group_size,
            k.local_memory,
            features,
            self.instruction,
            k.iterations,
        )

    def _declare_entry_point(self) -> None:
        k, end, function = self.k, ir.InsertionPoint(self._globals), ir.FlatSymbolRefAttr.get(ENTRY)
        # From SPIR-V 1.4 an entry point lists every global that it uses; before that, only its inputs.
        names = [name for name, storage in k.interface if self._version >= (1, 4) or storage == "Input"]
        k.op(
            "EntryPoint",
            None,
            at=end,
            fn=function,
            execution_model=enum("execution_model", "GLCompute" if self._shader else "Kernel"),
            interface=ir.ArrayAttr.get([ir.FlatSymbolRefAttr.get(name) for name in names]),
        )
        for mode, values in self._execution_modes():
            attribute = ir.ArrayAttr.get([k.integer(value) for value in values])
            k.op(
                "ExecutionMode",
                None,
                at=end,
                fn=function,
                execution_mode=enum("execution_mode", mode),
                values=attribute,
            )

    def _execution_modes(self) -> list[tuple[str, tuple[int, ...]]]:
        hints = [("VecTypeHint", (_VECTOR_OF_16_FLOATS,))] if self.k.target.family == "cpu" else []
        subgroups = [("SubgroupSize", (self._subgroup_size,))] if self._subgroup_size else []
        return [("LocalSize", (self._group_size, 1, 1)), *hints, *subgroups, *self._float_controls()]

    def _float_controls(self) -> list[tuple[str, tuple[int, ...]]]:
        """Without them a shader may assume that there is no NaN or infinity, and round as it likes."""
        if not self._shader:
            return []
        widths = [bits for bits in (16, 32, 64) if f"f{bits}" in self.k.types.carriers]
        return [
            (mode, (bits,)) for mode in ("SignedZeroInfNanPreserve", "RoundingModeRTE") for bits in widths
        ]

    @property
    def _version(self) -> tuple[int, int]:
        """Intel's older drivers read only 1.2. All that may run XMX read 1.4, which has UserSemantic."""
        return (1, 5) if self._shader else (1, 4) if self.doubles_registers else (1, 2)

    def _requirements(self) -> str:
        """The version, capabilities and extensions."""
        carriers = self.k.types.carriers
        capabilities = [capability for each, (_, capability) in _OPTIONAL_TYPES.items() if each in carriers]
        extensions = []
        if self._shader:
            capabilities += ["Shader", "PhysicalStorageBufferAddresses"]
            capabilities += dict(self._float_controls())
            stored_bytes = {Type(element).nbytes for element in self._elements}
            capabilities += [f"StorageBuffer{8 * size}BitAccess" for size in (1, 2) if size in stored_bytes]
        else:
            capabilities += ["Kernel", "Addresses", "Vector16"]
        capabilities += ["Linkage"] * bool(self.k.imports) + sorted(self.k.capabilities)
        if self._subgroup_size:
            capabilities += ["SubgroupDispatch", "SubgroupBufferBlockIOINTEL"]
            extensions += ["SPV_INTEL_subgroups"]
        if self.k.uses_matrices:
            capabilities += ["CooperativeMatrixKHR", "VulkanMemoryModel", "GroupNonUniform"]
            extensions += ["SPV_KHR_cooperative_matrix"]
        version = "v{}.{}".format(*self._version)
        return f"#spirv.vce<{version}, [{', '.join(capabilities)}], [{', '.join(extensions)}]>"
