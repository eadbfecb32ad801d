"""A program's parameters, buffers and tensor constants."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram

from xpuc.format.manifest import Weight
from xpuc.support.errors import XpucError

_SAME_WIDTH = {1: torch.uint8, 2: torch.int16}


@dataclass(frozen=True)
class Weights:
    described: tuple[Weight, ...]
    values: dict[str, npt.NDArray[Any]]
    owners: dict[str, str]
    """For every name in the program, the name that its tensor is stored under."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def collect_weights(program: ExportedProgram) -> Weights:
    unsaved = set(program.graph_signature.non_persistent_buffers) | set(program.constants)
    everything = {**program.state_dict, **program.constants}
    tensors = {name: value for name, value in everything.items() if isinstance(value, torch.Tensor)}

    tied: dict[object, list[str]] = {}
    for name, tensor in tensors.items():
        _require_values(name, tensor)
        place = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj())
        tied.setdefault(place if tensor.numel() else name, []).append(name)

    described, values = [], {}
    owners: dict[str, str] = {}
    for names in tied.values():
        saved = [name for name in names if name not in unsaved]
        owner, *aliases = saved or names
        tensor = tensors[owner]
        dtype = dtype_name(tensor.dtype)
        described.append(Weight(owner, dtype, tuple(tensor.shape), dtype, tuple(aliases), bool(saved)))
        values[owner] = _view(owner, tensor)
        owners |= dict.fromkeys(names, owner)
    return Weights(tuple(described), values, owners)


def _require_values(name: str, tensor: torch.Tensor) -> None:
    if tensor.is_meta or isinstance(tensor, FakeTensor):
        raise XpucError(f"the weight {name!r} has no values", "load the weights before compiling the model")
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise XpucError(
            f"the weight {name!r} is sparse or quantized", "make it a dense floating-point tensor"
        )


def _view(name: str, tensor: torch.Tensor) -> npt.NDArray[Any]:
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    dtype = dtype_name(tensor.dtype)
    if hasattr(np, dtype) or tensor.dtype == torch.bool:
        array = tensor.numpy()
    elif hasattr(ml_dtypes, dtype) and tensor.itemsize in _SAME_WIDTH:
        array = tensor.view(_SAME_WIDTH[tensor.itemsize]).numpy().view(getattr(ml_dtypes, dtype))
    else:
        raise XpucError(f"the weight {name!r} has the unsupported dtype {dtype}", "convert it to float32")
    array.flags.writeable = False
    return array
