"""Intel's families of GPUs, the products in each, and the releases of their driver and ocloc.

The PCI ids and names are those that Intel's compute runtime knows (`devices_base.inl`), and the limits are
what it reports for them. A GPU that is missing here runs the target `intel-gpu`, or another family's XMX.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from xpuc.support.wording import per_system

RELEASES_URL = "https://github.com/intel/compute-runtime/releases"
NEWER_DRIVER = f"install a newer driver from {per_system(linux=RELEASES_URL, windows='intel.com')}"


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


VENDOR_ID = 0x8086

LARGEST_BUFFER = 4 * 2**30 - 8 * 2**10
"""Kernels are built for stateful addressing, which stops 8 KiB short of 4 GiB."""


def _xmx_shape(width: int) -> tuple[int, int, int]:
    """M, N and K of the matrix instruction for 16-bit operands."""
    return 8, width, 16


@dataclass(frozen=True)
class GpuFamily:
    name: str
    title: str
    ocloc: str
    aliases: tuple[str, ...]
    products: Mapping[str, tuple[int, ...]]
    """Each product's PCI ids. Those that Intel gives no name stand under the empty one."""
    fp64: bool = False
    max_group_size: int = 1024
    local_kib: int = 64
    xmx_width: int | None = None
    """The columns of the matrix instruction, which is also the sub-group size that it needs."""
    has_dpasw: bool = False
    """Whether it has `cl_intel_subgroup_split_matrix_multiply_accumulate`."""
    xmx_since: Release | None = None
    """The first release whose compiler works around the faults of this family's matrix unit."""
    compute_units: int = 32
    """Equal in all but the largest GPUs, so that families share the modules that do not use XMX."""
    other_chips: tuple[int, ...] = ()
    """The PCI ids of chips besides the one that `ocloc` names, where a driver would take its binaries too."""

    @property
    def matrix(self) -> tuple[int, int, int] | None:
        return None if self.xmx_width is None else _xmx_shape(self.xmx_width)

    def xmx_problem(self, builder: str, version: str) -> str | None:
        """Why XMX code for this family must not run if `builder`, a driver or ocloc, has built it."""
        if self.xmx_since is None or self.xmx_since.is_reached_by(version):
            return None
        return (
            f"XMX on {self.name} needs the hardware work-arounds of Intel's release {self.xmx_since} or "
            f"later, and {builder} is {version or 'of an unknown version'}"
        )


_ACM_G11 = (
    *(0x4F87, 0x4F88, 0x5693, 0x5694, 0x5695, 0x56A5, 0x56A6),
    *(0x56B0, 0x56B1, 0x56BA, 0x56BB, 0x56BC, 0x56BD, 0x56C1),
)
_ACM_G12 = (0x4F85, 0x4F86, 0x5696, 0x5697, 0x56A3, 0x56A4, 0x56B2, 0x56B3)

