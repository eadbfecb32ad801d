"""The manual's examples run, its links lead somewhere, and its references are complete."""

import ast
import importlib.util
import inspect
import itertools
import json
import re
import subprocess
from contextlib import ExitStack
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from unittest import mock

import click
import numpy as np
import openai
import pytest
import soundfile
import torch
import torch.distributed
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

import xpuc
import xpuc.serving
from benchmarks import chart
from tests.compiler.loading.test_scripted_control_flow import Halving
from tests.helpers import gguf_files, onnx_files
from tests.helpers.adapters import save_adapter
from tests.helpers.diffusion import tiny_pipeline
from tests.helpers.emulator import require_emulator
from tests.helpers.level_zero import require_test_driver
from tests.helpers.manual import (
    PAGES,
    ROOT,
    anchors,
    blocks,
    commands,
    has_examples,
    prose,
    run_examples,
    sections,
    shows,
)
from tests.helpers.tools import require_program
from tests.helpers.vulkan import require_vulkan
from tests.pipelines.embedding.folders import save_embedder, save_plain
from tests.pipelines.language.families import build, byte_tokenizer
from tests.serving.servers import in_thread
from xpuc.cli import main
from xpuc.compiler import options
from xpuc.compiler.frontend.decompositions import COMPOSITE_RULES
from xpuc.compiler.loading import load
from xpuc.format import manifest, pipelines
from xpuc.passes.order import PASSES
from xpuc.pipelines.base import Pipeline
from xpuc.pipelines.language.generation import Generation
from xpuc.targets.profiles import DEFAULT_TARGETS, TARGETS
from xpuc.tools import self_test
from xpuc.torch.distributed import DataParallel

IMAGE = np.linspace(-1, 1, 3 * 224 * 224, dtype=np.float32).reshape(1, 3, 224, 224)
NET = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 2, 1, stride=32))
"""


def small_network():
    return nn.Sequential(nn.Conv2d(3, 2, 1, stride=32))


def eager(model, x):
    with torch.no_grad():
        return model(torch.as_tensor(x)).numpy()


def compiled(path, *inputs):
    with xpuc.load_compiled(path) as run:
        return run(*inputs)


def assert_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=tolerance, atol=tolerance)


def export_linear():
    """Writes model.pt and x.npy, and returns PyTorch's result for them."""
    model, x = nn.Linear(32, 32), torch.randn(16, 32)
    torch.export.save(torch.export.export(model, (x,)), "model.pt")
    np.save("x.npy", x)
    return eager(model, x)


def compile_classifier(name):
    model = small_network()
    xpuc.compile(model, inputs=["batch:1..32,3,224,224"]).save(name)
    np.save("image.npy", IMAGE)
    return model


def fake_hub(monkeypatch, model):
    """Every name on the hub becomes this model."""
    model.save_pretrained("hub")
    byte_tokenizer().save_pretrained("hub")
    real = load._load_pretrained
    monkeypatch.setattr(load, "_load_pretrained", lambda _, *options: real(Path("hub"), *options))


@pytest.fixture
def run_page(request, tmp_path, monkeypatch):
    """Runs the page that the test is named for, in an empty folder. One target keeps that quick."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XPUC_DEVICE", "cpu")
    monkeypatch.setattr(options, "DEFAULT_TARGETS", ("cpu",))
    torch.manual_seed(0)
    [page] = [page for page in PAGES.values() if name_of_test(page) == request.node.name]
    return lambda: run_examples(page)


def name_of_test(page):
    return f"test_page_{page.stem.lower().replace('-', '_')}"


def test_page_readme(run_page):
    expected = export_linear()
    session = run_page()
    assert "cpu [[" in session.printed
    assert_close(session["run"](np.load("x.npy")), expected)


def test_page_getting_started(run_page, monkeypatch):
    """With every default, on the test driver's Arc A770."""
    require_test_driver()
    monkeypatch.delenv("XPUC_DEVICE")
    monkeypatch.setattr(options, "DEFAULT_TARGETS", DEFAULT_TARGETS)
    monkeypatch.setattr(self_test, "cases", lambda every=self_test.cases: itertools.islice(every(), 1))
    session = run_page()
    assert f"level_zero:0 dg2\n{np.load('y.npy')}" in session.printed
    assert_close(np.load("y.npy"), eager(session["model"], np.load("x.npy")))


