"""Work is cut into pieces that a GPU's watchdog allows, and the pieces give the same answer."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.helpers.eager import assert_matches_eager
from tests.runtime.fake import INFO, FakeDevice
from tests.runtime.models import accumulator, with_variants
from xpuc import XpucError, load_compiled
from xpuc.format.manifest import Launch
from xpuc.runtime.drivers.protocol import Barrier, Dispatch, Download, Upload
from xpuc.runtime.execution import recorder
from xpuc.runtime.execution.submissions import BUDGETS, MOST_GROUPS, Budget, Submissions, dispatches


def slices(groups, work, kind="discrete"):
    """The scalars, groups along x and work of each dispatch."""
    launch = Launch(0, (), (7, 0), (groups, 1, 1), False, work=work)
    found = dispatches([launch], ["kernel"], {}, {}, FakeDevice(replace(INFO, kind=kind)))
    return [(command.scalars, command.groups[0], cost) for command, cost in found]


def test_ordinary_work_is_one_dispatch():
    assert slices(1000, 10**9) == [((7, 0), 1000, 10**9)]


@pytest.mark.parametrize("kind", ["integrated", "discrete"])
def test_long_work_is_sliced_within_the_budget_and_covers_each_group_once(kind):
    found = slices(1001, 10 * BUDGETS[kind].dispatch, kind)
    covered = [group for (_, first), count, _ in found for group in range(first, first + count)]
    assert covered == list(range(1001))
    # A slice is whole groups, so it may be one group over.
    assert max(cost for *_, cost in found) <= BUDGETS[kind].dispatch * (1 + 10 / 1001)


def test_a_slice_stays_within_the_limit_on_groups():
    assert [count for _, count, _ in slices(MOST_GROUPS + 5, 1, "cpu")] == [MOST_GROUPS, 5]


def test_a_slice_has_work_for_every_core_of_a_processor():
    least = BUDGETS["cpu"].least_groups
    assert [count for _, count, _ in slices(2 * least + 1, 2**60, "cpu")] == [least, least, 1]


def test_what_cannot_be_sliced_stays_whole():
    assert slices(1, 2**50) == [((7, 0), 1, 2**50)]
    assert slices(0, 2**50) == []


def test_a_long_call_is_several_submissions_with_the_transfers_at_its_ends():
    device = FakeDevice(INFO)
    buffer, cost = device.allocate(4), BUDGETS["discrete"].submission // 2
    step = Dispatch(lambda data: np.add(data, 1, out=data), (buffer,), (), (1, 1, 1))
    work = [(step, cost), (Barrier(), 0)] * 5
    result = np.zeros(4, np.uint8)
    Submissions(device, work, [Upload(buffer, 4)], [Download(buffer, 4)]).run(
        [np.ones(4, np.uint8)], [result]
    )
    assert [recording.commands.count(step) for recording in device.recordings] == [2, 2, 1]
    assert result.tolist() == [6] * 4


def test_a_fault_in_an_early_submission_is_raised_and_leaves_the_state(machine):
    artifact = accumulator()
    main = artifact.manifest.variants[0].programs["main"]
    heavy = tuple(replace(launch, work=BUDGETS["discrete"].submission) for launch in main.launches)
    run = load_compiled(with_variants(artifact, {"programs": {"main": replace(main, instructions=heavy)}}))
    with pytest.raises(XpucError, match="out of range"):
        run(np.array([0, 9]))
    before = machine.device.submissions
    assert run(np.array([0, 1]))[1].tolist() == [1.5, 10.25]
    assert machine.device.submissions == before + 2


def test_real_kernels_give_the_right_numbers_in_slices(monkeypatch):
    for kind in BUDGETS:
        monkeypatch.setitem(BUDGETS, kind, Budget(dispatch=2**16, submission=2**18))
    sliced = set()

    def watched(launches, kernels, memory, symbols, device, *loans):
        for command, cost in dispatches(launches, kernels, memory, symbols, device, *loans):
            if isinstance(command, Dispatch) and command.scalars[-1] > 0:
                sliced.add((device.info.driver, command.kernel))
            yield command, cost

    monkeypatch.setattr(recorder, "dispatches", watched)
    torch.manual_seed(0)
    weight = torch.randn(70, 150)
    assert_matches_eager(lambda x, w: ((x @ w).softmax(-1), x.T.exp()), torch.randn(301, 70), weight)
    drivers = Counter(driver for driver, _ in sliced)
    assert drivers.keys() == {"level_zero", "vulkan", "opencl"} and min(drivers.values()) >= 2
