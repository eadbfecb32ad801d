"""Each reason for having no GPU is told from the others, by `xpuc doctor` and by a load alike."""

import ctypes
import os
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.runtime.models import affine
from xpuc import XpucError, load_compiled
from xpuc.cli import main
from xpuc.runtime.drivers.level_zero import abi, discovery
from xpuc.runtime.drivers.level_zero.abi import Result
from xpuc.runtime.drivers.level_zero.loader import Loader


class Computer:
    """A sysfs and a /dev in a temporary folder."""

    def __init__(self, root, monkeypatch):
        self.bus, self.dev, self.monkeypatch = root / "pci", root / "dev", monkeypatch
        (self.dev / "dri").mkdir(parents=True)
        monkeypatch.setattr(discovery, "PCI_DEVICES", self.bus)
        monkeypatch.setattr(discovery, "DEVICE_FILES", self.dev)
        self.plug("0000:00:1f.3", 0x51C8, kind=0x040380)
        self.plug("0000:01:00.0", 0x2684, vendor=0x10DE)

    def plug(self, address="0000:03:00.0", device=0xE20B, vendor=0x8086, kind=0x030000, node=None):
        folder = self.bus / address
        folder.mkdir(parents=True)
        for name, value in (("vendor", vendor), ("device", device), ("class", kind)):
            (folder / name).write_text(f"{value:#x}\n")
        if node:
            (folder / "drm" / node).mkdir(parents=True)
            (self.dev / "dri" / node).touch()

    def lose_library(self, missing):
        """The others load, and Intel's driver counts as installed."""
        real = ctypes.CDLL

        def load(name, *arguments, **options):
            if name == missing:
                raise OSError(f"{name}: cannot open shared object file")
            return None if name == "libze_intel_gpu.so.1" else real(name, *arguments, **options)

        self.monkeypatch.setattr(ctypes, "CDLL", load)


@pytest.fixture
def computer(controls, tmp_path, monkeypatch):
    return Computer(tmp_path, monkeypatch)


def no_loader(computer):
    computer.lose_library("libze_loader.so.1")


def old_loader(computer):
    computer.monkeypatch.setitem(abi.FUNCTIONS, "zeFromTheFuture", ())


def no_driver(computer):
    computer.plug(node="renderD128")
    computer.lose_library("libze_intel_gpu.so.1")


def no_device(computer):
    """It has Intel's audio and another maker's GPU."""


def no_kernel_driver(computer):
    computer.plug()


def container(computer):
    computer.plug(node="renderD128")
    (computer.dev / "dri/renderD128").unlink()


def no_permission(computer):
    computer.plug(node="renderD129")
    # Root may open anything, whatever the mode.
    access = os.access
    computer.monkeypatch.setattr(
        os, "access", lambda path, mode: "renderD" not in str(path) and access(path, mode)
    )
    computer.monkeypatch.setattr(Path, "group", lambda _: "video")


def old_driver(computer):
    computer.plug(node="renderD128")


def masked(computer):
    computer.plug(node="renderD128")
    computer.monkeypatch.setenv("ZE_AFFINITY_MASK", "7")


@pytest.mark.parametrize(
    ("arrange", "cause", "fix", "status"),
    [
        (no_loader, "there is no Level Zero loader", "libze1", 0),
        (old_loader, "loader is too old", "1.8 or later", 0),
        (no_driver, "loader has no driver", "libze-intel-gpu1", 1),
        (no_device, "no Intel GPU on the PCI bus", "`cpu`", 0),
        (no_kernel_driver, "no kernel driver has taken Intel Arc B580", "Linux kernel", 1),
        (container, "dri/renderD128 here", "--device /dev/dri", 1),
        (no_permission, "no permission to open", "usermod -aG video", 1),
        (old_driver, "Intel Arc B580 [0xe20b] at 0000:03:00.0, so it is probably too old", "newer driver", 1),
        (masked, "ZE_AFFINITY_MASK=7", "unset it", 1),
    ],
)
def test_the_cause_and_its_fix_are_named(computer, monkeypatch, arrange, cause, fix, status):
    monkeypatch.delenv("ZE_ENABLE_ALT_DRIVERS")
    monkeypatch.setattr(Loader, "attempt", lambda *_: Result.ERROR_UNINITIALIZED)
    computer.lose_library(None)
    arrange(computer)
    for device in ("xpu", "xpu:3"):
        with pytest.raises(XpucError) as raised:
            load_compiled(affine(), device)
        assert cause in raised.value.message and fix in raised.value.hint
    result = CliRunner().invoke(main, "doctor", catch_exceptions=False)
    assert cause in result.stdout and fix in result.stdout
    assert result.exit_code == status


def test_doctor_notices_a_second_gpu_that_the_driver_leaves_out(computer):
    computer.plug("0000:03:00.0", 0x56A0, node="renderD128")
    computer.plug("0000:04:00.0", 0xE20B, node="renderD129")
    result = CliRunner().invoke(main, "doctor", catch_exceptions=False)
    assert "level_zero:0 (Intel Arc A770) opens; its best target is dg2" in result.stdout
    assert result.stdout.count("does not list") == 1 and "does not list Intel Arc B580" in result.stdout
