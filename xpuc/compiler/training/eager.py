"""A training step in PyTorch, to find what capturing it would miss."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend.eager.comparison import compare_with_eager
from xpuc.compiler.frontend.eager.dry_run import DryRun, EagerCall
from xpuc.compiler.frontend.eager.python_state import refuse_python_state
from xpuc.compiler.training.examples import TARGET
from xpuc.compiler.training.step import TrainingStep
from xpuc.format.manifest import EVALUATE, STEP, Signature
from xpuc.format.symbols import bind_symbols
from xpuc.support.errors import XpucError

_SAMPLES = 8
"""A whole batch, with its activations, may be too much for the machine that compiles."""


def dry_run_step(step: TrainingStep) -> DryRun:
    """It has the entry points `STEP` and `EVALUATE`."""
    examples, name = step.examples, type(step.model).__name__
    trained = [step.tensors.values[each] for each in step.optimizer.trained]
    dry_run = DryRun([step.model, step.loss_fn], step.tensors.slots())
    few = pytree.tree_map_only(
        Tensor, lambda x: x[:_SAMPLES] if examples.is_batched(x) else x, examples.values
    )
    for values in (few, examples.values):
        call = EagerCall(
            f"the step of {name}",
            partial(_differentiate, step, trained),
            (values,),
            trained=trained,
            compared=1,
        )
        if dry_run.add(STEP, call):
            inputs = {key: values[key] for key in examples.inputs}
            dry_run.add(EVALUATE, EagerCall(f"{name} in eval mode", partial(_evaluate, step), (inputs,)))
            break
    refuse_python_state(dry_run)
    return dry_run


def compare(entry: str, program: ExportedProgram, signature: Signature, dry_run: DryRun) -> None:
    """Of a step only the loss is compared. Its gradients come from the same autograd."""
    called = EVALUATE if entry == EVALUATE else STEP
    if called not in dry_run.expected:
        return
    call, _ = dry_run.firsts[called]
    batch = pytree.tree_leaves(call.args)
    hyperparameters = pytree.tree_leaves(program.example_inputs)[len(batch) :]
    if _admits(signature, example := batch + hyperparameters):
        compare_with_eager(program, example, dry_run.expected[called], only_first=entry != EVALUATE)


def _admits(signature: Signature, inputs: list[Any]) -> bool:
    try:
        bind_symbols(signature, [tuple(each.shape) for each in inputs if isinstance(each, Tensor)])
    except XpucError:
        return False
    return True


def _differentiate(step: TrainingStep, trained: list[Tensor], values: dict[str, Any]) -> Any:
    with torch.enable_grad():
        loss = step.loss_fn(step.examples.call(step.model, values), values[TARGET])
        return loss, torch.autograd.grad(loss, trained, allow_unused=True)


def _evaluate(step: TrainingStep, values: dict[str, Any]) -> Any:
    modes = {module: module.training for module in step.model.modules()}
    result = step.examples.call(step.model.eval(), values)
    step.model.train(modes[step.model])
    for module, mode in modes.items():
        module.training = mode
    return result