FAMILIES = (
    GpuFamily(
        "tgl",
        "Iris Xe and UHD in 11th-generation Core",
        ocloc="tgllp",
        aliases=("Tiger Lake", "Rocket Lake", "rkl"),
        max_group_size=512,
        products={
            "Iris Xe Graphics": (0x9A40, 0x9A49),
            "UHD Graphics": (0x9A60, 0x9A68, 0x9A70, 0x9A78),
            "UHD Graphics 730": (0x4C8B,),
            "UHD Graphics 750": (0x4C8A,),
            "UHD Graphics P750": (0x4C90,),
            "": (0x9A59, 0x4C80, 0x4C8C, 0x4C9A),
        },
    ),
    GpuFamily(
        "adl",
        "Iris Xe and UHD in 12th- to 14th-generation Core",
        ocloc="adl-p",
        aliases=("Alder Lake", "Raptor Lake", "adl-s", "adl-n", "rpl"),
        max_group_size=512,
        products={
            "Iris Xe Graphics": (0x46A6, 0x46A8, 0x46AA, 0xA7A0, 0xA7A1),
            "UHD Graphics": (
                *(0x4626, 0x4628, 0x462A, 0x4688, 0x468A, 0x468B, 0x46A3, 0x46B3, 0x46C3, 0x46D0),
                *(0x46D1, 0x46D2, 0xA720, 0xA721, 0xA788, 0xA78A, 0xA78B, 0xA7A8, 0xA7A9),
            ),
            "UHD Graphics 710": (0x4693,),
            "UHD Graphics 730": (0x4682, 0x4692, 0xA782),
            "UHD Graphics 770": (0x4680, 0x4690, 0xA780),
            "": (
                *(0x46A0, 0x46A1, 0x46B0, 0x46B1, 0x46C0, 0x46C1, 0x46D3, 0x46D4),
                *(0xA781, 0xA783, 0xA789, 0xA7AA, 0xA7AB, 0xA7AC, 0xA7AD),
            ),
        },
    ),
    GpuFamily(
        "dg1",
        "Iris Xe MAX",
        ocloc="dg1",
        aliases=(),
        max_group_size=512,
        products={
            "Iris Xe MAX Graphics": (0x4905,),
            "Iris Xe MAX 100 Graphics": (0x4909,),
            "Iris Xe Graphics": (0x4908,),
            "Server GPU SG-18M": (0x4907,),
            "": (0x4906,),
        },
    ),
    GpuFamily(
        "dg2",
        "Arc A-series and Data Center GPU Flex",
        # Older versions take "dg2" for the A0 stepping.
        ocloc="acm-g10",
        aliases=("Alchemist", "Arc A", "Flex", "acm", "acm-g10", "acm-g11", "acm-g12", "ats-m"),
        xmx_width=8,
        has_dpasw=True,
        # Earlier compilers lack Wa_18023229625, against corruption, and let fused threads diverge around a
        # dpas. The Windows driver is the earliest that is known to hold a later build.
        xmx_since=Release(week=(23, 26), level_zero=(1, 3, 26690), windows=(101, 4953)),
        other_chips=(*_ACM_G11, *_ACM_G12),
        products={
            "Arc A310": (0x56A6,),
            "Arc A380": (0x56A5,),
            "Arc A580": (0x56A2,),
            "Arc A750": (0x56A1,),
            "Arc A770": (0x56A0,),
            "Arc A350M": (0x5694,),
            "Arc A370M": (0x5693,),
            "Arc A530M": (0x5697,),
            "Arc A550M": (0x5692,),
            "Arc A570M": (0x5696,),
            "Arc A730M": (0x5691,),
            "Arc A770M": (0x5690,),
            "Arc A310E": (0x56BB,),
            "Arc A350E": (0x56BD,),
            "Arc A370E": (0x56BC,),
            "Arc A380E": (0x56BA,),
            "Arc A580E": (0x56BF,),
            "Arc A750E": (0x56BE,),
            "Arc A760A": (0x56AF,),
            "Arc Pro A30M": (0x56B0,),
            "Arc Pro A40/A50": (0x56B1,),
            "Arc Pro A60": (0x56B3,),
            "Arc Pro A60M": (0x56B2,),
            "Data Center GPU Flex 140": (0x56C1,),
            "Data Center GPU Flex 170": (0x56C0,),
            "Data Center GPU Flex 170V": (0x56C2,),
            "": (*range(0x4F80, 0x4F89), 0x5695, 0x56A3, 0x56A4),
        },
    ),
    GpuFamily(
        "mtl",
        "Meteor Lake",
        ocloc="mtl-h",
        aliases=("mtl-u",),
        fp64=True,
        products={"Arc Graphics": (0x7D55,), "": (0x7D40, 0x7D45, 0x7DD5)},
    ),
    GpuFamily(
        "arl",
        "Arrow Lake S and U",
        ocloc="arl-s",
        aliases=("Arrow Lake", "Arrow Lake S", "Arrow Lake U", "arl-u"),
        fp64=True,
        products={"": (0x7D41, 0x7D67)},
    ),
    GpuFamily(
        "arl-h",
        "Arrow Lake H",
        ocloc="arl-h",
        aliases=("Arc 130T", "Arc 140T"),
        fp64=True,
        xmx_width=8,
        products={"Arc Graphics": (0x7D51,), "": (0x7DD1,)},
    ),
    GpuFamily(
        "lnl",
        "Lunar Lake",
        ocloc="lnl-m",
        aliases=("Arc 130V", "Arc 140V"),
        fp64=True,
        local_kib=128,
        xmx_width=16,
        products={"Arc Graphics": (0x64A0,), "": (0x6420, 0x64B0)},
    ),
    GpuFamily(
        "bmg",
        "Arc B-series",
        ocloc="bmg",
        aliases=("Battlemage", "Arc B", "bmg-g21", "bmg-g31"),
        fp64=True,
        local_kib=128,
        xmx_width=16,
        products={
            "Arc B570": (0xE20C,),
            "Arc B580": (0xE209, 0xE20B),
            "Arc Pro B50": (0xE212,),
            "Arc Pro B60": (0xE211,),
            "Arc Pro B65": (0xE222,),
            "Arc Pro B70": (0xE223,),
            "": (0xE202, 0xE20D, 0xE210, 0xE215, 0xE216, 0xE220, 0xE221),
        },
    ),
    GpuFamily(
        "ptl",
        "Panther Lake",
        ocloc="ptl-h",
        aliases=("ptl-u",),
        fp64=True,
        local_kib=128,
        xmx_width=16,
        products={
            "Arc B370": (0xB081, 0xB083),
            "Arc B390": (0xB080, 0xB082),
            "": (*range(0xB084, 0xB088), 0xB08F, 0xB090, 0xB0A0, 0xB0B0),
        },
    ),
    GpuFamily(
        "wcl",
        "Wildcat Lake",
        ocloc="wcl",
        aliases=(),
        fp64=True,
        local_kib=128,
        xmx_width=16,
        products={"": (0xFD80, 0xFD81)},
    ),
    GpuFamily(
        "nvl",
        "Nova Lake S, HX, H and U",
        ocloc="nvl-s",
        aliases=("Nova Lake", "Nova Lake S", "Nova Lake H", "Nova Lake U", "nvl-hx", "nvl-h", "nvl-u"),
        fp64=True,
        local_kib=128,
        xmx_width=16,
        products={"": tuple(range(0xD740, 0xD746))},
    ),
    GpuFamily(
        "nvl-p",
        "Nova Lake P",
        ocloc="nvl-p",
        aliases=(),
        fp64=True,
        local_kib=192,
        xmx_width=16,
        products={"": (0xD74A, 0xD74B, *range(0xD750, 0xD758), 0xD75F)},
    ),
    GpuFamily(
        "cri",
        "Crescent Island",
        ocloc="cri",
        aliases=(),
        fp64=True,
        local_kib=384,
        xmx_width=16,
        products={"": (0x674C,)},
    ),
    GpuFamily(
        "pvc",
        "Data Center GPU Max",
        ocloc="pvc",
        aliases=("Ponte Vecchio",),
        fp64=True,
        local_kib=128,
        xmx_width=16,
        compute_units=64,
        # The Max 1550VG (0x0BD4) has no XMX, so it does not belong here.
        products={
            "Data Center GPU Max 1100": (0x0BD9, 0x0BDA, 0x0BDB),
            "Data Center GPU Max 1100C": (0x0B6E,),
            "Data Center GPU Max 1350": (0x0BD7, 0x0BD8),
            "Data Center GPU Max 1450": (0x0B69,),
            "Data Center GPU Max 1550": (0x0BD5, 0x0BD6),
            "": (0x0BD0,),
        },
    ),
)

