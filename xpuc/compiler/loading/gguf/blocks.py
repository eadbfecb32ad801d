"""ggml's blocks, taken apart into codes and what they share. ggml-common.h has their fields."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gguf.constants import GGML_QUANT_SIZES, QK_K
from gguf.constants import GGMLQuantizationType as Kind
from gguf.quants import IQ4_NL, Q4_K

from xpuc.compiler.frontend.coded_weights import CodedWeight
from xpuc.format.dtypes import Array

FLOATS = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}

Parts = dict[str, Any]
"""The arguments of `CodedWeight`. Each array has a row for each block."""


def coded_weight(rows: Array, kind: Kind) -> CodedWeight:
    """`rows` are a tensor's bytes. Raises `ValueError` if a scale is not finite."""
    elements, nbytes = GGML_QUANT_SIZES[kind]
    parts = CODED[kind](rows.reshape(-1, nbytes))
    group = elements // parts["scales"].shape[1]
    for name, each in parts.items():
        if isinstance(each, np.ndarray):
            if each.dtype == np.float16 and not np.isfinite(each).all():
                raise ValueError("it has a scale that is infinite or NaN")
            parts[name] = torch.from_numpy(np.ascontiguousarray(each)).view(*rows.shape[:-1], -1)
    return CodedWeight(**parts, group=group, block=QK_K if "block_scales" in parts else 0)


def _cut(blocks: Array, *lengths: int) -> list[Array]:
    """Fields of these lengths, and the rest."""
    return np.split(blocks, np.cumsum(lengths), 1)


def _half(field: Array) -> Array:
    return np.ascontiguousarray(field).view(np.float16)


def _fields(packed: Array, width: int, run: int) -> Array:
    """Of `width` bits. In each `run` of bytes, the lowest fields of all come first, then the next."""
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    fields: Array = packed.reshape(len(packed), -1, 1, run) >> shifts & 2**width - 1
    return fields.reshape(len(packed), -1)


def _centred(codes: Array, bits: int) -> Array:
    return codes.view(np.int8) - np.int8(1 << bits - 1)


def _q4_0(blocks: Array) -> Parts:
    scale, codes = _cut(blocks, 2)
    return {"codes": _centred(_fields(codes, 4, 16), 4), "bits": 4, "scales": _half(scale)}


def _q4_1(blocks: Array) -> Parts:
    scale, offset, codes = _cut(blocks, 2, 2)
    return {"codes": _fields(codes, 4, 16), "bits": 4, "scales": _half(scale), "offsets": _half(offset)}


def _q5_0(blocks: Array) -> Parts:
    scale, high, low = _cut(blocks, 2, 4)
    codes = _fields(low, 4, 16) | np.unpackbits(high, 1, bitorder="little") << 4
    return {"codes": _centred(codes, 5), "bits": 5, "scales": _half(scale)}


def _q5_1(blocks: Array) -> Parts:
    scale, offset, high, low = _cut(blocks, 2, 2, 4)
    codes = _fields(low, 4, 16) | np.unpackbits(high, 1, bitorder="little") << 4
    return {"codes": codes, "bits": 5, "scales": _half(scale), "offsets": _half(offset)}


def _q8_0(blocks: Array) -> Parts:
    scale, codes = _cut(blocks, 2)
    return {"codes": codes.view(np.int8), "bits": 8, "scales": _half(scale)}


def _with_minima(codes: Array, bits: int, scales: Array, minima: Array, factors: Array) -> Parts:
    """`factors` are the block's two halves, of which the second is subtracted."""
    return {
        "codes": codes,
        "bits": bits,
        "scales": scales.view(np.int8),
        "offsets": -minima.view(np.int8),
        "block_scales": _half(factors[:, :2]),
        "block_offsets": _half(factors[:, 2:]),
    }


def _q2_k(blocks: Array) -> Parts:
    shared, codes, factors = _cut(blocks, 16, 64)
    return _with_minima(_fields(codes, 2, 32), 2, shared & 15, shared >> 4, factors)


def _q3_k(blocks: Array) -> Parts:
    high, low, low_scales, high_scales, factor = _cut(blocks, 32, 64, 8, 4)
    codes = _centred(_fields(low, 2, 32) | _fields(high, 1, 32) << 2, 3)
    scales = _centred(_fields(low_scales, 4, 8) | _fields(high_scales, 2, 4) << 4, 6)
    return {"codes": codes, "bits": 3, "scales": scales, "block_scales": _half(factor)}


def _q4_k(blocks: Array) -> Parts:
    factors, shared, codes = _cut(blocks, 4, 12)
    return _with_minima(_fields(codes, 4, 32), 4, *Q4_K.get_scale_min(shared), factors)


def _q5_k(blocks: Array) -> Parts:
    factors, shared, high, low = _cut(blocks, 4, 12, 32)
    codes = _fields(low, 4, 32) | _fields(high, 1, 32) << 4
    return _with_minima(codes, 5, *Q4_K.get_scale_min(shared), factors)


def _q6_k(blocks: Array) -> Parts:
    low, high, scales, factor = _cut(blocks, 128, 64, 16)
    codes = _centred(_fields(low, 4, 64) | _fields(high, 2, 32) << 4, 6)
    return {"codes": codes, "bits": 6, "scales": scales.view(np.int8), "block_scales": _half(factor)}


def _levels(packed: Array) -> Array:
    """The 16 uneven levels of the IQ4 types are bytes, and are kept as those."""
    return np.array(IQ4_NL.kvalues, np.int8)[_fields(packed, 4, 16)]


def _iq4_nl(blocks: Array) -> Parts:
    scale, codes = _cut(blocks, 2)
    return {"codes": _levels(codes), "bits": 8, "scales": _half(scale)}


def _iq4_xs(blocks: Array) -> Parts:
    factor, high_scales, low_scales, codes = _cut(blocks, 2, 2, 4)
    scales = _centred(_fields(low_scales, 4, 1) | _fields(high_scales, 2, 1) << 4, 6)
    return {"codes": _levels(codes), "bits": 8, "scales": scales, "block_scales": _half(factor)}


CODED: dict[Kind, Callable[[Array], Parts]] = {
    Kind.Q4_0: _q4_0,
    Kind.Q4_1: _q4_1,
    Kind.Q5_0: _q5_0,
    Kind.Q5_1: _q5_1,
    Kind.Q8_0: _q8_0,
    Kind.Q2_K: _q2_k,
    Kind.Q3_K: _q3_k,
    Kind.Q4_K: _q4_k,
    Kind.Q5_K: _q5_k,
    Kind.Q6_K: _q6_k,
    Kind.IQ4_NL: _iq4_nl,
    Kind.IQ4_XS: _iq4_xs,
}
