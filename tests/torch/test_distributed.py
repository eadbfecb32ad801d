import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import xpuc
from tests.helpers import level_zero
from tests.helpers.eager import assert_same
from tests.helpers.training import eager_step, torchrun
from xpuc.torch.distributed import DataParallel


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("first_row", torch.zeros(6))

    def forward(self, x):
        self.first_row.copy_(x[0])
        return super().forward(x)


@pytest.mark.slow
def test_two_ranks_match_one_process_and_notice_failures(tmp_path):
    torch.manual_seed(0)
    model, x, y = Remembering(), torch.randn(8, 6), torch.randint(3, (8,))
    parts = (model, nn.CrossEntropyLoss(), torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9))
    artifact = xpuc.compile_training(
        *parts, (x,), y, targets=["intel-gpu"], max_grad_norm=0.3, data_parallel=True
    )
    artifact.save(tmp_path / "train.xpu")
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", y)
    two_gpus = level_zero.environment("56a0,56a0")
    torchrun(Path(__file__).with_name("two_ranks.py"), tmp_path, environment=two_gpus, timeout=300)

    losses = [float(eager_step(*parts, x, y, max_grad_norm=0.3)) for _ in range(2)]
    reports = [json.loads((tmp_path / f"report{rank}.json").read_text()) for rank in range(2)]
    weights = [dict(np.load(tmp_path / f"weights{rank}.npz")) for rank in range(2)]
    assert [report["device"] for report in reports] == ["level_zero:0", "level_zero:1"]
    assert reports[0]["losses"] == reports[1]["losses"] == pytest.approx(losses, rel=1e-5)
    np.testing.assert_equal(*weights)
    for name, wanted in model.state_dict().items():
        assert_same(weights[0][name], wanted, name)
    assert "a step failed on rank 1" in reports[0]["bad_label"] and "out of range" in reports[1]["bad_label"]
    assert "a step failed on rank 1" in reports[0]["bad_rate"] and "rate" in reports[1]["bad_rate"]
    assert "another rank has died" in reports[0]["death"]

    with xpuc.load_compiled(artifact, device="level_zero") as alone:
        assert [float(alone(x, y)) for _ in range(2)] == pytest.approx(losses, rel=1e-5)


def test_without_torchrun(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(xpuc.XpucError, match="start the script with torchrun"):
        DataParallel("train.xpu")
