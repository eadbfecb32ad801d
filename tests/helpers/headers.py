"""Checks ctypes declarations against the C headers that they copy, by compiling static assertions."""

import ctypes
import enum
import subprocess

from tests.helpers.tools import require, require_program


def compile_c(source):
    """The compiler's complaints, empty when there are none."""
    command = [require_program("cc"), "-fsyntax-only", "-w", "-x", "c", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    return result.stderr if result.returncode else ""


def constants_of(module, prefix):
    """The integers and enumeration members of a module whose names start with `prefix`."""
    names = dict(vars(module))
    for value in vars(module).values():
        if isinstance(value, type) and issubclass(value, enum.Enum):
            names |= value.__members__
    return {
        name: value for name, value in names.items() if name.startswith(prefix) and isinstance(value, int)
    }


def structs_of(module):
    """The structures that a module declares, by class name."""
    return {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, ctypes.Structure) and hasattr(value, "_fields_")
    }


def assert_matches_headers(headers, *, structs=None, constants=None):
    """`structs` maps C type names to ctypes structures with the headers' field names, `constants` maps C
    constant expressions to integers. A field whose name starts with an underscore stands for members that
    are not used, and counts only towards the size."""
    includes = "".join(f"#include <{header}>\n" for header in ["stddef.h", *headers])
    require(not compile_c(includes), f"the header {headers[-1]}")
    facts = dict(constants or {})
    for name, struct in (structs or {}).items():
        facts[f"sizeof({name})"] = ctypes.sizeof(struct)
        facts[f"_Alignof({name})"] = ctypes.alignment(struct)
        for field, *_ in struct._fields_:
            if not field.startswith("_"):
                facts[f"offsetof({name}, {field})"] = getattr(struct, field).offset
                facts[f"sizeof((({name} *)0)->{field})"] = getattr(struct, field).size
    assert facts, "there is nothing to check"
    checks = [
        f'_Static_assert(({fact}) == {value:d}, "{fact} is {value:d}");' for fact, value in facts.items()
    ]
    errors = compile_c(includes + "\n".join(checks))
    assert not errors, errors
