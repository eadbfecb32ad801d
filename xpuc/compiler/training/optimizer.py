"""A `torch.optim` object as named state, and the step that changes it."""

import functools
import gc
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.optim import lr_scheduler

from xpuc.compiler.frontend.decompositions.rules import widen
from xpuc.compiler.training.updates import UPDATES, UpdateRule
from xpuc.format.manifest import HYPERPARAMETERS, LEARNING_RATE, LOSS_SCALE
from xpuc.format.pipelines import Training
from xpuc.pipelines.training.hyperparameters import RATE_RATIOS, options_of, rows_of, scheduled_in
from xpuc.support.errors import XpucError

_CLEAN_STEPS = "xpuc:steps_since_overflow"
_FIRST_SCALE, _GROWTH_INTERVAL = 2.0**16, 2000
"""As in `torch.amp.GradScaler`."""
_SCALES = (2.0**-32, 2.0**32)
"""A scale that reached zero or infinity would stay there."""

State: TypeAlias = Mapping[str, Tensor]
Updates: TypeAlias = dict[tuple[int, str], UpdateRule]
"""By the group and by the name of the step counter."""


@dataclass(frozen=True)
class _Trained:
    group: int
    counter: str
    """The state that counts its steps. Parameters that have taken equally many share one."""
    moments: dict[str, str]
    """From PyTorch's name for each to that of its state."""


class Optimizer:
    def __init__(
        self, source: Any, names: Mapping[int, str], max_grad_norm: float | None, scales_loss: bool
    ) -> None:
        """`names` has the name of each of the model's tensors, by its `id`."""
        self._kind = _update_for(source)
        self._max_grad_norm, self._scales_loss = max_grad_norm, scales_loss
        self.described = _describe(source, self._kind)
        self.initial: dict[str, Tensor] = {}
        """Its state before the first compiled step."""
        self.trained: dict[str, _Trained] = {}
        self._counters: dict[int, str] = {}
        self._reached: set[frozenset[str]] = set()
        """For each path through the model, the parameters that get a gradient."""
        for number, group in enumerate(source.param_groups):
            for parameter in group["params"]:
                if parameter.requires_grad:
                    self._add(
                        _name(parameter, number, names), parameter, number, source.state.get(parameter, {})
                    )
        if not self.trained:
            raise XpucError("none of the optimizer's parameters requires a gradient", "unfreeze at least one")
        if scales_loss:
            self.initial[LOSS_SCALE] = torch.tensor(_FIRST_SCALE)
            self.initial[_CLEAN_STEPS] = torch.tensor(0, dtype=torch.int32)

    def _add(self, name: str, parameter: Tensor, group: int, known: Mapping[str, Any]) -> None:
        if name in self.trained:
            raise XpucError(f"the optimizer has the parameter {name!r} twice", "list a tied parameter once")
        if parameter.is_complex() or parameter._post_accumulate_grad_hooks:
            problem = "is complex" if parameter.is_complex() else "has a hook on its accumulated gradient"
            raise XpucError(f"the parameter {name!r} cannot be trained: it {problem}")
        # SGD counts no steps, and only needs to know whether it has taken one.
        steps = int(known.get("step", known.get("momentum_buffer") is not None))
        counter = self._counters.setdefault(steps, f"xpuc:step.{name}")
        self.initial[counter] = torch.tensor(steps)
        kept = [
            moment for moment, is_kept in self._kind.moments(self.described.fixed[group]).items() if is_kept
        ]
        self.trained[name] = _Trained(group, counter, {moment: f"xpuc:{moment}.{name}" for moment in kept})
        for moment, state in self.trained[name].moments.items():
            value = torch.zeros_like(parameter) if known.get(moment) is None else known[moment].clone()
            self.initial[state] = widen(value.detach()).cpu().contiguous()

    def gradients(self, loss: Tensor, leaves: State, state: State) -> dict[str, Tensor]:
        """Of the parameters that the loss depends on. The others are left alone, as PyTorch leaves them."""
        scale = state.get(LOSS_SCALE)
        scaled = loss if scale is None else widen(loss) * scale
        found = torch.autograd.grad(scaled, [leaves[name] for name in self.trained], allow_unused=True)
        used = {name: widen(grad) for name, grad in zip(self.trained, found, strict=True) if grad is not None}
        self._reached.add(frozenset(used))
        if sparse := [name for name, grad in used.items() if grad.is_sparse]:
            raise XpucError(f"the gradient of {sparse[0]!r} is sparse", "make its layer with sparse=False")
        return used if scale is None else {name: grad * (1 / scale) for name, grad in used.items()}

    def split_counters(self) -> bool:
        """A parameter takes no step on a path that does not reach it. True if that needs more counters."""
        counters: dict[tuple[object, ...], str] = {}
        for name, each in self.trained.items() if len(self._reached) > 1 else ():
            paths = frozenset(path for path in self._reached if name in path)
            counter = counters.setdefault((each.counter, paths), f"xpuc:step.{name}")
            self.initial[counter] = self.initial[each.counter].clone()
            self.trained[name] = replace(each, counter=counter)
        return len(counters) > len(self._counters)

    def prepare(self, state: State, arguments: Mapping[str, Any]) -> Updates:
        """Call this before the backward pass, so that the kernel of a gradient can apply it too."""
        counters = dict.fromkeys(each.counter for each in self.trained.values())
        steps = {counter: state[counter] + 1 for counter in counters}
        groups: list[dict[str, Any]] = [dict(each) for each in self.described.fixed]
        for row, (group, name) in enumerate(rows_of(self.described.hyperparameters)):
            groups[group][name], groups[group][f"1 - {name}"] = arguments[HYPERPARAMETERS][row]
        return {
            (group, counter): self._kind(groups[group], arguments[LEARNING_RATE][group], steps[counter])
            for group, counter in dict.fromkeys((each.group, each.counter) for each in self.trained.values())
        }

    def apply(self, updates: Updates, gradients: State, state: State) -> None:
        norm = functools.cache(functools.partial(_norm, list(gradients.values())))
        if self._max_grad_norm is not None:
            factor = (self._max_grad_norm / (norm() + 1e-6)).clamp(max=1.0)
            gradients = {name: grad * factor for name, grad in gradients.items()}

        changed = {}
        for name, grad in gradients.items():
            trained = self.trained[name]
            update = updates[trained.group, trained.counter]
            moments = {moment: state[key] for moment, key in trained.moments.items()}
            changed[name] = update(widen(state[name]), grad, moments)
            changed |= {key: moments[moment] for moment, key in trained.moments.items()}
            changed[trained.counter] = update.step

        if self._scales_loss:
            is_finite = norm() < torch.inf
            changed = {name: torch.where(is_finite, value, state[name]) for name, value in changed.items()}
            changed |= _rescaled(state, is_finite)
        for name, value in changed.items():
            state[name].copy_(value)


