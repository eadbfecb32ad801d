"""Which device and which variant a load takes."""

from dataclasses import replace

import pytest
import torch

from tests.runtime.models import affine, echo, vector, with_variants
from xpuc import XpucError, load_compiled
from xpuc.format.manifest import Native
from xpuc.runtime.selection import best_target, select
from xpuc.targets.profiles import TARGETS

DISCRETE = {}
INTEGRATED = {"kind": "integrated"}
NVIDIA = {"driver": "vulkan", "vendor_id": 0x10DE}
INTEL_VULKAN = {"driver": "vulkan", "kind": "integrated"}
SOFTWARE = {"driver": "vulkan", "kind": "cpu", "vendor_id": 0x10005}
CPU = {"driver": "opencl", "kind": "cpu"}

VULKAN = {"target": "vulkan", "flavour": "shader"}
MATRIX = {**VULKAN, "target": "vulkan-nvidia", "subgroup_size": 32, "matrix": (16, 16, 16)}
FOR_CPU = {"target": "cpu", "family": "cpu"}


def portable():
    return with_variants(affine(), {}, VULKAN, MATRIX, FOR_CPU)


@pytest.mark.parametrize(
    ("devices", "name", "device", "target"),
    [
        ([CPU, SOFTWARE, NVIDIA, INTEGRATED, DISCRETE], None, "level_zero:1", "intel-gpu"),
        ([CPU, NVIDIA, INTEGRATED], None, "level_zero:0", "intel-gpu"),
        ([CPU, NVIDIA, INTEL_VULKAN], None, "vulkan:1", "vulkan"),
        ([CPU, SOFTWARE, NVIDIA], None, "vulkan:1", "vulkan"),
        ([CPU, SOFTWARE], None, "cpu", "cpu"),
        ([SOFTWARE], None, "vulkan:0", "vulkan"),
        ([CPU, SOFTWARE], "vulkan", "vulkan:0", "vulkan"),
        ([SOFTWARE, NVIDIA], "vulkan", "vulkan:1", "vulkan"),
        ([INTEGRATED, DISCRETE], "xpu", "level_zero:1", "intel-gpu"),
        ([INTEGRATED, DISCRETE], "XPU:0", "level_zero:0", "intel-gpu"),
        ([DISCRETE, CPU], "opencl", "opencl:0", "cpu"),
        ([DISCRETE, {"driver": "opencl"}, CPU], torch.device("cpu"), "cpu", "cpu"),
        (
            [{**NVIDIA, "subgroup_sizes": {32}, "matrix_shapes": {(16, 16, 16)}}],
            None,
            "vulkan:0",
            "vulkan-nvidia",
        ),
    ],
)
def test_the_best_device_and_variant_are_taken(machine, devices, name, device, target):
    machine.install(*devices)
    run = load_compiled(portable(), name)
    assert (run.device, run.target) == (device, target)


@pytest.mark.parametrize(
    ("vendor_id", "shape", "widths", "target"),
    [
        (0x10DE, (16, 16, 16), {32}, "vulkan-nvidia"),
        (0x1002, (16, 16, 16), {32, 64}, "vulkan-amd"),
        (0x8086, (8, 8, 16), {8, 16, 32}, "vulkan-dg2"),
        (0x8086, (8, 16, 16), {16, 32}, "vulkan-bmg"),
        (0x10005, (8, 8, 8), {8}, "vulkan-lavapipe"),
        (0x1002, (16, 16, 16), {64}, "vulkan"),
    ],
)
def test_a_vulkan_device_gets_its_vendors_matrices(machine, vendor_id, shape, widths, target):
    machine.install(
        {"driver": "vulkan", "vendor_id": vendor_id, "subgroup_sizes": widths, "matrix_shapes": {shape}}
    )
    variants = [
        {**VULKAN, "target": each.name, "subgroup_size": each.subgroup_size, "matrix": each.matrix}
        for each in TARGETS.values()
        if each.flavour == "shader"
    ]
    for order in variants, variants[::-1]:
        device, variant = select(with_variants(affine(), *order).manifest, None, None, {})
        assert variant.target == best_target(device.info) == target


def for_families():
    dg2 = {"target": "dg2", "subgroup_size": 8, "matrix": (8, 8, 16)}
    bmg = {"target": "bmg", "subgroup_size": 16, "matrix": (8, 16, 16)}
    return with_variants(affine(), dg2, {"target": "adl"}, {}, bmg)


def xmx(device_id, width):
    return {"device_id": device_id, "subgroup_sizes": {width}, "matrix_shapes": {(8, width, 16)}}


