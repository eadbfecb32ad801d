"""Takes a kernel from one of Intel's binaries, and lays out its arguments as the driver does."""

import struct
from collections.abc import Sequence
from typing import Any

from xpuc.compiler.native.zebin import NativeKernel
from xpuc.support.errors import XpucError
from xpuc.tools.emulator.decoder import Gpu, decode, disassemble
from xpuc.tools.emulator.executor import Launch, Memory, machine

_PAYLOAD_ALIGNMENT = 32
_BLOCK_READ_BYTES = 256
"""The most by which a thread's prologue may read past the payload."""


class LoadedKernel:
    def __init__(self, native: NativeKernel, group_size: int, gpu: Gpu) -> None:
        fits = (
            native.simd_width in gpu.subgroup_sizes
            and native.setting("inline_data_payload_size") <= gpu.register_bytes
        )
        if not fits:
            raise XpucError(f"its native binary is not one for {gpu.family}", "compile the model again")
        self._native, self._gpu, self._group_size = native, gpu, group_size
        surfaces = native.description.get("binding_table_indices", ())
        binding_table = {surface["bti_value"]: surface["arg_index"] for surface in surfaces}
        self.code = decode(disassemble(native.code, gpu), gpu, binding_table)
        if native.is_unfused and any("dpasw" in text for text in self.code.texts):
            raise XpucError(
                "it has a dpasw, which needs fused threads, but asks the driver not to fuse them",
                "no dpas in its binary may lie under a branch that differs anywhere in the launch",
            )
        self._constants = Memory.holding(native.constants)

    def launch(self, buffers: Sequence[Memory], scalars: Sequence[int], groups: Sequence[int]) -> Launch:
        """The binary's tables follow the buffers as one more."""
        native = self._native
        inline_data, payload = self._payload(len(buffers), scalars, groups)
        return Launch(
            code=self.code.records,
            register_bytes=self._gpu.register_bytes,
            simd_width=native.simd_width,
            group_size=self._group_size,
            local_bytes=native.local_memory,
            scratch_bytes=native.scratch_bytes(("single_space", "spill_fill_space", "private_space")),
            groups=groups,
            buffers=[*buffers, self._constants],
            inline_data=Memory.holding(inline_data),
            payload=Memory.holding(payload),
        )

    def _payload(
        self, buffer_count: int, scalars: Sequence[int], groups: Sequence[int]
    ) -> tuple[bytes, bytes]:
        """The arguments that a thread starts with, and then the others with each thread's local ids."""
        arguments = self._native.description.get("payload_arguments", ())
        size = max((argument["offset"] + argument["size"] for argument in arguments), default=0)
        shared = bytearray(size + -size % _PAYLOAD_ALIGNMENT)
        for argument in arguments:
            start, size = argument["offset"], argument["size"]
            value = self._value_of(argument, buffer_count, scalars, groups)
            shared[start : start + size] = value.ljust(size, b"\0")[:size]
        inline = self._native.setting("inline_data_payload_size")
        return bytes(shared[:inline]), bytes(shared[inline:]) + self._local_ids() + bytes(_BLOCK_READ_BYTES)

    def _value_of(
        self, argument: dict[str, Any], buffer_count: int, scalars: Sequence[int], groups: Sequence[int]
    ) -> bytes:
        match argument["arg_type"]:
            case "arg_bypointer" | "buffer_address" | "const_base":
                is_handle = argument.get("addrmode") == "bindless"
                shift = machine.HANDLE_SHIFT if is_handle else machine.ADDRESS_SHIFT
                return struct.pack("<Q", argument.get("arg_index", buffer_count) + 1 << shift)
            case "arg_byvalue":
                return struct.pack("<i", scalars[argument["arg_index"] - buffer_count])
            case "buffer_offset" | "global_id_offset":
                return b""
            case "local_size" | "enqueued_local_size":
                return struct.pack("<3I", self._group_size, 1, 1)
            case "group_count":
                return struct.pack("<3I", *groups)
            case other:
                raise XpucError(f"the emulator does not know the kind of argument {other!r}")

    def _local_ids(self) -> bytes:
        """A word for each lane. Those of y and z follow if the kernel asks for them, and are zero."""
        size = sum(each["size"] for each in self._native.description.get("per_thread_payload_arguments", ()))
        width = self._native.simd_width
        threads = [range(first, first + width) for first in range(0, self._group_size, width)]
        return b"".join(struct.pack(f"<{width}H", *ids).ljust(size, b"\0")[:size] for ids in threads)
