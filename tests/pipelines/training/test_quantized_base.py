"""Training over frozen weights that are quantized. It must match PyTorch over their dequantized values."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import xpuc
from tests.helpers.eager import assert_same, assert_valid, load
from tests.helpers.training import assert_same_state, eager_step
from tests.pipelines.language.families import build


class Adapted(nn.Module):
    """No group or panel divides its sizes. The basis was not learned, and so must stay exact."""

    def __init__(self):
        super().__init__()
        self.first, self.frozen = nn.Linear(12, 75), nn.Linear(75, 41).requires_grad_(False)
        self.register_buffer("basis", torch.randn(41, 9), persistent=False)

    def forward(self, x):
        return self.frozen(self.first(x).tanh()) @ self.basis


def adam(model):
    return torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-2, eps=1e-4)


def bits_of(artifact):
    return {each.name: each.quantization.bits for each in artifact.manifest.weights if each.quantization}


def assert_trains_alike(model, loss_fn, step, batches, tolerance):
    twin = copy.deepcopy(model)
    twin.load_state_dict({name: torch.as_tensor(value) for name, value in step.state_dict().items()})
    optimizer = adam(twin)
    for batch in batches:
        assert_same(step(*batch), eager_step(twin, loss_fn, optimizer, *batch), "loss", tolerance)
    assert_same_state(step, twin, 10 * tolerance)


@pytest.mark.slow
def test_a_frozen_layer_is_quantized_and_training_resumes(tmp_path):
    torch.manual_seed(0)
    model, batch = Adapted(), (torch.randn(20, 12), torch.randn(20, 9))
    artifact = xpuc.compile_training(
        model, F.mse_loss, adam(model), batch[:1], batch[1], targets=["cpu"], quantize="int4"
    )
    artifact.save(tmp_path / "step.xpu")
    (form,) = [each.quantization for each in artifact.manifest.weights if each.quantization]
    assert (form.bits, form.shape, form.axis) == (4, (41, 75), 1)
    on_device = [each.nbytes for each in artifact.manifest.variants[0].buffers if each.kind == "derived"]
    assert max(on_device) < 41 * 75

    with xpuc.load_compiled(tmp_path / "step.xpu") as step, load(artifact, "cpu") as resumed:
        assert_trains_alike(model, F.mse_loss, step, [batch] * 3, 1e-4)
        step.save_checkpoint(tmp_path / "last.safetensors")
        resumed.load_checkpoint(tmp_path / "last.safetensors")
        assert [resumed(*batch) for _ in range(2)] == [step(*batch) for _ in range(2)]
    with xpuc.load_compiled(artifact, weights=tmp_path / "last.safetensors") as started:
        assert started(*batch) < F.mse_loss(model(batch[0]), batch[1])


def test_it_is_an_error_if_no_frozen_weight_can_be_quantized():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False))
    x = torch.randn(2, 4)
    with pytest.raises(xpuc.XpucError, match="finds no frozen weight"):
        xpuc.compile_training(model, F.mse_loss, adam(model), (x,), x, {}, ["cpu"], quantize="int8")


def next_token_loss(output, ids):
    return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "target", "quantize", "precision"),
    [
        ("llama", "cpu", "int4", None),
        ("llama", "vulkan", "int8", None),
        ("llama", "dg2", "int4", "bf16"),
        ("llama", "bmg", "int8", "fp16"),
        ("mixtral", "cpu", "int4", None),
    ],
)
def test_lora_from_peft(family, target, quantize, precision):
    base = build(family, num_hidden_layers=1, use_cache=False, initializer_range=0.1)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model, ids = peft.get_peft_model(base, config).train(), torch.randint(256, (3, 2, 12))
    artifact = xpuc.compile_training(
        model, next_token_loss, adam(model), (ids[0],), ids[0], {}, [target], "auto", precision, quantize
    )
    assert_valid(artifact)
    frozen = {name for name, each in model.named_parameters() if each.ndim > 1 and not each.requires_grad}
    assert bits_of(artifact).keys() == {name for name in frozen if not name.endswith(".gate.weight")}
    with load(artifact, target) as step:
        tolerance = {None: 1e-4, "fp16": 5e-3, "bf16": 3e-2}[precision]
        assert_trains_alike(model, next_token_loss, step, [(each, each) for each in ids], tolerance)
