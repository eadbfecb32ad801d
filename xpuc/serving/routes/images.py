"""Image generations."""

import base64
import io
import re
import time
from typing import Annotated, ClassVar, Literal

from msgspec import Meta
from starlette.responses import Response

from xpuc.format.dtypes import Array
from xpuc.pipelines.diffusion import FlaggedImageError, ImageGenerator
from xpuc.serving import limits
from xpuc.serving.jobs import Job, ServedModel, Work
from xpuc.serving.protocol import ApiError, Body, json_response
from xpuc.support.extras import importing_drawing


class ImageRequest(Body, kw_only=True):
    neutral: ClassVar = {
        "response_format": ("b64_json",),
        "quality": ("auto", "standard"),
        "background": ("auto", "opaque"),
        "moderation": ("auto",),
        "stream": (False,),
        "partial_images": (0,),
    }

    prompt: str
    n: Annotated[int, Meta(ge=1, le=limits.IMAGES)] = 1
    size: str = "auto"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: Annotated[int, Meta(ge=0, le=100)] = 100
    # OpenAI's protocol lacks these.
    negative_prompt: str | None = None
    steps: Annotated[int, Meta(ge=1, le=limits.IMAGE_STEPS)] | None = None
    guidance: float | None = None
    scheduler: str | None = None
    seed: int | None = None


def draw(request: ImageRequest, model: ServedModel[ImageGenerator]) -> Work:
    height, width = _size(request.size, model.pipeline)

    def one(job: Job, number: int) -> Array:
        try:
            return model.pipeline.generate(
                request.prompt,
                negative_prompt=request.negative_prompt,
                steps=request.steps,
                guidance=request.guidance,
                height=height,
                width=width,
                seed=None if request.seed is None else (request.seed + number) % 2**64,
                scheduler=request.scheduler,
                on_step=lambda done, total: job.check(),
            )
        except FlaggedImageError as error:
            raise ApiError(error.message, error.hint, code="content_policy_violation") from None

    def work(job: Job) -> Response:
        data = [{"b64_json": _encoded(one(job, number), request)} for number in range(request.n)]
        return json_response(
            {"created": int(time.time()), "data": data, "output_format": request.output_format}
        )

    return work


def _size(text: str, pipeline: ImageGenerator) -> tuple[int, int]:
    """Its height and width. The protocol writes the width first."""
    if text == "auto":
        return pipeline.size
    sides = [side for side in pipeline.sides if side <= limits.IMAGE_SIDE]
    found = re.fullmatch("([0-9]{1,9})x([0-9]{1,9})", text)
    if not (found and all(int(side) in sides for side in found.groups())):
        hint = (
            f"give auto, or WIDTHxHEIGHT in multiples of {pipeline.sides.step} from {sides[0]} to {sides[-1]}"
        )
        raise ApiError(f"the size cannot be {text!r}", hint, param="size")
    return int(found[2]), int(found[1])


def _encoded(pixels: Array, request: ImageRequest) -> str:
    with importing_drawing():
        from PIL import Image
    Image.fromarray(pixels).save(
        file := io.BytesIO(), request.output_format, quality=request.output_compression
    )
    return base64.b64encode(file.getvalue()).decode()
