"""Running an exported graph's calls one by one while they are traced, each through its rule."""

import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend.capture.sources import origin_of_node
from xpuc.compiler.frontend.complex_numbers import NOT_FOR_COMPLEX, involves_complex
from xpuc.compiler.frontend.decompositions import Unsupported, composite_rule_of
from xpuc.compiler.frontend.decompositions.strides import BY_LAYOUT
from xpuc.compiler.frontend.graphs import tensors_in
from xpuc.compiler.frontend.sizes.assumptions import Assumptions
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
from xpuc.compiler.frontend.tracing.host import host, require
from xpuc.compiler.frontend.tracing.masked_writes import WRITES, uncounted_nodes, write_everywhere
from xpuc.compiler.frontend.tracing.templates import Templates, realized
from xpuc.ir.origin import Origin, Refusal

if TYPE_CHECKING:
    from xpuc.compiler.frontend.tracing.trace import Trace

aten = torch.ops.aten
higher_order = torch.ops.higher_order

_ANNOTATIONS = (
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
)
_RESOLVING = {aten.resolve_conj.default: torch.Tensor.is_conj, aten.resolve_neg.default: torch.Tensor.is_neg}
"""They copy a tensor that has this flag. The rules conjugate at once, so only export's examples have it."""
_EXPORTS_ASSERT = "Runtime assertion failed"
UNKNOWN = object()
"""Stands for a value that a refused call gives, or that follows from one, if its size depends on the data."""


class _AlreadyRefused(Exception):
    """A body has no result, since a call in it was refused."""


class Replay(fx.Interpreter):
    """Goes on past a call that it has to refuse, so that one error can list them all."""

    def __init__(
        self,
        module: fx.GraphModule,
        result: "Trace",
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
            if _unbacked(node) and (x := self.env[node.all_input_nodes[0]]) is not UNKNOWN:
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
            return args[0] if args[0] is UNKNOWN else realized(args[0]).clone()
        if node.target is aten.select.int and args[0] is not UNKNOWN and torch.is_tensor(realized(args[2])):
            return self.gathers.gather(realized(args[0]), args[1], realized(args[2]), origin)
        if any(leaf is UNKNOWN for leaf in pytree.tree_leaves((args, kwargs))):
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
            reason = f"PyTorch cannot decompose it: {type(error).__name__}"
            return self._refuse(node, origin, NOT_FOR_COMPLEX if involves_complex(args) else reason)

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
            if any(leaf is UNKNOWN for leaf in pytree.tree_leaves(results)):
                raise _AlreadyRefused
            return results

        return run

    def _inline(self, node: fx.Node, args: tuple[Any, ...]) -> Any:
        """The body of a `with torch.no_grad()` or a `with torch.autocast(...)`."""
        if node.target is higher_order.wrap_with_set_grad_enabled:
            return self._nested(args[1]).run(*args[2:])
        with torch.autocast(*args[:4]):
            return self._nested(args[4]).run(*args[5:])

    def _nested(self, body: fx.GraphModule) -> "Replay":
        replay = Replay(body, self.result, self.calls, self.gathers, self.templates)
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
        return UNKNOWN

    def zeros(example: torch.Tensor) -> torch.Tensor:
        return torch.zeros(example.shape, dtype=example.dtype)

    return pytree.tree_map_only(torch.Tensor, zeros, node.meta.get("val"))
