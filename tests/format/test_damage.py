"""A file that is not as it was saved is refused by name, before a device is opened."""

import json
import os
import shutil
import struct
import threading
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest

from tests.helpers.archives import members_of, rewrite, set_in_manifest, write_members
from xpuc import Artifact, XpucError, load_compiled
from xpuc.format import safetensors
from xpuc.support import open_files

RELEASED = Path(__file__).parents[1] / "released" / "0.1.0"
LAUNCH, KERNEL = "variants.1.programs.main.instructions.0", "variants.1.kernels.0"


@pytest.fixture
def copy(tmp_path):
    """A released file, which has no checksums in its manifest."""
    return lambda name: Path(shutil.copy(RELEASED / name, tmp_path))


@pytest.fixture
def saved(tmp_path):
    def save(name):
        Artifact.load(RELEASED / name).save(tmp_path / name)
        return tmp_path / name

    return save


@pytest.fixture
def refused(machine):
    def check(path, message, **options):
        with pytest.raises(XpucError, match=message):
            load_compiled(path, **options)
        assert not machine.opened

    return check


def flipped(content, place):
    altered = bytearray(content)
    altered[place] ^= 1
    return bytes(altered)


@pytest.mark.parametrize("piece_bytes", [open_files.PIECE_BYTES, 100])
def test_a_flipped_bit_in_the_weights(copy, saved, refused, monkeypatch, piece_bytes):
    monkeypatch.setattr(open_files, "PIECE_BYTES", piece_bytes)
    for make in (copy, saved):
        path = make("quantized.xpu")
        content, weights = path.read_bytes(), members_of(path)["weights.safetensors"]
        for back in range(1, 600, 50):
            path.write_bytes(flipped(content, content.index(weights) + len(weights) - back))
            refused(path, "is damaged: weights.safetensors has changed since it was saved")


@pytest.mark.parametrize("has_threads", [True, False])
def test_a_crc_in_pieces_is_that_of_the_whole(monkeypatch, has_threads):
    def refuse(*arguments):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(open_files, "PIECE_BYTES", 5000)
    if not has_threads:
        monkeypatch.setattr(threading.Thread, "start", refuse)
    with (RELEASED / "training.xpu").open("rb") as file:
        watched, content = open_files.WatchedFile(file, "it"), file.read()
    for start, size in [(0, 0), (3, 1), (7, 5000), (64, 5001), (4097, len(content) - 4097)]:
        whole = range(start, start + size)
        with watched.scanning(whole, [whole[9:77]]) as result:
            assert result() == zlib.crc32(content[start : start + size])


def test_a_flipped_bit_in_external_weights(copy, refused):
    weights = copy("external.xpu.safetensors")
    weights.write_bytes(flipped(weights.read_bytes(), -2))
    refused(copy("external.xpu"), "external.xpu.safetensors is damaged")


@pytest.mark.parametrize(
    ("artifact", "name"),
    [("external.xpu", "external.xpu.safetensors"), ("training.xpu", "training.checkpoint")],
)
def test_weights_that_were_edited_load_only_without_their_mark(copy, artifact, name):
    weights = copy(name)
    arrays, metadata = safetensors.read_tensors(RELEASED / name)
    edited = {key: array * 2 if array.dtype.kind == "f" else array for key, array in arrays.items()}
    with weights.open("wb") as file:
        safetensors.write_tensors(file, edited, metadata)
    with pytest.raises(XpucError, match=f"(?s){name} is damaged.*without xpuc's metadata"):
        load_compiled(copy(artifact), "cpu", weights=weights)
    with weights.open("wb") as file:
        safetensors.write_tensors(file, edited)
    with load_compiled(copy(artifact), "cpu", weights=weights) as model:
        state = model.state_dict()
    assert state and all(np.array_equal(array, edited[key]) for key, array in state.items())


