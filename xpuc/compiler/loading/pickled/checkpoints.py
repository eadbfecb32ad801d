"""Finding the model in a checkpoint: a module, a state dict, or a dict of those."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from xpuc.compiler.frontend.capture.sources import summary_of
from xpuc.compiler.loading.errors import flags
from xpuc.compiler.loading.kinds import Kind, recognize
from xpuc.compiler.loading.modes import Mode, resolve_built_module_mode, resolve_module_mode
from xpuc.compiler.loading.pickled.reader import Reader
from xpuc.compiler.loading.pickled.user_code import Factory
from xpuc.format.scaled_weights import with_scales_applied
from xpuc.support.errors import XpucError
from xpuc.support.files import reading
from xpuc.support.wording import count, list_some

# YOLO's own loaders take the averaged module, and most other projects' the plain state dict.
_MODULE_KEYS = ("ema", "model", "module", "net", "network")
_STATE_KEYS = ("state_dict", "model_state_dict", "model", "module", "net", "network")
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+|(?<=\.)_orig_mod\.")
_DEEPEST = 3
_BY_ITSELF = "save the weights by themselves: torch.save(model.state_dict(), path)"
_TRAINING_STATE = "xpuc:"
"""The prefix of what `save_checkpoint` writes beside the model's weights."""


def module_in(content: Any, path: Path, factory: Factory | None, mode: Mode) -> nn.Module:
    found = dict(_candidates(content))
    if not found:
        keys = f" with the keys {list_some(content)}" if isinstance(content, Mapping) and content else ""
        raise XpucError(
            f"{path} holds a {type(content).__name__}{keys}, and no module or state dict",
            "save the model with torch.save(model, path) or torch.export.save",
        )
    modules = {key: _unwrapped(value) for key, value in found.items() if isinstance(value, nn.Module)}
    own = {key: module for key, module in modules.items() if factory and type(module) is factory.make}
    if factory is None or own:
        module = _chosen_module(own or modules, path)
        resolve_module_mode(module, path, mode)
        return module
    states = {key: modules[key].state_dict() if key in modules else value for key, value in found.items()}
    module = _unwrapped(factory.build())
    state = _chosen_state(states, _MODULE_KEYS if modules else _STATE_KEYS, module, path)
    _load_weights(module, state, factory, path)
    resolve_built_module_mode(module, path, mode)
    return module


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
    state = found[best].state_dict() if isinstance(found[best], nn.Module) else found[best]
    tensors = {str(name): each for name, each in state.items() if isinstance(each, torch.Tensor)}
    return {_WRAPPERS.sub("", name): each for name, each in tensors.items()} | tensors


