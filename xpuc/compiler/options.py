"""The options of `xpuc.compile`, checked before any work is done."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import get_args

from xpuc.passes.eliminate_fp64 import Fp64Mode
from xpuc.support.errors import XpucError
from xpuc.targets.profiles import DEFAULT_TARGETS, Target, find_target
from xpuc.targets.tuning import Tuning

PRECISIONS = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}
"""Each with MLIR's name for its type."""
QUANTIZATIONS = {"int8": (8, False), "int4": (4, False), "w8a8": (8, True), "w4a8": (4, True)}
"""Each with the bits of a weight's codes, and whether activations are quantized too."""
_LEAST_ALLOCATION = 2**16
"""The known-answer test of a matrix unit needs that much."""


@dataclass(frozen=True)
class CompileOptions:
    targets: Sequence[str] | None = None
    fp64: str = "auto"
    precision: str | None = None
    quantize: str | None = None
    dump_ir: Path | None = None
    tuning: Tuning = field(default_factory=dict)
    tunable: bool = False
    keeps_weights: bool = False
    """Whether `precision` leaves the stored weights as they are, so that training can give them back."""
    scales_loss: bool = False
    """Whether fp16 must overflow to infinity, which tells a loss scaler that its scale is too high."""
    wide_entries: Sequence[str] = ()
    """The entry points that are known to overflow fp16, and so stay in float32 under it."""
    max_allocation: int | None = None
    """Bytes, for a device that allows fewer in one allocation than its target says."""
    covers_bounds: bool = False
    """Whether the user gave the bounds of the sizes, so that tensors are split for the calls that need it."""

    def __post_init__(self) -> None:
        limit = self.max_allocation
        if limit is not None and (not isinstance(limit, int) or limit < _LEAST_ALLOCATION):
            raise XpucError(
                f"max_allocation cannot be {limit!r}",
                f"give a whole number of bytes, {_LEAST_ALLOCATION} or more",
            )
        if not self.profiles:
            raise XpucError(
                "the list of targets is empty", "name at least one, or leave it out for the defaults"
            )
        _check_choice("fp64", self.fp64, get_args(Fp64Mode))
        _check_choice("precision", self.precision, (None, *PRECISIONS))
        _check_choice("quantize", self.quantize, (None, *QUANTIZATIONS))

    @property
    def narrow_element(self) -> str | None:
        """The half type that `precision` asks for, if it asks for one."""
        return PRECISIONS[self.precision] if self.precision in ("fp16", "bf16") else None

    @property
    def widened_dtypes(self) -> tuple[str, ...]:
        """The half types that are computed in float32, since `precision` asks for another."""
        halves = {"fp16": "float16", "bf16": "bfloat16"}
        return tuple(dtype for name, dtype in halves.items() if self.precision not in (None, name))

    @property
    def prevents_overflow(self) -> bool:
        """Whether large values stay in float32, and a call fails if one reaches fp16 all the same."""
        return self.precision == "fp16" and not self.scales_loss

    @property
    def profiles(self) -> list[Target]:
        names = DEFAULT_TARGETS if self.targets is None else self.targets
        listed = names if isinstance(names, Sequence) and not isinstance(names, str) else [names]
        profiles = list(dict.fromkeys(map(find_target, listed)))
        if limit := self.max_allocation:
            profiles = [replace(each, max_allocation=min(each.max_allocation, limit)) for each in profiles]
        if self.fp64 in ("emulate", "demote"):
            # Code generation and the final check then treat each as they do a target without float64.
            return [replace(profile, fp64=False) for profile in profiles]
        return profiles


def _check_choice(option: str, value: object, choices: Sequence[str | None]) -> None:
    if value not in choices:
        named = ", ".join(choice for choice in choices if choice)
        raise XpucError(f"{option}={value!r} is unknown", f"choose from {named}")
