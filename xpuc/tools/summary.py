"""The summary of an artifact that `xpuc compile` and `xpuc inspect` print, as data and as text."""

import re
from collections import Counter
from pathlib import PurePosixPath
from typing import Any, TypeAlias

from xpuc.format.artifact import Artifact
from xpuc.format.dtypes import count_bytes
from xpuc.format.manifest import Manifest, TensorSpec, Variant
from xpuc.format.schema import encode
from xpuc.format.sizes import evaluate_or_zero, format_size, symbols_in
from xpuc.format.weights import parts_by_weight
from xpuc.support.wording import count, format_bytes, format_table, printable
from xpuc.targets.intel_gpus import FAMILIES
from xpuc.tools.listing import list_instructions

_Site: TypeAlias = tuple[str, tuple[str, ...]]
_TILED = re.compile(r"GEMM|attention(?!, 1 row)")
"""The schedules that have work for a matrix unit. Those for decoding wait for memory."""


def summarize(artifact: Artifact) -> dict[str, Any]:
    """What `inspect --json` prints."""
    manifest = artifact.manifest
    signature = manifest.signatures[manifest.main]
    quantized = {w.name: f"int{w.quantization.bits}" for w in manifest.weights if w.quantization}
    parts = parts_by_weight(manifest.weights)
    further = len(quantized) + sum(len(each) - 1 for each in parts.values())
    quantized |= {name: "codes" for name, each in parts.items() if any(n.endswith(".codes") for n in each)}
    state = [weight for weight in manifest.weights if weight.mutable and not weight.persistent]
    return {
        "format_version": manifest.format_version,
        "tools": manifest.tools,
        "options": manifest.options,
        "signature": str(signature),
        "entries": {name: str(each) for name, each in manifest.signatures.items()},
        "inputs": [_summarize_tensor(spec) for spec in signature.inputs],
        "outputs": [_summarize_tensor(spec) for spec in signature.outputs],
        "symbols": encode(signature.symbols),
        "data_symbols": encode(signature.data_symbols),
        "weights": {
            "count": len(manifest.weights) - further,
            "bytes": sum(count_bytes(weight.dtype, weight.shape) for weight in manifest.weights),
            "state_count": len(state),
            "state_bytes": sum(count_bytes(weight.dtype, weight.shape) for weight in state),
            "adapter": manifest.adapter or None,
            "mutable": [weight.name for weight in manifest.weights if weight.mutable],
            "quantized": quantized,
            "file": artifact.weights_file and str(artifact.weights_file),
        },
        "variants": [_summarize_variant(variant, manifest) for variant in manifest.variants],
        "skipped": dict(artifact.skipped),
    }


def describe_origin(summary: dict[str, Any]) -> dict[str, str]:
    tools = ", ".join(f"{name} {version}" for name, version in summary["tools"].items())
    options = ", ".join(f"{name}={value}" for name, value in summary["options"].items() if value is not None)
    return {"made by": tools, "options": options or "none"}


def describe_weights(summary: dict[str, Any]) -> str:
    weights = summary["weights"]
    tensors, nbytes = weights["count"] - weights["state_count"], weights["bytes"] - weights["state_bytes"]
    mutable = len(weights["mutable"]) - weights["state_count"]
    line = f"{count(tensors, 'tensor')}, {format_bytes(nbytes)}"
    line += f", {mutable} mutable" if mutable else ""
    line += "".join(f", {n} as {kind}" for kind, n in sorted(Counter(weights["quantized"].values()).items()))
    line += ", none quantized" if summary["options"].get("quantize") and not weights["quantized"] else ""
    line += f", with the adapter {weights['adapter']}" if weights["adapter"] else ""
    line += f", in {weights['file']}" if weights["file"] else ""
    return line + (f"; and {format_bytes(weights['state_bytes'])} of state" if weights["state_count"] else "")


