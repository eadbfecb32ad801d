"""Builtin tensors and sizes in the midst of a function in the torch dialect.

Casts join the two kinds of value, and cancel once torch-mlir has lowered its part.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import sympy
import torch
from torch import fx
from torch.utils._sympy import functions
from torch_mlir import ir
from torch_mlir.dialects import arith, linalg, math, tensor
from torch_mlir.extras.fx_importer import GraphNodeImporter

from xpuc.compiler.frontend.registering import registering
from xpuc.compiler.frontend.sizes.symbols import InexpressibleSize, Symbols, expression_of
from xpuc.format.sizes import COMPARISONS, ROUNDINGS, Size
from xpuc.ir.dialect import make_size_op
from xpuc.ir.generics import make_generic

_INDEX_OPS = {
    "+": arith.addi,
    "*": arith.muli,
    "//": arith.floordivsi,
    "min": arith.minsi,
    "max": arith.maxsi,
}
_FLOAT_OPS = (
    (sympy.Add, arith.addf),
    (sympy.Mul, arith.mulf),
    ((functions.FloatTrueDiv, functions.IntTrueDiv), arith.divf),
    ((functions.FloatPow, sympy.Pow), math.powf),
    ((functions.Min, sympy.Min), arith.minimumf),
    ((functions.Max, sympy.Max), arith.maximumf),
)
_FLOAT_FUNCTIONS = {"sqrt": math.sqrt, "log": math.log, "log2": math.log2, "exp": math.exp}
_COMBINERS = {
    "sum": ("addf", "addi", "addi", "ori"),
    "prod": ("mulf", "muli", "muli", "andi"),
    "amax": ("maximumf", "maxsi", "maxui", "ori"),
    "amin": ("minimumf", "minsi", "minui", "andi"),
}
"""For floats, signed integers, unsigned integers and bools."""


Lowering: TypeAlias = Callable[..., "ir.Value | None"]
_Function = TypeVar("_Function", bound=Lowering)

LOWERINGS: dict[Any, Lowering] = {}
"""Each takes a builder, the node and the operator's arguments, and may decline by returning None."""


def lowers(*operators: Any) -> Callable[[_Function], _Function]:
    return registering(LOWERINGS, operators)


def example_of(argument: Any) -> Any:
    """The fake tensor or the number that an operator's argument stands for."""
    return argument.meta["val"] if isinstance(argument, fx.Node) else argument


def broadcast_loops(source: Sequence[sympy.Expr], target: Sequence[sympy.Expr]) -> list[int | None]:
    axes = enumerate(source, len(target) - len(source))
    return [None if extent == 1 and target[axis] != 1 else axis for axis, extent in axes]


def shape_of(node: fx.Node) -> list[sympy.Expr]:
    return [expression_of(extent) for extent in node.meta["val"].shape]


def combiner_of(reduce: str, dtype: torch.dtype) -> str:
    """The op that joins two terms of a "sum", "prod", "amax" or "amin"."""
    kind = 0 if dtype.is_floating_point else 3 if dtype == torch.bool else 1 if dtype.is_signed else 2
    return f"arith.{_COMBINERS[reduce][kind]}"


def cast(name: str, value: ir.Value, to: ir.Type) -> ir.Value:
    return ir.Operation.create(f"torch_c.{name}", results=[to], operands=[value]).result


