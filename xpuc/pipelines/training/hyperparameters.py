"""From a call's `lr=` and `param_groups=` to the last arguments of a step."""

import math
import reprlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from xpuc.format.dtypes import Array
from xpuc.format.manifest import HYPERPARAMETERS, LEARNING_RATE
from xpuc.format.pipelines import Training
from xpuc.support.errors import XpucError
from xpuc.support.wording import count, list_some

Rates: TypeAlias = float | Sequence[float] | None
Groups: TypeAlias = Sequence[Mapping[str, Any]]

RATE_RATIOS = "lr_ratios"
"""Among `Training.scheduled`: a scheduler changes the ratios between the groups' rates."""

_NUMBERS = (LEARNING_RATE, "alpha", "dampening", "eps", "momentum", "weight_decay")
_SWITCHES = ("amsgrad", "centered", "decoupled_weight_decay", "maximize", "nesterov")
_BETAS = ("beta1", "beta2")
_PASS_GROUPS = "pass param_groups=optimizer.param_groups"

_optimizers: dict[int, "weakref.ref[Any]"] = {}
"""For the artifacts that this process has compiled, by the `id` of their `Training`."""


def follow_optimizer(training: Training, optimizer: Any) -> None:
    """Remember the optimizer, so that a step notices when a scheduler or the user later changes it."""
    _optimizers[id(training)] = weakref.ref(optimizer)
    weakref.finalize(training, _optimizers.pop, id(training), None)


def options_of(group: Mapping[str, Any]) -> dict[str, float]:
    """The options of a parameter group of PyTorch's that bear on the arithmetic."""
    options = {name: _number(name, group[name]) for name in (*_NUMBERS, *_SWITCHES) if name in group}
    if "betas" in group:
        betas = group["betas"]
        if not (isinstance(betas, tuple | list) and len(betas) == 2):
            raise XpucError(f"betas cannot be {reprlib.repr(betas)}", "pass two numbers")
        options |= {name: _number(name, beta, below=1) for name, beta in zip(_BETAS, betas, strict=True)}
    return options


def scheduled_in(group: Mapping[str, Any]) -> Iterator[str]:
    """The options that a scheduler moves, by its marks in the group. ReduceLROnPlateau leaves none."""
    if "initial_lr" in group:
        yield LEARNING_RATE
    if "max_momentum" in group:
        yield "beta1" if "betas" in group else "momentum"


def rows_of(hyperparameters: Sequence[Mapping[str, float]]) -> list[tuple[int, str]]:
    return [(group, name) for group, values in enumerate(hyperparameters) for name in sorted(values)]


def as_arguments(
    rates: Sequence[float], hyperparameters: Sequence[Mapping[str, float]], dtype: npt.DTypeLike
) -> dict[str, Array]:
    arguments = {LEARNING_RATE: np.array(rates, dtype)}
    if values := [hyperparameters[group][name] for group, name in rows_of(hyperparameters)]:
        arguments[HYPERPARAMETERS] = np.array([(value, 1 - value) for value in values], dtype)
    return arguments


def step_arguments(
    training: Training, lr: Rates, param_groups: Groups | None, dtype: npt.DTypeLike
) -> dict[str, Array]:
    """A step's last arguments. An omitted option is as compiled, unless the optimizer has changed it."""
    given = _given(training, param_groups)
    if lr is not None:
        # A warm-up from 0 hides the proportion of the groups' rates.
        if (
            len(given) > 1
            and training.scheduled
            and not any(training.learning_rates)
            and not _numbers(lr).ndim
        ):
            raise XpucError(
                "one lr cannot stand for groups whose rates were all 0 when compiled", _PASS_GROUPS
            )
        for options, rate in zip(given, learning_rates(training.learning_rates, lr), strict=True):
            options[LEARNING_RATE] = rate
        if len(given) > 1 and not _numbers(lr).ndim and _changes_ratios(training):
            raise XpucError(
                "one lr cannot stand for groups whose rates the scheduler does not keep in proportion",
                f"{_PASS_GROUPS}, or lr=scheduler.get_last_lr()",
            )
    compiled = _compiled(training)
    if stale := _stale(training, compiled, given):
        only_rate = stale == [LEARNING_RATE]
        raise XpucError(
            f"the optimizer's {list_some(stale)} {'changes' if len(stale) == 1 else 'change'} between steps, "
            "and this call does not give the present value",
            f"{_PASS_GROUPS}, or lr=" if only_rate else _PASS_GROUPS,
        )
    for number, (options, known) in enumerate(zip(given, compiled, strict=True)):
        _check_group(training, number, options, known)
    groups = [known | options for known, options in zip(compiled, given, strict=True)]
    variable = [
        {name: g[name] for name in names} for g, names in zip(groups, training.hyperparameters, strict=False)
    ]
    return as_arguments([group[LEARNING_RATE] for group in groups], variable, dtype)


