"""Fixed samples of random models. To search further, set SEEDS to a range such as 300:900."""

import os

import pytest

from tests.compiler.operators.graphs import Graph


def check(seed):
    graph = Graph(seed)
    print(graph)
    graph.check()


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("SEEDS", "0:7").split(":"))))
def test_matches_eager(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(7, 200))
def test_more_match_eager(seed):
    check(seed)
