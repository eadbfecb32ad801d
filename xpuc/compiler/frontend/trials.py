"""Running a model in PyTorch, to check what export made of it, without changing the model."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from xpuc.compiler.frontend.snapshots import Snapshot


@contextlib.contextmanager
def trying(module: nn.Module | None, states: Iterable[torch.Tensor]) -> Iterator[None]:
    """Gives the same random numbers each time, and then puts the module and `states` back."""
    module = nn.Module() if module is None else module
    snapshot = Snapshot(module)
    values = [(tensor, tensor.clone()) for tensor in {*states, *module.buffers()}]
    try:
        with torch.no_grad(), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        snapshot.restore()
        for tensor, value in values:
            if not torch.equal(tensor, value):
                tensor.data.copy_(value)


def agree(found: list[Any], wanted: list[Any]) -> bool:
    return len(found) == len(wanted) and all(map(_is_close, found, wanted))


def _is_close(found: Any, wanted: Any) -> bool:
    if not (isinstance(found, torch.Tensor) and isinstance(wanted, torch.Tensor)):
        return type(found) is type(wanted) and bool(found == wanted)
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return False
    if not (wanted.is_floating_point() or wanted.is_complex()) or not wanted.numel():
        return torch.equal(found, wanted)
    # A model may take a shorter way at size 1, which rounds differently.
    tolerance = torch.finfo(wanted.dtype).eps ** 0.5
    sizes = wanted.abs().double()
    scale = float(sizes[sizes.isfinite() & (sizes > 0)].median().nan_to_num())
    return torch.allclose(found, wanted, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
