import copy

import pytest
import torch

import xpuc
from tests.helpers.eager import TARGETS, assert_same, assert_valid, load


class Codec(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = torch.nn.Linear(8, 32)
        self.register_buffer("seen", torch.zeros(32))

    def forward(self, x):
        return self.encoder(x) + self.seen * torch.tensor([2.0])

    def remember(self, x):
        self.seen.add_(self.encoder(x).sum(0) * torch.tensor([3.0]))
        return self.forward(x)

    def size(self):
        return self.encoder.weight.square().sum()


@pytest.fixture(scope="module")
def codec():
    torch.manual_seed(0)
    model, x = Codec(), torch.randn(4, 8)
    entries = {
        "remember": xpuc.Entry((x,), dynamic_shapes=({0: torch.export.Dim("n", max=9)},)),
        "main_0": xpuc.Entry((x,), method="encoder"),
        "size": xpuc.Entry(),
    }
    dynamic = ({0: torch.export.Dim("n", max=5)},)
    artifact = xpuc.compile(model, (x,), dynamic_shapes=dynamic, targets=TARGETS, entries=entries)
    assert_valid(artifact)
    return model, artifact


@pytest.mark.parametrize("target", TARGETS)
@torch.no_grad()
def test_entries_share_weights_and_state(codec, target, tmp_path):
    model, x = copy.deepcopy(codec[0]), torch.randn(4, 8)
    codec[1].save(tmp_path / "codec.xpu")
    with load(tmp_path / "codec.xpu", target) as run:
        assert set(run.entries) == {"main", "remember", "main_0", "size"}
        before = run(x)
        assert_same(before, model(x))
        assert_same(run.entry("remember")(x=x.repeat(2, 1)), model.remember(x.repeat(2, 1)))
        assert_same(run(x), model(x))
        assert_same(run.entry("main_0")(input=x), model.encoder(x))
        assert_same(run.entry("size")(), model.size())
        assert_same(run.state_dict()["seen"], model.seen)
        run.reset()
        assert_same(run(x), before)


def test_a_weight_is_packed_once_for_all_entries(codec):
    for variant in codec[1].manifest.variants:
        packed = [each for each in variant.buffers if each.kind == "derived" and each.nbytes >= 8 * 32 * 4]
        assert len(packed) == 1


def test_each_entry_keeps_its_own_range(codec):
    with load(codec[1], "cpu") as run:
        with pytest.raises(xpuc.XpucError, match="n = 8, but the model was compiled for 1 <= n <= 5"):
            run(torch.randn(8, 8))
        with pytest.raises(xpuc.XpucError, match=r"no entry point 'forget'\nhint: choose from .*remember"):
            run.entry("forget")


@torch.no_grad()
def test_without_args_the_first_entry_is_called_and_one_entry_keeps_a_weight_wide():
    model, x = Codec(), torch.randn(4, 8)
    entries = {"size": xpuc.Entry(), "encoder": xpuc.Entry((x,))}
    with load(xpuc.compile(model, entries=entries, targets=["cpu"], precision="fp16"), "cpu") as run:
        assert set(run.entries) == set(entries)
        assert_same(run(), model.size())
        assert_same(run.entry("encoder")(x), model.encoder(x), tolerance=4e-3)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"forget": xpuc.Entry()}, "Codec has no method or submodule 'forget'"),
        ({"init": xpuc.Entry(method="size")}, "'init' cannot be the name of an entry point"),
        ({"main": xpuc.Entry(method="size")}, "'main' is given twice"),
        ({"size": ()}, "entries must map names to xpuc.Entry"),
    ],
)
def test_bad_entries(entries, message):
    with pytest.raises(xpuc.XpucError, match=message):
        xpuc.compile(Codec(), (torch.randn(4, 8),), entries=entries)
