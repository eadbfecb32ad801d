"""Telling which tensors share memory, and rebuilding a view from its strides."""

import numpy as np
import pytest
import torch

from xpuc.compiler.frontend.capture.shared_memory import overlapping, view_like


@pytest.mark.parametrize(
    "take",
    [
        lambda x: x,
        lambda x: x[2, 3, 4],
        lambda x: x[1:, 3:, 1::3],
        lambda x: x[:2, ::2],
        lambda x: x[:, :, 4, None].mT,
        lambda x: x.flatten()[7:43].view(4, 9)[:, 2:],
        lambda x: x[2].diagonal(1),
        lambda x: x[1, 2].expand(3, 5),
    ],
)
def test_a_view_is_rebuilt_on_a_copy_with_another_layout(take):
    memory = torch.arange(60.0).view(3, 4, 5)
    base = memory.permute(2, 0, 1)
    source = base.clone()
    rebuilt = view_like(source, base, take(memory))
    source += 100
    assert torch.equal(rebuilt, take(memory) + 100)
    assert torch.equal(view_like(source.contiguous(), base, take(memory)), take(memory) + 100)


def test_groups():
    pairs, array = torch.zeros(4, 2), np.zeros((2, 3))
    tensors = {"even": pairs[:, 0], "odd": pairs[:, 1], "last": pairs[3, 1], "empty": pairs[:0]}
    tensors |= {"row": torch.from_numpy(array[1]), "array": torch.from_numpy(array)}
    assert overlapping(tensors) == [["odd", "last"], ["array", "row"]]
