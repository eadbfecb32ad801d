"""Bounds on a kernel's indices that the host can evaluate, since they hold only the model's symbols."""

from xpuc.ir.expr import Atom, Expr, apply, product, total

OWN_PREFIX = "%"
"""Of the names of a kernel's own variables, such as loop counters."""


def bound(index: Expr, *, upper: bool) -> Expr:
    """From above or below. Factors of a product must not be negative, and variables must have the bound."""
    return total(
        factor * product(_bound_atom(atom, upper == (factor > 0)) for atom in monomial)
        for monomial, factor in index.terms.items()
    )


def _bound_atom(atom: Atom, upper: bool) -> Expr:
    if not any(each.name.startswith(OWN_PREFIX) for each in atom.variables):
        return Expr({(atom,): 1})
    if atom.kind == "variable":
        return bound(atom.operands[upper], upper=upper)
    left, right = atom.operands
    return apply(atom.kind, [bound(left, upper=upper), bound(right, upper=upper != (atom.kind == "//"))])
