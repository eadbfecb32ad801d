"""From the user's model, loss and optimizer to an artifact that trains."""

from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend import Source
from xpuc.compiler.frontend.capture.functions import capture
from xpuc.compiler.frontend.capture.idioms import tracing_under_autograd
from xpuc.compiler.frontend.decompositions.rules import HALVES
from xpuc.compiler.frontend.eager.comparison import compare_with_eager
from xpuc.compiler.frontend.eager.dry_run import DryRun, EagerCall
from xpuc.compiler.frontend.eager.python_state import refuse_kept_sizes, refuse_python_state
from xpuc.compiler.frontend.graphs import tensors_in
from xpuc.compiler.options import QUANTIZATIONS, CompileOptions
from xpuc.compiler.pipeline import compile_model
from xpuc.compiler.training.examples import TARGET, Examples
from xpuc.compiler.training.optimizer import Optimizer
from xpuc.compiler.training.step import TrainingStep
from xpuc.compiler.training.tensors import ModuleTensors
from xpuc.format.artifact import Artifact
from xpuc.format.manifest import EVALUATE, GRADIENTS, STEP, UPDATE, Signature, Weight
from xpuc.format.symbols import accepts
from xpuc.format.weights import fix_values
from xpuc.pipelines.training.hyperparameters import as_arguments, follow_optimizer
from xpuc.support.errors import XpucError


def compile_step(
    model: Any,
    loss_fn: Any,
    optimizer: Any,
    inputs: Any,
    target: Any,
    dynamic_shapes: Any,
    options: CompileOptions,
    max_grad_norm: float | None,
    data_parallel: bool,
    progress: Callable[[str], None] | None,
) -> Artifact:
    """See `xpuc.compile_training`."""
    _check_arguments(model, loss_fn, max_grad_norm)
    tensors = ModuleTensors(model, loss_fn)
    captured = Optimizer(optimizer, tensors.names, max_grad_norm, scales_loss=options.precision == "fp16")
    if options.precision:
        _require_master_weights({name: tensors.values[name] for name in captured.trained})
    if options.quantize:
        _check_quantizing(options.quantize, tensors, captured.trained)
    step = TrainingStep(model, loss_fn, captured, tensors, Examples.of(model, inputs, target, dynamic_shapes))
    if progress:
        progress("export")
    dry_run = dry_run_step(step)
    tensors.add_others(dry_run)
    export = partial(_programs, replace(step, after_forward=dry_run.note_sizes), data_parallel, dry_run)
    programs = export()
    if captured.split_counters():
        programs = export()
    refuse_kept_sizes(dry_run)
    artifact = compile_model({name: Source(each) for name, each in programs.items()}, options, progress)
    for name, signature in artifact.manifest.signatures.items():
        if name != UPDATE:
            with dry_run.restoring():
                compare(name, programs[name], signature, dry_run)
    scales = {each.quantization.scales for each in artifact.manifest.weights if each.quantization}
    if options.quantize and not scales:
        raise XpucError(
            f"quantize={options.quantize!r} finds no frozen weight that is only multiplied or embedded",
            "leave quantize out; the manual's page on quantization says which weights it takes",
        )
    weights = tuple(
        each if each.name in scales else _as_saved(each, tensors.saved_as.get(each.name, []))
        for each in artifact.manifest.weights
    )
    read = [name for name, tensor in tensors.values.items() if tensor in dry_run.unchanged.read]
    manifest = replace(artifact.manifest, weights=fix_values(weights, artifact.weights, read))
    follow_optimizer(captured.described, optimizer)
    return replace(
        artifact, manifest=manifest, modules={**artifact.modules, **captured.described.as_members()}
    )


