"""Small kernels in SPIR-V assembly. A body is written once, and wrapped in either flavour's ABI.

A body sees its arguments as `%buffer0`, ... (pointers to 32-bit words) and `%scalar0`, ..., its place as
`%local` and `%x`, `%y`, `%z` (the group), `%index` (the work-item along x), and a constant n as `%cn`.
"""

import functools
import re

from tests.helpers.tools import run_tool
from xpuc.format.spirv import PUSH_CONSTANT_BYTES
from xpuc.runtime.drivers.protocol import KernelSource


@functools.cache
def assemble(text, environment):
    module = run_tool("spirv-as", "--target-env", environment, "-o", "-", "-", stdin=text.encode())
    run_tool("spirv-val", "--target-env", environment, "-", stdin=module)
    return module


def kernel(flavour, body, *, buffers, scalars=0, group_size=1, scratch=0, shared=0):
    """With `scratch` or `shared` words, the body also sees a private or work-group array of that name."""
    wrap, environment = (_kernel_abi, "spv1.2") if flavour == "kernel" else (_shader_abi, "vulkan1.2")
    header, types, start = wrap(buffers, scalars, group_size, "%shared" if shared else "")
    variables = ""
    if shared:
        types += _array_types("shared", "Workgroup", shared) + "%shared = OpVariable %shared_all Workgroup\n"
    if scratch:
        types += _array_types("scratch", "Function", scratch)
        variables = "%scratch = OpVariable %scratch_all Function"
    code = f"""
        {types}
        {start.format(variables=variables)}
        %first = OpIMul %u32 %x %c{group_size}
        %index = OpIAdd %u32 %first %local
        {body}
        OpReturn
        OpFunctionEnd
    """
    constants = "\n".join(f"%c{n} = OpConstant %u32 {n}" for n in sorted(set(re.findall(r"%c(\d+)\b", code))))
    text = f"""
        {header}
        OpDecorate %group_id BuiltIn WorkgroupId
        OpDecorate %local_id BuiltIn LocalInvocationId
        %void = OpTypeVoid
        %bool = OpTypeBool
        %u32 = OpTypeInt 32 0
        %f32 = OpTypeFloat 32
        {constants}
        {code}
    """
    return KernelSource(assemble(text, environment), "run", group_size)


def _array_types(name, storage, words):
    return f"""
        %{name}_array = OpTypeArray %u32 %c{words}
        %{name}_all = OpTypePointer {storage} %{name}_array
        %{name}_one = OpTypePointer {storage} %u32
    """


def _id_types(element):
    return f"""
        %id = OpTypeVector {element} 3
        %id_pointer = OpTypePointer Input %id
        %group_id = OpVariable %id_pointer Input
        %local_id = OpVariable %id_pointer Input
    """


_PLACE = """
    %x = OpCompositeExtract %u32 %group_ids 0
    %y = OpCompositeExtract %u32 %group_ids 1
    %z = OpCompositeExtract %u32 %group_ids 2
    %local = OpCompositeExtract %u32 %local_ids 0
"""


def _kernel_abi(buffers, scalars, group_size, _globals):
    header = f"""
        OpCapability Addresses
        OpCapability Kernel
        OpCapability Int64
        %std = OpExtInstImport "OpenCL.std"
        OpMemoryModel Physical64 OpenCL
        OpEntryPoint Kernel %run "run" %group_id %local_id
        OpExecutionMode %run LocalSize {group_size} 1 1
    """
    types = f"""
        %u64 = OpTypeInt 64 0
        {_id_types("%u64")}
        %narrow_id = OpTypeVector %u32 3
        %pointer = OpTypePointer CrossWorkgroup %u32
        %signature = OpTypeFunction %void {"%pointer " * buffers} {"%u32 " * scalars}
    """
    parameters = [f"%buffer{n} = OpFunctionParameter %pointer" for n in range(buffers)]
    parameters += [f"%scalar{n} = OpFunctionParameter %u32" for n in range(scalars)]
    start = f"""
        %run = OpFunction %void None %signature
        {" ".join(parameters)}
        %entry = OpLabel
        {{variables}}
        %wide_group_ids = OpLoad %id %group_id
        %wide_local_ids = OpLoad %id %local_id
        %group_ids = OpUConvert %narrow_id %wide_group_ids
        %local_ids = OpUConvert %narrow_id %wide_local_ids
        {_PLACE}
    """
    return header, types, start


