import tracemalloc

import numpy as np

from tests.runtime.models import dynamic_echo
from xpuc.runtime.placement import place
from xpuc.tools.verify.stepping import Stepper


def test_a_step_needs_only_a_few_copies_of_its_result(machine):
    x = np.zeros(2**20 - 1, np.uint8)
    placement = place(dynamic_echo("uint8"), None, None, None, None)
    stepper = Stepper(placement.candidate.open(), placement)
    tracemalloc.start()
    try:
        [step] = stepper.run("main", [x])
        assert not step.is_blank
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert np.array_equal(step.results[1], x) and peak < 16 * x.nbytes
