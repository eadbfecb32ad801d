"""Run under Intel's driver on a simulated GPU, which writes each binary that it loads to the working folder.

python dump_kernels.py MODEL.xml SETTINGS_JSON SHAPES_JSON
"""

import json
import sys

import numpy as np

sys.modules["openvino_telemetry"] = None
import openvino  # noqa: E402

path, settings, shapes = sys.argv[1], *map(json.loads, sys.argv[2:])
model = openvino.Core().compile_model(path, "GPU", settings)
if any(each.partial_shape.is_dynamic for each in model.inputs):
    # The kernels are chosen at the first call.
    types = [each.element_type.to_dtype() for each in model.inputs]
    model([np.zeros(shape, dtype) for shape, dtype in zip(shapes, types, strict=True)])
