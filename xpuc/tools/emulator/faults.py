"""What the executor found wrong with a kernel, in words."""

from typing import Any

from xpuc.format.manifest import Launch
from xpuc.support.wording import list_some
from xpuc.tools.emulator.decoder import Code
from xpuc.tools.emulator.executor import machine

_MEMORIES = {
    machine.LOCAL: "local memory",
    machine.SCRATCH: "scratch memory",
    machine.PAYLOAD: "its arguments",
}
_SEVERAL_THREADS = 0xFF


def describe_fault(fault: Any, kernel: str, code: Code, launch: Launch | None) -> str:
    return (
        f"{describe_kernel(kernel, launch)} {_what(fault, code.texts[fault.instruction])}\n"
        f"  in thread {fault.thread} of work-group {fault.group}, "
        f"at instruction {fault.instruction}: {code.texts[fault.instruction]}"
    )


def describe_kernel(kernel: str, launch: Launch | None) -> str:
    """With the operators and the lines of the model that this launch of it computes."""
    operators, sources = (launch.operators, launch.sources) if launch else ((), ())
    origin = " at ".join(list_some(names) for names in (operators, sources) if names)
    return f"the kernel {kernel} ({origin})" if origin else f"the kernel {kernel}"


def _what(fault: Any, instruction: str) -> str:
    memory = _MEMORIES.get(fault.space, "a buffer")
    access = f"bytes {fault.offset:,} to {fault.end - 1:,} of {memory}"
    rival = "other threads" if fault.other_thread == _SEVERAL_THREADS else f"thread {fault.other_thread - 1}"
    name = next(word for word in instruction.split() if not word.startswith("("))
    return {
        machine.UNKNOWN_INSTRUCTION: f"has an instruction that the emulator does not know, {name}",
        machine.STORE_OUT_OF_BOUNDS: f"stores out of bounds, to {access}, and may write {fault.size:,}",
        machine.LOAD_OUT_OF_BOUNDS: f"loads out of bounds, from {access}, which has {fault.size:,}",
        machine.MISALIGNED: f"reaches {access} as words, which must start at a multiple of 4",
        machine.RACE: f"has a race: {rival} used {access} too, with no barrier between",
        machine.DEPENDS_ON_UNWRITTEN: "has a result that depends on unwritten memory",
        machine.BARRIER_SKIPPED: "waits at a barrier that other threads never reach",
        machine.ENDLESS: "does not end",
        machine.NO_HOST_MEMORY: "needs more memory than the host has",
    }[fault.kind]
