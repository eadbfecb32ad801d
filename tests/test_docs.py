"""The manual's examples run, its links lead somewhere, and its references are complete."""

import ast
import inspect
import itertools
import re
from pathlib import Path
from unittest import mock

import click
import numpy as np
import pytest
import torch
import torch.distributed
from safetensors.torch import save_file
from torch import nn

import xpuc
from tests.helpers.emulator import require_emulator
from tests.helpers.level_zero import require_test_driver
from tests.helpers.manual import PAGES, ROOT, anchors, blocks, prose, run_examples, sections
from tests.helpers.vulkan import require_vulkan
from xpuc.cli import main
from xpuc.compiler import options
from xpuc.compiler.frontend.decompositions import COMPOSITE_RULES
from xpuc.compiler.loading import load
from xpuc.passes.order import PASSES
from xpuc.pipelines.language.model import Generation
from xpuc.targets.profiles import DEFAULT_TARGETS, TARGETS
from xpuc.tools import self_test
from xpuc.torch.distributed import DataParallel

IMAGE = np.zeros((1, 3, 224, 224), np.float32)
NET = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 2, 1, stride=32))
"""


def small_network():
    return nn.Sequential(nn.Conv2d(3, 2, 1, stride=32))


def export_linear(name="model.pt"):
    torch.export.save(torch.export.export(nn.Linear(32, 32), (torch.ones(16, 32),)), name)
    np.save("x.npy", np.ones((16, 32), np.float32))


def compile_classifier(name):
    xpuc.compile(small_network(), inputs=["batch:1..32,3,224,224"]).save(name)
    np.save("image.npy", IMAGE)


def fake_hub(monkeypatch, model):
    """Every name on the hub becomes this model."""
    from tests.pipelines.language.families import byte_tokenizer

    model.save_pretrained("hub")
    byte_tokenizer().save_pretrained("hub")
    real = load._load_pretrained
    monkeypatch.setattr(load, "_load_pretrained", lambda _, *options: real(Path("hub"), *options))


@pytest.fixture
def run_page(tmp_path, monkeypatch, capsys):
    """Runs a page in an empty folder, and gives what it printed. One target keeps that quick."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XPUC_DEVICE", "cpu")
    monkeypatch.setattr(options, "DEFAULT_TARGETS", ("cpu",))
    torch.manual_seed(0)

    def run(name):
        run_examples(PAGES[name])
        return capsys.readouterr().out

    return run


def test_readme(run_page):
    export_linear()
    assert "cpu [[" in run_page("README.md")


def test_getting_started(run_page, monkeypatch):
    """With every default, on the test driver's Arc A770."""
    require_test_driver()
    monkeypatch.delenv("XPUC_DEVICE")
    monkeypatch.setattr(options, "DEFAULT_TARGETS", DEFAULT_TARGETS)
    monkeypatch.setattr(self_test, "cases", lambda every=self_test.cases: itertools.islice(every(), 1))
    assert "level_zero:0 dg2\n" in (printed := run_page("getting-started.md"))
    assert str(np.load("y.npy")) in printed


def test_cli(run_page, monkeypatch):
    class Encoder(nn.Module):
        def forward(self, input_ids, attention_mask):
            return input_ids * attention_mask

    require_vulkan()
    export_linear()
    compile_classifier("classifier.xpu")
    ids = np.arange(4)
    xpuc.compile(Encoder(), inputs=["4:int64"] * 2, targets=["cpu", "vulkan"]).save("encoder.xpu")
    np.save("ids.npy", ids)
    np.save("mask.npy", ids)
    np.savez("inputs.npz", input_ids=ids, attention_mask=ids)
    assert run_page("cli.md").count("0 1 4 9") == 2


