"""What a model takes and gives, in the manifest's terms."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.types import py_sym_types
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend.capture.weights import dtype_name
from xpuc.compiler.frontend.sizes.checks import describe_checks
from xpuc.compiler.frontend.sizes.symbols import InexpressibleSize, Symbols, expression_of
from xpuc.compiler.frontend.tracing.input_layouts import describe_layouts
from xpuc.compiler.frontend.tracing.trace import Trace, parameter_specs, user_inputs
from xpuc.format.manifest import Signature, Symbol, TensorSpec, Tree
from xpuc.support.errors import XpucError


def describe_signature(program: ExportedProgram, traced: Trace, symbols: Symbols, model: object) -> Signature:
    inputs, outputs = _Tensors(symbols), _Tensors(symbols)
    leaves = iter(user_inputs(program).values())
    # The inputs of an ONNX file may have names that no parameter can.
    public = getattr(model, "public_names", {})
    specs = parameter_specs(program).items()
    arguments = {name: inputs.tree(spec, leaves, public.get(name, name)) for name, spec in specs}
    if isinstance(model, torch.nn.Module):
        arguments = _in_declared_order(arguments, model, program.call_spec.in_spec.child(0).num_children)
    result = outputs.tree(program.call_spec.out_spec, iter(traced.results), "")

    mutations = []
    for index in traced.mutated_inputs:
        mutations.append((index, len(outputs.specs)))
        written = inputs.specs[index]
        outputs.add(f"{written.name}.updated", written.dtype, written.shape)
    return Signature(
        tuple(inputs.specs),
        tuple(outputs.specs),
        Tree("dict", children=tuple(arguments.values()), keys=tuple(public.get(n, n) for n in arguments)),
        result,
        tuple(mutations),
        symbols.bounds(),
        describe_checks(program, traced.conditions, symbols),
        describe_layouts(program, symbols),
        _data_symbols(traced, symbols),
    )


def _data_symbols(traced: Trace, symbols: Symbols) -> tuple[Symbol, ...]:
    sizes = (n for leaf in traced.results for n in (leaf.shape if isinstance(leaf, torch.Tensor) else [leaf]))
    named = {
        symbols.name(each) for n in sizes if isinstance(n, py_sym_types) for each in n.node.expr.free_symbols
    }
    return tuple(
        Symbol(name, each.lower, each.upper) for name, each in symbols.from_data.items() if name in named
    )


def _in_declared_order(
    arguments: dict[str, Tree], module: torch.nn.Module, positional: int
) -> dict[str, Tree]:
    """Export lists keyword arguments as the example did, and a positional call follows `forward`."""
    names = list(arguments)
    declared = [*inspect.signature(module.forward).parameters, *names]
    names[positional:] = sorted(names[positional:], key=declared.index)
    return {name: arguments[name] for name in names}


class _Tensors:
    """Collects the tensors of nested values, each named by its path."""

    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols
        self.specs: list[TensorSpec] = []

    def add(self, name: str, dtype: str, shape: Any) -> None:
        while any(spec.name == name for spec in self.specs):
            name += "_"
        self.specs.append(TensorSpec(name, dtype, shape))

    def tree(self, spec: pytree.TreeSpec, leaves: Iterator[Any], path: str) -> Tree:
        if spec.is_leaf():
            return self._leaf(next(leaves), path or "output")
        keys = keys_in(spec.context, spec.num_children)
        if keys is None and isinstance(spec.type, type) and issubclass(spec.type, dict):
            raise XpucError(
                f"{path or 'the result'} is a dict with unusual keys",
                "compile a module that calls the model, and has strings or integers as keys",
            )
        children = []
        for key, child in zip(keys or range(spec.num_children), spec.children(), strict=True):
            name = f"{path}.{key}" if path else key if isinstance(key, str) else f"output{key}"
            children.append(self.tree(child, leaves, name))
        if keys is not None:
            return Tree("dict", children=tuple(children), keys=tuple(keys))
        return Tree("list" if spec.type is list else "tuple", children=tuple(children))

    def _leaf(self, value: Any, name: str) -> Tree:
        if value is None or isinstance(value, bool | int | float | str):
            return Tree("constant", value=value)
        try:
            if isinstance(value, torch.SymInt):
                return Tree("size", size=self.symbols.size(expression_of(value)))
            if isinstance(value, torch.SymFloat):
                return Tree("real", size=self.symbols.real(expression_of(value)))
            if isinstance(value, torch.SymBool):
                return Tree("truth", size=self.symbols.truth(expression_of(value)))
            if isinstance(value, torch.Tensor):
                self.add(name, dtype_name(value.dtype), self.symbols.shape(value))
                return Tree("tensor", index=len(self.specs) - 1)
        except InexpressibleSize as error:
            raise XpucError(
                f"the size of {name}, {error}, is not arithmetic on the sizes of the inputs",
                "make the dimension static",
            ) from None
        raise XpucError(
            f"{name} is a {type(value).__name__}",
            "compile a module that calls the model, and takes and returns only tensors and constants",
        )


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
