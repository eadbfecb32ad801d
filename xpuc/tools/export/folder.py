"""The files of an export, and where they may be written."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from string import Template
from typing import NamedTuple

from xpuc.format.artifact import Artifact
from xpuc.format.dtypes import count_bytes
from xpuc.format.manifest import Manifest, Signature, Variant
from xpuc.format.sizes import evaluate_or_zero
from xpuc.runtime.selection import find_variant
from xpuc.support.errors import XpucError
from xpuc.support.files import PathLike, as_path, reading, replacing
from xpuc.support.wording import list_some
from xpuc.tools.export import syntax
from xpuc.tools.export.programs import format_type, results_of
from xpuc.tools.export.tables import ModelTables
from xpuc.tools.sample_inputs import sample_shapes

_HERE = Path(__file__).parent
_BUILD_FILE = "CMakeLists.txt"


class Export(NamedTuple):
    name: str
    """What its files and functions are called."""
    targets: list[str]


def export_c(
    source: PathLike | Artifact, folder: PathLike, *, name: str | None = None, targets: Sequence[str] = ()
) -> Export:
    """Write a C library for an artifact to `folder`, with all its variants or those of `targets`."""
    folder = as_path(folder)
    name = _checked_name(name, "model" if isinstance(source, Artifact) else as_path(source).stem)
    artifact = source if isinstance(source, Artifact) else Artifact.load(source)
    variants = _choose_variants(artifact, targets)
    if odd := [entry for entry in artifact.manifest.signatures if "\0" in entry]:
        raise XpucError(f"C cannot spell the name of the entry point {odd[0]!r}", "give it another")
    files, data, programs = _fixed_files(name, artifact.manifest), f"{name}.data", f"{name}_programs.c"
    _check_folder(folder, files, data, programs)
    tables = ModelTables(artifact, variants)
    try:
        (folder / "runtime").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise XpucError(f"cannot make the folder {error.filename}: {error.strerror}") from None
    # The build file marks the folder as this export's, also if the rest is cut short.
    _write(folder / _BUILD_FILE, files.pop(_BUILD_FILE))
    with replacing(folder / data) as file:
        files[programs] = tables.write(file, data)
    for relative, text in files.items():
        _write(folder / relative, text)
    return Export(name, [variant.target for variant in variants])


def _checked_name(given: str | None, stem: str) -> str:
    if given is None:
        name = syntax.identifier(stem).strip("_")
        return name if name[:1].isalpha() else f"model_{name}".rstrip("_")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", given):
        raise XpucError(
            f"{given!r} is no name in C", "start with a letter, and use only letters, digits and _"
        )
    return given


def _choose_variants(artifact: Artifact, targets: Sequence[str]) -> list[Variant]:
    manifest = artifact.manifest
    wanted = {find_variant(manifest, target, artifact.skipped).target for target in targets}
    chosen = [each for each in manifest.variants if each.target in wanted or not wanted]
    others = [each.target for each in chosen if each.flavour != "kernel"]
    if (others and (wanted or len(others) == len(chosen))) or not chosen:
        raise XpucError(
            "the C export runs on Level Zero and OpenCL, which cannot run the variant "
            + list_some(others or artifact.skipped),
            "compile with --target cpu, intel-gpu or a family of Intel's GPUs, and export those",
        )
    return [each for each in chosen if each.flavour == "kernel"]


def _check_folder(folder: Path, files: Mapping[str, str], *others: str) -> None:
    """Only an earlier export of this name is written over."""
    mark = files[_BUILD_FILE].partition("\n")[0].encode()
    if (folder / _BUILD_FILE).is_file():
        with reading(folder / _BUILD_FILE) as file:
            if file.readline().strip() == mark:
                return
    if taken := [each for each in (*files, *others) if os.path.lexists(folder / each)]:
        raise XpucError(
            f"{folder} has {list_some(taken, 3)}, which the export would overwrite",
            "choose a new folder, or one that holds an earlier export of the same name",
        )


def _write(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def _fixed_files(name: str, manifest: Manifest) -> dict[str, str]:
    """All but the data and the programs, by their paths in the folder."""
    runtime = {f"runtime/{each.name}": each.read_text() for each in sorted(_HERE.glob("runtime/*.[ch]"))}
    sources = [f"{name}.c", f"{name}_programs.c", *(each for each in runtime if each.endswith(".c"))]
    signatures, main = manifest.signatures.values(), manifest.signatures[manifest.main]
    values = {
        "name": name,
        "NAME": name.upper(),
        "sources": "\n".join(f"  {each}" for each in sources),
        "entries": "\n".join(f" * {syntax.comment(line)}".rstrip() for line in _describe_entries(manifest)),
        # So that the header is all that a user's program needs.
        "dlpack": runtime["runtime/dlpack.h"].replace("#pragma once\n\n", "").strip(),
        "most_inputs": max(1, *(len(each.inputs) for each in signatures)),
        "most_results": max(1, *(len(results_of(each)) for each in signatures)),
        "input_count": len(main.inputs),
        "result_count": len(results_of(main)),
        "inputs": "\n".join(f"        {each}," for each in list(_example_inputs(main)) or ["{0}"]),
    }
    templates = {
        _BUILD_FILE: _BUILD_FILE,
        f"{name}.h": "library.h",
        f"{name}.c": "library.c",
        f"{name}_example.c": "example.c",
    }
    folder = _HERE / "templates"
    return {
        relative: Template((folder / f"{template}.in").read_text()).substitute(values)
        for relative, template in templates.items()
    } | runtime


def _describe_entries(manifest: Manifest) -> Iterator[str]:
    for entry, signature in manifest.signatures.items():
        yield f'The entry point "{entry}"{", the default" * (entry == manifest.main)}:'
        written = {
            place: f", which the call overwrites with results[{new}]" for place, new in signature.mutations
        }
        for place, spec in enumerate(signature.inputs):
            yield f"  inputs[{place}]   {spec.name}: {format_type(spec)}{written.get(place, '')}"
        for place, spec in enumerate(results_of(signature)):
            yield f"  results[{place}]  {spec.name}: {format_type(spec)}"
        yield from (f"  where {symbol}" for symbol in signature.symbols)


def _example_inputs(signature: Signature) -> Iterator[str]:
    try:
        shapes = sample_shapes(signature, {}, {})
    except XpucError:
        lowest = {symbol.name: symbol.lower for symbol in signature.symbols}
        shapes = [tuple(evaluate_or_zero(n, lowest) for n in spec.shape) for spec in signature.inputs]
    for spec, shape in zip(signature.inputs, shapes, strict=True):
        data = f"calloc({max(math.prod(shape), 1)}, {count_bytes(spec.dtype, ())})"
        extents = f"(int64_t[]){syntax.row(*shape)}" if shape else "NULL"
        yield syntax.row(data, "{kDLCPU, 0}", len(shape), syntax.dtype(spec.dtype), extents, "NULL", 0)
