import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import xpuc
from tests.helpers.eager import assert_same, assert_valid, load
from tests.helpers.training import assert_same_state, eager_step


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, grad):
        return grad * -0.5


class Awkward(nn.Module):
    """Has tied, frozen and unused parameters, a gradient of its own, and state that it assigns."""

    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(2, 4, 3, stride=2, bias=False), nn.BatchNorm2d(4)
        self.first, self.second = nn.Linear(4, 4, bias=False), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.second.bias.requires_grad_(False)
        self.unused = nn.Parameter(torch.ones(3))
        self.register_buffer("average", torch.zeros(4))
        self.outputs = []

    def forward(self, image):
        x = Reversed.apply(self.norm(self.convolution(image)).relu().mean((2, 3)))
        if self.training:
            self.average = 0.5 * self.average + x.detach().mean(0)
            self.outputs.append(x.detach())
        return self.second(self.first(x - self.average))


def penalized(weight):
    return lambda output, target: functional.cross_entropy(output, target) + 0.1 * weight.square().sum()


def batch(size):
    return torch.randn(size, 2, 5, 5), torch.randint(4, (size,))


@pytest.fixture(scope="module")
def awkward():
    torch.manual_seed(0)
    model = Awkward()
    slow, *others = model.parameters()
    optimizer = torch.optim.AdamW([{"params": [slow]}, {"params": others, "lr": 0.02}], lr=0.01, eps=1e-4)
    loss_fn, (x, y) = penalized(model.first.weight), batch(6)
    eager_step(model, loss_fn, optimizer, x, y)
    before = copy.deepcopy((model, optimizer))
    artifact = xpuc.compile_training(
        model, loss_fn, optimizer, (x,), y, targets=["intel-gpu"], max_grad_norm=0.5
    )
    assert_valid(artifact)
    return artifact, before, (model, optimizer)


def test_capture_changes_neither_the_model_nor_the_optimizer(awkward):
    _, (model_before, optimizer_before), (model, optimizer) = awkward
    assert_same(dict(model.state_dict()), model_before.state_dict(), tolerance=0)
    assert_same(optimizer.state_dict(), optimizer_before.state_dict(), tolerance=0)
    assert all(module.training for module in model.modules()) and len(model.outputs) == 1
    assert model.second.weight is model.first.weight is optimizer.param_groups[1]["params"][3]


def test_steps_match_eager(awkward, tmp_path):
    model, optimizer = copy.deepcopy(awkward[1])
    awkward[0].save(tmp_path / "train.xpu")
    with load(tmp_path / "train.xpu", "intel-gpu") as step:
        for size, lr, rates in [
            (6, 0.03, [0.03, 0.06]),
            (9, [0.0, 0.1], [0.0, 0.1]),
            (1, None, [0.01, 0.02]),
        ]:
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate
            x, y = batch(size)
            wanted = eager_step(model, penalized(model.first.weight), optimizer, x, y, max_grad_norm=0.5)
            assert_same(step(x, target=y, lr=lr), wanted)
        assert_same(step.evaluate(image=x), model.eval()(x).detach())
        with pytest.raises(xpuc.XpucError, match="out of range"):
            step(x, y + 4)
        assert_same_state(step, model)
        assert step.loss_scale == 1
        Awkward().load_state_dict({name: torch.as_tensor(each) for name, each in step.state_dict().items()})


def test_no_kernel_needs_fp64(awkward):
    assert not any("fp64" in each.features or each.fp64_sites for each in awkward[0].manifest.variants)


class Tweaked(torch.optim.SGD):
    pass


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer": torch.optim.LBFGS}, "the optimizer LBFGS cannot be compiled"),
        ({"optimizer": Tweaked}, "the optimizer Tweaked cannot be compiled"),
        (
            {"optimizer": lambda _: torch.optim.SGD([nn.Parameter(torch.ones(5))])},
            r"\[5\] that belongs to neither",
        ),
        ({"loss_fn": nn.MSELoss}, "cannot be the loss"),
        ({"loss_fn": nn.MSELoss(reduction="none")}, "the loss MSELoss returns a tensor of rank 2"),
        ({"loss_fn": lambda output, _: output.detach().sum()}, "does not depend on any parameter"),
        ({"inputs": (torch.ones(4, 7),)}, "Linear cannot be captured"),
        ({"max_grad_norm": 0}, "max_grad_norm cannot be 0"),
        ({"quantize": "int8"}, "is for frozen weights, and the optimizer trains all"),
        ({"quantize": "w4a8"}, "rounds activations.*\n.*quantize='int4'"),
        ({"dynamic_shapes": {"x": None}}, "which are input, target"),
    ],
)
def test_refusals(change, message):
    model = nn.Linear(3, 2)
    arguments = {"loss_fn": nn.MSELoss(), "inputs": (torch.ones(4, 3),), "target": torch.ones(4, 2)} | change
    arguments["optimizer"] = change.get("optimizer", torch.optim.SGD)(model.parameters())
    with pytest.raises(xpuc.XpucError, match=message):
        xpuc.compile_training(model, **arguments, targets=["cpu"])
    assert type(model.weight) is nn.Parameter


