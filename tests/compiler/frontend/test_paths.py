"""A Python `if` on a tensor's value, and values that Python reads from tensors.

PYTEST_DONT_REWRITE, since the models have asserts of their own.
"""

import math
import random
import time

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import xpuc
from tests.helpers.eager import assert_matches_eager, assert_same, compile_checked, load
from tests.helpers.training import assert_same_state, eager_step
from xpuc.compiler.frontend import Source, import_entries
from xpuc.compiler.frontend.capture import export as exporting
from xpuc.compiler.frontend.graphs import calls_in
from xpuc.compiler.frontend.paths import explore
from xpuc.compiler.frontend.paths.operators import if_else

_generator = torch.Generator().manual_seed(0)
X, *OTHERS = (torch.randn(4, 3, generator=_generator) for _ in range(8))
OTHERS += [X.abs(), -X.abs()]
RESIZED = [*OTHERS, torch.randn(7, 3, generator=_generator), torch.ones(1, 3), -torch.ones(1, 3)]
ROWS = ({0: Dim.DYNAMIC},)


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.first, self.second = function, nn.Linear(3, 3), nn.Linear(3, 3)
        self.register_buffer("count", torch.zeros(()))
        self.calls = 0

    def forward(self, x):
        return self.function(self, x)


def assert_matches(function, inputs=OTHERS, targets=("cpu",), **options):
    further = [(x,) for x in inputs]
    return assert_matches_eager(Model(function), X, further_inputs=further, targets=targets, **options)


def targets_in(function):
    """Of all calls in the joined graph."""
    program = import_entries({"main": Source(Model(function), (X,))}).programs["main"]
    return [node.target for node in calls_in(program.graph_module)]


@pytest.fixture
def exports(monkeypatch):
    made, export = [], exporting.exported
    monkeypatch.setattr(exporting, "exported", lambda *args: made.append(0) or export(*args))
    return made


def with_weights_and_state(self, x):
    y = self.first(x)
    if x.sum() > 0:
        y = y.relu() + torch.tensor([1.0, 2, 3])
    else:
        y = self.second(y) * torch.tensor([4.0, 2, 3])
        self.count += 1
    return self.second(y).reshape(x.shape[0] * 3) + self.count


def test_each_side_has_its_own_weights_constants_and_state():
    assert_matches(with_weights_and_state, RESIZED, ("cpu", "intel-gpu", "vulkan"), dynamic_shapes=ROWS)


def writing(self, x):
    y = x * 2
    if x[0, 0] > 0:
        y[:, 0] += 1
    turned = y.t()
    if (x[0, 1] > 0 and x[0, 2].item() > 0.1) or x[1, 0] > 1:
        turned.mul_(3)
    return y + 1, turned


def aliasing(self, x):
    a, b = x + 1, x + 2
    chosen = a if x.sum() > 0 else b
    chosen.mul_(2)
    return a, b


def aliasing_on_one_side(self, x):
    y = x + 1
    view = y[:] if x[0, 0] > 0 else x * 2
    both = [x + 3] * 2 if x[0, 1] > 0 else [x + 4, x + 5]
    if x[0, 2] > 0:
        y.add_(1)
    both[0].mul_(2)
    return view * 1, y, both[1] * 1


def on_sizes(self, x):
    kept = x[x[:, 0] > 0]
    n = len(kept)
    best = kept.max(0).values if n else x.new_zeros(3)
    if kept.shape[0] > 2:
        kept = kept[:2]
    if kept.numel() == 0:
        return best, kept, 0
    return best, kept * 2, n


def asking_twice(self, x):
    mask = x > 1
    if mask.any():
        y = x + 1
    with torch.no_grad(), torch.autocast("cpu"):
        z = self.first(x)
        if mask.any():
            z = self.second(y)
    return z


def asking_after_a_write(self, x):
    mask = x > 1
    y = x + 1 if mask.any() else x
    mask[:2] = False
    return y * 2 if mask.any() else y


def comparing(self, x):
    if torch.equal(x, x.abs()):
        return x + 1
    return x + 2 if torch.allclose(x, -x.abs()) else x