def _norm(gradients: list[Tensor]) -> Tensor:
    return functools.reduce(torch.add, [grad.square().sum() for grad in gradients]).sqrt()


def _rescaled(state: State, is_finite: Tensor) -> dict[str, Tensor]:
    """An overflow halves the scale, and a long run without one doubles it."""
    scale, clean = state[LOSS_SCALE], torch.where(is_finite, state[_CLEAN_STEPS] + 1, 0)
    grows = clean == _GROWTH_INTERVAL
    scale = torch.where(is_finite, torch.where(grows, scale * 2, scale), scale / 2)
    return {LOSS_SCALE: scale.clamp(*_SCALES), _CLEAN_STEPS: torch.where(grows, 0, clean)}


def _update_for(optimizer: Any) -> type[UpdateRule]:
    """A subclass is refused too, since it may step in another way."""
    if isinstance(optimizer, type):
        raise XpucError(
            f"the optimizer is the class {optimizer.__name__}",
            f"pass an instance, such as {optimizer.__name__}(model.parameters(), lr=1e-3)",
        )
    kind = type(optimizer)
    if kind not in UPDATES:
        raise XpucError(
            f"the optimizer {kind.__name__} cannot be compiled",
            f"use an instance of one of torch.optim's {', '.join(each.__name__ for each in UPDATES)}",
        )
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise XpucError(
            f"the optimizer {kind.__name__} has step hooks, which cannot be compiled", "remove them"
        )
    return UPDATES[kind]


def _describe(optimizer: Any, kind: type[UpdateRule]) -> Training:
    rates, variable, fixed = [], [], []
    for group in optimizer.param_groups:
        options = options_of(group)
        # Without momentum there is no buffer for it, unless a scheduler is going to raise it.
        has_momentum = options.get("momentum") or "momentum" in scheduled_in(group)
        constant = [name for name in (*kind.switches, *["momentum"] * (not has_momentum)) if name in options]
        rates.append(options[LEARNING_RATE])
        variable.append({name: options[name] for name in kind.hyperparameters if name not in constant})
        fixed.append({name: options[name] for name in constant})
    scheduled = scheduled_options(optimizer)
    return Training(type(optimizer).__name__, tuple(rates), tuple(variable), tuple(fixed), scheduled)


def _name(parameter: Tensor, group: int, names: Mapping[int, str]) -> str:
    if id(parameter) not in names:
        raise XpucError(
            f"group {group} of the optimizer has a parameter of shape {list(parameter.shape)} "
            "that belongs to neither the model nor the loss",
            "make the optimizer from this model's parameters()",
        )
    return names[id(parameter)]


# What the schedulers of an optimizer change between steps, and so every call of a step must be given.

_SCALING = {
    getattr(lr_scheduler, name)
    for name in (
        *("StepLR", "MultiStepLR", "ConstantLR", "LinearLR", "ExponentialLR", "PolynomialLR", "LambdaLR"),
        *("MultiplicativeLR", "CosineAnnealingLR", "CosineAnnealingWarmRestarts", "ReduceLROnPlateau"),
        *("SequentialLR", "ChainedScheduler"),
    )
}
"""They multiply all rates by one factor, unless they have a least rate or a function for each group."""
_RATES = (LEARNING_RATE, "initial_lr", "max_lr", "min_lr", "swa_lr")


def scheduled_options(optimizer: Any) -> tuple[str, ...]:
    groups = optimizer.param_groups
    names = {name for group in groups for name in scheduled_in(group)}
    # ReduceLROnPlateau leaves no mark on its optimizer, so only the garbage collector knows of it.
    everywhere = (each for each in gc.get_objects() if issubclass(type(each), lr_scheduler.LRScheduler))
    for scheduler in everywhere:
        if getattr(scheduler, "optimizer", None) is optimizer:
            names.add(LEARNING_RATE)
            if not _keeps_ratios(scheduler, groups):
                names.add(RATE_RATIOS)
    return tuple(sorted(names))


def _keeps_ratios(scheduler: Any, groups: list[dict[str, Any]]) -> bool:
    """Whether the first group's rate always tells those of the others."""
    settings = vars(scheduler)
    floors = settings.get("min_lrs", [settings.get("eta_min", 0)])
    if any(each != values[0] for values in (floors, settings.get("lr_lambdas", ())) for each in values):
        return False
    are_alike = all(group.get(name) == groups[0].get(name) for group in groups for name in _RATES)
    return are_alike or (type(scheduler) in _SCALING and not any(floors))
