"""The weights as the artifact keeps them: in the types that the compiled programs take."""

from dataclasses import replace

from torch_mlir import ir

from xpuc.compiler.frontend import ImportedModel
from xpuc.format.dtypes import Array
from xpuc.format.manifest import Weight
from xpuc.format.quantization import quantize, stored_shapes
from xpuc.format.weights import as_stored
from xpuc.ir.functions import programs
from xpuc.ir.ops import element_of

_HALF_TYPES = {"f16": "float16", "bf16": "bfloat16"}


def stored_weights(imported: ImportedModel, module: ir.Module) -> tuple[tuple[Weight, ...], dict[str, Array]]:
    taken = {
        each.weight: (element_of(argument), each.quantization)
        for program in programs(module)
        for argument, each in program.takes.items()
    }
    weights, values = [], {}
    for weight in imported.weights:
        name, value = weight.name, imported.values[weight.name]
        element, form = taken.get(name, ("", None))
        if form:
            codes_shape, scales_shape = stored_shapes(form)
            weights.append(replace(weight, dtype="int8", shape=codes_shape, quantization=form))
            weights.append(Weight(form.scales, "bfloat16", scales_shape, "bfloat16"))
            values[name], values[form.scales] = quantize(value, form, name)
        else:
            weights.append(replace(weight, dtype=_HALF_TYPES.get(element, weight.dtype)))
            values[name] = as_stored(value, weights[-1])
    return tuple(weights), values
