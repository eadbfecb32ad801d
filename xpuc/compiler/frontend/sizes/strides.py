"""Keeping PyTorch's questions about strides from limiting the sizes of a model that cannot see strides.

To lay a result out, PyTorch asks such things as `width < height * width`, and each answer becomes a guard.
In an ONNX graph nothing is written in place or addressed by strides, so any layout gives the same values.
"""

import contextlib
import re
import sys
from types import FrameType
from typing import Any

import sympy
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from xpuc.compiler.frontend.capture.interception import module_of, replacing

_RELAYS = {
    "torch",
    "torch.fx.experimental.sym_node",
    "torch.fx.experimental.symbolic_shapes",
    "xpuc.compiler.frontend.paths.oracle",
    "xpuc.compiler.frontend.sizes.assumptions",
    "xpuc.compiler.frontend.tracing.host",
}
"""The modules that only pass a question on."""
_IN_PYTHON = re.compile(r"contiguous|channels_last|overlapping|stride|should_swap|\A(__lt__|ge)\Z")
"""The functions of `torch._prims_common` that work out layouts. The last two order axes by their strides."""
_IN_CPP = re.compile(r"\b(Contiguity|MemoryFormat|SymbolicShapeMeta|TensorUtils)\.(h|cpp)\Z")
_VIEWING = ("_reshape_view_helper_core_alg", "_collapse_view_helper")
"""They find the strides of a view, and also its sizes from those that are equal."""


def ignoring_strides() -> contextlib.AbstractContextManager[None]:
    """Such a question gets the example's answer, and leaves no guard."""
    evaluate = ShapeEnv.evaluate_sym_node

    def evaluated(shape_env: ShapeEnv, node: SymNode, *args: Any, **kwargs: Any) -> Any:
        if node.is_bool() and node.hint is not None and _is_about_strides(node, sys._getframe(1)):
            return sympy.true if node.hint else sympy.false
        return evaluate(shape_env, node, *args, **kwargs)

    return replacing(ShapeEnv, "evaluate_sym_node", evaluated)


def _is_about_strides(node: SymNode, frame: FrameType) -> bool:
    answer = node.expr if node.hint else ~node.expr
    # An operator asks whether two sizes are equal to take a shortcut, such as a view instead of a copy.
    declines_shortcut = isinstance(answer, sympy.Ne) and 0 not in answer.args
    while frame.f_back and module_of(frame) in _RELAYS:
        if frame.f_code.co_name in ("_check_with", "expect_true"):
            return False
        # C++ tells the methods of `SymNode` which file asks.
        if "file" in frame.f_code.co_varnames and (file := frame.f_locals.get("file")):
            return declines_shortcut or bool(_IN_CPP.search(file))
        frame = frame.f_back
    module, function = module_of(frame), frame.f_code.co_name
    if function in _VIEWING:
        return not isinstance(answer, sympy.Eq)
    if module == "torch._prims_common" and _IN_PYTHON.search(function):
        return True
    return declines_shortcut and module.startswith("torch.")