def test_page_compiling(run_page):
    session = run_page()
    tokens, autoencoder = torch.randn(3, 5, 64), session["autoencoder"]
    assert_close(compiled("layer.xpu", tokens), eager(session["model"], tokens))
    assert_close(session["decoded"], eager(autoencoder.decoder, autoencoder.encode(torch.ones(1, 8))))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_page_control_flow(run_page):
    torch.jit.script(Halving()).save("halving.pt")
    encoder, inputs = run_page()["encoder"], (torch.randn(2, 30, 4), torch.tensor([21, 1]))
    assert_close(compiled("encoder.xpu", *inputs), encoder(*inputs).detach())


def test_page_model_files(run_page, monkeypatch):
    models = {name: small_network() for name in ("resnet", "weights", "yolo")}
    torch.save(models["resnet"], "resnet.pt")
    torch.save({"model": models["yolo"].half()}, "yolo.pt")
    save_file(models["weights"].state_dict(), "weights.safetensors")
    Path("net.py").write_text(NET)
    config = transformers.BertConfig(
        vocab_size=258, hidden_size=8, num_hidden_layers=0, num_attention_heads=1
    )
    fake_hub(monkeypatch, transformers.BertModel(config))
    run_page()
    assert {path.stem for path in Path().glob("*.xpu")} == {*models, "all-MiniLM-L6-v2"}
    for name, model in models.items():
        image = np.resize(IMAGE, (1, 3, 640, 640)) if name == "yolo" else IMAGE
        assert_close(compiled(f"{name}.xpu", image), eager(model.float(), image))


def test_page_runtime(run_page):
    model = compile_classifier("model.xpu")
    session = run_page()
    assert "cpu cpu (input: float32[batch" in session.printed
    assert_close(session["logits"], eager(model, np.zeros_like(IMAGE)))
    assert isinstance(session["hidden"], xpuc.DeviceTensor)
    assert_close(session["decoded"], session["decoder"](session["encoder"](np.ones((1, 8), np.float32))))


def test_page_deployment(run_page):
    model = run_page()["model"]
    assert load_file("model.xpu.safetensors").keys() == model.state_dict().keys()
    assert_close(compiled("model.xpu", np.load("x.npy")), eager(model, np.load("x.npy")))


@pytest.mark.slow
def test_page_training(run_page, tmp_path):
    require_test_driver()
    for each in (build("llama", num_hidden_layers=1), byte_tokenizer()):
        each.save_pretrained("HuggingFaceTB/SmolLM2-135M")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        session = run_page()
    finally:
        torch.distributed.destroy_process_group()
        torch._dynamo.reset()
    assert load_file("last.safetensors").keys() > {"0.weight", "xpuc:exp_avg.0.weight"}
    # The file holds the first weights. The page loads those after two steps into the model.
    with xpuc.load_compiled("train.xpu") as step:
        assert session["loss"] < step(session["x"], session["y"])
    assert all(parameter.grad.any() for parameter in session["model"].parameters())
    # Both ways of tuning lower the loss, and the Trainer saves the adapter under peft's names.
    assert session["losses"][-1] < session["losses"][0]
    first, second = (
        load_file(f"{each}/adapter_model.safetensors") for each in ("adapter", "runs/checkpoint-6")
    )
    assert first.keys() == second.keys() and not any(first[name].equal(second[name]) for name in first)
    lora, ids = session["lora"], session["ids"]
    tuned = lora.base_model(ids, labels=ids).loss
    with lora.disable_adapter():
        assert tuned < lora.base_model(ids, labels=ids).loss


