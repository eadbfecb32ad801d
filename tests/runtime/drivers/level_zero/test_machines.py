"""Compiled models on machines with several GPUs, too little memory, or a fork."""

import pytest
import torch

import xpuc
from tests.helpers import level_zero
from tests.helpers.vulkan import require_vulkan

LAPTOP = "4626,5690"

# The weights are ones, so every element of the result is 64 times the input's.
CHECK = """
        def check(model, value=1):
            assert (model(np.full((2, 64), value, np.float32)) == 64 * value).all()
            return model
"""

IN_CHILD = """
        import os, sys

        def in_child(function):
            if (pid := os.fork()) == 0:
                function()
                # Not os._exit: the exit handlers must leave the parent's device alone too.
                sys.exit(0)
            assert os.waitpid(pid, 0)[1] == 0
"""


@pytest.fixture(scope="module")
def artifact():
    model = torch.nn.Linear(64, 64, bias=False)
    torch.nn.init.ones_(model.weight)
    targets = ["intel-gpu", "dg2", "bmg", "vulkan", "cpu"]
    return xpuc.compile(model, (torch.ones(2, 64),), targets=targets)


@pytest.fixture(autouse=True)
def saved(artifact, tmp_path):
    artifact.save(tmp_path / "model.xpu")


def test_the_discrete_gpu_is_the_default_and_two_models_live_on_two_gpus(run):
    script = f"""{CHECK}
        models = [xpuc.load_compiled("model.xpu", device) for device in (None, "xpu:0", "xpu:2", "xpu:3")]
        for value, model in enumerate(models * 2):
            check(model, value)
        for model, info in zip([models[1], models[0], *models[2:]], LevelZeroDriver().devices()):
            print(model.device, model.target, info.name)
        models[0].close()
        check(models[1])
    """
    assert run(script, level_zero.environment(f"{LAPTOP},e20b,fffe")).splitlines() == [
        "level_zero:0 intel-gpu Intel UHD Graphics",
        "level_zero:1 dg2 Intel Arc A770M",
        "level_zero:2 bmg Intel Arc B580",
        "level_zero:3 intel-gpu Intel Graphics [0xfffe]",
    ]


@pytest.mark.parametrize(
    ("build", "answers"),
    [
        ("39122", ["[(8, 8, 16)] dg2", "[(8, 16, 16)] bmg", "[(8, 16, 16)] bmg", "[] intel-gpu"]),
        ("0", ["[(8, 8, 16)] dg2", "[(8, 16, 16)] bmg", "[(8, 16, 16)] bmg", "[] intel-gpu"]),
        ("26690", ["[(8, 8, 16)] dg2", "[(8, 16, 16)] bmg", "[] intel-gpu", "[] intel-gpu"]),
        ("26516", ["[(8, 8, 16)] intel-gpu", "[(8, 16, 16)] bmg", "[] intel-gpu", "[] intel-gpu"]),
    ],
    ids=["current", "without a number", "before the query", "before the work-arounds"],
)
def test_the_driver_says_which_gpu_has_xmx_and_else_the_table_does(run, build, answers):
    script = """
        from xpuc.runtime.selection import best_target

        for info in LevelZeroDriver().devices():
            print(sorted(info.matrix_shapes), best_target(info))
    """
    environment = level_zero.environment("56a0,e20b,fffd,fffe") | {"XPUC_TEST_DRIVER_BUILD": build}
    assert run(script, environment).splitlines() == answers


def test_an_unknown_gpu_must_pass_the_known_answer_test_to_get_xmx(run, tmp_path):
    """The test driver cannot execute the matrix instruction, so its GPU fails."""
    model = torch.nn.Linear(64, 64, bias=False)
    torch.nn.init.ones_(model.weight)
    targets = ["intel-gpu", "dg2", "bmg"]
    xpuc.compile(model, (torch.ones(16, 64),), targets=targets, precision="fp16").save(tmp_path / "half.xpu")
    script = """
        import logging, sys
        logging.basicConfig(stream=sys.stdout)
        model = xpuc.load_compiled("half.xpu")
        assert model.target == "intel-gpu" and (model(np.ones((16, 64), np.float32)) == 64).all()
    """
    assert "fails the matrix unit's test for the variant bmg" in run(script, level_zero.environment("fffd"))


@pytest.mark.parametrize(("mask", "target"), [("0", "intel-gpu"), ("1", "dg2")])
def test_the_affinity_mask_is_respected(run, mask, target):
    script = f"""{CHECK}
        model = check(xpuc.load_compiled("model.xpu"))
        print(model.device, model.target)
        with pytest.raises(XpucError, match="(?s)no device 'xpu:1'.*ZE_AFFINITY_MASK={mask}"):
            xpuc.load_compiled("model.xpu", "xpu:1")
    """
    output = run(script, level_zero.environment(LAPTOP) | {"ZE_AFFINITY_MASK": mask})
    assert output.split() == ["level_zero:0", target]


@pytest.mark.parametrize(
    ("memory", "message"),
    [
        (17_000, r"needs 32.0 KiB \(32,768 bytes\) of memory, and the device has 16.6 KiB \(17,000 bytes\)"),
        (10_000, r"16,384 bytes\) for the (repacked )?weight 'weight', and the device allows"),
    ],
)
def test_a_model_that_is_too_large_is_refused_with_the_numbers(run, memory, message):
    script = f"""
        with pytest.raises(XpucError, match=r"{message}"):
            xpuc.load_compiled("model.xpu", "xpu")
    """
    run(script, level_zero.environment() | {"XPUC_TEST_GPU_MEMORY": str(memory)})


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("device", ["xpu", "cpu", "vulkan"])
def test_a_device_does_not_cross_a_fork_and_a_child_may_open_the_first(run, device):
    script = f"""{CHECK}{IN_CHILD}
        def load():
            return xpuc.load_compiled("model.xpu", "{device}")

        def misuse():
            for action in (lambda: check(model), load):
                with pytest.raises(XpucError, match="(?s)forked.*spawn"):
                    action()
            model.close()

        in_child(lambda: check(load()))
        model = check(load())
        in_child(misuse)
        in_child(lambda: None)
        check(model, 2)
    """
    if device == "vulkan":
        require_vulkan()
    run(script, level_zero.environment())


def test_a_fork_does_not_move_the_default_to_a_slower_device(run):
    script = f"""{IN_CHILD}
        model = xpuc.load_compiled("model.xpu")
        in_child(lambda: print(pytest.raises(XpucError, xpuc.load_compiled, "model.xpu").value))
    """
    assert "level_zero driver was started before" in run(script, level_zero.environment())


@pytest.mark.slow
def test_torch_may_come_after_the_device(run):
    script = f"""{CHECK}
        model = check(xpuc.load_compiled("model.xpu"))
        import torch
        assert model(torch.ones(2, 64) @ torch.eye(64)).eq(64).all()
    """
    run(script, level_zero.environment())


@pytest.mark.slow
def test_a_fork_may_come_after_torch(run):
    script = f"""{CHECK}{IN_CHILD}
        import torch
        torch.ones(256, 256).mm(torch.ones(256, 256))
        in_child(lambda: check(xpuc.load_compiled("model.xpu")))
    """
    run(script, level_zero.environment())
