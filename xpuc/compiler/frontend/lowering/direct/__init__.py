"""Operators that go straight to `linalg` and `tensor`, past torch-mlir.

The torch dialect knows a symbolic extent only as `?`, so its views and ranges work their sizes out again,
with comparisons and floating point. It also finds an index with every maximum, divides integers as floats,
rounds scalars and products to half types early, and leaves most indices unchecked.
"""

from xpuc.compiler.frontend.lowering.direct.builder import LOWERINGS, Builder, cast, shape_of
from xpuc.compiler.frontend.registering import import_submodules

__all__ = ["LOWERINGS", "Builder", "cast", "shape_of"]

import_submodules(__name__)
