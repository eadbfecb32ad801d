"""What a program needs of its sizes. Each need is proved, refused, or left to the host to check."""

from torch_mlir import ir

from xpuc.format.sizes import symbols_in
from xpuc.ir.dialect import CHECKS
from xpuc.ir.expr import Expr, from_size, is_nonnegative, to_size
from xpuc.ir.functions import Function
from xpuc.ir.host_ops import Check, Let, Read, Scope, host_op, scopes_of
from xpuc.ir.ops import is_tensor
from xpuc.ir.origin import Refusal, origin_of, refusal_error
from xpuc.ir.shapes import LARGEST_INDEX, Shapes
from xpuc.ir.views import RESHAPES, is_view

TOO_MANY = "a tensor may have at most 2**31 - 1 elements, and so may a step on the way to it"
SMALLER_PIECES = "use a smaller batch, or apply it to a piece of the tensor at a time, as torch.split gives"
"""The hint for a tensor that is too large, and that `split-tensors` could not split."""


class Requirements:
    def __init__(self, function: Function, shapes: Shapes, hint: str) -> None:
        self._function, self._hint = function, hint
        self.scopes = scopes_of(function.operations)
        self._from_data = {each.symbol for each in map(host_op, self.scopes) if isinstance(each, Read | Let)}
        self._known: set[tuple[Scope, Expr]] = set()
        listed = CHECKS.get(function.op, ())
        self._checks = {from_size(slack, shapes.symbols): message for slack, message in listed}

    def add(self, op: ir.Operation, scope: Scope, slack: Expr, message: str) -> None:
        """`slack` must be at least zero for `op` to run."""
        if is_nonnegative(slack) or (scope, slack) in self._known:
            return
        if is_nonnegative(-slack - 1) and not scope:
            raise refusal_error([Refusal.of(op, message)], hint=self._hint)
        self._known.add((scope, slack))
        message = f"{origin.operator}: {message}" if (origin := origin_of(op)) else message
        if scope or symbols_in(to_size(slack)) & self._from_data:
            with ir.InsertionPoint(op), op.location:
                Check(0, "<=", to_size(slack), message).make()
        else:
            self._checks[slack] = message

    def commit(self) -> None:
        """Lists on the program what is checked when a call starts."""
        if self._checks:
            CHECKS.set(self._function.op, tuple((to_size(slack), why) for slack, why in self._checks.items()))


def indexed_results(op: ir.Operation, shapes: Shapes) -> list[ir.Value]:
    """Those whose elements a kernel may count. A view is never stored, but a reshape counts through it."""
    is_counted = op.name in RESHAPES or not (op.name == "tensor.empty" or is_view(op, shapes))
    return list(filter(is_tensor, op.results)) if is_counted else []


def is_beyond_indices(count: Expr) -> bool:
    """Whether it is so in every call."""
    return is_nonnegative(count - LARGEST_INDEX - 1)
