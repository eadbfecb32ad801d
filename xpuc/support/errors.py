"""How users hear of trouble: one exception, and warnings in the log."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache


class XpucError(Exception):
    """Something that a user can cause or mend: `message` names the cause and `hint` the fix."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message


class HostMemoryError(XpucError, MemoryError):
    """A `MemoryError` in a load or a call, which a program may catch as either."""

    @classmethod
    def of(cls, error: MemoryError) -> "HostMemoryError":
        detail = f" ({error})" if str(error) else ""
        return cls(f"the host is out of memory{detail}", "free some memory or use a smaller batch")


@contextmanager
def explaining(explain: Callable[[Exception], XpucError]) -> Iterator[None]:
    """Replaces any other error than xpuc's own."""
    try:
        yield
    except XpucError:
        raise
    except Exception as error:
        raise explain(error) from error


@cache
def warn_once(message: str) -> None:
    logging.getLogger("xpuc").warning(message)
