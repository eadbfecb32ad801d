import operator

import ml_dtypes
import numpy as np
import pytest
from torch_mlir import ir

from tests.helpers.kernels import assert_cases, scalar_op
from tests.helpers.op_cases import COUNT, DTYPES, Case
from tests.helpers.samples import float_pairs, integer_pairs, repeated, scalar, uniform
from xpuc.compiler.codegen.math import arithmetic

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

CONFIGURATIONS = [("cpu", 16), ("intel-gpu", 4), ("vulkan", 4), ("vulkan", 1)]
INTEGERS = ("i1", "i8", "i16", "i32", "i64")
ORDERS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def width(array):
    return 1 if array.dtype == bool else 8 * array.itemsize


def signed(array):
    return [-int(each) for each in array] if array.dtype == bool else array.tolist()


def unsigned(array):
    return [each % 2 ** width(array) for each in signed(array)]


def wrap(numbers, element):
    words = np.array([each % 2**64 for each in numbers], np.uint64)
    return (words & 1 if element == "i1" else words).astype(DTYPES[element])


def quotient(a, b):
    return abs(a) // abs(b or 1) * (-1 if (a < 0) != (b < 0) else 1)


def integer_power(a, b):
    return pow(a, abs(b), 2**64) if b >= 0 or abs(a) == 1 else 0


