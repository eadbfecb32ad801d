"""Whether the machine code that ocloc built for a variant may be used. The compiler and the runtime agree."""

import logging
from dataclasses import replace

from xpuc.runtime.drivers.protocol import DeviceInfo
from xpuc.runtime.intel_gpus import family_of_chip, may_be_chip
from xpuc.runtime.manifest import Manifest, Variant


def native_problem(variant: Variant, chip: str, ocloc_version: str) -> str | None:
    """Why what this version of ocloc builds of the variant for `chip` must be neither shipped nor run."""
    family = family_of_chip(chip)
    return family.xmx_problem("ocloc", ocloc_version) if family and variant.matrix else None


def without_faulty_binaries(variant: Variant, manifest: Manifest) -> Variant:
    """The variant as a driver may get it: with only its SPIR-V, if its binaries have a problem."""
    for chip in {kernel.native.chip for kernel in variant.kernels if kernel.native}:
        if problem := native_problem(variant, chip, manifest.tools.get("ocloc", "")):
            logging.getLogger("xpuc").debug(
                "xpuc: using SPIR-V instead of the native binaries of %s: %s", variant.target, problem
            )
            return replace(variant, kernels=tuple(replace(each, native=None) for each in variant.kernels))
    return variant


def has_binaries_for(info: DeviceInfo, variant: Variant, manifest: Manifest) -> bool:
    """Whether the device can run the whole variant without building anything."""
    natives = [kernel.native for kernel in without_faulty_binaries(variant, manifest).kernels]
    return all(native and may_be_chip(native.chip, info.vendor_id, info.device_id) for native in natives)
