"""Whether it matters that `squeeze` removes a dynamic axis in the calls where its extent is 1.

The compiled model always keeps that axis. This is right as long as only the elements are used, as in
`mse_loss(y.squeeze(), target)`.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from xpuc.compiler.frontend.capture.interception import caller, runs_in_eager
from xpuc.compiler.frontend.graphs import tensors_in
from xpuc.compiler.frontend.sizes.assumptions import Assumptions

aten = torch.ops.aten

SQUEEZES = {
    getattr(packet, overload)
    for packet in (aten.squeeze, aten.squeeze_, aten.squeeze_copy)
    for overload in ("default", "dim", "dims")
}
_RESHAPES = {aten.view.default, aten._unsafe_view.default, aten.reshape.default}
_TOTALS = {aten.sum.default, aten.mean.default, aten.max.default, aten.min.default}
_LOSSES = {
    aten.mse_loss.default,
    aten.l1_loss.default,
    aten.smooth_l1_loss.default,
    aten.huber_loss.default,
    aten.binary_cross_entropy.default,
    aten.binary_cross_entropy_with_logits.default,
}
_KEEPING_SHAPES = {
    aten.alias.default,
    aten.detach.default,
    aten.contiguous.default,
    aten.to.dtype,
    aten._to_copy.default,
    aten.log_sigmoid_forward.default,
    aten.broadcast_tensors.default,
    operator.getitem,
}
_READING_RANK = {"shape", "size", "ndim", "dim", "ndimension", "__len__", "stride"}


def rank_matters(node: fx.Node) -> bool:
    """Whether a result of the graph would change if this node's tensor lacked an axis of 1."""
    seen, pending = {node}, [node]
    while pending:
        for user in pending.pop().users:
            if user in seen or _takes_only_elements(user):
                continue
            if not _is_elementwise(user):
                return True
            seen.add(user)
            pending.append(user)
    return False


def _takes_only_elements(node: fx.Node) -> bool:
    # A backward pass is right wherever its forward pass is.
    is_backward = node.meta.get("torch_fn", ("", ""))[1] == "function.grad"
    is_total = node.target in _TOTALS or (
        node.target in _LOSSES and not node.meta["val"].ndim and _is_elementwise(node)
    )
    return is_backward or is_total or node.target in (*_RESHAPES, aten._assert_tensor_metadata.default)


def _is_elementwise(node: fx.Node) -> bool:
    """With operands that line up in the same way whether or not one has lost an axis."""
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    values = pytree.tree_leaves([each.meta.get("val") for each in node.all_input_nodes])
    ranks = [value.ndim for value in values if isinstance(value, Tensor) and value.ndim]
    lines_up = len(ranks) <= 1 or max(ranks) == 1
    return lines_up and (is_pointwise or node.target in _LOSSES or node.target in _KEEPING_SHAPES)


class RankReads(TorchFunctionMode):
    """Records the squeezes after which the model's code looks at a shape, which a graph does not show."""

    def __init__(self, assumptions: Assumptions) -> None:
        super().__init__()
        self._assumptions = assumptions
        self._squeezes: Any = WeakIdKeyDictionary()
        """For each tensor, those that its rank may depend on."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # As in `torch.cond`, which would compile this method too.
            return func(*args, **kwargs)
        # A property arrives as its `__get__`, and an overload is named as in `squeeze.dim`.
        named = func.__self__ if getattr(func, "__name__", "") == "__get__" else func  # type: ignore[attr-defined]
        name = getattr(named, "__name__", "").partition(".")[0]
        found = Assumptions()
        if name in ("squeeze", "squeeze_"):
            x, *axes = *args, *sorted(kwargs.values(), key=torch.is_tensor, reverse=True)
            found.add_squeeze(x, pytree.tree_leaves(axes) if axes else None)
        if self._squeezes and name not in ("view", "reshape"):
            for tensor in tensors_in((args, kwargs)):
                found.squeezes |= self._squeezes.get(tensor, {})
        result = func(*args, **kwargs)
        if found.squeezes and name in _READING_RANK and runs_in_eager(caller()):
            self._assumptions.squeezes |= found.squeezes
        if found.squeezes:
            self._squeezes.update((tensor, found.squeezes) for tensor in tensors_in(result) if tensor.ndim)
        return result
