"""One run over an exported graph that removes mutation, applies the decompositions and records origins.

`ExportedProgram.run_decompositions` does the first two, but it rebuilds the module and its signature on the
way, stops at the first operator that fails, and does not tell which call each new node came from.
"""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.export import ExportedProgram
from torch.export._trace import _ignore_backend_decomps
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols, sym_eq
from torch.types import py_sym_types
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend.capture.shortcuts import taking_shortcuts
from xpuc.compiler.frontend.capture.sources import origin_of_node
from xpuc.compiler.frontend.complex_numbers import involves_complex, make_real, with_complex_rules
from xpuc.compiler.frontend.decompositions import Unsupported, composite_rule_of
from xpuc.compiler.frontend.decompositions.rules import spell_out_axes
from xpuc.compiler.frontend.decompositions.strides import BY_LAYOUT
from xpuc.compiler.frontend.graphs import calls_in, tensors_in
from xpuc.compiler.frontend.primitives import random_bits
from xpuc.compiler.frontend.sizes.assumptions import Assumptions, recording_operators
from xpuc.compiler.frontend.sizes.plain_numbers import floats_in_order
from xpuc.compiler.frontend.sizes.squeezes import SQUEEZES, rank_matters
from xpuc.compiler.frontend.tracing.aliases import (
    COPYING_IF_NEEDED,
    ViewGathers,
    conditions_for_copy,
    is_index,
    ready_for_writes,
    views_of,
    written_nodes,
)
from xpuc.compiler.frontend.tracing.control_flow import HIGHER_ORDER
from xpuc.compiler.frontend.tracing.factorizations import is_check, with_context
from xpuc.compiler.frontend.tracing.gathered_weights import read_experts_in_place
from xpuc.compiler.frontend.tracing.host import DataSymbol, Host, host, require
from xpuc.compiler.frontend.tracing.masked_writes import WRITES, uncounted_nodes, write_everywhere
from xpuc.compiler.frontend.tracing.templates import HOST, Templates, realized
from xpuc.format.weights import RANDOM_STATE
from xpuc.ir.origin import Origin, Refusal
from xpuc.support.errors import XpucError

aten = torch.ops.aten
higher_order = torch.ops.higher_order

_WEIGHT_KINDS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_MUTATION_KINDS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION, OutputKind.USER_INPUT_MUTATION)
_ANNOTATIONS = (
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
)
_RESOLVING = {aten.resolve_conj.default: torch.Tensor.is_conj, aten.resolve_neg.default: torch.Tensor.is_neg}
"""They copy a tensor that has this flag. The rules conjugate at once, so only export's examples have it."""
_EXPORTS_ASSERT = "Runtime assertion failed"
_UNKNOWN = object()
"""Stands for a value that a refused call gives, or that follows from one, if its size depends on the data."""


@dataclass
class Trace:
    """A functional graph whose nodes have an `origin` in their metadata.

    It takes the input tensors, then `weights`. It returns the tensors among `results`, then the new values
    of `mutated_inputs`, then those of `states`.
    """

    graph: fx.Graph = field(default_factory=fx.Graph)
    weights: list[str] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)
    """The leaves of the model's result: fake tensors, symbolic integers and constants."""
    mutated_inputs: list[int] = field(default_factory=list)
    states: list[str] = field(default_factory=list)
    conditions: list[sympy.Basic] = field(default_factory=list)
    """What the program asserts about its symbols, and what the decompositions assumed."""
    assumptions: Assumptions = field(default_factory=Assumptions)
    """What the operators relied on, which export takes for granted where it follows from sizes above 1."""
    refusals: list[Refusal] = field(default_factory=list)
    data_symbols: list[DataSymbol] = field(default_factory=list)


def user_inputs(program: ExportedProgram) -> dict[str, Any]:
    """The example value of each leaf of the arguments, by the name of its placeholder."""
    pairs = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
    return {
        node.name: getattr(spec.arg, "value", node.meta.get("val"))
        for spec, node in pairs
        if spec.kind == InputKind.USER_INPUT
    }


