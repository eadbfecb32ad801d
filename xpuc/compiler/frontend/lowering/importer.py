"""torch-mlir's FX importer, with origins as locations and with sizes built from export's expressions."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree
from torch_mlir import ir
from torch_mlir.extras.fx_importer import (
    TORCH_DTYPE_TO_MLIR_TYPE_ASM,
    ContextCache,
    FxImporter,
    GraphNodeImporter,
)

from xpuc.compiler.frontend.lowering.direct import LOWERINGS, Builder, cast, shape_of
from xpuc.compiler.frontend.sizes.symbols import Symbols, expression_of, refusing_the_inexpressible
from xpuc.compiler.frontend.tracing.templates import HOST
from xpuc.ir.host_ops import Else, End, Get, If, Read, While

aten = torch.ops.aten

_IDENTITIES = (aten.clone.default, aten.alias.default, aten.detach.default, aten.lift_fresh_copy.default)

TORCH_DTYPE_TO_MLIR_TYPE_ASM.update({torch.uint16: "ui16", torch.uint64: "ui64"})


def import_graph(graph: fx.Graph, symbols: Symbols, context: ir.Context) -> ir.Module:
    """The graph as a function `@main`, mostly in the torch dialect."""
    widen_integers(graph)
    importer = FxImporter(context=context, graph_node_importer_cls=functools.partial(_NodeImporter, symbols))
    importer._cc = _Locations(context)
    main = importer.import_stateless_graph(graph, func_name="main")
    # Export has settled which axes broadcast, so a dynamic axis need not be tested for 1 at run time.
    main.attributes["torch.assume_strict_symbolic_shapes"] = ir.UnitAttr.get(context)
    return importer.module


class _Locations(ContextCache):  # type: ignore[misc]
    def get_node_location(self, node: fx.Node) -> ir.Location:
        if node.op == "call_function" and "origin" in node.meta:
            return node.meta["origin"].location(self._c)
        return ir.Location.unknown(self._c)


class _NodeImporter(GraphNodeImporter):  # type: ignore[misc]
    def __init__(self, symbols: Symbols, *args: Any) -> None:
        super().__init__(*args)
        self.builder = Builder(self, symbols)

    def import_nodes(self, nodes: Iterable[fx.Node], **options: Any) -> None:
        for node in nodes:
            with ir.InsertionPoint(self._b), self._cc.get_node_location(node):
                if HOST in node.meta:
                    self._import_host_op(node)
                    continue
                value = self._import_directly(node)
            if value is None:
                _refuse_widest_unsigned(node)
                super().import_nodes([node], **options)
            else:
                self.bind_node_value(node, value)

    def _import_host_op(self, node: fx.Node) -> None:
        b = self.builder
        with refusing_the_inexpressible():
            op = node.meta[HOST](b.symbols)
        if isinstance(op, Get):
            value = op.make(result=b.type_of(node)).result
            self.bind_node_value(node, cast("from_builtin_tensor", value, self._cc.node_val_to_type(node)))
        else:
            op.make(*fx.map_arg(node.args, b.tensor))
        if isinstance(op, If | Else | While | End):
            b.forget_sizes()
        if isinstance(op, Read):
            (b.sources[op.symbol],) = node.all_input_nodes

    def _import_literal(self, value: Any) -> ir.Value:
        """torch-mlir would keep a tensor's elements in a resource, which the bindings cannot read back."""
        if not isinstance(value, torch.Tensor):
            return super()._import_literal(value)
        return cast(
            "from_builtin_tensor", self.builder.literal(value), self._cc.tensor_to_vtensor_type(value)
        )

    def _import_directly(self, node: fx.Node) -> ir.Value | None:
        example = node.meta.get("val")
        if node.op == "placeholder":
            self.builder.inputs.append(node)
            return self._b.arguments[len(self.builder.inputs) - 1]
        if node.op != "call_function":
            return None
        if isinstance(example, torch.SymInt | int) and not isinstance(example, bool):
            size = expression_of(example)
            if size.is_Integer:
                return self._import_literal(int(size))
            return cast("from_i64", self.builder.integer(size), self._cc.torch_int_type)
        if isinstance(example, torch.SymFloat | float):
            return cast("from_f64", self.builder.real(expression_of(example)), self._cc.torch_float_type)
        if isinstance(example, torch.SymBool):
            return cast("from_i1", self.builder.truth(expression_of(example)), self._cc.torch_bool_type)
        b, source = self.builder, node.all_input_nodes[:1]
        # Their types differ where a branch has fixed a size.
        if node.target in _IDENTITIES and b.type_of(node) == b.type_of(*source):
            return self._import_argument(ir.Location.current, *source)
        value = b.tensor(*source) if node.target in _IDENTITIES else self._lower(node)
        if value is None:
            return None
        return cast(
            "from_builtin_tensor", self.builder.as_type_of(node, value), self._cc.node_val_to_type(node)
        )

    def _lower(self, node: fx.Node) -> ir.Value | None:
        # With no elements there is nothing to compute, and torch-mlir may divide by the extent.
        if isinstance(node.meta.get("val"), torch.Tensor) and 0 in shape_of(node):
            return self.builder.empty(shape_of(node), self.builder.type_of(node).element_type)
        if node.target in LOWERINGS:
            return LOWERINGS[node.target](self.builder, node, *node.args, **node.kwargs)
        return None


