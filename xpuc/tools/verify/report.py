"""A whole verification, from loading both models to the report."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from xpuc.compiler.frontend.capture.export import quiet
from xpuc.compiler.loading.shape_syntax import parse_inputs
from xpuc.format.artifact import Artifact
from xpuc.format.dtypes import Array
from xpuc.format.pipelines import DECODE_BATCH, Training
from xpuc.format.symbols import bind_symbols
from xpuc.format.weights import as_state_dict, as_stored
from xpuc.runtime.model import CompiledModel
from xpuc.runtime.placement import Placement, place
from xpuc.support.errors import XpucError
from xpuc.support.progress import stage
from xpuc.tools.verify.differences import TOLERANCES, Tolerance, coarsest, compare
from xpuc.tools.verify.eager import (
    choose_entry,
    differing_weights,
    eager_for,
    load_reference,
    reference_for,
    text_context,
)
from xpuc.tools.verify.locating import Finding, Symptom, locate
from xpuc.tools.verify.results import STATEFUL_CALLS, Call, Pair, Result, plain_calls, text_calls

Report = dict[str, Any]

_PRECISIONS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class VerifyOptions:
    """The options of `xpuc verify`."""

    inputs: Sequence[str] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)
    seed: int = 0
    entry: str | None = None
    calls: int | None = None
    rtol: float | None = None
    atol: float | None = None
    factory: str | None = None
    trust: bool = False
    mode: str | None = None
    device: str | None = None
    target: str | None = None
    weights: Path | None = None
    threads: int | None = None


def verify(artifact: Artifact, path: Path, options: VerifyOptions) -> Report:
    """The report that docs/guide/debugging.md describes."""
    manifest, entry = artifact.manifest, choose_entry(artifact, options.entry)
    inputs = parse_inputs(options.inputs)
    placement = place(
        artifact, options.device, options.target, options.weights, options.seed, options.threads
    )
    stage("read")
    model = load_reference(manifest, path, options.factory, options.trust, options.mode)
    with quiet(), CompiledModel(placement) as compiled:
        compiled.entry(entry)
        stage("compare")
        eager = eager_for(reference_for(entry, artifact, model), path)
        differing = differing_weights(manifest, placement.arrays, eager)
        pair = Pair(compiled, placement, eager)
        if context := text_context(manifest, model):
            batches = DECODE_BATCH in manifest.signatures
            calls = text_calls(model, context, inputs, options.sizes, options.seed, batches=batches)
        else:
            least = options.calls or (STATEFUL_CALLS if pair.has_state(entry) else 1)
            calls = plain_calls(compiled, artifact, entry, inputs, options.sizes, options.seed, least)
        quantization = None if differing else _dequantize(placement, pair, calls[0])
        run = _Verification(placement, pair, options)
        described = [run.call(call) for call in calls]
    compared = [each for call in described for each in call["results"] if each["status"] != "random"]
    if pair.overflow and all(each["status"] == "ok" for each in compared):
        raise pair.overflow
    if pair.is_random and not compared:
        raise XpucError(
            "all of the model's results depend on random numbers, which cannot be compared with the model's",
            "compile it in eval mode, or let it take the random numbers as an input",
        )
    return {
        "ok": not differing and all(each["status"] == "ok" for each in compared),
        "device": placement.candidate.name,
        "device_name": placement.candidate.info.name,
        "target": placement.variant.target,
        "reference": eager.name,
        "precision": run.precision(),
        **asdict(run.tolerance()),
        "differing_weights": differing,
        "quantization_error": quantization,
        "calls": described,
        "first_kernel": run.locate(),
        "notes": list(_notes(artifact, pair, described)),
    }


@dataclass(frozen=True)
class _Case:
    """A call whose results are to be traced back to a kernel, with the state from before it."""

    number: int
    call: Call
    state: dict[str, Array]
    symptoms: list[Symptom]


class _Verification:
    def __init__(self, placement: Placement, pair: Pair, options: VerifyOptions) -> None:
        self._placement, self._pair, self._options = placement, pair, options
        self._count = 0
        self._cases: dict[bool, _Case] = {}
        """Under True the first call with a wrong result, under False the first with NaN on both sides."""

    def precision(self) -> str:
        """The coarsest float type that either side computes in."""
        manifest = self._placement.artifact.manifest
        dtypes = [*self._pair.eager.dtypes, _PRECISIONS.get(str(manifest.options.get("precision")), "")]
        demotes = any(site.treatment == "demoted" for site in self._placement.variant.fp64_sites)
        return coarsest([*dtypes, "float32"] if demotes else dtypes)

    def tolerance(self) -> Tolerance:
        rtol = self._options.rtol
        return Tolerance(TOLERANCES[self.precision()] if rtol is None else rtol, self._options.atol)

    def call(self, call: Call) -> Report:
        state = self._pair.state()
        results, tolerance = self._pair.call(call), self.tolerance()
        rows = [_row(result, tolerance) for result in results]
        for is_wrong, key in ((True, "mismatches"), (False, "shared_nans")):
            shown = [result for result, row in zip(results, rows, strict=True) if row.get(key)]
            symptoms = [
                Symptom(each.buffer, each.expected, tolerance, is_wrong)
                for each in shown
                if each.buffer is not None
            ]
            if symptoms:
                self._cases.setdefault(is_wrong, _Case(self._count, call, state, symptoms))
        self._count += 1
        signature = self._placement.artifact.manifest.signatures[call.entry]
        return {
            "entry": call.entry,
            "inputs": [
                _tensor(spec.name, array) for spec, array in zip(signature.inputs, call.inputs, strict=True)
            ],
            "sizes": bind_symbols(signature, [array.shape for array in call.inputs]),
            "results": rows,
        }

    def locate(self) -> Finding | None:
        case = self._cases.get(True) or self._cases.get(False)
        if case is None:
            return None
        placement = replace(self._placement, arrays={**self._placement.arrays, **case.state})
        # An absolute tolerance suits only the results that it was chosen for.
        tolerance = Tolerance(min(self.tolerance().rtol, max(TOLERANCES.values())))
        stage("find the kernel")
        self._pair.restore_eager(case.state)
        try:
            with quiet():
                finding = locate(
                    placement, self._pair.eager, case.call, case.symptoms, tolerance, self.precision()
                )
        except XpucError as error:
            finding = {"cause": "unknown", "reason": error.message}
        return {"call": case.number, **finding}


def _dequantize(placement: Placement, pair: Pair, call: Call) -> float | None:
    """Give eager the quantized weights. Returns the relative error that they cause in its results."""
    manifest, eager = placement.artifact.manifest, pair.eager
    forms = {each.name: each.quantization for each in manifest.weights if each.quantization}
    if not forms:
        return None

    def outputs() -> list[Array]:
        pair.restore_eager(pair.state())
        return [
            each
            for each in eager.call(manifest.signatures[call.entry], call.inputs)
            if hasattr(each, "shape")
        ]

    original = outputs()
    for name, form in forms.items():
        weights = [each for each in manifest.weights if each.name in (name, form.scales)]
        eager.write(as_state_dict(weights, lambda each: as_stored(placement.arrays[each.name], each)))
    # Other weights may give a result of another size, where the data decide that.
    pairs = [(new, old) for new, old in zip(outputs(), original, strict=True) if new.shape == old.shape]
    return (
        None
        if pair.is_random
        else max((compare(*each, Tolerance(0)).relative_error for each in pairs), default=0)
    )


def _row(result: Result, tolerance: Tolerance) -> Report:
    row = {**_tensor(result.name, result.actual), "kind": result.kind}
    if result.is_random:
        return {**row, "status": "random"}
    if result.actual.shape != result.expected.shape:
        return {**row, "status": "mismatch", "expected_shape": list(result.expected.shape)}
    difference = compare(result.actual, result.expected, tolerance)
    return {**row, "status": "mismatch" if difference.mismatches else "ok", **asdict(difference)}


def _tensor(name: str, array: Array) -> Report:
    return {"name": name, "dtype": array.dtype.name, "shape": list(array.shape)}


def _notes(artifact: Artifact, pair: Pair, calls: Sequence[Report]) -> Iterator[str]:
    manifest, trains = artifact.manifest, Training.member in artifact.modules
    rows = [row for call in calls for row in call["results"]]
    statuses = {row["status"] for row in rows}
    if trains:
        yield "only the forward pass in eval mode is compared: a model file has no loss and no optimizer"
    elif others := sorted(manifest.signatures.keys() - {call["entry"] for call in calls}):
        yield f"--entry chooses another entry point: {', '.join(others)}"
    if "random" in statuses:
        yield "results that depend on random numbers cannot be compared: xpuc draws others than the reference"
    elif pair.is_random and "mismatch" in statuses and not trains:
        yield "the artifact draws random numbers and the model does not: was it compiled in training mode?"
    if any("expected_shape" in row for row in rows):
        yield "a size that depends on the data differs, as it can if a value is within rounding of a limit"
    if any(row.get("shared_nans") for row in rows):
        yield "where both give NaN, little is verified: other inputs may avoid it"
