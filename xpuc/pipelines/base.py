"""What all pipelines share: a compiled model that they own, and how its failures are told."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from xpuc.runtime.execution.memory import Fp16OverflowError
from xpuc.runtime.model import CompiledModel
from xpuc.support.errors import HostMemoryError, XpucError

_Self = TypeVar("_Self")

WIDER_PRECISION = "compile it with the precision bf16 or fp32"


class Pipeline:
    """A loop around a compiled model's entry points. It is a context manager, which closes the model."""

    def __init__(self, model: CompiledModel) -> None:
        self._model = model

    @property
    def device(self) -> str:
        return self._model.device

    @property
    def target(self) -> str:
        return self._model.target

    def close(self) -> None:
        """Release the device now, rather than when the model is collected."""
        self._model.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<xpuc.{type(self).__name__} for {self.target} on {self.device}>"


class InferenceError(XpucError):
    """The model or its device has failed on input that passed the checks. The message quotes none of that."""


@contextmanager
def inferring() -> Iterator[None]:
    """Around a pipeline's calls of its model, whose tensors are not the caller's doing."""
    try:
        yield
    except (InferenceError, HostMemoryError):
        raise
    except XpucError as error:
        hint = WIDER_PRECISION if isinstance(error, Fp16OverflowError) else error.hint
        raise InferenceError(error.message, hint) from error
