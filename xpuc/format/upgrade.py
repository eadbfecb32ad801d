"""Reading format 1: it is checked by its own rules, and becomes format 2. No other code knows of it.

The steps on JSON leave what is malformed for the decoder to refuse.
"""

import zlib
from collections.abc import Callable, Mapping
from typing import Any

from xpuc.format.debug import debug_member
from xpuc.format.manifest import Manifest
from xpuc.format.members import MANIFEST, WEIGHTS, Members, changed_error
from xpuc.format.pipelines import TOKENIZER, Language, PipelineSettings, Training
from xpuc.format.schema import decode, encode, to_bytes
from xpuc.format.sizes import LONG_INTEGER, with_int64_constants

_GENERATION = "generation.json"
_HOLDERS_OF_PROGRAMS = ("variants", "probes")
_NOT_OF_THE_MODEL = ("checksums", "format_version", "tools", "options", "variants")
"""The manifest's keys that its own checksum leaves out."""


def upgrade(text: bytes, document: dict[str, Any], members: Members) -> tuple[Manifest, dict[str, bytes]]:
    """The manifest, and the members that format 2 has besides the weights. `document` is `text`, parsed."""
    upgraded = _with_instructions(document)
    if LONG_INTEGER.search(text):
        upgraded = with_int64_constants(upgraded)
    manifest = decode(Manifest, upgraded, "manifest")
    kinds: dict[str, type[PipelineSettings]] = {"language": Language, "training": Training}
    pipelines = {
        key: decode(kind, document[key], f"manifest.{key}")
        for key, kind in kinds.items()
        if document.get(key) is not None
    }
    known = encode(pipelines)

    kernels = (kernel for variant in manifest.variants for kernel in variant.every_kernel)
    names = {name for kernel in kernels for name in kernel.members()}
    names |= {debug_member(variant.target) for variant in manifest.variants} & members.names
    if "language" in pipelines:
        names.add(TOKENIZER)
        if document["language"].get("settings"):
            names.add(_GENERATION)
            known["language"]["settings"] = _GENERATION
    if taken := names & {MANIFEST, WEIGHTS}:
        raise ValueError(f"{min(taken)} is not a module")

    modules = members.read(sorted(names))
    # xpuc 0.1.0 recorded none.
    if "checksums" in document:
        crcs = {name: members.find(name).CRC for name in (*modules, WEIGHTS)}
        _check_checksums(document, crcs, lambda: _as_format_1(encode(manifest)) | known)
    for settings in pipelines.values():
        modules |= settings.as_members()
    return manifest, modules


def _with_instructions(node: Any) -> Any:
    """A copy of the manifest, a variant or a probe, or of a list of them."""
    if isinstance(node, list):
        return list(map(_with_instructions, node))
    if not isinstance(node, dict):
        return node
    parts = {key: _with_instructions(node[key]) for key in _HOLDERS_OF_PROGRAMS if key in node}
    parts |= {key: _program(node[key]) for key in ("init", "program") if key in node}
    if isinstance(programs := node.get("programs"), dict):
        parts["programs"] = {entry: _program(program) for entry, program in programs.items()}
    return node | parts


def _program(program: Any) -> Any:
    match program:
        case {"launches": list(launches)}:
            return program | {"instructions": list(map(_launch, launches))}
    raise ValueError("a program has no list of launches")


def _launch(launch: Any) -> Any:
    match launch:
        case {"sliceable": True, "scalars": list(scalars)}:
            # Up to xpuc 0.2.0, this field stood in the place of the last scalar.
            return launch | {"op": "launch", "scalars": [*scalars, 0]}
        case dict():
            return launch | {"op": "launch"}
    return launch


def _check_checksums(
    document: dict[str, Any], crcs: Mapping[str, int], known: Callable[[], dict[str, Any]]
) -> None:
    """The manifest also passes if it matches without the fields that a reader skips, as `known` gives it."""
    if not isinstance(recorded := document["checksums"], dict):
        raise ValueError("its checksums are malformed")

    def changed(found: Mapping[str, int]) -> list[str]:
        return [name for name, crc in found.items() if recorded.get(name) != crc]

    if names := changed(crcs) + (changed(_crcs_of_parts(document)) and changed(_crcs_of_parts(known()))):
        raise changed_error(names[0])


def _crcs_of_parts(document: dict[str, Any]) -> dict[str, int]:
    parts = {f"{MANIFEST}#{variant['target']}": variant for variant in document["variants"]}
    parts[MANIFEST] = {key: value for key, value in document.items() if key not in _NOT_OF_THE_MODEL}
    return {name: zlib.crc32(to_bytes(part)) for name, part in parts.items()}


def _as_format_1(node: Any) -> Any:
    match node:
        case {"op": "launch" | "check"}:
            return {key: value for key, value in node.items() if key != "op"}
        case {"instructions": list(launches), **others}:
            return others | {"launches": _as_format_1(launches)}
        case dict():
            return {key: _as_format_1(value) for key, value in node.items()}
        case list():
            return list(map(_as_format_1, node))
    return node
