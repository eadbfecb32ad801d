"""A file from `torch.save`, in the zip format or the older one, or from `pickle.dump`.

PyTorch's `weights_only` reader has the right list of safe globals. But it stops at the first that is missing,
and reads neither a module in the older format nor a later pickle protocol, so the list is applied here.
"""

import _compat_pickle
import argparse
import io
import pickle
import struct
import sys
import types
from collections import defaultdict
from collections.abc import Callable
from typing import IO, Any

import torch
from torch import _weights_only_unpickler as weights_only

from xpuc.compiler.frontend.capture.sources import summary_of
from xpuc.compiler.loading.errors import cut_short, flags, incompatible, needs_trust
from xpuc.compiler.loading.pickled.placeholders import placeholder_class
from xpuc.compiler.loading.pickled.unpickler import GuardedUnpickler, Overreach, tensor_with_state
from xpuc.compiler.loading.pickled.user_code import Factory
from xpuc.support.errors import XpucError, explaining
from xpuc.support.wording import list_some

_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_LAYER_PACKAGES = ("torch.nn.modules.", "torch.nn.parallel.data_parallel")
_FUNCTION_MODULES = {"torch.nn.functional": torch.nn.functional, "torch._C._nn": torch._C._nn}


class _Skipped:
    """Takes whatever a pickle does to an object, so that reading goes on to all the names that need trust."""

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    __init__ = __setstate__ = __setitem__ = __call__ = append = extend = add = _ignore


_PLAIN: dict[str, Callable[..., Any]] = {
    **{
        f"builtins.{kind.__name__}": kind
        for kind in (bool, dict, float, frozenset, int, list, range, slice, tuple)
    },
    "torch.jit._pickle.restore_type_tag": lambda value, _: value,
    **{f"torch.jit._pickle.build_{kind}list": list for kind in ("tensor", "int", "double", "bool")},
    "torch._tensor._rebuild_from_type_v2": tensor_with_state,
    "collections.defaultdict": defaultdict,
    "argparse.Namespace": argparse.Namespace,
    "types.SimpleNamespace": types.SimpleNamespace,
    "torch.torch_version.TorchVersion": torch.torch_version.TorchVersion,
    # Pickle's protocol 2 spells the data of an empty array so.
    "builtins.bytes": lambda: b"",
}


class Reader:
    """Reads pickles onto the CPU. Without `trust`, it builds only tensors, containers and layers."""

    def __init__(self, name: object, trust: bool, factory: Factory | None = None) -> None:
        self._name, self._trust, self._factory = name, trust, factory
        self._wanted: dict[str, None] = {}

    def read(self, file: IO[bytes], storages: Callable[[Any], Any] | None = None) -> Any:
        """`storages` finds the tensors' data, for a pickle that is a member of some other archive."""
        with explaining(self._explain):
            content = self._load(file, storages)
        if self._wanted:
            raise self._untrusted()
        return content

    def _load(self, file: IO[bytes], storages: Callable[[Any], Any] | None = None) -> Any:
        find_global, missing = self._find_global, self._missing

        class Unpickler(pickle.Unpickler if self._trust else GuardedUnpickler):  # type: ignore[misc]
            def find_class(self, module: str, name: str) -> Any:
                try:
                    return find_global(module, name) or super().find_class(module, name)
                except (ModuleNotFoundError, AttributeError) as error:
                    raise missing(module, name, error) from error

        start = file.read(32)
        file.seek(0)
        if start.startswith(b"PK") or _MAGIC in start:
            module = types.SimpleNamespace(
                __name__="pickle", Unpickler=Unpickler, load=lambda *args, **kw: Unpickler(*args, **kw).load()
            )
            return torch.load(file, "cpu", module, weights_only=False)
        unpickler = Unpickler(file)
        if storages:
            unpickler.persistent_load = storages
        return unpickler.load()

    def _find_global(self, module: str, name: str) -> Any:
        """None leaves it to be imported."""
        module, name = _compat_pickle.NAME_MAPPING.get((module, name), (module, name))
        module = _compat_pickle.IMPORT_MAPPING.get(module, module)
        path = f"{module}.{name}"
        if path == "torch.device":
            return lambda *_: torch.device("cpu")
        if path == "torch.storage._load_from_bytes":
            return lambda data: self._load(io.BytesIO(data))
        if own := self._factory and self._factory.find_class(module, name):
            return own
        if self._trust:
            return None
        if safe := _safe_global(module, name) or placeholder_class(self._name, path):
            return safe
        self._wanted[path] = None
        return _Skipped

    def _untrusted(self) -> XpucError:
        places = [path.rpartition(".") for path in self._wanted]
        own = [name for module, _, name in places if _may_be_a_script(module)]
        otherwise = f"name the script that defines them: {_model_flag(own[0])}" if own else ""
        return needs_trust(self._name, f"wants {list_some(self._wanted, limit=24)}", otherwise)

    def _missing(self, module: str, name: str, error: Exception) -> XpucError:
        if module.partition(".")[0] == "torch":
            return incompatible(self._name, summary_of(error))
        if module == "__main__":
            return XpucError(
                f"{self._name} wants the class {name} of the script that saved it", f"add {_model_flag(name)}"
            )
        return XpucError(
            f"{self._name} wants code that is not here: {error}",
            "install it, or compile from the folder of the project that saved the file",
        )

    def _explain(self, error: Exception) -> XpucError:
        # The last name in a file that is cut short may be half of one.
        if self._wanted and not isinstance(error, EOFError):
            return self._untrusted()
        text = str(error)
        if isinstance(error, Overreach):
            return needs_trust(self._name, text)
        if "with version" in text:
            return incompatible(self._name, summary_of(error))
        if isinstance(error, EOFError | struct.error) or any(
            sign in text for sign in ("truncated", "unexpected EOF", "PytorchStreamReader")
        ):
            return cut_short(self._name)
        return XpucError(
            f"cannot load {self._name}: {summary_of(error)}", "it may be damaged; copy or save it again"
        )


def _may_be_a_script(module: str) -> bool:
    return "." not in module and module not in (*sys.stdlib_module_names, "__builtin__", "torch", "numpy")


def _model_flag(name: str) -> str:
    return flags("--model", [f"SCRIPT.py:{name}"])


def _safe_global(module: str, name: str) -> Any:
    path = f"{module}.{name}"
    for table in (_PLAIN, weights_only._get_allowed_globals(), weights_only._get_user_allowed_globals()):
        if path in table:
            return table[path]
    if module.startswith(_LAYER_PACKAGES):
        found = getattr(torch.nn, name, None) or getattr(torch.nn.modules.linear, name, None)
        return found if isinstance(found, type) and issubclass(found, torch.nn.Module) else None
    found = getattr(_FUNCTION_MODULES.get(module), name, None)
    # A layer may keep its activation as a function.
    return found if getattr(found, "__module__", None) == module and hasattr(torch.ops.aten, name) else None
