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
from torch.fx.experimental.symbolic_shapes import ShapeEnv, sym_eq
from torch.types import py_sym_types
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend.capture.shortcuts import taking_shortcuts
from xpuc.compiler.frontend.complex_numbers import make_real, with_complex_rules
from xpuc.compiler.frontend.decompositions.rules import spell_out_axes
from xpuc.compiler.frontend.graphs import calls_in
from xpuc.compiler.frontend.primitives import random_bits
from xpuc.compiler.frontend.sizes.assumptions import Assumptions, recording_operators
from xpuc.compiler.frontend.sizes.plain_numbers import floats_in_order
from xpuc.compiler.frontend.tracing.aliases import (
    ViewGathers,
)
from xpuc.compiler.frontend.tracing.gathered_weights import read_experts_in_place
from xpuc.compiler.frontend.tracing.host import DataSymbol, Host, host
from xpuc.compiler.frontend.tracing.replay import UNKNOWN, Replay
from xpuc.compiler.frontend.tracing.templates import HOST, Templates, realized
from xpuc.format.weights import RANDOM_STATE
from xpuc.ir.origin import Origin, Refusal
from xpuc.support.errors import XpucError

aten = torch.ops.aten

_WEIGHT_KINDS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_MUTATION_KINDS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION, OutputKind.USER_INPUT_MUTATION)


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
    outputs = realized(Replay(program.graph_module, result, calls, gathers, templates).run(*arguments))
    result.refusals += gathers.refusals()

    # A program that was made functional before returns what it would have written.
    pairs = list(zip(program.graph_signature.output_specs, outputs, strict=True))
    for spec, output in pairs:
        if spec.kind in _MUTATION_KINDS and spec.target and output is not UNKNOWN:
            (inputs if spec.kind == OutputKind.USER_INPUT_MUTATION else weights)[spec.target].copy_(output)
    return [output for spec, output in pairs if spec.kind == OutputKind.USER_OUTPUT]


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
