"""The weights in a file from `torch.save`, for a model that is built or compiled already."""

from pathlib import Path
from typing import Any

import torch

from xpuc.compiler.loading.kinds import Kind, recognize
from xpuc.compiler.loading.pickled.checkpoints import _STATE_KEYS, _WRAPPERS, _candidates, _rank
from xpuc.compiler.loading.pickled.reader import Reader
from xpuc.support.errors import XpucError
from xpuc.support.files import reading
from xpuc.support.wording import list_some

_BY_ITSELF = "save the weights by themselves: torch.save(model.state_dict(), path)"


def read_state_dict(path: Path) -> dict[str, Any]:
    """It runs no code of the file's. A name that a wrapper has prefixed is also there without that."""
    if recognize(path) is not Kind.PICKLED:
        raise XpucError(f"{path} is no state dict", _BY_ITSELF)
    try:
        with reading(path) as file:
            found = dict(_candidates(Reader(path, trust=False).read(file)))
    except XpucError as error:
        # The reader's own way out is to trust the file, which is for compiling alone.
        raise XpucError(error.message, _BY_ITSELF if "--trust" in str(error.hint) else error.hint) from error
    if not found:
        raise XpucError(f"{path} holds no state dict", _BY_ITSELF)
    best = min(found, key=lambda key: _rank(key, _STATE_KEYS))
    if best not in _STATE_KEYS and len(found) > 1:
        raise XpucError(f"{path} holds several state dicts: {list_some(found)}", _BY_ITSELF)
    state = found[best].state_dict() if isinstance(found[best], torch.nn.Module) else found[best]
    tensors = {str(name): each for name, each in state.items() if isinstance(each, torch.Tensor)}
    return {_WRAPPERS.sub("", name): each for name, each in tensors.items()} | tensors
