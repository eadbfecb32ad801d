"""Reads the binaries of Intel's compiler.

A zebin is an ELF file with a section of code for each kernel. Its section `.ze_info` describes them in YAML.
"""

import io
from dataclasses import dataclass
from typing import Any

import yaml
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile


@dataclass(frozen=True)
class NativeKernel:
    code: bytes
    description: dict[str, Any]
    """Its entry in `.ze_info`, which leaves out a field that is zero."""
    constants: bytes
    """The tables that all the binary's kernels share."""

    @property
    def simd_width(self) -> int:
        return self.setting("simd_size")

    @property
    def local_memory(self) -> int:
        return self.setting("slm_size")

    @property
    def spill_bytes(self) -> int:
        """Older compilers give only the space that they set aside for spills, a power of two."""
        return self.setting("spill_size") or self.scratch_bytes(("single_space", "spill_fill_space"))

    @property
    def is_unfused(self) -> bool:
        """Whether the driver must not pair its threads on Arc A, which dpasw needs."""
        return bool(self.setting("require_disable_eufusion"))

    def scratch_bytes(self, usages: tuple[str, ...]) -> int:
        """Of each hardware thread."""
        spaces = self.description.get("per_thread_memory_buffers", ())
        return sum(space["size"] for space in spaces if space["usage"] in usages)

    def setting(self, name: str) -> int:
        return int(self.description["execution_env"].get(name, 0))


def read_kernels(binary: bytes) -> dict[str, NativeKernel]:
    """By name. A file that is not a zebin has none."""
    try:
        sections = {section.name: section.data() for section in ELFFile(io.BytesIO(binary)).iter_sections()}
        constants = sections.get(".data.const", b"")
        return {
            kernel["name"]: NativeKernel(sections[f".text.{kernel['name']}"], kernel, constants)
            for kernel in yaml.load(sections[".ze_info"], yaml.CSafeLoader)["kernels"]
        }
    except (ELFError, yaml.YAMLError, LookupError, TypeError):
        return {}