def test_page_language_models(run_page, monkeypatch):
    model, tokenizer = build("gpt2", num_hidden_layers=1, max_position_embeddings=640), byte_tokenizer()
    fake_hub(monkeypatch, model)
    session = run_page()
    assert session["reply"]["answer"] in ("yes", "no") and session["call"].name == "weather"
    messages = [{"role": "user", "content": "Name three rivers."}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    expected = model.generate(**prompt, do_sample=False, max_new_tokens=8)[0, prompt["input_ids"].shape[1] :]
    with xpuc.load_language_model("smollm2.xpu") as loaded:
        answer = loaded.generate(messages)
        assert session.printed.endswith("".join(answer))
    assert answer.tokens[:8] == expected.tolist()


@pytest.mark.slow
def test_page_embeddings(run_page, monkeypatch):
    folders = {
        "sentence-transformers/all-MiniLM-L6-v2": save_embedder("embedder"),
        "cross-encoder/ms-marco-MiniLM-L6-v2": save_plain(
            "ranker", transformers.BertForSequenceClassification, num_labels=1
        ),
    }
    load_folder = load._load_pretrained
    monkeypatch.setattr(load, "_load_pretrained", lambda name, *rest: load_folder(Path(folders[name]), *rest))
    Path("texts.txt").write_text("A cat sleeps on the sofa.\n")
    session = run_page()
    np.testing.assert_allclose(np.load("vectors.npy"), session["vectors"][:1], atol=1e-5)
    assert session["index"] == session["scores"].argmax()


@pytest.mark.slow
def test_page_serving(run_page, monkeypatch):
    model = build("llama", num_hidden_layers=1)
    xpuc.compile(model, tokenizer=byte_tokenizer()).save("smollm2.xpu")
    xpuc.compile(save_embedder("embedder")).save("minilm.xpu")
    with ExitStack() as stack:

        def serve(paths, **options):
            client = stack.enter_context(in_thread(*paths)).client
            monkeypatch.setattr(openai, "OpenAI", lambda **given: client)

        monkeypatch.setattr(xpuc.serving, "serve", serve)
        session = run_page()
    assert session["chunk"].choices[0].finish_reason and len(session["vector"]) == 16


@pytest.mark.slow
def test_page_speech(run_page):
    speak = [require_program("espeak-ng"), "-v", "en-us", "-s", "140", "-w", "talk.wav"]
    subprocess.run([*speak, "Hello, this is a test of speech recognition."], check=True)
    soundfile.write("talk.mp3", *soundfile.read("talk.wav"))
    session = run_page()
    assert "speech recognition" in session["result"].text
    assert session["whole"] == session["result"]
    assert Path("talk.srt").read_text() == session["result"].format("srt")


@pytest.mark.slow
def test_page_images(run_page):
    tiny_pipeline().save_pretrained("stable-diffusion-v1-5")
    run_page()
    assert Image.open("lighthouse.png").size == (16, 16)


@pytest.mark.slow
def test_page_adapters(run_page):
    (base := build("llama")).save_pretrained("my-base")
    byte_tokenizer().save_pretrained("my-base")
    save_adapter(type(base).from_pretrained("my-base"), "my-lora", target_modules="all-linear")
    printed = run_page().printed
    with xpuc.load_language_model("tuned.xpu") as model:
        assert "".join(model.generate("Hello", max_new_tokens=8)) in printed


def test_page_onnx(run_page):
    encoder = """
    g (int64[batch, tokens] input_ids, int64[batch, tokens] attention_mask)
    => (float[batch, tokens, 8] last_hidden_state) <int64[1] last = {-1}> {
        rows = Gather(table, input_ids)
        mask = Cast<to = 1>(attention_mask)
        column = Unsqueeze(mask, last)
        last_hidden_state = Mul(rows, column)
    }"""
    search = "g (int32[1, n] x) => (int32[1, ?] y) { [search] y = com.microsoft.BeamSearch(x) }"
    onnx_files.saved(encoder, "encoder.onnx", table=onnx_files.floats(30, 8))
    onnx_files.saved(search, "search.onnx")
    assert "agrees with ONNX Runtime" in run_page().printed
    ids = np.array([[3, 1, 4]])
    found = compiled("short.xpu", ids, np.ones_like(ids))["last_hidden_state"]
    assert_close(found, onnx_files.floats(30, 8)[ids])


@pytest.mark.slow
def test_page_gguf(run_page):
    gguf_files.write("model.gguf", *gguf_files.contents()[:2])
    run_page()
    assert xpuc.Artifact.load("model.xpu").weights["model.embed_tokens.stored_weight.codes"].shape == (
        272,
        128,
    )


def test_page_quantization(run_page):
    model, token = run_page()["model"], torch.tensor([7])
    assert Path("small.xpu").stat().st_size < sum(each.nbytes for each in model.parameters()) / 3
    with xpuc.load_compiled("small.xpu") as run:
        model.load_state_dict({name: torch.as_tensor(value) for name, value in run.state_dict().items()})
        assert_close(run(token), eager(model, token))


def test_page_fp64(run_page):
    assert "emulated on dg2" in run_page().printed


def test_page_debugging(run_page, cli):
    assert "FAILED" in run_page().printed
    cli("compile net.pt2 --precision bf16")
    cli("verify net.xpu net.pt2 large.npy")


def test_page_emulator(run_page, monkeypatch):
    """`xpuc verify` fails on a wrong result."""
    require_emulator()
    monkeypatch.setattr(options, "DEFAULT_TARGETS", ("dg2", "bmg"))
    export_linear()
    assert "dpas" in run_page().printed


def test_page_profiling(run_page):
    expected = export_linear()
    compile_classifier("classifier.xpu")
    assert "over 100 calls" in run_page().printed
    assert json.loads(Path("trace.json").read_text())["traceEvents"]
    assert_close(compiled("model.xpu", np.load("x.npy")), expected)


def test_page_api(run_page):
    run_page()
    assert compiled("model.xpu", np.ones((4, 8), np.float32)).shape == (4, 2)


def test_page_cli(run_page):
    class Encoder(nn.Module):
        def forward(self, input_ids, attention_mask):
            return input_ids * attention_mask

    require_vulkan()
    export_linear()
    classifier = compile_classifier("classifier.xpu")
    ids = np.arange(4)
    xpuc.compile(Encoder(), inputs=["4:int64"] * 2, targets=["cpu", "vulkan"]).save("encoder.xpu")
    np.save("ids.npy", ids)
    np.save("mask.npy", ids)
    np.savez("inputs.npz", input_ids=ids, attention_mask=ids)
    printed = run_page().printed
    assert printed.count("0 1 4 9") == 2 and "func.func" in printed
    assert_close(np.load("out.npz")["output"], eager(classifier, IMAGE))
    assert "conv2d" in Path("classifier.html").read_text()


def test_page_artifact_format(run_page):
    assert [variant["target"] for variant in run_page()["manifest"]["variants"]] == ["cpu"]


def test_page_intel_gpus(run_page):
    assert "dg2" in run_page().printed
    rows = re.findall(
        r"^\| `(\S+)` \|.*\| (yes|no) \|.*\| (\d+) \| (\d+) KiB", prose(PAGES["intel-gpus.md"]), re.M
    )
    assert {name: (fp64 == "yes", int(size), 1024 * int(kib)) for name, fp64, size, kib in rows} == {
        name: (target.fp64, target.max_group_size, target.local_memory)
        for name, target in TARGETS.items()
        if (target.family, target.flavour) == ("gpu", "kernel")
    }


def test_page_numerics(run_page):
    assert set(run_page()["first"].tolist()) == {0, 2}


def test_page_operators(run_page):
    assert "aten.linalg_eig " in run_page().printed


def test_page_xmx(run_page, monkeypatch):
    monkeypatch.setattr(options, "DEFAULT_TARGETS", ("bmg",))
    export_linear()
    assert "matrix unit" in run_page().printed


def test_page_extending(run_page):
    """The page's examples are tests themselves."""
    with mock.patch.dict(COMPOSITE_RULES), mock.patch.dict(TARGETS):
        assert run_page()["artifact"].manifest.variants[0].target == "vulkan-fp64"


def test_page_writing_a_schedule(run_page):
    """The page says that its kernel takes any number of rows and columns."""
    require_vulkan()
    session = run_page()
    binary = session["build"]("vulkan")
    for shape in (1, 1), (3, 64), (70, 65):
        x = torch.randn(shape).numpy()
        assert_close(session["run"](binary, "vulkan", x), x / (x * x).sum(axis=1, keepdims=True))


def test_the_pages_with_examples_are_those_with_a_test():
    """The C export's is built with its other tests."""
    tests = {name for name in globals() if name.startswith("test_page_")} | {"test_page_c_export"}
    assert {name_of_test(page) for page in PAGES.values() if has_examples(page)} == tests


def test_shown_output_must_match_whole_lines_in_order():
    printed = "one  1\ntwo 2\nthree 3\n"
    assert shows(printed, "one 1\n… 2\n")
    assert not any(shows(printed, shown) for shown in ("one\n", "two 2\none 1\n", "one … 3\n", "one 2\n"))


def test_no_block_escapes_the_tests_by_its_language():
    languages = {language for page in PAGES.values() for language, _ in blocks(page)}
    assert languages <= {"python", "sh", "output", "text", "dockerfile", "nginx", "yaml", "cpp", "cmake"}


def test_commands_that_are_not_run_name_what_exists():
    """They install software or take minutes."""
    scripts = [code for page in PAGES.values() for language, code in blocks(page) if language == "sh"]
    for words, _ in commands("".join(each for each in scripts if "cmake" not in each)):
        match words:
            case ["make", goal, *_]:
                assert f"\n{goal}:" in (ROOT / "Makefile").read_text()
            case ["pip", *arguments]:
                for extra in ",".join(re.findall(r"\[(.*?)\]", " ".join(arguments))).split(","):
                    assert not extra or f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text()
            case ["python" | "python3", "-m", module, *_]:
                assert importlib.util.find_spec(module)
            case [program, *_]:
                assert program in ("xpuc", ".", "micromamba", ".venv/bin/pytest"), f"cannot check {words}"


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_and_paths_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose(page)):
        linked = page.parent / file if file else page
        assert linked.exists() and (not anchor or anchor in anchors(linked)), f"{file}#{anchor}"
    for path in re.findall(r"`((?:xpuc|tests|benchmarks|examples|\.ci)/[\w./-]*)`", prose(page)):
        assert (ROOT / path).exists()
    for goal in re.findall(r"`make ([\w-]+)", prose(page)):
        assert f"\n{goal}:" in (ROOT / "Makefile").read_text()


