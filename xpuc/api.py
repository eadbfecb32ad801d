"""`xpuc.compile` and `xpuc.compile_training`, which import the compiler only when they are called."""

import gc
import os
import sys
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from xpuc.format.artifact import Artifact
from xpuc.format.manifest import MAIN
from xpuc.support.errors import XpucError
from xpuc.support.extras import importing_compiler
from xpuc.support.files import PathLike, as_path, hub_name
from xpuc.support.progress import showing, stage
from xpuc.targets.tuning import read_tuning


@dataclass(frozen=True)
class Entry:
    """A further way to call a module, with example inputs as `xpuc.compile` takes them."""

    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] | None = None
    dynamic_shapes: Any = None
    _: KW_ONLY
    method: str | None = None
    """The method or submodule that it calls, if the entry point has another name. It may have dots."""


def compile(
    model: Any,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    targets: Sequence[str] | None = None,
    fp64: str = "auto",
    precision: str | None = None,
    quantize: str | None = None,
    *,
    inputs: Sequence[PathLike] | None = None,
    factory: str | Callable[..., Any] | None = None,
    trust: bool = False,
    mode: str | None = None,
    tokenizer: Any = None,
    context_length: int | None = None,
    cache_length: int | None = None,
    entries: Mapping[str, Entry] | None = None,
    max_allocation: int | None = None,
    tunable: bool = False,
    tuning: PathLike | None = None,
    dump_ir: PathLike | None = None,
    progress: Callable[[str], None] | None = None,
) -> Artifact:
    """Compile a model. This needs the extra `compile`; running the result does not.

    Args:
        model: An `nn.Module`, an `ExportedProgram`, the path of a model file or of a Hugging Face
            folder, or `hf:NAME`.
        args: Example inputs, as for `torch.export.export`. Some kinds of file carry their own.
        kwargs: Example inputs by name.
        dynamic_shapes: The dimensions that may vary, as for `torch.export.export`.
        targets: The targets to build a variant for. The default covers Intel GPUs, Vulkan and the CPU.
        fp64: What becomes of float64: `auto`, `emulate`, `demote`, `native` or `error`.
        precision: `fp32`, `fp16` or `bf16`, instead of the model's own. The signature keeps its dtypes.
        quantize: `int8` or `int4` for the weights; `w8a8` or `w4a8` for int8 activations too.
        inputs: Instead of examples and `dynamic_shapes`, what `--input` takes: `"1x3x224x224"`,
            `"ids=batch:1..32,tokens:1..512:int64"`, or the path of an .npy or .npz file.
        factory: For a file of weights, what makes the module: a callable, or its name as `--model` takes it.
        trust: Let a file run code of its own as it loads.
        mode: For a file that does not show its mode: `eval` turns dropout and batch statistics off, and
            `saved` leaves them as they were saved.
        tokenizer: For a model of transformers in memory, which without inputs is compiled for generating
            or transcribing text. One from a folder or the hub brings its own, and only those embed texts.
        context_length: The most tokens that such a model can hold in one text, its prompt included.
        cache_length: The tokens that its KV cache holds, for all texts together.
        entries: Further entry points of a module by name, which share its weights and state. Without
            `args` or `kwargs`, `forward` is not compiled and calling the model runs the first of these.
        max_allocation: Split tensors of more bytes than this, if it is below the target's own limit.
        tunable: Add other tiles for each matmul and convolution, for `xpuc tune` to time.
        tuning: A file from `xpuc tune`, which says which tiles to use.
        dump_ir: A folder to write the IR to after each stage.
        progress: Called with each stage's name as it starts. Without it, a terminal shows the stages.
    """
    with _compiling(progress) as report:
        with importing_compiler():
            from xpuc.compiler.options import CompileOptions

            folder = None if dump_ir is None else as_path(dump_ir)
            tiles = {} if tuning is None else read_tuning(as_path(tuning))
            options = CompileOptions(
                targets, fp64, precision, quantize, folder, tiles, tunable, max_allocation=max_allocation
            )
            if isinstance(model, str | os.PathLike):
                check_model_file(model)
            # After the checks, so that a mistake does not wait for PyTorch to load.
            stage("import PyTorch")
            from xpuc.compiler.frontend import Source, calling
            from xpuc.compiler.loading.examples import Loaded
            from xpuc.compiler.loading.load import load_model, with_inputs, with_origin
            from xpuc.compiler.loading.shape_syntax import parse_inputs
            from xpuc.compiler.pipeline import compile_model

        described = parse_inputs(inputs or ())
        has_inputs = bool(described) or args is not None or kwargs is not None
        for_pipeline = not (has_inputs or entries or dynamic_shapes)
        if isinstance(model, str | os.PathLike):
            report("read")
            kept = options.widened_dtypes if quantize and for_pipeline else ()
            loaded = load_model(model, factory, trust, float32=precision is not None, mode=mode, kept=kept)
        elif factory is not None:
            raise XpucError("a factory makes the module for a file of weights", "pass the file's path")
        elif mode is not None:
            raise XpucError("a mode is for a model file", "leave it out, and call eval() on the module")
        else:
            loaded = Loaded(model)

        if for_pipeline and "transformers" in sys.modules:
            from xpuc.compiler.pipeline_choice import compile_for_pipeline

            whole = loaded if tokenizer is None else replace(loaded, tokenizer=tokenizer)
            if artifact := compile_for_pipeline(whole, options, context_length, cache_length, report):
                return with_origin(artifact, loaded)
        if for_pipeline and tokenizer is not None:
            raise XpucError(
                "a tokenizer is for a model that generates or transcribes text, "
                f"which this {type(loaded.model).__name__} does not",
                "to embed texts, save both in one folder and compile that; or leave it out, and give inputs",
            )
        if for_pipeline and (context_length, cache_length) != (None, None):
            raise XpucError(
                "a context or cache length is for a causal model, or a text-to-text model with its tokenizer",
                "leave it out",
            )
        if (tokenizer, context_length, cache_length) != (None, None, None):
            raise XpucError(
                "a tokenizer and a context or cache length are for a language model without inputs",
                "leave them out, or leave out the inputs",
            )

        sources = {}
        if has_inputs or not entries:
            sources[MAIN] = with_inputs(loaded, Source(model, args, kwargs, dynamic_shapes), described)
        for name, entry in _checked_entries(entries, taken=sources).items():
            method = calling(loaded.model, entry.method or ("forward" if name == MAIN else str(name)))
            sources[name] = Source(method, entry.args, entry.kwargs, entry.dynamic_shapes)
        return with_origin(compile_model(sources, replace(options, covers_bounds=True), report), loaded)