def _shader_abi(buffers, scalars, group_size, globals_):
    offsets = [8 * n for n in range(buffers)] + [8 * buffers + 4 * n for n in range(scalars)]
    members = "%pointer " * buffers + "%u32 " * scalars
    header = f"""
        OpCapability Shader
        OpCapability PhysicalStorageBufferAddresses
        %std = OpExtInstImport "GLSL.std.450"
        OpMemoryModel PhysicalStorageBuffer64 GLSL450
        OpEntryPoint GLCompute %run "run" %group_id %local_id %push {globals_}
        OpExecutionMode %run LocalSize {group_size} 1 1
        OpDecorate %pointer ArrayStride 4
        OpDecorate %block Block
        {" ".join(f"OpMemberDecorate %block {n} Offset {offset}" for n, offset in enumerate(offsets))}
    """
    types = f"""
        {_id_types("%u32")}
        %pointer = OpTypePointer PhysicalStorageBuffer %u32
        %block = OpTypeStruct {members}
    """
    if 8 * buffers + 4 * scalars <= PUSH_CONSTANT_BYTES:
        storage, block, access, load_block = "PushConstant", "%push", "", ""
        types += "%push_pointer = OpTypePointer PushConstant %block"
    else:
        storage, block, access = "PhysicalStorageBuffer", "%table", "Aligned 4"
        header += "OpDecorate %indirect Block OpMemberDecorate %indirect 0 Offset 0"
        types += """
            %table_pointer = OpTypePointer PhysicalStorageBuffer %block
            %indirect = OpTypeStruct %table_pointer
            %push_pointer = OpTypePointer PushConstant %indirect
            %table_slot = OpTypePointer PushConstant %table_pointer
        """
        load_block = "%slot = OpAccessChain %table_slot %push %c0 %table = OpLoad %table_pointer %slot"
    types += f"""
        %push = OpVariable %push_pointer PushConstant
        %buffer_slot = OpTypePointer {storage} %pointer
        %scalar_slot = OpTypePointer {storage} %u32
        %signature = OpTypeFunction %void
    """
    loads = ""
    for n in range(buffers):
        loads += f"%slot{n} = OpAccessChain %buffer_slot {block} %c{n}\n"
        loads += f"%buffer{n} = OpLoad %pointer %slot{n} {access.replace('4', '8')}\n"
    for n in range(scalars):
        loads += f"%slot{buffers + n} = OpAccessChain %scalar_slot {block} %c{buffers + n}\n"
        loads += f"%scalar{n} = OpLoad %u32 %slot{buffers + n} {access}\n"
    start = f"""
        %run = OpFunction %void None %signature
        %entry = OpLabel
        {{variables}}
        {load_block}
        {loads}
        %group_ids = OpLoad %id %group_id
        %local_ids = OpLoad %id %local_id
        {_PLACE}
    """
    return header, types, start


def load(result, buffer, index):
    return f"""
        {result}_at = OpPtrAccessChain %pointer {buffer} {index}
        {result} = OpLoad %u32 {result}_at Aligned 4
    """


def store(value, buffer, index):
    return f"""
        {value}_to = OpPtrAccessChain %pointer {buffer} {index}
        OpStore {value}_to {value} Aligned 4
    """


