from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file

from tests.runtime.models import affine, doubler, dynamic_echo, echo, mapping, sequence, tensor, vector
from xpuc import XpucError
from xpuc.format.dtypes import DTYPES
from xpuc.format.manifest import TensorSpec, Tree

X = np.arange(4, dtype="f4")


@pytest.fixture(autouse=True)
def files(cli, machine):
    echo(vector("a"), vector("b")).save("pair.xpu")
    np.save("x.npy", X)
    np.save("lr=1.npy", X)
    np.save("minus.npy", (-X).astype(">f4"))
    np.savez("named.npz", b=-X, a=X)
    np.savez("plain.npz", X, -X)
    save_file({"b": -X, "a": X}, "tensors.safetensors")
    save_file({"any": -X}, "один файл.safetensors")


@pytest.mark.parametrize(
    "inputs",
    [
        "x.npy minus.npy",
        "b=minus.npy a=x.npy",
        "minus.npy a=x.npy",
        "named.npz",
        "plain.npz",
        "tensors.safetensors",
        "'b=один файл.safetensors' x.npy",
        "lr=1.npy minus.npy",
    ],
)
def test_inputs_go_by_position_or_by_name(cli, inputs):
    cli(f"run pair.xpu {inputs} -o out.npz")
    with np.load("out.npz") as results:
        assert list(results) == ["output0", "output1"]
        assert_array_equal(list(results.values()), [X, -X])


def test_results_may_go_to_a_safetensors_file(cli):
    cli("run pair.xpu x.npy minus.npy -o out.safetensors")
    np.testing.assert_equal(load_file("out.safetensors"), {"output0": X, "output1": -X})


def test_the_case_of_a_suffix_does_not_matter(cli):
    dynamic_echo().save("model.xpu")
    cli("run model.xpu x.npy -o Y.NPY")
    cli("run model.xpu x.npy -o y.SafeTensors")
    assert_array_equal([np.load("Y.NPY"), load_file("y.SafeTensors")["output"]], [X, X])


@pytest.mark.parametrize("name", ["y.csv", "y.txt", "y", "y.npz.gz", "y.NPY"])
def test_a_name_that_would_lie_is_refused_before_running(cli, machine, name):
    assert ".npz" in cli(f"run pair.xpu named.npz -o {name}", status=1).stderr
    assert not Path(name).exists() and not machine.device.submissions


@pytest.mark.parametrize(
    "line",
    [
        "compile pair.xpu -o model.onnx",
        "inspect pair.xpu --html page.PDF",
        "profile pair.xpu --trace trace.csv",
        "tune pair.xpu -o tuned.xpu",
        "doctor --self-test -o pair.xpu",
    ],
)
def test_the_other_commands_refuse_the_name_of_another_format(cli, line):
    assert "this command writes no" in cli(line, status=1).stderr


def test_an_array_may_be_in_column_order(cli):
    matrix = np.arange(6, dtype="f4").reshape(2, 3)
    echo(TensorSpec("x", "float32", (2, 3))).save("model.xpu")
    np.save("x.npy", np.asfortranarray(matrix.astype(">f4")))
    cli("run model.xpu x.npy -o out.npy")
    assert_array_equal(np.load("out.npy"), matrix, strict=True)


def test_results_are_printed_under_their_names(cli):
    result = mapping(file=tensor(0), more=sequence("list", Tree("constant"), Tree("size", size=3)))
    echo(vector("x", 8), result=result).save("model.xpu")
    np.save("x.npy", np.arange(8, dtype="f4") / 4)
    assert cli("run model.xpu x.npy -o out.npz").stdout.splitlines() == [
        "file    float32[8]  0 0.25 0.5 0.75 1 1.25 ...",
        "more.1  int64[]     3",
    ]
    with np.load("out.npz") as results:
        assert list(results) == ["file", "more.1"]


def test_a_mutated_input_is_a_result_and_its_file_is_left_alone(cli):
    doubler().save("model.xpu")
    cli("run model.xpu x.npy x.npy -o out.npy")
    assert_array_equal(np.load("out.npy"), 2 * X)
    assert_array_equal(np.load("x.npy"), X)


def test_bfloat16_goes_through_files(cli):
    dynamic_echo("bfloat16").save("model.xpu")
    np.save("x.npy", X.astype(DTYPES["bfloat16"]))
    cli("run model.xpu x.npy -o out.npy")
    assert_array_equal(np.load("out.npy"), X, strict=True)


def test_device_target_and_weights_are_passed_on(cli, machine):
    machine.install({}, {"driver": "opencl", "kind": "cpu"})
    affine().save("model.xpu")
    save_file({"bias": -X, "narrow": np.zeros((2, 3), "f4"), "steps": np.array(0)}, "w.safetensors")
    result = cli("run model.xpu x.npy --device cpu --target intel-gpu --weights w.safetensors")
    assert result.stdout == "output  float32[4]  10 10 10 10\n"
    assert machine.device.info.kind == "cpu" and machine.device.closed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("none.xpu", "none.xpu does not exist"),
        ("x.npy", "x.npy is not an xpuc artifact"),
        ("pair.xpu x.npy", "takes 2 inputs, but got 1"),
        ("pair.xpu x.npy none.npy", "none.npy does not exist"),
        ("pair.xpu x.npy pair.xpu", "not a whole .npy or .npz file"),
        ("pair.xpu x.npy objects.npy", "not a whole .npy or .npz file"),
        ("pair.xpu x.npy cut.npy", "not a whole .npy or .npz file"),
        ("pair.xpu x.npy c=x.npy", "no input c\nhint: its inputs are a, b"),
        ("pair.xpu named.npz a=x.npy", "'a' is given twice"),
        ("pair.xpu a=named.npz", "names its own arrays"),
        ("pair.xpu named.npz --device tpu", "unknown device 'tpu'"),
        ("pair.xpu named.npz -o pair.xpu", "would overwrite the input pair.xpu"),
        ("pair.xpu named.npz -o no/out.npz", "there is no folder"),
        ("pair.xpu named.npz -o out.npy", "holds one array, and there are 2"),
    ],
)
def test_a_mistake_is_one_message(cli, line, message):
    np.save("objects.npy", np.array([{}]))
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    result = cli(f"run {line}", status=1)
    assert result.stdout == ""
    assert result.stderr.startswith("error: ") and message in result.stderr


@pytest.mark.parametrize("line", ["--debug run none.xpu", "run none.xpu --debug"])
def test_debug_lets_the_exception_through(cli, line):
    with pytest.raises(XpucError, match="does not exist"):
        cli(line)


def test_an_internal_failure_has_no_traceback_either(cli, machine):
    machine.infos = None
    assert "hint: --debug shows where" in cli("run pair.xpu named.npz", status=1).stderr


def test_a_results_name_does_not_steer_the_terminal(cli):
    echo(vector("a"), result=mapping(**{"\x1b[2J\ud800": tensor(0)})).save("odd.xpu")
    assert cli("run odd.xpu x.npy").stdout.startswith(r"\x1b[2J\ud800  float32[4]")
