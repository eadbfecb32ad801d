"""Attention of one query over a KV cache: Vulkan against PyTorch's SDPA as a CUDA graph, in device time.

As in `benchmarks.gpu`, `prepare` needs the compiler and `run` the GPU. One program serves every length.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention

import xpuc
from benchmarks.gpu import TARGET, _capture, _Kernel, _replay, _report
from benchmarks.timing import median_times
from xpuc.runtime.drivers.protocol import Barrier
from xpuc.runtime.execution.submissions import Submissions, dispatches

CASES = {
    "decode-attention": ((1, 32, 8, 128), (16384, 2048, 128)),
    "decode-attention-batch": ((16, 32, 8, 128), (2048,)),
    "decode-attention-mha": ((1, 32, 32, 64), (8192,)),
    "decode-attention-mqa": ((4, 8, 1, 256), (8192,)),
}
"""The batch, the heads of queries, those of keys and their size; and the lengths of the cache."""
_REPLAYS = 100

attend = partial(scaled_dot_product_attention, enable_gqa=True)


def prepare(folder: Path, names: Sequence[str] = tuple(CASES)) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        keys = {2: Dim("keys")}
        inputs, shapes = tuple(_inputs(CASES[name][0], 7, "cpu")), ((None, keys, keys),)
        artifact = xpuc.compile(_Kernel(attend), inputs, targets=[TARGET], dynamic_shapes=shapes)
        artifact.save(folder / f"{name}.xpu")


def run(folder: Path) -> None:
    """Print rows for the table of `benchmarks.gpu.run`."""
    for name, (shape, lengths) in CASES.items():
        if (path := folder / f"{name}.xpu").exists():
            with xpuc.load_compiled(path, "vulkan") as model, torch.inference_mode():
                for keys in lengths:
                    _time(f"{name}, {keys:,} keys", model, _inputs(shape, keys, "cuda"))


def _inputs(shape: tuple[int, int, int, int], keys: int, device: str) -> list[Tensor]:
    batch, heads, shared, size = shape
    shapes = [(batch, heads, 1, size), *[(batch, shared, keys, size)] * 2]
    return [torch.randn(each, device=device).half() for each in shapes]


def _time(name: str, model: xpuc.CompiledModel, inputs: list[Tensor]) -> None:
    arrays, wanted = [each.cpu().numpy() for each in inputs], attend(*(each.float() for each in inputs))
    error = float((torch.from_numpy(model(*arrays)).cuda() - wanted).norm() / wanted.norm())
    assert error < 1e-3, f"{name} is off by {error:.1e}"
    graph, _ = _capture(lambda: [attend(*inputs) for _ in range(_REPLAYS)])
    with _launches_again(model, arrays) as ours:
        times = median_times([partial(_replay, graph), ours], 3, 10)
    _report(name, "on the device", f"{error:.1e}", [each / _REPLAYS for each in times])


@contextmanager
def _launches_again(model: xpuc.CompiledModel, inputs: Sequence[np.ndarray]) -> Iterator[Callable[[], None]]:
    """The kernels of the last call, which has left its inputs on the device."""
    executor, device = model._open_executor(), model._lease
    plan = executor.plan("main", tuple(array.shape for array in inputs))
    work = [*dispatches(plan.program.launches, executor.kernels, executor.memory, plan.symbols, device)]
    with closing(Submissions(device, [(Barrier(), 0), *work] * _REPLAYS)) as submissions:
        yield submissions.run
