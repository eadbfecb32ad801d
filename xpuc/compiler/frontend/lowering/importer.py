"""torch-mlir's FX importer, with origins as locations and with sizes built from export's expressions."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch_mlir import ir
from torch_mlir.extras.fx_importer import ContextCache, FxImporter, GraphNodeImporter

from xpuc.compiler.frontend.lowering.direct import LOWERINGS, Builder, cast, shape_of
from xpuc.compiler.frontend.lowering.narrow_integers import widen_integers
from xpuc.compiler.frontend.sizes.symbols import Symbols, expression_of

aten = torch.ops.aten

_IDENTITIES = (aten.clone.default, aten.alias.default, aten.detach.default, aten.lift_fresh_copy.default)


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
                value = self._import_directly(node)
            if value is None:
                super().import_nodes([node], **options)
            else:
                self.bind_node_value(node, value)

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
        if node.target in _IDENTITIES:
            return self._import_argument(ir.Location.current, node.args[0])
        value = self._lower(node)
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
