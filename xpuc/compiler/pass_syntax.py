"""Passes written as text, `name` or `name{option=value}`, as `xpuc opt` and reproducers have them."""

import re
from collections.abc import Sequence
from dataclasses import Field, fields
from typing import Any, get_args

from xpuc.passes.base import Pass
from xpuc.passes.order import PASSES
from xpuc.support.errors import XpucError
from xpuc.targets.profiles import Target

_UNRESTRICTED: dict[object, Sequence[int]] = {bool: (False, True), int: range(1, 2**31)}
"""The values of an option whose type lists none."""


def parse_pass(text: str, target: Target) -> Pass:
    match = re.fullmatch(r"\s*([^\s{}]+)\s*(?:\{([^{}]*)\})?\s*", text)
    settings = [item.partition("=")[::2] for item in (match[2] or "").split()] if match else []
    if match is None or not all(option and value and "=" not in value for option, value in settings):
        raise XpucError(
            f"cannot read the pass {text!r}",
            "write it in quotes as 'name{option=value option=value}', with spaces between the options",
        )
    if (kind := PASSES.get(match[1])) is None:
        raise XpucError(f"unknown pass {match[1]!r}", f"choose from {', '.join(PASSES)}")
    options = _options_of(kind)
    values: dict[str, object] = {field.name: target for field in fields(kind) if field.name == "target"}
    for option, text in settings:
        if option not in options:
            hint = f"choose from {', '.join(options)}" if options else "it takes none"
            raise XpucError(
                f"the pass {kind.name} has no option {option!r}",
                "use --target" if option == "target" else hint,
            )
        field = options[option]
        if field.name in values:
            raise XpucError(f"the option {option} of {kind.name} is given twice", "give it once")
        values[field.name] = _read_value(kind.name, option, text, field.type)
    return kind(**values)


def format_pass(given: Pass) -> str:
    """With the options that differ from their defaults."""
    values = {
        option: getattr(given, field.name)
        for option, field in _options_of(type(given)).items()
        if getattr(given, field.name) != field.default
    }
    return given.name + _braced(values)


def format_defaults(kind: type[Pass]) -> str:
    """Such as `{panel=16 xmx-width=0}`, or nothing for a pass without options."""
    return _braced({option: field.default for option, field in _options_of(kind).items()})


def _braced(values: dict[str, object]) -> str:
    settings = " ".join(f"{option}={value}" for option, value in values.items())
    return f"{{{settings}}}" if settings else ""


def _options_of(kind: type[Pass]) -> dict[str, Field[Any]]:
    return {field.name.replace("_", "-"): field for field in fields(kind) if field.name != "target"}


def _read_value(name: str, option: str, text: str, annotation: object) -> object:
    problem = f"the option {option} of {name} cannot be {text!r}"
    allowed = _UNRESTRICTED.get(annotation) or get_args(annotation)[1]
    if isinstance(allowed, range):
        if not (re.fullmatch("[0-9]{1,10}", text) and int(text) in allowed):
            raise XpucError(problem, f"give a whole number from {allowed[0]} to {allowed[-1]}")
        return int(text)
    choices = {str(choice): choice for choice in allowed}
    if text not in choices:
        raise XpucError(problem, f"choose from {', '.join(choices)}")
    return choices[text]