def integer_cases(element):
    a, b = integer_pairs(element)
    bits = width(a)
    on_signed = {
        "arith.addi": operator.add,
        "arith.subi": operator.sub,
        "arith.muli": operator.mul,
        "arith.andi": operator.and_,
        "arith.ori": operator.or_,
        "arith.xori": operator.xor,
        "arith.maxsi": max,
        "arith.minsi": min,
        "arith.divsi": quotient,
        "arith.remsi": lambda x, y: x - quotient(x, y) * y,
        "arith.floordivsi": lambda x, y: x // (y or 1),
        "arith.ceildivsi": lambda x, y: -(-x // (y or 1)),
        "arith.shrsi": lambda x, y: x >> min(y % 2**bits, bits),
        "math.ipowi": integer_power,
    }
    on_unsigned = {
        "arith.maxui": max,
        "arith.minui": min,
        "arith.divui": lambda x, y: x // (y or 1),
        "arith.remui": lambda x, y: x - x // (y or 1) * y,
        "arith.ceildivui": lambda x, y: -(-x // (y or 1)),
        "arith.shli": lambda x, y: x << min(y, bits),
        "arith.shrui": lambda x, y: x >> min(y, bits),
    }
    counts = {
        "math.ctpop": int.bit_count,
        "math.ctlz": lambda x: bits - x.bit_length(),
        "math.cttz": lambda x: (x & -x).bit_length() - 1 if x else bits,
    }
    for table, read, sign in ((on_signed, signed, "s"), (on_unsigned, unsigned, "u")):
        left, right = read(a), read(b)
        for name, function in table.items():
            yield Case(name, (a, b), wrap(map(function, left, right), element))
        for name, order in ORDERS.items():
            predicate = name if name in ("eq", "ne") else sign + name
            yield Case("arith.cmpi", (a, b), np.array(list(map(order, left, right))), predicate)
    for name, function in counts.items():
        yield Case(name, (a,), wrap(map(function, unsigned(a)), element))
    yield Case("math.absi", (a,), wrap(map(abs, signed(a)), element))
    yield Case("arith.select", (a < b, a, b), np.minimum(a, b))


def float_cases(element):
    a, b = float_pairs(element)
    info = np.finfo(a.dtype)
    binary = {"addf": np.add, "subf": np.subtract, "mulf": np.multiply, "remf": np.fmod}
    extrema = {"maximumf": np.maximum, "minimumf": np.minimum, "maxnumf": np.fmax, "minnumf": np.fmin}
    unary = {"absf": np.abs, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "roundeven": np.rint}
    unary |= {"isnan": np.isnan, "isinf": np.isinf, "isfinite": np.isfinite}
    yield from (Case(f"arith.{name}", (a, b), function(a, b)) for name, function in binary.items())
    for name, function in extrema.items():
        yield Case(f"arith.{name}", (a, b), function(a, b), signed_zero=False)
    yield from (Case(f"math.{name}", (a,), function(a)) for name, function in unary.items())
    yield Case("arith.negf", (a,), -a)
    yield Case("math.copysign", (a, b), np.copysign(a, b))
    yield Case("math.isnormal", (a,), np.isfinite(a) & (abs(a) >= info.smallest_normal))
    yield Case("math.round", (a,), np.where(abs(np.modf(a)[0]) == 0.5, np.trunc(a) + np.sign(a), np.rint(a)))
    yield Case("math.clampf", (a, scalar(-1, element), scalar(2, element)), np.clip(a, -1, 2))
    yield Case("math.sqrt", (a,), np.sqrt(a), tolerance=3 * info.eps)
    whole = uniform(-1000, 1000, element).round()
    yield Case("math.fma", (whole, whole, scalar(3, element)), whole * whole + 3)
    # Vulkan leaves division by more than 2**126 open.
    divisor = np.where(np.isfinite(b) & (abs(b) > info.max / 4), b / 8, b)
    yield Case("arith.divf", (a, divisor), a / divisor, tolerance=2.5 * info.eps)
    factor = repeated(range(1, 1000), element)
    yield Case("arith.divf", (whole * factor, factor), whole)
    yield from float_comparisons(a, b)


def float_comparisons(a, b):
    unordered = np.isnan(a) | np.isnan(b)
    truths = {
        "ord": ~unordered,
        "uno": unordered,
        "true": np.ones(COUNT, bool),
        "false": np.zeros(COUNT, bool),
    }
    for name, order in ORDERS.items():
        truths |= {f"o{name}": order(a, b) & ~unordered, f"u{name}": order(a, b) | unordered}
    return [Case("arith.cmpf", (a, b), truth, predicate) for predicate, truth in truths.items()]


def integer_cast_cases():
    for source in INTEGERS:
        _, x = integer_pairs(source)
        for element in INTEGERS:
            if int(element[1:]) > width(x):
                yield Case("arith.extsi", (x,), wrap(signed(x), element))
                yield Case("arith.extui", (x,), wrap(unsigned(x), element))
            elif element != source:
                yield Case("arith.trunci", (x,), wrap(signed(x), element))
        for element in ("f32", "f16", "bf16"):
            for name, numbers in (("sitofp", np.int64(signed(x))), ("uitofp", np.uint64(unsigned(x)))):
                yield Case(f"arith.{name}", (x,), numbers.astype(np.float32).astype(DTYPES[element]))


def float_cast_cases():
    x, _ = float_pairs("f32")
    for element in ("f16", "bf16"):
        dtype, (a, b) = DTYPES[element], float_pairs(element)
        patterns = np.random.default_rng(4).integers(2**15, size=COUNT, dtype=np.int16)
        patterns[:64] = np.arange(64)
        narrow = patterns.view(dtype)
        ties = narrow.astype(np.float32) / 2 + (patterns + 1).view(dtype).astype(np.float32) / 2
        ties[abs(ties) < ml_dtypes.finfo(np.float32).smallest_normal] = 0
        yield from (Case("arith.truncf", (each,), each.astype(dtype)) for each in (x, ties, -ties))
        yield from (Case("arith.extf", (each,), each.astype(np.float32)) for each in (a, narrow))
        yield Case("arith.bitcast", (patterns,), narrow)
        yield Case("arith.select", (x > 0, a, b), np.where(x > 0, a, b))
    yield Case("arith.bitcast", (x,), x.view(np.int32))
    for element in INTEGERS[1:]:
        limit = float(np.iinfo(DTYPES[element]).max) * 0.99
        for source, reach in (("f32", limit), ("f16", min(limit, 6e4))):
            values = uniform(-reach, reach, source)
            yield Case("arith.fptosi", (values,), values.astype(DTYPES[element]))
        values = uniform(0, 2 * limit)
        yield Case("arith.fptoui", (values,), wrap(map(int, values), element))
    values = uniform(-1000, 1000)
    yield Case("arith.fptoui", (values,), wrap(map(int, values), "i8"))


def f64_cases():
    yield from float_cases("f64")
    wide, narrow, integers = uniform(-1e12, 1e12, "f64"), float_pairs("f32")[0], integer_pairs("i64")[0]
    yield Case("arith.extf", (narrow,), narrow.astype(np.float64))
    yield Case("arith.truncf", (wide,), wide.astype(np.float32))
    yield Case("arith.truncf", (wide / 1e7,), (wide / 1e7).astype(np.float32).astype(np.float16))
    yield Case("arith.fptosi", (wide,), wide.astype(np.int64))
    yield Case("arith.sitofp", (integers,), integers.astype(np.float64))


def mixed_cases():
    """A scalar beside a vector, in each place."""
    x, n = uniform(-9, 9), repeated(range(-9, 9), "i32")
    two, three, yes = scalar(2, "f32"), scalar(3, "i32"), scalar(True, "i1")
    for a, b in ((x, two), (two, x)):
        yield Case("arith.maximumf", (a, b), np.maximum(a, b))
        yield Case("arith.remf", (a, b), np.fmod(a, b))
        yield Case("arith.divf", (a, b), a / b, tolerance=2e-7)
        yield Case("math.copysign", (a, b), np.copysign(a, b))
        yield Case("arith.select", (yes, a, b), a.copy())
        yield from float_comparisons(a, b)
    yield Case("arith.select", (x > 0, two, scalar(5, "f32")), np.where(x > 0, two, 5))
    for a, b in ((n, three), (three, n)):
        yield Case("arith.floordivsi", (a, b), a // np.where(b, b, 1))
        yield Case("arith.shli", (a, b), a << b)
        yield Case("math.ipowi", (a, b), wrap(map(integer_power, signed(a), signed(b)), "i32"))


@pytest.mark.parametrize(("target", "lanes"), CONFIGURATIONS)
class TestOps:
    @pytest.mark.sweep(every=2)
    @pytest.mark.parametrize("element", INTEGERS)
    def test_integers(self, target, lanes, element):
        assert_cases(target, lanes, list(integer_cases(element)))

    def test_floats(self, target, lanes):
        assert_cases(target, lanes, list(float_cases("f32")))

    def test_casts(self, target, lanes):
        assert_cases(target, lanes, [*integer_cast_cases(), *float_cast_cases()])

    def test_scalars_beside_vectors(self, target, lanes):
        assert_cases(target, lanes, list(mixed_cases()))


@pytest.mark.parametrize(("target", "lanes"), [("cpu", 8), ("vulkan-lavapipe", 4)])
def test_f64(target, lanes):
    assert_cases(target, lanes, list(f64_cases()))


@pytest.mark.parametrize(
    ("name", "operands", "result", "supported"),
    [
        ("math.exp", ["f32"], "f32", True),
        ("math.sqrt", ["f64"], "f64", True),
        ("arith.index_cast", ["index"], "i32", True),
        ("math.exp", ["f64"], "f64", True),
        ("math.fpowi", ["f64", "i64"], "f64", True),
        ("arith.extf", ["f8E5M2"], "f32", False),
        ("complex.abs", ["complex<f32>"], "f32", False),
    ],
)
def test_supports(name, operands, result, supported):
    with ir.Context(), ir.Location.unknown(), scalar_op(name, operands, result) as op:
        assert arithmetic.supports(op) == supported
