"""Releases of Intel's compute runtime, which holds the GPU drivers and ocloc, and how each numbers them."""

import re
from dataclasses import dataclass

RELEASES_URL = "https://github.com/intel/compute-runtime/releases"
NEWER_DRIVER = f"install a newer driver from {RELEASES_URL}"


@dataclass(frozen=True)
class Release:
    week: tuple[int, int]
    """The year and the week, which OpenCL and ocloc report on Linux: `23.26.26690`."""
    level_zero: tuple[int, int, int]
    """What Level Zero reports on any system. It ends in the same build number."""
    windows: tuple[int, int]
    """The end of the graphics driver's version, which OpenCL reports on Windows: `31.0.101.4953`."""

    def __str__(self) -> str:
        return "{}.{:02}".format(*self.week)

    def is_reached_by(self, version: str) -> bool:
        """Whether `version` is this release or a later one. One that cannot be read is taken for older."""
        numberings = (
            # On Windows, ocloc adds the week to the driver's version: "32.0.101.6078 (24.35)".
            (r".*\((\d\d)\.(\d\d?)\)", self.week),
            (r"\d+\.\d+\.(1\d\d)\.(\d+)", self.windows),
            (r"(\d)\.(\d+)\.(\d+)", self.level_zero),
            (r"(\d\d)\.(\d\d?)(?:\..*)?", self.week),
        )
        for pattern, least in numberings:
            if match := re.fullmatch(pattern, version):
                return tuple(map(int, match.groups())) >= least
        return False
