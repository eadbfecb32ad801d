"""Runs tests through the C export too: each model on Level Zero or OpenCL gets a twin in C.

Every call goes to both, and must give the same bits or fail in both. As a plugin, it does so for any tests:

    pytest -p tests.helpers.c_twins tests/compiler/operators
"""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from tests.helpers.c_export import CError, Library, assert_same_bits
from xpuc.format.sizes import evaluate_number
from xpuc.format.weights import RANDOM_STATE, as_stored
from xpuc.runtime.execution.executor import Executor
from xpuc.runtime.model import CompiledModel
from xpuc.support.errors import XpucError

compared = Counter()


def _numbers(tree, symbols):
    dtypes = {"size": "int64", "real": "float64", "truth": "bool"}
    own = [np.array(evaluate_number(tree.size, symbols), dtypes[tree.kind])] if tree.kind in dtypes else []
    return own + [number for child in tree.children for number in _numbers(child, symbols)]


def _open_twin(placement):
    artifact, arrays = placement.artifact, placement.arrays
    weights = {each.name: as_stored(arrays[each.name], each) for each in artifact.manifest.weights}
    library = Library(
        replace(artifact, weights=weights, weights_file=None), targets=[placement.variant.target]
    )
    twin = library.open(placement.candidate.name)
    if RANDOM_STATE.name in arrays:
        twin.reset(int(arrays[RANDOM_STATE.name].view("u8")[0]))
    return twin


@contextmanager
def twinning():
    """A model loses its twin once it does what C cannot, such as keeping a tensor on the device."""
    twins = {}
    load, run, reset, restart = CompiledModel._load, CompiledModel._run, Executor.reset, Executor.restart

    def drop(executor):
        if twin := twins.pop(executor, None):
            twin.close()

    def load_both(model, placement):
        load(model, placement)
        if placement.candidate.info.driver in ("level_zero", "opencl"):
            twins[model._executor] = _open_twin(placement)

    def run_both(model, entry, inputs, staying):
        signature = model.entries[entry]
        if staying or signature.layouts or not all(isinstance(each, np.ndarray) for each in inputs):
            drop(model._executor)
        if not (twin := twins.get(model._executor)):
            return run(model, entry, inputs, staying)
        own = [
            each.copy() if place in dict(signature.mutations) else each for place, each in enumerate(inputs)
        ]
        try:
            outputs, symbols = run(model, entry, inputs, staying)
        except XpucError:
            with pytest.raises(CError):
                twin(*own, entry=entry)
            compared["failures"] += 1
            raise
        assert_same_bits(twin(*own, entry=entry), [*outputs, *_numbers(signature.result, symbols)])
        assert_same_bits(
            [own[i] for i, _ in signature.mutations], [outputs[i] for _, i in signature.mutations]
        )
        compared["results"] += 1
        return outputs, symbols

    def reset_both(executor, seed=None):
        reset(executor, seed)
        if executor in twins:
            twins[executor].reset(seed)

    def restart_alone(executor, changed):
        drop(executor)
        restart(executor, changed)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CompiledModel, "_load", load_both)
        patch.setattr(CompiledModel, "_run", run_both)
        patch.setattr(Executor, "reset", reset_both)
        patch.setattr(Executor, "restart", restart_alone)
        try:
            yield
        finally:
            for executor in list(twins):
                drop(executor)


@pytest.fixture(autouse=True)
def with_twins():
    with twinning():
        yield


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(
        f"C agreed on {compared['results']} results and {compared['failures']} failures"
    )
