import copy
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim

import xpuc
from tests.helpers.eager import TARGETS, load
from tests.helpers.faults import with_wrong_arithmetic, without_stores
from xpuc.format.debug import LaunchResult, debug_member, decode_debug_info
from xpuc.runtime.drivers.protocol import Dispatch, Loan
from xpuc.runtime.leases import Lease
from xpuc.tools.verify.differences import Tolerance, agrees, compare

HERE = "tests.tools.test_verify"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.mix, self.wide, self.head = nn.Conv2d(8, 8, 1), nn.Linear(8, 20), nn.Linear(20, 5)

    def forward(self, x):
        x = self.norm(self.conv(x)).relu()
        x = x + self.mix(x).tanh()  # the second convolution
        x = self.wide(x.mean((2, 3))).sigmoid()  # the first product
        return self.head(x)


class Chain(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 4)
        self.second.weight.data *= gain

    def forward(self, x):
        x = self.first(x).abs() * 100
        x = self.second(x).relu()  # the large values
        return self.third(x)


class Root(Chain):
    def forward(self, x):
        x = self.first(x).tanh()
        x = self.second(x).sqrt()  # the root
        return self.third(x)


class Total(nn.PReLU):
    def forward(self, x):
        return x.sum() * self.weight


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64), persistent=False)

    def forward(self, x, unused=None, scale=None):
        x.mul_(scale)
        self.calls += 1
        self.total = self.total * 0.5 + x.sum(0)  # the state
        results = {"best": x.argmax(1), "positive": x > 0, "spectrum": torch.complex(x, x.exp())}
        return results, x + torch.rand_like(x), x.shape[0]

    def peek(self):
        return self.total + 1


def line_of(comment):
    lines = Path(__file__).read_text().splitlines()
    return f"test_verify.py:{next(n for n, line in enumerate(lines, 1) if line.endswith('# ' + comment))} in "


def seeded(kind, *args):
    torch.manual_seed(0)
    return kind(*args).eval()


@pytest.fixture(scope="module")
def net():
    model = seeded(Net)
    model.norm.running_mean.normal_()
    return model, xpuc.compile(model, (torch.randn(2, 3, 6, 6),), targets=TARGETS)


@pytest.fixture(scope="module")
def everything():
    model = Everything()
    shapes = {"x": {0: Dim("rows", max=64)}, "scale": None}
    example, entries = {"scale": torch.ones(4)}, {"peek": xpuc.Entry()}
    return model, xpuc.compile(model, (torch.ones(3, 4),), example, shapes, ["cpu"], entries=entries)


@pytest.fixture
def verify(cli):
    """Saves both, and gives the report: as JSON, unless `text` is set."""

    def run(model, artifact, options="--device cpu", status=0, text=False):
        artifact.save("model.xpu")
        torch.save(model.state_dict(), "model.pt")
        line = f"verify model.xpu model.pt --model {HERE}:{type(model).__name__} {options}"
        return cli(line, status).output if text else json.loads(cli(f"{line} --json", status).stdout)

    return run


def variant_of(artifact, target="cpu"):
    return next(variant for variant in artifact.manifest.variants if variant.target == target)


def module_with(variant, operator, program="main"):
    launches = (variant.init if program == "init" else variant.programs[program]).launches
    return variant.kernels[next(each.kernel for each in launches if operator in each.operators)].module


def with_debug_info(artifact, member):
    modules = {name: data for name, data in artifact.modules.items() if name != debug_member("cpu")}
    return replace(artifact, modules=modules | ({} if member is None else {debug_member("cpu"): member}))


def test_a_right_artifact_passes_with_the_error_of_each_output(net, verify):
    model, artifact = net
    x = np.random.default_rng(1).standard_normal((2, 3, 6, 6), np.float32)
    np.save("x.npy", x.astype(">f4"))
    report = verify(model, artifact, "x.npy --device cpu")
    with load(artifact, "cpu") as run, torch.no_grad():
        error = np.abs(run(x) - model(torch.from_numpy(x)).numpy()).max()
    ((result,),) = [call["results"] for call in report["calls"]]
    assert (result["name"], result["status"], result["max_error"]) == ("output", "ok", pytest.approx(error))
    assert report["ok"] and report["first_kernel"] is None
    assert "ok: the artifact agrees" in verify(model, artifact, "--input 2x3x6x6 --device cpu", text=True)


@pytest.mark.parametrize("target", TARGETS)
def test_a_wrong_kernel_is_named_on_each_driver(net, verify, target):
    model, artifact = net
    variant = variant_of(artifact, target)
    with load(artifact, target) as run:
        options = f"--device {run.device} --target {target}"
    module = module_with(variant, "aten.tanh")
    printed = verify(model, with_wrong_arithmetic(artifact, variant, module), options, status=1, text=True)
    assert "MISMATCH" in printed and "could not be checked" not in printed
    named = printed.partition("the first kernel that diverges")[2]
    assert module in named and "aten.tanh" in named and line_of("the second convolution") in named


