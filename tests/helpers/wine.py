"""C for Windows, from the Linux that Wine runs on. `.ci/check-windows` runs this module to get the loader."""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from xpuc.runtime.drivers.level_zero.abi import FUNCTIONS

MINGW = "x86_64-w64-mingw32-gcc"
TEST_DRIVER = Path(__file__).resolve().parents[1] / "runtime" / "drivers" / "level_zero" / "driver"


def run_on_linux(command, cwd=None, stdin=b""):
    """Under Wine, which starts a Linux program but can neither wait for it nor read its output."""
    with tempfile.TemporaryDirectory() as folder:
        status, log = Path(folder, "status"), Path(folder, "log")
        Path(folder, "input").write_bytes(stdin)
        script = 'cd "$1"; shift; "$@" <"$0/input" >"$0/log" 2>&1; echo $? >"$0/x"; mv "$0/x" "$0/status"'
        words = map(_on_linux, (Path(folder), Path(cwd or folder), *command))
        subprocess.Popen(["Z:/bin/sh", "-c", script, *words])
        deadline = time.monotonic() + 600
        while not status.exists():
            assert time.monotonic() < deadline, f"{command} did not end"
            time.sleep(0.02)
        assert status.read_text() == "0\n", log.read_text("utf-8")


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


if __name__ == "__main__":
    build_loader(sys.argv[1])
