"""Telling that one side of a branch only raises an error, and with what message."""

import ast
import builtins
import dis
import functools
import itertools
import linecache
import re
import traceback
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from xpuc.compiler.frontend.capture.interception import is_foreign, module_of, runs_in_eager
from xpuc.support.errors import XpucError

UNKNOWN_TEXT = "\N{HORIZONTAL ELLIPSIS}"
"""Stands in a message for a value that only a call will have."""

_TEST = re.compile(r"POP_JUMP_(?:\w+_)?IF_(TRUE|FALSE)")
_LEAVING = re.compile("JUMP|RETURN|YIELD|FOR_ITER|RERAISE")
_PADDING = ("TO_BOOL", "EXTENDED_ARG", "NOT_TAKEN")
_PURE_BUILTINS = {name: getattr(builtins, name) for name in ("str", "repr", "len", "tuple", "list", "int")}


class ModelError(RuntimeError):
    """Raised on a model's behalf by code that interprets it."""


class EagerError(XpucError):
    """xpuc's words for what PyTorch refuses too. On one path among several, it becomes a check."""


def original(error: BaseException) -> BaseException:
    """The error that xpuc's own explains."""
    while isinstance(error, XpucError) and error.__cause__:
        error = error.__cause__
    return error


def is_models_own(error: BaseException) -> bool:
    """Whether PyTorch would raise it too: a `raise` or `assert` of the model's, or an operator's check."""
    steps = list(traceback.walk_tb(error.__traceback__))
    if isinstance(error, XpucError | GuardOnDataDependentSymNode) or not steps:
        return isinstance(error, EagerError)
    if error.__context__ and not is_models_own(error.__context__):
        return False
    frame = steps[-1][0]
    instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    if isinstance(error, IndexError) and frame.f_code.co_name == "__torch_function__":
        return instruction.startswith("CALL")  # A subscript's bounds are checked in C++.
    is_raised = instruction == "RAISE_VARARGS"
    is_models = runs_in_eager(frame) and not module_of(frame).startswith(("xpuc.", "torch.overrides"))
    return isinstance(error, ModelError) or (is_raised and is_models)


def raising_side(frame: FrameType) -> tuple[bool, str] | None:
    """The answer to the frame's present test that leads straight to a `raise`, and the message.

    It reads the code and runs none of it, which spares an export. None, if that does not show it.
    """
    for answer, first, last in _straight_to_raise(frame.f_code, frame.f_lasti):
        if not may_catch(frame) and (message := _message(frame, first, last)) is not None:
            return answer, message
    return None


def may_catch(frame: FrameType | None) -> bool:
    """Whether the model's code, from this frame out, may handle an exception."""
    while frame and module_of(frame) != "torch.export._trace":
        if is_foreign(module_of(frame)):
            tree = _syntax_tree(frame)
            start, line = frame.f_code.co_firstlineno, frame.f_lineno
            if tree is None or any(start <= each.start and line in each for each in _guarded_lines(tree)):
                return True
        frame = frame.f_back
    return False


@functools.lru_cache(maxsize=256)
def _straight_to_raise(code: CodeType, offset: int) -> list[tuple[bool, int, int]]:
    """Each such answer, with the first and the last line on its way."""
    instructions = list(dis.get_instructions(code))
    running = max(each.offset for each in instructions if each.offset <= offset)
    instructions = [each for each in instructions if each.opname not in _PADDING]
    test = next(each for each in instructions if each.offset >= running)
    if not (match := _TEST.fullmatch(test.opname)):
        return []
    lines = {at: line or 0 for start, end, line in code.co_lines() for at in range(start, end)}
    found = []
    for jumps, start in ((True, test.argval), (False, test.offset + 1)):
        side = [each for each in instructions if each.offset >= start]
        straight = itertools.takewhile(lambda each: not _LEAVING.search(each.opname), side)
        if end := next((each for each in straight if each.opname == "RAISE_VARARGS"), None):
            found.append((jumps == (match[1] == "TRUE"), lines[side[0].offset], lines[end.offset]))
    return found


