"""Finding branches on `self.training` in a model's source. A captured graph does not show them."""

import ast
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

_TORCH_FILE = re.compile(r"(^|[/\\])torch[/\\]")
"""PyTorch's own layers branch only to do what their operators' arguments show."""


def training_branches(frames: Iterable[tuple[str, str]]) -> list[str]:
    """Those in the functions that ran these lines, as far as their files are on this machine."""
    lines = defaultdict(set)
    for file, line in frames:
        lines[file].add(int(line))
    return [
        f"the branch at {Path(file).name}:{branch}"
        for file in lines
        if not _TORCH_FILE.search(file)
        for branch in _branches(_parse(file), lines[file])
    ]


def _parse(file: str) -> ast.AST:
    try:
        return ast.parse(Path(file).read_bytes() if file.endswith(".py") and os.path.isfile(file) else "")
    except (OSError, SyntaxError, ValueError):
        return ast.parse("")


def _branches(tree: ast.AST, lines: set[int]) -> Iterator[int]:
    for function in ast.walk(tree):
        if isinstance(function, ast.FunctionDef) and any(
            function.lineno <= line <= (function.end_lineno or 0) for line in lines
        ):
            branches = (node for node in ast.walk(function) if isinstance(node, ast.If | ast.IfExp))
            yield from (
                node.lineno for node in branches if re.search(r"\btraining\b", ast.unparse(node.test))
            )