def reading_numbers(self, x):
    n, largest = int((x > 0).sum()), float(x.max())
    assert isinstance(n, int)
    a, b = (x[0, :2] > 0).long().tolist()
    return torch.ones(n) * largest + a, n + b, largest, bool(x[0, 0] > 0), x.flatten()[:n], int(x[0, 0] * 3)


def catching(self, x):
    try:
        if x.sum() > 0:
            raise ValueError("positive")
    except ValueError:
        return x + 1
    return x - 1


@pytest.mark.parametrize(
    "function",
    [
        aliasing,
        writing,
        asking_twice,
        reading_numbers,
        asking_after_a_write,
        comparing,
        catching,
        aliasing_on_one_side,
    ],
)
@pytest.mark.sweep(every=3)
def test_a_call_goes_the_way_that_eager_does(function):
    assert_matches(function)
    assert "int" not in globals()


@pytest.mark.slow
def test_branches_on_sizes_from_data():
    assert_matches(on_sizes, RESIZED, ("cpu", "vulkan"), dynamic_shapes=ROWS)


def indexing_with_a_squeeze(self, x):
    rows, y = (x[:, 0] > 0).nonzero().squeeze(), x.clone()
    y[rows] = 0
    return y, x[rows].softmax(-1).sum(0).sum()


def restoring_the_axis(self, x):
    rows = torch.squeeze((x[:, 0] > 0).nonzero())
    return x[rows if rows.dim() else rows[None]]


NONE, ONE, TWO = (X.abs() * (torch.arange(4)[:, None] - first + 0.5) for first in (4, 3, 2))


@pytest.mark.parametrize("function", [indexing_with_a_squeeze, restoring_the_axis])
def test_squeezing_a_size_from_data_is_a_branch(function):
    assert_matches(function, [NONE, ONE, TWO])


def adding_to_a_selection(self, x):
    y = x.clone()
    y[(x[:, 0] > 0).nonzero().squeeze()] += 1
    return y


def reading_the_rank(self, x):
    return x if (x[:, 0] > 0).nonzero().squeeze().dim() else x[0]


@pytest.mark.parametrize("function", [adding_to_a_selection, reading_the_rank])
def test_a_squeeze_that_cannot_be_a_branch_is_a_check(function):
    model = Model(function)
    with load(compile_checked(model, TWO, targets=["cpu"]), "cpu") as run:
        assert_same(run(TWO), model(TWO))
        with pytest.raises(xpuc.XpucError, match=r"squeeze .*would remove an axis"):
            run(ONE)


def test_a_buffer_that_only_another_side_writes_is_no_constant():
    def function(self, x):
        y = x + 1 if self.count > 0 else x - 1
        if x.sum() > 100:
            self.count += 1
        return y

    assert_matches(function, [X + 50, X])


def test_a_nan_is_neither_small_nor_large():
    def function(self, x):
        value = x[0, 0].item()
        if value > 0:
            return x[1] + 1
        if value <= 0:
            return x[1] + 2
        return x[1] + 3 if value != value else x[1] + 4

    assert_matches(function, [*OTHERS, X.index_fill(1, torch.tensor(0), math.nan)])


@pytest.mark.slow
def test_a_branch_on_a_size_of_one_that_makes_no_difference_is_still_allowed():
    def function(self, x):
        y = x + 1 if x.sum() > 0 else x * 2
        return y if x.shape[0] > 1 else y.view(x.shape)

    assert_matches(function, RESIZED, dynamic_shapes=ROWS)


def test_what_follows_a_branch_is_compiled_once():
    def function(self, x):
        for _ in range(3):
            x = self.first(x.relu() if x.sum() > 0 else -x)
        return x

    found = targets_in(function)
    assert (found.count(if_else), found.count(torch.ops.aten.linear.default)) == (3, 3)


def test_equal_sides_need_no_branch():
    def function(self, x):
        if x.max() > 100:
            print("large:", f"{x.max().item():.1f}")
        return x + 1

    assert if_else not in targets_in(function)


