"""Artifacts written by hand, for the fake device."""

from dataclasses import replace

import numpy as np

from tests.runtime.fake import KERNELS
from xpuc import Artifact
from xpuc.format.dtypes import DTYPES
from xpuc.format.manifest import (
    Buffer,
    Check,
    Copy,
    If,
    Kernel,
    Launch,
    Let,
    Manifest,
    Program,
    Read,
    Signature,
    Symbol,
    TensorSpec,
    Tree,
    Update,
    Variant,
    Weight,
    While,
)

MODULES = {f"intel-gpu/{name}.spv": b"\x03\x02\x23\x07" + bytes(16) for name in KERNELS}
NO_INIT = Program(())


def launch(kernel, buffers, *scalars):
    return Launch(list(KERNELS).index(kernel), buffers, (*scalars, 0), (scalars[-1], 1, 1), barrier=True)


def tensor(index):
    return Tree("tensor", index)


def mapping(**children):
    return Tree("dict", children=tuple(children.values()), keys=tuple(children))


def sequence(kind, *children):
    return Tree(kind, children=children)


def signature(inputs, outputs, **fields):
    """Flat arguments and one result, or a tuple of several, unless `fields` say otherwise."""
    results = [tensor(index) for index in range(len(outputs))]
    trees = {
        "arguments": mapping(**{spec.name: tensor(index) for index, spec in enumerate(inputs)}),
        "result": results[0] if len(results) == 1 else sequence("tuple", *results),
    }
    return Signature(tuple(inputs), tuple(outputs), **{**trees, **fields})


def assemble(signature, buffers, program, weights=(), arrays=None, init=NO_INIT):
    kernels = tuple(Kernel(f"intel-gpu/{name}.spv", name, 64, 1024, "elementwise 64") for name in KERNELS)
    variant = Variant(
        "intel-gpu", "kernel", "gpu", (), None, None, kernels, tuple(buffers), init, {"main": program}
    )
    manifest = Manifest({"xpuc": "0"}, {"precision": None}, {"main": signature}, tuple(weights), (variant,))
    return Artifact(manifest, MODULES, arrays or {})


def with_variants(artifact, *variants):
    """Each variant is the fields in which it differs from the artifact's first."""
    changed = tuple(replace(artifact.manifest.variants[0], **changes) for changes in variants)
    return replace(artifact, manifest=replace(artifact.manifest, variants=changed))


def echo(*specs, **fields):
    """Returns copies of its inputs."""
    n = len(specs)
    sizes = [("*", DTYPES[spec.dtype].itemsize, *spec.shape) for spec in specs]
    launches = tuple(launch("copy", (i, n + i), size) for i, size in enumerate(sizes))
    program = Program(launches, tuple(range(n)), tuple(range(n, 2 * n)))
    outputs = [replace(spec, name=f"output{i}") for i, spec in enumerate(specs)]
    return assemble(
        signature(specs, outputs, **fields), [Buffer("arena", size) for size in sizes * 2], program
    )


def vector(name, extent=4, dtype="float32"):
    return TensorSpec(name, dtype, (extent,))


def dynamic_echo(dtype="float32"):
    return echo(vector("x", "n", dtype), symbols=(Symbol("n", 0, None),))


def affine():
    """x + (bias + offset), with the sum in brackets left to init. `offset` is not in the state dict."""
    weights = [
        Weight("bias", "float32", (4,), "float32", aliases=("head.bias",)),
        Weight("offset", "float32", (4,), "float32", persistent=False),
        Weight("narrow", "bfloat16", (2, 3), "float32"),
        Weight("steps", "int64", (), "int64"),
    ]
    arrays = {
        "bias": np.arange(4, dtype="f4"),
        "offset": np.full(4, 10, "f4"),
        "narrow": np.arange(6).reshape(3, 2).astype(DTYPES["bfloat16"]).T,
        "steps": np.array(7),
    }
    buffers = [Buffer("weight", 16, "bias"), Buffer("weight", 16, "offset"), Buffer("derived", 16)]
    buffers += [Buffer("arena", 16)] * 2
    program = Program((launch("add", (3, 2, 4), 4),), (3,), (4,))
    init = Program((launch("add", (0, 1, 2), 4),))
    return assemble(signature([vector("x")], [vector("y")]), buffers, program, weights, arrays, init)


def accumulator():
    """total += table[ids], returning the total before and after."""
    weights = [
        Weight("table", "float32", (3,), "float32"),
        Weight("total", "float32", (2,), "float32", mutable=True),
    ]
    arrays = {"table": np.array([1, 10, 100], "f4"), "total": np.array([0.5, 0.25], "f4")}
    buffers = [Buffer("weight", 12, "table"), Buffer("weight", 8, "total"), Buffer("fault", 4)]
    buffers += [Buffer("arena", 16)] * 3
    launches = (launch("gather", (0, 3, 4, 2), 3, 2), launch("add", (1, 4, 5), 2))
    program = Program(launches, (3,), (1, 5), (Update(1, 5),), ("index out of range in aten.embedding",))
    outputs = [vector("before", 2), vector("after", 2)]
    return assemble(signature([vector("ids", 2, "int64")], outputs), buffers, program, weights, arrays)


def doubler():
    """x += x in place, returning nothing. It ignores `other`."""
    fields = {"mutations": ((0, 0),), "result": Tree("constant")}
    program = Program((launch("add", (0, 0, 2), 4),), (0, 1), (2,))
    sign = signature([vector("x"), vector("other")], [vector("new_x")], **fields)
    return assemble(sign, [Buffer("arena", 16)] * 3, program)


def add(left, right, result, n):
    return replace(launch("add", (left, right, result), n), writes=((result, ("*", 4, n)),))


def counting(times, *body):
    return Let("i", 0), While(("+", times, ("*", -1, "i")), (*body, Let("i", ("+", "i", 1))))


def branching(add=add):
    """4 * x[:4], (2 + n % 4) * x[:n] and n > 0, for the n in a tensor. It has every kind of instruction.

    Buffer 2 must grow while it holds 2 * x[:4].
    """
    scale = (add(0, 0, 2, "n"), *counting(("%", "n", 4), add(2, 0, 4, "n"), Copy(4, 2, ("*", 4, "n"))))
    instructions = (
        add(0, 0, 2, 4),
        Read("n", 1, "int64"),
        Check("n", "<=", "m", "more than there are"),
        add(2, 2, 3, 4),
        If("n", scale),
    )
    sign = signature(
        [vector("x", "m"), vector("n", 1, "int64")],
        [vector("start"), vector("scaled", "n")],
        result=sequence("tuple", tensor(0), tensor(1), Tree("truth", size=("fless", 0, "n"))),
        symbols=(Symbol("m", 4, None),),
        data_symbols=(Symbol("n", 0, None),),
    )
    sizes = [("*", 4, "m"), 8, ("*", 4, ("max", 4, "n")), 16, ("*", 4, "n")]
    return assemble(sign, [Buffer("arena", each) for each in sizes], Program(instructions, (0, 1), (3, 2)))
