"""The types of a kernel's values, and their SPIR-V forms."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch_mlir import ir

from xpuc.ir.ops import run_upstream
from xpuc.targets.profiles import Target


@dataclass(frozen=True)
class Type:
    """A scalar or a vector. `element` is spelled as in MLIR; `bf16` and `f16` are for storage only."""

    element: str
    lanes: int = 1

    @staticmethod
    def of(scalar: ir.Type) -> Type:
        return Type("i64" if isinstance(scalar, ir.IndexType) else str(scalar))

    @property
    def is_float(self) -> bool:
        return "f" in self.element

    @property
    def bits(self) -> int:
        return int(self.element.lstrip("bfi"))

    @property
    def nbytes(self) -> int:
        return max(self.bits // 8, 1) * self.lanes

    def with_lanes(self, lanes: int) -> Type:
        return replace(self, lanes=lanes)

    def with_element(self, element: str) -> Type:
        return replace(self, element=element)

    @property
    def carrier(self) -> str:
        """The SPIR-V scalar that holds an element. Few drivers have a bfloat16 type, so its bits travel."""
        return "i16" if self.element == "bf16" else self.element

    @property
    def text(self) -> str:
        return self.carrier if self.lanes == 1 else f"vector<{self.lanes}x{self.carrier}>"


BOOL, I32, I64, F32 = Type("i1"), Type("i32"), Type("i64"), Type("f32")


class TypeTable:
    """Makes each MLIR type once, and so knows which scalar types a kernel uses."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.carriers: set[str] = set()
        self._types: dict[object, ir.Type] = {}

    def emulates(self, type: Type) -> bool:
        """Whether an i64 holds its bits. The profile is asked last, so that other kernels stay shared."""
        return type.element == "f64" and not self._target.fp64

    def _held(self, type: Type) -> Type:
        return type.with_element("i64") if self.emulates(type) else type

    def value(self, type: Type) -> ir.Type:
        type = self._held(type)
        if type not in self._types:
            self.carriers.add(type.carrier)
            self._types[type] = ir.Type.parse(type.text)
        return self._types[type]

    def pointer(self, type: Type, storage: str, count: int | None = None) -> ir.Type:
        """A pointer to a `type`, or to an array of `count` of them."""
        type = self._held(type)
        key = (type, storage, count)
        if key not in self._types:
            self.value(type)
            if type.lanes > 4:
                self._types[key] = _wide_pointer(type, storage, count)
            else:
                pointee = type.text if count is None else f"!spirv.array<{count} x {type.text}>"
                self._types[key] = ir.Type.parse(f"!spirv.ptr<{pointee}, {storage}>")
        return self._types[key]


def _wide_pointer(type: Type, storage: str, count: int | None) -> ir.Type:
    """MLIR's parser refuses pointers to vectors of 8 or 16, but its conversion of a memref makes them."""
    capabilities = "Kernel, Addresses, Vector16, Float16, Float64, Int8, Int16, Int64"
    module = ir.Module.parse(
        f"""module attributes {{spirv.target_env = #spirv.target_env<
              #spirv.vce<v1.2, [{capabilities}], []>, api=OpenCL, #spirv.resource_limits<>>}} {{
              func.func @f(%p: memref<{count or "?"}x{type.text}, #spirv.storage_class<{storage}>>) {{
                return
              }}
            }}"""
    )
    run_upstream(module, "convert-func-to-spirv")
    return module.body.operations[0].regions[0].blocks[0].arguments[0].type
