"""How a rule is written, and how it is called.

A rule is a function. Its positional parameters are the node's inputs, and an attribute goes to the parameter
of its name, so one that later opsets made an input needs no second rule. An input arrives as a tensor, unless
its parameter is annotated as an `Operand`. Several results are a tuple. With `NotImplemented`, a rule leaves
a node to the function that ONNX defines it by.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from xpuc.compiler.loading.onnx.values import MOST_KNOWN, Known, Narrow, Value, tensor, untraced
from xpuc.support.errors import XpucError

Operand: TypeAlias = Annotated[Any, "as it is"]
"""An input that may be `Known`, `Narrow` or a sequence."""

_Function = TypeVar("_Function", bound=Callable[..., Any])

MICROSOFT = "com.microsoft"
ALL = 2**31

RULES: dict[str, "Rule"] = {}
ON_SIZES: dict[str, Callable[..., Value]] = {}
"""What an operator gives for `Known` operands with symbolic elements, or `NotImplemented`."""


@dataclass(frozen=True)
class Rule:
    name: str
    function: Callable[..., Any]
    moves: int = 0
    """How many of its first operands it only copies elements of."""
    folds: bool = True
    """Whether constant operands give a constant."""
    minds_types: bool = False
    """Whether it marks narrow results itself."""

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    @cached_property
    def _inputs(self) -> list[inspect.Parameter]:
        return [each for each in self._parameters.values() if each.kind != each.KEYWORD_ONLY]

    def has_parameter(self, name: str) -> bool:
        return name in self._parameters

    def takes(self, inputs: Sequence[str]) -> bool:
        is_variadic = any(each.kind == each.VAR_POSITIONAL for each in self._inputs)
        return is_variadic or not any(inputs[len(self._inputs) :])

    def __call__(self, operands: Sequence[Value], attributes: Mapping[str, Any], **facts: int) -> Any:
        """A list of results. `facts` about the node go to the rules that name them."""
        options = {**attributes, **{key: each for key, each in facts.items() if key in self._parameters}}
        given: list[Value] = [_wide(each) for each in operands if each is not None]
        if self.folds and given and all(isinstance(each, Known) for each in given):
            is_constant = all(each.is_constant for each in given)
            results = (self._fold if is_constant else self._on_sizes)(operands, options)
            if results is not NotImplemented:
                return results
        return self._call(operands, options, tensor)

    def _call(self, operands: Sequence[Value], options: Mapping[str, Any], convert: Any) -> Any:
        listed = list(operands)
        while listed and listed[-1] is None:
            listed.pop()
        for place, each in enumerate(listed):
            if each is not None and self._inputs[min(place, len(self._inputs) - 1)].annotation is not Operand:
                listed[place] = convert(each)
        result = self.function(*listed, **options)
        return result if result is NotImplemented else list(result) if isinstance(result, tuple) else [result]

    def _fold(self, operands: Sequence[Value], options: Mapping[str, Any]) -> Any:
        with untraced():
            results = self._call(operands, options, lambda each: _wide(each).real())
            if results is NotImplemented or any(each.numel() > MOST_KNOWN for each in _tensors(results)):
                return NotImplemented
            return _as_known(results)

    def _on_sizes(self, operands: Sequence[Value], options: Mapping[str, Any]) -> Any:
        if self.name in ON_SIZES:
            result = ON_SIZES[self.name](*operands, **options)
            return result if result is NotImplemented else [result]
        moved, others = operands[: self.moves], operands[self.moves :]
        if not moved or not all(each is None or each.is_constant for each in others):
            return NotImplemented
        # The rule moves the elements' numbers, and so shows where each goes.
        pool: list[Any] = []
        numbered = []
        for each in moved:
            numbered.append(Known.of(range(len(pool), len(pool) + math.prod(each.shape)), each.shape))
            pool += each.elements
        if (results := self._fold([*numbered, *others], options)) is NotImplemented:
            return results
        return [Known.of((pool[n] for n in each.elements), each.shape, moved[0].dtype) for each in results]


def _wide(value: Value) -> Value:
    return value.wide if isinstance(value, Narrow) else value


def _tensors(value: Value) -> Iterator[Tensor]:
    if isinstance(value, list):
        yield from (each for item in value for each in _tensors(item))
    elif isinstance(wide := _wide(value), Tensor):
        yield wide


def _as_known(value: Value) -> Value:
    if isinstance(value, list):
        return list(map(_as_known, value))
    if isinstance(value, Narrow):
        return Narrow(_as_known(value.wide), value.type)
    return Known.holding(value) if isinstance(value, Tensor) else value


def rule(
    *names: str, moves: int = 0, folds: bool = True, minds_types: bool = False
) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        RULES.update({name: Rule(name, function, moves, folds, minds_types) for name in names})
        return function

    return register


def unsupported(what: str) -> XpucError:
    return XpucError(f"{what} cannot be compiled", "export the model without it")


def choose(table: Mapping[Any, Any], key: Any, attribute: str) -> Any:
    if key not in table:
        raise unsupported(f"the {attribute} {key!r}")
    return table[key]


def computable(x: Tensor) -> Tensor:
    """PyTorch has next to no operators for wide unsigned types. uint64 keeps its bits, and not its order."""
    return x.long() if x.dtype in (torch.uint16, torch.uint32, torch.uint64) else x


def ordered(x: Tensor) -> Tensor:
    """`computable`, in the same order."""
    return x.long() ^ -(2**63) if x.dtype == torch.uint64 else computable(x)


def from_ordered(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x ^ -(2**63) if dtype == torch.uint64 else x).to(dtype)
