"""Adapters that are added when an artifact is loaded, against peft running them unmerged."""

import contextlib
import copy
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers.pytorch_utils import Conv1D

import xpuc
from tests.format.fuzz.mutations import fuzzed, spoiled_bytes, spoiled_json
from tests.helpers.adapters import save_adapter
from xpuc import XpucError
from xpuc.compiler.loading.examples import Loaded
from xpuc.compiler.loading.load import with_origin
from xpuc.format.adapters import adapted_weights
from xpuc.format.weights import Adapted

IDS = torch.arange(12).view(2, 6)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens, self.places = nn.Embedding(40, 32), nn.Embedding(32, 32)
        self.plain = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 64))
        self.turned = nn.Sequential(Conv1D(32, 64), Conv1D(32, 32))
        self.conv, self.norm, self.lm_head = (
            nn.Conv2d(2, 2, 3, padding=1),
            nn.LayerNorm(32),
            nn.Linear(32, 40, False),
        )
        self.lm_head.weight = self.embed_tokens.weight

    def forward(self, ids):
        x = self.turned(self.plain(self.embed_tokens(ids) + self.places(ids)).tanh())
        return self.lm_head(self.norm(self.conv(x[None])[0]))


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    return Net().eval()


@pytest.fixture(scope="module")
def artifact(net):
    return xpuc.compile(net, (IDS,), targets=["cpu"])


EVERY = ["plain.0", "plain.1", "places", "conv"]


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": EVERY},
        {"target_modules": EVERY, "use_dora": True},
        {
            "target_modules": EVERY,
            "use_rslora": True,
            "rank_pattern": {"1": 2},
            "alpha_pattern": {"^pl.*0": 3},
        },
        {"target_modules": ["turned.0", "turned.1"]},
        {"target_modules": ["turned.0", "turned.1"], "use_dora": True},
        {"target_modules": ["turned.0", "plain.1"]},
        {"target_modules": ["plain.0"], "lora_bias": True, "bias": "all", "modules_to_save": ["norm"]},
    ],
)
@pytest.mark.sweep(every=2)
def test_an_adapter_is_added_at_load(net, artifact, tmp_path, config):
    wanted = save_adapter(net, tmp_path, **config)(IDS)
    assert (wanted - net(IDS)).abs().max() > 0.1
    with xpuc.load_compiled(artifact, "cpu", adapter=tmp_path) as model:
        torch.testing.assert_close(model(IDS), wanted, atol=2e-4, rtol=1e-4)


def test_none_is_added_on_top_of_one_that_was_compiled_in(net, artifact, tmp_path):
    tuned = with_origin(artifact, Loaded(net, adapter="first"))
    wanted = save_adapter(net, tmp_path, target_modules=EVERY)(IDS)
    with pytest.raises(XpucError, match="has the adapter first merged in already"):
        xpuc.load_compiled(tuned, "cpu", adapter=tmp_path)
    with xpuc.load_compiled(tuned, "cpu", weights=net.state_dict(), adapter=tmp_path) as model:
        torch.testing.assert_close(model(IDS), wanted, atol=2e-4, rtol=1e-4)


def test_the_commands_take_it_with_other_weights(cli, artifact, tmp_path):
    wanted = save_adapter(other := Net().eval(), "lora", target_modules=EVERY)(IDS)
    artifact.save("net.xpu")
    np.save("ids.npy", IDS)
    torch.save(other.state_dict(), "other.pt")
    cli("run net.xpu ids.npy -o out.npy --device cpu --adapter lora --weights other.pt")
    np.testing.assert_allclose(np.load("out.npy"), wanted, atol=2e-4, rtol=1e-4)


@pytest.mark.slow
def test_quantized_weights_are_rounded_only_once(net, tmp_path):
    artifact = xpuc.compile(net, (IDS,), targets=["cpu"], quantize="int8")
    merged = save_adapter(net, tmp_path, target_modules=["plain.1"]).merge_and_unload()
    with pytest.raises(XpucError, match=r"plain.1.weight, which the artifact holds quantized"):
        xpuc.load_compiled(artifact, "cpu", adapter=tmp_path)
    with (
        xpuc.load_compiled(artifact, "cpu", weights=net.state_dict(), adapter=tmp_path) as model,
        xpuc.load_compiled(artifact, "cpu", weights=merged.state_dict()) as wanted,
    ):
        torch.testing.assert_close(model(IDS), wanted(IDS), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("config", "edits", "cause"),
    [
        ({"target_modules": ["embed_tokens"]}, {}, "apart, which are tied"),
        ({"modules_to_save": ["lm_head"]}, {}, "apart, which are tied"),
        (
            {"target_modules": ["plain.0", "turned.0"]},
            {},
            "fan_in_fan_out=True, unlike the layers around plain",
        ),
        ({"target_modules": ["turned.1"]}, {"fan_in_fan_out": False}, "fan_in_fan_out=False, unlike"),
        ({}, {"peft_type": "IA3"}, "peft_type='IA3', which xpuc lacks"),
        ({}, {"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({}, {"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({}, {"r": 10**12}, "and the rank 1000000000000"),
        ({}, {"use_dora": True}, "instead of .*lora_magnitude_vector"),
        ({}, {"alpha_pattern": {"(.*)*x": 1}}, "too intricate"),
    ],
)
def test_what_cannot_be_right_is_refused(net, artifact, tmp_path, config, edits, cause):
    save_adapter(net, tmp_path, **{"target_modules": ["plain.0"]} | config)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | edits))
    with pytest.raises(XpucError, match=cause):
        xpuc.load_compiled(artifact, "cpu", adapter=tmp_path)


def test_the_adapter_of_another_model_is_refused(net, artifact, tmp_path):
    other = copy.deepcopy(net)
    other.plain, other.more = nn.Sequential(nn.Linear(32, 8)), nn.Linear(2, 2)
    for target, cause in ("plain.0", "plain.0.weight has shape"), ("more", "it lacks more.weight"):
        save_adapter(other, tmp_path, target_modules=[target])
        with pytest.raises(XpucError, match=f"does not fit the model: {cause}"):
            xpuc.load_compiled(artifact, "cpu", adapter=tmp_path)


@pytest.fixture(scope="module")
def saved(net, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    save_adapter(net, folder, target_modules=EVERY, use_dora=True, alpha_pattern={"conv": 2})
    return folder, {each: each.read_bytes() for each in folder.glob("adapter_*")}


@fuzzed
@given(data=st.data())
def test_a_spoiled_adapter_loads_or_is_refused(artifact, saved, data):
    folder, files = saved
    for file, content in files.items():
        spoiled = spoiled_json(content) if file.suffix == ".json" else st.nothing()
        file.write_bytes(data.draw(st.just(content) | spoiled_bytes(content) | spoiled))
    with contextlib.suppress(XpucError):
        assert adapted_weights(artifact, Adapted(folder)).keys() == artifact.weights.keys()
