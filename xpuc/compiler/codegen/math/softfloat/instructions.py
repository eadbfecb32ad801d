"""Stands in for the SPIR-V instructions on f64 values, where an i64 holds each one's bits."""

from collections.abc import Callable, Sequence
from functools import partial

from xpuc.compiler.codegen.math.softfloat import binary64
from xpuc.compiler.codegen.math.softfloat.transcendentals import FUNCTIONS
from xpuc.compiler.codegen.spirv.builder import KernelBuilder, Value, Variable, vector
from xpuc.compiler.codegen.spirv.types import Type

_MOVES = {"Select", "CompositeConstruct", "CompositeExtract", "VectorShuffle"}


def _multiply_add(a: Value, b: Value, c: Value) -> Value:
    """Rounded twice, which Vulkan allows its own `Fma` too."""
    return binary64.add(binary64.multiply(a, b), c)


def _reciprocal_sqrt(a: Value) -> Value:
    return binary64.divide(a.like(binary64.ONE), binary64.sqrt(a))


def _compare(instruction: str, ordered: bool, a: Value, b: Value) -> Value:
    holds = binary64.rank(a).apply(instruction, binary64.rank(b), element="i1")
    unordered = binary64.is_nan(a) | binary64.is_nan(b)
    return holds & ~unordered if ordered else holds | unordered


_RELATIONS = {
    **{name: f"I{name}" for name in ("Equal", "NotEqual")},
    **{name: f"U{name}" for name in ("LessThan", "LessThanEqual", "GreaterThan", "GreaterThanEqual")},
}

_INLINE: dict[str, Callable[..., Value]] = {
    "FNegate": binary64.negate,
    "IsNan": binary64.is_nan,
    "CL.copysign": binary64.copy_sign,
    **dict.fromkeys(("CL.fabs", "GL.FAbs"), binary64.size_of),
    **{f"FOrd{name}": partial(_compare, integer, True) for name, integer in _RELATIONS.items()},
    **{f"FUnord{name}": partial(_compare, integer, False) for name, integer in _RELATIONS.items()},
}
"""These take a few instructions, on whole vectors."""

_EXTENDED: dict[tuple[str, str], Callable[..., Value]] = {
    ("CL.fma", "GL.Fma"): _multiply_add,
    ("CL.sqrt", "GL.Sqrt"): binary64.sqrt,
    ("CL.rsqrt", "GL.InverseSqrt"): _reciprocal_sqrt,
    ("CL.floor", "GL.Floor"): binary64.floor,
    ("CL.ceil", "GL.Ceil"): binary64.ceil,
    ("CL.trunc", "GL.Trunc"): binary64.truncate,
    ("CL.rint", "GL.RoundEven"): binary64.round_to_even,
}

_CALLED: dict[str, Callable[..., Value]] = {
    "FAdd": binary64.add,
    "FSub": binary64.subtract,
    "FMul": binary64.multiply,
    "FDiv": binary64.divide,
    **{name: routine for names, routine in _EXTENDED.items() for name in names},
}


def replaces(k: KernelBuilder, name: str, result: Type, operands: Sequence[Value]) -> bool:
    return name not in _MOVES and any(map(k.types.emulates, (result, *(each.type for each in operands))))


def instruction(name: str, result: Type, operands: Sequence[Value]) -> Value:
    first = operands[0]
    if name == "Bitcast":
        return Value(first.k, first.handle, result)
    bits = [each.bitcast(f"i{each.type.bits}") for each in operands]
    if name in _INLINE:
        return _INLINE[name](*bits).bitcast(result.element)
    scalar = _CALLED.get(name) or _conversion(name, result)
    parts = [scalar(*(each.lane(lane) for each in bits)) for lane in range(result.lanes)]
    return vector(parts).bitcast(result.element)


def function(name: str, operands: Sequence[Value]) -> Value:
    """A transcendental function of f64 values, emulated or not."""
    scalar = partial(operands[0].k.call, f"xpuc_f64_{name}", FUNCTIONS[name])
    return _loop_over_lanes(scalar, [each.bitcast("i64") for each in operands]).bitcast("f64")


def _conversion(name: str, result: Type) -> Callable[[Value], Value]:
    def convert(x: Value) -> Value:
        match name:
            case "FConvert":
                return binary64.from_f32(x) if result.element == "f64" else binary64.to_f32(x)
            case "ConvertSToF":
                return binary64.from_signed(x.to("i64"))
            case "ConvertUToF":
                return binary64.from_unsigned(x.to("i64", unsigned=True))
        bits = {"ConvertFToS": result.bits - 1, "ConvertFToU": result.bits}[name]
        return binary64.to_integer(x, x.k.index(bits)).to(result.element)

    return convert


def _loop_over_lanes(scalar: Callable[..., Value], operands: Sequence[Value]) -> Value:
    """A shader's calls are all inlined, so one in a loop builds much faster than one for each lane.

    Short routines do without it, because an older lavapipe limits the iterations of a work-item's loops.
    """
    k, type = operands[0].k, operands[0].type
    if type.lanes == 1:
        return scalar(*operands)
    parts = Variable(k.constant(0, type))
    with k.loop(type.lanes) as step:
        lane = k.index(step)
        picked = [k.value("VectorExtractDynamic", type.with_lanes(1), each, lane) for each in operands]
        parts.set(k.index(k.lane(type.lanes)).equals(lane).select(scalar(*picked), parts.get()))
    return parts.get()