def format_summary(summary: dict[str, Any]) -> str:
    summary = _printable(summary)
    kept = "weights and state" if summary["weights"]["state_count"] else "weights on device"
    rows: list[list[object]] = [["target", "launches", "kernels", kept, "temporaries", "needs"]]
    for variant in summary["variants"]:
        memory = variant["memory"]
        temporaries = format_bytes(memory["arena_bytes"]) + ("" if memory["bounded"] else " or more")
        counts = [variant["launches"], len(variant["kernels"])]
        rows.append(
            [
                variant["target"],
                *counts,
                format_bytes(memory["weight_bytes"]),
                temporaries,
                describe_needs(variant),
            ]
        )
    entries = [f"{name}{signature}" for name, signature in summary["entries"].items()]
    signatures = "\n           ".join(entries) if len(entries) > 1 else summary["signature"]
    text = f"signature  {signatures}\nweights    {describe_weights(summary)}\n\n{format_table(rows)}"
    remarks = [f"{each['target']}: {line}" for each in summary["variants"] for line in variant_remarks(each)]
    remarks += [f"{target}: skipped, as it {reason}" for target, reason in summary["skipped"].items()]
    sections = [text, _format_fp64(summary["variants"]), "\n".join(remarks), _idle_xmx(summary)]
    return "\n\n".join(filter(None, sections))


def format_kernels(variant: dict[str, Any]) -> str:
    native_columns = ["SIMD", "spills"] if any(kernel["native"] for kernel in variant["kernels"]) else []
    rows: list[list[object]] = [
        ["kernel", "launches", "group", "local memory", *native_columns, "schedule", "operators"]
    ]
    for kernel in variant["kernels"]:
        launches = kernel["launches"] or ("init" if kernel["init_launches"] else 0)
        native = kernel["native"]
        sizes = [kernel["group_size"], format_bytes((native or kernel)["local_memory"])]
        if native_columns:
            sizes += [native["simd_width"], format_bytes(native["spill_bytes"])] if native else ["-", "-"]
        rows.append([kernel["name"], launches, *sizes, kernel["schedule"], ", ".join(kernel["operators"])])
    return f"{printable(variant['target'])}\n{format_table(rows, indent='  ')}"


def format_instructions(variant: dict[str, Any]) -> list[str]:
    """A paragraph for each entry point that has more than launches."""
    return [
        "\n  ".join(map(printable, [f"{variant['target']}: {entry}", *lines]))
        for entry, lines in variant["instructions"].items()
    ]


def _printable(value: Any) -> Any:
    """Names are the model's, and must not steer the terminal."""
    if isinstance(value, dict):
        return {printable(key): _printable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_printable(item) for item in value]
    return printable(value) if isinstance(value, str) else value


def _format_fp64(variants: list[dict[str, Any]]) -> str:
    rows: list[list[object]] = [["float64 at", "treatment", "operators"]]
    for (source, operators), treatments in gather_fp64_sites(variants).items():
        done = "; ".join(f"{how} on {', '.join(targets)}" for how, targets in treatments.items())
        rows.append([source, done, ", ".join(operators)])
    return "\n".join(filter(None, [format_table(rows), slow_emulation(variants)])) if rows[1:] else ""


def gather_fp64_sites(variants: list[dict[str, Any]]) -> dict[_Site, dict[str, list[str]]]:
    """For each line and its operators, the targets by their treatment of it."""
    sites: dict[_Site, dict[str, list[str]]] = {}
    for variant in variants:
        for site in variant["fp64_sites"]:
            treatments = sites.setdefault((site["source"] or "an unknown line", tuple(site["operators"])), {})
            treatments.setdefault(site["treatment"], []).append(variant["target"])
    return sites


def slow_emulation(variants: list[dict[str, Any]]) -> str:
    """A warning and a hint, or nothing."""
    slow = [
        f"{each['target']} ({percent}%)" for each in variants if (percent := each["emulation_percent"]) > 50
    ]
    warning = (
        f"warning: emulated float64 is estimated to take most of a call's time on {', '.join(slow)}\n"
        "hint: use float32 where it is enough, or trade accuracy for speed with --fp64 demote"
    )
    return warning if slow else ""


def _idle_xmx(summary: dict[str, Any]) -> str:
    """A note and a hint if 16-bit floats would bring a target's matrix unit into use, or nothing."""
    with_xmx = {family.name for family in FAMILIES if family.matrix}
    idle = [
        variant["target"]
        for variant in summary["variants"]
        if variant["target"] in with_xmx and not variant["matrix"]
        if any(kernel["launches"] and _TILED.match(kernel["schedule"]) for kernel in variant["kernels"])
    ]
    note = (
        f"note: no kernel uses XMX on {', '.join(idle)}, since that matrix unit does not multiply float32\n"
        "hint: compile with --precision fp16 to run GEMMs, convolutions and attention on it"
    )
    return note if idle and summary["options"].get("precision") not in ("fp16", "bf16") else ""


