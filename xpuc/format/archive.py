"""The zip container of an artifact. docs/reference/artifact-format.md describes it."""

import os
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import IO, Any, NamedTuple, get_args

from xpuc.format import safetensors
from xpuc.format.manifest import FORMAT_VERSION, Manifest, VariantFeature
from xpuc.format.members import (
    CHECKSUMS,
    LOCAL_HEADER,
    MANIFEST,
    WEIGHTS,
    Members,
    changed_error,
    check_expansion,
)
from xpuc.format.schema import check_length, check_limits, decode, encode, parse_document, to_bytes
from xpuc.format.sizes import LONG_INTEGER, with_int64_constants
from xpuc.format.upgrade import upgrade
from xpuc.format.weight_store import FileTensor, Tensor
from xpuc.support.errors import XpucError
from xpuc.support.files import reading
from xpuc.support.open_files import WatchedFile
from xpuc.targets.profiles import Family, Flavour

_DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError, ValueError, OverflowError)
"""What reading a damaged archive may raise."""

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
    document = encode(manifest) | {"format_version": FORMAT_VERSION}
    if LONG_INTEGER.search(text := to_bytes(document)):
        text = to_bytes(with_int64_constants(document))
    deflated = {MANIFEST: text, **dict(sorted(modules.items()))}
    crcs = {name: zlib.crc32(content) for name, content in deflated.items()}
    crcs[WEIGHTS] = reduce(lambda crc, piece: zlib.crc32(piece, crc), safetensors.serialize(weights), 0)
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in (deflated | {CHECKSUMS: to_bytes(crcs)}).items():
            archive.writestr(_member(name), content, zipfile.ZIP_DEFLATED)
        try:
            check_limits(text, "its manifest")
            check_expansion(archive.infolist())
        except ValueError as error:
            raise XpucError(
                f"the artifact could not be loaded again: {error}", "compile for fewer targets, or in parts"
            ) from None
        with archive.open(_aligned_member(WEIGHTS, file.tell()), "w", force_zip64=True) as member:
            safetensors.write_tensors(member, weights)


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


@contextmanager
def reading_archive(path: Path) -> Iterator[Contents]:
    """The contents are to be trusted only after the block, which runs while their checksums are computed.

    A `ValueError` in the block is reported as damage to the file.
    """
    with reading(path) as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise XpucError(f"cannot read {path}: it is not a regular file", "copy it to one first")
        start = file.read(LOCAL_HEADER.size + len(MANIFEST))
        starts_like_one = start.startswith(b"PK") and start.endswith(MANIFEST.encode())
        try:
            archive = zipfile.ZipFile(file)
        except _DAMAGE as error:
            problem = "it is cut off, or its list of members is broken"
            raise (_damaged(path, problem) if starts_like_one else _foreign(path)) from error
        if MANIFEST not in archive.namelist():
            raise _damaged(path, f"it has no member {MANIFEST}") if starts_like_one else _foreign(path)
        try:
            with archive, _verifying(Members(archive, file), file, path) as contents:
                yield contents
        except _DAMAGE as error:
            raise _damaged(path, str(error) or "a member is cut off") from error


@contextmanager
def _verifying(members: Members, file: IO[bytes], path: Path) -> Iterator[Contents]:
    check_length(members.find(MANIFEST).file_size, MANIFEST)
    text = members.read([MANIFEST])[MANIFEST]
    document, skipped = _read_document(text, path)
    watched, span = WatchedFile(file, path), members.locate(WEIGHTS)
    try:
        weights = safetensors.read_header(watched, span).tensors
    except ValueError as error:
        raise ValueError(f"in {WEIGHTS}, {error}") from error
    with watched.scanning(span, (each.span for each in weights.values())) as crc_of_weights:
        if document["format_version"] < FORMAT_VERSION:
            manifest, modules = upgrade(text, document, members)
        else:
            modules = members.read(_checked_names(members))
            manifest = decode(Manifest, document, "manifest")
        yield Contents(manifest, modules, weights, skipped)
        if crc_of_weights() != members.find(WEIGHTS).CRC:
            raise changed_error(WEIGHTS)


def _checked_names(members: Members) -> list[str]:
    """The artifact's members besides the manifest and the weights. All are listed with their saved CRCs.

    A zip tool renews the CRC in its own list when it stores an edited member.
    """
    check_length(members.find(CHECKSUMS).file_size, CHECKSUMS)
    recorded = decode(
        dict[str, int], parse_document(members.read([CHECKSUMS])[CHECKSUMS], CHECKSUMS), CHECKSUMS
    )
    files = {name for name in members.names if not name.endswith("/")} - {CHECKSUMS}
    if added := files - recorded.keys():
        raise ValueError(f"{CHECKSUMS} does not list its member {min(added)}")
    for name, crc in recorded.items():
        if crc != members.find(name).CRC:
            raise changed_error(name)
    return sorted(recorded.keys() - {MANIFEST, WEIGHTS})


def _read_document(text: bytes, path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The manifest's JSON without the variants that are skipped, and why each is."""
    document = parse_document(text, MANIFEST)
    version = document.get("format_version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise _foreign(path)
    if version > FORMAT_VERSION:
        raise XpucError(
            f"{path} has format version {version}, and this xpuc reads up to {FORMAT_VERSION}",
            NEWER_XPUC,
        )
    document, skipped = skip_later_variants(document)
    if skipped and not document["variants"]:
        lines = [f"{path} has no variant that this xpuc can read", *describe_skipped(skipped)]
        raise XpucError("\n".join(lines), NEWER_XPUC)
    return document, skipped


def _damaged(path: Path, problem: object) -> XpucError:
    return XpucError(f"{path} is damaged: {problem}", "copy it again, or compile the model again")


def _foreign(path: Path) -> XpucError:
    return XpucError(
        f"{path} is not an xpuc artifact",
        f"if it is a model, compile it first with `xpuc compile {path}`, and give the .xpu file",
    )


# A later release may write variants whose needs this one does not know.

NEWER_XPUC = "install a newer xpuc, or compile the model with this one"


def skip_later_variants(document: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The manifest's JSON without the variants whose needs only a later xpuc knows, and by target, why.

    Nothing else of such a variant is read: its kernels and buffers may be of later kinds too.
    """
    variants = document.get("variants")
    if not isinstance(variants, list):
        return document, {}
    kept, skipped = [], {}
    for variant in variants:
        if unknown := _unknown_needs(variant):
            skipped[variant["target"]] = f"needs {' and '.join(unknown)}, which this xpuc does not know"
        else:
            kept.append(variant)
    return {**document, "variants": kept}, skipped


def describe_skipped(skipped: Mapping[str, str]) -> list[str]:
    return [f"  the variant {target} {reason}" for target, reason in skipped.items()]


def _unknown_needs(variant: Any) -> list[str]:
    if not isinstance(variant, dict) or not isinstance(variant.get("target"), str):
        return []
    features = variant.get("features")
    needs: list[tuple[str, Any, Any]] = [
        ("flavour", variant.get("flavour"), Flavour),
        ("family", variant.get("family"), Family),
        *(
            ("feature", feature, VariantFeature)
            for feature in (features if isinstance(features, list) else ())
        ),
    ]
    return [
        f"the {what} {value!r}"
        for what, value, known in needs
        if isinstance(value, str) and value not in get_args(known)
    ]
