"""From machine code, by way of the text that Intel's disassembler prints, to the executor's records.

A line of that text reads:

    (W&~f0.0)  add (16|M16)  (lt)f0.0  r8.0<1>:d  -r4.0<1;1,0>:d  0x10:w  {Compacted}
    predicate  name, lanes   condition destination      sources           options

What the decoder does not understand becomes the opcode UNKNOWN, which is an error only if it runs.
"""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from xpuc.support.errors import XpucError
from xpuc.tools.emulator.executor import ffi, machine


@dataclass(frozen=True)
class Gpu:
    family: str
    """Its target, which is also what follows `emulator:` in the device's name."""
    device_id: int
    platform: str
    """As iga64 names its instruction set."""
    register_bytes: int
    subgroup_sizes: frozenset[int]
    always_writes_accumulator: bool
    """Whether `mach`, `addc` and `subb` do so without the option AccWrEn."""


GPUS = (
    Gpu("dg2", 0x56A0, "12p71", 32, frozenset({8, 16, 32}), always_writes_accumulator=False),
    Gpu("bmg", 0xE20B, "2", 64, frozenset({16, 32}), always_writes_accumulator=True),
)


Fields: TypeAlias = dict[str, Any]
"""Those of a struct in machine.h."""

_LINE = re.compile(
    r"(?:\((?P<no_mask>W)?&?(?:(?P<inverted>~)?(?P<flag>f\d\.\d)(?:\.(?P<group>\w+))?)?\) )?"
    r"(?P<name>[\w.]+)(?: \((?P<lanes>\d+)\|M(?P<first_lane>\d+)\))?"
    r"(?: \((?P<condition>\w\w)\)(?P<condition_flag>f\d\.\d))?"
    r"(?P<operands>[^{]*)(?:\{(?P<options>.*)\})?"
)
_REGISTER = re.compile(
    r"(?P<negate>[-~])?(?P<absolute>\(abs\))?(?P<file>r|acc|f|a|cr)(?P<number>\d+)"
    r"(?:\.(?P<element>\d+)|\.mme\d|\.nomme)?(?:<(?P<region>[\d;,]+)>)?:(?P<type>\w+)"
)
_INDIRECT = re.compile(
    r"(?P<negate>[-~])?(?P<absolute>\(abs\))?r\[(?P<address>a0\.\d+)(?:,(?P<displacement>-?\d+))?\]"
    r"<(?:(?P<width>\d+),(?P<stride>\d+)|(?P<region>[\d;,]+))>:(?P<type>\w+)"
)
_IMMEDIATE = re.compile(r"(?P<value>-?\d\w*):(?P<type>\w+)")
_ACCESS = re.compile(
    r"(?P<name>\w+)\.(?P<memory>ugm|slm)\.d(?P<bits>\d+)(?P<widened>u32)?(?:x(?P<elements>\d+))?"
    r"(?P<transposed>t)?\.a(?P<address_bits>32|64)(?:\.\w\w)*"
)
_ADDRESS = re.compile(
    r"(?:(?P<surface>bss|ss|bti)\[(?P<which>[\w.]+)\])?\[r(?P<register>\d+):\d+(?P<offset>[-+]\w+)?\]"
)
_ACCESS_2D = re.compile(r"(?P<name>load|store)_block2d\.ugm\.d(?P<bits>\d+)(?P<order>[tv])?\.a64(?:\.\w\w)*")
_ADDRESS_2D = re.compile(r"\[(?P<register>r\d+):1(?:\+\((?P<x>-?\w+),(?P<y>-?\w+)\))?\]")

