import pytest
import torch

import xpuc


class Outer(torch.nn.Module):
    def forward(self, column, row):
        return (column @ row).amax(dim=0)


def test_an_intermediate_past_the_allocation_limit_is_refused_by_name():
    # Exported here, since compiling a module would first run it, in 4 GB.
    program = torch.export.export(Outer(), (torch.ones(33000, 2), torch.ones(2, 33000)))
    with pytest.raises(xpuc.XpucError, match=r"(?s)dg2.*aten\.matmul .*test_limits\.py:9 .*one allocation"):
        xpuc.compile(program, targets=["dg2"])
