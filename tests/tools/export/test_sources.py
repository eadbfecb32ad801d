"""The command, the files that it writes, and their declarations against the real headers."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers.c_export import RUNTIME
from tests.helpers.headers import assert_matches_headers
from tests.helpers.manual import PAGES, blocks, run_examples, shows
from tests.helpers.tools import require_program
from tests.tools.export.conftest import RELEASED
from xpuc.runtime.drivers.level_zero import abi
from xpuc.tools.export.data import checksum_of


def test_only_an_earlier_export_is_written_over(cli):
    shutil.copy(RELEASED / "stateful.xpu", "net.xpu")
    for _ in range(2):
        assert (
            "out/net.h and its library's sources, for cpu, intel-gpu" in cli("export net.xpu -o out").stdout
        )
    assert cli("export net.xpu -o out --target cpu").stdout.endswith("for cpu\n")
    Path("CMakeLists.txt").write_text("mine")
    for arguments, message in [
        ("-o .", "has CMakeLists.txt, which the export would overwrite"),
        ("-o out --name other", "would overwrite"),
        ("-o net.xpu", "cannot make the folder"),
        ("-o new --name 1st", "is no name in C"),
        ("-o new --target vulkan", "cannot run the variant vulkan"),
        ("-o new --target bmg", "has no variant for the target 'bmg'"),
    ]:
        assert message in cli(f"export net.xpu {arguments}", 1).stderr
    assert Path("CMakeLists.txt").read_text() == "mine" and not Path("new").exists()


def test_the_checksum_spans_pieces():
    data, sums = np.random.default_rng(0).bytes(2**18 + 7), [0] * 4
    for word in np.frombuffer(data + b"\0", "<u4").tolist():
        for order in range(4):
            word = sums[order] = (sums[order] + word) % 2**64
    folded = sum(each * 0x9E3779B97F4A7C15**power for power, each in enumerate(reversed(sums)))
    assert checksum_of(np.frombuffer(data, np.uint8)) == folded % 2**64


def _declared_facts(header, tmp_path):
    """The values that one of our headers gives its constants, and the layouts of its structs."""
    text = re.sub(r"/\*.*?\*/", "", (RUNTIME / header).read_text(), flags=re.DOTALL)
    facts = re.findall(r"\b((?:ZEL?|CL)_\w+|kDL\w+) (?:=|0x)", text)
    for body, names in re.findall(r"typedef struct \{([^}]*)\} ([^;]*);", text):
        members = re.findall(r"(\w+)(?:\[\d+\])?[,;]", body.replace("CHAINED", "stype, pNext"))
        for name in re.findall(r"\b(?:ze_|DL)\w+", names):
            facts += [f"sizeof({name})", *(f"offsetof({name}, {each})" for each in members)]
            facts += [f"sizeof((({name} *)0)->{each})" for each in members]
    # No package has Intel's own header. Python's declarations of that part are tried on its driver.
    facts = [fact for fact in facts if not re.search("(?i)_intel_device", fact)]
    lines = "".join(f'printf("%lld\\n", (long long)({fact}));' for fact in facts)
    source = (
        f'#include <stddef.h>\n#include <stdio.h>\n#include "{RUNTIME / header}"\nint main() {{ {lines} }}'
    )
    command = [require_program("cc"), "-x", "c", "-", "-o", tmp_path / "facts"]
    subprocess.run(command, input=source, text=True, check=True)
    return dict(zip(facts, map(int, subprocess.check_output(tmp_path / "facts").split()), strict=True))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("level_zero_api.h", "level_zero/loader/ze_loader.h"),
        ("opencl_api.h", "CL/opencl.h"),
        ("dlpack.h", str(Path(torch.__file__).with_name("include") / "ATen" / "dlpack.h")),
    ],
    ids=["level_zero", "opencl", "dlpack"],
)
def test_declarations_match_the_headers(ours, theirs, tmp_path):
    facts = _declared_facts(ours, tmp_path)
    assert len(facts) > 25

    def preprocessed(source):
        return subprocess.check_output(
            ["cc", "-E", "-P", "-w", "-x", "c", "-"], input=source, text=True, stderr=subprocess.DEVNULL
        )

    real = preprocessed(f"#include <{theirs}>")
    for name, parameters in re.findall(
        r"\(\*(\w+)\)\(([^)]*)\)", preprocessed(f'#include "{RUNTIME / ours}"')
    ):
        [wanted] = re.findall(rf"\b{name}\s*\(([^;]*)\)\s*;", real)
        wanted = re.sub(r"void \(\s*\*\s*(\w+)\)\([^)]*\)", r"void *\1", wanted)
        for own, other in zip(parameters.split(","), wanted.split(","), strict=True):
            c_type = re.fullmatch(r"\s*(.*\W)\w+\s*", other, re.DOTALL)[1].strip()
            facts[f"sizeof({c_type}) == sizeof({own}) /* {name} */"] = 1
    assert_matches_headers([theirs], constants=facts)


def test_intels_extension_is_declared_as_in_python():
    text = (RUNTIME / "level_zero_api.h").read_text()
    assert f"DP_EXP_PROPERTIES = {abi.ze_intel_device_module_dp_exp_properties_t.TAG:#x}," in text
    assert f"EXP_FLAG_DPAS = {abi.ZE_INTEL_DEVICE_MODULE_EXP_FLAG_DPAS}," in text


def test_the_manuals_program(tmp_path, monkeypatch):
    """Its commands run with nothing in the environment that leads to Python."""
    monkeypatch.chdir(tmp_path)
    page = PAGES["c-export.md"]
    session, texts = run_examples(page), blocks(page)
    Path("main.cpp").write_text(dict(texts)["cpp"])
    Path("CMakeLists.txt").write_text(dict(texts)["cmake"])
    tools = {str(Path(require_program(name)).parent) for name in ("cmake", "c++", "make")}
    flags = "-Wall -Wextra -Werror"
    environment = {"PATH": ":".join([*tools, "/usr/bin"]), "CFLAGS": flags, "CXXFLAGS": flags}
    [script] = [text for language, text in texts if language == "sh" and "build/main" in text]
    done = subprocess.run(["sh", "-ec", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    wanted = session["model"](torch.arange(1.0, 9).view(2, 4)).argmax(1)
    assert shows(done.stdout, f"row 0: class {wanted[0]}\nrow 1: class {wanted[1]}")

    [library] = Path("build").rglob("libclassifier.so")
    assert library.stat().st_size < 200_000
    assert (
        re.findall(r"NEEDED.*\[(.*)\]", subprocess.check_output(["readelf", "-d", library], text=True))[0]
        == "libc.so.6"
    )
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", "-j", library], text=True).split()
    assert symbols and all(name.startswith("classifier_") for name in symbols)
