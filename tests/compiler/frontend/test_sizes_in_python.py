"""Dynamic sizes that a model's Python code uses as keys, as text, or through `len`."""

import functools
import logging

import numpy as np
import pytest
import torch

from tests.compiler.frontend.compiled import Function, assert_imports, import_model
from xpuc.support.errors import XpucError

SHAPES = ({0: torch.export.Dim("n", min=1, max=32)},)
SCALES = {1: 5.0, "1": 2.0, "5x6": 3.0}


def catches_the_error(x):
    try:
        return x * SCALES[x.shape[0]]
    except Exception:
        return x


def names_the_shape(x):
    key = f"{x.shape[0]}x{x.shape[1]}"
    return x * SCALES[key] if key in SCALES else x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x * SCALES.get(f"{x.shape[0]}", 1.0), "used as a key"),
        (lambda x: x * 2 if str(x.shape[0]) == "1" else x, "compared as text"),
        (lambda x: x * SCALES.get(tuple(x.shape), 1.0), "used as a key"),
        (catches_the_error, "used as a key"),
        (names_the_shape, "used as a key"),
        (lambda x: x / np.sqrt(x.shape[0]), "gives a dynamic size to NumPy"),
        (lambda x: x * np.exp(x[0, 0].item()), "needs a value from a tensor as a plain number"),
    ],
)
def test_what_is_refused(function, message):
    with pytest.raises(XpucError, match=message) as caught:
        import_model(Function(function), (torch.randn(3, 6),), None, {"args": SHAPES})
    assert "test_sizes_in_python.py:" in str(caught.value)


@functools.lru_cache
def split(shape):
    return shape[0], 2, 3


def test_messages_caches_and_lengths_compile():
    def model(x):
        message = f"the shape is {x.shape}"
        logging.getLogger(__name__).debug(message)
        torch._check(x.shape[1] == 6, lambda: message)
        try:  # As einops does.
            shape = split(x.shape)
        except TypeError:
            shape = split.__wrapped__(x.shape)
        rows = x.view(shape).permute(1, 0, 2).reshape(2 * len(x), 3)
        return rows.reshape(2, len(x), 3).transpose(0, 1).flatten(1)

    assert_imports(
        model, torch.randn(3, 6), dynamic_shapes=SHAPES, also=[(torch.randn(n, 6),) for n in (1, 7)]
    )
