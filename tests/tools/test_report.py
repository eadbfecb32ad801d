"""`xpuc inspect --html`, as a command and as a page in a browser."""

import json
import re
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

import xpuc
from tests.helpers.browser import Browser
from tests.runtime.models import affine, assemble, dynamic_echo, launch, signature, vector, with_variants
from xpuc.format.manifest import Buffer, Check, Fp64Site, Native, Program, Symbol, Weight
from xpuc.tools.measure import ceilings
from xpuc.tools.report.views import Lifetime, trace_plan

ODD = "\"'><img src=x onerror=alert(1)></title></svg></script><!--&amp;{0}\x1b[2J\x07\x9b\u202e\ud800é"
SHOWN = r"""'><img src=x onerror=alert(1)></title></svg></script><!--&amp;{0}\x1b[2J\x07\x9b\u202e\ud800é"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with closing(Browser(tmp_path_factory.mktemp("chromium"))) as opened:
        yield opened


@pytest.fixture
def show(cli, browser):
    """Opens an artifact's page. It must ask for nothing and leave the console empty."""

    def open_page(artifact, *options, name="model.xpu", **settings):
        artifact.save(name)
        cli(["inspect", name, "--html", "page.html", *options])
        browser.open("page.html", **settings)
        return browser

    yield open_page
    assert browser.requests == [Path("page.html").absolute().as_uri()]
    assert browser.complaints == []


def writing(kernel, buffers, nbytes):
    return replace(launch(kernel, buffers, 1), writes=((buffers[-1], nbytes),))


def relay():
    """a = copy(x); b = x + a, in half the bytes; y = copy(b), a quarter as large and where x was."""
    sizes = [("*", factor, "n") for factor in (16, 16, 8)]
    launches = (
        writing("copy", (0, 1), sizes[1]),
        writing("add", (0, 1, 2), sizes[2]),
        writing("copy", (2, 0), ("*", 4, "n")),
    )
    spec = signature([vector("x", "n", "float64")], [vector("y", "n")], symbols=(Symbol("n", 1, 1024),))
    return assemble(spec, [Buffer("arena", size) for size in sizes], Program(launches, (0,), (0,)))


def with_program(artifact, **changes):
    program = replace(artifact.manifest.variants[0].programs["main"], **changes)
    return with_variants(artifact, {"programs": {"main": program}})


def plan_of(artifact, **symbols):
    (variant,) = artifact.manifest.variants
    return trace_plan(variant, variant.programs["main"], artifact.manifest.signatures["main"], symbols)


def profile_of(artifact, **sizes):
    """As `xpuc profile` would print it, if launch i took i + 1 microseconds."""
    variant = artifact.manifest.variants[0]
    launches = [
        {
            "index": index,
            "kernel": variant.kernels[each.kernel].module,
            "schedule": variant.kernels[each.kernel].schedule,
            "operators": each.operators,
            "start_us": index * (index + 1) / 2,
            "time_us": index + 1,
            "flops": 0,
            "bytes": 0,
        }
        for index, each in enumerate(variant.programs["main"].launches)
    ]
    names = {"device": "cpu", "device_name": ODD, "target": variant.target, "entry": "main"}
    times = {"calls": 9, "call_us": 50.0, "ceilings": {"gflops": 100.0, "gbps": 10.0}}
    return {**names, **times, "sizes": sizes, "launches": launches}


def save_profile(report):
    Path("profile.json").write_text(json.dumps(report))
    return "--profile=profile.json"


def boxes(page, selector):
    """Left and right as shares of the picture's width, and top and height in pixels."""
    return page.each(
        selector,
        """{
            const box = e.getBoundingClientRect(), plot = e.closest(".plot").getBoundingClientRect();
            const [left, right] = [box.left, box.right].map(x => (x - plot.left) / plot.width);
            return [left, right, box.top - plot.top, box.height];
        }""",
    )


