"""A rule for each of ONNX's operators, in PyTorch's. One that has none runs the function that defines it."""

from xpuc.compiler.frontend.registering import import_submodules
from xpuc.compiler.loading.onnx.operators.rules import RULES

__all__ = ["NEWEST_OPSET", "RULES"]

NEWEST_OPSET = 29
"""The rules know what operators mean up to this one."""

import_submodules(__name__)
