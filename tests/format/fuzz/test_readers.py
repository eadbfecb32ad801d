"""A spoiled file is refused with an `XpucError`, or else what is read from it is what was written."""

import io
import json
import shutil
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.format.fuzz.mutations import fuzzed, spoiled_bytes, spoiled_json
from tests.helpers.archives import members_of, renew_checksums, write_members
from tests.runtime.fake import KERNELS
from tests.runtime.fixtures import machine
from tests.runtime.models import branching
from xpuc import Artifact, XpucError, load_compiled
from xpuc.format.arrays import read_arrays
from xpuc.format.artifact import gather_weights
from xpuc.format.pipelines import Language, Training
from xpuc.format.safetensors import read_tensors
from xpuc.pipelines.tokenizer import Tokenizer
from xpuc.pipelines.training.model import read_checkpoint, saved_weights
from xpuc.support import interrupts
from xpuc.targets.tuning import merged, read_tuning
from xpuc.tools.report.document import render_page
from xpuc.tools.summary import format_summary, summarize

__all__ = ["machine"]

RELEASED = Path(__file__).parents[2] / "released" / "0.1.0"
MANIFEST, CHECKSUMS = "manifest.json", "checksums.json"


def write(path, content):
    path.unlink(missing_ok=True)  # The old file may still be mapped.
    path.write_bytes(content)
    return path


def assert_same_model(found, saved):
    """A whole variant may be missing, and what is only for people may differ."""
    shared = {"tools": {}, "options": {}, "variants": ()}
    assert replace(found.manifest, **shared) == replace(saved.manifest, **shared)
    assert all(variant in saved.manifest.variants for variant in found.manifest.variants)
    assert found.modules.items() <= saved.modules.items()
    np.testing.assert_equal(dict(found.weights), dict(saved.weights))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("fuzz") / "saved.xpu"
    Artifact.load(RELEASED / "stateful.xpu").save(path)
    return path, Artifact.load(path)


@fuzzed
@given(data=st.data())
def test_an_artifact_with_spoiled_bytes(saved, tmp_path, data):
    path, artifact = saved
    content = data.draw(
        spoiled_bytes(data.draw(st.sampled_from([path, RELEASED / "stateful.xpu"])).read_bytes())
    )
    with suppress(XpucError):
        assert_same_model(Artifact.load(write(tmp_path / "spoiled.xpu", content)), artifact)


@fuzzed
@given(data=st.data())
def test_an_artifact_zipped_again_with_a_spoiled_member(saved, tmp_path, data):
    path, artifact = saved
    members = members_of(path)
    name = data.draw(st.sampled_from([MANIFEST, CHECKSUMS]) | st.sampled_from(list(members)))
    members[name] = data.draw((spoiled_json if name.endswith(".json") else spoiled_bytes)(members[name]))
    write_members(tmp_path / "spoiled.xpu", members)
    with suppress(XpucError):
        assert_same_model(Artifact.load(tmp_path / "spoiled.xpu"), artifact)


@pytest.mark.parametrize("name", ["dynamic", "stateful", "quantized", "matrix", "training"])
@fuzzed
@given(data=st.data())
def test_a_spoiled_artifact_that_has_no_checksums(machine, monkeypatch, tmp_path, name, data):
    """It may load. The fake device then holds each allocation, transfer and launch to the protocol."""
    monkeypatch.setitem(KERNELS, "xpuc_kernel", lambda *arguments: None)
    machine.opened.clear()
    members = members_of(RELEASED / f"{name}.xpu")
    document = json.loads(members[MANIFEST])
    (variant,) = document["variants"] = [
        each for each in document["variants"] if each["target"] in ("intel-gpu", "dg2")
    ]
    members[MANIFEST] = json.dumps(document)
    member = data.draw(
        st.sampled_from([MANIFEST] * 8 + [variant["kernels"][0]["module"], "weights.safetensors"])
    )
    members[member] = data.draw((spoiled_json if member == MANIFEST else spoiled_bytes)(members[member]))
    write_members(tmp_path / "spoiled.xpu", members)
    with suppress(XpucError), np.errstate(all="ignore"):
        artifact = Artifact.load(tmp_path / "spoiled.xpu")
        assert format_summary(summarize(artifact))
        if name != "matrix":
            with load_compiled(artifact) as model, np.load(RELEASED / f"{name}.npz") as arrays:
                model.state_dict()
                model(*(array for key, array in arrays.items() if key.startswith("0.input")))


