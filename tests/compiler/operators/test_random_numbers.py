"""The generator against its published answers, and each distribution by its properties."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import xpuc
from tests.helpers.eager import TARGETS, assert_same, compile_checked, load

COUNT = 20_000


def philox(counter, key):
    (a, b, c, d), (k0, k1) = counter, key
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(a * 0xD2511F53, 2**32), divmod(c * 0xCD9E8D57, 2**32)
        a, b, c, d = high1 ^ b ^ k0, low1, high0 ^ d ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return a, b, c, d


def seeded(artifact, seed, target="cpu"):
    with load(artifact, target) as run:
        return xpuc.load_compiled(artifact, device=run.device, target=target, seed=seed)


def test_the_reference_gives_the_known_answers_of_random123():
    assert philox([0] * 4, [0] * 2) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    assert philox([2**32 - 1] * 4, [2**32 - 1] * 2) == (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)
    pi = [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], [0xA4093822, 0x299F31D0]
    assert philox(*pi) == (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)


def test_every_driver_draws_the_reference_stream_at_any_size():
    def model(x):
        return [torch.randint_like(x, -(2**63), 2**63 - 1) for _ in range(2)]

    shapes = [{0: torch.export.Dim("rows")}]
    artifact = compile_checked(model, torch.zeros(4, 3, dtype=torch.int64), dynamic_shapes=shapes)
    for target in TARGETS:
        with seeded(artifact, 0xF99F31D0_A4093822, target) as run:
            for call, rows in enumerate([4, 23, 1]):
                for draw, bits in enumerate(run(np.zeros((rows, 3), np.int64))):
                    words = [philox([at, draw, call, 0], [0xA4093822, 0xF99F31D0]) for at in range(rows * 3)]
                    assert bits.view(np.uint32).reshape(-1, 2).tolist() == [list(each[:2]) for each in words]


DISTRIBUTIONS = {
    "uniform_": lambda x: x.clone().uniform_(-3, 5),
    "randn": lambda x: torch.randn(x.shape),
    "randn in float64": lambda x: torch.randn(x.shape, dtype=torch.float64),
    "normal of tensors": lambda x: torch.normal(x, x * 2),
    "exponential_": lambda x: x.clone().exponential_(2),
    "randint of a wide range": lambda x: torch.randint(-(2**61), 3 * 2**61, x.shape),
    "randint_like": lambda x: torch.randint_like(x, -3, 4),
    "random_": lambda x: x.to(torch.uint8).random_(),
    "bernoulli": lambda x: torch.bernoulli(x * 0.3),
    "dropout": lambda x: F.dropout(x, 0.25),
    "multinomial": lambda x: torch.multinomial(x[:, None] * torch.arange(4), 1)[:, 0],
    "multinomial with replacement": lambda x: torch.multinomial(x[:4] * torch.arange(4), COUNT, True),
}
"""`make conformance` has the others."""


@pytest.fixture(scope="module")
def samples():
    """Two calls' draws from each distribution, on a target without float64."""
    x = torch.ones(COUNT)
    artifact = compile_checked(
        lambda x: {name: draw(x) for name, draw in DISTRIBUTIONS.items()}, x, targets=["intel-gpu"]
    )
    with seeded(artifact, 1, "intel-gpu") as run:
        return run(x), run(x)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_the_distribution_is_pytorchs(name, samples):
    actual, expected = samples[0][name], DISTRIBUTIONS[name](torch.ones(COUNT))
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = (each.double().round(decimals=5).sort().values for each in (actual, expected))
    assert actual.isfinite().all()
    # Kolmogorov and Smirnov's test, which equal distributions fail once in a million.
    points = torch.cat([actual, expected])
    below = [torch.searchsorted(each, points, right=True) for each in (actual, expected)]
    assert (below[0] - below[1]).abs().max() < 2.7 * math.sqrt(2 * COUNT)
    if len(expected.unique()) < 10:
        assert_same(actual.unique(), expected.unique(), tolerance=1e-5)


