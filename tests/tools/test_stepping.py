import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from tests.runtime.models import dynamic_echo, with_variants
from xpuc.format.debug import DebugInfo, LaunchResult, debug_member, encode_debug_info
from xpuc.format.dtypes import as_bytes
from xpuc.ir.expr import Expr
from xpuc.ir.layout import Layout
from xpuc.runtime.placement import place
from xpuc.tools.verify.stepping import Stepper, unpack


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((), ((), 0, 0)),
        ((2, 0, 3), ((2, 0, 1), 0, 0)),
        ((2, 3, 4, 5), ((0, 2, 3, 1), 0, 0)),
        ((7, 19), ((1, 0), 16, 0)),
        ((19, 7), ((0, 1), 8, 1)),
        ((2, 9, 3, 2, 3), ((1, 0, 3, 4, 2), 8, 3)),
        ((3, 7, 19), ((0, 2, 1), 8, 1, 1, 1)),
    ],
)
def test_unpacking_undoes_the_compilers_layout(shape, layout):
    tensor = np.arange(1, 1 + np.prod(shape), dtype=np.int32).reshape(shape)
    stored, extents = Layout(*layout), tuple(map(Expr.of, shape))
    buffer = np.zeros(stored.count(extents).constant, np.int32)
    for index in np.ndindex(shape):
        buffer[stored.offset(tuple(map(Expr.of, index)), extents).constant] = tensor[index]
    found = unpack(as_bytes(buffer), LaunchResult("int32", shape, *layout[:3], stacked=stored.stacked), {})
    np.testing.assert_array_equal(found, tensor, strict=True)


def test_a_launch_needs_only_a_few_copies_of_its_result(machine):
    artifact, x = dynamic_echo("int8"), np.zeros(2**20 - 1, np.int8)
    program = artifact.manifest.variants[0].programs["main"]
    launch = replace(program.launches[0], writes=((1, "n"),))
    artifact = with_variants(artifact, {"programs": {"main": replace(program, instructions=(launch,))}})
    member = encode_debug_info(DebugInfo({"main": [[LaunchResult("int8", ("n",), (0,))]]}))
    artifact = replace(artifact, modules={**artifact.modules, debug_member("intel-gpu"): member})
    placement = place(artifact, None, None, None, None)
    stepper = Stepper(placement.candidate.open(), placement)
    tracemalloc.start()
    try:
        [run] = stepper.run("main", [x])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert not run.is_blank and np.array_equal(run.results[0].array, x) and peak < 16 * x.nbytes
