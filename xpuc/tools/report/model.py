"""The parts of the page that all variants share: the signatures, the float64 sites and the weights."""

from collections.abc import Sequence
from typing import Any

from xpuc.format.dtypes import count_bytes
from xpuc.format.manifest import Manifest, Signature, Weight
from xpuc.format.sizes import Size, format_size
from xpuc.support.wording import count, format_bytes
from xpuc.tools.report.markup import Column, Content, aside, fold, lines, table, tag
from xpuc.tools.report.programs import OPERATORS, operator_names
from xpuc.tools.report.views import main_first
from xpuc.tools.summary import describe_weights, gather_fp64_sites, slow_emulation

_SHORT = 12
"""The most rows of a table that starts unfolded."""
_NAME, _DTYPE, _SHAPE = Column("Name", "name"), Column("Type"), Column("Shape", "shape")


def signatures_section(manifest: Manifest) -> Content:
    return [_signature(name, signature) for name, signature in main_first(manifest)]


def fp64_section(summary: dict[str, Any]) -> Content:
    rows = [
        [source, operator_names(operators), lines([_treatment(*each) for each in treatments.items()])]
        for (source, operators), treatments in gather_fp64_sites(summary["variants"]).items()
    ]
    if not rows:
        return None
    warning = slow_emulation(summary["variants"])
    return [
        tag("p", [tag("span", line) for line in warning.splitlines()], class_="warning") if warning else None,
        table((Column("Source line", "sources"), OPERATORS, Column("Treatment")), rows),
    ]


def weights_section(manifest: Manifest, summary: dict[str, Any]) -> Content:
    if not manifest.weights:
        return None
    sizes = [count_bytes(weight.dtype, weight.shape) for weight in manifest.weights]
    rows: list[list[Content]] = [
        [
            [weight.name, [aside(f"also {alias}") for alias in weight.aliases]],
            f"int{weight.quantization.bits}" if weight.quantization else weight.dtype,
            _shape((weight.quantization or weight).shape),
            format_bytes(nbytes),
            ", ".join(_remarks(weight)) or None,
        ]
        for weight, nbytes in zip(manifest.weights, sizes, strict=True)
    ]
    columns = (_NAME, _DTYPE, _SHAPE, Column("Stored", "number"), Column("Remarks"))
    return fold(describe_weights(summary), table(columns, rows), is_open=len(rows) <= _SHORT)


def _signature(name: str, signature: Signature) -> Content:
    written = {index for index, _ in signature.mutations}
    rows = [
        ["input, mutated" if index in written else "input", spec.name, spec.dtype, _shape(spec.shape)]
        for index, spec in enumerate(signature.inputs)
    ]
    rows += [["output", spec.name, spec.dtype, _shape(spec.shape)] for spec in signature.outputs]
    checks: list[Content] = [
        [
            tag("code", f"{format_size(check.left)} {check.relation} {format_size(check.right)}"),
            f" {check.message}",
        ]
        for check in signature.checks
    ]
    title = f"{count(len(signature.inputs), 'input')}, {count(len(signature.outputs), 'output')}"
    return [
        tag("p", tag("b", name), str(signature), class_="signature"),
        fold(title, table((Column("Role"), _NAME, _DTYPE, _SHAPE), rows)),
        fold(f"{count(len(checks), 'condition')} on the sizes", lines(checks)) if checks else None,
    ]


def _treatment(how: str, targets: Sequence[str]) -> Content:
    return [tag("b" if how == "native" else "mark", how), f" on {', '.join(targets)}"]


def _shape(shape: Sequence[Size]) -> str:
    return f"[{', '.join(map(format_size, shape))}]"


def _remarks(weight: Weight) -> list[str]:
    form = weight.quantization
    remarks = [
        f"groups of {form.group} along axis {form.axis}" if form else "",
        f"{weight.model_dtype} in the model" if weight.model_dtype != weight.dtype else "",
        "mutable" if weight.mutable else "",
        "" if weight.persistent else "not in the state dict",
    ]
    return [each for each in remarks if each]
