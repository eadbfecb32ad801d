"""Vulkan against PyTorch on CUDA, in fp16: models against a CUDA graph.

The GPU's machine needs no compiler: `prepare` writes programs without weights, and `run` seeds them.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import xpuc
from benchmarks.models import Case, relative_error, seeded
from benchmarks.other_models import OTHERS
from benchmarks.timing import median_times, print_row
from benchmarks.weightless import save_programs
from xpuc.format.dtypes import as_bytes
from xpuc.runtime.drivers.native import copy_bytes
from xpuc.runtime.drivers.protocol import Barrier
from xpuc.runtime.execution.submissions import Submissions, dispatches

TARGET = "vulkan-nvidia"
_TARGETED = (("resnet-50", 1), ("minilm", 1), ("bert-base", 1), ("resnet-50", 32), ("bert-base", 32))
MODELS = {
    f"{name}-{batch}": (name, batch)
    for name, batch in (*_TARGETED, *((name, other.batch) for name, other in OTHERS.items()))
}


def prepare(folder: Path, names: Sequence[str] = tuple(MODELS)) -> None:
    for name in names:
        artifact = xpuc.compile(seeded(*MODELS[name]).export(), targets=[TARGET], precision="fp16")
        save_programs(artifact, folder / f"{name}.xpu")


def run(folder: Path, *, inductor: bool = False) -> None:
    peer = "Inductor with max-autotune" if inductor else "eager"
    print(f"{torch.cuda.get_device_name()}, fp16, PyTorch {torch.__version__}, {peer}\n")
    torch.backends.cudnn.benchmark = True
    print_row("Work", "Timed", "Error (PyTorch's)", "PyTorch, ms", "xpuc, ms", "Speed-up", header=True)
    for name in MODELS:
        if (path := folder / f"{name}.xpu").exists():
            with torch.no_grad():
                _time_model(name, path, inductor)


def _time_model(name: str, path: Path, inductor: bool) -> None:
    case = seeded(*MODELS[name])
    with xpuc.load_compiled(path, "vulkan", weights=case.module.state_dict()) as model:
        error = relative_error(model(**case.arrays), case.eager())
        whole, graph = _as_cuda_graph(case, inductor)
        theirs = relative_error(whole(), case.eager())
        assert theirs < 1e-1, f"PyTorch's {name} is off by {theirs:.1e}"
        # Some seeded networks amplify fp16's rounding past 1e-2 in PyTorch too.
        assert error < max(1e-2, theirs), f"{name} is off by {error:.1e}, and PyTorch's by {theirs:.1e}"
        errors = f"{error:.1e} ({theirs:.1e})"
        _report(name, "host to host", errors, median_times([whole, partial(model, **case.arrays)], 3, 30))
        with launches_alone(model, [case.arrays[spec.name] for spec in model.signature.inputs], 1) as ours:
            _report(name, "on the device", errors, median_times([partial(replay, graph), ours], 3, 30))


def _report(name: str, timed: str, error: str, times: Sequence[float]) -> None:
    theirs, ours = times
    print_row(name, timed, error, f"{theirs:.3f}", f"{ours:.3f}", f"{theirs / ours:.2f}")


@contextmanager
def launches_alone(
    model: xpuc.CompiledModel, inputs: Sequence[np.ndarray], replays: int
) -> Iterator[Callable[[], None]]:
    """A call's kernels without its transfers. They read a copy of each input, whose own buffer is reused."""
    executor, device = model._open_executor(), model._lease
    plan = executor.plan("main", tuple(array.shape for array in inputs))
    copies = {}
    for index, array in zip(plan.program.inputs, inputs, strict=True):
        copies[index] = device.allocate(array.nbytes)
        copies[index].write(as_bytes(array))
    launches = []
    for launch in plan.program.launches:
        for index, _ in launch.writes:
            copies.pop(index, None)
        launches += dispatches([launch], executor.kernels, executor.memory, plan.symbols, device, copies)
    work = [(Barrier(), 0), *launches]
    with closing(Submissions(device, work * replays)) as submissions:
        yield submissions.run


def capture(work: Callable[[], object]) -> tuple[torch.cuda.CUDAGraph, object]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    # Or it would write to memory that was freed while the default stream still uses it.
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            work()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        return graph, work()


def replay(graph: torch.cuda.CUDAGraph) -> None:
    graph.replay()
    torch.cuda.synchronize()


def _as_cuda_graph(
    case: Case, inductor: bool
) -> tuple[Callable[[], Mapping[str, np.ndarray]], torch.cuda.CUDAGraph]:
    """A call from arrays to new arrays, staged as and on as many threads as xpuc's, and its graph."""
    module = copy.deepcopy(case.module).half().cuda().to(memory_format=torch.channels_last)
    arrays = case.arrays
    staged = {name: tensor.pin_memory() for name, tensor in case.inputs.items()}
    inputs = {name: tensor.cuda() for name, tensor in staged.items()}

    def forward() -> dict[str, Tensor]:
        narrow = {name: each.half() if each.is_floating_point() else each for name, each in inputs.items()}
        if "attention_mask" in narrow:
            # From a mask of two axes, transformers would make the full one with the host's help.
            mask = narrow["attention_mask"].bool()[:, None, None]
            is_added = module.config._attn_implementation == "eager"
            narrow["attention_mask"] = (~mask).half() * torch.finfo(torch.half).min if is_added else mask
        return {name: each.float() for name, each in module(**narrow).items()}

    torch.compiler.reset()
    graph, outputs = capture(
        torch.compile(forward, mode="max-autotune-no-cudagraphs") if inductor else forward
    )
    results = {name: each.cpu().contiguous().pin_memory() for name, each in outputs.items()}

    def call() -> dict[str, np.ndarray]:
        for name, array in arrays.items():
            copy_bytes(as_bytes(staged[name].numpy()), as_bytes(array))
            inputs[name].copy_(staged[name], non_blocking=True)
        graph.replay()
        for name, each in outputs.items():
            results[name].copy_(each, non_blocking=True)
        torch.cuda.synchronize()
        fresh = {name: np.empty_like(each.numpy()) for name, each in results.items()}
        for name, each in results.items():
            copy_bytes(as_bytes(fresh[name]), as_bytes(each.numpy()))
        return fresh

    return call, graph