def test_calls_operators_and_neighbours_are_independent(samples):
    series = [each.double() for call in samples for each in call.values()]
    series += [each.roll(1) for each in series]
    above = torch.stack([each > each.quantile(0.3).lerp(each.quantile(0.95), 0.5) for each in series])
    correlations = above[above.any(1)].double().corrcoef().fill_diagonal_(0)
    assert correlations.abs().max() < 5.5 / math.sqrt(COUNT)


def test_choices_without_replacement_do_not_repeat():
    x = torch.tensor([0, 1, 2, 0, 3, 4.0])
    artifact = compile_checked(lambda x: (torch.randperm(50), x.multinomial(4)), x, targets=["cpu"])
    with seeded(artifact, 3) as run:
        order, chosen = (each.tolist() for each in run(x))
    assert order != sorted(order) == list(range(50)) and sorted(chosen) == [1, 2, 4, 5]


def test_halves_never_round_up_to_the_bound():
    def model(x):
        return torch.rand_like(x), torch.rand_like(x.half()), x.clone().uniform_(0.5, 1)

    x = torch.ones(COUNT, dtype=torch.bfloat16)
    with seeded(compile_checked(model, x, targets=["cpu"]), 2) as run:
        assert all(each.min() >= 0 and 0.99 < each.max() < 1 for each in run(x))


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(64))

    def forward(self, x):
        return x + F.dropout(self.weight) + torch.rand(64)

    def again(self, x):
        return self.forward(x)


def test_a_seed_fixes_the_stream_that_entry_points_share_and_reset_restarts(tmp_path):
    x = torch.zeros(64)
    artifact = compile_checked(Noisy(), x, targets=["cpu"], entries={"again": xpuc.Entry((x,))})
    artifact.save(tmp_path / "noisy.xpu", external_weights=True)
    with seeded(artifact, 5) as run, xpuc.load_compiled(tmp_path / "noisy.xpu", "cpu", seed=5) as twin:
        stream = [run(x), run(x)]
        assert not stream[0].equal(stream[1])
        assert_same([twin(x), twin.entry("again")(x)], stream, tolerance=0)
        run.reset()
        assert run(x).equal(stream[0])
        assert list(run.state_dict()) == ["weight"]
    with seeded(artifact, 6) as other, load(artifact, "cpu") as first, load(artifact, "cpu") as second:
        assert not other(x).equal(stream[0]) and not first(x).equal(second(x))
    for seed in (-1, 2**64, 1.5, "1"):
        with pytest.raises(xpuc.XpucError, match="cannot be a seed"):
            xpuc.load_compiled(artifact, "cpu", seed=seed)


def test_parameters_out_of_range_are_errors():
    def model(p, weights, std):
        return p.bernoulli(), weights.multinomial(1), torch.normal(0.0, std)

    good = [torch.full((3,), 0.5) for _ in range(3)]
    with load(compile_checked(model, *good, targets=["cpu"]), "cpu") as run:
        for place, value, fault in [(0, 1.5, "bernoulli"), (1, 0.0, "multinomial"), (2, -1.0, "normal")]:
            with pytest.raises(xpuc.XpucError, match=f"aten.{fault}: "):
                run(*good[:place], torch.full((3,), value), *good[place + 1 :])


def test_the_command_takes_a_seed(cli):
    class Noisy(torch.nn.Module):
        def forward(self, x):
            return x + torch.rand_like(x)

    x = np.zeros(8, np.float32)
    np.save("x.npy", x)
    xpuc.compile(Noisy(), (torch.from_numpy(x),), targets=["cpu"]).save("model.xpu")
    cli("run model.xpu x.npy --device cpu --seed 7 -o out.npy")
    with xpuc.load_compiled("model.xpu", device="cpu", seed=7) as run:
        assert np.array_equal(np.load("out.npy"), run(x))
    assert "cannot be a seed" in cli("run model.xpu x.npy --seed -1", status=1).stderr