def learning_rates(compiled: Sequence[float], lr: object) -> Sequence[float]:
    """One number is the first group's rate, and the others keep their proportion to it."""
    if lr is None:
        return compiled
    given = _numbers(lr)
    if given.ndim == 0 and len(set(compiled)) == 1:
        return [float(given)] * len(compiled)
    if given.ndim == 0 and compiled[0]:
        return [float(given) * (rate / compiled[0]) for rate in compiled]
    if given.size != len(compiled):
        raise XpucError(
            f"lr has {count(given.size, 'rate')}, and the optimizer {count(len(compiled), 'group')}",
            "pass a list with a rate for each parameter group",
        )
    return [float(rate) for rate in given]


def _compiled(training: Training) -> list[dict[str, float]]:
    groups = [{LEARNING_RATE: rate} for rate in training.learning_rates]
    for group, variable, fixed in zip(groups, training.hyperparameters, training.fixed, strict=False):
        group |= variable | fixed
    return groups


def _given(training: Training, param_groups: object) -> list[dict[str, float]]:
    wanted = len(training.learning_rates)
    if param_groups is None:
        return [{} for _ in range(wanted)]
    is_list = isinstance(param_groups, Sequence) and all(isinstance(each, Mapping) for each in param_groups)
    if not is_list or len(param_groups) != wanted:  # type: ignore[arg-type]
        raise XpucError(f"param_groups must be a list of {count(wanted, 'dict')}", _PASS_GROUPS)
    groups: Any = param_groups
    # PyTorch's own groups have the key "params", and any others that a scheduler or the user puts there.
    for group in (each for each in groups if "params" not in each):
        if unknown := group.keys() - {*_NUMBERS, *_SWITCHES, "betas"}:
            raise XpucError(
                f"an optimizer has no option {list_some(unknown)}", "use the names of torch.optim"
            )
    return [options_of(group) for group in groups]


def _changes_ratios(training: Training) -> bool:
    optimizer = _optimizers.get(id(training), lambda: None)()
    rates = [float(group[LEARNING_RATE]) for group in getattr(optimizer, "param_groups", ())]
    # Made after compiling, a scheduler shows only in the rates that it has set.
    products = np.outer(rates, training.learning_rates)
    has_drifted = len(rates) == len(training.learning_rates) and not np.allclose(products, products.T, atol=0)
    return has_drifted or RATE_RATIOS in training.scheduled


def _stale(training: Training, compiled: Groups, given: Groups) -> list[str]:
    """The options that change between steps, and that this call does not give."""
    moving = [set(training.scheduled) - {RATE_RATIOS} for _ in compiled]
    optimizer = _optimizers.get(id(training), lambda: None)()
    for names, known, group in zip(moving, compiled, getattr(optimizer, "param_groups", ()), strict=False):
        names.update(scheduled_in(group))
        names.update(name for name, value in options_of(group).items() if value != known.get(name, value))
    missing = {name for names, options in zip(moving, given, strict=True) for name in names - options.keys()}
    return sorted({"betas" if name in _BETAS else name for name in missing})


def _check_group(
    training: Training, number: int, given: Mapping[str, float], known: Mapping[str, float]
) -> None:
    if unknown := given.keys() - known.keys():
        raise XpucError(
            f"this step does not take {list_some(sorted(unknown))}",
            "leave that out, or compile the step again with this optimizer",
        )
    fixed = training.fixed[number] if training.fixed else {}
    # PyTorch dampens all but the first step with momentum, and a compiled step does not know which that is.
    if fixed.get("dampening") and "momentum" not in fixed and given.get("momentum") == 0:
        raise XpucError(f"group {number} has dampening, so its momentum cannot be 0", "pass a small momentum")
    for name in fixed.keys() & given.keys():
        if given[name] != fixed[name]:
            new, old = (
                bool(each[name]) if name in _SWITCHES else f"{each[name]:g}" for each in (given, fixed)
            )
            raise XpucError(
                f"group {number} has {name}={new}, and {name}={old} is compiled in",
                "set it, and make the scheduler, before compiling",
            )


def _number(name: str, value: Any, below: float = math.inf) -> float:
    try:
        number = math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not 0 <= number < below:
        limit = "finite" if below == math.inf else f"below {below}"
        raise XpucError(
            f"{name} cannot be {reprlib.repr(value)}", f"pass a number that is {limit} and not negative"
        )
    return number


def _numbers(lr: object) -> Array:
    try:
        array = np.asarray(lr)
    except (TypeError, ValueError, RuntimeError):
        array = np.array(np.nan)
    if array.dtype.kind not in "fiu" or array.ndim > 1 or not (np.isfinite(array) & (array >= 0)).all():
        raise XpucError(
            f"lr cannot be {reprlib.repr(lr)}",
            "pass a finite number that is not negative, or a list with one for each parameter group",
        )
    return array