# torch-mlir reads an unsigned integer as signed, and an int8 can end the process, so it gets neither.
#
# Each operator that is left to it takes such operands in a wider, signed dtype, and its results are cut down
# again. Integers wrap alike whether they are cut down at each step or at the end.

_WIDER = {
    torch.int8: torch.int16,
    torch.uint8: torch.int16,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
}
_MOVES = (aten.cat, aten.clone, aten.constant_pad_nd, aten.flip, aten.select_scatter, aten.slice_scatter)
"""Like views, they do not look at the elements as long as all have one dtype."""


def widen_integers(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        operands = [each for each in node.all_input_nodes if _dtype_of(each) in _WIDER]
        if operands and _is_left_to_torch_mlir(node):
            _widen(node, operands)


def _refuse_widest_unsigned(node: fx.Node) -> None:
    has_uint64 = torch.uint64 in map(_dtype_of, (node, *node.all_input_nodes))
    if has_uint64 and _is_left_to_torch_mlir(node):
        raise NotImplementedError("no signed dtype holds uint64")


def _is_left_to_torch_mlir(node: fx.Node) -> bool:
    """Whether torch-mlir lowers this node, and does arithmetic on its elements."""
    target = node.target
    if not isinstance(target, torch._ops.OpOverload) or target in LOWERINGS or target.is_view:
        return False
    if not any(isinstance(each, Tensor) for each in pytree.tree_leaves(node.meta.get("val"))):
        return False
    dtypes = {_dtype_of(each) for each in (node, *node.all_input_nodes)} - {None}
    return target.overloadpacket not in _MOVES or len(dtypes) > 1


def _widen(node: fx.Node, operands: list[fx.Node]) -> None:
    graph, origin = node.graph, node.meta["origin"]

    def convert(source: fx.Node, dtype: torch.dtype) -> fx.Node:
        converted = graph.call_function(aten._to_copy.default, (source,), {"dtype": dtype})
        converted.meta = {"val": source.meta["val"].to(dtype), "origin": origin}
        return converted

    with graph.inserting_before(node):
        for operand in operands:
            node.replace_input_with(operand, convert(operand, _WIDER[operand.meta["val"].dtype]))
    if isinstance(asked := node.kwargs.get("dtype"), torch.dtype):
        node.update_kwarg("dtype", _WIDER.get(asked, asked))
    for result in (node, *(user for user in node.users if user.target is operator.getitem)):
        dtype, users = _dtype_of(result), list(result.users)
        result.meta["val"] = pytree.tree_map_only(Tensor, _widened, result.meta["val"])
        result.meta.pop("tensor_meta", None)
        if dtype in _WIDER:
            with graph.inserting_after(result):
                result.replace_all_uses_with(convert(result, dtype), users.__contains__)


def _widened(example: Tensor) -> Tensor:
    return example.to(_WIDER.get(example.dtype, example.dtype))


def _dtype_of(node: fx.Node) -> Any:
    return getattr(node.meta.get("val"), "dtype", None)
