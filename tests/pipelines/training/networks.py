"""A detector and a transformer, each with a loss and a batch."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.training_models import normed_convolution


def unit(inputs, outputs, size, stride=1):
    return nn.Sequential(normed_convolution(inputs, outputs, size, stride), nn.SiLU(inplace=True))


class Detector(nn.Module):
    """In the style of YOLO: a pooling pyramid, a path back up, and a head for each of two scales."""

    classes = 3

    def __init__(self):
        super().__init__()
        self.fine = nn.Sequential(unit(3, 16, 3, 2), unit(16, 32, 3, 2))
        self.coarse = unit(32, 32, 3, 2)
        self.pools = nn.ModuleList(nn.MaxPool2d(size, 1, size // 2) for size in (5, 9))
        self.pyramid, self.up, self.merge = unit(96, 32, 1), nn.Upsample(scale_factor=2), unit(64, 32, 3)
        self.heads = nn.ModuleList(nn.Conv2d(32, 5 + self.classes, 1) for _ in range(2))

    def forward(self, image):
        fine = self.fine(image)
        coarse = self.coarse(fine)
        coarse = self.pyramid(torch.cat([coarse, *(pool(coarse) for pool in self.pools)], 1))
        fine = self.merge(torch.cat([fine, self.up(coarse)], 1))
        return torch.cat(
            [head(each).flatten(2) for head, each in zip(self.heads, (fine, coarse), strict=True)], 2
        )


def detection_loss(cells, target):
    boxes, scores, logits = cells.split([4, 1, Detector.classes], 1)
    present = (target["labels"] >= 0).float().unsqueeze(1)
    misses = functional.smooth_l1_loss(boxes.sigmoid(), target["boxes"], reduction="none")
    return (
        (misses * present).sum() / present.sum().clamp(min=1)
        + functional.binary_cross_entropy_with_logits(scores, present)
        + functional.cross_entropy(logits, target["labels"], ignore_index=-1)
    )


def detector():
    cells = 12 * 12 + 6 * 6
    target = {"boxes": torch.rand(4, 4, cells), "labels": torch.randint(-9, 3, (4, cells)).clamp(min=-1)}
    return Detector(), detection_loss, torch.randn(4, 3, 48, 48), target


class Transformer(nn.Module):
    """A causal language model whose embedding is its output layer too."""

    def __init__(self, words, length, width):
        super().__init__()
        self.embedding, self.places = nn.Embedding(words, width), nn.Parameter(torch.randn(length, width))
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, "gelu", batch_first=True)
        self.layers, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(width, words)
        self.head.weight = self.embedding.weight
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(length), persistent=False)

    def forward(self, tokens):
        return self.head(self.layers(self.embedding(tokens) + self.places, self.mask, is_causal=True))


def next_token_loss(logits, tokens):
    return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten(), label_smoothing=0.1)


def transformer():
    tokens = torch.randint(50, (4, 13))
    return Transformer(50, 12, 32), next_token_loss, tokens[:, :-1], tokens[:, 1:]
