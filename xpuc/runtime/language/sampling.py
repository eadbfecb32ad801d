"""Choosing the next token from its logits."""

import math

import numpy as np

from xpuc.runtime.dtypes import Array
from xpuc.runtime.errors import XpucError

_NUMBER = (int, float, np.integer, np.floating)


class Sampler:
    def __init__(self, temperature: float, top_p: float, seed: int | None) -> None:
        if not (isinstance(temperature, _NUMBER) and 0 <= temperature < math.inf):
            raise XpucError(f"the temperature cannot be {temperature!r}", "give 0 for greedy, or more")
        if not (isinstance(top_p, _NUMBER) and 0 < top_p <= 1):
            raise XpucError(f"top-p cannot be {top_p!r}", "give a probability above 0, up to 1")
        if not (seed is None or (isinstance(seed, int | np.integer) and seed >= 0)):
            raise XpucError(f"the seed cannot be {seed!r}", "give a whole number, 0 or more")
        if top_p < 1 and not temperature:
            raise XpucError("top-p has no effect on greedy decoding", "give a temperature too, such as 0.7")
        self._temperature, self._top_p = float(temperature), float(top_p)
        self._random = np.random.default_rng(seed)

    def choose(self, logits: Array) -> int:
        # The checkpoint's settings can ban every token, or make one certain.
        if not self._temperature or np.isinf(logits.max()):
            return int(logits.argmax())
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits.max()) / self._temperature)
        order = np.argsort(-weights) if self._top_p < 1 else np.arange(weights.size)
        totals = weights[order].cumsum()
        kept = totals[np.searchsorted(totals, self._top_p * totals[-1])]
        return int(order[np.searchsorted(totals, self._random.random() * kept, side="right")])