def parameter_specs(program: ExportedProgram) -> dict[str, pytree.TreeSpec]:
    """How the leaves of the arguments nest, for each parameter of the model."""
    positional, named = program.call_spec.in_spec.children()
    call = program.module_call_graph[0].signature
    names = list(call.forward_arg_names or ()) if call else []
    names = [name for name in names if name not in named.context][: positional.num_children]
    names += [f"arg{index}" for index in range(len(names), positional.num_children)]
    return dict(zip([*names, *named.context], [*positional.children(), *named.children()], strict=True))


def trace(
    program: ExportedProgram, owners: Mapping[str, str], table: Mapping[Any, Callable[..., Any]]
) -> Trace:
    templates = Templates(copies_views=True)
    result = _trace(program, owners, table, templates)
    return (
        _trace(program, owners, table, Templates(copies_views=False)) if templates.lost_a_write() else result
    )


def _trace(
    program: ExportedProgram,
    owners: Mapping[str, str],
    table: Mapping[Any, Callable[..., Any]],
    templates: Templates,
) -> Trace:
    result = Trace()
    inputs = {name: value for name, value in user_inputs(program).items() if isinstance(value, torch.Tensor)}
    weights = _used_weights(program, owners)
    result.weights = list(weights)
    examples = [*inputs.values(), *weights.values()]

    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        host().start()
        with FunctionalTensorMode():
            wrapped = [FunctionalTensor.to_functional(tensor) for tensor in tensors]
            by_input = dict(zip(inputs, wrapped, strict=False))
            by_weight = dict(zip(weights, wrapped[len(inputs) :], strict=True))
            by_name = {name: by_weight.get(owner) for name, owner in owners.items()}
            leaves = _replay(program, by_input, by_name, result, templates)
            result.results = pytree.tree_map_only(FunctionalTensor, FunctionalTensor.from_functional, leaves)
            finals = [tensor.from_functional() for tensor in wrapped]

        changed = [index for index, final in enumerate(finals) if final is not tensors[index]]
        for index in changed:
            if not sym_eq(finals[index].shape, tensors[index].shape):
                name = [*inputs, *weights][index]
                raise XpucError(f"the model changes the shape of {name} in place", "use an out-of-place view")
        result.mutated_inputs = [index for index in changed if index < len(inputs)]
        result.states = [result.weights[index - len(inputs)] for index in changed if index >= len(inputs)]
        return [leaf for leaf in result.results if isinstance(leaf, torch.Tensor)] + [
            finals[i] for i in changed
        ]

    values = [node.meta.get("val") for node in program.graph.nodes]
    fake_mode = detect_fake_mode(list(inputs.values()) or values) or FakeTensorMode(shape_env=ShapeEnv())
    own = Host(fake_mode.shape_env or ShapeEnv())
    with (
        fake_mode,
        own.serving(),
        torch.no_grad(),
        enable_python_dispatcher(),
        _ignore_backend_decomps(),
        floats_in_order(),
        taking_shortcuts(),
        recording_operators(result.assumptions),
    ):
        if fake_mode.shape_env:
            # An operator whose result is cached would not ask its questions.
            fake_mode.shape_env.fake_tensor_cache.clear()
        result.graph = make_fx(run, with_complex_rules(table))(*map(_fresh_like, examples)).graph
        read_experts_in_place(result.graph, len(inputs), table)
    if shape_env := fake_mode.shape_env:
        # A decomposition that finds two sizes unequal takes its general path, which serves equal ones too.
        guards = [guard.expr for guard in shape_env.guards if not isinstance(guard.expr, sympy.Ne)]
        assumed = [*result.conditions, *guards]
        result.conditions = [shape_env.replace(condition) for condition in assumed]
        result.assumptions.settle(shape_env)
    result.data_symbols = own.settled()
    _prune(result, len(inputs))
    if _add_random_state(result.graph):
        result.weights.append(RANDOM_STATE.name)
        result.states.append(RANDOM_STATE.name)
    for node in result.graph.nodes:
        spell_out_axes(node)
    return result


