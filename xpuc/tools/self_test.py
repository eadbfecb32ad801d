"""Small models that cover every schedule, compiled for a device and compared with eager PyTorch on it."""

import copy
import textwrap
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from xpuc.compiler.frontend import Source
from xpuc.compiler.options import CompileOptions
from xpuc.compiler.pipeline import compile_model
from xpuc.format.artifact import Artifact
from xpuc.format.manifest import MAIN
from xpuc.pipelines.load import load_compiled
from xpuc.runtime.devices import Candidate
from xpuc.runtime.selection import best_target, portable_target
from xpuc.support.errors import XpucError
from xpuc.support.wording import count

_TOLERANCES = {None: 1e-4, "fp16": 1e-2, "bf16": 5e-2}
_CALLS = 3
"""A race, or memory that a kernel expects to find cleared, may show only in a later call."""


@dataclass(frozen=True)
class Case:
    name: str
    module: nn.Module
    inputs: tuple[Tensor, ...]
    precision: str | None = None
    dynamic_shapes: Any = None
    fp64: str = "auto"
    quantize: str | None = None


@dataclass(frozen=True)
class _Outcome:
    passed: bool
    summary: str
    schedules: tuple[str, ...] = ()


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


class _RunningSum(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.total = nn.Buffer(torch.zeros(100))

    def forward(self, x: Tensor) -> Tensor:
        return self.total.add_(x) * 2


def run_self_test(device: Candidate, heading: str, path: Path, echo: Callable[[str], None]) -> None:
    """Run every case and write a report to `path`, below `heading`. Raises `XpucError` if one fails."""
    try:
        report = path.open("w", encoding="utf-8")
    except OSError as error:
        raise XpucError(f"cannot write {path}: {error.strerror}", "name another file with -o") from None

    def tell(line: str) -> None:
        """At once, so that if a driver ends the process, the report's last line names the case."""
        echo(line)
        print(line, file=report, flush=True)

    verdicts = []
    with report:
        print(heading, file=report)
        tell(f"self-test on {device}")
        for case in cases():
            tell(f"  {case.name}")
            for target, outcome in _run_case(case, device).items():
                verdicts.append(outcome.passed)
                line = f"{'ok' if outcome.passed else 'FAILED'} for {target}: {outcome.summary}"
                tell(textwrap.indent(line, "    "))
                report.writelines(f"      {schedule}\n" for schedule in outcome.schedules)
        tell(f"{sum(verdicts)} of {count(len(verdicts), 'check')} passed")
    if not all(verdicts):
        raise XpucError("the self-test failed", f"attach {path} to a bug report")


def cases() -> list[Case]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return [*_row_cases(), *_gemm_cases()]


def _row_cases() -> Iterator[Case]:
    """Most extents are no multiple of a tile's, so that the edges are tested."""
    x = torch.randn(37, 250)
    yield Case("elementwise", _Function(lambda x: (x.sin() + x.exp()).tanh() / (x * x + 1).sqrt()), (x,))
    yield Case(
        "integers", _Function(lambda n: n // 7 + n % 5 * (n > 0)), (torch.randint(-(2**40), 2**40, (99,)),)
    )
    yield Case("views", _Function(lambda x: functional.pad(torch.cat([x.T, x.T[::2]]), (1, 2))), (x,))
    yield Case("gather", nn.Embedding(100, 48), (torch.randint(100, (3, 17)),))
    yield Case("softmax", nn.Softmax(-1), (x,))
    yield Case("layer norm", nn.LayerNorm(250), (x,))
    yield Case("column sums", _Function(lambda x: x.sum(0)), (x,))
    yield Case("long reduction", _Function(lambda x: x.square().mean()), (torch.randn(100_003),))
    yield Case("argmax", _Function(lambda x: x.argmax(-1)), (x,))
    yield Case("scan", _Function(lambda x: x.cumsum(-1)), (x,))
    yield Case("pooling", nn.MaxPool2d(3, 2, 1), (torch.randn(2, 8, 15, 15),))
    yield Case("state", _RunningSum(), (torch.randn(100),))
    yield Case("scatter", _Function(lambda x, at: x.index_add(0, at, x)), (x, torch.randint(5, (37,))))
    # In float32, the sum would lose all of x.
    yield Case("emulated float64", _Function(lambda x: x + 1e9 - 1e9), (x.double(),), fp64="emulate")


def _gemm_cases() -> Iterator[Case]:
    linear, rows = nn.Sequential(nn.Linear(200, 136), nn.GELU()), (torch.randn(75, 200),)
    convolution = nn.Sequential(nn.Conv2d(16, 40, 3, padding=1), nn.BatchNorm2d(40), nn.ReLU()).eval()
    image, heads = (torch.randn(2, 16, 15, 15),), tuple(torch.randn(3, 2, 4, 33, 32))
    attention = _Function(functional.scaled_dot_product_attention)
    for precision in _TOLERANCES:
        yield Case(f"GEMM {precision or 'fp32'}", linear, rows, precision)
    for precision in (None, "fp16"):
        yield Case(f"convolution {precision or 'fp32'}", convolution, image, precision)
        yield Case(f"attention {precision or 'fp32'}", attention, heads, precision)
    yield Case("attention of one query", attention, (heads[0][:, :, :1].clone(), *heads[1:]))
    yield Case("quantized GEMM", linear, rows, quantize="int8")
    yield Case("quantized GEMV", linear, (torch.randn(1, 200),), quantize="int4")
    yield Case("split-K GEMM", nn.Linear(2048, 24), (torch.randn(9, 2048),))
    yield Case("GEMV", nn.Linear(500, 300), (torch.randn(1, 500),))
    yield Case("depthwise convolution", nn.Conv2d(16, 16, 3, groups=16), image)
    yield Case("dynamic batch", linear, rows, dynamic_shapes=({0: torch.export.Dim("batch", max=1024)},))


def _run_case(case: Case, device: Candidate) -> dict[str, _Outcome]:
    """The outcome for the device's best target, and for the portable one that it would fall back to.

    No failure is raised, since the report must tell of all the cases.
    """
    targets = list(dict.fromkeys([best_target(device.info), portable_target(device.info)]))
    options = CompileOptions(targets, case.fp64, case.precision, case.quantize)
    try:
        artifact = compile_model({MAIN: Source(case.module, case.inputs, None, case.dynamic_shapes)}, options)
    except Exception as error:
        return dict.fromkeys(targets, _failure(error))
    outcomes = {}
    for target in targets:
        try:
            outcomes[target] = _check(case, artifact, device, target)
        except Exception as error:
            outcomes[target] = _failure(error)
    return outcomes


def _check(case: Case, artifact: Artifact, device: Candidate, target: str) -> _Outcome:
    reference, errors = copy.deepcopy(case.module), []
    # Naming the target rules out a fall-back, which would hide that it fails.
    with load_compiled(artifact, device.name, target) as run, torch.no_grad():
        if case.quantize:
            reference.load_state_dict({name: torch.tensor(each) for name, each in run.state_dict().items()})
        for _ in range(_CALLS):
            wanted, start = reference(*case.inputs), time.perf_counter()
            found = run(*case.inputs)
            seconds = time.perf_counter() - start
            errors.append(_error(found, wanted))
    [variant] = [variant for variant in artifact.manifest.variants if variant.target == target]
    launches = [launch for program in variant.programs.values() for launch in program.launches]
    schedules = tuple(dict.fromkeys(variant.kernels[launch.kernel].schedule for launch in launches))
    # Unlike the built-in, torch's maximum keeps a NaN.
    worst = float(torch.tensor(errors).max())
    return _Outcome(
        worst <= _TOLERANCES[case.precision], f"error {worst:.1e}, {1e3 * seconds:.2f} ms", schedules
    )


def _error(found: Tensor, wanted: Tensor) -> float:
    """The largest difference relative to the largest value, or the number of wrong integers."""
    if not wanted.is_floating_point():
        return float((found != wanted).sum())
    return float((found - wanted).abs().max() / wanted.abs().max())


def _failure(error: Exception) -> _Outcome:
    return _Outcome(False, str(error) if isinstance(error, XpucError) else f"{type(error).__name__}: {error}")
