"""What an artifact must pass before a driver sees any of it.

The manifest must agree with itself, so that the runtime can follow its indices, and with its kernels' SPIR-V,
since a driver takes both on trust.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import pairwise

from xpuc.format.dtypes import DTYPES, count_bytes
from xpuc.format.manifest import (
    MAIN,
    Buffer,
    Check,
    Copy,
    Cut,
    If,
    Instruction,
    Kernel,
    Launch,
    Let,
    Manifest,
    Probe,
    Program,
    Read,
    Signature,
    Split,
    TensorSpec,
    Tree,
    Variant,
    Weight,
    While,
    walk,
)
from xpuc.format.members import CHECKSUMS, MANIFEST, WEIGHTS
from xpuc.format.pipelines import PipelineSettings
from xpuc.format.quantization import stored_shapes
from xpuc.format.schema import ManifestError
from xpuc.format.sizes import DEVICE_LANES, Number, Size, evaluate, integers_in, is_float, symbols_in
from xpuc.format.spirv import CPU_IMPORTS, FLOAT64, PUSH_CONSTANT_BYTES, Declarations, has_header
from xpuc.format.symbols import INT32, find_sources

_LARGEST_PROBE = 1024
_MOST_AXES = 64
_MOST_NESTING = 64
_MOST_PADDING = 2**16
"""By which a group of quantized elements may be longer than its axis."""
_ELF_MAGIC = b"\x7fELF"
_ADDRESS_BYTES, _SCALAR_BYTES = 8, 4


def validate(manifest: Manifest, modules: Mapping[str, bytes]) -> None:
    _require(manifest.main in manifest.signatures, f"there is no entry point {manifest.main!r}")
    _require(bool(manifest.variants), "there is no variant")
    _require_distinct([variant.target for variant in manifest.variants], "variants")
    _require_distinct([weight.name for weight in manifest.weights], "weights")
    for weight in manifest.weights:
        _require_dtypes(weight.name, weight.dtype, weight.model_dtype)
        _require_shape(weight.name, weight.shape)
    weights = {weight.name: weight for weight in manifest.weights}
    _validate_quantization(weights)
    _require(modules.keys().isdisjoint((MANIFEST, CHECKSUMS, WEIGHTS)), "a module has a reserved name")
    for kind in PipelineSettings.__subclasses__():
        kind.of(modules)
    for signature in manifest.signatures.values():
        _validate_signature(signature)
    for variant in manifest.variants:
        _validate_variant(variant, manifest.signatures, weights)
    _validate_kernels(manifest.variants, modules)


def _validate_quantization(weights: Mapping[str, Weight]) -> None:
    for name, weight in weights.items():
        if form := weight.quantization:
            is_sound = 0 <= form.axis < len(form.shape) and min(form.group, *form.shape) > 0
            _require(is_sound and form.group % 2 == 0, f"{name!r} has bad groups")
            _require(form.group <= form.shape[form.axis] + _MOST_PADDING, f"{name!r} has too long groups")
            _require(form.scales in weights, f"{name!r} has no scales")
            fits = (weight.shape, weights[form.scales].shape) == stored_shapes(form)
            _require(fits and weight.dtype == "int8", f"{name!r} is not stored as its quantization says")


def _validate_signature(signature: Signature) -> None:
    symbols = find_sources(signature)
    _require(symbols.keys() <= {symbol.name for symbol in signature.symbols}, "a symbol has no bounds")
    _require_distinct([symbol.name for symbol in signature.symbols + signature.data_symbols], "symbols")
    finally_set = {*symbols, *(symbol.name for symbol in signature.data_symbols)}
    for symbol in signature.symbols:
        is_sound = abs(symbol.lower) < 2**32 and (symbol.upper is None or symbol.lower <= symbol.upper)
        _require(is_sound and symbol.name != DEVICE_LANES, f"{symbol.name!r} has a bad range")
    for spec in signature.inputs + signature.outputs:
        _require_dtypes(spec.name, spec.dtype)
        _require_shape(spec.name, spec.shape)
        _require_bound(spec.shape, finally_set, f"the shape of {spec.name!r}")
    for spec in signature.inputs:
        _require_bound(spec.shape, symbols, f"the shape of {spec.name!r}")
    for check in signature.checks:
        _require_bound((check.left, check.right), symbols, "a check")
    for layout in signature.layouts:
        _require_indices((layout.input,), signature.inputs, "input")
        _require(
            len(layout.strides) == len(signature.inputs[layout.input].shape), "a layout has a wrong rank"
        )
        _require_bound(layout.strides, symbols, "a layout")

    _require(signature.arguments.kind == "dict", "the arguments are not a dict")
    arguments = list(_walk(signature.arguments))
    _require(all(node.kind not in ("size", "real", "truth") for node in arguments), "an argument is a size")
    places = sorted(node.index for node in arguments if node.kind == "tensor")
    _require(places == list(range(len(signature.inputs))), "the arguments do not name each input once")
    for node in _walk(signature.result):
        _require_bound((node.size,), finally_set, "the result")
        _require(node.kind == "real" or not is_float(node.size), "a float stands for a size in the result")
        if node.kind == "tensor":
            _require_indices((node.index,), signature.outputs, "output")

    for written, value in signature.mutations:
        _require_indices((written,), signature.inputs, "input")
        _require_indices((value,), signature.outputs, "output")
        old, new = signature.inputs[written], signature.outputs[value]
        pairs = zip(old.shape, new.shape, strict=False)
        differ = any(a != b for a, b in pairs if isinstance(a, int) and isinstance(b, int))
        _require(
            len(old.shape) == len(new.shape) and not differ, f"{old.name!r} is given a value of another shape"
        )


def _walk(tree: Tree) -> Iterator[Tree]:
    if tree.kind == "dict":
        _require(len(set(tree.keys)) == len(tree.keys) == len(tree.children), "a dict lacks one key a child")
    _require(tree.kind in ("tuple", "list", "dict") or not tree.children, f"a {tree.kind} has children")
    yield tree
    for child in tree.children:
        yield from _walk(child)


def _validate_variant(
    variant: Variant, signatures: Mapping[str, Signature], weights: Mapping[str, Weight]
) -> None:
    symbols = {symbol.name for signature in signatures.values() for symbol in signature.symbols}
    symbols |= {each.symbol for program in variant.programs.values() for each in _setters(program)}
    for trial in variant.trials:
        _require_groups(trial.groups)
    _require_bound((size for trial in variant.trials for size in trial.groups), symbols, "a trial")
    for buffer in variant.buffers:
        _validate_buffer(buffer, weights, symbols)
    _require(sum(buffer.kind == "fault" for buffer in variant.buffers) <= 1, "there are two fault buffers")

    init = variant.init
    _require(
        not (init.inputs or init.outputs or init.splits or init.updates),
        "init has inputs, outputs or updates",
    )
    _require(init.is_straight, "init has other instructions than launches")
    _validate_program(init, variant, set())
    _require(variant.programs.keys() == signatures.keys(), "the programs and signatures differ")
    for name, program in variant.programs.items():
        _validate_entry_point(program, signatures[name], variant, weights)
    derived = {
        index for index, buffer in enumerate(variant.buffers) if buffer.kind == "derived" and buffer.nbytes
    }
    unfilled = (derived & variant.entry_buffers()) - init.named_buffers()
    _require(not unfilled, "init does not fill every derived buffer")
    for probe in variant.probes:
        _validate_probe(probe, variant)


def _validate_probe(probe: Probe, variant: Variant) -> None:
    sizes = (probe.rows, probe.columns, probe.depth)
    _require(all(0 < size <= _LARGEST_PROBE for size in sizes), "a probe has a bad size")
    alone = replace(
        variant, buffers=probe.buffers, init=probe.init, programs={MAIN: probe.program}, probes=(), trials=()
    )
    _validate_variant(alone, {MAIN: probe.signature}, {probe.weight.name: probe.weight})


def _validate_buffer(buffer: Buffer, weights: Mapping[str, Weight], symbols: Collection[str]) -> None:
    """A size that depends on the symbols is checked when a call gives them values."""
    _require_bound((buffer.nbytes,), symbols if buffer.kind == "arena" else (), f"a {buffer.kind} buffer")
    if symbols_in(buffer.nbytes):
        return
    try:
        nbytes = evaluate(buffer.nbytes, {})
    except ZeroDivisionError:
        raise ManifestError("a buffer's size divides by zero") from None
    _require(nbytes >= 0, f"a buffer has {nbytes} bytes")
    if buffer.kind == "weight":
        _require(buffer.name in weights, f"a buffer holds the unknown weight {buffer.name!r}")
        weight = weights[buffer.name]
        if part := buffer.part:
            is_inside = (
                0 <= part.axis < len(weight.shape) and 0 <= part.start < part.stop <= weight.shape[part.axis]
            )
            _require(is_inside, f"a part of {weight.name!r} lies outside it")
        needed = count_bytes(weight.dtype, buffer.held(weight).shape)
        _require(nbytes >= needed, f"{weight.name!r} overflows its buffer")


def _validate_program(program: Program, variant: Variant, symbols: set[str]) -> set[str]:
    """Gives the symbols that are set at its end, on every path."""
    _require_indices(program.named_buffers(), variant.buffers, "buffer")
    has_fault_buffer = any(buffer.kind == "fault" for buffer in variant.buffers)
    _require(has_fault_buffer or not program.faults, "there are faults but no fault buffer")
    return _validate_instructions(program.instructions, variant, symbols, 0)


def _validate_instructions(
    instructions: Iterable[Instruction], variant: Variant, given: set[str], depth: int
) -> set[str]:
    """What depends on the symbols is checked when a call gives them values."""
    _require(depth <= _MOST_NESTING, f"instructions are nested more than {_MOST_NESTING} deep")
    symbols = set(given)
    for each in instructions:
        _require_bound(_numbers_of(each), symbols, f"an instruction `{each.op}`")
        match each:
            case Launch():
                _validate_launch(each, variant, symbols)
            case Read():
                is_real = each.dtype in DTYPES and DTYPES[each.dtype].kind != "c"
                _require(is_real, f"{each.symbol!r} cannot be read as a {each.dtype}")
                symbols.add(each.symbol)
            case Let():
                symbols.add(each.symbol)
            case If():
                sides = (each.then, each.otherwise)
                then, otherwise = (
                    _validate_instructions(side, variant, symbols, depth + 1) for side in sides
                )
                symbols = then & otherwise
            case While():
                _validate_instructions(each.body, variant, symbols, depth + 1)
    return symbols


def _numbers_of(instruction: Instruction) -> tuple[Number, ...]:
    match instruction:
        case Launch() | Copy():
            return instruction.sizes()
        case Let():
            return (instruction.value,)
        case Check():
            return instruction.left, instruction.right
        case If() | While():
            return (instruction.condition,)
    return ()


def _validate_launch(launch: Launch, variant: Variant, symbols: Collection[str]) -> None:
    _require_indices((launch.kernel,), variant.kernels, "kernel")
    _require({index for index, _ in launch.writes} <= set(launch.buffers), "a launch's result has no buffer")
    if not launch.writes:
        _require_bound((variant.buffers[index].nbytes for index in launch.buffers), symbols, "a buffer")
    _require_groups(launch.groups)
    for scalar in launch.scalars:
        _require(not isinstance(scalar, int) or scalar in INT32, f"the scalar {scalar} is past int32")


def _setters(program: Program) -> list[Read | Let]:
    return [each for each in walk(program.instructions) if isinstance(each, Read | Let)]


def _validate_setters(program: Program, signature: Signature, variant: Variant) -> None:
    """They leave the inputs' symbols alone, and a float64 that they set never stands for an integer."""
    fixed = {DEVICE_LANES, *(symbol.name for symbol in signature.symbols)}
    floats, copies = [], defaultdict(list)
    for each in _setters(program):
        _require(each.symbol not in fixed, f"an instruction sets {each.symbol!r}, which is not its to set")
        if "float" in each.dtype if isinstance(each, Read) else is_float(each.value):
            floats.append(each.symbol)
        elif isinstance(each, Let):
            copies[each.value].append(each.symbol)
    for name in floats:  # It grows.
        floats += copies.pop(name, ())

    # Under a rounding, a number may be a float64.
    numbers = [extent for spec in signature.outputs for extent in spec.shape]
    numbers += (variant.buffers[index].nbytes for index in program.named_buffers())
    for node in _walk(signature.result):
        numbers.append(("floor", node.size) if node.kind == "real" else node.size)
    for user in walk(program.instructions):
        numbers += [("floor", user.value)] if isinstance(user, Let) else _numbers_of(user)
    misplaced = {name for number in set(numbers) for name in integers_in(number)}.intersection(floats)
    _require(not misplaced, f"the float {min(misplaced, default='')!r} stands for a size")


