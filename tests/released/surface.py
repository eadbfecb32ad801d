"""What programs may rely on, as data: the public names with their arguments, and the commands with theirs."""

import dataclasses
import inspect

import click

import xpuc
from xpuc.cli import main
from xpuc.pipelines.language.generation import Generation
from xpuc.targets.profiles import TARGETS
from xpuc.torch.distributed import DataParallel

_PROTOCOLS = ("__call__", "__enter__", "__exit__", "__next__", "__array__")
_MADE_BY_USERS = (xpuc.Entry, xpuc.XpucError, DataParallel)


def public_surface():
    """By name, what can be given to it: each parameter or flag as text, which holds its place and default."""
    objects = {name: getattr(xpuc, name) for name in xpuc.__all__}
    surface = {"targets": list(TARGETS)}
    for name, value in {**objects, "Generation": Generation, "DataParallel": DataParallel}.items():
        surface[name] = _parameters(value) if inspect.isfunction(value) or value in _MADE_BY_USERS else []
        if inspect.isclass(value):
            surface |= {f"{name}.{member}": taken for member, taken in _members(value)}
    for name, command in {"": main, **main.commands}.items():
        surface[f"xpuc {name}".strip()] = list(_command_parameters(command))
    return surface


def _members(kind):
    if dataclasses.is_dataclass(kind):
        yield from ((field.name, []) for field in dataclasses.fields(kind))
    for name, member in inspect.getmembers(kind):
        if name in _PROTOCOLS or not name.startswith("_"):
            if inspect.isfunction(member) or inspect.ismethod(member):
                yield name, _parameters(member)
            elif isinstance(member, property):
                yield name, []


def _parameters(function):
    described = []
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        default = " required" if each.default is each.empty else f"={each.default!r}"
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            described.append("*" if each.kind is each.VAR_POSITIONAL else "**")
        elif each.name != "self":
            described.append(each.name + default)
            described += [] if each.kind is each.KEYWORD_ONLY else [f"{each.name} at {place}"]
    return described


def _command_parameters(command):
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for each in command.params:
        for name in [f"argument {arguments.index(each)}"] if each in arguments else each.opts:
            yield (
                name + " required" * each.required if not getattr(each, "is_flag", False) else f"{name} alone"
            )
            yield from [f"{name} repeated"] * (each.multiple or each.nargs == -1)
            yield from (f"{name} {choice}" for choice in getattr(each.type, "choices", ()))
