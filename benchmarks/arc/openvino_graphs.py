"""The jobs as OpenVINO's graphs."""

import importlib.util
import sys
from typing import Any

import numpy as np

from benchmarks.arc.jobs import Job

MISSING = "OpenVINO is not installed. It comes with the extra `bench`."
_WHOLE_ROW = 2**64 - 1


def import_openvino() -> Any:
    """None if it is not installed."""
    if importlib.util.find_spec("openvino") is None:
        return None
    # It reports its use over the network, unless that is turned off before it is imported.
    sys.modules["openvino_telemetry"] = None
    import openvino

    return openvino


def settings(job: Job) -> dict[str, str]:
    """OpenVINO quantizes activations and lowers the precision only where xpuc is asked to."""
    group = {"w4a8": 128, "w8a8": _WHOLE_ROW}.get(job.quantize or "", 0)
    return {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f16" if job.dtype == "float16" else "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": str(group),
    }


def graph(job: Job) -> Any:
    openvino = import_openvino()
    ops = openvino.opset13
    shapes = [[*shape[:-2], -1, shape[-1]] if job.is_dynamic else list(shape) for shape in job.shapes]
    inputs = [ops.parameter(shape, np.dtype(job.dtype)) for shape in shapes]
    match job.operation:
        case "linear":
            result = ops.matmul(*inputs, _weight(openvino, job), False, True)
        case "matmul":
            result = ops.matmul(*inputs, False, False)
        case "convolution":
            result = ops.convolution(*inputs, _weight(openvino, job), *[[1, 1]] * 4)
        case "attention":
            query, *keys = inputs
            repeated = [_repeat_heads(ops, each, job.shapes[0][1]) for each in keys]
            result = ops.scaled_dot_product_attention(query, *repeated, causal=job.is_causal)
    return openvino.Model([result], inputs)


def _weight(openvino: Any, job: Job) -> Any:
    """A quantized one in the pattern that OpenVINO's own compression leaves."""
    ops = openvino.opset13
    if not job.quantize:
        return ops.constant(job.weight())
    codes, scales = job.codes_and_scales()
    stored = openvino.Tensor(openvino.Type.i4 if job.bits == 4 else openvino.Type.i8, codes.shape)
    flat = codes.ravel()
    stored.data.reshape(-1).view(np.int8)[:] = flat[::2] & 15 | flat[1::2] << 4 if job.bits == 4 else flat
    expanded = ops.multiply(ops.convert(ops.constant(stored), np.dtype(job.dtype)), ops.constant(scales))
    return ops.reshape(expanded, list(job.weight_shape), False)


def _repeat_heads(ops: Any, tensor: Any, heads: int) -> Any:
    """In the pattern that its GPU plugin takes for grouped attention."""
    batch, own, *rest = tensor.shape
    if own == heads:
        return tensor
    spread = ops.broadcast(ops.unsqueeze(tensor, 2), [batch, own, heads // own, *rest], None, "BIDIRECTIONAL")
    return ops.reshape(spread, [batch, heads, *rest], False)
