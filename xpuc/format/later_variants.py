"""Variants whose needs only a later xpuc knows. A reader skips them, and runs the others."""

from collections.abc import Mapping
from typing import Any, get_args

from xpuc.targets.profiles import Family, Feature, Flavour

NEWER_XPUC = "install a newer xpuc, or compile the model with this one"


def set_aside(document: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The manifest's JSON without them, and the reason for each by its target.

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
    """What is malformed is left for the decoder to refuse."""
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
