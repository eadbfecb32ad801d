"""The weights as the artifact keeps them: in the types that the compiled programs take."""

from dataclasses import replace

from torch_mlir import ir

from xpuc.compiler.frontend import ImportedModel
from xpuc.format.dtypes import Array
from xpuc.format.manifest import Quantization, Weight
from xpuc.format.quantization import quantize, stored_shapes
from xpuc.format.weights import as_stored
from xpuc.ir.functions import programs
from xpuc.ir.ops import element_of

_HALF_TYPES = {"f16": "float16", "bf16": "bfloat16"}


def mark_constants(imported: ImportedModel) -> None:
    """What `state_dict()` lacks was not learned: a filter bank or a Fourier basis is not to be quantized."""
    constants = {weight.name for weight in imported.weights if not weight.persistent}
    with imported.module.context:
        for program in programs(imported.module):
            for notes in program.argument_notes:
                if notes.get("xpuc.weight") in constants:
                    notes["xpuc.exact"] = 1
            program.commit()


def stored_weights(imported: ImportedModel, module: ir.Module) -> tuple[tuple[Weight, ...], dict[str, Array]]:
    taken = {
        notes["xpuc.weight"]: (element_of(argument), notes.get("xpuc.quantization"))
        for program in programs(module)
        for argument, notes in zip(program.arguments, program.argument_notes, strict=True)
        if "xpuc.weight" in notes
    }
    weights, values = [], {}
    for weight in imported.weights:
        name, value = weight.name, imported.values[weight.name]
        element, quantization = taken.get(name, ("", None))
        if quantization:
            form = Quantization(**quantization)
            codes_shape, scales_shape = stored_shapes(form)
            weights.append(replace(weight, dtype="int8", shape=codes_shape, quantization=form))
            weights.append(Weight(form.scales, "bfloat16", scales_shape, "bfloat16"))
            values[name], values[form.scales] = quantize(value, form, name)
        else:
            weights.append(replace(weight, dtype=_HALF_TYPES.get(element, weight.dtype)))
            values[name] = as_stored(value, weights[-1])
    return tuple(weights), values
