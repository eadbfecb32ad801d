"""Warning of what a model changes in a step, and the next step needs but does not get."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn

from xpuc.compiler.frontend.assignments import Forgotten
from xpuc.compiler.frontend.attributes import Attributes
from xpuc.compiler.frontend.python_state import depends_on
from xpuc.compiler.training.examples import Examples
from xpuc.runtime.errors import warn_once
from xpuc.runtime.wording import list_some


@contextmanager
def noting_changes(model: nn.Module, forgotten: Forgotten) -> Iterator[None]:
    attributes = Attributes(model)
    tables = [(path, layer, dict(layer._buffers)) for path, layer in model.named_modules()]
    yield
    forgotten.attributes += attributes.changed()
    for path, layer, before in tables:
        for name, buffer in layer._buffers.items():
            if buffer is not None and before.get(name) is None:
                forgotten.buffers[f"{path}.{name}".lstrip(".")] = layer, name


def warn_of(forgotten: Forgotten, model: nn.Module, examples: Examples, tensors: Sequence[Tensor]) -> None:
    if depends_on(forgotten, model, examples.arguments(examples.values), tensors):
        warn_once(
            f"xpuc: {type(model).__name__} changes {list_some(forgotten.names)} in a step, and a later one "
            "depends on that; every compiled step starts from the present value\n"
            "hint: give register_buffer a tensor of its full size"
        )