def _programs(step: TrainingStep, data_parallel: bool, dry_run: DryRun) -> dict[str, ExportedProgram]:
    own = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in step.tensors.values.items()
    }
    state, examples, shapes = own | step.optimizer.initial, step.examples, step.examples.dynamic_shapes
    is_double = any(own[name].dtype == torch.float64 for name in step.optimizer.trained)
    described = step.optimizer.described
    arrays = as_arguments(
        described.learning_rates, described.hyperparameters, float if is_double else "float32"
    )
    settings = {name: torch.from_numpy(array) for name, array in arrays.items()}

    def export(*arguments: Any, differentiates: bool) -> ExportedProgram:
        unsaved = {name for name in own if not step.tensors.saved_as.get(name)}
        return capture(*arguments, differentiates=differentiates, dry_run=dry_run, unsaved=unsaved)

    if data_parallel:
        first = export(step.gradients, state, examples.values, shapes, differentiates=True)
        _, gradients, buffers = _results_like(first)
        exchanged = {"gradients": gradients, "buffers": buffers} | settings
        programs = {GRADIENTS: first, UPDATE: export(step.update, state, exchanged, {}, differentiates=False)}
    else:
        all_shapes = shapes | dict.fromkeys(settings)
        programs = {
            STEP: export(step.whole, state, examples.values | settings, all_shapes, differentiates=True)
        }
    with tracing_under_autograd(EVALUATE in dry_run.differentiating):
        return programs | {
            EVALUATE: export(step.evaluate, own, examples.inputs, shapes, differentiates=False)
        }


def _results_like(program: ExportedProgram) -> Any:
    pairs = zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True)
    values = [node.meta["val"] for spec, node in pairs if spec.kind == OutputKind.USER_OUTPUT]
    leaves = [torch.empty(value.shape, dtype=value.dtype) for value in values]
    return pytree.tree_unflatten(leaves, program.call_spec.out_spec)


def _as_saved(weight: Weight, names: list[str]) -> Weight:
    """`state_dict()` lists what the model's own does, and none of the optimizer's state."""
    return replace(weight, persistent=bool(names), aliases=tuple(names[1:]))


def _check_arguments(model: Any, loss_fn: Any, max_grad_norm: Any) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise XpucError(
            f"cannot train an object of type {type(model).__name__}",
            "pass the torch.nn.Module whose parameters the optimizer has",
        )
    if not callable(loss_fn) or isinstance(loss_fn, type):
        given = (
            f"the class {loss_fn.__name__}"
            if isinstance(loss_fn, type)
            else f"an object of type {type(loss_fn).__name__}"
        )
        raise XpucError(
            f"{given} cannot be the loss",
            "pass a function of the output and the target, or an instance such as nn.CrossEntropyLoss()",
        )
    if max_grad_norm is not None and not (isinstance(max_grad_norm, Real) and float(max_grad_norm) > 0):
        raise XpucError(
            f"max_grad_norm cannot be {max_grad_norm!r}", "pass a positive number, or leave it out"
        )


def _check_quantizing(quantize: str, tensors: ModuleTensors, trained: Container[str]) -> None:
    bits, rounds_activations = QUANTIZATIONS[quantize]
    if rounds_activations:
        raise XpucError(
            f"quantize={quantize!r} rounds activations to integers, which have no gradient",
            f"train with quantize='int{bits}', which stores the same weights",
        )
    saved = [name for name, names in tensors.saved_as.items() if names]
    if all(name in trained or tensors.values[name].ndim < 2 for name in saved):
        raise XpucError(
            f"quantize={quantize!r} is for frozen weights, and the optimizer trains all of this model's",
            "freeze some, as LoRA does; or train in floats, and quantize the result with xpuc.compile",
        )


def _require_master_weights(parameters: Mapping[str, Tensor]) -> None:
    for name, parameter in parameters.items():
        if parameter.dtype in HALVES:
            raise XpucError(
                f"training with precision= keeps its weights in float32, and {name!r} is {parameter.dtype}",
                "call model.float() before making the optimizer",
            )


# A training step in PyTorch, to find what capturing it would miss.

_SAMPLES = 8
"""A whole batch, with its activations, may be too much for the machine that compiles."""


def dry_run_step(step: TrainingStep) -> DryRun:
    """Runs the training step and the evaluation in PyTorch, as the reference for their graphs."""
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
    example = batch + pytree.tree_leaves(program.example_inputs)[len(batch) :]
    if accepts(signature, [tuple(each.shape) for each in tensors_in(example)]):
        compare_with_eager(program, example, dry_run.expected[called], only_first=entry != EVALUATE)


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
