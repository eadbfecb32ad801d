"""The sliding window of a convolution or a pooling, read from the indices of its image."""

from collections.abc import Sequence
from dataclasses import dataclass

from xpuc.compiler.codegen.schedules.common.gemm import Gemm
from xpuc.compiler.codegen.schedules.common.space import Place, Space, loops_at
from xpuc.compiler.codegen.spirv.builder import Value
from xpuc.ir.dispatches import Dispatch
from xpuc.ir.expr import Expr, minimum, variable


@dataclass(frozen=True)
class Axis:
    """The image's dimension `dim` is read at `stride * pixel + dilation * tap`, where both are loops."""

    dim: int
    pixel: int
    tap: int
    stride: int
    dilation: int
    taps: int

    def reach(self, pixels: int) -> int:
        """How much of the image so many neighbouring results need."""
        return (pixels - 1) * self.stride + (self.taps - 1) * self.dilation + 1


def axes_of(dispatch: Dispatch) -> list[Axis]:
    """Those of its first reduction, from the outermost. None, unless each is plain and of fixed size."""
    lead, axes = dispatch.reductions[0], []
    loops = [variable(f"loop{number}", 0, None) for number in range(lead.rank)]
    for dim, at in enumerate(lead.index(0, loops)):
        if not isinstance(lead.maps[0][dim], tuple):
            continue
        factors = {
            n: at.terms.get(tuple(loop.atoms), 0) for n, loop in enumerate(loops) if at.depends_on(loop)
        }
        pixels, taps = ([n for n in factors if n in kind] for kind in (lead.parallel, lead.reduced))
        if len(at.terms) != 2 or not len(pixels) == len(taps) == 1 or min(factors.values()) < 1:
            return []
        if not (count := dispatch.extents[taps[0]].constant):
            return []
        axes.append(Axis(dim, pixels[0], taps[0], factors[pixels[0]], factors[taps[0]], count))
    return axes


class Convolution:
    """A GEMM whose rows are images and their pixels, and whose depth is taps and channels."""

    def __init__(self, gemm: Gemm, axes: Sequence[Axis]) -> None:
        self.gemm, self.axes, dispatch = gemm, axes, gemm.dispatch
        windowed = {loop for axis in axes for loop in (axis.pixel, axis.tap)}
        self.images, self.channels = (
            Space(dispatch, tuple(dim for dim in space.dims if dim not in windowed))
            for space in (gemm.rows, gemm.depth)
        )
        self.pixels = [dispatch.extents[axis.pixel] for axis in axes]
        """The result's extent along each axis."""
        self.extents = [dispatch.shapes.of(gemm.generic.operands[0])[axis.dim] for axis in axes]
        """The padded image's."""

    @staticmethod
    def of(gemm: Gemm) -> "Convolution | None":
        axes, generic = axes_of(gemm.dispatch), gemm.generic
        if not axes or generic.is_windowed(1) or any(axis.pixel in generic.loops_of(1) for axis in axes):
            return None
        return Convolution(gemm, axes)

    @property
    def is_channels_last(self) -> bool:
        loads = self.gemm.dispatch.operand_loads(0)
        return bool(loads) and self.channels.is_contiguous(loads[0].offset)

    def image(self, outer: Place, positions: Sequence[Expr], channel: Expr) -> Value:
        """`outer` has the group and the image. A position past the padded image's end reads its last."""
        gemm, tensor = self.gemm, self.gemm.generic.operands[0]
        loops = loops_at(gemm.dispatch, outer, self.channels.at(channel))
        index = list(gemm.generic.index(0, loops))
        for axis, position, extent in zip(self.axes, positions, self.extents, strict=True):
            index[axis.dim] = minimum(position, extent - 1)
        return gemm.evaluator.element(tensor, tuple(index)).to("f32")

    def filter(self, outer: Place, column: Expr, taps: Sequence[Expr], channel: Expr) -> Value:
        gemm = self.gemm
        window = {axis.tap: tap for axis, tap in zip(self.axes, taps, strict=True)}
        places = (outer, gemm.columns.at(column), window, self.channels.at(channel))
        return gemm.evaluator.operand(gemm.generic, 1, loops_at(gemm.dispatch, *places)).to("f32")

    def write(self, total: Value, outer: Place, pixels: Sequence[Expr], column: Expr) -> None:
        gemm = self.gemm
        place = {axis.pixel: pixel for axis, pixel in zip(self.axes, pixels, strict=True)}
        loops = loops_at(gemm.dispatch, outer, place, gemm.columns.at(column))
        gemm.evaluator.finish_gemm(total, loops)
