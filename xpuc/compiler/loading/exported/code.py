"""The places in an exported program's JSON that PyTorch treats as code when it loads the program."""

import ast
import operator
import re
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch._export.serde import serialize
from torch.utils._sympy import functions

from xpuc.compiler.loading.errors import has_effects

_SIZE_OPERATORS = {serialize.GraphModuleSerializer.serialize_operator(None, op) for op in serialize._SYM_OPS}  # type: ignore[arg-type]
_ARITHMETIC = (
    *(ast.Expression, ast.Call, ast.keyword, ast.Name, ast.Load, ast.BinOp, ast.UnaryOp, ast.Compare),
    *(ast.Tuple, ast.operator, ast.unaryop, ast.cmpop),
)
_SYMBOL = r"[a-z]+\d+"
_NUMBER = r"[-+\d.e]+"


def code_in(stored: Any) -> Iterator[str]:
    """Each thing in the parsed JSON that is more than a graph of tensor operators."""
    if isinstance(stored, list):
        for each in stored:
            yield from code_in(each)
    elif isinstance(stored, dict):
        for key, value in stored.items():
            if not isinstance(value, str):
                yield from code_in(value)
            elif key in ("target", "as_operator") and not _is_pure(value):
                yield f"calls {value}"
            elif key == "expr_str" and not _is_arithmetic(value):
                yield f"has the size {value[:80]!r}, which is not arithmetic"
            # A graph is turned into Python source, with its names as they are.
            elif key in ("name", "as_name") and not re.fullmatch(r"\w*", value):
                yield f"has the name {value[:80]!r}, which is not an identifier"


def _is_pure(target: str) -> bool:
    match = re.fullmatch(r"torch\.ops\.((\w+)\.(\w+)(\.\w+)?)", target, re.ASCII)
    if not match:
        return target in _SIZE_OPERATORS
    if has_effects(match[2], match[3]):
        return False
    try:
        found = operator.attrgetter(match[1])(torch.ops)
    except AttributeError:
        return True  # Loading names it as one that this PyTorch lacks.
    # A namespace and an operator also have Python attributes, such as `__getattr__`.
    return isinstance(found, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)


def _is_arithmetic(text: str) -> bool:
    """sympy evaluates it as Python, and any string in it again."""
    try:
        tree = ast.parse(text, mode="eval")
    except (SyntaxError, ValueError):
        return False
    for node in ast.walk(tree):
        allowed: object
        if isinstance(node, ast.Constant):
            allowed = not isinstance(node.value, str | bytes) or re.fullmatch(
                f"{_SYMBOL}|{_NUMBER}", str(node.value)
            )
        elif isinstance(node, ast.Name):
            allowed = _is_mathematical(node.id)
        else:
            allowed = isinstance(node, _ARITHMETIC)
        if not allowed:
            return False
    return True


def _is_mathematical(name: str) -> bool:
    found = getattr(functions, name, getattr(sympy, name, None))
    if found is None:
        return name == "int_oo" or bool(re.fullmatch(_SYMBOL, name))
    return issubclass(found if isinstance(found, type) else type(found), sympy.Basic)
