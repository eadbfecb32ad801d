"""TorchScript graphs give what their modules give, at other sizes too."""

from typing import Any, Optional

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import xpuc
from tests.helpers.eager import assert_same
from xpuc.compiler.frontend import Source
from xpuc.compiler.frontend.capture.export import exported_program
from xpuc.compiler.loading.load import load_model, with_inputs
from xpuc.compiler.loading.shape_syntax import parse_inputs

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::UserWarning", "ignore::torch.jit.TracerWarning"
)


class Sizes(nn.Module):
    def forward(self, x):
        batch, tokens, width = x.shape
        heads = x.view(batch * tokens, 2, width // 2) / 8.0
        steps = torch.arange(tokens, device=x.device, dtype=x.dtype)
        return {
            "heads": 1 - heads * tokens,
            "steps": x.sum(2) + steps,
            "last": x[:, tokens - 1].to(torch.int32),
        }


class Control(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.LayerNorm(4)])
        self.repeats = 3

    def forward(self, x, bias: torch.Tensor | None = None, scale: float = 0.5):
        if x.dim() != 3:
            raise ValueError(f"got {x.dim()} dimensions")
        parts = []
        for layer in self.layers:
            parts.append(layer(x))
        for step in range(self.repeats):
            x = x * scale + step
        with torch.no_grad():
            if bias is not None:
                x = x + bias
        first, second = torch.cat(parts, -1).chunk(2, -1)
        return first + x, F.interpolate(second, scale_factor=2.0), F.pad(x, [1, 1]).max(1)[0]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 3, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


MODELS = {
    "sizes": (Sizes, "n,t,4"),
    "control": (Control, "n,t,4"),
    "recurrent": (Recurrent, "3,5,4"),
    "transformer": (lambda: nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), "n,t,4"),
}


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_matches_its_module(name, traced):
    build, shape = MODELS[name]
    model, x = build().eval(), torch.randn(3, 5, 4)
    example = torch.randn(2, 7, 4)
    script = (
        torch.jit.trace(model, example, strict=False, check_trace=False)
        if traced
        else torch.jit.script(model)
    )
    script.save("model.pt")
    source = with_inputs(load_model("model.pt"), Source("model.pt"), parse_inputs(shape))
    program = exported_program(source)
    assert program.state_dict.keys() == model.state_dict().keys()
    assert_same(program.module()(x), model(x))


class Questions(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def answers(self, value: Any) -> list[bool]:
        return [
            torch.jit.isinstance(value, list[int]),
            torch.jit.isinstance(value, list[torch.Tensor]),
            torch.jit.isinstance(value, tuple[int, torch.Tensor]),
            torch.jit.isinstance(value, dict[str, int]),
            torch.jit.isinstance(value, Optional[int]),  # noqa: UP045
        ]

    def forward(self, x):
        found = self.answers([x]) + self.answers([1]) + self.answers((1, x)) + self.answers((x, x))
        found += self.answers({"a": x}) + self.answers(None) + self.answers(3)
        found += [x.requires_grad, self.weight.requires_grad]
        return [x + 1 if each else x for each in found]


def test_a_script_learns_the_truth_about_its_values():
    script, x = torch.jit.script(Questions()), torch.randn(4)
    script.save("model.pt")
    assert_same(load_model("model.pt").model(x), script(x))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1)

    def forward(self, x):
        return self.encoder(x, src_key_padding_mask=torch.arange(5) > torch.arange(2, 5)[:, None])


def test_a_scripted_encoder_keeps_clear_of_nested_tensors():
    model, x = Encoder().eval(), torch.randn(3, 5, 4)
    torch.jit.script(model).save("model.pt")
    assert_same(load_model("model.pt").model(x), model(x))


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.first = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
        self.second = nn.TransformerEncoderLayer(
            4, 2, 4, activation="gelu", batch_first=True, norm_first=True
        )

    def forward(self, x):
        padding, future = torch.arange(5) > torch.arange(2, 5)[:, None], torch.ones(5, 5).triu(1).bool()
        x = self.second(self.first(x, src_key_padding_mask=padding), future)
        return self.attention(x, x, x, padding)


def test_the_fused_layers_of_a_trace_made_without_gradients():
    model, x = Fused().eval(), torch.randn(3, 5, 4)
    with torch.no_grad():
        script = torch.jit.trace(model, x, check_trace=False)
    assert {"aten::_transformer_encoder_layer_fwd", "aten::_native_multi_head_attention"} <= {
        node.kind() for node in script.inlined_graph.nodes()
    }
    script.save("model.pt")
    assert_same(load_model("model.pt").model(x), model(x))


class ReadsData(nn.Module):
    def __init__(self, also_whole):
        super().__init__()
        self.first, self.second, self.also_whole = nn.Linear(4, 4), nn.Linear(4, 4), also_whole

    def forward(self, x):
        x = self.first(x) @ self.second.weight.data + self.first.weight.data.new_ones(4)
        return self.second(x) if self.also_whole else x


def test_new_weights_reach_a_trace_that_made_a_constant_of_one():
    x, other = torch.randn(3, 4), ReadsData(also_whole=False)
    torch.jit.trace(ReadsData(also_whole=False), x).save("model.pt")
    with xpuc.load_compiled(
        xpuc.compile("model.pt", targets=["cpu"]), "cpu", weights=other.state_dict()
    ) as run:
        assert_same(run(x), other(x))
    torch.jit.trace(ReadsData(also_whole=True), x).save("model.pt")
    with pytest.raises(xpuc.XpucError, match=r"at test_torchscript.py:\d+ has the values of second.weight"):
        load_model("model.pt")


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def test_state_outside_buffers_is_refused():
    torch.jit.script(Counter()).save("model.pt")
    with pytest.raises(xpuc.XpucError, match="assigns to the attribute 'calls'"):
        xpuc.compile("model.pt", inputs=["3"])


def test_no_line_of_xpuc_is_named_as_a_source():
    torch.jit.script(nn.ReLU()).save("model.pt")
    artifact = xpuc.compile("model.pt", inputs=["3"], targets=["cpu"])
    (launch,) = artifact.manifest.variants[0].programs["main"].launches
    assert (launch.operators, launch.sources) == (("aten.relu",), ())
