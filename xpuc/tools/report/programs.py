"""One program of a variant: its memory plan, its kernels and its launches."""

import re
from collections.abc import Iterable, Sequence

from xpuc.format.manifest import Launch, Native
from xpuc.format.sizes import Size, format_size
from xpuc.format.symbols import format_symbols
from xpuc.support.wording import count, format_bytes, format_time
from xpuc.tools.listing import list_instructions
from xpuc.tools.report.markup import Column, Content, aside, facts, fold, lines, table, tag
from xpuc.tools.report.pictures import draw_plan
from xpuc.tools.report.views import View

OPERATORS, SOURCES = Column("Operators", "operators"), Column("Source lines", "sources")
_SITE = re.compile(r"(?P<file>.*):(?P<line>[0-9]{1,9})(?P<function> in .*)?")
_VARIES = "varies"
_COSTS = (Column("FLOPs", "number"), Column("Moves", "number"), Column("Time", "number"))
_KERNEL_COLUMNS = (
    Column("Kernel", "kernel"),
    Column("Launches", "number"),
    OPERATORS,
    SOURCES,
    Column("Work-group", "number"),
    Column("Native binary", "number"),
    *_COSTS,
)
_LAUNCH_COLUMNS = (
    Column("Launch", "number"),
    Column("Kernel"),
    OPERATORS,
    SOURCES,
    Column("Writes", "writes"),
    *_COSTS,
)


def entry_point(view: View) -> Content:
    sizes: Content = [
        "At ",
        tag("b", format_symbols(view.symbols)),
        ". ",
        tag("code", "--size"),
        " sets others.",
    ]
    return [
        tag("p", sizes, class_="note sizes") if view.symbols else None,
        _memory_plan(view) if view.program.is_straight else _instructions(view),
        tag("h4", "Kernels"),
        kernels_and_launches(view),
    ]


def format_total(nbytes: int | None) -> str:
    return _VARIES if nbytes is None else format_bytes(nbytes)


def _instructions(view: View) -> Content:
    reading = (
        "A call decides which launches run, how often, and on what sizes, so there is no fixed memory plan. "
        "FLOPs and bytes below are for one run of each launch, and times are for the whole call."
    )
    return [
        facts(("launches", f"{len(view.program.launches):,}"), ("kernels", f"{len(view.kernels):,}")),
        tag("h4", "Instructions"),
        tag("p", reading, class_="note"),
        tag("pre", [[line, tag("br")] for line in list_instructions(view.program)]),
    ]


def _memory_plan(view: View) -> Content:
    plan, launches = view.plan, view.program.launches
    figures = facts(
        ("launches", f"{len(launches):,}"),
        ("kernels", f"{len(view.kernels):,}"),
        ("barriers", f"{sum(launch.barrier for launch in launches):,}"),
        ("FLOPs", _format_flops(sum(view.measure(launch.flops) for launch in launches))),
        (f"in {count(len(plan.capacities), 'buffer')}", format_bytes(sum(plan.capacities.values()))),
        ("most alive", format_bytes(max(plan.live_bytes())) if plan.is_exact else None),
        (
            "without reuse",
            format_bytes(sum(each.nbytes for each in plan.lifetimes)) if plan.is_exact else None,
        ),
    )
    reading = (
        "A lane is a buffer. A bar is a tensor, as tall as its size, from the launch that writes it to the "
        "last that reads it. The smallest are drawn larger."
        if plan.is_exact
        else "A lane is a buffer, and its bar spans its first and last use. To see each tensor and the "
        "source lines, compile the model again."
    )
    return [
        figures,
        tag("h4", "Memory plan"),
        tag("p", reading, class_="note"),
        draw_plan(view),
    ]


def kernels_and_launches(view: View) -> Content:
    steps = range(len(view.program.launches))
    if not steps:
        return tag("p", "It launches nothing.", class_="note")
    kernels = [_kernel_row(view, kernel, own) for kernel, own in view.kernels.items()]
    writes = _writes(view)
    launches = [_launch_row(view, step, writes[step]) for step in steps]
    return [
        table(_KERNEL_COLUMNS, kernels, [view.kernel_id(kernel) for kernel in view.kernels]),
        fold(
            f"{count(len(steps), 'launch', 'launches')}, in order",
            table(_LAUNCH_COLUMNS, launches, [view.launch_id(step) for step in steps]),
        ),
    ]