def compile_training(
    model: Any,
    loss_fn: Callable[[Any, Any], Any],
    optimizer: Any,
    inputs: Any,
    target: Any,
    dynamic_shapes: Any = None,
    targets: Sequence[str] | None = None,
    fp64: str = "auto",
    precision: str | None = None,
    quantize: str | None = None,
    *,
    max_grad_norm: float | None = None,
    data_parallel: bool = False,
    max_allocation: int | None = None,
    tunable: bool = False,
    tuning: PathLike | None = None,
    dump_ir: PathLike | None = None,
    progress: Callable[[str], None] | None = None,
) -> Artifact:
    """Compile `loss_fn(model(*inputs), target)`, its backward pass and `optimizer.step()` into one step.

    `load_compiled` makes a `TrainingModel` of the result. The model and the optimizer are left as they are.

    Args:
        model: An `nn.Module`. The step runs it in the mode that it is in, and `evaluate` in eval mode.
        loss_fn: A function or a module that gives one number.
        optimizer: A `torch.optim` `SGD`, `Adam`, `AdamW` or `RMSprop`, which may have stepped already.
        inputs: Example inputs: a tuple, or a dict of keyword arguments.
        target: An example of the loss's second argument.
        dynamic_shapes: As for `torch.export.export`, over the inputs and then the target. By default the
            batch varies, and with `{}` nothing does.
        targets: As for `compile`, and so are `fp64` and the arguments from `max_allocation` on.
        precision: `fp16` or `bf16` for the operands of matmuls and convolutions. The weights stay
            in float32, and with `fp16` the loss is scaled.
        quantize: `int8` or `int4` for the frozen weights, as under LoRA. The trained ones stay floats.
        max_grad_norm: Clips the gradients as `torch.nn.utils.clip_grad_norm_` does.
        data_parallel: Cuts the step between the gradients and the update, so that ranks can average there.
    """
    folder = None if dump_ir is None else as_path(dump_ir)
    tiles = {} if tuning is None else read_tuning(as_path(tuning))
    with _compiling(progress) as report:
        with importing_compiler():
            from xpuc.compiler.options import CompileOptions

            options = CompileOptions(
                targets,
                fp64,
                precision,
                quantize,
                folder,
                tiles,
                tunable,
                keeps_weights=True,
                scales_loss=True,
                max_allocation=max_allocation,
            )
            # After the options, so that a mistake in them does not wait for PyTorch to load.
            stage("import PyTorch")
            from xpuc.compiler.training import compile_step

        return compile_step(
            model,
            loss_fn,
            optimizer,
            inputs,
            target,
            dynamic_shapes,
            options,
            max_grad_norm,
            data_parallel,
            report,
        )


def check_model_file(model: PathLike) -> None:
    """Refuse a file that is missing or is no model, without importing PyTorch."""
    from xpuc.compiler.loading.kinds import check_folder, recognize

    path = as_path(model)
    if hub_name(model) is None:
        (check_folder if path.is_dir() else recognize)(path)


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Importing and tracing make millions of lasting objects, which the collector would walk repeatedly."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, 1000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextmanager
def _compiling(progress: Callable[[str], None] | None) -> Iterator[Callable[[str], None]]:
    """Gives the function that hears each stage start: the caller's, or else that of the status line."""
    with fewer_collections(), nullcontext() if progress else showing():
        yield progress or stage


def _checked_entries(entries: object, taken: Container[str]) -> Mapping[str, Entry]:
    if entries is None:
        return {}
    if not isinstance(entries, Mapping) or not all(isinstance(each, Entry) for each in entries.values()):
        raise XpucError("entries must map names to xpuc.Entry", 'for example {"decode": xpuc.Entry((x,))}')
    if MAIN in entries and MAIN in taken:
        raise XpucError(f"the entry point {MAIN!r} is given twice", "leave out args, or rename the entry")
    return entries
