"""`torch.compile(model, backend="xpuc")` in a loop that is otherwise PyTorch's."""

import copy
import re
from importlib.metadata import EntryPoint

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import xpuc
from tests.helpers.eager import assert_same
from tests.helpers.level_zero import ROOT, require_test_driver
from tests.helpers.training import eager_step
from tests.helpers.vulkan import require_vulkan
from xpuc.runtime.drivers.opencl.device import OpenCLBuffer, OpenCLRecording
from xpuc.runtime.execution import loans
from xpuc.support.errors import warn_once
from xpuc.torch.backend import compile_graph, programs, saved


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def compilations(monkeypatch):
    found, compile_model = [], programs.compile_model
    monkeypatch.setattr(programs, "compile_model", lambda *args: found.append(args) or compile_model(*args))
    return found


def compiled(model, dynamic=None, **options):
    """Dynamo counts the recompilations of all modules of a class together."""
    torch._dynamo.reset_code_caches()
    return torch.compile(model, backend="xpuc", dynamic=dynamic, options={"device": "cpu"} | options)


def mlp(width=16):
    return nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 3))


def assert_trains_alike(model, batches, tolerance=1e-4, **options):
    twin = copy.deepcopy(model)
    steps = [
        (each, functional.cross_entropy, torch.optim.SGD(each.parameters(), lr=0.1))
        for each in (model, compiled(twin, **options))
    ]
    for x in batches:
        y = torch.randint(3, x.shape[:1])
        expected, actual = (eager_step(*step, x, y) for step in steps)
        assert_same(actual, expected, "the loss", tolerance)
    for name, value in model.state_dict().items():
        assert_same(twin.state_dict()[name], value, name, tolerance)


def assert_same_gradients(function, run, *inputs):
    found = []
    for each in (run, function):
        leaves = [x.clone().requires_grad_() for x in inputs]
        result = each(*leaves)
        result.square().sum().backward()
        found.append([result.detach(), *(x.grad for x in leaves)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_the_entry_point():
    section = r'\[project.entry-points.torch_dynamo_backends]\nxpuc = "(.*)"'
    (declared,) = re.findall(section, (ROOT / "pyproject.toml").read_text())
    assert EntryPoint("xpuc", declared, "").load() is compile_graph


@pytest.mark.slow
def test_a_convolutional_network_with_any_batch(compilations):
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Upsample(scale_factor=2), nn.Flatten(), nn.Linear(96, 3)),
    )
    batches = [torch.randn(batch, 3, 8, 6) for batch in (5, 7, 2)]
    torch._dynamo.maybe_mark_dynamic(batches[0], 0)
    assert_trains_alike(model, batches)
    assert len(compilations) == 2


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("device", "target", "precision"), [("level_zero", "dg2", None), ("vulkan", None, "fp16")]
)
def test_the_other_drivers(device, target, precision):
    require_vulkan() if device == "vulkan" else require_test_driver()
    batches, tolerance = torch.randn(2, 5, 8), 4e-3 if precision else 1e-4
    assert_trains_alike(mlp(), batches, tolerance, device=device, target=target, precision=precision)


@pytest.mark.slow
def test_attention_with_dynamic_sizes(compilations):
    def attend(x):
        heads = x.view(2, x.shape[1], 2, 4).transpose(1, 2)
        return functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)

    run = compiled(attend, dynamic=True)
    for length in (5, 9):
        assert_same_gradients(attend, run, torch.randn(2, length, 8))
    assert len(compilations) == 2


@pytest.mark.slow
def test_a_transformer_layer_in_inference(compilations):
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 3, 8)
    padding = torch.tensor([[False, False, True], [False] * 3])
    with torch.no_grad():
        assert_same(compiled(layer)(x, None, padding), layer(x, None, padding), "the result")
    assert len(compilations) == 1


def test_sizes_and_numbers_that_change(compilations):
    def scale(x, factor):
        return x * factor / x.shape[0]

    run = compiled(scale)
    for length, factor, count in [(4, 2, 1), (5, 3, 2), (9, 7, 2), (3, -2, 3), (6, -5, 3)]:
        x = torch.randn(length)
        torch.testing.assert_close(run(x, factor), scale(x, factor))
        assert len(compilations) == count


@pytest.mark.parametrize("target", ["cpu", "intel-gpu"])
def test_activations_stay_on_the_device_and_a_cpu_copies_nothing(target, monkeypatch):
    model, x = mlp(512), torch.randn(256, 8)
    run = compiled(model, target=target)
    run(x).sum().backward()
    moved = []

    def count(kind, method, arrays):
        original = getattr(kind, method)

        def counting(self, *args):
            moved.extend(each.nbytes for each in arrays(*args))
            original(self, *args)

        monkeypatch.setattr(kind, method, counting)

    count(OpenCLRecording, "run", lambda uploads, downloads: [*uploads, *downloads])
    count(OpenCLBuffer, "read", lambda array: [array])
    count(OpenCLBuffer, "write", lambda array: [array])
    y = run(x)
    y.sum().backward()
    weights = sum(each.nbytes for each in model.parameters())
    if target == "cpu":
        assert not moved
    else:
        assert 2 * weights < sum(moved) <= 3 * weights + 2 * x.nbytes + 2 * y.nbytes < 256 * 512


def test_the_kernels_see_every_change_to_a_weight_and_any_kind_of_input():
    model, x = mlp(), torch.randn(6, 8)
    run = compiled(model, dynamic=False)
    for batch in (x[:5], x[1:], x[:5]):
        model[0].weight.data.add_(1)
        model[2].bias.data = torch.randn(4)[1:]
        results = [each(batch) for each in (run, model)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), model[0].weight) for y in results))


