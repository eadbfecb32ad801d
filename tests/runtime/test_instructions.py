"""Programs with reads, branches and loops, assembled by hand from fake kernels and from compiled ones."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from tests.helpers.eager import TARGETS, compile_checked, load
from tests.runtime.models import (
    accumulator,
    add,
    assemble,
    branching,
    counting,
    launch,
    sequence,
    signature,
    vector,
    with_variants,
)
from xpuc import XpucError, load_compiled
from xpuc.format.dtypes import DTYPES
from xpuc.format.manifest import Buffer, Check, Copy, Let, Program, Read, Symbol, Tree, Update, Weight, While
from xpuc.runtime.drivers.protocol import Dispatch
from xpuc.runtime.execution.interpreter import MOST_UNROLLED
from xpuc.runtime.execution.recorder import LATER_RECORDINGS_KEPT

X = np.arange(1, 301, dtype="f4")
IDS = np.array([1, 2])


def check_branching(run, n, x=X):
    start, scaled, is_any = run(x, np.array([n]))
    assert_array_equal(start, 4 * x[:4])
    assert_array_equal(scaled, (2 + n % 4) * x[:n], strict=True)
    assert is_any is (n > 0)


def live(machine):
    return [recording for recording in machine.device.recordings if not recording.closed]


def test_sizes_branches_and_loops_follow_the_data(machine):
    run = load_compiled(branching())
    for n in (0, 3, 250, 0, 2, 300, 3):
        check_branching(run, n)


@pytest.fixture(scope="module")
def compiled():
    """`branching`, over the compiler's kernel for a sum."""
    sizes = [{0: torch.export.Dim("m")}] * 2
    artifact = compile_checked(torch.add, *torch.ones(2, 9), targets=(*TARGETS, "dg2"), dynamic_shapes=sizes)

    def assembled(variant):
        [template] = variant.programs["main"].launches

        def add(left, right, result, n):
            def at(size):
                return tuple(map(at, size)) if isinstance(size, tuple) else n if size == "m" else size

            sized = {
                name: at(getattr(template, name)) for name in ("scalars", "groups", "work", "iterations")
            }
            writes = ((result, at(template.writes[0][1])),)
            return replace(template, buffers=(left, right, result), writes=writes, barrier=True, **sized)

        [own] = branching(add).manifest.variants
        return replace(variant, buffers=own.buffers, programs=own.programs)

    variants = tuple(map(assembled, artifact.manifest.variants))
    return replace(artifact, manifest=replace(branching().manifest, variants=variants))


@pytest.mark.parametrize("target", [*TARGETS, "dg2"])
def test_they_do_on_every_driver(compiled, target):
    with load(compiled, target) as run:
        for n in (0, 3, 250, 0, 2, 300, 3):
            check_branching(run, n)
        for n in (0, 7):
            start, scaled, _ = run.entry(on_device=True)(X, np.array([n]))
            assert_array_equal(scaled.numpy(), (2 + n % 4) * X[:n])
            assert_array_equal(run(start, np.array([2]))[1], 16 * X[:2])
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: check_branching(run, n), range(12)))


def test_only_a_stretch_with_new_sizes_is_recorded_and_few_are_kept(machine):
    run = load_compiled(branching())
    for _ in range(2):
        check_branching(run, 299)
    first, device = live(machine)[-1], machine.device
    for n in range(299):
        recordings, submissions = len(device.recordings), device.submissions
        for _ in range(2):
            check_branching(run, n)
        assert (len(device.recordings), device.submissions) == (recordings + 1, submissions + 4)
    assert not first.closed and len(live(machine)) == 1 + LATER_RECORDINGS_KEPT


def test_a_failed_check_gives_its_symbols(machine):
    run = load_compiled(branching())
    with pytest.raises(XpucError, match=r"^more than there are \(m = 300, n = 301\)$"):
        run(X, np.array([301]))
    check_branching(run, 5)


def test_a_lack_of_memory_in_the_middle_leaves_the_model_usable(machine):
    machine.install({"memory": 2**20})
    run = load_compiled(branching())
    with pytest.raises(XpucError, match="out of device memory"):
        run(np.ones(150_000, "f4"), np.array([150_000]))
    check_branching(run, 5)
    assert machine.device.used < 2**13


def repeating():
    """(n + 1) * x, by a loop over the length of another input."""
    instructions = (Copy(0, 2, 16), *counting("n", add(2, 0, 2, 4)))
    sign = signature([vector("x"), vector("steps", "n")], [vector("y")], symbols=(Symbol("n", 0, None),))
    buffers = [Buffer("arena", each) for each in (16, ("*", 4, "n"), 16)]
    return assemble(sign, buffers, Program(instructions, (0, 1), (2,)))


@pytest.mark.parametrize(("n", "pieces"), [(0, 1), (100, 1), (2 * MOST_UNROLLED + 9, 3)])
def test_a_loop_that_the_host_can_count_is_unrolled(machine, n, pieces):
    run = load_compiled(repeating())
    for _ in range(2):
        assert_array_equal(run(X[:4], np.zeros(n, "f4")), (n + 1) * X[:4])
    assert (machine.device.submissions, len(machine.device.recordings)) == (2 * pieces, pieces)