def _candidates(content: Any, key: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(content, nn.Module):
        yield key, content
    elif isinstance(content, Mapping | list | tuple) and depth < _DEEPEST:
        items = content.items() if isinstance(content, Mapping) else enumerate(content)
        for name, value in items:
            yield from _candidates(value, f"{key}.{name}" if key else str(name), depth + 1)
        if any(isinstance(value, torch.Tensor) for value in getattr(content, "values", tuple)()):
            yield key, content


def _rank(key: str, usual: tuple[str, ...]) -> int:
    return usual.index(key) if key in usual else len(usual)


def _unwrapped(module: nn.Module) -> nn.Module:
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    inner: nn.Module = getattr(module, "_orig_mod", module)
    return inner


def _chosen_module(modules: Mapping[str, nn.Module], path: Path) -> nn.Module:
    if not modules:
        hint = "add --model FILE.py:CLASS or --model MODULE:CALLABLE to build it (in Python, factory=)"
        if path.with_name("config.json").exists():
            hint = f"give its folder instead, as in `xpuc {flags('compile', [path.parent])}`, or {hint}"
        raise XpucError(f"{path} holds a state dict: weights, but not the model that they belong to", hint)
    models = {
        key: each for key, each in modules.items() if not isinstance(each, nn.modules.loss._Loss)
    } or modules
    best = min(models, key=lambda key: _rank(key, _MODULE_KEYS))
    if best not in _MODULE_KEYS and len(models) > 1:
        raise XpucError(
            f"{path} holds several modules: {list_some(models)}", "save the one that you want by itself"
        )
    return models[best]


def _chosen_state(
    states: Mapping[str, Mapping[Any, Any]], usual: tuple[str, ...], module: nn.Module, path: Path
) -> dict[str, Any]:
    """The one with most of the module's names, and then with the most usual key."""
    expected = module.state_dict(keep_vars=True)

    def shared(state: Mapping[str, Any]) -> int:
        return len(state.keys() & expected.keys())

    renamed = {key: max(_renamings(state), key=shared) for key, state in states.items()}
    merits = {
        key: (shared(state), -_rank(key, usual), -len(_other_shapes(state, expected)))
        for key, state in renamed.items()
    }
    best, *others = (key for key, merit in merits.items() if merit == max(merits.values()))
    rivals = [key for key in others if not _are_equal(renamed[best], renamed[key], expected)]
    if rivals:
        raise XpucError(
            f"{path} holds several state dicts that fit the model equally well: {list_some([best, *rivals])}",
            "save the one that you want by itself",
        )
    return renamed[best]


def _are_equal(first: Mapping[str, Any], second: Mapping[str, Any], keys: Iterable[str]) -> bool:
    tensors = [key for key in keys if torch.is_tensor(first.get(key)) and torch.is_tensor(second.get(key))]
    return all(torch.equal(first[key], second[key]) for key in tensors)


def _other_shapes(state: Mapping[str, Any], expected: Mapping[str, Any]) -> list[str]:
    return [
        f"{key} is {list(state[key].shape)} in the file and {list(value.shape)} in the model"
        for key, value in expected.items()
        if isinstance(state.get(key), torch.Tensor) and not nn.parameter.is_lazy(value)
        if state[key].shape != value.shape
    ]


def _load_weights(module: nn.Module, state: Mapping[str, Any], factory: Factory, path: Path) -> None:
    expected = module.state_dict(keep_vars=True)
    applied = with_scales_applied(state, expected)
    kept = {name: each for name, each in applied.items() if each is not None}
    state = {name: each if each is state[name] else torch.from_numpy(each) for name, each in kept.items()}
    problems = _other_shapes(state, expected)
    lines = [f"shapes differ: {list_some(problems, limit=4)}"] if problems else _load(module, state, path)
    if lines:
        raise XpucError(
            "\n  ".join([f"the weights in {path} do not fit {factory.name}", *lines]),
            "--model must build the model as it was when the file was saved",
        )


def _renamings(state: Mapping[Any, Any]) -> Iterator[dict[str, Any]]:
    """As it is, without the prefixes of PyTorch's wrappers, and without one that all names share."""
    names = [str(key) for key in state]
    plain = [_WRAPPERS.sub("", name) for name in names]
    spellings = [names, plain]
    if len({name.partition(".")[0] for name in plain}) == 1:
        spellings.append([_WRAPPERS.sub("", name.partition(".")[2]) for name in plain])
    return (dict(zip(each, state.values(), strict=True)) for each in spellings)


def _load(module: nn.Module, state: Mapping[str, Any], path: Path) -> list[str]:
    """What does not fit."""
    expected = module.state_dict(keep_vars=True)
    empty = any(tensor.is_meta for tensor in itertools.chain(module.parameters(), module.buffers()))
    try:
        result = module.load_state_dict(state, strict=False, assign=empty)
    except RuntimeError as error:
        raise XpucError(f"cannot load the weights in {path}: {summary_of(error)}") from error
    # safetensors stores tied weights once.
    loaded = {id(expected[key]) for key in state if key in expected}
    missing = [key for key in result.missing_keys if empty or id(expected[key]) not in loaded]
    unexpected = [
        key
        for key in result.unexpected_keys
        if isinstance(state.get(key), torch.Tensor) and not key.startswith(_TRAINING_STATE)
    ]
    return [
        f"{count(len(keys), f'{kind} key')}: {list_some(keys)}"
        for kind, keys in (("missing", missing), ("unexpected", unexpected))
        if keys
    ]
