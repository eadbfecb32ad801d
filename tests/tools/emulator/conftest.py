import pytest
import torch

from tests.helpers.emulator import require_emulator


@pytest.fixture(autouse=True)
def _tools_and_seed():
    require_emulator()
    torch.manual_seed(0)
