"""Branches on values, and loops of any count, in a file from `torch.jit.script`.

PYTEST_DONT_REWRITE, since a script is made from the source.
"""

import pytest
import torch
from torch import Tensor, nn

import xpuc
from tests.helpers.eager import assert_same, load

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Halving(nn.Module):
    def forward(self, x):
        if bool((x > 1000).any()):
            raise ValueError("too large")
        iterations = 0
        while x.abs().max() > 1:
            x = x / 2 if x.sum() > 0 else x / 3
            iterations += 1
        return x, iterations


class Collecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(4, 3)

    def forward(self, x):
        rows = x.unbind(0)
        state = (x.new_zeros(x.size(1), 3), x.new_zeros(x.size(1), 3))
        outputs: list[Tensor] = []
        for time in range(len(rows)):
            state = self.cell(rows[time], state)
            outputs.append(state[0])
        return torch.stack(outputs), state[1]


class Filling(nn.Module):
    def forward(self, x):
        sums, total, scale = torch.zeros_like(x), torch.zeros_like(x[0]), 1.0
        for time in range(0, x.size(0), 2):
            total += x[time] * torch.tensor([1.0, 2.0, 3.0, 4.0]) * scale
            sums[time] = total
            scale *= 0.5
            if total.max() > 20:
                break
        return sums, total


class Nested(nn.Module):
    def forward(self, x):
        found = x[0, :1]
        for rows in x:
            for _ in range(int((rows[0] > 0).sum())):
                found = torch.cat([found, found[-1:] + rows[:1]])
        return found


def compiled(model):
    torch.jit.script(model.eval()).save("model.pt")
    return load(xpuc.compile("model.pt", inputs=["t:1..50,n,4"], targets=["cpu"]), "cpu")


@pytest.mark.parametrize(
    "model", [Halving, *(pytest.param(m, marks=slow) for m in (Collecting, Filling, Nested))]
)
def test_matches_its_module(model):
    model = model()
    with compiled(model) as run, torch.no_grad():
        for length, batch, scale in (5, 2, 1), (1, 3, 30), (17, 1, 9), (2, 2, 0.01):
            x = torch.randn(length, batch, 4) * scale
            assert_same(run(x), model(x))
        if isinstance(model, Halving):
            with pytest.raises(xpuc.XpucError, match="too large"):
                run(x + 2000)


class Listing(nn.Module):
    def forward(self, x):
        found = [x]
        while x.sum() > 1:
            x = x / 2
            found.append(x)
        return found


def test_a_list_whose_length_varies_is_no_result():
    with pytest.raises(xpuc.XpucError, match="returns a list whose length varies"):
        compiled(Listing())


def shared_on_entry(x, n: int):
    y = x.clone()
    z = y
    for _ in range(n):
        y.add_(1)
        z = z * 2
    return y, z


def written_after_no_iteration(x, n: int):
    y = x.clone()
    z = y
    for _ in range(n):
        z = z * 2
    z.add_(1)
    return y, z


def written_and_replaced(x, n: int):
    y = x.clone()
    z = y
    for _ in range(n):
        z += 1
        z = z * 2
    return y, z


def written_after_two_loops(x, n: int):
    y = x.clone()
    z = y
    for _ in range(n):
        z = z * 2
    for _ in range(n - 1):
        z = z + 3
    y.add_(1)
    return y, z


def written_after_an_inner_loop(x, n: int):
    z = x.clone()
    for i in range(n):
        for _ in range(i):
            z = z * 2
        z += 1
    return x + 1, z


def swapping(x, n: int):
    a, b, total, last = x + 1, x + 2, x + 3, x + 4
    for _ in range(n):
        a.add_(b)
        a, b = b, a
        total += a
        last = total
    a.mul_(2)
    return a + last, b


def shared_as_a_result(x, n: int):
    y, z = x.clone(), x * 3
    for _ in range(n):
        z = y
    y.mul_(10)
    return y, z


def shared_on_one_side(x, n: int):
    y, z = x.clone(), x * 3
    for i in range(n):
        y.add_(1)
        z = y[:] if i == 1 else z + 0
    return y, z


def sharing_new_memory(x, n: int):
    y, z = x + 1, x + 2
    for _ in range(n):
        y.add_(1)
        y = y * z
        z = y
    return y, z


def written_in_a_list(x, n: int):
    total, items = x.clone(), [x]
    for _ in range(n):
        total += 1
        items.append(total)
    return total, torch.stack(items)


def written_in_a_list_later(x, n: int):
    last, items = x + 1, [x]
    for _ in range(n):
        items.append(x * 2)
    items.append(last)
    last.mul_(2)
    return last, torch.stack(items)


class Counted(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = torch.jit.script(function)

    def forward(self, x, n):
        return self.function(x, int(n))


def compile_counted(function):
    torch.jit.script(Counted(function).eval()).save("model.pt")
    return xpuc.compile("model.pt", (torch.arange(4.0), torch.tensor(3)), targets=["cpu"])


@pytest.mark.parametrize(
    "function",
    [
        shared_on_entry,
        written_after_no_iteration,
        swapping,
        written_and_replaced,
        written_after_two_loops,
        written_after_an_inner_loop,
    ],
)
@pytest.mark.sweep(every=3)
def test_a_write_reaches_each_name_of_a_tensor(function):
    with load(compile_counted(function), "cpu") as run:
        for n in range(4):
            assert_same(run(torch.arange(4.0), torch.tensor(n)), function(torch.arange(4.0), n))


@pytest.mark.parametrize(
    "function",
    [shared_as_a_result, shared_on_one_side, sharing_new_memory, written_in_a_list, written_in_a_list_later],
)
def test_a_write_that_a_copy_would_miss_is_refused(function):
    with pytest.raises(xpuc.XpucError, match=r"test_scripted_control_flow.py:\d+.*may share memory.*clone"):
        compile_counted(function)


class Euler(nn.Module):
    def forward(self, y, end):
        time, steps, scale = 0.0, 0, 1.0
        while time < float(end):
            y, time, steps, scale = y + 0.1 * y, time + 0.1, steps + 1, scale * 1e-6
        return y, steps, scale > 0


class Converging(nn.Module):
    def forward(self, y, end):
        for _ in range(100):
            y = y / 2
            if y.norm() < 1e-3 / end:
                break
        return y


@pytest.mark.parametrize("kind", [Euler, Converging])
def test_a_loop_runs_as_often_as_pythons(kind):
    """Ten steps of 0.1 fall short of 1 in float64 and not in float32. A hundred forks would be too many."""
    torch.jit.script(kind()).save("model.pt")
    artifact = xpuc.compile("model.pt", (torch.ones(2), torch.tensor(2.0)), targets=["cpu"])
    with load(artifact, "cpu") as run:
        for end in torch.tensor([1.0, 2.0]):
            assert_same(run(torch.ones(2), end), kind()(torch.ones(2), end))