class Sequences(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y - y.mean(0) if self.training and x.shape[0] > 1 else y


@pytest.mark.slow
def test_the_target_follows_dynamic_shapes_and_a_branch_on_one_sample_is_refused():
    model, loss_fn = Sequences(3, 2, bias=False), nn.MSELoss()
    optimizer, shapes = (
        torch.optim.SGD(model.parameters(), lr=0.1),
        [(*torch.export.dims("batch", "length"), None)],
    )
    examples = ({"x": torch.randn(4, 5, 3)}, torch.randn(4, 5, 2))
    with load(xpuc.compile_training(model, loss_fn, optimizer, *examples, shapes, ["cpu"]), "cpu") as step:
        x, y = torch.randn(2, 1, 3), torch.randn(2, 1, 2)
        assert_same(step(x, y), eager_step(model, loss_fn, optimizer, x, y))
        with pytest.raises(xpuc.XpucError, match=r"batch = 1.*takes another branch at test_step"):
            step(x[:1], y[:1])
        assert_same(step.evaluate(x[:1]), model.eval()(x[:1]).detach())


class Recalling(nn.Linear):
    def __init__(self, habit):
        super().__init__(3, 2)
        self.habit, self.steps, self.table = habit, 0, None
        self.average, self.history = torch.zeros(3), torch.zeros(0, 3)
        self.register_buffer("last", None)

    def forward(self, x):
        self.average = 0.5 * self.average + x.mean(0)
        return super().forward(x - self.average + self.habit(self, x))

    def with_last(self, x):
        before, self.last = self.last, x.mean(0)
        return 0 if before is None else before

    def with_history(self, x):
        self.history = torch.cat([self.history, x[:1]])
        return self.history.sum(0)

    def with_steps(self, x):
        self.steps += 1
        return min(self.steps, 100)

    def with_table(self, x):
        self.table = torch.arange(3.0) if self.table is None else self.table
        return self.table


@pytest.mark.parametrize("name", ["last", "history", "steps"])
def test_state_that_a_step_would_forget_is_refused(name):
    model = Recalling(getattr(Recalling, f"with_{name}"))
    with pytest.raises(
        xpuc.XpucError, match=rf"the step of Recalling changes {name} in a call.*test_step.py:\d+"
    ):
        compile_small(model)
    assert (model.steps, model.last, len(model.history)) == (0, None, 0)


def compile_small(model, loss_fn=functional.mse_loss, optimizer=None, **options):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    examples = (torch.randn(12, 3),), torch.randn(12, 2)
    return xpuc.compile_training(model, loss_fn, optimizer, *examples, targets=["cpu"], **options)


class WarmingUp(nn.Module):
    calls = 0

    def forward(self, output, target):
        self.calls += 1
        return functional.mse_loss(output, target) + (self.calls > 500) * output.square().mean()


def noisy_gradients():
    model = nn.Linear(3, 2)
    model.weight.register_hook(lambda grad: grad + np.random.normal())
    return model


def replacing_its_weight(self, x):
    self.weight = nn.Parameter(self.weight / 2)
    return 0


@pytest.mark.parametrize(
    ("model", "loss_fn", "message"),
    [
        (nn.Linear(3, 2), WarmingUp(), "changes calls in a call"),
        (
            Recalling(lambda self, x: x if random.random() < 1e-9 else 0),
            nn.MSELoss(),
            "depends on random.random",
        ),
        (noisy_gradients(), nn.MSELoss(), "depends on numpy.random.normal"),
        (Recalling(replacing_its_weight), nn.MSELoss(), "weight"),
        (Recalling(lambda self, x: 9 * torch.compiler.is_exporting()), nn.MSELoss(), "differs from PyTorch"),
    ],
)
def test_what_capture_would_miss_is_refused(model, loss_fn, message):
    with pytest.raises(xpuc.XpucError, match=message):
        compile_small(model, loss_fn)


class Viewing(Recalling):
    """Has views of a buffer and of a trained weight, a table, and a layer that it never drops."""

    def __init__(self):
        super().__init__(Viewing.with_views)
        self.register_buffer("totals", torch.zeros(2, 3))
        self.register_buffer("total", self.totals[1])
        self.register_buffer("row", self.weight.detach()[1])
        self.listed = [self.weight.detach()[0], torch.zeros(3)]

    def with_views(self, x):
        self.steps += 1
        self.total += x.mean(0)
        self.total -= self.listed[1].add_(self.listed[0])
        return self.with_table(x) + self.totals.sum(0) + self.row if random.random() >= 0 else 0


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("data_parallel", [False, True])
def test_views_and_harmless_habits_train_under_one_cycle(data_parallel):
    model = Viewing()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=8)
    with load(compile_small(model, optimizer=optimizer, data_parallel=data_parallel), "cpu") as step:
        for number in range(6):
            x, y = torch.randn(5, 3), torch.randn(5, 2)
            optimizer.param_groups[0]["weight_decay"] = number / 10
            loss = step(x, y, param_groups=optimizer.param_groups)
            assert_same(loss, eager_step(model, functional.mse_loss, optimizer, x, y))
            scheduler.step()
        with pytest.raises(xpuc.XpucError, match=r"(?s)momentum.*param_groups=optimizer.param_groups"):
            step(x, y, lr=0.1)
        assert_same_state(step, model)
        assert_same(step.evaluate(x), model.eval()(x).detach())
        assert_same_state(step, model)
