"""Whether the dropout and the batch statistics of a model file stay on.

They are turned off if the file shows that it was saved in training mode. A model in eval mode keeps what it
has on, which is on purpose. Where the file does not show which it is, the user must say.
"""

import ast
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from torch import nn

from xpuc.support.errors import XpucError
from xpuc.support.wording import list_some

BATCH_COUNTER = "num_batches_tracked"
DROPPING_LAYERS = re.compile("Dropout|DropPath|DropBlock|StochasticDepth")
"""By the names of their classes."""
_OTHER_MODAL_LAYERS = re.compile("BatchNorm|RReLU")
_IN_EVAL_MODE = {"train": False, "training": False, "use_input_stats": False, "dropout_p": 0.0}
"""The arguments through which ATen's operators learn of the mode."""


class Mode(Enum):
    """What the user asks for."""

    AS_SHOWN = None
    EVAL = "eval"
    SAVED = "saved"


@dataclass(frozen=True)
class Switch:
    """An operator in a captured graph that runs as in training mode."""

    place: str
    """Where it is in the model, for people."""
    turn_off: Callable[[], None] | None
    """None for a layer that was captured as plain random numbers."""
    is_doubtful: bool = False
    """Whether it may be on in eval mode too, whatever the rest of the file shows."""


def checked_mode(mode: object) -> Mode:
    try:
        return Mode(mode)
    except ValueError:
        raise XpucError(f"mode={mode!r} is unknown", "choose from eval, saved") from None


def resolve_module_mode(module: nn.Module, path: Path, mode: Mode) -> None:
    """For a module that was saved whole, with the mode of each of its layers."""
    if mode is Mode.AS_SHOWN and module.training:
        # A new wrapper around a model in eval mode looks like this, and so does fine-tuning a part of one.
        parts = (layers_in_training(part, name) for name, part in module.named_modules() if not part.training)
        if names := [name for layers in parts for name in layers]:
            raise _undecided(path, names)
    if mode is Mode.EVAL or (mode is Mode.AS_SHOWN and module.training):
        module.eval()


def resolve_built_module_mode(module: nn.Module, path: Path, mode: Mode) -> None:
    """For one that the user's code made. A layer that was added to a pretrained model is in training mode."""
    if mode is Mode.AS_SHOWN and not module.training and (layers := layers_in_training(module)):
        raise _undecided(path, layers)
    resolve_module_mode(module, path, mode)


def layers_in_training(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """By name, the dropout and batch norm layers that `eval()` would change."""
    return {
        name: layer
        for name, layer in module.named_modules(prefix=prefix)
        if layer.training and _is_modal(layer)
    }


def resolve_graph_mode(
    switches: Sequence[Switch], shows_training: bool, leftovers: Sequence[str], path: Path, mode: Mode
) -> bool:
    """Turns off the training-mode operators of a trace or a program as `mode` asks, and says if it did.

    Such a graph has only the branch that it took on `self.training`. `leftovers` are the places that look
    like one: they draw random numbers or write buffers without a switch, or the source has one there.
    """
    if mode is Mode.SAVED:
        return False
    if mode is Mode.AS_SHOWN:
        if doubtful := [each.place for each in switches if each.is_doubtful or not shows_training]:
            raise _undecided(path, doubtful)
        if not shows_training:
            return False
    if stuck := [each.place for each in switches if each.turn_off is None]:
        raise XpucError(
            f"{path} was saved in training mode, and its {stuck[0]} cannot be turned off",
            "call model.eval() and save it again, or add --mode saved to leave it on",
        )
    if mode is Mode.AS_SHOWN and leftovers:
        raise XpucError(
            f"{path} was saved in training mode, and does not show whether "
            f"{list_some(dict.fromkeys(leftovers), 3)} would run in eval mode",
            "call model.eval() and save it again; or add --mode eval to keep that and turn off only dropout "
            "and batch statistics, or --mode saved to turn off nothing (in Python, mode=)",
        )
    for each in switches:
        if each.turn_off:
            each.turn_off()
    return True


def eval_arguments(operator: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of an ATen operator's arguments that eval mode would change to some effect, with their values."""
    # A norm that keeps no statistics takes those of its input in either mode.
    if "norm" in operator and arguments.get("running_mean") is None:
        return {}
    if 0 in (arguments.get("p"), arguments.get("dropout")):
        return {}
    return {
        name: value
        for name, value in _IN_EVAL_MODE.items()
        if isinstance(arguments.get(name), bool | float) and arguments[name]
    }


def takes_mode(arguments: Iterable[str]) -> bool:
    return not _IN_EVAL_MODE.keys().isdisjoint(arguments)


def is_modal_class(name: str) -> bool:
    return bool(DROPPING_LAYERS.search(name) or _OTHER_MODAL_LAYERS.search(name))


def _is_modal(layer: nn.Module) -> bool:
    """A layer of TorchScript knows the name of its class."""
    names = [getattr(layer, "original_name", ""), *(kind.__name__ for kind in type(layer).__mro__)]
    return any(map(is_modal_class, names)) and getattr(layer, "p", None) != 0


def _undecided(path: Path, places: Iterable[str]) -> XpucError:
    return XpucError(
        f"{path} does not show whether {list_some(dict.fromkeys(places), 3)} is in training mode on purpose",
        "add --mode eval to turn that off, as model.eval() does, or --mode saved to leave it on "
        "(in Python, mode=)",
    )


_TORCH_FILE = re.compile(r"(^|[/\\])torch[/\\]")
"""PyTorch's own layers branch only to do what their operators' arguments show."""


def training_branches(frames: Iterable[tuple[str, str]]) -> list[str]:
    """The branches on `training` in the functions that hold these lines, if their files can be read."""
    lines = defaultdict(set)
    for file, line in frames:
        lines[file].add(int(line))
    return [
        f"the branch at {Path(file).name}:{branch}"
        for file in lines
        if not _TORCH_FILE.search(file)
        for branch in _branches(_parse(file), lines[file])
    ]


def _parse(file: str) -> ast.AST:
    try:
        return ast.parse(Path(file).read_bytes() if file.endswith(".py") and os.path.isfile(file) else "")
    except (OSError, SyntaxError, ValueError):
        return ast.parse("")


def _branches(tree: ast.AST, lines: set[int]) -> Iterator[int]:
    for function in ast.walk(tree):
        if isinstance(function, ast.FunctionDef) and any(
            function.lineno <= line <= (function.end_lineno or 0) for line in lines
        ):
            branches = (node for node in ast.walk(function) if isinstance(node, ast.If | ast.IfExp))
            yield from (
                node.lineno for node in branches if re.search(r"\btraining\b", ast.unparse(node.test))
            )
