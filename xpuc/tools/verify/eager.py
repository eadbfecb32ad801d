"""The PyTorch model, called as an entry point is: with flat arrays."""

import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from xpuc.compiler.frontend.capture.assignments import recording_assignments
from xpuc.compiler.frontend.capture.export import Model, Source, exported_program
from xpuc.compiler.frontend.capture.sources import site_of_exception, summary_of
from xpuc.compiler.frontend.capture.weights import dtype_name
from xpuc.compiler.frontend.tracing.trace import parameter_specs
from xpuc.format.dtypes import Array
from xpuc.format.manifest import Signature
from xpuc.format.tensors import to_array, to_torch
from xpuc.runtime.arguments import build_tree
from xpuc.support.errors import XpucError


class Eager:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.module: nn.Module = model.module() if isinstance(model, ExportedProgram) else model
        self.dtypes: set[str] = set()
        """The dtypes of all that it has computed so far. Under autocast, no signature tells them."""

    def call(self, signature: Signature, inputs: Sequence[Array]) -> list[Any]:
        """The leaves of its result, then the new value of each input that the signature says it writes."""
        tensors = _as_tensors(inputs)
        args, kwargs = self._arguments(signature, tensors)
        try:
            with torch.no_grad(), _RecordingDtypes(self.dtypes):
                result = self.module(*args, **kwargs)
        except Exception as error:  # The model is the user's code, and may fail in any way.
            site = site_of_exception(error)
            raise XpucError(
                f"the model fails on the artifact's inputs{f' at {site}' if site else ''}: "
                f"{summary_of(error)}",
                f"give the model that the artifact was compiled from; its signature is {signature}",
            ) from error
        leaves = [*pytree.tree_leaves(result), *(tensors[index] for index, _ in signature.mutations)]
        return [_as_array(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]

    def graph(self, signature: Signature, inputs: Sequence[Array]) -> tuple[fx.GraphModule, list[Any]]:
        """The operators that such a call runs, as export lists them, and the graph's arguments."""
        args, kwargs = self._arguments(signature, _as_tensors(inputs))
        module: Any = self.module
        if isinstance(self._model, nn.Module):
            with recording_assignments(module):
                program = exported_program(Source(module, args, kwargs))
            module = program.module()
        return module, pytree.tree_leaves((args, kwargs))

    def tensors(self) -> dict[str, torch.Tensor]:
        """Its parameters and buffers, under all of their names."""
        named = (self.module.named_parameters, self.module.named_buffers)
        return dict(itertools.chain.from_iterable(each(remove_duplicate=False) for each in named))

    def read(self, names: Sequence[str]) -> dict[str, Array]:
        tensors = self.tensors()
        return {name: _as_array(tensors[name]) for name in names}

    def write(self, arrays: Mapping[str, Array]) -> None:
        tensors = self.tensors()
        for name, array in arrays.items():
            tensors[name].detach().copy_(to_torch(array.copy()))

    def _arguments(
        self, signature: Signature, tensors: Sequence[torch.Tensor]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        values: dict[str, Any] = build_tree(signature.arguments, tensors, {})
        if isinstance(self._model, ExportedProgram):
            positional = self._model.call_spec.in_spec.child(0).num_children
            order = list(parameter_specs(self._model))
            if set(order) == set(values):
                values = {name: values[name] for name in order}
        else:
            positional = len(list(_by_position(self.module, list(values))))
        return tuple(values.values())[:positional], dict(list(values.items())[positional:])


def _by_position(module: nn.Module, names: Sequence[str]) -> Iterator[str]:
    """The first arguments, up to one that skips a parameter or that only a keyword can pass."""
    declared = inspect.signature(module.forward).parameters
    parameters = list(declared.values())
    has_keywords = any(each.kind is each.VAR_KEYWORD for each in parameters)
    for name in names:
        parameter = parameters[0] if parameters else None
        if parameter is not None and parameter.kind is parameter.VAR_POSITIONAL:
            if not name.startswith(parameter.name) and (name in declared or has_keywords):
                return
        elif parameter is not None:
            is_keyword = parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
            if is_keyword or (name != parameter.name and (name in declared or has_keywords)):
                return
            del parameters[0]
        yield name


class _RecordingDtypes(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, dtypes: set[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dtypes = dtypes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self._dtypes.add(dtype_name(result.dtype))
        return result


def _as_tensors(arrays: Sequence[Array]) -> list[torch.Tensor]:
    return [to_torch(np.array(array, array.dtype.newbyteorder("="), order="C")) for array in arrays]


def _as_array(tensor: torch.Tensor) -> Array:
    """A copy, since a result may be a view of state."""
    return to_array(tensor, "a result of the model").copy()
