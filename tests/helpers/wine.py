"""C for Windows, from the Linux that Wine runs on. `.ci/check-windows` runs this module to get two DLLs."""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from xpuc.runtime.drivers.level_zero.abi import FUNCTIONS

MINGW = "x86_64-w64-mingw32-gcc"
TEST_DRIVER = Path(__file__).resolve().parents[1] / "runtime" / "drivers" / "level_zero" / "driver"


def run_on_linux(command, stdin=b"", cwd=None):
    """Its output. Wine starts a Linux program, but can neither wait for it nor give it pipes."""
    import _winapi  # `Popen` needs the handle of a process, and there is none.

    with tempfile.TemporaryDirectory() as name:
        folder, script = Path(name), 'cd "$0"; (cd "$1"; shift; "$@") <in >out 2>err; echo $? >x; mv x status'
        (folder / "in").write_bytes(stdin)
        words = ["Z:/bin/sh", "-c", script, *map(_on_linux, (folder, cwd or folder, *command))]
        _winapi.CreateProcess(None, subprocess.list2cmdline(words), None, None, False, 0, None, None, None)
        deadline = time.monotonic() + 600
        while not (folder / "status").exists():
            assert time.monotonic() < deadline, f"{command} did not end"
            time.sleep(0.02)
        assert (folder / "status").read_text() == "0\n", (folder / "err").read_text("utf-8")
        return (folder / "out").read_bytes()


def _on_linux(word):
    return word.absolute().as_posix().removeprefix("Z:") if isinstance(word, Path) else word


def build_loader(library):
    """No package has Level Zero's loader for Windows. This is the test driver, with the loader's exports."""
    declared = Path("/usr/include/level_zero/ze_ddi.h").read_text()
    tables = dict(re.findall(r"zeGet(\w+)ProcAddrTable\(.*?(ze_\w+_dditable_t)", declared, re.DOTALL))
    with tempfile.TemporaryDirectory() as folder:
        # The rest of /usr/include is Linux's.
        for headers in ("level_zero", "CL", "spirv"):
            Path(folder, headers).symlink_to(f"/usr/include/{headers}")
        exports = Path(folder, "exports.c")
        exports.write_text('#include "driver.h"\n' + "".join(_export(name, tables) for name in FUNCTIONS))
        flags = ["-shared", "-static", "-O1", "-Wall", "-Wno-attributes", "-pthread", "-I", folder]
        sources = ["-I", TEST_DRIVER, exports, *TEST_DRIVER.glob("*.c")]
        subprocess.run([MINGW, *flags, *sources, "-o", library], check=True)


def _export(name, tables):
    """Every argument of Level Zero is passed as a 64-bit integer is."""
    arguments = [f"a{place}" for place in range(len(FUNCTIONS[name]))]
    parameters = ", ".join(f"uint64_t {each}" for each in arguments)
    if name == "zelLoaderTranslateHandle":
        body = "*(uint64_t *)a2 = a1; return ZE_RESULT_SUCCESS;"
    else:
        table = max((each for each in tables if name.startswith(f"ze{each}")), key=len, default="Global")
        body = f"""
            {tables[table]} table = {{0}};
            zeGet{table}ProcAddrTable(ZE_API_VERSION_CURRENT, &table);
            ze_result_t (*function)({parameters}) = (void *)table.pfn{name[2:].removeprefix(table)};
            return function ? function({", ".join(arguments)}) : ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
        """
    head = f"EXPORT ze_result_t own_{name}({parameters})"
    return f'{head} __asm__("{name}");\n{head} {{ {body} }}\n'


def build_random_bytes(library):
    """Wine 8 lacks the function that every wheel written in Rust imports."""
    source = b"""
        unsigned char SystemFunction036(void *, unsigned long); /* RtlGenRandom */
        int ProcessPrng(void *bytes, unsigned long long count) { return SystemFunction036(bytes, count); }
    """
    subprocess.run([MINGW, "-shared", "-x", "c", "-", "-o", library], input=source, check=True)


if __name__ == "__main__":
    build_loader(Path(sys.argv[1], "ze_loader.dll"))
    build_random_bytes(Path(sys.argv[1], "bcryptprimitives.dll"))
