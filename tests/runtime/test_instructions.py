"""Programs with reads, branches and loops, assembled by hand from compiled kernels."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.runtime.models import assemble, launch, sequence, signature, tensor, vector
from xpuc import XpucError, load_compiled
from xpuc.format.manifest import Buffer, Check, Copy, If, Let, Program, Read, Symbol, Tree, While

X = np.arange(1, 9, dtype="f4")


def writing(kernel, buffers, n, nbytes):
    return replace(launch(kernel, buffers, n), writes=((buffers[-1], nbytes),))


def head():
    """2 * x[:n], for the n that a tensor holds."""
    instructions = (
        writing("add", (0, 0, 2), 8, 32),
        Read("n", 1, "int64"),
        Check("n", "<=", 8, "too many"),
        If("n", (Copy(2, 3, ("*", 4, "n")),)),
        Let("i", 0),
        While(
            ("+", "n", ("*", -1, "i")),
            (writing("add", (3, 0, 3), "n", ("*", 4, "n")), Let("i", ("+", "i", 1))),
        ),
    )
    fields = {
        "data_symbols": (Symbol("n", 0, 8),),
        "result": sequence("tuple", tensor(0), Tree("truth", size="n")),
    }
    sign = signature([vector("x", 8), vector("n", 1, "int64")], [vector("y", "n")], **fields)
    buffers = [Buffer("arena", each) for each in (32, 8, 32, ("*", 4, "n"))]
    return assemble(sign, buffers, Program(instructions, (0, 1), (3,)))


def test_a_size_from_data(machine, tmp_path):
    head().save(tmp_path / "a.xpu")
    run = load_compiled(tmp_path / "a.xpu")
    for n in (3, 0, 8, 3):
        y, some = run(X, np.array([n]))
        assert_array_equal(y, (2 + n) * X[:n])
        assert some is (n > 0)
        assert_array_equal(run.entry(on_device=True)(X, np.array([n]))[0].numpy(), y)
    with pytest.raises(XpucError, match=r"too many \(n = 9\)"):
        run(X, np.array([9]))
