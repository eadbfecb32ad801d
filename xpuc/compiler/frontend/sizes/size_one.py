"""Refusing the sizes at which the exported graph is not what the model does, such as a size of 1."""

from dataclasses import replace

import sympy
from torch import nn
from torch.export import ExportedProgram

from xpuc.compiler.frontend.sizes.assumptions import Assumptions, noted_assumptions
from xpuc.compiler.frontend.sizes.checks import as_check, is_binding
from xpuc.compiler.frontend.sizes.symbols import Symbols, at_one
from xpuc.compiler.frontend.tracing.trace import Trace
from xpuc.format.manifest import Check, Signature
from xpuc.support.errors import XpucError


def refusing_size_one(
    signature: Signature, model: object, program: ExportedProgram, traced: Trace, symbols: Symbols
) -> Signature:
    """The signature, narrowed to the sizes that meet all assumptions."""
    noted = noted_assumptions(program) or Assumptions()
    differences = noted.squeezes | traced.assumptions.squeezes | noted.branches
    # A training step is the one program that xpuc has exported itself. It refuses calls, and never a range.
    is_step = not isinstance(model, nn.Module) and noted_assumptions(program) is not None
    reasons = noted.requirements | traced.assumptions.requirements | differences
    checks = {_relation(check): check for check in signature.checks}
    without_one = set()
    for condition, reason in reasons.items():
        if not is_binding(condition, symbols):
            continue
        ruled_out = [
            each for each in symbols.may_be_one(condition) if at_one(condition, [each]) is sympy.false
        ]
        for name in (str(symbols.size(symbol)) for symbol in ruled_out):
            if condition in differences and not is_step and symbols.must_allow_one(name):
                raise XpucError(
                    f"where {name} is 1, {reason}",
                    f"start the range of {name} at 2, and compile again without it for a size of 1",
                )
            without_one.add(name)
            checks.setdefault((name, "!=", 1), Check(name, "!=", 1, reason))
        if is_binding(sympy.Or(condition, *(sympy.Eq(symbol, 1) for symbol in ruled_out)), symbols):
            check = as_check(condition, symbols, reason)
            checks.setdefault(_relation(check), check)
    narrowed = (replace(each, lower=2) if each.name in without_one else each for each in signature.symbols)
    return replace(signature, symbols=tuple(narrowed), checks=tuple(checks.values()))


def _relation(check: Check) -> tuple[object, ...]:
    return check.left, check.relation, check.right
