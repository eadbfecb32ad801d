"""The memory plan and the timeline. Widths are percentages, so a picture stretches and its text does not."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count, groupby

from xpuc.support.wording import format_bytes, format_time, list_some
from xpuc.tools.report.markup import Content, Markup, percent, tag
from xpuc.tools.report.measurements import Profile
from xpuc.tools.report.views import UPLOAD, Lifetime, MemoryPlan, Role, View

# Lengths are in pixels.
_LANES, _TALLEST_LANE, _GAP = 400, 72, 2
_TEXT, _THIN_LANE, _THINNEST_BAR = 16, 5, 4
_CURVE, _AXIS, _TIMELINE = 56, 22, 44
_ZOOMED_STEP = 14
_MOST_NAMED_LANES = 32
_CROWDED = 80
"""More steps than this are too narrow to point at."""
_LETTERS = 145
"""About how many fit across a picture on a wide screen."""
_TICKS = 8

HUES = 6
"""How many of the slowest kernels have a colour of their own."""

_ROLES: dict[Role, str] = {
    "input": "input",
    "temporary": "temporary",
    "output": "output",
    "state": "new state",
}


def draw_plan(view: View) -> Markup:
    """The bytes alive at each step, and below that a lane for each buffer, with a bar for each tensor."""
    plan = view.plan
    live, steps = plan.live_bytes(), plan.launches + 2
    lanes, scale = _lay_out(plan.capacities, top=_CURVE + _AXIS)
    height = max((top + tall for top, tall in lanes.values()), default=_CURVE + _AXIS)
    names = [_label("alive", format_bytes(max(live)), _TEXT / 2), *_lane_labels(plan, lanes)]
    peak = percent((live.index(max(live)) + 0.5) / steps)
    shapes: list[Content] = [
        _curve(live),
        _axis(plan),
        [_rect(0, 1, top, tall, class_="lane", data_buffer=buffer) for buffer, (top, tall) in lanes.items()],
        [_bar(view, each, lanes[each.buffer], scale) for each in plan.lifetimes],
        tag("line", x1=peak, x2=peak, y1=0, y2=height, class_="peak"),
    ]
    roles = {each.role for each in plan.lifetimes}
    legend = [tag("span", text, class_=f"key {role}") for role, text in _ROLES.items() if role in roles]
    legend.append(tag("span", "most alive", class_="key peak"))
    description = (
        f"{len(lanes)} buffers over {plan.launches} launches. The table of launches has the figures."
    )
    return _figure(
        tag("svg", names, height=height + _TEXT // 2, class_="names"),
        shapes,
        height,
        steps,
        legend,
        description,
    )


def draw_timeline(view: View, profile: Profile, hues: Mapping[int, int]) -> Markup:
    length = max((each.start + each.time for each in profile.launches), default=0) or 1
    shapes: list[Content] = [_rect(0, 1, 0, _TIMELINE, class_="lane")]
    for timing in profile.launches:
        step = timing.index
        kernel = view.program.launches[step].kernel
        title = f"launch {step}, {_launch_text(view, step)}: {format_time(timing.time)}"
        style = f"bar hue{hues.get(kernel, HUES)}"
        bar = _rect(timing.start / length, timing.time / length, 0, _TIMELINE, class_=style)
        shapes.append(_link(view.launch_id(step), title, bar))
    for share, anchor in ((0, "start"), (0.5, "middle"), (1, "end")):
        text = format_time(share * length)
        shapes.append(tag("text", text, x=percent(share), y=_TIMELINE + _TEXT, text_anchor=anchor))
    legend = [tag("span", view.kernel_name(kernel), class_=f"key hue{hue}") for kernel, hue in hues.items()]
    if len(view.kernels) > len(hues):
        legend.append(tag("span", "others", class_=f"key hue{HUES}"))
    description = "The launches on a timeline. The table of launches has their times."
    return _figure(None, shapes, _TIMELINE + _AXIS, len(profile.launches), legend, description)


def _figure(
    names: Content, shapes: Content, height: int, steps: int, legend: Sequence[Content], description: str
) -> Markup:
    zoom = tag("label", tag("input", type="checkbox"), " zoom in") if steps > _CROWDED else None
    plot = tag("svg", shapes, height=height, role="img", aria_label=description, class_="plot")
    scroller = tag("div", plot, class_="scroller", style=f"--zoomed:{steps * _ZOOMED_STEP}px")
    picture = tag("div", names, scroller, class_="picture")
    return tag("figure", tag("figcaption", legend, zoom), picture, class_="crowded" if zoom else None)


def _lay_out(capacities: Mapping[int, int], top: int) -> tuple[dict[int, tuple[int, int]], float]:
    """The top and the height of each buffer's lane, and the pixels for a byte."""
    sizes = [1, *capacities.values()]
    scale = min(_TALLEST_LANE / max(sizes), _LANES / sum(sizes))
    least = _TEXT if len(capacities) <= _MOST_NAMED_LANES else min(-(-_LANES // len(sizes)), _THIN_LANE)
    lanes = {}
    for buffer, nbytes in capacities.items():
        height = max(round(nbytes * scale), least)
        lanes[buffer] = (top, height)
        top += height + min(height // 4, _GAP)
    return lanes, scale


def _lane_labels(plan: MemoryPlan, lanes: Mapping[int, tuple[int, int]]) -> Iterator[Content]:
    """Of lanes too thin for text, one now and then: they are sorted, so that tells the others' sizes."""
    last = 0.0
    for buffer, (top, tall) in lanes.items():
        middle = top + tall / 2
        if tall >= _TEXT or middle >= last + 2 * _TEXT:
            yield _label(f"buffer {buffer}", format_bytes(plan.capacities[buffer]), middle)
            last = middle


def _label(name: str, size: str, middle: float) -> Content:
    y = round(middle) + 4
    return [tag("text", name, x=0, y=y), tag("text", size, x="95%", y=y, text_anchor="end", class_="figure")]


def _curve(live: Sequence[int]) -> Iterator[Markup]:
    step, peak = 0, max(*live, 1)
    for nbytes, run in groupby(live):
        length, height = len(list(run)), _CURVE * nbytes / peak
        title = tag("title", f"{format_bytes(nbytes)} alive")
        yield _rect(step / len(live), length / len(live), _CURVE - height, height, title, class_="live")
        step += length


def _axis(plan: MemoryPlan) -> Iterator[Markup]:
    strides = (digit * 10**power for power in count() for digit in (1, 2, 5))
    stride = next(each for each in strides if plan.launches <= each * (_TICKS + 2))
    y, margin = _CURVE + _TEXT - 1, stride // 2
    yield tag("text", "in", x=0, y=y)
    for step in range(stride if margin else 0, plan.launches - margin, stride):
        yield tag(
            "text", step, x=percent((step - UPLOAD + 0.5) / (plan.launches + 2)), y=y, text_anchor="middle"
        )
    yield tag("text", "out", x="100%", y=y, text_anchor="end")


def _bar(view: View, lifetime: Lifetime, lane: tuple[int, int], scale: float) -> Markup:
    plan, (top, tall) = view.plan, lane
    steps = plan.launches + 2
    left, width = (lifetime.first - UPLOAD) / steps, (lifetime.last - lifetime.first + 1) / steps
    height = min(max(lifetime.nbytes * scale, _THINNEST_BAR), tall)
    size, is_written = format_bytes(lifetime.nbytes), plan.is_exact and 0 <= lifetime.first < plan.launches
    operators = _operators(view, lifetime.first) if is_written else ""
    what = f"{_ROLES[lifetime.role]} {lifetime.name}".rstrip()
    title = f"{what}: {size} in buffer {lifetime.buffer}, {_span(plan, lifetime)}"
    style = f"bar {lifetime.role}" + " thin" * (height < _THINNEST_BAR)
    shapes = [_rect(left, width, top + tall - height, height, class_=style)]
    label = _shorten(size, lifetime.name or operators, int(width * _LETTERS))
    if height >= _TEXT and label:
        # An inner picture cuts its text off at the bar's end.
        text = tag("text", label, x=6, y=_TEXT - 4)
        y = round(top + tall - (height + _TEXT) / 2)
        shapes.append(tag("svg", text, x=percent(left), y=y, width=percent(width), height=_TEXT))
    if not is_written:
        return tag("g", tag("title", title), shapes)
    return _link(
        view.launch_id(lifetime.first), f"{title}, from {_launch_text(view, lifetime.first)}", shapes
    )


def _shorten(size: str, name: str, room: int) -> str:
    """As much as fits, in whole items of a list."""
    items = name.split(", ")
    labels = [f"{size} {', '.join(items[:kept])}" for kept in range(len(items), 0, -1)]
    return next((label for label in (*labels, size) if len(label) < room), "")


def _span(plan: MemoryPlan, lifetime: Lifetime) -> str:
    first = "the upload" if lifetime.first == UPLOAD else f"launch {lifetime.first}"
    if lifetime.last == lifetime.first:
        return f"{first} only"
    return f"{first} to {'the end' if lifetime.last == plan.launches else f'launch {lifetime.last}'}"


def _launch_text(view: View, step: int) -> str:
    name, operators = view.kernel_name(view.program.launches[step].kernel), _operators(view, step)
    return f"{name} ({operators})" if operators else name


def _operators(view: View, step: int) -> str:
    return list_some(name.removeprefix("aten.") for name in view.program.launches[step].operators)


def _link(target: str, title: str, shapes: Content) -> Markup:
    """Not a stop for the keyboard: there may be thousands, and the tables lead to the same places."""
    return tag("a", tag("title", title), shapes, href=f"#{target}", tabindex=-1)


def _rect(
    left: float, width: float, top: float, height: float, *children: Content, **others: str | int
) -> Markup:
    y, tall = (f"{round(length, 1):g}" for length in (top, height))
    return tag("rect", children, x=percent(left), width=percent(width), y=y, height=tall, **others)