@pytest.mark.parametrize(
    ("device", "target"),
    [
        (xmx(0x56A0, 8), "dg2"),
        (xmx(0xE20B, 16), "bmg"),
        ({"device_id": 0x4626}, "adl"),
        ({"device_id": 0x9A49}, "intel-gpu"),
        ({"device_id": 0xFFFE}, "intel-gpu"),
        (xmx(0x64A0, 16), "bmg"),
        (xmx(0x7D51, 8), "intel-gpu"),
        (xmx(0xFFFD, 16), "bmg"),
        (xmx(0xFFFD, 32), "intel-gpu"),
        ({**xmx(0x56A0, 8), "driver": "opencl"}, "dg2"),
        ({"device_id": 0x56A0, "driver": "opencl"}, "intel-gpu"),
        ({"device_id": 0x4626, "driver": "opencl", "vendor_id": 0x1002}, "intel-gpu"),
    ],
)
def test_a_familys_variant_is_for_its_devices_and_for_those_with_its_matrix_unit(machine, device, target):
    machine.install(device)
    assert load_compiled(for_families()).target == target


def test_a_familys_own_variant_comes_before_another_that_fits(machine):
    machine.install(xmx(0x64A0, 16))
    wide = {"subgroup_size": 16, "matrix": (8, 16, 16)}
    assert (
        load_compiled(with_variants(affine(), {"target": "bmg", **wide}, {"target": "lnl", **wide})).target
        == "lnl"
    )


OLD_DRIVER = {**xmx(0x56A0, 8), "matrix_problem": "it is from 2022"}
DG2 = {"target": "dg2", "subgroup_size": 8, "matrix": (8, 8, 16)}


def test_an_old_driver_gets_the_variant_without_the_matrix_unit_and_one_warning(machine, caplog):
    machine.install(OLD_DRIVER)
    assert [load_compiled(for_families()).target for _ in range(2)] == ["intel-gpu"] * 2
    [warning] = caplog.messages
    assert "slower variant intel-gpu" in warning and "it is from 2022; install a newer driver" in warning


def test_an_old_driver_is_named_when_it_sends_the_model_to_another_device(machine, caplog):
    machine.install(OLD_DRIVER, NVIDIA)
    assert load_compiled(with_variants(affine(), DG2, VULKAN)).target == "vulkan"
    assert "without the matrix unit of level_zero:0" in caplog.text


def test_an_old_driver_is_no_concern_of_a_model_without_the_matrix_unit(machine, caplog):
    machine.install(OLD_DRIVER)
    assert load_compiled(with_variants(affine(), {}, {"target": "dg2"})).target == "dg2"
    assert load_compiled(for_families(), target="intel-gpu").target == "intel-gpu"
    assert not caplog.messages


def test_an_old_driver_is_an_error_if_there_is_no_other_choice(machine):
    machine.install(OLD_DRIVER)
    start = "(?s)needs a newer driver: it is from 2022.*hint: install a newer driver.*"
    with pytest.raises(XpucError, match=f"{start}leave out the target"):
        load_compiled(for_families(), target="dg2")
    with pytest.raises(XpucError, match=f"{start}compile with --target intel-gpu too"):
        load_compiled(with_variants(affine(), DG2))
    assert not machine.opened


@pytest.mark.parametrize(
    ("fields", "chip", "tools", "is_offered"),
    [
        (DG2, "acm-g10", {"ocloc": "23.26.26690"}, True),
        (DG2, "acm-g10", {"ocloc": "22.43.24595"}, False),
        (DG2, "acm-g10", {}, False),
        ({"target": "dg2"}, "acm-g10", {"ocloc": "22.43.24595"}, True),
        ({**DG2, "target": "arl-h"}, "arl-h", {}, True),
    ],
)
def test_xmx_binaries_from_an_old_ocloc_never_reach_a_driver(machine, fields, chip, tools, is_offered):
    machine.install(xmx(0x56A0, 8))
    manifest = with_variants(affine(), fields).manifest
    [variant] = manifest.variants
    kernels = tuple(replace(each, native=Native("binary", "k", chip, 8, 0, 0)) for each in variant.kernels)
    manifest = replace(manifest, tools=tools, variants=(replace(variant, kernels=kernels),))
    _, chosen = select(manifest, None, None, {})
    assert chosen.kernels == (kernels if is_offered else variant.kernels)