def operator_names(names: Iterable[str]) -> Content:
    return [[tag("code", name.removeprefix("aten.")), " "] for name in dict.fromkeys(names)]


def kernel_link(view: View, kernel: int) -> Content:
    return tag("a", view.kernel_name(kernel), href=f"#{view.kernel_id(kernel)}")


def _provenance(launches: Sequence[Launch]) -> list[Content]:
    """The operators and the source lines. The lines of one function share a row."""
    functions: dict[tuple[str, str], set[int]] = {}
    for source in (source for launch in launches for source in launch.sources):
        if site := _SITE.fullmatch(source):
            functions.setdefault((site["file"], site["function"] or ""), set()).add(int(site["line"]))
        else:
            functions[source, ""] = set()
    rows: list[Content] = [
        [file, ":" * bool(numbers), ", ".join(map(str, sorted(numbers))), function and tag("i", function)]
        for (file, function), numbers in functions.items()
    ]
    return [operator_names(name for launch in launches for name in launch.operators), lines(rows)]


def _format_flops(flops: int) -> str | None:
    for prefix, size in (("T", 10**12), ("G", 10**9), ("M", 10**6), ("k", 10**3)):
        if flops >= size:
            return f"{flops / size:,.1f} {prefix}"
    return str(flops) if flops else None


def _kernel_row(view: View, number: int, steps: Sequence[int]) -> list[Content]:
    kernel = view.variant.kernels[number]
    local_memory = (kernel.native or kernel).local_memory
    group = [
        kernel.group_size,
        aside(f"{format_bytes(local_memory)} local") if local_memory else None,
        aside(f"sub-groups of {kernel.subgroup_size}") if kernel.subgroup_size else None,
    ]
    return [
        [tag("b", view.kernel_name(number), title=kernel.module), aside(kernel.schedule)],
        tag("a", len(steps), href=f"#{view.launch_id(steps[0])}", title="go to the first"),
        *_provenance([view.program.launches[step] for step in steps]),
        group,
        _native(kernel.native) if kernel.native else None,
        *_costs(view, steps),
    ]


def _native(native: Native) -> Content:
    spills = f"spills {format_bytes(native.spill_bytes)}"
    return [
        f"SIMD {native.simd_width}",
        aside(tag("mark", spills) if native.spill_bytes else "no spills"),
        aside(native.chip),
    ]


def _launch_row(view: View, step: int, writes: Sequence[Content]) -> list[Content]:
    launch = view.program.launches[step]
    return [
        step,
        kernel_link(view, launch.kernel),
        *_provenance([launch]),
        lines(writes),
        *_costs(view, [step]),
    ]


def _costs(view: View, steps: Sequence[int]) -> list[Content]:
    launches = [view.program.launches[step] for step in steps]
    timings = view.profile.timings if view.profile else {}
    times = [each.time for step in steps for each in timings.get(step, ())]
    flops = view.total(launch.flops for launch in launches)
    return [
        _VARIES if flops is None else _format_flops(flops),
        format_total(view.total(launch.nbytes for launch in launches)),
        format_time(sum(times)) if times else None,
    ]


def _writes(view: View) -> list[list[Content]]:
    """For each launch, where its results go and how long they stay."""
    lifetimes = view.plan.lifetimes if view.signature and view.program.is_straight else []
    lasts = {(each.first, each.buffer): each.last for each in lifetimes}

    def describe(step: int, index: int, size: Size) -> Content:
        buffer, last = view.variant.buffers[index], lasts.get((step, index))
        nbytes = view.total([size])
        amount = f"{format_size(size)} bytes" if nbytes is None else format_bytes(nbytes)
        place = f"{amount} to {buffer.name or f'buffer {index}'}"
        if last is None:
            return place
        return [
            place,
            aside("until the end" if last == len(view.program.launches) else f"until launch {last}"),
        ]

    return [
        [describe(step, index, nbytes) for index, nbytes in launch.writes]
        for step, launch in enumerate(view.program.launches)
    ]
