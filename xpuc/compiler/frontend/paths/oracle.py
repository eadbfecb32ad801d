"""Answering the questions about data that a model asks while it is exported, and noting them."""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeAlias

import sympy
import torch
from torch._export.utils import apply_runtime_assertion_pass
from torch._guards import CompileContext
from torch.export import _trace
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._sympy.functions import TruncToInt

from xpuc.compiler.frontend.capture.interception import (
    is_foreign,
    module_of,
    replacing,
    runs_in_eager,
    site_of,
)
from xpuc.compiler.frontend.paths.markers import CHECK, FORK, LOOP, Markers, flatten_contexts
from xpuc.compiler.frontend.paths.raising import may_catch, raising_side
from xpuc.support.errors import XpucError
from xpuc.support.sites import Site

MOST_PATHS = 64
_OWN = "xpuc.compiler.frontend."

Key: TypeAlias = tuple[Hashable, int]
"""The stack that asks a question, and how often it has asked one before."""


@dataclass(frozen=True)
class Fork:
    key: Key
    answer: bool
    site: Site


class Oracle:
    """For one export. It follows `plan`, and answers further questions as it likes."""

    def __init__(self, plan: Mapping[Key, bool]) -> None:
        self._plan = plan
        self.at_fork: Callable[[], None] = lambda: None
        self.error: XpucError | None = None
        """Kept, since the model might catch it."""
        self.number_reader: FrameType | None = None
        """The last frame that wanted a value from data as a plain number."""
        self._begin(None)

    def begin_call(self) -> None:
        """An export with a backward pass calls the model twice, and traces only the second call."""
        mode = get_proxy_mode()
        self._begin(Markers(mode.tracer) if mode else None)

    def _begin(self, markers: Markers | None) -> None:
        self.forks: list[Fork] = []
        self.has_markers = False
        self._markers = markers
        self._asked = Counter[Hashable]()
        self._answers: dict[sympy.Basic, bool] = {}

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        evaluate, expect, insert = (
            ShapeEnv.evaluate_sym_node,
            SymNode.expect_true,
            apply_runtime_assertion_pass,
        )

        def evaluated(shape_env: ShapeEnv, node: SymNode, *args: Any, **kwargs: Any) -> Any:
            if self._answers and node.expr in self._answers:
                return sympy.sympify(self._answers[node.expr])
            if isinstance(node.expr, TruncToInt) and _calls_builtin_int(frame := _asker()):
                self.number_reader = frame
                raise TypeError("int() would fix a size that is computed in floats")
            try:
                return evaluate(shape_env, node, *args, **kwargs)
            except GuardOnDataDependentSymNode:
                if not node.is_bool():
                    self.number_reader = _asker()
                if not (node.is_bool() and self._can_mark(node)):
                    raise
            return sympy.sympify(self._answer(node))

        def expected(node: SymNode, *args: Any) -> bool:
            if node.hint is None and self._markers and self._can_mark(node) and not _is_known(node):
                self._markers.add_fact(node)
            return expect(node, *args)

        def with_assertions(module: torch.fx.GraphModule, signature: Any) -> Any:
            self.has_markers |= any(LOOP in node.meta for node in module.graph.nodes)
            if self.has_markers:
                flatten_contexts(module.graph)
                module.recompile()
                return module, signature
            if self._markers:
                self._markers.drop_facts()
            # The pass runs the assertions that it adds, and those are no further facts.
            with replacing(SymNode, "expect_true", expect):
                return insert(module, signature)

        with (
            replacing(ShapeEnv, "evaluate_sym_node", evaluated),
            replacing(SymNode, "expect_true", expected),
            replacing(_trace, "apply_runtime_assertion_pass", with_assertions),
        ):
            yield

    def require(self, condition: torch.SymBool, message: Callable[[], str]) -> bool:
        """Makes it a check, if it is a question about data. Tells whether it did."""
        node = condition.node
        if node.hint is not None or _is_known(node) or node.expr in self._answers:
            return False
        if may_catch(sys._getframe()) or not self._can_mark(node):
            return False
        self._assume(node, True, f"{message()}{_place()}", {CHECK: True})
        return True

    def _can_mark(self, node: SymNode) -> bool:
        """Dynamo traces the functions of `torch.cond` and the like, and refuses a branch in them itself."""
        return CompileContext.try_get() is None and (not self._markers or self._markers.can_state(node))

    def _answer(self, node: SymNode) -> bool:
        frame = _asker()
        if side := raising_side(frame):
            return self._assume(node, not side[0], f"{side[1]}{_place()}", {CHECK: not side[0]})
        self.at_fork()
        stack = _stack_of(frame)
        key = stack, self._asked[stack]
        self._asked[stack] += 1
        # Saying the same again keeps a loop going, which is then refused without an export per iteration.
        earlier = (fork.answer for fork in reversed(self.forks) if fork.key[0] == stack)
        answer = self._plan.get(key, next(earlier, not isinstance(node.expr, sympy.Eq) or node.expr.rhs != 0))
        self.forks.append(Fork(key, answer, site_of(frame)))
        if self._asked[stack] >= MOST_PATHS:
            self.error = loop_error(site_of(frame))
            raise self.error
        return self._assume(node, answer, "", {FORK: True})

    def _assume(self, node: SymNode, answer: bool, message: str, notes: dict[str, Any]) -> bool:
        self.has_markers = True
        if self._markers:
            self._markers.add(node, message, notes)
        self._answers[node.expr] = answer
        _learn(node, answer)
        return answer