def _validate_entry_point(
    program: Program, signature: Signature, variant: Variant, weights: Mapping[str, Weight]
) -> None:
    given = set(find_sources(signature))
    finally_set = _validate_program(program, variant, given)
    _require_bound((symbol.name for symbol in signature.data_symbols), finally_set, "the result")
    setters = _setters(program)
    symbols = given | {each.symbol for each in setters}
    _require_bound((variant.buffers[index].nbytes for index in program.named_buffers()), symbols, "a buffer")
    if setters:
        _validate_setters(program, signature, variant)
    _require(not (program.splits and program.inputs + program.outputs), "a program has splits and buffers")
    _require(program.cases[-1].condition == 1, "a program's last split does not always hold")
    for split in program.cases:
        _require_bound((split.condition,), given, "a split")
        _validate_split(split, signature, variant)
    _require_distinct([update.state for update in program.updates], "updates")
    in_place = {update.state for update in program.updates if update.source == update.state}
    for each in walk(program.instructions):
        if isinstance(each, Copy) and each.destination not in in_place:
            _require(variant.buffers[each.destination].kind == "arena", "a copy writes what a call may not")
    for update in program.updates:
        state = variant.buffers[update.state]
        _require(state.kind == "weight" and weights[state.name].mutable, "an update writes what is not state")
        _require_room(state.held(weights[state.name]), variant, update.source)