def variant_remarks(variant: dict[str, Any]) -> list[str]:
    natives = [kernel["native"] for kernel in variant["kernels"] if kernel["native"]]
    spilling = sum(native["spill_bytes"] > 0 for native in natives)
    built = f"native binaries for {count(len(natives), 'kernel')}, {spilling or 'none'} with spills"
    return [built, *variant["notes"]] if natives else list(variant["notes"])


def describe_needs(variant: dict[str, Any]) -> str:
    needs = [f"{variant['flavour'].title()} SPIR-V", *variant["features"]]
    if variant["subgroup_size"]:
        needs.append(f"sub-groups of {variant['subgroup_size']}")
    if variant["matrix"]:
        needs.append(f"{'x'.join(map(str, variant['matrix']))} matrix unit")
    return ", ".join(needs)


def _summarize_tensor(spec: TensorSpec) -> dict[str, Any]:
    shape = [extent if isinstance(extent, int) else format_size(extent) for extent in spec.shape]
    return {"name": spec.name, "dtype": spec.dtype, "shape": shape}


def _summarize_variant(variant: Variant, manifest: Manifest) -> dict[str, Any]:
    return {
        "target": variant.target,
        "flavour": variant.flavour,
        "features": variant.features,
        "subgroup_size": variant.subgroup_size,
        "matrix": variant.matrix,
        "launches": len(variant.programs[manifest.main].launches),
        "init_launches": len(variant.init.launches),
        "instructions": {
            entry: list_instructions(program)
            for entry, program in variant.programs.items()
            if not program.is_straight
        },
        "memory": _summarize_memory(variant, manifest),
        "kernels": _summarize_kernels(variant),
        "notes": variant.notes,
        "fp64_sites": encode(variant.fp64_sites),
        "emulation_percent": variant.emulation_percent,
    }


def _summarize_memory(variant: Variant, manifest: Manifest) -> dict[str, Any]:
    """Device memory after init, with each symbol at its upper bound, or at its lower if it has none.

    One that only the instructions know counts as 0.
    """
    sizes, is_bounded = {}, True
    for entry, signature in manifest.signatures.items():
        known = signature.symbols + signature.data_symbols
        symbols = {symbol.name: symbol.upper or symbol.lower for symbol in known}
        bounded = {symbol.name for symbol in known if symbol.upper is not None}
        is_bounded &= all(symbol.upper is not None for symbol in signature.symbols)
        for index in variant.programs[entry].named_buffers():
            sizes[index] = max(evaluate_or_zero(variant.buffers[index].nbytes, symbols), 0)
            is_bounded &= symbols_in(variant.buffers[index].nbytes) <= bounded
    totals: Counter[str] = Counter()
    for index, nbytes in sizes.items():
        totals[variant.buffers[index].kind] += nbytes
    return {
        "weight_bytes": totals["weight"] + totals["derived"],
        "arena_bytes": totals["arena"],
        "bounded": is_bounded,
    }


def _summarize_kernels(variant: Variant) -> list[dict[str, Any]]:
    main = [launch for program in variant.programs.values() for launch in program.launches]
    init = variant.init.launches
    launches = Counter(launch.kernel for launch in main)
    init_launches = Counter(launch.kernel for launch in init)
    operators: list[dict[str, None]] = [{} for _ in variant.kernels]
    for launch in (*main, *init):
        operators[launch.kernel].update(dict.fromkeys(launch.operators))
    return [
        {
            "name": PurePosixPath(kernel.module).stem,
            "module": kernel.module,
            "schedule": kernel.schedule,
            "group_size": kernel.group_size,
            "local_memory": kernel.local_memory,
            "native": encode(kernel.native),
            "launches": launches[index],
            "init_launches": init_launches[index],
            "operators": list(operators[index]),
        }
        for index, kernel in enumerate(variant.kernels)
    ]