def test_another_familys_variant_otherwise_runs_only_when_forced_and_runnable(machine):
    machine.install(xmx(0x64A0, 16))
    assert load_compiled(for_families(), target="adl").target == "adl"
    with pytest.raises(XpucError, match="needs sub-groups of 8"):
        load_compiled(for_families(), target="a770")
    with pytest.raises(XpucError, match=r"(?s)is for Arc B-series.*target='bmg'.*--target lnl"):
        load_compiled(with_variants(affine(), {"target": "bmg"}))


def test_an_input_beyond_the_allocation_limit_is_named(machine):
    with pytest.raises(XpucError, match=r"2,097,152 bytes\) for the input 'image'.*1,048,576 bytes"):
        load_compiled(echo(vector("small"), vector("image", 2**19)))


def test_a_weight_beyond_the_allocation_limit_gets_the_option_that_splits_it(machine):
    bias, *others = affine().manifest.variants[0].buffers
    with pytest.raises(XpucError, match=r"(?s)the weight 'bias'.*compile it with --max-allocation 1048576"):
        load_compiled(with_variants(affine(), {"buffers": (replace(bias, nbytes=2**21), *others)}))


def test_a_discrete_gpu_that_is_too_small_is_passed_over_aloud(machine, caplog):
    machine.install({"memory": 40}, INTEGRATED)
    assert load_compiled(affine()).device == "level_zero:1"
    assert "running on the integrated GPU" in caplog.text and "needs 48 B of memory" in caplog.text


def test_the_environment_names_the_device_unless_the_call_does(machine, monkeypatch):
    machine.install(DISCRETE, CPU)
    monkeypatch.setenv("XPUC_DEVICE", "cpu")
    assert load_compiled(portable()).device == "cpu"
    assert load_compiled(portable(), "xpu").device == "level_zero:0"


def test_a_target_can_be_forced(machine):
    machine.install(CPU)
    assert load_compiled(portable(), "cpu", "intel-gpu").target == "intel-gpu"


def test_the_cpu_is_announced_once_and_only_as_the_default(machine, caplog):
    machine.install(CPU)
    load_compiled(portable(), "cpu")
    assert not caplog.messages
    load_compiled(portable())
    load_compiled(portable())
    assert caplog.messages == ["xpuc: no GPU found, so running on the CPU, device cpu (Fake GPU)"]


def test_a_gpu_that_no_variant_suits_is_passed_over_aloud(machine, caplog):
    machine.install(NVIDIA, CPU)
    assert load_compiled(with_variants(affine(), FOR_CPU)).device == "cpu"
    assert "no variant of the artifact suits vulkan:0" in caplog.text


@pytest.mark.parametrize(
    ("device", "variant", "message"),
    [
        ({}, VULKAN, "is Shader SPIR-V"),
        ({}, FOR_CPU, "is for processors"),
        ({}, {"features": ("int64", "float64")}, "needs float64, which"),
        ({}, {"subgroup_size": 8}, "sub-groups of 8"),
        ({}, {"matrix": (8, 8, 16)}, "8x8x16 matrix unit"),
        ({"max_group_size": 32}, {}, "work-groups of 64"),
        ({"local_memory": 512}, {}, "1024 bytes of local memory"),
        ({"max_allocation": 8}, {}, "an allocation of 16 B for the weight 'bias'"),
        ({"memory": 40}, {}, r"needs 48 B of memory, and the device has 40 B(?s:.*)for smaller inputs"),
    ],
)
def test_a_variant_that_cannot_run_never_reaches_the_driver(machine, device, variant, message):
    machine.install(device)
    artifact = with_variants(affine(), variant)
    for options in ({}, {"device": "xpu", "target": artifact.manifest.variants[0].target}):
        with pytest.raises(XpucError, match=message):
            load_compiled(artifact, **options)
    assert not machine.opened


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda"}, "unknown device 'cuda'"),
        ({"device": "xpu:-1"}, "unknown device"),
        ({"device": "xpu:3"}, r"no device 'xpu:3'\nhint: choose from level_zero:0 \(Fake GPU\)"),
        ({"device": "vulkan"}, "'vulkan' is not available: the vulkan library is missing\nhint: install it"),
        ({"device": "cpu"}, "'cpu' is not available"),
        ({"target": "tpu"}, "unknown target 'tpu'"),
        ({"target": "cpu"}, "no variant for the target 'cpu'\nhint: choose from intel-gpu"),
    ],
)
def test_a_name_that_leads_nowhere_is_explained(machine, options, message):
    with pytest.raises(XpucError, match=message):
        load_compiled(affine(), **options)


def test_with_no_device_each_driver_says_why(machine):
    machine.install()
    with pytest.raises(XpucError, match="no usable device") as error:
        load_compiled(portable())
    assert str(error.value).count("library is missing") == 3
