"""The zip container of an artifact. docs/reference/artifact-format.md describes it."""

import json
import os
import stat
import struct
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import IO, Any, NamedTuple, get_args

from xpuc.format import safetensors
from xpuc.format.debug import debug_member
from xpuc.format.manifest import FORMAT_VERSION, TOKENIZER, Manifest
from xpuc.format.schema import check_length, check_limits, decode, encode, parse_document
from xpuc.format.weight_store import FileTensor, Tensor
from xpuc.support.errors import XpucError
from xpuc.support.files import reading
from xpuc.support.open_files import WatchedFile
from xpuc.targets.profiles import Family, Feature, Flavour

_MANIFEST = "manifest.json"
_WEIGHTS = "weights.safetensors"

_CHECKSUMS = "checksums"
_NOT_OF_THE_MODEL = (_CHECKSUMS, "format_version", "tools", "options", "variants")
"""The manifest's keys that its own checksum leaves out."""

_MOST_EXPANSION = 256
_SPARE_BYTES = 32 * 2**20
"""Members may together unpack to `_MOST_EXPANSION` times their stored size, and this much more."""

_DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError, ValueError, OverflowError)
"""What reading a damaged archive may raise."""

_LOCAL_HEADER = struct.Struct("<26xHH")
"""From PKWARE's APPNOTE.TXT. A local header (4.3.7) ends in the lengths of the name and the extra fields."""
_ENCRYPTED = 0x41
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
    document = {"format_version": FORMAT_VERSION, **encode(manifest)}
    text = _canonical(document | {_CHECKSUMS: crcs | _manifest_checksums(document)})
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_member(_MANIFEST), text, zipfile.ZIP_DEFLATED)
        for name in sorted(modules):
            archive.writestr(_member(name), modules[name], zipfile.ZIP_DEFLATED)
        try:
            check_limits(text, "its manifest")
            _check_expansion(archive.infolist())
        except ValueError as error:
            raise XpucError(
                f"the artifact could not be loaded again: {error}", "compile for fewer targets, or in parts"
            ) from None
        with archive.open(_aligned_member(_WEIGHTS, file.tell()), "w", force_zip64=True) as member:
            safetensors.write_tensors(member, weights)


def _member(name: str) -> zipfile.ZipInfo:
    """A header that depends on neither the time nor the system."""
    info = zipfile.ZipInfo(name, date_time=(1980, 1, 1, 0, 0, 0))
    info.create_system = 3
    info.external_attr = 0o100644 << 16
    return info


def _aligned_member(name: str, offset: int) -> zipfile.ZipInfo:
    info = _member(name)
    start = offset + _LOCAL_HEADER.size + len(name) + _PADDING_FIELD.size + _ZIP64_FIELD_BYTES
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
        start = file.read(_LOCAL_HEADER.size + len(_MANIFEST))
        starts_like_one = start.startswith(b"PK") and start.endswith(_MANIFEST.encode())
        try:
            archive = zipfile.ZipFile(file)
        except _DAMAGE as error:
            problem = "it is cut off, or its list of members is broken"
            raise (_damaged(path, problem) if starts_like_one else _foreign(path)) from error
        if _MANIFEST not in archive.namelist():
            raise _damaged(path, f"it has no member {_MANIFEST}") if starts_like_one else _foreign(path)
        try:
            with archive, _verifying(_Members(archive, file), file, path) as contents:
                yield contents
        except _DAMAGE as error:
            raise _damaged(path, str(error) or "a member is cut off") from error


@contextmanager
def _verifying(members: "_Members", file: IO[bytes], path: Path) -> Iterator[Contents]:
    document, skipped = _read_document(members, path)
    watched, span = WatchedFile(file, path), members.locate(_WEIGHTS)
    try:
        weights = safetensors.read_header(watched, span).tensors
    except ValueError as error:
        raise ValueError(f"in {_WEIGHTS}, {error}") from error
    with watched.scanning(span, (each.span for each in weights.values())) as crc_of_weights:
        manifest = decode(
            Manifest, upgrade(document) if document["format_version"] == 1 else document, "manifest"
        )
        kernels = (kernel for variant in manifest.variants for kernel in variant.every_kernel)
        names = {name for kernel in kernels for name in kernel.members()}
        names |= {TOKENIZER, manifest.language.settings} - {""} if manifest.language else set()
        names |= {debug_member(variant.target) for variant in manifest.variants} & members.names
        if taken := names & {_MANIFEST, _WEIGHTS}:
            raise ValueError(f"{min(taken)} is not a module")
        modules = members.read(sorted(names))
        yield Contents(manifest, modules, weights, skipped)
        _check_checksums(document, manifest, {name: members.find(name).CRC for name in (*modules, _WEIGHTS)})
        if crc_of_weights() != members.find(_WEIGHTS).CRC:
            raise ValueError(f"{_WEIGHTS} has changed since it was saved")


def _read_document(members: "_Members", path: Path) -> tuple[dict[str, Any], dict[str, str]]:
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
    document, skipped = skip_later_variants(document)
    if skipped and not document["variants"]:
        lines = [f"{path} has no variant that this xpuc can read", *describe_skipped(skipped)]
        raise XpucError("\n".join(lines), NEWER_XPUC)
    return document, skipped


