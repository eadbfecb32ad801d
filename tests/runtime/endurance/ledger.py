"""What the model in `conftest.py` must give, for processes with and without PyTorch."""

import numpy as np
from numpy.testing import assert_array_equal

TABLE = np.array([[1, 1, 1, 1], [1, 2, 3, 4], [0, 0, 0, 0]], np.float32)
BAD_IDS = np.array([0, 7])


def ids(length=2):
    """Whatever their length, a call adds one to `total` and to `calls`."""
    return np.array([0] + [2] * (length - 1))


def count_of(run):
    """How many calls the state has seen. It must be whole."""
    state = run.state_dict()
    assert_array_equal(state["total"], state["calls"])
    return int(state["calls"][0])


def check_scale(scale, rows=2, value=1):
    result = scale(np.full((rows, 4), value, np.float32))
    assert np.array_equal(result, np.tile(2 * value * TABLE.sum(0), (rows, 1)))