@fuzzed
@given(data=st.data())
def test_spoiled_instructions_with_new_checksums(machine, monkeypatch, tmp_path, data):
    """They may load and run. A loop may have become endless, and is then stopped as by Ctrl-C."""
    turns = iter(range(300))

    def allow():
        if next(turns, None) is None:
            raise KeyboardInterrupt

    monkeypatch.setattr(interrupts, "allow", allow)
    monkeypatch.setitem(KERNELS, "add", lambda *arguments: None)
    monkeypatch.setitem(KERNELS, "copy", lambda *arguments: None)
    monkeypatch.setitem(KERNELS, "gather", lambda *arguments: None)
    machine.opened.clear()
    branching().save(path := tmp_path / "spoiled.xpu")
    members = members_of(path)
    document = json.loads(members[MANIFEST])
    holder = data.draw(st.sampled_from([document["variants"][0]["programs"]] * 3 + [document["signatures"]]))
    holder["main"] = json.loads(data.draw(spoiled_json(json.dumps(holder["main"]))))
    members[MANIFEST] = json.dumps(document).encode()
    renew_checksums(members)
    write_members(path, members)
    with suppress(XpucError, KeyboardInterrupt):
        artifact = Artifact.load(path)
        assert format_summary(summarize(artifact)) and render_page(artifact, "", {}, None)
        with load_compiled(artifact) as model:
            model(np.ones(9, "f4"), np.array([data.draw(st.sampled_from([0, 7, -1]))]))


@cache
def released(name):
    return Artifact.load(RELEASED / f"{name}.xpu")


@pytest.mark.parametrize("name", ["language", "training"])
@fuzzed
@given(data=st.data())
def test_spoiled_settings_of_a_pipeline(name, data):
    kind = {"language": Language, "training": Training}[name]
    member = released(name).modules[kind.member]
    with suppress(ValueError):
        settings = kind.of({kind.member: data.draw(spoiled_json(member) | spoiled_bytes(member))})
        assert kind.of(settings.as_members()).as_members() == settings.as_members()


def spoiled_safetensors(content):
    end = 8 + int.from_bytes(content[:8], "little")
    headers = spoiled_json(content[8:end])
    return spoiled_bytes(content) | headers.map(
        lambda text: len(text).to_bytes(8, "little") + text + content[end:]
    )


@fuzzed
@given(content=spoiled_safetensors((RELEASED / "external.xpu.safetensors").read_bytes()))
def test_spoiled_external_weights(tmp_path, content):
    """A file that has lost its mark is one that another tool may have written."""
    path = write(tmp_path / "external.xpu.safetensors", content)
    with suppress(XpucError):
        weights = gather_weights(Artifact.load(shutil.copy(RELEASED / "external.xpu", tmp_path)))
        if "xpuc.weights_digest" in read_tensors(path).metadata:
            np.testing.assert_equal(dict(weights), read_tensors(RELEASED / path.name).tensors)


@pytest.fixture(scope="module")
def step_state():
    return saved_weights(Artifact.load(RELEASED / "training.xpu").manifest)


@fuzzed
@given(content=spoiled_safetensors((RELEASED / "training.checkpoint").read_bytes()))
def test_a_spoiled_checkpoint(tmp_path, step_state, content):
    with suppress(XpucError):
        found = read_checkpoint(write(tmp_path / "spoiled", content), "AdamW", step_state)
        np.testing.assert_equal(found, read_tensors(RELEASED / "training.checkpoint").tensors)


TUNING = (RELEASED / "tuning.json").read_bytes()


@fuzzed
@given(content=spoiled_bytes(TUNING) | spoiled_json(TUNING))
def test_a_spoiled_tuning_file(tmp_path, content):
    with suppress(XpucError):
        tuning = merged({}, read_tuning(write(tmp_path / "spoiled.json", content)))
        assert all(isinstance(tile, str) for tiles in tuning.values() for tile in tiles.values())


TOKENIZER = members_of(RELEASED / "language.xpu")["tokenizer.json"]
PANICKING = {"normalizer": {"type": "Precompiled", "precompiled_charsmap": ""}}


@fuzzed
@given(content=spoiled_json(TOKENIZER))
@example(content=json.dumps(json.loads(TOKENIZER) | PANICKING).encode())
def test_a_spoiled_tokenizer(content):
    with suppress(XpucError):
        tokenizer = Tokenizer(content)
        tokens = tokenizer.encode("bad egg?", add_special_tokens=True)
        assert all(isinstance(piece, str) for piece in tokenizer.stream(tokens, [0, 99]))


def written(save, array):
    file = io.BytesIO()
    save(file, array)
    return file.getvalue()


ARRAY_FILES = [written(save, np.ones((2, 3), "f4")) for save in (np.save, np.savez, np.savez_compressed)]


@fuzzed
@given(content=st.one_of(list(map(spoiled_bytes, ARRAY_FILES))))
def test_a_spoiled_file_of_arrays(tmp_path, content):
    with suppress(XpucError):
        found = read_arrays(write(tmp_path / "spoiled.npy", content))
        assert all(
            isinstance(each, np.ndarray) for each in (found.values() if isinstance(found, dict) else [found])
        )
