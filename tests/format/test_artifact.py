"""The stored form of an artifact."""

import json
import math
import os
import random
import tracemalloc
import zipfile
import zlib
from dataclasses import asdict, replace

import numpy as np
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_array_equal

from tests.helpers.archives import rewrite, set_in_manifest
from tests.runtime.models import (
    MODULES,
    accumulator,
    affine,
    branching,
    doubler,
    dynamic_echo,
    echo,
    sequence,
    vector,
    with_variants,
)
from xpuc import Artifact, XpucError, load_compiled
from xpuc.format.manifest import Tree, Weight

pytestmark = pytest.mark.usefixtures("machine")

X = np.arange(4, dtype="f4")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle 1.xpu"


def constants():
    values = (True, False, 0, 2**70, 1.0, -0.0, math.inf, math.nan, "inf", "", None)
    return echo(vector("x"), result=sequence("list", *(Tree("constant", value=value) for value in values)))


@pytest.mark.parametrize("make", [affine, accumulator, doubler, dynamic_echo, constants, branching])
def test_what_is_saved_is_loaded(path, make):
    artifact = make()
    artifact.save(path)
    loaded = Artifact.load(path)
    assert repr(asdict(loaded.manifest)) == repr(asdict(artifact.manifest))  # This tells True from 1.
    assert loaded.modules == artifact.modules
    assert loaded.weights.keys() == artifact.weights.keys()
    for name, array in artifact.weights.items():
        assert_array_equal(loaded.weights[name], array, strict=True)


def test_the_format_is_spelled_as_documented(path):
    dynamic_echo().save(path)
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        assert archive.namelist() == [
            "manifest.json",
            *sorted(MODULES),
            "checksums.json",
            "weights.safetensors",
        ]
        document = json.loads(archive.read("manifest.json"))
        crcs = {name: zlib.crc32(archive.read(name)) for name in set(archive.namelist()) - {"checksums.json"}}
        assert json.loads(archive.read("checksums.json")) == crcs
    assert document["format_version"] == 2
    assert document["signatures"]["main"] == {
        "inputs": [{"name": "x", "dtype": "float32", "shape": ["n"]}],
        "outputs": [{"name": "output0", "dtype": "float32", "shape": ["n"]}],
        "arguments": {"kind": "dict", "keys": ["x"], "children": [{"kind": "tensor"}]},
        "result": {"kind": "tensor"},
        "symbols": [{"name": "n", "lower": 0, "upper": None}],
    }
    size = ["*", 4, "n"]
    launch = {"kernel": 0, "buffers": [0, 1], "scalars": [size, 0], "groups": [size, 1, 1], "barrier": True}
    assert document["variants"][0]["programs"] == {
        "main": {"instructions": [{"op": "launch", **launch}], "inputs": [0], "outputs": [1]}
    }


def test_the_weights_are_safetensors_and_are_read_only(path):
    affine().save(path)
    with zipfile.ZipFile(path) as archive:
        tensors = safetensors.torch.load(archive.read("weights.safetensors"))
    assert (tensors["narrow"].dtype, tensors["narrow"].tolist()) == (torch.bfloat16, [[0, 2, 4], [1, 3, 5]])
    arrays = Artifact.load(path).weights.values()
    assert all(array.flags.aligned and not array.flags.writeable for array in arrays)
    content = path.read_bytes()
    assert content.index(np.array(7).tobytes(), content.index(b'{"steps"')) % 64 == 0


def test_the_bytes_depend_on_the_content_alone(path, monkeypatch):
    affine().save(path)
    first = path.read_bytes()
    monkeypatch.setattr("time.time", lambda: 2e9)
    Artifact.load(path).save(path)
    assert path.read_bytes() == first


