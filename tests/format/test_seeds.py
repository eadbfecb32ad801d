"""Loading and sampling take the same seeds."""

import numpy as np
import pytest

from tests.runtime.models import affine
from xpuc import XpucError, load_compiled
from xpuc.pipelines.decoding.logits import Sampler


@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize("seed", [-1, 2**64, True, 1.0, "1"])
def test_what_cannot_be_a_seed(seed):
    for use in (lambda: load_compiled(affine(), seed=seed), lambda: Sampler(1.0, 1.0, seed)):
        with pytest.raises(XpucError, match="cannot be a seed"):
            use()


def test_the_largest_seed_may_be_numpys():
    samplers = [Sampler(1.0, 1.0, seed) for seed in (2**64 - 1, np.uint64(2**64 - 1), 0)]
    first, same, other = ([each.choose(np.zeros(1000)) for _ in range(4)] for each in samplers)
    assert first == same != other
