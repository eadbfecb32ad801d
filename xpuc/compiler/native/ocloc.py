"""Runs Intel's offline compiler. It is a process of its own, so a crash ends only the one build."""

import subprocess
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from xpuc.compiler.native.zebin import read_kernels
from xpuc.runtime.drivers.protocol import INTEL_BUILD_FLAGS
from xpuc.support.cache import CacheEntry

_TIMEOUT_SECONDS = 600
# Without -exclude_ir, a driver that cannot use the binary rebuilds all its kernels at each load.
_OPTIONS = ("--format", "zebin", "-exclude_ir", "-options", INTEL_BUILD_FLAGS)
# OCLOC_INVALID_DEVICE, as the status of a process on Unix and on Windows.
_UNKNOWN_DEVICE = (-33 % 2**8, -33 % 2**32)


class OclocError(Exception):
    """A build failed. The text goes into the artifact, so it holds no path."""


class Ocloc:
    """One installed ocloc. It is safe to call from several threads."""

    def __init__(self, program: str) -> None:
        self._program = Path(program).absolute()
        self._lock = threading.Lock()
        self._running: set[subprocess.Popen[str]] = set()
        self._stopped = False
        self._version: str | None = None

    def version(self) -> str:
        """Older versions answer in a file, and newer ones print."""
        if self._version is None:
            with tempfile.TemporaryDirectory(prefix="xpuc-") as folder:
                printed = self._run(folder, "query", "OCL_DRIVER_VERSION")
                file = Path(folder, "OCL_DRIVER_VERSION")
                answer = file.read_text(errors="replace") if file.is_file() else printed
            self._version = answer.strip("\0 \r\n")
        return self._version

    def build(self, modules: Sequence[bytes], device: str) -> bytes:
        """One binary with the kernels of all `modules`, whose names must differ."""
        entry = CacheEntry("ocloc", self.version(), device, *_OPTIONS, *modules)
        if binary := entry.read():
            return binary
        with tempfile.TemporaryDirectory(prefix="xpuc-") as folder:
            binary = self._compile(folder, self._link(folder, modules), device)
        entry.write(binary)
        return binary

    def stop(self) -> None:
        """End the builds that are running, and refuse more."""
        with self._lock:
            self._stopped = True
            for process in self._running:
                process.kill()

    def _link(self, folder: str, modules: Sequence[bytes]) -> str:
        files = []
        for number, spirv in enumerate(modules):
            Path(folder, f"{number}.spv").write_bytes(spirv)
            files += ["-file", f"{number}.spv"]
        self._run(folder, "link", *files, "-out_format", "LLVM_BC", "-out", "linked.bc")
        return "linked.bc"

    def _compile(self, folder: str, linked: str, device: str) -> bytes:
        files = ["-llvm_input", "-file", linked, "-output", "native", "-output_no_suffix"]
        self._run(folder, "compile", *files, "-device", device, *_OPTIONS)
        # Versions differ in whether they add the suffix.
        for output in (Path(folder, "native.bin"), Path(folder, "native")):
            if output.is_file() and read_kernels(binary := output.read_bytes()):
                return binary
        raise OclocError("ocloc wrote no binary that xpuc can read")

    def _run(self, folder: str, *arguments: str) -> str:
        with self._start(folder, arguments) as process:
            try:
                output, _ = process.communicate(timeout=_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                raise OclocError(f"ocloc did not finish in {_TIMEOUT_SECONDS} s") from None
            finally:
                with self._lock:
                    self._running.remove(process)
        if process.returncode in _UNKNOWN_DEVICE:
            raise OclocError("this ocloc does not know the family")
        if process.returncode:
            raise OclocError(_describe_failure(process.returncode, output.replace(folder, "")))
        return output

    def _start(self, folder: str, arguments: Sequence[str]) -> subprocess.Popen[str]:
        with self._lock:
            if self._stopped:
                raise OclocError("ocloc was stopped")
            process = subprocess.Popen(
                [self._program, *arguments],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
            self._running.add(process)
            return process


def _describe_failure(status: int, output: str) -> str:
    if status < 0:
        return f"ocloc crashed with signal {-status}"
    errors = [line.strip() for line in output.splitlines() if "error" in line.lower()]
    return f"ocloc failed with status {status}" + (f" ({errors[0][:200]})" if errors else "")
