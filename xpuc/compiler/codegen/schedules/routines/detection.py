"""The parts of object detectors whose loops depend on the data."""

from collections.abc import Iterator

from xpuc.compiler.codegen.math import floats
from xpuc.compiler.codegen.schedules.routines.team import Array, Team, routine
from xpuc.compiler.codegen.spirv.builder import Value
from xpuc.ir.expr import Expr, minimum


@routine(steps=lambda rows, count: count * count)
def suppress(team: Team, source: Array, threshold: Array, copy: Array, kept: Array) -> None:
    """Each box that is still kept drops the later ones of its class that it overlaps by too much.

    A column of `source` has a box's two corners, its area and its class.
    """
    (count,), limit = kept.shape, threshold[0]
    kept = team.workspace(kept, lambda _: kept.constant(1))
    boxes = team.workspace(copy, source.at)
    for best in team.steps(0, count):
        with team.k.when(kept[best].to("i1")):
            left, top, right, bottom, area, kind = (boxes[row, best] for row in range(6))
            for other in team.across(best + 1, count, unroll=4):
                width = _shared_length(left, right, boxes[0, other], boxes[2, other])
                shared = width * _shared_length(top, bottom, boxes[1, other], boxes[3, other])
                overlap = floats.divide(shared, area + boxes[4, other] - shared)
                kept[other] = ((overlap > limit) & kind.equals(boxes[5, other])).select(0, kept[other])
            team.sync()


def _shared_length(start: Value, end: Value, other_start: Value, other_end: Value) -> Value:
    """A NaN goes through the comparisons as it does through torchvision's."""
    length = (other_end < end).select(other_end, end) - (start < other_start).select(other_start, start)
    return (length > 0).select(length, 0)


@routine(steps=lambda channels: channels * 16)
def average_bin(team: Team, images: Array, which: Array, bins: Array, means: Array, samples: int) -> None:
    """The mean of a grid of bilinear samples in each channel of one image.

    For each axis, `bins` has the start, the size and the number of samples. `samples` is that number, or 0 if
    it varies.
    """
    channels, height, width = images.shape
    image, _ = team.evaluator.confine(which[0], images.count)
    down, along = ([bins[axis, column] for column in range(3)] for axis in range(2))
    for channel in team.across(0, channels):
        means[channel] = means.constant(0)
    for rows in _samples(team, down, height, samples):
        for columns in _samples(team, along, width, samples):
            corners = [(y, x, a * b) for y, a in rows for x, b in columns]
            for channel in team.across(0, channels):
                a, b, c, d = (weight * images.of(image, channel, y, x) for y, x, weight in corners)
                means[channel] += a + b + c + d
    count = floats.maximum_number(down[2] * along[2], bins.constant(1))
    for channel in team.across(0, channels):
        means[channel] /= count


@routine(steps=lambda width, channels: width * channels * 64)
def spread_bins(
    team: Team, line: Array, which: Array, bins: Array, grad: Array, column: Array, sums: Array, samples: int
) -> None:
    """The gradient of `average_bin` in the image and the row that `line` names. `column` gives the height."""
    k, (width, channels), (pooled_rows, pooled_columns, *_) = team.k, sums.shape, bins.shape

    def bin_of(*index: Expr | int) -> list[Value]:
        return [bins.of(*index, part) for part in range(3)]

    for index in team.everywhere(sums.shape):
        sums[index] = sums.constant(0)
    for region in team.steps(0, which.count):
        with k.when(which.of(region).equals(line[0])):
            for i in team.steps(0, pooled_rows):
                for rows in _samples(team, bin_of(region, i, 0, 0), column.shape[0], samples):
                    a, b = (k.index(y).equals(line[1]).select(weight, 0) for y, weight in rows)
                    with k.when(a + b > 0):
                        share = (a + b) / (bin_of(region, i, 0, 0)[2] * bin_of(region, i, 0, 1)[2])
                        for j in team.steps(0, pooled_columns):
                            for columns in _samples(team, bin_of(region, i, j, 1), width, samples):
                                for channel in team.across(0, channels):
                                    for x, weight in columns:
                                        sums[x, channel] += share * weight * grad.of(region, i, j, channel)


def _samples(team: Team, bin: list[Value], extent: Expr, samples: int) -> Iterator[list[tuple[Expr, Value]]]:
    """For each sample that is at most a pixel outside the image, its two pixels and their weights."""
    k, (start, size, count), element = team.k, bin, bin[0].type.element
    end, zero = k.index(extent).to(element), start.like(0)
    skipped, steps = zero, Expr.of(samples)
    if not samples:
        # Samples are then nearly a pixel apart, so hardly more than `extent` count in a box of any size.
        skipped = floats.maximum_number(floats.floor((-1 - start) * count / size - 0.5), zero)
        left = floats.minimum(floats.maximum_number(count - skipped, zero), end + 5)
        steps = k.bind(left.to("i32"), extent + 5)
    for step in team.steps(0, steps):
        place = start + floats.divide((skipped + k.index(step).to(element) + 0.5) * size, count)
        with k.when((place >= -1) & (place <= end) & (end > 0)):
            place = floats.clamp(place, zero, end - 1)
            low, _ = team.evaluator.confine(place.to("i32"), extent)
            part = place - floats.floor(place)
            yield [(low, 1 - part), (minimum(low + 1, extent - 1), part)]
