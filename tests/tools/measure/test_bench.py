import json

import numpy as np
import pytest


def test_report(cli, classifier):
    small, large = (
        json.loads(
            cli(["bench", classifier, "--device=cpu", "--seconds=0", "--calls=7", "--json", *size]).stdout
        )
        for size in ([], ["--size", "n=512"])
    )
    assert large["inputs"] == [{"name": "tokens", "dtype": "int64", "shape": [512]}] and large["calls"] == 7
    latency = large["latency_ms"]
    assert 0 < latency["min"] <= latency["p50"] <= latency["p90"] <= latency["p99"] <= latency["max"]
    assert large["calls_per_second"] == pytest.approx(1e3 / latency["mean"])
    assert large["load_ms"] > 0 and large["peak_host_bytes"] > large["peak_device_bytes"]
    table, activations = 5000 * 32 * 4, 512 * 32 * 4
    assert table < small["peak_device_bytes"] < table + activations
    assert table + 2 * activations < large["peak_device_bytes"] < table + 4 * activations


def test_given_inputs(cli, classifier):
    np.save("tokens.npy", np.arange(17))
    printed = cli(["bench", classifier, "tokens.npy", "--device=cpu", "--seconds=0"]).stdout
    assert "main(tokens: int64[17])" in printed and "p99" in printed and "over 5 calls" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--size", "n"], "cannot read the size 'n'"),
        (["--size", "m=1"], "choose from n"),
        (["--size", "n=513"], "n <= 512"),
        (["--entry", "decode"], "no entry point 'decode'"),
        (["--seconds", "nan"], "for nan seconds"),
        (["ids=far.npy"], "no input ids"),
        (["far.npy", "far.npy"], "takes 1 input, but got 2"),
        (["far.npy"], "out of range"),
    ],
)
def test_bad_requests(cli, classifier, arguments, message):
    np.save("far.npy", np.array([1, 5000]))
    assert message in cli(["bench", classifier, "--device=cpu", *arguments], status=1).stderr
