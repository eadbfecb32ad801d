"""What a module holds in plain Python attributes: seeing a call change them, and putting them back."""

from collections import deque
from collections.abc import Container
from types import ModuleType
from typing import Any

from torch import Tensor, nn

_REGISTERED = frozenset(vars(nn.Module())) - {"training"}
"""Where PyTorch keeps parameters, buffers, submodules and hooks."""
_DEEPEST = 4
"""How far containers and helper objects are followed, such as a cache with a list for each layer."""


class Attributes:
    """A record of a module's attributes and of the containers in them, which copies no tensor."""

    def __init__(self, module: nn.Module) -> None:
        self._records: dict[int, tuple[str, Any, dict[Any, Any]]] = {}
        # An entry point may be a method of another module than the one that is exported.
        owner = getattr(module.forward, "__self__", None)
        layers = [*module.named_modules(), *([("", owner)] if isinstance(owner, nn.Module) else [])]
        for name, layer in layers:
            self._record(vars(layer), f"{name}." if name else "", depth=0)

    def _record(self, container: Any, path: str, depth: int) -> None:
        if id(container) in self._records or depth > _DEEPEST:
            return
        items = _items(container)
        self._records[id(container)] = path, container, items
        for key, value in items.items():
            inner = path if depth else f"{path}{key}"
            if isinstance(value, dict | list | tuple | deque):
                self._record(value, inner, depth + 1)
            elif hasattr(value, "__dict__") and not isinstance(value, Tensor | nn.Module | ModuleType | type):
                self._record(vars(value), inner, depth + 1)

    def changed(self) -> list[str]:
        """The names of the attributes that differ now, or hold something that does."""
        names = [
            _name(path, key)
            for path, container, items in self._records.values()
            for key in _differing(items, _items(container))
        ]
        return list(dict.fromkeys(names))

    def advance_counters(self, times: int) -> None:
        """Moves each integer that has changed on, by that many times its change."""
        for _, container, items in self._records.values():
            for key, value in _items(container).items():
                if type(value) is type(items.get(key)) is int and value != items[key]:
                    container[key] = value + times * (value - items[key])

    def restore(self, keeping: Container[str] = ()) -> None:
        for path, container, items in self._records.values():
            keys = [key for key in _differing(items, _items(container)) if _name(path, key) not in keeping]
            if not keys:
                continue
            if not isinstance(container, dict):
                container.clear()
                container.extend(items.values())
                continue
            for key in keys:
                if key in items:
                    container[key] = items[key]
                else:
                    del container[key]


def _name(path: str, key: Any) -> str:
    """What lies in a container goes by the name of the attribute that holds it."""
    return path if path and not path.endswith(".") else f"{path}{key}"


def _items(container: Any) -> dict[Any, Any]:
    if isinstance(container, list | tuple | deque):
        return dict(enumerate(container))
    return {key: value for key, value in dict.items(container) if key not in _REGISTERED}


def _differing(old: dict[Any, Any], new: dict[Any, Any]) -> list[Any]:
    return [key for key in old | new if key not in old or key not in new or old[key] is not new[key]]
