"""The extent of every tensor as an expression in the module's symbols. MLIR's types only say `?`."""

from collections.abc import Callable, Sequence
from functools import cache

from torch_mlir import ir

from xpuc.format.sizes import Size, symbols_in
from xpuc.ir.dialect import (
    BUTTERFLIES,
    DECODED,
    FENCE,
    INVARIANT,
    ROUTINE,
    SIZE,
    SYMBOLS,
    ValueAttributes,
    make_size_op,
    size_of,
)
from xpuc.ir.expr import (
    ONE,
    ZERO,
    Expr,
    Index,
    apply,
    ceil_div,
    from_size,
    maximum,
    minimum,
    product,
    to_size,
    total,
    variable,
)
from xpuc.ir.functions import Function, callee_of, functions
from xpuc.ir.generics import Generic, Roles, affine_size, make_generic, make_neutral, read_maps
from xpuc.ir.host_ops import Get, host_op
from xpuc.ir.ops import create, data_of, is_tensor, producer
from xpuc.ir.origin import Refusal, refusal_error
from xpuc.support.errors import XpucError

LARGEST_INDEX = 2**31 - 1
"""Kernels compute indices in 32 bits."""
FEW_ROWS = 4
"""A GEMV multiplies up to so many at once."""


class Shapes:
    """Caches by op and value. MLIR reuses their addresses, so do not ask about ops made after an erasure."""

    def __init__(self, module: ir.Module) -> None:
        self._bounds = SYMBOLS.get(module.operation, {})
        self.symbols: dict[str, Expr] = {
            name: variable(name, bounds[0], min([*bounds[1:], LARGEST_INDEX]))
            for name, bounds in self._bounds.items()
            if bounds
        }
        """The integers."""
        self._invariant = set(INVARIANT.get(module.operation, ()))
        self._decoded = DECODED.get(module.operation, "")
        self.functions: dict[str, Function] = functions(module)
        self._shapes: dict[ir.Value, Index] = {}
        self._sizes: dict[ir.Value, Expr | None] = {}
        self._generics: dict[ir.Operation, Generic] = {}
        self._extents: dict[Generic, Index] = {}
        self._read_maps = cache(read_maps)
        for function in self.functions.values():
            for argument, attributes in function.takes.items():
                if attributes.shape is not None:
                    self._shapes[argument] = tuple(map(self._read, attributes.shape))

    def _read(self, size: Size) -> Expr:
        if unknown := symbols_in(size) - self._bounds.keys():
            raise XpucError(
                f"the symbol {min(unknown)} has no bounds", f"add it to the module's {SYMBOLS.name}"
            )
        return from_size(size, self.symbols)

    def symbols_in(self, sizes: Sequence[Expr]) -> list[Expr]:
        """What the host tells a kernel so that it can compute these: symbols, then rounded floats."""
        used = {atom.name: atom for size in sizes for atom in size.variables}
        rounded = [Expr({(atom,): 1}) for _, atom in sorted(used.items()) if atom.is_rounded]
        return [symbol for name, symbol in self.symbols.items() if name in used] + rounded

    def generic(self, op: ir.Operation) -> Generic:
        if op not in self._generics:
            self._generics[op] = Generic(op, self._read_maps(op.attributes["indexing_maps"]))
        return self._generics[op]

    def generics(self, function: Function) -> list[Generic]:
        return [self.generic(op) for op in function.operations if op.name == "linalg.generic"]

    def gemm(self, op: ir.Operation) -> Generic | None:
        """The op as a generic, if it is a matmul or a convolution of any shape."""
        return self.generic(op) if op.name == "linalg.generic" and self.generic(op).is_product else None

    def roles(self, gemm: Generic) -> Roles:
        return Roles.of(gemm, self.extents(gemm))

    def is_invariant(self, rows: Expr) -> bool:
        """Whether a row's bits must not depend on this number."""
        return any(each.name in self._invariant for each in rows.variables)

    def is_decoded(self, size: Expr) -> bool:
        """Whether it grows with the texts of a batch that decodes."""
        return any(each.name == self._decoded for each in size.variables)

    def for_one_text(self, size: Expr) -> Expr:
        """A batch that decodes must sum as a lone text does, so its kernels are planned for that."""
        return size.substitute({each: ONE for each in size.variables if each.name == self._decoded})

    def has_few_rows(self, gemm: Generic) -> bool:
        """Whether it is a GEMV or nearly so, as in decoding, and so bound by reading the right operand."""
        rows = product(self.extents(gemm)[loop] for loop in self.roles(gemm).rows)
        return self.for_one_text(rows).interval[1] <= FEW_ROWS

    def is_contraction(self, generic: Generic) -> bool:
        """Whether it is a GEMM that is worth tiling: not empty, and with both rows and columns."""
        return generic.is_product and ZERO not in self.extents(generic) and self.roles(generic).is_contraction

    def of(self, tensor: ir.Value) -> Index:
        """A scalar, which a generic may take as an operand, has no extents."""
        if (shape := self._shapes.get(tensor)) is not None:
            return shape
        if not is_tensor(tensor):
            return ()
        declared = [Expr.of(extent) if extent >= 0 else None for extent in tensor.type.shape]
        inferred = declared if all(declared) else self._infer(tensor)
        self._shapes[tensor] = tuple(a or b for a, b in zip(declared, inferred, strict=True))  # type: ignore[misc]
        return self._shapes[tensor]

    def count(self, tensor: ir.Value) -> Expr:
        return product(self.of(tensor))

    def argument_for(self, tensor: ir.Value, derived: int | None = None) -> ValueAttributes:
        """The attributes of an argument that stands for `tensor`."""
        shape = None if tensor.type.has_static_shape else tuple(map(to_size, self.of(tensor)))
        return ValueAttributes(shape=shape, derived=derived)

    def extents(self, generic: Generic) -> Index:
        """How many steps each loop takes."""
        if generic not in self._extents:
            found: dict[int | None, Expr] = {}
            for place, operand in enumerate(generic.operands):
                for loop, extent in zip(generic.plain_loops(place), self.of(operand), strict=True):
                    if loop not in found or found[loop].constant is None:
                        found[loop] = extent
            self._extents[generic] = tuple(found[loop] for loop in range(generic.rank))
        return self._extents[generic]

    def mixed(self, op: ir.Operation, name: str, operands: Sequence[ir.Value]) -> Index:
        """A list of sizes that MLIR keeps partly in the attribute `name` and partly in operands."""
        dynamic, marker = iter(operands), ir.ShapedType.get_dynamic_size()
        return tuple(
            self._require(next(dynamic), op) if n == marker else Expr.of(n) for n in op.attributes[name]
        )

    def size(self, scalar: ir.Value) -> Expr | None:
        """An integer or a bool (as 0 or 1), if it follows from the symbols alone."""
        if scalar not in self._sizes:
            op = producer(scalar)
            is_integer = isinstance(scalar.type, ir.IntegerType | ir.IndexType)
            self._sizes[scalar] = self._evaluate(op) if op is not None and is_integer else None
        return self._sizes[scalar]

    def _require(self, scalar: ir.Value, user: ir.Operation) -> Expr:
        size = self.size(scalar)
        if size is None:
            raise refusal_error(
                [Refusal.of(user, "a size or offset does not follow from the inputs' shapes")]
            )
        return size

    def _infer(self, tensor: ir.Value) -> Sequence[Expr | None]:
        op = producer(tensor)
        if op is None:
            raise XpucError(
                f"argument {tensor.arg_number} has a dynamic shape, but no attribute xpuc.shape",
                'add {xpuc.shape = ["n", 4]} to it, and xpuc.symbols = {n = [1, 64]} to the module',
            )
        if isinstance(get := host_op(op), Get):
            return list(map(self._read, get.shape))
        view = op.opview
        match op.name:
            case "tensor.empty":
                sizes = iter(op.operands)
                return [self._require(next(sizes), op) if n < 0 else None for n in tensor.type.shape]
            case name if name in ("tensor.cast", FENCE):
                return self.of(op.operands[0])
            case "tensor.insert_slice" | "tensor.scatter":
                return self.of(view.dest)
            case "tensor.expand_shape":
                return self.mixed(op, "static_output_shape", view.output_shape)
            case "tensor.collapse_shape":
                source = self.of(view.src)
                return [
                    product(source[dim] for dim in group)
                    for group in data_of(op, "reassociation", list[list[int]])
                ]
            case "tensor.reshape" if (
                listed := producer(view.shape)
            ) and listed.name == "tensor.from_elements":
                return [self._require(size, op) for size in listed.operands]
            case "tensor.extract_slice":
                sizes_ = self.mixed(op, "static_sizes", view.sizes)
                return [sizes_[dim] for dim in kept_dims(op, tensor)]
            case "tensor.pad":
                low, high = self.mixed(op, "static_low", view.low), self.mixed(op, "static_high", view.high)
                return [total(parts) for parts in zip(low, self.of(view.source), high, strict=True)]
            case "tensor.concat":
                dim, shapes = data_of(op, "dim", int), [self.of(piece) for piece in op.operands]
                return [*shapes[0][:dim], total(shape[dim] for shape in shapes), *shapes[0][dim + 1 :]]
            case "func.call":
                return self.of(self.functions[callee_of(op)].results[tensor.result_number])
            case name if name.startswith(("linalg.", "tm_tensor.", BUTTERFLIES, ROUTINE)):
                return self.of(op.operands[tensor.result_number - len(op.results)])
        raise refusal_error([Refusal.of(op, "the size of its result is not known")])

    def _evaluate(self, op: ir.Operation) -> Expr | None:
        if op.name == "arith.constant":
            return Expr.of(int(op.attributes["value"].value))
        if op.name == SIZE:
            return self._read(size_of(op))
        if op.name == "tensor.dim":
            dim = self.size(op.operands[1])
            return None if dim is None or dim.constant is None else self.of(op.operands[0])[dim.constant]
        operands = [size for size in map(self.size, op.operands) if size is not None]
        if not operands or len(operands) < len(op.operands):
            return None
        if op.name.startswith("affine."):
            affine = op.attributes["map"].value
            names = [f"d{n}" for n in range(affine.n_dims)] + [f"s{n}" for n in range(affine.n_symbols)]
            results = [
                from_size(affine_size(each), dict(zip(names, operands, strict=True)))
                for each in affine.results
            ]
            return apply(op.name.removeprefix("affine."), results)
        if op.name == "arith.cmpi":
            comparison = _COMPARISONS.get(data_of(op, "predicate", int))
            return comparison(*operands) if comparison else None
        if op.name == "arith.select":
            return self._select(*operands)
        if op.name in _DIVISIONS:
            return _DIVISIONS[op.name](*operands) if operands[1].interval[0] >= 0 else None
        table = _LOGIC if str(op.operands[0].type) == "i1" else _ARITHMETIC
        return table[op.name](*operands) if op.name in table else None

    def _select(self, condition: Expr, yes: Expr, no: Expr) -> Expr:
        """Clamps are written as selects, and are far easier to bound as minima and maxima."""
        if condition in (_is_less(yes, no), 1 - _is_less(no, yes)):
            return minimum(yes, no)
        if condition in (_is_less(no, yes), 1 - _is_less(yes, no)):
            return maximum(yes, no)
        return condition * yes + (1 - condition) * no