def oddly_named():
    spec = signature(
        [vector(ODD, ODD)],
        [vector(ODD, ODD)],
        symbols=(Symbol(ODD, 1, 4),),
        checks=(Check(ODD, "<", 9, ODD),),
    )
    step = replace(writing("add", (0, 1, 2), 16), operators=(ODD,), sources=(ODD, f"{ODD}:7 in {ODD}"))
    # A tensor's name in safetensors and a member's name are UTF-8.
    name = ODD.replace("\ud800", "")
    weight = Weight(name, "float32", (4,), "float32", aliases=(ODD,))
    buffers = [Buffer("arena", 16), Buffer("weight", 16, name), Buffer("arena", 16)]
    artifact = assemble(spec, buffers, Program((step,), (0,), (2,)), [weight], {name: np.ones(4, "f4")})
    (variant,) = artifact.manifest.variants
    changes = {
        "target": ODD,
        "kernels": tuple(replace(kernel, schedule=ODD) for kernel in variant.kernels),
        "notes": (ODD,),
        "fp64_sites": (Fp64Site(ODD, (ODD,), "emulated"),),
        "emulation_percent": 90,
    }
    artifact = with_variants(artifact, changes, {"target": f"{ODD}2", "features": (ODD,)})
    return replace(artifact, manifest=replace(artifact.manifest, tools={ODD: ODD}, options={ODD: ODD}))


def test_a_tensor_lives_from_its_writer_to_its_last_reader():
    plan = plan_of(relay(), n=10)
    assert plan.lifetimes == [
        Lifetime(0, 80, -1, 1, "input", "x"),
        Lifetime(1, 160, 0, 1),
        Lifetime(2, 80, 1, 2),
        Lifetime(0, 40, 2, 3, "output", "y"),
    ]
    assert plan.live_bytes() == [80, 240, 320, 120, 40]


def test_a_result_in_place_continues_its_tensor():
    launches = (writing("copy", (0, 1), 8), writing("add", (0, 1, 1), 8))
    plan = plan_of(with_program(relay(), instructions=launches, outputs=(1,)), n=1)
    assert plan.lifetimes[1:] == [Lifetime(1, 8, 0, 2, "output", "y")]


def test_the_picture_has_the_plans_geometry(show):
    page = show(relay())
    lanes, bars = boxes(page, ".lane"), boxes(page, ".bar")
    tall = lanes[0][3]
    assert [lane[3] for lane in lanes] == [tall, tall, tall / 2]
    assert all(upper[2] + upper[3] < lower[2] for upper, lower in pairwise(lanes))
    # Five steps: the upload, three launches and the download. A bar stands on the floor of its lane.
    expected = [(0, 0, 3, 1 / 2), (1, 1, 3, 1), (2, 2, 4, 1 / 2), (0, 3, 5, 1 / 4)]
    for bar, (lane, first, end, share) in zip(bars, expected, strict=True):
        floor = lanes[lane][2] + lanes[lane][3]
        assert bar == pytest.approx([first / 5, end / 5, floor - share * tall, share * tall], abs=0.002)
    heights = np.array([box[3] for box in boxes(page, ".live")])
    assert heights / heights.max() == pytest.approx([1 / 4, 3 / 4, 1, 3 / 8, 1 / 8], abs=0.01)
    assert boxes(page, "line.peak")[0][0] == pytest.approx(2.5 / 5, abs=0.002)
    assert page.each(".names .figure") == ["32.0 KiB", "16.0 KiB", "16.0 KiB", "8.0 KiB"]
    assert page.each(".sizes b") == ["n = 1024"]


def test_sizes_come_from_the_option_and_else_from_the_profile(show):
    profile = save_profile(profile_of(relay(), n=2))
    assert show(relay(), profile).each(".sizes b, .names .figure")[:2] == ["n = 2", "64 B"]
    assert show(relay(), profile, "--size=n=3").each(".sizes b, .names .figure")[:2] == ["n = 3", "96 B"]
    assert show(dynamic_echo()).each(".sizes b") == ["n = 64"]


def test_a_profile_is_drawn_and_ranked(show):
    page = show(relay(), save_profile(profile_of(relay(), n=2)))
    spans = [box[:2] for box in boxes(page, "#profile .bar")]
    assert np.allclose(spans, [(0, 1 / 6), (1 / 6, 3 / 6), (3 / 6, 1)], atol=0.002)
    rows = page.each("#profile tbody tr", "[...e.cells].slice(0, 4).map(cell => cell.firstChild.textContent)")
    assert rows == [["copy", "2", "4.0 us", "66.7%"], ["add", "1", "2.0 us", "33.3%"]]