def test_the_readme_lists_every_page():
    listed = re.findall(
        r"^\| \[.*\]\((?:docs/\w+/)?(.*?)\)", sections(PAGES["README.md"])["The manual"], re.M
    )
    assert sorted([*listed, "README.md"]) == sorted(PAGES)


def test_the_source_names_only_pages_that_exist():
    files = [*ROOT.glob("xpuc/**/*.py"), *ROOT.glob("benchmarks/**/*.py")]
    named = {path for file in files for path in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_chart_is_drawn_from_the_present_tables():
    sections = chart.read_bars(chart.PAGE.read_text())
    assert chart.PAGE.with_suffix(".svg").read_text() == chart.draw(sections)


def spelled(name, function):
    """A signature as the reference writes it."""
    signature = inspect.signature(function)
    parameters = [
        each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}".replace("'", '"')


def members_of(kind):
    """A class's own public methods and properties, and the attributes that its `__init__` sets."""
    source = inspect.getsource(kind)
    stored = re.findall(r"self\.([a-z]\w*)(?=[\w., ]* = )", source)
    shared = vars(Pipeline) if issubclass(kind, Pipeline) else ()
    own = [name for name in (*vars(kind), *shared) if not name.startswith("_")]
    declared = getattr(kind, "__dataclass_fields__", ())
    return [name for name in (*own, *stored) if name not in declared]


PUBLIC = {f"xpuc.{name}": getattr(xpuc, name) for name in xpuc.__all__ if name != "__version__"} | {
    "xpuc.torch.distributed.DataParallel": DataParallel,
    "xpuc.serving.Server": xpuc.serving.Server,
}


@pytest.mark.parametrize(("name", "public"), [*PUBLIC.items(), ("xpuc.LanguageModel", Generation)])
def test_the_api_reference_is_complete(name, public):
    text = " ".join(sections(PAGES["api.md"])[f"`{name}`"].split())
    if inspect.isfunction(public) or public in (xpuc.Entry, DataParallel, xpuc.serving.Server):
        assert spelled(public.__name__, public) in text
        assert [each for each in inspect.signature(public).parameters if f"`{each}`" not in text] == []
    for member in members_of(public) if inspect.isclass(public) else ():
        found = getattr(public, member, None)
        assert f"{spelled(member, found)}`" in text if callable(found) else f"`{member}`" in text


def test_the_api_reference_has_nothing_else():
    assert {heading.strip("`") for heading in sections(PAGES["api.md"]) if "`" in heading} == {*PUBLIC}


def test_the_api_reference_has_every_environment_variable():
    source = "".join(file.read_text() for file in ROOT.glob("xpuc/**/*.py"))
    documented = re.findall(r"`(XPUC_\w+)`", sections(PAGES["api.md"])["Environment variables"])
    assert {*re.findall(r'"(XPUC_\w+)"', source)} == {*documented}


@pytest.mark.parametrize("name", main.commands)
def test_the_cli_reference_is_complete(name):
    (text,) = [
        text for title, text in sections(PAGES["cli.md"]).items() if re.match(rf"`xpuc {name}\b", title)
    ]
    parameters = main.commands[name].params
    flags = {flag for each in parameters if isinstance(each, click.Option) for flag in each.opts}
    assert flags - {"--debug"} <= {*re.findall(r"(?<![\w-])--?[a-z][\w-]*", text)}
    in_tables = " ".join(re.findall(r"^\| (`-.*?) \|", text, re.MULTILINE))
    assert {*re.findall(r"`(--?[\w-]+)", in_tables)} <= flags


def test_the_format_reference_names_every_field():
    """A field that may be left out is in italics. The version has a default, and is always written."""
    page = PAGES["artifact-format.md"].read_text()
    for kind in filter(is_dataclass, (vars(manifest) | vars(pipelines)).values()):
        heading = f"### {kind.__name__}\n"
        start, end = (heading, "\n#") if heading in page else (f"| `{kind.op}` |", "\n")
        text = page.split(start)[1].split(end)[0]
        names = [f"`{each.name}`" if each.default is MISSING else f"*`{each.name}`*" for each in fields(kind)]
        assert [name for name in names if name not in text] in ([], ["*`format_version`*"]), kind


def test_the_architecture_lists_every_folder():
    listed = re.findall(r"^\| `(xpuc/[\w/]+)` \|", sections(PAGES["architecture.md"])["Layout"], re.M)
    packages = [*ROOT.glob("xpuc/*/__init__.py"), *ROOT.glob("xpuc/compiler/*/__init__.py")]
    assert {ROOT / folder for folder in listed} == {file.parent for file in packages}


def test_the_architecture_lists_the_passes_in_order():
    assert re.findall(r"^\| `([\w-]+)` \|", sections(PAGES["architecture.md"])["Passes"], re.M) == [*PASSES]


def test_troubleshooting_quotes_real_messages():
    strings = "\0".join(
        node.value
        for file in ROOT.glob("xpuc/**/*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    tables = re.findall(r"^\| Message \|.*?\n\n", prose(PAGES["troubleshooting.md"]) + "\n", re.M | re.S)
    cells = [row.split(" | ")[0] for table in tables for row in table.splitlines()]
    quoted = [message for cell in cells for message in re.findall(r"`(.*?)`", cell)]
    assert len(quoted) > 20
    assert [each for each in quoted if any(piece.strip() not in strings for piece in each.split("…"))] == []
