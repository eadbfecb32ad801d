"""A denoising step of Stable Diffusion 1.5 with seeded weights, against diffusers.

A step is the UNet on both prompts of guidance, and the scheduler's update. The machine that times it needs
diffusers but no compiler: `prepare` writes programs without weights, and `run` seeds them.
"""

import copy
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import click
import numpy as np
import torch

import xpuc
from benchmarks import gpu
from benchmarks.models import relative_error
from benchmarks.timing import median_times, print_row
from benchmarks.weightless import save_programs
from xpuc.format.pipelines import Scheduler
from xpuc.pipelines.diffusion.names import NATIVE_STEP, STEP
from xpuc.pipelines.diffusion.schedulers import SLOTS, plan_steps
from xpuc.tools.measure.subject import Request
from xpuc.tools.measure.text import format_profile
from xpuc.tools.measure.timing import profile

SHAPE: dict[str, Any] = {"sample_size": 64, "cross_attention_dim": 768}
"""The rest of Stable Diffusion 1.5's UNet is the default of its class."""
_TOKENS, _SCALE, _GUIDANCE, _STEPS = 77, 8, 7.5, 20
_PROGRAM, _CONFIG = "unet.xpu", "unet.json"
_ENTRIES = {NATIVE_STEP: "the model's own size", STEP: "any size"}


def prepare(folder: Path, shape: dict[str, Any] = SHAPE, target: str = gpu.TARGET) -> None:
    """As `xpuc compile` makes them of a folder whose values all fit fp16."""
    from xpuc.api import fewer_collections
    from xpuc.compiler.diffusion.build import step_sources
    from xpuc.compiler.options import CompileOptions
    from xpuc.compiler.pipeline import compile_model

    unet = _unet(shape, "meta")
    zeros = {name: torch.zeros(()).expand(each.shape) for name, each in unet.state_dict().items()}
    unet.load_state_dict(zeros, assign=True)
    sources = step_sources(unet, _SCALE, {"context": torch.zeros(2, _TOKENS, shape["cross_attention_dim"])})
    with fewer_collections(), mock.patch("xpuc.compiler.pipeline.mark_wide_calls"):
        artifact = compile_model(sources, CompileOptions([target], precision="fp16"))
    save_programs(artifact, folder / _PROGRAM)
    (folder / _CONFIG).write_text(json.dumps(shape))


def run(folder: Path, device: str = "vulkan", peer: str = "cuda", *, profiles: bool = False) -> None:
    """The error is that of what the step adds to the latents, against diffusers in fp32."""
    import diffusers

    shape = json.loads((folder / _CONFIG).read_text())
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    # As from a checkpoint in fp16.
    unet = _unet(shape, peer).requires_grad_(False).half().float()
    latents = torch.randn(1, 4, *[shape["sample_size"]] * 2, device=peer)
    context = torch.randn(2, _TOKENS, shape["cross_attention_dim"], device=peer)
    scheduler = diffusers.EulerDiscreteScheduler(1000, 0.00085, 0.012, "scaled_linear")
    scheduler.set_timesteps(_STEPS)
    start = (latents * scheduler.init_noise_sigma).cpu().numpy()[0]
    wanted = {"step": _their_step(unet, scheduler, latents, context)().cpu().numpy()[0] - start}

    def error(result: Any) -> float:
        return relative_error({"step": np.asarray(result)[0] - start}, wanted)

    if peer == "cuda":
        unet_in_half = copy.deepcopy(unet).half().to(memory_format=torch.channels_last)
        eager = _their_step(unet_in_half, scheduler, latents, context.half())
        peers = {"eager": lambda: (eager(), torch.cuda.synchronize())}
        peers["CUDA graph"] = partial(gpu.replay, gpu.capture(eager)[0])
    else:
        eager = _their_step(unet, scheduler, latents, context)
        peers = {"eager": eager}
    theirs = error(eager().cpu())
    print(f"{torch.cuda.get_device_name() if peer == 'cuda' else peer}, PyTorch {torch.__version__}\n")
    print_row("Program for", "Error (PyTorch's)", "Peer", "PyTorch, ms", "xpuc, ms", "Speed-up", header=True)

    weights = {f"unet.{name}": each.half().cpu() for name, each in unet.state_dict().items()}
    first, *_ = plan_steps(Scheduler("euler", tuple(scheduler.alphas_cumprod.tolist())), _STEPS, _GUIDANCE)
    slots = np.zeros((SLOTS, *latents.shape[1:]), np.float32)
    slots[0] = latents.cpu().numpy()
    inputs = {"slots": slots, "noise": slots[1], **first.as_inputs(), "context": context.cpu().numpy()}
    errors = []
    with xpuc.load_compiled(folder / _PROGRAM, device, weights=weights) as model:
        for entry, name in _ENTRIES.items():
            step = model.entry(entry, on_device=True)
            errors.append(error(result := step(**inputs)))
            calls = [partial(step, **inputs | {"slots": result}), *peers.values()]
            ours, *times = median_times(calls, *((3, 10) if peer == "cuda" else (1, 1)))
            for kind, time in zip(peers, times, strict=True):
                figures = f"{time:.2f}", f"{ours:.2f}", f"{time / ours:.2f}"
                print_row(name, f"{errors[-1]:.1e} ({theirs:.1e})", kind, *figures)
    for entry in _ENTRIES if profiles else ():
        request = Request(folder / _PROGRAM, device, weights=weights, entry=entry, inputs=[*inputs.items()])
        print(f"\n{format_profile(profile(request, 5))}", flush=True)
    assert max(errors) < max(1e-2, theirs), f"the step is off by {max(errors):.1e}"


def _unet(shape: dict[str, Any], device: str) -> Any:
    import diffusers

    with torch.device(device):
        return diffusers.UNet2DConditionModel(**shape).eval()


def _their_step(
    unet: Any, scheduler: Any, noise: torch.Tensor, context: torch.Tensor
) -> Callable[[], torch.Tensor]:
    """The first one. The update is spelled out, since the scheduler's own would keep a CUDA graph waiting."""
    sigma, following = scheduler.sigmas[:2].tolist()
    timestep, latents = scheduler.timesteps[0].to(noise.device), noise * sigma

    def step() -> torch.Tensor:
        scaled = (torch.cat([latents] * 2) / (sigma**2 + 1) ** 0.5).to(context.dtype)
        negative, positive = unet(scaled, timestep, context).sample.float().chunk(2)
        return latents + (following - sigma) * (negative + _GUIDANCE * (positive - negative))

    return step


_folder = click.argument("folder", type=click.Path(file_okay=False, path_type=Path))


@click.group("diffusion", help=__doc__)
def main() -> None:
    pass


@main.command("gpu-prepare", help="Write the programs for a GPU, without weights, to FOLDER.")
@_folder
def gpu_prepare_command(folder: Path) -> None:
    prepare(folder)


@main.command("gpu", help="Time the programs in FOLDER against diffusers on CUDA, in fp16.")
@_folder
@click.option("--profile", "profiles", is_flag=True, help="Also print the time of each kernel.")
def gpu_command(folder: Path, profiles: bool) -> None:
    run(folder, profiles=profiles)
