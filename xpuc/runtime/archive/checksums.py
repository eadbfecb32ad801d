"""The manifest's own record of what was saved. A zip tool renews the archive's CRCs, and not these."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from xpuc.runtime.manifest import Manifest
from xpuc.runtime.schema import encode

_KEY = "checksums"
_NOT_OF_THE_MODEL = (_KEY, "format_version", "tools", "options", "variants")


def spell(document: Any) -> bytes:
    return json.dumps(document, separators=(",", ":"), sort_keys=True, allow_nan=False).encode()


def with_checksums(document: dict[str, Any], members: Mapping[str, int]) -> dict[str, Any]:
    """`members` has the CRC-32 of each but the manifest."""
    return {**document, _KEY: {**members, **_of_parts(document)}}


def check_checksums(document: dict[str, Any], manifest: Manifest, members: Mapping[str, int]) -> None:
    """`manifest` is what `document` decodes to. The first release recorded none."""
    if _KEY not in document:
        return
    if not isinstance(recorded := document[_KEY], dict):
        raise ValueError("its checksums are malformed")

    def changed(found: Mapping[str, int]) -> list[str]:
        return [name for name, crc in found.items() if recorded.get(name) != crc]

    # A field that was added afterwards, and that this reader skips, changes nothing that it runs.
    parts = changed(_of_parts(document)) and changed(_of_parts(encode(manifest)))
    if names := changed(members) + parts:
        raise ValueError(f"{names[0]} has changed since it was saved")


def _of_parts(document: dict[str, Any]) -> dict[str, int]:
    """Each variant has its own, since a reader may skip some."""
    parts = {f"manifest.json#{variant['target']}": variant for variant in document["variants"]}
    parts["manifest.json"] = {key: value for key, value in document.items() if key not in _NOT_OF_THE_MODEL}
    return {name: zlib.crc32(spell(part)) for name, part in parts.items()}
