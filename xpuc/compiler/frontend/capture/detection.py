"""torchvision's operators that are written in Python, with loops over the data."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

_BOXES, _HEADS = "torchvision.ops.boxes", "torchvision.models.detection.roi_heads"


@torch.library.custom_op("xpuc::batched_nms", mutates_args=())
def _batched_nms(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    kept: Tensor = sys.modules[_BOXES].batched_nms(boxes, scores, classes, threshold)
    return kept


@_batched_nms.register_fake
def _(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    kept: Tensor = torch.ops.torchvision.nms(boxes, scores, threshold)
    return kept


@torch.library.custom_op("xpuc::paste_masks", mutates_args=())
def _paste_masks(masks: Tensor, boxes: Tensor, height: int, width: int, padding: int) -> Tensor:
    pasted: Tensor = sys.modules[_HEADS].paste_masks_in_image(masks, boxes, (height, width), padding)
    return pasted


@_paste_masks.register_fake
def _(masks: Tensor, boxes: Tensor, height: int, width: int, padding: int) -> Tensor:
    return masks.new_empty(masks.shape[0], 1, height, width)


# These have torchvision's names for the parameters, and run with torchvision's globals.


def _calling_batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Any:
    return torch.ops.xpuc.batched_nms(boxes.detach(), scores.detach(), idxs, iou_threshold)


def _calling_paste_masks(masks: Tensor, boxes: Tensor, img_shape: Any, padding: int = 1) -> Any:
    return torch.ops.xpuc.paste_masks(masks.detach(), boxes.detach(), *img_shape, padding)


_OPERATORS: dict[tuple[str, str], Callable[..., Any]] = {
    (_BOXES, "batched_nms"): _calling_batched_nms,
    (_HEADS, "paste_masks_in_image"): _calling_paste_masks,
}


@contextlib.contextmanager
def keeping_torchvision_operators() -> Iterator[None]:
    """Each function's code is replaced, since models import it under names of their own."""
    with contextlib.ExitStack() as stack:
        for (module, name), stand_in in _OPERATORS.items():
            if function := getattr(sys.modules.get(module), name, None):
                stack.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = stand_in.__code__
        yield
