"""What treats both parts alike: views, copies, sums and factories. Also the ways in and out."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend.complex_numbers.rules import complex_rule, is_complex, joined, part_of, parts
from xpuc.compiler.frontend.decompositions.rules import Unsupported, aten, pure_overloads, rule

_PART_BY_PART = """
    alias clone detach lift_fresh_copy _unsafe_view view expand permute t transpose squeeze unsqueeze
    select slice split split_with_sizes unbind unfold diagonal repeat roll flip tril triu cat stack
    constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d
    index _unsafe_index index_select gather take embedding where masked_fill masked_scatter fill
    select_scatter slice_scatter diagonal_scatter index_put _unsafe_index_put index_copy index_fill
    put index_add scatter_add unfold_backward neg sum mean cumsum trace
    empty empty_like empty_strided new_empty zeros zeros_like new_zeros full full_like new_full scalar_tensor
    linspace rand rand_like uniform
"""
_REAL_FACTORIES = "ones ones_like new_ones eye"
_VALUES = "self tensors src source values value other weight fill_value s grad_in"
"""The parameters that take complex numbers, and not indices, masks or sizes."""


def _partwise_overloads(names: str) -> list[Any]:
    """The overloads that write to no argument, except `view.dtype`, which mixes the parts."""
    packets = [getattr(aten, name) for name in names.split()]
    return [each for packet in packets for each in pure_overloads(packet) if each is not aten.view.dtype]


def _on_part(operator: Any, which: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def convert(name: str, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return value.to_real()
        if name in _VALUES.split() or (name in ("start", "end") and operator.overloadpacket is aten.linspace):
            return pytree.tree_map(lambda each: part_of(each, which), value)
        return value

    names = [parameter.name for parameter in operator._schema.arguments]
    return operator(*map(convert, names, args), **{name: convert(name, kwargs[name]) for name in kwargs})


def _part_by_part(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    real = _on_part(operator, 0, args, kwargs)
    if not is_complex(kwargs.get("dtype") or torch.complex64):
        return real
    return pytree.tree_map(joined, real, _on_part(operator, 1, args, kwargs))


def _real_factory(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    real = _on_part(operator, 0, args, kwargs)
    return real.to(kwargs.get("dtype") or args[0].dtype)


def _gaussian(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The parts share a variance of 1."""
    drawn = _part_by_part(operator, *args, **kwargs)
    return drawn * math.sqrt(0.5) if drawn.is_complex() else drawn


for _function, _operators in (
    (_part_by_part, [*_partwise_overloads(_PART_BY_PART), aten.scatter.src, aten.scatter.value]),
    (_real_factory, _partwise_overloads(_REAL_FACTORIES)),
    (_gaussian, _partwise_overloads("randn randn_like")),
):
    for _operator in _operators:
        complex_rule(_operator)(functools.partial(_function, _operator))


@complex_rule(aten.normal_functional.default)
def normal(z: Tensor, mean: float = 0.0, std: float = 1.0, **options: Any) -> Tensor:
    real, imag = (aten.normal_functional(each, mean, std * math.sqrt(0.5), **options) for each in parts(z))
    return joined(real, imag)


@complex_rule(aten._to_copy.default, torch.ops.prims.convert_element_type.default)
def convert(x: Tensor, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    dtype = dtype or x.dtype
    if dtype == torch.bool:
        return x != 0
    real, imag = (aten._to_copy(part_of(x, which), dtype=dtype.to_real(), **options) for which in (0, 1))
    return joined(real, imag) if dtype.is_complex else real


@complex_rule(aten.copy.default)
def copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not target.is_complex():
        return aten.copy(target, source.to(target.dtype))
    return joined(*map(aten.copy, parts(target), parts(source, target.dtype)))


@rule(aten.complex.default)
def from_parts(real: Tensor, imag: Tensor) -> Tensor:
    return joined(*(each.clone() for each in torch.broadcast_tensors(real, imag)))


@rule(aten.view_as_complex.default)
def from_pairs(pairs: Tensor) -> Tensor:
    return from_parts(pairs.select(-1, 0), pairs.select(-1, 1))


@complex_rule(aten.view_as_real.default)
def as_pairs(z: Tensor) -> Any:
    """It stays in the graph, where it ends up with nothing to do."""
    return NotImplemented


@complex_rule(aten.view.dtype)
def reinterpret(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype.to_real() != dtype.to_real():
        raise Unsupported("a complex tensor can be viewed only in the dtype of its parts")
    pairs = torch.view_as_real(x) if x.is_complex() else x.unflatten(-1, (-1, 2))
    return from_pairs(pairs) if dtype.is_complex else pairs.flatten(-2)


@complex_rule(aten._conj.default, aten._conj_physical.default, aten.conj_physical.default)
def conjugate(z: Tensor) -> Tensor:
    real, imag = parts(z)
    return joined(real, -imag)


@rule(aten._neg_view.default)
@complex_rule(aten._neg_view.default)
def negated(x: Tensor) -> Tensor:
    return -x