def test_saving_holds_one_weight_at_a_time(path):
    arrays = {f"w{i}": np.zeros((512, 512), "f4").T for i in range(16)}
    weights = tuple(Weight(name, "float32", (512, 512), "float32") for name in arrays)
    artifact = dynamic_echo()
    artifact = replace(artifact, manifest=replace(artifact.manifest, weights=weights), weights=arrays)
    tracemalloc.start()
    artifact.save(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3 * 2**20


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize(
    ("failure", "raised"),
    [(OSError(28, "No space left"), XpucError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_save_leaves_the_old_files(path, monkeypatch, external, failure, raised):
    affine().save(path, external_weights=external)
    before = {file: file.read_bytes() for file in path.parent.iterdir()}

    def fail(_):
        raise failure

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        accumulator().save(path, external_weights=external)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


def test_saving_keeps_permissions_and_links(path, tmp_path):
    (tmp_path / "plain").touch()
    affine().save(path)
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(0o600)
    link = tmp_path / "link.xpu"
    link.symlink_to(path)
    accumulator().save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert "total" in Artifact.load(path).weights


@pytest.mark.parametrize(("name", "message"), [("", "not a regular file"), ("no/model.xpu", "no folder")])
def test_a_place_that_cannot_be_written_is_named(tmp_path, name, message):
    with pytest.raises(XpucError, match=message):
        affine().save(tmp_path / name)


def test_a_missing_or_foreign_file_is_named(path):
    with pytest.raises(XpucError, match="does not exist"):
        load_compiled(path)
    with pytest.raises(XpucError, match="cannot read"):
        load_compiled(path.parent)
    with pytest.raises(XpucError, match="expected the path of a file, not NoneType"):
        load_compiled(None)
    for write in (path.touch, lambda: path.write_text("<html>" * 99), lambda: torch.save({}, path)):
        write()
        with pytest.raises(XpucError, match="is not an xpuc artifact"):
            load_compiled(path)


def test_a_cut_off_file_is_named(path):
    affine().save(path)
    content = path.read_bytes()
    for length in range(50, len(content), 13):
        path.write_bytes(content[:length])
        with pytest.raises(XpucError, match="cut off"):
            load_compiled(path)


@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_an_altered_byte_raises_nothing_but_xpuc_error(path, stride):
    affine().save(path)
    content, refused = path.read_bytes(), 0
    generator = random.Random(0)
    for place in range(0, len(content), stride):
        altered = bytearray(content)
        altered[place] ^= generator.randrange(1, 256)
        path.write_bytes(altered)
        try:
            Artifact.load(path)
        except XpucError:
            refused += 1
    assert refused > len(content) // stride // 2


@pytest.mark.parametrize("member", ["intel-gpu/add.spv", "weights.safetensors"])
def test_a_missing_member_is_named(path, member):
    affine().save(path)
    rewrite(path, lambda members: members.pop(member))
    with pytest.raises(XpucError, match=f"no member {member}"):
        load_compiled(path)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("format_version", 3, "format version 3, and this xpuc reads up to 2"),
        ("format_version", "1", "not an xpuc artifact"),
        ("variants", [], "no variant"),
        ("variants.0", {}, r"manifest.variants\[0\]: .* missing required field `target`"),
        ("variants.0.flavour", 7, "flavour: expected `str`, got `int`"),
        ("variants.0.features", "int4", "features: expected `array`, got `str`"),
        ("options.precision", [], r"manifest.options.*: it cannot be \[\]"),
        ("variants.0.kernels.0.group_size", True, r"kernels\[0\].group_size: expected `int`, got `bool`"),
        ("variants.0.buffers.0.name", "other", "unknown weight 'other'"),
        ("variants.0.buffers.0.nbytes", 8, "'table' overflows its buffer"),
        ("variants.0.buffers.3.nbytes", 8, "16 bytes do not fit buffer 3"),
        ("variants.0.buffers.3.nbytes", ["eval", 1], "nbytes: a size cannot be"),
        ("variants.0.buffers.3.nbytes", ["%", 8, 3, 2], "nbytes: a size cannot be"),
        ("variants.0.buffers.3.nbytes", True, "nbytes: a size cannot be True"),
        ("variants.0.buffers.3.nbytes", ["//", 1, 0], "divides by zero"),
        ("variants.0.programs.main.instructions.0.kernel", 3, "no kernel 3"),
        ("variants.0.programs.main.instructions.0.buffers.0", -1, "no buffer -1"),
        ("variants.0.programs.main.instructions.0.groups", [1, 1], "groups: expected `array` of length 3"),
        ("variants.0.programs.main.instructions.0.scalars.0", "n", "depends on 'n'"),
        ("variants.0.programs.main.updates.0.state", 0, "what is not state"),
        ("variants.0.programs.main.outputs", [1], "outputs are not its signature's"),
        ("signatures.main.inputs.0.dtype", "object", "unknown dtype 'object'"),
        ("signatures.main.arguments.keys", [], "one key a child"),
        ("signatures.main.result.children.0.index", 2, "no output 2"),
        ("weights.0.shape", [1], r"'table' is not float32\[1\]"),
    ],
)
def test_a_manifest_that_is_wrong_is_refused(path, machine, place, value, message):
    accumulator().save(path)
    set_in_manifest(path, place, value)
    with pytest.raises(XpucError, match=message):
        load_compiled(path)
    assert not any(device.submissions for device in machine.opened)


def nested(levels):
    return [{"op": "while", "condition": 0, "body": nested(levels - 1)}] if levels else []


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("0.op", "jump", r"instructions\[0\]: expected an object whose `op` is one of launch, copy"),
        ("4.then.2.body.1.source", "a", r"instructions\[4\].then\[2\].body\[1\].source: expected `int`"),
        ("4.then.2.body.1.source", 5, "no buffer 5"),
        ("4.then.2.body.0.kernel", 3, "no kernel 3"),
        ("1.buffer", -1, "no buffer -1"),
        ("1.dtype", "complex64", "cannot be read as a complex64"),
        ("1.dtype", "float32", "the float 'n' stands for a size"),
        ("4.then.1.value", ["fdiv", 1, 2], "the float 'i' stands for a size"),
        ("4.condition", ["fdiv", 1, 2], "a size cannot be"),
        ("0.groups.0", "n", "`launch` depends on 'n', which is not set"),
        ("4.otherwise", [{"op": "let", "symbol": "j", "value": "i"}], "`let` depends on 'i'"),
        ("1", {"op": "if", "condition": 1, "then": [{"op": "let", "symbol": "n", "value": 1}]}, "on 'n'"),
        ("1", {"op": "while", "condition": 1, "body": [{"op": "let", "symbol": "n", "value": 1}]}, "on 'n'"),
        ("0", {"op": "let", "symbol": "m", "value": 1}, "sets 'm', which is not its to set"),
        ("0.writes", [], "a buffer depends on 'n'"),
        ("4.otherwise", nested(64), "nested more than 64 deep"),
    ],
)
def test_an_instruction_that_is_wrong_is_refused(path, place, value, message):
    branching().save(path)
    set_in_manifest(path, f"variants.0.programs.main.instructions.{place}", value)
    with pytest.raises(XpucError, match=message):
        Artifact.load(path)


