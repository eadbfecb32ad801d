"""Whether a variant's buffers fit a device, one by one and all together."""

from xpuc.runtime.binding import smallest_symbols
from xpuc.runtime.drivers.protocol import DeviceInfo
from xpuc.runtime.manifest import Manifest, Variant
from xpuc.runtime.sizes import evaluate_or_zero
from xpuc.runtime.wording import format_bytes, list_some


def find_shortage(variant: Variant, manifest: Manifest, info: DeviceInfo) -> str | None:
    """What the device lacks even for the smallest inputs."""
    symbols = smallest_symbols(manifest.signatures)
    sizes = [evaluate_or_zero(buffer.nbytes, symbols) for buffer in variant.buffers]
    if (largest := max(sizes, default=0)) > info.max_allocation:
        name = describe_buffer(variant, manifest, sizes.index(largest))
        return (
            f"needs an allocation of {_exactly(largest)} for {name}, "
            f"and the device allows {_exactly(info.max_allocation)}"
        )
    # What only init names is freed as init goes.
    lasting = {index for program in variant.programs.values() for index in program.named_buffers()}
    if (needed := sum(sizes[index] for index in lasting)) > info.memory:
        return f"needs {_exactly(needed)} of memory, and the device has {_exactly(info.memory)}"
    return None


def describe_buffer(variant: Variant, manifest: Manifest, index: int) -> str:
    """What a buffer holds, in the model's names. An arena holds several tensors in turn."""
    buffer = variant.buffers[index]
    if buffer.kind == "weight":
        return f"the weight {buffer.name!r}"
    if buffer.kind == "derived" and (sources := _weights_behind(variant, index)):
        return f"the repacked weight {list_some(map(repr, sources))}"
    for entry, program in variant.programs.items():
        signature = manifest.signatures[entry]
        if index in program.inputs:
            return f"the input {signature.inputs[program.inputs.index(index)].name!r}"
        if index in program.outputs:
            return f"the result {signature.outputs[program.outputs.index(index)].name!r}"
    launches = [
        launch for program in (variant.init, *variant.programs.values()) for launch in program.launches
    ]
    operators = dict.fromkeys(name for each in launches if index in each.buffers for name in each.operators)
    return "an intermediate tensor" + (f" of {list_some(operators)}" if operators else "")


def _weights_behind(variant: Variant, index: int) -> list[str]:
    first = next((launch.buffers for launch in variant.init.launches if index in launch.buffers), ())
    return [variant.buffers[other].name for other in first if variant.buffers[other].kind == "weight"]


def _exactly(nbytes: int) -> str:
    """With the count, since a need and a limit may round alike."""
    return format_bytes(nbytes) + (f" ({nbytes:,} bytes)" if nbytes >= 2**10 else "")
