"""Runs a release's files where PyTorch cannot be imported, against what eager gave: FOLDER DEVICE TARGET."""

import json
import sys
from pathlib import Path

sys.modules.update(torch=None, torch_mlir=None, transformers=None)

import numpy as np  # noqa: E402

import xpuc  # noqa: E402

TOLERANCES = {"float32": 2e-5, "float64": 1e-12}


def assert_same(actual, expected, where):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
    tolerance = TOLERANCES.get(expected.dtype.name, 0)
    np.testing.assert_allclose(actual, expected, tolerance, tolerance * abs(expected).mean(), err_msg=where)


def replay(model, path, first=0):
    with np.load(path.with_suffix(".npz")) as arrays:
        calls = {}
        for name, array in arrays.items():
            number, role, _ = name.split(".")
            calls.setdefault(int(number), {"input": [], "output": []})[role].append(array)
    for number in range(first, len(calls)):
        result = model(*calls[number]["input"])
        outputs = result if isinstance(result, tuple) else (result,)
        for actual, expected in zip(outputs, calls[number]["output"], strict=True):
            assert_same(actual, expected, f"{path.name}, call {number}")


def replay_inference(path, device, target):
    with xpuc.load_compiled(path, device, target) as model:
        replay(model, path)
        model.reset()
        replay(model, path)


def replay_training(path, device, target):
    with xpuc.load_compiled(path, device, target) as step, np.load(path.with_suffix(".state.npz")) as trained:
        for first in (0, 2):
            if first:
                step.load_checkpoint(path.with_suffix(".checkpoint"))
            replay(step, path, first)
            state = step.state_dict()
            assert state.keys() == set(trained)
            for name, expected in trained.items():
                assert_same(state[name], expected, name)


def replay_language(path, device, target):
    expected = json.loads(path.with_suffix(".json").read_text())
    with xpuc.load_language_model(path, device, target) as model:
        generation = model.generate(expected["messages"], max_new_tokens=len(expected["tokens"]))
        assert "".join(generation) and generation.tokens == expected["tokens"]


if __name__ == "__main__":
    folder, device, target = Path(sys.argv[1]), *sys.argv[2:]
    for name in ("inference", "dynamic", "stateful", "external", "quantized", "float64"):
        replay_inference(folder / f"{name}.xpu", device, target)
    for path in folder.glob("control.xpu"):
        replay_inference(path, device, target)
    replay_training(folder / "training.xpu", device, target)
    if device == "level_zero":
        replay_language(folder / "language.xpu", device, target)
