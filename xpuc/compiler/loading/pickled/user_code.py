"""The user's own code, which `--model` names."""

import importlib
import importlib.util
import operator
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, TypeGuard

import torch

from xpuc.support.errors import XpucError
from xpuc.support.files import check_readable
from xpuc.support.wording import list_some

_FORMS = "write it as --model package.module:callable or --model file.py:callable"


@dataclass(frozen=True)
class Factory:
    """Something that makes the module which a file has the weights of."""

    name: str
    make: Any
    home: ModuleType | None

    def build(self) -> torch.nn.Module:
        if isinstance(self.make, torch.nn.Module):
            return self.make
        try:
            module = self.make()
        except Exception as error:
            raise XpucError(
                f"calling {self.name} failed with {type(error).__name__}: {error}",
                "it is called with no arguments; if it needs some, name a function that passes them",
            ) from error
        if not isinstance(module, torch.nn.Module):
            raise XpucError(f"{self.name} gave a {type(module).__name__}", "return a torch.nn.Module from it")
        return module

    def find_class(self, module: str, name: str) -> type | None:
        """A layer beside the factory, which a file may know by the name of the script that saved it."""
        found = getattr(self.home, name, None)
        if not _is_module_class(found):
            return None
        stem = Path(getattr(self.home, "__file__", None) or "").stem
        return (
            found if module == found.__module__ or module.rpartition(".")[2] in ("__main__", stem) else None
        )


def find_factory(given: object) -> Factory:
    if callable(given):
        name = getattr(given, "__name__", type(given).__name__)
        return Factory(name, given, sys.modules.get(getattr(given, "__module__", "")))
    place, _, attribute = str(given).rpartition(":")
    if not place or not attribute:
        raise XpucError(f"{given!r} does not name both a module and a callable in it", _FORMS)
    try:
        home = _run_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
    except XpucError:
        raise
    except (Exception, SystemExit) as error:
        raise XpucError(f"importing {place} failed with {type(error).__name__}: {error}", _FORMS) from error
    try:
        return Factory(str(given), operator.attrgetter(attribute)(home), home)
    except AttributeError:
        classes = list_some(name for name, value in vars(home).items() if _is_module_class(value))
        hint = f"its module classes are {classes}" if classes else _FORMS
        raise XpucError(f"{place} has no {attribute!r}", hint) from None


@contextmanager
def importing_from(*folders: Path) -> Iterator[None]:
    added = [str(folder.absolute()) for folder in folders]
    sys.path[:0] = added
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for folder in added:
            if folder in sys.path:
                sys.path.remove(folder)


def _run_file(path: Path) -> ModuleType:
    check_readable(path)
    # Under its own name, a `test.py` or `code.py` would take the place of Python's.
    spec = importlib.util.spec_from_file_location(f"_xpuc_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with importing_from(path.parent):
        spec.loader.exec_module(module)
    return module


def _is_module_class(value: Any) -> TypeGuard[type]:
    return isinstance(value, type) and issubclass(value, torch.nn.Module)