def _check_checksums(document: dict[str, Any], manifest: Manifest, members: Mapping[str, int]) -> None:
    """`manifest` is what `document` decodes to. The first release recorded none."""
    if _CHECKSUMS not in document:
        return
    if not isinstance(recorded := document[_CHECKSUMS], dict):
        raise ValueError("its checksums are malformed")

    def changed(found: Mapping[str, int]) -> list[str]:
        return [name for name, crc in found.items() if recorded.get(name) != crc]

    # A field that was added afterwards, and that this reader skips, changes nothing that it runs.
    parts = changed(_manifest_checksums(document)) and changed(_manifest_checksums(encode(manifest)))
    if names := changed(members) + parts:
        raise ValueError(f"{names[0]} has changed since it was saved")


def _manifest_checksums(document: dict[str, Any]) -> dict[str, int]:
    """Each variant has its own CRC-32, since a reader may skip some."""
    parts = {f"manifest.json#{variant['target']}": variant for variant in document["variants"]}
    parts["manifest.json"] = {key: value for key, value in document.items() if key not in _NOT_OF_THE_MODEL}
    return {name: zlib.crc32(_canonical(part)) for name, part in parts.items()}


def _canonical(document: Any) -> bytes:
    """The one spelling that is stored, and that checksums are taken of."""
    return json.dumps(document, separators=(",", ":"), sort_keys=True, allow_nan=False).encode()


def _damaged(path: Path, problem: object) -> XpucError:
    return XpucError(f"{path} is damaged: {problem}", "copy it again, or compile the model again")


def _foreign(path: Path) -> XpucError:
    return XpucError(
        f"{path} is not an xpuc artifact", "`xpuc compile model.pt` makes one from an exported model"
    )


class _Members:
    """The members of a zip file that is not trusted. Whatever is odd about them raises `ValueError`."""

    def __init__(self, archive: zipfile.ZipFile, file: IO[bytes]) -> None:
        self._archive, self._file = archive, file
        self._read: list[zipfile.ZipInfo] = []
        self.names = set(archive.namelist())
        for name, times in Counter(archive.namelist()).items():
            if times > 1:
                raise ValueError(f"it has {times} members called {name}")
        listed = sorted(archive.infolist(), key=lambda info: info.header_offset)
        ends = [*(info.header_offset for info in listed[1:]), archive.start_dir]
        # This makes the stored sizes real, so that the limit on expansion can rest on them.
        for info, end in zip(listed, ends, strict=True):
            if not 0 <= info.header_offset <= end - _LOCAL_HEADER.size - info.compress_size:
                raise ValueError(f"its member {info.filename} overlaps what lies beside it")

    def find(self, name: str) -> zipfile.ZipInfo:
        try:
            info = self._archive.getinfo(name)
        except KeyError:
            raise ValueError(f"it has no member {name}") from None
        if info.flag_bits & _ENCRYPTED:
            raise ValueError(f"{name} is encrypted")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} is compressed by method {info.compress_type}, and not by deflate")
        return info

    def read(self, names: Iterable[str]) -> dict[str, bytes]:
        """Their contents, once each has passed its CRC."""
        wanted = list(map(self.find, names))
        self._read += wanted
        _check_expansion(self._read)
        return {info.filename: self._unpack(info) for info in wanted}

    def locate(self, name: str) -> range:
        """The bytes of the file that hold a member that is not compressed. Its CRC is left to the caller."""
        info = self.find(name)
        if info.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"{name} is compressed, so it cannot be read in place")
        if info.file_size != info.compress_size:
            raise ValueError(f"{name} is listed with two sizes")
        self._archive.open(info).close()  # This checks the local header.
        self._file.seek(info.header_offset)
        lengths = _LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size))
        start = self._file.tell() + sum(lengths)
        return range(start, start + info.file_size)

    def _unpack(self, info: zipfile.ZipInfo) -> bytes:
        with self._archive.open(info) as member:
            # Without a count, zipfile inflates all that there is before it looks at the listed size.
            content = member.read(info.file_size + 1)
        if len(content) != info.file_size:
            raise ValueError(f"{info.filename} is shorter than it is listed")
        return content


def _check_expansion(members: Iterable[zipfile.ZipInfo]) -> None:
    sizes = [(info.file_size, info.compress_size) for info in members]
    unpacked, stored = map(sum, zip(*sizes, strict=True))
    if unpacked > (limit := _MOST_EXPANSION * stored + _SPARE_BYTES):
        raise ValueError(f"{stored:,} bytes of it unpack to {unpacked:,}, and the limit is {limit:,}")


# Reading the manifest of another release: an older one is upgraded, and a later one loses its new variants.
#
# Both steps work on the JSON before it is decoded, and leave what is malformed for the decoder to refuse.

NEWER_XPUC = "install a newer xpuc, or compile the model with this one"

_HOLDERS_OF_LAUNCHES = ("variants", "probes", "init", "program")


def upgrade(node: Any) -> Any:
    """A copy of a manifest's JSON, or of a part of it, in today's form."""
    match node:
        case {"launches": list(launches)}:
            return node | {
                "instructions": [
                    e | {"op": "launch"} if isinstance(e, dict) else e for e in upgrade(launches)
                ]
            }
        case {"sliceable": True, "scalars": list(scalars)}:
            # Up to xpuc 0.2.0, a launch had this field in the place of its last scalar.
            return node | {"scalars": [*scalars, 0]}
        case list():
            return list(map(upgrade, node))
        case dict():
            parts = {key: upgrade(node[key]) for key in _HOLDERS_OF_LAUNCHES if key in node}
            if isinstance(programs := node.get("programs"), dict):
                parts["programs"] = {entry: upgrade(program) for entry, program in programs.items()}
            return node | parts
    return node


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
        *(("feature", feature, Feature) for feature in (features if isinstance(features, list) else ())),
    ]
    return [
        f"the {what} {value!r}"
        for what, value, known in needs
        if isinstance(value, str) and value not in get_args(known)
    ]
