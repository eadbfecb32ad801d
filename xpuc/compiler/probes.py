"""The program of the matrix unit's known-answer test, which goes through the same stages as a model."""

from typing import Literal

from torch_mlir import ir

from xpuc.ir.dialect import ValueAttributes
from xpuc.ir.dispatches import dispatches_of
from xpuc.ir.functions import programs
from xpuc.ir.shapes import Shapes

PROBE_DTYPES: dict[str, Literal["float16", "bfloat16"]] = {"f16": "float16", "bf16": "bfloat16"}

PROBE_SHAPE = (19, 44, 512)
"""Rows, columns and depth: several instructions each way, and sides that end in the middle of one."""


def matrix_elements(module: ir.Module) -> list[str]:
    """The 16-bit types in which the dispatches of a fused module multiply matrices."""
    with module.context, ir.Location.unknown():
        shapes = Shapes(module)
        dispatches = (
            each for program in programs(module) for each in dispatches_of(program, shapes).values()
        )
        found = {each.matrix_element for each in dispatches}
    return sorted(element for element in found if element)


def probe_module(element: str, context: ir.Context) -> ir.Module:
    """As the front end would import what `xpuc.format.manifest.Probe` describes."""
    rows, columns, depth = PROBE_SHAPE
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
    with context:
        main.commit()
    return module
