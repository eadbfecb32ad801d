"""`torch.distributions`, with its checks of arguments on, as they are by default."""

import math

import pytest
import torch
from torch import distributions as D

import xpuc
from tests.compiler.idioms.modules import assert_matches, assert_trains_alike, mlp, module
from tests.helpers.eager import assert_same, compile_checked

FAMILIES = {
    "normal": lambda a, b: D.Independent(D.Normal(a, b), 1),
    "categorical": lambda a, b: D.Categorical(logits=a),
    "bernoulli": lambda a, b: D.Bernoulli(logits=a),
    "beta": lambda a, b: D.Beta(a, b),
    "one-hot": lambda a, b: D.OneHotCategorical(probs=a),
    "uniform": lambda a, b: D.Uniform(-a, b),
    "laplace": lambda a, b: D.Laplace(a, b),
    "exponential": lambda a, b: D.Exponential(a),
    "log-normal": lambda a, b: D.LogNormal(a, b / 4),
    "gamma": lambda a, b: D.Gamma(a, b),
    "dirichlet": lambda a, b: D.Dirichlet(a),
    "poisson": lambda a, b: D.Poisson(a**3 * 4),
    "student": lambda a, b: D.StudentT(a + 6, a, b),
    "gumbel": lambda a, b: D.Gumbel(a, b),
    "geometric": lambda a, b: D.Geometric(logits=a),
    "negative binomial": lambda a, b: D.NegativeBinomial(b * 5, logits=a),
    "mixture": lambda a, b: D.MixtureSameFamily(D.Categorical(logits=a), D.Normal(a, b)),
    "squashed": lambda a, b: D.TransformedDistribution(D.Normal(a / 4, b / 4), D.TanhTransform()),
}
NAMES = list(FAMILIES)
GROUPS = [NAMES[:4], NAMES[4:11], NAMES[11:]]
A, B = torch.tensor([[0.3, 1.0, 2.5], [1.4, 4.0, 0.8]]), torch.tensor([[0.5, 2.0, 1.0], [3.0, 0.7, 1.2]])


def if_defined(compute, *args):
    try:
        return compute(*args)
    except NotImplementedError:
        return None


@pytest.mark.parametrize("names", GROUPS)
@pytest.mark.slow
def test_densities_entropies_and_divergences(names):
    def measures(a, b, values):
        pairs = [(FAMILIES[name](a, b), FAMILIES[name](a + 0.5, b * 2)) for name in names]
        return [
            (p.log_prob(value), if_defined(p.entropy), if_defined(D.kl_divergence, p, q))
            for (p, q), value in zip(pairs, values, strict=True)
        ]

    assert_matches(measures, A, B, [FAMILIES[name](A, B).sample() for name in names], tolerance=2e-4)


@pytest.mark.parametrize("names", GROUPS)
@pytest.mark.slow
def test_samples_are_distributed_as_pytorchs(names):
    count = 8000

    def draw(a, b):
        families = [FAMILIES[name](a, b) for name in names]
        return [(each.rsample if each.has_rsample else each.sample)((count,)) for each in families]

    with xpuc.load_compiled(compile_checked(draw, A, B, targets=["cpu"]), "cpu", seed=1) as run:
        for name, found, wanted in zip(names, run(A, B), draw(A, B), strict=True):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), name
            # Kolmogorov and Smirnov's test, which equal distributions fail once in a million.
            found, wanted = (
                each.reshape(count, -1).t().sort().values.contiguous() for each in (found, wanted)
            )
            below = [torch.searchsorted(each, wanted, right=True) for each in (found, wanted)]
            assert (below[0] - below[1]).abs().max() < math.sqrt(count * math.log(2e6)), name


@pytest.mark.slow
def test_training_a_policy():
    def forward(self, x):
        policy = D.Normal(self.net(x), self.log_std.exp())
        choice = D.Categorical(logits=policy.mean)
        penalty = D.kl_divergence(policy, D.Normal(0.0, 1.0)) - choice.entropy()[:, None]
        return policy.log_prob(x[:, :3]) + penalty

    assert_trains_alike(module(forward, net=mlp(), log_std=torch.nn.Parameter(torch.zeros(3))))


def test_arguments_are_checked_in_the_call_so_that_other_weights_can_be_loaded(monkeypatch):
    monkeypatch.setattr(
        D.Distribution, "_validate_args", True
    )  # Any `torch.compile` turns that off for good.
    model = module(lambda self, x: D.Normal(0.0, self.std).log_prob(x), std=torch.ones(3))
    artifact = xpuc.compile(model, (A,), targets=["cpu"])
    with xpuc.load_compiled(artifact, "cpu", weights={"std": B[0]}) as run:
        assert_same(run(A), D.Normal(0.0, B[0]).log_prob(A))
    with pytest.raises(xpuc.XpucError, match="Expected parameter scale"):
        xpuc.load_compiled(artifact, "cpu", weights={"std": -B[0]})(A)
