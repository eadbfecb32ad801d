"""An ONNX file as the reference. It is run by other code than xpuc's translation, which is under test too."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from xpuc.compiler.frontend.capture.sources import summary_of
from xpuc.compiler.frontend.capture.weights import dtype_name
from xpuc.compiler.loading.onnx import OnnxModule
from xpuc.compiler.loading.onnx.values import is_narrow, torch_dtype
from xpuc.format.dtypes import Array
from xpuc.format.manifest import Signature
from xpuc.support.errors import XpucError, explaining
from xpuc.support.extras import importing_onnx
from xpuc.tools.sample_inputs import inputs_hint
from xpuc.tools.verify.eager import Eager

_Run: TypeAlias = Callable[[dict[str, Array]], Sequence[Any]]

_FATAL_ONLY = 4


class OnnxReference(Eager):
    """Results are ONNX Runtime's, or ONNX's own evaluator's where that cannot load the file.

    The translation still names the kernel that diverges, since the artifact records its operators.
    """

    def __init__(self, module: OnnxModule, path: Path) -> None:
        super().__init__(module)
        self._onnx, self._path = module, path
        self._replaced: dict[str, Array] = {}

    def call(self, signature: Signature, inputs: Sequence[Array]) -> list[Any]:
        # The translation shows which types the graph computes in.
        with suppress(XpucError):
            super().call(signature, inputs)
        feeds = {
            each.name: np.array(array, onnx.helper.tensor_dtype_to_np_dtype(each.type), order="C")
            for each, array in zip(self._onnx.inputs, inputs, strict=True)
        }
        with explaining(partial(self._failure, signature)):
            results = dict(zip((each.name for each in self._onnx.outputs), self._run(feeds), strict=True))
        narrow = (each for each in self._onnx.outputs if each.type and is_narrow(each.type))
        wider = {each.name: dtype_name(torch_dtype(each.type)) for each in narrow}
        return [np.asarray(each, wider.get(name)) for name, each in results.items()]

    def write(self, arrays: Mapping[str, Array]) -> None:
        super().write(arrays)
        if arrays:
            self._replaced |= {
                self._onnx.weight_names[name]: each for name, each in self.read([*arrays]).items()
            }
            vars(self).pop("_run", None)

    def _failure(self, signature: Signature, error: Exception) -> XpucError:
        return XpucError(
            f"{self.name} cannot run {self._path} on these inputs: {summary_of(error)}",
            inputs_hint(signature),
        )

    @cached_property
    def _run(self) -> _Run:
        # It would else report its use over the network.
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        with importing_onnx():
            import onnxruntime  # type: ignore[import-untyped]
        ends = [each.type for each in (*self._onnx.inputs, *self._onnx.outputs) if each.type]
        if not any(each == onnx.TensorProto.BFLOAT16 or is_narrow(each) for each in ends):
            # Its errors for an opset or a type that it lacks share no base class.
            with suppress(Exception):
                return self._in_runtime(onnxruntime)
        self.name = "ONNX's reference evaluator"
        evaluator = ReferenceEvaluator(onnx.load(self._path, format="protobuf"))
        return lambda feeds: list(evaluator.run(None, self._replaced | feeds))

    def _in_runtime(self, onnxruntime: Any) -> _Run:
        options = onnxruntime.SessionOptions()
        # Its fusions change what a quantized graph computes.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = _FATAL_ONLY
        self._held = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in self._replaced.items()}
        for name, value in self._held.items():
            options.add_initializer(name, value)
        session = onnxruntime.InferenceSession(self._path, options, providers=["CPUExecutionProvider"])
        self.name = "ONNX Runtime"
        return lambda feeds: list(session.run(None, feeds))
