"""A training step in PyTorch, to find what capturing it would miss."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend.eager.comparison import compare_with_eager
from xpuc.compiler.frontend.eager.python_state import refuse_python_state
from xpuc.compiler.frontend.eager.rehearsal import Call, Rehearsal
from xpuc.compiler.training.examples import TARGET
from xpuc.compiler.training.step import Step
from xpuc.format.manifest import EVALUATE, STEP, Signature
from xpuc.format.symbols import bind_symbols
from xpuc.support.errors import XpucError

_SAMPLES = 8
"""A whole batch, with its activations, may be too much for the machine that compiles."""


def rehearse(step: Step) -> Rehearsal:
    """It has the entry points `STEP` and `EVALUATE`."""
    examples, name = step.examples, type(step.model).__name__
    trained = [step.tensors.values[each] for each in step.optimizer.trained]
    rehearsal = Rehearsal([step.model, step.loss_fn], step.tensors.slots())
    few = pytree.tree_map_only(
        Tensor, lambda x: x[:_SAMPLES] if examples.is_batched(x) else x, examples.values
    )
    for values in (few, examples.values):
        call = Call(
            f"the step of {name}",
            partial(_differentiate, step, trained),
            (values,),
            trained=trained,
            compared=1,
        )
        if rehearsal.add(STEP, call):
            inputs = {key: values[key] for key in examples.inputs}
            rehearsal.add(EVALUATE, Call(f"{name} in eval mode", partial(_evaluate, step), (inputs,)))
            break
    refuse_python_state(rehearsal)
    return rehearsal


def compare(entry: str, program: ExportedProgram, signature: Signature, rehearsal: Rehearsal) -> None:
    """Of a step only the loss is compared. Its gradients come from the same autograd."""
    rehearsed = EVALUATE if entry == EVALUATE else STEP
    if rehearsed not in rehearsal.expected:
        return
    call, _ = rehearsal.firsts[rehearsed]
    batch = pytree.tree_leaves(call.args)
    hyperparameters = pytree.tree_leaves(program.example_inputs)[len(batch) :]
    if _admits(signature, example := batch + hyperparameters):
        compare_with_eager(program, example, rehearsal.expected[rehearsed], only_first=entry != EVALUATE)


def _admits(signature: Signature, inputs: list[Any]) -> bool:
    try:
        bind_symbols(signature, [tuple(each.shape) for each in inputs if isinstance(each, Tensor)])
    except XpucError:
        return False
    return True


def _differentiate(step: Step, trained: list[Tensor], values: dict[str, Any]) -> Any:
    with torch.enable_grad():
        loss = step.loss_fn(step.examples.call(step.model, values), values[TARGET])
        return loss, torch.autograd.grad(loss, trained, allow_unused=True)


def _evaluate(step: Step, values: dict[str, Any]) -> Any:
    modes = {module: module.training for module in step.model.modules()}
    result = step.examples.call(step.model.eval(), values)
    step.model.train(modes[step.model])
    for module, mode in modes.items():
        module.training = mode
    return result
