"""The part of the page that shows a profile."""

from collections.abc import Sequence

from xpuc.format.symbols import format_symbols
from xpuc.support.wording import count, format_time
from xpuc.tools.report.markup import Column, Content, aside, facts, percent, table, tag
from xpuc.tools.report.measurements import LaunchTime, Profile
from xpuc.tools.report.pictures import HUES, draw_timeline
from xpuc.tools.report.programs import OPERATORS, kernel_link, operator_names
from xpuc.tools.report.views import View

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
        if (own := [profile.timings[step] for step in steps if step in profile.timings])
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
            (f"in {count(len(profile.timings), 'launch', 'launches')}", format_time(profile.kernel_time)),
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
