"""The optimizers' arithmetic, run eagerly beside `torch.optim`."""

from functools import partial

import pytest
import torch
from torch.optim import SGD, Adam, AdamW, RMSprop
from torch.optim.lr_scheduler import (
    CosineAnnealingLR,
    CyclicLR,
    LambdaLR,
    OneCycleLR,
    ReduceLROnPlateau,
    StepLR,
)

import xpuc
from xpuc.compiler.training.optimizer import Optimizer
from xpuc.format.manifest import LOSS_SCALE
from xpuc.format.pipelines import Training
from xpuc.pipelines.training.hyperparameters import follow_optimizer, learning_rates, step_arguments


def take_step(optimizer, state, gradients, param_groups=None):
    arguments = step_arguments(optimizer.described, None, param_groups, "float32")
    updates = optimizer.prepare(state, {name: torch.from_numpy(each) for name, each in arguments.items()})
    optimizer.apply(updates, gradients, state)


@pytest.mark.parametrize("earlier_steps", [0, 2])
@pytest.mark.parametrize(
    "make",
    [
        SGD,
        partial(SGD, momentum=0.9, dampening=0.3, weight_decay=0.1, maximize=True),
        partial(SGD, momentum=0.8, nesterov=True),
        Adam,
        partial(Adam, betas=(0.0, 0.5), weight_decay=0.1, amsgrad=True, maximize=True, eps=1e-2),
        partial(
            Adam,
            betas=(torch.tensor(0.5), torch.tensor(0.875)),
            weight_decay=0.1,
            decoupled_weight_decay=True,
        ),
        AdamW,
        RMSprop,
        partial(RMSprop, alpha=0.9, momentum=0.5, centered=True, weight_decay=0.1, maximize=True),
    ],
)
def test_matches_torch(make, earlier_steps):
    torch.manual_seed(0)
    values = {name: torch.randn(7, requires_grad=True) for name in ("a", "b", "late")}
    groups = [
        {"params": [values["a"], values["late"]]},
        {"params": [values["b"]], "lr": 0.3, "weight_decay": 0.2},
    ]
    theirs = make(groups, lr=0.1)
    for _ in range(earlier_steps):
        values["a"].grad, values["b"].grad = torch.randn(2, 7)
        theirs.step()

    ours = Optimizer(theirs, {id(value): name for name, value in values.items()}, 2.0, scales_loss=False)
    state = {name: value.detach().clone() for name, value in values.items()} | ours.initial
    for size in (3, 0.1, 1, 0.01):
        gradients = {name: torch.randn(7) * size for name in values}
        take_step(ours, state, gradients)
        for name, value in values.items():
            value.grad = gradients[name]
        torch.nn.utils.clip_grad_norm_(values.values(), 2.0)
        theirs.step()
        for name, value in values.items():
            torch.testing.assert_close(state[name], value, rtol=2e-6, atol=2e-6)


def described(make):
    weight = torch.randn(7, requires_grad=True)
    theirs = make([weight], lr=0.1)
    return weight, theirs, lambda: Optimizer(theirs, {id(weight): "w"}, None, scales_loss=False)


