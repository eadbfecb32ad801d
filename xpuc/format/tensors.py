"""Between the tensors that users hold and NumPy arrays.

torch is looked up, never imported: whoever holds a torch tensor has imported it.
"""

import ctypes
import sys
from typing import Any

import numpy as np

from xpuc.format.dtypes import DTYPES, Array, is_bfloat16
from xpuc.support.errors import XpucError

# From dlpack.h: where DLTensor keeps its DLDataType's code, and two of the codes.
_DLPACK_CODE_OFFSET = 20
_DLPACK_UINT, _DLPACK_BFLOAT = 1, 4

_NUMPY = (np.ndarray, np.generic)


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_tensor(value: object) -> bool:
    return isinstance(value, _NUMPY) or hasattr(value, "__dlpack__")


def to_array(value: Any, name: str) -> Array:
    """`value` as an array with its strides and byte order, sharing its memory where the host can see that."""
    if isinstance(value, _NUMPY):
        return np.asarray(value)
    from_torch = is_torch(value)
    if not (from_torch or is_tensor(value)):
        raise XpucError(
            f"{name!r} is {type(value).__name__}, but the model takes a tensor there",
            "pass a NumPy array, a torch tensor or anything with DLPack",
        )
    try:
        return _from_torch(value) if from_torch else _from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise XpucError(f"cannot read {name!r}: {error}", "pass a dense tensor in host memory") from error


def to_torch(array: Array) -> Any:
    torch = sys.modules["torch"]
    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    if array.itemsize == 1 and (name := array.dtype.type.__name__).startswith("float8"):
        return torch.from_numpy(array.view(np.int8)).view(getattr(torch, name))
    return torch.from_numpy(array)


def can_overwrite(value: object, array: Array) -> bool:
    """Whether `overwrite` would work, given `array = to_array(value)`."""
    repeats = any(stride == 0 and n > 1 for stride, n in zip(array.strides, array.shape, strict=True))
    return array.flags.writeable and not isinstance(value, np.generic) and not (repeats and array.size)


def overwrite(value: Any, array: Array, new: Array) -> None:
    if is_torch(value):
        # Through torch, which knows of other devices and tells autograd that the tensor has changed.
        with sys.modules["torch"].inference_mode(value.is_inference()):
            value.detach().copy_(to_torch(new))
    else:
        np.copyto(array, new)


def _from_torch(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:
        return _from_torch(tensor.detach().resolve_neg().view(torch.int16)).view(DTYPES["bfloat16"])
    try:
        # Forcing costs several operators even where there is nothing to do.
        return np.asarray(tensor.numpy())
    except (RuntimeError, TypeError):
        return np.asarray(tensor.numpy(force=True))


def _from_dlpack(value: Any) -> Array:
    array: Array
    try:
        array = np.from_dlpack(value)
    except (BufferError, RuntimeError):
        array = np.from_dlpack(_BfloatAsBits(value)).view(DTYPES["bfloat16"])
    return array


class _BfloatAsBits:
    """Exports a bfloat16 tensor as uint16, since NumPy's DLPack import has no bfloat16."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __dlpack__(self, **_: object) -> Any:
        capsule = self._value.__dlpack__()
        prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        code = ctypes.c_uint8.from_address(tensor + _DLPACK_CODE_OFFSET)
        if code.value != _DLPACK_BFLOAT:
            raise ValueError("NumPy cannot reach its memory, or lacks its dtype")
        code.value = _DLPACK_UINT
        return capsule
