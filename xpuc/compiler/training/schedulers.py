"""What the schedulers of an optimizer change between steps, and so every call of a step must be given."""

import gc
from typing import Any

from torch.optim import lr_scheduler

from xpuc.format.manifest import LEARNING_RATE
from xpuc.pipelines.training.hyperparameters import RATE_RATIOS, scheduled_in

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