def _syntax_tree(frame: FrameType) -> ast.AST | None:
    return _parsed("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))


@functools.lru_cache(maxsize=32)
def _parsed(source: str) -> ast.AST | None:
    try:
        return ast.parse(source) if source else None
    except SyntaxError:  # The file has changed since it was imported.
        return None


@functools.lru_cache(maxsize=32)
def _guarded_lines(tree: ast.AST) -> list[range]:
    def swallows(handler: ast.ExceptHandler) -> bool:
        return not isinstance(handler.body[-1], ast.Raise)

    return [
        range(node.lineno, (node.body[-1].end_lineno or 0) + 1)
        for node in ast.walk(tree)
        if (isinstance(node, ast.Try) and any(map(swallows, node.handlers)))
        or (isinstance(node, ast.With) and "suppress" in ast.unparse(node.items[0]))
    ]


def _message(frame: FrameType, first: int, last: int) -> str | None:
    tree = _syntax_tree(frame)
    statements = [node for node in ast.walk(tree) if isinstance(node, ast.stmt)] if tree else []
    scope = _PURE_BUILTINS | frame.f_globals | dict(frame.f_locals)
    for node in sorted(statements, key=lambda each: each.lineno):
        if node.lineno <= last and (node.end_lineno or 0) >= first:
            match node:
                case ast.Assign(targets=[ast.Name(id=name)]):
                    scope[name] = _text(node.value, scope) or object()
                case ast.Assert(msg=None):
                    return f"assert {ast.unparse(node.test)}"
                case ast.Assert(msg=ast.expr() as text) | ast.Raise(exc=ast.Call(args=[text])):
                    return _text(text, scope)
    return None


def _text(node: ast.expr, scope: dict[str, Any]) -> str | None:
    """The expression as text, with a gap for each part that would need a tensor or run the model's code."""
    if all(map(_is_plain, _operands(node, scope))):
        try:
            value = ast.JoinedStr([node]) if isinstance(node, ast.FormattedValue) else node
            return str(eval(ast.unparse(value), scope))
        except Exception:  # It is the user's code, and may fail in any way.
            return None
    match node:
        case ast.JoinedStr(values=parts):
            return "".join(_text(part, scope) or UNKNOWN_TEXT for part in parts)
        case ast.BinOp(left=left, op=ast.Add(), right=right):
            return "".join(_text(part, scope) or UNKNOWN_TEXT for part in (left, right))
    return None


def _operands(node: ast.AST, scope: Mapping[str, Any]) -> Iterator[Any]:
    """The values of the names and attributes in an expression."""
    if isinstance(node, ast.Name | ast.Attribute):
        yield _looked_up(node, scope)
    else:
        for child in ast.iter_child_nodes(node):
            yield from _operands(child, scope)


def _looked_up(node: ast.AST, scope: Mapping[str, Any]) -> Any:
    """The node itself, if that would take more than a look in a dict."""
    if isinstance(node, ast.Attribute):
        owner = _looked_up(node.value, scope)
        return node if isinstance(owner, ast.AST) else getattr(owner, "__dict__", {}).get(node.attr, node)
    return scope.get(node.id, node) if isinstance(node, ast.Name) else node


def _is_plain(value: Any, depth: int = 2) -> bool:
    if type(value) in (str, int, float, bool, type(None)) or any(value is f for f in _PURE_BUILTINS.values()):
        return True
    if isinstance(value, tuple | list):
        return depth > 0 and all(_is_plain(each, depth - 1) for each in value)
    is_record = hasattr(value, "__dict__") and not (callable(value) or isinstance(value, ast.AST | Tensor))
    return is_record and bool(vars(value)) and _is_plain(list(vars(value).values()), depth)