def affine(flavour, group_size=1):
    """`buffer1[i] = buffer0[i] * scalar0 + scalar1`"""
    body = f"""
        {load("%value", "%buffer0", "%index")}
        %scaled = OpIMul %u32 %value %scalar0
        %result = OpIAdd %u32 %scaled %scalar1
        {store("%result", "%buffer1", "%index")}
    """
    return kernel(flavour, body, buffers=2, scalars=2, group_size=group_size)


def coordinates(flavour, group_size):
    """Writes each work-item's z, y and x as decimal digits, in a grid `scalar0` wide and `scalar1` high."""
    body = f"""
        %plane = OpIMul %u32 %z %scalar1
        %row = OpIAdd %u32 %plane %y
        %row_start = OpIMul %u32 %row %scalar0
        %place = OpIAdd %u32 %row_start %index
        %high = OpIMul %u32 %z %c10000
        %middle = OpIMul %u32 %y %c100
        %upper = OpIAdd %u32 %high %middle
        %digits = OpIAdd %u32 %upper %index
        {store("%digits", "%buffer0", "%place")}
    """
    return kernel(flavour, body, buffers=1, scalars=2, group_size=group_size)


def gather_arguments(flavour, buffers, scalars):
    """Fills `buffer0` with the first word of each other buffer, then the scalars."""
    body = "".join(load(f"%word{n}", f"%buffer{n}", "%c0") for n in range(1, buffers))
    values = [f"%word{n}" for n in range(1, buffers)] + [f"%scalar{n}" for n in range(scalars)]
    body += "".join(store(value, "%buffer0", f"%c{n}") for n, value in enumerate(values))
    return kernel(flavour, body, buffers=buffers, scalars=scalars)


def reverse_groups(flavour, group_size):
    """Reverses each work-group's words in place, through local memory."""
    body = f"""
        {load("%value", "%buffer0", "%index")}
        %mine = OpAccessChain %shared_one %shared %local
        OpStore %mine %value
        OpControlBarrier %c2 %c2 %c264
        %mirror = OpISub %u32 %c{group_size - 1} %local
        %theirs = OpAccessChain %shared_one %shared %mirror
        %result = OpLoad %u32 %theirs
        {store("%result", "%buffer0", "%index")}
    """
    return kernel(flavour, body, buffers=1, group_size=group_size, shared=group_size)


def use_scratch(flavour, words):
    """Fills a private array with `n + i`, then replaces `buffer0[i]` by the element that it names."""
    body = f"""
        OpBranch %loop
        %loop = OpLabel
        %n = OpPhi %u32 %c0 %entry %next %loop
        %element = OpAccessChain %scratch_one %scratch %n
        %content = OpIAdd %u32 %n %index
        OpStore %element %content
        %next = OpIAdd %u32 %n %c1
        %more = OpULessThan %bool %next %c{words}
        OpLoopMerge %filled %loop None
        OpBranchConditional %more %loop %filled
        %filled = OpLabel
        {load("%choice", "%buffer0", "%index")}
        %chosen = OpAccessChain %scratch_one %scratch %choice
        %result = OpLoad %u32 %chosen
        {store("%result", "%buffer0", "%index")}
    """
    return kernel(flavour, body, buffers=1, scratch=words)


def divide_and_root(flavour, group_size=1):
    """`buffer0[i], buffer1[i] = buffer0[i] / buffer1[i], sqrt(buffer1[i])`, in float32."""
    body = f"""
        {load("%left_bits", "%buffer0", "%index")}
        {load("%right_bits", "%buffer1", "%index")}
        %left = OpBitcast %f32 %left_bits
        %right = OpBitcast %f32 %right_bits
        %quotient = OpFDiv %f32 %left %right
        %root = OpExtInst %f32 %std {"sqrt" if flavour == "kernel" else "Sqrt"} %right
        %quotient_bits = OpBitcast %u32 %quotient
        %root_bits = OpBitcast %u32 %root
        {store("%quotient_bits", "%buffer0", "%index")}
        {store("%root_bits", "%buffer1", "%index")}
    """
    return kernel(flavour, body, buffers=2, group_size=group_size)
