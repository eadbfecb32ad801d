"""Numbers that a trace takes from tensors, and the nodes for what the host does with them.

PyTorch calls such a number an unbacked symbol. Whatever it comes to rely on about one becomes a check.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import sympy
import torch
from torch import Tensor, fx
from torch._subclasses import fake_impls
from torch.fx.experimental.proxy_tensor import set_proxy_slot, thunkify
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv, free_unbacked_symbols
from torch.utils._sympy.value_ranges import ValueRanges

from xpuc.compiler.frontend.capture.interception import replacing
from xpuc.compiler.frontend.tracing.templates import HOST, current_tracer, node_of
from xpuc.ir.host_ops import Check, HostOp, Read
from xpuc.ir.origin import Origin

if TYPE_CHECKING:
    from xpuc.compiler.frontend.sizes.symbols import Symbols

Pending: TypeAlias = "Callable[[Symbols], HostOp]"
"""A host op whose symbols have no names yet."""

_INT64 = torch.iinfo(torch.int64)
_TYPICAL = 1000

_current: ContextVar[Host] = ContextVar("host")


@dataclass
class DataSymbol:
    """A number that the host reads or works out during a call."""

    spellings: list[sympy.Symbol]
    """The first is its own. A branch or a loop has another, so that what holds there stays there."""
    origin: Origin
    lower: int = _INT64.min
    upper: int | None = None

    @property
    def is_float(self) -> bool:
        return not self.spellings[0].is_integer


@dataclass
class Host:
    """It serves the trace that is under way."""

    shape_env: ShapeEnv
    origin: Origin = field(default_factory=lambda: Origin(""))
    """Of the call that is being replayed."""
    symbols: dict[sympy.Symbol, DataSymbol] = field(default_factory=dict)
    known: dict[Hashable, Any] = field(default_factory=dict)
    """What has been read in the present scope."""
    variables: int = 0
    _message: str | None = ""
    """For the next check. With None, the condition is taken for granted."""

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        defer, evaluate = ShapeEnv.guard_or_defer_runtime_assert, ShapeEnv.evaluate_sym_node
        token = _current.set(self)
        try:
            with (
                self.shape_env.ignore_fresh_unbacked_symbols(),
                replacing(
                    ShapeEnv, "guard_or_defer_runtime_assert", lambda *a, **k: self._defer(defer, *a, **k)
                ),
                replacing(ShapeEnv, "evaluate_sym_node", lambda *a, **k: self._answer(evaluate, *a, **k)),
                replacing(torch._refs, "_reduction", partial(_reduce, torch._refs._reduction)),
                exact_slices(),
            ):
                yield
        finally:
            _current.reset(token)

    def settled(self) -> list[DataSymbol]:
        """Each with the range that tracing has found for it."""
        found = [each for symbol, each in self.symbols.items() if each.spellings[0] == symbol]
        for each in (each for each in found if not each.is_float):
            known = self.shape_env.var_to_range[each.spellings[0]]
            each.lower = int(max(known.lower, _INT64.min))
            each.upper = int(known.upper) if known.upper < _INT64.max - 1 else None
        return found

    def emit(self, op: Pending | None, *operands: fx.Node) -> fx.Node:
        """A node without an op only keeps a template from being made."""
        node: fx.Node = self.graph.call_function(_on_host, operands)
        node.meta[HOST] = op
        return node

    @property
    def graph(self) -> fx.Graph:
        return self._graph

    def start(self) -> None:
        """Shape functions run without a tracer, and their checks go into the same graph."""
        self._graph: fx.Graph = current_tracer().graph

    def new_symbol(self, bounds: ValueRanges[Any], same_as: sympy.Symbol | None = None) -> sympy.Symbol:
        create = (
            self.shape_env.create_unbacked_symint
            if bounds.is_int
            else self.shape_env.create_unbacked_symfloat
        )
        symbol: sympy.Symbol = create().node.expr
        self.shape_env.var_to_range[symbol] = bounds
        self.symbols[symbol] = self.symbols[same_as] if same_as else DataSymbol([], self.origin)
        self.symbols[symbol].spellings.append(symbol)
        return symbol

    def number(self, expression: sympy.Basic) -> Any:
        """As a number that operators can be given."""
        is_truth = not isinstance(expression, sympy.Expr)
        plain: type = bool if is_truth else int if expression.is_integer else float
        if not expression.free_symbols:
            return plain(expression)
        kind: Any = {bool: torch.SymBool, int: torch.SymInt, float: torch.SymFloat}[plain]
        hint = (
            None
            if free_unbacked_symbols(expression)
            else plain(expression.xreplace(self.shape_env.backed_var_to_val))
        )
        number, tracer = kind(SymNode(expression, self.shape_env, plain, hint)), current_tracer()
        node = self.graph.call_function(operator.pos, (0,))
        node.meta["val"] = number
        set_proxy_slot(number, tracer, thunkify(tracer, lambda: fx.Proxy(node, tracer)))
        return number

    def require(self, condition: sympy.Basic, message: str | None) -> None:
        """With no message, the condition is known to hold."""
        if (
            not free_unbacked_symbols(condition)
            or self.shape_env._maybe_evaluate_static(condition) is sympy.false
        ):
            self._check(condition, message)
            return
        self._message = message
        try:
            self.shape_env.guard_or_defer_runtime_assert(condition, "")
        finally:
            self._message = ""

    def _check(self, condition: sympy.Basic, message: str | None) -> None:
        asker, used = _phrase(self.origin), sorted(free_unbacked_symbols(condition), key=str)

        def check(symbols: Symbols) -> Check:
            sources = (
                f"; {symbols.name(each)} is from {_phrase(self.symbols[each].origin)}" for each in used
            )
            text = message or f"{asker} needs {symbols.describe(condition)}{''.join(sources)}"
            return Check(*symbols.relation(condition), text)

        # PyTorch also makes up symbols for offsets in storage, which no kernel sees.
        is_ours = self.symbols.keys() >= set(used)
        if message is not None and condition is not sympy.true and is_ours:
            self.emit(check)

    def _defer(
        self,
        defer: Callable[..., bool],
        shape_env: ShapeEnv,
        condition: sympy.Basic,
        *args: Any,
        **kwargs: Any,
    ) -> bool:
        """What follows for the inputs' sizes is forgotten, since it holds only once the check has passed."""
        before = shape_env.num_deferred_runtime_asserts
        ranges = {each: shape_env.var_to_range[each] for each in condition.free_symbols - self.symbols.keys()}
        holds = defer(shape_env, condition, *args, **kwargs)
        if shape_env.num_deferred_runtime_asserts > before and free_unbacked_symbols(condition):
            shape_env.var_to_range.update(ranges)
            self._check(condition, self._message)
        return holds

    def _answer(
        self, evaluate: Callable[..., Any], shape_env: ShapeEnv, node: SymNode, *args: Any, **kwargs: Any
    ) -> Any:
        """An operator's question gets the answer for large and unrelated sizes, which is then checked.

        What an operator does for sizes that differ also serves equal ones.
        """
        try:
            return evaluate(shape_env, node, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            if not node.is_bool():
                raise
        symbols = enumerate(sorted(free_unbacked_symbols(node.expr), key=str), _TYPICAL)
        typical = {
            each: sympy.Integer(min(value, shape_env.var_to_range[each].upper)) for value, each in symbols
        }
        is_unequal = isinstance(node.expr, sympy.Ne)
        if is_unequal or isinstance(node.expr, sympy.Eq):
            return sympy.true if is_unequal else sympy.false
        answer = node.expr.xreplace(typical | shape_env.backed_var_to_val)
        self.require(node.expr if answer else ~node.expr, "")
        return answer


def _phrase(origin: Origin) -> str:
    """Export moves its asserts away from the calls that they are for."""
    if origin.operator == "aten._assert_scalar":
        return "the model"
    return origin.operator + (origin.site and f" at {origin.site}")


def _reduce(reduction: Callable[..., Tensor], x: Tensor, *args: Any, **options: Any) -> Tensor:
    """An extremum within a rule, as in a softmax, may be of no elements. The model's own have a check."""
    is_symbolic = any(isinstance(extent, torch.SymInt) for extent in x.shape)
    return reduction(x, *args, **options | ({"has_identity": True} if is_symbolic else {}))


def _on_host(*operands: Tensor) -> None:
    """The target of the host's nodes."""


def host() -> Host:
    return _current.get()


def require(condition: torch.SymBool | bool, message: str) -> None:
    """The call fails with this message unless the condition holds."""
    host().require(sympy.sympify(condition), message)


def read(x: Tensor, lower: int | None = None, upper: int | None = None) -> Any:
    """The one element of a tensor, which is known to lie within the bounds."""
    own = host()
    if x.dtype == torch.bool:
        return own.number(sympy.Eq(read(x.int(), 0, 1).node.expr, 1))
    if x.is_floating_point():
        scalar, bounds = x if x.dtype == torch.float64 else x.float(), ValueRanges.unknown()
    else:
        scalar, bounds = x if x.dtype == torch.int32 else x.long(), ValueRanges.unknown_int()
        bounds &= ValueRanges(
            bounds.lower if lower is None else lower, bounds.upper if upper is None else upper
        )
    symbol = own.new_symbol(bounds)
    own.emit(lambda symbols: Read(symbols.name(symbol)), node_of(scalar.reshape(())))
    return own.number(symbol)


def read_once(x: Tensor, reading: Callable[[Tensor], Any]) -> Any:
    """`reading(x)`, or what it gave before. So two selections by one mask are known to be equally long."""
    own, key = host(), (node_of(x), reading)
    if key in own.known:
        own.emit(None)
    else:
        own.known[key] = reading(x)
    return own.known[key]


def depends_on_data(*sizes: Any) -> bool:
    return bool(free_unbacked_symbols([each for each in sizes if isinstance(each, torch.SymInt)]))


def from_start(index: Any, extent: Any) -> Any:
    """An index that counts from the end if it is negative."""
    return index + extent * torch.sym_min(torch.sym_max(-index, 0), 1)


def exact_slices() -> contextlib.AbstractContextManager[None]:
    """For a bound of unknown sign, PyTorch would make up a new symbol for the slice's length."""
    compute = fake_impls._compute_slice_index

    def exact(extent: Any, index: Any) -> Any:
        found = compute(extent, index)
        return torch.sym_min(torch.sym_max(from_start(index, extent), 0), extent) if found is None else found

    return replacing(fake_impls, "_compute_slice_index", exact)
