"""Inputs and results beyond one allocation, calls that outgrow it, and axes beyond 32 bits."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import xpuc
from tests.compiler.test_limits import LIMIT, assert_fits, assert_splits
from tests.helpers import c_export, level_zero
from tests.helpers.archives import set_in_manifest
from tests.helpers.c_twins import compared, twinning
from tests.helpers.eager import TARGETS, assert_matches_eager, compile_checked, load
from tests.helpers.training import eager_step
from tests.pipelines.language import families
from xpuc.passes.splitting import split_tensors
from xpuc.runtime.execution.initialization import lasting_buffers
from xpuc.runtime.fit import working_bytes


def axes_of(cuts):
    return [cut.axis if cut.bounds else None for cut in cuts]


def mixed(scale, x, w, rows):
    x.add_(1)
    return (x * scale).T, x @ w, rows @ x, x[rows.argmax(1)], x


def mixed_inputs():
    return torch.randn(48), torch.randn(600, 48), torch.randn(48, 5), torch.randn(3, 600)


def test_inputs_and_results_in_parts_stay_one_array(tmp_path):
    inputs = mixed_inputs()
    strided = (inputs[0], torch.randn(48, 1200).T[::2], *inputs[2:])
    artifact = assert_splits(mixed, *inputs, further_inputs=[strided])
    (variant,) = artifact.manifest.variants
    (split,) = variant.programs["main"].splits
    assert axes_of(split.inputs) == [None, 0, None, None]
    assert axes_of(split.outputs) == [1, None, None, None, 0, 0]
    # By this an earlier reader skips the variant.
    assert "splits" in variant.features

    with load(artifact, "cpu") as run:
        kept = run.entry(on_device=[2])(*inputs)
        torch.testing.assert_close(
            torch.from_numpy(kept[2].numpy()), inputs[3] @ inputs[1], atol=1e-4, rtol=1e-4
        )
        with pytest.raises(xpuc.XpucError, match=r"'output0' is in parts.*DeviceTensor"):
            run.entry(on_device=True)(*inputs)

    for field, value in ("axis", 2), ("bounds.0", 1), ("bounds.1", 0), ("bounds.1", 601), ("buffers", [0]):
        artifact.save(tmp_path / "damaged.xpu")
        set_in_manifest(
            tmp_path / "damaged.xpu", f"variants.0.programs.main.splits.0.inputs.1.{field}", value
        )
        with pytest.raises(xpuc.XpucError, match="do not make it up"):
            xpuc.Artifact.load(tmp_path / "damaged.xpu")


class Logits(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 8), nn.Linear(8, 700)

    def forward(self, ids):
        hidden = self.table(ids).cumsum(1)
        return hidden, self.head(hidden).log_softmax(-1)


def ids_of(*shape):
    return torch.randint(50, shape)


def bounded(most):
    return ({0: Dim("batch", max=3), 1: Dim("tokens", max=most)},)


def kernels_of(artifact, launches):
    kernels = artifact.manifest.variants[0].kernels
    return [
        (bytes(artifact.modules[kernels[each.kernel].module]), each.groups, each.barrier) for each in launches
    ]


def test_only_the_calls_that_need_it_run_in_parts():
    # 23 rows of logits fit, and 24 do not.
    model, calls = Logits(), [(ids_of(*shape),) for shape in ((3, 40), (1, 23), (1, 24), (2, 2))]
    options = {"targets": ["cpu"], "dynamic_shapes": bounded(40)}
    artifact = assert_matches_eager(
        model, ids_of(2, 5), further_inputs=calls, max_allocation=LIMIT, **options
    )
    program = artifact.manifest.variants[0].programs["main"]
    assert [axes_of(program.split_at({"batch": 1, "tokens": n}).outputs) for n in (23, 24)] == [
        [None, None],
        [None, 2],
    ]
    whole = compile_checked(model, ids_of(2, 5), **options)
    (own,), (plain,) = artifact.manifest.variants, whole.manifest.variants
    first_form = program.at({"batch": 1, "tokens": 23}).instructions
    assert kernels_of(artifact, first_form) == kernels_of(whole, plain.programs["main"].instructions)
    assert working_bytes(own, artifact.manifest) == working_bytes(plain, whole.manifest)
    assert artifact.manifest.signatures == whole.manifest.signatures
    with load(artifact, "cpu") as run:
        for ids in ids_of(2, 2), ids_of(3, 40):
            with pytest.raises(xpuc.XpucError, match=r"aten\.embedding.*out of range"):
                run(ids + 50)


@pytest.mark.slow
@pytest.mark.parametrize("most", [None, 2**24], ids=["absent", "generous"])
def test_bounds_that_no_device_could_reach_change_nothing(most, tmp_path):
    model = Logits()
    for name, limit in ("a", None), ("b", LIMIT):
        options = {"targets": ["cpu"], "dynamic_shapes": bounded(most), "max_allocation": limit}
        (artifact := xpuc.compile(model, (ids_of(2, 5),), **options)).save(tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert artifact.manifest.variants[0].programs["main"].is_straight


@pytest.mark.parametrize(("words", "has_second_form"), [(50, False), (2500, True)])
def test_a_second_form_never_doubles_the_weights(monkeypatch, words, has_second_form):
    monkeypatch.setattr(split_tensors, "_MOST_COPIED", 0)
    model, options = Logits(), {"targets": ["cpu"], "dynamic_shapes": bounded(40)}
    model.table = nn.Embedding(words, 8)
    whole, limited = (
        xpuc.compile(model, (ids_of(2, 5),), max_allocation=limit, **options).manifest.variants[0]
        for limit in (None, 2 * LIMIT)
    )
    assert bool(limited.programs["main"].splits) == has_second_form
    own, held = (
        sum(each.buffers[index].nbytes for index in lasting_buffers(each)) for each in (whole, limited)
    )
    assert own <= held <= own * 1.25


def rows(n):
    return torch.randn(n, 64)


def attention(x):
    heads = x.view(-1, 8, 8).transpose(0, 1)
    return ((heads @ heads.mT).softmax(-1) @ heads).sum(0)


def selected(x):
    chosen = torch.cond(x.sum() > 0, lambda x: x.amax(1), lambda x: x.amin(1), (x,))
    return chosen[chosen.abs() > 2], x.tanh()


CALLS = {
    "an input": (lambda x: (x.sum(0), x.argmax(1), x @ x[:5].T), 1000),
    "an intermediate": (attention, 100),
    "a written input": (lambda x: x.mul_(2).flip(0), 1000),
    "branches and sizes from data": (selected, 1000),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_larger_calls_through_every_driver_and_in_c(name):
    (function, most), before = CALLS[name], compared.total()
    calls = [(rows(most).abs(),), (-rows(most - 1).abs(),), (rows(7),)]
    shapes = [{0: Dim("n", min=6, max=most)}]
    with twinning():
        artifact = assert_splits(
            function, rows(9), targets=TARGETS, dynamic_shapes=shapes, further_inputs=calls, tolerance=1e-4
        )
    assert compared.total() == before + 10
    assert_fits(artifact, n=most)


@pytest.mark.slow
def test_parts_through_every_driver_and_in_c():
    inputs, before = mixed_inputs(), compared.total()
    strided = (inputs[0], torch.randn(48, 1200).T[::2], *inputs[2:])
    with twinning():
        assert_splits(mixed, *inputs, targets=TARGETS, further_inputs=[strided])
    assert compared.total() == before + 6


@pytest.mark.slow
def test_all_logits_of_a_language_model():
    class AllLogits(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = families.build(
                "llama", hidden_size=64, num_hidden_layers=1, tie_word_embeddings=True
            )

        def forward(self, ids):
            return self.model(ids, use_cache=False).logits

    calls = [(ids_of(3, 40),), (ids_of(2, 39),)]
    artifact = assert_splits(AllLogits(), ids_of(2, 5), dynamic_shapes=bounded(40), further_inputs=calls)
    assert_fits(artifact, batch=3, tokens=40)


@pytest.mark.slow
def test_parts_of_every_type():
    def uses(z, flags, halves, nothing):
        return z * z, z.abs().sum(), ~flags, halves + 1, nothing * 2, torch.cat([flags, flags[:9]])

    inputs = (
        torch.randn(10_000, dtype=torch.complex64),
        torch.rand(70_000) > 0.5,
        torch.randn(40_000).bfloat16(),
    )
    with twinning():
        assert_splits(uses, *inputs, torch.ones(0, 3))


@pytest.mark.slow
def test_a_complex_number_is_never_cut_in_two():
    z, shapes = torch.randn(12_000, dtype=torch.complex64), [{0: Dim("n", max=12_000)}]
    artifact = assert_matches_eager(
        lambda z: z * 2, z[:9], targets=["cpu"], dynamic_shapes=shapes, max_allocation=LIMIT
    )
    assert not any(each.has_parts for each in artifact.manifest.variants[0].programs["main"].splits)


@pytest.mark.slow
def test_a_batch_in_parts_is_trained_on():
    model, loss, batch = nn.Linear(48, 40), functional.mse_loss, (torch.randn(600, 48), torch.randn(600, 40))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    artifact = xpuc.compile_training(
        model, loss, optimizer, batch[:1], batch[1], dynamic_shapes={}, targets=["cpu"], max_allocation=LIMIT
    )
    assert artifact.manifest.variants[0].programs["step"].splits
    with load(artifact, "cpu") as step:
        for _ in range(2):
            torch.testing.assert_close(step(*batch), eager_step(model, loss, optimizer, *batch))


class Doubling(nn.Module):
    def forward(self, x):
        return x * 2, x.sum(1)


@pytest.fixture(scope="module")
def doubling():
    shapes = ({0: Dim("n", max=1000)},)
    return xpuc.compile(
        Doubling(), (rows(9),), dynamic_shapes=shapes, targets=TARGETS[:2], max_allocation=LIMIT
    )


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "xpu"])
def test_sanitizers_find_nothing_in_calls_with_parts(doubling, device, tmp_path):
    doubling.save(tmp_path / "doubling.xpu")
    folder, source = (
        c_export.Library(tmp_path / "doubling.xpu").folder,
        Path(__file__).with_name("large_calls.c"),
    )
    program = c_export.link(folder, "doubling", folder / "program", source, flags=c_export.SANITIZED)
    # The drivers keep memory until the process ends, so the program counts the heap's bytes itself.
    environment = level_zero.environment() | {"ASAN_OPTIONS": "detect_leaks=0"}
    done = subprocess.run([program, folder, device], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["1000x64", "n:..1000x64"])
def test_the_commands_take_parts(cli, shape):
    torch.save(Doubling(), "model.pt")
    np.save("x.npy", x := rows(1000).numpy())
    cli(f"compile model.pt --input {shape} --target cpu --trust --max-allocation {LIMIT} -o model.xpu")
    cli("run model.xpu x.npy -o out.npz --device cpu")
    np.testing.assert_array_equal(np.load("out.npz")["output0"], x * 2)
    assert "output0" in cli("verify model.xpu model.pt --trust --input x.npy --device cpu").stdout
    assert "float32[" in cli("inspect model.xpu").stdout
    cli("inspect model.xpu --html page.html")
    assert "output0" in Path("page.html").read_text(encoding="utf-8")
    assert " mul\n" in cli("profile model.xpu x.npy --device cpu").stdout


# At full size.


def exported(function, *inputs, **options):
    """Compiling a module would first run it, with whatever memory eager takes."""

    class Function(nn.Module):
        def forward(self, x):
            return function(x)

    return torch.export.export(Function(), inputs, **options)


def assert_all_equal(actual, expected):
    """`expected` gives a range of the first axis, so that no whole copy is made."""
    step = max(2**26 // (actual.size // len(actual)), 1)
    assert all(
        np.array_equal(actual[n : n + step], expected(slice(n, n + step)))
        for n in range(0, len(actual), step)
    )


def noise(count):
    return np.resize(np.random.default_rng(0).integers(-3, 4, 1_000_003, np.int8), count)


@pytest.mark.slow
def test_an_axis_of_more_elements_than_32_bits_count():
    def uses(x):
        written = x.slice_scatter(x[:3] + 50, 0, 2**31, 2**31 + 3)
        return written * 2, x.sum(), x.argmax(), x[-3], x[x[:2].long() + 2**31]

    x = noise(2**31 + 1000)
    x[:3], x[2**31 + 77], x[-1] = (77, 5, -9), 100, 100
    with load(xpuc.compile(exported(uses, torch.from_numpy(x)), targets=["cpu"]), "cpu") as run:
        doubled, *others = run(x)
    assert [each.tolist() for each in others] == [
        x.sum(dtype=np.int64),
        2**31 + 77,
        x[-3],
        [100, x[2**31 + 5]],
    ]
    x[2**31 : 2**31 + 3] = x[:3] + 50
    assert doubled.shape == x.shape
    assert_all_equal(doubled, lambda part: x[part] * 2)


@pytest.mark.slow
def test_a_call_with_a_result_of_over_4_gib(tmp_path):
    def outer(x):
        return x * (torch.arange(2**15) % 251).half()

    x = torch.from_numpy(noise(2**16 + 10)).half()[:, None]
    program = exported(outer, x[:4], dynamic_shapes=({0: Dim("n", max=len(x))},))
    artifact, x = xpuc.compile(program, targets=["cpu", "dg2"]), x.numpy()
    assert_fits(artifact, 2**32 - 2**13, n=len(x))

    def check(result):
        assert result.shape == (len(x), 2**15)
        table = outer(torch.arange(-3, 4).half()[:, None]).numpy().view(np.int16)
        assert_all_equal(result.view(np.int16), lambda part: table[x[part, 0].astype(int) + 3])

    with load(artifact, "cpu") as run:
        check(run(x))
    with c_export.Library(artifact, tmp_path, targets=["cpu"]).open("cpu") as model:
        check(model.call_raw(x)[0].view())
