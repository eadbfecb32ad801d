"""Builds one kernel that applies many `arith` and `math` ops, and checks it on a device."""

import contextlib
import subprocess
from collections import defaultdict

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import arith

from tests.helpers.op_cases import COUNT, DTYPES, ELEMENTS, OpKernel
from tests.helpers.tools import require, require_program
from xpuc.compiler.codegen.math import arithmetic
from xpuc.compiler.codegen.spirv.kernel import ENTRY, Kernel
from xpuc.ir.expr import Expr
from xpuc.runtime.drivers import load_driver
from xpuc.runtime.drivers.protocol import KernelSource
from xpuc.support.errors import XpucError
from xpuc.targets.profiles import TARGETS

_PREDICATES = {
    "arith.cmpi": {str(each): each for each in arith.CmpIPredicate},
    "arith.cmpf": {str(each): each for each in arith.CmpFPredicate},
}


@contextlib.contextmanager
def scalar_op(name, operands, result, predicate=None):
    """The op on arguments of the types that `operands` spell. It dies with the function around it."""
    function = ir.Operation.create("func.func", regions=1)
    block = function.regions[0].blocks.append(*map(ir.Type.parse, operands))
    attributes = {}
    if predicate:
        attributes["predicate"] = ir.IntegerAttr.get(ir.Type.parse("i64"), int(_PREDICATES[name][predicate]))
    yield ir.Operation.create(
        name, [ir.Type.parse(result)], list(block.arguments), attributes, ip=ir.InsertionPoint(block)
    )


def build_kernel(target, lanes, cases):
    """Each operand is a vector of `lanes`, unless it is one number broadcast: that is a scalar."""
    inputs, outputs = defaultdict(dict), defaultdict(list)
    for case in cases:
        outputs[ELEMENTS[case.expected.dtype]].append(case)
        for operand in case.operands:
            inputs[ELEMENTS[operand.dtype]][id(operand)] = operand
    group_size = min(target.max_group_size, 64)
    groups = COUNT // (group_size * lanes)
    with ir.Context(), ir.Location.unknown():
        kernel = Kernel(target, [*inputs, *outputs], 0)
        group, thread = kernel.grid(Expr.of(groups), group_size)
        place = (group * group_size + thread) * lanes + kernel.k.lane(lanes)
        values = {
            key: buffer.load(row * COUNT + (place if operand.strides[0] else Expr.of(0)))
            for buffer, rows in zip(kernel.buffers, inputs.values(), strict=False)
            for row, (key, operand) in enumerate(rows.items())
        }
        for buffer, rows in zip(kernel.buffers[len(inputs) :], outputs.values(), strict=True):
            for row, case in enumerate(rows):
                operands = [values[id(operand)] for operand in case.operands]
                buffer.store(row * COUNT + place, _emit(case, operands))
        binary = kernel.finish()
    _validate(binary, target)
    arrays = [np.stack(list(rows.values())) for rows in inputs.values()]
    return OpKernel(KernelSource(binary.spirv, ENTRY, group_size), groups, arrays, dict(outputs))


def _validate(binary, target):
    # An older spirv-val does not know that an OpenCL device may have cl_khr_fp16.
    kernel_environment = "spv1.2" if "float16" in binary.features else "opencl2.2"
    environment = "vulkan1.2" if target.flavour == "shader" else kernel_environment
    command = [require_program("spirv-val"), "--target-env", environment, "-"]
    subprocess.run(command, input=binary.spirv, check=True)


def _emit(case, operands):
    elements = [each.type.element for each in operands]
    with scalar_op(case.op, elements, ELEMENTS[case.expected.dtype], case.predicate) as op:
        assert op.verify() and arithmetic.supports(op), case
        result = arithmetic.emit(op, operands)
    assert DTYPES[result.type.element] == case.expected.dtype, case
    return result


@contextlib.contextmanager
def open_device(target):
    """The OpenCL CPU device stands in for an Intel GPU, since it takes the same SPIR-V."""
    name = "vulkan" if target.flavour == "shader" else "opencl"
    driver = load_driver(name)
    try:
        info = driver.devices()[0]
    except XpucError:
        require(False, f"a driver for {name}")
    with contextlib.closing(driver.open(info)) as device:
        yield device


def assert_cases(target_name, lanes, cases):
    target = TARGETS[target_name]
    kernel = build_kernel(target, lanes, cases)
    with open_device(target) as device:
        failures = kernel.failures(device)
    assert not failures, "\n".join(failures)