def _fresh_like(example: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device=example.device)


def _used_weights(program: ExportedProgram, owners: Mapping[str, str]) -> dict[str, torch.Tensor]:
    written = {spec.target for spec in program.graph_signature.output_specs if spec.kind in _MUTATION_KINDS}
    tensors: dict[str, Any] = {**program.state_dict, **program.constants}
    weights = {}
    for spec, node in zip(program.graph_signature.input_specs, program.graph.nodes, strict=False):
        if spec.kind in _WEIGHT_KINDS and spec.target and (node.users or spec.target in written):
            weights[owners[spec.target]] = tensors[spec.target]
    return weights


def _replay(
    program: ExportedProgram,
    inputs: Mapping[str, Any],
    weights: Mapping[str, Any],
    result: Trace,
    templates: Templates,
) -> list[Any]:
    """Run the program on these tensors, and return the leaves of its result."""
    leaves = user_inputs(program) | dict(inputs)
    for name, leaf in leaves.items():
        if isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool):
            raise XpucError(
                f"the argument {name} is a number that was exported as dynamic",
                "pass it as a tensor, take it from a tensor's shape, or leave it out of dynamic_shapes",
            )
    specs = program.graph_signature.input_specs
    arguments = [weights.get(spec.target) if spec.target else leaves.get(spec.arg.name) for spec in specs]
    gathers = ViewGathers()
    calls = {node: number for number, node in enumerate(dict.fromkeys(calls_in(program.graph_module)), 1)}
    outputs = realized(_Replay(program.graph_module, result, calls, gathers, templates).run(*arguments))
    result.refusals += gathers.refusals()

    # A program that was made functional before returns what it would have written.
    pairs = list(zip(program.graph_signature.output_specs, outputs, strict=True))
    for spec, output in pairs:
        if spec.kind in _MUTATION_KINDS and spec.target and output is not _UNKNOWN:
            (inputs if spec.kind == OutputKind.USER_INPUT_MUTATION else weights)[spec.target].copy_(output)
    return [output for spec, output in pairs if spec.kind == OutputKind.USER_OUTPUT]


class _AlreadyRefused(Exception):
    """A body has no result, since a call in it was refused."""


