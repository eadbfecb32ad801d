"""What a call takes and gives."""

import collections

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from tests.runtime.models import affine, doubler, dynamic_echo, echo, mapping, sequence, tensor, vector
from xpuc import XpucError, load_compiled
from xpuc.format.dtypes import DTYPES
from xpuc.format.manifest import Check, Symbol, TensorSpec, Tree

pytestmark = pytest.mark.usefixtures("machine")

X = np.arange(4, dtype="f4")


class OnlyDLPack:
    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


def test_arguments_go_by_position_or_by_name():
    run = load_compiled(echo(vector("a"), vector("self")))
    for result in (run(X, -X), run(X, self=-X), run(self=-X, a=X)):
        assert type(result) is tuple
        assert_array_equal(result, (X, -X))


def test_a_later_call_leaves_an_earlier_result_alone():
    run = load_compiled(affine())
    first = run(X)
    run(-X)
    assert_array_equal(first, 2 * X + 10)
    assert first.flags.writeable


@pytest.mark.parametrize(
    "x",
    [
        np.arange(6, dtype="f4").reshape(3, 2).T,
        np.arange(24, dtype="f4").reshape(4, 6)[::-2, ::2],
        np.arange(6, dtype=">f4").reshape(2, 3),
        np.broadcast_to(np.float32(3), (2, 3)),
        np.frombuffer(bytes(range(25)), "f4", offset=1).reshape(2, 3),
    ],
)
def test_any_strides_and_byte_order(x):
    assert_array_equal(load_compiled(echo(TensorSpec("x", "float32", (2, 3))))(x), x)


def test_a_strided_vector():
    assert_array_equal(load_compiled(dynamic_echo())(X[::2]), [0, 2])


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 2)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_torch_in_gives_torch_out(dtype, shape):
    x = (torch.rand(shape[::-1]) * 9).to(getattr(torch, dtype)).permute(tuple(reversed(range(len(shape)))))
    x.requires_grad_(x.is_floating_point())
    y = load_compiled(echo(TensorSpec("x", dtype, shape)))(x)
    assert (type(y), y.dtype, y.shape, y.tolist()) == (torch.Tensor, x.dtype, x.shape, x.tolist())


def test_a_numpy_scalar_is_a_tensor_with_no_axes():
    y = load_compiled(echo(TensorSpec("x", "int64", ())))(np.int64(2**60 + 1))
    assert (type(y), y.shape, int(y)) == (np.ndarray, (), 2**60 + 1)


@pytest.mark.parametrize(("dtype", "expected"), [("float32", np.float32), ("bfloat16", DTYPES["bfloat16"])])
def test_dlpack_in_gives_numpy_out(dtype, expected):
    y = load_compiled(dynamic_echo(dtype))(OnlyDLPack(torch.arange(8, dtype=getattr(torch, dtype))[::2]))
    assert y.dtype == expected
    assert y.tolist() == [0, 2, 4, 6]


def nested():
    arguments = mapping(
        pair=sequence("tuple", tensor(0), mapping(inner=tensor(1))),
        scale=Tree("constant", value=2.5),
        mask=Tree("constant"),
    )
    size = Tree("size", size=("+", "n", 1))
    result = mapping(
        items=sequence("list", tensor(1), size), first=sequence("tuple", tensor(0)), loss=Tree("constant")
    )
    return echo(
        vector("a", "n"), vector("b"), arguments=arguments, result=result, symbols=(Symbol("n", 1, 8),)
    )


def test_nested_arguments_and_results():
    run = load_compiled(nested())
    inner = collections.namedtuple("Inner", "inner")(X)
    expected = {"items": [X, 3], "first": (X[:2],), "loss": None}
    for result in (run((X[:2], {"inner": X})), run([X[:2], inner], np.float32(2.5), mask=None)):
        assert repr(result) == repr(expected)


def test_the_signature_prints_like_a_function():
    assert str(load_compiled(nested()).signature) == (
        "(pair: (float32[n], {'inner': float32[4]}), scale=2.5, mask=None)"
        " -> {'items': [float32[4], n + 1], 'first': (float32[n],), 'loss': None} where 1 <= n <= 8"
    )


