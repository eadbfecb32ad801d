"""`xpuc draw`"""

from pathlib import Path
from typing import Any

import click

from xpuc.cli.common import FILE, Command, check_output, loading_options
from xpuc.pipelines.diffusion.model import STEPS, load_image_generator
from xpuc.support.errors import XpucError
from xpuc.support.extras import importing_drawing
from xpuc.support.files import replacing
from xpuc.support.progress import showing, stage

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}


@click.command("draw", cls=Command)
@click.argument("path", metavar="ARTIFACT", type=FILE)
@click.argument("prompt")
@click.option("-o", "--output", type=FILE, required=True, help="The image to write: .png, .jpg or .webp.")
@click.option("--negative-prompt", metavar="TEXT", help="What to steer away from.")
@click.option("--steps", type=int, metavar="N", help=f"Of denoising.  [default: {STEPS}]")
@click.option("--guidance", type=float, metavar="G", help="How strongly PROMPT counts.  [default: 7.5; XL 5]")
@click.option("--height", type=int, metavar="N", help="A multiple of 8.  [default: the model's]")
@click.option("--width", type=int, metavar="N", help="A multiple of 8.  [default: the model's]")
@click.option("--scheduler", metavar="NAME", help="euler, ddim, dpm++ or another.  [default: the model's]")
@click.option("--seed", type=int, metavar="N", help="Make the image repeatable.")
@loading_options
def draw_command(
    path: Path,
    prompt: str,
    output: Path,
    negative_prompt: str | None,
    steps: int | None,
    guidance: float | None,
    height: int | None,
    width: int | None,
    scheduler: str | None,
    seed: int | None,
    **loading: Any,
) -> None:
    """Draw PROMPT with the diffusion model in ARTIFACT."""
    with importing_drawing():
        from PIL import Image
    if output.suffix.lower() not in _FORMATS:
        raise XpucError(f"{output} is not the name of an image", f"end it in one of {', '.join(_FORMATS)}")
    check_output(output, [path])
    with showing(is_command=True):
        stage("load")
        with load_image_generator(path, **loading) as model:
            image = model.generate(
                prompt, negative_prompt, steps, guidance, height, width, seed, scheduler=scheduler
            )
    with replacing(output) as file:
        Image.fromarray(image).save(file, _FORMATS[output.suffix.lower()], quality=95)
