"""Reads what Intel's compiler says about the kernels in a binary.

A zebin is a 64-bit ELF file. Its section `.ze_info` describes each kernel in a plain subset of YAML.
"""

import re
import struct
from dataclasses import dataclass

from xpuc.runtime.validation import ELF_MAGIC

_FILE_HEADER = struct.Struct("<40xQ10xHHH")
_SECTION_HEADER = struct.Struct("<I20xQQ")

_KERNEL_LIST = re.compile(r"^kernels:\n((?: .*\n)*)", re.MULTILINE)
_KERNEL = re.compile(r"^  - name: +(\S+)\n((?:    .*\n)*)", re.MULTILINE)
_SPILL_SPACE = re.compile(r"usage: +(?:single_space|spill_fill_space)\n +size: +(\d+)")


@dataclass(frozen=True)
class KernelFacts:
    simd_width: int
    local_memory: int
    spill_bytes: int


def read_kernels(binary: bytes) -> dict[str, KernelFacts]:
    """By name. A file that is not a zebin has none."""
    try:
        description = read_section(binary, ".ze_info").decode(errors="replace")
    except (struct.error, IndexError):
        return {}
    listed = _KERNEL_LIST.search(description)
    return {name: _facts(text) for name, text in _KERNEL.findall(listed[1] if listed else "")}


def read_section(binary: bytes, name: str) -> bytes:
    if not binary.startswith(ELF_MAGIC):
        return b""
    table, stride, count, names_index = _FILE_HEADER.unpack_from(binary)
    headers = [_SECTION_HEADER.unpack_from(binary, table + index * stride) for index in range(count)]
    _, names, _ = headers[names_index]
    for name_offset, start, size in headers:
        if binary.startswith(name.encode() + b"\0", names + name_offset):
            return binary[start : start + size]
    return b""


def _facts(text: str) -> KernelFacts:
    # Older compilers give only the space that they set aside for spills, a power of two.
    spills = _number(text, "spill_size") or sum(map(int, _SPILL_SPACE.findall(text)))
    return KernelFacts(_number(text, "simd_size"), _number(text, "slm_size"), spills)


def _number(text: str, field: str) -> int:
    """A field that is zero is left out."""
    found = re.search(rf"^ +{field}: +(\d+)$", text, re.MULTILINE)
    return int(found[1]) if found else 0