class Builder:
    """Emits at the current insertion point, which must be in the function's own block."""

    def __init__(self, importer: GraphNodeImporter, symbols: Symbols) -> None:
        self.importer = importer
        self.symbols = symbols
        self.inputs: list[fx.Node] = []
        self.sources: dict[str, fx.Node] = {}
        """For each symbol that is read from a tensor, that tensor."""
        self._indices: dict[Size, ir.Value] = {}

    def forget_sizes(self) -> None:
        """Each scope has size ops of its own. So MLIR merges nothing that needs the checks of two scopes."""
        self._indices = {}

    def element(self, dtype: torch.dtype) -> ir.Type:
        element = self.importer._cc.dtype_to_type(dtype)
        return ir.IntegerType.get_signless(element.width) if isinstance(element, ir.IntegerType) else element

    def type_of(self, node: fx.Node) -> ir.RankedTensorType:
        dynamic = ir.ShapedType.get_dynamic_size()
        shape = [extent if isinstance(extent, int) else dynamic for extent in node.meta["val"].shape]
        return ir.RankedTensorType.get(shape, self.element(node.meta["val"].dtype))

    def tensor(self, node: fx.Node) -> ir.Value:
        return cast(
            "to_builtin_tensor", self.importer._import_argument(ir.Location.current, node), self.type_of(node)
        )

    def literal(self, values: torch.Tensor) -> ir.Value:
        """A small tensor that was made from a list while tracing. The model's own constants are weights."""
        element = self.element(values.dtype)
        if not values.numel():
            return tensor.empty(list(values.shape), element)
        if values.is_floating_point() and values.itemsize == 2:
            # The bindings cannot read the elements of a constant of a half type either.
            loops, empty = range(values.ndim), tensor.empty(list(values.shape), element)
            operands = [(self.literal(values.float()), loops), (empty, loops)]
            return self.generic(operands, values.ndim, lambda wide, _: arith.truncf(element, wide))
        number = float if values.is_floating_point() else int
        scalars = [arith.constant(element, number(each)) for each in values.flatten().tolist()]
        return tensor.from_elements(ir.RankedTensorType.get(list(values.shape), element), scalars)

    def as_type_of(self, node: fx.Node, value: ir.Value) -> ir.Value:
        return value if value.type == self.type_of(node) else tensor.cast(self.type_of(node), value)

    def extent(self, expression: sympy.Expr) -> int | ir.Value:
        size = self.symbols.size(expression)
        return size if isinstance(size, int) else self._index(size)

    def split(self, expressions: Sequence[sympy.Expr]) -> tuple[list[ir.Value], list[int]]:
        """Sizes as `tensor` ops take them: the dynamic ones' values, and a list with gaps for these."""
        extents = [self.extent(expression) for expression in expressions]
        gap = ir.ShapedType.get_dynamic_size()
        return [e for e in extents if not isinstance(e, int)], [
            e if isinstance(e, int) else gap for e in extents
        ]

    def integer(self, expression: sympy.Expr) -> ir.Value:
        i64 = ir.IntegerType.get_signless(64)
        extent = self.extent(expression)
        return arith.constant(i64, extent) if isinstance(extent, int) else arith.index_cast(i64, extent)

    def number(self, expression: sympy.Expr) -> ir.Value:
        """An int64 that is no size. If a tensor holds it, the host need not wait for it."""
        if expression.is_Symbol and self.symbols.name(expression) in self.sources:
            return self._element(expression)
        return self.integer(expression)

    def truth(self, condition: sympy.Basic) -> ir.Value:
        return arith.cmpi(arith.CmpIPredicate.ne, self._index(self.symbols.truth(condition)), self._index(0))

    def _element(self, symbol: sympy.Symbol) -> ir.Value:
        return tensor.extract(self.tensor(self.sources[self.symbols.name(symbol)]), [])

    def real(self, expression: sympy.Expr) -> ir.Value:
        f64 = ir.F64Type.get()
        if expression.is_number:
            return arith.constant(f64, float(expression))
        if isinstance(expression, functions.ToFloat):
            return self.real(expression.args[0])
        if expression.is_integer:
            return arith.sitofp(f64, self.number(expression))
        if expression.is_Symbol:
            element = self._element(expression)
            return element if element.type == f64 else arith.extf(f64, element)
        operands = [self.real(operand) for operand in expression.args]
        for kinds, build in _FLOAT_OPS:
            if isinstance(expression, kinds):
                return functools.reduce(build, operands)
        return _FLOAT_FUNCTIONS[type(expression).__name__.removeprefix("OpaqueUnaryFn_")](*operands)

    def empty(self, shape: Sequence[sympy.Expr], element: ir.Type) -> ir.Value:
        return tensor.EmptyOp([self.extent(extent) for extent in shape], element).result

    def filled(self, shape: Sequence[sympy.Expr], element: ir.Type, value: int | float) -> ir.Value:
        return linalg.fill(arith.constant(element, value), outs=[self.empty(shape, element)])

    def generic(
        self, operands: Sequence[tuple[ir.Value, Sequence[int | None]]], rank: int, body: Callable[..., Any]
    ) -> ir.Value:
        """A `linalg.generic` over `rank` loops, whose last operand is its output.

        Each operand comes with the loop that runs along each of its axes, or None for an axis of 1. The loops
        that the output lacks are reductions.
        """
        values = [value for value, _ in operands]
        maps = [ir.AffineMap.get(rank, 0, [*map(_loop, loops)]) for _, loops in operands]
        kinds = ["parallel" if loop in operands[-1][1] else "reduction" for loop in range(rank)]
        return make_generic(values[:-1], values[-1], body, maps, kinds)

    def _index(self, size: Size) -> ir.Value:
        if size not in self._indices:
            self._indices[size] = self._compute(size)
        return self._indices[size]

    def _compute(self, size: Size) -> ir.Value:
        if isinstance(size, int):
            return arith.constant(ir.IndexType.get(), size)
        if isinstance(size, str):
            return make_size_op(size) if size in self.symbols.from_data else self._symbol(size)
        name, *operands = size
        if name in ROUNDINGS or name in COMPARISONS:
            return make_size_op(size)
        if name == "%":
            return self._index(("+", operands[0], ("*", -1, operands[1], ("//", *operands))))
        return functools.reduce(_INDEX_OPS[str(name)], map(self._index, operands))

    def _symbol(self, name: str) -> ir.Value:
        """From an extent of an input that is the symbol, or else a multiple of it plus a constant."""
        found = []
        for node in self.inputs:
            for axis, extent in enumerate(shape_of(node)):
                offset, term = extent.as_coeff_Add()
                factor, symbol = term.as_coeff_Mul()
                if symbol.is_Symbol and self.symbols.size(symbol) == name:
                    found.append((extent != symbol, node, axis, int(offset), int(factor)))
        if not found:
            raise InexpressibleSize(name)
        _, node, axis, offset, factor = min(found, key=operator.itemgetter(0))
        dim = tensor.dim(self.tensor(node), self._index(axis))
        return arith.floordivsi(arith.subi(dim, self._index(offset)), self._index(factor))


def _loop(loop: int | None) -> ir.AffineExpr:
    return ir.AffineConstantExpr.get(0) if loop is None else ir.AffineDimExpr.get(loop)
