"""Applying the rules that serve every size during export, before PyTorch's own code can narrow one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from xpuc.compiler.frontend.decompositions.any_size import (
    cdist,
    diff,
    fill_diagonal_,
    has_dynamic_size,
    pad_sequence,
)
from xpuc.compiler.frontend.graphs import tensors_in

_RULES: dict[Any, Callable[..., Any]] = {
    getattr(owner, rule.__name__): rule
    for rule in (cdist, diff, fill_diagonal_, pad_sequence)
    for owner in (torch, Tensor, torch._C._nn, torch.ops.aten)
    if hasattr(owner, rule.__name__)
}


class AnySize(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_dynamo_compiling() and "out" not in kwargs:
            rule = _RULES.get(getattr(func, "overloadpacket", func))
            if rule and has_dynamic_size(*tensors_in((args, kwargs))):
                result = rule(*args, **kwargs)
                if result is not NotImplemented:
                    return result
        return func(*args, **kwargs)