def _validate_split(split: Split, signature: Signature, variant: Variant) -> None:
    _require(len(split.inputs) == len(signature.inputs), "a program's inputs are not its signature's")
    _require(len(split.outputs) == len(signature.outputs), "a program's outputs are not its signature's")
    buffers = variant.buffers
    _require(all(buffers[i].kind == "arena" for i in split.input_buffers), "an input is not in an arena")
    _require(all(buffers[i].kind != "fault" for i in split.output_buffers), "an output is the fault buffer")
    for spec, cut in zip(signature.inputs + signature.outputs, split.inputs + split.outputs, strict=True):
        _require(_covers(cut, spec), f"the parts of {spec.name!r} do not make it up")
        for index, shape in zip(cut.buffers, cut.shapes(spec.shape), strict=True):
            _require(not cut.bounds or buffers[index].kind == "arena", "a part is not in an arena")
            _require_room(replace(spec, shape=shape), variant, index)


def _covers(cut: Cut, spec: TensorSpec) -> bool:
    if not cut.bounds:
        return len(cut.buffers) == 1
    rises = all(start < stop for start, stop in pairwise(cut.bounds))
    spans = cut.axis in range(len(spec.shape)) and (cut.bounds[0], cut.bounds[-1]) == (
        0,
        spec.shape[cut.axis],
    )
    return rises and spans and len(cut.bounds) - 1 == len(cut.buffers) > 0