class Forking(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        x = self.first(x).tanh() if x.sum() < 1e6 else x.exp()
        return self.second(x)


def test_a_model_with_a_branch_on_data_is_verified(verify):
    model = seeded(Forking)
    artifact = xpuc.compile(model, (torch.randn(8, 6),), targets=["cpu"])
    variant = variant_of(artifact)
    assert verify(model, artifact)["ok"]
    assert not verify(
        model, with_wrong_arithmetic(artifact, variant, module_with(variant, "aten.tanh")), status=1
    )["ok"]


def test_each_kernel_is_told_from_its_neighbours(net, verify):
    model, artifact = net
    variant = variant_of(artifact)
    for launch in variant.programs["main"].launches[1:-1]:
        module = variant.kernels[launch.kernel].module
        found = verify(model, with_wrong_arithmetic(artifact, variant, module), status=1)["first_kernel"]
        assert (found["kernel"], found["unchecked"]) == (module, [])
        assert found["sources"] and set(found["sources"]) <= set(launch.sources)

    module = module_with(variant, "aten.tanh")
    found = verify(model, without_stores(artifact, module), status=1)["first_kernel"]
    assert (found["kernel"], found["cause"]) == (module, "unwritten")


@pytest.mark.parametrize(
    ("member", "reason"),
    [(None, "compile the model again to find the kernel"), (b"[", "damaged"), (b'{"results":{}}', "damaged")],
)
def test_without_debug_information_results_are_compared_and_no_kernel_is_named(net, verify, member, reason):
    model, artifact = net[0], with_debug_info(net[1], member)
    variant = variant_of(artifact)
    wrong = with_wrong_arithmetic(artifact, variant, module_with(variant, "aten.tanh"))
    printed = verify(model, wrong, status=1, text=True)
    assert "MISMATCH" in printed and reason in printed.partition("no kernel can be named")[2]
    if member is None:
        assert verify(model, artifact)["ok"]


def test_debug_information_is_kept_by_loading_and_saving(net, tmp_path):
    net[1].save(tmp_path / "first.xpu")
    xpuc.Artifact.load(tmp_path / "first.xpu").save(tmp_path / "second.xpu")
    member = xpuc.Artifact.load(tmp_path / "second.xpu").modules[debug_member("cpu")]
    [image], *_, [logits] = decode_debug_info(member).results["main"][1:]
    assert image == LaunchResult("float32", (2, 8, 6, 6), order=(0, 2, 3, 1), value=image.value)
    assert logits == LaunchResult("float32", (2, 5), order=(0, 1), value=logits.value)
    assert image.value != logits.value


def test_a_kernel_that_prepares_weights_is_named(net, verify):
    model, artifact = net
    variant = variant_of(artifact)
    module = module_with(variant, "aten.batch_norm", "init")
    found = verify(model, with_wrong_arithmetic(artifact, variant, module), status=1)["first_kernel"]
    assert (found["cause"], found["program"], found["operators"]) == (
        "preparation",
        "init",
        ["aten.batch_norm"],
    )
    packing = module_with(variant, "aten.linear", "init")
    found = verify(model, without_stores(artifact, packing), status=1)["first_kernel"]
    assert (found["cause"], found["kernel"]) == ("preparation", packing)


def test_a_kernel_that_leaves_out_its_last_operator_is_named(verify):
    class Linear(Chain):
        def forward(self, x):
            return self.third(self.second(self.first(x).abs() * 100) * 1)

    model, x = seeded(Chain), torch.randn(8, 16)
    artifact, other = (xpuc.compile(each, (x,), targets=["cpu"]) for each in (model, seeded(Linear)))
    module = module_with(variant_of(artifact), "aten.relu")
    swapped = replace(artifact, modules={**artifact.modules, module: other.modules[module]})
    assert verify(model, swapped, status=1)["first_kernel"]["kernel"] == module


def test_a_kernel_whose_result_eager_never_has_is_listed_as_unchecked(verify):
    model = Total()
    artifact = xpuc.compile(model, (torch.ones(2**18),), targets=["cpu"])
    variant = variant_of(artifact)
    *_, partial_sums, total = (kernel.module for kernel in variant.kernels)
    *_, [sums], [result] = decode_debug_info(artifact.modules[debug_member("cpu")]).results["main"]
    assert sums.is_partial and not result.is_partial
    found = verify(model, with_wrong_arithmetic(artifact, variant, total), status=1)["first_kernel"]
    assert (found["kernel"], [each["kernel"] for each in found["unchecked"]]) == (total, [partial_sums])


def test_rounding_in_one_large_channel_is_not_taken_for_a_fault():
    expected = np.random.default_rng(0).standard_normal((100, 100), np.float32)
    expected[:, 0] *= 100

    def holds(where, error):
        actual = expected.copy()
        actual[where] += error
        return agrees(actual, expected, Tolerance(0.01))

    assert holds(np.s_[:, 0], 1)
    assert not holds(np.s_[:, :5], 1) and not holds(np.s_[3, 4], 20) and not holds(np.s_[3, 4], np.nan)


def test_the_empty_part_of_a_cache_does_not_tighten_the_tolerance():
    expected, actual = np.zeros((2, 1000))
    expected[:2], actual[:2] = (3, 1), (3, 1.03)
    assert compare(actual, expected, Tolerance(0.1)).relative_error == pytest.approx(0.01)


def test_a_fault_that_needs_a_whole_call_is_not_blamed_on_a_kernel(net, verify, monkeypatch):
    def backwards(lease, commands, record=Lease.record):
        places = [place for place, each in enumerate(commands) if isinstance(each, Dispatch)]
        is_call = any(isinstance(each, Loan) for place in places for each in commands[place].buffers)
        swaps = dict(zip(places, reversed(places), strict=True)) if is_call else {}
        return record(lease, [commands[swaps.get(place, place)] for place in range(len(commands))])

    monkeypatch.setattr(Lease, "record", backwards)
    assert "one at a time" in verify(*net, status=1, text=True)


def test_an_overflow_of_fp16_is_found_where_it_happens(verify):
    model = seeded(Chain, 3000.0)
    artifact = xpuc.compile(seeded(Chain), (torch.randn(8, 16),), targets=["cpu"], precision="fp16")
    save_file(model.state_dict(), "w.safetensors")
    shown = verify(model, artifact, "--weights w.safetensors", status=1, text=True)
    named = shown.partition("the first kernel")[2]
    assert line_of("the large values") in named and "65504" in named and "bf16" in named

    np.save("small.npy", np.zeros((8, 16), np.float32))
    model.first.bias.data *= 0.01
    save_file(model.state_dict(), "w.safetensors")
    report = verify(model, artifact, "small.npy --weights w.safetensors --device cpu")
    assert report["precision"] == "float16" and report["calls"][0]["results"][0]["relative_error"] > 1e-5
    assert not verify(model, artifact, "small.npy --weights w.safetensors --device cpu --rtol 1e-6", 1)["ok"]


def test_nan_that_eager_has_too_passes_and_its_birth_is_shown(verify):
    model = seeded(Root)
    report = verify(model, xpuc.compile(model, (torch.randn(8, 16),), targets=["cpu"]))
    found = report["first_kernel"]
    assert report["calls"][0]["results"][0]["shared_nans"] and "NaN" in report["notes"][0]
    assert (found["cause"], found["layers"]) == ("nan", ["second"])
    assert found["sources"] == [line_of("the root") + "Root.forward"]


def test_other_weights_are_named_and_so_is_the_kernel_that_reads_them(net, verify):
    model, artifact = copy.deepcopy(net[0]), net[1]
    model.wide.weight.data[3] += 1
    report = verify(model, artifact, status=1)
    assert report["differing_weights"] == ["wide.weight"]
    assert any(line_of("the first product") in source for source in report["first_kernel"]["sources"])


def test_sizes_state_mutation_and_every_kind_of_result(everything, verify):
    report = verify(*everything)
    assert len({call["sizes"]["rows"] for call in report["calls"]}) > 1 and len(report["calls"]) == 3
    assert {
        (row["name"], row["kind"], row["status"]) for call in report["calls"] for row in call["results"]
    } == {
        ("output0.best", "output", "ok"),
        ("output0.positive", "output", "ok"),
        ("output0.spectrum", "output", "ok"),
        ("output1", "output", "random"),
        ("x", "input", "ok"),
        ("total", "state", "ok"),
        ("calls", "state", "ok"),
    }
    report = verify(*everything, "--size rows=5 --calls 4 --device cpu")
    assert [call["sizes"] for call in report["calls"]] == [{"rows": 5}] * 4
    assert verify(*everything, "--entry peek --device cpu")["calls"][0]["entry"] == "peek"


def test_wrong_state_is_found_though_no_output_shows_it(everything, verify):
    model, artifact = everything
    variant = variant_of(artifact)
    module = module_with(variant, "aten.sum")
    report = verify(model, with_wrong_arithmetic(artifact, variant, module), status=1)
    assert report["first_kernel"]["kernel"] == module
    assert any(line_of("the state") in source for source in report["first_kernel"]["sources"])


def test_a_model_that_is_all_random_is_refused(cli):
    class Noise(nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x)

    program = torch.export.export(Noise(), (torch.ones(4),))
    torch.export.save(program, "noise.pt2")
    xpuc.compile(program, targets=["cpu"]).save("noise.xpu")
    assert "cannot be compared" in cli("verify noise.xpu noise.pt2 --device cpu", 1).stderr


def test_quantization_is_told_apart_from_faults(verify):
    model = seeded(Chain)
    report = verify(model, xpuc.compile(model, (torch.randn(8, 16),), targets=["cpu"], quantize="int4"))
    assert report["calls"][0]["results"][0]["relative_error"] < 1e-5 < 1e-2 < report["quantization_error"]


@pytest.mark.parametrize("kind", ["exported", "traced", "pickled"])
def test_every_kind_of_model_file(net, cli, kind):
    model, artifact = net
    x = torch.randn(2, 3, 6, 6)
    if kind == "exported":
        torch.export.save(torch.export.export(model, (x,)), "model.pt2")
        Path("model.pt2").rename("model.pt")
    elif kind == "traced":
        torch.jit.trace(model, x).save("model.pt")
    else:
        torch.save(model, "model.pt")
    variant = variant_of(artifact)
    module = module_with(variant, "aten.sigmoid")
    artifact.save("right.xpu", external_weights=True)
    with_wrong_arithmetic(artifact, variant, module).save("wrong.xpu")
    options = "--device cpu" + " --trust" * (kind == "pickled")
    cli(f"verify right.xpu model.pt {options}")
    assert f"kernel     {module}" in cli(f"verify wrong.xpu model.pt {options}", 1).stdout


@pytest.mark.slow
def test_a_training_artifact_has_its_forward_pass_verified_and_is_run_and_timed_without_a_rate(verify, cli):
    model, x, y = seeded(Chain).train(), torch.randn(8, 16), torch.randn(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    artifact = xpuc.compile_training(model, nn.MSELoss(), optimizer, (x,), y, targets=["cpu"])
    report = verify(model, artifact)
    assert report["calls"][0]["entry"] == "evaluate" and "forward pass" in report["notes"][0]
    assert "neither the loss nor the optimizer" in verify(model, artifact, "--entry step", 1, text=True)

    np.savez("batch.npz", x, y)
    np.save("x.npy", x)
    cli("run model.xpu batch.npz --device cpu -o loss.npy")
    cli("run model.xpu x.npy --entry evaluate --device cpu -o y.npy")
    torch.testing.assert_close(torch.tensor(np.load("loss.npy")), nn.MSELoss()(model(x), y))
    torch.testing.assert_close(torch.tensor(np.load("y.npy")), model(x), rtol=1e-4, atol=1e-4)
    for option, entry in (("", "step"), ("--entry=evaluate", "evaluate")):
        report = json.loads(cli(f"bench model.xpu --device=cpu --seconds=0 --json {option}").stdout)
        assert report["entry"] == entry


@pytest.mark.slow
def test_a_language_model_is_verified_through_its_cache(cli):
    import transformers

    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32, "initializer_range": 0.3}
    seeded(transformers.GPT2LMHeadModel, transformers.GPT2Config(vocab_size=50, **sizes)).save_pretrained(
        "gpt"
    )
    artifact = xpuc.compile("gpt", targets=["cpu"])
    artifact.save("right.xpu")
    report = json.loads(cli("verify right.xpu gpt --device cpu --json").stdout)
    assert [call["entry"] for call in report["calls"]] == ["prefill", "decode", "decode", "decode_batch"]

    variant = variant_of(artifact)
    module = module_with(variant, "aten.tanh", "decode")
    with_wrong_arithmetic(artifact, variant, module).save("wrong.xpu")
    found = json.loads(cli("verify wrong.xpu gpt --device cpu --json", 1).stdout)["first_kernel"]
    assert (found["kernel"], found["call"]) == (module, 1)


class Doubled(Net):
    def forward(self, x):
        return super().forward(x).repeat(1, 2)


class Two(Net):
    def forward(self, x, y):
        return x + y


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (Chain, "", "weights missing: conv.weight"),
        (Doubled, "", "output is float32[2, 10] in the model, and float32[2, 5] in the artifact"),
        (Two, "", "the model fails on the artifact's inputs"),
        (Net, "--input 1x3x6x6", "does not take the input 1x3x6x6"),
        (Net, "--size batch=2", "no dynamic dimension 'batch'"),
        (Net, "--entry other", "no entry point 'other'"),
        (Net, "--rtol nan", "a tolerance cannot be nan"),
    ],
)
def test_a_wrong_pairing_is_one_message(net, verify, kind, options, message):
    printed = verify(seeded(kind), net[1], f"--device cpu {options}", status=1, text=True)
    *stages, error = printed.split("error: ")
    assert message in error and all(line.startswith("[") for line in "".join(stages).splitlines())
