"""The read-only check of the final modules, on modules that break one rule each."""

import subprocess
from dataclasses import replace

import pytest
import torch

import xpuc
from tests.helpers.tools import require_program
from tests.runtime.models import affine
from xpuc import XpucError
from xpuc.compiler.check_modules import check_modules
from xpuc.format.manifest import Kernel
from xpuc.targets.profiles import TARGETS

DOUBLE = {"header": "OpCapability Float64", "types": "%double = OpTypeFloat 64"}
EIGHT_WIDE = {"modes": "OpExecutionMode %run SubgroupSize 8", "subgroup_size": 8}
IMPORT = {
    "modes": 'OpDecorate %mad LinkageAttributes "matrix_mad" Import',
    "types": "%bare = OpTypeFunction %void\n%mad = OpFunction %void None %bare\nOpFunctionEnd",
}
PREFETCHING = {**IMPORT, "modes": 'OpDecorate %mad LinkageAttributes "llvm.prefetch.p1" Import'}


def local(*vectors):
    """An array of so many 16-byte vectors for each."""
    arrays = [
        f"""%n{i} = OpConstant %int {count}
            %array{i} = OpTypeArray %float4 %n{i}
            %pointer{i} = OpTypePointer Workgroup %array{i}
            %shared{i} = OpVariable %pointer{i} Workgroup"""
        for i, count in enumerate(vectors)
    ]
    return {"types": "\n".join(arrays), "local_memory": 16 * sum(vectors)}


def check(
    target, header="", modes="", types="", arguments="", size=64, version="1.2", variant=None, **kernel
):
    text = f"""
        OpCapability Addresses
        OpCapability Kernel
        {header}
        OpMemoryModel Physical64 OpenCL
        OpEntryPoint Kernel %run "run"
        OpExecutionMode %run LocalSize {size} 1 1
        {modes}
        %void = OpTypeVoid
        %bool = OpTypeBool
        %int = OpTypeInt 32 0
        %float = OpTypeFloat 32
        %float4 = OpTypeVector %float 4
        %buffer = OpTypePointer CrossWorkgroup %float
        %signature = OpTypeFunction %void {arguments}
        {types}
        %run = OpFunction %void None %signature
        %entry = OpLabel
        OpReturn
        OpFunctionEnd
    """
    command = [require_program("spirv-as"), "--target-env", f"spv{version}", "-o", "-", "-"]
    spirv = subprocess.run(command, input=text.encode(), stdout=subprocess.PIPE, check=True).stdout
    kernels = (replace(Kernel("k.spv", "run", size, 0, "test"), **kernel),)
    stated = replace(affine().manifest.variants[0], kernels=kernels, **variant or {})
    check_modules(stated, {"k.spv": spirv}, TARGETS[target])


@pytest.mark.parametrize(
    ("module", "allowed", "refused", "message"),
    [
        ({**DOUBLE, "variant": {"features": ("float64",)}}, "bmg", "dg2", r"(?s)Float64.*uses float64"),
        (EIGHT_WIDE, "dg2", "bmg", "relies on sub-groups of 8"),
        ({"size": 1024}, "dg2", "adl", "work-groups of 1024, and the limit is 512"),
        (local(4096, 1), "bmg", "dg2", "65552 bytes of local memory, and the limit is 65536"),
        ({**IMPORT, "variant": {"matrix": (8, 8, 16)}}, "dg2", "mtl", "imports matrix_mad, .* no XMX"),
        ({**PREFETCHING, "size": 1}, "cpu", "intel-gpu", "imports llvm.prefetch.p1"),
        ({"arguments": "%buffer " * 256 + "%int", "size": 1}, "cpu", "dg2", "2052 bytes of arguments"),
    ],
)
def test_the_profile_decides(module, allowed, refused, message):
    check(allowed, **module)
    with pytest.raises(XpucError, match=message):
        check(refused, **module)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ({"version": "1.3"}, r"k.spv \(test\) is SPIR-V 1.3, and the limit is 1.2"),
        ({"header": "OpCapability ImageBasic"}, "capability 13"),
        ({"types": "%signed = OpTypeInt 32 1"}, "with a sign"),
        ({"types": "%five = OpTypeVector %float 5"}, "vectors of 5"),
        ({"types": "%flags = OpTypePointer CrossWorkgroup %bool"}, "bool in memory"),
        ({"arguments": "%bool"}, "as an argument"),
        ({"types": "%long = OpTypeInt 64 0"}, "int64, which the variant does not state"),
        ({"group_size": 32}, "work-groups of 64, and the variant states 32"),
        ({"subgroup_size": 8}, "sub-groups of None, and the variant states 8"),
        ({**EIGHT_WIDE, "size": 12}, "full sub-groups of 8 in work-groups of 12"),
        ({**local(4), "local_memory": 32}, "64 bytes of local memory, and the variant states 32"),
        (IMPORT, "does not state that it needs XMX"),
    ],
)
def test_a_broken_rule_or_an_untrue_manifest_is_refused(module, message):
    with pytest.raises(XpucError, match=message):
        check("dg2", **module)


def test_every_compile_ends_in_the_check(monkeypatch):
    monkeypatch.setitem(TARGETS, "intel-gpu", replace(TARGETS["intel-gpu"], max_argument_bytes=8))
    with pytest.raises(XpucError, match="bytes of arguments, and the limit is 8"):
        xpuc.compile(torch.nn.ReLU(), (torch.ones(4),), targets=["intel-gpu"])