def _validate_kernels(variants: Sequence[Variant], modules: Mapping[str, bytes]) -> None:
    """Compare the manifest with each kernel's SPIR-V. The variants' indices must have been checked."""
    declared: dict[bytes, Declarations] = {}
    for variant in variants:
        for kernel, given in _arguments_given(variant):
            spirv = bytes(modules.get(kernel.module, b""))
            if spirv not in declared:
                declared[spirv] = _read(spirv, kernel.module)
            module = declared[spirv]
            problems = list(_check_description(kernel, modules))
            # A module with no entry point declares nothing to compare with, and no driver builds it.
            if module.entry is not None:
                problems += _check_module(module, kernel, variant)
                problems += (problem for counts in given for problem in _check_arguments(module, *counts))
            if problems:
                raise ManifestError(f"{kernel.module} {problems[0]}")


def _arguments_given(variant: Variant) -> Iterator[tuple[Kernel, list[tuple[int, int]]]]:
    """Each kernel, with the numbers of buffers and of scalars that its launches pass."""
    programs = [variant.init, *variant.programs.values()]
    programs += [program for probe in variant.probes for program in (probe.init, probe.program)]
    given: dict[str, set[tuple[int, int]]] = {kernel.module: set() for kernel in variant.kernels}
    for launch in (launch for program in programs for launch in program.launches):
        counts = (len(launch.buffers), len(launch.scalars))
        given[variant.kernels[launch.kernel].module].add(counts)
    yield from ((kernel, sorted(given[kernel.module])) for kernel in variant.kernels)
    for trial in variant.trials:
        if trial.instead_of not in given:
            raise ManifestError(f"a trial stands in for {trial.instead_of}, which is not of its variant")
        yield trial.kernel, sorted(given[trial.instead_of])


