"""Recurrent layers and packed sequences while a model is exported, where PyTorch's own fix the length."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import rnn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from xpuc.compiler.frontend.capture.interception import caller
from xpuc.compiler.frontend.decompositions import recurrent


class Sequences(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._batches = WeakIdKeyDictionary()
        """For the `batch_sizes` of each sequence that the model has packed, its first element."""
        rules: dict[str, Callable[..., Any]] = {
            **{kind: partial(recurrent.recurrent_layers, kind) for kind in recurrent.KINDS},
            "_pack_padded_sequence": self._pack,
            "_pad_packed_sequence": self._pad,
        }
        self._rules = {
            getattr(owner, name): rules[name] for name in rules for owner in (torch, torch.ops.aten)
        }

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if not (torch.compiler.is_dynamo_compiling() or kwargs):
            rule = self._rules.get(getattr(func, "overloadpacket", func))
            if rule and (result := rule(*args)) is not NotImplemented:
                return result
            if func is Tensor.__getitem__ and args[0] in self._batches and caller().f_globals is vars(rnn):
                return self._batches[args[0]]
        return func(*args, **(kwargs or {}))

    def _pack(self, input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        data, batch_sizes = recurrent.pack_padded_sequence(input, lengths, batch_first)
        self._batches[batch_sizes] = input.shape[not batch_first]
        return data, batch_sizes

    def _pad(self, data: Tensor, batch_sizes: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
        batch = self._batches[batch_sizes] if batch_sizes in self._batches else batch_sizes[0].item()
        return recurrent.pad_packed_sequence(batch, data, batch_sizes, *args)
