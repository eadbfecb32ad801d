"""Format 1 is checked by its own rules, and then becomes format 2."""

import json
import shutil
import zlib
from pathlib import Path

import pytest

from tests.helpers.archives import members_of, rewrite, set_in_manifest
from xpuc import Artifact, XpucError
from xpuc.format.pipelines import Language, Training
from xpuc.format.sizes import evaluate

RELEASED = Path(__file__).parents[1] / "released"
LAUNCH = "variants.1.programs.main.launches.0"


@pytest.fixture
def copy(tmp_path):
    return lambda name, folder="format-1": Path(shutil.copy(RELEASED / folder / f"{name}.xpu", tmp_path))


@pytest.mark.parametrize("folder", ["0.1.0", "0.2.0", "format-1"])
def test_saving_again_keeps_every_launch_and_setting(copy, tmp_path, folder):
    for name, kind in (("language", Language), ("training", Training)):
        old = json.loads(members_of(copy(name, folder))["manifest.json"])
        Artifact.load(tmp_path / f"{name}.xpu").save(tmp_path / "new.xpu")
        members = members_of(tmp_path / "new.xpu")
        new = json.loads(members["manifest.json"])
        old[name].pop("settings", None)
        assert (new["format_version"], json.loads(members[kind.member])) == (2, old[name]) and name not in new
        for before, after in zip(old["variants"], new["variants"], strict=True):
            for entry, program in before["programs"].items():
                launches = program.pop("launches")
                for launch in launches:
                    launch |= {
                        "op": "launch",
                        "scalars": launch["scalars"] + [0] * launch.pop("sliceable", 0),
                    }
                assert after["programs"][entry] == program | {"instructions": launches}


@pytest.mark.parametrize(
    ("name", "place", "value", "part"),
    [
        ("dynamic", f"{LAUNCH}.groups.0", 1, "manifest.json#intel-gpu"),
        ("dynamic", "signatures.main.symbols.0.upper", 99, "manifest.json"),
        ("dynamic", "checksums", {}, ".*"),
        ("language", "language.chat_template", "{{ 1 }}", "manifest.json"),
        ("training", "training.learning_rates.0", 0.5, "manifest.json"),
    ],
)
def test_an_altered_manifest_is_refused(copy, name, place, value, part):
    set_in_manifest(path := copy(name), place, value)
    with pytest.raises(XpucError, match=f"is damaged: {part} has changed since it was saved"):
        Artifact.load(path)


def test_an_altered_member_is_refused(copy):
    rewrite(path := copy("language"), lambda members: members.update({"generation.json": b"{ }"}))
    with pytest.raises(XpucError, match=r"generation\.json has changed since it was saved"):
        Artifact.load(path)


@pytest.mark.parametrize("name", ["dynamic", "language", "training", "matrix"])
def test_unknown_fields_pass_whether_or_not_the_checksums_cover_them(copy, name):
    path = copy(name)
    manifest = Artifact.load(path).manifest
    set_in_manifest(path, "variants.0.later", 1)
    assert Artifact.load(path).manifest == manifest
    document = json.loads(members_of(path)["manifest.json"])
    text = json.dumps(variant := document["variants"][0], separators=(",", ":"), sort_keys=True)
    renewed = {f"manifest.json#{variant['target']}": zlib.crc32(text.encode())}
    set_in_manifest(path, "checksums", document["checksums"] | renewed)
    assert Artifact.load(path).manifest == manifest


def test_a_constant_beyond_int64_keeps_its_value(copy):
    set_in_manifest(path := copy("dynamic", "0.1.0"), f"{LAUNCH}.flops", ["+", -(3**99), 2**63])
    flops = Artifact.load(path).manifest.variants[1].programs["main"].launches[0].flops
    assert evaluate(flops, {}) == 2**63 - 3**99


def test_a_file_cannot_pass_for_the_other_format(copy, tmp_path):
    Artifact.load(old := copy("stateful")).save(new := tmp_path / "new.xpu")
    for path, version in ((old, 2), (new, 1)):
        set_in_manifest(path, "format_version", version)
        with pytest.raises(XpucError, match="is damaged"):
            Artifact.load(path)
