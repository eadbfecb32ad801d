"""Samples that give an entry's gradients, captured as a training step is."""

import contextlib
import functools
import itertools

import torch

from tests.conformance.results import Outcome, recorded
from tests.conformance.samples import Sample, samples_of
from xpuc.compiler.frontend.capture.functions import capture

_CANDIDATES = 8
_recorded = functools.cache(recorded)


def compiles_and_has_gradients(entry):
    forward = _recorded("float32").get(entry.full_name)
    return entry.supports_autograd and forward is not None and forward.outcome is Outcome.PASS


def gradient_samples(entry, dtype, cap):
    """The last ones, which have the most options. Scalars and empty tensors serve only if all are such."""
    samples = samples_of(entry, dtype, _CANDIDATES)[::-1]
    samples.sort(key=lambda sample: not sample.tensors or sample.tensors[0].numel() < 2)
    return list(itertools.islice(filter(None, map(_differentiated, samples)), cap))


def with_autograd(module, inputs):
    return capture(lambda _, given: module(**given), {}, {"inputs": inputs}, {}, differentiates=True)


def _differentiated(sample):
    """It takes the sample's tensors, and then a random gradient for each result."""
    count = len(sample.tensors)
    places = [place for place in range(count) if _is_differentiable(sample, place)]
    if not places:
        return None

    def function(*tensors):
        leaves, results = _forward(sample, tensors[:count], places)
        found = torch.autograd.grad(results, leaves, tensors[count:], allow_unused=True)
        return [gradient for gradient in found if gradient is not None]

    _, results = _forward(sample, sample.inputs(), places)
    incoming = [torch.randn(each.shape, dtype=each.dtype) for each in results]
    return Sample(sample.number, function, (*sample.tensors, *incoming))


def _is_differentiable(sample, place):
    with contextlib.suppress(RuntimeError, ValueError):
        leaves, results = _forward(sample, sample.inputs(), [place])
        (gradient,) = torch.autograd.grad(results, leaves, list(map(torch.ones_like, results)))
        return gradient.layout == torch.strided
    return False


def _forward(sample, tensors, places):
    with torch.enable_grad():
        tensors = [x.detach().requires_grad_() if place in places else x for place, x in enumerate(tensors)]
        results = [each for each in sample.function(*tensors) if getattr(each, "requires_grad", False)]
    return [tensors[place] for place in places], results
