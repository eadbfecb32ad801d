"""Operators that address storage see the layout that eager has."""

import pytest
import torch
from torch.export import Dim

from tests.helpers.eager import assert_matches_eager, compile_checked, load
from xpuc import XpucError

X = torch.arange(24.0).reshape(4, 6)


def test_reads_and_writes_follow_eagers_layout():
    def model(x):
        columns = torch.empty_strided((4, 6), (1, 4)).copy_(x)
        return (
            columns.as_strided((3, 2), (2, 5), 1),
            (x.T * 2).as_strided((5,), (3,)),
            x[1:, 2:5].as_strided((2, 2, 2), (6, 6, 1)),
            columns.as_strided_scatter(-x[:2, :2], (2, 2), (1, 7), 3),
            x.T.clone().fill_diagonal_(-1, wrap=True),
        )

    assert_matches_eager(model, X, targets=["cpu"])


def test_overlapping_windows_of_a_dynamic_length():
    assert_matches_eager(
        lambda x: x.as_strided((x.shape[0] - 1, 2, 6), (6, 6, 1)),
        X,
        dynamic_shapes=({0: Dim.DYNAMIC},),
        further_inputs=[(torch.randn(9, 6),)],
        targets=["cpu"],
    )


def test_an_input_whose_strides_matter_must_have_the_examples():
    def model(x, y, z):
        return (
            (x * 2).as_strided((2, 2), (1, 1)),
            y.as_strided((2,), (1,), 3) + 1,
            (z @ z.T).as_strided((2,), (1,)),
        )

    rows = {0: Dim("rows", min=2, max=9)}
    artifact = compile_checked(
        model, X, X.clone(), X.clone(), dynamic_shapes=(rows, None, None), targets=["cpu"]
    )
    columns, later = X.T.contiguous().T, torch.cat([X, X])[4:]
    with load(artifact, "cpu") as run:
        for inputs in (X[1:], X, columns), (later, X, later):
            torch.testing.assert_close(run(*inputs), model(*inputs))
        for x in columns, columns.numpy():
            with pytest.raises(XpucError, match=r"has the strides \[1, 4\], and the example had \[6, 1\]"):
                run(x, X, X)
        with pytest.raises(XpucError, match="starts at element 24"):
            run(X, later, X)


def test_strides_matter_to_a_write_through_reshape_only_if_it_is_seen():
    def model(x, y):
        seen, unseen = x * 2, y * 2
        seen.flatten().add_(1)
        return seen, unseen.flatten().add_(1)

    columns = X.T.contiguous().T
    artifact = assert_matches_eager(model, X, X.clone(), further_inputs=[(X, columns)], targets=["cpu"])
    with load(artifact, "cpu") as run, pytest.raises(XpucError, match="has the strides"):
        run(columns, X)


def test_an_example_that_is_not_contiguous_is_followed():
    assert_matches_eager(lambda x: x.as_strided((2, 2), (1, 1)) * 1, X.T, targets=["cpu"])


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda x: x[1:].as_strided((2,), (1,), 0), "outside its tensor"),
        (lambda x: x[:, :3].as_strided((4,), (1,)), "outside its tensor"),
        (lambda x: x.as_strided((2,), (1,)).zero_(), "written later"),
    ],
)
def test_what_a_copy_cannot_stand_for_is_refused(model, reason):
    with pytest.raises(XpucError, match=rf"aten\.as_strided .*{reason}"):
        compile_checked(model, X)
