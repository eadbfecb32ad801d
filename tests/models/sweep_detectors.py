"""ultralytics' and torchvision's detectors as they are, with seeded weights. `make zoo` runs this."""

import os

import pytest
import torch
import torchvision
from torch import nn
from torch.export import Dim
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from tests.helpers.eager import assert_matches_eager

os.environ["YOLO_OFFLINE"] = "1"

WHOLE, EMULATED = ("cpu", "vulkan"), ("dg2", "bmg")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def with_fitting_statistics(model, run):
    """Without them the signal dies out, and all scores tie."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        run(model.train())
    return model.eval()


class Yolo(nn.Module):
    def __init__(self, path):
        super().__init__()
        self.model = torch.load(path, weights_only=False)["model"].float().eval()

    def forward(self, image):
        from ultralytics.utils.nms import non_max_suppression

        return non_max_suppression(self.model(image), conf_thres=0.5, iou_thres=0.45)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    from ultralytics import YOLO

    torch.manual_seed(0)
    yolo, path = YOLO("yolo11n.yaml"), tmp_path_factory.mktemp("yolo") / "yolo11n.pt"
    for head in yolo.model.model[-1].cv3:
        head[-1].bias.data.fill_(-1.2)
    with_fitting_statistics(yolo.model, lambda model: model(torch.rand(4, 3, 128, 128)))
    yolo.ckpt = {"epoch": -1}
    yolo.save(path)
    return path


@pytest.mark.parametrize(
    ("targets", "sizes"), [(WHOLE, [(128, 160), (64, 64), (192, 96)]), (EMULATED, [(64, 96), (64, 64)])]
)
def test_yolo11n_with_nms_at_any_size(checkpoint, targets, sizes):
    first, *others = [(torch.rand(1, 3, *size),) for size in sizes]
    shapes = ({2: 32 * Dim("rows", min=2, max=40), 3: 32 * Dim("columns", min=2, max=40)},)
    options = {"further_inputs": others, "dynamic_shapes": shapes, "targets": targets, "tolerance": 1e-3}
    model = Yolo(checkpoint)
    assert len(model(*first)[0]) > 1
    assert_matches_eager(model, *first, **options)


def test_ultralytics_nms_of_a_batch():
    from ultralytics.utils.nms import non_max_suppression

    def scores(*factors):
        predictions = torch.rand(2, 7, 50)
        return (
            torch.cat([predictions[:, :4] * 40, predictions[:, 4:] * torch.tensor(factors).view(2, 1, 1)], 1),
        )

    others = [scores(1, 0), scores(0, 1), scores(0, 0)]
    assert_matches_eager(
        lambda x: non_max_suppression(x, 0.5), *scores(1, 1), further_inputs=others, targets=["cpu"]
    )


def small_backbone():
    backbone = nn.Sequential(nn.Conv2d(3, 16, 8, 8), nn.BatchNorm2d(16), nn.ReLU())
    backbone.out_channels = 16
    pool = torchvision.ops.MultiScaleRoIAlign(["0"], 4, 2)
    return {
        "backbone": backbone,
        "rpn_anchor_generator": detection.rpn.AnchorGenerator(((16, 32),), ((0.5, 1, 2),)),
        "box_roi_pool": pool,
        "box_head": detection.faster_rcnn.TwoMLPHead(16 * 4 * 4, 32),
        "box_predictor": detection.faster_rcnn.FastRCNNPredictor(32, 4),
    }


@pytest.mark.parametrize("kind", [detection.FasterRCNN, detection.MaskRCNN])
@pytest.mark.parametrize("targets", [WHOLE, EMULATED])
def test_rcnn(kind, targets):
    if targets is WHOLE:
        backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, norm_layer=nn.BatchNorm2d)
        parts = {"backbone": backbone, "num_classes": 4}
    else:
        parts = small_backbone()
        if kind is detection.MaskRCNN:
            parts["mask_roi_pool"] = parts["box_roi_pool"]
            parts["mask_head"] = detection.mask_rcnn.MaskRCNNHeads(16, (16,), 1)
            parts["mask_predictor"] = detection.mask_rcnn.MaskRCNNPredictor(16, 16, 4)
    limits = {"rpn_post_nms_top_n_test": 30, "box_detections_per_img": 8, "min_size": 96, "max_size": 128}
    model = kind(**parts, **limits).eval()
    with_fitting_statistics(model.backbone, lambda backbone: backbone(torch.randn(4, 3, 96, 128)))
    first, second = (([torch.rand(3, 80, 100)],) for _ in range(2))
    assert len(model(*first)[0]["boxes"]) > 1
    assert_matches_eager(model, *first, further_inputs=[second], targets=targets, tolerance=1e-3)