def complain(x):
    raise ValueError(f"the sum is {x.sum().item():.3f}")


def checking(self, x):
    limit = 9
    assert (x > -limit).all(), f"{{x}} falls below {-limit}, to {x.min():.2f}"
    if not math.isfinite(x[0, 0].item()):
        message = "not finite"
        raise ValueError(message)
    if x[0, 1].item() > 20:
        raise ValueError("too large")
    torch._assert(x[0, 2] < 20, "far too large")
    if x[1, 0] > 20:
        complain(x)
    return torch.distributions.Normal(0.0, 5 + x[2]).log_prob(x[3])


def test_a_side_that_raises_is_a_check(exports):
    model = Model(checking)
    artifact = compile_checked(model, X, targets=["cpu"])
    assert len(exports) == 2, "only the side that calls a function needs an export"
    with load(artifact, "cpu") as run:
        for place, value, message in [
            ((0, 0), -10, r"\{x\} falls below -9, to …, at test_paths.py:\d+"),
            ((0, 0), math.inf, "not finite"),
            ((0, 1), 21, "too large"),
            ((0, 2), 21, "far too large"),
            ((1, 0), 21, "the sum is …"),
            ((2, 0), -6, r"Expected parameter scale .* GreaterThan\(lower_bound=0.0\)"),
        ]:
            wrong = X.clone()
            wrong[place] = value
            with pytest.raises(xpuc.XpucError, match=message):
                run(wrong)
            assert_same(run(X), model(X))


@pytest.mark.slow
def test_a_check_holds_only_on_its_own_side():
    def function(self, x):
        kept = x[x[:, 0] > 0]
        if x[0, 0] > 0:
            torch._check(kept.shape[0] >= 1)
            return kept[0]
        return kept.sum(0)

    assert_matches(function)


def looping(self, x):
    while x.norm() > 1:
        x = x / 2
    return x


def counting(self, x):
    for _ in range(int((x > 0).sum())):
        x = x / 2
    return x


def untraceable(self, x):
    return torch.from_numpy(x.numpy() + 1) if x.sum() > 100 else x


def keeping_state(self, x):
    if x.sum() > 100:
        self.calls += 1
    return x * self.calls


def reading_state(self, x):
    self.calls += 1
    return x * self.calls if x.sum() > 100 else x


def growing_a_buffer(self, x):
    if x.sum() > 100:
        self.count = x[0] + 1
    return x + self.count


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, x: x if x.sum() > 0 else None, "returns float32 of rank 2 or None, .* test_paths.py"),
        (lambda self, x: x if x.sum() > 0 else x[0], "float32 of rank 2 or float32 of rank 1"),
        (lambda self, x: [x.long()] if x.sum() > 0 else [x], r"\[int64 of rank 2\] or \[float32"),
        (looping, r"(?s)loop at test_paths.py:\d+.*torch.while_loop"),
        (counting, r"(?s)test_paths.py:\d+.*torch.while_loop"),
        (untraceable, r"cannot capture Model at test_paths.py:\d+"),
        (keeping_state, "changes calls"),
        (reading_state, "changes calls"),
        (growing_a_buffer, "changes count"),
    ],
)
def test_what_cannot_be_joined_is_refused(function, message):
    model = Model(function)
    with pytest.raises(xpuc.XpucError, match=message):
        xpuc.compile(model, (X,), targets=["cpu"])
    assert model.calls == 0


def test_state_that_nothing_reads_is_harmless():
    def function(self, x):
        if x.sum() > 100:
            self.calls += 1
            return x * 2
        return x + 1

    assert if_else in targets_in(function)


TICKS = 0


def tick():
    global TICKS
    TICKS += 1
    return TICKS


def seconds():
    return time.time()


def draw():
    return random.gauss(0, 1)


def in_a_band():
    return 2 if 0.9999 < random.random() < 1 - 1e-9 else 1


