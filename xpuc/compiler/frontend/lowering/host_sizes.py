"""Sizes that the host computes, on their way through torch-mlir.

Its pipeline rejects `xpuc.size`, so each is the load of a global until the pipeline has run.
"""

from torch_mlir import ir

from xpuc.format.sizes import Size
from xpuc.ir.dialect import HOST_SIZE, make_size_op
from xpuc.ir.ops import create, operations, walk


def host_size(size: Size) -> ir.Value:
    """At the current insertion point, which must be in a function's own block."""
    module = ir.InsertionPoint.current.block.owner.operation.parent.regions[0].blocks[0]
    index, name = ir.IndexType.get(), f"size{len(module.operations)}"
    declared = ir.Operation.parse(f"ml_program.global private mutable @{name} : index")
    HOST_SIZE.set(declared, size)
    module.append(declared)
    return create("ml_program.global_load", index, **{"global": ir.FlatSymbolRefAttr.get(name)}).result


def restore_host_sizes(module: ir.Module) -> None:
    declared = {op.attributes["sym_name"].value: op for op in operations(module.body) if HOST_SIZE.is_on(op)}
    if not declared:
        return
    for load in [op for op in walk(module.operation) if op.name == "ml_program.global_load"]:
        with ir.InsertionPoint(load), load.location:
            size = HOST_SIZE.of(declared[load.attributes["global"].value])
            load.result.replace_all_uses_with(make_size_op(size))
        load.erase()
    for op in declared.values():
        op.erase()
