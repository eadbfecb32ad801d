"""`xpuc.compile_training`, which imports the compiler only when it is called."""

from collections.abc import Callable, Sequence
from typing import Any

from xpuc.api import fewer_collections
from xpuc.runtime.artifact import Artifact
from xpuc.runtime.errors import XpucError
from xpuc.runtime.extras import importing_compiler
from xpuc.runtime.files import PathLike, as_path
from xpuc.runtime.tuning import read_tuning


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
        targets: As for `compile`, and so are `fp64`, `tunable`, `tuning`, `dump_ir` and `progress`.
        precision: `fp16` or `bf16` for the operands of matmuls and convolutions. The weights stay
            in float32, and with `fp16` the loss is scaled.
        quantize: Must be `None`.
        max_grad_norm: Clips the gradients as `torch.nn.utils.clip_grad_norm_` does.
        data_parallel: Cuts the step between the gradients and the update, so that ranks can average there.
    """
    if quantize is not None:
        raise XpucError("quantized weights cannot be trained", "quantize the trained model with xpuc.compile")
    folder = None if dump_ir is None else as_path(dump_ir)
    tiles = {} if tuning is None else read_tuning(as_path(tuning))
    with fewer_collections():
        with importing_compiler():
            from xpuc.compiler.options import CompileOptions

            options = CompileOptions(
                targets, fp64, precision, None, folder, tiles, tunable, keeps_weights=True, scales_loss=True
            )
            # After the options, so that a mistake in them does not wait for PyTorch to load.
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
            progress,
        )