@pytest.mark.parametrize(
    ("helper", "message"),
    [
        (tick, "changes TICKS"),
        (seconds, r"depends on time.time at test_paths.py:\d+"),
        (draw, "depends on random.gauss"),
        (in_a_band, "depends on random.random"),
    ],
)
@pytest.mark.parametrize("is_first_side", [True, False])
def test_what_only_a_helper_on_another_side_mentions_is_watched(helper, message, is_first_side):
    def function(self, x):
        total = x.sum()
        is_rare = bool(total > 100) if is_first_side else not total < 100
        return x * helper() if is_rare else x

    state = TICKS, random.getstate()
    with pytest.raises(xpuc.XpucError, match=message):
        targets_in(function)
    assert (TICKS, random.getstate()) == state


def test_a_seed_on_another_side_is_refused():
    def function(self, x):
        if x.sum() > 100:
            torch.manual_seed(0)
            return x + torch.rand(x.shape)
        return x

    with pytest.raises(xpuc.XpucError, match=r"seeds the generator at test_paths.py:\d+"):
        targets_in(function)


def test_another_side_may_count_time_and_convert():
    def function(self, x):
        if x.sum() < 100:
            return x + 1
        start = seconds()
        print(tick(), draw())
        x = torch.cond(x.max() > 0, torch.sin, torch.cos, (x,)) * int(x.max())
        return x * 0 if seconds() - start > 5 else x

    assert_matches(function, [X + 50])
    assert "int" not in globals()


def test_the_number_of_paths_is_limited(monkeypatch):
    def function(self, x):
        for row in range(3):
            x = x + 1 if x[row, 0] > 0 else x
        return x

    monkeypatch.setattr(explore, "MOST_PATHS", 4)
    with pytest.raises(xpuc.XpucError, match=r"(?s)more than 4 paths.*test_paths.py:\d+.*torch.where"):
        targets_in(function)


@pytest.mark.slow
def test_an_axis_may_be_empty():
    def function(self, x):
        return (x.max(0).values if len(x) else x.new_ones(3)), self.first(x), functional.relu(x).sum()

    shapes = ({0: Dim.DYNAMIC(min=0, max=50)},)
    artifact = assert_matches(function, [X[:0], X[:1], X[:0]], ("cpu", "vulkan"), dynamic_shapes=shapes)
    (symbol,) = artifact.manifest.signatures["main"].symbols
    assert (symbol.lower, symbol.upper) == (0, 50)


def test_a_range_from_zero_as_text():
    model = Model(lambda self, x: x.amax(0) if x.numel() else x.new_ones(3))
    with load(xpuc.compile(model, inputs=["0..100x3"], targets=["cpu"]), "cpu") as run:
        for x in (X[:0], X):
            assert_same(run(x), model(x))


@pytest.mark.slow
def test_a_step_trains_the_side_that_it_takes():
    model, loss_fn = Model(lambda self, x: self.first(x) if x.sum() > 0 else self.second(x)), nn.MSELoss()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    artifact = xpuc.compile_training(model, loss_fn, optimizer, X, X, dynamic_shapes={}, targets=["cpu"])
    with load(artifact, "cpu") as step:
        for x in OTHERS:
            assert_same(step(x, X), eager_step(model, loss_fn, optimizer, x, X), "loss", 1e-4)
        assert_same_state(step, model, 1e-4)


def in_cond(self, x):
    return torch.cond(x.sum() > 0, lambda x: self.first(x * 1e6), self.second, (x,))


def in_if(self, x):
    return self.first(x * 1e6) if x.sum() > 0 else self.second(x)


@pytest.mark.parametrize("function", [in_if, in_cond])
def test_the_range_of_fp16_is_measured_inside_a_side(function):
    assert_matches_eager(Model(function), X.abs(), targets=["cpu"], precision="fp16")


@pytest.mark.parametrize("choose", [lambda p, a, b, xs: a(*xs) if p else b(*xs), torch.cond])
def test_the_joined_graph_is_held_to_eager(choose):
    def function(self, x):
        factor = 2 if torch.compiler.is_exporting() else 3
        return choose(x.sum() < 100, lambda x: x * factor, torch.sin, (x,))

    with pytest.raises(xpuc.XpucError, match="differs from PyTorch"):
        targets_in(function)
