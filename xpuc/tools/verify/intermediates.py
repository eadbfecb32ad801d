"""Every tensor that eager computes in a call, with the operator that it came from."""

from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch.export._trace import _ignore_backend_decomps
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from xpuc.compiler.frontend import primitives
from xpuc.compiler.frontend.capture.sources import origin_of_node
from xpuc.compiler.frontend.complex_numbers import involves_complex
from xpuc.compiler.frontend.decompositions import COMPOSITE_RULES, decomposition_table
from xpuc.compiler.frontend.lowering.direct import LOWERINGS
from xpuc.format.dtypes import Array
from xpuc.format.tensors import to_array
from xpuc.tools.verify.differences import Tolerance, mismatches, typical_size

higher_order = torch.ops.higher_order

_AVERAGES = (torch.ops.aten.avg_pool2d.default, torch.ops.aten.avg_pool3d.default)
"""torch-mlir lowers these to a sum and a division, so no decomposition shows the sum."""


@dataclass(eq=False)
class Operation:
    """One call of an operator by the model."""

    place: int
    operator: str
    site: str
    layer: str
    """The path of the submodule that made it."""
    is_view: bool
    operands: list["Operation"]
    users: list["Operation"] = field(default_factory=list)
    values: list["Intermediate"] = field(default_factory=list)
    """Its results, then the steps on the way to them, such as a GEMM's result before the bias."""


@dataclass(eq=False)
class Intermediate:
    operation: Operation
    array: Array
    is_inner: bool
    """True for a step inside the operation, and False for one of its results."""

    @cached_property
    def scale(self) -> float:
        return typical_size(self.array)


@dataclass
class EagerTrace:
    """The operations of one eager call. To save memory, it keeps only values with one of `sizes` elements."""

    sizes: Container[int]
    tolerance: Tolerance
    operations: list[Operation] = field(default_factory=list)

    def run(self, graph: fx.GraphModule, arguments: Sequence[Any]) -> None:
        modules = [each for each in graph.modules() if isinstance(each, fx.GraphModule)]
        mutates = any(_is_mutable(node.target) for each in modules for node in each.graph.nodes)
        with torch.no_grad():
            _Recorder(graph, self, {}, mutates).run(*arguments, enable_io_processing=False)


class _Recorder(fx.Interpreter):
    def __init__(
        self, graph: fx.GraphModule, into: EagerTrace, makers: dict[fx.Node, list[Operation]], mutates: bool
    ) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self._into, self._makers, self._mutates = into, makers, mutates
        self._rules = decomposition_table(kept=LOWERINGS)

    def run_node(self, n: fx.Node) -> Any:
        operands = [each for node in n.all_input_nodes for each in self._makers.get(node, ())]
        if n.target in (higher_order.wrap_with_set_grad_enabled, higher_order.wrap_with_autocast):
            return self._inline(n)
        if n.op == "placeholder" and n not in self._makers:
            return self._input(n)
        if not isinstance(n.target, torch._ops.OpOverload):
            self._makers.setdefault(n, operands)
            return super().run_node(n)

        operations = self._into.operations
        origin, layers = origin_of_node(n, 0), list(n.meta.get("nn_module_stack", {}).values())
        layer = layers[-1][0] if layers else ""
        operation = Operation(
            len(operations), origin.operator, origin.site, layer, n.target.is_view, operands
        )
        operations.append(operation)
        self._makers[n] = [operation]
        for operand in operands:
            operand.users.append(operation)

        args, kwargs = self.fetch_args_kwargs_from_env(n)
        result = n.target(*args, **kwargs)
        is_opaque = _is_mutable(n.target) or involves_complex([args, result])
        steps = [] if is_opaque else self._steps(n.target, args, kwargs, result)
        results = {_identity(each): each for each in _tensors(result)}
        given = {_storage(each) for each in _tensors((args, kwargs))}
        inner = {_identity(each): each for each in reversed(steps) if _storage(each) not in given}
        for key, tensor in (results | inner).items():
            array = _as_real(tensor)
            if array.size in self._into.sizes:
                operation.values.append(
                    Intermediate(operation, array.copy() if self._mutates else array, key not in results)
                )
        return result

    def _input(self, node: fx.Node) -> Any:
        """An input counts as an operation, since a kernel may do nothing but convert it."""
        given, operation = super().run_node(node), Operation(len(self._into.operations), "", "", "", True, [])
        operation.values += [
            Intermediate(operation, _as_real(each).copy(), False) for each in _tensors(given)
        ]
        self._into.operations.append(operation)
        self._makers[node] = [operation]
        return given

    def _inline(self, node: fx.Node) -> Any:
        """The body of a `with torch.no_grad()` or a `with torch.autocast(...)`."""
        is_autocast = node.target is higher_order.wrap_with_autocast
        settings = 4 if is_autocast else 1
        args, _ = self.fetch_args_kwargs_from_env(node)
        body = args[settings]
        for inner, outer in zip(body.graph.nodes, node.args[settings + 1 :], strict=False):
            self._makers[inner] = self._makers.get(outer, []) if isinstance(outer, fx.Node) else []
        inside = _Recorder(body, self._into, self._makers, self._mutates)
        with torch.autocast(*args[:4]) if is_autocast else torch.no_grad():
            result = inside.run(*args[settings + 1 :])
        self._makers[node] = self._makers[body.graph.output_node()]
        return result

    def _steps(self, operator: Any, args: Any, kwargs: Any, result: Any) -> list[torch.Tensor]:
        """A kernel may end inside an operator. What xpuc's decomposition goes through is then the reference,
        unless the decomposition itself ends somewhere else than eager does."""
        decomposing = _Decomposing(self._rules)
        # It stops at an operator that only a kernel can run, and the steps so far stand.
        with suppress(Exception):
            with enable_python_dispatcher(), _ignore_backend_decomps(), decomposing:
                own = COMPOSITE_RULES.get(operator, operator)(*args, **kwargs)
                own = operator(*args, **kwargs) if own is NotImplemented else own
            for ours, theirs in zip(_tensors(own), _tensors(result), strict=True):
                expected = _as_real(theirs)
                if mismatches(_as_real(ours), expected, self._into.tolerance, typical_size(expected)).any():
                    return []
        return decomposing.steps


class _Decomposing(TorchDispatchMode):
    def __init__(self, rules: dict[Any, Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._rules = rules
        self.steps: list[torch.Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = args[0] if func is primitives.checked else NotImplemented
        if func in self._rules:
            with self:
                result = self._rules[func](*args, **(kwargs or {}))
        if result is NotImplemented:
            result = func(*args, **(kwargs or {}))
        if func in _AVERAGES:
            names = [argument.name for argument in func._schema.arguments]
            self.steps.append(
                func(args[0], **(dict(zip(names[1:], args[1:], strict=False)) | {"divisor_override": 1}))
            )
        self.steps += _tensors(result)
        return result


def _is_mutable(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


def _tensors(tree: Any) -> Iterator[torch.Tensor]:
    return (leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor))


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _identity(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _as_real(tensor: torch.Tensor) -> Array:
    """Kernels hold a complex tensor as a real one with a last axis of 2."""
    return to_array(torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor, "a value")
