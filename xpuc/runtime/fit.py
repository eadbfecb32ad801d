"""Whether a variant fits a device's memory, and what would if it does not. Nothing is allocated here."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from xpuc.format.dtypes import count_bytes
from xpuc.format.manifest import DECODE, PREFILL, Manifest, Variant, Weight
from xpuc.format.pipelines import COPY_CACHE
from xpuc.format.quantization import GROUPS
from xpuc.format.sizes import evaluate_or_zero
from xpuc.format.symbols import smallest_symbols
from xpuc.runtime.devices import Candidate
from xpuc.runtime.drivers.protocol import DeviceInfo
from xpuc.runtime.execution.memory import describe_buffer, weights_behind
from xpuc.support.errors import XpucError
from xpuc.support.wording import format_bytes

USABLE = 0.95
"""The share of free memory to count on. Kernels, recordings and rounding take the rest."""

PREFILL_CHUNK = 256
"""The most tokens that a step prefills. It bounds the memory, and how long other texts wait."""

_SHORTEST_CONTEXT = 64


def find_shortage(
    variant: Variant, manifest: Manifest, info: DeviceInfo, free: int | None = None
) -> str | None:
    """The memory that the device lacks even for the smallest inputs: of all its own, or of what is `free`."""
    symbols = smallest_symbols(manifest.signatures)
    sizes = [evaluate_or_zero(buffer.nbytes, symbols) for buffer in variant.buffers]
    if (largest := max(sizes, default=0)) > info.max_allocation:
        name = describe_buffer(variant, manifest, sizes.index(largest))
        return (
            f"needs an allocation of {_exactly(largest)} for {name}, "
            f"and the device allows {_exactly(info.max_allocation)}"
        )
    needed, room = (
        sum(sizes[index] for index in variant.entry_buffers()),
        info.memory if free is None else free,
    )
    if needed > room:
        has = _exactly(room) + " free" * (room < info.memory)
        return f"needs {_exactly(needed)} of memory, and the device has {has}"
    return None


def lack_of_room(variant: Variant, manifest: Manifest, device: Candidate) -> str | None:
    """Only a card's memory is counted as taken. The system makes room in its own."""
    free = device.free_memory() if device.info.kind == "discrete" else None
    return find_shortage(variant, manifest, device.info, free)


def check_free_memory(variant: Variant, manifest: Manifest, device: Candidate) -> None:
    if shortage := lack_of_room(variant, manifest, device):
        raise XpucError(
            f"the model does not fit {device}: it {shortage}",
            f"free some, or {ways_to_fit(variant, manifest, device.free_memory())}",
        )


def working_bytes(variant: Variant, manifest: Manifest) -> int:
    """Of the temporaries: for a language model's chunk of a prompt, or another's smallest inputs."""
    symbols = smallest_symbols(manifest.signatures)
    if DECODE in manifest.signatures:
        bounded = (each for signature in manifest.signatures.values() for each in signature.symbols)
        symbols |= {each.name: max(min(each.upper or 0, PREFILL_CHUNK), each.lower) for each in bounded}
    buffers = (variant.buffers[index] for index in variant.entry_buffers())
    return sum(evaluate_or_zero(each.nbytes, symbols) for each in buffers if each.kind == "arena")


def way_to_split(variant: Variant, manifest: Manifest, info: DeviceInfo) -> str | None:
    """A hint, if a buffer is beyond the device's limit. The compiler splits all but inputs and results."""
    symbols = smallest_symbols(manifest.signatures)
    sizes = (evaluate_or_zero(buffer.nbytes, symbols) for buffer in variant.buffers)
    beyond = {index for index, nbytes in enumerate(sizes) if nbytes > info.max_allocation}
    whole = (index for each in variant.programs.values() for index in (*each.inputs, *each.outputs))
    if beyond and beyond.isdisjoint(whole):
        return f"compile it with --max-allocation {info.max_allocation}, which splits larger tensors"
    return None


