"""What export loses of a model in which one tensor has two names.

Given one tensor as the example of two inputs, it reads both from the same. And a weight that the model
reaches through a list or a plain attribute becomes a constant.
"""

import copy
import io
import pickletools
import zipfile

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from xpuc.compiler.frontend.capture.sources import origin_of_node
from xpuc.compiler.frontend.tracing.aliases import written_nodes
from xpuc.compiler.loading.copied_weights import find_original, is_dense, is_uniform
from xpuc.support.errors import XpucError
from xpuc.support.wording import list_some

aten = torch.ops.aten

_UNNAMED = "lifted_tensor_"
"""How export names a constant that is no attribute of a module."""


def checked_program(program: ExportedProgram) -> ExportedProgram:
    """For a program in memory, which stays as it is."""
    examples = {id(each) for each in pytree.tree_leaves(program.example_inputs) if isinstance(each, Tensor)}
    refuse_merged_inputs(program, len(examples))
    return with_weights_tied(program)


def count_tensors(saved: bytes) -> int:
    """The distinct tensors in a file of `torch.save`, without unpickling: each refers to a storage once."""
    if not saved:
        return 0
    with zipfile.ZipFile(io.BytesIO(saved)) as archive:
        pickled = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
    return sum(opcode.name == "BINPERSID" for opcode, _, _ in pickletools.genops(pickled))


def refuse_merged_inputs(program: ExportedProgram, examples: int) -> None:
    """`examples` is the number of distinct tensors that it was exported with, or 0 if it kept none."""
    names = set(program.graph_signature.user_inputs)
    placeholders = program.graph.find_nodes(op="placeholder")
    inputs = [node for node in placeholders if node.name in names and isinstance(node.meta["val"], Tensor)]
    if not 0 < examples < len(inputs):
        return
    for read in filter(_is_read, inputs):
        if lost := [node.name for node in inputs if not _is_read(node) and _may_be_same(node, read)]:
            raise XpucError(
                "the program was exported with one tensor as the example of several inputs, "
                f"so it reads {read.name} in the place of {list_some(lost)}",
                "export it again with a tensor for each, such as x.clone(), or compile the module itself",
            )


def with_weights_tied(program: ExportedProgram) -> ExportedProgram:
    """With each constant that stands for a weight tied to it, so that new weights and writes reach both."""
    tensors = {**program.state_dict, **program.constants}
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    specs = [spec for spec in program.graph_signature.input_specs if is_dense(tensors.get(spec.target))]
    places = {str(spec.target): nodes[spec.arg.name] for spec in specs}
    constants = [str(spec.target) for spec in specs if spec.kind is InputKind.CONSTANT_TENSOR]
    read, written = {name for name, node in places.items() if node.users}, written_inputs(program)
    # The front end makes a write reach all views of its memory.
    written_memory = {
        tensors[name].untyped_storage() for name, node in places.items() if node.name in written
    }

    ties = {}
    for name in constants:
        node, constant = places[name], tensors[name]
        if _is_literal(node) or (not name.startswith(_UNNAMED) and is_uniform(constant)):
            continue
        if constant.untyped_storage() in written_memory and node.name not in written:
            continue
        changing = {
            each: tensors[each]
            for each in places.keys() - constants
            if each in program.state_dict or written & {node.name, places[each].name}
        }
        site = origin_of_node(next(iter(node.users)), 0).site
        if original := find_original(constant, dict(sorted(changing.items())), read, site):
            ties[name] = tensors[original].detach()
    if ties:
        program = copy.copy(program)
        program._constants = {**program.constants, **ties}
    return program


def written_inputs(program: ExportedProgram) -> set[str]:
    """The names of the placeholders that a call writes to."""
    signature = program.graph_signature
    mutated = {spec.target for spec in signature.output_specs if spec.kind is OutputKind.BUFFER_MUTATION}
    in_place = {node.name for node in written_nodes(program.graph) if node.op == "placeholder"}
    return in_place | {name for name, target in signature.inputs_to_buffers.items() if target in mutated}


def _is_read(node: fx.Node) -> bool:
    """Export takes a size from whichever input has it first."""
    return any(user.target is not aten.sym_size.int for user in node.users)


def _may_be_same(first: fx.Node, second: fx.Node) -> bool:
    a, b = first.meta["val"], second.meta["val"]
    if (a.dtype, a.ndim) != (b.dtype, b.ndim):
        return False
    return all(m == n for m, n in zip(a.shape, b.shape, strict=True) if type(m) is type(n) is int)


def _is_literal(node: fx.Node) -> bool:
    """Whether `forward` makes it, as with `torch.tensor`, or does not use it."""
    return all(user.target is aten.lift_fresh_copy.default for user in node.users)