PRECISIONS = {
    "hf": ("hf", 16),
    "bf": ("bf", 16),
    "b": ("b", 8),
    "ub": ("ub", 8),
    "s4": ("b", 4),
    "u4": ("ub", 4),
    "s2": ("b", 2),
    "u2": ("ub", 2),
}
"""Those of a dpas: the type that an element widens to, and its bits."""
_SIZES = {
    "ub": 1,
    "b": 1,
    "uw": 2,
    "w": 2,
    "hf": 2,
    "bf": 2,
    "ud": 4,
    "d": 4,
    "f": 4,
    "uq": 8,
    "q": 8,
    "df": 8,
}
_UNSIGNED = {1: machine.UB, 2: machine.UW, 4: machine.UD, 8: machine.UQ}
_ARITHMETIC = {
    name: getattr(machine, name.removeprefix("math.").upper())
    for name in (
        *("mov", "sel", "csel", "cmp", "add", "add3", "mul", "mad", "mach", "addc", "subb", "avg", "dp4a"),
        *("shl", "shr", "asr", "rol", "ror", "lzd", "fbl", "cbit", "bfe", "bfi1", "bfi2"),
        *("frc", "rndd", "rndu", "rnde", "rndz"),
        *("math.inv", "math.log", "math.exp", "math.sqt", "math.rsqt", "math.invm", "math.rsqtm"),
    )
} | {"macl": machine.MUL}
_LOGIC = {
    "not": lambda a, b: ~a,
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
}
_TRUTH_COLUMNS = (0xAA, 0xCC)
"""The first two sources' bits in the eight rows of a truth table."""
_MESSAGES = {"load": machine.LOAD, "store": machine.STORE, "atomic_icas": machine.COMPARE_AND_SWAP}
_PAYLOAD_SURFACE = 255


@dataclass(frozen=True)
class Code:
    """A kernel's instructions, as the executor's array and as people read them."""

    records: Any
    texts: list[str]
    by_kind: dict[str, list[int]]
    """The numbers of those that are `dpas`, and of each kind of message, such as `global block load`."""


class _NotUnderstood(Exception):
    pass


