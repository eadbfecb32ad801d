"""Formatting a traced value as text, as a model does for its messages."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.types import py_sym_types

from xpuc.compiler.frontend.capture.interception import replacing
from xpuc.compiler.frontend.paths.oracle import is_models_call
from xpuc.compiler.frontend.paths.raising import UNKNOWN_TEXT


@contextlib.contextmanager
def leaving_gaps_in_text() -> Iterator[None]:
    """The model's messages get an ellipsis for what is traced, and not a symbol's name or a `TypeError`."""

    def with_gap(method: Callable[[Any], str]) -> Callable[[Any], str]:
        return lambda value: UNKNOWN_TEXT if is_models_call() else method(value)

    def __format__(value: Any, specification: str) -> str:
        text = str(value)
        return UNKNOWN_TEXT if specification else text

    with contextlib.ExitStack() as stack:
        for kind in (FakeTensor, FunctionalTensor, *py_sym_types):
            stack.enter_context(replacing(kind, "__repr__", with_gap(kind.__repr__)))
            stack.enter_context(replacing(kind, "__format__", __format__))
        yield