PAIR = (X, {"inner": X})


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "missing 1 argument: pair"),
        ((PAIR, 2.5, None, 1), {}, "takes 3 arguments, but got 4"),
        ((PAIR,), {"pair": PAIR}, "both by position and by name"),
        ((PAIR,), {"scael": 2.5}, "no argument scael"),
        ((PAIR, 3.0), {}, "scale is 3.0, but it was fixed at 2.5"),
        ((PAIR,), {"mask": X}, "mask is ndarray, but it was fixed at None"),
        ((X,), {}, "pair is ndarray, but the model takes a tuple"),
        (((X,),), {}, "pair has 1 item, but the model takes 2"),
        (((X, X),), {}, r"pair\[1\] is ndarray, but the model takes a dict"),
        (((X, {}),), {}, r"missing 1 argument: pair\[1\]\['inner'\]"),
        ((([1.0], PAIR[1]),), {}, "'a' is list, but the model takes a tensor"),
        (((X.astype("f8"), PAIR[1]),), {}, "'a' has dtype float64, but the model takes float32"),
        (((X.reshape(2, 2), PAIR[1]),), {}, r"'a' has shape \[2, 2\], but the model takes \[n\]"),
        (((X, {"inner": X[:3]}),), {}, r"'b' has shape \[3\], but the model takes \[4\]"),
        (((X[:0], PAIR[1]),), {}, "axis 0 of 'a' sets n = 0, but the model was compiled for 1 <= n <= 8"),
        (((np.tile(X, 3), PAIR[1]),), {}, "sets n = 12"),
        (((torch.ones(4, device="meta"), PAIR[1]),), {}, "cannot read 'a'"),
        (((torch.ones(4).to_sparse(), PAIR[1]),), {}, "cannot read 'a'"),
    ],
)
def test_a_bad_call_is_refused_before_anything_is_launched(machine, args, kwargs, message):
    run = load_compiled(nested())
    with pytest.raises(XpucError, match=message):
        run(*args, **kwargs)
    assert machine.device.submissions == 0


def related():
    """Its first input can only be checked once the others have set the symbols."""
    specs = (
        vector("product", ("*", "s", "t")),
        vector("sum", ("+", "s", "t")),
        vector("odd", ("+", ("*", 2, "s"), 1)),
    )
    return echo(
        *specs,
        result=sequence("tuple", Tree("size", size="s"), Tree("size", size="t")),
        symbols=(Symbol("s", 1, None), Symbol("t", 1, 9)),
        checks=(Check("s", "<=", "t", "the slice must fit"),),
    )


def zeros(*lengths):
    return [np.zeros(length, "f4") for length in lengths]


def test_symbols_are_solved_from_linear_extents():
    assert load_compiled(related())(*zeros(15, 8, 7)) == (3, 5)


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ((15, 8, 6), r"'odd' has shape \[6\], .* for a whole number s"),
        ((15, 9, 7), r"'sum' has shape \[9\], .* axis 0 of 'odd' sets s = 3"),
        ((15, 8, 11), "needs s <= t, but s = 5, t = 3: the slice must fit"),
    ],
)
def test_shapes_that_disagree_are_refused_by_name(lengths, message):
    with pytest.raises(XpucError, match=message):
        load_compiled(related())(*zeros(*lengths))


def test_a_mutated_input_is_written_back():
    run = load_compiled(doubler())
    array = np.arange(8, dtype=">f4")
    assert run(array[::2], array[1::2]) is None
    assert_array_equal(array, [0, 1, 4, 3, 8, 5, 12, 7])

    with torch.inference_mode():
        inference = torch.ones(4)
    for x in (torch.ones(4, requires_grad=True), torch.ones(4, 2)[:, 0], inference):
        run(x, X)
        assert x.tolist() == [2] * 4


@pytest.mark.parametrize("x", [np.frombuffer(bytes(16), "f4"), torch.ones(1).expand(4)])
def test_a_mutated_input_must_be_writable(machine, x):
    with pytest.raises(XpucError, match="writes to its input 'x', which is read-only"):
        load_compiled(doubler())(x, X)
    assert machine.device.submissions == 0


def test_a_mutated_input_must_not_be_another_input_too():
    x = X.copy()
    with pytest.raises(XpucError, match="shares memory with 'other'"):
        load_compiled(doubler())(x, x[::-1])