def disassemble(code: bytes, gpu: Gpu) -> list[str]:
    """The instructions and labels, one on each line."""
    with tempfile.TemporaryDirectory(prefix="xpuc-") as folder:
        Path(folder, "kernel").write_bytes(code)
        options = ["-Xprint-ldst", "-Xprint-hex-floats", "-Xno-print-bfnexprs", "--output-on-fail"]
        command = ["iga64", "--disassemble", f"--platform={gpu.platform}", *options, "kernel"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    # The padding after a kernel may be reported as an error, so the status tells nothing.
    if not done.stdout.startswith("L0:"):
        raise XpucError(
            f"iga64 cannot disassemble it for {gpu.family}: {done.stderr.strip()[:200]}",
            "install a current iga64; docs/guide/emulator.md says how",
        )
    lines = (" ".join(line.partition("//")[0].split()) for line in done.stdout.splitlines())
    return [line for line in lines if line]


def decode(lines: list[str], gpu: Gpu, binding_table: dict[int, int]) -> Code:
    """`binding_table` gives the buffer behind each surface, in a binary that has such a table."""
    texts: list[str] = []
    labels = {}
    for line in lines:
        if line.endswith(":"):
            labels[line[:-1]] = len(texts)
        else:
            texts.append(line)
    decoder = _Decoder(gpu, labels, binding_table)
    records = ffi.new("Instruction[]", len(texts))
    by_kind: dict[str, list[int]] = {}
    for number, text in enumerate(texts):
        try:
            fields = decoder.instruction(text)
            if kind := fields.pop("kind", None):
                by_kind.setdefault(kind, []).append(number)
            records[number] = fields
        except (_NotUnderstood, LookupError, ValueError, OverflowError):
            records[number] = decoder.unknown(text)
    return Code(records, texts, by_kind)


def _match(pattern: re.Pattern[str], text: str) -> re.Match[str]:
    if match := pattern.fullmatch(text):
        return match
    raise _NotUnderstood


class _Decoder:
    def __init__(self, gpu: Gpu, labels: dict[str, int], binding_table: dict[int, int]) -> None:
        self._gpu, self._labels, self._binding_table = gpu, labels, binding_table
        self._operands: dict[str, Fields] = {}

    def instruction(self, text: str) -> Fields:
        line = _match(_LINE, text)
        name, operands, options = line["name"], line["operands"].split(), (line["options"] or "").split(",")
        fields = self._execution(line)
        if "EOT" in options and name == "send.gtwy":
            return {"opcode": machine.END}
        if name == "sync.bar":
            return fields | {"opcode": machine.BARRIER}
        if name.startswith(("nop", "sync.")):
            # Every instruction is complete before the next begins, so there is nothing to wait for.
            return {"opcode": machine.NOP}
        if name == "madm":
            # The steps that refine a division, which the executor's exact first guess jumps over.
            return fields | {"opcode": machine.MADM}
        if name.startswith("send."):
            return fields | self._raw_message(name, operands)
        if "_block2d." in name:
            return fields | self._block_2d(name, re.sub(r" ?([+,]) ?", r"\1", line["operands"]).split())
        if name.startswith(tuple(_MESSAGES)):
            return fields | self._message(name, operands, fields["lanes"])
        if name.startswith("dpas"):
            return fields | self._dpas(name, operands, options, fields["lanes"])
        if name in ("goto", "goto.b", "join", "jmpi", "call", "ret"):
            return fields | self._branch(name, operands, is_predicated=bool(line["flag"]))
        if name == "movi":
            name, operands = "mov", operands[:2]
        return fields | self._arithmetic(name, operands, options, has_condition=bool(line["condition"]))

    def unknown(self, text: str) -> Fields:
        """With its lanes where those can be told, since it does no harm while they are all off."""
        try:
            return self._execution(_match(_LINE, text)) | {"opcode": machine.UNKNOWN}
        except _NotUnderstood:
            return {"opcode": machine.UNKNOWN, "lanes": 1, "no_mask": True}

    def _execution(self, line: re.Match[str]) -> Fields:
        """Which lanes run, and the flags that they read and write. One field names the register for both."""
        lanes = int(line["lanes"] or 1)
        fields = {
            "lanes": lanes,
            "first_lane": int(line["first_lane"] or 0),
            "no_mask": bool(line["no_mask"]),
        }
        if flag := line["flag"] or line["condition_flag"]:
            fields["flag"] = machine.FLAG_REGISTERS + 4 * int(flag[1]) + 2 * int(flag[3])
        if line["condition"]:
            if line["condition"] not in ("eq", "ne", "lt", "le", "gt", "ge", "eo"):
                raise _NotUnderstood
            fields["condition"] = getattr(machine, line["condition"].upper())
        if line["flag"]:
            fields |= {"predication": machine.EACH, "inverts_predicate": bool(line["inverted"])}
        if line["group"]:
            kind, size = _match(re.compile(r"(any|all)(?:(\d+)h)?"), line["group"]).groups()
            fields |= {"predication": getattr(machine, kind.upper()), "predicate_group": int(size or lanes)}
        return fields

    def _branch(self, name: str, operands: list[str], is_predicated: bool) -> Fields:
        if name == "ret" and not is_predicated:
            return {"opcode": machine.RET, "sources": [self._operand(f"{operands[0]}:ud")]}
        target = self._labels[operands[-1]]
        if name == "call":
            return {
                "opcode": machine.CALL,
                "target": target,
                "destination": self._operand(f"{operands[0]}:ud"),
            }
        opcode = getattr(machine, name.removesuffix(".b").upper())
        return {"opcode": opcode, "next_join": self._labels[operands[0]], "target": target}

    def _arithmetic(self, name: str, operands: list[str], options: list[str], has_condition: bool) -> Fields:
        destination = self._operand(operands[0].removeprefix("(sat)"))
        sources = [self._operand(operand) for operand in operands[1:]]
        fields: Fields = {"saturate": operands[0].startswith("(sat)")}
        if name == "cmp" and sources[0] == sources[1] and sources[0]["type"] < machine.HF:
            # To find the active lanes, the compiler compares any register with itself, even an unwritten one.
            sources = [self._operand("0:d")] * 2
        if name in _LOGIC:
            # Here a minus sign inverts the bits.
            a, b, *_ = (
                ~bits if s.get("negate") else bits
                for s, bits in zip(sources * 2, _TRUTH_COLUMNS, strict=False)
            )
            fields |= {"opcode": machine.BFN, "truth_table": _LOGIC[name](a, b) & 0xFF}
            sources = [source | {"negate": False} for source in sources]
        elif name.startswith("bfn."):
            fields |= {"opcode": machine.BFN, "truth_table": int(name.removeprefix("bfn."), 16)}
        else:
            fields["opcode"] = _ARITHMETIC[name]

        if name in ("addc", "subb", "mach"):
            fields["writes_accumulator"] = self._gpu.always_writes_accumulator or "AccWrEn" in options
            if name == "mach" and not fields["writes_accumulator"]:
                fields["opcode"] = machine.MUL
        alike = all(
            s["type"] == destination["type"] and not (s.get("negate") or s.get("absolute")) for s in sources
        )
        if name in ("mov", "sel") and alike and not (has_condition or fields["saturate"]):
            # The compiler moves integers as floats too, so a NaN must keep its bits.
            as_bits = {"type": _UNSIGNED[_SIZES[operands[0].rpartition(":")[2]]]}
            destination, sources = destination | as_bits, [source | as_bits for source in sources]
        return fields | {"destination": destination, "sources": sources}

    def _dpas(self, name: str, operands: list[str], options: list[str], lanes: int) -> Fields:
        opcode, rows = _match(re.compile(r"(dpasw?)\.8x([1-8])"), name).groups()
        destination, addend = map(self._operand, operands[:2])
        (right, right_bits), (left, left_bits) = map(self._factor, operands[2:])
        if (
            "Atomic" in options
            and not addend["kind"]
            and destination["offset"] == right["offset"] == left["offset"]
        ):
            # dg2's work-around for a fault in the hardware. The dpas after it never sees its result.
            return {"opcode": machine.NOP}
        sums = (machine.F,) if right_bits == 16 else (machine.D, machine.UD)
        if destination["type"] not in sums or addend["type"] not in sums:
            raise _NotUnderstood
        if 4 * lanes != self._gpu.register_bytes:
            raise _NotUnderstood
        return {
            "opcode": getattr(machine, opcode.upper()),
            "kind": "dpas",
            "rows": int(rows),
            "left_bits": left_bits,
            "right_bits": right_bits,
            "destination": destination,
            "sources": [addend, right, left],
        }

    def _factor(self, text: str) -> tuple[Fields, int]:
        """An operand of a dpas, and the bits of its elements."""
        register, _, precision = text.partition(":")
        type, bits = PRECISIONS[precision]
        if bits < 8 and register.partition(".")[2] not in ("", "0"):
            raise _NotUnderstood
        return self._operand(f"{register}:{type}"), bits

    def _block_2d(self, name: str, operands: list[str]) -> Fields:
        access = _match(_ACCESS_2D, name)
        is_store = access["name"] == "store"
        loaded, address, stored = ["null:0", *operands] if is_store else [*operands, "null:0"]
        where = _match(_ADDRESS_2D, address)
        action = "prefetch" if not is_store and loaded.startswith("null") else access["name"]
        return {
            "opcode": getattr(machine, f"{action.upper()}_2D"),
            "kind": f"global 2D {action}",
            "destination": self._payload(loaded),
            "sources": [self._payload(where["register"]), self._payload(stored)],
            "message": {
                "space": machine.FLAT,
                "element_bytes": int(access["bits"]) // 8,
                "x_offset": int(where["x"] or "0", 0),
                "y_offset": int(where["y"] or "0", 0),
                "transposes": access["order"] == "t",
                "transforms": access["order"] == "v",
            },
        }

    def _message(self, name: str, operands: list[str], lanes: int) -> Fields:
        access = _match(_ACCESS, name)
        opcode = _MESSAGES[access["name"]]
        loaded, address, stored = (
            ["null:0", *operands] if opcode == machine.STORE else [*operands, "null:0"][:3]
        )
        where = _match(_ADDRESS, address)
        space, surface = self._space(access["memory"], where)
        size, elements = int(access["bits"]) // 8, int(access["elements"] or 1)
        in_register = 4 if access["widened"] else size
        # Each element's lanes fill whole registers. A transposed message has one lane, and is dense.
        pitch = (
            size
            if access["transposed"]
            else lanes * in_register + -lanes * in_register % self._gpu.register_bytes
        )
        if elements * pitch > machine.ACCUMULATORS or (opcode == machine.COMPARE_AND_SWAP and size != 4):
            raise _NotUnderstood
        if opcode == machine.LOAD and loaded.startswith("null"):
            return {"opcode": machine.NOP}
        addresses = self._operand(
            f"r{where['register']}<1>:{'uq' if access['address_bits'] == '64' else 'ud'}"
        )
        return {
            "opcode": opcode,
            "kind": _message_kind(opcode, space, is_block=bool(access["transposed"])),
            "destination": self._payload(loaded),
            "sources": [addresses, self._payload(stored)],
            "message": {
                "space": space,
                "surface": surface,
                "offset": int(where["offset"] or "0", 0),
                "element_bytes": size,
                "register_bytes": in_register,
                "elements": elements,
                "pitch": pitch,
                "alignment": _alignment(opcode, space, size, elements, bool(access["transposed"])),
            },
        }

    def _space(self, memory: str, where: re.Match[str]) -> tuple[int, int]:
        if where["surface"] == "bss":
            return machine.BINDLESS, self._operand(f"{where['which']}:ud")["offset"]
        if where["surface"] == "bti":
            index = int(where["which"])
            return (
                (machine.PAYLOAD, 0)
                if index == _PAYLOAD_SURFACE
                else (machine.BINDING_TABLE, self._binding_table[index])
            )
        return machine.SCRATCH if where["surface"] else machine.LOCAL if memory == "slm" else machine.FLAT, 0

    def _raw_message(self, name: str, operands: list[str]) -> Fields:
        """A message that the disassembler leaves as its descriptor."""
        loaded, header, stored, _, last = operands
        descriptor = int(last, 16)
        is_fence = name in ("send.ugm", "send.slm") and descriptor & 0x3F == 0x1F
        signals_barrier = name == "send.gtwy" and descriptor & 0x7 == 0x4
        if is_fence or signals_barrier:
            return {"opcode": machine.NOP}
        if name != "send.dc0":
            raise _NotUnderstood

        words = {"element_bytes": 4, "register_bytes": 4, "pitch": 4}
        fields: Fields = {"destination": self._payload(loaded)}
        if descriptor >> 18 & 1:
            # Spills: 1, 2, 4 or 8 registers, at an offset that counts in registers.
            opcode = machine.STORE if descriptor >> 17 & 1 else machine.LOAD
            block = {"offset": 32 * (descriptor & 0xFFF), "elements": 8 << (descriptor >> 12 & 3)}
            message = words | block | {"space": machine.SCRATCH, "is_interleaved": True}
            fields |= {"sources": [{}, self._payload(stored)]}
        elif descriptor & 0x7C0FF == 0x40FD:
            # The prologue's block read of the arguments, from the address in the header's third word.
            opcode = machine.LOAD
            message = words | {"space": machine.PAYLOAD, "elements": 8 * (descriptor >> 20 & 0x1F)}
            fields |= {"lanes": 1, "sources": [self._operand(f"{header}.2:ud")]}
        else:
            raise _NotUnderstood
        return fields | {
            "opcode": opcode,
            "message": message,
            "kind": _message_kind(opcode, message["space"]),
        }

    def _payload(self, text: str) -> Fields:
        """Whole registers, as in `r12:4`."""
        return self._operand(f"{text.partition(':')[0]}:ud")

    def _operand(self, text: str) -> Fields:
        if text not in self._operands:
            self._operands[text] = self._parse_operand(text)
        return self._operands[text]

    def _parse_operand(self, text: str) -> Fields:
        if text.startswith("null"):
            return {"kind": machine.NULL_REGISTER, "type": _type(text.partition(":")[2]), "width": 32}
        if immediate := _IMMEDIATE.fullmatch(text):
            return _immediate(int(immediate["value"], 0), immediate["type"])
        if indirect := _INDIRECT.fullmatch(text):
            return _modifiers(indirect) | self._indirect(indirect)
        register = _match(_REGISTER, text)
        size = _SIZES[register["type"]]
        first, length, count = {
            "r": (machine.GENERAL_REGISTERS, self._gpu.register_bytes, 256),
            "acc": (machine.ACCUMULATORS, self._gpu.register_bytes, 16),
            "f": (machine.FLAG_REGISTERS, 4, 8),
            "a": (machine.ADDRESS_REGISTER, 0, 1),
            "cr": (machine.CONTROL_REGISTER, 0, 1),
        }[register["file"]]
        if int(register["number"]) >= count:
            raise _NotUnderstood
        vertical, width, horizontal = _region(register["region"] or "1")
        return _modifiers(register) | {
            "kind": machine.REGISTER,
            "offset": first + int(register["number"]) * length + int(register["element"] or 0) * size,
            "vertical": vertical * size,
            "width": width,
            "horizontal": horizontal * size,
        }

    def _indirect(self, operand: re.Match[str]) -> Fields:
        """With a region of two numbers each row has an address of its own, and else all share the first."""
        if operand["width"]:
            vertical, width, horizontal = 2, int(operand["width"]), int(operand["stride"])
        else:
            vertical, width, horizontal = _region(operand["region"])
            if width < 32:
                raise _NotUnderstood
        return {
            "kind": machine.INDIRECT,
            "offset": self._operand(f"{operand['address']}:uw")["offset"],
            "displacement": int(operand["displacement"] or 0),
            "vertical": vertical,
            "width": width,
            "horizontal": horizontal * _SIZES[operand["type"]],
        }


def _modifiers(operand: re.Match[str]) -> Fields:
    return {
        "type": _type(operand["type"]),
        "negate": bool(operand["negate"]),
        "absolute": bool(operand["absolute"]),
    }


def _type(name: str) -> int:
    if name not in _SIZES:
        raise _NotUnderstood
    return int(getattr(machine, name.upper()))


def _region(text: str) -> tuple[int, int, int]:
    """The vertical stride, the width and the horizontal stride. A region of even steps is one long row."""
    match [int(number) for number in re.split("[;,]", text)]:
        case [vertical, width, horizontal] if width > 1 and vertical != width * horizontal:
            return vertical, width, horizontal
        case [vertical, width, horizontal]:
            return 0, 32, vertical if width == 1 else horizontal
        case [vertical, horizontal]:
            return 0, 32, horizontal or vertical
        case strides:
            return 0, 32, strides[0]


def _immediate(value: int, type: str) -> Fields:
    if type in ("v", "uv"):
        # Eight integers of four bits.
        nibbles = [value >> shift & 15 for shift in range(0, 32, 4)]
        words = [nibble - 16 if type == "v" and nibble > 7 else nibble for nibble in nibbles]
        data = b"".join(word.to_bytes(2, "little", signed=True) for word in words)
        return {"kind": machine.IMMEDIATE, "type": machine.W, "width": 8, "horizontal": 2, "immediate": data}
    if type == "vf":
        # Four floats of eight bits: a sign, an exponent with a bias of 3, and four bits of fraction.
        codes = value.to_bytes(4, "little")
        floats = [(code & 0x80) << 24 | (code & 0x7F and (code & 0x7F) + (124 << 4) << 19) for code in codes]
        data = b"".join(bits.to_bytes(4, "little") for bits in floats)
        return {"kind": machine.IMMEDIATE, "type": machine.F, "width": 4, "horizontal": 4, "immediate": data}
    data = (value % 2**64).to_bytes(8, "little")
    return {"kind": machine.IMMEDIATE, "type": _type(type), "width": 32, "immediate": data}


def _alignment(opcode: int, space: int, size: int, elements: int, is_block: bool) -> int:
    """What a message's address must be a multiple of. Only a lone element may lie at any byte."""
    if not is_block:
        return 4 if elements > 1 else 1
    # A sub-group's block write, and its block read of local memory, need 16 bytes. Uniform accesses, which do
    # not, become the same messages, but short ones, and of 64-bit elements only when those are aligned.
    is_block_write = opcode == machine.STORE and size == 8 and elements > 1
    return 16 if is_block_write or (space == machine.LOCAL and size * elements >= 64) else size


def _message_kind(opcode: int, space: int, is_block: bool = False) -> str:
    action = {machine.LOAD: "load", machine.STORE: "store", machine.COMPARE_AND_SWAP: "atomic"}[opcode]
    memories = {machine.LOCAL: "local", machine.SCRATCH: "scratch", machine.PAYLOAD: "argument"}
    return f"{memories.get(space, 'global block' if is_block else 'global')} {action}"
