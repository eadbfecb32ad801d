import pytest
import torch

import xpuc
from tests.helpers.eager import TARGETS


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(5000, 32)
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(32, 32, bias=False) for _ in range(4)))

    def forward(self, tokens):
        return self.layers(self.table(tokens))


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    path, shapes = (
        tmp_path_factory.mktemp("instruments") / "classifier.xpu",
        ({0: torch.export.Dim("n", max=512)},),
    )
    xpuc.compile(Classifier(), (torch.arange(40),), dynamic_shapes=shapes, targets=list(TARGETS)).save(path)
    return str(path)
