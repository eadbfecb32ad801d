"""The whole page. It loads nothing, and its one script only adds a filter."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from hashlib import sha256
from importlib.resources import files
from typing import Any

from xpuc.format.artifact import Artifact
from xpuc.format.manifest import Variant
from xpuc.format.symbols import format_symbols
from xpuc.support.wording import count, format_bytes
from xpuc.tools.report.markup import Column, Content, Markup, fold, table, tag
from xpuc.tools.report.measurements import Profile
from xpuc.tools.report.model import fp64_section, signatures_section, weights_section
from xpuc.tools.report.programs import entry_point, kernels_and_launches
from xpuc.tools.report.timings import profile_section
from xpuc.tools.report.views import View, check_sizes, entry_views
from xpuc.tools.summary import describe_needs, describe_origin, summarize, variant_remarks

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
                    format_bytes(sum(view.plan.capacities.values())),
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
