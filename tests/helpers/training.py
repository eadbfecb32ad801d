"""Eager PyTorch's training step, and running a script under torchrun."""

import subprocess
import sys

import torch

from tests.helpers.eager import assert_same
from tests.helpers.level_zero import ROOT, plain_environment


def eager_step(model, loss_fn, optimizer, *batch, max_grad_norm=None):
    optimizer.zero_grad()
    loss = loss_fn(model(*batch[:-1]), batch[-1])
    loss.backward()
    if max_grad_norm:
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
    optimizer.step()
    return loss.detach()


def assert_same_state(step, model, tolerance=None):
    found, wanted = step.state_dict(), model.state_dict()
    assert found.keys() == wanted.keys()
    for name in wanted:
        assert_same(found[name], wanted[name], name, tolerance)


def torchrun(*arguments, environment=None, timeout=None):
    """Two ranks on the loopback interface. Gives what they print."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", *map(str, arguments)]
    variables = (environment or plain_environment()) | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
