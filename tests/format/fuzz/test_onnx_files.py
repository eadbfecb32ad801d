"""A spoiled ONNX file is read, or refused with an XpucError."""

from contextlib import suppress

import numpy as np
from hypothesis import given

from tests.format.fuzz.mutations import fuzzed, spoiled_bytes
from tests.helpers.onnx_files import floats, model_of
from xpuc import XpucError
from xpuc.compiler.frontend.capture.export import exported_program, quiet
from xpuc.compiler.loading.load import load_model

TEXT = """
g (float[n, 2] x, bool c) => (float[?] y) <int64[1] flat = {-1}> {
    a = Gemm<alpha = 2.0>(x, w)
    b = local.F(a)
    d = If(c) <then_branch = t () => (float[?, 2] p) { p = Neg(b) },
               else_branch = f () => (float[?, 2] q) { q = Add(a, e) }>
    y = Reshape(d, flat)
}
<domain: "local", opset_import: ["": 21]>
F (x) => (y) { y = Shrink(x) }"""


def _content():
    model = model_of(TEXT, w=floats(2, 2))
    tensor = model.graph.initializer.add(name="e", data_type=1, dims=[2], data_location=1)
    for key, value in {"location": "data", "offset": "4", "length": "8"}.items():
        tensor.external_data.add(key=key, value=value)
    return model.SerializeToString()


@fuzzed
@given(content=spoiled_bytes(_content()))
def test_a_spoiled_file(tmp_path, content):
    (tmp_path / "data").write_bytes(np.ones(3, np.float32).tobytes())
    (path := tmp_path / "model.onnx").write_bytes(content)
    with suppress(XpucError), quiet():
        if source := load_model(path).default:
            exported_program(source)
