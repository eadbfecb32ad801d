"""A detector whose loss picks anchors by masks and branches on how many it has found, as YOLO's does."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import xpuc
from tests.helpers.eager import assert_same, assert_valid, load
from tests.helpers.training import assert_same_state, eager_step

CLASSES = 3
ANCHORS = torch.tensor([[[0.6, 0.8], [1.5, 1.2]], [[2.0, 2.5], [3.5, 3.0]]])
"""For each of two scales, in cells."""


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.SiLU())
            for width in (3, 8)
        )
        self.heads = nn.ModuleList(nn.Conv2d(8, 2 * (5 + CLASSES), 1) for _ in self.stages)

    def forward(self, x):
        maps = []
        for stage, head in zip(self.stages, self.heads, strict=True):
            x = stage(x)
            maps.append(head(x).unflatten(1, (2, -1)).permute(0, 1, 3, 4, 2).contiguous())
        return maps


def assign(targets, anchors, height, width):
    """A target is an image's number, a class and a box. It goes to each anchor of about its size, in its
    own cell and in the two nearest."""
    count, grid = targets.shape[0], torch.tensor([width, height])
    numbers = torch.arange(len(anchors)).float().view(-1, 1).repeat(1, count)
    rows = torch.cat((targets.repeat(len(anchors), 1, 1), numbers[..., None]), 2)
    rows[..., 2:6] *= grid.repeat(2)
    if count:
        ratios = rows[..., 4:6] / anchors[:, None]
        rows = rows[torch.max(ratios, 1 / ratios).max(2)[0] < 2]
        centres = rows[:, 2:4]
        left, up = ((centres % 1 < 0.5) & (centres > 1)).T
        right, down = (((grid - centres) % 1 < 0.5) & (grid - centres > 1)).T
        chosen = torch.stack((torch.ones_like(left), left, up, right, down))
        rows = rows.repeat((5, 1, 1))[chosen]
        steps = torch.tensor([[0, 0], [1, 0], [0, 1], [-1, 0], [0, -1]]) / 2
        shifts = (torch.zeros_like(centres)[None] + steps[:, None])[chosen]
    else:
        rows, shifts = rows[0], 0
    image, kind = rows[:, :2].long().T
    cells, anchor = (rows[:, 2:4] - shifts).long(), rows[:, 6].long()
    column, row = cells.T
    places = image, anchor, row.clamp_(0, height - 1), column.clamp_(0, width - 1)
    return places, torch.cat((rows[:, 2:4] - cells, rows[:, 4:6]), 1), kind


def overlap(a, b):
    low = torch.max(a[:, :2] - a[:, 2:] / 2, b[:, :2] - b[:, 2:] / 2)
    high = torch.min(a[:, :2] + a[:, 2:] / 2, b[:, :2] + b[:, 2:] / 2)
    width, height = (high - low).clamp(0).unbind(1)
    return width * height / (a[:, 2] * a[:, 3] + b[:, 2] * b[:, 3] - width * height + 1e-7)


def detection_loss(maps, targets):
    loss = torch.zeros(1)
    for scores, anchors in zip(maps, ANCHORS, strict=True):
        places, boxes, kinds = assign(targets, anchors, *scores.shape[2:4])
        objectness = torch.zeros(scores.shape[:4])
        n = places[0].shape[0]
        if n:
            centre, size, _, classes = scores[places].split((2, 2, 1, CLASSES), 1)
            size = (size.sigmoid() * 2) ** 2 * anchors[places[1]]
            iou = overlap(torch.cat((centre.sigmoid() * 2 - 0.5, size), 1), boxes)
            objectness[places] = iou.detach().clamp(0)
            wanted = torch.zeros_like(classes)
            wanted[range(n), kinds] = 1
            loss += (1 - iou).mean() + functional.binary_cross_entropy_with_logits(classes, wanted)
        loss += functional.binary_cross_entropy_with_logits(scores[..., 4], objectness)
    return loss * maps[0].shape[0]


def batch(count, size=(0.1, 0.9)):
    labels = torch.stack((torch.randint(2, (count,)), torch.randint(CLASSES, (count,))), 1)
    boxes = torch.cat((torch.rand(count, 2), torch.empty(count, 1).uniform_(*size).expand(-1, 2)), 1)
    return torch.randn(2, 3, 16, 16), torch.cat((labels, boxes), 1)


TARGETS = ("cpu", "vulkan", "dg2")


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


@pytest.fixture(scope="module")
def compiled():
    torch.manual_seed(0)
    model, shapes = Detector(), {"target": {0: Dim.DYNAMIC(min=0, max=100)}}
    artifact = xpuc.compile_training(
        model, detection_loss, sgd(model), *batch(5), dynamic_shapes=shapes, targets=list(TARGETS)
    )
    assert_valid(artifact)
    return artifact, model


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_one_step_serves_any_number_of_targets(compiled, target):
    artifact, model = compiled[0], copy.deepcopy(compiled[1])
    optimizer = sgd(model)
    for_one_scale = batch(3, (0.08, 0.12)), batch(2, (0.85, 0.9))
    with load(artifact, target) as step:
        for each in (batch(7), batch(0), batch(1), *for_one_scale, batch(2, (0.001, 0.002))):
            assert_same(step(*each), eager_step(model, detection_loss, optimizer, *each), "loss")
        assert_same_state(step, model, 1e-4)


@pytest.mark.slow
def test_a_path_on_which_nothing_trains_is_no_obstacle():
    class Experts(nn.ModuleList):
        def forward(self, x):
            result = torch.zeros_like(x)
            for expert, chosen in zip(self, (x[:, 0] > 0, x[:, 0] <= 0), strict=True):
                if chosen.any():
                    result[chosen] += expert(x[chosen])
            return result

    model, x, y = Experts(nn.Linear(3, 3) for _ in range(2)), torch.randn(6, 3), torch.randn(6, 3)
    parts = model, nn.MSELoss(), torch.optim.SGD(model.parameters(), lr=0.1)
    with load(xpuc.compile_training(*parts, (x,), y, targets=["cpu"]), "cpu") as step:
        for batch in (x, x.abs()):
            assert_same(step(batch, y), eager_step(*parts, batch, y))
        assert_same_state(step, model)
