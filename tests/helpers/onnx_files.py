"""ONNX files from their text form, and what ONNX Runtime makes of them."""

import os
from pathlib import Path

import numpy as np
import onnx

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime


def model_of(text, opset=21, **weights):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    model = onnx.parser.parse_model(f"{header}\n{text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def saved(text, path="model.onnx", opset=21, **weights):
    onnx.save(model_of(text, opset, **weights), path)
    return Path(path)


def in_runtime(path, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(path, options)
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, inputs), strict=True))


def assert_same(found, wanted):
    assert list(found) == list(wanted)
    for name, each in wanted.items():
        np.testing.assert_allclose(np.asarray(found[name]), each, 1e-4, 1e-5, err_msg=name, strict=True)


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def integers(high, *shape, dtype=np.int64):
    return np.random.default_rng(shape).integers(high, size=shape).astype(dtype)