@pytest.mark.parametrize("make", [SGD, partial(SGD, momentum=0.5, nesterov=True), Adam, AdamW, RMSprop])
@pytest.mark.parametrize(
    "schedule",
    [
        partial(OneCycleLR, max_lr=0.3, total_steps=10),
        partial(CyclicLR, base_lr=0.01, max_lr=0.2, step_size_up=2, base_momentum=0.0),
    ],
)
def test_follows_a_scheduler_and_changes_by_hand(make, schedule):
    weight, theirs, capture = described(make)
    scheduler, (group,) = schedule(theirs), theirs.param_groups
    ours = capture()
    state = {"w": weight.detach().clone()} | ours.initial
    for number in range(8):
        group["weight_decay"] = number % 3 / 10
        if "eps" in group:
            group["eps"] = 0.1 / (1 + number)
        weight.grad = torch.randn(7)
        take_step(ours, state, {"w": weight.grad}, theirs.param_groups)
        theirs.step(), scheduler.step()
        torch.testing.assert_close(state["w"], weight, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("is_later", [False, True])
@pytest.mark.parametrize(
    ("make", "schedule", "lr", "stale"),
    [
        (SGD, partial(StepLR, step_size=1), None, "lr"),
        (SGD, partial(OneCycleLR, max_lr=1, total_steps=9), 0.1, "momentum"),
        (Adam, partial(CyclicLR, base_lr=0.1, max_lr=1), None, "betas, lr"),
    ],
)
def test_a_call_must_give_what_a_scheduler_moves(make, schedule, lr, stale, is_later):
    _, theirs, capture = described(make)
    if is_later:
        follow_optimizer(training := capture().described, theirs)
    schedule(theirs)
    with pytest.raises(xpuc.XpucError, match=f"(?s)the optimizer's {stale} change.*param_groups="):
        step_arguments(training if is_later else capture().described, lr, None, "float32")


@pytest.mark.parametrize(
    ("param_groups", "message"),
    [
        ([{"momentum": 0.9}], "momentum=0 is compiled in"),
        ([{"maximize": True}], "maximize=False is compiled in"),
        ([{"betas": (0.9, 0.99)}], "does not take beta1, beta2"),
        ([{"betas": (0.9, 1)}], "beta2 cannot be 1"),
        ([{"weight_decay": "0.1"}], "weight_decay cannot be '0.1'"),
        ([{"decay": 0.1}], "no option decay"),
        ([{}, {}], "a list of 1 dict"),
        ({"lr": 0.1}, "a list of 1 dict"),
    ],
)
def test_bad_groups(param_groups, message):
    with pytest.raises(xpuc.XpucError, match=message):
        step_arguments(described(SGD)[2]().described, None, param_groups, "float32")


def test_one_rate_is_refused_for_groups_that_warm_up_from_zero():
    with pytest.raises(xpuc.XpucError, match="one lr cannot stand for groups"):
        step_arguments(Training("SGD", (0.0, 0.0), scheduled=("lr",)), 0.1, None, "float32")


def scheduled_groups(rates, schedule):
    weights = [torch.ones(2, requires_grad=True) for _ in rates]
    theirs = SGD([{"params": [weight], "lr": rate} for weight, rate in zip(weights, rates, strict=True)])
    scheduler = schedule(theirs)
    names = {id(weight): f"w{number}" for number, weight in enumerate(weights)}
    return Optimizer(theirs, names, None, scales_loss=False).described, scheduler


def test_a_scheduler_that_leaves_no_mark_is_recorded():
    training, _ = scheduled_groups([0.1], ReduceLROnPlateau)
    with pytest.raises(xpuc.XpucError, match="the optimizer's lr changes"):
        step_arguments(training, None, None, "float32")


@pytest.mark.parametrize(
    ("rates", "schedule", "is_enough"),
    [
        ([0.1, 0.2], partial(StepLR, step_size=1), True),
        ([0.1, 0.2], partial(CosineAnnealingLR, T_max=6), True),
        ([0.1, 0.1], partial(CosineAnnealingLR, T_max=6, eta_min=0.01), True),
        ([0.1, 0.2], partial(CosineAnnealingLR, T_max=6, eta_min=0.01), False),
        ([0.1, 0.1], partial(LambdaLR, lr_lambda=[lambda n: 1, lambda n: 0.5**n]), False),
    ],
)
def test_one_rate_serves_only_groups_that_stay_in_proportion(rates, schedule, is_enough):
    training, scheduler = scheduled_groups(rates, schedule)
    scheduler.optimizer.step(), scheduler.step()
    wanted = scheduler.get_last_lr()
    assert step_arguments(training, wanted, None, float)["lr"].tolist() == wanted
    if is_enough:
        assert step_arguments(training, wanted[0], None, float)["lr"] == pytest.approx(wanted)
    else:
        with pytest.raises(xpuc.XpucError, match="one lr cannot stand for groups"):
            step_arguments(training, wanted[0], None, float)


def test_the_loss_scale_backs_off_and_grows():
    weight = torch.ones(2, requires_grad=True)
    optimizer = Optimizer(Adam([weight]), {id(weight): "w"}, None, scales_loss=True)
    state = {"w": torch.ones(2)} | optimizer.initial
    take_step(optimizer, state, {"w": torch.tensor([1, torch.inf])})
    assert state[LOSS_SCALE] == 2**15
    assert state["w"].tolist() == [1, 1] and state["xpuc:step.w"] == 0 and not state["xpuc:exp_avg.w"].any()
    state["xpuc:steps_since_overflow"] += 1998
    for scale in (2**15, 2**16, 2**16):
        take_step(optimizer, state, {"w": torch.ones(2)})
        assert state[LOSS_SCALE] == scale


@pytest.mark.parametrize(
    ("compiled", "lr", "wanted"),
    [
        ((1.0, 0.5), None, [1, 0.5]),
        ((1.0, 0.5), 4, [4, 2]),
        ((0.0, 0.0), torch.tensor(4.0), [4, 4]),
        ((1.0, 0.5), [0, 3], [0, 3]),
    ],
)
def test_rates_of_groups(compiled, lr, wanted):
    assert list(learning_rates(compiled, lr)) == wanted


@pytest.mark.parametrize("lr", [-1, float("nan"), "0.1", True, [1], [1, 2, 3], [[1, 2]], [1, [2]], 0.1])
def test_bad_rates(lr):
    with pytest.raises(xpuc.XpucError, match=r"^lr (cannot be|has)"):
        learning_rates((0.0, 0.5), lr)
