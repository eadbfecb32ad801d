"""The launches that prepare weights at load. Their results are packed, so only the elements are compared."""

from collections.abc import Iterable, Sequence

import numpy as np

from xpuc.format.dtypes import as_bytes
from xpuc.format.manifest import Launch, Variant
from xpuc.format.weights import as_stored
from xpuc.runtime.placement import Placement
from xpuc.tools.verify.intermediates import Operation
from xpuc.tools.verify.layouts import Reader
from xpuc.tools.verify.stepping import Stepper

_PRODUCTS = {
    f"aten.{name}"
    for name in ("linear", "matmul", "mm", "addmm", "conv1d", "conv2d", "conv3d", "convolution")
}
_MOVING = _PRODUCTS | {
    f"aten.{name}" for name in ("embedding", "t", "transpose", "permute", "view", "reshape")
}
"""None of them changes an element of a weight on the way to its product."""


def preparing_launches(variant: Variant, readers: Iterable[Launch]) -> dict[int, list[int]]:
    """By their place in the init program, those whose results `readers` take, with these buffers."""
    taken = {each for launch in readers for each in launch.buffers if variant.buffers[each].kind == "derived"}
    found = {}
    for index, launch in enumerate(variant.init.launches):
        if written := taken.intersection(launch.buffers):
            found[index] = sorted(written)
            taken -= written
    return found


def computed_sizes(variant: Variant) -> set[object]:
    """In bytes, of what init derives other than by copying."""
    launches = [launch for launch in variant.init.launches if _copied_weight(launch, variant) is None]
    buffers = (variant.buffers[index] for launch in launches for index in launch.buffers)
    return {buffer.nbytes for buffer in buffers if buffer.kind == "derived"}


def is_prepared_well(
    launch: Launch,
    buffer: int,
    placement: Placement,
    stepper: Stepper,
    operations: Sequence[Operation],
    reader: Reader,
) -> bool | None:
    """None if there is nothing to hold it to."""
    data = stepper.read(buffer)
    if name := _copied_weight(launch, placement.variant):
        weight = next(each for each in placement.artifact.manifest.weights if each.name == name)
        stored = as_stored(placement.arrays[name], weight)
        unit = np.dtype(np.uint8 if stored.itemsize == 1 else np.uint16)
        wanted, found = (
            np.bincount(each.view(unit), minlength=256**unit.itemsize) for each in (as_bytes(stored), data)
        )
        return bool((found >= wanted).all())

    own = [each for each in operations if each.operator in launch.operators]
    values = [value for operation in own for value in operation.values if reader.fits(data, value)]
    if any(reader.holds_in_any_order(data, value) for value in values):
        return True
    # What is packed for a product may be padded, and so have the size of another value by chance.
    is_plain = _PRODUCTS.isdisjoint(launch.operators)
    return False if values and launch.flops and is_plain else None


def _copied_weight(launch: Launch, variant: Variant) -> str | None:
    """The name of the weight, if all that the launch does is to copy one whole."""
    source = variant.buffers[launch.buffers[0]]
    is_whole = isinstance(source.nbytes, int) and launch.nbytes == 2 * source.nbytes
    only_moves = len(launch.buffers) == 2 and not launch.flops and _MOVING.issuperset(launch.operators)
    return source.name if source.kind == "weight" and is_whole and only_moves else None