class _Replay(fx.Interpreter):
    """Goes on past a call that it has to refuse, so that one error can list them all."""

    def __init__(
        self,
        module: fx.GraphModule,
        result: Trace,
        calls: Mapping[fx.Node, int],
        gathers: ViewGathers,
        templates: Templates,
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.result = result
        self.calls = calls
        self.gathers = gathers
        self.templates = templates
        self.is_conditional = False
        self.uncounted = uncounted_nodes(module.graph)
        self.written = written_nodes(module.graph)
        self.written_views = views_of(module.graph, self.written)

    def run_node(self, n: fx.Node) -> Any:
        if n.op != "call_function":
            return super().run_node(n)
        origin = origin_of_node(n, self.calls[n])
        host().origin = origin
        self._note_assumptions(n, origin)
        last = host().graph._root.prev
        value = self._call(n, origin)
        while (last := last.next).op != "root":
            last.meta.setdefault("origin", origin)
        return value

    def _note_assumptions(self, node: fx.Node, origin: Origin) -> None:
        """What the call does for an extent of 1 and not for the example."""
        assumptions = self.result.assumptions
        assumptions.origin = origin
        if node.target in SQUEEZES and rank_matters(node):
            assumptions.add_squeeze(node.all_input_nodes[0].meta["val"], *node.args[1:], **node.kwargs)
            if _unbacked(node) and (x := self.env[node.all_input_nodes[0]]) is not _UNKNOWN:
                squeezed = Assumptions(origin=origin)
                squeezed.add_squeeze(realized(x), *node.args[1:], **node.kwargs)
                for condition in filter(free_unbacked_symbols, squeezed.squeezes):
                    host().require(condition, squeezed.squeezes[condition])
        if node.target in COPYING_IF_NEEDED and self.written and not _unbacked(node):
            reason = f"{origin.operator}{assumptions.place()} would give a view, and share later writes"
            assumptions.requirements |= dict.fromkeys(conditions_for_copy(node), reason)

    def _call(self, node: fx.Node, origin: Origin) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if node.target in (higher_order.wrap_with_set_grad_enabled, higher_order.wrap_with_autocast):
            return self._inline(node, args)
        if is_index(node):
            # The copy keeps the value that the tensor has now.
            return args[0] if args[0] is _UNKNOWN else realized(args[0]).clone()
        if node.target is aten.select.int and args[0] is not _UNKNOWN and torch.is_tensor(realized(args[2])):
            return self.gathers.gather(realized(args[0]), args[1], realized(args[2]), origin)
        if any(leaf is _UNKNOWN for leaf in pytree.tree_leaves((args, kwargs))):
            return _stand_in(node)
        if is_check(node):
            return None, None
        args, kwargs = with_context(node, args, kwargs)
        if isinstance(node.target, torch._ops.HigherOrderOperator) and node.target not in HIGHER_ORDER:
            return self._refuse(node, origin, "it runs a graph of its own")
        if node.target in _RESOLVING and _RESOLVING[node.target](node.all_input_nodes[0].meta["val"]):
            return realized(args[0]).clone()
        if node.target in _ANNOTATIONS:
            return None
        if node.target is aten._assert_scalar.default:
            return None if node in self.uncounted else self._assert(*args)
        try:
            if node.target in HIGHER_ORDER:
                return HIGHER_ORDER[node.target](
                    *pytree.tree_map_only(fx.GraphModule, self._body, realized(args))
                )
            if node in self.uncounted and node.target is aten.index.Tensor:
                return realized(args[0]).clone()
            if node in self.uncounted and node.target in WRITES:
                return write_everywhere(node.target, *realized(args), **kwargs)
            if node.target in BY_LAYOUT:
                return self.gathers.address(node, origin, *realized(args), **realized(kwargs))
            if node.target is operator.getitem and isinstance(args[0], list | tuple):
                return args[0][args[1]]
            value = self.templates.call(_apply, node.target, args, kwargs, node in self.written_views)
            if _unbacked(node) and not _has_known_size(realized(value)):
                raise Unsupported("the result's size depends on the data")
            return ready_for_writes(node, realized(value)) if node in self.written else value
        except _AlreadyRefused:
            return _stand_in(node)
        except Unsupported as error:
            return self._refuse(node, origin, str(error))
        except Exception as error:
            return self._refuse(node, origin, f"PyTorch cannot decompose it: {type(error).__name__}")

    def _assert(self, condition: Any, message: str) -> None:
        if isinstance(condition, torch.SymBool) and not (
            self.is_conditional or free_unbacked_symbols(condition)
        ):
            self.result.conditions.append(condition.node.expr)
        else:
            require(condition, "" if message.startswith(_EXPORTS_ASSERT) else message)

    def _body(self, module: fx.GraphModule) -> Callable[..., Any]:
        """Of a branch or a loop, which may be traced more than once."""

        def run(*operands: Any) -> Any:
            origin, replay = host().origin, self._nested(module)
            replay.is_conditional = True
            results = replay.run(*operands)
            host().origin = self.result.assumptions.origin = origin
            if any(leaf is _UNKNOWN for leaf in pytree.tree_leaves(results)):
                raise _AlreadyRefused
            return results

        return run

    def _inline(self, node: fx.Node, args: tuple[Any, ...]) -> Any:
        """The body of a `with torch.no_grad()` or a `with torch.autocast(...)`."""
        if node.target is higher_order.wrap_with_set_grad_enabled:
            return self._nested(args[1]).run(*args[2:])
        with torch.autocast(*args[:4]):
            return self._nested(args[4]).run(*args[5:])

    def _nested(self, body: fx.GraphModule) -> "_Replay":
        replay = _Replay(body, self.result, self.calls, self.gathers, self.templates)
        replay.is_conditional = self.is_conditional
        return replay

    def _refuse(self, node: fx.Node, origin: Origin, reason: str) -> Any:
        self.result.refusals.append(Refusal(origin, reason))
        return _stand_in(node)


def _apply(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Autocast chooses dtypes by operator, so it has to see the operator that the user called.
    is_plain = not torch.is_autocast_enabled("cpu")
    rule = composite_rule_of(target)
    if rule and is_plain and (_takes_complex(target) or not involves_complex(args)):
        value = rule(*args, **kwargs)
        if value is not NotImplemented:
            return value
    return target(*args, **kwargs)


def _takes_complex(target: Any) -> bool:
    """Whether the operator's composite rule takes complex operands."""
    return bool(target.is_view) or target is aten.istft.default or target.namespace == "prims"


def _unbacked(node: fx.Node) -> set[sympy.Symbol]:
    kinds = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
    values = [leaf for leaf in pytree.tree_leaves(node.meta.get("val")) if isinstance(leaf, kinds)]
    return set(free_unbacked_symbols(values))


def _has_known_size(value: Any) -> bool:
    """An operator without a rule may make up a symbol for it."""
    extents = [n for each in tensors_in(value) for n in each.shape if isinstance(n, torch.SymInt)]
    return host().symbols.keys() >= free_unbacked_symbols(extents)


def _stand_in(node: fx.Node) -> Any:
    if _unbacked(node):
        return _UNKNOWN

    def zeros(example: torch.Tensor) -> torch.Tensor:
        return torch.zeros(example.shape, dtype=example.dtype)

    return pytree.tree_map_only(torch.Tensor, zeros, node.meta.get("val"))


def _prune(result: Trace, input_count: int) -> None:
    """Drop what no result needs, and refuse what must not reach torch-mlir."""
    graph = result.graph
    for node in graph.nodes:
        # What follows the last call is the writing back of mutations.
        origin = node.meta.setdefault("origin", Origin("aten.copy_"))
        if _writes_through_view(node):
            result.refusals.append(Refusal(origin))
        # The importer builds a number from its expression, whatever the node computes it from.
        if isinstance(node.meta.get("val"), py_sym_types):
            node.target, node.args, node.kwargs = operator.pos, (0,), {}
    result.refusals += make_real(graph)
    if not result.refusals:
        graph.eliminate_dead_code(
            lambda node: node.op in ("placeholder", "output") or bool(node.meta.get(HOST))
        )
    placeholders = list(graph.find_nodes(op="placeholder"))[input_count:]
    for name, node in zip(list(result.weights), placeholders, strict=True):
        if not node.users and name not in result.states:
            graph.erase_node(node)
            result.weights.remove(name)

    for node in graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            result.refusals.append(Refusal(node.meta["origin"], "xpuc cannot draw from its distribution"))


def _writes_through_view(node: fx.Node) -> bool:
    """A few of PyTorch's decompositions do, after mutation has been removed, and the write would be lost."""
    if not isinstance(node.target, torch._ops.OpOverload) or not node.target._schema.is_mutable:
        return False
    return any(getattr(operand.target, "is_view", False) for operand in node.all_input_nodes[:1])


# Gives a traced graph's random draws the generator's state, which each call then advances.


def _add_random_state(graph: fx.Graph) -> bool:
    """If the graph draws at all, the state becomes its last argument, and the next state its last result."""
    draws = list(graph.find_nodes(op="call_function", target=random_bits))
    if not draws:
        return False
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        state = graph.placeholder("random_state")
    for number, draw in enumerate(draws):
        draw.args = (draw.args[0], state, number)

    output = graph.output_node()
    with graph.inserting_before(output):
        zero_and_one = graph.call_function(aten.arange.default, (2,))
        advanced = graph.call_function(aten.add.Tensor, (state, zero_and_one))
    output.args = ([*output.args[0], advanced],)  # type: ignore[misc]

    fake_mode = detect_fake_mode([draws[0].meta["val"]])
    assert fake_mode is not None
    with fake_mode:
        example = torch.empty(RANDOM_STATE.shape, dtype=torch.int64)
    for node in (state, zero_and_one, advanced):
        node.meta.update(val=example, origin=draws[0].meta["origin"])
    return True