@pytest.mark.parametrize(
    ("name", "member", "place"),
    [
        ("quantized.xpu", "weights.safetensors", -1),
        ("quantized.xpu", "vulkan/main_0.spv", -20),
        ("matrix.xpu", "dg2/native_0.zebin", 999),
        ("language.xpu", "tokenizer.json", 99),
    ],
)
def test_a_member_that_was_altered_and_zipped_again(saved, refused, name, member, place):
    path = saved(name)
    rewrite(path, lambda members: None)
    assert Artifact.load(path).modules == Artifact.load(RELEASED / name).modules
    rewrite(path, lambda members: members.update({member: flipped(members[member], place)}))
    refused(path, f"{member} has changed since it was saved")


@pytest.mark.parametrize(
    ("name", "member", "place", "value"),
    [
        ("dynamic.xpu", "manifest.json", f"{LAUNCH}.groups.0", 1),
        ("dynamic.xpu", "manifest.json", "signatures.main.symbols.0.upper", 99),
        ("dynamic.xpu", "manifest.json", "later", 1),
        ("language.xpu", "language.json", "chat_template", "{{ 1 }}"),
    ],
)
def test_a_document_that_was_altered_and_is_still_plausible(saved, refused, name, member, place, value):
    path = saved(name)
    set_in_manifest(path, place, value, member=member, renew=False)
    refused(path, f"is damaged: {member} has changed since it was saved")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda members: members.pop("checksums.json"), "no member checksums.json"),
        (lambda members: members.pop("training.json"), "no member training.json"),
        (lambda members: members.update({"checksums.json": "{}"}), "does not list its member"),
        (lambda members: members.update({"checksums.json": "[]"}), "checksums.json: expected `object`"),
        (lambda members: members.update({"language.json": "{}"}), "does not list its member language.json"),
    ],
)
def test_the_checksums_list_the_members(saved, refused, edit, message):
    rewrite(path := saved("training.xpu"), edit)
    refused(path, message)


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("training", "learning_rates", [float("nan")], "NaN is not a finite number"),
        ("training", "learning_rates", [{"float": "nan"}], "a learning rate is nan"),
        ("language", "context_length", 0, "holds no token"),
        ("language", "end_tokens", 0, "language.json.end_tokens: expected `array`"),
    ],
)
def test_a_pipelines_settings_that_are_wrong(saved, refused, name, place, value, message):
    set_in_manifest(path := saved(f"{name}.xpu"), place, value, member=f"{name}.json")
    refused(path, f"is damaged: .*{message}")


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("dynamic", f"{LAUNCH}.buffers", [0], "does not take the 1 buffers"),
        ("dynamic", f"{LAUNCH}.scalars", [], "buffers and 0 scalars that a launch passes"),
        ("dynamic", "variants.2.programs.main.instructions.0.scalars", [], "vulkan/main_0.spv does not take"),
        (
            "dynamic",
            "variants.2.programs.main.instructions.0.buffers",
            [0] * 20,
            "does not take the 20 buffers",
        ),
        ("dynamic", f"{LAUNCH}.scalars.0", 2**31, "past int32"),
        ("dynamic", f"{LAUNCH}.groups.0", -1, "has -1 groups"),
        ("dynamic", f"{LAUNCH}.groups.0", 2**40, f"has {2**40} groups"),
        ("dynamic", f"{LAUNCH}.work", ["*", *["batch"] * 99], r"instructions\[0\].work: the size could"),
        ("dynamic", f"{LAUNCH}.work", 2**63, f"a size cannot be {2**63}"),
        ("dynamic", f"{LAUNCH}.kernel", 2**63, f"kernel: expected `int` <= {2**63 - 1}"),
        ("dynamic", f"{KERNEL}.entry", "other", "no entry point 'other'"),
        ("dynamic", f"{KERNEL}.entry", "\ud800", "has a bad name"),
        ("dynamic", f"{KERNEL}.module", "vulkan/main_0.spv", "in the kernel flavour"),
        ("dynamic", f"{KERNEL}.module", "weights.safetensors", "is not a SPIR-V module"),
        ("dynamic", f"{KERNEL}.group_size", 3, "and the manifest says 3"),
        ("dynamic", f"{KERNEL}.subgroup_size", 8, "has sub-groups of None"),
        ("float64", "variants.0.features", [], "uses float64, which its variant does not state"),
        ("dynamic", "signatures.main.symbols.0.lower", 9, "has a bad range"),
        ("dynamic", "signatures.main.outputs.0.shape", [1] * 65, "has 65 axes"),
        ("dynamic", "signatures.main.outputs.0.shape", [0, 2**62], "too many elements"),
        ("dynamic", "signatures.main.result.kind", "constant", "a constant has children"),
        ("dynamic", "zeros", ["table.weight"], "is left out, and is not state"),
        ("stateful", "signatures.main.inputs.0.shape", [999], "3996 bytes do not fit buffer"),
        ("stateful", "signatures.main.mutations", [[0, 1]], "a value of another shape"),
        ("quantized", "variants.1.init.instructions", [], "does not fill every derived buffer"),
        ("quantized", f"{KERNEL}.local_memory", -1, "bad work-group"),
        ("matrix", "variants.0.matrix", None, "uses a matrix unit"),
        ("matrix", "variants.0.trials.0.instead_of", "other", "stands in for other"),
        ("matrix", "variants.0.probes.0.program.instructions.0.buffers", [], "does not take the 0 buffers"),
    ],
)
def test_a_manifest_that_does_not_fit_its_kernels_or_itself(saved, refused, name, place, value, message):
    path = saved(f"{name}.xpu")
    set_in_manifest(path, place, value)
    refused(path, f"is damaged: .*{message}")