def kept_dims(op: ir.Operation, part: ir.Value) -> list[int]:
    """The dimensions of a slice op that its smaller tensor `part` has: it may lack some of size one."""
    kept: list[int] = []
    shape = part.type.shape
    for dim, size in enumerate(op.attributes["static_sizes"]):
        if len(kept) < len(shape) and (size != 1 or shape[len(kept)] == 1):
            kept.append(dim)
    return kept


def make_size(size: Expr) -> ir.Value:
    if size.constant is None:
        return make_size_op(to_size(size))
    index = ir.IndexType.get()
    return create("arith.constant", index, value=ir.IntegerAttr.get(index, size.constant)).result


def declared_shape(shape: Index) -> list[int]:
    """The shape as a tensor type has it, with MLIR's marker for each dynamic extent."""
    return [
        ir.ShapedType.get_dynamic_size() if extent.constant is None else extent.offset for extent in shape
    ]


def tensor_type(shape: Index, element: ir.Type) -> ir.Type:
    return ir.RankedTensorType.get(declared_shape(shape), element)


def split_sizes(sizes: Index) -> tuple[list[ir.Value], list[int]]:
    """The operands and the attribute that `Shapes.mixed` reads."""
    return [make_size(size) for size in sizes if size.constant is None], declared_shape(sizes)