def test_large_temporaries_last_for_one_call(monkeypatch):
    monkeypatch.setattr(loans, "_LARGE", 1)
    assert_trains_alike(mlp(), torch.randn(2, 5, 8))


def test_several_forward_passes_and_a_retained_graph():
    model, (a, b) = mlp(), torch.randn(2, 5, 8)
    found = []
    for run in (compiled(model), model):
        model.zero_grad()
        run(a).sum().backward()
        first, second = run(a).square().sum(), run(b).square().sum()
        with torch.no_grad():
            inferred = run(a + b)
        first.backward(retain_graph=True)
        (first + second).backward()
        found.append([inferred, *(each.grad for each in model.parameters())])
        assert not saved._deposits
    torch.testing.assert_close(*found)


def test_dropout_follows_the_seed_even_in_a_checkpointed_block():
    def drop(x):
        return functional.dropout(x.exp(), 0.5)

    run = compiled(lambda x: checkpoint(drop, x, use_reentrant=False))
    x = torch.zeros(256, requires_grad=True)
    torch.manual_seed(1)
    first, second = run(x), run(x)
    torch.manual_seed(1)
    assert torch.equal(run(x), first) and not torch.equal(first, second)
    assert 96 < first.count_nonzero() < 160
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


def test_results_keep_their_strides_and_their_aliases():
    def views(x, counter):
        counter += 1
        y = x * 2
        return x[1:].t(), y, y[0], x.t() + 1, torch.tensor([1.0, 2.0]) * counter

    x, counter = torch.randn(3, 4), torch.zeros(())
    with torch.inference_mode():
        actual = compiled(views)(x, counter)
    torch.testing.assert_close(actual, views(x, torch.zeros(())), check_stride=True)
    assert counter == 1
    assert actual[0].data_ptr() == x[1].data_ptr() and actual[1].data_ptr() == actual[2].data_ptr()


def test_a_second_compilation_comes_from_the_disk(empty_cache, compilations):
    def scaled(factor):
        return lambda x: x * torch.tensor([factor, 1.0] * 8)

    x = torch.ones(16)
    for factor, options, count in [(2.0, {}, 1), (2.0, {}, 1), (3.0, {}, 2), (3.0, {"fp64": "error"}, 3)]:
        assert compiled(scaled(factor), dynamic=False, **options)(x)[0] == factor
        assert len(compilations) == count


def test_what_stays_in_pytorch_is_named_once(caplog, compilations):
    def loss(x):
        y = x.tanh()
        return y[y > 0].sum()

    def looping(x):
        for _ in range(2):
            x = x[x.nonzero()[:, 0]]
        return x

    warn_once.cache_clear()
    torch.compile(lambda x: x.nonzero() + 1, backend="eager")(torch.ones(2))
    run = compiled(loss)
    for _ in range(2):
        assert_same_gradients(loss, run, torch.tensor([1.0, -1.0, 2.0]))
    compiled(looping)(torch.ones(2))
    first, second = (record.message for record in caplog.records if record.name == "xpuc")
    assert "stays in PyTorch" in first and f"test_backend.py:{loss.__code__.co_firstlineno + 2}" in first
    assert "all of looping()" in second and compilations


def test_factorizations_keep_their_checks_and_gradients():
    def score(a, b):
        return (torch.linalg.inv(a) * torch.linalg.det(a) * torch.linalg.det(b)).sin().sum()

    torch.manual_seed(0)
    a, b = ((torch.eye(3, 4) + torch.randn(3, 4) / 4).requires_grad_() for _ in range(2))
    found, wanted = (
        torch.autograd.grad(each(a[:, :3].contiguous(), b[:, :3]), (a, b))
        for each in (compiled(score), score)
    )
    torch.testing.assert_close(found, wanted)
    with pytest.raises(xpuc.XpucError, match="singular"):
        compiled(score)(a[:, :3] * 0, b[:, :3])


def test_refusals():
    def decompose(x):
        return torch.linalg.eigvals(x).real

    with pytest.raises(xpuc.XpucError, match=r"linalg_eig.* test_backend.py:\d+ in decompose"):
        compiled(decompose)(torch.eye(3))
    with pytest.raises(xpuc.XpucError, match="no option 'devise'"):
        compiled(decompose, devise="cpu")(torch.eye(3))
    with pytest.raises(xpuc.XpucError, match="lies otherwise on the device"):
        compiled(lambda x: x.as_strided((2,), (1,), 2) + 1)(torch.arange(8.0)[2:])


@pytest.mark.slow
def test_embedding_bags_in_each_mode():
    def bags(table, weights, indices, offsets):
        options = [
            {"mode": "mean"},
            {"mode": "max"},
            {"mode": "max", "padding_idx": 2, "include_last_offset": True},
            {"mode": "mean", "padding_idx": 2, "include_last_offset": True},
            {"mode": "sum", "padding_idx": 2, "per_sample_weights": weights},
        ]
        return torch.cat(
            [functional.embedding_bag(indices, table, offsets, **each) for each in options]
        ).sin()

    given = torch.tensor([1, 2, 4, 4, 2, 0, 3]), torch.tensor([0, 4, 4, 5, 7])
    table, weights = torch.randn(5, 3, requires_grad=True), torch.randn(7, requires_grad=True)
    found, wanted = (each(table, weights, *given) for each in (compiled(bags), bags))
    assert_same(found.detach(), wanted.detach())
    assert_same(*(torch.autograd.grad(each.sum(), (table, weights)) for each in (found, wanted)))
    with torch.no_grad():
        assert_same(compiled(bags)(table, weights, *given), wanted.detach())
