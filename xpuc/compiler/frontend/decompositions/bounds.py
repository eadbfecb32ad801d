"""What a rule may know of a size without tying the model to its example."""

import torch

from xpuc.ir.shapes import LARGEST_INDEX


def largest_value(size: int | torch.SymInt) -> int:
    if isinstance(size, int):
        return size
    return int(min(size.node.shape_env.bound_sympy(size.node.expr).upper, LARGEST_INDEX))