def _calls_builtin_int(frame: FrameType) -> bool:
    has_builtin = "int" in frame.f_code.co_names and "int" not in frame.f_globals
    return has_builtin and is_foreign(module_of(frame)) and not may_catch(frame)


def loop_error(site: Site) -> XpucError:
    return XpucError(
        f"the number of iterations of the Python loop{site.at} depends on the values in a tensor",
        site.hint(
            "write it with torch.while_loop or as operators on whole tensors",
            "compile the model as a file from torch.jit.script",
        ),
    )


def _learn(node: SymNode, answer: bool) -> None:
    """Lets PyTorch answer what follows. Of floats little does: a NaN is neither `< 1` nor `>= 1`."""
    shape_env, symbols = node.shape_env, node.expr.free_symbols
    assert shape_env is not None
    fact = node.expr if answer else sympy.Not(node.expr)
    if not all(symbol.is_integer for symbol in symbols):
        if not (answer and isinstance(fact, sympy.Rel) and not isinstance(fact, sympy.Ne)):
            return
    elif all(map(shape_env.is_unbacked_symint, symbols)):
        for part in sympy.And.make_args(fact):
            shape_env.guard_or_defer_runtime_assert(part, "a branch")
        return
    # As an assertion it might narrow the range of an input's size, for all paths.
    shape_env.axioms.update(dict(shape_env.get_implications(shape_env.simplify(fact))))
    shape_env.num_deferred_runtime_asserts += 1
    shape_env._update_version_counter()


def _is_known(node: SymNode) -> bool:
    return node.shape_env is None or node.shape_env._maybe_evaluate_static(node.expr) is not None


def _place() -> str:
    site = site_of(sys._getframe())
    return site and f", at {site}"


def is_models_call() -> bool:
    frame = sys._getframe()
    while frame.f_back and module_of(frame).startswith(_OWN):
        frame = frame.f_back
    return runs_in_eager(frame) and module_of(frame) != "torch"


def _asker() -> FrameType:
    """The innermost frame that would also run in eager PyTorch."""
    frame = sys._getframe()
    while frame.f_back and (
        not runs_in_eager(frame)
        or module_of(frame) in ("torch", "torch.overrides")
        or module_of(frame).startswith(_OWN)
        or frame.f_code.co_name == "__torch_function__"
    ):
        frame = frame.f_back
    return frame


def _stack_of(frame: FrameType | None) -> Hashable:
    steps = []
    while frame and module_of(frame) != "torch.export._trace":
        # A call's place in its code may move once Python has specialized it, and its line does not.
        if runs_in_eager(frame) and not module_of(frame).startswith("torch.nn.modules.module"):
            steps.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return tuple(steps)
