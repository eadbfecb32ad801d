"""Runs Vulkan code under the validation layers, synchronization validation included."""

import contextlib
import functools
import os
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

import numpy as np

from tests.helpers.tools import require
from xpuc.runtime.drivers.vulkan import driver
from xpuc.runtime.drivers.vulkan.context import Instance
from xpuc.runtime.drivers.vulkan.driver import VulkanDriver
from xpuc.support.errors import XpucError

_TOOLS = Path(__file__).resolve().parents[2] / ".tools"

_SETTINGS = """
khronos_validation.debug_action = VK_DBG_LAYER_ACTION_LOG_MSG
khronos_validation.report_flags = error,warn,perf,info
khronos_validation.log_filename = {log}
khronos_validation.enables = VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT
"""
_MESSAGE_START = re.compile(r"^(?=.*Validation [A-Za-z ]+: \[)", re.MULTILINE)
_GREETING = "Khronos Validation Layer Active"
# Newer layers remark that `enables` is deprecated, but older ones know no other way.
_SETTINGS_REMARK = "[ VALIDATION-SETTINGS ]"
# The first run on a machine finds no cache of the layer's own.
_CACHE_REMARK = "cache-file-error"
_END = b"end of the log\n"


def require_vulkan():
    try:
        VulkanDriver().devices()
    except XpucError as error:
        require(False, f"a Vulkan driver ({error.message})")


@contextlib.contextmanager
def validated():
    """Fails on any message about a device opened in the block, by this process or by a child.

    The layers follow copies only: they cannot see what a kernel reaches through a device address.
    """
    require_vulkan()
    if sys.platform == "win32":  # Wine passes on no layers.
        yield
        return
    require(_layers_work(), "Vulkan's validation layer")
    with _layer_messages() as messages:
        yield
    harmless = (_GREETING, _SETTINGS_REMARK, _CACHE_REMARK)
    problems = [text for text in messages if not any(remark in text for remark in harmless)]
    assert not problems, f"{len(problems)} validation messages:\n" + "\n".join(problems[:5])


def matrix_lavapipe_environment():
    """The whole environment for a subprocess whose only Vulkan device has cooperative matrices.

    Ask for it inside `validated()` to have that device checked, by layers that are as new as it is. It takes
    a process of its own, because it needs a newer C++ library than NumPy has loaded into this one.
    """
    drivers = sorted(_TOOLS.glob("share/vulkan/icd.d/lvp_icd*.json"))
    layers = _TOOLS / "share" / "vulkan" / "explicit_layer.d"
    require(bool(drivers) and layers.is_dir(), "conda-forge's lavapipe with its validation layers")
    libraries = filter(None, [str(_TOOLS / "lib"), os.environ.get("LD_LIBRARY_PATH")])
    return dict(os.environ) | {
        "VK_ICD_FILENAMES": str(drivers[0]),
        "VK_DRIVER_FILES": str(drivers[0]),
        "VK_LAYER_PATH": str(layers),
        "LD_LIBRARY_PATH": os.pathsep.join(libraries),
    }


@contextlib.contextmanager
def own_instance(**variables):
    """The block gets an instance that reads these variables. Its devices are closed at the end."""
    instance = functools.cache(Instance)
    with mock.patch.dict(os.environ, variables), mock.patch.object(driver, "shared_instance", instance):
        try:
            yield
        finally:
            if instance.cache_info().currsize:
                instance().close()


@functools.cache
def _layers_work():
    with _layer_messages() as messages, contextlib.suppress(XpucError):
        VulkanDriver().devices()
    return any(_GREETING in text and "SYNCHRONIZATION_VALIDATION" in text for text in messages)


@contextlib.contextmanager
def _layer_messages():
    """Yields a list, which is filled when the block ends."""
    messages = []
    with tempfile.TemporaryDirectory() as folder:
        log, settings = Path(folder, "log"), Path(folder, "vk_layer_settings.txt")
        settings.write_text(_SETTINGS.format(log=log))
        layers = {
            "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
            "VK_LAYER_SETTINGS_PATH": str(settings),
        }
        with _collect(log) as lines, own_instance(**layers):
            yield messages
    messages += filter(str.strip, _MESSAGE_START.split("".join(lines)))


@contextlib.contextmanager
def _collect(path):
    """The layers truncate their log for each instance, so it is a pipe. They may never close it."""
    os.mkfifo(path)
    lines = []
    with open(path, "r+b", buffering=0) as pipe:

        def read():
            while (line := pipe.readline()) != _END:
                lines.append(line.decode(errors="replace"))

        reader = threading.Thread(target=read)
        reader.start()
        try:
            yield lines
        finally:
            pipe.write(b"\n" + _END)
            reader.join()


def run_with_matrices(artifact, inputs, folder):
    """The outputs on the lavapipe that has cooperative matrices, which takes a process of its own."""
    artifact.save(folder / "model.xpu")
    np.savez(folder / "inputs.npz", *(each.numpy() for each in inputs))
    with validated():
        command_with_matrices(folder, "run", "model.xpu", "inputs.npz", "-oout.npz")
    return tuple(np.load(folder / "out.npz").values())


def command_with_matrices(folder, *arguments):
    """What one of xpuc's commands prints on that lavapipe."""
    command = [sys.executable, "-m", "xpuc", *arguments, "--device=vulkan"]
    return subprocess.check_output(command, cwd=folder, env=matrix_lavapipe_environment(), text=True)
