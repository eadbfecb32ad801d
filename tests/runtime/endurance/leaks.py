"""`python -m tests.runtime.endurance.leaks LEDGER SMALL DEVICE CALLS CYCLES` prints the growth of resources.

It is a process of its own, with neither PyTorch nor other tests in the figures.
"""

import ctypes
import gc
import json
import os
import sys
from pathlib import Path

import numpy as np

import xpuc
from tests.helpers import level_zero
from tests.runtime.endurance.ledger import check_scale, ids
from xpuc.runtime.drivers.native import Resource

X = np.ones((3, 4), np.float32)


class _Heap(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _names.split())


_LIBC, _DRIVER = ctypes.CDLL(None), level_zero.controls()
_LIBC.mallinfo2.restype, _DRIVER.test_driver_retained_bytes.restype = _Heap, ctypes.c_size_t


def usage():
    gc.collect()
    _LIBC.malloc_trim(0)
    heap, retained = _LIBC.mallinfo2(), _DRIVER.test_driver_retained_bytes()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "resident bytes": pages * os.sysconf("SC_PAGE_SIZE") - retained,
        "heap bytes": heap.uordblks + heap.hblkhd - retained,
        "Python blocks": sys.getallocatedblocks(),
        "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
        "files": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "resources": sum(isinstance(each, Resource) and not each.closed for each in gc.get_objects()),
        "handles": _DRIVER.test_driver_live_objects(),
    }


def growth(work, count, warm_up):
    for number in range(warm_up):
        work(number)
    usage()
    before = usage()
    for number in range(warm_up, warm_up + count):
        work(number)
    return {name: value - before[name] for name, value in usage().items()}


def main(path, small, device, calls, cycles):
    def cycle(number):
        model = xpuc.load_compiled(small, device)
        assert model(-X).sum() == -6
        if number % 2:
            model.close()

    with xpuc.load_compiled(path, device) as run:
        scale, keep = run.entry("scale"), run.entry("scale", on_device=True)
        found = {
            "steady calls": growth(lambda _: run(ids()), calls, warm_up=200),
            "tensors": growth(lambda _: keep(keep(X)), calls // 20, warm_up=20),
            "new shapes": growth(
                lambda n: check_scale(scale, rows=calls // 10 + 40 - n), calls // 10, warm_up=40
            ),
        }
    print(json.dumps(found | {"loads": growth(cycle, cycles, warm_up=4)}))


if __name__ == "__main__":
    main(*sys.argv[1:4], *map(int, sys.argv[4:]))