def test_model_files(run_page, monkeypatch):
    import transformers

    torch.save(small_network(), "resnet.pt")
    torch.save({"model": small_network().half()}, "yolo.pt")
    save_file(small_network().state_dict(), "weights.safetensors")
    Path("net.py").write_text(NET)
    config = transformers.BertConfig(
        vocab_size=258, hidden_size=8, num_hidden_layers=0, num_attention_heads=1
    )
    fake_hub(monkeypatch, transformers.BertModel(config))
    run_page("model-files.md")
    made = {path.stem for path in Path().glob("*.xpu")}
    assert made == {"resnet", "weights", "yolo", "all-MiniLM-L6-v2"}


def test_language_models(run_page, monkeypatch):
    from tests.pipelines.language.families import build

    fake_hub(monkeypatch, build("gpt2", num_hidden_layers=1))
    assert "prefill" in run_page("language-models.md")


def test_training(run_page, tmp_path):
    require_test_driver()
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        run_page("training.md")
    finally:
        torch.distributed.destroy_process_group()
        torch._dynamo.reset()
    assert Path("last.safetensors").exists()


def test_profiling(run_page):
    export_linear()
    compile_classifier("classifier.xpu")
    assert "over 100 calls" in run_page("profiling.md")


def test_runtime(run_page):
    compile_classifier("model.xpu")
    assert "cpu cpu (input: float32[batch" in run_page("runtime.md")


def test_fp64(run_page):
    (shown,) = [text for language, text in blocks(PAGES["fp64.md"]) if language == "text"]
    assert shown.replace("rope.py", "fp64.md") in run_page("fp64.md")


def test_debugging(run_page):
    (shown,) = [text for language, text in blocks(PAGES["debugging.md"]) if language == "text"]
    printed = run_page("debugging.md").replace("debugging.md", "net.py")
    assert [line for line in shown.splitlines() if "main_" not in line and line not in printed] == []


def test_xmx(run_page, monkeypatch):
    monkeypatch.setattr(options, "DEFAULT_TARGETS", ("bmg",))
    export_linear()
    assert "matrix unit" in run_page("xmx.md")


def test_emulator(run_page, monkeypatch):
    require_emulator()
    monkeypatch.setattr(options, "DEFAULT_TARGETS", ("dg2", "bmg"))
    export_linear()
    assert "global block load" in run_page("emulator.md")


def test_extending(run_page):
    with mock.patch.dict(COMPOSITE_RULES), mock.patch.dict(TARGETS):
        run_page("extending.md")
        assert "vulkan-fp64" in TARGETS


@pytest.mark.parametrize(
    "name", [name for name in PAGES if f"test_{name[:-3].lower().replace('-', '_')}" not in globals()]
)
def test_a_page_that_needs_nothing_set_up(run_page, name):
    run_page(name)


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
    listed = re.findall(r"\]\(docs/\w+/(.*?)\)", sections(PAGES["README.md"])["The manual"])
    assert sorted([*listed, "README.md"]) == sorted(PAGES)


def test_the_source_names_only_pages_that_exist():
    files = [*ROOT.glob("xpuc/**/*.py"), *ROOT.glob("benchmarks/**/*.py")]
    assert {name for file in files for name in re.findall(r"docs/\w+/([\w-]+\.md)", file.read_text())} <= {
        *PAGES
    }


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
    own = [name for name in vars(kind) if not name.startswith("_")]
    fields = getattr(kind, "__dataclass_fields__", ())
    return [name for name in (*own, *stored) if name not in fields]


PUBLIC = {f"xpuc.{name}": getattr(xpuc, name) for name in xpuc.__all__ if name != "__version__"} | {
    "xpuc.torch.distributed.DataParallel": DataParallel
}


@pytest.mark.parametrize(("name", "public"), [*PUBLIC.items(), ("xpuc.LanguageModel", Generation)])
def test_the_api_reference_is_complete(name, public):
    text = " ".join(sections(PAGES["api.md"])[f"`{name}`"].split())
    if inspect.isfunction(public) or public in (xpuc.Entry, DataParallel):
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
