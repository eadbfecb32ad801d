"""ONNX Runtime and OpenVINO on the CPU, in fp32. They need the extra `bench`."""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.models import Case


def peers_of(
    case: Case, program: torch.export.ExportedProgram, outputs: Sequence[str], folder: Path
) -> dict[str, Callable[[], dict[str, Any]]]:
    """A call for each, from arrays to arrays of their own. Both read one ONNX file, with fixed shapes."""
    path, arrays = folder / "model.onnx", case.arrays
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        torch.onnx.export(program, f=path, input_names=list(arrays), output_names=outputs, verbose=False)
    return {name: partial(call, arrays) for name, call in peers_for_file(path, outputs).items()}


def peers_for_file(path: Path, outputs: Sequence[str]) -> dict[str, Callable[[Any], dict[str, Any]]]:
    """For each, a function from the ONNX file's inputs by name to its outputs."""
    # Both report their use over the network, unless that is turned off before they are imported.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None
    import onnxruntime
    import openvino

    threads = torch.get_num_threads()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    # By default OpenVINO computes in bf16 where the processor can, and leaves a core's second thread idle.
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": threads > (os.cpu_count() or 1) // 2,
    }
    compiled = openvino.Core().compile_model(path, "CPU", settings)
    assert compiled.get_property("INFERENCE_NUM_THREADS") == threads, "OpenVINO took other threads"
    request = compiled.create_infer_request()
    return {
        "ONNX Runtime": lambda arrays: dict(zip(outputs, session.run(None, arrays), strict=True)),
        "OpenVINO": lambda arrays: dict(
            zip(outputs, request.infer(arrays, share_inputs=True).values(), strict=True)
        ),
    }
