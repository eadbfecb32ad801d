"""On the machine that runs: checks what `make_artifacts.py` wrote, on the device that the argument names."""

import sys

import ml_dtypes
import numpy as np
from numpy.testing import assert_allclose

import xpuc

device = sys.argv[1]
x, expected = np.load("x.npy"), np.load("expected.npz")

with xpuc.load_compiled("model.xpu", device) as run:
    for batch in (4, 1):
        assert_allclose(run(x[:batch]), expected["logits"][:batch], atol=1e-5)

with xpuc.load_compiled("running.xpu", device) as run:
    steps = np.arange(8).astype(ml_dtypes.bfloat16)
    run(steps)
    result = run(steps)
    assert result.dtype == steps.dtype and result.astype(int).tolist() == list(range(0, 32, 4))

with xpuc.load_compiled("train.xpu", device) as step:
    losses = [step(x, expected["labels"])]
    step.save_checkpoint("checkpoint.safetensors")
with xpuc.load_compiled("train.xpu", device) as step:
    step.load_checkpoint("checkpoint.safetensors")
    losses += [step(x, expected["labels"]) for _ in range(2)]
assert_allclose(losses, expected["losses"], atol=1e-5)