def test_a_member_that_is_there_twice(copy, refused):
    path = copy("stateful.xpu")
    with zipfile.ZipFile(path, "a") as archive, pytest.warns(UserWarning, match="Duplicate"):
        archive.writestr("cpu/main_0.spv", archive.read("cpu/main_1.spv"))
    refused(path, "2 members called cpu/main_0.spv")


@pytest.mark.parametrize("member", ["cpu/main_0.spv", "weights.safetensors"])
@pytest.mark.parametrize(
    ("offset", "layout", "value", "message"),
    [
        (8, "<H", 1, "is encrypted"),
        (10, "<H", 14, "compressed by method 14"),
        (20, "<I", 2**20, "overlaps"),
        (24, "<I", 2**20, "shorter than it is listed|listed with two sizes"),
        (42, "<I", 0, "overlaps"),
    ],
)
def test_an_odd_entry_in_the_list_of_members(copy, refused, member, offset, layout, value, message):
    path = copy("stateful.xpu")
    content = bytearray(path.read_bytes())
    struct.pack_into(layout, content, content.rindex(member.encode()) - 46 + offset, value)
    path.write_bytes(content)
    refused(path, message)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"shape": [-1]}, "the header of 'b' is malformed"),
        ({"shape": [3]}, "do not fit its shape"),
        ({"data_offsets": [4, 12]}, "'a' and 'b' overlap"),
        ({"data_offsets": [8, 2**70]}, "ends before 'b' does"),
    ],
)
def test_an_odd_header_in_a_safetensors_file(tmp_path, entry, message):
    first = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    text = json.dumps({"a": first, "b": first | {"data_offsets": [8, 16]} | entry}).encode()
    (tmp_path / "file").write_bytes(len(text).to_bytes(8, "little") + text + bytes(16))
    with pytest.raises(XpucError, match=message):
        safetensors.read_tensors(tmp_path / "file")


def test_what_is_not_a_file_or_not_ours(tmp_path, refused):
    refused(os.devnull, "not a regular file")
    write_members(tmp_path / "extension.zip", {"manifest.json": '{"manifest_version": 3}'})
    refused(tmp_path / "extension.zip", "is not an xpuc artifact")
