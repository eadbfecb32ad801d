"""The programs of a matrix unit's known-answer tests, which go through the same stages as a model."""

from dataclasses import dataclass
from typing import Literal

from torch_mlir import ir
from torch_mlir.dialects import arith

from xpuc.format.quantization import GROUPS
from xpuc.ir.dialect import PROBE, ValueAttributes
from xpuc.ir.dispatches import dispatches_of
from xpuc.ir.element_types import convert
from xpuc.ir.expansions import make_expansion, make_inline
from xpuc.ir.expr import Expr
from xpuc.ir.functions import programs
from xpuc.ir.generics import make_generic
from xpuc.ir.shapes import Shapes, make_empty, tensor_type
from xpuc.targets.matrices import MatrixInstruction

PROBE_SHAPE = (19, 44, 512)
"""Rows, columns and depth: several instructions each way, and sides that end in the middle of one."""


@dataclass(frozen=True)
class KnownAnswerTest:
    instruction: MatrixInstruction
    gathers: bool = False
    """Whether each work-item loads its own part of the left operand, which tests that register layout too."""

    @staticmethod
    def all_of(instruction: MatrixInstruction) -> list["KnownAnswerTest"]:
        """One, and a second for layouts that no specification fixes."""
        ways = (False, True) if instruction.kind == "cooperative" and instruction.layouts else (False,)
        return [KnownAnswerTest(instruction, each) for each in ways]

    @property
    def name(self) -> str:
        return self.instruction.right + "_gathered" * self.gathers

    @property
    def dtype(self) -> Literal["float16", "bfloat16"]:
        """Of the operands that it is given. They are small integers, so it can make codes of them."""
        return "bfloat16" if self.instruction.left == "bf16" else "float16"

    def module(self, context: ir.Context) -> ir.Module:
        """As the front end would import what `xpuc.format.manifest.Probe` describes."""
        (rows, columns, depth), element = PROBE_SHAPE, "bf16" if self.dtype == "bfloat16" else "f16"
        left, right = f"tensor<{rows}x{depth}x{element}>", f"tensor<{depth}x{columns}x{element}>"
        product, widened = f"tensor<{rows}x{columns}xf32>", f"tensor<{rows}x{depth}xf32>"
        module = ir.Module.parse(
            f"""module {{
              func.func @main(%left: {left}, %right: {right}) -> ({product}, {widened}) {{
                %zero = arith.constant 0.0 : f32
                %empty = tensor.empty() : {product}
                %zeros = linalg.fill ins(%zero : f32) outs(%empty : {product}) -> {product}
                %product = linalg.matmul ins(%left, %right : {left}, {right})
                    outs(%zeros : {product}) -> {product}
                %room = tensor.empty() : {widened}
                %widened = linalg.map {{arith.extf}} ins(%left : {left}) outs(%room : {widened})
                return %product, %widened : {product}, {widened}
              }}
            }}""",
            context,
        )
        (main,) = programs(module)
        main.argument_attributes = [ValueAttributes(input="left"), ValueAttributes(weight="right")]
        with context, ir.Location.unknown():
            if self.instruction.is_integer:
                matmul = next(op for op in main.operations if op.name == "linalg.matmul")
                self._multiply_codes(matmul, Shapes(module))
            main.commit()
        return module

    def _multiply_codes(self, matmul: ir.Operation, shapes: Shapes) -> None:
        bits = int(self.instruction.right[1:])
        with ir.InsertionPoint(matmul):
            for place, axis, own_bits in (0, 1, 8), (1, 0, bits):
                operand = matmul.operands[place]
                expansion = _as_codes(operand, axis, own_bits, GROUPS[bits])
                matmul.operands[place] = make_inline(convert(expansion, operand.type.element_type, shapes))

    def mark(self, planned: ir.Module) -> None:
        """Its GEMM gets a tile that uses all that the target's other tiles may."""
        with planned.context, ir.Location.unknown():
            shapes = Shapes(planned)
            for program in programs(planned):
                for dispatch in dispatches_of(program, shapes).values():
                    if dispatch.roles:
                        PROBE.set(dispatch.function.op, "gathered" if self.gathers else "staged")


def _as_codes(integers: ir.Value, axis: int, bits: int, group: int) -> ir.Value:
    """An expansion of a matrix's own values, with scales of one."""
    i8, f32, per_byte = ir.IntegerType.get_signless(8), ir.F32Type.get(), 8 // bits
    shape, loops = tuple(map(Expr.of, integers.type.shape)), [ir.AffineDimExpr.get(dim) for dim in range(2)]

    def shrunk(factor: int, element: ir.Type) -> ir.Value:
        extents = tuple(extent // factor if dim == axis else extent for dim, extent in enumerate(shape))
        return make_empty(tensor_type(extents, element), extents)

    def byte(*scalars: ir.Value) -> ir.Value:
        low, *high = (arith.fptosi(i8, arith.extf(f32, each)) for each in scalars[:-1])
        if not high:
            return low
        return arith.ori(arith.andi(low, arith.constant(i8, 15)), arith.shli(high[0], arith.constant(i8, 4)))

    indices = [
        [at * per_byte + half if dim == axis else at for dim, at in enumerate(loops)]
        for half in range(per_byte)
    ]
    maps = [ir.AffineMap.get(2, 0, index) for index in (*indices, loops)]
    codes = make_generic([integers] * per_byte, shrunk(per_byte, i8), byte, maps)
    scales = make_generic([], shrunk(group, f32), lambda _: arith.constant(f32, 1.0))
    return make_expansion(codes, scales, shape, axis, bits, group, axis)
