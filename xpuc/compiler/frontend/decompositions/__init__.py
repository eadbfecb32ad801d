"""Operators written in terms of simpler ones.

xpuc has a rule of its own wherever torch-mlir would add float64, lose exactness or make poor IR. PyTorch's
core decompositions cover the rest.
"""

from collections.abc import Container
from typing import Any

from torch_mlir.extras.fx_decomp_util import get_decomposition_table

from xpuc.compiler.frontend.decompositions.experts import transformers_rules
from xpuc.compiler.frontend.decompositions.rules import COMPOSITE_RULES, RULES, Rule, Unsupported
from xpuc.compiler.frontend.registering import import_submodules

__all__ = ["COMPOSITE_RULES", "Unsupported", "decomposition_table"]

import_submodules(__name__)


def decomposition_table(kept: Container[Any]) -> dict[Any, Rule]:
    """PyTorch's decompositions of the operators in `kept` are left out."""
    core = {operator: each for operator, each in get_decomposition_table().items() if operator not in kept}
    return core | RULES | transformers_rules()
