"""Operators written in terms of simpler ones.

xpuc has a rule of its own wherever torch-mlir would add float64, lose exactness or make poor IR. PyTorch's
core decompositions cover the rest.
"""

from collections.abc import Container
from typing import Any

import torch
from torch_mlir.extras.fx_decomp_util import get_decomposition_table

from xpuc.compiler.frontend.decompositions.experts import transformers_rules
from xpuc.compiler.frontend.decompositions.rules import COMPOSITE_RULES, RULES, Rule, Unsupported
from xpuc.compiler.frontend.registering import import_submodules

__all__ = ["COMPOSITE_RULES", "Unsupported", "composite_rule_of", "decomposition_table"]

import_submodules(__name__)


def decomposition_table(kept: Container[Any]) -> dict[Any, Rule]:
    """PyTorch's decompositions of the operators in `kept` are left out."""
    core = {operator: each for operator, each in get_decomposition_table().items() if operator not in kept}
    return (
        core
        | {operator: each for key, each in RULES.items() if (operator := _loaded(key))}
        | transformers_rules()
    )


def composite_rule_of(operator: Any) -> Rule | None:
    is_named = isinstance(operator, torch._ops.OpOverload) and operator not in COMPOSITE_RULES
    return COMPOSITE_RULES.get(operator.name() if is_named else operator)


def _loaded(operator: Any) -> Any:
    if not isinstance(operator, str):
        return operator
    library, name = operator.split("::")
    return getattr(getattr(getattr(torch.ops, library), name, None), "default", None)
