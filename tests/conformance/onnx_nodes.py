"""Compile ONNX's own node tests, and compare what becomes of each with the record.

Every input stays an input of the artifact, shapes and axes too. Many cases share one artifact, which is
split until a failure has its case.
"""

import argparse
import collections
import fnmatch
import os
import re
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx.backend.test.case.node import collect_testcases

import xpuc
from tests.conformance import results
from tests.conformance.processes import in_processes, warm_up
from tests.conformance.results import Outcome, Result
from xpuc.compiler.frontend.capture.weights import dtype_name
from xpuc.compiler.loading.onnx import load_onnx
from xpuc.compiler.loading.onnx.values import torch_dtype
from xpuc.format.dtypes import DTYPES
from xpuc.format.tensors import to_array, to_torch

SWEEP = "onnx"
_DRAWING = ("Bernoulli", "RandomUniformLike")
_MOST_NODES = 80
"""In one artifact. An operator that ONNX defines by a function counts as several."""
_FORKING = ("If", "Loop", "Scan", "CumSum", "CumProd", "DFT", "LinearAttention")
"""A branch or a loop has its model exported again, with all that shares it."""


def cases():
    """Those whose inputs and outputs are tensors of numbers, by name."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {
            each.name.removeprefix("test_"): each for each in collect_testcases(None) if _is_numeric(each)
        }


def _is_numeric(case):
    ends = (*case.model.graph.input, *case.model.graph.output)
    return all(each.type.tensor_type.elem_type not in (0, onnx.TensorProto.STRING) for each in ends)


def _arrays(values):
    """A type that an artifact cannot have, such as int4, is given in the one that holds it."""
    arrays = (
        onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in values
    )
    return [
        x.astype(DTYPES[dtype_name(torch_dtype(onnx.helper.np_dtype_to_tensor_dtype(x.dtype)))])
        for x in arrays
    ]


def _draws(case):
    is_dropout = "training_dropout" in case.name and "zero_ratio" not in case.name
    return is_dropout or any(node.op_type in _DRAWING for node in case.model.graph.node)


def judge(case, found):
    """By the case's own tolerance, as ONNX's runner does."""
    outcome = Result(Outcome.PASS)
    for ours, wanted in zip(found, _arrays(case.data_sets[0][1]), strict=True):
        if (ours.dtype, ours.shape) != (wanted.dtype, wanted.shape):
            return Result(
                Outcome.WRONG, f"{ours.dtype}{list(ours.shape)} for {wanted.dtype}{list(wanted.shape)}"
            )
        if _draws(case):
            return Result(Outcome.UNTESTED, "it expects the draws of NumPy's generator")
        is_bfloat16 = wanted.dtype.name == "bfloat16"
        if wanted.dtype.kind in "iub":
            if not np.array_equal(ours, wanted):
                return Result(Outcome.WRONG, "other values", f"{ours}\n{wanted}")
            continue
        kind = np.complex128 if wanted.dtype.kind == "c" else np.float64
        a, b = ours.astype(kind), wanted.astype(kind)
        if np.allclose(a, b, max(case.rtol, 2**-6 * is_bfloat16), case.atol, equal_nan=True):
            continue
        unit = torch.finfo(to_torch(wanted).dtype).eps * np.abs(b[np.isfinite(b)]).max(initial=0)
        if not np.allclose(a, b, 0, 4 * unit, equal_nan=True):
            return Result(Outcome.WRONG, "other values", f"{ours}\n{wanted}")
        outcome = Result(Outcome.ROUNDING, "within 4 units in the last place of the largest element")
    return outcome


class _Together(torch.nn.Module):
    def __init__(self, modules):
        super().__init__()
        self.parts = torch.nn.ModuleList(modules)

    def forward(self, groups):
        return [list(part(*inputs).values()) for part, inputs in zip(self.parts, groups, strict=True)]


def _in_pytorch(loaded, inputs, _):
    with torch.no_grad():
        found = _Together([each.model for each in loaded])([list(map(to_torch, each)) for each in inputs])
    return [[to_array(x, "a result") for x in each] for each in found]


def _compiled(loaded, inputs, target):
    examples = [list(each.default.args) for each in loaded]
    for group, given in zip(examples, inputs, strict=True):
        # A few cases leave a dimension open.
        group[:] = [
            x if x.shape == y.shape else torch.ones(y.shape, dtype=x.dtype)
            for x, y in zip(group, given, strict=True)
        ]
    artifact = xpuc.compile(_Together([each.model for each in loaded]).eval(), (examples,), targets=[target])
    with xpuc.load_compiled(artifact) as model:
        return [
            [np.array(x) if isinstance(x, np.ndarray) else to_array(x, "") for x in each]
            for each in model(inputs)
        ]


def run_cases(chosen, target="cpu"):
    """The result of each, by name. With the target `eager`, the translation runs in PyTorch."""
    found, loaded = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for name, case in chosen.items():
            onnx.save(case.model, path := Path(folder, f"{name}.onnx"))
            try:
                loaded[name] = load_onnx(path)
            except xpuc.XpucError as error:
                found[name] = _failure(error)
    pending = [list(loaded)] if loaded else []
    while pending:
        names = pending.pop()
        try:
            inputs = [_arrays(chosen[name].data_sets[0][0]) for name in names]
            outputs = (_in_pytorch if target == "eager" else _compiled)(
                [loaded[n] for n in names], inputs, target
            )
        except Exception as error:
            named = [name for name in names if f" {name}.onnx" in str(error)]
            if len(names) == 1:
                found[names[0]] = _failure(error)
            elif named:
                pending += filter(
                    None, [[name for name in names if name not in named], *([name] for name in named)]
                )
            else:
                pending += names[: len(names) // 2], names[len(names) // 2 :]
        else:
            found |= {name: judge(chosen[name], each) for name, each in zip(names, outputs, strict=True)}
    return found


def _failure(error):
    is_refusal = isinstance(error, xpuc.XpucError) and "internal error" not in str(error)
    text = " ".join(getattr(error, "message", repr(error)).split())
    text = re.sub(r"^torch.export cannot capture .*? in |\d+ operators? of \S+ |hint: .*", "", text).strip()
    return Result(
        Outcome.REFUSED if is_refusal else Outcome.ERROR,
        text[:200],
        "".join(traceback.format_exception(error)),
    )


def _batches(chosen):
    batch, weight = {}, 0
    for name, case in chosen.items():
        operators = [node.op_type for node in case.model.graph.node]
        # Many sizes from data in one model take longer than the same apart.
        has_axes = any(each.name == "axes" for each in case.model.graph.input)
        if has_axes or any(each in _FORKING for each in operators):
            yield {name: case}
            continue
        batch[name], weight = case, weight + 4 + len(operators) // 4
        if weight >= _MOST_NODES:
            yield batch
            batch, weight = {}, 0
    yield batch


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.conformance.onnx_nodes", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", default=["*"], metavar="CASE", help="a name, or a pattern such as 'resize_*'")
    add(
        "--recorded-as", action="append", choices=[*(each.value for each in Outcome), "new"], help="only such"
    )
    add("--target", default="cpu", help="instead of cpu; `eager` runs the translation in PyTorch")
    add("--jobs", type=int, default=1)
    add(
        "--record", action="store_true", help="write the outcomes down instead of expecting the recorded ones"
    )
    add("--verbose", action="store_true", help="print the details of each case that does not pass")
    options, known = parser.parse_args(), results.recorded(SWEEP)
    warnings.simplefilter("ignore")
    chosen = {
        name: case
        for name, case in sorted(cases().items())
        if any(fnmatch.fnmatchcase(name, each) for each in options.patterns)
        and (
            not options.recorded_as
            or (known[name].outcome.value if name in known else "new") in options.recorded_as
        )
    }
    warm_up(["cpu"])
    batches, tally, surprises = (
        [(each, options.target) for each in _batches(chosen)],
        collections.Counter(),
        0,
    )
    for (batch, _), found in in_processes(run_cases, batches, options.jobs, share=40):
        for name, result in (dict.fromkeys(batch, found) if isinstance(found, Result) else found).items():
            changed = name not in known or known[name].outcome is not result.outcome
            surprises += result.outcome.is_fault or (changed and not options.record)
            tally[result.outcome.value] += 1
            if result.outcome.is_fault or (changed and (name in known or result.outcome is not Outcome.PASS)):
                print(f"{name}: {result.outcome.value} {result.reason}".rstrip(), flush=True)
            if options.verbose and result.detail:
                print("    " + result.detail.strip().replace("\n", "\n    "), flush=True)
            if options.record:
                results.record(SWEEP, name, result)
    print(
        f"{len(chosen)} cases: {dict(tally)}, {surprises} unexpected, {sum(os.times()[:4]):.0f} s of CPU time"
    )
    return bool(surprises or not chosen)


if __name__ == "__main__":
    sys.exit(main())
