"""Building a model's C export, and calling it from this process."""

import ctypes
import functools
import os
import subprocess
import sys
import tempfile
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from itertools import takewhile
from pathlib import Path

import numpy as np
from filelock import FileLock

from tests.helpers import wine
from tests.helpers.tools import require_program
from xpuc.format.dtypes import DTYPES
from xpuc.tools import export
from xpuc.tools.export import export_c

RUNTIME = Path(export.__file__).parent / "runtime"
BAD_ARGUMENT, BAD_DATA, NO_DEVICE, NO_MEMORY, MODEL_FAULT, DRIVER_FAILED, DEVICE_LOST = range(1, 8)

STRICT = ("-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fPIC", "-fvisibility=hidden")
SANITIZED = (*STRICT, "-g", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")

_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}


def _run_cc(arguments, folder=None):
    if sys.platform == "win32":
        wine.run_on_linux([wine.MINGW, *arguments, "-static"], cwd=folder)
    else:
        subprocess.run([require_program("cc"), *arguments, "-pthread", "-ldl", "-lm"], cwd=folder, check=True)


@functools.cache
def _runtime_objects(flags):
    """The runtime is the same for every model, so a run of the tests compiles it once."""
    folder = Path(os.environ["XPUC_TEST_RUN_DIR"], f"c-runtime-{len(flags)}")
    folder.mkdir(exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "done").exists():
            _run_cc([*flags, "-c", *RUNTIME.glob("*.c")], folder)
            (folder / "done").touch()
    return sorted(folder.glob("*.o"))


def link(folder, name, output, *more, flags=STRICT):
    sources = [folder / f"{name}.c", folder / f"{name}_programs.c", *_runtime_objects(flags)]
    _run_cc([*flags, "-iquote", folder, *more, *sources, "-o", output])
    return output


class DLTensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_void_p), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)),
    )

    @classmethod
    def of(cls, array):
        extents = c_int64 * array.ndim
        strides = extents(*(stride // array.itemsize for stride in array.strides))
        dtype = _CODES[array.dtype.name.rstrip("0123456789")], 8 * array.itemsize, 1
        return cls(array.ctypes.data, 1, 0, array.ndim, *dtype, extents(*array.shape), strides, 0)

    def view(self):
        [kind] = [name for name, code in _CODES.items() if code == self.code]
        dtype, shape = DTYPES[kind + str(self.bits) * (kind != "bool")], self.shape[: self.ndim]
        memory = (c_uint8 * (dtype.itemsize * int(np.prod(shape)))).from_address(self.data)
        return np.ndarray(shape, dtype, memory, 0, [dtype.itemsize * n for n in self.strides[: self.ndim]])


class CError(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.code = code


class Library:
    """An export that has been built and loaded."""

    def __init__(self, source, folder=None, **options):
        self.folder = Path(folder or tempfile.mkdtemp(dir=os.environ["XPUC_TEST_RUN_DIR"]))
        self.name = export_c(source, self.folder, **options).name
        self.path = link(self.folder, self.name, self.folder / f"lib{self.name}.so", "-shared")
        self._library = ctypes.CDLL(str(self.path))

    def call(self, function, *arguments):
        if code := self._library[f"{self.name}_{function}"](*arguments):
            raise CError(code, self.text("error"))

    def text(self, function, *arguments):
        (function := self._library[f"{self.name}_{function}"]).restype = c_char_p
        return function(*arguments).decode()

    def open(self, device=None, folder=None):
        handle = c_void_p()
        self.call("open", os.fsencode(folder or self.folder), device and device.encode(), byref(handle))
        return CModel(self, handle)


class CModel:
    def __init__(self, library, handle):
        self._library, self._handle = library, handle
        self.device, self.target = library.text("device", handle), library.text("target", handle)

    def __call__(self, *inputs, entry=None):
        """Copies of the results. An input is an array or a `DLTensor`."""
        return [each.view().copy() for each in self.call_raw(*inputs, entry=entry)]

    def call_raw(self, *inputs, entry=None):
        tensors = [each if isinstance(each, DLTensor) else DLTensor.of(each) for each in inputs]
        results = (DLTensor * 1024)()
        arguments = entry and entry.encode(), (DLTensor * len(inputs))(*tensors), results
        self._library.call("call", self._handle, *arguments)
        return list(takewhile(lambda each: each.data, results))

    def reset(self, seed=None):
        self._library.call("reset", self._handle, None if seed is None else byref(c_uint64(seed)))

    def close(self):
        handle, self._handle = self._handle, None
        self._library._library[f"{self._library.name}_close"](handle)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def assert_same_bits(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert ours.tobytes() == theirs.tobytes(), f"C gives {ours}, and Python {theirs}"
