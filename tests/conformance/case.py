"""One entry in one sweep: its samples are compiled as a single program, and held to eager's results."""

import re
import traceback
from dataclasses import replace

import torch
from torch.utils import _pytree as pytree

import xpuc
from tests.conformance import compare
from tests.conformance.results import Outcome, Result
from tests.conformance.samples import ENTRIES
from tests.helpers.eager import load

_UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
_TIED = {"kthvalue", "median", "nanmedian", "topk"}
_DRAWS = 200
_REFUSAL = re.compile(r"\d+ operators? .*\n  (\S+) .*?(\((.*)\))?$", re.MULTILINE)


class Together(torch.nn.Module):
    def __init__(self, samples):
        super().__init__()
        self.samples = samples

    def forward(self, inputs):
        return [sample.function(*tensors) for sample, tensors in zip(self.samples, inputs, strict=True)]


def run_case(sweep, name, targets):
    try:
        samples = [sample for sample in sweep.samples(name) if _runs_in_eager(sample)]
    except Exception as error:
        return Result(Outcome.UNTESTED, f"PyTorch cannot make its samples: {type(error).__name__}")
    if not samples:
        return Result(Outcome.UNTESTED, "no sample runs in eager")
    result = _attempt(sweep, name, samples, targets)
    if result.outcome in (Outcome.REFUSED, Outcome.UNEXPORTED) and not _all_refused(result, samples):
        # A refusal must not hide a wrong answer for another sample.
        alone = [_attempt(sweep, name, [sample], targets, only_import=True) for sample in samples]
        others = [sample for sample, each in zip(samples, alone, strict=True) if each.outcome is Outcome.PASS]
        results = [result, *alone, *([_attempt(sweep, name, others, targets)] if others else [])]
        return max(results, key=lambda each: each.outcome.severity)
    return result


def _all_refused(result, samples):
    """There is no rule for an operator, and it has as many uses as there are samples."""
    uses = re.search(r" (\d+) uses .*[^)\n]$", result.detail, re.MULTILINE)
    return len(samples) == 1 or (result.outcome is Outcome.REFUSED and uses and int(uses[1]) >= len(samples))


def _runs_in_eager(sample):
    try:
        sample.eager()
    except Exception:
        return False
    return True


class _Imported(Exception):
    pass


def _stop_after_import(stage):
    if stage == "optimize":
        raise _Imported


def _attempt(sweep, name, samples, targets, only_import=False):
    examples = ([sample.inputs() for sample in samples],)
    progress = _stop_after_import if only_import else None
    try:
        model = sweep.capture(Together(samples), *examples)
        artifact = xpuc.compile(model, examples, targets=targets, progress=progress, **sweep.options)
    except _Imported:
        return Result(Outcome.PASS)
    except xpuc.XpucError as error:
        return _not_compiled(error)
    except Exception as error:
        return _broken(error)
    results = [_run(artifact, target, name, samples) for target in targets]
    return max(results, key=lambda each: each.outcome.severity)


def _run(artifact, target, name, samples):
    try:
        with load(artifact, target) as run:
            return _check(run, ENTRIES[name], samples)
    except Exception as error:
        return _broken(error)


def _not_compiled(error):
    if refusal := _REFUSAL.match(error.message):
        return Result(
            Outcome.REFUSED, f"{refusal[1]}: {refusal[3]}" if refusal[3] else refusal[1], str(error)
        )
    if error.message.startswith(("torch.export cannot capture", "the training step cannot be")):
        return Result(Outcome.UNEXPORTED, "", str(error))
    return _broken(error)


def _broken(error):
    return Result(Outcome.ERROR, type(error).__name__, "".join(traceback.format_exception(error, limit=-4)))


def _check(run, entry, samples):
    def call():
        inputs = [sample.inputs() for sample in samples]
        return [pytree.tree_leaves(pair) for pair in zip(run(inputs), inputs, strict=True)]

    random = [_is_random(sample) for sample in samples]
    calls = [call() for _ in range(_DRAWS if any(random) else 1)]
    results = [_judge(*each, entry) for each in zip(zip(*calls, strict=True), samples, random, strict=True)]
    return max(results, key=lambda each: each.outcome.severity)


def _judge(calls, sample, random, entry):
    try:
        _check_sample(calls, sample, entry, random)
    except AssertionError as error:
        outcome = Outcome.CLOSER if _matches_wider_eager(calls[0], sample, entry) else Outcome.WRONG
        shapes = [list(tensor.shape) for tensor in sample.tensors]
        return Result(outcome, f"sample {sample.number}", f"inputs {shapes}: {error}")
    return Result(Outcome.PASS)


def _matches_wider_eager(call, sample, entry):
    wide = tuple(each.double() if each.is_floating_point() else each for each in sample.tensors)
    try:
        pairs = zip(
            pytree.tree_leaves(sample.eager()),
            pytree.tree_leaves(replace(sample, tensors=wide).eager()),
            strict=True,
        )
        for actual, (narrow, exact) in zip(call, pairs, strict=True):
            compare.assert_close(_as_tensor(actual), exact.to(narrow.dtype), entry)
    except Exception:
        return False
    return True


def _is_random(sample):
    before = torch.get_rng_state()
    sample.eager()
    return not torch.equal(before, torch.get_rng_state())


def _check_sample(calls, sample, entry, random):
    """Each call is a list of the results, then of the inputs as it left them."""
    eager = [pytree.tree_leaves(sample.eager()) for _ in range(len(calls) if random else 1)]
    assert len(calls[0]) == len(eager[0]), "the number of results differs"
    pairs = zip(zip(*calls, strict=True), zip(*eager, strict=True), strict=True)
    for place, (actual, expected) in enumerate(pairs):
        if not isinstance(expected[0], torch.Tensor):
            assert actual[0] == expected[0], f"{actual[0]!r} is not {expected[0]!r}"
            continue
        actual = [_as_tensor(each) for each in actual]
        if entry.name in _UNINITIALISED:
            compare.assert_alike(actual[0], expected[0])
        elif entry.name in _TIED and place == 1 and len(eager[0]) == 3:
            compare.assert_picks_alike(actual[0], expected[0], sample.tensors[0])
        elif random:
            compare.assert_same_distribution(actual, expected, entry)
        else:
            compare.assert_close(actual[0], expected[0], entry)


def _as_tensor(result):
    """A program with no inputs gives NumPy arrays."""
    if isinstance(result, torch.Tensor):
        return result
    if result.dtype.name == "bfloat16":
        return torch.from_numpy(result.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(result)