_BY_ID = {
    device_id: (family, product)
    for family in FAMILIES
    for product, ids in family.products.items()
    for device_id in ids
}
_FILLER = re.compile(r"\((r|tm)\)|\b(intel|arc|pro|graphics|gpu|data center|series)\b")


def family_of(vendor_id: int, device_id: int) -> GpuFamily | None:
    return _BY_ID[device_id][0] if vendor_id == VENDOR_ID and device_id in _BY_ID else None


def xmx_shapes(subgroup_sizes: frozenset[int]) -> frozenset[tuple[int, int, int]]:
    """The matrix instructions of a GPU that has XMX, whether or not its family is listed here.

    `cl_intel_subgroup_matrix_multiply_accumulate` makes the unit as wide as the device's smallest sub-group.
    """
    return frozenset([_xmx_shape(min(subgroup_sizes))] if subgroup_sizes else [])


def xmx_driver_problem(vendor_id: int, device_id: int, driver_version: str) -> str | None:
    """Why this version of the GPU's driver must not build XMX code."""
    family = family_of(vendor_id, device_id)
    return family.xmx_problem("the driver", driver_version) if family else None


def family_of_chip(chip: str) -> GpuFamily | None:
    """By ocloc's name for it."""
    return next((family for family in FAMILIES if family.ocloc == chip), None)


def may_be_chip(chip: str, vendor_id: int, device_id: int) -> bool:
    """Whether to offer the device what ocloc built for `chip`. Its driver may still refuse."""
    family = family_of(vendor_id, device_id)
    return family is not None and family.ocloc == chip and device_id not in family.other_chips


def product_name(vendor_id: int, device_id: int, reported: str) -> str:
    """A driver that is older than a product calls it "Intel(R) Graphics [0x56a0]"."""
    product = _BY_ID[device_id][1] if family_of(vendor_id, device_id) else ""
    return f"Intel {product}" if product else re.sub(r"\((R|TM)\)", "", reported)


def families_named(name: str) -> list[GpuFamily]:
    """The families that a code name, a product's name or a PCI id may mean."""
    key = _key(name)
    # Names come first, since "a770" or "b580" reads as a number too.
    if named := [family for family in FAMILIES if key and key in map(_key, _names_of(family))]:
        return named
    pci = re.fullmatch(r"(?:8086:|0x)?([0-9a-f]{3,4})", name.strip().lower())
    family = family_of(VENDOR_ID, int(pci[1], 16)) if pci else None
    return [family] if family else []


def _names_of(family: GpuFamily) -> list[str]:
    products = [part for product in family.products for part in (product, *product.split("/"))]
    return [family.name, family.title, family.ocloc, *family.aliases, *products]


def _key(name: str) -> str:
    """Alike for "a770", "arc-a770" and "Intel(R) Arc(TM) A770 Graphics"."""
    words = re.sub(r"[-_\s]+", " ", name.lower())
    return re.sub(r"\W", "", _FILLER.sub("", words))
