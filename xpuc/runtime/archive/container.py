"""The zip container of an artifact. docs/artifact-format.md describes it."""

import os
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import IO, Any, NamedTuple

from xpuc.runtime import safetensors
from xpuc.runtime.archive.checksums import check_checksums, spell, with_checksums
from xpuc.runtime.archive.members import DAMAGE, LOCAL_HEADER, Members, check_expansion
from xpuc.runtime.documents import check_length, check_limits, parse_document
from xpuc.runtime.errors import XpucError
from xpuc.runtime.files import reading
from xpuc.runtime.later_variants import NEWER_XPUC, describe_skipped, set_aside
from xpuc.runtime.manifest import FORMAT_VERSION, TOKENIZER, Manifest
from xpuc.runtime.open_files import WatchedFile
from xpuc.runtime.schema import decode_manifest, encode
from xpuc.runtime.weight_store import FileTensor, Tensor

_MANIFEST = "manifest.json"
_WEIGHTS = "weights.safetensors"

_ZIP64_FIELD_BYTES = 20
# The extra field that Android's zipalign pads with: its id, its length, the alignment, then zeros.
_PADDING_FIELD = struct.Struct("<HHH")
_PADDING_ID = 0xD935


class Contents(NamedTuple):
    manifest: Manifest
    modules: dict[str, bytes]
    weights: dict[str, FileTensor]
    skipped: dict[str, str]
    """By target, why a variant is not in `manifest`."""


def write_archive(
    file: IO[bytes], manifest: Manifest, modules: Mapping[str, bytes], weights: Mapping[str, Tensor]
) -> None:
    crcs = {name: zlib.crc32(module) for name, module in modules.items()}
    crcs[_WEIGHTS] = reduce(lambda crc, piece: zlib.crc32(piece, crc), safetensors.serialize(weights), 0)
    text = spell(with_checksums({"format_version": FORMAT_VERSION, **encode(manifest)}, crcs))
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_member(_MANIFEST), text, zipfile.ZIP_DEFLATED)
        for name in sorted(modules):
            archive.writestr(_member(name), modules[name], zipfile.ZIP_DEFLATED)
        try:
            check_limits(text, "its manifest")
            check_expansion(archive.infolist())
        except ValueError as error:
            raise XpucError(
                f"the artifact could not be loaded again: {error}", "compile for fewer targets, or in parts"
            ) from None
        with archive.open(_aligned_member(_WEIGHTS, file.tell()), "w", force_zip64=True) as member:
            safetensors.write_tensors(member, weights)


@contextmanager
def reading_archive(path: Path) -> Iterator[Contents]:
    """The contents are to be trusted only after the block, which runs while their checksums are computed.

    A `ValueError` in the block is reported as damage to the file.
    """
    with reading(path) as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise XpucError(f"cannot read {path}: it is not a regular file", "copy it to one first")
        start = file.read(LOCAL_HEADER.size + len(_MANIFEST))
        starts_like_one = start.startswith(b"PK") and start.endswith(_MANIFEST.encode())
        try:
            archive = zipfile.ZipFile(file)
        except DAMAGE as error:
            problem = "it is cut off, or its list of members is broken"
            raise (_damaged(path, problem) if starts_like_one else _foreign(path)) from error
        if _MANIFEST not in archive.namelist():
            raise _damaged(path, f"it has no member {_MANIFEST}") if starts_like_one else _foreign(path)
        try:
            with archive, _verifying(Members(archive, file), file, path) as contents:
                yield contents
        except DAMAGE as error:
            raise _damaged(path, str(error) or "a member is cut off") from error


@contextmanager
def _verifying(members: Members, file: IO[bytes], path: Path) -> Iterator[Contents]:
    document, skipped = _read_document(members, path)
    watched, span = WatchedFile(file, path), members.locate(_WEIGHTS)
    try:
        weights = safetensors.read_header(watched, span).tensors
    except ValueError as error:
        raise ValueError(f"in {_WEIGHTS}, {error}") from error
    with watched.scanning(span, (each.span for each in weights.values())) as crc_of_weights:
        manifest = decode_manifest(document)
        kernels = (kernel for variant in manifest.variants for kernel in variant.every_kernel)
        names = {name for kernel in kernels for name in kernel.members()}
        names |= {TOKENIZER, manifest.language.settings} - {""} if manifest.language else set()
        if taken := names & {_MANIFEST, _WEIGHTS}:
            raise ValueError(f"{min(taken)} is not a module")
        modules = members.read(sorted(names))
        yield Contents(manifest, modules, weights, skipped)
        check_checksums(document, manifest, {name: members.find(name).CRC for name in (*modules, _WEIGHTS)})
        if crc_of_weights() != members.find(_WEIGHTS).CRC:
            raise ValueError(f"{_WEIGHTS} has changed since it was saved")


def _damaged(path: Path, problem: object) -> XpucError:
    return XpucError(f"{path} is damaged: {problem}", "copy it again, or compile the model again")


def _foreign(path: Path) -> XpucError:
    return XpucError(
        f"{path} is not an xpuc artifact", "`xpuc compile model.pt` makes one from an exported model"
    )


def _member(name: str) -> zipfile.ZipInfo:
    """A header that depends on neither the time nor the system."""
    info = zipfile.ZipInfo(name, date_time=(1980, 1, 1, 0, 0, 0))
    info.create_system = 3
    info.external_attr = 0o100644 << 16
    return info


def _aligned_member(name: str, offset: int) -> zipfile.ZipInfo:
    info = _member(name)
    start = offset + LOCAL_HEADER.size + len(name) + _PADDING_FIELD.size + _ZIP64_FIELD_BYTES
    padding = -start % safetensors.ALIGNMENT
    info.extra = _PADDING_FIELD.pack(_PADDING_ID, 2 + padding, safetensors.ALIGNMENT) + bytes(padding)
    return info


def _read_document(members: Members, path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The manifest's JSON without the variants that are skipped, and why each is."""
    check_length(members.find(_MANIFEST).file_size, _MANIFEST)
    document = parse_document(members.read([_MANIFEST])[_MANIFEST], _MANIFEST)
    version = document.get("format_version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise _foreign(path)
    if version > FORMAT_VERSION:
        raise XpucError(
            f"{path} has format version {version}, and this xpuc reads up to {FORMAT_VERSION}",
            NEWER_XPUC,
        )
    document, skipped = set_aside(document)
    if skipped and not document["variants"]:
        lines = [f"{path} has no variant that this xpuc can read", *describe_skipped(skipped)]
        raise XpucError("\n".join(lines), NEWER_XPUC)
    return document, skipped