def test_a_loop_on_a_float_replays_its_body(machine):
    """It doubles x until the first element reaches a limit, and gives that and the count."""
    body = (add(0, 0, 0, 4), Read("first", 0, "float32"), Let("i", ("+", "i", 1)))
    instructions = (Let("i", 0), Read("first", 0, "float32"), Read("limit", 1, "bfloat16"))
    result = sequence("list", Tree("real", size=("fdiv", "first", 2)), Tree("size", size="i"))
    fields = {"result": result, "data_symbols": (Symbol("first", 0, None), Symbol("i", 0, None))}
    sign = signature([vector("x"), vector("limit", 1, "bfloat16")], [], **fields)
    program = Program((*instructions, While(("fless", "first", "limit"), body)), (0, 1))
    run = load_compiled(assemble(sign, [Buffer("arena", 16)] * 2, program))
    assert repr(run(X[2:6] / 2, np.array([1000], DTYPES["bfloat16"]))) == "[768.0, 10]"
    assert (machine.device.submissions, len(machine.device.recordings)) == (11, 2)
    assert np.isnan(run(X[:4] * np.nan, np.array([1], DTYPES["bfloat16"]))[0])


@pytest.mark.parametrize(
    ("dtype", "value", "size", "wanted"),
    [
        ("bool", True, "v", 1),
        ("int8", -3, "v", -3),
        ("int64", 2**63 - 1, "v", 2**63 - 1),
        ("float16", 2.5, ("ceil", "v"), 3),
        ("float64", 0.5, ("fequal", "v", ("ldexp", 1, -1)), 1),
        ("float32", np.nan, ("fequal", "v", "v"), 0),
        ("float32", np.nan, ("trunc", "v"), "not a number"),
        ("float32", np.inf, ("floor", "v"), "too large"),
        ("int64", 2**62, ("*", 2, "v"), "past int64"),
        ("int32", 0, ("//", 1, "v"), "divides by zero"),
    ],
)
def test_what_a_read_gives(machine, dtype, value, size, wanted):
    fields = {"result": Tree("size", size="n"), "data_symbols": (Symbol("n", 0, None),)}
    program = Program((Read("v", 0, dtype), Let("n", size)), (0,))
    run = load_compiled(
        assemble(signature([vector("x", 1, dtype)], [], **fields), [Buffer("arena", 8)], program)
    )
    if isinstance(wanted, str):
        with pytest.raises(XpucError, match=wanted):
            run(np.array([value], dtype))
    else:
        assert repr(run(np.array([value], dtype))) == repr(wanted)


def accumulating(*middle):
    """`accumulator`, which reads its first index as n, and then does `middle`, between its launches."""
    artifact = accumulator()
    program = artifact.manifest.variants[0].programs["main"]
    gather, total = program.instructions
    program = replace(program, instructions=(gather, Read("n", 3, "int64"), *middle, total))
    return with_variants(artifact, {"programs": {"main": program}})


def test_a_fault_or_a_check_in_the_middle_changes_no_state(machine):
    run = load_compiled(accumulating(Check("n", "!=", 0, "the first")))
    run(IDS)
    before = machine.device.submissions
    with pytest.raises(XpucError, match="index out of range"):
        run(np.array([0, 3]))
    assert machine.device.submissions == before + 2  # The second puts the state back.
    with pytest.raises(XpucError, match="the first"):
        run(np.array([0, 1]))
    assert_array_equal(run(IDS)[1], [20.5, 200.25])


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("body", [(), (launch("copy", (4, 5), 8),), (Read("m", 3, "int64"),)])
def test_ctrl_c_ends_an_endless_loop(machine, body, on_device):
    run = load_compiled(accumulating(While(("+", "n", -1), body)))
    run(IDS)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        run.entry(on_device=on_device)(np.array([0, 1]))
    assert_array_equal(run(IDS)[1], [20.5, 200.25])


def test_ctrl_c_waits_for_a_long_loop_that_writes_state_in_place(machine, monkeypatch):
    n, total = MOST_UNROLLED + 5, Weight("total", "float32", (4,), "float32", mutable=True)
    program = Program(counting(n, add(0, 1, 0, 4)), (1,), (), (Update(0, 0),))
    buffers = [Buffer("weight", 16, "total"), Buffer("arena", 16)]
    sign = signature([vector("x")], [], result=Tree("constant"))
    run = load_compiled(assemble(sign, buffers, program, [total], {"total": np.zeros(4, "f4")}))
    [first] = live(machine)
    pressing = Dispatch(lambda: signal.raise_signal(signal.SIGINT), (), (0,), (1, 1, 1))
    monkeypatch.setattr(first, "commands", [*first.commands, pressing])
    with pytest.raises(KeyboardInterrupt):
        run(X[:4])
    assert_array_equal(run.state_dict()["total"], n * X[:4])


@pytest.mark.parametrize("on_device", [False, True])
def test_a_mutated_input_takes_its_value_from_the_last_stretch(machine, on_device):
    instructions = (Read("n", 1, "int64"), Copy(0, 2, 16), *counting("n", add(2, 0, 2, 4)))
    fields = {"mutations": ((0, 0),), "result": Tree("constant")}
    sign = signature([vector("x"), vector("n", 1, "int64")], [vector("new_x")], **fields)
    run = load_compiled(assemble(sign, [Buffer("arena", 16)] * 3, Program(instructions, (0, 1), (2,))))
    x = X[:4].copy()
    if on_device:
        x = load_compiled(repeating(), run).entry(on_device=True)(x, X[:0])
    run(x, np.array([2]))
    assert_array_equal(np.asarray(x), 3 * X[:4])
