"""Whether a variant fits a device's memory, and what would if it does not. Nothing is allocated here."""

import math
import operator
from collections.abc import Sequence
from itertools import accumulate

from xpuc.format.dtypes import count_bytes
from xpuc.format.manifest import DECODE, PREFILL, Manifest, Variant, Weight
from xpuc.format.pipelines import COPY_CACHE, DECODE_BATCH
from xpuc.format.quantization import GROUPS
from xpuc.format.sizes import evaluate_or_zero
from xpuc.format.symbols import smallest_symbols
from xpuc.runtime.devices import Candidate
from xpuc.runtime.drivers.protocol import DeviceInfo
from xpuc.runtime.execution.initialization import CHUNK_BYTES, lasting_buffers, smallest_sizes, split_init
from xpuc.runtime.execution.memory import describe_buffer, weights_behind
from xpuc.runtime.execution.state import backed_up
from xpuc.support.errors import XpucError
from xpuc.support.wording import format_bytes

USABLE = 0.95
"""The share of free memory to count on. Kernels, recordings and rounding take the rest."""

PREFILL_CHUNK = 256
"""The most tokens that a step prefills. It bounds the memory, and how long other texts wait."""

_SHORTEST_CONTEXT = 64

_BITS = {"": 64, "--precision fp16": 16, "--quantize int8": 8, "--quantize int4": 4}
"""The most bits that an option leaves a weight. The first is for the model as it is."""


def find_shortage(
    variant: Variant, manifest: Manifest, info: DeviceInfo, free: int | None = None
) -> str | None:
    """The memory that the device lacks to load the model or to run it: of its own, or of what is `free`."""
    sizes = smallest_sizes(variant, manifest)
    if (largest := max(sizes, default=0)) > info.max_allocation:
        name = describe_buffer(variant, manifest, sizes.index(largest))
        return (
            f"needs an allocation of {_exactly(largest)} for {name}, "
            f"and the device allows {_exactly(info.max_allocation)}"
        )
    running = sum(sizes[index] for index in lasting_buffers(variant)) + working_bytes(variant, manifest)
    needed, room = max(running, _loading_bytes(variant, sizes)), info.memory if free is None else free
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


def working_bytes(variant: Variant, manifest: Manifest, context: int | None = None) -> int:
    """Of the temporaries and backups: for a language model's chunk of a prompt, or another's smallest inputs.

    The chunk ends a text that fills the `context`, which by default is the model's own.
    """
    symbols = smallest_symbols(manifest.signatures)
    if DECODE in manifest.signatures:
        longest = context or _bound(manifest, PREFILL) or PREFILL_CHUNK
        # A batch that runs out of memory is taken apart, so one text is all that must fit.
        limits = {
            name: limit
            for entry, limit in ((PREFILL, min(longest, PREFILL_CHUNK)), (DECODE_BATCH, 1))
            if entry in manifest.signatures
            for name in manifest.signatures[entry].inputs[0].shape
        }
        for each in (each for signature in manifest.signatures.values() for each in signature.symbols):
            symbols[each.name] = max(min(each.upper or 0, limits.get(each.name, longest)), each.lower)
    named = (index for program in variant.programs.values() for index in program.at(symbols).named_buffers())
    arenas = {index for index in named if variant.buffers[index].kind == "arena"}
    held = arenas.union(*map(backed_up, variant.programs.values()))
    return sum(evaluate_or_zero(variant.buffers[index].nbytes, symbols) for index in held)


def _loading_bytes(variant: Variant, sizes: Sequence[int]) -> int:
    """The most that `initialize` holds while it packs weights."""
    chunks = split_init(variant.init.launches, sizes)
    uses = [{index for launch in chunk for index in launch.buffers} for chunk in chunks]
    lasting = lasting_buffers(variant)
    last_use = {index: used for used in uses for index in used}
    held: set[int] = set()
    peak = 0
    for used in uses:
        held |= used
        peak = max(peak, sum(sizes[index] for index in held))
        held -= {index for index in used - lasting if last_use[index] is used}
    return peak


def _bound(manifest: Manifest, entry: str) -> int:
    """The greatest size that the entry point takes, or 0."""
    signature = manifest.signatures.get(entry)
    return max((each.upper or 0 for each in signature.symbols), default=0) if signature else 0


