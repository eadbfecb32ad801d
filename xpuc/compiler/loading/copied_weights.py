"""Finding the weight that a constant of a captured graph is a copy of.

Capturing makes a constant of a weight that the model reaches through a list, a plain attribute or `.data`,
and a file holds that constant apart. It would miss new weights, and what a call writes to the original.
"""

from collections.abc import Container, Mapping

import torch
from torch import Tensor

from xpuc.compiler.frontend.eager.value_numbering import bytes_of
from xpuc.compiler.loading.modes import BATCH_COUNTER
from xpuc.support.errors import XpucError
from xpuc.support.wording import list_some


def find_original(
    constant: Tensor, weights: Mapping[str, Tensor], read: Container[str], site: str
) -> str | None:
    """The name of the weight that `constant` is a copy of. Raises if several match, or it is among `read`."""
    originals = [
        name
        for name, each in weights.items()
        if not name.endswith(BATCH_COUNTER) and _has_storage(each, constant)
    ]
    if not originals or any(weights[name].is_set_to(constant) for name in originals):
        return None  # The front end ties what shares memory.
    weight = weights[originals[0]]
    is_one = all(weights[name].is_set_to(weight) and name not in read for name in originals)
    if not is_one or _layout(weight) != _layout(constant):
        raise XpucError(
            f"a constant{f' at {site}' if site else ''} has the values of {list_some(originals, 3)}, "
            "and the saved model does not show whether it should follow changes to that",
            "in forward, read a weight from its module, and make a separate tensor a buffer; "
            "or compile the module itself",
        )
    return originals[0]


def is_dense(tensor: object) -> bool:
    return (
        isinstance(tensor, Tensor)
        and type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_quantized)
        and tensor.numel() > 0
    )


def is_uniform(tensor: Tensor) -> bool:
    """Such a constant equals a weight by chance, as zeros do any bias that was not trained."""
    return bool((tensor == tensor.flatten()[0]).all())


def _has_storage(weight: Tensor, constant: Tensor) -> bool:
    """A file holds the whole storage of a view."""
    return _storage_type(weight) == _storage_type(constant) and torch.equal(
        bytes_of(weight.untyped_storage()), bytes_of(constant.untyped_storage())
    )


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _storage_type(tensor: Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.dtype, tensor.untyped_storage().nbytes()