def make_empty(type: ir.Type, shape: Index) -> ir.Value:
    sizes = [make_size(extent) for extent, declared in zip(shape, type.shape, strict=True) if declared < 0]
    return create("tensor.empty", type, *sizes).result


def make_accumulator(combiner: str, shape: Index, element: ir.Type) -> ir.Value:
    """A tensor that is filled with the neutral term of a reduction."""
    neutral = make_neutral(combiner, element)
    return make_generic([], make_empty(tensor_type(shape, element), shape), lambda _: neutral)


def _is_less(a: Expr, b: Expr) -> Expr:
    return minimum(maximum(b - a, 0), 1)


def _truncating_divide(a: Expr, b: Expr) -> Expr:
    return maximum(a, 0) // b - maximum(-a, 0) // b


_COMPARISONS: dict[int, Callable[[Expr, Expr], Expr]] = {  # By the numbers of `arith.cmpi`'s predicates.
    0: lambda a, b: 1 - _is_less(a, b) - _is_less(b, a),
    1: lambda a, b: _is_less(a, b) + _is_less(b, a),
    2: _is_less,
    3: lambda a, b: 1 - _is_less(b, a),
    4: lambda a, b: _is_less(b, a),
    5: lambda a, b: 1 - _is_less(a, b),
}
_DIVISIONS: dict[str, Callable[..., Expr]] = {
    "arith.floordivsi": Expr.__floordiv__,
    "arith.divui": Expr.__floordiv__,
    "arith.remui": Expr.__mod__,
    "arith.ceildivsi": ceil_div,
    "arith.divsi": _truncating_divide,
    "arith.remsi": lambda a, b: a - b * _truncating_divide(a, b),
}
_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "arith.index_cast": Expr.of,
    "arith.extsi": Expr.of,
    "arith.addi": Expr.__add__,
    "arith.subi": Expr.__sub__,
    "arith.muli": Expr.__mul__,
    "arith.minsi": minimum,
    "arith.maxsi": maximum,
    "math.absi": lambda a: maximum(a, -a),
}
_LOGIC: dict[str, Callable[..., Expr]] = {
    "arith.extui": Expr.of,
    "arith.andi": minimum,
    "arith.ori": maximum,
    "arith.xori": lambda a, b: a + b - 2 * a * b,
}
