"""What a quantized checkpoint does to a layer's input before it is multiplied."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_E4M3 = torch.finfo(torch.float8_e4m3fn)
_EXPONENT_BITS = 0x7F800000


def prepare_input(layer: nn.Module, steps: Sequence[nn.Module]) -> None:
    """From now on its input goes through `steps` first."""
    layer.add_module("before", nn.Sequential(*steps))
    kind: Any = type(layer)
    layer.__class__ = _preparing(kind)


@functools.cache
def _preparing(kind: Any) -> type:
    def forward(layer: Any, x: Tensor) -> Any:
        vars(layer)["is_called"] = True
        try:
            return kind.forward(layer, layer.before(x))
        finally:
            del vars(layer)["is_called"]

    def weight(layer: Any) -> Any:
        """Some models multiply by it without calling its layer, and need its columns in their own order."""
        stored, last = kind.weight.__get__(layer, kind), layer.before[-1]
        is_sorted = isinstance(last, ReorderedInput) and "is_called" not in vars(layer)
        return stored.index_select(1, last.order.argsort()) if is_sorted else stored

    members = {"forward": forward, "weight": property(weight), "__module__": kind.__module__}
    return type(kind.__name__, (kind,), members)


class ReorderedInput(nn.Module):
    """For a weight whose columns were sorted by their groups."""

    order: Tensor

    def __init__(self, order: Tensor) -> None:
        super().__init__()
        self.register_buffer("order", order.int())

    def forward(self, x: Tensor) -> Tensor:
        return x.index_select(-1, self.order)


class RoundedInput(nn.Module):
    """compressed-tensors' `input_activations`: to integers or float8, with a stored scale or each token's."""

    scale: Tensor | None
    zero_point: Tensor | None

    def __init__(
        self, settings: Mapping[str, Any], scale: Tensor | None = None, zero_point: Tensor | None = None
    ) -> None:
        """Raises `ValueError` for settings that it cannot follow."""
        super().__init__()
        bits, kind, strategy = settings["num_bits"], settings.get("type", "int"), settings.get("strategy")
        is_dynamic = settings.get("dynamic", False)
        # One scale for a whole call would make a token's result depend on the others of its batch.
        strategies = ("token", "group") if is_dynamic is True else () if is_dynamic else ("tensor",)
        if (
            (kind != "int" and (kind, bits) != ("float", 8))
            or strategy not in strategies
            or not 1 < bits <= 16
        ):
            raise ValueError(
                f"xpuc cannot round inputs to {kind}{bits} by {strategy} with dynamic={is_dynamic}"
            )
        if not is_dynamic and (scale is None or scale.numel() != 1):
            raise ValueError("it lacks its one input_scale")
        self.is_float, self.is_symmetric = kind == "float", settings.get("symmetric", True)
        self.range = (_E4M3.min, _E4M3.max) if self.is_float else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        self.group = settings["group_size"] if strategy == "group" else -1
        self.register_buffer("scale", None if is_dynamic else scale)
        self.register_buffer("zero_point", None if is_dynamic else zero_point)

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float() if self.group < 0 else x.float().unflatten(-1, (-1, self.group))
        scale, zero = self._from_range(wide) if self.scale is None else (self.scale, self.zero_point)
        shift = 0 if zero is None else zero
        codes = self._rounded((wide / scale + shift).clamp(*self.range))
        return ((codes - shift) * scale).reshape(x.shape).to(x.dtype)

    def _from_range(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        (lowest, highest), tiny = self.range, torch.finfo(torch.float32).tiny
        if self.is_symmetric:
            return (x.abs().amax(-1, True) / ((highest - lowest) / 2)).clamp(min=tiny), None
        low, high = x.amin(-1, True).clamp(max=0), x.amax(-1, True).clamp(min=0)
        scale = ((high - low) / (highest - lowest)).clamp(min=tiny)
        return scale, self._rounded((lowest - low / scale).clamp(lowest, highest))

    def _rounded(self, x: Tensor) -> Tensor:
        if not self.is_float:
            return x.round()
        power = (x.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
        step = power.clamp(min=_E4M3.smallest_normal) * _E4M3.eps
        return (x / step).round() * step