def test_names_stay_text(show):
    artifact = oddly_named()
    profile = save_profile(profile_of(artifact, **{ODD: 4}))
    page = show(artifact, profile, name="<b>&amp;.xpu")
    assert page.evaluate("document.title").startswith("<b>&amp;.xpu")
    assert page.each("img, h1 *, [onerror]") == [] and len(page.each("script")) == 1
    places = "header dd, nav, .signature, #variants a, #variants .warning, #profile .note, #fp64 td, #weights"
    places += ", .variant h2, .sizes, .kernel small, .operators code, .sources div, .plot title"
    for place in places.split(", "):
        assert any(SHOWN in text for text in page.each(place)), place
    assert not re.search("[\x1b\x07\x9b\u202e]", Path("page.html").read_text("utf-8"))


def test_names_do_not_steer_the_terminal(cli):
    oddly_named().save("model.xpu")
    text, printed = cli("inspect model.xpu").stdout, cli("inspect model.xpu --json").stdout
    assert SHOWN in text and all(line.isprintable() for line in (text + printed).split("\n"))
    assert json.loads(printed)["inputs"][0]["name"] == ODD


def test_native_binaries(show):
    artifact = replace(affine(), modules={**affine().modules, "dg2/all.zebin": b"\x7fELF"})
    copy, add, gather = artifact.manifest.variants[0].kernels
    add = replace(add, native=Native("dg2/all.zebin", "add", "acm-g10", 8, 2048, 4096))
    page = show(with_variants(artifact, {"kernels": (copy, add, gather)}))
    (row,) = page.each("#v0-e0-k1", "e.innerText")
    assert all(fact in row for fact in ("SIMD 8", "spills 4.0 KiB", "acm-g10", "2.0 KiB local"))


def test_an_artifact_that_does_not_say_what_launches_write(show):
    page = show(affine())
    assert len(page.each(".bar")) == 2 and "compile the model again" in page.each("#v0-e0")[0]


def test_a_program_that_launches_nothing(show):
    page = show(with_program(relay(), instructions=()))
    assert [box[:2] for box in boxes(page, ".bar")] == [pytest.approx([0, 1], abs=0.002)]


def test_the_keyboard_reaches_a_folded_variant_without_scripts(show):
    page = show(with_variants(relay(), {}, {"target": "second"}), scripts=False)
    assert page.each(".variant", "e.open") == [True, False] and page.each("#filter", "e.hidden") == [True]
    for _ in page.each("nav a"):
        page.press("Tab")
    assert page.evaluate("document.activeElement.textContent") == "second"
    page.press("Enter")
    assert page.each(".variant .plot", "e.checkVisibility()") == [True, True]


def test_the_filter_hides_rows_until_a_link_needs_them(show):
    page = show(relay())
    page.each("#filter", "e.focus()")
    page.call("Input.insertText", text="ADD")
    assert page.each("#v0-e0 tbody tr:not([hidden])", "e.id") == ["v0-e0-k1", "v0-e0-l1"]
    page.each(".plot a[href$=l2]", "e.dispatchEvent(new MouseEvent('click', {bubbles: true}))")
    assert page.each("#v0-e0-l2", "e.checkVisibility()") == [True]


