"""Runs a kernel of scalar ops and compares. It needs no compiler, so a pickled `OpKernel` runs anywhere."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from xpuc.runtime.drivers.protocol import Barrier, Dispatch, Download, KernelSource, Upload

COUNT = 4096
"""The length of every operand."""

DTYPES = {
    "i1": np.dtype(bool),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
}
ELEMENTS = {dtype: element for element, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Case:
    op: str
    operands: tuple[np.ndarray, ...]
    expected: np.ndarray
    """Its dtype is the op's result type."""
    predicate: str | None = None
    tolerance: float = 0
    """Relative. Whatever it is, an infinity, a NaN and the sign of a zero must be right."""
    signed_zero: bool = True

    def __str__(self):
        types = ", ".join(ELEMENTS[operand.dtype] for operand in self.operands)
        return f"{self.op} {self.predicate or ''}({types}) -> {ELEMENTS[self.expected.dtype]}"

    def wrong(self, actual, flushes):
        """Where `actual` is wrong. A device that `flushes` may take a subnormal f32 or f64 for zero."""
        if actual.dtype.kind in "bi":
            return actual != self.expected
        tiny = ml_dtypes.finfo(actual.dtype).smallest_normal
        floor = float(tiny) * (1 if flushes and actual.itemsize > 2 else self.tolerance)
        with np.errstate(all="ignore"):
            got, want = actual.astype(np.float64), self.expected.astype(np.float64)
            right = np.isclose(got, want, rtol=self.tolerance, atol=floor, equal_nan=True)
        if self.signed_zero:
            right &= (want != 0) | (np.signbit(got) == np.signbit(want))
        return ~right


@dataclass(frozen=True)
class OpKernel:
    """It takes a buffer for each of `inputs`, then one for each of `outputs`, with a row for each case."""

    source: KernelSource
    groups: int
    inputs: list[np.ndarray]
    outputs: dict[str, list[Case]]

    def run(self, device):
        """Each case with its result."""
        results = [np.empty((len(cases), COUNT), DTYPES[element]) for element, cases in self.outputs.items()]
        views = [array.reshape(-1).view(np.uint8) for array in (*self.inputs, *results)]
        buffers = [device.allocate(view.nbytes) for view in views]
        transfers = [(buffer, view.nbytes) for buffer, view in zip(buffers, views, strict=True)]
        [kernel] = device.build([self.source])
        split = len(self.inputs)
        commands = [
            *(Upload(*transfer) for transfer in transfers[:split]),
            Barrier(),
            Dispatch(kernel, tuple(buffers), (), (self.groups, 1, 1)),
            Barrier(),
            *(Download(*transfer) for transfer in transfers[split:]),
        ]
        device.record(commands).run(views[:split], views[split:])
        for cases, rows in zip(self.outputs.values(), results, strict=True):
            yield from zip(cases, rows, strict=True)

    def failures(self, device):
        """A line for each case that has a wrong result."""
        lines = []
        for case, actual in self.run(device):
            places = np.flatnonzero(case.wrong(actual, flushes=device.info.flavour == "shader"))
            examples = [
                f"{[operand[i].item() for operand in case.operands]} gave {actual[i]}, not {case.expected[i]}"
                for i in places[:3]
            ]
            if examples:
                lines.append(f"{case}: {len(places)} wrong: {'; '.join(examples)}")
        return lines
