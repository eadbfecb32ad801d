"""Complex numbers, through their parts.

While tracing, a rule takes its complex operands apart, computes on real tensors, and joins the result. Then
each join cancels against the next rule's taking apart. Those that remain, and the complex arguments, become
real tensors with a last axis of 2, which have the same bytes.
"""

from xpuc.compiler.frontend.complex_numbers.rules import (
    NOT_FOR_COMPLEX,
    involves_complex,
    make_real,
    with_complex_rules,
)
from xpuc.compiler.frontend.registering import import_submodules

__all__ = ["NOT_FOR_COMPLEX", "involves_complex", "make_real", "with_complex_rules"]

import_submodules(__name__)
