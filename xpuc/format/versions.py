"""Reading the manifest of another release: an older one is upgraded, and a later one loses its new variants.

Both steps work on the JSON before it is decoded, and leave what is malformed for the decoder to refuse.
"""

from collections.abc import Mapping
from typing import Any, get_args

from xpuc.targets.profiles import Family, Feature, Flavour

NEWER_XPUC = "install a newer xpuc, or compile the model with this one"

_HOLDERS_OF_LAUNCHES = ("variants", "probes", "init", "program", "launches")


def upgrade(node: Any) -> Any:
    """A copy of a manifest's JSON, or of a part of it, in today's form."""
    match node:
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
