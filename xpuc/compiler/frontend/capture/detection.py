"""torchvision's `batched_nms` as one operator. It branches on the boxes' number and loops over classes."""

import contextlib
import sys
from collections.abc import Iterator

import torch
from torch import Tensor

_MODULE = "torchvision.ops.boxes"


@torch.library.custom_op("xpuc::batched_nms", mutates_args=())
def _batched_nms(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    kept: Tensor = sys.modules[_MODULE].batched_nms(boxes, scores, classes, threshold)
    return kept


@_batched_nms.register_fake
def _(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    kept: Tensor = torch.ops.torchvision.nms(boxes, scores, threshold)
    return kept


def _calling_operator(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """It has torchvision's names for the parameters, and runs with torchvision's globals."""
    kept: Tensor = torch.ops.xpuc.batched_nms(boxes.detach(), scores.detach(), idxs, iou_threshold)
    return kept


@contextlib.contextmanager
def keeping_batched_nms() -> Iterator[None]:
    """The function's code is replaced, since models import it under names of their own."""
    function = getattr(sys.modules.get(_MODULE), "batched_nms", lambda: None)
    code, function.__code__ = function.__code__, _calling_operator.__code__
    try:
        yield
    finally:
        function.__code__ = code
