"""Single operators that scatter, scan, select, transform or factor, against eager PyTorch on a CPU."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import xpuc
from benchmarks.timing import median_times, print_row

MILLION = 10**6
LENGTHS = (1000, 4096, 16_000, 65_536, 100_000, 100_003, MILLION)


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable[..., Any]
    inputs: Sequence[Tensor]
    artifact: xpuc.Artifact | None = None
    """If it is not compiled for these inputs alone."""
    checked: int | None = None
    """The place of the one result to compare, if not all are."""

    def compile(self, dynamic_shapes: Any = None) -> xpuc.Artifact:
        module = _Function(self.function)
        return self.artifact or xpuc.compile(module, tuple(self.inputs), {}, dynamic_shapes, targets=["cpu"])


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


def operators() -> Iterator[Case]:
    """Each reads a million values. `index_put` has no equal indices, of which eager's threads keep any."""
    torch.manual_seed(0)
    line, square, rows = torch.randn(MILLION), torch.randn(1000, 1000), torch.randn(MILLION // 64, 64)
    anywhere, few, some_rows = (
        torch.randint(places, (count,))
        for places, count in ((MILLION, MILLION), (1000, MILLION), (len(rows), len(rows)))
    )

    def scatter_add(dim: int) -> Callable[..., Tensor]:
        return lambda x, index, values: x.scatter_add(dim, index, values)

    def index_put(accumulate: bool) -> Callable[..., Tensor]:
        return lambda x, index, values: x.index_put((index,), values, accumulate)

    yield Case("scatter_add", scatter_add(0), (-line, anywhere, line))
    yield Case("scatter_add, 1,000 places", scatter_add(0), (torch.zeros(1000), few, line))
    for dim in range(2):
        yield Case(
            f"scatter_add, 1,000², axis {dim}", scatter_add(dim), (-square, few.view(1000, -1), square)
        )
    yield Case("index_put", index_put(False), (-line, torch.randperm(MILLION), line))
    yield Case("index_put, accumulating", index_put(True), (-line, anywhere, line))
    yield Case("index_put, rows of 64", index_put(False), (-rows, torch.randperm(len(rows)), rows))
    yield Case("index_add", lambda x, *others: x.index_add(0, *others), (-line, anywhere, line))
    yield Case("index_add, rows of 64", lambda x, *others: x.index_add(0, *others), (-rows, some_rows, rows))
    for mode in ("sum", "mean"):
        inputs = (some_rows, rows, torch.arange(0, len(rows), 16))
        yield Case(f"embedding_bag, {mode}, rows of 64", partial(F.embedding_bag, mode=mode), inputs)
    inputs = (few, torch.randn(1000, 16), torch.arange(0, MILLION, 100))
    yield Case("embedding_bag, sum, a million indices", partial(F.embedding_bag, mode="sum"), inputs)
    yield Case("median", torch.median, (line,))
    yield Case("median, 1,000², axis 1", lambda x: tuple(x.median(1)), (square,))
    yield Case("cummax", lambda x: tuple(x.cummax(0)), (line,))
    for dim in range(2):
        yield Case(f"cummax, 1,000², axis {dim}", lambda x, dim=dim: tuple(x.cummax(dim)), (square,))
    yield Case("cumsum", lambda x: x.cumsum(0), (line,))
    yield Case("histc", lambda x: x.histc(100), (line,))


def transforms() -> Iterator[Case]:
    """One artifact serves all, for any batch and length."""
    torch.manual_seed(0)
    shapes = (({0: Dim("batch"), 1: Dim("length")},),)
    artifact = Case("", torch.fft.rfft, (torch.randn(2, 300),)).compile(shapes)
    for batch, length in (*((1, length) for length in LENGTHS), (64, 4096)):
        yield Case(f"rfft, {batch} of {length:,}", torch.fft.rfft, (torch.randn(batch, length),), artifact)


def factorizations() -> Iterator[Case]:
    """The matrices are well conditioned. Vectors are timed too, but only the values have one right answer."""
    torch.manual_seed(0)
    for batch, size in ((4096, 3), (256, 16), (16, 64), (1, 256)):
        q = torch.linalg.qr(torch.randn(batch, size, size)).Q
        a = (q * torch.linspace(1, 2, size)) @ q.mT
        for name in ("inv", "cholesky", "qr", "eigh", "svd"):
            function, values = getattr(torch.linalg, name), {"qr": 1, "eigh": 0, "svd": 1}.get(name, 0)
            yield Case(f"{name}, {batch:,} of {size}²", partial(_leaves, function), (a,), checked=values)


def _leaves(function: Callable[..., Any], *inputs: Tensor) -> Any:
    return pytree.tree_leaves(function(*inputs))


def run(pattern: str = "*") -> None:
    print(f"CPU, fp32, {torch.get_num_threads()} threads\n")
    print_row("Operator", "Error", "Eager, ms", "xpuc, ms", "Speed-up", header=True)
    for group in (operators, transforms, factorizations):
        for case in (each for each in group() if fnmatch(each.name, pattern)):
            with xpuc.load_compiled(case.compile(), device="cpu") as model:
                print_row(case.name, *race(case, model))


def race(case: Case, model: xpuc.CompiledModel) -> list[str]:
    calls = [partial(each, *case.inputs) for each in (case.function, model)]
    pairs = list(zip(*(pytree.tree_leaves(call()) for call in calls), strict=True))
    pairs = pairs if case.checked is None else [pairs[case.checked]]
    error = max(float((actual - expected).abs().max() / expected.abs().max()) for expected, actual in pairs)
    assert error < 1e-5, f"{case.name} is off by {error:.1e}"
    theirs, ours = median_times(calls, rounds=2, repeats=15)
    return [f"{error:.1e}", f"{theirs:.3f}", f"{ours:.3f}", f"{theirs / ours:.2f}"]
