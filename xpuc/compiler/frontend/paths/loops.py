"""A loop whose count only a call will know, for an interpreter that has the loop's body at hand.

The body is exported by itself, with its own paths, so that nothing it finds out is assumed outside it.
Exports do not nest, so the one that meets the loop is given up, and starts again once the body is known.
It also starts again if it turns out that the loop cannot carry its tensors by value.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import (
    disable_proxy_modes_tracing,
    get_proxy_mode,
    get_proxy_slot,
    track_tensor_tree,
)
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.types import py_sym_types
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend.capture.export import Source, exported_program
from xpuc.compiler.frontend.capture.sources import origin_of_node
from xpuc.compiler.frontend.paths.aliasing import Aliasing, Effects, Flow, in_order
from xpuc.compiler.frontend.paths.markers import COLLECTED, LOOP, OPERANDS
from xpuc.compiler.frontend.tracing.aliases import written_nodes
from xpuc.support.errors import XpucError

Step: TypeAlias = Callable[[list[Any], list[Any]], list[Any]]
"""From the carried values and the others to the new carried values. All are tensors or numbers."""

_LOST_WRITE = (
    "a tensor is written in place while it may share memory with a variable of a loop whose count varies, "
    "or with an item of a list that such a loop fills; assign or append a clone(), or write out of place"
)


@dataclass(frozen=True)
class _Form:
    """What a body may take for granted about an operand."""

    kind: Any
    """A dtype, or the type of a number."""
    sizes: tuple[int | str | None, ...]
    """A tensor's extents, or the number. Equal names stand for equal values, and None for any."""

    @staticmethod
    def of(value: Any, is_carried: bool) -> "_Form":
        if isinstance(value, Tensor):
            return _Form(
                value.dtype, tuple(n if isinstance(n, int) else str(n.node.expr) for n in value.shape)
            )
        if not isinstance(value, py_sym_types):
            return _Form(type(value), (None if is_carried else value,))
        is_size = isinstance(value, torch.SymInt) and not is_carried and statically_known_true(value >= 0)
        return _Form(value.node.pytype, (str(value.node.expr) if is_size else None,))

    def example(self, named: dict[str, Any]) -> Any:
        shape_env = torch._guards.detect_fake_mode().shape_env  # type: ignore[union-attr]
        assert shape_env is not None

        def extent(size: int | str | None) -> Any:
            if not isinstance(size, str | None) or size in named:
                return named.get(size, size)  # type: ignore[arg-type]
            shape_env._constrain_range_for_size((new := shape_env.create_unbacked_symint()).node.expr)
            return named.setdefault(size, new) if size else new

        if isinstance(self.kind, torch.dtype):
            return torch.empty(list(map(extent, self.sizes)), dtype=self.kind)
        if self.sizes[0] is not None:
            return extent(self.sizes[0])
        return getattr(shape_env, f"create_unbacked_sym{self.kind.__name__}")()

    def holding(self, old: Any, new: Any) -> "_Form":
        """Widened for what an iteration makes of the operand."""
        other = _Form.of(new, is_carried=True)
        if (self.kind, len(self.sizes)) != (other.kind, len(other.sizes)):
            raise NotImplementedError("a variable changes its dtype or its rank in a loop whose count varies")
        if not isinstance(old, Tensor):
            return self
        sizes = zip(self.sizes, old.shape, new.shape, strict=True)
        return replace(
            self, sizes=tuple(size if statically_known_true(a == b) else None for size, a, b in sizes)
        )


@dataclass(frozen=True)
class Body:
    graph: fx.GraphModule
    """Takes the values that it changes, all the others, and `constants`. Gives the first of these anew."""
    forms: Sequence[_Form]
    constants: Sequence[Tensor]
    effects: Effects
    is_peeled: bool = False
    """Whether the first iteration must stay outside the loop."""


@dataclass(frozen=True)
class Loop:
    key: Hashable
    body: Body
    has_first_iteration: bool


bodies: ContextVar[dict[Hashable, Body | Exception]] = ContextVar("bodies")
"""Those that have been exported for the model that is being exported, or why that failed."""


class BodyNeeded(Exception):
    def __init__(self, key: Hashable, step: Step, forms: Sequence[_Form], count: int) -> None:
        self.key, self._step, self._forms, self._count = key, step, forms, count

    def export(self, export_paths: Callable[..., ExportedProgram]) -> Body:
        """Again and again, until it has been exported for all sizes that it gives itself."""
        forms, changing = list(self._forms), {0, 1}
        while True:
            iteration = _Iteration(self._step, forms, self._count, changing)
            program = export_paths(iteration.module, iteration.export)
            if (iteration.forms, iteration.changing) == (forms, changing):
                return _as_body(program, forms, sorted(changing), iteration.flows)
            forms, changing = iteration.forms, iteration.changing


