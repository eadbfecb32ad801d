"""A file's graphs, with a rule for each node and a place for each weight."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto
from onnx.defs import OpSchema

from xpuc.compiler.frontend.coded_weights import CodedWeight
from xpuc.compiler.loading.onnx.interpreter import Graph, Node
from xpuc.compiler.loading.onnx.operators import NEWEST_OPSET, RULES
from xpuc.compiler.loading.onnx.operators.rules import MICROSOFT
from xpuc.compiler.loading.onnx.operators.runtime_fusions import coded_weight
from xpuc.compiler.loading.onnx.reader import read_tensor
from xpuc.compiler.loading.onnx.values import Known, Value, torch_dtype, type_of, typed
from xpuc.format.dtypes import Array
from xpuc.format.tensors import to_torch
from xpuc.support.errors import XpucError
from xpuc.support.sites import Site
from xpuc.support.wording import count, format_table, list_some, printable

_MOST_NODES, _DEEPEST = 200_000, 32
"""Functions that call each other could else make a small file take any time."""
_MOST_SIZES = 64
"""Elements. Integers in a larger tensor are weights, and no shape."""
_SETTINGS_FROM = {"Resize": 1, "Upsample": 1, "OneHot": 1, "Range": 0}
"""From which operand on these take floats that decide a shape."""


@dataclass(frozen=True)
class _Scope:
    """Where a node stands: in the model, or in one call of a function."""

    opsets: Mapping[str, int]
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    site: Site | None = None
    """That of the node whose definition this is, if ONNX defines it by a function."""
    depth: int = 0


class GraphBuilder:
    def __init__(self, model: ModelProto, path: Path) -> None:
        self._model, self._path = model, path
        self._functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        self._unsupported: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._count = 0
        self._coded_names: set[str] = set()
        self.weights: list[tuple[str, Array | CodedWeight, int]] = []
        """Each with its name in the file and its type."""

    def build(self) -> Graph:
        graph = self._graph(self._model.graph, _Scope(_opsets(self._model)))
        self._refuse_unsupported()
        return graph

    def _refuse_unsupported(self) -> None:
        rows = [
            (operator, count(len(names), "node"), list_some(names, 3) + (reason and f" ({reason})"))
            for (operator, reason), names in sorted(self._unsupported.items())
        ]
        self._unsupported.clear()
        if rows:
            operators = count(len({row[0] for row in rows}), "operator")
            raise XpucError(
                f"{operators} of {self._path.name} cannot be compiled\n{format_table(rows, '  ')}",
                "export the model without them, or cut it there with onnx.utils.extract_model",
            )

    def _graph(self, proto: GraphProto, scope: _Scope) -> Graph:
        stored = {each.name: each for each in proto.initializer}
        stored |= {each.values.name: each for each in proto.sparse_initializer}
        # An input that has an initializer is a weight that some runtimes let a caller replace.
        inputs = [each.name for each in proto.input if each.name not in stored]
        return self._body(inputs, stored, proto.node, [each.name for each in proto.output], scope)

    def _body(
        self,
        inputs: Sequence[str],
        stored: dict[str, Any],
        protos: Sequence[NodeProto],
        outputs: Sequence[str],
        scope: _Scope,
    ) -> Graph:
        self._count += len(protos)
        if self._count > _MOST_NODES or scope.depth > _DEEPEST:
            raise XpucError(
                f"{self._path} has more than {_MOST_NODES} nodes, or nests more than {_DEEPEST} deep",
                "look for a function that calls itself",
            )
        nodes, scope, first = [], replace(scope, depth=scope.depth + 1), len(self.weights)
        for place, proto in enumerate(protos, 1):
            attributes, label = (
                dict(_attributes_of(proto, scope)),
                printable(str(proto.name or proto.op_type)),
            )
            if proto.op_type == "Constant" and not _domain(proto) and len(attributes) == 1:
                stored[proto.output[0]] = _constant(*attributes.values())
                if getattr(stored[proto.output[0]], "data_type", None) == TensorProto.STRING:
                    self._unsupported["Constant", "of strings"].append(label)
            else:
                site = scope.site or Site(self._path.name, place, "_".join(label.split()))
                nodes.append(self._node(proto, attributes, site, scope))
        coded = {name: each for node in nodes for name, each in self._coded(node, stored)}
        settings = {
            name
            for each in protos
            for name in each.input[_SETTINGS_FROM.get(each.op_type, len(each.input)) :]
        }
        used = {*outputs, *(name for node in nodes for name in node.reads)}
        graph = Graph(inputs, outputs, _in_order(nodes, {*inputs, *stored}))
        for name, proto in stored.items():
            kind = getattr(proto, "values", proto).data_type
            if name not in used or kind == TensorProto.STRING:
                continue
            array = read_tensor(proto, self._path)
            is_size = array.dtype.name in ("int64", "int32", "bool") and array.size <= _MOST_SIZES
            if scope.site or is_size or array.size <= 1 or name in settings:
                graph.constants[name] = typed(Known(array, torch_dtype(kind)), kind)
            else:
                graph.weights[name] = len(self.weights)
                self.weights.append((name, array, kind))
        for name, each in coded.items():
            graph.weights[name] = len(self.weights)
            self.weights.append((name, each, TensorProto.FLOAT))
        graph.all_weights = range(first, len(self.weights))
        return graph

    def _coded(self, node: Node, stored: Mapping[str, Any]) -> Iterator[tuple[str, CodedWeight]]:
        """Gives a `MatMulNBits` one operand for its codes, scales and zeros, which kernels expand."""
        parts = [name for name in node.inputs[1:4] if name]
        is_product = node.rule is not None and node.operator == f"{MICROSOFT}.MatMulNBits"
        if is_product and not any(node.inputs[4:5]) and all(name in stored for name in parts):
            tensors = (to_torch(read_tensor(stored[name], self._path)) for name in parts)
            name = (
                f"{parts[0]}.of.{node.outputs[0]}" if parts[0] in self._coded_names else f"{parts[0]}.coded"
            )
            self._coded_names.add(parts[0])
            node.inputs[1:4] = name, "", ""
            node.reads = [each for each in node.inputs if each]
            yield name, coded_weight(*tensors, **node.attributes)

    def _node(self, proto: NodeProto, given: dict[str, AttributeProto], site: Site, scope: _Scope) -> Node:
        domain, outputs = _domain(proto), list(proto.output)
        name = f"{domain}.{proto.op_type}" if domain else proto.op_type
        node = Node(name, site, list(proto.input), outputs)
        if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
            body = self._function(function, proto, given, scope)
            node.function = lambda _: body
            return node
        opset = scope.opsets.get(domain, 1)
        schema, rule = _schema(proto.op_type, opset, domain), RULES.get(name)
        if schema and (schema.has_function or schema.has_context_dependent_function):
            node.function = self._definition(schema, proto, given, replace(scope, site=site))
        strange = [each for each in given if rule and not rule.has_parameter(each)]
        if not domain and opset > onnx.defs.onnx_opset_version():
            reason = f"opset {opset} needs a newer release of the package onnx"
        elif rule and schema and schema.since_version > NEWEST_OPSET:
            reason = "" if node.function else f"as of opset {schema.since_version}"
            rule = None
        elif rule and (strange or not rule.takes(node.inputs)):
            reason = "" if node.function else f"with {list_some(strange) or count(len(node.inputs), 'input')}"
            rule = None
        else:
            reason = ""
        if reason or not (rule or node.function):
            self._unsupported[name, reason].append(site.function)
        node.rule, node.version = rule, schema.since_version if schema else opset
        node.attributes = {key: self._value(each, scope) for key, each in given.items() if rule}
        node.type_source = _type_source(schema) if schema else None
        node.reads += [name for each in given.values() if each.HasField("g") for name in _outer_names(each.g)]
        return node

    def _function(
        self, proto: FunctionProto, call: NodeProto, given: Mapping[str, AttributeProto], scope: _Scope
    ) -> Graph:
        wanted = [name if asked else "" for name, asked in zip(proto.output, call.output, strict=False)]
        attributes = {**{each.name: each for each in proto.attribute_proto}, **given}
        inner = replace(scope, opsets={**scope.opsets, **_opsets(proto)}, attributes=attributes)
        return self._body(list(proto.input), {}, proto.node, wanted, inner)

    def _definition(
        self, schema: Any, proto: NodeProto, given: Mapping[str, AttributeProto], scope: _Scope
    ) -> Callable[[Sequence[Value]], Graph]:
        """The function that ONNX defines the operator by. It may depend on the types of the operands."""
        defaults = {key: each.default_value for key, each in schema.attributes.items()}
        attributes = {key: each for key, each in defaults.items() if each.type} | dict(given)
        call = NodeProto(op_type=proto.op_type, input=proto.input, output=proto.output, domain=proto.domain)
        for key, each in given.items():
            call.attribute.append(each)
            call.attribute[-1].name = key
        opset = scope.opsets.get(_domain(proto), 1)

        @cache
        def for_types(*types: bytes) -> Graph:
            versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
            version = max((each for each in versions if each <= opset), default=min(versions))
            if schema.has_context_dependent_function:
                text = schema.get_context_dependent_function_with_opset_version(
                    version, call.SerializeToString(), list(types)
                )
            else:
                text = schema.get_function_with_opset_version(version)
            if not text:
                raise XpucError(f"ONNX does not define {proto.op_type} for these operands and attributes")
            self._count = 0
            graph = self._function(FunctionProto.FromString(text), call, attributes, scope)
            self._refuse_unsupported()
            return graph

        return lambda operands: for_types(*(_type_proto(each).SerializeToString() for each in operands))

    def _value(self, attribute: AttributeProto, scope: _Scope) -> Any:
        match value := onnx.helper.get_attribute_value(attribute):
            case GraphProto():
                return self._graph(value, scope)
            case TensorProto():
                array = read_tensor(value, self._path)
                return typed(Known(array, to_torch(array).dtype), value.data_type)
            case bytes():
                return value.decode()
            case [bytes(), *_]:
                return [each.decode() for each in value]
        return value


def _domain(proto: Any) -> str:
    return "" if proto.domain == "ai.onnx" else str(proto.domain)


def _opsets(proto: ModelProto | FunctionProto) -> dict[str, int]:
    return {_domain(each): each.version for each in proto.opset_import}


@cache
def _schema(operator: str, opset: int, domain: str) -> Any:
    return onnx.defs.get_schema(operator, opset, domain) if onnx.defs.has(operator, opset, domain) else None


@cache
def _type_source(schema: OpSchema) -> int | None:
    """The operand whose type the results have."""
    types = [each.type_str for each in schema.inputs]
    return types.index(schema.outputs[0].type_str) if schema.outputs[0].type_str in types else None


def _attributes_of(proto: NodeProto, scope: _Scope) -> Iterator[tuple[str, AttributeProto]]:
    for each in proto.attribute:
        if not each.ref_attr_name:
            yield each.name, each
        elif each.ref_attr_name in scope.attributes:
            yield each.name, scope.attributes[each.ref_attr_name]


def _constant(attribute: AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type in (attribute.TENSOR, attribute.SPARSE_TENSOR):
        return value
    if attribute.type in (attribute.STRING, attribute.STRINGS):
        return TensorProto(data_type=TensorProto.STRING)
    is_float = attribute.type in (attribute.FLOAT, attribute.FLOATS)
    return onnx.numpy_helper.from_array(np.array(value, np.float32 if is_float else np.int64))


def _type_proto(value: Value) -> TypeProto:
    if isinstance(value, list):
        return onnx.helper.make_sequence_type_proto(_type_proto(value[0] if value else None))
    if value is None:
        return TypeProto()
    shape = [each if isinstance(each, int) else None for each in value.shape]
    return onnx.helper.make_tensor_type_proto(type_of(value), shape)


def _outer_names(graph: GraphProto) -> list[str]:
    """What it reads from the graphs around it."""
    own = {each.name for each in (*graph.input, *graph.initializer)}
    own |= {name for node in graph.node for name in node.output}
    inner = (_outer_names(each.g) for node in graph.node for each in node.attribute if each.HasField("g"))
    read = itertools.chain(*(node.input for node in graph.node), *inner, (each.name for each in graph.output))
    return [name for name in dict.fromkeys(read) if name and name not in own]


def _in_order(nodes: Sequence[Node], given: set[str]) -> list[Node]:
    """Each after those that it reads. ONNX asks that of a file, and not all tools keep to it."""
    coming = {name for node in nodes for name in node.outputs if name} - given
    ordered: list[Node] = []
    waiting: dict[str, list[Node]] = defaultdict(list)
    pending = list(reversed(nodes))
    while pending:
        node = pending.pop()
        if lacking := next((name for name in node.reads if name in coming), None):
            waiting[lacking].append(node)
            continue
        ordered.append(node)
        coming.difference_update(node.outputs)
        pending += (each for name in node.outputs for each in waiting.pop(name, ()))
    if waiting:
        raise XpucError(
            f"the graph has a cycle through {list_some(map(repr, waiting), 3)}", "export it again"
        )
    return ordered
