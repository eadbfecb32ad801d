"""Checks of the numbers that callers give as options."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from xpuc.support.errors import XpucError

_NUMBER = (int, float, np.integer, np.floating)
_LARGEST = 1e30
"""Logits are float32, and must stay finite."""


def is_whole(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def check_count(what: str, value: Any, least: int = 1, most: int | None = None) -> None:
    if not (is_whole(value) and least <= value and (most is None or value <= most)):
        bounds = f", {least} or more" if most is None else f" from {least} to {most}"
        raise XpucError(f"{what} cannot be {value!r}", f"give a whole number{bounds}")


def check_number(
    what: str, value: Any, fits: Callable[[Any], bool] = math.isfinite, hint: str = "a finite number"
) -> None:
    if not (isinstance(value, _NUMBER) and -_LARGEST < value < _LARGEST and fits(value)):
        raise XpucError(f"{what} cannot be {value!r}", f"give {hint}")
