"""Run by test_distributed.py under torchrun, in the folder that it names."""

import json
import os
import sys
from dataclasses import replace

import numpy as np

import xpuc
from xpuc.torch import distributed
from xpuc.torch.distributed import DataParallel


def error_of(call):
    try:
        call()
    except xpuc.XpucError as error:
        return str(error)


os.chdir(sys.argv[1])
distributed.BUCKET_BYTES = 64
rank, artifact = int(os.environ["RANK"]), xpuc.Artifact.load("train.xpu")
if rank:
    artifact = replace(artifact, weights={name: each + 1 for name, each in artifact.weights.items()})
step = DataParallel(artifact, device="level_zero")
x, y = (np.split(np.load(name), [5])[rank] for name in ("x.npy", "y.npy"))

report = {"device": step.local.device, "losses": [float(step(x, y))]}
step.save_checkpoint("saved")
step(x, y)
step.load_checkpoint("saved")
report["bad_label"] = error_of(lambda: step(x, y + 3 * rank))
report["bad_rate"] = error_of(lambda: step(x, y, lr=[0.5] * (1 + rank)))
report["losses"].append(float(step(x, y)))
np.savez(f"weights{rank}.npz", **step.state_dict())
if not rank:
    report["death"] = error_of(lambda: step(x, y))
with open(f"report{rank}.json", "w") as file:
    json.dump(report, file)
# With this status, torchrun does not stop the other rank, which has to notice by itself.
os._exit(0)
