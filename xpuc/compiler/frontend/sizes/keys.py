"""Refusing a dynamic size as a key or as text that is compared, as in `table[n]` or `str(n) == "1"`.

A symbolic size has no hash, and its text is its symbol's name, so such a lookup would miss without a guard.
The same text in a message is harmless. Only the model's source shows which of the two it is.
"""

import ast
import contextlib
import functools
import linecache
from collections.abc import Callable, Iterator
from typing import Any

import torch

from xpuc.compiler.frontend.capture.interception import caller, is_foreign, module_of, replacing, site_of
from xpuc.support.errors import XpucError

_LOOKUPS = {"get", "getattr", "hasattr", "pop", "setdefault", "index", "count", "startswith", "endswith"}
_FORMATTERS = {"str", "repr", "format", "join"}


@contextlib.contextmanager
def refusing_sizes_as_keys() -> Iterator[None]:
    """The error is raised at the end, since the model might catch it."""
    sites = []

    def watching(method: Callable[[Any], Any], is_text: bool) -> Callable[[Any], Any]:
        def watched(size: torch.SymInt) -> Any:
            frame = caller()
            if is_foreign(module_of(frame)) and size.node.expr.free_symbols:
                source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
                if _looks_up(source, frame.f_lineno, is_text):
                    sites.append(site_of(frame))
            return method(size)

        return watched

    try:
        with (
            replacing(torch.SymInt, "__hash__", watching(torch.SymInt.__hash__, is_text=False)),
            replacing(torch.SymInt, "__repr__", watching(torch.SymInt.__repr__, is_text=True)),
        ):
            yield
    finally:
        if sites:
            raise XpucError(
                f"a dynamic size is used as a key, or compared as text, at {sites[0]}",
                sites[0].hint(
                    "compute from the size itself instead of looking it up", "make that dimension static"
                ),
            )


@functools.lru_cache
def _looks_up(source: str, line: int, is_text: bool) -> bool:
    """Whether the line looks up a key, or makes text that its function looks up or compares."""
    try:
        around = [node for node in ast.walk(ast.parse(source)) if _spans(node, line)]
    except SyntaxError:  # The file has changed since it was imported.
        return False
    if not is_text:
        return any(not isinstance(key, ast.Constant | ast.Slice) for node in around for key in _keys(node))
    texts: set[Any] = {node for node in around if _makes_text(node)}
    functions = [node for node in around if isinstance(node, ast.FunctionDef | ast.Lambda)]
    body = list(ast.walk(functions[-1])) if functions else around

    def holds_text(expression: ast.AST) -> bool:
        return any(getattr(node, "id", node) in texts for node in ast.walk(expression))

    for node in body:
        is_call = isinstance(value := getattr(node, "value", None), ast.Call) and value not in texts
        if isinstance(node, ast.Assign) and not is_call and holds_text(node.value):
            texts |= {target.id for target in node.targets if isinstance(target, ast.Name)}
    compared = [node for node in body if isinstance(node, ast.Compare) and _tests_equality(node)]
    return any(map(holds_text, [*compared, *(key for node in body for key in _keys(node))]))


def _spans(node: ast.AST, line: int) -> bool:
    return isinstance(node, ast.expr | ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)


def _keys(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Subscript(slice=key, ctx=ast.Load()) | ast.Match(subject=key):
            return [key]
        case ast.Compare(left=key, ops=[ast.In() | ast.NotIn()]):
            return [key]
        case ast.Call(args=arguments) if _callee(node) in _LOOKUPS:
            return arguments
    return []


def _makes_text(node: ast.AST) -> bool:
    match node:
        case ast.JoinedStr() | ast.BinOp(left=ast.Constant(value=str()), op=ast.Mod()):
            return True
    return isinstance(node, ast.Call) and _callee(node) in _FORMATTERS


def _tests_equality(node: ast.Compare) -> bool:
    return not isinstance(node.ops[0], ast.Is | ast.IsNot)


def _callee(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))
