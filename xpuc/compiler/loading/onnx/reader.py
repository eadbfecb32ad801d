"""Reading a file and its tensors, of which none may lie outside its folder or claim more than is there."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, SparseTensorProto, TensorProto, numpy_helper

from xpuc.compiler.frontend.capture.weights import dtype_name
from xpuc.compiler.loading.errors import cut_short
from xpuc.compiler.loading.onnx.values import is_narrow, torch_dtype, type_name
from xpuc.format.dtypes import DTYPES, Array
from xpuc.format.repository import file_within
from xpuc.support.errors import XpucError, explaining
from xpuc.support.files import reading, reading_download

_LARGEST_MESSAGE = 2**31
"""Bytes. It is Protocol Buffers' limit."""
_MOST_SPARSE = 2**26
"""Elements. A sparse tensor is made dense, and its file does not bound that size."""
_BITS = {"int2": 2, "int4": 4, "float4": 4, "float6": 6}


def read_model(path: Path) -> ModelProto:
    with reading(path) as file:
        if path.stat().st_size >= _LARGEST_MESSAGE:
            raise XpucError(f"{path} is too large for an ONNX file", "save its weights as external data")
        content = file.read()
    with explaining(lambda _: cut_short(path)):
        model: ModelProto = ModelProto.FromString(content)
    # Both follow all but a few bytes of the file, so one that ends between two fields lacks them.
    if not (model.HasField("graph") and model.opset_import):
        raise cut_short(path)
    return model


def read_tensor(proto: TensorProto | SparseTensorProto, path: Path) -> Array:
    """`path` is the model's. A narrow type is widened."""
    with explaining(lambda _: cut_short(path)):
        return _sparse(proto, path) if isinstance(proto, SparseTensorProto) else _dense(proto, path)


def _dense(proto: TensorProto, path: Path) -> Array:
    kind, shape = proto.data_type, tuple(proto.dims)
    dtype = DTYPES[dtype_name(torch_dtype(kind))]
    bits = next((n for name, n in _BITS.items() if name in type_name(kind)), None)
    bits = bits or 8 * onnx.helper.tensor_dtype_to_np_dtype(kind).itemsize
    nbytes = -(-math.prod(shape) * bits // 8)
    if min(shape, default=0) < 0:
        raise cut_short(path)
    if proto.data_location == TensorProto.EXTERNAL:
        data = _external(proto, nbytes, path)
        if not is_narrow(kind):
            return np.require(data.view(dtype).reshape(shape), requirements="A")
        proto = TensorProto(data_type=kind, dims=shape, raw_data=data.tobytes())
    elif is_narrow(kind) and max(len(proto.raw_data), len(proto.int32_data)) < nbytes:
        raise cut_short(path)
    return numpy_helper.to_array(proto).astype(dtype)


def _sparse(proto: SparseTensorProto, path: Path) -> Array:
    if math.prod(proto.dims) > _MOST_SPARSE:
        raise XpucError(f"{path} has a sparse tensor of {list(proto.dims)}", "save it as a dense one")
    values, indices = _dense(proto.values, path), _dense(proto.indices, path)
    dense = np.zeros(tuple(proto.dims), values.dtype)
    if indices.ndim == 1:
        dense.flat[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return dense


def _external(proto: TensorProto, nbytes: int, path: Path) -> Array:
    fields = {entry.key: entry.value for entry in proto.external_data}
    place, offset = file_within(path.parent, fields["location"]), int(fields.get("offset", 0))
    with reading_download(place) as file:
        length = int(fields.get("length", 0)) or nbytes
        if length != nbytes or not 0 <= offset <= place.stat().st_size - nbytes:
            raise cut_short(place)
        return np.asarray(np.memmap(file, np.uint8, "c", offset, nbytes)) if nbytes else np.empty(0, np.uint8)