def test_a_long_program_on_a_narrow_dark_screen(show):
    launches = tuple(writing("copy", (step % 2, 1 - step % 2), 4) for step in range(1500))
    artifact = with_variants(
        with_program(relay(), instructions=launches), *({"target": name} for name in "ab")
    )
    page = show(artifact, width=360, scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.each("body", "getComputedStyle(e).backgroundColor") == ["rgb(16, 20, 26)"]
    assert len(page.each(".bar", "0")) == 2 * 1501 and Path("page.html").stat().st_size < 2 * 2**20
    assert page.each("a", "!!document.querySelector(e.getAttribute('href'))").count(False) == 0
    page.each("#v0-e0 figcaption input", "e.click()")
    assert page.each("#v0-e0 .plot", "e.clientWidth")[0] > 10 * 1500


class Whiten(torch.nn.Module):
    def forward(self, x, weight):
        first = x @ weight
        second = first.relu() @ weight
        return second.double().exp().sum(0)


def test_a_compiled_model_with_its_own_profile(show, cli, monkeypatch):
    monkeypatch.setattr("xpuc.tools.measure.timing.measure_ceilings", lambda _: ceilings.Ceilings(1, 1))
    artifact = xpuc.compile(Whiten(), (torch.ones(8, 32), torch.ones(32, 32)), targets=["cpu"])
    artifact.save("model.xpu")
    Path("profile.json").write_text(cli("profile model.xpu --device cpu --calls 1 --json").stdout)
    page = show(artifact, "--profile=profile.json")

    line = Whiten.forward.__code__.co_firstlineno
    launches = artifact.manifest.variants[0].programs["main"].launches
    assert f"test_report.py:{line + 2} in Whiten.forward" in launches[1].sources
    assert f"test_report.py:{line + 1} in Whiten.forward" not in launches[1].sources
    assert page.each("#v0-e0-l0 .sources")[0].startswith(f"test_report.py:{line + 1}")
    assert page.each("#fp64 td.sources") == [f"test_report.py:{line + 3} in Whiten.forward"]
    assert len(page.each("#profile .bar")) == len(launches)
    x, weight, first, *_, result = plan_of(artifact).lifetimes
    assert [(each.nbytes, each.last) for each in (x, weight, first)] == [(1024, 0), (4096, 1), (1024, 1)]
    assert (result.nbytes, result.role) == (32 * 8, "output")


@pytest.mark.parametrize(
    "text",
    ["", "\x00PK", "[]", "null", '{"traceEvents": []}', "[" * 100_000],
    ids=["empty", "binary", "list", "null", "trace", "deep"],
)
def test_a_file_that_is_no_profile(cli, text):
    relay().save("model.xpu")
    Path("profile.json").write_text(text)
    Path("page.html").write_text("kept")
    stderr = cli("inspect model.xpu --html page.html --profile profile.json", status=1).stderr
    assert "profile.json is not a profile" in stderr and Path("page.html").read_text() == "kept"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"call_us": float("nan")}, "is not a profile"),
        ({"sizes": {"n": "2"}}, "is not a profile"),
        ({"launches": [3]}, "is not a profile"),
        ({"target": "dg2"}, "another artifact: this one has no variant 'dg2'"),
        ({"entry": "step"}, "no entry point 'step'"),
        ({"sizes": {}}, "other dynamic dimensions"),
        ({"sizes": {"n": 5000}}, "n = 5000, and this one takes 1 <= n <= 1024"),
        ({"launches": []}, "the number of launches is 0, and here it is 3"),
        ({"launches": profile_of(relay())["launches"][::-1]}, "launch 0 differs"),
    ],
)
def test_a_profile_that_does_not_fit(cli, changes, message):
    relay().save("model.xpu")
    option = save_profile(profile_of(relay(), n=2) | changes)
    assert message in cli(f"inspect model.xpu --html page.html {option}", status=1).stderr


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("--html model.xpu", 1, "would overwrite"),
        ("--html link.html", 1, "would overwrite"),
        ("--html profile.json --profile profile.json", 1, "would overwrite"),
        ("--html missing/page.html", 1, "there is no folder"),
        ("--html page.html --size m=1", 1, "no dynamic dimension 'm'"),
        ("--html page.html --size n=0", 1, "n cannot be 0"),
        ("--profile profile.json", 2, "--profile needs --html"),
    ],
)
def test_a_refusal_leaves_every_file_as_it_was(cli, options, status, message):
    relay().save("model.xpu")
    save_profile(profile_of(relay(), n=2))
    Path("link.html").symlink_to("model.xpu")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in cli(f"inspect model.xpu {options}", status=status).stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_the_page_needs_no_extra_and_leaves_the_json_alone(cli):
    affine().save("model.xpu")
    code = "import sys; sys.modules.update(torch=None, jinja2=None); import xpuc.cli; xpuc.cli.main()"
    command = [sys.executable, "-c", code, "inspect", "model.xpu", "--json", "--html", "page.html"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == cli("inspect model.xpu --json").stdout
    assert Path("page.html").read_text().startswith("<!doctype html>")
