"""A model as the tables of `runtime/model.h`. What does not depend on the device is decided here."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import BinaryIO

import numpy as np

from xpuc.format.artifact import Artifact, gather_weights
from xpuc.format.dtypes import DTYPES, Array, count_bytes
from xpuc.format.manifest import MAIN, READER_FEATURES, Buffer, Kernel, Probe, Variant, Weight
from xpuc.format.sizes import evaluate_or_zero
from xpuc.format.spirv import Op, instructions
from xpuc.format.symbols import smallest_symbols
from xpuc.format.weights import RANDOM_STATE, as_stored
from xpuc.runtime.drivers.opencl import player
from xpuc.runtime.drivers.opencl.driver import WORKAROUNDS, find_library
from xpuc.runtime.execution.initialization import split_init
from xpuc.runtime.placement import probe_operands, with_programs
from xpuc.runtime.selection import native_problem
from xpuc.targets.intel_gpus import FAMILIES, GpuFamily, family_of_chip
from xpuc.targets.profiles import TARGETS
from xpuc.tools.export import syntax
from xpuc.tools.export.data import DataFile
from xpuc.tools.export.programs import EntryPoint, ProgramWriter

RUNTIME_FILES = {"2026.2": "libintelocl.so.2026.22.11.0"}
"""For each release in `WORKAROUNDS`, a file that tells it where its libraries have left their wheel."""

_MOST_INDICES = 0xFFFF
_NO_SPAN = "{0, 0}"


class ModelTables:
    def __init__(self, artifact: Artifact, variants: Sequence[Variant]) -> None:
        self._artifact, self._manifest = artifact, artifact.manifest
        self._source, self._data = syntax.Source(), DataFile()
        self._constants: dict[int, int] = {}
        self._module = cache(self._describe_module)
        self._source.parts.append(
            "/* The model's programs and tables, as `xpuc export` wrote them. */\n"
            '#include "runtime/program.h"'
        )
        self._entries = {
            name: EntryPoint(self._source, name, signature, [each.programs[name] for each in variants])
            for name, signature in self._manifest.signatures.items()
        }
        arrays = gather_weights(artifact)
        weights = {weight.name: weight for weight in self._manifest.weights}
        self._variants = [
            self._variant(self._usable(each), self._entries, weights, arrays.held_by) for each in variants
        ]

    def write(self, file: BinaryIO, data_name: str) -> str:
        """Write the data file, and give the C."""
        source, library = self._source, find_library()
        spirv, entry = player.read_module(), self._data.text(player.ENTRY.decode())
        playing = syntax.record(id=_id_of(spirv), spirv=self._data.span(spirv), entry=entry, group_size=1)
        products = [
            syntax.row(f"{device_id:#x}", place, device_id not in family.other_chips)
            for place, family in enumerate(FAMILIES)
            for ids in family.products.values()
            for device_id in ids
        ]
        workarounds = [
            syntax.row(syntax.string(pattern), syntax.string(option))
            for release, options in WORKAROUNDS.items()
            for pattern in (
                RUNTIME_FILES[release],
                f"python*/*-packages/intel_opencl_rt-{release}.*dist-info",
                f"../../Lib/site-packages/intel_opencl_rt-{release}.*dist-info",
            )
            for option in options
        ]
        model = syntax.record(
            data_name=syntax.string(data_name),
            **self._data.write(file, source),
            constants=source.table("Size", "constants", map(syntax.integer, self._constants)),
            entries=source.table("Entry", "entries", (each.row for each in self._entries.values())),
            entry_count=len(self._entries),
            main_entry=list(self._entries).index(self._manifest.main),
            variants=source.table("const Variant *", "variants", self._variants),
            variant_count=len(self._variants),
            player=playing,
            families=source.table("GpuFamily", "families", map(_family_row, FAMILIES)),
            products=source.table("GpuProduct", "products", products),
            product_count=len(products),
            workarounds=source.table("Workaround", "workarounds", workarounds),
            workaround_count=len(workarounds),
            cpu_runtime_folder=syntax.string(str(library.parent)) if library else "NULL",
        )
        source.parts.append(f"const Model MODEL = {model};")
        return str(source)

    @property
    def _ocloc(self) -> str:
        return self._manifest.tools.get("ocloc", "")

    def _usable(self, variant: Variant) -> Variant:
        """Without native binaries that no device may run."""
        if any(native_problem(variant, k.native.chip, self._ocloc) for k in variant.kernels if k.native):
            return replace(variant, kernels=tuple(replace(each, native=None) for each in variant.kernels))
        return variant

    def _variant(
        self,
        whole: Variant,
        entries: Mapping[str, EntryPoint],
        weights: Mapping[str, Weight],
        read: Callable[[Buffer], Array],
    ) -> str:
        """The address of its `Variant`. `read` gives what a weight's buffer holds."""
        source, variant = self._source, with_programs(whole, whole.init, whole.programs)
        probes = [self._probe(whole, probe) for probe in whole.probes]
        symbols = smallest_symbols({name: each.signature for name, each in entries.items()})
        sizes = [max(evaluate_or_zero(buffer.nbytes, symbols), 0) for buffer in variant.buffers]
        stored = {
            i: each.held(weights[each.name])
            for i, each in enumerate(variant.buffers)
            if each.kind == "weight"
        }
        state_bytes = {index: count_bytes(each.dtype, each.shape) for index, each in stored.items()}

        parts = list(split_init(variant.init.launches, sizes))
        writer = ProgramWriter(source, self._data, self._constants, variant.buffers, state_bytes)
        programs = [writer.init(variant.init, parts)]
        programs += [writer.entry(entry, variant.programs[name]) for name, entry in entries.items()]

        kinds = [buffer.kind for buffer in variant.buffers]
        fault = kinds.index("fault") if "fault" in kinds else None
        uses = [
            (index, number) for number, part in enumerate(parts) for each in part for index in each.buffers
        ]
        lasting = {index for index in variant.entry_buffers() if kinds[index] != "arena"} | {fault}
        firsts = dict.fromkeys(lasting, len(parts)) | dict(reversed(uses)) | {fault: 0}
        lasts = {index: number for index, number in uses if index not in lasting}
        buffers = []
        for index, kind in enumerate(kinds):
            content = (
                self._content(variant.buffers[index], stored[index], read)
                if index in stored and index in firsts
                else None
            )
            lifetime = firsts.get(index, syntax.NONE), lasts.get(index, syntax.NONE)
            plain = "DERIVED" if kind == "weight" else kind.upper(), syntax.NONE
            buffers.append(syntax.row(sizes[index], *(content or plain), *lifetime))
        buffers += [syntax.row(0, "ARENA", *[syntax.NONE] * 3)] * len(writer.backups)
        if max(len(buffers), len(variant.kernels), len(weights)) >= _MOST_INDICES:
            raise syntax.past_limit("buffers or kernels", _MOST_INDICES - 1)

        kernels = [self._kernel(each, self._artifact.modules[each.module]) for each in variant.kernels]
        record = syntax.record(
            **self._needs(whole, sizes),
            kernels=source.table("Kernel", "kernels", kernels),
            kernel_count=len(kernels),
            buffers=source.table("Buffer", "buffers", buffers),
            buffer_count=len(buffers),
            probes=source.table("Probe", "probes", probes),
            probe_count=len(probes),
            fault=syntax.NONE if fault is None else fault,
            programs=source.table("Program", "programs", programs),
        )
        name = source.unique("variant")
        source.parts.append(f"static const Variant {name} = {record};")
        return f"&{name}"

    def _needs(self, variant: Variant, sizes: Sequence[int]) -> dict[str, object]:
        """What `runtime/selection.c` holds against a device."""
        families = [family_of_chip(kernel.native.chip) for kernel in variant.kernels if kernel.native]
        names, target = [family.name for family in FAMILIES], TARGETS.get(variant.target)
        floats = [each.upper() for each in variant.features if each in ("float16", "float64")]
        return {
            "target": syntax.string(variant.target),
            "is_for_cpu": variant.family == "cpu",
            "features": " | ".join(floats) or 0,
            "subgroup_size": variant.subgroup_size or 0,
            "matrix_width": variant.matrix[1] if variant.matrix else 0,
            "group_size": max((kernel.group_size for kernel in variant.kernels), default=0),
            "local_memory": max((kernel.local_memory for kernel in variant.kernels), default=0),
            "largest_buffer": max(sizes, default=0),
            "memory": sum(sizes[index] for index in variant.entry_buffers()),
            "family": names.index(variant.target) if variant.target in names else syntax.NONE,
            "feature_count": len(set(variant.features) - READER_FEATURES),
            "vendor_id": (target and target.vendor_id) or 0,
            "has_recent_natives": any(
                each and not each.xmx_problem("ocloc", self._ocloc) for each in families
            ),
        }

    def _content(self, buffer: Buffer, weight: Weight, read: Callable[[Buffer], Array]) -> tuple[str, object]:
        """The kind of a weight's buffer, and what fills it."""
        if weight.name == RANDOM_STATE.name:
            return "RANDOM_STATE", syntax.NONE
        if weight.name in self._manifest.zeros:
            return "STATE", syntax.NONE
        place = self._data.weight((read, weight, buffer.part), lambda: as_stored(read(buffer), weight))
        return "STATE" if weight.mutable else "CONSTANT", place

    def _kernel(self, kernel: Kernel, spirv: bytes) -> str:
        native = kernel.native
        family = family_of_chip(native.chip) if native else None
        prebuilt: tuple[object, ...] = _NO_SPAN, 0, syntax.NONE
        if native and family:
            binary = self._data.span(self._artifact.modules[native.member])
            prebuilt = binary, self._data.text(native.entry), FAMILIES.index(family)
        *module, has_barrier = self._module(bytes(spirv))
        entry, sizes = self._data.text(kernel.entry), (kernel.group_size, kernel.subgroup_size or 0)
        return syntax.row(*module, prebuilt[0], entry, *prebuilt[1:], *sizes, has_barrier)

    def _describe_module(self, spirv: bytes) -> tuple[str, str, str, bool]:
        """Its id, its spans as a kernel and as a function, and whether it has a barrier."""
        function = self._data.span(player.as_function(spirv)) if player.is_playable(spirv) else _NO_SPAN
        has_barrier = any(each.opcode == Op.ControlBarrier for each in instructions(spirv))
        return _id_of(spirv), self._data.span(spirv), function, has_barrier

    def _probe(self, variant: Variant, probe: Probe) -> str:
        left, right = probe_operands(probe)
        entry = EntryPoint(self._source, "probe", probe.signature, [probe.program])
        alone = replace(
            variant, buffers=probe.buffers, init=probe.init, programs={MAIN: probe.program}, probes=()
        )
        weight = probe.weight
        address = self._variant(alone, {MAIN: entry}, {weight.name: weight}, lambda _: right)
        arrays = left.astype(DTYPES[probe.dtype]), (left @ right).astype(np.float32), left.astype(np.float32)
        tables = address, self._source.table("Entry", "entries", [entry.row])
        spans = (self._data.span(each.tobytes()) for each in arrays)
        return syntax.row(syntax.string(probe.dtype), *tables, probe.rows, probe.depth, *spans)


def _id_of(spirv: bytes) -> str:
    return f"0x{hashlib.sha256(spirv + player.CONVENTION.encode()).hexdigest()[:16]}u"


def _family_row(family: GpuFamily) -> str:
    since = family.xmx_since
    numberings = (since.week, since.level_zero, since.windows) if since else [(0,)] * 3
    rows = (syntax.row(*each) for each in numberings)
    return syntax.row(syntax.string(family.name), family.matrix is not None, family.has_dpasw, *rows)
