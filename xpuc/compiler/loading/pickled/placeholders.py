"""NumPy arrays, paths, dates and optimizers in a pickle that is not trusted.

Checkpoints keep them beside the model, so they must not stop it from loading. Their classes could be misused,
so the pickle gets placeholders. Once it has ended, the arrays are built from their bytes. The others stay,
and raise an error if the model uses one.
"""

import argparse
import re
import sys
import types
from collections import deque
from typing import Any, ClassVar, NoReturn

import numpy as np
from torch import Tensor, nn

from xpuc.compiler.loading.errors import needs_trust

_ARRAY, _DTYPE = "numpy.ndarray", "numpy.dtype"
_SCALARS = ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")
_ARRAY_MAKERS = ("numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct")
_REPLACED = (
    *("datetime.", "pathlib.", "torch.optim.", "torch.nn.backends.thnn._get_thnn_function_backend"),
    *(_ARRAY, _DTYPE, *_SCALARS, *_ARRAY_MAKERS),
)


class _Placeholder:
    """Keeps what the pickle made it from. Each name in a file has a subclass."""

    _file: ClassVar[object]
    _name: ClassVar[str]
    _args: tuple[Any, ...]
    _state: Any = None

    def __new__(cls, *args: Any, **_: Any) -> "_Placeholder":
        made = super().__new__(cls)
        made._args = args
        return made

    def __setstate__(self, state: Any) -> None:
        self._state = state

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that a model which asks `isinstance` takes the branch that it would for the real object."""
        module, _, name = self._name.rpartition(".")
        kind = vars(sys.modules[module]).get(name) if module in sys.modules else None
        return kind if isinstance(kind, type) and not issubclass(kind, nn.Module) else type(self)

    def __getattr__(self, name: str) -> NoReturn:
        # PyTorch probes every attribute of a layer for members such as `_fields`.
        if hasattr(self.__class__, name) or (isinstance(self._state, dict) and name in self._state):
            self._refuse()
        raise AttributeError(name)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise needs_trust(self._file, f"holds a {self._name} that the model uses")

    __bool__ = __str__ = __fspath__ = __call__ = __len__ = __iter__ = __getitem__ = _refuse
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __hash__ = object.__hash__


def placeholder_class(file: object, name: str) -> type | None:
    """What stands in for the global `name`, if anything does."""
    if not name.startswith(_REPLACED):
        return None
    made = _ARRAY if name in _ARRAY_MAKERS else name
    return type("Placeholder", (_Placeholder,), {"_file": file, "_name": made})


def with_arrays(content: Any) -> Any:
    """`content` with NumPy's values in the place of their placeholders. Containers are changed in place."""
    seen: dict[int, tuple[Any, Any]] = {}

    def visit(value: Any) -> Any:
        if id(value) in seen:
            return seen[id(value)][1]
        seen[id(value)] = value, value
        if isinstance(value, _Placeholder):
            seen[id(value)] = value, _built(value)
        elif type(value) in (tuple, set, frozenset):
            seen[id(value)] = value, type(value)(map(visit, value))
        elif isinstance(value, dict):
            for key, item in [(visit(key), visit(value.pop(key))) for key in list(value)]:
                value[key] = item
        elif isinstance(value, list | deque):
            for place, item in enumerate(list(value)):
                value[place] = visit(item)
        elif isinstance(value, argparse.Namespace | types.SimpleNamespace | Tensor):
            visit(vars(value))
        return seen[id(value)][1]

    return visit(content)


def _built(value: _Placeholder) -> Any:
    if value._name == _ARRAY and value._state is not None:
        _, shape, described, is_fortran, data = value._state
        if (dtype := _plain_dtype(described)) is not None and isinstance(data, bytes):
            flat = np.frombuffer(data, dtype).astype(dtype.newbyteorder("="))
            return flat.reshape(shape, order="F" if is_fortran else "C")
    elif value._name in _SCALARS and (dtype := _plain_dtype(value._args[0])) is not None:
        return np.frombuffer(value._args[1], dtype)[0].item()
    elif value._name == _DTYPE and (dtype := _plain_dtype(value)) is not None:
        return dtype
    return value


def _plain_dtype(described: _Placeholder) -> np.dtype[Any] | None:
    """Of numbers or of text: one with objects in it would make pointers of the file's bytes."""
    code, byte_order = described._args[0], described._state[1]
    return np.dtype(code).newbyteorder(byte_order) if re.fullmatch(r"[biufcSU][1-9]\d*", code) else None
