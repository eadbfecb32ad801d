"""The C export gives what Python does, bit for bit. `tests/helpers/c_twins.py` makes the comparisons."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

import xpuc
from tests.helpers import c_twins, level_zero
from tests.helpers.c_export import BAD_ARGUMENT, MODEL_FAULT, CError, Library, assert_same_bits
from tests.runtime.models import counting, sequence, signature, vector
from tests.tools.export.conftest import RELEASED
from xpuc.format.dtypes import DTYPES
from xpuc.format.manifest import Buffer, Check, Layout, Let, Program, Read, Symbol, TensorSpec, Tree, While
from xpuc.runtime.execution.interpreter import MOST_UNROLLED

DEVICES = ("cpu", "level_zero")


@pytest.fixture
def compared():
    level_zero.require_test_driver()
    c_twins.compared.clear()
    with c_twins.twinning():
        yield c_twins.compared


def recorded_inputs(name):
    with np.load(RELEASED / f"{name}.npz") as arrays:
        calls = {}
        for key in filter(lambda key: ".input." in key, arrays):
            calls.setdefault(key.partition(".")[0], []).append(arrays[key])
    return list(calls.values())


_OTHERS = ("inference", "external", "quantized", "float64", "training")


@pytest.mark.parametrize(
    ("name", "device"),
    [
        *product(("dynamic", "stateful", "control"), DEVICES),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in product(_OTHERS, DEVICES)),
    ],
)
def test_released_artifacts(compared, name, device):
    calls = recorded_inputs(name)
    with xpuc.load_compiled(RELEASED / f"{name}.xpu", device) as model:
        for _ in range(2):
            for inputs in calls:
                model(*inputs)
            model.reset()
    assert compared == {"results": 2 * len(calls)}


@pytest.mark.parametrize("device", ["cpu", pytest.param("level_zero", marks=pytest.mark.slow)])
def test_slices_submissions_and_long_loops(compared, device):
    """On `cpu` the kernels for GPUs are launched one by one. A GPU takes these launches for long ones."""
    artifact = xpuc.Artifact.load(RELEASED / "dynamic.xpu")
    variant = artifact.manifest.variants[1]
    program = variant.programs["main"].map_launches(lambda launch: replace(launch, work=2**38))
    first = replace(variant.programs["main"].launches[0], barrier=True)
    times = ("*", MOST_UNROLLED + 9, ("fequal", "tokens", 1))
    looping = replace(program, instructions=(*counting(times, first), *program.instructions))
    variants = (replace(variant, programs={"main": looping}),)
    with xpuc.load_compiled(
        replace(artifact, manifest=replace(artifact.manifest, variants=variants)), device
    ) as model:
        for shape in ((8, 300), (2, 1)):
            model(np.random.default_rng(0).integers(10, size=shape))
    assert compared == {"results": 2}


@pytest.mark.slow
def test_a_language_model(compared):
    with xpuc.load_language_model(RELEASED / "language.xpu", "level_zero") as model:
        assert "".join(model.generate("bad", max_new_tokens=6))
    assert compared["results"] > 2


class Everything(torch.nn.Module):
    """State that swaps, a fault, random numbers, a written input, and enough work for the player."""

    def __init__(self):
        super().__init__()
        self.register_buffer("old", torch.zeros(64))
        self.register_buffer("new", torch.randn(64))
        self.table, self.layer = torch.nn.Embedding(5, 64), torch.nn.Linear(64, 64)

    def forward(self, ids, count):
        rows = self.layer(self.table(ids))
        self.old, self.new = self.new, self.old + rows[0] + torch.rand(64)
        count += 1
        return rows, self.old + 0, ids.shape[0] // 2


@pytest.fixture(scope="module")
def everything():
    inputs, sizes = (torch.tensor([1, 2, 3]), torch.zeros(2)), ({0: torch.export.Dim("n")}, None)
    return xpuc.compile(Everything(), inputs, targets=["cpu", "intel-gpu"], dynamic_shapes=sizes)


@pytest.mark.parametrize("device", DEVICES)
def test_state_faults_seeds_and_threads(compared, everything, device, monkeypatch):
    monkeypatch.delenv("XPUC_THREADS", raising=False)
    count = np.zeros(4, "f4")[::2]
    with xpuc.load_compiled(everything, device) as model:
        for n in (3, 9000 if device == "cpu" else 90, 2):
            model(np.arange(2 * n)[::-2] % 5, count)
            with pytest.raises(xpuc.XpucError, match="out of range"):
                model(np.array([1, 5]), count)
        model.reset(seed=7)
        model(np.array([4, 0]), count)
    assert compared == {"results": 4, "failures": 3}


def test_a_result_may_be_the_next_input(released):
    with released("control").open("cpu") as model, released("control").open("cpu") as other:
        [result] = model.call_raw(np.full((4, 3), 1.0, "f4"))
        wanted = other(result.view().copy())
        assert_same_bits(model(result), wanted)


def test_threads_take_turns(released):
    x = np.ones(3, "f4")
    with released("stateful").open("cpu") as model, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: model.call_raw(x), range(200)))
        assert model(x)[1] == 201


# Programs without kernels, for all that the host computes.


def host_only(**entries):
    """Each entry point is a signature and its instructions."""
    artifact = xpuc.Artifact.load(RELEASED / "stateful.xpu")
    programs = {name: Program(code, tuple(range(len(sign.inputs)))) for name, (sign, code) in entries.items()}
    buffers = (Buffer("arena", 4096),) * 2
    variant = replace(
        artifact.manifest.variants[0], kernels=(), buffers=buffers, init=Program(()), programs=programs
    )
    signatures = {name: sign for name, (sign, _) in entries.items()}
    manifest = replace(
        artifact.manifest, signatures=signatures, weights=(), variants=(variant,), main=next(iter(entries))
    )
    return xpuc.Artifact(manifest, {}, {})


def computing(dtype, kind, expression):
    fields = {"result": Tree(kind, size="c"), "data_symbols": (Symbol("c", 0, None),)}
    code = Read("a", 0, dtype), Read("b", 1, dtype), Let("c", expression)
    return signature([vector("a", 1, dtype), vector("b", 1, dtype)], [], **fields), code


def test_sizes_are_computed_as_in_python(compared):
    integers = [0, 1, -1, 7, -3, 2**32, 2**62, 2**63 - 1, -(2**63)]
    reals = [0.0, -0.0, 0.5, -2.5, 3.5, 2e-7, 1e300, 2.0**63, -(2.0**63), np.inf, np.nan]
    cases = {name: ("int64", "size", (name, "a", "b")) for name in ("+", "*", "//", "%", "min", "max")}
    cases |= {name: ("float64", "size", (name, "a")) for name in ("trunc", "floor", "ceil", "round")}
    cases |= {name: ("float64", "truth", (name, "a", "b")) for name in ("fless", "fequal")}
    operators = ("fadd", "fmul", "fdiv", "fmin", "fmax", "pow", "ldexp")
    cases |= {name: ("float64", "real", (name, "a", "b")) for name in operators}
    cases |= {name: (name, "real", ("fmul", "a", 1)) for name in ("float16", "bfloat16", "float32")}
    cases |= {name: (name, "size", "a") for name in ("bool", "int8", "uint8", "int16", "int32")}
    artifact = host_only(**{name: computing(*case) for name, case in cases.items()})
    with xpuc.load_compiled(artifact, "cpu") as model, np.errstate(all="ignore"):
        for name, (dtype, _, _) in cases.items():
            values = np.array(reals if "float" in dtype else integers).astype(DTYPES[dtype])
            for pair in product(values[:, None], repeat=2):
                with suppress(xpuc.XpucError):
                    model.entry(name)(*pair)
    assert compared["results"] > 2000 and compared["failures"] > 200


HOSTILE = 'x"); abort(); /* */ ??/\n#error %s%n\\ é $name'


def test_shapes_checks_and_hostile_names(tmp_path):
    odd = signature(
        [vector(HOSTILE, ("+", ("*", 2, HOSTILE), 1)), TensorSpec("int", "int8", (HOSTILE, 2))],
        [],
        result=sequence("list", Tree("size", size="int")),
        symbols=(Symbol(HOSTILE, 1, 9),),
        checks=(Check(HOSTILE, "!=", 4, HOSTILE),),
        layouts=(Layout(1, (1, HOSTILE)),),
        data_symbols=(Symbol("int", 0, None),),
    )
    loop = Let("int", 0), While(("fless", "int", HOSTILE), (Let("int", ("+", "int", 1)),))
    linear = signature(
        [vector("x", ("+", ("*", 3, "n"), 2))],
        [],
        result=Tree("size", size="n"),
        symbols=(Symbol("n", 0, None),),
    )
    artifact = host_only(**{HOSTILE: (odd, (*loop, Check("int", "<", 7, HOSTILE))), "linear": (linear, ())})
    artifact.save(path := tmp_path / "3d & modèle.v2.xpu")
    library = Library(path, tmp_path / "a [folder]")
    assert library.name == "model_3d_mod_le_v2"

    def call(n, length=None, order="F"):
        return model(np.zeros(length or 2 * n + 1, "f4"), np.zeros((n, 2), "i1", order), entry=HOSTILE)

    with library.open("cpu") as model:
        assert call(3) == [3] and model(np.zeros(14, "f4"), entry="linear") == [4]
        for arguments, code, message in [
            ((3, 8), BAD_ARGUMENT, f"input '{HOSTILE}' has shape [8]"),
            ((10,), BAD_ARGUMENT, f"sets {HOSTILE} = 10, but the model was compiled for 1 <= {HOSTILE} <= 9"),
            ((4,), BAD_ARGUMENT, f"but {HOSTILE} = 4: {HOSTILE}"),
            ((3, 7, "C"), BAD_ARGUMENT, "'int' must have the strides [1, 3]"),
            ((8,), MODEL_FAULT, f"{HOSTILE} (int = 8)"),
        ]:
            with pytest.raises(CError) as caught:
                call(*arguments)
            assert caught.value.code == code and message in str(caught.value)
        with pytest.raises(CError, match=r"has shape \[15\]"):
            model(np.zeros(15, "f4"), entry="linear")
