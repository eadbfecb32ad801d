import ctypes
import re
import subprocess

from tests.helpers.headers import assert_matches_headers, constants_of, structs_of
from tests.helpers.tools import require_program
from xpuc.runtime.drivers.level_zero import abi

HEADERS = ["level_zero/loader/ze_loader.h"]


def standard(declarations):
    """Debian 12 has no header with the others, so `test_driver_releases.py` tries them on the driver."""
    return {name: each for name, each in declarations.items() if not re.search("(?i)_intel_|usablemem", name)}


def test_structures_and_their_tags():
    structs = {name: each for name, each in standard(structs_of(abi)).items() if name.startswith("ze_")}
    tags = {
        f"ZE_STRUCTURE_TYPE_{name[3:-2].upper()}": struct().stype
        for name, struct in structs.items()
        if issubclass(struct, abi.Chained)
    }
    assert_matches_headers(HEADERS, structs=structs, constants=tags)


def test_constants_and_result_codes():
    results = {f"ZE_RESULT_{result.name}": result for result in abi.Result}
    assert_matches_headers(HEADERS, constants=standard(constants_of(abi, "ZE")) | results)


def test_functions_take_arguments_of_the_declared_sizes():
    assert_matches_headers(HEADERS, constants={"sizeof(ze_result_t)": 4})
    command = [require_program("cc"), "-E", "-P", "-x", "c", "-"]
    header = subprocess.check_output(command, input=f"#include <{HEADERS[0]}>", text=True)
    facts = {}
    for name, declared in abi.FUNCTIONS.items():
        [parameters] = re.findall(rf"\b{name}\s*\(([^)]*)\)", header)
        for parameter, kind in zip(parameters.split(","), declared, strict=True):
            c_type, argument = re.fullmatch(r"\s*(.*\W)(\w+)\s*", parameter).groups()
            facts[f"sizeof({c_type}) /* {name}: {argument} */"] = ctypes.sizeof(kind)
            pointee = getattr(kind, "_type_", None)
            if isinstance(pointee, type):
                facts[f"sizeof(*({c_type})0) /* {name} */"] = ctypes.sizeof(pointee)
    assert_matches_headers(HEADERS, constants=facts)
