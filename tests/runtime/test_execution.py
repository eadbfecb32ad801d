"""What loading and calling do on the device."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.runtime.models import (
    accumulator,
    affine,
    assemble,
    dynamic_echo,
    launch,
    signature,
    vector,
)
from xpuc import XpucError, load_compiled
from xpuc.format.manifest import Buffer, Program, Symbol, Update, Weight
from xpuc.runtime.drivers.protocol import READ_SLACK
from xpuc.runtime.execution.recorder import RECORDINGS_KEPT

pytestmark = pytest.mark.usefixtures("machine")

X = np.arange(4, dtype="f4")
IDS = np.array([1, 2])


def test_a_steady_call_is_one_submission_and_makes_nothing(machine):
    run = load_compiled(accumulator())
    device = machine.device
    made = len(device.buffers), len(device.recordings)
    for _ in range(5):
        run(IDS)
    assert device.submissions == 5
    assert (len(device.buffers), len(device.recordings)) == made


def test_changing_shapes_keep_memory_and_recordings_bounded(machine):
    run = load_compiled(dynamic_echo())
    for n in [*range(300), *range(300, -1, -3)]:
        x = np.arange(n, dtype="f4")
        assert_array_equal(run(x), x)
    device = machine.device
    assert sum(not recording.closed for recording in device.recordings) <= RECORDINGS_KEPT
    assert len(device.buffers) <= 20
    assert device.peak <= 2 * (1.5 * 1216 + READ_SLACK)


def test_a_shape_is_recorded_once(machine):
    run = load_compiled(dynamic_echo())
    for n in [4, 2, 3] * 3:
        run(X[:n])
    assert len(machine.device.recordings) == 3


def test_a_call_past_the_allocation_limit_is_refused():
    run = load_compiled(dynamic_echo())
    with pytest.raises(
        XpucError, match=r"at n = 300000: the input 'x' would take 1\.1 MiB, .* allows 1\.0 MiB"
    ):
        run(np.zeros(300_000, "f4"))
    for n in (200_000, 2**18):
        assert run(np.ones(n, "f4")).sum() == n


def test_running_out_of_device_memory_leaves_the_model_usable(machine):
    machine.install({"memory": 2**20})
    run = load_compiled(dynamic_echo())
    run(X)
    with pytest.raises(XpucError, match="out of device memory"):
        run(np.zeros(150_000, "f4"))
    assert_array_equal(run(X), X)


def test_a_scalar_past_int32_is_refused():
    program = Program((launch("copy", (0, 0), ("*", "n", "n")),), (0,), (0,))
    sign = signature([vector("x", "n")], [vector("y", "n")], symbols=(Symbol("n", 1, None),))
    run = load_compiled(assemble(sign, [Buffer("arena", ("*", 4, "n"))], program))
    with pytest.raises(XpucError, match="past int32"):
        run(np.zeros(50_000, "f4"))


def test_a_skipped_launch_keeps_its_barrier():
    launches = (
        launch("copy", (0, 1), 16),
        launch("copy", (3, 3), 0),
        replace(launch("copy", (1, 2), 16), barrier=False),
    )
    buffers = [Buffer("arena", 16)] * 3 + [Buffer("arena", 0)]
    run = load_compiled(
        assemble(signature([vector("x")], [vector("y")]), buffers, Program(launches, (0,), (2,)))
    )
    assert_array_equal(run(X), X)


def test_state_carries_over_until_it_is_reset():
    run = load_compiled(accumulator())
    assert_array_equal(run(IDS), [[0.5, 0.25], [10.5, 100.25]])
    assert_array_equal(run(IDS), [[10.5, 100.25], [20.5, 200.25]])
    assert_array_equal(run.state_dict()["total"], [20.5, 200.25])
    run.reset()
    assert_array_equal(run.state_dict()["total"], [0.5, 0.25])


def test_state_does_not_follow_the_tensor_that_it_came_from():
    weights = {"table": X[:3], "total": np.ones(2, "f4")}
    artifact = replace(accumulator(), weights=weights)
    given = load_compiled(accumulator(), weights=weights)
    weights["total"][:] = -1
    for run in (given, load_compiled(artifact)):
        run.reset()
        assert_array_equal(run(IDS)[0], [1, 1])


def test_two_states_can_swap():
    weights = [Weight(name, "float32", (4,), "float32", mutable=True) for name in "ab"]
    buffers = [Buffer("weight", 16, name) for name in "ab"]
    program = Program((), outputs=(0,), updates=(Update(0, 1), Update(1, 0)))
    run = load_compiled(assemble(signature([], [vector("a")]), buffers, program, weights, {"a": X, "b": -X}))
    assert_array_equal([run(), run(), run()], [X, -X, X])


def test_a_fault_is_raised_and_changes_nothing():
    run = load_compiled(accumulator())
    run(IDS)
    with pytest.raises(XpucError, match=r"index out of range in aten\.embedding"):
        run(np.array([0, 3]))
    assert_array_equal(run(IDS)[1], [20.5, 200.25])


def test_a_fault_in_init_fails_the_load(machine):
    weights = [Weight("ids", "int64", (2,), "int64")]
    buffers = [Buffer("weight", 16, "ids"), Buffer("derived", 8), Buffer("fault", 4)]
    init = Program((launch("gather", (0, 0, 1, 2), 2, 2),), faults=("bad index",))
    program = Program((), outputs=(1,))
    artifact = assemble(signature([], [vector("y", 2)]), buffers, program, weights, {"ids": IDS}, init)
    with pytest.raises(XpucError, match="bad index"):
        load_compiled(artifact)
    assert machine.device.closed


def test_init_packs_the_largest_weight_first_but_nothing_before_its_operand(machine, monkeypatch):
    monkeypatch.setattr("xpuc.runtime.execution.initialization.CHUNK_BYTES", 1)
    arrays = {f"w{i}": np.full(n, i, "f4") for i, n in enumerate([*[256] * 8, 1024])}
    weights = [Weight(name, "float32", each.shape, "float32") for name, each in arrays.items()]
    buffers = [Buffer("weight", each.nbytes, name) for name, each in arrays.items()]
    buffers += [Buffer("derived", each.nbytes) for each in arrays.values()]
    packs = [launch("copy", (i, 9 + i), each.nbytes) for i, each in enumerate(arrays.values())]
    init = Program((*packs, launch("add", (16, 17, 17), 256)))
    program = Program((), outputs=tuple(range(9, 18)))
    sign = signature([], [vector(name, each.size) for name, each in arrays.items()])

    run = load_compiled(assemble(sign, buffers, program, weights, arrays, init))
    assert machine.device.peak <= machine.device.used + 1024 + READ_SLACK
    assert_array_equal(run()[-1], [7 + 8] * 256 + [8] * 768)


def test_init_keeps_the_peak_near_one_copy_of_the_weights(machine, monkeypatch):
    layers, n = 40, 256
    nbytes = 4 * n
    monkeypatch.setattr("xpuc.runtime.execution.initialization.CHUNK_BYTES", 8 * nbytes)
    weights = [Weight(f"w{i}", "float32", (n,), "float32") for i in range(layers)]
    arrays = {f"w{i}": np.full(n, i, "f4") for i in range(layers)}
    buffers = [Buffer("weight", nbytes, name) for name in arrays] + [Buffer("derived", nbytes)] * layers
    buffers += [Buffer("arena", nbytes)] * 2
    scratch, x = 2 * layers, 2 * layers + 1
    steps = [buffers for i in range(layers) for buffers in ((i, scratch), (scratch, layers + i))]
    init = Program(tuple(launch("copy", step, nbytes) for step in steps))
    program = Program(tuple(launch("add", (x, layers + i, x), n) for i in range(layers)), (x,), (x,))
    sign = signature([vector("x", n)], [vector("y", n)])

    run = load_compiled(assemble(sign, buffers, program, weights, arrays, init))
    assert machine.device.peak <= (layers + 6) * (nbytes + READ_SLACK)
    assert machine.device.used == (layers + 1) * (nbytes + READ_SLACK)
    assert machine.device.submissions <= 11
    assert_array_equal(run(np.zeros(n, "f4")), sum(range(layers)))


def test_the_state_dict_is_the_models():
    run = load_compiled(affine())
    state = run.state_dict()
    assert {name: (array.dtype.name, array.tolist()) for name, array in state.items()} == {
        "bias": ("float32", [0, 1, 2, 3]),
        "head.bias": ("float32", [0, 1, 2, 3]),
        "narrow": ("float32", [[0, 2, 4], [1, 3, 5]]),
        "steps": ("int64", 7),
    }
    state["bias"][:] = 9
    assert_array_equal(run.state_dict()["bias"], X)


def test_a_closed_model_says_so(machine):
    with load_compiled(affine()) as run:
        assert not machine.device.closed
    assert machine.device.closed
    run.close()
    for use in (lambda: run(X), run.state_dict, run.reset):
        with pytest.raises(XpucError, match="closed"):
            use()


def test_a_forgotten_model_releases_its_device(machine):
    load_compiled(affine())
    gc.collect()
    assert machine.device.closed


def test_threads_can_share_a_model():
    run = load_compiled(dynamic_echo())
    inputs = [np.full(20_000 + i % 3, i, "f4") for i in range(200)]
    with ThreadPoolExecutor(8) as pool:
        for x, y in zip(inputs, pool.map(run, inputs), strict=True):
            assert np.array_equal(x, y)
