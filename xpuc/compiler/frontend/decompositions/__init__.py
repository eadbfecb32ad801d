"""Operators written in terms of simpler ones.

xpuc has a rule of its own wherever torch-mlir would add float64, lose exactness or make poor IR. PyTorch's
core decompositions cover the rest.
"""

from collections.abc import Container
from typing import Any

from torch._decomp import decomposition_table as every_decomposition
from torch_mlir.extras.fx_decomp_util import get_decomposition_table

from xpuc.compiler.frontend.decompositions.rules import COMPOSITE_RULES, RULES, Rule, Unsupported
from xpuc.compiler.frontend.registering import import_submodules

__all__ = ["COMPOSITE_RULES", "Unsupported", "decomposition_table", "fallback_for"]

import_submodules(__name__)


def decomposition_table(kept: Container[Any]) -> dict[Any, Rule]:
    """PyTorch's decompositions of the operators in `kept` are left out."""
    core = {operator: each for operator, each in get_decomposition_table().items() if operator not in kept}
    return core | RULES


def fallback_for(operator: Any) -> Rule | None:
    """PyTorch's decomposition of an operator that is normally left to torch-mlir."""
    return every_decomposition.get(operator)
