"""Vulkan against PyTorch on CUDA, in fp16: models against a CUDA graph, and kernels against ceilings.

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
from xpuc.format.dtypes import as_bytes
from xpuc.runtime.drivers.native import copy_bytes
from xpuc.runtime.drivers.protocol import Barrier, Copy
from xpuc.runtime.execution.submissions import Submissions, dispatches
from xpuc.targets.tuning import Tuning, merged, write_tuning
from xpuc.tools.measure.subject import Request
from xpuc.tools.measure.tune import tune

TARGET = "vulkan-nvidia"
_TARGETED = (("resnet-50", 1), ("minilm", 1), ("bert-base", 1), ("resnet-50", 32), ("bert-base", 32))
MODELS = {
    f"{name}-{batch}": (name, batch)
    for name, batch in (*_TARGETED, *((name, other.batch) for name, other in OTHERS.items()))
}
TUNED = [*list(MODELS)[: len(_TARGETED)], "matmul"]
"""The others show what the cost model does by itself."""
KERNELS: dict[str, tuple[Callable[..., Tensor], list[tuple[int, int]]]] = {
    "matmul": (torch.mm, [(4096, 4096)] * 2),
    "elementwise": (lambda x: torch.sigmoid(x * 1.5 + 0.25) * x, [(32768, 4096)]),
    "softmax": (lambda x: x.softmax(-1), [(32768, 4096)]),
    "layer-norm": (lambda x: torch.layer_norm(x, x.shape[-1:]), [(32768, 4096)]),
}
_REPLAYS = 20
"""In one submission or one graph, where no transfer is timed."""


class _Kernel(torch.nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


def prepare(folder: Path, names: Sequence[str] = (*MODELS, *KERNELS), **options: object) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        path = folder / f"{name}.xpu"
        if name in MODELS:
            artifact = xpuc.compile(
                seeded(*MODELS[name]).export(), targets=[TARGET], precision="fp16", **options
            )
        else:
            function, shapes = KERNELS[name]
            inputs = tuple(torch.empty(shape, dtype=torch.float16) for shape in shapes)
            artifact = xpuc.compile(_Kernel(function), inputs, targets=[TARGET], **options)
        artifact.save(path, external_weights=True)
        Path(f"{path}.safetensors").unlink(missing_ok=True)


def run(folder: Path) -> None:
    print(f"{torch.cuda.get_device_name()}, fp16, PyTorch {torch.__version__}\n")
    torch.backends.cudnn.benchmark = True
    print_row("Work", "Timed", "Error (PyTorch's)", "PyTorch, ms", "xpuc, ms", "Speed-up", header=True)
    for name in (*MODELS, *KERNELS):
        if (path := folder / f"{name}.xpu").exists():
            with torch.inference_mode():
                (_time_model if name in MODELS else _time_kernel)(name, path)


def tune_all(folder: Path) -> None:
    """Write the best tiles of the programs in `folder`, which are tunable, to tuning.json there."""
    tiles: Tuning = {}
    for name in (*MODELS, *KERNELS):
        if (path := folder / f"{name}.xpu").exists():
            case = seeded(*MODELS[name]) if name in MODELS else None
            given = {"weights": case.module.state_dict(), "inputs": list(case.arrays.items())} if case else {}
            timings = tune(Request(path, "vulkan", **given))
            tiles = merged({each.problem: {each.target: each.best} for each in timings}, tiles)
    write_tuning(folder / "tuning.json", tiles)


def _time_model(name: str, path: Path) -> None:
    case = seeded(*MODELS[name])
    with xpuc.load_compiled(path, "vulkan", weights=case.module.state_dict()) as model:
        error = relative_error(model(**case.arrays), case.eager())
        whole, graph = _as_cuda_graph(case)
        theirs = relative_error(whole(), case.eager())
        assert theirs < 1e-1, f"PyTorch's {name} is off by {theirs:.1e}"
        # Some seeded networks amplify fp16's rounding past 1e-2 in PyTorch too.
        assert error < max(1e-2, theirs), f"{name} is off by {error:.1e}, and PyTorch's by {theirs:.1e}"
        errors = f"{error:.1e} ({theirs:.1e})"
        _report(name, "host to host", errors, median_times([whole, partial(model, **case.arrays)], 3, 30))
        with _launches_alone(model, [case.arrays[spec.name] for spec in model.signature.inputs], 1) as ours:
            _report(name, "on the device", errors, median_times([partial(_replay, graph), ours], 3, 30))


def _time_kernel(name: str, path: Path) -> None:
    """The peer of a matmul is cuBLAS, and that of the others a copy of their input."""
    function, shapes = KERNELS[name]
    inputs = [torch.randn(shape, device="cuda").half() for shape in shapes]
    arrays, result = [each.cpu().numpy() for each in inputs], torch.empty_like(inputs[0])
    peer = partial(torch.mm, *inputs, out=result) if name == "matmul" else partial(result.copy_, *inputs)
    graph, _ = _capture(lambda: [peer() for _ in range(_REPLAYS)])
    with xpuc.load_compiled(path, "vulkan") as model:
        wanted = function(*(each.float() for each in inputs))
        error = float((torch.from_numpy(model(*arrays)).cuda() - wanted).norm() / wanted.norm())
        assert error < 1e-2, f"{name} is off by {error:.1e}"
        with _launches_alone(model, arrays, _REPLAYS) as ours:
            times = median_times([partial(_replay, graph), ours], 3, 10)
    _report(name, "on the device", f"{error:.1e}", [each / _REPLAYS for each in times])


def _report(name: str, timed: str, error: str, times: Sequence[float]) -> None:
    theirs, ours = times
    print_row(name, timed, error, f"{theirs:.3f}", f"{ours:.3f}", f"{theirs / ours:.2f}")


@contextmanager
def _launches_alone(
    model: xpuc.CompiledModel, inputs: Sequence[np.ndarray], replays: int
) -> Iterator[Callable[[], None]]:
    """A call's kernels without its transfers. An input whose buffer is reused is restored on the device."""
    executor, device = model._open_executor(), model._lease
    plan = executor.plan("main", tuple(array.shape for array in inputs))
    launches, work = plan.program.launches, []
    for index, array in zip(plan.program.inputs, inputs, strict=True):
        executor.memory.write(index, array)
        if len(launches) > 1:
            kept = device.allocate(array.nbytes)
            kept.write(as_bytes(array))
            work.append((Copy(kept, executor.memory[index], array.nbytes), 0))
    work += [(Barrier(), 0), *dispatches(launches, executor.kernels, executor.memory, plan.symbols, device)]
    with closing(Submissions(device, work * replays)) as submissions:
        yield submissions.run


def _capture(work: Callable[[], object]) -> tuple[torch.cuda.CUDAGraph, object]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        for _ in range(3):
            work()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        return graph, work()


def _replay(graph: torch.cuda.CUDAGraph) -> None:
    graph.replay()
    torch.cuda.synchronize()


def _as_cuda_graph(case: Case) -> tuple[Callable[[], Mapping[str, np.ndarray]], torch.cuda.CUDAGraph]:
    """A call from arrays to new arrays, staged as and on as many threads as xpuc's, and its graph."""
    module, arrays = (
        copy.deepcopy(case.module).half().cuda().to(memory_format=torch.channels_last),
        case.arrays,
    )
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

    graph, outputs = _capture(forward)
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
