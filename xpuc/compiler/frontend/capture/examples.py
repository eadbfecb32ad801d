"""The one example that an entry point is run on in PyTorch, and binding it to an exported graph."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import optimization_hint

from xpuc.compiler.frontend.graphs import tensors_in
from xpuc.compiler.frontend.tracing.trace import user_inputs

Example: TypeAlias = Sequence[Any]
"""A value for each user input of a program, in order. A fake tensor stands for one with unknown values."""


def resolve_example(program: ExportedProgram, given: object) -> Example:
    """The caller's `(args, kwargs)` if they fit the program, or else those that it was exported with."""
    inputs = list(user_inputs(program).values())
    for candidate in (given, program.example_inputs):
        if fits_program(program, candidate):
            tensors = iter(tensors_in(candidate))
            return [next(tensors) if isinstance(each, Tensor) else each for each in inputs]
    return inputs


def fits_program(program: ExportedProgram, example: object) -> bool:
    """Whether its tensors have, in order, the dtypes and the static extents of the program's inputs."""
    given, expected = tensors_in(example), tensors_in(user_inputs(program))
    return len(given) == len(expected) and all(map(fits_input, given, expected))


def fits_input(given: Tensor, expected: Tensor) -> bool:
    if (given.dtype, given.ndim) != (expected.dtype, expected.ndim):
        return False
    pairs = zip(given.shape, expected.shape, strict=True)
    return all(isinstance(wanted, torch.SymInt) or extent == wanted for extent, wanted in pairs)


def graph_arguments(program: ExportedProgram, example: Example) -> list[Any]:
    """What `program.graph_module` is called with: the model's own weights, and the example."""
    weights: dict[Any, Any] = {**program.state_dict, **program.constants}
    generator = torch.Generator().manual_seed(0)
    inputs = (
        made_up_tensor([optimization_hint(extent) for extent in each.shape], each.dtype, generator)
        if isinstance(each, Tensor) and not has_values(each)
        else each
        for each in example
    )
    return [
        next(inputs) if spec.kind == InputKind.USER_INPUT else weights.get(spec.target)
        for spec in program.graph_signature.input_specs
    ]


def made_up_tensor(shape: Sequence[int], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator).to(dtype)
    # As an index, 1 is nearly always in range, and as a mask it hides nothing.
    return torch.ones(shape, dtype=dtype)


def has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or is_fake(tensor))
