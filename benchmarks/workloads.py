"""Single kernels and blocks of large models: Vulkan against PyTorch as a CUDA graph, in fp16 and device time.

As in `benchmarks.gpu`, `prepare` needs the compiler and `run` the GPU.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention, silu

import xpuc
from benchmarks.gpu import TARGET, capture, launches_alone, replay
from benchmarks.timing import median_times, print_row
from benchmarks.weightless import compile_zeros, save_programs, seed_weights

_REPLAYS = 20
"""In one submission or one graph, where no transfer is timed."""


class _Function(nn.Module):
    """Of its layers and then its inputs."""

    def __init__(self, function: Callable[..., Tensor], *layers: nn.Module) -> None:
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*self.layers, *inputs)


@dataclass(frozen=True)
class Workload:
    title: str
    module: Callable[[], nn.Module]
    shapes: Sequence[tuple[int, ...]]
    quantize: str | None = None
    dynamic_shapes: object = None
    is_bound_by_memory: bool = False
    """Then the peer is a copy of the input."""

    def on_meta(self) -> nn.Module:
        with torch.device("meta"):
            return self.module().half().eval()


def _stream(title: str, function: Callable[[Tensor], Tensor]) -> Workload:
    return Workload(title, partial(_Function, function), [(32768, 4096)], is_bound_by_memory=True)


def _attention(title: str, heads: int, size: int, *, is_causal: bool) -> Workload:
    module = partial(_Function, partial(scaled_dot_product_attention, is_causal=is_causal))
    return Workload(f"attention of 4,096 tokens, {title}", module, [(1, heads, 4096, size)] * 3)


def _decoding(batch: int, heads: int, shared: int, keys: int) -> Workload:
    """One query for each head, of size 128. The program serves every length of the cache."""
    module, cache = (
        partial(_Function, partial(scaled_dot_product_attention, enable_gqa=True)),
        {2: Dim("keys")},
    )
    shapes = [(batch, heads, 1, 128), *[(batch, shared, keys, 128)] * 2]
    title = f"one query, {keys:,} keys, {heads} heads on {shared}" + f", batch {batch}" * (batch > 1)
    return Workload(title, module, shapes, dynamic_shapes=((None, cache, cache),))


def _feed_forward(tokens: int, quantize: str | None) -> Workload:
    def module() -> nn.Module:
        layers = [nn.Linear(*sizes, bias=False) for sizes in ((4096, 14336), (4096, 14336), (14336, 4096))]
        return _Function(lambda gate, up, down, x: down(silu(gate(x)) * up(x)), *layers)

    title = f"feed-forward, {quantize or 'fp16'}, {tokens} token" + "s" * (tokens > 1)
    return Workload(title, module, [(tokens, 4096)], quantize)


def _diffusion_block() -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, 640), nn.SiLU(), nn.Conv2d(640, 640, 3, padding=1))


WORKLOADS = {
    "matmul": Workload("GEMM of 4096³, two inputs", partial(_Function, torch.mm), [(4096, 4096)] * 2),
    "linear": Workload("GEMM of 4096³, a weight", partial(nn.Linear, 4096, 4096, False), [(4096, 4096)]),
    "diffusion": Workload("diffusion block", _diffusion_block, [(2, 640, 64, 64)]),
    "causal": _attention("causal, heads of 128", 32, 128, is_causal=True),
    "full": _attention("heads of 64", 16, 64, is_causal=False),
    "decode": _decoding(1, 32, 8, 16384),
    "decode-short": _decoding(1, 32, 8, 2048),
    "decode-wide": _decoding(1, 64, 8, 16384),
    "decode-batch": _decoding(16, 32, 8, 2048),
    **{f"ffn-{weights or 'fp16'}": _feed_forward(1, weights) for weights in (None, "int8", "int4")},
    **{f"ffn-int4-{tokens}": _feed_forward(tokens, "int4") for tokens in (16, 512)},
    "elementwise": _stream("`sigmoid(1.5 x + 0.25) x`", lambda x: torch.sigmoid(x * 1.5 + 0.25) * x),
    "softmax": _stream("softmax", lambda x: x.softmax(-1)),
    "layer-norm": _stream("layer norm", lambda x: torch.layer_norm(x, x.shape[-1:])),
}


def prepare(folder: Path, names: Sequence[str] = tuple(WORKLOADS)) -> None:
    for name in names:
        work = WORKLOADS[name]
        module, inputs = work.on_meta(), tuple(torch.zeros(shape, dtype=torch.half) for shape in work.shapes)
        options = {"quantize": work.quantize, "dynamic_shapes": work.dynamic_shapes}
        save_programs(compile_zeros(module, inputs, targets=[TARGET], **options), folder / f"{name}.xpu")


def run(folder: Path) -> None:
    torch.backends.cudnn.benchmark = True
    print_row("Work", "Error", "PyTorch, µs", "xpuc, µs", "Speed-up", header=True)
    for name, work in WORKLOADS.items():
        if (path := folder / f"{name}.xpu").exists():
            with torch.inference_mode():
                _time(work, xpuc.Artifact.load(path))


def _time(work: Workload, artifact: xpuc.Artifact) -> None:
    module = work.on_meta()
    weights = seed_weights(artifact.manifest, module, "cuda")
    inputs = [torch.randn(shape, device="cuda").half() for shape in work.shapes]
    arrays, wanted = [each.cpu().numpy() for each in inputs], module(*(each.float() for each in inputs))
    if any(isinstance(layer, nn.Conv2d) for layer in module.modules()):
        inputs = [each.contiguous(memory_format=torch.channels_last) for each in inputs]
    module = module.half().to(memory_format=torch.channels_last)
    peer = torch.empty_like(inputs[0]).copy_ if work.is_bound_by_memory else module
    graph, _ = capture(lambda: [peer(*inputs).shape for _ in range(_REPLAYS)])
    with xpuc.load_compiled(artifact, "vulkan", weights=weights) as model:
        error = float((torch.from_numpy(model(*arrays)).cuda() - wanted).norm() / wanted.norm())
        assert error < 2e-3, f"{work.title} is off by {error:.1e}"
        with launches_alone(model, arrays, _REPLAYS) as launches:
            theirs, ours = (
                each * 1e3 / _REPLAYS for each in median_times([partial(replay, graph), launches], 3, 10)
            )
    print_row(work.title, f"{error:.1e}", f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.2f}")
