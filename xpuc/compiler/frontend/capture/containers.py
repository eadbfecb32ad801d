"""The containers that a model takes and returns."""

from typing import Any


def keys_in(context: Any, count: int) -> list[str | int] | None:
    """The names of a container's `count` children, if its pytree context has them.

    A mapping's context is its keys. That of a dataclass or a defaultdict holds them beside other things.
    """
    if isinstance(context, dict):
        context = list(context.values())
    if not isinstance(context, list | tuple):
        return None
    for keys in (context, *context):
        if (
            isinstance(keys, list | tuple)
            and len(keys) == count
            and all(isinstance(k, str | int) for k in keys)
        ):
            return list(keys)
    return None