def way_to_split(variant: Variant, manifest: Manifest, info: DeviceInfo) -> str | None:
    """A hint, if a buffer is beyond the device's limit."""
    if max(smallest_sizes(variant, manifest), default=0) > info.max_allocation:
        return f"compile it with --max-allocation {info.max_allocation}, which splits larger tensors"
    return None


def ways_to_fit(variant: Variant, manifest: Manifest, room: int) -> str:
    """A hint: the options of `xpuc compile` with which the model would fit in `room` bytes."""
    if DECODE in manifest.signatures:
        otherwise = "split its layers over more devices, as with --device xpu:0,xpu:1"
    else:
        otherwise = "compile it for smaller inputs, or choose a device with more memory"
    return ways_to_fit_all([(variant, manifest, room)], otherwise)


def ways_to_fit_all(stages: Sequence[tuple[Variant, Manifest, int]], otherwise: str) -> str:
    """The same for the stages of a model, each of which must fit a room of its own."""
    estimates = [_Estimate(variant, manifest) for variant, manifest, _ in stages]
    rooms = [room * USABLE for _, _, room in stages]
    context, places = estimates[0].context, estimates[0].places
    shorter = [2**n for n in reversed(range(places.bit_length())) if _SHORTEST_CONTEXT <= 2**n < places]

    ways, least = [], math.inf
    for option in _BITS:
        if (stored := sum(sum(each.stored[option]) for each in estimates)) >= least:
            continue
        least = stored
        for tokens in ([None] if option else []) + shorter:
            needs = [each.nbytes(option, tokens) for each in estimates]
            if all(map(operator.le, needs, rooms)):
                lengths = f"--context-length {min(tokens, context)} --cache-length {tokens}" if tokens else ""
                ways.append(f"{option} {lengths}".strip() + f" (about {format_bytes(sum(needs))})")
                # Coarser weights are named only if they gain something.
                if tokens:
                    shorter = shorter[: shorter.index(tokens)]
                else:
                    least = 0
                break
    return f"compile it with {', or '.join(ways)}; or {otherwise}" if ways else otherwise


class _Estimate:
    """What a model would take on the device with other options."""

    def __init__(self, variant: Variant, manifest: Manifest) -> None:
        self._variant, self._manifest = variant, manifest
        states = {weight.name for weight in manifest.weights if weight.mutable}
        sizes, lasting = smallest_sizes(variant, manifest), lasting_buffers(variant)
        self._state = sum(sizes[index] for index in lasting if variant.buffers[index].name in states)
        self._held = sum(sizes[index] for index in lasting) - self._state
        self._loading = _loading_bytes(variant, sizes)
        self.stored = _stored_bytes(variant, manifest)
        self.context = _bound(manifest, PREFILL)
        self.places = max(self.context, _bound(manifest, COPY_CACHE))
        """The tokens that its state has room for, if that is a causal model's KV cache."""

    def nbytes(self, option: str, tokens: int | None) -> int:
        """With a KV cache of `tokens`, or with the state as it is."""
        sizes = sorted(self.stored[option], reverse=True)
        weights = math.ceil(self._held * sum(sizes) / (sum(self.stored[""]) or 1))
        state = self._state * tokens // self.places if tokens else self._state
        working = working_bytes(self._variant, self._manifest, tokens and min(tokens, self.context))
        loading = self._loading
        if option and loading:
            # The largest are packed first, and small ones many at a time.
            held = zip(accumulate(sizes), sizes, strict=True)
            loading = min(loading, max(so_far + min(so_far, max(n, CHUNK_BYTES // 2)) for so_far, n in held))
        return max(weights + state + working, loading)


def _stored_bytes(variant: Variant, manifest: Manifest) -> dict[str, list[int]]:
    """Of each weight but the state, by the option of `_BITS`."""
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

    return {option: [nbytes(weight, bits) for weight in weights] for option, bits in _BITS.items()}


def _exactly(nbytes: int) -> str:
    """With the count, since a need and a limit may round alike."""
    return format_bytes(nbytes) + (f" ({nbytes:,} bytes)" if nbytes >= 2**10 else "")
