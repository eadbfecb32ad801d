"""A small file cannot take much memory or time."""

import json
import struct
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from tests.helpers.archives import members_of
from tests.runtime.models import affine
from xpuc import Artifact, XpucError
from xpuc.format import schema
from xpuc.format.manifest import Tree

ROOT = Path(__file__).parents[2]
SOUND = members_of(ROOT / "tests" / "released" / "0.1.0" / "stateful.xpu")
MANIFEST, MODULE, MIB = "manifest.json", "cpu/main_0.spv", 2**20

# The limit on recursion is as some programs set it: Python's JSON parser would then overflow the stack.
UNDER_A_CAP = """
import resource, sys, xpuc
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 200 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
sys.setrecursionlimit(10**7)
for path in sys.argv[1:]:
    try:
        print(xpuc.Artifact.load(path))
    except xpuc.XpucError as error:
        print(error.message)
"""


def zipped(path, member, content, listed_size=None):
    with zipfile.ZipFile(path, "w") as archive:
        for name, each in (SOUND | {member: content}).items():
            archive.writestr(name, each, zipfile.ZIP_DEFLATED if name == member else zipfile.ZIP_STORED)
    return path if listed_size is None else relisted(path, path, member, listed_size)


def relisted(source, path, member, size):
    content = bytearray(source.read_bytes())
    struct.pack_into("<I", content, content.rindex(member.encode()) - 46 + 24, size)
    path.write_bytes(content)
    return path


def with_work(text):
    return SOUND[MANIFEST].replace(b'"work":', b'"work":' + text + b',"was":', 1)


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_bombs_are_refused_under_a_cap_on_memory_and_time(tmp_path):
    bomb = zipped(tmp_path / "bomb", MODULE, bytes(120 * MIB))
    deep = b'["+",' * 10**6 + b"1" + b"]" * 10**6
    cases = {
        bomb: "unpack to 125,",
        relisted(bomb, tmp_path / "understated", MODULE, 1000): "Bad CRC-32",
        zipped(tmp_path / "long", MANIFEST, b"{}", listed_size=2**31): "and the limit is 134,217,728",
        zipped(tmp_path / "many", MANIFEST, b"[" + b"[]," * 6 * 10**6 + b"0]"): "brackets and commas",
        zipped(tmp_path / "deep", MANIFEST, with_work(deep)): "nested more than 200 deep",
        zipped(tmp_path / "digits", MANIFEST, with_work(b"9" * 10**6)): "is not valid JSON",
        zipped(tmp_path / "power", MANIFEST, with_work(b'["*"' + b",99999" * 10**5 + b"]")): "could exceed",
    }
    # Each symbol follows from the next, and none has bounds.
    chain = [["+", f"s{n}", f"s{n + 1}"] for n in range(20_000)] + ["s20000"]
    chained = SOUND[MANIFEST].replace(b'"shape":[3]', b'"shape":' + json.dumps(chain).encode(), 1)
    cases[zipped(tmp_path / "chain", MANIFEST, chained)] = "a symbol has no bounds"
    header = b'{"a":' + deep + b"}"
    with zipfile.ZipFile(tmp_path / "header", "w") as archive:
        for name, content in (
            SOUND | {"weights.safetensors": struct.pack("<Q", len(header)) + header}
        ).items():
            archive.writestr(name, content)
    cases[tmp_path / "header"] = "its header is nested more than 200 deep"

    command = [sys.executable, "-c", UNDER_A_CAP, *cases]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    for line, message in zip(done.stdout.splitlines(), cases.values(), strict=True):
        assert "is damaged" in line and message in line


def nested(levels):
    artifact = affine()
    signature = artifact.manifest.signatures["main"]
    size = 1
    for _ in range(levels):
        size = ("max", size, 0)
    signatures = {"main": replace(signature, result=Tree("size", size=size))}
    return replace(artifact, manifest=replace(artifact.manifest, signatures=signatures))


def test_the_deepest_manifest_loads_and_a_deeper_one_is_not_saved(tmp_path):
    levels = schema.DEEPEST - 4
    nested(levels).save(tmp_path / "model.xpu")
    assert repr(Artifact.load(tmp_path / "model.xpu").manifest.signatures["main"]).count("max") == levels
    with pytest.raises(XpucError, match="could not be loaded again: its manifest is nested"):
        nested(levels + 1).save(tmp_path / "model.xpu")


def test_brackets_in_strings_are_not_nesting():
    document = {'\\"[' * 300 + "\\": ["{" * 300, '"', "", "[" * 300]}
    assert schema.parse_document(json.dumps(document).encode(), "it") == document