class _Iteration:
    """Gathers what the body's paths do. It is no module, since export would put a module's variables back."""

    def __init__(self, step: Step, forms: list[_Form], count: int, changing: set[int]) -> None:
        self.forms, self.changing, self.flows = list(forms), set(changing), set[Flow]()

        def forward() -> list[Any]:
            with disable_proxy_modes_tracing():
                named: dict[str, Any] = {}
                operands = [form.example(named) for form in forms]
            _add_node(operands, (), {OPERANDS: True})
            results = step(operands[:count], operands[count:])
            for place, (old, new) in enumerate(zip(operands, results, strict=False)):
                self.forms[place] = self.forms[place].holding(old, new)
                if new is not old:
                    self.changing.add(place)
            return results

        self.module = nn.Module()
        self.module.forward = forward

    def export(self) -> ExportedProgram:
        program = exported_program(Source(self.module, ()))
        self.flows.add(Aliasing(program.graph).flow())
        return program


def _add_node(examples: list[Any], operands: Sequence[Any], notes: dict[str, Any]) -> None:
    """One that gives these values. Its target only has to pass export's verifier."""
    mode = get_proxy_mode()
    assert mode is not None
    tracer: Any = mode.tracer
    arguments = pytree.tree_map(tracer.unwrap_proxy, tuple(operands))
    proxy = tracer.create_proxy("call_function", torch.ops.higher_order.while_loop, arguments, {})
    proxy.node.meta.update(notes)
    track_tensor_tree(examples, proxy, constant=None, tracer=tracer)


def _as_body(program: ExportedProgram, forms: list[_Form], changing: list[int], flows: set[Flow]) -> Body:
    module, graph = program.graph_module, program.graph
    source = next(node for node in graph.nodes if OPERANDS in node.meta)
    order = in_order(changing, len(forms))
    with graph.inserting_before(next(iter(graph.nodes))):
        inputs = {place: graph.placeholder(f"carried_{place}") for place in order}
    for place, node in inputs.items():
        node.meta["val"] = source.meta["val"][place]
    for user in list(source.users):
        assert user.target is operator.getitem
        user.replace_all_uses_with(inputs[user.args[1]])
        graph.erase_node(user)
    graph.erase_node(source)
    results: Any = graph.output_node().args[0]
    graph.output_node().args = (tuple(results[place] for place in changing),)
    module.recompile()
    written = written_nodes(graph)
    constants: list[Any] = [
        program.constants[str(spec.target)] for spec in program.graph_signature.input_specs
    ]
    read = [place for place in order if inputs[place].users]
    effects = Effects(changing, read, [place for place in order if inputs[place] in written], flows)
    return Body(module, forms, constants, effects)


def trace_loop(key: Hashable, step: Step, carried: list[Any], others: list[Any], is_first: bool) -> Any:
    """The last carried values. The first two are the iteration and whether to go on.

    `others` starts with the limit. `NotImplemented` if this iteration `is_first` and must be peeled.
    """
    operands = [*carried, *others]
    forms = [_Form.of(each, place < len(carried)) for place, each in enumerate(operands)]
    if (body := bodies.get().get(key := (key, *forms))) is None:
        raise BodyNeeded(key, step, forms, len(carried))
    if isinstance(body, Exception):
        raise body
    if is_first and body.is_peeled:
        return NotImplemented
    sizes = (n for x in operands for n in (x.shape if isinstance(x, Tensor) else [x]))
    named = {str(n.node.expr): n for n in sizes if isinstance(n, torch.SymInt)}
    with disable_proxy_modes_tracing():
        results = {place: body.forms[place].example(named) for place in body.effects.changing}
    unchanged = [each for place, each in enumerate(operands) if place not in results]
    arguments = [operands[place] for place in results], [*unchanged, *body.constants]
    _add_node(list(results.values()), (others[0], *arguments), {LOOP: Loop(key, body, is_first)})
    torch.autograd.graph.increment_version([operands[place] for place in body.effects.written])
    return [results.get(place, each) for place, each in enumerate(carried)]


def as_collected(stacked: Tensor) -> Tensor:
    """Notes that the call which gave this tensor stands for putting its operands in a list."""
    mode = get_proxy_mode()
    assert mode is not None
    get_proxy_slot(stacked, mode.tracer).proxy.node.meta[COLLECTED] = True
    return stacked


def revised_bodies(program: ExportedProgram) -> dict[Hashable, Body | Exception]:
    """What to export again with, if a loop of this path loses a write.

    Peeling settles whether the loop runs at all, and mostly leaves it tensors that nothing else holds.
    """
    if not any(LOOP in node.meta or COLLECTED in node.meta for node in program.graph.nodes):
        return {}
    for node in Aliasing(program.graph).culprits:
        if not (loop := node.meta.get(LOOP)):
            site = origin_of_node(node, 0).site
            raise XpucError(f"the list{site and ' at '}{site} cannot be compiled: {_LOST_WRITE}")
        peeled = replace(loop.body, is_peeled=True)
        return {loop.key: peeled if loop.has_first_iteration else NotImplementedError(_LOST_WRITE)}
    return {}
