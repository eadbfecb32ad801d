"""What `--input` takes."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import xpuc
from xpuc.compiler.loading.examples import source_for
from xpuc.compiler.loading.shape_syntax import parse_inputs


@pytest.mark.parametrize(
    ("plain", "spellings"),
    [
        ("1x3x8", ["1x3x8", "1,3,8", "[1, 3, 8]", "(1,3,8,)", "1X3X8", "1 x 3 x 8", "1 3 8", " 1*3*8 "]),
        ("1x3x8", ["torch.Size([1, 3, 8])", "1\N{MULTIPLICATION SIGN}3\N{MULTIPLICATION SIGN}8"]),
        ("2x3:float32", ["2x3:float32", "2X3:F32", "2x3:float", "[2, 3]: fp32", "float32[2, 3]", "2x3xf32"]),
        ("ids=8:int64", ["ids=8:long", "ids = 8:torch.int64", "ids=[8]:I64", "ids=8:np.int64"]),
        ("8:bfloat16", ["8:bf16", "8:BFloat16"]),
        ("8:uint8", ["8:u8", "8:byte"]),
        ("[]:bool", ["[]:bool", "():bool", "bool[]"]),
        ("?,3", ["?x3", "-1,3", "[None, 3]", "-1x3", "..,3"]),
        ("max:1..32,3", ["max:1..32,3", "max:1..32x3", "[max: 1..32, 3]"]),
        ("N,C,8", ["NxCx8", "N, C, 8"]),
        ("ids=b:..4,t:2..:int64", ["ids=b:..4,t:2..:int64"]),
        ("0..100,6", ["0..100x6"]),
        ("4x1", ["n:4..4,..1"]),
    ],
)
def test_spellings(plain, spellings):
    assert [str(*parse_inputs([text])) for text in [plain, *spellings]] == [plain] * (len(spellings) + 1)


class Masked(nn.Module):
    def forward(self, x, mask, gain=None):
        return x * mask


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (["1x3:flaot"], "'flaot' is not one of the dtypes"),
        (["1,,3"], "'' is not a size"),
        (["1.5x3"], "'1.5' is not a size"),
        (["-2x3"], "'-2' is not a size"),
        (["x="], "has no shape"),
        (["n:9..2"], "is empty"),
        (["n:0..1"], "must reach 2"),
        (["n:1..2", "n:1..3"], "one name has two ranges"),
        (["x=1", "x=2"], "'x' is given twice"),
        (["none.npy"], "none.npy does not exist"),
        (["y=3"], "no input 'y'\nhint: Masked takes x, mask, gain"),
        (["?x3"], r"also needs mask\n.* --input 'mask=\?,3'"),
        (["1", "1", "1", "1"], "too many"),
        (["99999999999x99999999999", "1"], "too large"),
        ([torch.ones(3)], "give example tensors in args"),
    ],
)
def test_mistakes(inputs, message):
    with pytest.raises(xpuc.XpucError, match=message):
        source_for(Masked(), parse_inputs(inputs))


def test_files_give_values_and_names():
    values = np.arange(6).reshape(2, 3)
    np.save("my ü=1.npy", np.asfortranarray(values.astype(">i4")))
    np.savez("named.npz", x=values.astype("f2"))
    source = source_for(Masked(), parse_inputs(["my ü=1.npy", "named.npz"]))
    assert {name: example.dtype for name, example in source.kwargs.items()} == {
        "mask": torch.int32,
        "x": torch.float16,
    }
    assert source.kwargs["mask"].tolist() == values.tolist()


class Pair(nn.Module):
    def forward(self, x, y):
        return x.sum(1), y.sum(0)


def test_dimensions_of_one_name_agree_and_keep_to_their_range():
    artifact = xpuc.compile(Pair(), inputs=["x=batch:1..4,d0", "y=batch,d1:2.."], targets=["cpu"])
    with xpuc.load_compiled(artifact, "cpu") as run:
        for batch, width in (1, 1), (4, 300):
            x, y = torch.randn(batch, width), torch.randn(batch, width + 1)
            torch.testing.assert_close(run(x, y), Pair()(x, y))
        with pytest.raises(xpuc.XpucError, match=r"sets batch = 5, but .* 1 <= batch <= 4"):
            run(torch.ones(5, 2), torch.ones(5, 2))
        with pytest.raises(xpuc.XpucError, match=r"input 'y' .* axis 0 of 'x' sets batch = 2"):
            run(torch.ones(2, 2), torch.ones(3, 2))


def test_inputs_name_and_narrow_the_dimensions_of_an_exported_file():
    program = torch.export.export(nn.ReLU(), (torch.ones(4, 3),), dynamic_shapes=({0: Dim("n", max=9)},))
    torch.export.save(program, "model.pt2")
    signature = xpuc.compile("model.pt2", inputs=["batch:3..,3"], targets=["cpu"]).manifest.signatures["main"]
    assert list(map(str, signature.symbols)) == ["3 <= batch <= 9"]
    with pytest.raises(xpuc.XpucError, match=r"wider than the model allows.*\nhint: give batch:1\.\.9"):
        xpuc.compile("model.pt2", inputs=["batch:1..10,3"])
    with pytest.raises(xpuc.XpucError, match=r"exported for --input 'input=\?,3:float32'"):
        xpuc.compile("model.pt2", inputs=["4x4"])