def _read(spirv: bytes, name: str) -> Declarations:
    if not has_header(spirv):
        raise ManifestError(f"{name} is not a SPIR-V module")
    try:
        return Declarations.read(spirv)
    except (LookupError, ValueError) as error:
        raise ManifestError(f"{name} is a malformed SPIR-V module") from error


def _check_description(kernel: Kernel, modules: Mapping[str, bytes]) -> Iterator[str]:
    if kernel.group_size <= 0 or kernel.local_memory < 0:
        yield "has a bad work-group"
    if kernel.subgroup_size is not None and not 0 < kernel.subgroup_size <= kernel.group_size:
        yield f"cannot have sub-groups of {kernel.subgroup_size}"
    if not kernel.entry.isascii() or (kernel.native and not kernel.native.entry.isascii()):
        yield "has a bad name"
    if kernel.native and modules.get(kernel.native.member, b"")[:4] != _ELF_MAGIC:
        yield f"has native code, but {kernel.native.member} is not a binary"


def _check_module(module: Declarations, kernel: Kernel, variant: Variant) -> Iterator[str]:
    if (module.entry, module.flavour) != (kernel.entry, variant.flavour):
        yield f"has no entry point {kernel.entry!r} in the {variant.flavour} flavour"
    if module.group_size not in (None, kernel.group_size):
        yield f"has work-groups of {module.group_size}, and the manifest says {kernel.group_size}"
    # A shader gets its sub-group size from the pipeline.
    if module.flavour == "kernel" and module.subgroup_size != kernel.subgroup_size:
        yield f"has sub-groups of {module.subgroup_size}, and the manifest says {kernel.subgroup_size}"
    if module.local_memory > kernel.local_memory:
        yield f"takes more than the {kernel.local_memory} bytes of local memory that the manifest says"
    # A driver for a GPU without float64 may end the process on it.
    if FLOAT64 in module.capabilities and "float64" not in variant.features:
        yield "uses float64, which its variant does not state"
    if set(module.imports) - CPU_IMPORTS and variant.matrix is None:
        yield "uses a matrix unit, which its variant does not state"


def _check_arguments(module: Declarations, buffers: int, scalars: int) -> Iterator[str]:
    given = (_ADDRESS_BYTES,) * buffers + (_SCALAR_BYTES,) * scalars
    if module.flavour == "shader" and sum(given) > PUSH_CONSTANT_BYTES:
        given = (_ADDRESS_BYTES,)
    if module.arguments != given:
        yield f"does not take the {buffers} buffers and {scalars} scalars that a launch passes"


def _require_room(tensor: TensorSpec | Weight, variant: Variant, index: int) -> None:
    room, extents = variant.buffers[index].nbytes, [n for n in tensor.shape if isinstance(n, int)]
    if isinstance(room, int) and len(extents) == len(tensor.shape):
        nbytes = count_bytes(tensor.dtype, extents)
        _require(nbytes <= room, f"{nbytes} bytes do not fit buffer {index}")


def _require_groups(groups: Iterable[Size]) -> None:
    for count in groups:
        _require(not isinstance(count, int) or 0 <= count < INT32.stop, f"a launch has {count} groups")


def _require_shape(name: str, shape: Collection[Size]) -> None:
    _require(len(shape) <= _MOST_AXES, f"{name!r} has {len(shape)} axes")
    extents = [extent for extent in shape if isinstance(extent, int)]
    _require(min(extents, default=0) >= 0, f"{name!r} has a negative extent")
    _require(math.prod(filter(None, extents)) < 2**59, f"{name!r} has too many elements")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ManifestError(problem)


def _require_distinct(names: Collection[object], what: str) -> None:
    _require(len(set(names)) == len(names), f"two {what} are for the same thing")


def _require_dtypes(name: str, *dtypes: str) -> None:
    for dtype in dtypes:
        _require(dtype in DTYPES, f"{name!r} has the unknown dtype {dtype!r}")


def _require_indices(indices: Iterable[int], items: Sized, what: str) -> None:
    for index in indices:
        _require(0 <= index < len(items), f"there is no {what} {index}")


def _require_bound(sizes: Iterable[Size], symbols: Collection[str], what: str) -> None:
    for size in sizes:
        for name in () if isinstance(size, int) else symbols_in(size):
            _require(name in symbols, f"{what} depends on {name!r}, which is not set for it")