def test_a_constant_size_beyond_int64_is_saved_as_an_expression(path):
    echo(vector("x"), result=Tree("size", size=2**70 + 1)).save(path)
    assert load_compiled(path)(X) == 2**70 + 1


def test_the_members_of_a_later_pipeline_are_kept(path):
    members = {"vocoder.json": b'{"rate":16000}', "filters.bin": bytes(9)}
    replace(affine(), modules=MODULES | members).save(path)
    assert Artifact.load(path).modules == MODULES | members


def test_fields_from_a_later_version_are_skipped(path):
    affine().save(path)
    set_in_manifest(path, "variants.0.kernels.0.tuning", {"dg2": "a.bin"})
    assert_array_equal(load_compiled(path)(X), 2 * X + 10)


def test_an_option_may_be_any_scalar(path):
    options = {"flag": True, "group": 128, "norm": 0.5, "mode": "auto", "absent": None}
    affine().save(path)
    set_in_manifest(path, "options", options)
    assert repr(Artifact.load(path).manifest.options) == repr(options)


@pytest.mark.parametrize(
    ("need", "value", "named"),
    [
        ("flavour", "ptx", "flavour 'ptx'"),
        ("family", "npu", "family 'npu'"),
        ("features", ["int8", "float8"], "feature 'float8'"),
    ],
)
def test_a_variant_with_needs_from_a_later_version_is_skipped(path, machine, need, value, named):
    with_variants(affine(), {"target": "later"}, {}).save(path)
    set_in_manifest(path, f"variants.0.{need}", value)
    set_in_manifest(path, "variants.0.buffers.0.kind", "texture")
    assert_array_equal(load_compiled(path)(X), 2 * X + 10)

    reason = f"(?s)the variant later needs the {named}, which this xpuc does not know.*a newer xpuc"
    with pytest.raises(XpucError, match=reason):
        load_compiled(path, target="later")
    with pytest.raises(XpucError, match=reason):
        Artifact.load(path).save(path)
    machine.install({"driver": "vulkan"})
    with pytest.raises(XpucError, match=reason):
        load_compiled(path)
    set_in_manifest(path, f"variants.1.{need}", value)
    with pytest.raises(XpucError, match=reason):
        Artifact.load(path)
