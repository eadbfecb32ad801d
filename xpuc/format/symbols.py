"""From the shapes of a call's inputs to the values of the signature's symbols, and the limits on those."""

import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from xpuc.format.manifest import Check, Signature, Symbol
from xpuc.format.sizes import Size, evaluate, format_size, symbols_in
from xpuc.support.errors import XpucError

Shape: TypeAlias = tuple[int, ...]

INT32 = range(-(2**31), 2**31)

_RELATIONS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le}


class InputAxis(NamedTuple):
    """The axis whose extent sets a symbol."""

    input: int
    axis: int


def find_sources(signature: Signature) -> dict[str, InputAxis]:
    """Where each symbol comes from, in an order in which they can be solved."""
    extents = [
        (extent, InputAxis(index, axis))
        for index, spec in enumerate(signature.inputs)
        for axis, extent in enumerate(spec.shape)
    ]
    sources: dict[str, InputAxis] = {}
    for extent, source in extents:
        if isinstance(extent, str):
            sources.setdefault(extent, source)
    unknowns = [{name for name in symbols_in(extent) if name not in sources} for extent, _ in extents]
    places = defaultdict(list)
    for place, unknown in enumerate(unknowns):
        for name in unknown:
            places[name].append(place)
    solvable = [place for place, unknown in enumerate(unknowns) if len(unknown) == 1]
    for place in solvable:  # It grows as symbols are solved.
        extent, source = extents[place]
        if unknowns[place] and _degree(extent, name := min(unknowns[place])) == 1:
            sources[name] = source
            for other in places[name]:
                unknowns[other].remove(name)
            solvable += [other for other in places[name] if len(unknowns[other]) == 1]
    return sources


def smallest_symbols(signatures: Mapping[str, Signature]) -> dict[str, int]:
    return {symbol.name: symbol.lower for signature in signatures.values() for symbol in signature.symbols}


def bind_symbols(signature: Signature, shapes: Sequence[Shape]) -> dict[str, int]:
    """The symbols' values, once the shapes have passed all that the signature demands."""
    for index, spec in enumerate(signature.inputs):
        if len(shapes[index]) != len(spec.shape):
            raise _wrong_shape(signature, shapes, index)

    sources = find_sources(signature)
    symbols: dict[str, int] = {}
    for name, (index, axis) in sources.items():
        extent = signature.inputs[index].shape[axis]
        offset = evaluate(extent, {**symbols, name: 0})
        slope = evaluate(extent, {**symbols, name: 1}) - offset
        symbols[name], remainder = divmod(shapes[index][axis] - offset, slope or 1)
        if remainder:
            raise _wrong_shape(signature, shapes, index, f" for a whole number {name}")

    _check_extents(signature, shapes, sources, symbols)
    _check_ranges(signature, sources, symbols)
    for check in signature.checks:
        if not holds(check, symbols):
            condition = f"{format_size(check.left)} {check.relation} {format_size(check.right)}"
            raise XpucError(f"the model needs {condition}, but {format_symbols(symbols)}: {check.message}")
    return symbols


def holds(check: Check, symbols: Mapping[str, int]) -> bool:
    return bool(_RELATIONS[check.relation](evaluate(check.left, symbols), evaluate(check.right, symbols)))


def accepts(signature: Signature, shapes: Sequence[Shape]) -> bool:
    try:
        bind_symbols(signature, shapes)
    except XpucError:
        return False
    return True


def admits(symbol: Symbol, size: int) -> bool:
    return symbol.lower <= size and (symbol.upper is None or size <= symbol.upper)


def format_symbols(symbols: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in symbols.items())


def too_large(symbols: Mapping[str, int], problem: str) -> XpucError:
    where = f" at {format_symbols(symbols)}" if symbols else ""
    return XpucError(f"the inputs are too large{where}: {problem}", "split them over several calls")


def _degree(size: Size, name: str) -> int:
    """The degree of `size` as a polynomial in `name`; above one if it is not a polynomial."""
    if not isinstance(size, tuple):
        return int(size == name)
    degrees = [_degree(operand, name) for operand in size[1:]]
    if size[0] == "+":
        return max(degrees)
    return sum(degrees) if size[0] == "*" else 2 * max(degrees)


def _check_extents(
    signature: Signature,
    shapes: Sequence[Shape],
    sources: Mapping[str, InputAxis],
    symbols: Mapping[str, int],
) -> None:
    for index, spec in enumerate(signature.inputs):
        for extent, actual in zip(spec.shape, shapes[index], strict=True):
            if evaluate(extent, symbols) != actual:
                names = sorted(symbols_in(extent))
                origins = [
                    f"{_origin(signature, sources[name])} sets {name} = {symbols[name]}" for name in names
                ]
                raise _wrong_shape(signature, shapes, index, "".join(f", and {text}" for text in origins))


def _check_ranges(signature: Signature, sources: Mapping[str, InputAxis], symbols: Mapping[str, int]) -> None:
    for symbol in signature.symbols:
        value = symbols.get(symbol.name, symbol.lower)
        if not admits(symbol, value):
            origin = _origin(signature, sources[symbol.name])
            reason = next((f": {c.message}" for c in signature.checks if _forbids(c, symbol.name, value)), "")
            raise XpucError(
                f"{origin} sets {symbol.name} = {value}, but the model was compiled for {symbol}{reason}",
                "pass a size in that range, or compile with a wider one in --input or dynamic_shapes",
            )


def _forbids(check: Check, name: str, value: int) -> bool:
    return (check.left, check.relation, check.right) == (name, "!=", value)


def _origin(signature: Signature, source: InputAxis) -> str:
    return f"axis {source.axis} of {signature.inputs[source.input].name!r}"


def _wrong_shape(signature: Signature, shapes: Sequence[Shape], index: int, detail: str = "") -> XpucError:
    spec = signature.inputs[index]
    expected = ", ".join(map(format_size, spec.shape))
    return XpucError(
        f"input {spec.name!r} has shape {list(shapes[index])}, but the model takes [{expected}]{detail}",
        "pass that shape, or compile for the one that you need; --input or dynamic_shapes lets a size vary",
    )