def ways_to_fit(variant: Variant, manifest: Manifest, room: int) -> str:
    """A hint: the options of `xpuc compile` with which the model would fit in `room` bytes."""
    ways = list(_Estimate.of(variant, manifest).ways(int(room * USABLE)))
    if DECODE in manifest.signatures:
        otherwise = "split its layers over more devices, as with --device xpu:0,xpu:1"
    else:
        otherwise = "compile it for smaller inputs, or choose a device with more memory"
    return f"compile it with {', or '.join(ways)}; or {otherwise}" if ways else otherwise


@dataclass(frozen=True)
class _Estimate:
    """What a model takes on the device, in bytes."""

    working: int
    state: int
    weights: dict[str, int]
    """By the option that would make them so. The first is "", for the model as it is."""
    places: int
    """The tokens that its state has room for, if that is a causal model's KV cache."""

    @staticmethod
    def of(variant: Variant, manifest: Manifest) -> "_Estimate":
        states = {weight.name for weight in manifest.weights if weight.mutable}
        buffers = (variant.buffers[index] for index in variant.entry_buffers())
        lasting = [(each.name, evaluate_or_zero(each.nbytes, {})) for each in buffers if each.kind != "arena"]
        state = sum(nbytes for name, nbytes in lasting if name in states)
        held = sum(nbytes for _, nbytes in lasting) - state
        stored = _stored_bytes(variant, manifest)
        weights = {option: math.ceil(held * each / (stored[""] or 1)) for option, each in stored.items()}
        signatures = (manifest.signatures.get(entry) for entry in (PREFILL, COPY_CACHE))
        places = max((each.upper or 0 for one in signatures if one for each in one.symbols), default=0)
        return _Estimate(working_bytes(variant, manifest), state, weights, places)

    def ways(self, room: int) -> Iterator[str]:
        """The longest context that fits with each form of the weights, until the whole context does."""
        for option, weights in self.weights.items():
            left = room - weights - self.working
            if left >= self.state:
                if option:
                    yield f"{option} (about {format_bytes(weights + self.state + self.working)})"
                return
            if self.state and (tokens := left * self.places // self.state) >= _SHORTEST_CONTEXT:
                tokens = 2 ** (tokens.bit_length() - 1)
                total = weights + self.working + self.state * tokens // self.places
                lengths = f"--context-length {tokens} --cache-length {tokens}"
                yield f"{option} {lengths} (about {format_bytes(total)})".lstrip()


def _stored_bytes(variant: Variant, manifest: Manifest) -> dict[str, int]:
    """Of all weights but the state: as they are, and with each option that makes them smaller."""
    scales = {weight.quantization.scales for weight in manifest.weights if weight.quantization}
    weights = [each for each in manifest.weights if not each.mutable and each.name not in scales]
    launches = (launch for program in variant.programs.values() for launch in program.launches)
    looked_up = {index for each in launches if "aten.embedding" in each.operators for index in each.buffers}
    tables = {variant.buffers[index].name for index in looked_up}
    tables.update(*(weights_behind(variant, index) for index in looked_up))

    def nbytes(weight: Weight, bits: int) -> int:
        form = weight.quantization
        if not form and not (len(weight.shape) > 1 and weight.persistent and "float" in weight.dtype):
            return count_bytes(weight.dtype, weight.shape)
        own = form.bits if form else 8 * count_bytes(weight.dtype, ())
        bits = min(own, max(bits, 8) if weight.name in tables else bits)
        elements = math.prod(form.shape if form else weight.shape)
        return elements * bits // 8 + (2 * elements // GROUPS[bits] if bits in GROUPS else 0)

    found: dict[str, int] = {}
    for option, bits in ("", 64), ("--precision fp16", 16), ("--quantize int8", 8), ("--quantize int4", 4):
        if (total := sum(nbytes(weight, bits) for weight in weights)) < min(found.values(), default=math.inf):
            found[option] = total
    return found


def _exactly(nbytes: int) -> str:
    """With the count, since a need and a limit may round alike."""
    return format_bytes(nbytes) + (f" ({nbytes:,} bytes)" if nbytes >= 2**10 else "")
