"""Sizes that the host computes, on their way through torch-mlir.

Its pipeline rejects `xpuc.size`, so each is the load of a global until the pipeline has run.
"""

from torch_mlir import ir

from xpuc.format.sizes import Size
from xpuc.ir.ops import create, operations, to_attribute, walk

_VALUE = "xpuc.value"


def host_size(size: Size) -> ir.Value:
    """At the current insertion point, which must be in a function's own block."""
    module = ir.InsertionPoint.current.block.owner.operation.parent.regions[0].blocks[0]
    index, name = ir.IndexType.get(), f"size{len(module.operations)}"
    declared = ir.Operation.parse(f"ml_program.global private mutable @{name} : index")
    declared.attributes[_VALUE] = to_attribute(size)
    module.append(declared)
    return create("ml_program.global_load", index, **{"global": ir.FlatSymbolRefAttr.get(name)}).result


def restore_host_sizes(module: ir.Module) -> None:
    declared = {
        op.attributes["sym_name"].value: op for op in operations(module.body) if _VALUE in op.attributes
    }
    if not declared:
        return
    for load in [op for op in walk(module.operation) if op.name == "ml_program.global_load"]:
        with ir.InsertionPoint(load), load.location:
            value = declared[load.attributes["global"].value].attributes[_VALUE]
            load.result.replace_all_uses_with(create("xpuc.size", load.result.type, value=value).result)
        load.erase()
    for op in declared.values():
        op.erase()
