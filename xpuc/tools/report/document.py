"""The whole page. It loads nothing, and its one script only adds a filter."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from hashlib import sha256
from importlib.resources import files
from typing import Any

from xpuc.format.artifact import Artifact
from xpuc.format.dtypes import count_bytes
from xpuc.format.manifest import Manifest, Signature, Variant, Weight
from xpuc.format.sizes import Size, format_size
from xpuc.format.symbols import format_symbols
from xpuc.support.wording import count, format_bytes, format_time
from xpuc.tools.report.markup import Column, Content, Markup, aside, facts, fold, lines, percent, table, tag
from xpuc.tools.report.measurements import LaunchTime, Profile
from xpuc.tools.report.pictures import HUES, draw_timeline
from xpuc.tools.report.programs import (
    OPERATORS,
    entry_point,
    format_total,
    kernel_link,
    kernels_and_launches,
    operator_names,
)
from xpuc.tools.report.views import View, check_sizes, entry_views, main_first
from xpuc.tools.summary import (
    describe_needs,
    describe_origin,
    describe_weights,
    gather_fp64_sites,
    slow_emulation,
    summarize,
    variant_remarks,
)

_OVERVIEW = (
    Column("Target", "name"),
    Column("Entry point", "name"),
    *(
        Column(title, "number")
        for title in ("Launches", "Kernels of a call", "Weights on device", "Temporaries")
    ),
    Column("At", "needs"),
    Column("Needs", "needs"),
)


def render_page(artifact: Artifact, title: str, sizes: Mapping[str, int], profile: Profile | None) -> str:
    manifest, summary = artifact.manifest, summarize(artifact)
    check_sizes(manifest, sizes)
    views = [entry_views(manifest, number, sizes, profile) for number in range(len(manifest.variants))]
    profiled = [view for own in views for view in own if view.profile]
    sections = {
        "signature": ("Signature", signatures_section(manifest)),
        "variants": ("Variants", _overview(summary, views)),
        "profile": ("Profile", profile_section(profiled[0], profile) if profile else None),
        "fp64": ("float64", fp64_section(summary)),
        "weights": ("Weights", weights_section(manifest, summary)),
    }
    body: list[Content] = []
    links = []
    for key, (heading, content) in sections.items():
        if content is not None:
            body.append(tag("section", tag("h2", heading), content, id=key))
            links.append(tag("a", heading, href=f"#{key}"))
    unfolded = profiled[0].variant if profiled else manifest.variants[0]
    for number, variant in enumerate(manifest.variants):
        body.append(
            _variant(number, variant, summary["variants"][number], views[number], variant is unfolded)
        )
        links.append(tag("a", variant.target, href=f"#v{number}-top", class_="target"))

    origin = [tag("div", tag("dt", name), tag("dd", text)) for name, text in describe_origin(summary).items()]
    search = tag(
        "input", type="search", id="filter", placeholder="Filter rows", aria_label="Filter rows", hidden=True
    )
    return _document(
        title,
        tag("header", tag("h1", title), tag("dl", origin)),
        tag("nav", tag("div", links), tag("output", id="matches"), search),
        tag("main", body),
    )


def _overview(summary: dict[str, Any], views: Sequence[Sequence[View]]) -> Content:
    rows: list[list[Content]] = []
    for variant, own in zip(summary["variants"], views, strict=True):
        for view in own:
            is_first = view is own[0]
            rows.append(
                [
                    tag("a", variant["target"], href=f"#{view.id}") if is_first else "",
                    tag("a", view.name, href=f"#{view.id}") if len(own) > 1 else None,
                    f"{len(view.program.launches):,}",
                    f"{len(view.kernels):,}",
                    format_bytes(variant["memory"]["weight_bytes"]) if is_first else "",
                    format_total(view.temporaries()),
                    format_symbols(view.symbols) or None,
                    describe_needs(variant) if is_first else "",
                ]
            )
    skipped = [f"{target} was skipped, as it {reason}." for target, reason in summary["skipped"].items()]
    return [table(_OVERVIEW, rows), [tag("p", each, class_="warning") for each in skipped]]


def _variant(
    number: int, variant: Variant, summary: dict[str, Any], views: Sequence[View], is_open: bool
) -> Markup:
    init = View(f"v{number}-init", "init", variant, variant.init, {})
    # A link unfolds the variant only if it leads inside.
    remarks = [tag("p", each, class_="note") for each in variant_remarks(summary)]
    parts = [tag("div", remarks, id=f"v{number}-top")]
    parts += [tag("section", tag("h3", view.name), entry_point(view), id=view.id) for view in views]
    if launches := len(variant.init.launches):
        what = f"{count(launches, 'launch', 'launches')} on the weights alone, once"
        parts.append(tag("section", tag("h3", "At load"), fold(what, kernels_and_launches(init)), id=init.id))
    heading = [tag("h2", variant.target), tag("span", describe_needs(summary), class_="note")]
    return fold(heading, parts, is_open=is_open, class_="variant")


def _document(title: str, *body: Content) -> str:
    style, script = (
        (files("xpuc.tools.report") / name).read_text("utf-8") for name in ("page.css", "page.js")
    )
    digest = b64encode(sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title} - xpuc inspect"),
        # Else a browser asks a server for an icon.
        tag("link", rel="icon", href="data:,"),
        tag("style", Markup(style)),
    )
    page = tag("html", head, tag("body", body, tag("script", Markup(script))), lang="en")
    return f"<!doctype html>\n{page.source}\n"


# The parts of the page that all variants share: the signatures, the float64 sites and the weights.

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


# The part of the page that shows a profile.

_COLUMNS = (
    Column("Kernel", "kernel"),
    Column("Launches", "number"),
    Column("Time", "number"),
    Column("Share", "share"),
    Column("GFLOP/s", "number"),
    Column("GB/s", "number"),
    OPERATORS,
)


def profile_section(view: View, profile: Profile) -> Content:
    timings = {
        kernel: own
        for kernel, steps in view.kernels.items()
        if (own := [each for step in steps for each in profile.timings.get(step, ())])
    }
    slowest = sorted(timings, key=lambda kernel: -sum(each.time for each in timings[kernel]))
    hues = {kernel: hue for hue, kernel in enumerate(slowest[:HUES])}
    sizes = f", with {format_symbols(profile.sizes)}" if profile.sizes else ""
    device = f"{profile.device} ({profile.device_name})"
    what = f"The median of {count(profile.calls, 'call')} of {view.name} on {device}, "
    rows = [_row(view, profile, kernel, timings[kernel], hues.get(kernel, HUES)) for kernel in slowest]
    return [
        tag(
            "p",
            what,
            "in the variant ",
            tag("a", profile.target, href=f"#{view.id}"),
            f"{sizes}.",
            class_="note",
        ),
        facts(
            ("the call", format_time(profile.call_time)),
            (f"in {count(len(profile.launches), 'launch', 'launches')}", format_time(profile.kernel_time)),
            ("ceiling in float32", f"{profile.ceilings.gflops:,.0f} GFLOP/s"),
            ("ceiling of a copy", f"{profile.ceilings.gbps:,.1f} GB/s"),
        ),
        [draw_timeline(view, profile, hues), table(_COLUMNS, rows)] if rows else None,
    ]


def _row(view: View, profile: Profile, number: int, timings: Sequence[LaunchTime], hue: int) -> list[Content]:
    kernel, time = view.variant.kernels[number], sum(each.time for each in timings)
    share = time / (profile.kernel_time or 1)
    # The ceiling is not the matrix unit's.
    gflops = profile.ceilings.gflops if kernel.subgroup_size is None else 0
    return [
        [kernel_link(view, number), aside(kernel.schedule)],
        len(timings),
        format_time(time),
        [f"{share:.1%}", tag("div", class_=f"meter hue{hue}", style=f"width:{percent(share)}")],
        _rate(sum(each.flops for each in timings), time, gflops),
        _rate(sum(each.nbytes for each in timings), time, profile.ceilings.gbps),
        operator_names(
            name for step in view.kernels[number] for name in view.program.launches[step].operators
        ),
    ]


def _rate(amount: float, time: float, ceiling: float) -> Content:
    if not (amount and time):
        return "-"
    rate = amount / time / 1e3
    return [f"{rate:,.1f}", aside(f"{rate / ceiling:.0%} of ceiling") if ceiling else None]
